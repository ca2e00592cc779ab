//! The earlier version that a push makes its patches against.
//!
//! Its blocks come from the cache, or if that is allowed from the store. Downloaded ones are checked against its
//! manifest and are not cached, so nothing is evicted for them.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::{Arc, Mutex};

use mega_cache::{Key, block_range, blocks_of};
use tokio::sync::OnceCell;

use super::matching::{BaseIndex, Matching};
use super::weights::Weights;
use crate::Result;
use crate::base::ranges::length;
use crate::base::runtime::{all, blocking, locked};
use crate::file::{CachedBlocks, SourceFile};
use crate::format::encoding::Segment;
use crate::memory::host::Buffer;
use crate::transfer::{read_header, read_without_caching};

const HEADERS_AT_ONCE: usize = 16;
/// How many of the blocks that were last asked for are kept. After a shift, two blocks of a new file share each.
const RECENT_BLOCKS: usize = 4;

/// A block that is being read. It holds `None` if the block cannot be had.
type SharedBlock = Arc<OnceCell<Option<Arc<Buffer>>>>;

pub(crate) struct Base {
    label: String,
    /// In the order of their numbers in `index`, each with what the cache had of it at the start.
    files: Vec<(Arc<SourceFile>, CachedBlocks)>,
    index: BaseIndex,
    may_download: bool,
    recent: Mutex<VecDeque<((usize, usize), SharedBlock)>>,
}

impl Base {
    /// Reads the headers of `files`, which are the weight files that the manifest of the folder `label` lists. Unless
    /// it `may_download`, it leaves out those of which nothing is cached.
    pub async fn open(label: String, mut files: Vec<Arc<SourceFile>>, may_download: bool) -> Result<Self> {
        let is_cached = |file: &SourceFile| file.entry().is_some_and(|entry| entry.filled() > 0);
        files.retain(|file| file.manifest_checksums().is_some() && (may_download || is_cached(file)));
        let header_of = async |file: &Arc<SourceFile>| {
            // Reading it through the cache could make an entry there.
            read_header(if file.is_on_disk() { file.clone() } else { file.bypassing_cache()? }).await
        };
        let headers = all(files.iter().map(header_of).collect(), HEADERS_AT_ONCE).await?;
        let mut index = BaseIndex::default();
        for (file, header) in files.iter().zip(headers) {
            index.add(&file.name, file.manifest_checksums().expect("the manifest lists it"), &header);
        }
        let files = files.into_iter().map(|file| (file.clone(), file.cached_blocks())).collect();
        Ok(Self { label, files, index, may_download, recent: Mutex::default() })
    }

    /// The content key and the size of its file with this `number`.
    pub(super) fn content(&self, number: usize) -> (Key, u64) {
        let (file, _) = &self.files[number];
        (file.manifest_checksums().expect("the manifest lists it").content_key(), file.size)
    }

    pub(super) fn match_file(&self, weights: &Weights<'_>) -> Matching {
        self.index.match_file(weights.file.name(), weights.file.checksums(), &weights.header)
    }

    fn is_cached(&self, number: usize, range: &Range<u64>) -> bool {
        blocks_of(range).all(|block| self.files[number].1.contains(block))
    }

    /// Whether the bytes that `segment` is paired with can be read.
    pub(super) fn has(&self, segment: &Segment) -> bool {
        self.may_download || self.is_cached(segment.base, &base_range(segment))
    }

    /// Tells the user if the `changed` ranges of a file take a download.
    pub(super) fn announce_download(&self, changed: &[Segment]) {
        if self.may_download && changed.iter().any(|segment| !self.is_cached(segment.base, &base_range(segment))) {
            let message = format!("downloading the changed parts of `{}`, to make patches against them", self.label);
            self.files[0].0.context.reporter.announce(&message.clone(), message);
        }
    }

    /// The few bytes that `segment` is paired with. If they have to be downloaded, they are not checked.
    pub(super) async fn peek(&self, segment: &Segment) -> Result<Option<Vec<u8>>> {
        let range = base_range(segment);
        let (file, _) = &self.files[segment.base];
        if !self.is_cached(segment.base, &range) {
            return file.read_at_source(range).await.map(Some);
        }
        let Some(blocks) = self.blocks_for(std::slice::from_ref(segment)).await? else { return Ok(None) };
        Ok(Some(blocks.iter().flat_map(|part| &part.block[part.from.clone()]).copied().collect()))
    }

    /// The checked bytes that `segments` are paired with. `None` if some cannot be had.
    pub(super) async fn blocks_for(&self, segments: &[Segment]) -> Result<Option<Vec<BasePart>>> {
        // All are asked for before the first is awaited, while those that a neighbour has asked for are still recent.
        let mut wanted = Vec::new();
        for segment in segments {
            let range = base_range(segment);
            for block in blocks_of(&range) {
                let in_file = block_range(self.files[segment.base].0.size, block);
                let (start, end) = (range.start.max(in_file.start), range.end.min(in_file.end));
                let from = (start - in_file.start) as usize..(end - in_file.start) as usize;
                let offset = segment.offset + (start - range.start);
                wanted.push((segment.base, block, from, offset));
            }
        }
        wanted.sort_by_key(|(number, block, ..)| (*number, *block));
        let shared: Vec<_> = wanted.iter().map(|(number, block, ..)| self.shared_block(*number, *block)).collect();

        let mut parts = Vec::new();
        for ((number, block, from, offset), shared) in wanted.into_iter().zip(shared) {
            let Some(block) = shared.get_or_try_init(|| self.read_block(number, block)).await? else { return Ok(None) };
            // A block of which little is wanted is not held, or scattered tensors would hold the whole base.
            let part = if from.len() < block.len() / 8 {
                BasePart { block: Arc::new(Buffer::copy_of(&block[from.clone()])?), from: 0..from.len(), offset }
            } else {
                BasePart { block: block.clone(), from, offset }
            };
            parts.push(part);
        }
        Ok(Some(parts))
    }

    fn shared_block(&self, number: usize, block: usize) -> SharedBlock {
        let mut recent = locked(&self.recent);
        if let Some((_, shared)) = recent.iter().find(|(key, _)| *key == (number, block)) {
            return shared.clone();
        }
        let shared = SharedBlock::default();
        recent.truncate(RECENT_BLOCKS - 1);
        recent.push_front(((number, block), shared.clone()));
        shared
    }

    async fn read_block(&self, number: usize, block: usize) -> Result<Option<Arc<Buffer>>> {
        let (file, cached) = &self.files[number];
        let range = block_range(file.size, block);
        if let Some(entry) = file.entry().filter(|_| cached.contains(block)) {
            let mut bytes = Buffer::with_len(length(&range))?;
            if let Some(bytes) = blocking(move || entry.read_whole(block, &mut bytes).then_some(bytes)).await {
                return Ok(Some(Arc::new(bytes)));
            }
        }
        if self.may_download { Ok(Some(Arc::new(read_without_caching(file, range).await?))) } else { Ok(None) }
    }
}

/// Some bytes of the base.
pub(super) struct BasePart {
    pub block: Arc<Buffer>,
    /// Where they are in `block`.
    pub from: Range<usize>,
    /// Where the bytes that they are paired with start in the new file.
    pub offset: u64,
}

fn base_range(segment: &Segment) -> Range<u64> {
    segment.base_offset..segment.base_offset + segment.len
}
