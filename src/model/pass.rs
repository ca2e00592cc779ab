//! Checks all the checksums that a weight file has of itself, as its bytes go by.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::Arc;

use mega_cache::BLOCK_SIZE;

use super::assemble::decode;
use crate::Result;
use crate::base::ranges::{merge, overlap};
use crate::base::runtime::blocking;
use crate::format::{Checker, Extent, Header};
use crate::memory::host::Buffer;
use crate::transfer::{self, SourceFile};

/// What a pass holds of a file at a time.
pub(super) const WINDOW: u64 = 4 * BLOCK_SIZE;

/// The number of an extent, or `None` for the payload.
pub(super) type Subject = Option<usize>;

pub(super) fn is_summed(extent: &Extent) -> bool {
    extent.checksum.is_some() && !extent.range.is_empty()
}

pub(crate) fn has_checks(header: &Header) -> bool {
    !header.payload_checks.is_empty() || header.extents.iter().any(is_summed)
}

pub(crate) struct Pass {
    header: Arc<Header>,
    /// By start. A number past the extents is that of a check of the payload.
    waiting: VecDeque<(Range<u64>, usize)>,
    open: Vec<(Range<u64>, Subject, Checker)>,
    failed: Vec<Subject>,
}

impl Pass {
    pub fn new(header: Arc<Header>) -> Self {
        let extents =
            header.extents.iter().zip(0..).filter(|(extent, _)| is_summed(extent) && !extent.is_summed_decoded());
        let payloads = header.payload_checks.iter().map(|(range, _)| range.clone()).zip(header.extents.len()..);
        let mut waiting: Vec<_> = extents.map(|(extent, at)| (extent.range.clone(), at)).chain(payloads).collect();
        waiting.sort_by_key(|(range, _)| range.start);
        Self { header, waiting: waiting.into(), open: Vec::new(), failed: Vec::new() }
    }

    /// The ranges that it needs, in order.
    pub fn windows(&self) -> Vec<Range<u64>> {
        let cut = |range: Range<u64>| {
            let starts = (range.start / WINDOW..range.end.div_ceil(WINDOW)).map(|number| number * WINDOW);
            starts.map(move |start| range.start.max(start)..range.end.min(start + WINDOW))
        };
        merge(self.waiting.iter().map(|(range, _)| range.clone()).collect(), BLOCK_SIZE)
            .into_iter()
            .flat_map(cut)
            .collect()
    }

    pub fn take(&mut self, window: Range<u64>, bytes: &[u8]) {
        while let Some((range, at)) = self.waiting.pop_front_if(|(range, _)| range.start <= window.end) {
            let (subject, checksum) = match self.header.extents.get(at) {
                Some(extent) => (Some(at), extent.checksum),
                None => (None, Some(self.header.payload_checks[at - self.header.extents.len()].1)),
            };
            self.open.extend(checksum.map(|checksum| (range, subject, checksum.checker())));
        }
        for (range, _, checker) in &mut self.open {
            overlap(range, &window).into_iter().for_each(|(_, part)| checker.update(&bytes[part]));
        }
        let ended = self.open.extract_if(.., |(range, ..)| range.end <= window.end);
        self.failed.extend(ended.filter_map(|(_, subject, checker)| (!checker.passes()).then_some(subject)));
    }

    /// Reads and checks the extents whose checksums are of their decoded bytes. Returns all that has failed, and whether
    /// this fetched.
    pub async fn finish(mut self, file: &Arc<SourceFile>) -> Result<(Vec<Subject>, bool)> {
        // An empty payload has a hash too.
        self.take(file.size..file.size, &[]);
        let (extents, mut fetched) = (&self.header.extents, false);
        let mut waiting: Vec<_> = (0..extents.len()).filter(|number| extents[*number].is_summed_decoded()).collect();
        waiting.sort_by_key(|number| extents[*number].range.start);
        for near in waiting.chunk_by(|a, b| extents[*a].range.start / WINDOW == extents[*b].range.start / WINDOW) {
            let (start, end) =
                (extents[near[0]].range.start, near.iter().map(|number| extents[*number].range.end).max());
            let (stored, report) = transfer::read_range(file, start..end.unwrap_or(start)).await?;
            let (header, near) = (self.header.clone(), near.to_vec());
            let check = move |number: usize| {
                let extent = &header.extents[number];
                let stored = &stored[(extent.range.start - start) as usize..(extent.range.end - start) as usize];
                Ok(decode(extent, stored, &mut Buffer::with_len(extent.size)?, true)?.err().map(|_| Some(number)))
            };
            let failed = blocking(|| near.into_iter().map(check).collect::<Result<Vec<_>>>()).await?;
            self.failed.extend(failed.into_iter().flatten());
            fetched |= report.fetched;
        }
        Ok((self.failed, fetched))
    }
}
