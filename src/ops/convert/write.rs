//! Writes the files of a conversion into the staging folder.

use std::fs::File;
use std::sync::Arc;

use serde_json::{Map, Value, json};

use super::options::{Compression, ConvertOptions, Format};
use super::plan::NewShard;
use crate::base::os;
use crate::base::ranges::length;
use crate::format::encoding::planes;
use crate::format::{Checksum, Codec, Extent, crc32, write_mega, write_safetensors_header};
use crate::memory::host::Buffer;
use crate::ops::destination::LockedDestination;
use crate::{Result, Tensor};

/// A tensor, or a piece of one, as it is to be stored.
pub(super) struct EncodedPiece {
    plain: Buffer,
    /// A buffer that starts with the compressed bytes, and their length. `None` if they would be too many.
    compressed: Option<(Buffer, usize)>,
    /// The width of the elements, if they were split into planes before they were compressed.
    shuffle: Option<u32>,
}

pub(super) fn encode(tensor: Tensor, compression: Option<Compression>) -> Result<EncodedPiece> {
    let width = tensor.info.dtype.alignment() as usize;
    let plain = tensor.data.into_host();
    let Some(Compression { level, min_ratio }) = compression else {
        return Ok(EncodedPiece { plain, compressed: None, shuffle: None });
    };
    // Not `Vec`s, whose pages the allocator would keep. What does not fit is not worth compressing.
    let mut split = Buffer::with_len(plain.len() as u64)?;
    let mut buffer = Buffer::with_len((plain.len() as f64 * min_ratio.min(2.0)) as u64)?;
    planes::split(width, &plain, &mut split);
    let len = planes::compressor(level).and_then(|mut it| it.compress_to_buffer(&split, &mut buffer[..])).ok();
    Ok(EncodedPiece { plain, compressed: len.map(|len| (buffer, len)), shuffle: (width > 1).then_some(width as u32) })
}

/// Writes one shard. The header's length is known from the start, so the tensors are written first and the header last.
pub(super) struct Writer {
    destination: Arc<LockedDestination>,
    options: Arc<ConvertOptions>,
    shard: NewShard,
    file: File,
    /// How many pieces each tensor has.
    counts: Vec<usize>,
    /// The extents of each tensor. Their ranges are counted from `start`.
    extents: Vec<Vec<Extent>>,
    /// Where the header ends in the file.
    start: u64,
    /// Where the last piece ends, counted from `start`.
    end: u64,
    /// The tensor that comes next, and the piece of it.
    next_tensor: usize,
    next_piece: usize,
    /// Of the extent that is being written.
    crc: crc_fast::Digest,
    /// The size in memory of the pieces so far.
    decoded: u64,
}

impl Writer {
    pub fn new(
        destination: Arc<LockedDestination>,
        shard: NewShard,
        counts: Vec<usize>,
        options: Arc<ConvertOptions>,
    ) -> Result<Self> {
        // Compressed pieces cannot be joined, so each is a chunk.
        let extents = |count: &usize| vec![Extent::default(); if options.compression.is_some() { *count } else { 1 }];
        let mut writer = Self {
            file: destination.stage.create(&shard.name)?,
            extents: counts.iter().map(extents).collect(),
            destination,
            options,
            shard,
            counts,
            start: 0,
            end: 0,
            next_tensor: 0,
            next_piece: 0,
            crc: crc32(),
            decoded: 0,
        };
        writer.start = writer.header()?.len() as u64;
        Ok(writer)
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

    pub fn append(&mut self, piece: &EncodedPiece) -> Result<()> {
        let number = self.next_piece;
        let size = piece.plain.len() as u64;
        let extents = &mut self.extents[self.next_tensor];
        let is_mega = self.options.format == Format::Mega;
        self.decoded += size;
        // A file that expands too much is refused by readers, so a shard that is nearly all zeros keeps some plain.
        let compressed = piece
            .compressed
            .as_ref()
            .map(|(buffer, len)| &buffer[..*len])
            .filter(|_| self.decoded <= crate::format::max_decoded_size(self.end));
        let bytes = compressed.unwrap_or(&piece.plain);
        let starts_extent = number < extents.len();
        if starts_extent {
            let at = number.checked_sub(1).map_or(0, |before| extents[before].decoded().end);
            let codec = if compressed.is_some() { Codec::Zstd } else { Codec::None };
            self.end = self.end.next_multiple_of(if is_mega { self.options.alignment } else { 1 });
            let shuffle = piece.shuffle.filter(|_| compressed.is_some());
            extents[number] = Extent { at, codec, shuffle, ..Extent::plain(self.end, 0) };
            self.crc = crc32();
        }
        os::write_at(&self.file, bytes, self.start + self.end)
            .map_err(|error| self.destination.stage.write_error(&self.shard.name, &error))?;
        os::start_writeback(&self.file, self.start + self.end, bytes.len() as u64);
        self.end += bytes.len() as u64;

        let last = number.min(extents.len() - 1);
        let extent = &mut extents[last];
        extent.range.end = self.end;
        extent.size += size;
        if is_mega {
            self.crc.update(bytes);
            extent.checksum = Some(Checksum::Crc32(self.crc.finalize() as u32));
        }
        self.next_piece += 1;
        if self.next_piece == self.counts[self.next_tensor] {
            self.next_tensor += 1;
            self.next_piece = 0;
        }
        Ok(())
    }

    /// Writes the header and syncs the file. Returns the bytes that the tensors take in it.
    pub fn finish(self) -> Result<u64> {
        let len = match self.options.format {
            Format::Mega => (self.end + write_mega::PADDING).next_multiple_of(self.options.alignment),
            Format::Safetensors => self.end,
        };
        let written = os::write_at(&self.file, &self.header()?, 0).and_then(|()| self.file.set_len(self.start + len));
        written
            .and_then(|()| self.file.sync_all())
            .map_err(|error| self.destination.stage.write_error(&self.shard.name, &error))?;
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
