//! Text that a person wrote, in the encodings that editors and shells save it in.

use std::fs::File;
use std::io::{self, Read};
use std::path::Path;

const MAX_FILE_SIZE: u64 = 1 << 20;

/// Decodes UTF-8 with or without a byte-order mark, or UTF-16 with one. `None` if the bytes are neither.
pub(crate) fn decode_text(bytes: &[u8]) -> Option<String> {
    let (text, _encoding, is_malformed) = encoding_rs::UTF_8.decode(bytes);
    if is_malformed { None } else { Some(text.into_owned()) }
}

/// Reads a text file of at most 1 MiB. The outer error is that of reading it, and the inner one says why it is not
/// such a file.
pub(crate) fn read_text(path: &Path) -> io::Result<Result<String, &'static str>> {
    let mut bytes = Vec::new();
    File::open(path)?.take(MAX_FILE_SIZE + 1).read_to_end(&mut bytes)?;
    if bytes.len() as u64 > MAX_FILE_SIZE {
        return Ok(Err("it is larger than 1 MiB"));
    }
    Ok(decode_text(&bytes).ok_or("it is not UTF-8 text"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_byte_order_mark_chooses_the_encoding_and_is_dropped() {
        for bytes in [&b"a\xc3\xa9"[..], b"\xef\xbb\xbfa\xc3\xa9", b"\xff\xfea\0\xe9\0", b"\xfe\xff\0a\0\xe9"] {
            assert_eq!(decode_text(bytes).as_deref(), Some("aé"), "{bytes:?}");
        }
        assert_eq!(decode_text(b"a\xe9"), None);
        assert_eq!(decode_text(b"\xff\xfe\0\xd8a\0"), None);
    }
}
