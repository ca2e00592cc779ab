//! Parses the footer, which amends a file's metadata without moving its payload.
//!
//! A footer has two parts. The *overlay* is a list of metadata entries. The *trailer* is the file's last 68 bytes, and
//! says where the overlay is, what its SHA-256 is, and where the payload ends. A file that has been amended several
//! times has several overlays, and only the one that the trailer names counts.

use super::spec::{FOOTER_MAGIC, KINDS, TRAILER_SIZE, is_structural};
use crate::format::cursor::{Cursor, Metadata};
use crate::format::limits::MAX_HEADER;
use crate::format::{Checksum, HeaderBytes, Parsed, Stop};

/// A footer that has passed all checks.
pub(super) struct Footer {
    pub trailer: Vec<u8>,
    pub overlay: Vec<u8>,
    /// The overlay's entries.
    pub metadata: Metadata,
    pub payload_end: u64,
}

/// A metadata entry as a file holds it.
#[derive(Clone)]
pub(super) struct EncodedEntry {
    pub key: String,
    /// The key, the type and the value.
    pub bytes: Vec<u8>,
}

/// The footer of `file`, if it has one.
pub(super) fn parse(file: &HeaderBytes) -> Parsed<Option<Footer>> {
    if file.size < TRAILER_SIZE {
        return Ok(None);
    }
    let trailer = file.last(TRAILER_SIZE)?;
    let Some(fields) = trailer.strip_prefix(FOOTER_MAGIC) else { return Ok(None) };
    let fields = HeaderBytes::whole(fields.into());
    let mut cursor = Cursor::new(&fields);
    let generation = cursor.u64()?;
    let overlay_offset = cursor.u64()?;
    let overlay_size = cursor.u64()?;
    let payload_end = cursor.u64()?;
    let checksum = Checksum::Sha256(cursor.array()?);

    let overlay_end = overlay_offset.saturating_add(overlay_size);
    let in_bounds = payload_end <= overlay_offset && overlay_end <= file.size - TRAILER_SIZE;
    if [generation, overlay_size, payload_end].contains(&0) || !in_bounds {
        return Err(Stop::invalid("its footer is out of bounds"));
    }
    let footer_size = file.size - overlay_offset;
    if footer_size > MAX_HEADER {
        return Err(Stop::too_large("a footer", format_args!("{MAX_HEADER} bytes")));
    }
    let overlay = &file.last(footer_size)?[..overlay_size as usize];
    if !checksum.matches(overlay) {
        return Err(Stop::corrupt("has a footer that fails its SHA-256"));
    }
    let metadata = parse_overlay(overlay)?;
    Ok(Some(Footer { trailer: trailer.into(), overlay: overlay.into(), metadata, payload_end }))
}

fn parse_overlay(overlay: &[u8]) -> Parsed<Metadata> {
    let overlay = HeaderBytes::whole(overlay.into());
    let mut cursor = Cursor::new(&overlay);
    let magic = cursor.array()?;
    let count = cursor.u64()?;
    let metadata = cursor.metadata(&KINDS, count)?;
    if &magic != FOOTER_MAGIC || cursor.at != overlay.size {
        return Err(Stop::invalid("its footer is malformed"));
    }
    if let Some(key) = metadata.keys().find(|key| is_structural(key)) {
        return Err(Stop::invalid(format_args!("its footer replaces `{key}`")));
    }
    Ok(metadata)
}

/// The entries of an overlay, undecoded, so that a writer can repeat them with the types that they have.
pub(super) fn split_overlay(overlay: &[u8]) -> Parsed<Vec<EncodedEntry>> {
    let file = HeaderBytes::whole(overlay.into());
    let mut cursor = Cursor::new(&file);
    let _magic = cursor.u32()?;
    let mut entries = Vec::new();
    for _ in 0..cursor.u64()? {
        let start = cursor.at as usize;
        for (key, _) in cursor.metadata(&KINDS, 1)? {
            entries.push(EncodedEntry { key, bytes: overlay[start..cursor.at as usize].into() });
        }
    }
    Ok(entries)
}
