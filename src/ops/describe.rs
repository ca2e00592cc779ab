//! Computes the checksums that a manifest lists for a file, in one pass over it.
//!
//! Every reader will check the file against these checksums, so they must never be of damaged bytes. A remote file is
//! therefore compared with its store's checksum, or else read twice. A file with embedded checksums, such as a MEGA or
//! ZIP file, must pass those too.

use std::collections::VecDeque;
use std::sync::Arc;

use futures_util::StreamExt;
use mega_cache::{BLOCK_SIZE, Crc};
use mega_remote::{Algorithm, Assumption, Checksum};
use sha2::{Digest, Sha256};
use twox_hash::XxHash3_128;

use crate::Result;
use crate::base::runtime::blocking;
use crate::file::{FileHasher, HashedBlock, SourceFile};
use crate::format::manifest::{ChunkHash, FileChecksums, Hash, Sha};
use crate::format::{Header, HeaderBytes, parse_header};
use crate::read::{ChecksumScan, has_checksums};
use crate::transfer::{
    Blocks, blocks_at_source, blocks_in_cache, blocks_read_twice, is_in_cache, published_checksum, with_true_parts,
};

/// Everything that hashing a file yields.
pub(crate) struct FileHashes {
    /// The file's entry for a manifest, without an ETag.
    pub checksums: FileChecksums,
    /// The CRC of each block. They show cheaply whether a later read of the file gave the same bytes. Empty if the
    /// checksums were taken from a manifest.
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
    /// Checks the checksum that the store publishes, unless that is what `whole` computes.
    published: Option<FileHasher>,
    /// Checks the checksums that are embedded in the file.
    embedded: Option<ChecksumScan>,
}

fn is_plain_sha256(checksum: &Checksum) -> bool {
    checksum.algorithm == Algorithm::Sha256 && checksum.part_ends.is_none() && checksum.wrapping.is_none()
}

impl Hashers {
    fn new(file: &SourceFile, header: Option<&Arc<Header>>, checksum: Option<&Checksum>) -> Self {
        let chunk_hasher = ChunkHasher::new(chunk_sizes(file.size, header.map(Arc::as_ref)));
        let embedded = header.filter(|header| has_checksums(header)).cloned().map(ChecksumScan::new);
        let published = checksum.filter(|it| !is_plain_sha256(it)).map(|it| FileHasher::new(it, file.size));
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

    /// Whether the file has `checksum`, which these hashers were made for.
    fn matches(&mut self, checksum: &Checksum) -> bool {
        match self.published.take() {
            Some(hasher) => hasher.matches(),
            None => is_plain_sha256(checksum) && self.whole.clone().finalize()[..] == checksum.value,
        }
    }
}

/// One read of a file from front to back, which hashes it, and gives each block to the caller too.
pub(crate) struct HashingPass {
    file: Arc<SourceFile>,
    header: Option<Arc<Header>>,
    /// The checksum that the store publishes.
    checksum: Option<Checksum>,
    /// Whether the blocks cannot have been damaged on the way unnoticed, even if there is no checksum.
    are_blocks_sure: bool,
    blocks: Blocks,
    /// `None` only while another thread has them.
    hashers: Option<Hashers>,
}

impl HashingPass {
    /// `header` is the parsed header of `file`, if it is a weight file.
    pub async fn begin(file: &Arc<SourceFile>, header: Option<Arc<Header>>) -> Result<Self> {
        let checksum = published_checksum(file).await?;
        let (blocks, are_blocks_sure) = if is_in_cache(file) {
            (blocks_in_cache(file), true)
        } else if file.is_remote() && checksum.is_none() && !file.needs_one_stream() {
            (blocks_read_twice(file), true)
        } else {
            (blocks_at_source(file), file.is_local())
        };
        Ok(Self::over(blocks, are_blocks_sure, file, header, checksum))
    }

    fn over(
        blocks: Blocks,
        are_blocks_sure: bool,
        file: &Arc<SourceFile>,
        header: Option<Arc<Header>>,
        checksum: Option<Checksum>,
    ) -> Self {
        let hashers = Some(Hashers::new(file, header.as_ref(), checksum.as_ref()));
        Self { file: file.clone(), header, checksum, are_blocks_sure, blocks, hashers }
    }

