//! `mega prefetch --watch`: keeps a list of models cached, at their latest versions.

mod server;

use std::convert::Infallible;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant, SystemTime};

use mega_cache::Key;
use serde_json::json;

use super::args::Prefetch;
use super::commands::{Session, describe_folder};
use super::console::{Console, complain, say};
use super::list::{self, Wanted};
use crate::options::{expected, parse_duration};
use crate::runtime::locked;
use crate::{HeldFolder, PrefetchOptions, Result, os};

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
        // A pipe can be read only once.
        let is_reread =
            arguments.list.as_deref().is_some_and(|path| os::absolute(path).is_ok_and(|path| path.is_file()));
        loop {
            let mut trouble = is_reread.then(|| self.reread(arguments, &mut wanted).err()).flatten();
            follow(&board, &wanted);
            if arguments.unpin_others && unpinned_for.as_ref() != Some(&wanted) {
                trouble = self.unpin_others(&wanted).map(|()| unpinned_for = Some(wanted.clone())).err().or(trouble);
            }
            if let Some(error) = trouble.as_ref().filter(|error| error.to_string() != complaint) {
                say(&format!("warning: {error}; going on"));
            }
            complaint = trouble.map(|error| error.to_string()).unwrap_or_default();

            let next = locked(&board).iter().enumerate().map(|(place, model)| (model.due, place)).min();
            match next.map(|(due, place)| (due.saturating_duration_since(Instant::now()), place)) {
                Some((Duration::ZERO, place)) => self.refresh(arguments, &board, place, interval)?,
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

    fn refresh(&mut self, arguments: &Prefetch, board: &Board, place: usize, interval: Duration) -> Result<()> {
        let (wanted, verified) = {
            let model = &locked(board)[place];
            (model.wanted.clone(), model.lately_verified(Instant::now()))
        };
        let options = PrefetchOptions { accepts_stale: true, verified: verified.clone(), ..arguments.options() };
        // Progress shows only once this round has taken a while.
        self.console = Console::new(self.loader);
        let outcome = self.console.watch(self.loader.hold(wanted.source(), options));
        self.loader.context.start_afresh();
        let folder = outcome.inspect_err(complain).ok();

        let mut models = locked(board);
        let model = &mut models[place];
        let news = folder.as_ref().filter(|folder| model.is_news(folder)).map(|folder| match self.common.json {
            true => json!({"models": [describe_folder(&wanted, folder)], "stats": self.loader.stats()}).to_string(),
            false => folder.path().display().to_string(),
        });
        if folder.as_ref().is_some_and(|folder| verified.as_ref() != Some(&folder.version)) {
            model.verified = Some(Instant::now());
        }
        model.note(folder, interval);
        drop(models);
        news.map_or(Ok(()), |line| super::print(&format!("{line}\n")))
    }
}

impl Watched {
    /// The version that it holds, unless that is due to be read again.
    fn lately_verified(&self, now: Instant) -> Option<Key> {
        let held = self.held.as_ref().filter(|_| self.verified.is_some_and(|time| now - time < VERIFY_EVERY))?;
        Some(held.version.clone())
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
                failures: 0,
                backoff: TICK,
                due,
            });
        }
    }
}
