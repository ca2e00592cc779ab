//! The ZIP container, with ZIP64.
//!
//! An archive has its entries, each a local header and then data, followed by the central directory and an end record.
//! It is read from the end. Sizes and CRCs come from the directory, since PyTorch leaves them zero in the local
//! headers.

use std::collections::HashMap;
use std::ops::Range;

use crate::base::ranges::length;
use crate::format::cursor::{Cursor, little_endian};
use crate::format::limits::{MAX_HEADER, ZIP_ENTRIES};
use crate::format::{Checksum, Codec, Extent, HeaderBytes, Parsed, Stop};

// The sizes of records, without their parts of variable length.
const END_RECORD: u64 = 22;
const ZIP64_LOCATOR: u64 = 20;
const ZIP64_END_RECORD: u64 = 56;
const LOCAL_HEADER: u64 = 30;

/// The id of the extra field that holds an entry's 64-bit numbers.
const ZIP64_FIELD: [u8; 2] = [1, 0];
/// An entry's flag for encrypted data.
const ENCRYPTED: u16 = 1;
/// An entry's flag for a descriptor after its data.
const HAS_DESCRIPTOR: u16 = 8;
// The methods of compression.
const STORED: u16 = 0;
const DEFLATED: u16 = 8;

/// More bytes than PyTorch puts in a local header's extra field, to align the data and for ZIP64.
const USUAL_EXTRA: u64 = 128;
/// PyTorch starts an entry's data at a multiple of this.
const DATA_ALIGNMENT: u64 = 64;
/// How many local headers are read to confirm where entries seem to start.
const SAMPLE_SIZE: usize = 8;

/// What the central directory says of one file in the archive.
pub(super) struct Entry {
    name: String,
    flags: u16,
    method: u16,
    crc: u32,
    stored_size: u64,
    size: u64,
    /// The offset of its local header.
    start: u64,
    /// The offset of whatever follows it: the next entry, or the directory.
    end: u64,
}

pub(super) struct Archive<'a> {
    file: &'a HeaderBytes,
    /// The entries in the folder that has the pickle, by their names in that folder. They do not overlap.
    pub entries: HashMap<String, Entry>,
    /// The offset of the central directory.
    pub directory_start: u64,
}

fn malformed_directory() -> Stop {
    Stop::invalid("its ZIP directory is malformed")
}

fn directory_too_large() -> Stop {
    Stop::too_large("a ZIP directory", format_args!("{MAX_HEADER} bytes"))
}

/// The bytes of `range`, which is near the end of `file`, in the form that a [`Cursor`] reads.
fn read_near_end(file: &HeaderBytes, range: Range<u64>) -> Parsed<HeaderBytes> {
    if range.end > file.size {
        return Err(malformed_directory());
    }
    let tail_len = file.size - range.start;
    if tail_len > MAX_HEADER {
        return Err(directory_too_large());
    }
    Ok(HeaderBytes::whole(file.last(tail_len)?[..length(&range) as usize].into()))
}

/// The offset of the end record. It is usually last, but a comment of up to 64 KiB may follow it.
fn find_end_record(file: &HeaderBytes) -> Parsed<u64> {
    for len in [END_RECORD, END_RECORD + u64::from(u16::MAX)] {
        let tail = file.last(len.min(file.size))?;
        if let Some(at) = (0..tail.len()).rev().find(|at| starts_with_end_record(&tail[*at..])) {
            return Ok(file.size - (tail.len() - at) as u64);
        }
    }
    Err(Stop::corrupt(format!("is truncated: its {} bytes end before the ZIP directory does", file.size)))
}

/// Whether `bytes` start with an end record and all of its comment.
fn starts_with_end_record(bytes: &[u8]) -> bool {
    match bytes.split_at_checked(END_RECORD as usize) {
        Some(([b'P', b'K', 5, 6, .., low, high], comment)) => {
            usize::from(u16::from_le_bytes([*low, *high])) <= comment.len()
        }
        _ => false,
    }
}

/// The number of entries, and the range of the central directory.
fn find_directory(file: &HeaderBytes) -> Parsed<(u64, Range<u64>)> {
    let end_record = find_end_record(file)?;
    // In a ZIP64 archive, a locator before the end record points to a second one, with wider numbers.
    let locator = read_near_end(file, end_record.saturating_sub(ZIP64_LOCATOR)..end_record)?;
    let zip64_offset = locator.head.strip_prefix(b"PK\x06\x07").and_then(|rest| rest.get(4..12)).map(little_endian);
    let (count, len, start) = if let Some(offset) = zip64_offset {
        let record = read_near_end(file, offset..offset.saturating_add(ZIP64_END_RECORD))?;
        let mut cursor = Cursor::new(&record);
        if !cursor.take(32)?.starts_with(b"PK\x06\x06") {
            return Err(malformed_directory());
        }
        (cursor.u64()?, cursor.u64()?, cursor.u64()?)
    } else {
        let fields = read_near_end(file, end_record + 10..end_record + END_RECORD)?;
        let mut cursor = Cursor::new(&fields);
        (cursor.u16()?.into(), cursor.u32()?.into(), cursor.u32()?.into())
    };
    if len > MAX_HEADER {
        return Err(directory_too_large());
    }
    Ok((count, start..start.saturating_add(len)))
}

