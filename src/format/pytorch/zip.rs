//! The ZIP container, with ZIP64. Sizes and CRCs come from the central directory, since PyTorch leaves them zero in
//! the local headers.

use std::collections::HashMap;
use std::ops::Range;

use crate::base::ranges::length;
use crate::format::cursor::{Cursor, little_endian};
use crate::format::limits::ZIP_ENTRIES;
use crate::format::{Checksum, Codec, Extent, HeaderBytes, MAX_HEADER, Parsed, Stop};

const END_RECORD: u64 = 22;
const LOCATOR: u64 = 20;
const LOCAL_HEADER: u64 = 30;
/// More than the extra field that PyTorch writes, to align the data and for ZIP64.
const USUAL_EXTRA: u64 = 128;
/// With no more entries than this, reading all their local headers is as quick as reading a few.
const FEW: usize = 8;

pub(super) struct Entry {
    pub name: String,
    flags: u16,
    method: u16,
    crc: u32,
    stored_size: u64,
    size: u64,
    /// The offsets of its local header, and of whatever follows the entry.
    header: u64,
    next: u64,
}

pub(super) struct Archive<'a> {
    edges: &'a HeaderBytes,
    /// By the name below the archive's one folder.
    pub entries: HashMap<String, Entry>,
    /// Where the central directory starts.
    pub directory: u64,
}

fn broken(what: &str) -> Stop {
    Stop::invalid(format_args!("its ZIP {what} is malformed"))
}

/// The bytes of `range`, to be read by a [`Cursor`].
fn record(edges: &HeaderBytes, range: Range<u64>) -> Parsed<HeaderBytes> {
    if range.end > edges.size {
        return Err(broken("directory"));
    }
    if edges.size - range.start > MAX_HEADER {
        return Err(Stop::too_large("a ZIP directory", format_args!("{MAX_HEADER} bytes")));
    }
    Ok(HeaderBytes::whole(edges.last(edges.size - range.start)?[..length(&range) as usize].into()))
}

/// The offset of the record that ends the archive. A comment may follow it.
fn find_end(edges: &HeaderBytes) -> Parsed<u64> {
    for len in [END_RECORD, END_RECORD + u64::from(u16::MAX)].map(|len| len.min(edges.size)) {
        let tail = edges.last(len)?;
        let is_end = |at: &usize| match tail[*at..] {
            [b'P', b'K', 5, 6, ref rest @ ..] if rest.len() >= 18 => {
                usize::from(u16::from_le_bytes([rest[16], rest[17]])) <= rest.len() - 18
            }
            _ => false,
        };
        if let Some(at) = (0..tail.len()).rev().find(is_end) {
            return Ok(edges.size - len + at as u64);
        }
    }
    Err(Stop::corrupt(format!("is truncated: its {} bytes end before the ZIP directory does", edges.size)))
}

/// The number of entries, and where their directory is.
fn find_directory(edges: &HeaderBytes) -> Parsed<(u64, Range<u64>)> {
    let end = find_end(edges)?;
    let locator = record(edges, end.saturating_sub(LOCATOR)..end)?;
    let (count, len, start) =
        if let Some(offset) = locator.head.strip_prefix(b"PK\x06\x07").and_then(|rest| rest.get(4..12)) {
            let offset = little_endian(offset);
            let wide = record(edges, offset..offset.saturating_add(56))?;
            let mut cursor = Cursor::new(&wide);
            if !cursor.take(32)?.starts_with(b"PK\x06\x06") {
                return Err(broken("directory"));
            }
            (cursor.u64()?, cursor.u64()?, cursor.u64()?)
        } else {
            let narrow = record(edges, end + 10..end + END_RECORD)?;
            let mut cursor = Cursor::new(&narrow);
            (cursor.u16()?.into(), cursor.u32()?.into(), cursor.u32()?.into())
        };
    if len > MAX_HEADER {
        return Err(Stop::too_large("a ZIP directory", format_args!("{MAX_HEADER} bytes")));
    }
    Ok((count, start..start.saturating_add(len)))
}

