//! GGUF, versions 2 and 3: typed metadata, a record for each tensor, then the tensors.

use super::cursor::Cursor;
use super::cursor::Kind::{self, *};
use super::tensor_info::checked_info;
use super::{Extent, Header, HeaderBytes, Parsed, Stop};
use crate::Dtype;

/// The types of metadata values, in the order of GGUF's codes.
const KINDS: [Kind; 13] = [U8, I8, U16, I16, U32, I32, F32, Bool, Text, Array, U64, I64, F64];

pub(super) fn parse(file: &HeaderBytes) -> Parsed<Header> {
    let mut cursor = Cursor::new(file);
    let _magic = cursor.u32()?;
    check_version(cursor.u32()?)?;
    let tensor_count = cursor.tensor_count()?;
    let metadata_count = cursor.u64()?;
    let mut header = Header { metadata: cursor.metadata(&KINDS, metadata_count)?, ..Header::default() };
    for _ in 0..tensor_count {
        let name = cursor.str64()?;
        // GGUF has the innermost dimension first.
        let mut shape = cursor.dimensions(&name)?;
        shape.reverse();
        let code = cursor.u32()?;
        let offset = cursor.u64()?;
        let Some(dtype) = Dtype::from_ggml(code) else {
            return Err(Stop::unknown_dtype(&name, format_args!("ggml type {code}")));
        };
        let info = checked_info(name, dtype, shape)?;
        let extent = Extent::plain(offset, info.size);
        header.push(info, [extent]);
    }
    header.len = cursor.at;
    let data_start = cursor.data_start(&header.metadata)?;
    header.finish(data_start..file.size)
}

fn check_version(version: u32) -> Parsed<()> {
    if matches!(version, 2 | 3) {
        return Ok(());
    }
    if matches!(version.swap_bytes(), 2 | 3) {
        return Err(Stop::unsupported("is a big-endian GGUF file", "convert it with gguf-convert-endian"));
    }
    Err(Stop::unsupported(format!("is version {version} of the GGUF format"), "this build reads versions 2 and 3"))
}