impl<'a> Archive<'a> {
    /// Reads the central directory.
    pub fn read(file: &'a HeaderBytes) -> Parsed<Self> {
        let (count, range) = find_directory(file)?;
        let directory_start = range.start;
        let directory = read_near_end(file, range)?;
        let mut cursor = Cursor::new(&directory);
        let mut listed = Vec::new();
        for _ in 0..ZIP_ENTRIES.check(count)? {
            listed.push(Entry::read(&mut cursor).map_err(|_| malformed_directory())?);
        }
        listed.sort_by_key(|entry| entry.start);

        // PyTorch puts everything in one folder, whose name varies.
        let pickle_folders = listed.iter().filter_map(|entry| entry.name.strip_suffix("data.pkl"));
        let folder = pickle_folders.min_by_key(|name| name.len()).unwrap_or_default().to_owned();
        let mut entries = HashMap::new();
        let mut next_start = directory_start;
        for mut entry in listed.into_iter().rev() {
            entry.end = next_start;
            next_start = entry.start;
            if entry.start.saturating_add(LOCAL_HEADER).saturating_add(entry.stored_size) > entry.end {
                return Err(entry.malformed());
            }
            let Some(name) = entry.name.strip_prefix(&folder).map(String::from) else { continue };
            if let Some(repeated) = entries.insert(name, entry) {
                return Err(Stop::invalid(format_args!("its ZIP entry `{}` appears twice", repeated.name)));
            }
        }
        Ok(Self { file, entries, directory_start })
    }

    /// Asks for those of `ranges` that have not been read.
    fn need(&self, ranges: impl Iterator<Item = Range<u64>>) -> Parsed<()> {
        let absent: Vec<_> = ranges.filter(|range| self.file.get(range).is_none()).collect();
        if absent.is_empty() { Ok(()) } else { Err(Stop::NeedPieces(absent)) }
    }

    /// The extents that hold the data of `entries`.
    pub fn locate(&self, entries: &[&Entry]) -> Parsed<Vec<Extent>> {
        let starts = match self.guess_data_starts(entries)? {
            Some(starts) => starts,
            None => self.read_data_starts(entries)?,
        };
        entries.iter().zip(starts).map(|(entry, start)| entry.extent(start)).collect()
    }

    /// Where the data of each of `entries` starts, according to its local header.
    fn read_data_starts(&self, entries: &[&Entry]) -> Parsed<Vec<u64>> {
        self.need(entries.iter().map(|entry| entry.local_header()))?;
        let data_start = |entry: &&Entry| {
            // The header ends with the lengths of the name and of the extra field, which follow it.
            let Some([b'P', b'K', 3, 4, .., a, b, c, d]) = self.file.get(&entry.local_header()) else {
                return Err(entry.malformed());
            };
            let start = entry.local_header().end + little_endian(&[*a, *b]) + little_endian(&[*c, *d]);
            if start + entry.stored_size <= entry.end { Ok(start) } else { Err(entry.malformed()) }
        };
        entries.iter().map(data_start).collect()
    }

    /// Where the data of each of `entries` starts, if that can be told without reading all their local headers, which
    /// would cost a request for every tensor.
    ///
    /// PyTorch aligns the data and ends it with a descriptor, so its start can be worked out from the entry's end. That
    /// is relied on only if it works for every entry, and agrees with the local headers of a sample.
    fn guess_data_starts(&self, entries: &[&Entry]) -> Parsed<Option<Vec<u64>>> {
        if entries.len() <= SAMPLE_SIZE {
            return Ok(None);
        }
        let guesses: Option<Vec<_>> = entries.iter().map(|entry| entry.likely_data_start()).collect();
        let Some(guesses) = guesses else { return Ok(None) };
        // The first, the last, and others evenly between them.
        let sample = (0..SAMPLE_SIZE).map(|at| at * (entries.len() - 1) / (SAMPLE_SIZE - 1));
        let actual = self.read_data_starts(&sample.clone().map(|at| entries[at]).collect::<Vec<_>>())?;
        let is_confirmed = sample.map(|at| guesses[at]).eq(actual);
        Ok(is_confirmed.then_some(guesses))
    }

