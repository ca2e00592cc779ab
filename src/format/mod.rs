//! Bytes to tensor directories. The parsers are pure: they get a file's edges, and say so when they need more.

mod cursor;
mod edges;
mod extent;
mod gguf;
mod header;
mod index;
mod json;
pub(crate) mod layout;
mod limits;
pub(crate) mod manifest;
mod mega;
mod pytorch;
mod safetensors;
mod view;

use std::fmt::Display;
use std::ops::Range;

pub(crate) use self::edges::HeaderBytes;
pub(crate) use self::extent::{Checker, Checksum, Codec, Extent, crc32, unshuffle};
pub(crate) use self::header::{Header, TensorLayout, most_decoded};
pub(crate) use self::index::{Index, check_index, decode_text, parse_components, parse_index};
pub(crate) use self::mega::{PAYLOAD_SHA256, write as write_mega};
pub(crate) use self::safetensors::write_header as write_safetensors_header;
pub use self::view::Cut;
pub(crate) use self::view::{SMALL_GAP, View};
use crate::{Dtype, Error, ErrorKind, TensorInfo};

/// The most bytes in a header, a footer, an index or a pickle. It is the safetensors library's limit too.
const MAX_HEADER: u64 = 100_000_000;
const MAX_RANK: usize = 32;
pub(crate) const LFS_POINTER: &str = "is a Git LFS pointer, not the file it points to";
const HTML_PAGE: &str = "is an HTML page, not a model file";

/// Why a parser has no result.
#[derive(Debug)]
pub(crate) enum Stop {
    /// Call again with this many bytes of the start.
    NeedHead(u64),
    /// Call again with this many bytes of the end.
    NeedTail(u64),
    /// Call again with these ranges.
    NeedPieces(Vec<Range<u64>>),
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

    fn invalid(what: impl Display) -> Self {
        Self::refused(ErrorKind::InvalidFormat, format!("is not valid: {what}"), "export or upload the file again")
    }

    fn too_large(what: &str, limit: impl Display) -> Self {
        Self::refused(
            ErrorKind::InvalidFormat,
            format!("has {what} past the limit of {limit}"),
            "check that the file is whole",
        )
    }

    fn too_deep(tensor: &str) -> Self {
        Self::too_large(&format!("a tensor `{tensor}` of rank"), MAX_RANK)
    }

    fn corrupt(what: impl Into<String>) -> Self {
        Self::refused(ErrorKind::Corrupt, what, "upload or copy the file again")
    }

    fn truncated(expected: impl Display, actual: u64) -> Self {
        Self::corrupt(format!("is truncated: it should have {expected} bytes, and has {actual}"))
    }

    fn unsupported(what: impl Into<String>, hint: &'static str) -> Self {
        Self::refused(ErrorKind::Unsupported, what, hint)
    }

    fn unknown_dtype(tensor: &str, dtype: impl Display) -> Self {
        let what = format!("gives tensor `{tensor}` the unknown dtype `{dtype}`");
        Self::unsupported(what, "a later version of mega may know it")
    }
}

/// Reads the directory of a weight file, whose format is told by its content.
pub(crate) fn parse_header(edges: &HeaderBytes) -> Parsed<Header> {
    match refuse_impostors(edges)? {
        [b'M', b'E', b'G', b'A', ..] => mega::parse(edges),
        [b'M', b'G', b'K', b'V', ..] => mega::kv::parse(edges),
        [b'G', b'G', b'U', b'F', ..] => gguf::parse(edges),
        [_, _, _, _, 0, 0, 0, 0, b'{', b'"', ..] => safetensors::parse(edges),
        [b'P', b'K', 3, 4, ..] => pytorch::parse_zip(edges),
        start if pytorch::is_legacy(start) => pytorch::parse_legacy(edges),
        start if start.get(257..262) == Some(b"ustar") && start[8] != b'{' => Err(Stop::unsupported(
            "is a tar archive",
            "unpack it; or if PyTorch 0.1 wrote it, load it there and save it again",
        )),
        _ => safetensors::parse(edges),
    }
}

