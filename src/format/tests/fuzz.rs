//! Damaged files must be refused, or read inside their bounds: with no panic, hang or large allocation.
//!
//! `MEGA_FUZZ_SECONDS` makes the run last that long, and `MEGA_FUZZ_SEED` changes it.
#![allow(unsafe_code)]

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;
use std::panic::AssertUnwindSafe;
use std::time::{Duration, Instant};

use fastrand::Rng;

use super::parse;
use crate::format::encoding::{Decoder, Encoder, FrameReader, Piece, Segment, Table};
use crate::format::{HeaderBytes, TensorLayout, parse_index, unshuffle};

const SAMPLES: [&str; 14] = [
    "mega/edge-shapes/model.mega",
    "mega/overlay/model.mega",
    "mega/tables/model.mega",
    "mega/checksums/model.mega",
    "mega/all-dtypes/model.mega",
    "mega/zstd/model-00002-of-00002.mega",
    "mega/linear/model.mega.index.json",
    "cache-v1/model/model.safetensors.index.json",
    "samples/cache.megakv",
    "samples/model.safetensors",
    "samples/model.gguf",
    "samples/zip.pt",
    "samples/deflated.pt",
    "samples/legacy.pt",
];
/// The samples have a few KiB. Deflate can make a thousand times that of them.
const LARGEST_ALLOCATION: usize = 8 << 20;

// The largest allocation that this thread has made.
thread_local!(static LARGEST: Cell<usize> = const { Cell::new(0) });

/// The system's allocator, which also keeps `LARGEST` up to date.
struct Watched;

