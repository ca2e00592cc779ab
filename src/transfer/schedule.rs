//! The loop that decides where each job goes next. It moves no bytes itself.
//!
//! ```text
//!            in the cache                      claimed
//! job ──┬──────────────────> disk queue    ┌───────────> request
//!       │         damaged ┌──────┘  ^      │
//!       └──────────────> missing ───┼──────┤
//!                           ^       │      │ another process has it
//!                           └────── busy <─┘
//! ```

use std::cell::LazyCell;
use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use mega_cache::{BLOCK_SIZE, Claim, block_count};
use mega_remote::Slot;
use tokio::sync::mpsc;
use tokio::task::JoinSet;
use tokio::time::MissedTickBehavior;

use super::fetch::Request;
use super::file::Cached;
use super::plan::Job;
use super::read::{self, PATIENCE, Pause, Queue};
use super::verify::{conclude, in_order};
use super::{Goal, Plan, Recheck, Report, SourceFile, edges, offline, room, seal};
use crate::backend::nogds::SCRATCH;
use crate::base::os;
use crate::base::runtime::{joined, locked};
use crate::context::Context;
use crate::{ErrorKind, Result};

/// How often to look for blocks that another process has finished.
const LOOK_EVERY: Duration = Duration::from_millis(10);
/// How often to try for its claims, in case it has died. This costs several system calls a block.
const CLAIM_EVERY: Duration = Duration::from_millis(250);
/// Enough reads of a block each to keep an NVMe drive busy.
const DISK_READS: usize = 16;

/// One file's jobs, apart from those in the disk queue or in a request.
struct Lane {
    file: Arc<SourceFile>,
    missing: BTreeMap<usize, Job>,
    busy: Vec<Job>,
    /// Whether the cache has room for what is fetched.
    may_cache: bool,
    requests: usize,
    fetched: bool,
    /// How full the entry is, and since when.
    filled: Option<(u64, Instant)>,
}

enum Event {
    Reader { buffers: usize, pause: Pause },
    Answered { lane: usize, left: Vec<Job> },
    Replaced(Vec<Job>),
    Hashed,
}

struct Transfer {
    context: Arc<Context>,
    goal: Goal,
    lanes: Vec<Lane>,
    /// Files take turns: writes to one file wait for each other, and stores limit the rate of one object.
    turn: usize,
    missing: usize,
    busy: usize,
    claims_tried: Instant,
    queue: Queue,
    /// How many the readers may have.
    buffers: usize,
    reached_disk: bool,
    to_gpu: bool,
    hashing: Arc<in_order::Hashing>,
    tasks: JoinSet<Result<Event>>,
    report: Report,
}

/// Carries out `plans`, which are for different files, and compares each file that this completes with its checksum.
pub(crate) async fn run(context: &Arc<Context>, plans: Vec<Plan>, goal: Goal) -> Result<Report> {
    let files: Vec<_> = plans.iter().map(|plan| plan.file.clone()).collect();
    files.iter().try_for_each(|file| file.check_not_rejected())?;
    let work = async {
        conclude::prepare(&plans).await?;
        let mut report = run_once(context, plans, goal).await?;
        let completed = conclude::completed(&files).await?;
        let rest: Vec<_> = completed.iter().filter_map(conclude::plan_rest).collect();
        if !rest.is_empty() {
            report.fetched |= run_once(context, rest, goal).await?.fetched;
        }
        conclude::compare_all(&completed).await.map(|()| report)
    };
    let outcome = work.await;
    let is_corrupt = outcome.as_ref().is_err_and(|error| error.kind() == ErrorKind::Corrupt);
    for file in &files {
        if let Some(entry) = file.entry() {
            file.verifier.write_note(&entry);
        }
        // What damaged one file on the way may have damaged the others' headers, and each would fail another run.
        if is_corrupt && !file.verifier.has_passed() {
            edges::forget_header(file);
        }
    }
    if outcome.is_ok() && goal == Goal::Memory {
        seal::behind(files.iter()).await;
    }
    outcome
}

