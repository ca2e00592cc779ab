//! Writes a model into a local folder, in another format or with other shards.
//!
//! Tensors are streamed, large ones in pieces, so memory does not grow with the model. All files are staged, and appear
//! in the [`LockedDestination`] in one step.

mod manifest;
mod options;
mod output;
mod plan;
mod record;
mod write;

use std::collections::BTreeSet;
use std::path::PathBuf;
use std::sync::Arc;

use futures_util::stream::BoxStream;
use futures_util::{StreamExt, TryStreamExt};
use serde::Serialize;

pub use self::options::{Compression, ConvertOptions, Format, ShardMetadata};
use self::output::Output;
use self::plan::{Part, plan_conversion};
use self::write::{EncodedPiece, Writer, encode};
use super::destination::{self, LockedDestination};
use super::weight_files::check_whole;
use crate::base::os;
use crate::base::runtime::{all, blocking};
use crate::context::Context;
use crate::file::SourceFile;
use crate::format::check_index;
use crate::model::OpenModel;
use crate::read::{Delivery, ModelReader, ReadLog, TensorRequest, TensorStream};
use crate::resolve::{Purpose, Source};
use crate::transfer::{self, Plan};
use crate::{ReadOptions, Result};

/// Large enough to compress as well as a whole tensor does, and small enough to decode many side by side.
const LARGEST_PIECE: u64 = 32 << 20;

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

pub(crate) async fn convert(
    context: Arc<Context>,
    log: Arc<ReadLog>,
    source: Source,
    to: PathBuf,
    options: ConvertOptions,
) -> Result<Converted> {
    options.check()?;
    let folder = destination::local_folder(&to)?;
    let reader = ModelReader::new(OpenModel::open(context.clone(), source, Purpose::Conversion).await?, log);
    let model = &reader.model;
    let mut parts = plan_conversion(model, &options)?;
    let shards: Vec<_> = parts.iter().flat_map(|part| &part.shards).map(|shard| shard.name.clone()).collect();
    let indexes: Vec<_> = parts.iter().filter_map(|part| part.index.clone()).collect();
    let weights = [&shards[..], &indexes].concat();

    let destination = Arc::new(LockedDestination::lock(&context, folder.clone()).await?);
    let output = Output::plan(model, &folder, &weights, &options).await?;
    for part in &mut parts {
        record::add_to(part, &folder, &output.sources_in_place, &output.leaving).await?;
    }
    let fetched = stage_companions(&context, &output.companions, &destination).await?;
    output.check_companions(&destination).await?;
    let stored_bytes = stage_weights(&reader, parts, options, &destination).await?;
    if output.has_manifest {
        manifest::stage(&context, &destination, &weights).await?;
    }
    reader.finish_read(fetched).await?;
    let left_out = output.left_out.clone();
    output.commit(&context, destination).await?;

    let paths = |names: &[String]| names.iter().map(|name| folder.join(name)).collect();
    Ok(Converted {
        indexes: paths(&indexes),
        shards: paths(&shards),
        path: folder,
        tensors: model.tensors().count(),
        bytes: model.tensors().map(|info| info.size).sum(),
        stored_bytes,
        left_out,
    })
}

/// Checks `companions` and stages copies of them. Returns whether anything was fetched.
async fn stage_companions(
    context: &Arc<Context>,
    companions: &[Arc<SourceFile>],
    destination: &Arc<LockedDestination>,
) -> Result<bool> {
    let plans = companions.iter().map(|file| Plan::whole(file).uncounted());
    let fetched = transfer::cache_and_seal(context, plans.collect(), true).await?.fetched;
    all(companions.iter().map(check_whole).collect(), 16).await?;
    let (companions, destination) = (companions.to_vec(), destination.clone());
    blocking(move || companions.iter().try_for_each(|file| destination.copy(file))).await?;
    Ok(fetched)
}

/// Stages the shards and indexes of `parts`. Returns the bytes that the tensors take in the files.
async fn stage_weights(
    reader: &Arc<ModelReader>,
    parts: Vec<Part>,
    options: ConvertOptions,
    destination: &Arc<LockedDestination>,
) -> Result<u64> {
    let piece_size = LARGEST_PIECE.min(reader.context().budget / 4 / 4096 * 4096);
    let tensors = parts.iter().flat_map(|part| &part.shards).flat_map(|shard| &shard.tensors);
    let pieces: Vec<_> = tensors.map(|request| request.clone().into_pieces(piece_size)).collect();
    let mut piece_counts = pieces.iter().map(Vec::len).collect::<Vec<_>>().into_iter();
    let mut encoded = read_and_encode(reader, pieces, options.compression);

    let options = Arc::new(options);
    let mut stored_bytes = 0;
    for Part { shards, index, metadata } in parts {
        let index_text = format!("{:#}\n", write::index(&shards, metadata, options.format));
        if let Some(name) = &index {
            check_index(name, &index_text)?;
        }
        for shard in shards {
            let counts: Vec<_> = piece_counts.by_ref().take(shard.tensors.len()).collect();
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
            blocking(move || destination.stage.write(&name, index_text.as_bytes())).await?;
        }
    }
    Ok(stored_bytes)
}

/// The `pieces` of each tensor, in order, as they are to be stored.
fn read_and_encode(
    reader: &Arc<ModelReader>,
    pieces: Vec<Vec<TensorRequest>>,
    compression: Option<Compression>,
) -> BoxStream<'static, Result<EncodedPiece>> {
    // New checksums must not vouch for bytes that fail the old ones. A piece cannot be checked against its tensor's
    // checksum, so the shards of such tensors are checked whole beforehand.
    let divided = pieces.iter().filter(|pieces| pieces.len() > 1).map(|pieces| pieces[0].id.shard);
    let mut check_first: BTreeSet<_> = divided.filter(|shard| reader.checkers[*shard].has_checksums()).collect();
    let requests = pieces.concat();
    check_first.extend(reader.shards_to_check_first(&requests, ReadOptions::default(), Delivery::Streamed));
    let tensors = TensorStream::new(reader.clone(), requests, check_first, ReadOptions::default());

    // Each piece is encoded by a task of its own, which goes on while the caller waits for the disk.
    let process = reader.context().process;
    let next = |mut tensors: TensorStream| async { tensors.next().await.map(|tensor| (tensor, tensors)) };
    futures_util::stream::unfold(tensors, next)
        .map_ok(move |tensor| process.spawn(blocking(move || encode(tensor, compression))))
        .try_buffered(os::cores().clamp(2, 4))
        .boxed()
}
