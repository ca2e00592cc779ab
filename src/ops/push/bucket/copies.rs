//! Decides which object each part of an upload is copied from, inside the store. It does no I/O.

use std::ops::Range;
use std::sync::Arc;

use mega_remote::{ObjectInfo, Uploader};

use super::listing::BucketListing;
use super::parts::{Chunk, ChunkIndex, part_ranges};
use crate::format::manifest::chunk_ranges;
use crate::ops::push::file_to_publish::FileToPublish;

/// An object in the store that parts can be copied from.
pub(super) struct StoredObject {
    pub folder: Uploader,
    pub info: ObjectInfo,
}

/// Where the store already has the bytes of a part.
#[derive(Clone)]
pub(super) struct CopySource {
    pub object: Arc<StoredObject>,
    pub range: Range<u64>,
}

/// The objects whose checksums are known, in the destination and the base.
#[derive(Default)]
pub(super) struct KnownObjects {
    index: ChunkIndex,
    /// In the order of their numbers in `index`.
    objects: Vec<Arc<StoredObject>>,
}

impl KnownObjects {
    /// Adds the objects of `folder` that match its manifest.
    pub fn add(&mut self, folder: &Uploader, listing: &BucketListing) {
        for (info, sums) in listing.known.values() {
            self.index.add(sums);
            self.objects.push(Arc::new(StoredObject { folder: folder.clone(), info: info.clone() }));
        }
    }

    pub fn is_empty(&self) -> bool {
        self.objects.is_empty()
    }

    /// Finds the bytes `part` of a file. `chunks` are the file's first chunks, and must reach the end of the part.
    pub fn find(&self, chunks: &[Chunk], part: &Range<u64>) -> Option<CopySource> {
        let (number, range) = self.index.find_part(chunks, part)?;
        Some(CopySource { object: self.objects[number].clone(), range })
    }

    /// For each part of `file`, where it can be found. Nothing is found of a file that has not been hashed.
    pub fn find_all(&self, file: &FileToPublish) -> Vec<Option<CopySource>> {
        let parts = part_ranges(file.size());
        if !file.is_hashed() {
            return vec![None; parts.len()];
        }
        let chunks: Vec<_> = chunk_ranges(&file.checksums().chunks).collect();
        parts.iter().map(|part| self.find(&chunks, part)).collect()
    }
}

/// Whether it is worth asking for parts to be copied from the folder `from` to `to`. Google's store cannot copy parts.
pub(super) fn can_copy_between(from: &Uploader, to: &Uploader) -> bool {
    let (from, to) = (from.place().to_string(), to.place().to_string());
    ["s3://", "az://"].iter().any(|scheme| from.starts_with(scheme) && to.starts_with(scheme))
}

/// Has the parts of `file` that have no other source copied from the file itself, which is in `folder`. Returns whether
/// there were any.
pub(super) fn copy_rest_from_original(
    sources: &mut [Option<CopySource>],
    file: &FileToPublish,
    folder: &Uploader,
) -> bool {
    // Only an ETag makes sure that the store copies the version that is pushed.
    let Some(info) = file.handle.info().filter(|info| info.version.tag().is_some() && info.size > 0) else {
        return false;
    };
    let object = Arc::new(StoredObject { folder: folder.clone(), info: info.clone() });
    let has_gaps = sources.iter().any(Option::is_none);
    for (source, range) in sources.iter_mut().zip(part_ranges(file.size())) {
        source.get_or_insert_with(|| CopySource { object: object.clone(), range });
    }
    has_gaps
}
