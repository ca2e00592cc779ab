//! One version of a model as numbered pieces, for nodes that fill each other's caches. Carrying them is the caller's job.

use std::collections::{BTreeSet, HashMap};
use std::ops::Range;
use std::sync::Arc;

use mega_cache::{BLOCK_SIZE, Key};

use super::record::version_key;
use super::{Model, Need, PrefetchOptions, Source};
use crate::base::ranges::length;
use crate::base::runtime::blocking;
use crate::context::Context;
use crate::memory::region::Memory;
use crate::transfer::{SourceFile, reserve_whole};
use crate::{Dtype, Error, ErrorKind, HeldFolder, Result, Tensor, TensorInfo};

/// Large enough to hide the cost of a message, and small enough for many to be in memory.
const PIECE: u64 = 4 * BLOCK_SIZE;

/// For the Python package; not part of the stable interface. Nodes with the same version number their pieces alike.
#[doc(hidden)]
#[derive(Clone)]
pub struct Exchange {
    model: Model,
    need: Need,
    files: Arc<[Arc<SourceFile>]>,
    pieces: Arc<[(Arc<SourceFile>, Range<u64>)]>,
    /// The number of each file's first piece.
    firsts: Arc<HashMap<Key, usize>>,
}

impl Model {
    /// Its weights.
    #[doc(hidden)]
    pub fn exchange(&self) -> Exchange {
        Exchange::new(self.clone(), Need::Weights)
    }
}

impl Exchange {
    /// All files of a model. Their headers are not read, since they too come from other nodes.
    pub(crate) async fn open(context: Arc<Context>, source: Source) -> Result<Self> {
        Model::without_headers(context, source).await.map(|model| Self::new(model, Need::Everything))
    }

    fn new(model: Model, need: Need) -> Self {
        let files: Arc<[_]> = model.0.pins.iter().flat_map(|pin| pin.files.needed(need)).collect();
        let (mut pieces, mut firsts) = (Vec::new(), HashMap::new());
        for file in files.iter().filter(|file| file.can_relay()) {
            firsts.insert(file.key.clone(), pieces.len());
            let starts = (0..file.size).step_by(PIECE as usize);
            pieces.extend(starts.map(|start| (file.clone(), start..file.size.min(start + PIECE))));
        }
        Self { model, need, files, pieces: pieces.into(), firsts: firsts.into() }
    }

    /// Equal on nodes that have the same files, as far as that can be known without reading them.
    pub fn version(&self) -> String {
        Key::of(self.files.iter().map(|file| file.fingerprint().to_string())).to_string()
    }

    /// Changes when one of its local files does. It is the same only on one machine.
    pub fn stamp(&self) -> String {
        version_key(&Vec::from_iter(self.files.iter().filter(|file| file.info().is_none()).cloned())).to_string()
    }

    /// Whether the version is the cache's word rather than the store's.
    pub fn is_recalled(&self) -> bool {
        self.model.is_stale()
    }

    /// The bytes of each piece.
    pub fn sizes(&self) -> Vec<u64> {
        self.pieces.iter().map(|(_, range)| length(range)).collect()
    }

    /// The files that have pieces.
    fn relayed(&self) -> Vec<Arc<SourceFile>> {
        self.files.iter().filter(|file| self.firsts.contains_key(&file.key)).cloned().collect()
    }

    /// For each piece, whether this node has it.
    pub async fn held(&self) -> Result<Vec<bool>> {
        let files = self.relayed();
        let of_file = |file: &Arc<SourceFile>| {
            let blocks = file.blocks_at_hand();
            Vec::from_iter(blocks.chunks((PIECE / BLOCK_SIZE) as usize).map(|piece| !piece.contains(&false)))
        };
        let held = move || files.iter().flat_map(of_file).collect();
        Ok(self.model.0.context.spawn(blocking(held))?.await)
    }

    /// The pieces that a read of the tensor `name` needs, or all those of its file.
    pub fn pieces_of(&self, name: &str, whole_file: bool) -> Result<Vec<usize>> {
        let pick = self.model.pick(name)?;
        let shard = self.model.shard(pick);
        let Some(first) = self.firsts.get(&shard.file.key) else { return Ok(Vec::new()) };
        let mut ranges = shard.ranges_of(self.model.stored(pick));
        ranges.extend(whole_file.then_some(0..shard.file.size));
        ranges.retain(|range| !range.is_empty());
        let pieces = ranges.into_iter().flat_map(|range| range.start / PIECE..range.end.div_ceil(PIECE));
        Ok(BTreeSet::from_iter(pieces).into_iter().map(|piece| first + piece as usize).collect())
    }

    fn piece(&self, number: usize) -> Result<(Arc<SourceFile>, Range<u64>)> {
        let absent = || Error::argument(format!("there is no piece {number}"), "use the same release on every node");
        self.pieces.get(number).cloned().ok_or_else(absent)
    }

    /// Reads a piece from the cache, or else from the store into the cache. Its check goes with it.
    pub async fn read(&self, number: usize) -> Result<(Tensor, u32)> {
        let ((file, range), model) = (self.piece(number)?, self.model.clone());
        let work = async move {
            let (bytes, check, fetched) = file.relay_out(range).await?;
            if fetched {
                model.confirm_version(true).await?;
            }
            let info = TensorInfo::new(&file.name, Dtype::U8, vec![bytes.len() as u64])?;
            Ok((Tensor { info, data: Memory::Host(bytes) }, check))
        };
        self.model.spawn(work)?.await
    }

    /// Caches a piece that another node has read, or fails as `corrupt`.
    pub async fn write(&self, number: usize, data: Tensor, check: u32) -> Result<()> {
        let ((file, range), sync) = (self.piece(number)?, self.need == Need::Everything);
        self.model.0.context.spawn(async move { file.relay_in(range, data, check, sync).await })?.await
    }

    /// Makes what has been written fit for use offline, as a read of it would.
    pub async fn confirm(&self) -> Result<()> {
        let model = self.model.clone();
        self.model.spawn(async move { model.confirm_version(false).await })?.await
    }

    /// Makes room in the cache for all pieces.
    pub async fn reserve(&self) -> Result<()> {
        let files = self.relayed();
        self.model.0.context.spawn(async move { reserve_whole(&files).await })?.await
    }

    /// Fails if a prefetch of `source` would refuse it for its headers.
    pub async fn read_headers(&self, source: Source) -> Result<()> {
        let context = &self.model.0.context;
        let source = source.staged(context.options.cache_local);
        context.call("open", Model::open(context.clone(), source, Need::Everything)).await.map(drop)
    }

    /// Prefetches what is left of `source`, which must still be at this version.
    pub async fn finish(&self, source: Source, options: PrefetchOptions) -> Result<HeldFolder> {
        let (context, version) = (self.model.0.context.clone(), self.version());
        let source = source.staged(context.options.cache_local).needing_latest(options.needs_latest());
        let attempt = move || {
            let (context, source, version, options) =
                (context.clone(), source.clone(), version.clone(), options.clone());
            async move {
                let model = Model::open(context, source.for_files(options.choice.clone()), Need::Everything).await?;
                if Self::new(model.clone(), Need::Everything).version() != version {
                    return Err(Error::changed(&model.folder().to_string()));
                }
                model.prefetch(options).await
            }
        };
        let context = &self.model.0.context;
        match context.call("prefetch", attempt()).await {
            // A piece that reached another node damaged is found out only now. Its file comes from the store this time.
            Err(error) if error.kind() == ErrorKind::Corrupt => context.call("prefetch", attempt()).await,
            finished => finished,
        }
    }
}
