//! [`Verifier`]: how far one file is on its way to being verified, shared by all reads of it.
//!
//! Its state starts as `Collecting`, and moves once, to `Passed` or `NoChecksum`. A file that fails is rejected by its
//! `SourceFile` instead. The parent module explains the method, and how to add a kind of checksum (in `hasher.rs`).

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex, OnceLock};

use mega_cache::{Entry, block_count, block_range};
use mega_remote::{Checksum, Object, Published, Version};

use super::hasher::{BlockHasher, works_by_block};
use super::seen_blocks::SeenBlocks;
use super::verdict::{CheckedBy, Evidence, Verdict};
use crate::base::runtime::locked;

/// The note with the CRC-32C of each block of a file that has matched its checksum.
const PASSED_NOTE: &str = "verified";
/// The empty note of a file whose store has been asked, and has no checksum for it.
const NO_CHECKSUM_NOTE: &str = "unchecked";

/// What has been checked of one file. The default is for a file that has nothing to be checked against.
#[derive(Default)]
pub(crate) struct Verifier {
    has_manifest: bool,
    /// Whether a trusted signature vouches for the hashes of its blocks.
    is_signed: AtomicBool,
    /// The object whose published checksum the file must match. `None` for a local or direct file, and with a manifest.
    object: Option<Arc<Object>>,
    /// Whether it takes a request to find out that there is no checksum. A note then spares the next run that request.
    must_ask: bool,
    is_wanted_whole: AtomicBool,
    state: Mutex<State>,
    /// Whether the cache's entry has the note for `state`.
    is_noted: AtomicBool,
    /// Set when the file passes. Pending verdicts share it.
    outcome: Arc<OnceLock<CheckedBy>>,
    /// Held during the comparison with the checksum, which may read the whole file again.
    pub comparing: tokio::sync::Mutex<()>,
}

enum State {
    Collecting(SeenBlocks),
    /// With each block's CRC-32C.
    Passed(Vec<u32>),
    NoChecksum,
}

impl Default for State {
    fn default() -> Self {
        Self::Collecting(SeenBlocks::default())
    }
}

impl Verifier {
    /// For a file whose every block is checked against a manifest before it is handed out or cached.
    pub fn by_manifest() -> Self {
        Self { has_manifest: true, ..Self::default() }
    }

    /// For a file that must match the checksum of its store or the hub, if there is one.
    pub fn by_store(object: &Arc<Object>) -> Self {
        Self { must_ask: *object.checksum() == Published::OnRequest, object: Some(object.clone()), ..Self::default() }
    }

    /// Says whose checksums the bytes of a read were compared with. Nothing else calls bytes verified.
    pub fn verdict(&self, evidence: Evidence) -> Verdict {
        if evidence.were_seen {
            if self.has_manifest {
                return Verdict::Final(if self.is_signed() { CheckedBy::Signature } else { CheckedBy::Manifest });
            }
            if let Some(checked_by) = self.outcome.get() {
                return Verdict::Final(*checked_by);
            }
        }
        if evidence.passed_own_checksums {
            Verdict::Final(CheckedBy::File)
        } else if evidence.were_seen {
            Verdict::Pending(self.outcome.clone())
        } else {
            Verdict::Final(CheckedBy::None)
        }
    }

    /// Records that a trusted signature vouches for the hashes that the file's blocks are checked against.
    pub fn record_signed(&self) {
        assert!(self.has_manifest, "a signed file has a hash for each block");
        self.is_signed.store(true, Relaxed);
    }

    /// Whether [`record_signed`](Self::record_signed) has been called.
    pub fn is_signed(&self) -> bool {
        self.is_signed.load(Relaxed)
    }

    /// The object whose published checksum the file must match, if it has one.
    pub fn object(&self) -> Option<&Object> {
        self.object.as_deref()
    }

    /// Whether the file has matched the checksum of its store or the hub.
    pub fn has_passed(&self) -> bool {
        self.outcome.get().is_some()
    }

    /// Whether the file has a checksum, or may have one, that it has yet to be compared with.
    pub fn is_due(&self) -> bool {
        let Some(object) = &self.object else { return false };
        matches!(object.checksum(), Published::OnRequest | Published::Checksum(_)) && self.is_collecting()
    }

    fn is_collecting(&self) -> bool {
        matches!(*locked(&self.state), State::Collecting(_))
    }

    /// Says that all of the file will be read, though perhaps in several transfers, so its checksum is needed at once.
    pub fn expect_whole(&self) {
        self.is_wanted_whole.store(true, Relaxed);
    }

    /// Whether [`expect_whole`](Self::expect_whole) has been called.
    pub fn is_wanted_whole(&self) -> bool {
        self.is_wanted_whole.load(Relaxed)
    }

    /// The checksum that the file has yet to be compared with, if the store has told it.
    pub fn due_checksum(&self) -> Option<&Checksum> {
        match self.object.as_ref()?.checksum() {
            Published::Checksum(checksum) if self.is_collecting() => Some(checksum),
            _ => None,
        }
    }

    /// The size of the object. Only meaningful if there is one.
    fn size(&self) -> u64 {
        self.object.as_ref().map_or(0, |object| object.info().size)
    }

    /// Whether the checksum that is due is a hash, which needs the blocks in file order.
    pub fn needs_order(&self) -> bool {
        self.due_checksum().is_some_and(|checksum| !works_by_block(checksum, self.size()))
    }

    /// Whether the blocks that are read must be shown to [`admit`](Self::admit).
    pub fn wants_blocks(&self) -> bool {
        self.has_passed() || self.is_due()
    }

    /// A hasher for the share of `block` in the checksum that is due, if that can be computed block by block.
    pub fn block_hasher(&self, block: usize) -> Option<BlockHasher> {
        BlockHasher::new(self.due_checksum()?, self.size(), block)
    }