async fn run_once(context: &Arc<Context>, plans: Vec<Plan>, goal: Goal) -> Result<Report> {
    let mut transfer = Transfer::new(context, goal);
    let may_cache = room::reserve(context, &plans, goal).await?;
    plans.into_iter().zip(may_cache).for_each(|(plan, may_cache)| transfer.add(plan, may_cache));
    let footprint = transfer.lanes.first().map_or(0, |lane| lane.file.footprint.load(Relaxed));
    let mut look = tokio::time::interval(LOOK_EVERY);
    look.set_missed_tick_behavior(MissedTickBehavior::Delay);
    loop {
        if transfer.missing > 0 && context.options.offline {
            return Err(offline(
                transfer.lanes.iter().filter(|lane| !lane.missing.is_empty()).map(|lane| &lane.file.label),
            ));
        }
        transfer.start_readers();
        let next = transfer.next_lane();
        tokio::select! {
            biased;
            Some(event) = transfer.tasks.join_next() => transfer.handle(joined(event)?),
            _ = look.tick(), if transfer.busy > 0 => transfer.look_at_busy(),
            slot = context.client.link().slot(footprint), if next.is_some() => transfer.request(next.unwrap_or_default(), slot)?,
            else => return transfer.finish(),
        }
    }
}

impl Transfer {
    fn new(context: &Arc<Context>, goal: Goal) -> Self {
        Self {
            context: context.clone(),
            goal,
            lanes: Vec::new(),
            turn: 0,
            missing: 0,
            busy: 0,
            claims_tried: Instant::now(),
            queue: Queue::default(),
            buffers: 0,
            reached_disk: false,
            to_gpu: false,
            hashing: Arc::new(in_order::Hashing::new(os::cores().min(Self::most_buffers(context)))),
            tasks: JoinSet::new(),
            report: Report::default(),
        }
    }

    fn most_buffers(context: &Context) -> usize {
        (context.budget / 2 / SCRATCH) as usize
    }

    fn add(&mut self, mut plan: Plan, may_cache: bool) {
        let (file, lane) = (plan.file.clone(), self.lanes.len());
        let (entry, is_cached) = (file.entry(), file.cached_blocks());
        if file.came_early.load(Relaxed) {
            (plan, self.report.fetched) = (plan.quietly(), true);
        }

        let mut hasher = None;
        let is_whole = || (0..block_count(file.size)).all(|block| plan.jobs.contains_key(&block) || is_cached(block));
        if file.verifier.needs_order() && is_whole() {
            let (sender, jobs) = mpsc::unbounded_channel();
            let hashed = in_order::hash(file.clone(), jobs, self.hashing.clone());
            self.tasks.spawn(async { hashed.await.map(|()| Event::Hashed) });
            plan.keep(0..file.size);
            hasher = Some(sender);
        }
        self.lanes.push(Lane {
            file: file.clone(),
            missing: BTreeMap::new(),
            busy: Vec::new(),
            may_cache,
            requests: 0,
            fetched: false,
            filled: None,
        });

        let recheck = if let Goal::Cache(recheck) = self.goal { recheck } else { Recheck::Unsealed };
        let is_sealed = LazyCell::new(|| hasher.is_none() && entry.as_ref().is_some_and(|entry| entry.is_sealed()));
        let contradicted =
            LazyCell::new(|| entry.as_ref().map(|it| file.verifier.contradicted_blocks(it)).unwrap_or_default());
        let needs_reading = |block| {
            let is_seen = entry.as_ref().is_some_and(|entry| entry.is_checked(block));
            let is_trusted = match recheck {
                Recheck::Unsealed => is_seen || *is_sealed,
                Recheck::Unseen => is_seen,
                Recheck::All => false,
            };
            !is_trusted || file.verifier.lacks_sum(block) || contradicted.binary_search(&block).is_ok()
        };
        self.context.reporter.add_total(plan.jobs.values().map(|job| job.uncounted).sum());
        for (block, job) in plan.jobs {
            self.to_gpu |= job.uplink.is_some();
            let job = Job { lane, hasher: hasher.clone(), ..job };
            if file.as_remote().is_some() && !is_cached(block) {
                match may_cache && file.has_donors(block) {
                    true => locked(&self.queue).push_back(Job { has_donors: true, ..job }),
                    false => self.add_missing(job),
                }
            } else if job.targets.is_empty() && !needs_reading(block) {
                Job { trail: None, ..job }.finish(true);
            } else {
                locked(&self.queue).push_back(job);
            }
        }
    }

