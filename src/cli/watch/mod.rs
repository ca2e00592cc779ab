//! `mega prefetch --watch`: keeps a list of models cached, at their latest versions.
//!
//! This loop follows the list, and starts a thread for each model that is due. That thread makes one `check`. Each
//! model has a loader of its own, so a store that stalls takes no requests from the others. A failure never ends the
//! watch: the model keeps the version that it has, and is tried again after a growing delay. `state` has what is known
//! about each model, and `server` reports that over HTTP.

mod check;
mod on_change;
mod server;
mod state;

use std::convert::Infallible;
use std::panic::resume_unwind;
use std::sync::atomic::AtomicBool;
use std::thread::{self, Scope, ScopedJoinHandle};
use std::time::{Duration, Instant};

use self::check::Watch;
use self::state::{SharedModels, sync_with_list};
use super::args::Prefetch;
use super::console::print_line;
use super::invocation::Invocation;
use super::model_list::{ListedModel, listed_models};
use super::pins::unpin_others;
use crate::base::options::{invalid_setting, parse_duration};
use crate::base::os;
use crate::base::runtime::locked;
use crate::{Error, Result};

/// How often the list file is read.
const LIST_POLL_INTERVAL: Duration = Duration::from_secs(1);
/// How often the loop looks for checks that have ended, while some are running.
const BUSY_POLL_INTERVAL: Duration = Duration::from_millis(20);
const MAX_INTERVAL: Duration = Duration::from_secs(365 * 86_400);
/// Each prefetch has many connections, so more at once would take memory and bring no speed.
const MOST_AT_ONCE_PER_STORE: usize = 8;

/// A check that is running.
struct Running<'scope> {
    listed: ListedModel,
    thread: ScopedJoinHandle<'scope, Result<()>>,
}

/// Watches the listed models. Returns only if it cannot start, or cannot print.
pub(super) fn watch(invocation: &mut Invocation<'_>, arguments: &Prefetch) -> Result<Infallible> {
    let interval = parse_duration(arguments.interval.trim())
        .filter(|time| !time.is_zero() && *time <= MAX_INTERVAL)
        .ok_or_else(|| invalid_setting("--interval", &arguments.interval, "a time such as 60s or 5m"))?;
    let list = listed_models(arguments, invocation.common)?;
    let models = SharedModels::default();
    sync_with_list(&models, &list, invocation.loader);
    let _server = match &arguments.listen {
        Some(address) => Some(server::start(address, invocation.loader, &models)?),
        None => None,
    };
    invocation.console.show_warnings();

    let common = invocation.common;
    let watch = Watch { arguments, common, models, interval, has_warned_of_privacy: AtomicBool::new(false) };
    thread::scope(|scope| {
        let Err(error) = run_checks(invocation, &watch, list, scope);
        // The checks end when their models are gone.
        locked(&watch.models).clear();
        Err(error)
    })
}

fn run_checks<'scope>(
    invocation: &mut Invocation<'_>,
    watch: &'scope Watch<'_>,
    mut list: Vec<ListedModel>,
    scope: &'scope Scope<'scope, '_>,
) -> Result<Infallible> {
    let Watch { arguments, models, .. } = watch;
    // Only a regular file is read again, since a pipe can be read just once.
    let is_list_a_file =
        arguments.list.as_deref().is_some_and(|path| os::absolute(path).is_ok_and(|path| path.is_file()));

    let mut running: Vec<Running> = Vec::new();
    let mut list_read_at = Instant::now();
    let mut list_problem = Problem::default();
    let mut pin_problem = Problem::default();
    // The list for which the other pins were last removed.
    let mut unpinned_for = None;
    loop {
        for ended in running.extract_if(.., |check| check.thread.is_finished()) {
            ended.thread.join().unwrap_or_else(|panic| resume_unwind(panic))?;
        }
        if is_list_a_file && list_read_at.elapsed() >= LIST_POLL_INTERVAL {
            list_problem.report(reread_list(invocation, watch, &mut list));
            list_read_at = Instant::now();
        }
        if arguments.unpin_others && unpinned_for.as_ref() != Some(&list) {
            let are_all_pinned = locked(models).iter().all(|model| model.is_pinned());
            // The check of a model that has just left the list could still pin it.
            if are_all_pinned && running.iter().all(|check| list.contains(&check.listed)) {
                let held = locked(models).iter().filter_map(|model| model.held.as_ref()?.cache_id()).collect();
                let unpinned = unpin_others(invocation, &list, held);
                unpinned_for = unpinned.is_ok().then(|| list.clone());
                pin_problem.report(unpinned);
            }
        }
        let wait = start_due_checks(watch, &mut running, scope)?;
        thread::sleep(wait.min(if running.is_empty() { LIST_POLL_INTERVAL } else { BUSY_POLL_INTERVAL }));
    }
}

/// Starts the checks that are due and can start, the longest due first. Returns the time until the next is due.
fn start_due_checks<'scope>(
    watch: &'scope Watch<'_>,
    running: &mut Vec<Running<'scope>>,
    scope: &'scope Scope<'scope, '_>,
) -> Result<Duration> {
    let now = Instant::now();
    let mut models = locked(&watch.models);
    let (fetching, mut waiting): (Vec<_>, Vec<_>) = models.iter_mut().partition(|model| model.is_fetching);
    let mut busy_stores: Vec<_> = fetching.iter().map(|model| model.store.clone()).collect();
    waiting.sort_by_key(|model| model.due);
    for model in waiting {
        if model.due > now {
            return Ok(model.due - now);
        }
        let is_store_busy = busy_stores.iter().filter(|store| **store == model.store).count() >= MOST_AT_ONCE_PER_STORE;
        // An earlier check of the model may still be running its command.
        if is_store_busy || running.iter().any(|check| check.listed.is_same_model(&model.listed)) {
            continue;
        }
        let listed = model.listed.clone();
        let thread = thread::Builder::new().spawn_scoped(scope, move || watch.check(&listed));
        let thread = thread.map_err(|error| Error::io("start", "a thread", &error))?;
        running.push(Running { listed: model.listed.clone(), thread });
        model.is_fetching = true;
        busy_stores.push(model.store.clone());
    }
    Ok(Duration::MAX)
}

/// Updates `list` from its file. A change is accepted only if a second read agrees, since the file may be half written.
fn reread_list(invocation: &Invocation<'_>, watch: &Watch<'_>, list: &mut Vec<ListedModel>) -> Result<()> {
    let first = listed_models(watch.arguments, watch.common)?;
    if first != *list {
        thread::sleep(LIST_POLL_INTERVAL / 2);
        if listed_models(watch.arguments, watch.common)? == first {
            *list = first;
            sync_with_list(&watch.models, list, invocation.loader);
        }
    }
    Ok(())
}

/// The last failure of a step that is repeated. One that persists is printed once, and not in every round.
#[derive(Default)]
struct Problem(Option<String>);

impl Problem {
    fn report(&mut self, outcome: Result<()>) {
        let problem = outcome.err().map(|error| error.to_string());
        if problem != self.0
            && let Some(message) = &problem
        {
            print_line(&format!("warning: {message}; going on"));
        }
        self.0 = problem;
    }
}
