//! Little-endian fields and typed metadata: the counterpart of the parsers' `Cursor`.

use std::collections::HashMap;

use serde_json::Value;

use crate::format::cursor::Kind;
use crate::format::mega::footer::EncodedEntry;
use crate::format::mega::spec::{KINDS, VERSION};

/// Metadata values that all have one type, as the items of an array must.
///
/// The format also has narrower numbers, which these writers never choose.
#[derive(Clone, Debug, PartialEq)]
#[expect(missing_docs, reason = "each variant is named for its type")]
pub enum TypedValues {
    U32(Vec<u32>),
    U64(Vec<u64>),
    I64(Vec<i64>),
    F64(Vec<f64>),
    Bool(Vec<bool>),
    Text(Vec<String>),
    /// Each of the arrays has a type of its own.
    Array(Vec<TypedValues>),
}

impl TypedValues {
    /// `values` as the first type that holds them all. If none does, what is not text becomes JSON text.
    pub(super) fn from_json(values: &[Value]) -> Self {
        fn all<'a, T>(values: &'a [Value], convert: impl Fn(&'a Value) -> Option<T>) -> Option<Vec<T>> {
            values.iter().map(convert).collect()
        }

        if let Some(numbers) = all(values, |value| value.as_u64()?.try_into().ok()) {
            Self::U32(numbers)
        } else if let Some(numbers) = all(values, Value::as_u64) {
            Self::U64(numbers)
        } else if let Some(numbers) = all(values, Value::as_i64) {
            Self::I64(numbers)
        } else if let Some(numbers) = all(values, Value::as_f64) {
            Self::F64(numbers)
        } else if let Some(flags) = all(values, Value::as_bool) {
            Self::Bool(flags)
        } else if let Some(arrays) = all(values, Value::as_array) {
            Self::Array(arrays.into_iter().map(|items| Self::from_json(items)).collect())
        } else {
            let text = |value: &Value| value.as_str().map_or_else(|| value.to_string(), Into::into);
            Self::Text(values.iter().map(text).collect())
        }
    }

    fn kind(&self) -> Kind {
        match self {
            Self::U32(_) => Kind::U32,
            Self::U64(_) => Kind::U64,
            Self::I64(_) => Kind::I64,
            Self::F64(_) => Kind::F64,
            Self::Bool(_) => Kind::Bool,
            Self::Text(_) => Kind::Text,
            Self::Array(_) => Kind::Array,
        }
    }

    fn count(&self) -> usize {
        match self {
            Self::U32(values) => values.len(),
            Self::U64(values) => values.len(),
            Self::I64(values) => values.len(),
            Self::F64(values) => values.len(),
            Self::Bool(values) => values.len(),
            Self::Text(values) => values.len(),
            Self::Array(values) => values.len(),
        }
    }
}

/// A metadata key and its value.
#[derive(Clone, Debug, PartialEq)]
pub struct MetadataEntry {
    pub(super) key: String,
    pub(super) value: TypedValues,
}

impl MetadataEntry {
    /// An entry whose value is the one item of `value`.
    ///
    /// # Panics
    ///
    /// If `value` has another number of items.
    pub fn new(key: impl Into<String>, value: TypedValues) -> Self {
        assert_eq!(value.count(), 1, "an entry has one value");
        Self { key: key.into(), value }
    }

    pub(super) fn from_json(key: &str, value: &Value) -> Self {
        Self::new(key, TypedValues::from_json(std::slice::from_ref(value)))
    }

    pub(super) fn encode(&self) -> EncodedEntry {
        let mut out = Encoder::default();
        out.str64(&self.key).kind(self.value.kind()).values(&self.value);
        EncodedEntry { key: self.key.clone(), bytes: out.finish() }
    }
}

/// `entries` with `changes` applied. A key that is there already keeps its position, and a new one goes to the end.
pub(super) fn merge(mut entries: Vec<EncodedEntry>, changes: &[MetadataEntry]) -> Vec<EncodedEntry> {
    let mut positions: HashMap<_, _> = entries.iter().map(|entry| entry.key.clone()).zip(0..).collect();
    for change in changes {
        if let Some(position) = positions.get(&change.key) {
            entries[*position] = change.encode();
        } else {
            positions.insert(change.key.clone(), entries.len());
            entries.push(change.encode());
        }
    }
    entries
}

/// Bytes that grow by a field at a time.
#[derive(Default)]
pub(super) struct Encoder(Vec<u8>);

impl Encoder {
    pub fn finish(self) -> Vec<u8> {
        self.0
    }

    pub fn bytes(&mut self, bytes: &[u8]) -> &mut Self {
        self.0.extend_from_slice(bytes);
        self
    }

    pub fn u32(&mut self, number: u32) -> &mut Self {
        self.bytes(&number.to_le_bytes())
    }

    pub fn u64(&mut self, number: u64) -> &mut Self {
        self.bytes(&number.to_le_bytes())
    }

    /// Text after its length as a `u32`.
    pub fn str32(&mut self, text: &str) -> &mut Self {
        self.u32(text.len() as u32).bytes(text.as_bytes())
    }

    /// Text after its length as a `u64`.
    pub fn str64(&mut self, text: &str) -> &mut Self {
        self.u64(text.len() as u64).bytes(text.as_bytes())
    }

    /// A rank, and that many dimensions.
    pub fn dimensions(&mut self, lengths: impl ExactSizeIterator<Item = u64>) -> &mut Self {
        self.u32(lengths.len() as u32);
        for length in lengths {
            self.u64(length);
        }
        self
    }

    /// Metadata entries, after their number.
    pub fn metadata(&mut self, entries: &[EncodedEntry]) -> &mut Self {
        self.u64(entries.len() as u64);
        for entry in entries {
            self.bytes(&entry.bytes);
        }
        self
    }

    /// All that comes before the tensors' records.
    pub fn preamble(&mut self, magic: &[u8; 4], tensor_count: usize, metadata: &[EncodedEntry]) -> &mut Self {
        self.bytes(magic).u32(VERSION).u64(tensor_count as u64).metadata(metadata)
    }

    fn kind(&mut self, kind: Kind) -> &mut Self {
        let code = KINDS.iter().position(|other| *other == kind).expect("MEGA has every kind");
        self.u32(code as u32)
    }

    /// The values alone, without their type or their number.
    fn values(&mut self, values: &TypedValues) {
        match values {
            TypedValues::U32(numbers) => self.0.extend(numbers.iter().flat_map(|number| number.to_le_bytes())),
            TypedValues::U64(numbers) => self.0.extend(numbers.iter().flat_map(|number| number.to_le_bytes())),
            TypedValues::I64(numbers) => self.0.extend(numbers.iter().flat_map(|number| number.to_le_bytes())),
            TypedValues::F64(numbers) => self.0.extend(numbers.iter().flat_map(|number| number.to_le_bytes())),
            TypedValues::Bool(flags) => self.0.extend(flags.iter().map(|flag| u8::from(*flag))),
            TypedValues::Text(texts) => {
                for text in texts {
                    self.str64(text);
                }
            }
            TypedValues::Array(arrays) => {
                for items in arrays {
                    self.kind(items.kind()).u64(items.count() as u64).values(items);
                }
            }
        }
    }
}