    /// Records a read of `block`, with its CRC-32C and the [hasher](Self::block_hasher) that its bytes went through.
    /// Returns false if it differs from an earlier read of the block, or from the block that has passed.
    pub fn admit(&self, block: usize, crc: u32, hasher: Option<BlockHasher>) -> bool {
        if !self.wants_blocks() {
            return true;
        }
        let sum = hasher.map(|hasher| hasher.finish(crc));
        match &mut *locked(&self.state) {
            State::Collecting(seen) => seen.admit(block, crc, sum),
            State::Passed(crcs) => crcs[block] == crc,
            State::NoChecksum => true,
        }
    }

    /// Whether `block` has been admitted, and the file has yet to be compared.
    pub fn has_seen(&self, block: usize) -> bool {
        matches!(&*locked(&self.state), State::Collecting(seen) if seen.contains(block))
    }

    /// Whether any block has been admitted, and the file has yet to be compared.
    pub fn has_seen_any(&self) -> bool {
        matches!(&*locked(&self.state), State::Collecting(seen) if !seen.is_empty())
    }

    /// Whether the checksum that is due is computed block by block, and the share of `block` is still unknown.
    pub fn lacks_sum(&self, block: usize) -> bool {
        let is_by_block = self.due_checksum().is_some_and(|checksum| works_by_block(checksum, self.size()));
        is_by_block && matches!(&*locked(&self.state), State::Collecting(seen) if !seen.has_sum(block))
    }

    /// The blocks of `entry` that are not the ones that passed, in order. A process that repairs a block without being
    /// able to check it can leave such a block.
    pub fn contradicted_blocks(&self, entry: &Entry) -> Vec<usize> {
        if !self.has_passed() {
            return Vec::new();
        }
        let fills = entry.fills();
        let State::Passed(crcs) = &*locked(&self.state) else { return Vec::new() };
        let is_whole = |block: usize| fills[block].covers(&block_range(self.size(), block));
        (0..fills.len()).filter(|&block| is_whole(block) && fills[block].crc != crcs[block]).collect()
    }

    /// Records whether the admitted blocks, hashed from front to back, match the checksum.
    pub fn record_hash(&self, matches: bool) {
        if let State::Collecting(seen) = &mut *locked(&self.state) {
            seen.hash_matches = Some(matches);
        }
    }

    /// Whether the admitted blocks match the checksum that is due. `None` if that cannot be told yet.
    pub fn compare(&self) -> Option<bool> {
        let checksum = self.due_checksum()?;
        let State::Collecting(seen) = &*locked(&self.state) else { return None };
        seen.compare(checksum, self.size())
    }

    /// Records that the file has matched its checksum. Every block must have been admitted.
    pub fn record_pass(&self) {
        let mut state = locked(&self.state);
        if let State::Collecting(seen) = &*state {
            let crcs = seen.crcs();
            self.set_passed(&mut state, crcs);
        }
    }

    fn set_passed(&self, state: &mut State, crcs: Vec<u32>) {
        *state = State::Passed(crcs);
        let is_hub = self.object().is_some_and(|object| matches!(object.info().version, Version::Commit { .. }));
        self.outcome.get_or_init(|| if is_hub { CheckedBy::Hub } else { CheckedBy::Store });
    }

    /// Records that what looked like a checksum is not one.
    pub fn record_no_checksum(&self) {
        *locked(&self.state) = State::NoChecksum;
    }

    /// Adopts what another run has concluded about the file, from the notes in `entry`.
    pub fn read_notes(&self, entry: &Entry) {
        let Some(object) = &self.object else { return };
        if *object.checksum() == Published::Nothing || !self.is_collecting() {
            return;
        }
        let passed = entry.note(PASSED_NOTE).filter(|note| note.len() == 4 * block_count(self.size()));
        let surely_has_checksum =
            matches!(object.checksum(), Published::Checksum(checksum) if checksum.assumption.is_none());
        let has_no_checksum = passed.is_none() && !surely_has_checksum && entry.note(NO_CHECKSUM_NOTE).is_some();

        let mut state = locked(&self.state);
        let State::Collecting(seen) = &*state else { return };
        if let Some(note) = passed {
            let crcs: Vec<_> = note.as_chunks().0.iter().map(|crc| u32::from_le_bytes(*crc)).collect();
            // If this run has handed out other bytes, its own comparison is left to find them wrong.
            if seen.agree_with(&crcs) {
                self.set_passed(&mut state, crcs);
                self.is_noted.store(true, Relaxed);
            }
        } else if has_no_checksum {
            *state = State::NoChecksum;
            self.is_noted.store(true, Relaxed);
        }
    }

    /// Leaves its conclusion in `entry` for later runs, if it has one and the entry lacks it.
    pub fn write_note(&self, entry: &Entry) {
        if self.is_noted.load(Relaxed) {
            return;
        }
        let store_has_none =
            self.must_ask && self.object().is_some_and(|object| *object.checksum() == Published::Nothing);
        let (name, note) = match &*locked(&self.state) {
            State::Passed(crcs) => (PASSED_NOTE, crcs.iter().flat_map(|crc| crc.to_le_bytes()).collect()),
            State::Collecting(_) if !store_has_none => return,
            State::Collecting(_) | State::NoChecksum => (NO_CHECKSUM_NOTE, Vec::new()),
        };
        self.is_noted.store(true, Relaxed);
        // Without the note, the next run checks again.
        let _ = entry.set_note(name, &note);
    }

    /// Writes the note again, to a new `entry` that has replaced the file's old one and has no notes.
    pub fn rewrite_note(&self, entry: &Entry) {
        self.is_noted.store(false, Relaxed);
        self.write_note(entry);
    }
}
