//! Tests of a file's state and checks, with no transfer.

use mega_cache::{BLOCK_SIZE, Claim, Crc};
use mega_remote::Version;

use super::testing::{Fixture, manifest_of};
use super::*;
use crate::ErrorKind;
use crate::format::manifest::Sha;

fn checked_by(file: &SourceFile, were_seen: bool, passed_own_checksums: bool) -> CheckedBy {
    file.verifier.verdict(Evidence { were_seen, passed_own_checksums }).so_far()
}

/// Shows `bytes` to the verifier as the only block of `file`.
fn admit(file: &SourceFile, bytes: &[u8]) -> bool {
    let mut hasher = file.verifier.block_hasher(0);
    if let Some(hasher) = &mut hasher {
        hasher.update(bytes);
    }
    file.verifier.admit(0, Crc::of(bytes), hasher)
}

/// Makes `bytes` the only block of the file's entry.
fn cache(file: &SourceFile, bytes: &[u8]) {
    let entry = file.create_entry().unwrap();
    assert!(entry.forget(0).unwrap());
    let Claim::Won(mut writer) = entry.claim(0).unwrap() else { panic!("the block is taken") };
    writer.append(bytes).unwrap();
}

/// A file that has passed, with its block and its note in the cache.
fn passed_file(fixture: &Fixture) -> std::sync::Arc<SourceFile> {
    let file = fixture.on_hub("a", b"good");
    cache(&file, b"good");
    assert!(admit(&file, b"good"));
    assert_eq!(file.verifier.compare(), Some(true));
    file.verifier.record_pass();
    file.verifier.write_note(&file.entry().unwrap());
    file
}

#[test]
fn bytes_that_bypass_a_transfer_are_never_verified_by_a_published_checksum() {
    let fixture = Fixture::new();
    fixture.put("b", b"good");
    let listed = fixture.local("b", Some(&manifest_of("b", b"good")));
    for (file, expected) in [(passed_file(&fixture), CheckedBy::Hub), (listed, CheckedBy::Manifest)] {
        assert_eq!(checked_by(&file, true, false), expected);
        assert_eq!(checked_by(&file, false, false), CheckedBy::None);
        assert_eq!(checked_by(&file, false, true), CheckedBy::File);
    }
}

#[test]
fn a_file_that_has_passed_refuses_other_bytes() {
    let fixture = Fixture::new();
    let file = passed_file(&fixture);
    assert!(admit(&file, b"good"));
    assert!(!admit(&file, b"evil"));
}

#[test]
fn a_later_run_adopts_the_pass_unless_it_has_handed_out_other_bytes() {
    let fixture = Fixture::new();
    passed_file(&fixture);
    let fresh = fixture.on_hub("a", b"good");
    assert!(!fresh.is_due_for_check() && fresh.verifier.has_passed());

    let misled = fixture.on_hub("a", b"good");
    assert!(admit(&misled, b"evil"));
    assert!(misled.is_due_for_check());
    assert_eq!(misled.verifier.compare(), Some(false));
}

#[test]
fn a_block_that_is_rewritten_after_the_pass_awaits_a_check() {
    let fixture = Fixture::new();
    let file = passed_file(&fixture);
    assert!(!file.is_unfit_to_seal());
    cache(&file, b"evil");
    assert_eq!(file.verifier.contradicted_blocks(&file.entry().unwrap()), [0]);
    assert!(file.is_unfit_to_seal());
}

#[test]
fn a_verified_mark_holds_only_for_the_blocks_that_it_was_set_for() {
    let fixture = Fixture::new();
    let file = fixture.absent("a", 4);
    cache(&file, b"good");
    let entry = file.entry().unwrap();
    assert!(!OwnChecksumsMark::default().holds_for(&entry));

    OwnChecksumsMark::default().set(block_crcs(&entry).unwrap(), Some(&entry));
    assert!(OwnChecksumsMark::default().holds_for(&entry));
    cache(&file, b"evil");
    assert!(!OwnChecksumsMark::default().holds_for(&entry));
    cache(&file, b"good");
    OwnChecksumsMark::invalidate_note(&entry);
    assert!(!OwnChecksumsMark::default().holds_for(&entry));
}

#[test]
fn a_block_that_fails_its_manifest_is_tried_again_within_limits() {
    let fixture = Fixture::new();
    fixture.put("a", b"good");
    let file = fixture.local("a", Some(&manifest_of("a", b"good")));
    let check = |bytes: &[u8], tries| file.manifest_entry().unwrap().check_block(0, Sha::of(bytes), tries);
    assert_eq!(check(b"good", MAX_TRIES), BlockCheck::Passed);
    assert_eq!(check(b"evil", MAX_TRIES), BlockCheck::GiveUp);

    // With one pass, the file is given up at its 28th failure.
    for _ in 2..28 {
        assert_eq!(check(b"evil", 1), BlockCheck::TryAgain);
    }
    assert_eq!(check(b"evil", 1), BlockCheck::GiveUp);
}

#[test]
fn files_with_the_same_content_share_an_entry_unless_one_has_been_replaced() {
    let fixture = Fixture::new();
    let open =
        |name, etag: &str| fixture.object(name, 4, Version::Etag(etag.into()), Some(&manifest_of(name, b"good")));
    let first = open("a", "1");
    assert_eq!(first.entry_key(), open("b", "2").entry_key());
    assert!(!first.is_suspected());

    let replaced = open("a", "3");
    assert!(replaced.is_suspected());
    assert_ne!(replaced.entry_key(), first.entry_key());
}

#[test]
fn a_file_of_another_size_than_its_manifest_says_is_rejected_unless_it_is_a_document() {
    let fixture = Fixture::new();
    let open = |name| fixture.object(name, 5, Version::Etag("1".into()), Some(&manifest_of(name, b"good")));
    assert_eq!(open("model.safetensors").check_not_rejected().unwrap_err().kind(), ErrorKind::Corrupt);
    assert!(open("README.md").check_not_rejected().is_ok());
}

#[test]
fn delta_sources_cover_a_range_only_without_gaps() {
    let fixture = Fixture::new();
    let source = OpenEntry::new(&fixture.context, fixture.absent("a", BLOCK_SIZE).create_entry().unwrap());
    let chunk = |range| ChunkRef { range, source: source.clone(), source_offset: 0 };
    let sources = DeltaSources::new([0..10, 10..20, 25..30].map(chunk).into());
    let count = |range| sources.covering(&range).map(<[_]>::len);
    assert_eq!([count(5..15), count(10..20), count(26..27)], [Some(2), Some(1), Some(1)]);
    assert_eq!([count(15..26), count(20..25), count(25..31)], [None; 3]);
}
