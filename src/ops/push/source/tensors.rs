//! Presents tensors in memory as the safetensors files that transformers would save, without copying them.

use std::collections::BTreeMap;
use std::sync::Arc;

use serde_json::{Map, json};

use crate::base::runtime::blocking;
use crate::context::Context;
use crate::file::{MemoryFile, SourceFile};
use crate::format::write_safetensors_header;
use crate::ops::save::{file_order, wait_for_gpus};
use crate::{Error, Result, Tensor};

/// A shard ends before the tensor that would take it past this size. Shards are hashed side by side.
const SHARD_SIZE: u64 = 5_000_000_000;

/// The shards of `tensors`, which go in their order, and the index if there are several.
pub(super) async fn as_files(context: &Arc<Context>, tensors: Vec<Tensor>) -> Result<Vec<Arc<SourceFile>>> {
    if tensors.is_empty() {
        return Err(Error::argument("there are no tensors to push", "give a state dict that is not empty"));
    }
    let tensors = blocking(move || wait_for_gpus(&Vec::from_iter(&tensors)).map(|()| tensors)).await?;
    let total_size: u64 = tensors.iter().map(|tensor| tensor.info.size).sum();
    let shards = cut_into_shards(tensors, SHARD_SIZE);

    let count = shards.len();
    let metadata = BTreeMap::from([("format".into(), "pt".into())]);
    let mut weight_map = Map::new();
    let mut files = Vec::new();
    for (mut shard, number) in shards.into_iter().zip(1..) {
        let name = if count == 1 {
            "model.safetensors".into()
        } else {
            format!("model-{number:05}-of-{count:05}.safetensors")
        };
        shard.sort_by(|a, b| file_order(&a.info).cmp(&file_order(&b.info)));
        weight_map.extend(shard.iter().map(|tensor| (tensor.info.name.clone(), json!(name))));
        let header = write_safetensors_header(shard.iter().map(|tensor| &tensor.info), &metadata)?;
        files.push(SourceFile::in_memory(context, &name, MemoryFile::new(&header, shard)?)?);
    }
    if count > 1 {
        let index = format!("{:#}\n", json!({"metadata": {"total_size": total_size}, "weight_map": weight_map}));
        files.push(SourceFile::in_memory(
            context,
            "model.safetensors.index.json",
            MemoryFile::new(index.as_bytes(), Vec::new())?,
        )?);
    }
    Ok(files)
}

fn cut_into_shards(tensors: Vec<Tensor>, shard_size: u64) -> Vec<Vec<Tensor>> {
    let mut shards: Vec<Vec<Tensor>> = Vec::new();
    let mut size = 0;
    for tensor in tensors {
        size += tensor.info.size;
        match shards.last_mut() {
            Some(shard) if size <= shard_size => shard.push(tensor),
            _ => {
                size = tensor.info.size;
                shards.push(vec![tensor]);
            }
        }
    }
    shards
}
