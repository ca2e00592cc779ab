//! The JSON index of a sharded model, and that of a pipeline.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;

use serde::de::{DeserializeOwned, IgnoredAny, MapAccess, Visitor};
use serde::{Deserialize, Deserializer};
use serde_json::{Map, Value};

use super::json::Metadata;
use super::limits::{Limit, SHARDS, TENSORS};
use super::{HeaderBytes, MAX_HEADER, Parsed, Stop, refuse_impostors};
use crate::Error;

const MAX_COMPONENTS: usize = 64;

#[derive(Debug)]
pub(crate) struct Index {
    /// Paths below the index's folder, sorted. None leads out of it.
    pub shards: Vec<String>,
    /// Which shard holds each tensor.
    pub weight_map: BTreeMap<String, String>,
    pub metadata: Map<String, Value>,
}

#[derive(Deserialize)]
struct Document {
    #[serde(default, deserialize_with = "tensors")]
    weight_map: BTreeMap<String, String>,
    /// MEGA only. The values are paths on the machine that wrote the index, so only the keys count.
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

fn parse_json<T: DeserializeOwned>(edges: &HeaderBytes) -> Parsed<T> {
    if edges.size > MAX_HEADER {
        return Err(Stop::too_large(&format!("{} bytes,", edges.size), format_args!("{MAX_HEADER} for an index")));
    }
    let bytes = edges.first(edges.size)?;
    refuse_impostors(edges)?;
    let text = decode_text(bytes).ok_or_else(|| Stop::invalid("it is not UTF-8 text"))?;
    serde_json::from_str(&text).map_err(Stop::invalid)
}

/// The components that a diffusers pipeline's `model_index.json` names. Each is a folder beside it.
pub(crate) fn parse_components(edges: &HeaderBytes) -> Parsed<Vec<String>> {
    let Metadata(mut entries) = parse_json(edges)?;
    // A component has a library and a class. One that is left out has nulls.
    entries.retain(|name, value| !name.starts_with('_') && value.get(1).is_some_and(Value::is_string));
    match entries.keys().find(|name| !mega_cache::is_safe_name(name) || name.contains('/')) {
        Some(name) => Err(Stop::invalid(format_args!("the component `{name}` is not a folder beside it"))),
        None if entries.len() > MAX_COMPONENTS => Err(Stop::too_large("components", MAX_COMPONENTS)),
        None => Ok(entries.into_iter().map(|(name, _)| name).collect()),
    }
}

pub(crate) fn parse_index(edges: &HeaderBytes) -> Parsed<Index> {
    let Document { mut weight_map, shards: listed, metadata } = parse_json(edges)?;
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

/// Refuses to write `text` as the index `name`, if it could not be read.
pub(crate) fn check_index(name: &str, text: &str) -> Result<(), Error> {
    match parse_index(&HeaderBytes::whole(text.into())) {
        Err(Stop::Refused(refusal)) => Err(Error::argument(
            format!("the result could not be loaded, since {}", refusal.about(name)),
            "use larger shards, or less metadata",
        )),
        _ => Ok(()),
    }
}

/// Text as editors and shells save it: UTF-8 with or without a byte-order mark, or UTF-16 with one.
pub(crate) fn decode_text(bytes: &[u8]) -> Option<String> {
    let wide = |rest: &[u8], unit: fn([u8; 2]) -> u16| {
        String::from_utf16(&rest.as_chunks().0.iter().copied().map(unit).collect::<Vec<_>>()).ok()
    };
    match bytes {
        [0xff, 0xfe, rest @ ..] => wide(rest, u16::from_le_bytes),
        [0xfe, 0xff, rest @ ..] => wide(rest, u16::from_be_bytes),
        [0xef, 0xbb, 0xbf, rest @ ..] | rest => str::from_utf8(rest).ok().map(Into::into),
    }
}
