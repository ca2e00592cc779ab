//! `mega prefetch --watch`: keeps a list of models cached, at their latest versions.
//!
//! One thread prefetches one model at a time, whichever is due first. A failure never ends the watch: the model keeps
//! the version that it has, and is tried again after a growing delay. `state` has what is known about each model, and
//! `server` reports that over HTTP.

mod server;
mod state;

use std::convert::Infallible;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use serde_json::json;

use self::state::{SharedModels, needs_only_room, next_due, sync_with_list};
use super::args::Prefetch;
use super::console::{Console, print_error, print_line};
use super::invocation::Invocation;
use super::model_list::{ListedModel, listed_models};
use super::output::print;
use super::pins::{retry_evicting_others, unpin_others};
use super::prefetch::folder_json;
use super::sharing::warn_if_private;
use super::text::{HOW_TO_CHOOSE_FILES, print_left_out};
use crate::base::options::{invalid_setting, parse_duration};
use crate::base::os;
use crate::base::runtime::locked;
use crate::{ErrorKind, PrefetchOptions, Result};

/// How often the list file is read.
const LIST_POLL_INTERVAL: Duration = Duration::from_secs(1);
const MAX_INTERVAL: Duration = Duration::from_secs(365 * 86_400);

/// Watches the listed models. Returns only if it cannot start, or cannot print.
pub(super) fn watch(invocation: &mut Invocation<'_>, arguments: &Prefetch) -> Result<Infallible> {
    let interval = parse_duration(arguments.interval.trim())
        .filter(|time| !time.is_zero() && *time <= MAX_INTERVAL)
        .ok_or_else(|| invalid_setting("--interval", &arguments.interval, "a time such as 60s or 5m"))?;
    let mut list = listed_models(arguments, invocation.common)?;
    let models = SharedModels::default();
    sync_with_list(&models, &list);
    let _server = match &arguments.listen {
        Some(address) => Some(server::start(address, invocation.loader, &models)?),
        None => None,
    };
    // Only a regular file is read again, since a pipe can be read just once.
    let is_list_a_file =
        arguments.list.as_deref().is_some_and(|path| os::absolute(path).is_ok_and(|path| path.is_file()));
    let is_offline = invocation.loader.context.options.offline;

    // The list for which the other pins were last removed.
    let mut unpinned_for = None;
    let mut last_problem = None;
    let mut has_warned_of_privacy = false;
    loop {
        let mut problem = None;
        if is_list_a_file {
            problem = reread_list(invocation, arguments, &mut list).err();
        }
        sync_with_list(&models, &list);
        let are_all_pinned = locked(&models).iter().all(|model| model.is_pinned(is_offline));
        if arguments.unpin_others && are_all_pinned && unpinned_for.as_ref() != Some(&list) {
            match unpin_others(invocation, &list) {
                Ok(()) => unpinned_for = Some(list.clone()),
                Err(error) => problem = Some(error),
            }
        }
        // A problem that persists is printed once, and not in every round.
        let problem = problem.map(|error| error.to_string());
        if problem != last_problem
            && let Some(message) = &problem
        {
            print_line(&format!("warning: {message}; going on"));
        }
        last_problem = problem;

        match next_due(&models) {
            Some((index, Duration::ZERO)) => {
                let new_folder = refresh(invocation, arguments, &models, index, interval)?;
                if !has_warned_of_privacy {
                    has_warned_of_privacy = warn_if_private(invocation.loader, new_folder.as_deref());
                }
            }
            Some((_, wait)) => std::thread::sleep(wait.min(LIST_POLL_INTERVAL)),
            None => std::thread::sleep(LIST_POLL_INTERVAL),
        }
    }
}

/// Updates `list` from its file. A change is accepted only if a second read agrees, since the file may be half written.
fn reread_list(invocation: &Invocation<'_>, arguments: &Prefetch, list: &mut Vec<ListedModel>) -> Result<()> {
    let first = listed_models(arguments, invocation.common)?;
    if first != *list {
        std::thread::sleep(LIST_POLL_INTERVAL / 2);
        if listed_models(arguments, invocation.common)? == first {
            *list = first;
        }
    }
    Ok(())
}

/// Prefetches the model at `index`, and schedules its next turn. If its folder has changed, prints and returns the
/// folder.
fn refresh(
    invocation: &mut Invocation<'_>,
    arguments: &Prefetch,
    models: &SharedModels,
    index: usize,
    interval: Duration,
) -> Result<Option<PathBuf>> {
    let (listed, verified) = {
        let model = &locked(models)[index];
        (model.listed.clone(), model.recently_verified_version(Instant::now()))
    };
    let options = PrefetchOptions { needs_latest: Some(false), verified: verified.clone(), ..arguments.options() };
    // A new console restarts the delay before progress is shown, so a quick round shows none.
    invocation.console = Console::new(invocation.loader);
    let mut outcome = invocation.console.wait_for(invocation.loader.hold(listed.source(), options.clone()));
    locked(models)[index].lacks_room = outcome.as_ref().is_err_and(|error| error.kind() == ErrorKind::NoSpace);
    if arguments.unpin_others && needs_only_room(models, index) {
        let list: Vec<_> = locked(models).iter().map(|model| model.listed.clone()).collect();
        outcome =
            outcome.or_else(|no_room| retry_evicting_others(invocation, listed.source(), &options, &list, no_room));
    }
    invocation.loader.context.reporter.start_afresh();

    let folder = match outcome {
        Ok(folder) => folder,
        Err(error) => {
            print_error(&error);
            locked(models)[index].record_failure(interval);
            return Ok(None);
        }
    };
    let was_verified = verified.as_ref() != Some(&folder.version);
    if locked(models)[index].holds(folder.path()) {
        locked(models)[index].record_success(folder, was_verified, interval);
        return Ok(None);
    }
    print_left_out(folder.left_out(), HOW_TO_CHOOSE_FILES);
    let path = folder.path().to_owned();
    let line = if invocation.common.json {
        json!({"models": [folder_json(&listed, &folder)], "stats": invocation.loader.stats()}).to_string()
    } else {
        path.display().to_string()
    };
    // Record the folder before printing it, so that whoever reads the line finds the model ready.
    locked(models)[index].record_success(folder, was_verified, interval);
    print(&format!("{line}\n"))?;
    Ok(Some(path))
}
