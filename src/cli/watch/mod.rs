//! `mega prefetch --watch`: keeps a list of models cached, at their latest versions.

mod server;

use std::convert::Infallible;
use std::path::PathBuf;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant, SystemTime};

use mega_cache::Key;
use serde_json::json;

use super::args::Prefetch;
use super::commands::{Session, TO_CHOOSE, describe_folder, name_left_out};
use super::console::{Console, complain, say};
use super::list::{self, Wanted};
use crate::base::options::{expected, parse_duration};
use crate::base::os;
use crate::base::runtime::locked;
use crate::{ErrorKind, HeldFolder, PrefetchOptions, Result};

/// How often the list is read, and the first wait after a failure.
const TICK: Duration = Duration::from_secs(1);
const LONGEST_INTERVAL: Duration = Duration::from_secs(365 * 86_400);
/// How often a version that stays is read against its CRCs again.
const VERIFY_EVERY: Duration = Duration::from_secs(86_400);

struct Watched {
    wanted: Wanted,
    /// Its latest whole version.
    held: Option<HeldFolder>,
    /// When the store last said that it is.
    confirmed: Option<SystemTime>,
    /// When `held` was last read against its CRCs.
    verified: Option<Instant>,
    /// Whether its last prefetch found it in the store, and no room for it in the cache.
    lacks_room: bool,
    failures: u64,
    /// The wait after the next failure.
    backoff: Duration,
    due: Instant,
}

/// Shared with the server, and never locked while work is done.
type Board = Arc<Mutex<Vec<Watched>>>;

impl Session<'_> {
    /// Returns only if it cannot start, or cannot print.
    pub fn watch(mut self, arguments: &Prefetch) -> Result<Infallible> {
        let interval = parse_duration(arguments.interval.trim());
        let interval = interval.filter(|time| !time.is_zero() && *time <= LONGEST_INTERVAL);
        let interval =
            interval.ok_or_else(|| expected("--interval", &arguments.interval, "a time such as 60s or 5m"))?;
        let (board, mut wanted) = (Board::default(), list::wanted(arguments, self.common)?);
        follow(&board, &wanted);
        let _server =
            arguments.listen.as_ref().map(|address| server::start(address, self.loader, &board)).transpose()?;
        let (mut unpinned_for, mut complaint) = (None, String::new());
        let mut has_warned = false;
        // A pipe can be read only once.
        let is_reread =
            arguments.list.as_deref().is_some_and(|path| os::absolute(path).is_ok_and(|path| path.is_file()));
        loop {
            let mut trouble = is_reread.then(|| self.reread(arguments, &mut wanted).err()).flatten();
            follow(&board, &wanted);
            let is_offline = self.loader.context.options.offline;
            let are_all_pinned = locked(&board).iter().all(|model| model.is_pinned(is_offline));
            if arguments.unpin_others && are_all_pinned && unpinned_for.as_ref() != Some(&wanted) {
                trouble = self.unpin_others(&wanted).map(|()| unpinned_for = Some(wanted.clone())).err().or(trouble);
            }
            if let Some(error) = trouble.as_ref().filter(|error| error.to_string() != complaint) {
                say(&format!("warning: {error}; going on"));
            }
            complaint = trouble.map(|error| error.to_string()).unwrap_or_default();

            let next = locked(&board).iter().enumerate().map(|(place, model)| (model.due, place)).min();
            match next.map(|(due, place)| (due.saturating_duration_since(Instant::now()), place)) {
                Some((Duration::ZERO, place)) => {
                    let new_folder = self.refresh(arguments, &board, place, interval)?;
                    has_warned = has_warned || self.warn_if_closed(new_folder.as_deref());
                }
                later => std::thread::sleep(later.map_or(TICK, |(wait, _)| wait.min(TICK))),
            }
        }
    }

    /// A changed list counts only once it has stood still, since it may be in the middle of being written.
    fn reread(&self, arguments: &Prefetch, wanted: &mut Vec<Wanted>) -> Result<()> {
        let first = list::wanted(arguments, self.common)?;
        if first != *wanted {
            std::thread::sleep(TICK / 2);
            if list::wanted(arguments, self.common)? == first {
                *wanted = first;
            }
        }
        Ok(())
    }

    /// Prefetches one model. If its folder has changed, prints and returns that.
    fn refresh(
        &mut self,
        arguments: &Prefetch,
        board: &Board,
        place: usize,
        interval: Duration,
    ) -> Result<Option<PathBuf>> {
        let (wanted, verified) = {
            let model = &locked(board)[place];
            (model.wanted.clone(), model.lately_verified(Instant::now()))
        };
        let options = PrefetchOptions { accepts_stale: true, verified: verified.clone(), ..arguments.options() };
        // Progress shows only once this round has taken a while.
        self.console = Console::new(self.loader);
        let mut outcome = self.console.watch(self.loader.hold(wanted.source(), options.clone()));
        locked(board)[place].lacks_room = outcome.as_ref().is_err_and(|error| error.kind() == ErrorKind::NoSpace);
        if arguments.unpin_others && needs_only_room(board, place) {
            let list: Vec<_> = locked(board).iter().map(|model| model.wanted.clone()).collect();
            outcome =
                outcome.or_else(|no_room| self.hold_in_place_of_others(wanted.source(), &options, &list, no_room));
        }
        self.loader.context.reporter.start_afresh();
        let folder = outcome.inspect_err(complain).ok();

        let mut models = locked(board);
        let model = &mut models[place];
        let changed = folder.as_ref().filter(|folder| model.is_news(folder));
        name_left_out(changed.map(HeldFolder::left_out).unwrap_or_default(), TO_CHOOSE);
        let new_folder = changed.map(|folder| folder.path().to_owned());
        let news = changed.map(|folder| match self.common.json {
            true => json!({"models": [describe_folder(&wanted, folder)], "stats": self.loader.stats()}).to_string(),
            false => folder.path().display().to_string(),
        });
        if folder.as_ref().is_some_and(|folder| verified.as_ref() != Some(&folder.version)) {
            model.verified = Some(Instant::now());
        }
        model.note(folder, interval);
        drop(models);
        news.map_or(Ok(()), |line| super::print(&format!("{line}\n")))?;
        Ok(new_folder)
    }
}

