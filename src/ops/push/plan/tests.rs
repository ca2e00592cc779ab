use super::*;
use crate::FileChoice;
use crate::format::manifest::Sha;

const SINGLE: &str = "model.safetensors";
const SHARD_1: &str = "model-00001-of-00002.safetensors";
const SHARD_2: &str = "model-00002-of-00002.safetensors";
const INDEX: &str = "model.safetensors.index.json";

fn sha(content: &str) -> Sha {
    Sha::of(content.as_bytes())
}

/// Manifest entries for `files`, each given as its name and its content.
fn entries(files: &[(&str, &str)]) -> Entries {
    let checksums = |content: &str| FileChecksums {
        size: content.len() as u64,
        sha256: sha(content),
        etag: None,
        header: Vec::new(),
        blocks: Vec::new(),
        chunks: Vec::new(),
    };
    files.iter().map(|(name, content)| (name.to_string(), Arc::new(checksums(content)))).collect()
}

fn source(files: &[(&str, &str)]) -> SourceSummary {
    let new_file = |(name, content): &(&str, &str)| {
        let has_header = name.ends_with(".safetensors");
        (name.to_string(), NewFile { size: content.len() as u64, sha256: Some(sha(content)), has_header })
    };
    SourceSummary {
        files: files.iter().map(new_file).collect(),
        left_out: BTreeSet::new(),
        choice: FileChoice::default(),
    }
}

fn existing(sha256: Option<Sha>, journal_status: JournalStatus) -> ExistingFile {
    ExistingFile { version: "v1".into(), sha256, journal_status, is_protected: false, is_patch_only: false }
}

/// A destination with `pushed` files, which an earlier push wrote, and `foreign` ones, which mega does not know.
fn destination(pushed: &[(&str, &str)], foreign: &[&str]) -> DestinationState {
    let mut manifest = Manifest::new(None, entries(pushed));
    manifest.pushed = Some(manifest.files.keys().cloned().collect());
    let mut files = BTreeMap::new();
    for (name, content) in pushed {
        files.insert(name.to_string(), existing(Some(sha(content)), JournalStatus::Unmentioned));
    }
    for name in foreign {
        files.insert(name.to_string(), existing(None, JournalStatus::Unmentioned));
    }
    DestinationState { label: "dest".into(), manifest: Some(manifest), files, indexes: Indexes::new() }
}

fn plan(source: SourceSummary, destination: DestinationState) -> Result<PushPlan> {
    PushPlan::new(source, destination, &PushOptions::default())
}

fn forced_plan(source: SourceSummary, destination: DestinationState) -> PushPlan {
    PushPlan::new(source, destination, &PushOptions { force: true, ..PushOptions::default() }).unwrap()
}

fn deleted(plan: &PushPlan) -> Vec<&str> {
    plan.deleted.keys().map(String::as_str).collect()
}

#[track_caller]
fn assert_conflict<T>(result: Result<T>, text: &str) {
    let error = result.err().expect("a conflict");
    assert_eq!(error.kind(), ErrorKind::Conflict);
    assert!(error.to_string().contains(text), "{error}");
}

#[test]
fn each_file_is_new_replaced_or_unchanged() {
    let new = source(&[("a.txt", "same"), ("b.txt", "edited"), ("c.txt", "added")]);
    let plan = plan(new, destination(&[("a.txt", "same"), ("b.txt", "original")], &[])).unwrap();
    assert_eq!(["a.txt", "b.txt", "c.txt"].map(|name| plan.is_unchanged(name)), [true, false, false]);

    let report = plan.report(&[("b.txt", 2), ("c.txt", 5)].into());
    let rows: Vec<_> = report.iter().map(|file| (file.change, file.bytes_uploaded, file.bytes_reused)).collect();
    assert_eq!(rows, [(PushChange::Unchanged, 0, 4), (PushChange::Replaced, 2, 4), (PushChange::New, 5, 0)]);
}

#[test]
fn a_file_that_mega_does_not_know_is_overwritten_only_by_force() {
    let new = || source(&[("config.json", "new")]);
    let old = || destination(&[], &["config.json"]);
    assert_conflict(plan(new(), old()), "would replace `config.json`");
    assert!(!forced_plan(new(), old()).is_unchanged("config.json"));
}

