//! Reads a binary header field by field: little-endian numbers, names, and the typed metadata that MEGA and GGUF share.
//!
//! Every read is checked against the size of the file and against the limits.

use serde_json::{Map, Value};

use super::limits::{CONTAINER, MAX_HEADER, PICKLED, TENSORS, VALUES, check_rank};
use super::{HeaderBytes, Parsed, Stop};

/// How deep arrays may be nested in metadata.
const MAX_NESTING: u32 = 16;

pub(super) type Metadata = Map<String, Value>;

/// The type of a metadata value. Formats number them differently, so each passes a list in the order of its codes.
#[derive(Clone, Copy, PartialEq, Eq)]
#[rustfmt::skip]
pub(super) enum Kind { U8, I8, U16, I16, U32, I32, U64, I64, F32, F64, Bool, Text, Array }

/// Reads fields in order from the start of a file, and asks for more of it when it runs out.
pub(super) struct Cursor<'a> {
    file: &'a HeaderBytes,
    /// The offset of the next field.
    pub at: u64,
    /// How many metadata values have been counted.
    values: u64,
    /// How many pickled objects have been counted.
    pickled: u64,
}

impl<'a> Cursor<'a> {
    pub fn new(file: &'a HeaderBytes) -> Self {
        Self { file, at: 0, values: 0, pickled: 0 }
    }

