//! Bytes to tensor directories. The parsers are pure: they get a file's edges, and say so when they need more.

mod index;
mod mega;
mod safetensors;

use std::ops::Range;

use serde_json::{Map, Value};
use sha2::Digest;

pub(crate) use self::index::{Index, decode_text, parse_index};
pub(crate) use self::safetensors::write_header as write_safetensors_header;
use crate::{Dtype, Error, ErrorKind, TensorInfo};

/// The most bytes in a header, a footer or an index. It is the safetensors library's limit too.
const MAX_HEADER: u64 = 100_000_000;
const MAX_RANK: usize = 32;

/// The start and the end of a file, as far as they have been read.
#[derive(Clone, Debug)]
pub(crate) struct Edges {
    pub size: u64,
    pub head: Vec<u8>,
    pub tail: Vec<u8>,
}

impl Edges {
    pub fn new(size: u64) -> Self {
        Self { size, head: Vec::new(), tail: Vec::new() }
    }

    /// The first `len` bytes.
    fn first(&self, len: u64) -> Parsed<&[u8]> {
        if len > self.size {
            return Err(Stop::truncated(format_args!("at least {len}"), self.size));
        }
        self.head.get(..len as usize).ok_or(Stop::NeedHead(len))
    }

    /// The last `len` bytes, which the file must have.
    fn last(&self, len: u64) -> Parsed<&[u8]> {
        let known = if self.head.len() as u64 == self.size { &self.head } else { &self.tail };
        known.len().checked_sub(len as usize).map(|start| &known[start..]).ok_or(Stop::NeedTail(len))
    }

    /// Whether `bytes`, read at `offset`, are the same as the edges where they overlap.
    pub fn agrees_with(&self, offset: u64, bytes: &[u8]) -> bool {
        [(0, &self.head), (self.size - self.tail.len() as u64, &self.tail)].into_iter().all(|(start, edge)| {
            let (from, to) = (start.max(offset), (start + edge.len() as u64).min(offset + bytes.len() as u64));
            let part = |base: u64| (from - base) as usize..(to - base) as usize;
            from >= to || edge[part(start)] == bytes[part(offset)]
        })
    }
}

/// Why a parser has no result.
#[derive(Debug)]
pub(crate) enum Stop {
    /// Call again with this many bytes of the start.
    NeedHead(u64),
    /// Call again with this many bytes of the end.
    NeedTail(u64),
    Refused(Refusal),
}

/// What is wrong with a file, worded to follow its name.
#[derive(Debug)]
pub(crate) struct Refusal {
    kind: ErrorKind,
    what: String,
    hint: &'static str,
}

impl Refusal {
    pub fn about(self, file: &str) -> Error {
        Error::new(self.kind, format!("`{file}` {}", self.what), self.hint)
    }
}

pub(crate) type Parsed<T> = Result<T, Stop>;

impl Stop {
    fn refused(kind: ErrorKind, what: impl Into<String>, hint: &'static str) -> Self {
        Self::Refused(Refusal { kind, what: what.into(), hint })
    }

    fn invalid(what: impl std::fmt::Display) -> Self {
        Self::refused(ErrorKind::InvalidFormat, format!("is not valid: {what}"), "export or upload the file again")
    }

    fn too_large(what: &str, limit: impl std::fmt::Display) -> Self {
        Self::refused(
            ErrorKind::InvalidFormat,
            format!("has {what} past the limit of {limit}"),
            "check that the file is whole",
        )
    }

    fn truncated(expected: impl std::fmt::Display, actual: u64) -> Self {
        let what = format!("is truncated: it should have {expected} bytes, and has {actual}");
        Self::refused(ErrorKind::Corrupt, what, "upload or copy the file again")
    }
}

/// A checksum of a tensor's bytes as they are stored.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Checksum {
    Crc32(u32),
    Sha256([u8; 32]),
}

