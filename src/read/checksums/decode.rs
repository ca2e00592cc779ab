//! Decodes one extent, and checks its checksum on the way.

use std::fmt;

use crate::Result;
use crate::format::{Extent, unshuffle};
use crate::memory::host::Buffer;

/// What is wrong with an extent. It displays as words that follow the extent's name.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Fault {
    BadChecksum,
    WrongSize,
}

impl fmt::Display for Fault {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::BadChecksum => "fails its checksum",
            Self::WrongSize => "does not decompress to its size",
        })
    }
}

/// Fills `out` from an extent's `stored` bytes, and with `check` checks its checksum. Returns the fault, if it has one.
pub(crate) fn decode(extent: &Extent, stored: &[u8], out: &mut [u8], check: bool) -> Result<Option<Fault>> {
    let fails = |bytes: &[u8]| check && extent.checksum.is_some_and(|checksum| !checksum.matches(bytes));
    if !extent.has_decoded_checksum() && fails(stored) {
        return Ok(Some(Fault::BadChecksum));
    }
    let decoded = match extent.shuffle {
        None => extent.decompress(stored, out),
        Some(width) => {
            let mut planes = Buffer::with_len(extent.size)?;
            extent.decompress(stored, &mut planes).map(|()| unshuffle(width as usize, &planes, out))
        }
    };
    Ok(match decoded {
        None => Some(Fault::WrongSize),
        Some(()) if extent.has_decoded_checksum() && fails(out) => Some(Fault::BadChecksum),
        Some(()) => None,
    })
}
