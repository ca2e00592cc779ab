//! Writes the files of a conversion into the staging folder.

use std::fs::File;
use std::sync::Arc;

use serde_json::{Map, Value, json};

use super::plan::NewShard;
use super::{Compression, ConvertOptions, Format};
use crate::base::os;
use crate::base::ranges::length;
use crate::format::{Checksum, Codec, Extent, crc32, write_mega, write_safetensors_header};
use crate::memory::host::Buffer;
use crate::model::destination::Destination;
use crate::{Result, Tensor};

/// A tensor, or a piece of one, as it is to be stored.
pub(super) struct Piece {
    plain: Buffer,
    /// With its length.
    compressed: Option<(Buffer, usize)>,
}

pub(super) fn encode(tensor: Tensor, compression: Option<Compression>) -> Result<Piece> {
    let plain = tensor.data.into_host();
    let Some(Compression { level, min_ratio }) = compression else { return Ok(Piece { plain, compressed: None }) };
    // Not a `Vec`, whose pages the allocator would keep. What does not fit is not worth compressing.
    let mut room = Buffer::with_len((plain.len() as f64 * min_ratio.min(2.0)) as u64)?;
    let len = zstd::bulk::compress_to_buffer(&plain, &mut room, level).ok();
    Ok(Piece { plain, compressed: len.map(|len| (room, len)) })
}

/// One shard. Its header's length is known from the start, and its content at the end.
pub(super) struct Writer {
    destination: Arc<Destination>,
    options: Arc<ConvertOptions>,
    shard: NewShard,
    file: File,
    /// How many pieces each tensor has.
    counts: Vec<usize>,
    /// Of each tensor, counted from `start`.
    extents: Vec<Vec<Extent>>,
    start: u64,
    end: u64,
    /// The tensor and the piece of it that come next, and the CRC of the extent that is being written.
    next: (usize, usize),
    crc: crc_fast::Digest,
    /// The decoded bytes so far.
    decoded: u64,
}

impl Writer {
    pub fn new(
        destination: Arc<Destination>,
        shard: NewShard,
        counts: Vec<usize>,
        options: Arc<ConvertOptions>,
    ) -> Result<Self> {
        // Compressed pieces cannot be joined, so each is a chunk.
        let extents = |count: &usize| vec![Extent::default(); if options.compression.is_some() { *count } else { 1 }];
        let (file, extents) = (destination.stage.create(&shard.name)?, counts.iter().map(extents).collect());
        let (start, end, next, crc, decoded) = (0, 0, (0, 0), crc32(), 0);
        let writer = Self { destination, options, shard, file, counts, extents, start, end, next, crc, decoded };
        Ok(Self { start: writer.header()?.len() as u64, ..writer })
    }

    fn header(&self) -> Result<Vec<u8>> {
        let NewShard { infos, metadata, .. } = &self.shard;
        if self.options.format == Format::Safetensors {
            let texts = metadata.iter().filter_map(|(key, value)| Some((key.clone(), value.as_str()?.into())));
            return write_safetensors_header(infos.iter(), &texts.collect());
        }
        let tensors: Vec<_> = infos.iter().zip(self.extents.iter().map(Vec::as_slice)).collect();
        write_mega::header(&tensors, metadata, self.options.alignment)
    }

    pub fn append(&mut self, piece: &Piece) -> Result<()> {
        let ((tensor, number), size) = (self.next, piece.plain.len() as u64);
        let (extents, is_mega) = (&mut self.extents[tensor], self.options.format == Format::Mega);
        self.decoded += size;
        // A file that expands too much is refused by readers, so a shard that is nearly all zeros keeps some plain.
        let compressed = piece
            .compressed
            .as_ref()
            .map(|(room, len)| &room[..*len])
            .filter(|_| self.decoded <= crate::format::most_decoded(self.end));
        let bytes = compressed.unwrap_or(&piece.plain);
        if number < extents.len() {
            let at = number.checked_sub(1).map_or(0, |before| extents[before].decoded().end);
            let codec = if compressed.is_some() { Codec::Zstd } else { Codec::None };
            self.end = self.end.next_multiple_of(if is_mega { self.options.alignment } else { 1 });
            (extents[number], self.crc) = (Extent { at, codec, ..Extent::plain(self.end, 0) }, crc32());
        }
        os::write_at(&self.file, bytes, self.start + self.end)
            .map_err(|error| self.destination.stage.failure(&self.shard.name, &error))?;
        os::start_writeback(&self.file, self.start + self.end, bytes.len() as u64);
        self.end += bytes.len() as u64;

        let last = number.min(extents.len() - 1);
        let extent = &mut extents[last];
        (extent.range.end, extent.size) = (self.end, extent.size + size);
        if is_mega {
            self.crc.update(bytes);
            extent.checksum = Some(Checksum::Crc32(self.crc.finalize() as u32));
        }
        self.next = if number + 1 < self.counts[tensor] { (tensor, number + 1) } else { (tensor + 1, 0) };
        Ok(())
    }

    /// Returns the bytes that the tensors take.
    pub fn finish(self) -> Result<u64> {
        let len = match self.options.format {
            Format::Mega => (self.end + write_mega::PADDING).next_multiple_of(self.options.alignment),
            Format::Safetensors => self.end,
        };
        let written = os::write_at(&self.file, &self.header()?, 0).and_then(|()| self.file.set_len(self.start + len));
        written
            .and_then(|()| self.file.sync_all())
            .map_err(|error| self.destination.stage.failure(&self.shard.name, &error))?;
        Ok(self.extents.iter().flatten().map(|extent| length(&extent.range)).sum())
    }
}

/// The index of `shards`, which lie beside it.
pub(super) fn index(shards: &[NewShard], metadata: Map<String, Value>, format: Format) -> Value {
    let name = |shard: &NewShard| shard.name.rsplit('/').next().unwrap_or_default().to_owned();
    let entries =
        shards.iter().flat_map(|shard| shard.infos.iter().map(|info| (info.name.clone(), name(shard).into())));
    let mut index = json!({"metadata": metadata, "weight_map": entries.collect::<Map<_, _>>()});
    if format == Format::Mega {
        index["shards"] = shards.iter().map(|shard| (name(shard), name(shard))).collect();
    }
    index
}
