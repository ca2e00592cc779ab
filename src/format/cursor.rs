//! Little-endian fields, and the typed metadata that MEGA and GGUF share.

use serde_json::{Map, Value};

use super::limits::{CONTAINER, PICKLED, TENSORS, VALUES};
use super::{HeaderBytes, MAX_HEADER, MAX_RANK, Parsed, Stop};

const MAX_NESTING: u32 = 16;

pub(super) type Metadata = Map<String, Value>;

/// The type of a metadata value. A format lists these in the order of its codes.
#[derive(Clone, Copy, PartialEq, Eq)]
#[rustfmt::skip]
pub(super) enum Kind { U8, I8, U16, I16, U32, I32, U64, I64, F32, F64, Bool, Text, Array }

/// Reads fields from the start of `edges`, asking for more as it runs out.
pub(super) struct Cursor<'a> {
    edges: &'a HeaderBytes,
    pub at: u64,
    /// How many metadata values and pickled objects have been counted.
    values: u64,
    pickled: u64,
}

impl<'a> Cursor<'a> {
    pub fn new(edges: &'a HeaderBytes) -> Self {
        Self { edges, at: 0, values: 0, pickled: 0 }
    }

    pub fn take(&mut self, len: u64) -> Parsed<&'a [u8]> {
        let start = self.at as usize;
        self.at = self.at.saturating_add(len);
        if self.at > MAX_HEADER {
            return Err(Stop::too_large("a header", format_args!("{MAX_HEADER} bytes")));
        }
        match self.edges.first(self.at) {
            Ok(bytes) => Ok(&bytes[start..]),
            // No field gives the header's length, so guess generously.
            Err(Stop::NeedHead(needed)) => Err(Stop::NeedHead((needed * 3).min(self.edges.size).min(MAX_HEADER))),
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

    /// The bytes up to the next line feed, which is passed over.
    pub fn line(&mut self) -> Parsed<&'a [u8]> {
        let start = self.at as usize;
        while self.u8()? != b'\n' {}
        Ok(&self.edges.head[start..self.at as usize - 1])
    }

    fn name(&mut self, len: u64) -> Parsed<String> {
        str::from_utf8(self.take(len)?).map(Into::into).map_err(|_| Stop::invalid("it has a name that is not UTF-8"))
    }

    pub fn str32(&mut self) -> Parsed<String> {
        self.u32().and_then(|len| self.name(len.into()))
    }

    pub fn str64(&mut self) -> Parsed<String> {
        self.u64().and_then(|len| self.name(len))
    }

    /// A rank, and that many dimensions in the file's order.
    pub fn dimensions(&mut self, tensor: &str) -> Parsed<Vec<u64>> {
        match self.u32()? {
            rank if rank as usize > MAX_RANK => Err(Stop::too_deep(tensor)),
            rank => (0..rank).map(|_| self.u64()).collect(),
        }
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
            // Vocabularies have tokens that are parts of a character.
            Kind::Text => String::from_utf8_lossy(self.u64().and_then(|len| self.take(len))?).into(),
            Kind::Array if depth == MAX_NESTING => return Err(Stop::too_large("arrays nested", MAX_NESTING)),
            Kind::Array => {
                let (kind, count) = (self.kind(kinds)?, self.u64()?);
                // The array has been counted as one value already.
                self.count_values(count.saturating_add(CONTAINER - 1))?;
                Value::Array((0..count).map(|_| self.value(kinds, kind, depth + 1)).collect::<Parsed<_>>()?)
            }
        })
    }

    pub fn metadata(&mut self, kinds: &[Kind], count: u64) -> Parsed<Metadata> {
        // Each entry is a key and a value.
        self.count_values(count.saturating_mul(2))?;
        let mut metadata = Metadata::new();
        for _ in 0..count {
            let (key, kind) = (self.str64()?, self.kind(kinds)?);
            if metadata.insert(key.clone(), self.value(kinds, kind, 0)?).is_some() {
                return Err(Stop::invalid(format_args!("the metadata key `{key}` appears twice")));
            }
        }
        Ok(metadata)
    }

    /// Where the data starts, if the header ends here.
    pub fn data_start(&self, metadata: &Metadata) -> Parsed<u64> {
        let start = self.at.checked_next_multiple_of(number(metadata, "general.alignment")?.unwrap_or(32));
        start.ok_or_else(|| Stop::invalid("its `general.alignment` is zero or absurd"))
    }
}

/// The number in up to eight bytes.
pub(super) fn little_endian(bytes: &[u8]) -> u64 {
    bytes.iter().rev().fold(0, |number, byte| number << 8 | u64::from(*byte))
}

pub(super) fn number(metadata: &Metadata, key: &str) -> Parsed<Option<u64>> {
    let not_a_number = || Stop::invalid(format_args!("its `{key}` is not a whole number"));
    metadata.get(key).map(|value| value.as_u64().ok_or_else(not_a_number)).transpose()
}
