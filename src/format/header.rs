//! What every parser yields.
//!
//! A tensor is a [`View`] of a storage. A storage is the decoded bytes of one or more [`Extent`]s, back to back. Most
//! tensors are all of one plain extent; chunked ones have several, and PyTorch's may share one.

use std::collections::HashSet;
use std::ops::Range;

use serde_json::{Map, Value};

use super::limits::DIMENSIONS;
use super::{Checksum, Extent, Parsed, Stop, View};
use crate::base::ranges::{clash, touches};
use crate::{Dtype, TensorInfo};

/// The most that the tensors in a file of `size` bytes may take. Compression and views could ask for any amount.
pub(crate) fn most_decoded(size: u64) -> u64 {
    size.saturating_mul(256).saturating_add(2 << 30)
}

/// A tensor and where its file keeps it.
#[derive(Clone, Debug)]
pub(crate) struct TensorLayout {
    pub info: TensorInfo,
    /// Its storage, among the header's extents.
    pub extents: Range<usize>,
    /// `None` if it is all of its storage, in order.
    pub view: Option<Box<View>>,
}

impl TensorLayout {
    pub fn view(&self) -> View {
        self.view.as_deref().cloned().unwrap_or_else(|| View::row_major(&self.info))
    }
}

/// The directory of one weight file. Extents lie inside the file and do not overlap, and views lie inside storages.
#[derive(Debug, Default)]
pub(crate) struct Header {
    pub tensors: Vec<TensorLayout>,
    pub extents: Vec<Extent>,
    pub metadata: Map<String, Value>,
    /// Checksums of a range that holds all extents.
    pub payload_checks: Vec<(Range<u64>, Checksum)>,
    /// Something that the user should know, worded to follow the file's name.
    pub warning: Option<String>,
    /// From the start of the first extent to the end of the last.
    pub data: Range<u64>,
    /// Roughly the bytes that were parsed: for a ZIP archive, its inflated pickle and its directory.
    pub len: u64,
}

impl Header {
    /// For a file of any kind: one tensor that is all its bytes.
    pub fn raw(size: u64) -> Self {
        let (mut header, dtype) = (Self { data: 0..size, ..Self::default() }, Dtype::U8);
        header.push(TensorInfo { name: String::new(), dtype, shape: vec![size], size }, [Extent::plain(0, size)]);
        header
    }

    /// Roughly the bytes of memory that this takes.
    pub fn weight(&self) -> u64 {
        self.len * 4
    }

    /// Adds a tensor that has `extents` to itself.
    pub(super) fn push(&mut self, info: TensorInfo, extents: impl IntoIterator<Item = Extent>) {
        let first = self.extents.len();
        self.extents.extend(extents);
        self.tensors.push(TensorLayout { info, extents: first..self.extents.len(), view: None });
    }

    /// Checks the invariants, once the extents have been counted from `data.start` and found to end by `data.end`.
    pub(super) fn finish(mut self, data: Range<u64>) -> Parsed<Self> {
        DIMENSIONS.check(self.tensors.iter().map(|tensor| tensor.info.shape.len() as u64).sum())?;
        let needed = self.extents.iter().map(|extent| extent.range.end).max().map(|end| end.saturating_add(data.start));
        if let Some(needed) = needed.filter(|needed| *needed > data.end) {
            return Err(Stop::truncated(format_args!("at least {needed}"), data.end));
        }
        for extent in &mut self.extents {
            extent.range = extent.range.start + data.start..extent.range.end + data.start;
        }
        let mut names = HashSet::new();
        if let Some(twice) = self.tensors.iter().find(|tensor| !names.insert(&tensor.info.name)) {
            return Err(Stop::invalid(format_args!("tensor `{}` appears twice", twice.info.name)));
        }
        if let Some([a, b]) = clash(self.extents.iter().map(|extent| extent.range.clone()).zip(0..)) {
            return Err(Stop::invalid(format_args!("{} and {} overlap", self.describe(a), self.describe(b))));
        }
        let limit = most_decoded(data.end);
        let decoded = self.extents.iter().map(|extent| extent.size).fold(0, u64::saturating_add);
        let total = self.tensors.iter().map(|tensor| tensor.info.size).fold(0, u64::saturating_add);
        if total.max(decoded) > limit {
            let limit = format_args!("{limit} for a file of its size");
            return Err(Stop::too_large(&format!("tensors of {} bytes,", total.max(decoded)), limit));
        }
        let ranges = || self.extents.iter().map(|extent| &extent.range).filter(|range| !range.is_empty());
        self.data = ranges().map(|r| r.start).min().unwrap_or(0)..ranges().map(|r| r.end).max().unwrap_or(0);
        Ok(self)
    }

    /// An extent, for a message.
    pub fn describe(&self, extent: usize) -> String {
        let owner = self.tensors.iter().find(|tensor| tensor.extents.contains(&extent));
        let (name, extents) = owner.map_or(("", 0..1), |owner| (&owner.info.name, owner.extents.clone()));
        match &self.extents[extent].entry {
            Some(entry) => format!("entry `{entry}` (tensor `{name}`)"),
            None if extents.len() > 1 => format!("chunk {} of tensor `{name}`", extent - extents.start),
            None => format!("tensor `{name}`"),
        }
    }

    /// The names of the tensors whose storages have bytes in `ranges`, which are in order and apart.
    pub fn tensors_in(&self, ranges: &[Range<u64>]) -> Vec<String> {
        let is_hit = |extent: &Extent| touches(ranges, &extent.range);
        let hit = self.tensors.iter().filter(|stored| self.extents[stored.extents.clone()].iter().any(is_hit));
        hit.map(|stored| stored.info.name.clone()).collect()
    }

    /// The one plain extent that is `stored`'s storage, if it is such.
    pub fn plain(&self, stored: &TensorLayout) -> Option<&Extent> {
        if let [extent] = &self.extents[stored.extents.clone()] { extent.is_plain().then_some(extent) } else { None }
    }

    /// Where the file has `view` of `stored`'s storage just as it will lie in memory, if it does.
    pub fn locate(&self, stored: &TensorLayout, view: &View) -> Option<Range<u64>> {
        let (start, range) = (self.plain(stored)?.range.start, view.contiguous()?);
        Some(start + range.start..start + range.end)
    }

    /// The extents that hold `spans` of `stored`'s storage, which are in order.
    pub fn touched(&self, stored: &TensorLayout, spans: &[Range<u64>]) -> Vec<usize> {
        let extents = &self.extents[stored.extents.clone()];
        let of_span = |span: &Range<u64>| {
            extents.partition_point(|extent| extent.at + extent.size <= span.start)
                ..extents.partition_point(|extent| extent.at < span.end)
        };
        let mut touched: Vec<_> = spans.iter().flat_map(of_span).map(|at| stored.extents.start + at).collect();
        touched.dedup();
        touched
    }

    /// Whether some checksum covers other bytes than any one tensor holds, so that it takes a pass over the file.
    pub fn has_wide_checks(&self) -> bool {
        let is_narrower = |stored: &TensorLayout| {
            let checked = self.plain(stored).filter(|extent| extent.checksum.is_some());
            checked.zip(stored.view.as_ref()).is_some_and(|(extent, view)| view.spans() != [extent.decoded()])
        };
        !self.payload_checks.is_empty() || self.tensors.iter().any(is_narrower)
    }
}
