//! Whether the bytes that a read returns were compared with a checksum that their source publishes.
//!
//! A manifest has a hash for each block, so a block passes or fails as it arrives. A store or the hub has one checksum
//! for a whole file, whose blocks may come in any order, over several reads, and partly from other processes. For such a
//! file the [`Verifier`] keeps two things of each block that it is shown:
//!
//! - its CRC-32C, which every later read of the block must have too. So whatever is concluded of the file holds for
//!   all bytes that were handed out, and goes on holding for the cache's copy;
//! - its share of the store's checksum, if that is a CRC. Hashes are computed [in order](in_order) instead.
//!
//! Once it has seen every block, it [concludes](conclude). The CRC-32Cs of a file that has passed go into a note in the
//! cache, so that later runs neither ask the store nor compute its checksum.

pub(super) mod conclude;
mod crc;
mod hasher;
pub(super) mod in_order;

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex, OnceLock};

use mega_cache::{Entry, block_count, block_range};
use mega_remote::{Checksum, Object, Published, Version};
use serde::Serialize;

pub(super) use self::hasher::BlockHasher;
pub(crate) use self::hasher::FileHasher;
use self::hasher::{BlockSum, blocks_match, works_by_block};
use crate::base::runtime::locked;

/// The note with the CRC-32C of each block of a file that has matched its checksum.
const PASSED: &str = "verified";
/// The empty note of a file whose store has been asked, and has no checksum of it.
const NO_CHECKSUM: &str = "unchecked";

/// Whose checksums the bytes of a file were compared with. It serialises, and displays, in lower case.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum CheckedBy {
    /// The hashes in the manifest beside it.
    Manifest,
    /// The hub's hash of it.
    Hub,
    /// The checksum that its store keeps of it.
    Store,
    /// Its own checksums, as a MEGA or ZIP file has.
    File,
    /// Nobody's, for at least some of the bytes.
    None,
}

impl std::fmt::Display for CheckedBy {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.serialize(f)
    }
}

/// What a read knows of the bytes that it is about to return from one file.
pub(crate) struct Evidence {
    /// They all went through a transfer, or the file has just been read whole by one. Mapped pages and DMA do not.
    pub were_seen: bool,
    /// They have all passed the file's own checksums.
    pub passed_own_checksums: bool,
}

/// What can be said of those bytes.
#[derive(Clone)]
pub(crate) enum Verdict {
    Final(CheckedBy),
    /// They are unchecked for now. This is set if later reads complete the file, and it passes.
    Pending(Arc<OnceLock<CheckedBy>>),
}

impl Verdict {
    pub fn so_far(&self) -> CheckedBy {
        match self {
            Self::Final(by) => *by,
            Self::Pending(outcome) => outcome.get().copied().unwrap_or(CheckedBy::None),
        }
    }

    /// The verdict on the bytes of two reads together.
    pub fn and(self, later: Self) -> Self {
        match (&self, &later) {
            _ if later.so_far() != CheckedBy::None => self,
            _ if self.so_far() != CheckedBy::None => later,
            (Self::Pending(ours), Self::Pending(theirs)) if Arc::ptr_eq(ours, theirs) => self,
            _ => Self::Final(CheckedBy::None),
        }
    }
}

/// What has been checked of one file.
#[derive(Default)]
pub(crate) struct Verifier {
    has_manifest: bool,
    /// The object whose checksum counts. `None` for a local file, and for one that a manifest lists.
    object: Option<Arc<Object>>,
    /// Whether finding out that there is no checksum takes a request, which a note spares the next run.
    must_ask: bool,
    is_wanted_whole: AtomicBool,
    state: Mutex<State>,
    /// Whether the cache's entry has the note for `state`.
    is_noted: AtomicBool,
    outcome: Arc<OnceLock<CheckedBy>>,
    /// Held while concluding, which may read the file again.
    concluding: tokio::sync::Mutex<()>,
}

enum State {
    /// The blocks seen so far, and whether the file matches, if it has been hashed in order.
    Open {
        blocks: BTreeMap<usize, Seen>,
        matches: Option<bool>,
    },
    /// With each block's CRC-32C.
    Passed(Vec<u32>),
    NoChecksum,
}

struct Seen {
    crc: u32,
    sum: Option<BlockSum>,
}

impl Default for State {
    fn default() -> Self {
        Self::Open { blocks: BTreeMap::new(), matches: None }
    }
}

