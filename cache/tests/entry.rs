//! Entries, through several handles, as several processes have them.

use std::os::unix::fs::FileExt;
use std::sync::Arc;
use std::time::Duration;

use mega_cache::{BLOCK_SIZE, Cache, Claim, Crc, Entry, Key, SealOutcome, Writer, block_range, is_safe_name};

const SIZE: u64 = BLOCK_SIZE * 2 + 1000;

struct Fixture {
    cache: Cache,
    bytes: Vec<u8>,
    folder: tempfile::TempDir,
}

impl Fixture {
    fn new() -> Self {
        let (folder, mut bytes) = (tempfile::tempdir().unwrap(), vec![0; SIZE as usize]);
        fastrand::Rng::with_seed(0).fill(&mut bytes);
        Self { cache: Cache::new(folder.path(), None, false, Duration::from_secs(10)), bytes, folder }
    }

    fn open(&self) -> Arc<Entry> {
        self.cache.open(&Key::of(["object"]), SIZE).unwrap()
    }

    fn block(&self, block: usize) -> &[u8] {
        let range = block_range(SIZE, block);
        &self.bytes[range.start as usize..range.end as usize]
    }

    fn fill(&self, entry: &Arc<Entry>, blocks: &[usize]) {
        blocks.iter().for_each(|block| win(entry, *block).append(self.block(*block)).unwrap());
    }
}

fn win(entry: &Arc<Entry>, block: usize) -> Box<Writer> {
    let Claim::Won(writer) = entry.claim(block).unwrap() else { panic!("block {block} is not free") };
    writer
}

#[test]
fn a_block_has_one_writer_at_a_time_and_each_goes_on_from_the_last() {
    let fixture = Fixture::new();
    let (ours, theirs) = (fixture.open(), fixture.open());
    let mut writer = win(&ours, 1);
    writer.append(&fixture.block(1)[..77]).unwrap();
    assert!(matches!((ours.claim(1).unwrap(), theirs.claim(1).unwrap()), (Claim::Busy, Claim::Busy)));
    drop(writer);

    let mut writer = win(&theirs, 1);
    assert_eq!(writer.resume().unwrap(), fixture.block(1)[..77]);
    writer.append(&fixture.block(1)[77..]).unwrap();
    let mut read = Vec::new();
    assert!(matches!(ours.claim(1).unwrap(), Claim::Present));
    assert!(ours.read(1, &mut read) && read == fixture.block(1));
}

#[test]
fn pieces_of_any_size_through_any_number_of_writers_make_the_block() {
    for seed in 0..8 {
        let (fixture, mut rng) = (Fixture::new(), fastrand::Rng::with_seed(seed));
        let (entry, mut rest, mut read) = (fixture.open(), fixture.block(1), Vec::new());
        while !rest.is_empty() {
            let mut writer = win(&entry, 1);
            assert_eq!(writer.resume().unwrap().len() + rest.len(), BLOCK_SIZE as usize);
            for _ in 0..rng.usize(1..30) {
                let most = 1 << rng.usize(..20);
                writer.append(rest.split_off(..rng.usize(..=most).min(rest.len())).unwrap()).unwrap();
            }
        }
        assert!(entry.read(1, &mut read) && read == fixture.block(1), "seed {seed}");
    }
}

#[test]
fn a_damaged_start_is_not_resumed() {
    let fixture = Fixture::new();
    let entry = fixture.open();
    win(&entry, 0).append(&fixture.block(0)[..100]).unwrap();
    entry.file().unwrap().write_all_at(b"lost", 10).unwrap();
    let mut writer = win(&entry, 0);
    assert_eq!((writer.resume().unwrap().len(), writer.written()), (0, 0));
}

#[test]
fn only_a_complete_and_unlocked_entry_is_sealed() {
    let fixture = Fixture::new();
    let (entry, other) = (fixture.open(), fixture.open());
    fixture.fill(&entry, &[0, 2]);
    assert_eq!(entry.seal().unwrap(), SealOutcome::Incomplete);
    let mut writer = win(&other, 1);
    writer.append(fixture.block(1)).unwrap();
    assert_eq!(entry.seal().unwrap(), SealOutcome::Busy);
    drop(writer);
    assert_eq!(entry.seal().unwrap(), SealOutcome::Done);
    assert!(other.is_sealed() && !other.forget(0).unwrap());
    assert!(std::fs::read(fixture.open().data_path().unwrap()).unwrap() == fixture.bytes);
}