fn entry(cursor: &mut Cursor<'_>) -> Parsed<Entry> {
    if !cursor.take(8)?.starts_with(b"PK\x01\x02") {
        return Err(broken("directory"));
    }
    let (flags, method, _time, crc) = (cursor.u16()?, cursor.u16()?, cursor.u32()?, cursor.u32()?);
    let (stored_size, size) = (cursor.u32()?, cursor.u32()?);
    let (name, extra, comment, _attributes) = (cursor.u16()?, cursor.u16()?, cursor.u16()?, cursor.u64()?);
    let mut numbers = [size, stored_size, cursor.u32()?].map(u64::from);
    let name = String::from_utf8_lossy(cursor.take(name.into())?).into_owned();
    let mut extra = cursor.take(extra.into())?;
    cursor.take(comment.into())?;
    while let [a, b, c, d, rest @ ..] = extra {
        let field;
        (field, extra) = rest.split_at(rest.len().min(u16::from_le_bytes([*c, *d]).into()));
        // ZIP64's field has only the numbers that did not fit.
        let too_wide = numbers.iter_mut().filter(|number| [*a, *b] == [1, 0] && **number == u64::from(u32::MAX));
        too_wide.zip(field.as_chunks().0).for_each(|(number, wide)| *number = u64::from_le_bytes(*wide));
    }
    let [size, stored_size, header] = numbers;
    Ok(Entry { name, flags, method, crc, stored_size, size, header, next: 0 })
}

impl<'a> Archive<'a> {
    pub fn read(edges: &'a HeaderBytes) -> Parsed<Self> {
        let (count, range) = find_directory(edges)?;
        let (directory, mut next) = (range.start, range.start);
        let records = record(edges, range)?;
        let mut cursor = Cursor::new(&records);
        let listed = (0..ZIP_ENTRIES.check(count)?).map(|_| entry(&mut cursor).map_err(|_| broken("directory")));
        let mut listed = listed.collect::<Parsed<Vec<_>>>()?;
        listed.sort_by_key(|entry| entry.header);
        let pickle =
            listed.iter().filter_map(|entry| entry.name.strip_suffix("data.pkl")).min_by_key(|name| name.len());
        let (folder, mut entries) = (pickle.unwrap_or_default().to_owned(), HashMap::new());
        for mut entry in listed.into_iter().rev() {
            entry.next = std::mem::replace(&mut next, entry.header);
            if entry.header.saturating_add(LOCAL_HEADER).saturating_add(entry.stored_size) > entry.next {
                return Err(broken(&format!("entry `{}`", entry.name)));
            }
            if let Some(twice) =
                entry.name.strip_prefix(&folder).map(String::from).and_then(|name| entries.insert(name, entry))
            {
                return Err(Stop::invalid(format_args!("its ZIP entry `{}` appears twice", twice.name)));
            }
        }
        Ok(Self { edges, entries, directory })
    }

    /// Asks for those of `ranges` that have not been read.
    fn need(&self, ranges: impl Iterator<Item = Range<u64>>) -> Parsed<()> {
        let absent: Vec<_> = ranges.filter(|range| self.edges.get(range).is_none()).collect();
        if absent.is_empty() { Ok(()) } else { Err(Stop::NeedPieces(absent)) }
    }

    /// Where the data of each of `entries` starts, by its local header.
    fn starts(&self, entries: &[&Entry]) -> Parsed<Vec<u64>> {
        let header = |entry: &Entry| entry.header..entry.header + LOCAL_HEADER;
        self.need(entries.iter().map(|entry| header(entry)))?;
        let start = |entry: &&Entry| match self.edges.get(&header(entry)) {
            Some([b'P', b'K', 3, 4, .., a, b, c, d]) => {
                let variable = u64::from(u16::from_le_bytes([*a, *b])) + u64::from(u16::from_le_bytes([*c, *d]));
                Some(header(entry).end + variable).filter(|start| start + entry.stored_size <= entry.next)
            }
            _ => None,
        };
        entries.iter().map(|entry| start(entry).ok_or_else(|| broken(&format!("entry `{}`", entry.name)))).collect()
    }

