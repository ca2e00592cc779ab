//! The jobs whose blocks have to be fetched, and how they are grouped into requests.
//!
//! A block is claimed in the cache before it is requested, so processes that share a cache fetch it only once. A block
//! that another process has claimed is *busy*. Its job waits here until that process has finished it, has died, or has
//! made no progress for too long.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use mega_cache::{BLOCK_SIZE, Claim, block_count};

use super::request::RangeRequest;
use super::route::{PackPolicy, Route};
use crate::Result;
use crate::context::Context;
use crate::file::encoded::batch_size;
use crate::file::{OpenEntry, SourceFile};
use crate::transfer::disk::DiskQueue;
use crate::transfer::goal::Goal;
use crate::transfer::job::{Job, MAX_CACHE_FAILURES};
use crate::transfer::seal::lock_deadline;

/// How often to try to claim busy blocks, in case their process has died. This costs several system calls a block.
const RECLAIM_INTERVAL: Duration = Duration::from_millis(250);

/// The most blocks that one request builds from patches. It has them to itself, on one core.
const MAX_PATCHED_BLOCKS: usize = 16;

/// The jobs of a transfer that wait for the network, file by file.
pub(crate) struct FetchQueue {
    goal: Goal,
    /// Where a job goes when its block turns out to be in the cache.
    disk_queue: DiskQueue,
    files: Vec<FileQueue>,
    /// The file whose turn is next. Files take turns, because writes to one file wait for each other, and stores limit
    /// the rate of one object.
    turn: usize,
    /// The totals of all files' `missing` and `busy` jobs.
    missing_count: usize,
    busy_count: usize,
    last_reclaim: Instant,
    packs: PackPolicy,
    /// How many requests are applying patches. Each holds a batch of them in memory.
    patching: usize,
}

/// The waiting jobs of one file.
struct FileQueue {
    file: Arc<SourceFile>,
    /// By block.
    missing: BTreeMap<usize, Job>,
    busy: Vec<Job>,
    /// Whether the cache has room for what is fetched.
    may_cache: bool,
    requests_in_flight: usize,
    has_sent_request: bool,
    /// How many bytes the entry had at the last poll, and since when it has had that many.
    last_progress: Option<(u64, Instant)>,
}

/// Jobs whose blocks are claimed by a process that has stopped.
pub(crate) struct StalledBlocks {
    pub file: Arc<SourceFile>,
    pub entry: Arc<OpenEntry>,
    pub jobs: Vec<Job>,
}

impl FetchQueue {
    pub fn new(goal: Goal, disk_queue: DiskQueue) -> Self {
        Self {
            goal,
            disk_queue,
            files: Vec::new(),
            turn: 0,
            missing_count: 0,
            busy_count: 0,
            last_reclaim: Instant::now(),
            packs: PackPolicy::new(Instant::now(), mega_remote::busy_time()),
            patching: 0,
        }
    }

    /// Adds a file with no jobs yet, and returns the `file_index` for its jobs.
    pub fn add_file(&mut self, file: &Arc<SourceFile>, may_cache: bool) -> usize {
        self.files.push(FileQueue {
            file: file.clone(),
            missing: BTreeMap::new(),
            busy: Vec::new(),
            may_cache,
            requests_in_flight: 0,
            has_sent_request: false,
            last_progress: None,
        });
        self.files.len() - 1
    }

    /// Adds a job whose block is to be fetched.
    pub fn push(&mut self, job: Job) {
        self.missing_count += 1;
        self.files[job.file_index].missing.insert(job.block, job);
    }

    pub fn push_all(&mut self, jobs: Vec<Job>) {
        for job in jobs {
            self.push(job);
        }
    }

    /// All files of the transfer, in the order they were added.
    pub fn files(&self) -> impl Iterator<Item = &Arc<SourceFile>> {
        self.files.iter().map(|queue| &queue.file)
    }

    pub fn files_with_missing_blocks(&self) -> impl Iterator<Item = &Arc<SourceFile>> {
        self.files.iter().filter(|queue| !queue.missing.is_empty()).map(|queue| &queue.file)
    }

    /// How many blocks wait to be requested.
    pub fn missing_count(&self) -> usize {
        self.missing_count
    }

    /// Whether any job waits for another process.
    pub fn has_busy_blocks(&self) -> bool {
        self.busy_count > 0
    }

