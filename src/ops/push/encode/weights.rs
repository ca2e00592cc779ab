//! A file that is to be encoded, with what its header says about its elements.

use std::sync::Arc;

use crate::Result;
use crate::format::Header;
use crate::ops::push::file_to_publish::FileToPublish;
use crate::ops::weight_files::header_of;

/// A weight file that has been hashed, with its header.
pub(crate) struct Weights<'a> {
    pub file: &'a FileToPublish,
    pub(super) header: Arc<Header>,
    /// The offset at which each run of elements of one size starts, and that size.
    pub(super) widths: Arc<[(u64, usize)]>,
}

impl<'a> Weights<'a> {
    pub async fn open(file: &'a FileToPublish) -> Result<Self> {
        let header = match &file.header {
            Some(header) => header.clone(),
            None => header_of(&file.handle).await?.unwrap_or_default(),
        };
        let width_of =
            |tensor| Some((header.plain_extent(tensor)?.range.start, tensor.info.dtype.alignment() as usize));
        let mut widths: Vec<_> = header.tensors.iter().filter_map(width_of).collect();
        widths.sort_unstable();
        widths.dedup_by_key(|(_, width)| *width);
        Ok(Self { file, header, widths: widths.into() })
    }
}

/// The size of the elements at `offset`, by a file's `widths`.
pub(super) fn width_at(widths: &[(u64, usize)], offset: u64) -> usize {
    let runs_begun = widths.partition_point(|(start, _)| *start <= offset);
    widths.get(runs_begun.saturating_sub(1)).map_or(1, |(_, width)| *width)
}