    /// The next block, or `None` at the end of the file. It may have been damaged on the way.
    pub async fn next(&mut self) -> Result<Option<HashedBlock>> {
        let Some(block) = self.blocks.next().await.transpose()? else { return Ok(None) };
        self.file.check_against_header(block.range.start, &block.bytes)?;
        let mut hashers = self.hashers.take().expect("no earlier call was cancelled");
        let hash = move || {
            hashers.update(&block);
            (hashers, block)
        };
        let (hashers, block) = blocking(hash).await;
        self.hashers = Some(hashers);
        Ok(Some(block))
    }

    /// The size and hash of each chunk that ends in the blocks so far.
    pub fn chunks(&self) -> &[(u64, ChunkHash)] {
        &self.hashers.as_ref().expect("no earlier call was cancelled").chunk_hasher.chunks
    }

    /// Reads the remaining blocks, and returns the hashers.
    async fn read_to_end(&mut self) -> Result<Hashers> {
        while self.next().await?.is_some() {}
        Ok(self.hashers.take().expect("no earlier call was cancelled"))
    }

    /// Hashers that have been fed the file's true bytes. If this pass cannot be shown to have had those, the file is
    /// read again.
    async fn confirmed_hashers(&mut self) -> Result<Hashers> {
        let mut first = self.read_to_end().await?;
        if self.checksum.as_ref().map_or(self.are_blocks_sure, |checksum| first.matches(checksum)) {
            return Ok(first);
        }
        // A mismatch may come from damage in transit, from wrongly guessed part sizes, or from an ETag that only looks
        // like an MD5 hash. So ask for the real part sizes, and read until two reads agree.
        let file = &self.file;
        let mut checksum = self.checksum.clone();
        if let Some(assumed) = &self.checksum {
            checksum = with_true_parts(file, assumed).await?.or(checksum);
        }
        let is_one_stream = file.needs_one_stream();
        let blocks = if is_one_stream { blocks_at_source(file) } else { blocks_read_twice(file) };
        let mut second =
            Self::over(blocks, !is_one_stream, file, self.header.clone(), checksum.clone()).read_to_end().await?;
        if let Some(checksum) = &checksum {
            if second.matches(checksum) {
                return Ok(second);
            }
            if checksum.assumption != Some(Assumption::EtagIsMd5) {
                return Err(file.reject_checksum());
            }
        }
        if is_one_stream && second.blocks != first.blocks {
            Err(file.reject("two reads of it differ"))
        } else {
            Ok(second)
        }
    }

    /// The file's hashes. Fails if it does not match its embedded checksums or its store's. If blocks were damaged on
    /// the way, the hashes are those of the true blocks, and not of the ones that [`next`](Self::next) gave.
    pub async fn finish(mut self) -> Result<FileHashes> {
        let Hashers { whole, chunk_hasher, blocks, crcs, embedded, .. } = self.confirmed_hashers().await?;
        let Self { file, header, .. } = self;
        if let Some((header, scan)) = header.as_ref().zip(embedded) {
            check_embedded_checksums(&file, header, scan).await?;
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
}

async fn check_embedded_checksums(file: &Arc<SourceFile>, header: &Header, scan: ChecksumScan) -> Result<()> {
    // Compressed tensors are read once more here, which must not fill the cache.
    let reader = if is_in_cache(file) { file.clone() } else { file.bypassing_cache()? };
    let (failed, _) = scan.finish(&reader).await?;
    match failed.iter().filter_map(|failure| failure.extent()).min() {
        Some(extent) => Err(file.reject(&format!("{} fails its checksum", header.describe(extent)))),
        None if !failed.is_empty() => Err(file.reject("its payload fails its checksum")),
        None => Ok(()),
    }
}

/// Reads `file` and hashes it. `header` is its parsed header, if it is a weight file. Fails if the file
/// does not match its embedded checksums or its store's.
pub(crate) async fn hash_file(
    file: &Arc<SourceFile>,
    header: Option<Arc<Header>>,
    report_progress: bool,
) -> Result<FileHashes> {
    let mut pass = HashingPass::begin(file, header).await?;
    while let Some(block) = pass.next().await? {
        if report_progress {
            file.context.reporter.add_done(block.bytes.len() as u64);
        }
    }
    pass.finish().await
}
