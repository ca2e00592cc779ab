//! Plans the writes that append a footer to a `.mega` file.
//!
//! A reader believes the file's last 68 bytes, so an append keeps them valid throughout. It takes three writes:
//!
//! 1. Extend the file to its final size, with a trailer that still describes the old state.
//! 2. Write the new overlay where the file used to end.
//! 3. Replace the trailer by one that names the new overlay.
//!
//! The trailer lies within one disk sector. So if each write is synced before the next, a crash leaves the old
//! metadata or the new.

use std::ops::Range;

use sha2::{Digest, Sha256};

use super::encoder::{Encoder, MetadataEntry, merge};
use crate::format::mega::footer::{self, EncodedEntry};
use crate::format::mega::spec::{FOOTER_MAGIC, TRAILER_SIZE, WEIGHTS_MAGIC, is_structural};
use crate::format::mega::weights;
use crate::format::{HeaderBytes, Parsed};
use crate::{Error, Result};

const SECTOR_SIZE: u64 = 512;

/// Bytes to write at an offset of a file.
#[derive(Clone, Debug)]
pub struct FileWrite {
    /// From the start of the file.
    pub offset: u64,
    /// What to write there.
    pub data: Vec<u8>,
}

/// Where the payload of a valid `.mega` file is, and what its footer holds.
pub struct MegaLayout {
    size: u64,
    payload: Range<u64>,
    /// `None` if the file has no footer.
    trailer: Option<Vec<u8>>,
    footer_entries: Vec<EncodedEntry>,
}

impl MegaLayout {
    /// The bytes that a `.mega` file starts with.
    pub(crate) const MAGIC: &[u8] = WEIGHTS_MAGIC;

    /// Checks all that a load would of a file that starts with [`MegaLayout::MAGIC`].
    pub(crate) fn parse(file: &HeaderBytes) -> Parsed<Self> {
        let (_, payload) = weights::parse_with_payload(file)?;
        let mut layout = Self { size: file.size, payload, trailer: None, footer_entries: Vec::new() };
        if let Some(footer) = footer::parse(file)? {
            layout.footer_entries = footer::split_overlay(&footer.overlay)?;
            layout.trailer = Some(footer.trailer);
        }
        Ok(layout)
    }

    /// The bytes between the header and the footers, which signatures and payload hashes cover.
    pub fn payload(&self) -> Range<u64> {
        self.payload.clone()
    }

    /// The writes that add or replace `changes`, and keep the present footer's other entries.
    ///
    /// Make them in order, and sync each before the next. The result is not checked against a parser's limits.
    pub fn plan_append(&self, changes: &[MetadataEntry], generation: u64) -> Result<[FileWrite; 3]> {
        if let Some(key) = changes.iter().map(|entry| &entry.key).filter(|key| is_structural(key)).min() {
            let hint = "it fixes the file's layout; convert the model again";
            return Err(Error::argument(format!("a footer cannot set '{key}'"), hint));
        }
        let overlay = encode_overlay(&merge(self.footer_entries.clone(), changes));

        // A file with no footer has no trailer to repeat, so the first write brings an empty overlay to describe.
        let empty_overlay = encode_overlay(&[]);
        let ending_size = empty_overlay.len() as u64 + TRAILER_SIZE;
        let mut ending_offset = self.size + overlay.len() as u64;
        if ending_offset % SECTOR_SIZE + ending_size > SECTOR_SIZE {
            ending_offset = ending_offset.next_multiple_of(SECTOR_SIZE);
        }
        let old_trailer = match &self.trailer {
            Some(trailer) => trailer.clone(),
            None => self.encode_trailer(&empty_overlay, ending_offset, 1),
        };
        let new_trailer = self.encode_trailer(&overlay, self.size, generation);
        let trailer_offset = ending_offset + empty_overlay.len() as u64;
        Ok([
            FileWrite { offset: ending_offset, data: [empty_overlay, old_trailer].concat() },
            FileWrite { offset: self.size, data: overlay },
            FileWrite { offset: trailer_offset, data: new_trailer },
        ])
    }

    /// The trailer for an `overlay` that lies at `offset`.
    fn encode_trailer(&self, overlay: &[u8], offset: u64, generation: u64) -> Vec<u8> {
        let mut out = Encoder::default();
        out.bytes(FOOTER_MAGIC).u64(generation).u64(offset).u64(overlay.len() as u64);
        out.u64(self.payload.end).bytes(&Sha256::digest(overlay));
        out.finish()
    }
}

fn encode_overlay(entries: &[EncodedEntry]) -> Vec<u8> {
    let mut out = Encoder::default();
    out.bytes(FOOTER_MAGIC).metadata(entries);
    out.finish()
}