    /// Where `entries` are in the file.
    ///
    /// Only a local header says where its data starts, and reading each would cost a request for every tensor. But
    /// PyTorch aligns the data and ends it with a descriptor, which gives the start away. That is relied on if it holds
    /// for every entry, and agrees with the local headers of a few.
    pub fn locate(&self, entries: &[&Entry]) -> Parsed<Vec<Extent>> {
        let sample = |all: usize| (0..FEW).map(move |at| at * (all - 1) / (FEW - 1));
        let mut starts = entries.iter().map(|entry| entry.likely_start()).collect::<Option<Vec<_>>>();
        if let Some(likely) = starts.take().filter(|_| entries.len() > FEW) {
            let read = self.starts(&sample(entries.len()).map(|at| entries[at]).collect::<Vec<_>>())?;
            starts = sample(entries.len()).map(|at| likely[at]).eq(read).then_some(likely);
        }
        let starts = starts.map_or_else(|| self.starts(entries), Ok)?;
        entries.iter().zip(starts).map(|(entry, start)| entry.extent(start)).collect()
    }

    /// The checked contents of `entries`, which are not tensors.
    pub fn contents(&self, entries: &[&Entry]) -> Parsed<Vec<Vec<u8>>> {
        if let Some(large) = entries.iter().find(|entry| entry.size.max(entry.stored_size) > MAX_HEADER) {
            return Err(Stop::too_large(&format!("an entry `{}`", large.name), format_args!("{MAX_HEADER} bytes")));
        }
        let usual_end = |entry: &Entry| entry.after_name() + USUAL_EXTRA + entry.stored_size;
        self.need(entries.iter().map(|entry| entry.header..usual_end(entry).min(entry.next)))?;
        let extents = self.locate(entries)?;
        self.need(extents.iter().map(|extent| extent.range.clone()))?;
        let decode = |(entry, extent): (&&Entry, Extent)| {
            let mut bytes = vec![0; extent.size as usize];
            let decoded = self.edges.get(&extent.range).and_then(|stored| extent.decompress(stored, &mut bytes));
            let is_good = decoded.is_some() && extent.checksum.is_none_or(|checksum| checksum.matches(&bytes));
            is_good
                .then_some(bytes)
                .ok_or_else(|| Stop::corrupt(format!("is damaged: entry `{}` fails its checksum", entry.name)))
        };
        entries.iter().zip(extents).map(decode).collect()
    }
}

impl Entry {
    fn after_name(&self) -> u64 {
        self.header + LOCAL_HEADER + self.name.len() as u64
    }

    fn likely_start(&self) -> Option<u64> {
        let descriptors: &[u64] = if self.flags & 8 != 0 {
            &[16, 24]
        } else if self.size == 0 {
            &[0]
        } else {
            &[]
        };
        let starts = descriptors.iter().filter_map(|len| (self.next - self.stored_size).checked_sub(*len));
        let is_likely = |start: &u64| start.is_multiple_of(64) && *start >= self.after_name();
        starts.into_iter().find(is_likely)
    }

    fn extent(&self, start: u64) -> Parsed<Extent> {
        let codec = match (self.method, self.flags & 1) {
            (0, 0) => Codec::None,
            (8, 0) => Codec::Deflate,
            _ => {
                let what =
                    format!("has an entry `{}` that is encrypted, or compressed by method {}", self.name, self.method);
                return Err(Stop::unsupported(what, "use the file as PyTorch saved it"));
            }
        };
        // PyTorch can be told to write no CRCs, and then writes zeros.
        let checksum = (self.crc != 0).then_some(Checksum::Crc32(self.crc));
        let (entry, stored) = (Some(self.name.as_str().into()), Extent::plain(start, self.stored_size));
        let extent = Extent { size: self.size, codec, checksum, entry, ..stored };
        if extent.is_possible() { Ok(extent) } else { Err(broken(&format!("entry `{}`", self.name))) }
    }
}