    /// The index of the next file that has something to request.
    pub fn next_file(&self) -> Option<usize> {
        if self.missing_count == 0 {
            return None;
        }
        let is_ready = |queue: &FileQueue| {
            let Some((_, first)) = queue.missing.first_key_value() else { return false };
            let is_patched = matches!(Route::next(first, false), Some((Route::Patches(_), _)));
            let has_room = !is_patched || self.patching < max_patching(&queue.file.context);
            has_room && (queue.requests_in_flight == 0 || !queue.file.needs_one_stream())
        };
        let count = self.files.len();
        (self.turn..self.turn + count).map(|index| index % count).find(|index| is_ready(&self.files[*index]))
    }

    /// Claims a run of up to `max_blocks` consecutive missing blocks of a file, and makes the request for them. A file
    /// that needs one stream gets one request for all its missing blocks. `None` if other processes have or are
    /// fetching them all.
    pub fn next_request(&mut self, file_index: usize, max_blocks: usize) -> Result<Option<RangeRequest>> {
        self.turn = file_index + 1;
        let file = self.files[file_index].file.clone();
        let mut entry = None;
        if file.uses_cache() && self.files[file_index].may_cache {
            entry = self.goal.tolerate(&file.context, file.create_entry())?;
        }
        let one_stream = file.needs_one_stream();
        if one_stream && entry.is_some() && !self.files[file_index].has_sent_request {
            self.add_rest_of_file(file_index);
        }

        let queue = &mut self.files[file_index];
        let Some((_, first)) = queue.missing.first_key_value() else { return Ok(None) };
        let same_history = first.routes_tried;
        let is_pack_worthwhile = self.packs.is_worthwhile(Instant::now(), mega_remote::busy_time());
        let Some((route, routes_tried)) = Route::next(first, is_pack_worthwhile) else {
            return Err(file.patch_only().expect("any other file has a route").cannot_be_built());
        };
        let max_blocks = patched_blocks(&file, route).unwrap_or(max_blocks);
        let mut request = RangeRequest::new(&file, self.goal, route, one_stream);
        while let Some(next) = queue.missing.first_entry() {
            let block = *next.key();
            let follows = if one_stream { None } else { request.last_block() };
            let is_alike = one_stream || file.encoded().is_none() || next.get().routes_tried == same_history;
            if follows.is_some_and(|last| last + 1 != block || request.block_count() >= max_blocks || !is_alike) {
                break;
            }
            let mut claim = None;
            if let Some(entry) = &entry
                && next.get().cache_failures < MAX_CACHE_FAILURES
            {
                claim = self.goal.tolerate(&file.context, entry.claim(block))?;
            }
            // A block that an earlier run has begun must start a request, or its start would be fetched twice.
            if follows.is_some() && matches!(&claim, Some(Claim::Won(writer)) if writer.written() > 0) {
                break;
            }
            let job = next.remove();
            self.missing_count -= 1;
            match claim {
                None => request.push(Job { routes_tried, ..job }, None),
                Some(Claim::Won(writer)) => request.push(Job { routes_tried, ..job }, Some(writer)),
                Some(Claim::Present) => self.disk_queue.push_back(job),
                Some(Claim::Busy) => {
                    queue.busy.push(job);
                    self.busy_count += 1;
                }
            }
        }
        if request.block_count() == 0 {
            return Ok(None);
        }
        match route {
            Route::File => {}
            Route::Pack => self.packs.note_request(request.block_count()),
            Route::Patches(_) => self.patching += 1,
        }
        queue.requests_in_flight += 1;
        queue.has_sent_request = true;
        file.request_count.fetch_add(1, Relaxed);
        Ok(Some(request))
    }

    /// Records that a request from [`next_request`](Self::next_request) has ended.
    pub fn request_ended(&mut self, file_index: usize, route: Route) {
        self.files[file_index].requests_in_flight -= 1;
        if matches!(route, Route::Patches(_)) {
            self.patching -= 1;
        }
    }

    /// Adds a job for every block of a file that is neither cached nor queued. When each request has to start at the
    /// file's first byte, the first one may as well cache it all.
    fn add_rest_of_file(&mut self, file_index: usize) {
        let queue = &self.files[file_index];
        if !queue.busy.is_empty() {
            return;
        }
        let file = queue.file.clone();
        let cached = file.cached_blocks();
        let page_releaser = queue.missing.values().find_map(|job| job.page_releaser.clone());
        for block in 0..block_count(file.size) {
            if !cached.contains(block) && !self.files[file_index].missing.contains_key(&block) {
                self.push(Job { page_releaser: page_releaser.clone(), ..Job::new(&file, file_index, block) });
            }
        }
    }

