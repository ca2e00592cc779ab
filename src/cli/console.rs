//! Shows progress, warnings and errors on standard error.
//!
//! A terminal gets a progress bar. Anything else, such as a log, gets a line every few seconds.

use std::collections::VecDeque;
use std::io::{IsTerminal, Write};
use std::time::{Duration, Instant};

use indicatif::{HumanDuration, ProgressBar, ProgressStyle};
use tracing::Level;
use tracing_subscriber::filter::filter_fn;
use tracing_subscriber::prelude::*;

use crate::base::error::{printable, size};
use crate::{Error, Loader, Phase, Progress, block_on_with};

/// A run that is shorter than this shows no progress bar.
const BAR_DELAY: Duration = Duration::from_millis(300);
/// The time between lines of progress, where there is no terminal.
const LINE_INTERVAL: Duration = Duration::from_secs(5);
const BAR_TEMPLATE: &str = "{prefix}{wide_bar} {decimal_bytes} of {decimal_total_bytes}{msg}";
/// The speed is averaged over this long. The parts of an upload finish in bursts, so a shorter average would jump
/// about.
const SPEED_WINDOW: Duration = Duration::from_secs(60);

/// Shows the progress and the warnings of a loader while the command waits for it.
pub(super) struct Console {
    loader: Loader,
    /// When progress is next shown. `None` if it is switched off.
    next_update: Option<Instant>,
    /// Whether progress is drawn as a bar, and not printed as lines.
    has_bar: bool,
    bar: Option<ProgressBar>,
    speedometer: Speedometer,
    /// What each line of progress starts with.
    line_start: String,
}

/// Measures the speed of the current phase.
#[derive(Default)]
struct Speedometer {
    phase: Option<Phase>,
    /// How many bytes were done at each time, oldest first.
    samples: VecDeque<(Instant, u64)>,
}

impl Speedometer {
    fn record(&mut self, now: Instant, progress: Progress) {
        let has_restarted = self.samples.back().is_some_and(|(_, done)| progress.done < *done);
        // Until the total is known, the time is spent on other things, such as reading headers, and must not count.
        if progress.phase != self.phase || has_restarted || progress.total == 0 {
            self.samples.clear();
        }
        self.phase = progress.phase;
        self.samples.push_back((now, progress.done));
        while self.samples.front().is_some_and(|(then, _)| now - *then > SPEED_WINDOW) {
            self.samples.pop_front();
        }
    }

    /// The speed in bytes a second, and the time until `total` is reached. `None` while nothing moves, and at the end.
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

/// Prints a line to standard error.
pub(super) fn print_line(line: &str) {
    // Unlike `eprintln!`, this does not panic if the stream is closed.
    let _ = writeln!(std::io::stderr(), "{line}");
}

/// Prints an error and its hint to standard error.
pub(super) fn print_error(error: &Error) {
    print_line(&format!("error: {error}\nhint: {}", error.hint()));
}

impl Console {
    /// Creates the console of `loader`. With `--verbose`, this also sends the library's log to standard error.
    pub fn new(loader: &Loader) -> Self {
        let tuning = &loader.context.options.tuning;
        if tuning.debug_log {
            // Leave out other crates, which log URLs and headers with their secrets, and warnings, which are shown
            // below.
            let ours = filter_fn(|event| event.target().starts_with("mega") && *event.level() > Level::WARN);
            let lines = tracing_subscriber::fmt::layer().with_writer(std::io::stderr).with_target(false);
            let _ = tracing_subscriber::registry().with(lines.with_filter(ours)).try_init();
        }
        Self::with(loader, std::io::stderr().is_terminal() && !tuning.debug_log, "mega:".into())
    }

    /// The console of work on `subject` that runs beside other work. Its progress is lines that name the subject.
    pub fn for_one_of_many(loader: &Loader, subject: &str) -> Self {
        Self::with(loader, false, format!("mega: {}:", printable(subject)))
    }

