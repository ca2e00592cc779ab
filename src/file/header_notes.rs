//! The bytes of a file's header as notes in its cache entry, so that the next run opens the file without a request.
//!
//! The notes are only a shortcut, and are not trusted: each block that is read later is compared with them. Their names
//! and layout are a stored format. All numbers are 64 bits, little-endian.

use mega_cache::{Crc, Entry, Key};

use super::source_file::SourceFile;
use crate::format::HeaderBytes;
use crate::format::manifest::Sha;

/// Holds the length of the file's head, the head, and the tail.
const ENDS_NOTE: &str = "edges";
/// Holds, for each piece between the head and the tail, its offset, its length and its bytes.
const PIECES_NOTE: &str = "pieces";

/// The content of the two notes. One that is absent is empty.
#[derive(Default)]
pub(crate) struct HeaderNotes {
    ends: Vec<u8>,
    pieces: Vec<u8>,
}

impl HeaderNotes {
    /// What the cache has noted for `file`.
    pub fn read(file: &SourceFile) -> Self {
        let Some(entry) = file.entry() else { return Self::default() };
        Self { ends: entry.note(ENDS_NOTE).unwrap_or_default(), pieces: entry.note(PIECES_NOTE).unwrap_or_default() }
    }

    /// In bytes.
    pub fn size(&self) -> usize {
        self.ends.len() + self.pieces.len()
    }

    /// Whether the cache has noted a header for `file`.
    pub fn exist_for(file: &SourceFile) -> bool {
        file.entry().and_then(|entry| entry.note(ENDS_NOTE)).is_some_and(|note| !note.is_empty())
    }

    /// Stores the notes that differ from the `stored` ones, creating the entry of `file` if it has none.
    ///
    /// Failures are ignored: a cache that cannot take the notes is reported when it cannot take the weights.
    pub fn write(&self, file: &SourceFile, stored: &Self) {
        for (name, new, old) in [(ENDS_NOTE, &self.ends, &stored.ends), (PIECES_NOTE, &self.pieces, &stored.pieces)] {
            if new != old
                && let Ok(entry) = file.create_entry()
            {
                let _ = entry.set_note(name, new);
            }
        }
    }

    /// Notes only the first bytes of a file of `size` bytes. If this fails, they are read from the cached block.
    pub fn write_head(entry: &Entry, size: u64, head: &[u8]) {
        let notes = Self::encode(&HeaderBytes { head: head.into(), ..HeaderBytes::new(size) });
        let _ = entry.set_note(ENDS_NOTE, &notes.ends);
    }

    /// The key under which this process remembers the header that it has parsed from these bytes of `file`.
    pub fn memo_key(&self, file: &SourceFile) -> (Key, u32) {
        let crc = Crc::of(&self.ends) ^ Crc::of(&self.pieces);
        if !file.context.options.checks_signatures() {
            return (file.key.clone(), crc);
        }
        // A CRC tells two headers apart only if neither was made to look like the other.
        let hashes = [&self.ends, &self.pieces].map(|note| Sha::of(note).to_string());
        (Key::of(hashes.into_iter().chain([file.key.to_string()])), crc)
    }

    pub fn encode(bytes: &HeaderBytes) -> Self {
        let mut notes = Self::default();
        push_with_length(&mut notes.ends, &bytes.head);
        notes.ends.extend_from_slice(&bytes.tail);
        for (offset, piece) in &bytes.pieces {
            notes.pieces.extend(offset.to_le_bytes());
            push_with_length(&mut notes.pieces, piece);
        }
        notes
    }

    /// `None` if the notes are absent or malformed, or do not fit a file of `size` bytes.
    pub fn decode(&self, size: u64) -> Option<HeaderBytes> {
        let (head, tail) = split_by_length(&self.ends)?;
        if head.len().max(tail.len()) as u64 > size {
            return None;
        }
        let mut bytes = HeaderBytes { head: head.into(), tail: tail.into(), ..HeaderBytes::new(size) };
        let mut rest = &self.pieces[..];
        while let Some((offset, after_offset)) = rest.split_first_chunk() {
            let offset = u64::from_le_bytes(*offset);
            let (piece, after_piece) = split_by_length(after_offset)?;
            if offset >= size {
                return None;
            }
            bytes.add_piece(offset, piece.into());
            rest = after_piece;
        }
        Some(bytes)
    }
}

/// Makes the next run read the header of `file` again.
pub(crate) fn forget_header(file: &SourceFile) {
    if let Some(entry) = file.entry() {
        // If the note stays and is wrong, that is found out when the file's first block is read.
        let _ = entry.set_note(ENDS_NOTE, &[]);
    }
}

fn push_with_length(note: &mut Vec<u8>, bytes: &[u8]) {
    note.extend((bytes.len() as u64).to_le_bytes());
    note.extend_from_slice(bytes);
}

/// Undoes [`push_with_length`]. Returns the bytes, and what follows them.
fn split_by_length(note: &[u8]) -> Option<(&[u8], &[u8])> {
    let (len, rest) = note.split_first_chunk()?;
    rest.split_at_checked(u64::from_le_bytes(*len).try_into().ok()?)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn sample() -> HeaderBytes {
        let mut bytes = HeaderBytes { head: b"head".into(), tail: b"end".into(), ..HeaderBytes::new(100) };
        bytes.add_piece(40, b"piece".into());
        bytes
    }

    #[test]
    fn the_stored_layout_is_fixed() {
        let notes = HeaderNotes::encode(&sample());
        assert_eq!(notes.ends, b"\x04\0\0\0\0\0\0\0headend");
        assert_eq!(notes.pieces, b"\x28\0\0\0\0\0\0\0\x05\0\0\0\0\0\0\0piece");
        assert!(notes.decode(100).unwrap().parts().eq(sample().parts()));
    }

    #[test]
    fn notes_that_do_not_fit_the_file_are_ignored() {
        let mut notes = HeaderNotes::encode(&sample());
        assert!(notes.decode(3).is_none(), "the head is longer than the file");
        assert!(notes.decode(40).is_none(), "the piece starts past the end");
        notes.pieces.pop();
        assert!(notes.decode(100).is_none(), "the piece is cut short");
        assert!(HeaderNotes::default().decode(100).is_none());
    }
}
