//! Finding a model's tensors by name.

use std::hash::{BuildHasher, RandomState};

use hashbrown::HashTable;

use super::shard::{Shard, TensorId};
use crate::{Error, ErrorKind, Result};

/// The tensors of some shards, hashed by name. The names stay in the shards, since there may be millions.
#[derive(Default)]
pub(super) struct NameIndex {
    ids: HashTable<TensorId>,
    hasher: RandomState,
}

impl NameIndex {
    /// Fails if two of `shards` have a tensor of the same name.
    pub fn new(shards: &[Shard]) -> Result<Self> {
        let count = shards.iter().map(|shard| shard.header.tensors.len()).sum();
        let mut index = Self { ids: HashTable::with_capacity(count), hasher: RandomState::new() };
        for (number, shard) in shards.iter().enumerate() {
            for (tensor, info) in shard.infos().enumerate() {
                if let Some(first) = index.find(shards, &info.name) {
                    let first = &shards[first.shard].file.label;
                    let message = format!("tensor `{}` is in both `{first}` and `{}`", info.name, shard.file.label);
                    let hint = "these files are not one model; name the file or the index that you want";
                    return Err(Error::new(ErrorKind::InvalidFormat, message, hint));
                }
                let id = TensorId { shard: number, tensor };
                let hash = |id: &TensorId| index.hasher.hash_one(name_of(shards, id));
                index.ids.insert_unique(hash(&id), id, hash);
            }
        }
        Ok(index)
    }

    /// The tensor `name`. The `shards` must be those that this was made from.
    pub fn find(&self, shards: &[Shard], name: &str) -> Option<TensorId> {
        self.ids.find(self.hasher.hash_one(name), |id| name_of(shards, id) == name).copied()
    }
}

fn name_of<'a>(shards: &'a [Shard], id: &TensorId) -> &'a str {
    &shards[id.shard].info(id.tensor).name
}
