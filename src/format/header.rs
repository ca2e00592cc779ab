//! What every parser of weights returns: the tensors of one file, and where their bytes are.
//!
//! It has three levels, so that one shape fits all formats:
//!
//! - An [`Extent`] is a range of the file, which may be compressed and may have a checksum.
//! - A *storage*, as in PyTorch, is the decoded bytes of one or more extents, back to back.
//! - A tensor is a [`View`] of a storage.
//!
//! Most tensors are all of one uncompressed extent. A chunked tensor in a MEGA file has several extents, and tensors in
//! a PyTorch file may share a storage.

use std::collections::HashSet;
use std::ops::Range;

use serde_json::{Map, Value};

use super::limits::{DIMENSIONS, max_decoded_size};
use super::{Checksum, Extent, Parsed, Stop, TensorInfo, View};
use crate::Dtype;
use crate::base::ranges::{find_overlapping_pair, overlaps_any};

/// A tensor and where its file keeps it.
#[derive(Clone, Debug)]
pub(crate) struct TensorLayout {
    pub info: TensorInfo,
    /// The extents that make up its storage, as indices into [`Header::extents`].
    pub extents: Range<usize>,
    /// Its part of the storage. `None` if it fills the storage in row-major order.
    pub view: Option<Box<View>>,
}

impl TensorLayout {
    /// Its part of the storage, even if that is all of it.
    pub fn view(&self) -> View {
        self.view.as_deref().cloned().unwrap_or_else(|| View::row_major(&self.info))
    }
}

/// The tensors and metadata of one weight file.
///
/// Names are unique, extents lie inside the file and do not overlap, and views lie inside their storages.
#[derive(Debug, Default)]
pub(crate) struct Header {
    pub tensors: Vec<TensorLayout>,
    pub extents: Vec<Extent>,
    pub metadata: Map<String, Value>,
    /// Checksums of the whole payload, each with the range of the file that it covers. That range holds all extents.
    pub payload_checks: Vec<(Range<u64>, Checksum)>,
    /// Something that the user should know, as the rest of a sentence that starts with the file's name.
    pub warning: Option<String>,
    /// The range of the file from the start of the first extent to the end of the last.
    pub data: Range<u64>,
    /// Roughly how many bytes were parsed. For a ZIP archive, those are its inflated pickle and its directory.
    pub len: u64,
}

impl Header {
    /// A header that treats any file of `size` bytes as one tensor of bytes, with an empty name.
    pub fn raw(size: u64) -> Self {
        let info = TensorInfo { name: String::new(), dtype: Dtype::U8, shape: vec![size], size };
        let mut header = Self { data: 0..size, ..Self::default() };
        header.push(info, [Extent::plain(0, size)]);
        header
    }

    /// Roughly the bytes of memory that this takes.
    pub(super) fn memory_size(&self) -> u64 {
        self.len * 4
    }

    /// Adds a tensor that fills a storage of its own, made of `extents`.
    pub(super) fn push(&mut self, info: TensorInfo, extents: impl IntoIterator<Item = Extent>) {
        let first = self.extents.len();
        self.extents.extend(extents);
        self.tensors.push(TensorLayout { info, extents: first..self.extents.len(), view: None });
    }

    /// The last step of every parser. It checks the names, the extents and the limits.
    ///
    /// `payload` is the range of the file in which extents may lie. Until this call their ranges count from its start,
    /// and afterwards from the start of the file.
    pub(super) fn finish(mut self, payload: Range<u64>) -> Parsed<Self> {
        DIMENSIONS.check(self.tensors.iter().map(|tensor| tensor.info.shape.len() as u64).sum())?;
        self.place_extents(&payload)?;
        self.check_names_and_overlaps()?;
        self.check_decoded_size(payload.end)?;
        let filled = || self.extents.iter().map(|extent| &extent.range).filter(|range| !range.is_empty());
        let start = filled().map(|range| range.start).min().unwrap_or(0);
        let end = filled().map(|range| range.end).max().unwrap_or(0);
        self.data = start..end;
        Ok(self)
    }

    /// Checks that the extents fit in `payload`, and makes their ranges count from the start of the file.
    fn place_extents(&mut self, payload: &Range<u64>) -> Parsed<()> {
        if let Some(last_end) = self.extents.iter().map(|extent| extent.range.end).max() {
            let needed = last_end.saturating_add(payload.start);
            if needed > payload.end {
                return Err(Stop::truncated(format_args!("at least {needed}"), payload.end));
            }
        }
        for extent in &mut self.extents {
            extent.range = extent.range.start + payload.start..extent.range.end + payload.start;
        }
        Ok(())
    }

