//! Whole transfers between a folder that stands in for a store, a cache, and memory.

use std::fs::File;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::sync::Arc;

use mega_cache::{BLOCK_SIZE, Claim};

use super::goal::{Goal, Recheck, Report};
use super::plan::Plan;
use super::run::{cache_and_seal, read_range, run};
use super::scan::scan;
use crate::file::testing::{Fixture, manifest_of, random_bytes};
use crate::file::{CheckedBy, Evidence, SourceFile, Verdict};
use crate::format::HeaderBytes;
use crate::memory::host::Buffer;
use crate::memory::region::Memory;
use crate::memory::target::Target;
use crate::memory::window::PendingMemory;
use crate::{ErrorKind, Options, Result};

/// Two blocks and a short one.
const SIZE: u64 = 2 * BLOCK_SIZE + 1000;

/// A store that has the file `a`, and that file's bytes.
fn store_with_file() -> (Fixture, Vec<u8>) {
    let fixture = Fixture::new();
    let bytes = random_bytes(SIZE, 7);
    fixture.put("a", &bytes);
    (fixture, bytes)
}

fn read(fixture: &Fixture, file: &Arc<SourceFile>, range: Range<u64>) -> Result<Vec<u8>> {
    let file = file.clone();
    fixture.wait(async move { read_range(&file, range).await.map(|(bytes, _)| bytes.to_vec()) })
}

fn error_kind(fixture: &Fixture, file: &Arc<SourceFile>, range: Range<u64>) -> Option<ErrorKind> {
    read(fixture, file, range).err().map(|error| error.kind())
}

fn run_plan(fixture: &Fixture, plan: Plan, goal: Goal) -> Result<Report> {
    let context = fixture.context.clone();
    fixture.wait(async move { run(&context, vec![plan], goal).await })
}

fn verdict(file: &SourceFile) -> Verdict {
    file.verifier.verdict(Evidence { were_seen: true, passed_own_checksums: false })
}

fn bytes_fetched(fixture: &Fixture) -> u64 {
    fixture.context.stats().bytes_fetched
}

#[test]
fn any_ranges_of_any_kind_of_file_reach_their_targets() {
    let (fixture, bytes) = store_with_file();
    let manifest = manifest_of("a", &bytes);
    let files = [
        fixture.local("a", None),
        fixture.local("a", Some(&manifest)),
        fixture.remote("a", None),
        fixture.remote("a", Some(&manifest)),
        fixture.on_hub("a", &bytes),
        fixture.direct("a"),
    ];
    let mut random = fastrand::Rng::with_seed(8);
    for (kind, file) in files.iter().enumerate() {
        for _ in 0..4 {
            let mut cuts: Vec<_> = (0..2 * random.usize(1..4)).map(|_| random.u64(..=SIZE)).collect();
            cuts.sort_unstable();
            let ranges: Vec<_> = cuts.chunks(2).map(|pair| pair[0]..pair[1]).collect();
            let allocate = |range: &Range<u64>| {
                PendingMemory::new(Memory::Host(Buffer::with_len(range.end - range.start).unwrap()))
            };
            let mut buffers: Vec<_> = ranges.iter().map(allocate).collect();
            let targets = ranges.iter().zip(&mut buffers);
            let targets = targets.map(|(range, buffer)| Target { offset: range.start, window: buffer.window() });

            run_plan(&fixture, Plan::into_memory(file, targets.collect(), None), Goal::Memory).unwrap();
            for (range, buffer) in ranges.into_iter().zip(buffers) {
                let expected = &bytes[range.start as usize..range.end as usize];
                assert!(*buffer.finish().into_host() == *expected, "{range:?} of file {kind}");
            }
        }
    }
    let progress = fixture.context.reporter.progress();
    assert_eq!(progress.done, progress.total);
}