impl Verifier {
    /// For a file whose every block is checked against a manifest before it is handed out or cached.
    pub(super) fn by_manifest() -> Self {
        Self { has_manifest: true, ..Self::default() }
    }

    /// For a file that is to match the checksum of its store or the hub, if there is one.
    pub(super) fn by_store(object: &Arc<Object>) -> Self {
        Self { must_ask: *object.checksum() == Published::OnRequest, object: Some(object.clone()), ..Self::default() }
    }

    /// The only place where bytes come to be called verified.
    pub fn verdict(&self, evidence: Evidence) -> Verdict {
        match self.outcome.get() {
            _ if evidence.were_seen && self.has_manifest => Verdict::Final(CheckedBy::Manifest),
            Some(by) if evidence.were_seen => Verdict::Final(*by),
            _ if evidence.passed_own_checksums => Verdict::Final(CheckedBy::File),
            _ if evidence.were_seen => Verdict::Pending(self.outcome.clone()),
            _ => Verdict::Final(CheckedBy::None),
        }
    }

    pub fn has_passed(&self) -> bool {
        self.outcome.get().is_some()
    }

    /// Whether the file has a checksum, or may have one, that it has yet to be compared with.
    pub fn is_due(&self) -> bool {
        let may_have_one =
            |object: &Arc<Object>| matches!(object.checksum(), Published::OnRequest | Published::Checksum(_));
        self.object.as_ref().is_some_and(may_have_one) && matches!(*locked(&self.state), State::Open { .. })
    }

    /// Says that all of the file will be read, though perhaps in several transfers, so its checksum is needed at once.
    pub fn expect_whole(&self) {
        self.is_wanted_whole.store(true, Relaxed);
    }

    /// The checksum that is due, and the file's size, if the store has told it.
    fn due_checksum(&self) -> Option<(&Checksum, u64)> {
        let object = self.object.as_ref().filter(|_| self.is_due())?;
        if let Published::Checksum(checksum) = object.checksum() { Some((checksum, object.info().size)) } else { None }
    }

    /// Whether the checksum that is due is a hash, which needs the blocks in order.
    pub(super) fn needs_order(&self) -> bool {
        self.due_checksum().is_some_and(|(checksum, size)| !works_by_block(checksum, size))
    }

    /// Whether it wants to [see](Self::admit) the blocks that are read.
    pub(super) fn wants_blocks(&self) -> bool {
        self.has_passed() || self.is_due()
    }

    /// What to give the bytes of `block` to, as they go by.
    pub(super) fn block_hasher(&self, block: usize) -> Option<BlockHasher> {
        let (checksum, size) = self.due_checksum()?;
        BlockHasher::new(checksum, size, block)
    }

    /// Takes note of a block that has been read, with its CRC-32C. False if it is not what was read or has passed before.
    pub(super) fn admit(&self, block: usize, crc: u32, hasher: Option<BlockHasher>) -> bool {
        if !self.wants_blocks() {
            return true;
        }
        let sum = hasher.map(|hasher| hasher.finish(crc));
        match &mut *locked(&self.state) {
            State::Open { blocks, .. } => {
                let seen = blocks.entry(block).or_insert(Seen { crc, sum: None });
                if seen.crc == crc && sum.is_some() {
                    seen.sum = sum;
                }
                seen.crc == crc
            }
            State::Passed(crcs) => crcs[block] == crc,
            State::NoChecksum => true,
        }
    }

    fn has_seen(&self, block: usize) -> bool {
        matches!(&*locked(&self.state), State::Open { blocks, .. } if blocks.contains_key(&block))
    }

    fn has_seen_any(&self) -> bool {
        matches!(&*locked(&self.state), State::Open { blocks, .. } if !blocks.is_empty())
    }

    /// Whether the checksum that is due is computed block by block, and lacks this one.
    pub(super) fn lacks_sum(&self, block: usize) -> bool {
        let is_by_block = self.due_checksum().is_some_and(|(checksum, size)| works_by_block(checksum, size));
        is_by_block
            && matches!(&*locked(&self.state), State::Open { blocks, .. } if blocks.get(&block).is_none_or(|seen| seen.sum.is_none()))
    }