/// Whether `error` says that a pointer or a web page lies in a model file's place.
pub(crate) fn is_impostor(error: &Error) -> bool {
    [LFS_POINTER, HTML_PAGE].iter().any(|what| error.to_string().ends_with(what))
}

/// Fails if `start`, the first bytes of the file `label`, are those of a Git LFS pointer.
pub(crate) fn refuse_pointer(start: &[u8], label: &str) -> Result<(), Error> {
    match refuse_impostors(&HeaderBytes::whole(start.into())) {
        Err(Stop::Refused(refusal)) if refusal.what == LFS_POINTER => Err(refusal.about(label)),
        _ => Ok(()),
    }
}

/// Names the things that often turn up in a model file's place. Returns the file's first bytes.
fn refuse_impostors(edges: &HeaderBytes) -> Parsed<&[u8]> {
    let start = edges.first(edges.size.min(264))?;
    if start.is_empty() {
        Err(Stop::corrupt("is empty"))
    } else if start.starts_with(b"version https://git-lfs") {
        let hint = "run `git lfs pull` in the clone and upload again, or load from hf://";
        Err(Stop::refused(ErrorKind::InvalidFormat, LFS_POINTER, hint))
    } else if mega_remote::is_html(start) {
        let hint = "a login or error page was saved or served in its place; check where it came from";
        Err(Stop::refused(ErrorKind::InvalidFormat, HTML_PAGE, hint))
    } else {
        Ok(start)
    }
}

/// A dtype as safetensors and MEGA spell it.
fn dtype_named(tensor: &str, name: &str) -> Parsed<Dtype> {
    Dtype::from_name(name).filter(|dtype| !dtype.is_quantised()).ok_or_else(|| Stop::unknown_dtype(tensor, name))
}

/// Checks a tensor's description and works out its size.
pub(crate) fn describe(name: String, dtype: Dtype, shape: Vec<u64>) -> Parsed<TensorInfo> {
    if shape.len() > MAX_RANK {
        return Err(Stop::too_deep(&name));
    }
    let (elements, bytes) = dtype.block();
    if dtype.is_quantised() && !shape.last().is_some_and(|row| row.is_multiple_of(elements)) {
        return Err(Stop::invalid(format_args!("the rows of tensor `{name}` are not whole blocks of {dtype}")));
    }
    // Zeros are left out of the product, because frameworks overflow on the other dimensions of an empty tensor too.
    let product = shape.iter().try_fold(bytes, |product, length| product.checked_mul(*length.max(&1)));
    let product = product.filter(|product| *product < 1 << 61);
    let product = product.ok_or_else(|| Stop::invalid(format_args!("tensor `{name}` has an impossible shape")))?;
    let size = if shape.contains(&0) { 0 } else { product.div_ceil(elements) };
    Ok(TensorInfo { name, dtype, shape, size })
}

/// Refuses to write a directory of `tensors` that could not be read.
fn check_tensors<'a>(tensors: impl Iterator<Item = &'a TensorInfo>) -> Result<(), Error> {
    let ranks: Vec<_> = tensors.map(|info| info.shape.len() as u64).collect();
    limits::TENSORS.check_to_write(ranks.len() as u64)?;
    limits::DIMENSIONS.check_to_write(ranks.iter().sum())
}

/// Refuses to write a header of `len` bytes that could not be read.
fn check_header_len(len: usize) -> Result<(), Error> {
    let message = format!("the header would be past the limit of {MAX_HEADER} bytes");
    if len as u64 > MAX_HEADER { Err(Error::argument(message, "write more, smaller files")) } else { Ok(()) }
}

#[cfg(test)]
mod fuzz;
#[cfg(test)]
mod tests;
