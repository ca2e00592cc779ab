//! Decides how each request is served. It is a pure function of the requests and their headers.
//!
//! Most tensors lie in their file just as they will in memory, and are *copied* from an offset. The others are
//! *assembled*: compressed ones, strided views, and those that share bytes. Their storage is first put together in host
//! memory, and they are gathered from it.
//!
//! Which blocks then come from the cache and which from the store is planned by [`transfer`](crate::transfer).

use std::collections::BTreeMap;
use std::ops::Range;

use super::request::TensorRequest;
use crate::base::ranges::{find_overlapping_pair, length, merge};
use crate::format::SMALL_GAP;

#[derive(Debug, Default)]
pub(super) struct ReadPlan {
    /// For the position of each request that is copied, the offset of its bytes in its file.
    pub copies: BTreeMap<usize, u64>,
    /// In the order of their shards.
    pub assemblies: Vec<Assembly>,
}

/// The requests that are gathered from one storage. None of them is empty.
#[derive(Debug)]
pub(super) struct Assembly {
    pub positions: Vec<usize>,
    /// The ranges of the storage that they need, in order and apart.
    pub spans: Vec<Range<u64>>,
    /// The range of the storage that is held in memory. It covers the spans, and all that is decoded for them.
    pub held: Range<u64>,
    /// The numbers of the extents to decode. Empty if the storage is not encoded.
    pub encoded: Vec<usize>,
    /// The bytes of memory that it takes on the way.
    pub cost: u64,
}

impl ReadPlan {
    /// Plans the requests at `positions`.
    pub fn new(requests: &[TensorRequest], positions: &[usize]) -> Self {
        let mut plan = Self::default();
        let mut stored = Vec::with_capacity(positions.len());
        for &position in positions {
            let request = &requests[position];
            if request.info.size == 0 {
                plan.copies.insert(position, 0);
            } else {
                stored.push(position);
            }
        }
        let storage = |position: &usize| (requests[*position].id.shard, requests[*position].layout().extents.start);
        stored.sort_by_key(storage);
        for group in stored.chunk_by(|a, b| storage(a) == storage(b)) {
            let ranges: Option<Vec<_>> = group.iter().map(|position| requests[*position].range_in_file()).collect();
            match ranges {
                // A transfer puts each byte of a file in only one place, so tensors that overlap cannot be copied.
                Some(ranges) if find_overlapping_pair(ranges.iter().cloned().zip(0..)).is_none() => {
                    plan.copies.extend(group.iter().copied().zip(ranges.iter().map(|range| range.start)));
                }
                _ => plan.assemblies.push(Assembly::new(requests, group.into())),
            }
        }
        plan
    }
}

impl Assembly {
    fn new(requests: &[TensorRequest], positions: Vec<usize>) -> Self {
        let first = &requests[positions[0]];
        let (header, layout) = (&first.header, first.layout());
        let spans = merge(positions.iter().flat_map(|position| requests[*position].view.spans()).collect(), SMALL_GAP);
        let encoded =
            if header.plain_extent(layout).is_some() { Vec::new() } else { header.extents_holding(layout, &spans) };
        let extents = || encoded.iter().map(|extent| &header.extents[*extent]);
        let ranges = || spans.iter().cloned().chain(extents().map(|extent| extent.decoded()));
        let start = ranges().map(|range| range.start).min().unwrap_or(0);
        let end = ranges().map(|range| range.end).max().unwrap_or(0);
        let cost = end - start + extents().map(|extent| length(&extent.range)).sum::<u64>();
        Self { positions, spans, held: start..end, encoded, cost }
    }
}

/// Cuts `assemblies` into batches that each cost at most `limit` bytes, or hold a single one that costs more.
pub(super) fn into_batches(assemblies: Vec<Assembly>, limit: u64) -> Vec<Vec<Assembly>> {
    let mut batches: Vec<Vec<Assembly>> = Vec::new();
    let mut last_cost = 0;
    for assembly in assemblies {
        match batches.last_mut() {
            Some(batch) if last_cost + assembly.cost <= limit => {
                last_cost += assembly.cost;
                batch.push(assembly);
            }
            _ => {
                last_cost = assembly.cost;
                batches.push(vec![assembly]);
            }
        }
    }
    batches
}
