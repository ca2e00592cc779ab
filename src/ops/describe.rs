//! Working out a file's checksums.

use std::collections::VecDeque;
use std::sync::Arc;

use mega_cache::{BLOCK_SIZE, Crc};
use mega_remote::{Assumption, Checksum};
use sha2::{Digest, Sha256};
use twox_hash::XxHash3_128;

use crate::Result;
use crate::base::runtime::blocking;
use crate::format::manifest::{ChunkHash, FileChecksums, Hash, Sha};
use crate::format::{Header, HeaderBytes, parse_header};
use crate::model::pass::{Pass, has_checks};
use crate::transfer::{Block, FileHasher, SourceFile, published_checksum, scan, scan_twice, with_true_parts};

pub(crate) struct Described {
    pub sums: FileChecksums,
    /// Of each block. They show cheaply whether another read of the file gave the same bytes.
    pub crcs: Vec<u32>,
}

/// Hashes chunks of given sizes as a file goes by.
pub(crate) struct Chunker {
    sizes: VecDeque<u64>,
    /// Of the first of `sizes`.
    state: Box<XxHash3_128>,
    taken: u64,
    pub chunks: Vec<(u64, ChunkHash)>,
}

impl Chunker {
    pub fn new(sizes: impl Iterator<Item = u64>) -> Self {
        Self { sizes: sizes.collect(), state: Box::default(), taken: 0, chunks: Vec::new() }
    }

    pub fn take(&mut self, mut bytes: &[u8]) {
        while let Some(&size) = self.sizes.front().filter(|_| !bytes.is_empty()) {
            let now;
            (now, bytes) = bytes.split_at(bytes.len().min((size - self.taken) as usize));
            self.state.write(now);
            self.taken += now.len() as u64;
            if self.taken == size {
                self.chunks.push((size, Hash(std::mem::take(&mut *self.state).finish_128().to_be_bytes())));
                self.taken = 0;
                self.sizes.pop_front();
            }
        }
    }
}

/// A chunk starts with each extent, after the last, and a block's length after any other start.
fn chunk_sizes(size: u64, header: Option<&Header>) -> impl Iterator<Item = u64> + use<> {
    let starts = header
        .iter()
        .flat_map(|header| header.extents.iter().map(|extent| extent.range.start).chain([header.data.end]));
    let mut cuts: Vec<_> = starts.chain([0, size]).collect();
    cuts.sort_unstable();
    let lengths: Vec<_> = cuts.array_windows().map(|[start, end]| end - start).collect();
    lengths.into_iter().flat_map(|len| (0..len).step_by(BLOCK_SIZE as usize).map(move |at| BLOCK_SIZE.min(len - at)))
}

/// The ranges that a reader needs for the directory. The search for the header's end reads far past it.
fn header_ranges(mut edges: HeaderBytes, header: &Header) -> Vec<(u64, u64, Sha)> {
    let surplus = edges.head.split_off(edges.head.len().min(header.data.start.max(1024) as usize));
    if parse_header(&edges).is_err() {
        edges.head.extend(surplus);
    }
    edges.parts().map(|(offset, bytes)| (offset, bytes.len() as u64, Sha::of(bytes))).collect()
}

/// All that is computed of a file as it goes by.
struct Hashes {
    whole: Sha256,
    chunker: Chunker,
    blocks: Vec<Sha>,
    crcs: Vec<u32>,
    /// For the store's checksum.
    published: Option<FileHasher>,
    /// For the checksums that the file has of itself.
    own_checks: Option<Pass>,
}

impl Hashes {
    fn new(file: &SourceFile, header: Option<&Arc<Header>>, checksum: Option<&Checksum>) -> Self {
        let chunker = Chunker::new(chunk_sizes(file.size, header.map(Arc::as_ref)));
        let own_checks = header.filter(|header| has_checks(header)).cloned().map(Pass::new);
        let published = checksum.map(|checksum| FileHasher::new(checksum, file.size));
        Self { whole: Sha256::new(), chunker, blocks: Vec::new(), crcs: Vec::new(), published, own_checks }
    }

    fn take(&mut self, block: &Block) {
        self.whole.update(&*block.bytes);
        self.chunker.take(&block.bytes);
        self.blocks.push(block.sha256);
        self.crcs.push(Crc::of(&block.bytes));
        if let Some(hasher) = &mut self.published {
            hasher.update(&block.bytes);
        }
        if let Some(pass) = &mut self.own_checks {
            pass.take(block.range.clone(), &block.bytes);
        }
    }

    fn matches_store(&mut self) -> bool {
        self.published.take().is_some_and(FileHasher::matches)
    }
}

/// Every node will hold the file to these hashes, so they must not be of bytes that were damaged on the way.
async fn hash(file: &Arc<SourceFile>, header: Option<&Arc<Header>>, is_counted: bool) -> Result<Hashes> {
    let start = |checksum| Hashes::new(file, header, checksum);
    if file.info().is_none() {
        return scan(file, is_counted, start(None), Hashes::take).await;
    }
    let Some(checksum) = published_checksum(file).await? else {
        return scan_twice(file, is_counted, start(None), Hashes::take).await;
    };
    let mut hashes = scan(file, is_counted, start(Some(&checksum)), Hashes::take).await?;
    if hashes.matches_store() {
        return Ok(hashes);
    }
    let corrected = with_true_parts(file, &checksum).await?;
    let mut hashes = scan_twice(file, false, start(corrected.as_ref().or(Some(&checksum))), Hashes::take).await?;
    if hashes.matches_store() || checksum.assumption == Some(Assumption::EtagIsMd5) {
        return Ok(hashes);
    }
    Err(file.reject("it does not match the checksum that its store has"))
}

async fn check_own_checksums(file: &Arc<SourceFile>, header: &Header, pass: Pass) -> Result<()> {
    let (failed, _) = pass.finish(file).await?;
    match failed.iter().flatten().min() {
        Some(extent) => Err(file.reject(&format!("{} fails its checksum", header.describe(*extent)))),
        None if !failed.is_empty() => Err(file.reject("its payload fails its checksum")),
        None => Ok(()),
    }
}

/// Reads `file` at its source. `header` is its own, if it is a weight file. Fails if the file fails the checksums that it
/// has of itself, as MEGA and ZIP files do.
pub(crate) async fn describe(
    file: &Arc<SourceFile>,
    header: Option<Arc<Header>>,
    is_counted: bool,
) -> Result<Described> {
    let Hashes { whole, chunker, blocks, crcs, own_checks, .. } = hash(file, header.as_ref(), is_counted).await?;
    if let Some((header, pass)) = header.as_ref().zip(own_checks) {
        check_own_checksums(file, header, pass).await?;
    }
    let parsed = file.edges().cloned().zip(header);
    let header = blocking(|| parsed.map(|(edges, header)| header_ranges(edges, &header)).unwrap_or_default()).await;
    let sums = FileChecksums {
        size: file.size,
        sha256: Hash(whole.finalize().into()),
        etag: None,
        header,
        blocks,
        chunks: chunker.chunks,
    };
    Ok(Described { sums, crcs })
}