    /// The blocks of `entry` that are not the ones that passed, as after a repair by a process that could not check it.
    pub(super) fn contradicted_blocks(&self, entry: &Entry) -> Vec<usize> {
        let Some(object) = self.object.as_ref().filter(|_| self.has_passed()) else { return Vec::new() };
        let fills = entry.fills();
        let State::Passed(crcs) = &*locked(&self.state) else { return Vec::new() };
        let is_whole = |block: &usize| fills[*block].covers(&block_range(object.info().size, *block));
        (0..fills.len()).filter(is_whole).filter(|block| fills[*block].crc != crcs[*block]).collect()
    }

    /// Records the result of hashing in order the blocks that were admitted.
    fn note_hashed(&self, is_match: bool) {
        if let State::Open { matches, .. } = &mut *locked(&self.state) {
            *matches = Some(is_match);
        }
    }

    /// Whether the blocks that were admitted match the checksum that is due. `None` if that cannot be told yet.
    fn compare(&self) -> Option<bool> {
        let (checksum, size) = self.due_checksum()?;
        let State::Open { blocks, matches } = &*locked(&self.state) else { return None };
        let sums: Vec<_> = blocks.values().filter_map(|seen| seen.sum.as_ref()).collect();
        let has_all_sums = works_by_block(checksum, size) && sums.len() == block_count(size);
        matches.or_else(|| has_all_sums.then(|| blocks_match(checksum, size, &sums)))
    }

    /// Records that the blocks that were admitted, which are all, have matched.
    fn pass(&self) {
        let mut state = locked(&self.state);
        if let State::Open { blocks, .. } = &*state {
            let crcs = blocks.values().map(|seen| seen.crc).collect();
            self.set_passed(&mut state, crcs);
        }
    }

    fn set_passed(&self, state: &mut State, crcs: Vec<u32>) {
        *state = State::Passed(crcs);
        let is_hub = self.object.as_ref().is_some_and(|object| matches!(object.info().version, Version::Commit { .. }));
        self.outcome.get_or_init(|| if is_hub { CheckedBy::Hub } else { CheckedBy::Store });
    }

    /// Records that what looked like a checksum is none.
    fn give_up(&self) {
        *locked(&self.state) = State::NoChecksum;
    }

    /// Takes over what another run has concluded of the file in `entry`.
    pub(super) fn read_notes(&self, entry: &Entry) {
        let Some(object) = &self.object else { return };
        if *object.checksum() == Published::Nothing || !matches!(*locked(&self.state), State::Open { .. }) {
            return;
        }
        let passed = entry.note(PASSED).filter(|note| note.len() == 4 * block_count(object.info().size));
        let is_certain = matches!(object.checksum(), Published::Checksum(checksum) if checksum.assumption.is_none());
        let has_none = passed.is_none() && !is_certain && entry.note(NO_CHECKSUM).is_some();

        let mut state = locked(&self.state);
        let State::Open { blocks, .. } = &*state else { return };
        if let Some(note) = passed {
            let crcs: Vec<_> = note.as_chunks().0.iter().map(|crc| u32::from_le_bytes(*crc)).collect();
            // If this run has handed out other bytes, its own comparison is left to find them wrong.
            if blocks.iter().all(|(block, seen)| crcs[*block] == seen.crc) {
                self.set_passed(&mut state, crcs);
                self.is_noted.store(true, Relaxed);
            }
        } else if has_none {
            *state = State::NoChecksum;
            self.is_noted.store(true, Relaxed);
        }
    }

    /// Leaves what it has concluded for later runs, unless `entry` has that already.
    pub(super) fn write_note(&self, entry: &Entry) {
        if self.is_noted.load(Relaxed) {
            return;
        }
        let was_told_none =
            self.must_ask && self.object.as_ref().is_some_and(|it| *it.checksum() == Published::Nothing);
        let (name, note) = match &*locked(&self.state) {
            State::Passed(crcs) => (PASSED, crcs.iter().flat_map(|crc| crc.to_le_bytes()).collect()),
            State::Open { .. } if !was_told_none => return,
            State::Open { .. } | State::NoChecksum => (NO_CHECKSUM, Vec::new()),
        };
        self.is_noted.store(true, Relaxed);
        // Without it, the next run checks again.
        let _ = entry.set_note(name, &note);
    }

    /// Call this when the file has moved to a new entry, which has no notes.
    pub(super) fn move_note(&self, entry: &Entry) {
        self.is_noted.store(false, Relaxed);
        self.write_note(entry);
    }
}