    /// The decompressed and checked contents of `entries`. It is for small ones such as the pickle, not for storages.
    pub fn contents(&self, entries: &[&Entry]) -> Parsed<Vec<Vec<u8>>> {
        if let Some(large) = entries.iter().find(|entry| entry.size.max(entry.stored_size) > MAX_HEADER) {
            return Err(Stop::too_large(&format!("an entry `{}`", large.name), format_args!("{MAX_HEADER} bytes")));
        }
        // Ask for each local header together with the data that most likely follows it, which saves a round trip.
        let likely_end = |entry: &Entry| entry.name_end() + USUAL_EXTRA + entry.stored_size;
        self.need(entries.iter().map(|entry| entry.start..likely_end(entry).min(entry.end)))?;
        let extents = self.locate(entries)?;
        self.need(extents.iter().map(|extent| extent.range.clone()))?;

        let mut contents = Vec::new();
        for (entry, extent) in entries.iter().zip(extents) {
            let mut bytes = vec![0; extent.size as usize];
            let decoded = self.file.get(&extent.range).and_then(|stored| extent.decompress(stored, &mut bytes));
            if decoded.is_none() || extent.checksum.is_some_and(|checksum| !checksum.matches(&bytes)) {
                return Err(Stop::corrupt(format!("is damaged: entry `{}` fails its checksum", entry.name)));
            }
            contents.push(bytes);
        }
        Ok(contents)
    }
}

impl Entry {
    /// Reads one record of the central directory. The caller fills in `end`.
    fn read(cursor: &mut Cursor<'_>) -> Parsed<Self> {
        if !cursor.take(8)?.starts_with(b"PK\x01\x02") {
            return Err(malformed_directory());
        }
        let flags = cursor.u16()?;
        let method = cursor.u16()?;
        let _time = cursor.u32()?;
        let crc = cursor.u32()?;
        let stored_size = cursor.u32()?;
        let size = cursor.u32()?;
        let name_len = cursor.u16()?;
        let extra_len = cursor.u16()?;
        let comment_len = cursor.u16()?;
        let _attributes = cursor.u64()?;
        let start = cursor.u32()?;
        let name = String::from_utf8_lossy(cursor.take(name_len.into())?).into_owned();
        let extra = cursor.take(extra_len.into())?;
        let _comment = cursor.take(comment_len.into())?;
        let [size, stored_size, start] = widen([size, stored_size, start], extra);
        Ok(Self { name, flags, method, crc, stored_size, size, start, end: 0 })
    }

    fn malformed(&self) -> Stop {
        Stop::invalid(format_args!("its ZIP entry `{}` is malformed", self.name))
    }

    /// The range of the fixed part of its local header.
    fn local_header(&self) -> Range<u64> {
        self.start..self.start + LOCAL_HEADER
    }

    /// Where the name in its local header ends.
    fn name_end(&self) -> u64 {
        self.local_header().end + self.name.len() as u64
    }

    /// Where its data starts if PyTorch wrote it. `None` if it is not laid out as PyTorch would.
    fn likely_data_start(&self) -> Option<u64> {
        // A descriptor has 16 bytes, or 24 in ZIP64. Only an empty entry goes without one.
        let descriptor_lens: &[u64] = if self.flags & HAS_DESCRIPTOR != 0 {
            &[16, 24]
        } else if self.size == 0 {
            &[0]
        } else {
            &[]
        };
        let mut starts = descriptor_lens.iter().filter_map(|len| (self.end - self.stored_size).checked_sub(*len));
        starts.find(|start| start.is_multiple_of(DATA_ALIGNMENT) && *start >= self.name_end())
    }

    /// The extent of its data, which begins at `data_start`.
    fn extent(&self, data_start: u64) -> Parsed<Extent> {
        let is_encrypted = self.flags & ENCRYPTED != 0;
        let codec = match self.method {
            STORED if !is_encrypted => Codec::None,
            DEFLATED if !is_encrypted => Codec::Deflate,
            method => {
                let what = format!("has an entry `{}` that is encrypted, or compressed by method {method}", self.name);
                return Err(Stop::unsupported(what, "use the file as PyTorch saved it"));
            }
        };
        let extent = Extent {
            size: self.size,
            codec,
            // PyTorch can be told to write no CRCs, and then writes zeros.
            checksum: (self.crc != 0).then_some(Checksum::Crc32(self.crc)),
            entry: Some(self.name.as_str().into()),
            ..Extent::plain(data_start, self.stored_size)
        };
        if extent.is_possible() { Ok(extent) } else { Err(self.malformed()) }
    }
}

/// An entry's size, stored size and offset in 64 bits. Each that did not fit in 32 is `u32::MAX` in `numbers`, and has
/// its true value, in the same order, in the ZIP64 field among the `extra` fields.
fn widen(numbers: [u32; 3], mut extra: &[u8]) -> [u64; 3] {
    let mut numbers = numbers.map(u64::from);
    // A field is its id, its length and its content.
    while let [id_low, id_high, len_low, len_high, rest @ ..] = extra {
        let len = usize::from(u16::from_le_bytes([*len_low, *len_high]));
        let (content, next_fields) = rest.split_at(len.min(rest.len()));
        if [*id_low, *id_high] == ZIP64_FIELD {
            let too_wide = numbers.iter_mut().filter(|number| **number == u64::from(u32::MAX));
            for (number, wide) in too_wide.zip(content.as_chunks().0) {
                *number = u64::from_le_bytes(*wide);
            }
        }
        extra = next_fields;
    }
    numbers
}