    fn with(loader: &Loader, has_bar: bool, line_start: String) -> Self {
        let delay = if has_bar { BAR_DELAY } else { LINE_INTERVAL };
        let next_update = loader.context.options.tuning.show_progress.then(|| Instant::now() + delay);
        let speedometer = Speedometer::default();
        Self { loader: loader.clone(), next_update, has_bar, bar: None, speedometer, line_start }
    }

    /// Blocks until `work` is done, and shows its progress and warnings meanwhile.
    pub fn wait_for<T>(&mut self, work: impl Future<Output = T>) -> T {
        self.wait_while(|| true, work).expect("the work is never cancelled")
    }

    /// Waits as [`wait_for`](Self::wait_for) does, but cancels the work and returns `None` once it is not wanted.
    pub fn wait_while<T>(&mut self, is_wanted: impl Fn() -> bool, work: impl Future<Output = T>) -> Option<T> {
        let output = block_on_with(work, || {
            self.show_warnings();
            self.show_progress();
            if is_wanted() { Ok(()) } else { Err(()) }
        });
        if let Some(bar) = self.bar.take() {
            bar.finish_and_clear();
        }
        self.show_warnings();
        output.ok()
    }

    /// Prints the loader's announcements and warnings that have not been shown yet.
    pub fn show_warnings(&self) {
        let announcements = self.loader.take_announcements().into_iter().map(|text| format!("mega: {text}"));
        let warnings = self.loader.take_warnings().into_iter().map(|text| format!("warning: {text}"));
        for line in announcements.chain(warnings) {
            match &self.bar {
                Some(bar) => bar.suspend(|| print_line(&line)),
                None => print_line(&line),
            }
        }
    }

    fn show_progress(&mut self) {
        let progress = self.loader.progress();
        self.speedometer.record(Instant::now(), progress);
        if self.next_update.is_none_or(|next_update| Instant::now() < next_update) {
            return;
        }
        if !self.has_bar {
            self.print_progress_line(progress);
        } else if progress.total > 0 {
            self.draw_bar(progress);
        }
    }

    fn draw_bar(&mut self, Progress { done, total, phase }: Progress) {
        let style = || ProgressStyle::with_template(BAR_TEMPLATE).expect("the template is valid");
        let prefix = phase.map(|phase| format!("{phase} ")).unwrap_or_default();
        let estimate = self.speedometer.estimate(total);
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

    fn print_progress_line(&mut self, Progress { done, total, phase }: Progress) {
        let mut line = match phase {
            Some(phase) => format!("{phase} {} of {}", size(done), size(total)),
            None if total > 0 => format!("{} of {}", size(done), size(total)),
            None => "reading headers".into(),
        };
        if phase.is_some()
            && let Some((_, left)) = self.speedometer.estimate(total)
        {
            line += &format!(", {:#} left", HumanDuration(left));
        }
        let retries = self.loader.stats().retries;
        if retries > 0 {
            line += &format!(", {retries} {}", if retries == 1 { "retry" } else { "retries" });
        }
        print_line(&format!("{} {line}", self.line_start));
        self.next_update = Some(Instant::now() + LINE_INTERVAL);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_time_left_goes_by_the_speed_of_the_current_phase() {
        let (mut speedometer, start) = (Speedometer::default(), Instant::now());
        let mut estimate = |seconds, done, phase| {
            speedometer
                .record(start + Duration::from_secs(seconds), Progress { done, total: 1000, phase: Some(phase) });
            speedometer.estimate(1000)
        };
        assert_eq!(estimate(0, 0, Phase::Hashing), None);
        assert_eq!(estimate(1, 500, Phase::Hashing), Some((500, Duration::from_secs(1))));
        assert_eq!(estimate(2, 0, Phase::Sending), None);
        assert_eq!(estimate(12, 100, Phase::Sending), Some((10, Duration::from_secs(90))));
    }
}
