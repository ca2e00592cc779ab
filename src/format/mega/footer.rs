//! The footer, which amends a file's metadata by appending.

use super::{CHUNKS, DIRECTORY_FORMAT, HINTS, KINDS};
use crate::format::cursor::{Cursor, Metadata};
use crate::format::{Checksum, HeaderBytes, MAX_HEADER, Parsed, Stop};

pub(super) const TRAILER: u64 = 68;

/// Adds the footer's entries, if there is one, to `metadata`. Returns where the payload ends.
pub(super) fn apply(edges: &HeaderBytes, metadata: &mut Metadata) -> Parsed<u64> {
    if edges.size < TRAILER || !edges.last(TRAILER)?.starts_with(b"MGTF") {
        return Ok(edges.size);
    }
    let trailer = HeaderBytes::whole(edges.last(TRAILER)?[4..].into());
    let mut cursor = Cursor::new(&trailer);
    let (generation, offset, len, payload_end) = (cursor.u64()?, cursor.u64()?, cursor.u64()?, cursor.u64()?);
    let in_bounds = payload_end <= offset && offset.saturating_add(len) <= edges.size - TRAILER;
    if [generation, len, payload_end].contains(&0) || !in_bounds {
        return Err(Stop::invalid("its footer is out of bounds"));
    }
    if edges.size - offset > MAX_HEADER {
        return Err(Stop::too_large("a footer", format_args!("{MAX_HEADER} bytes")));
    }
    let overlay = HeaderBytes::whole(edges.last(edges.size - offset)?[..len as usize].into());
    if !Checksum::Sha256(cursor.array()?).matches(&overlay.head) {
        return Err(Stop::corrupt("has a footer that fails its SHA-256"));
    }
    let mut cursor = Cursor::new(&overlay);
    let (magic, count) = (cursor.array()?, cursor.u64()?);
    let entries = cursor.metadata(&KINDS, count)?;
    if &magic != b"MGTF" || cursor.at != len {
        return Err(Stop::invalid("its footer is malformed"));
    }
    if let Some(key) = entries.keys().find(|key| is_structural(key)) {
        return Err(Stop::invalid(format_args!("its footer replaces `{key}`")));
    }
    metadata.extend(entries);
    Ok(payload_end)
}

/// Whether the key says how to read the header.
pub(super) fn is_structural(key: &str) -> bool {
    let mut tables = HINTS.iter().map(|(prefix, _)| *prefix).chain([CHUNKS]);
    tables.any(|prefix| matches!(key.strip_prefix(prefix), Some(".count" | ".format")))
        || ["general.alignment", DIRECTORY_FORMAT.0].contains(&key)
}