impl Watched {
    /// The version that it holds, unless that is due to be read again.
    fn lately_verified(&self, now: Instant) -> Option<Key> {
        let held = self.held.as_ref().filter(|_| self.verified.is_some_and(|time| now - time < VERIFY_EVERY))?;
        Some(held.version.clone())
    }

    /// With `--pin`: whether a prefetch has pinned it. A stale version is pinned only offline.
    fn is_pinned(&self, is_offline: bool) -> bool {
        self.held.is_some() && (self.confirmed.is_some() || is_offline)
    }

    fn is_news(&self, folder: &HeldFolder) -> bool {
        self.held.as_ref().is_none_or(|held| held.path() != folder.path())
    }

    fn note(&mut self, folder: Option<HeldFolder>, interval: Duration) {
        let wait = match folder {
            Some(folder) => {
                self.confirmed = (!folder.is_stale()).then(SystemTime::now).or(self.confirmed);
                (self.held, self.backoff) = (Some(folder), TICK);
                interval
            }
            None => {
                self.held.take_if(|folder| !folder.path().exists());
                let wait = self.backoff.min(interval);
                (self.failures, self.backoff) = (self.failures + 1, wait * 2);
                wait
            }
        };
        // Nodes that started together drift apart.
        self.due = Instant::now() + wait.mul_f64(0.9 + fastrand::f64() / 5.0);
    }
}

/// Whether the model at `place` lacks room, and nothing else keeps the list from being cached.
fn needs_only_room(board: &Board, place: usize) -> bool {
    let models = locked(board);
    models[place].lacks_room && models.iter().all(|model| model.held.is_some() || model.lacks_room)
}

/// Lets go of the models that are no longer wanted, and adds the new ones.
fn follow(board: &Board, list: &[Wanted]) {
    let mut models = locked(board);
    models.retain(|model| list.contains(&model.wanted));
    for wanted in list {
        if !models.iter().any(|model| model.wanted == *wanted) {
            let (wanted, due) = (wanted.clone(), Instant::now());
            models.push(Watched {
                wanted,
                held: None,
                confirmed: None,
                verified: None,
                lacks_room: false,
                failures: 0,
                backoff: TICK,
                due,
            });
        }
    }
}