    fn add_missing(&mut self, job: Job) {
        self.missing += 1;
        self.lanes[job.lane].missing.insert(job.block, job);
    }

    fn start_readers(&mut self) {
        // Readers for a GPU each need pinned memory, and that many outrun its bus.
        let cores = if self.to_gpu { os::cores().min(DISK_READS) } else { os::cores() };
        let (set, affordable) = (self.context.options.tuning.max_threads, Self::most_buffers(&self.context));
        let at_once = set.unwrap_or(cores.max(DISK_READS)).min(affordable);
        let most = if self.reached_disk { at_once } else { at_once.min(cores) };
        // Each reader has one buffer more, for the block that it is checking.
        let depth = (at_once / most.max(1)).min((affordable / most.max(1)).saturating_sub(1));
        let buffers = if depth > 1 { depth + 1 } else { 1 };
        let room = (most * buffers).saturating_sub(self.buffers) / buffers;
        let waiting = locked(&self.queue).len();
        for _ in 0..room.min(waiting) {
            let (queue, goal, report_disk) = (self.queue.clone(), self.goal, !self.reached_disk);
            self.tasks.spawn_blocking(move || {
                read::work(&queue, goal, depth, report_disk).map(|pause| Event::Reader { buffers, pause })
            });
            self.buffers += buffers;
        }
    }

    fn handle(&mut self, event: Event) {
        match event {
            Event::Reader { buffers, pause } => {
                self.buffers -= buffers;
                self.reached_disk |= pause.reached_disk;
                pause.missing.into_iter().for_each(|job| self.add_missing(job));
            }
            Event::Answered { lane, left } => {
                self.lanes[lane].requests -= 1;
                left.into_iter().for_each(|job| self.add_missing(job));
            }
            Event::Replaced(jobs) => jobs.into_iter().for_each(|job| self.add_missing(job)),
            Event::Hashed => {}
        }
    }

    /// The next file that has something to ask for.
    fn next_lane(&self) -> Option<usize> {
        let is_ready = |lane: &Lane| !lane.missing.is_empty() && (lane.requests == 0 || !lane.file.needs_one_stream());
        let count = if self.missing == 0 { 0 } else { self.lanes.len() };
        (self.turn..self.turn + count).map(|lane| lane % count).find(|lane| is_ready(&self.lanes[*lane]))
    }

    /// Claims the next run of missing blocks in a file, and asks for it.
    fn request(&mut self, index: usize, slot: Slot) -> Result<()> {
        self.turn = index + 1;
        let file = self.lanes[index].file.clone();
        let cached = file
            .as_remote()
            .filter(|_| !file.is_at_source && self.lanes[index].may_cache)
            .map(|remote| self.goal.tolerate(&self.context, file.create(remote)));
        let (cached, one_stream) = (cached.transpose()?.flatten(), file.needs_one_stream());
        if cached.is_some() && one_stream && !self.lanes[index].fetched {
            self.add_rest_of_file(index);
        }
        let size = self.context.client.link().request_size(self.missing, BLOCK_SIZE);
        let most = if one_stream { usize::MAX } else { size };

        let (lane, mut request) = (&mut self.lanes[index], Request::new(&file, self.goal));
        while let Some(next) = lane.missing.first_entry().filter(|_| request.block_count() < most) {
            let continues = request.last_block().filter(|_| !one_stream);
            if continues.is_some_and(|last| last + 1 != *next.key()) {
                break;
            }
            let claim = cached.as_ref().filter(|_| next.get().setbacks < PATIENCE).map(|c| c.entry.claim(*next.key()));
            let claim = self.goal.tolerate(&self.context, claim.transpose())?.flatten();
            // A block that has been begun starts a request, or its start would be fetched twice.
            if continues.is_some() && matches!(&claim, Some(Claim::Won(writer)) if writer.written() > 0) {
                break;
            }
            self.missing -= 1;
            match claim {
                None => request.push(next.remove(), None),
                Some(Claim::Won(writer)) => request.push(next.remove(), Some(writer)),
                Some(Claim::Present) => locked(&self.queue).push_back(next.remove()),
                Some(Claim::Busy) => {
                    lane.busy.push(next.remove());
                    self.busy += 1;
                }
            }
        }
        if request.block_count() > 0 {
            (lane.requests, lane.fetched, self.report.fetched) = (lane.requests + 1, true, true);
            file.fetches.fetch_add(1, Relaxed);
            slot.charge(if one_stream { 0 } else { request.size() });
            let sent = request.send(one_stream, slot);
            self.tasks.spawn(async move { sent.await.map(|left| Event::Answered { lane: index, left }) });
        }
        Ok(())
    }