#[test]
fn sealed_data_that_is_written_to_while_it_is_lent_does_not_count_but_data_that_is_removed_does() {
    let write_late = |entry: &Entry| entry.file().unwrap().set_modified(std::time::UNIX_EPOCH).unwrap();
    for (disturb, counts) in [(write_late as fn(&Entry), false), (|entry| entry.discard().unwrap(), true)] {
        let fixture = Fixture::new();
        let entry = fixture.open();
        fixture.fill(&entry, &[0, 1, 2]);
        assert_eq!(entry.with_sealed(|_, _| ()), None);
        assert_eq!(entry.seal().unwrap(), SealOutcome::Done);
        assert_eq!(entry.with_sealed(|_, _| disturb(&entry)).is_some(), counts);
        assert_eq!(entry.with_sealed(|_, _| ()), None);
    }
}

#[test]
fn data_lost_in_a_power_cut_is_found_by_the_sealer_and_left_behind() {
    let fixture = Fixture::new();
    fixture.fill(&fixture.open(), &[0, 1, 2]);
    let entry = fixture.open();
    entry.file().unwrap().write_all_at(&[0; 4096], BLOCK_SIZE).unwrap();
    assert_eq!(entry.seal().unwrap(), SealOutcome::Unfit);
    assert_eq!(entry.replace().unwrap().filled(), SIZE - BLOCK_SIZE);
}

#[test]
fn a_stopped_writer_cannot_reach_the_entry_that_replaced_its_own() {
    let fixture = Fixture::new();
    let (stopped, waiting) = (fixture.open(), fixture.open());
    fixture.fill(&stopped, &[0]);
    let mut sleeper = win(&stopped, 1);
    let fresh = waiting.replace().unwrap();
    fixture.fill(&fresh, &[1, 2]);
    assert_eq!(fresh.seal().unwrap(), SealOutcome::Done);
    sleeper.append(b"late and wrong").unwrap();
    stopped.discard().unwrap();
    assert!(std::fs::read(fixture.open().data_path().unwrap()).unwrap() == fixture.bytes);
}

#[test]
fn names_cannot_leave_a_folder() {
    assert!(is_safe_name("sub dir/é..bin"));
    for name in ["", "/a", "../a", "a/../../b", "a//b", "a/", ".", "a\\b", "a\nb"] {
        assert!(!is_safe_name(name), "{name:?}");
    }
}

/// The file called `name` of the only entry, which is partial.
fn file_of_entry(fixture: &Fixture, name: &str) -> std::fs::File {
    let folder = std::fs::read_dir(fixture.folder.path().join("v1/partial")).unwrap().next().unwrap().unwrap();
    std::fs::File::options().read(true).write(true).open(folder.path().join(name)).unwrap()
}

#[test]
fn any_part_of_a_block_passes_until_one_of_its_bytes_changes() {
    let (fixture, mut rng) = (Fixture::new(), fastrand::Rng::with_seed(1));
    let entry = fixture.open();
    fixture.fill(&entry, &[0, 2]);
    assert_eq!(entry.read_part(BLOCK_SIZE, &mut [0]), None);
    // This block has two writers, and comes in pieces of odd sizes.
    win(&entry, 1).append(&fixture.block(1)[..70_001]).unwrap();
    let mut writer = win(&entry, 1);
    writer.resume().unwrap();
    fixture.block(1)[70_001..].chunks(33_333).for_each(|piece| writer.append(piece).unwrap());

    let data = file_of_entry(&fixture, "data");
    for _ in 0..300 {
        let block = rng.usize(..3);
        let range = block_range(SIZE, block);
        let (any, last) = (rng.u64(range.clone()), range.end - 1);
        let start = rng.choice([range.start, any, any, last]).unwrap();
        let part = start as usize..range.end.min(start + rng.u64(1..40_000)) as usize;
        let mut bytes = vec![0; part.len()];
        assert_eq!(entry.read_part(start, &mut bytes), Some(Crc::of(fixture.block(block))));
        assert!(bytes == fixture.bytes[part.clone()]);

        let at = rng.usize(part);
        data.write_all_at(&[!fixture.bytes[at]], at as u64).unwrap();
        assert_eq!(entry.read_part(start, &mut bytes), None);
        data.write_all_at(&[fixture.bytes[at]], at as u64).unwrap();
    }
}

#[test]
fn checkpoints_that_are_damaged_or_of_other_bytes_are_not_used() {
    let fixture = Fixture::new();
    let entry = fixture.open();
    fixture.fill(&entry, &[0, 1, 2]);
    let table = file_of_entry(&fixture, "table");
    let mut of_first_block = [0; 1028];
    table.read_exact_at(&mut of_first_block, 24).unwrap();
    table.write_all_at(&of_first_block, 24 + 1028).unwrap();
    table.write_all_at(&[!of_first_block[4]], 24 + 4).unwrap();
    for block in 0..2 {
        let mut bytes = [0; 100];
        assert_eq!(entry.read_part(block as u64 * BLOCK_SIZE, &mut bytes), Some(Crc::of(fixture.block(block))));
        assert_eq!(bytes, fixture.block(block)[..100]);
    }
}
