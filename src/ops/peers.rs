//! One version of a model as numbered pieces, for nodes that fill each other's caches. Carrying the pieces from node to
//! node is the caller's job.

use std::collections::{BTreeSet, HashMap};
use std::ops::Range;
use std::sync::Arc;

use mega_cache::{BLOCK_SIZE, Key};

use super::prefetch::{self, HeldFolder, PrefetchOptions};
use crate::base::ranges::length;
use crate::base::runtime::blocking;
use crate::context::Context;
use crate::file::SourceFile;
use crate::memory::region::Memory;
use crate::model::OpenModel;
use crate::read::{Model, ModelReader};
use crate::resolve::{Need, Purpose, Source, version_key};
use crate::transfer::peer;
use crate::{Dtype, Error, Result, Tensor, TensorInfo};

/// Large enough to hide the cost of a message, and small enough for many to be in memory.
const PIECE: u64 = 4 * BLOCK_SIZE;

/// For the Python package; not part of the stable interface. Nodes with the same version number their pieces alike.
#[doc(hidden)]
#[derive(Clone)]
pub struct Exchange {
    reader: Arc<ModelReader>,
    need: Need,
    files: Arc<[Arc<SourceFile>]>,
    pieces: Arc<[PieceRange]>,
    /// The number of the first piece of each file that has pieces.
    first_pieces: Arc<HashMap<Key, usize>>,
}

#[derive(Clone)]
struct PieceRange {
    file: Arc<SourceFile>,
    range: Range<u64>,
}

impl Model {
    /// The model's weights, as pieces.
    #[doc(hidden)]
    pub fn exchange(&self) -> Exchange {
        Exchange::new(self.reader.clone(), Need::Weights)
    }
}

/// Text that is equal on nodes that have the same `files`, as far as that can be known without reading them.
fn shared_version(files: &[Arc<SourceFile>]) -> String {
    Key::of(files.iter().map(|file| peer::fingerprint(file).to_string())).to_string()
}

impl Exchange {
    /// All files of a model. Their headers are not read, since those too come from other nodes.
    pub(crate) async fn open(context: Arc<Context>, source: Source) -> Result<Self> {
        let model = OpenModel::open_without_headers(context, source).await?;
        Ok(Self::new(ModelReader::new(model, Arc::default()), Need::Everything))
    }

    fn new(reader: Arc<ModelReader>, need: Need) -> Self {
        let files = reader.model.needed(need);
        let mut pieces = Vec::new();
        let mut first_pieces = HashMap::new();
        for file in files.iter().filter(|file| peer::can_share(file)) {
            first_pieces.insert(file.key.clone(), pieces.len());
            for start in (0..file.size).step_by(PIECE as usize) {
                pieces.push(PieceRange { file: file.clone(), range: start..file.size.min(start + PIECE) });
            }
        }
        Self { reader, need, files: files.into(), pieces: pieces.into(), first_pieces: first_pieces.into() }
    }

    pub(crate) fn context(&self) -> &Arc<Context> {
        self.reader.context()
    }

    /// Text that is equal on nodes that have the same files, as far as that can be known without reading them.
    pub fn version(&self) -> String {
        shared_version(&self.files)
    }

    /// Text that changes when one of the model's local files does. It can be compared only on one machine.
    pub fn stamp(&self) -> String {
        let local: Vec<_> = self.files.iter().filter(|file| file.is_local()).cloned().collect();
        version_key(&local).to_string()
    }

    /// Whether this is a cached version that the store has not confirmed as the latest.
    pub fn is_recalled(&self) -> bool {
        self.reader.model.is_stale()
    }

    /// The size of each piece.
    pub fn sizes(&self) -> Vec<u64> {
        self.pieces.iter().map(|piece| length(&piece.range)).collect()
    }

    fn files_with_pieces(&self) -> Vec<Arc<SourceFile>> {
        self.files.iter().filter(|file| self.first_pieces.contains_key(&file.key)).cloned().collect()
    }

