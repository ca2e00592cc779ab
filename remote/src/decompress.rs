//! Decompresses a layer as its bytes arrive, to fetch one file in it again.

use std::io::{self, Write};

use flate2::write::MultiGzDecoder;

use crate::version::Compression;

pub(crate) enum Decompressor {
    Gzip(Box<MultiGzDecoder<Vec<u8>>>),
    Zstd(zstd::stream::write::Decoder<'static, Vec<u8>>),
}

impl Decompressor {
    pub fn new(compression: Compression) -> io::Result<Self> {
        Ok(match compression {
            Compression::Gzip => Self::Gzip(Box::new(MultiGzDecoder::new(Vec::new()))),
            Compression::Zstd => Self::Zstd(zstd::stream::write::Decoder::new(Vec::new())?),
        })
    }

    /// Takes some of `input`, and returns what that decompresses to, which is never much.
    pub fn step(&mut self, input: &mut &[u8]) -> io::Result<Vec<u8>> {
        let decoder: &mut dyn Write = match self {
            Self::Gzip(decoder) => decoder,
            Self::Zstd(decoder) => decoder,
        };
        let taken = decoder.write(input)?;
        if taken == 0 {
            return Err(io::ErrorKind::InvalidData.into());
        }
        *input = &input[taken..];
        decoder.flush()?;
        Ok(std::mem::take(match self {
            Self::Gzip(decoder) => decoder.get_mut(),
            Self::Zstd(decoder) => decoder.get_mut(),
        }))
    }
}