// SAFETY: every call is passed on as it is.
unsafe impl GlobalAlloc for Watched {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        LARGEST.set(LARGEST.get().max(layout.size()));
        // SAFETY: the caller's promise.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, address: *mut u8, layout: Layout) {
        // SAFETY: the caller's promise.
        unsafe { System.dealloc(address, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Watched = Watched;

fn setting(name: &str) -> Option<u64> {
    std::env::var(name).ok().map(|text| text.parse().unwrap())
}

/// Damages `file` in one place: cuts it, moves bytes, or writes extreme numbers into it.
fn mutate(rng: &mut Rng, file: &mut Vec<u8>) {
    // Headers are at the start, and footers and directories at the end.
    let near = rng.usize(..file.len().min(2500));
    let at = if rng.u8(..3) == 0 { file.len() - 1 - near } else { near };
    let (len, from) = (rng.usize(1..=16).min(file.len() - at), rng.usize(..file.len()));
    match rng.u8(..20) {
        0 => file.truncate(at + 1),
        1 if len < file.len() => _ = file.drain(at..at + len),
        2 => _ = file.splice(at..at, file[from..file.len().min(from + len)].to_vec()),
        3 if from + len <= file.len() => file.copy_within(at..at + len, from),
        4..=7 => {
            let number = [u64::MAX, 1 << 63, 1 << 32, u32::MAX.into(), 1 << 31, 1 << 20, 0][rng.usize(..7)];
            let bytes = number.wrapping_sub(rng.u64(..2)).to_le_bytes();
            file[at..].iter_mut().zip(&bytes[..[4, 8][rng.usize(..2)]]).for_each(|(byte, new)| *byte = *new);
        }
        8..=11 => file[at] = file[at].wrapping_add_signed(rng.i8(-4..=4)),
        _ => file[at] = [0, 1, 0xff, rng.u8(..)][rng.usize(..4)],
    }
}

/// Parses `file` and reads each of its small tensors. Returns how many it read, or 1 for a valid index.
fn exercise(file: &[u8]) -> usize {
    let indexes = parse_index(&HeaderBytes::whole(file.into())).map_or(0, |index| {
        assert!(index.shards.iter().all(|name| !name.starts_with('/') && !name.split('/').any(|part| part == "..")));
        1
    });
    let Ok(header) = parse(file) else { return indexes };
    let read = |tensor: &&TensorLayout| {
        let (extents, view) = (&header.extents[tensor.extents.clone()], tensor.view());
        let size = extents.last().map_or(0, |last| last.decoded().end);
        assert!(view.spans().iter().all(|span| span.end <= size));
        if size.max(tensor.info.size) > 1 << 20 {
            return false;
        }
        let mut storage = vec![0; size as usize];
        for extent in extents {
            let out = &mut storage[extent.at as usize..][..extent.size as usize];
            extent.decompress(&file[extent.range.start as usize..extent.range.end as usize], out);
            if let Some(width) = extent.shuffle {
                unshuffle(width as usize, &Vec::from(&*out), out);
            }
        }
        view.gather(&storage, 0, &mut vec![0; tensor.info.size as usize]);
        true
    };
    header.tensors.iter().filter(read).count()
}

#[test]
fn a_damaged_file_is_refused_or_read_inside_its_bounds() {
    let read = |name| std::fs::read(format!("{}/tests/fixtures/{name}", env!("CARGO_MANIFEST_DIR"))).unwrap();
    let (samples, mut rng) = (SAMPLES.map(read), Rng::with_seed(setting("MEGA_FUZZ_SEED").unwrap_or(1)));
    assert!(samples.iter().all(|sample| exercise(sample) > 0));
    let deadline = Instant::now() + Duration::from_secs(setting("MEGA_FUZZ_SECONDS").unwrap_or(0));
    let (mut rounds, mut accepted) = (0, [0; SAMPLES.len()]);
    while rounds < 5000 || Instant::now() < deadline {
        for (number, sample) in samples.iter().enumerate() {
            let (mut file, began) = (sample.clone(), Instant::now());
            (0..rng.usize(1..5)).for_each(|_| mutate(&mut rng, &mut file));
            LARGEST.set(0);
            let outcome = std::panic::catch_unwind(|| exercise(&file));
            let is_modest = LARGEST.get() <= LARGEST_ALLOCATION && began.elapsed() < Duration::from_secs(10);
            assert!(outcome.is_ok() && is_modest, "{}, damaged to {}", SAMPLES[number], hex::encode(&file));
            accepted[number] += usize::from(outcome.is_ok_and(|tensors| tensors > 0));
        }
        rounds += 1;
    }
    println!("{} damaged files, of which {} were still read", rounds * SAMPLES.len(), accepted.iter().sum::<usize>());
    assert!(accepted.iter().all(|count| (20..rounds).contains(count)), "{accepted:?}");
}

const ENCODED_LEN: usize = 3001;

/// Decodes `bytes` as a record in both ways, and as a table. Returns whether any of that has worked.
fn exercise_encoding(decoder: &mut Decoder, bytes: &[u8]) -> bool {
    let (mut frames, mut rest) = (FrameReader::default(), bytes);
    while frames.next(&mut rest).is_some_and(|frame| decoder.decode(frame).is_some()) {}
    let pieces = [Piece { from: 7..ENCODED_LEN as u64, to: 1 }];
    let is_record = decoder.xor_record(bytes, ENCODED_LEN as u64, &pieces, &mut [0; ENCODED_LEN]).is_some();
    let table = Table::parse(bytes, 30, 5 << 20, &[1000]);
    if let Some(table) = &table {
        assert!((0..2).filter_map(|block| table.record(block)).all(|record| record.end <= 30));
        assert!(Segment::within(&table.segments, 0..5 << 20).all(|it| it.base == 0 && it.base_offset + it.len <= 1000));
    }
    is_record || table.is_some()
}

#[test]
fn a_damaged_patch_or_pack_is_refused_or_decoded_inside_its_bounds() {
    let mut rng = Rng::with_seed(setting("MEGA_FUZZ_SEED").unwrap_or(1));
    let mut record = |rarity: u8| {
        let bytes: Vec<_> = (0..ENCODED_LEN).map(|_| if rng.u8(..rarity) == 0 { rng.u8(..4) } else { 0 }).collect();
        Encoder::new().record(&bytes, |_| 2)
    };
    let segment = |offset| Segment { offset, len: 100, base: 0, base_offset: offset };
    let samples = [record(1), record(30), Table::encode(vec![10, 20], vec![segment(0), segment(500)])];
    assert!(samples.iter().all(|sample| exercise_encoding(&mut Decoder::new(), sample)));
    let deadline = Instant::now() + Duration::from_secs(setting("MEGA_FUZZ_SECONDS").unwrap_or(0));
    let (mut rounds, mut accepted, mut decoder) = (0, [0; 3], Decoder::new());
    while rounds < 5000 || Instant::now() < deadline {
        for (number, sample) in samples.iter().enumerate() {
            let mut bytes = sample.clone();
            (0..rng.usize(1..3)).for_each(|_| mutate(&mut rng, &mut bytes));
            LARGEST.set(0);
            let outcome = std::panic::catch_unwind(AssertUnwindSafe(|| exercise_encoding(&mut decoder, &bytes)));
            assert!(outcome.is_ok() && LARGEST.get() <= LARGEST_ALLOCATION, "damaged to {}", hex::encode(&bytes));
            accepted[number] += usize::from(outcome.unwrap_or_default());
        }
        rounds += 1;
    }
    assert!(accepted.iter().all(|count| (20..rounds).contains(count)), "{accepted:?}");
}
