//! [`Transfer`]: the loop that decides where each job goes next. It moves no bytes itself.
//!
//! ```text
//!           on local disk
//! job ──┬─────────────────> disk queue ──> reader thread ──────> finished
//!       │                     ^                │ damaged
//!       │      another process│                │
//!       │       has fetched it│                v
//!       └─────────────────> fetch queue <──────┤
//!           missing           │                │ damaged
//!                             └──────────> request ────────────> finished
//! ```
//!
//! Readers and requests are tasks. Each reports back with an [`Event`] that carries the jobs it could not finish. The
//! transfer is done when no task is running and no job is waiting. The first error ends it.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use mega_cache::BLOCK_SIZE;
use mega_remote::Slot;
use tokio::sync::mpsc::{self, UnboundedSender};
use tokio::task::JoinSet;
use tokio::time::MissedTickBehavior;

use super::checksum::{HashingPool, hash_in_order};
use super::delta;
use super::disk::{ReaderPool, ReaderReport};
use super::goal::{Goal, Report};
use super::job::{Job, MAX_CACHE_FAILURES, ServedBy};
use super::network::{FetchQueue, Route, StalledBlocks, send};
use super::plan::{CacheState, Plan, Step};
use crate::Result;
use crate::base::os;
use crate::base::ranges::length;
use crate::base::runtime::joined;
use crate::context::Context;
use crate::file::{CachedBlocks, SourceFile, offline_error};

/// How often to look for blocks that another process has finished.
const POLL_INTERVAL: Duration = Duration::from_millis(10);

/// The end of a task.
enum Event {
    ReaderStopped(ReaderReport),
    RequestEnded {
        file_index: usize,
        route: Route,
        unfinished: Vec<Job>,
    },
    /// An entry that a stopped process was holding has been replaced, so these jobs can claim their blocks again.
    EntryReplaced(Vec<Job>),
    HashingEnded,
}

/// The jobs of some plans, and the tasks that work on them.
pub(super) struct Transfer {
    context: Arc<Context>,
    goal: Goal,
    fetch_queue: FetchQueue,
    readers: ReaderPool,
    hashing: Arc<HashingPool>,
    tasks: JoinSet<Result<Event>>,
    report: Report,
}

impl Transfer {
    pub fn new(context: &Arc<Context>, goal: Goal) -> Self {
        let readers = ReaderPool::new(context, goal);
        Self {
            context: context.clone(),
            goal,
            fetch_queue: FetchQueue::new(goal, readers.queue().clone()),
            hashing: Arc::new(HashingPool::new(os::cores().min(readers.max_buffers()))),
            readers,
            tasks: JoinSet::new(),
            report: Report::default(),
        }
    }

    /// Makes a job for each block of `plan`, and puts it in the queue for the disk or for the network. `may_cache` says
    /// whether the cache has room for what is fetched.
    pub fn add(&mut self, mut plan: Plan, may_cache: bool) {
        let file = plan.file.clone();
        let file_index = self.fetch_queue.add_file(&file, may_cache);
        let cached = file.cached_blocks();
        if file.was_fetched_early.load(Relaxed) {
            plan = plan.uncounted();
            self.report.fetched = true;
        }
        let mut ordered_hasher = None;
        if file.verifier.needs_order() && plan.wanted.complete_file(file.size, &cached) {
            // The hash needs every block, also those that are in the cache and that nobody has asked for.
            plan.add_uncounted(0..file.size);
            ordered_hasher = Some(self.start_hashing(&file));
        }

        let state = cache_state(&plan, &cached, may_cache, ordered_hasher.is_some());
        let may_read_parts =
            file.uses_cache() && !plan.reads_whole_blocks && plan.uploader.is_none() && ordered_hasher.is_none();
        self.context.reporter.add_total(plan.wanted.progress_bytes());
        for (block, wanted) in plan.wanted.blocks {
            let has_targets = !wanted.targets.is_empty();
            let mut job = Job::new(&file, file_index, block);
            job.is_sparse = may_read_parts && wanted.is_sparse(length(&job.range()));
            job.targets = wanted.targets;
            job.progress_bytes = wanted.progress_bytes;
            job.ordered_hasher = ordered_hasher.clone();
            if has_targets && plan.uploader.is_some() {
                job.uploader = plan.uploader.clone();
                self.readers.expect_gpu();
            }
            let step = state.first_step(block, has_targets, self.goal.recheck());
            if wanted.releases_pages && step != Step::Skip {
                job.page_releaser = plan.page_releaser.clone();
            }
            match step {
                Step::Skip => job.finish(ServedBy::Cache),
                Step::Read => self.readers.queue().push_back(job),
                Step::Build => self.readers.queue().push_back(Job { needs_building: true, ..job }),
                Step::Fetch => self.fetch_queue.push(job),
            }
        }
    }

    /// Starts the task that hashes `file` from front to back. Returns the way for finished jobs to reach it.
    fn start_hashing(&mut self, file: &Arc<SourceFile>) -> UnboundedSender<Job> {
        let (sender, finished_jobs) = mpsc::unbounded_channel();
        let hashing = hash_in_order(file.clone(), finished_jobs, self.hashing.clone());
        self.tasks.spawn(async { hashing.await.map(|()| Event::HashingEnded) });
        sender
    }

