//! A model into a local folder, in another format or with other shards. Tensors are streamed, large ones in pieces.

mod manifest;
mod origin;
mod outdated;
mod output;
mod plan;
mod write;

use std::path::PathBuf;
use std::str::FromStr;
use std::sync::Arc;

use futures_util::{StreamExt, TryStreamExt};
use serde::Serialize;
use serde_json::{Map, Value};

pub(super) use self::outdated::Chosen;
use self::output::Output;
use self::plan::Part;
use self::write::{Writer, encode};
use super::destination::{self, Destination};
use super::prefetch::check_whole;
use super::request::Request;
use super::{Model, Need, Source};
use crate::base::options::{expected, one_of, parse_size};
use crate::base::os;
use crate::base::runtime::{Task, all, blocking};
use crate::context::Context;
use crate::format::check_index;
use crate::transfer::{self, Plan, SourceFile};
use crate::{Error, ReadOptions, Result};

/// Large enough to compress as well as a whole tensor does, and small enough to decode many side by side.
const PIECE: u64 = 32 << 20;

/// A format to write.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Format {
    /// With a checksum for each tensor.
    #[default]
    Mega,
    /// As transformers and diffusers name its files.
    Safetensors,
}

impl FromStr for Format {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let found = one_of(text, &[(Self::Mega, "mega"), (Self::Safetensors, "safetensors")]);
        found.ok_or_else(|| expected("the format", text, "mega or safetensors"))
    }
}

/// Which MEGA shards repeat the metadata that the index has.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum ShardMetadata {
    /// None does.
    Minimal,
    /// The first.
    #[default]
    First,
    /// Every one.
    All,
}

impl FromStr for ShardMetadata {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let found = one_of(text, &[(Self::Minimal, "minimal"), (Self::First, "first"), (Self::All, "all")]);
        found.ok_or_else(|| expected("the shard metadata", text, "first, minimal or all"))
    }
}

/// How to compress MEGA tensors with zstd.
#[derive(Clone, Copy, Debug)]
pub struct Compression {
    /// zstd's level.
    pub level: i32,
    /// A tensor stays plain unless it shrinks to this share of its size.
    pub min_ratio: f64,
}

impl Default for Compression {
    fn default() -> Self {
        Self { level: 3, min_ratio: 0.98 }
    }
}

/// How to convert. Start from the default, and set fields.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct ConvertOptions {
    /// What to write.
    pub format: Format,
    /// The most bytes of tensors in a shard, unless it has only one. The default is 5 GB.
    pub shard_size: u64,
    /// How the files' names start. `None` is `model`, or what diffusers expects.
    pub basename: Option<String>,
    /// What the offset of each MEGA tensor is a multiple of. The default is 4096.
    pub alignment: u64,
    /// Only for MEGA.
    pub compression: Option<Compression>,
    /// Entries to add to the source's metadata.
    pub metadata: Map<String, Value>,
    /// Only for MEGA.
    pub shard_metadata: ShardMetadata,
    /// Replace files in the folder that mega did not write, or that have been edited since.
    pub force: bool,
}

impl Default for ConvertOptions {
    fn default() -> Self {
        Self {
            format: Format::default(),
            shard_size: 5_000_000_000,
            basename: None,
            alignment: 4096,
            compression: None,
            metadata: Map::new(),
            shard_metadata: ShardMetadata::default(),
            force: false,
        }
    }
}

impl ConvertOptions {
    /// Sets the shard size from text such as `5GB` or `1.5 GiB`.
    pub fn set_shard_size(&mut self, text: &str) -> Result<()> {
        let invalid = || expected("the shard size", text, "a size such as 5GB or 512MiB");
        parse_size(text.trim()).map(|size| self.shard_size = size).ok_or_else(invalid)
    }

    fn check(&self) -> Result<()> {
        let is_plain = |name: &String| mega_cache::is_safe_name(name) && !name.contains('/') && !name.starts_with('.');
        let is_sound =
            |Compression { level, min_ratio }| zstd::compression_level_range().contains(&level) && min_ratio > 0.0;
        let (message, hint) = if self.shard_size == 0 {
            ("the shard size is zero", "use a size such as 5GB")
        } else if !(1..=1 << 30).contains(&self.alignment) {
            ("the alignment is not between 1 byte and 1 GiB", "use 4096")
        } else if !self.basename.as_ref().is_none_or(is_plain) {
            ("the basename is not a plain file name", "use one such as `model`")
        } else if self.compression.is_some() && self.format != Format::Mega {
            ("safetensors has no compression", "convert to MEGA, or do not compress")
        } else if !self.compression.is_none_or(is_sound) {
            ("the compression level or ratio is out of range", "use a level up to 22, and a ratio above zero")
        } else {
            return Ok(());
        };
        Err(Error::argument(message, hint))
    }
}

/// What a conversion has written.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Converted {
    /// The folder.
    pub path: PathBuf,
    /// One for the model or for each component, except beside a single safetensors file.
    pub indexes: Vec<PathBuf>,
    /// The weight files.
    pub shards: Vec<PathBuf>,
    /// How many there are.
    pub tensors: usize,
    /// Their size in memory.
    pub bytes: u64,
    /// Their size in the files.
    pub stored_bytes: u64,
    /// The paths below the source that were neither converted nor copied. One that ends in a slash is a whole folder.
    pub left_out: Vec<String>,
}

