//! What is wanted of a file, block by block, and where each block is to come from. Nothing here does I/O.
//!
//! [`WantedBlocks`] cuts ranges and their destinations at block boundaries. [`CacheState::first_step`] then says, from
//! a snapshot of the cache, whether a block is read, fetched, built from other files, or left alone.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

use mega_cache::{BLOCK_SIZE, CHECKPOINT_EVERY, block_count, block_range, blocks_of};

use super::goal::Recheck;
use super::page_cache::PageCacheReleaser;
use crate::file::{CachedBlocks, SourceFile};
use crate::memory::target::Target;
use crate::memory::upload::GpuUploader;

/// A read of up to this many bytes takes less time than handing it to another thread and back.
pub(crate) const SMALL_READ: u64 = 256 << 10;

/// What one transfer is to do with one file.
pub(crate) struct Plan {
    pub(super) file: Arc<SourceFile>,
    pub(super) wanted: WantedBlocks,
    /// The way to the targets, if they are on a GPU.
    pub(super) uploader: Option<Arc<GpuUploader>>,
    pub(super) page_releaser: Option<Arc<PageCacheReleaser>>,
    /// Whether the cache gets what is fetched, and may evict for it.
    pub(super) fills_cache: bool,
    /// Whether a cached block is read whole even if little of it is wanted.
    pub reads_whole_blocks: bool,
}

impl Plan {
    /// A plan that wants nothing yet.
    pub fn new(file: &Arc<SourceFile>) -> Self {
        Self {
            file: file.clone(),
            wanted: WantedBlocks::default(),
            uploader: None,
            page_releaser: None,
            fills_cache: true,
            reads_whole_blocks: false,
        }
    }

    /// A plan that caches all of `file`.
    pub fn whole(file: &Arc<SourceFile>) -> Self {
        let mut plan = Self::new(file);
        plan.add(0..file.size);
        plan
    }

    /// A plan that fills `targets`, which must be in file order and must not overlap. `uploader` is the way to their
    /// GPU, if they are on one.
    pub fn into_memory(file: &Arc<SourceFile>, targets: Vec<Target>, uploader: Option<Arc<GpuUploader>>) -> Self {
        let mut plan = Self { uploader, ..Self::new(file) };
        for target in targets {
            plan.wanted.add_target(target);
        }
        plan
    }

    /// Adds `range`, to be cached.
    pub fn add(&mut self, range: Range<u64>) {
        self.wanted.add(range);
    }

    /// Adds `range`, to be cached without counting towards progress.
    pub fn add_uncounted(&mut self, range: Range<u64>) {
        self.wanted.add_uncounted(range);
    }

    /// Leaves all that the plan wants so far out of progress and statistics.
    pub fn uncounted(mut self) -> Self {
        for block in self.wanted.blocks.values_mut() {
            block.progress_bytes = 0;
        }
        self
    }

    /// Has `releaser` take the blocks that the plan wants so far out of the page cache, once they have been written or
    /// read from the disk. Blocks that were in the page cache already stay there, since they may be in use.
    pub fn releasing_pages(mut self, releaser: Option<&Arc<PageCacheReleaser>>) -> Self {
        self.page_releaser = releaser.cloned();
        for block in self.wanted.blocks.values_mut() {
            block.releases_pages = true;
        }
        self
    }
}

/// The blocks of one file that are wanted.
#[derive(Default)]
pub(super) struct WantedBlocks {
    pub blocks: BTreeMap<usize, WantedBlock>,
}

/// What is wanted of one block. It is always fetched whole, so that it can be checked.
#[derive(Default)]
pub(super) struct WantedBlock {
    /// The memory that wants parts of it: in file order, without overlaps. Empty if only the cache wants it.
    pub targets: Vec<Target>,
    /// How many of its bytes count towards progress.
    pub progress_bytes: u64,
    /// Whether it goes to the plan's [`PageCacheReleaser`], if there is one.
    pub releases_pages: bool,
    /// Whether one of `targets` is part of a range that is not small.
    has_large_target: bool,
}

impl WantedBlock {
    /// Whether it is much cheaper to read and check its targets one by one than all its `len` bytes.
    pub fn is_sparse(&self, len: u64) -> bool {
        let cost: usize = self.targets.iter().map(|target| target.window.len() + 2 * CHECKPOINT_EVERY).sum();
        !self.has_large_target && cost > 0 && cost as u64 <= len / 8
    }
}

impl WantedBlocks {
    /// Adds the bytes that `target` wants, and gives each of their blocks its part of the target.
    fn add_target(&mut self, target: Target) {
        let Target { offset, mut window } = target;
        let is_large = window.len() as u64 > SMALL_READ;
        for (block, part) in split_at_blocks(offset..offset + window.len() as u64) {
            let len = part.end - part.start;
            let wanted = self.blocks.entry(block).or_default();
            wanted.targets.push(Target { offset: part.start, window: window.take(len as usize) });
            wanted.progress_bytes += len;
            wanted.has_large_target |= is_large;
        }
    }