#[test]
fn new_weights_replace_the_old_ones_and_nothing_else() {
    let old = [(SHARD_1, "1"), (SHARD_2, "2"), (INDEX, "i"), ("adapter_model.safetensors", "a"), ("README.md", "r")];
    let plan = plan(source(&[(SINGLE, "new")]), destination(&old, &["notes.txt"])).unwrap();
    assert_eq!(deleted(&plan), [SHARD_1, SHARD_2, INDEX]);
    assert_eq!(plan.warnings, [""; 0]);
}

#[test]
fn delete_spares_foreign_protected_and_left_out_files() {
    let mut new = source(&[("config.json", "c")]);
    new.left_out.insert("logs/".into());
    let mut old = destination(&[("old.txt", "o"), ("linked.txt", "l"), ("logs/1.txt", "1")], &["notes.txt"]);
    old.files.get_mut("linked.txt").unwrap().is_protected = true;
    let plan = PushPlan::new(new, old, &PushOptions { delete: true, ..PushOptions::default() }).unwrap();
    assert_eq!(deleted(&plan), ["old.txt"]);
}

#[test]
fn competing_weights_refuse_a_push_and_survive_a_forced_one() {
    let new = || source(&[("weights.safetensors", "new")]);
    let old = || destination(&[], &[SINGLE]);
    assert_conflict(plan(new(), old()), "also holds `model.safetensors`");

    let forced = forced_plan(new(), old());
    assert!(forced.deleted.is_empty());
    assert!(matches!(&forced.warnings[..], [warning] if warning.contains("also holds `model.safetensors`")));
}

#[test]
fn shards_of_two_versions_are_not_mixed() {
    let mut new = source(&[(SHARD_1, "new 1"), (INDEX, "i")]);
    new.left_out.insert(SHARD_2.into());
    let old = destination(&[(SHARD_1, "1"), (SHARD_2, "2"), (INDEX, "i")], &[]);
    assert_conflict(plan(new, old), "new shards beside the old");
}

#[test]
fn a_name_cannot_be_both_a_file_and_a_folder() {
    let result = plan(source(&[("notes/first.txt", "1")]), destination(&[("notes", "n")], &[]));
    assert_conflict(result, "`notes` would be both a file and a folder");
}

#[test]
fn what_a_killed_push_left_is_cleaned_up_or_refused() {
    let mut old = destination(&[], &["notes.txt"]);
    old.files.insert("added.txt".into(), existing(None, JournalStatus::Placed));
    old.files.insert("stale.txt".into(), existing(None, JournalStatus::Stale));
    old.files.insert("unsure.txt".into(), existing(None, JournalStatus::MaybeStale));
    assert_eq!(deleted(&plan(source(&[("config.json", "c")]), old).unwrap()), ["added.txt", "stale.txt"]);

    let mut old = destination(&[(SHARD_1, "1"), (SHARD_2, "2"), (INDEX, "i")], &[]);
    old.files.insert(SHARD_1.into(), existing(None, JournalStatus::Placed));
    assert_conflict(plan(source(&[("config.json", "c")]), old), "a push that was killed has replaced");
}

#[test]
fn the_new_manifest_keeps_matching_entries_and_drops_altered_ones() {
    let new = [("new.txt", "n")];
    let mut old = destination(&[("kept.txt", "k"), ("altered.txt", "a")], &["foreign.txt"]);
    old.files.get_mut("altered.txt").unwrap().sha256 = None;
    let plan = plan(source(&new), old).unwrap();
    assert!(matches!(&plan.warnings[..], [warning] if warning.contains("keeps `altered.txt`")));

    let manifest = plan.manifest(&entries(&new), Some("s3://bucket/".into()), &[("new.txt", Some("v2".into()))].into());
    let etags: Vec<_> = manifest.files.iter().map(|(name, sums)| (name.as_str(), sums.etag.as_deref())).collect();
    assert_eq!(etags, [("kept.txt", Some("v1")), ("new.txt", Some("v2"))]);
    assert!(manifest.was_pushed("kept.txt") && manifest.was_pushed("new.txt"));
}

#[test]
fn only_a_change_that_the_plan_depends_on_stops_the_push() {
    let plan = plan(source(&[("config.json", "c")]), destination(&[("kept.txt", "k")], &["notes.txt"])).unwrap();
    let after_writing = |name: &str| {
        let mut now = Versions::from(["kept.txt", "notes.txt"].map(|name| (name.into(), "v1".into())));
        now.insert(name.into(), "v2".into());
        plan.check_still_holds(&now)
    };
    assert!(after_writing("notes.txt").is_ok());
    for name in ["kept.txt", "config.json", SINGLE] {
        assert_conflict(after_writing(name), &format!("someone changed `{name}`"));
    }
}