impl Model {
    pub(crate) async fn convert(
        context: Arc<Context>,
        source: Source,
        to: PathBuf,
        options: ConvertOptions,
    ) -> Result<Converted> {
        options.check()?;
        let folder = destination::local_folder(&to)?;
        let model = Self::open(context.clone(), source.with_neighbours(), Need::Everything).await?;
        let mut parts = model.plan_conversion(&options)?;
        let shards: Vec<_> = parts.iter().flat_map(|part| &part.shards).map(|shard| shard.name.clone()).collect();
        let indexes: Vec<_> = parts.iter().filter_map(|part| part.index.clone()).collect();
        let weights = [&shards[..], &indexes].concat();

        let destination = Arc::new(Destination::lock(&context, folder.clone()).await?);
        let output = Output::plan(&model, &folder, &weights, &options).await?;
        for part in &mut parts {
            origin::record(part, &folder, &output.sources_in_place, &output.leaving).await?;
        }
        let fetched = model.carry(&output.companions, &destination).await?;
        output.check_companions(&destination).await?;
        let stored_bytes = model.write_parts(parts, options, &destination).await?;
        if output.has_manifest {
            manifest::stage(&context, &destination, &weights).await?;
        }
        model.confirm(fetched).await?;
        let left_out = output.left_out.clone();
        output.commit(&context, destination).await?;

        let [shards, indexes] = [shards, indexes].map(|names| names.iter().map(|name| folder.join(name)).collect());
        let (tensors, bytes) = (model.tensors().count(), model.tensors().map(|info| info.size).sum());
        Ok(Converted { path: folder, indexes, shards, tensors, bytes, stored_bytes, left_out })
    }

    /// Returns whether anything was fetched.
    async fn carry(&self, companions: &[Arc<SourceFile>], destination: &Arc<Destination>) -> Result<bool> {
        let plans = companions.iter().map(|file| Plan::whole(file).quietly());
        let fetched = transfer::store(&self.0.context, plans.collect(), true).await?.fetched;
        all(companions.iter().map(check_whole).collect(), 16).await?;
        let (companions, destination) = (companions.to_vec(), destination.clone());
        blocking(move || companions.iter().try_for_each(|file| destination.copy(file))).await.map(|()| fetched)
    }

    /// Returns the bytes that the tensors take in the files.
    async fn write_parts(
        &self,
        parts: Vec<Part>,
        options: ConvertOptions,
        destination: &Arc<Destination>,
    ) -> Result<u64> {
        let (context, options) = (&self.0.context, Arc::new(options));
        let size = PIECE.min(context.budget / 4 / 4096 * 4096);
        let tensors = parts.iter().flat_map(|part| &part.shards).flat_map(|shard| &shard.tensors);
        let pieces: Vec<_> = tensors.map(|request| request.clone().pieces(self, size)).collect();
        let mut counts = pieces.iter().map(Vec::len).collect::<Vec<_>>().into_iter();

        // New checksums must not vouch for bytes that fail the old ones, which pieces cannot be checked against.
        let divided = pieces.iter().filter(|pieces| pieces.len() > 1).map(|pieces| pieces[0].pick.shard);
        let mut to_prove: Vec<_> = divided.filter(|shard| self.0.shards[*shard].has_checks()).collect();
        let (requests, reading): (Vec<Request>, _) = (pieces.concat(), ReadOptions::default());
        to_prove.extend(self.to_prove(&requests, reading, true));
        let stream = self.stream_requests(requests, to_prove.into_iter().collect(), reading);

        // The pieces are encoded on tasks of their own, so that they go on while this one waits for the disk.
        let compression = options.compression;
        let next = |mut stream: super::TensorStream| async { stream.next().await.map(|tensor| (tensor, stream)) };
        let start = |tensor| -> Task<_> { context.process.spawn(blocking(move || encode(tensor, compression))) };
        let at_once = os::cores().clamp(2, 4);
        let mut encoded = futures_util::stream::unfold(stream, next).map_ok(start).try_buffered(at_once).boxed();

        let mut stored_bytes = 0;
        for Part { shards, index, metadata } in parts {
            let text = format!("{:#}\n", write::index(&shards, metadata, options.format));
            if let Some(name) = &index {
                check_index(name, &text)?;
            }
            for shard in shards {
                let counts: Vec<_> = counts.by_ref().take(shard.tensors.len()).collect();
                let total: usize = counts.iter().sum();
                let (destination, options) = (destination.clone(), options.clone());
                let mut writer = blocking(move || Writer::new(destination, shard, counts, options)).await?;
                for _ in 0..total {
                    let piece = encoded.next().await.expect("a stream ends only after its last request or an error")?;
                    writer = blocking(move || writer.append(&piece).map(|()| writer)).await?;
                }
                stored_bytes += blocking(move || writer.finish()).await?;
            }
            if let Some(name) = index {
                let destination = destination.clone();
                blocking(move || destination.stage.write(&name, text.as_bytes())).await?;
            }
        }
        Ok(stored_bytes)
    }
}
