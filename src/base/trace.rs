//! Writes a timeline in Chrome's trace format, which Perfetto opens.
//!
//! Each stage is shown as a process. Operations that overlap in time go on different tracks, which are shown as
//! threads.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::io::{self, Write};

use mega_remote::{Meter, Span};
use serde_json::json;

/// Perfetto needs a thread's id to be unique among all processes, so each process gets a range of this many.
const THREAD_IDS_PER_PROCESS: usize = 100_000;

/// Writes the operations that the meters have kept. Each meter comes with the name of its stage.
pub(super) fn write(stages: &[(&str, &Meter)], to: &mut impl Write) -> io::Result<()> {
    write!(to, r#"{{"traceEvents":["#)?;
    for (pid, &(stage, meter)) in (1..).zip(stages) {
        let separator = if pid == 1 { "" } else { "," };
        let process = json!({"ph": "M", "name": "process_name", "pid": pid, "args": {"name": stage}});
        write!(to, "{separator}\n{process}")?;

        let mut spans = meter.spans();
        spans.sort_by_key(|span| span.start);
        let mut tracks = Tracks::default();
        for Span { start, end, label } in spans {
            let name = json!(label.as_deref().unwrap_or(stage));
            let tid = pid * THREAD_IDS_PER_PROCESS + tracks.assign(start, end);
            let duration = end - start;
            writeln!(to, ",")?;
            write!(to, r#"{{"ph":"X","name":{name},"pid":{pid},"tid":{tid},"ts":{start},"dur":{duration}}}"#)?;
        }
    }
    writeln!(to, "\n]}}")
}

/// The tracks of one stage: the time at which each becomes free, and its number. The earliest is on top.
#[derive(Default)]
struct Tracks(BinaryHeap<Reverse<(u64, usize)>>);

impl Tracks {
    /// The number of a track that is free from `start` to `end`. Calls must come in the order of their starts.
    fn assign(&mut self, start: u64, end: u64) -> usize {
        let track = match self.0.peek() {
            Some(&Reverse((free_from, track))) if free_from <= start => {
                self.0.pop();
                track
            }
            _ => self.0.len(),
        };
        self.0.push(Reverse((end, track)));
        track
    }
}
