//! Which tensors and what metadata go into which files.

use std::cmp::Reverse;

use serde_json::{Map, Value};

use super::{ConvertOptions, Format, ShardMetadata};
use crate::format::write_mega;
use crate::model::Model;
use crate::model::pin::Pinned;
use crate::model::request::Request;
use crate::model::shard::Shard;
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

pub(super) struct NewShard {
    /// The path below the folder.
    pub name: String,
    pub tensors: Vec<Request>,
    /// The tensors as the file names them.
    pub infos: Vec<TensorInfo>,
    pub metadata: Metadata,
}

impl Model {
    pub(super) fn plan_conversion(&self, options: &ConvertOptions) -> Result<Vec<Part>> {
        self.0.shards.chunk_by(|a, b| a.prefix == b.prefix).map(|shards| self.plan_part(shards, options)).collect()
    }

    fn plan_part(&self, sources: &[Shard], options: &ConvertOptions) -> Result<Part> {
        let (prefix, is_mega) = (&sources[0].prefix, options.format == Format::Mega);
        let (mut groups, mut room) = (vec![Vec::new()], options.shard_size);
        for info in sources.iter().flat_map(Shard::infos) {
            check_dtype(info, options.format)?;
            if info.size > room && groups.last().is_some_and(|group| !group.is_empty()) {
                room = options.shard_size;
                groups.push(Vec::new());
            }
            room = room.saturating_sub(info.size);
            groups.last_mut().expect("there is always one").push(self.request(&info.name)?);
        }

        let is_diffusers =
            sources[0].file.name.rsplit('/').next().is_some_and(|name| name.starts_with("diffusion_pytorch_model"));
        let basename =
            options.basename.as_deref().unwrap_or(if is_diffusers { "diffusion_pytorch_model" } else { "model" });
        let (carried, count) = (self.carried(sources, options), groups.len());
        // A safetensors header holds only text.
        let has_index = is_mega || count > 1 || !carried.values().all(Value::is_string);
        let extension = if is_mega { "mega" } else { "safetensors" };
        let shard = |(number, mut tensors): (usize, Vec<Request>)| {
            let numbering = if has_index { format!("-{:05}-of-{count:05}", number + 1) } else { String::new() };
            if !is_mega {
                // There are no gaps in the format, so wide elements go first to stay aligned.
                tensors.sort_by_key(|request| Reverse(request.info.dtype.alignment()));
            }
            let infos = tensors.iter().map(|request| self.stored(request.pick).info.clone()).collect();
            let metadata = shard_metadata(&carried, options, number, count);
            NewShard { name: format!("{prefix}{basename}{numbering}.{extension}"), tensors, infos, metadata }
        };
        let shards = groups.into_iter().enumerate().map(shard).collect();

        let size: u64 = sources.iter().flat_map(Shard::infos).map(|info| info.size).sum();
        let mut metadata = Metadata::from_iter([("total_size".into(), size.into())]);
        if is_mega {
            let (key, value) = write_mega::DIRECTORY_FORMAT;
            metadata.extend([
                (key.into(), value.into()),
                ("format".into(), "mega-sharded-index-v1".into()),
                ("basename".into(), basename.into()),
            ]);
        }
        carried.into_iter().for_each(|(key, value)| _ = metadata.entry(key).or_insert(value));
        Ok(Part { shards, index: has_index.then(|| format!("{prefix}{basename}.{extension}.index.json")), metadata })
    }

    /// The metadata that describes the model. The caller's beats the index's, which beats a shard's.
    fn carried(&self, sources: &[Shard], options: &ConvertOptions) -> Metadata {
        let of_part = |pin: &'_ Pinned| {
            let own = pin.indexes().filter(|(file, _)| pin.files.component(&file.name) == sources[0].prefix);
            own.flat_map(|(_, index)| index.metadata.clone()).collect::<Vec<_>>()
        };
        let in_shards = sources.iter().rev().flat_map(|shard| shard.header.metadata.clone());
        let mut carried: Metadata = in_shards.chain(self.0.pins.iter().flat_map(of_part)).collect();
        carried
            .retain(|key, _| !LAYOUT_KEYS.contains(&&**key) && !key.starts_with("mega.") && !key.starts_with("split."));
        // The framework that a safetensors file names says how its tensors are named and laid out.
        let framework = sources[0].header.metadata.get_key_value("format").filter(|(_, name)| *name != "pt");
        carried.extend(framework.map(|(key, name)| (key.clone(), name.clone())));
        carried.extend(options.metadata.clone());
        carried
    }
}

fn shard_metadata(carried: &Metadata, options: &ConvertOptions, number: usize, count: usize) -> Metadata {
    let mut metadata = carried.clone();
    if options.format == Format::Safetensors {
        metadata.retain(|_, value| value.is_string());
        // Older releases of transformers refuse a file without it.
        metadata.entry("format").or_insert("pt".into());
        return metadata;
    }
    metadata.retain(|_, _| {
        options.shard_metadata == ShardMetadata::All || options.shard_metadata == ShardMetadata::First && number == 0
    });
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