    /// For each piece, whether this node has it.
    pub async fn held(&self) -> Result<Vec<bool>> {
        let files = self.files_with_pieces();
        let look_up = move || {
            let mut held = Vec::new();
            for file in files {
                let blocks = peer::available_blocks(&file);
                held.extend(blocks.chunks((PIECE / BLOCK_SIZE) as usize).map(|piece| !piece.contains(&false)));
            }
            held
        };
        Ok(self.context().spawn(blocking(look_up))?.await)
    }

    /// The pieces that a read of the tensor `name` needs, or with `whole_file` all those of its file.
    pub fn pieces_of(&self, name: &str, whole_file: bool) -> Result<Vec<usize>> {
        let id = self.reader.model.find(name)?;
        let shard = &self.reader.model.shards[id.shard];
        let Some(first) = self.first_pieces.get(&shard.file.key) else { return Ok(Vec::new()) };
        let ranges = if whole_file { vec![0..shard.file.size; 1] } else { shard.ranges_of(id.tensor) };
        let mut pieces = BTreeSet::new();
        for range in ranges.into_iter().filter(|range| !range.is_empty()) {
            pieces.extend(range.start / PIECE..range.end.div_ceil(PIECE));
        }
        Ok(pieces.into_iter().map(|piece| first + piece as usize).collect())
    }

    fn piece(&self, number: usize) -> Result<PieceRange> {
        let absent = || Error::argument(format!("there is no piece {number}"), "use the same release on every node");
        self.pieces.get(number).cloned().ok_or_else(absent)
    }

    /// Reads a piece from the cache, or else from the store into the cache. Returns it with its checksum, which the
    /// receiver passes to [`write`](Self::write).
    pub async fn read(&self, number: usize) -> Result<(Tensor, u32)> {
        let PieceRange { file, range } = self.piece(number)?;
        let reader = self.reader.clone();
        let work = async move {
            let peer::Piece { bytes, check: checksum, fetched } = peer::read_piece(&file, range).await?;
            if fetched {
                reader.model.revalidate(true).await?;
            }
            let info = TensorInfo::new(&file.name, Dtype::U8, vec![bytes.len() as u64])?;
            Ok((Tensor { info, data: Memory::Host(bytes) }, checksum))
        };
        self.reader.spawn(work)?.await
    }

    /// Caches a piece that another node has read, or fails as `corrupt` if it does not have that `checksum`.
    pub async fn write(&self, number: usize, data: Tensor, checksum: u32) -> Result<()> {
        let PieceRange { file, range } = self.piece(number)?;
        let is_prefetch = self.need == Need::Everything;
        self.context().spawn(async move { peer::write_piece(&file, range, data, checksum, is_prefetch).await })?.await
    }

    /// Revalidates the version, as a read would, so that what has been written can be used offline.
    pub async fn confirm(&self) -> Result<()> {
        let reader = self.reader.clone();
        self.reader.spawn(async move { reader.model.revalidate(false).await })?.await
    }

    /// Makes room in the cache for all pieces.
    pub async fn reserve(&self) -> Result<()> {
        let files = self.files_with_pieces();
        self.context().spawn(async move { peer::reserve_whole(&files).await })?.await
    }

    /// Fails if a prefetch of `source` would refuse it for its headers.
    pub async fn read_headers(&self, source: Source) -> Result<()> {
        let context = self.context();
        context.call("open", OpenModel::open(context.clone(), source, Purpose::Sharing)).await?;
        Ok(())
    }

    /// One attempt to prefetch what is left of `source`, which must still be at this version.
    pub(crate) async fn prefetch_rest(self, source: Source, options: PrefetchOptions) -> Result<HeldFolder> {
        let model = prefetch::open(self.context().clone(), source, &options).await?;
        if shared_version(&model.needed(Need::Everything)) != self.version() {
            // Starting over on this node alone would not help: the other nodes have the earlier version.
            return Err(Error::changed(&model.files().folder.to_string()).into_final());
        }
        prefetch::prefetch_opened(model, options).await
    }
}