    /// Where each request starts from the file's first byte, the first caches it all.
    fn add_rest_of_file(&mut self, lane: usize) {
        let file = self.lanes[lane].file.clone();
        if self.lanes[lane].busy.is_empty() {
            let (is_cached, trail) =
                (file.cached_blocks(), self.lanes[lane].missing.values().find_map(|job| job.trail.clone()));
            for block in 0..block_count(file.size) {
                if !is_cached(block) && !self.lanes[lane].missing.contains_key(&block) {
                    self.add_missing(Job { lane, trail: trail.clone(), ..Job::new(&file, block) });
                }
            }
        }
    }

    fn look_at_busy(&mut self) {
        let claim_again = self.claims_tried.elapsed() >= CLAIM_EVERY;
        if claim_again {
            self.claims_tried = Instant::now();
        }
        for index in 0..self.lanes.len() {
            let lane = &mut self.lanes[index];
            let mut jobs = std::mem::take(&mut lane.busy);
            self.busy -= jobs.len();
            let Some(cached) = jobs.first().and_then(|job| job.file.cached()) else {
                jobs.into_iter().for_each(|job| self.add_missing(job));
                continue;
            };
            let fills = cached.entry.fills();
            let filled = fills.iter().map(|fill| u64::from(fill.len)).sum();
            lane.filled.take_if(|(before, _)| *before != filled);
            let still_since = lane.filled.get_or_insert((filled, Instant::now())).1;
            locked(&self.queue).extend(jobs.extract_if(.., |job| fills[job.block].covers(&job.range())));
            if still_since.elapsed() > seal::lock_deadline(&self.context) && !jobs.is_empty() {
                lane.filled = None;
                self.go_round(cached, jobs);
            } else if claim_again {
                jobs.into_iter().for_each(|job| self.add_missing(job));
            } else {
                self.busy += jobs.len();
                lane.busy = jobs;
            }
        }
    }

    /// The holder of these blocks has stopped. It may wake and write, so they go to a new file.
    fn go_round(&mut self, cached: Arc<Cached>, mut jobs: Vec<Job>) {
        let (file, goal) = (jobs[0].file.clone(), self.goal);
        let message = format!("another process has stopped in the middle of `{}`; going on without it", file.label);
        self.context.reporter.warn(&file.label, message);
        self.tasks.spawn_blocking(move || {
            let replaced = goal.tolerate(&file.context, file.replace(&cached))?.is_some();
            for job in jobs.iter_mut().filter(|_| goal == Goal::Memory) {
                job.setbacks = if replaced { job.setbacks + 1 } else { PATIENCE };
            }
            Ok(Event::Replaced(jobs))
        });
    }

    fn finish(&self) -> Result<Report> {
        for Lane { file, .. } in &self.lanes {
            file.check_unwritten()?;
            file.offer_chunks();
        }
        Ok(self.report)
    }
}

impl Drop for Transfer {
    fn drop(&mut self) {
        // Readers cannot be aborted, but stop when they find no job.
        locked(&self.queue).clear();
        self.lanes.iter().for_each(|lane| lane.file.release_donors());
    }
}
