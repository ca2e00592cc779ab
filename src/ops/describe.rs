//! Computes the checksums that a manifest lists for a file, in one pass over it.
//!
//! Every reader will check the file against these checksums, so they must never be of damaged bytes. A remote file is
//! therefore compared with its store's checksum, or else read twice. A file with embedded checksums, such as a MEGA or
//! ZIP file, must pass those too.

use std::collections::VecDeque;
use std::sync::Arc;

use mega_cache::{BLOCK_SIZE, Crc};
use mega_remote::{Assumption, Checksum};
use sha2::{Digest, Sha256};
use twox_hash::XxHash3_128;

use crate::Result;
use crate::base::runtime::blocking;
use crate::file::{FileHasher, HashedBlock, SourceFile};
use crate::format::manifest::{ChunkHash, FileChecksums, Hash, Sha};
use crate::format::{Header, HeaderBytes, parse_header};
use crate::read::{ChecksumScan, has_checksums};
use crate::transfer::{published_checksum, scan, scan_twice, with_true_parts};

/// Everything that hashing a file yields.
pub(crate) struct FileHashes {
    /// The file's entry for a manifest, without an ETag.
    pub checksums: FileChecksums,
    /// The CRC of each block. They show cheaply whether a later read of the file gave the same bytes.
    pub block_crcs: Vec<u32>,
}

/// Hashes a stream of bytes in chunks of given sizes.
pub(crate) struct ChunkHasher {
    /// The sizes of the chunks that are not finished yet.
    sizes: VecDeque<u64>,
    /// The hash of the current chunk so far.
    state: Box<XxHash3_128>,
    /// How many bytes of the current chunk have been hashed.
    hashed: u64,
    /// The size and hash of each finished chunk.
    pub chunks: Vec<(u64, ChunkHash)>,
}

impl ChunkHasher {
    pub fn new(sizes: impl Iterator<Item = u64>) -> Self {
        Self { sizes: sizes.collect(), state: Box::default(), hashed: 0, chunks: Vec::new() }
    }

    /// Hashes the next `bytes` of the stream.
    pub fn update(&mut self, mut bytes: &[u8]) {
        while !bytes.is_empty()
            && let Some(&size) = self.sizes.front()
        {
            let (piece, rest) = bytes.split_at(bytes.len().min((size - self.hashed) as usize));
            bytes = rest;
            self.state.write(piece);
            self.hashed += piece.len() as u64;
            if self.hashed == size {
                self.chunks.push((size, Hash(std::mem::take(&mut *self.state).finish_128().to_be_bytes())));
                self.hashed = 0;
                self.sizes.pop_front();
            }
        }
    }
}

/// The sizes of a file's chunks. The file is cut where each extent starts and where the tensor data ends, so that a
/// tensor keeps its chunks when it moves. A longer piece is then cut into chunks of one block.
fn chunk_sizes(size: u64, header: Option<&Header>) -> impl Iterator<Item = u64> + use<> {
    let starts = header
        .iter()
        .flat_map(|header| header.extents.iter().map(|extent| extent.range.start).chain([header.data.end]));
    let mut cuts: Vec<_> = starts.chain([0, size]).collect();
    cuts.sort_unstable();
    let lengths: Vec<_> = cuts.array_windows().map(|[start, end]| end - start).collect();
    lengths.into_iter().flat_map(|len| (0..len).step_by(BLOCK_SIZE as usize).map(move |at| BLOCK_SIZE.min(len - at)))
}

/// The offset, size and hash of each range that a reader needs to parse the header. Finding the header's end reads far
/// past it, so the surplus is dropped if the header parses without it.
fn header_ranges(mut header_bytes: HeaderBytes, header: &Header) -> Vec<(u64, u64, Sha)> {
    let surplus = header_bytes.head.split_off(header_bytes.head.len().min(header.data.start.max(1024) as usize));
    if parse_header(&header_bytes).is_err() {
        header_bytes.head.extend(surplus);
    }
    header_bytes.parts().map(|(offset, bytes)| (offset, bytes.len() as u64, Sha::of(bytes))).collect()
}