    /// Sends the jobs whose blocks another process has finished to the disk queue, and now and then has the others
    /// claim their blocks again. Returns the jobs of each file whose entry has not grown for too long.
    pub fn poll_busy_blocks(&mut self) -> Vec<StalledBlocks> {
        let reclaim = self.last_reclaim.elapsed() >= RECLAIM_INTERVAL;
        if reclaim {
            self.last_reclaim = Instant::now();
        }
        (0..self.files.len()).filter_map(|file_index| self.poll_file(file_index, reclaim)).collect()
    }

    fn poll_file(&mut self, file_index: usize, reclaim: bool) -> Option<StalledBlocks> {
        let queue = &mut self.files[file_index];
        if queue.busy.is_empty() {
            return None;
        }
        let mut jobs = std::mem::take(&mut queue.busy);
        self.busy_count -= jobs.len();
        let Some(open) = queue.file.open_entry() else {
            self.push_all(jobs);
            return None;
        };

        let fills = open.entry.fills();
        self.disk_queue.extend(jobs.extract_if(.., |job| fills[job.block].covers(&job.range())));
        let filled = fills.iter().map(|fill| u64::from(fill.len)).sum();
        queue.last_progress.take_if(|(filled_before, _)| *filled_before != filled);
        let (_, unchanged_since) = *queue.last_progress.get_or_insert((filled, Instant::now()));
        if !jobs.is_empty() && unchanged_since.elapsed() > lock_deadline(&queue.file.context) {
            queue.last_progress = None;
            return Some(StalledBlocks { file: queue.file.clone(), entry: open, jobs });
        }
        if reclaim {
            self.push_all(jobs);
        } else {
            self.busy_count += jobs.len();
            queue.busy = jobs;
        }
        None
    }
}

/// How many requests may apply patches at once, within half of the memory budget.
fn max_patching(context: &Context) -> usize {
    (context.budget / 2 / (batch_size(context) + 2 * BLOCK_SIZE)).max(1) as usize
}