    fn check_names_and_overlaps(&self) -> Parsed<()> {
        let mut names = HashSet::new();
        if let Some(repeated) = self.tensors.iter().find(|tensor| !names.insert(&tensor.info.name)) {
            return Err(Stop::invalid(format_args!("tensor `{}` appears twice", repeated.info.name)));
        }
        if let Some([a, b]) = find_overlapping_pair(self.extents.iter().map(|extent| extent.range.clone()).zip(0..)) {
            return Err(Stop::invalid(format_args!("{} and {} overlap", self.describe(a), self.describe(b))));
        }
        Ok(())
    }

    fn check_decoded_size(&self, file_size: u64) -> Parsed<()> {
        let of_storages = self.extents.iter().map(|extent| extent.size).fold(0, u64::saturating_add);
        let of_tensors = self.tensors.iter().map(|tensor| tensor.info.size).fold(0, u64::saturating_add);
        let size = of_tensors.max(of_storages);
        let limit = max_decoded_size(file_size);
        if size > limit {
            let what = format!("tensors of {size} bytes,");
            return Err(Stop::too_large(&what, format_args!("{limit} for a file of its size")));
        }
        Ok(())
    }

    /// What a message calls the extent with this index, such as "chunk 2 of tensor `a`".
    pub fn describe(&self, extent: usize) -> String {
        let owner = self.tensors.iter().find(|tensor| tensor.extents.contains(&extent));
        let (name, extents) = owner.map_or(("", 0..1), |owner| (&owner.info.name, owner.extents.clone()));
        match &self.extents[extent].entry {
            Some(entry) => format!("entry `{entry}` (tensor `{name}`)"),
            None if extents.len() > 1 => format!("chunk {} of tensor `{name}`", extent - extents.start),
            None => format!("tensor `{name}`"),
        }
    }

    /// The extents that make up the storage of `tensor`.
    fn storage_of(&self, tensor: &TensorLayout) -> &[Extent] {
        &self.extents[tensor.extents.clone()]
    }

    /// The names of the tensors whose storages have bytes in `ranges` of the file, which must be in order and not
    /// overlap.
    pub fn tensors_in(&self, ranges: &[Range<u64>]) -> Vec<String> {
        self.tensors
            .iter()
            .filter(|tensor| self.storage_of(tensor).iter().any(|extent| overlaps_any(ranges, &extent.range)))
            .map(|tensor| tensor.info.name.clone())
            .collect()
    }

    /// The storage of `tensor`, if it is one extent that needs no decoding.
    pub fn plain_extent(&self, tensor: &TensorLayout) -> Option<&Extent> {
        match self.storage_of(tensor) {
            [extent] if extent.is_plain() => Some(extent),
            _ => None,
        }
    }

    /// The range of the file that holds `view` of the storage of `tensor` just as it will lie in memory. `None` if it
    /// has to be decoded or gathered.
    pub fn locate(&self, tensor: &TensorLayout, view: &View) -> Option<Range<u64>> {
        let storage_start = self.plain_extent(tensor)?.range.start;
        let range = view.contiguous()?;
        Some(storage_start + range.start..storage_start + range.end)
    }

    /// The indices of the extents that hold `spans` of the storage of `tensor`. The spans must be in order.
    pub fn extents_holding(&self, tensor: &TensorLayout, spans: &[Range<u64>]) -> Vec<usize> {
        let storage = self.storage_of(tensor);
        let mut indices = Vec::new();
        for span in spans {
            let first = storage.partition_point(|extent| extent.decoded().end <= span.start);
            let end = storage.partition_point(|extent| extent.at < span.end);
            indices.extend(tensor.extents.start + first..tensor.extents.start + end);
        }
        indices.dedup();
        indices
    }

    /// Whether some checksum covers more than a tensor's own bytes, so that checking it takes a separate pass over the
    /// file. That is so for a checksum of the payload, and for that of a storage of which a tensor views only a part.
    pub fn needs_checksum_scan(&self) -> bool {
        let views_part_of_checked_storage = |tensor: &TensorLayout| match (self.plain_extent(tensor), &tensor.view) {
            (Some(extent), Some(view)) => extent.checksum.is_some() && view.spans() != [extent.decoded()],
            _ => false,
        };
        !self.payload_checks.is_empty() || self.tensors.iter().any(views_part_of_checked_storage)
    }
}
