//! GGUF, versions 2 and 3: typed metadata, a tensor directory, then the tensors.

use super::cursor::Cursor;
use super::cursor::Kind::{self, *};
use super::{Extent, Header, HeaderBytes, Parsed, Stop, describe};
use crate::Dtype;

const KINDS: [Kind; 13] = [U8, I8, U16, I16, U32, I32, F32, Bool, Text, Array, U64, I64, F64];

pub(super) fn parse(edges: &HeaderBytes) -> Parsed<Header> {
    let mut cursor = Cursor::new(edges);
    match (cursor.u32()?, cursor.u32()?).1 {
        2 | 3 => {}
        version if matches!(version.swap_bytes(), 2 | 3) => {
            return Err(Stop::unsupported("is a big-endian GGUF file", "convert it with gguf-convert-endian"));
        }
        version => {
            let what = format!("is version {version} of the GGUF format");
            return Err(Stop::unsupported(what, "this build reads versions 2 and 3"));
        }
    }
    let (tensor_count, metadata_count) = (cursor.tensor_count()?, cursor.u64()?);
    let mut header = Header { metadata: cursor.metadata(&KINDS, metadata_count)?, ..Header::default() };
    for _ in 0..tensor_count {
        let name = cursor.str64()?;
        let mut shape = cursor.dimensions(&name)?;
        shape.reverse();
        let (code, offset) = (cursor.u32()?, cursor.u64()?);
        let dtype =
            Dtype::from_ggml(code).ok_or_else(|| Stop::unknown_dtype(&name, format_args!("ggml type {code}")))?;
        let info = describe(name, dtype, shape)?;
        let extent = Extent::plain(offset, info.size);
        header.push(info, [extent]);
    }
    header.len = cursor.at;
    let data_start = cursor.data_start(&header.metadata)?;
    header.finish(data_start..edges.size)
}