    fn add(&mut self, range: Range<u64>) {
        for (block, part) in split_at_blocks(range) {
            self.blocks.entry(block).or_default().progress_bytes += part.end - part.start;
        }
    }

    fn add_uncounted(&mut self, range: Range<u64>) {
        for block in blocks_of(&range) {
            self.blocks.entry(block).or_default();
        }
    }

    pub fn is_empty(&self) -> bool {
        self.blocks.is_empty()
    }

    /// How many bytes count towards progress.
    pub fn progress_bytes(&self) -> u64 {
        self.blocks.values().map(|block| block.progress_bytes).sum()
    }

    /// Those that the cache lacks, in order.
    pub fn missing(&self, cached: &CachedBlocks) -> impl Iterator<Item = usize> {
        self.blocks.keys().copied().filter(|block| !cached.contains(*block))
    }

    /// Whether these and the `cached` blocks together are all of a file of `size` bytes.
    pub fn complete_file(&self, size: u64, cached: &CachedBlocks) -> bool {
        (0..block_count(size)).all(|block| self.blocks.contains_key(&block) || cached.contains(block))
    }
}

/// Each block that `range` touches, with the part of the range that lies in it.
pub(super) fn split_at_blocks(range: Range<u64>) -> impl Iterator<Item = (usize, Range<u64>)> {
    blocks_of(&range).map(move |block| {
        let start = range.start.max(block as u64 * BLOCK_SIZE);
        (block, start..block_range(range.end, block).end)
    })
}

/// What is known about the wanted blocks of a file when a transfer starts. Each list of blocks is in ascending order.
#[derive(Default)]
pub(super) struct CacheState {
    /// The blocks that are not on local disk.
    pub missing: Vec<usize>,
    /// The missing blocks whose chunks are all in other entries of the cache.
    pub buildable: Vec<usize>,
    /// The blocks that this process has written or checked since it opened the entry.
    pub checked: Vec<usize>,
    /// Whether the entry is sealed, and can be trusted on its size and time.
    pub is_sealed: bool,
    /// The blocks that the file's verifier has to see, whatever else is known about them.
    pub needed_by_verifier: Vec<usize>,
}

/// The first thing to be done for a block. If it fails, the block is fetched.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Step {
    /// Nothing: no target wants it, and the copy on disk is trusted.
    Skip,
    /// Read it from local disk, and check it.
    Read,
    /// Build it from chunks that other entries have.
    Build,
    /// Request it from the store.
    Fetch,
}

impl CacheState {
    /// Decides what is done for `block`. `has_targets` says whether memory wants some of its bytes.
    pub fn first_step(&self, block: usize, has_targets: bool, recheck: Recheck) -> Step {
        let is_in = |blocks: &[usize]| blocks.binary_search(&block).is_ok();
        if is_in(&self.missing) {
            return if is_in(&self.buildable) { Step::Build } else { Step::Fetch };
        }
        let is_trusted = match recheck {
            Recheck::Unsealed => self.is_sealed || is_in(&self.checked),
            Recheck::Unseen => is_in(&self.checked),
            Recheck::All => false,
        };
        if has_targets || !is_trusted || is_in(&self.needed_by_verifier) { Step::Read } else { Step::Skip }
    }
}

#[cfg(test)]
mod tests {
    use mega_cache::Fill;

    use super::*;
    use crate::memory::host::Buffer;
    use crate::memory::region::Memory;
    use crate::memory::window::PendingMemory;

    const RECHECKS: [Recheck; 3] = [Recheck::Unsealed, Recheck::Unseen, Recheck::All];

    fn progress_by_block(wanted: &WantedBlocks) -> Vec<(usize, u64)> {
        wanted.blocks.iter().map(|(number, block)| (*number, block.progress_bytes)).collect()
    }

    /// The cache of a file of whole blocks, given how many bytes it has of each.
    fn cache_with(lengths: &[u64]) -> CachedBlocks {
        let fills = lengths.iter().map(|len| Fill { len: *len as u32, crc: 0 }).collect();
        CachedBlocks::new(lengths.len() as u64 * BLOCK_SIZE, fills)
    }

    #[test]
    fn a_range_is_cut_at_block_boundaries() {
        let mut wanted = WantedBlocks::default();
        wanted.add(BLOCK_SIZE - 1..2 * BLOCK_SIZE + 5);
        wanted.add(4 * BLOCK_SIZE..5 * BLOCK_SIZE);
        assert_eq!(progress_by_block(&wanted), [(0, 1), (1, BLOCK_SIZE), (2, 5), (4, BLOCK_SIZE)]);
    }