#[test]
fn only_the_blocks_that_are_wanted_and_missing_are_fetched() {
    let (fixture, _) = store_with_file();
    let file = fixture.remote("a", None);
    read(&fixture, &file, 5..6).unwrap();
    assert_eq!(bytes_fetched(&fixture), BLOCK_SIZE);
    read(&fixture, &file, 0..SIZE).unwrap();
    assert_eq!(bytes_fetched(&fixture), SIZE);
    assert!(!run_plan(&fixture, Plan::whole(&file), Goal::Cache(Recheck::All)).unwrap().fetched);
}

#[test]
fn a_direct_file_neither_reads_nor_fills_the_cache() {
    let (fixture, _) = store_with_file();
    read(&fixture, &fixture.direct("a"), SIZE - 1..SIZE).unwrap();
    let cached = fixture.remote("a", None);
    assert!(cached.entry().is_none());

    read(&fixture, &cached, SIZE - 1..SIZE).unwrap();
    read(&fixture, &fixture.direct("a"), SIZE - 1..SIZE).unwrap();
    assert_eq!(bytes_fetched(&fixture), 3 * 1000);
}

#[test]
fn a_block_that_an_earlier_run_has_begun_is_resumed() {
    let (fixture, bytes) = store_with_file();
    let file = fixture.remote("a", None);
    let Claim::Won(mut writer) = file.create_entry().unwrap().claim(0).unwrap() else { panic!("the block is taken") };
    writer.append(&bytes[..300]).unwrap();
    drop(writer);
    assert_eq!(read(&fixture, &file, 200..400).unwrap(), bytes[200..400]);
    assert_eq!(bytes_fetched(&fixture), BLOCK_SIZE - 300);
}

#[test]
fn a_block_that_is_damaged_in_the_cache_is_fetched_again() {
    let (fixture, bytes) = store_with_file();
    let file = fixture.remote("a", None);
    read(&fixture, &file, 0..1).unwrap();
    let data = File::options().write(true).open(file.entry().unwrap().data_path().unwrap()).unwrap();
    data.write_all_at(&[!bytes[10]], 10).unwrap();

    assert_eq!(read(&fixture, &file, 0..20).unwrap(), bytes[..20]);
    assert_eq!(bytes_fetched(&fixture), 2 * BLOCK_SIZE);
    assert_eq!(fixture.context.reporter.take_repairs(), 1);
}

#[test]
fn offline_only_cached_blocks_can_be_read() {
    let (fixture, bytes) = store_with_file();
    read(&fixture, &fixture.on_hub("a", &bytes), 0..1).unwrap();
    let offline = fixture.next_run(Options { offline: true, ..Options::default() });
    let file = offline.on_hub("a", &bytes);
    assert_eq!(read(&offline, &file, 0..20).unwrap(), bytes[..20]);
    assert_eq!(error_kind(&offline, &file, 0..SIZE), Some(ErrorKind::Offline));
}

#[test]
fn a_load_does_without_a_cache_that_is_too_small_and_a_prefetch_fails() {
    let (fixture, bytes) = store_with_file();
    let small = fixture.next_run(Options { cache_limit: Some(1 << 20), ..Options::default() });
    let file = small.on_hub("a", &bytes);
    let prefetched = run_plan(&small, Plan::whole(&file), Goal::Cache(Recheck::Unsealed));
    assert_eq!(prefetched.unwrap_err().kind(), ErrorKind::NoSpace);

    assert!(read(&small, &file, 0..SIZE).unwrap() == bytes);
    assert_eq!(verdict(&file).so_far(), CheckedBy::Hub);
    assert!(!file.is_on_disk());
}

#[test]
fn a_part_comes_to_be_verified_when_later_reads_complete_its_file() {
    let (fixture, bytes) = store_with_file();
    let file = fixture.on_hub("a", &bytes);
    read(&fixture, &file, BLOCK_SIZE..SIZE).unwrap();
    let first_verdict = verdict(&file);
    assert_eq!(first_verdict.so_far(), CheckedBy::None);

    read(&fixture, &file, 0..1).unwrap();
    assert_eq!(first_verdict.so_far(), CheckedBy::Hub);
    assert_eq!(bytes_fetched(&fixture), SIZE);
}