impl Checksum {
    /// Whether it fits the bytes that `visit` shows, piece by piece.
    pub fn matches<E>(self, visit: impl FnOnce(&mut dyn FnMut(&[u8])) -> Result<(), E>) -> Result<bool, E> {
        match self {
            Self::Crc32(crc) => {
                let mut state = crc_fast::Digest::new(crc_fast::CrcAlgorithm::Crc32IsoHdlc);
                visit(&mut |piece| state.update(piece)).map(|()| state.finalize() == u64::from(crc))
            }
            Self::Sha256(hash) => {
                let mut state = sha2::Sha256::new();
                visit(&mut |piece| state.update(piece)).map(|()| state.finalize()[..] == hash)
            }
        }
    }
}

/// A tensor and where its file keeps it.
#[derive(Clone, Debug)]
pub(crate) struct Stored {
    pub info: TensorInfo,
    pub range: Range<u64>,
    pub checksum: Option<Checksum>,
    /// The name of its encoding, unless it is stored as it lies in memory.
    pub encoding: Option<String>,
}

/// The directory of one weight file. Tensors lie inside the file and do not overlap.
#[derive(Debug)]
pub(crate) struct Header {
    pub tensors: Vec<Stored>,
    pub metadata: Map<String, Value>,
    /// Whether the file records a hash of all its tensors together, which a load does not check.
    pub has_payload_hash: bool,
    /// The header's length in the file.
    len: u64,
}

impl Header {
    /// Roughly the bytes of memory that this takes.
    pub fn weight(&self) -> u64 {
        self.len * 4
    }
}

/// Reads the directory of a weight file, whose format is told by its content.
pub(crate) fn parse_header(edges: &Edges) -> Parsed<Header> {
    let start = refuse_impostors(edges)?;
    let unsupported = |format: &str| {
        let hint = "this build reads safetensors and MEGA; convert the model to one of them";
        Err(Stop::refused(ErrorKind::Unsupported, format!("is a {format} file"), hint))
    };
    match start {
        [b'M', b'E', b'G', b'A', ..] => mega::parse(edges),
        [b'G', b'G', b'U', b'F', ..] => unsupported("GGUF"),
        [_, _, _, _, 0, 0, 0, 0, b'{', ..] => safetensors::parse(edges),
        [b'P', b'K', 3, 4, ..] | [0x80, 2, 0x8a, ..] => unsupported("PyTorch"),
        _ => safetensors::parse(edges),
    }
}

/// Names the things that often turn up in a model file's place. Returns the file's first bytes.
fn refuse_impostors(edges: &Edges) -> Parsed<&[u8]> {
    let start = edges.first(edges.size.min(256))?;
    if start.is_empty() {
        Err(Stop::refused(ErrorKind::Corrupt, "is empty", "upload or copy the file again"))
    } else if start.starts_with(b"version https://git-lfs") {
        let hint = "run `git lfs pull` in the clone and upload again, or load from hf://";
        Err(Stop::refused(ErrorKind::InvalidFormat, "is a Git LFS pointer, not the file it points to", hint))
    } else if mega_remote::is_html(start) {
        let hint = "a login or error page was saved or served in its place; check where it came from";
        Err(Stop::refused(ErrorKind::InvalidFormat, "is an HTML page, not a model file", hint))
    } else {
        Ok(start)
    }
}

/// Checks a tensor's description and works out its size.
pub(crate) fn describe(name: String, dtype: &str, shape: Vec<u64>) -> Parsed<TensorInfo> {
    let Some(dtype) = Dtype::from_name(dtype) else {
        let what = format!("gives tensor `{name}` the unknown dtype `{dtype}`");
        return Err(Stop::refused(ErrorKind::Unsupported, what, "a later version of mega may know it"));
    };
    if shape.len() > MAX_RANK {
        return Err(Stop::too_large(&format!("a tensor `{name}` of rank"), MAX_RANK));
    }
    // Zeros are left out of the product, because frameworks overflow on the other dimensions of an empty tensor too.
    let bits = shape.iter().try_fold(dtype.bits(), |bits, length| bits.checked_mul(*length.max(&1)));
    let bits = bits.ok_or_else(|| Stop::invalid(format_args!("tensor `{name}` has an impossible shape")))?;
    let size = if shape.contains(&0) { 0 } else { bits.div_ceil(8) };
    Ok(TensorInfo { name, dtype, shape, size })
}

#[cfg(test)]
mod tests;