    /// The next `len` bytes.
    pub fn take(&mut self, len: u64) -> Parsed<&'a [u8]> {
        let start = self.at as usize;
        self.at = self.at.saturating_add(len);
        if self.at > MAX_HEADER {
            return Err(Stop::too_large("a header", format_args!("{MAX_HEADER} bytes")));
        }
        match self.file.first(self.at) {
            Ok(bytes) => Ok(&bytes[start..]),
            // No field gives the header's length, so ask for three times as much, which keeps the requests few.
            Err(Stop::NeedHead(needed)) => Err(Stop::NeedHead((needed * 3).min(self.file.size).min(MAX_HEADER))),
            Err(stop) => Err(stop),
        }
    }

    pub fn array<const N: usize>(&mut self) -> Parsed<[u8; N]> {
        let mut bytes = [0; N];
        bytes.copy_from_slice(self.take(N as u64)?);
        Ok(bytes)
    }

    pub fn u8(&mut self) -> Parsed<u8> {
        self.array().map(u8::from_le_bytes)
    }

    pub fn u16(&mut self) -> Parsed<u16> {
        self.array().map(u16::from_le_bytes)
    }

    pub fn u32(&mut self) -> Parsed<u32> {
        self.array().map(u32::from_le_bytes)
    }

    pub fn u64(&mut self) -> Parsed<u64> {
        self.array().map(u64::from_le_bytes)
    }

    /// The bytes before the next line feed. The cursor moves past the line feed too.
    pub fn line(&mut self) -> Parsed<&'a [u8]> {
        let start = self.at as usize;
        while self.u8()? != b'\n' {}
        Ok(&self.file.head[start..self.at as usize - 1])
    }

    fn name(&mut self, len: u64) -> Parsed<String> {
        str::from_utf8(self.take(len)?).map(Into::into).map_err(|_| Stop::invalid("it has a name that is not UTF-8"))
    }

    /// A name in UTF-8, after its length in 32 bits.
    pub fn str32(&mut self) -> Parsed<String> {
        let len = self.u32()?;
        self.name(len.into())
    }

    /// A name in UTF-8, after its length in 64 bits.
    pub fn str64(&mut self) -> Parsed<String> {
        let len = self.u64()?;
        self.name(len)
    }

    /// The rank of `tensor`, then that many dimensions, which are returned in the file's order.
    pub fn dimensions(&mut self, tensor: &str) -> Parsed<Vec<u64>> {
        let rank = self.u32()?;
        check_rank(tensor, rank as usize)?;
        (0..rank).map(|_| self.u64()).collect()
    }

    /// Counts metadata values towards their limit, before any is read.
    pub fn count_values(&mut self, count: u64) -> Parsed<()> {
        self.values = VALUES.check(self.values.saturating_add(count))?;
        Ok(())
    }

    /// Counts one pickled object towards their limit.
    pub fn count_pickled(&mut self) -> Parsed<()> {
        self.pickled = PICKLED.check(self.pickled + 1)?;
        Ok(())
    }

    /// The field that says how many tensors a file has.
    pub fn tensor_count(&mut self) -> Parsed<u64> {
        TENSORS.check(self.u64()?)
    }

    fn kind(&mut self, kinds: &[Kind]) -> Parsed<Kind> {
        let code = self.u32()?;
        let unknown = || Stop::invalid(format_args!("it has the unknown metadata type {code}"));
        kinds.get(code as usize).copied().ok_or_else(unknown)
    }

    fn value(&mut self, kinds: &[Kind], kind: Kind, depth: u32) -> Parsed<Value> {
        Ok(match kind {
            Kind::U8 => self.u8()?.into(),
            Kind::I8 => self.u8()?.cast_signed().into(),
            Kind::U16 => self.u16()?.into(),
            Kind::I16 => self.u16()?.cast_signed().into(),
            Kind::U32 => self.u32()?.into(),
            Kind::I32 => self.u32()?.cast_signed().into(),
            Kind::U64 => self.u64()?.into(),
            Kind::I64 => self.u64()?.cast_signed().into(),
            Kind::F32 => f32::from_bits(self.u32()?).into(),
            Kind::F64 => f64::from_bits(self.u64()?).into(),
            Kind::Bool => (self.u8()? != 0).into(),
            // It need not be valid UTF-8, since vocabularies have tokens that are parts of a character.
            Kind::Text => {
                let len = self.u64()?;
                String::from_utf8_lossy(self.take(len)?).into()
            }
            Kind::Array if depth == MAX_NESTING => return Err(Stop::too_large("arrays nested", MAX_NESTING)),
            Kind::Array => {
                let kind = self.kind(kinds)?;
                let count = self.u64()?;
                // The array has been counted as one value already.
                self.count_values(count.saturating_add(CONTAINER - 1))?;
                Value::Array((0..count).map(|_| self.value(kinds, kind, depth + 1)).collect::<Parsed<_>>()?)
            }
        })
    }

    /// `count` entries of metadata, each a key, a type and a value. `kinds` has the types in the order of their codes.
    pub fn metadata(&mut self, kinds: &[Kind], count: u64) -> Parsed<Metadata> {
        // Each entry is a key and a value.
        self.count_values(count.saturating_mul(2))?;
        let mut metadata = Metadata::new();
        for _ in 0..count {
            let key = self.str64()?;
            let kind = self.kind(kinds)?;
            if metadata.insert(key.clone(), self.value(kinds, kind, 0)?).is_some() {
                return Err(Stop::invalid(format_args!("the metadata key `{key}` appears twice")));
            }
        }
        Ok(metadata)
    }

    /// Where the tensors' bytes start if the header ends here: at the next multiple of the alignment in `metadata`.
    pub fn data_start(&self, metadata: &Metadata) -> Parsed<u64> {
        let alignment = number(metadata, "general.alignment")?.unwrap_or(32);
        let start = self.at.checked_next_multiple_of(alignment);
        start.ok_or_else(|| Stop::invalid("its `general.alignment` is zero or absurd"))
    }
}

/// The little-endian number in `bytes`, of which there are at most eight.
pub(super) fn little_endian(bytes: &[u8]) -> u64 {
    bytes.iter().rev().fold(0, |number, byte| number << 8 | u64::from(*byte))
}

/// The whole number under `key`, if the key is there. Any other value refuses the file.
pub(super) fn number(metadata: &Metadata, key: &str) -> Parsed<Option<u64>> {
    let not_a_number = || Stop::invalid(format_args!("its `{key}` is not a whole number"));
    metadata.get(key).map(|value| value.as_u64().ok_or_else(not_a_number)).transpose()
}
