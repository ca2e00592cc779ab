//! Progress and warnings, on standard error.

use std::collections::VecDeque;
use std::convert::Infallible;
use std::io::{IsTerminal, Write};
use std::time::{Duration, Instant};

use indicatif::{HumanDuration, ProgressBar, ProgressStyle};
use tracing::Level;
use tracing_subscriber::filter::filter_fn;
use tracing_subscriber::prelude::*;

use crate::base::error::size;
use crate::{Error, Loader, Phase, Progress, block_on_with};

/// A run shorter than this shows no progress.
const BAR_AFTER: Duration = Duration::from_millis(300);
/// Where there is no terminal.
const LINE_EVERY: Duration = Duration::from_secs(5);
const BAR: &str = "{prefix}{wide_bar} {decimal_bytes} of {decimal_total_bytes}{msg}";
/// The speed is the average over this long. Parts of an upload end in bursts, which a shorter time would follow.
const SPEED_WINDOW: Duration = Duration::from_secs(60);

pub(super) struct Console {
    loader: Loader,
    /// When progress is next shown, unless it is never.
    due: Option<Instant>,
    draws: bool,
    bar: Option<ProgressBar>,
    pace: Pace,
}

/// How fast the current phase goes.
#[derive(Default)]
struct Pace {
    phase: Option<Phase>,
    /// The bytes that were done at each time, oldest first.
    samples: VecDeque<(Instant, u64)>,
}

impl Pace {
    fn record(&mut self, now: Instant, progress: Progress) {
        let has_restarted = self.samples.back().is_some_and(|(_, done)| progress.done < *done);
        // Until there is a total, the time goes to other things, such as headers.
        if progress.phase != self.phase || has_restarted || progress.total == 0 {
            self.samples.clear();
        }
        self.phase = progress.phase;
        self.samples.push_back((now, progress.done));
        while self.samples.front().is_some_and(|(then, _)| now - *then > SPEED_WINDOW) {
            self.samples.pop_front();
        }
    }

    /// The bytes a second, and the time until `total` is reached. `None` while nothing moves, and at the end.
    fn estimate(&self, total: u64) -> Option<(u64, Duration)> {
        let (&(start, done_then), &(now, done)) = self.samples.front().zip(self.samples.back())?;
        if done == done_then || done >= total {
            return None;
        }
        let speed = (done - done_then) as f64 / (now - start).as_secs_f64();
        let seconds_left = ((total - done) as f64 / speed).ceil();
        Some((speed as u64, Duration::from_secs_f64(seconds_left.min(u32::MAX.into()))))
    }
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
        Self { loader: loader.clone(), due, draws, bar: None, pace: Pace::default() }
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
        let progress = self.loader.progress();
        self.pace.record(Instant::now(), progress);
        if self.due.is_none_or(|due| Instant::now() < due) {
            return;
        }
        if !self.draws {
            self.print_line(progress);
        } else if progress.total > 0 {
            self.draw_bar(progress);
        }
    }

    fn draw_bar(&mut self, Progress { done, total, phase }: Progress) {
        let style = || ProgressStyle::with_template(BAR).expect("the template is valid");
        let prefix = phase.map(|phase| format!("{phase} ")).unwrap_or_default();
        let estimate = self.pace.estimate(total);
        let message = estimate.map(|(speed, left)| format!("  {}/s  {:#} left", size(speed), HumanDuration(left)));
        let bar =
            self.bar.get_or_insert_with(|| ProgressBar::new(total).with_style(style()).with_prefix(prefix.clone()));
        bar.update(|state| {
            state.set_len(total);
            state.set_pos(done);
        });
        bar.set_prefix(prefix);
        bar.set_message(message.unwrap_or_default());
    }

    fn print_line(&mut self, Progress { done, total, phase }: Progress) {
        let mut line = match phase {
            Some(phase) => format!("mega: {phase} {} of {}", size(done), size(total)),
            None if total > 0 => format!("mega: {} of {}", size(done), size(total)),
            None => "mega: reading headers".into(),
        };
        if let Some((_, left)) = self.pace.estimate(total).filter(|_| phase.is_some()) {
            line += &format!(", {:#} left", HumanDuration(left));
        }
        let retries = self.loader.stats().retries;
        if retries > 0 {
            line += &format!(", {retries} retries");
        }
        say(&line);
        self.due = Some(Instant::now() + LINE_EVERY);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_time_left_goes_by_the_speed_of_the_current_phase() {
        let (mut pace, start) = (Pace::default(), Instant::now());
        let mut estimate = |seconds, done, phase| {
            pace.record(start + Duration::from_secs(seconds), Progress { done, total: 1000, phase: Some(phase) });
            pace.estimate(1000)
        };
        assert_eq!(estimate(0, 0, Phase::Hashing), None);
        assert_eq!(estimate(1, 500, Phase::Hashing), Some((500, Duration::from_secs(1))));
        assert_eq!(estimate(2, 0, Phase::Sending), None);
        assert_eq!(estimate(12, 100, Phase::Sending), Some((10, Duration::from_secs(90))));
    }
}
