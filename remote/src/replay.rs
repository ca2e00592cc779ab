//! Noticing that an object without an ETag has changed between two reads.
//!
//! Such an object is always read from its start. Each new stream has to repeat the bytes that earlier streams had,
//! which is checked by their CRC.

use crc_fast::{CrcAlgorithm, Digest};

/// The length and CRC of the start of an object. A longer one compares as greater.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Prefix {
    pub len: u64,
    crc: u64,
}

/// Checks that a stream starts with the bytes that an earlier stream had.
pub(crate) struct ReplayCheck {
    pub earlier: Prefix,
    crc: Digest,
}

impl ReplayCheck {
    pub fn new(earlier: Prefix) -> Self {
        Self { earlier, crc: Digest::new(CrcAlgorithm::Crc64Nvme) }
    }

    /// Takes the next `chunk` of the stream, and returns all of the stream so far. `None` if it has turned out to
    /// differ from the earlier one.
    pub fn add(&mut self, chunk: &[u8]) -> Option<Prefix> {
        let left_to_repeat = self.earlier.len.saturating_sub(self.crc.get_amount());
        let (repeated, new) = chunk.split_at(chunk.len().min(left_to_repeat as usize));
        self.crc.update(repeated);
        let has_just_caught_up = left_to_repeat > 0 && left_to_repeat == repeated.len() as u64;
        if has_just_caught_up && self.crc.finalize() != self.earlier.crc {
            return None;
        }
        self.crc.update(new);
        Some(Prefix { len: self.crc.get_amount(), crc: self.crc.finalize() })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_stream_must_repeat_the_earlier_one_however_it_is_cut() {
        let earlier = ReplayCheck::new(Prefix::default()).add(b"abcde").unwrap();
        let replay = |chunks: &[&[u8]]| {
            let mut check = ReplayCheck::new(earlier);
            chunks.iter().map(|chunk| Some(check.add(chunk)?.len)).collect::<Option<Vec<_>>>()
        };
        assert_eq!(replay(&[b"ab", b"cdefg", b"h"]), Some(vec![2, 7, 8]));
        assert_eq!(replay(&[b"abcde"]), Some(vec![5]));
        assert_eq!(replay(&[b"aX", b"cdefg"]), None);
    }
}
