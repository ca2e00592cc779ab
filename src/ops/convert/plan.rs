//! Decides which tensors and what metadata go into which files of a conversion.

use std::cmp::Reverse;

use serde_json::{Map, Value};

use super::options::{ConvertOptions, Format, ShardMetadata};
use crate::format::write_mega;
use crate::model::{OpenModel, Shard};
use crate::read::TensorRequest;
use crate::{Error, ErrorKind, Result, TensorInfo};

type Metadata = Map<String, Value>;

/// Keys that describe the source's files rather than its model. So do all that start with `mega.` or `split.`.
const LAYOUT_KEYS: [&str; 7] =
    ["format", "source", "basename", "total_size", "total_parameters", "max_shard_size", "general.alignment"];

/// The model, or a component of a pipeline.
pub(super) struct Part {
    pub shards: Vec<NewShard>,
    /// The name of its index, if it gets one.
    pub index: Option<String>,
    /// For the index.
    pub metadata: Metadata,
}

/// A weight file to write.
pub(super) struct NewShard {
    /// The path below the folder.
    pub name: String,
    pub tensors: Vec<TensorRequest>,
    /// The tensors as the file names them.
    pub infos: Vec<TensorInfo>,
    pub metadata: Metadata,
}

/// One part for the model, or one for each component of a pipeline.
pub(super) fn plan_conversion(model: &OpenModel, options: &ConvertOptions) -> Result<Vec<Part>> {
    model.shards.chunk_by(|a, b| a.prefix == b.prefix).map(|shards| plan_part(model, shards, options)).collect()
}

fn plan_part(model: &OpenModel, sources: &[Shard], options: &ConvertOptions) -> Result<Part> {
    let groups = group_into_shards(model, sources, options)?;
    let count = groups.len();
    let carried = carried_metadata(model, sources, options);
    let is_mega = options.format == Format::Mega;
    // A safetensors header holds only text, so other metadata needs an index.
    let has_index = is_mega || count > 1 || !carried.values().all(Value::is_string);

    let prefix = &sources[0].prefix;
    let is_diffusers =
        sources[0].file.name.rsplit('/').next().is_some_and(|name| name.starts_with("diffusion_pytorch_model"));
    let basename =
        options.basename.as_deref().unwrap_or(if is_diffusers { "diffusion_pytorch_model" } else { "model" });
    let extension = if is_mega { "mega" } else { "safetensors" };

    let mut shards = Vec::new();
    for (number, mut tensors) in groups.into_iter().enumerate() {
        if !is_mega {
            // The format allows no gaps, so wide elements go first to stay aligned.
            tensors.sort_by_key(|request| Reverse(request.info.dtype.alignment()));
        }
        let numbering = if has_index { format!("-{:05}-of-{count:05}", number + 1) } else { String::new() };
        shards.push(NewShard {
            name: format!("{prefix}{basename}{numbering}.{extension}"),
            infos: tensors.iter().map(|request| request.layout().info.clone()).collect(),
            tensors,
            metadata: shard_metadata(&carried, options, number, count),
        });
    }

    let size: u64 = sources.iter().flat_map(Shard::infos).map(|info| info.size).sum();
    let mut metadata = Metadata::from_iter([("total_size".into(), size.into())]);
    if is_mega {
        let (key, value) = write_mega::DIRECTORY_FORMAT;
        metadata.insert(key.into(), value.into());
        metadata.insert("format".into(), "mega-sharded-index-v1".into());
        metadata.insert("basename".into(), basename.into());
    }
    for (key, value) in carried {
        metadata.entry(key).or_insert(value);
    }
    Ok(Part { shards, index: has_index.then(|| format!("{prefix}{basename}.{extension}.index.json")), metadata })
}

/// The tensors of `sources`, in their order, in groups of at most the shard size. A larger tensor is a group by itself.
fn group_into_shards(
    model: &OpenModel,
    sources: &[Shard],
    options: &ConvertOptions,
) -> Result<Vec<Vec<TensorRequest>>> {
    let mut groups = Vec::new();
    let mut group = Vec::new();
    let mut space_left = options.shard_size;
    for info in sources.iter().flat_map(Shard::infos) {
        check_dtype(info, options.format)?;
        if info.size > space_left && !group.is_empty() {
            groups.push(std::mem::take(&mut group));
            space_left = options.shard_size;
        }
        space_left = space_left.saturating_sub(info.size);
        group.push(TensorRequest::whole(model, &info.name)?);
    }
    groups.push(group);
    Ok(groups)
}

/// The source's metadata that describes the model, with the caller's added. The caller's overrides the index's, which
/// overrides a shard's.
fn carried_metadata(model: &OpenModel, sources: &[Shard], options: &ConvertOptions) -> Metadata {
    let mut carried: Metadata = sources.iter().rev().flat_map(|shard| shard.header.metadata.clone()).collect();
    for snapshot in &model.snapshots {
        for (file, index) in snapshot.indexes() {
            if snapshot.files.component(&file.name) == sources[0].prefix {
                carried.extend(index.metadata.clone());
            }
        }
    }
    carried.retain(|key, _| !LAYOUT_KEYS.contains(&&**key) && !key.starts_with("mega.") && !key.starts_with("split."));
    // The framework that a safetensors file names says how its tensors are named and laid out.
    if let Some(framework) = sources[0].header.metadata.get("format")
        && framework != "pt"
    {
        carried.insert("format".into(), framework.clone());
    }
    carried.extend(options.metadata.clone());
    carried
}

fn shard_metadata(carried: &Metadata, options: &ConvertOptions, number: usize, count: usize) -> Metadata {
    let mut metadata = carried.clone();
    if options.format == Format::Safetensors {
        metadata.retain(|_, value| value.is_string());
        // Older releases of transformers refuse a file without it.
        metadata.entry("format").or_insert("pt".into());
        return metadata;
    }
    let repeats_index = match options.shard_metadata {
        ShardMetadata::Minimal => false,
        ShardMetadata::First => number == 0,
        ShardMetadata::All => true,
    };
    if !repeats_index {
        metadata.clear();
    }
    let own = [
        ("mega.artifact.kind", "model".into()),
        ("mega.shard.index", number.into()),
        ("mega.shard.count", count.into()),
    ];
    metadata.extend(own.map(|(key, value)| (key.into(), value)));
    metadata
}

fn check_dtype(info: &TensorInfo, format: Format) -> Result<()> {
    let (name, hint) = match format {
        _ if info.dtype.is_quantised() => {
            ("MEGA and safetensors", "convert an unquantised file, such as the F16 variant")
        }
        Format::Mega if !write_mega::can_hold(info.dtype) => ("MEGA", "convert to safetensors instead"),
        _ => return Ok(()),
    };
    let message = format!("tensor `{}` is {}, which {name} cannot hold", info.name, info.dtype);
    Err(Error::new(ErrorKind::Unsupported, message, hint))
}