/// How many blocks of `file` a request takes on `route`, if that applies patches: about as many as make one batch.
fn patched_blocks(file: &SourceFile, route: Route) -> Option<usize> {
    let Route::Patches(start) = route else { return None };
    let bytes_for_a_block = file.encoded()?.cost(start)? * BLOCK_SIZE as f64;
    Some(((batch_size(&file.context) as f64 / bytes_for_a_block) as usize).clamp(1, MAX_PATCHED_BLOCKS))
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;
    use std::ops::Range;

    use mega_cache::Writer;
    use mega_remote::Version;

    use super::*;
    use crate::file::testing::Fixture;

    fn queue_of(files: &[(&Arc<SourceFile>, &[usize])]) -> FetchQueue {
        let mut queue = FetchQueue::new(Goal::Memory, DiskQueue::default());
        for (file, blocks) in files {
            let file_index = queue.add_file(file, true);
            queue.push_all(blocks.iter().map(|block| Job::new(file, file_index, *block)).collect());
        }
        queue
    }

    /// The file and the blocks of each request, until none can be made.
    fn requests(queue: &mut FetchQueue, max_blocks: usize) -> Vec<(usize, Range<usize>)> {
        let mut made = Vec::new();
        while let Some(file_index) = queue.next_file() {
            if let Some(request) = queue.next_request(file_index, max_blocks).unwrap() {
                let end = request.last_block().unwrap() + 1;
                made.push((file_index, end - request.block_count()..end));
            }
        }
        made
    }

    /// Claims `block` as another process would.
    fn claim(file: &SourceFile, block: usize) -> Box<Writer> {
        let Claim::Won(writer) = file.create_entry().unwrap().claim(block).unwrap() else { panic!("it is taken") };
        writer
    }

    #[test]
    fn every_missing_block_is_requested_once_in_the_fewest_runs() {
        let fixture = Fixture::new();
        let file = fixture.absent("a", 40 * BLOCK_SIZE);
        let mut random = fastrand::Rng::with_seed(5);
        for _ in 0..20 {
            let blocks: BTreeSet<_> = (0..random.usize(1..60)).map(|_| random.usize(..40)).collect();
            let blocks = Vec::from_iter(blocks);
            let max_blocks = random.usize(1..9);
            let made = requests(&mut queue_of(&[(&file, &blocks)]), max_blocks);

            let runs = blocks.chunk_by(|a, b| a + 1 == *b).flat_map(|run| run.chunks(max_blocks));
            assert_eq!(made, Vec::from_iter(runs.map(|run| (0, run[0]..run[0] + run.len()))));
        }
    }

    #[test]
    fn files_take_turns() {
        let fixture = Fixture::new();
        let [a, b, c] = ["a", "b", "c"].map(|name| fixture.absent(name, 4 * BLOCK_SIZE));
        let mut queue = queue_of(&[(&a, &[0, 1, 2]), (&b, &[]), (&c, &[0, 1])]);
        assert_eq!(requests(&mut queue, 1), [(0, 0..1), (2, 0..1), (0, 1..2), (2, 1..2), (0, 2..3)]);
    }

    #[test]
    fn a_block_that_was_begun_starts_its_own_request() {
        let fixture = Fixture::new();
        let file = fixture.absent("a", 4 * BLOCK_SIZE);
        claim(&file, 2).append(&[1; 100]).unwrap();
        assert_eq!(requests(&mut queue_of(&[(&file, &[0, 1, 2, 3])]), 8), [(0, 0..2), (0, 2..4)]);
    }

    #[test]
    fn a_block_that_another_process_is_fetching_is_waited_for_and_then_read() {
        let fixture = Fixture::new();
        let file = fixture.absent("a", BLOCK_SIZE + 10);
        let mut other = claim(&file, 1);
        let mut queue = queue_of(&[(&file, &[0, 1])]);
        assert_eq!(requests(&mut queue, 8), [(0, 0..1)]);
        assert!(queue.has_busy_blocks() && queue.disk_queue.is_empty());

        other.append(&[1; 10]).unwrap();
        assert!(queue.poll_busy_blocks().is_empty());
        assert!(!queue.has_busy_blocks());
        assert_eq!(queue.disk_queue.pop_front().map(|job| job.block), Some(1));
    }

    #[test]
    fn the_block_of_a_process_that_has_died_is_claimed_again() {
        let fixture = Fixture::new();
        let file = fixture.absent("a", 10);
        let other = claim(&file, 0);
        let mut queue = queue_of(&[(&file, &[0])]);
        assert_eq!(requests(&mut queue, 8), []);

        drop(other);
        queue.last_reclaim -= RECLAIM_INTERVAL;
        assert!(queue.poll_busy_blocks().is_empty());
        assert_eq!(requests(&mut queue, 8), [(0, 0..1)]);
    }

    #[test]
    fn the_block_of_a_process_that_makes_no_progress_is_reported_as_stalled() {
        let fixture = Fixture::new();
        let file = fixture.absent("a", 10);
        let _other = claim(&file, 0);
        let mut queue = queue_of(&[(&file, &[0])]);
        assert_eq!(requests(&mut queue, 8), []);

        queue.files[0].last_progress = Some((0, Instant::now() - 2 * lock_deadline(&file.context)));
        let stalled = queue.poll_busy_blocks();
        assert_eq!(Vec::from_iter(stalled.iter().map(|stalled| stalled.jobs.len())), [1]);
        assert!(!queue.has_busy_blocks() && queue.missing_count() == 0);
    }

    #[test]
    fn a_job_that_the_cache_keeps_failing_does_not_wait_for_a_claim() {
        let fixture = Fixture::new();
        let file = fixture.absent("a", 10);
        let _other = claim(&file, 0);
        let mut queue = queue_of(&[(&file, &[])]);
        queue.push(Job { cache_failures: MAX_CACHE_FAILURES, ..Job::new(&file, 0, 0) });
        assert_eq!(requests(&mut queue, 8), [(0, 0..1)]);
    }

    #[test]
    fn a_file_that_needs_one_stream_is_requested_whole_and_one_request_at_a_time() {
        let fixture = Fixture::new();
        let version = Version::Unpinned { clue: String::new(), nonce: "1".into() };
        let file = fixture.object("a", 3 * BLOCK_SIZE, version, None);
        let mut queue = queue_of(&[(&file, &[1])]);
        assert_eq!(requests(&mut queue, 1), [(0, 0..3)]);

        queue.push(Job::new(&file, 0, 2));
        assert_eq!(queue.next_file(), None);
        queue.request_ended(0, Route::File);
        assert_eq!(requests(&mut queue, 1), [(0, 2..3)]);
    }
}
