//! Progress and warnings, on standard error.

use std::convert::Infallible;
use std::io::{IsTerminal, Write};
use std::time::{Duration, Instant};

use indicatif::{ProgressBar, ProgressStyle};
use tracing::Level;
use tracing_subscriber::filter::filter_fn;
use tracing_subscriber::prelude::*;

use crate::error::size;
use crate::{Error, Loader, Progress, block_on_with};

/// A run shorter than this shows no progress.
const BAR_AFTER: Duration = Duration::from_millis(300);
/// Where there is no terminal.
const LINE_EVERY: Duration = Duration::from_secs(5);
const BAR: &str = "{wide_bar} {decimal_bytes} of {decimal_total_bytes}  {decimal_bytes_per_sec}  {eta} left";

pub(super) struct Console {
    loader: Loader,
    /// When progress is next shown, unless it is never.
    due: Option<Instant>,
    draws: bool,
    bar: Option<ProgressBar>,
}

pub(super) fn say(line: &str) {
    // Unlike `eprintln!`, this does not panic if the stream is closed.
    let _ = writeln!(std::io::stderr(), "{line}");
}

pub(super) fn complain(error: &Error) {
    say(&format!("error: {error}\nhint: {}", error.hint()));
}

impl Console {
    pub fn new(loader: &Loader) -> Self {
        let tuning = &loader.context.options.tuning;
        if tuning.debug_log {
            // Other crates log URLs and headers whole. Warnings are shown in their own way.
            let ours = filter_fn(|event| event.target().starts_with("mega") && *event.level() > Level::WARN);
            let lines = tracing_subscriber::fmt::layer().with_writer(std::io::stderr).with_target(false);
            let _ = tracing_subscriber::registry().with(lines.with_filter(ours)).try_init();
        }
        let draws = std::io::stderr().is_terminal() && !tuning.debug_log;
        let due = tuning.show_progress.then(|| Instant::now() + if draws { BAR_AFTER } else { LINE_EVERY });
        Self { loader: loader.clone(), due, draws, bar: None }
    }

    /// Waits for `work`, showing how it goes.
    pub fn watch<T>(&mut self, work: impl Future<Output = T>) -> T {
        let Ok(output) = block_on_with(work, || {
            self.show_warnings();
            self.show_progress();
            Ok::<_, Infallible>(())
        });
        if let Some(bar) = self.bar.take() {
            bar.finish_and_clear();
        }
        self.show_warnings();
        output
    }

    pub fn show_warnings(&self) {
        let announcements = self.loader.take_announcements().into_iter().map(|text| format!("mega: {text}"));
        for line in announcements.chain(self.loader.take_warnings().into_iter().map(|text| format!("warning: {text}")))
        {
            let show = || say(&line);
            self.bar.as_ref().map_or_else(show, |bar| bar.suspend(show));
        }
    }

    fn show_progress(&mut self) {
        let Progress { done, total } = self.loader.progress();
        if self.due.is_none_or(|due| Instant::now() < due) {
            return;
        }
        if self.draws && total > 0 {
            let style = || ProgressStyle::with_template(BAR).expect("the template is valid");
            let bar = self.bar.get_or_insert_with(|| ProgressBar::new(total).with_style(style()).with_position(done));
            bar.set_length(total);
            bar.set_position(done);
        } else if !self.draws {
            let retries = self.loader.stats().retries;
            let retries = if retries > 0 { format!(", {retries} retries") } else { String::new() };
            let state = if total > 0 { format!("{} of {}", size(done), size(total)) } else { "reading headers".into() };
            say(&format!("mega: {state}{retries}"));
            self.due = Some(Instant::now() + LINE_EVERY);
        }
    }
}
