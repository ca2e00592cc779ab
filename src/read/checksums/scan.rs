//! Checks all the checksums that a weight file has of itself, as its bytes go by from front to back.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::Arc;

use mega_cache::BLOCK_SIZE;

use super::decode::decode;
use crate::Result;
use crate::base::ranges::{merge, overlap};
use crate::base::runtime::blocking;
use crate::file::SourceFile;
use crate::format::{Checker, Checksum, Extent, Header};
use crate::memory::host::Buffer;
use crate::transfer;

/// The most of a file that a scan holds at a time.
pub(crate) const SCAN_WINDOW: u64 = 4 * BLOCK_SIZE;

/// What has failed its checksum.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum FailedChecksum {
    /// The extent of this number.
    Extent(usize),
    /// The payload or the file as a whole.
    Whole,
}

impl FailedChecksum {
    pub fn extent(self) -> Option<usize> {
        if let Self::Extent(number) = self { Some(number) } else { None }
    }
}

pub(super) fn has_checksum(extent: &Extent) -> bool {
    extent.checksum.is_some() && !extent.range.is_empty()
}

/// Whether the file with this header has any checksum of itself.
pub(crate) fn has_checksums(header: &Header) -> bool {
    !header.payload_checks.is_empty() || header.extents.iter().any(has_checksum)
}

/// A checksum of a range of the file. `C` is the expected value, or the state of its computation.
struct Check<C> {
    range: Range<u64>,
    subject: FailedChecksum,
    checksum: C,
}

pub(crate) struct ChecksumScan {
    header: Arc<Header>,
    /// The checks whose ranges the scan has not reached, by start.
    waiting: VecDeque<Check<Checksum>>,
    running: Vec<Check<Checker>>,
    failures: Vec<FailedChecksum>,
}

impl ChecksumScan {
    pub fn new(header: Arc<Header>) -> Self {
        let mut waiting = Vec::new();
        for (number, extent) in header.extents.iter().enumerate() {
            if let Some(checksum) = extent.checksum
                && has_checksum(extent)
                && !extent.has_decoded_checksum()
            {
                waiting.push(Check { range: extent.range.clone(), subject: FailedChecksum::Extent(number), checksum });
            }
        }
        for (range, checksum) in &header.payload_checks {
            waiting.push(Check { range: range.clone(), subject: FailedChecksum::Whole, checksum: *checksum });
        }
        waiting.sort_by_key(|check| check.range.start);
        Self { header, waiting: waiting.into(), running: Vec::new(), failures: Vec::new() }
    }

    /// The ranges of the file that the scan needs, in order. None is longer than [`SCAN_WINDOW`].
    pub fn windows(&self) -> Vec<Range<u64>> {
        let needed = merge(self.waiting.iter().map(|check| check.range.clone()).collect(), BLOCK_SIZE);
        let mut windows = Vec::new();
        for range in needed {
            for number in range.start / SCAN_WINDOW..range.end.div_ceil(SCAN_WINDOW) {
                let start = number * SCAN_WINDOW;
                windows.push(range.start.max(start)..range.end.min(start + SCAN_WINDOW));
            }
        }
        windows
    }

    /// Takes the `bytes` that the file has at `window`. Windows must come in order, and cover
    /// [`windows`](Self::windows).
    pub fn update(&mut self, window: Range<u64>, bytes: &[u8]) {
        while let Some(Check { range, subject, checksum }) =
            self.waiting.pop_front_if(|check| check.range.start <= window.end)
        {
            self.running.push(Check { range, subject, checksum: checksum.checker() });
        }
        for check in &mut self.running {
            if let Some((_, part)) = overlap(&check.range, &window) {
                check.checksum.update(&bytes[part]);
            }
        }
        for ended in self.running.extract_if(.., |check| check.range.end <= window.end) {
            if !ended.checksum.passes() {
                self.failures.push(ended.subject);
            }
        }
    }

    /// Ends the scan. Extents whose checksums are of their decoded bytes are read from `file` and checked now. Returns
    /// all that has failed, and whether this fetched.
    pub async fn finish(mut self, file: &Arc<SourceFile>) -> Result<(Vec<FailedChecksum>, bool)> {
        // An empty payload has a hash too.
        self.update(file.size..file.size, &[]);
        let extents = &self.header.extents;
        let mut to_decode: Vec<_> =
            (0..extents.len()).filter(|number| extents[*number].has_decoded_checksum()).collect();
        to_decode.sort_by_key(|number| extents[*number].range.start);
        let window_of = |number: &usize| extents[*number].range.start / SCAN_WINDOW;
        let mut fetched = false;
        for group in to_decode.chunk_by(|a, b| window_of(a) == window_of(b)) {
            let start = extents[group[0]].range.start;
            let end = group.iter().map(|number| extents[*number].range.end).max().unwrap_or(start);
            let (bytes, report) = transfer::read_range(file, start..end).await?;
            fetched |= report.fetched;
            let (header, group) = (self.header.clone(), group.to_vec());
            self.failures.extend(blocking(move || check_decoded(&header, &group, start, &bytes)).await?);
        }
        Ok((self.failures, fetched))
    }
}

/// Decodes the extents `numbers` out of `bytes`, which the file has at `start`, and returns those that fail.
fn check_decoded(header: &Header, numbers: &[usize], start: u64, bytes: &[u8]) -> Result<Vec<FailedChecksum>> {
    let mut failures = Vec::new();
    for &number in numbers {
        let extent = &header.extents[number];
        let stored = &bytes[(extent.range.start - start) as usize..(extent.range.end - start) as usize];
        if decode(extent, stored, &mut Buffer::with_len(extent.size)?, true)?.is_some() {
            failures.push(FailedChecksum::Extent(number));
        }
    }
    Ok(failures)
}