/// The hashers that each block of a file is fed to.
struct Hashers {
    whole: Sha256,
    chunk_hasher: ChunkHasher,
    blocks: Vec<Sha>,
    crcs: Vec<u32>,
    /// Checks the checksum that the store publishes.
    published: Option<FileHasher>,
    /// Checks the checksums that are embedded in the file.
    embedded: Option<ChecksumScan>,
}

impl Hashers {
    fn new(file: &SourceFile, header: Option<&Arc<Header>>, checksum: Option<&Checksum>) -> Self {
        let chunk_hasher = ChunkHasher::new(chunk_sizes(file.size, header.map(Arc::as_ref)));
        let embedded = header.filter(|header| has_checksums(header)).cloned().map(ChecksumScan::new);
        let published = checksum.map(|checksum| FileHasher::new(checksum, file.size));
        Self { whole: Sha256::new(), chunk_hasher, blocks: Vec::new(), crcs: Vec::new(), published, embedded }
    }

    fn update(&mut self, block: &HashedBlock) {
        self.whole.update(&*block.bytes);
        self.chunk_hasher.update(&block.bytes);
        self.blocks.push(block.sha256);
        self.crcs.push(Crc::of(&block.bytes));
        if let Some(hasher) = &mut self.published {
            hasher.update(&block.bytes);
        }
        if let Some(scan) = &mut self.embedded {
            scan.update(block.range.clone(), &block.bytes);
        }
    }

    fn matches_store(&mut self) -> bool {
        self.published.take().is_some_and(FileHasher::matches)
    }
}

/// Feeds the whole file to new hashers, making sure that a remote file's bytes were not damaged in transit.
async fn run_hashers(file: &Arc<SourceFile>, header: Option<&Arc<Header>>, report_progress: bool) -> Result<Hashers> {
    let start = |checksum| Hashers::new(file, header, checksum);
    if file.is_local() {
        return scan(file, report_progress, start(None), Hashers::update).await;
    }
    let Some(checksum) = published_checksum(file).await? else {
        return scan_twice(file, report_progress, start(None), Hashers::update).await;
    };
    let mut hashers = scan(file, report_progress, start(Some(&checksum)), Hashers::update).await?;
    if hashers.matches_store() {
        return Ok(hashers);
    }
    // The mismatch may come from damage in transit, from wrongly guessed part sizes, or from an ETag that only looks
    // like an MD5 hash. So ask for the real part sizes, and read the file twice more.
    let corrected = with_true_parts(file, &checksum).await?;
    let mut hashers = scan_twice(file, false, start(corrected.as_ref().or(Some(&checksum))), Hashers::update).await?;
    if hashers.matches_store() || checksum.assumption == Some(Assumption::EtagIsMd5) {
        return Ok(hashers);
    }
    Err(file.reject("it does not match the checksum that its store has"))
}

async fn check_embedded_checksums(file: &Arc<SourceFile>, header: &Header, scan: ChecksumScan) -> Result<()> {
    let (failed, _) = scan.finish(file).await?;
    match failed.iter().filter_map(|failure| failure.extent()).min() {
        Some(extent) => Err(file.reject(&format!("{} fails its checksum", header.describe(extent)))),
        None if !failed.is_empty() => Err(file.reject("its payload fails its checksum")),
        None => Ok(()),
    }
}

/// Reads `file` at its source and hashes it. `header` is its parsed header, if it is a weight file. Fails if the file
/// does not match its embedded checksums or its store's.
pub(crate) async fn hash_file(
    file: &Arc<SourceFile>,
    header: Option<Arc<Header>>,
    report_progress: bool,
) -> Result<FileHashes> {
    let Hashers { whole, chunk_hasher, blocks, crcs, embedded, .. } =
        run_hashers(file, header.as_ref(), report_progress).await?;
    if let Some((header, scan)) = header.as_ref().zip(embedded) {
        check_embedded_checksums(file, header, scan).await?;
    }
    let parsed = file.header_bytes().cloned().zip(header);
    let header =
        blocking(|| parsed.map(|(header_bytes, header)| header_ranges(header_bytes, &header)).unwrap_or_default())
            .await;
    let checksums = FileChecksums {
        size: file.size,
        sha256: Hash(whole.finalize().into()),
        etag: None,
        header,
        blocks,
        chunks: chunk_hasher.chunks,
    };
    Ok(FileHashes { checksums, block_crcs: crcs })
}
