//! The JSON index of a sharded model, and that of a diffusers pipeline.
//!
//! Both name other files, so every name is checked: none may lead out of the index's folder.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;

use serde::de::{DeserializeOwned, IgnoredAny, MapAccess, Visitor};
use serde::{Deserialize, Deserializer};
use serde_json::{Map, Value};

use super::json::Metadata;
use super::limits::{Limit, MAX_HEADER, SHARDS, TENSORS};
use super::placeholder::checked_start;
use super::{HeaderBytes, Parsed, Stop};
use crate::Error;
use crate::base::text::decode_text;

const MAX_COMPONENTS: usize = 64;

/// The index of a sharded model, such as `model.safetensors.index.json`.
#[derive(Debug)]
pub(crate) struct Index {
    /// The paths of the shards, sorted. They count from the index's folder.
    pub shards: Vec<String>,
    /// Which shard holds each tensor.
    pub weight_map: BTreeMap<String, String>,
    pub metadata: Map<String, Value>,
}

/// An index as it is written.
#[derive(Deserialize)]
struct Document {
    #[serde(default, deserialize_with = "tensors")]
    weight_map: BTreeMap<String, String>,
    /// Only a MEGA index has this. The values are paths on the machine that wrote the index, so only the keys count.
    #[serde(default, deserialize_with = "shards")]
    shards: BTreeMap<String, IgnoredAny>,
    metadata: Option<Metadata>,
}

fn tensors<'de, D: Deserializer<'de>>(deserializer: D) -> Result<BTreeMap<String, String>, D::Error> {
    deserializer.deserialize_map(LimitedMap { limit: TENSORS, entries: Vec::new() })
}

fn shards<'de, D: Deserializer<'de>>(deserializer: D) -> Result<BTreeMap<String, IgnoredAny>, D::Error> {
    deserializer.deserialize_map(LimitedMap { limit: SHARDS, entries: Vec::new() })
}

/// Reads an object, and stops once it has more entries than `limit`.
struct LimitedMap<V> {
    limit: Limit,
    entries: Vec<(String, V)>,
}

impl<'de, V: Deserialize<'de>> Visitor<'de> for LimitedMap<V> {
    type Value = BTreeMap<String, V>;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a map")
    }

    fn visit_map<A: MapAccess<'de>>(mut self, mut map: A) -> Result<Self::Value, A::Error> {
        while let Some(entry) = map.next_entry()? {
            self.entries.push(entry);
            self.limit.check_in_json(self.entries.len() as u64)?;
        }
        Ok(self.entries.into_iter().collect())
    }
}

/// Parses all of `file`, which may be in UTF-8 or UTF-16.
fn parse_json<T: DeserializeOwned>(file: &HeaderBytes) -> Parsed<T> {
    if file.size > MAX_HEADER {
        return Err(Stop::too_large(&format!("{} bytes,", file.size), format_args!("{MAX_HEADER} for an index")));
    }
    let bytes = file.first(file.size)?;
    checked_start(file)?;
    let text = decode_text(bytes).ok_or_else(|| Stop::invalid("it is not UTF-8 text"))?;
    serde_json::from_str(&text).map_err(Stop::invalid)
}

/// The components that a diffusers pipeline's `model_index.json` names. Each is a folder beside it.
pub(crate) fn parse_components(file: &HeaderBytes) -> Parsed<Vec<String>> {
    let Metadata(mut entries) = parse_json(file)?;
    // A component's value is its library and its class. Both are null for one that the pipeline does without.
    entries.retain(|name, value| !name.starts_with('_') && value.get(1).is_some_and(Value::is_string));
    if let Some(name) = entries.keys().find(|name| !mega_cache::is_safe_name(name) || name.contains('/')) {
        return Err(Stop::invalid(format_args!("the component `{name}` is not a folder beside it")));
    }
    if entries.len() > MAX_COMPONENTS {
        return Err(Stop::too_large("components", MAX_COMPONENTS));
    }
    Ok(entries.into_iter().map(|(name, _)| name).collect())
}

/// Parses the index of a sharded model.
pub(crate) fn parse_index(file: &HeaderBytes) -> Parsed<Index> {
    let Document { mut weight_map, shards: listed, metadata } = parse_json(file)?;
    for shard in weight_map.values_mut().filter(|shard| shard.starts_with("./")) {
        *shard = shard.trim_start_matches("./").to_owned();
    }
    let mut shards: BTreeSet<_> = listed.keys().map(|shard| shard.trim_start_matches("./")).collect();
    for shard in weight_map.values() {
        shards.insert(shard);
        SHARDS.check(shards.len() as u64)?;
    }
    if shards.is_empty() {
        return Err(Stop::invalid("it has no `weight_map` that names a shard"));
    }
    if let Some(name) = shards.iter().find(|name| !mega_cache::is_safe_name(name)) {
        return Err(Stop::invalid(format_args!("the shard name `{name}` is not a path inside the model's folder")));
    }
    let shards = shards.into_iter().map(String::from).collect();
    Ok(Index { shards, weight_map, metadata: metadata.unwrap_or_default().0 })
}

/// For writers: fails if [`parse_index`] would refuse `text`, which is to be the index `name`.
pub(crate) fn check_index(name: &str, text: &str) -> Result<(), Error> {
    match parse_index(&HeaderBytes::whole(text.into())) {
        Err(Stop::Refused(refusal)) => Err(Error::argument(
            format!("the result could not be loaded, since {}", refusal.about(name)),
            "use larger shards, or less metadata",
        )),
        _ => Ok(()),
    }
}