    /// Runs until every job is finished.
    pub async fn run(mut self) -> Result<Report> {
        let context = self.context.clone();
        let footprint = self.fetch_queue.files().next().map_or(0, |file| file.footprint.load(Relaxed));
        let mut poll = tokio::time::interval(POLL_INTERVAL);
        poll.set_missed_tick_behavior(MissedTickBehavior::Delay);
        loop {
            if context.options.offline && self.fetch_queue.missing_count() > 0 {
                return Err(offline_error(self.fetch_queue.files_with_missing_blocks().map(|file| &file.label)));
            }
            for reader in self.readers.new_readers() {
                self.tasks.spawn_blocking(move || reader.run().map(Event::ReaderStopped));
            }
            let next_file = self.fetch_queue.next_file();
            tokio::select! {
                biased;
                Some(event) = self.tasks.join_next() => self.handle(joined(event)?),
                _ = poll.tick(), if self.fetch_queue.has_busy_blocks() => self.poll_busy_blocks(),
                slot = context.client.link().slot(footprint), if next_file.is_some() => {
                    self.send_request(next_file.expect("this branch needs a file"), slot)?;
                }
                else => break,
            }
        }
        for file in self.fetch_queue.files() {
            file.check_unwritten()?;
            delta::index_chunks(file);
        }
        Ok(self.report)
    }

    fn handle(&mut self, event: Event) {
        match event {
            Event::ReaderStopped(report) => {
                self.readers.reader_stopped(&report);
                self.fetch_queue.push_all(report.to_fetch);
            }
            Event::RequestEnded { file_index, route, unfinished } => {
                self.fetch_queue.request_ended(file_index, route);
                self.fetch_queue.push_all(unfinished);
            }
            Event::EntryReplaced(jobs) => self.fetch_queue.push_all(jobs),
            Event::HashingEnded => {}
        }
    }

    /// Requests the next run of a file's missing blocks, unless other processes have claimed them all.
    fn send_request(&mut self, file_index: usize, slot: Slot) -> Result<()> {
        let max_blocks = self.context.client.link().request_size(self.fetch_queue.missing_count(), BLOCK_SIZE);
        if let Some(request) = self.fetch_queue.next_request(file_index, max_blocks)? {
            self.report.fetched = true;
            // Charged here rather than in the task, so that a cap on bandwidth holds the very next slot back.
            slot.charge(request.bytes_to_charge());
            self.tasks.spawn(async move {
                let route = request.route();
                let unfinished = send(request, slot).await?;
                Ok(Event::RequestEnded { file_index, route, unfinished })
            });
        }
        Ok(())
    }

    fn poll_busy_blocks(&mut self) {
        for stalled in self.fetch_queue.poll_busy_blocks() {
            self.bypass_stalled_process(stalled);
        }
    }

    /// Moves a file to a new entry, because the process that has claimed some of its blocks has stopped. That process
    /// may yet wake up and write to the old one.
    fn bypass_stalled_process(&mut self, stalled: StalledBlocks) {
        let StalledBlocks { file, entry, mut jobs } = stalled;
        let message = format!("another process has stopped in the middle of `{}`; going on without it", file.label);
        self.context.reporter.warn(&file.label, message);
        let goal = self.goal;
        self.tasks.spawn_blocking(move || {
            let is_replaced = goal.tolerate(&file.context, file.replace_entry(&entry))?.is_some();
            if !goal.needs_cache() {
                for job in &mut jobs {
                    job.cache_failures = if is_replaced { job.cache_failures + 1 } else { MAX_CACHE_FAILURES };
                }
            }
            Ok(Event::EntryReplaced(jobs))
        });
    }
}

impl Drop for Transfer {
    fn drop(&mut self) {
        // Reader threads cannot be aborted, but they stop when they find no job.
        self.readers.queue().clear();
        for file in self.fetch_queue.files() {
            file.close_delta_sources();
        }
    }
}

/// Looks up what [`CacheState::first_step`] needs to know about the blocks of `plan`. `is_hashed` says that the
/// transfer hashes the file from front to back.
fn cache_state(plan: &Plan, cached: &CachedBlocks, may_cache: bool, is_hashed: bool) -> CacheState {
    let file = &plan.file;
    let mut state = CacheState::default();
    if file.is_remote() {
        state.missing = plan.wanted.missing(cached).collect();
    }
    if may_cache {
        state.buildable = state.missing.iter().copied().filter(|block| delta::can_build(file, *block)).collect();
    }

    // The rest matters only for cached blocks that no target wants, so a load is spared the system calls.
    let without_targets = plan.wanted.blocks.iter().filter(|(_, wanted)| wanted.targets.is_empty());
    let mut skippable: Vec<_> = without_targets.map(|(block, _)| *block).collect();
    skippable.retain(|block| cached.contains(*block));
    if !skippable.is_empty()
        && let Some(entry) = file.entry()
    {
        state.checked = skippable.iter().copied().filter(|block| entry.is_checked(*block)).collect();
        state.is_sealed = !is_hashed && state.checked.len() < skippable.len() && entry.is_sealed();
        let contradicted = file.verifier.contradicted_blocks(&entry);
        skippable.retain(|block| file.verifier.lacks_sum(*block) || contradicted.binary_search(block).is_ok());
        state.needed_by_verifier = skippable;
    }
    state
}