    #[test]
    fn an_empty_range_wants_no_block() {
        let mut wanted = WantedBlocks::default();
        wanted.add(7..7);
        wanted.add(Range { start: 4096, end: 100 });
        wanted.add_uncounted(7..7);
        assert!(wanted.is_empty());
    }

    #[test]
    fn an_uncounted_range_adds_blocks_but_no_progress() {
        let mut wanted = WantedBlocks::default();
        wanted.add(10..20);
        wanted.add_uncounted(0..BLOCK_SIZE + 1);
        assert_eq!(progress_by_block(&wanted), [(0, 10), (1, 0)]);
    }

    #[test]
    fn each_byte_of_each_target_belongs_to_the_block_that_holds_it() {
        let mut random = fastrand::Rng::with_seed(4);
        for _ in 0..50 {
            let mut wanted = WantedBlocks::default();
            // The address in memory that each range of the file must go to.
            let mut expected = Vec::new();
            let mut end = 0;
            for _ in 0..random.usize(1..8) {
                let offset = end + [0, 1, random.u64(..2 * BLOCK_SIZE)][random.usize(..3)];
                end = offset + [1, BLOCK_SIZE, random.u64(1..3 * BLOCK_SIZE)][random.usize(..3)];
                let window = PendingMemory::new(Memory::Host(Buffer::with_len(end - offset).unwrap())).window();
                expected.push((offset..end, window.host_addresses().unwrap().start));
                wanted.add_target(Target { offset, window });
            }

            let mut planned_end = 0;
            for (number, block) in &wanted.blocks {
                let bounds = block_range(end, *number);
                for target in &block.targets {
                    assert!(planned_end.max(bounds.start) <= target.offset && target.end() <= bounds.end);
                    let (range, address) = expected.iter().find(|(range, _)| range.contains(&target.offset)).unwrap();
                    let planned_address = target.window.host_addresses().unwrap().start;
                    assert_eq!(planned_address, address + (target.offset - range.start) as usize);
                    planned_end = target.end();
                }
                let target_bytes: usize = block.targets.iter().map(|target| target.window.len()).sum();
                assert_eq!(block.progress_bytes, target_bytes as u64);
            }
            assert_eq!(wanted.progress_bytes(), expected.iter().map(|(range, _)| range.end - range.start).sum::<u64>());
        }
    }

    #[test]
    fn a_block_that_is_only_begun_is_missing() {
        let mut wanted = WantedBlocks::default();
        wanted.add(0..3 * BLOCK_SIZE);
        let cached = cache_with(&[BLOCK_SIZE, BLOCK_SIZE - 1, 0, 0]);
        assert_eq!(Vec::from_iter(wanted.missing(&cached)), [1, 2]);
    }

    #[test]
    fn wanted_and_cached_blocks_complete_a_file_together() {
        let mut wanted = WantedBlocks::default();
        wanted.add(BLOCK_SIZE..BLOCK_SIZE + 1);
        assert!(wanted.complete_file(3 * BLOCK_SIZE, &cache_with(&[BLOCK_SIZE, 0, BLOCK_SIZE])));
        assert!(!wanted.complete_file(3 * BLOCK_SIZE, &cache_with(&[BLOCK_SIZE, 0, 1])));
    }

    #[test]
    fn a_missing_block_is_built_if_it_can_be_and_fetched_if_not() {
        let state = CacheState { missing: vec![0, 1], buildable: vec![1], is_sealed: true, ..CacheState::default() };
        for recheck in RECHECKS {
            for has_targets in [false, true] {
                assert_eq!(state.first_step(0, has_targets, recheck), Step::Fetch);
                assert_eq!(state.first_step(1, has_targets, recheck), Step::Build);
            }
        }
    }

    #[test]
    fn the_recheck_decides_which_blocks_on_disk_are_trusted() {
        let steps = |state: CacheState| RECHECKS.map(|recheck| state.first_step(0, false, recheck));
        assert_eq!(steps(CacheState::default()), [Step::Read; 3]);
        assert_eq!(steps(CacheState { is_sealed: true, ..Default::default() }), [Step::Skip, Step::Read, Step::Read]);
        assert_eq!(steps(CacheState { checked: vec![0], ..Default::default() }), [Step::Skip, Step::Skip, Step::Read]);
    }

    #[test]
    fn a_trusted_block_is_read_if_a_target_or_the_verifier_needs_it() {
        let state =
            CacheState { checked: vec![0, 1], is_sealed: true, needed_by_verifier: vec![1], ..Default::default() };
        for recheck in RECHECKS {
            assert_eq!(state.first_step(0, true, recheck), Step::Read);
            assert_eq!(state.first_step(1, false, recheck), Step::Read);
        }
    }
}
