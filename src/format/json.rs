//! JSON metadata, which is counted against its limit while it is parsed.

use std::fmt;

use serde::de::{DeserializeSeed, Error, MapAccess, SeqAccess, Visitor};
use serde::{Deserialize, Deserializer};
use serde_json::{Map, Value};

use super::limits::{CONTAINER, VALUES};

/// A JSON object with any values. Parsing it fails once it holds more than [`VALUES`] allows.
#[derive(Default)]
pub(super) struct Metadata(pub Map<String, Value>);

impl<'de> Deserialize<'de> for Metadata {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_map(Self::default())
    }
}

impl<'de> Visitor<'de> for Metadata {
    type Value = Self;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a map")
    }

    fn visit_map<A: MapAccess<'de>>(self, map: A) -> Result<Self, A::Error> {
        Counter::default().entries(map).map(Self)
    }
}

/// Builds values as `serde_json` does, and counts them.
#[derive(Default)]
struct Counter {
    count: u64,
}

impl Counter {
    fn add<E: Error>(&mut self, count: u64) -> Result<(), E> {
        self.count += count;
        VALUES.check_in_json(self.count)
    }

    fn scalar<E: Error>(&mut self, value: impl Into<Value>) -> Result<Value, E> {
        self.add(1)?;
        Ok(value.into())
    }

    fn entries<'de, A: MapAccess<'de>>(&mut self, mut map: A) -> Result<Map<String, Value>, A::Error> {
        let mut entries = Map::new();
        while let Some(key) = map.next_key()? {
            self.add(1)?;
            entries.insert(key, map.next_value_seed(&mut *self)?);
        }
        Ok(entries)
    }
}

impl<'de> DeserializeSeed<'de> for &mut Counter {
    type Value = Value;

    fn deserialize<D: Deserializer<'de>>(self, deserializer: D) -> Result<Value, D::Error> {
        deserializer.deserialize_any(self)
    }
}

impl<'de> Visitor<'de> for &mut Counter {
    type Value = Value;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a JSON value")
    }

    fn visit_unit<E: Error>(self) -> Result<Value, E> {
        self.scalar(Value::Null)
    }

    fn visit_bool<E: Error>(self, value: bool) -> Result<Value, E> {
        self.scalar(value)
    }

    fn visit_i64<E: Error>(self, value: i64) -> Result<Value, E> {
        self.scalar(value)
    }

    fn visit_u64<E: Error>(self, value: u64) -> Result<Value, E> {
        self.scalar(value)
    }

    fn visit_f64<E: Error>(self, value: f64) -> Result<Value, E> {
        self.scalar(value)
    }

    fn visit_str<E: Error>(self, value: &str) -> Result<Value, E> {
        self.scalar(value)
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut seq: A) -> Result<Value, A::Error> {
        self.add(CONTAINER)?;
        let mut items = Vec::new();
        while let Some(item) = seq.next_element_seed(&mut *self)? {
            items.push(item);
        }
        Ok(Value::Array(items))
    }

    fn visit_map<A: MapAccess<'de>>(self, map: A) -> Result<Value, A::Error> {
        self.add(CONTAINER)?;
        self.entries(map).map(Value::Object)
    }
}