#[test]
fn a_file_that_fails_its_checksum_leaves_the_cache_and_fails_every_read() {
    let (fixture, mut published) = store_with_file();
    published[BLOCK_SIZE as usize] ^= 1;
    let file = fixture.on_hub("a", &published);
    assert_eq!(error_kind(&fixture, &file, 0..SIZE), Some(ErrorKind::Corrupt));
    assert!(file.entry().is_none());
    assert_eq!(error_kind(&fixture, &file, 0..1), Some(ErrorKind::Corrupt));
    assert_eq!(verdict(&file).so_far(), CheckedBy::None);
}

#[test]
fn only_the_block_that_differs_from_the_manifest_fails_and_it_is_not_cached() {
    let (fixture, mut listed) = store_with_file();
    listed[SIZE as usize - 1] ^= 1;
    let manifest = manifest_of("a", &listed);
    for file in [fixture.remote("a", Some(&manifest)), fixture.local("a", Some(&manifest))] {
        assert_eq!(error_kind(&fixture, &file, SIZE - 100..SIZE - 99), Some(ErrorKind::Corrupt));
        assert!(!file.cached_blocks().contains(2));
        assert_eq!(read(&fixture, &file, 0..20).unwrap(), listed[..20]);
    }
}

#[test]
fn a_block_that_contradicts_the_parsed_header_fails() {
    let (fixture, bytes) = store_with_file();
    for file in [fixture.remote("a", None), fixture.local("a", None)] {
        file.set_header_bytes(HeaderBytes { head: vec![!bytes[0]], ..HeaderBytes::new(SIZE) });
        assert_eq!(error_kind(&fixture, &file, 0..20), Some(ErrorKind::Corrupt));
    }
}

#[test]
fn a_local_file_that_is_written_to_fails_as_changed() {
    let (fixture, bytes) = store_with_file();
    let file = fixture.local("a", None);
    fixture.put("a", &bytes[..100]);
    assert_eq!(error_kind(&fixture, &file, 0..20), Some(ErrorKind::Changed));
}

#[test]
fn a_new_version_fetches_only_the_blocks_that_cannot_be_built_from_the_old() {
    let (fixture, old) = store_with_file();
    read(&fixture, &fixture.remote("a", Some(&manifest_of("a", &old))), 0..SIZE).unwrap();

    // The chunks change places, and only the short last block is new.
    let mut new = old.clone();
    new[..2 * BLOCK_SIZE as usize].rotate_left(1 << 20);
    new[SIZE as usize - 1] ^= 1;
    fixture.put("b", &new);
    assert!(read(&fixture, &fixture.remote("b", Some(&manifest_of("b", &new))), 0..SIZE).unwrap() == new);
    assert_eq!(bytes_fetched(&fixture), SIZE + 1000);
}

#[test]
fn a_sealed_file_can_be_lent_even_if_it_is_empty() {
    let fixture = Fixture::new();
    for (name, bytes) in [("a", &b"weights"[..]), ("empty", b"")] {
        fixture.put(name, bytes);
        let file = fixture.on_hub(name, bytes);
        assert!(!file.can_be_lent());
        let context = fixture.context.clone();
        let plans = vec![Plan::whole(&file)];
        fixture.wait(async move { cache_and_seal(&context, plans, false).await }).unwrap();
        assert_eq!(file.with_whole(|_, path| std::fs::read(path).unwrap()).unwrap(), bytes);
    }
}

#[test]
fn a_scan_gives_the_blocks_in_order_and_caches_nothing() {
    let (fixture, bytes) = store_with_file();
    for file in [fixture.remote("a", None), fixture.local("a", None)] {
        let scanned = file.clone();
        let work =
            async move { scan(&scanned, false, Vec::new(), |all, block| all.extend_from_slice(&block.bytes)).await };
        assert!(fixture.wait(work).unwrap() == bytes);
        assert!(file.entry().is_none());
    }
}
