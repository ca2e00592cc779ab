//! How many reader threads a transfer has, and how many reads each keeps in flight.
//!
//! Blocks in the page cache need only cores, so a transfer starts with a thread for each core. Each keeps several
//! direct reads in flight by io_uring. If a thread has to wait for the disk instead, more threads take the place of
//! those reads. Either way, the threads' buffers stay within half of the memory budget.
//!
//! Readers for a GPU never use io_uring, since each reads into a page-locked buffer. A long read gets more of them.

use super::queue::DiskQueue;
use super::reader::{DiskReader, ReaderReport};
use crate::backend::nogds::SCRATCH;
use crate::base::os;
use crate::context::Context;
use crate::transfer::goal::Goal;

/// Enough reads of a block each to keep an NVMe drive busy.
const READS_IN_FLIGHT: usize = 16;
/// A GPU's bus outruns one drive, and the RAID or network filesystem beside it needs a deeper queue to keep up.
const MOST_READS_FOR_GPU: usize = 64;
/// Locking a buffer's pages takes about as long as filling it, so each further reader must have this many blocks to
/// read.
const BLOCKS_FOR_EACH_READER: usize = 8;

/// The reader threads of one transfer, and their queue.
pub(crate) struct ReaderPool {
    queue: DiskQueue,
    goal: Goal,
    conditions: Conditions,
    /// How many buffers the running readers may have between them.
    buffers_in_use: usize,
}

/// All that the number and depth of the readers depend on.
#[derive(Clone, Copy, Debug)]
struct Conditions {
    cores: usize,
    /// The user's limit on threads.
    max_threads: Option<usize>,
    /// How many buffers of a block each the memory budget allows.
    max_buffers: usize,
    to_gpu: bool,
    /// How many jobs are in the queue.
    waiting: usize,
    /// Whether a reader has had to wait for the disk.
    has_waited_for_disk: bool,
}

#[derive(Debug, PartialEq, Eq)]
struct PoolSize {
    threads: usize,
    /// How many reads each thread may have in flight.
    depth: usize,
    buffers_per_thread: usize,
}

impl Conditions {
    fn pool_size(self) -> PoolSize {
        // Readers for a GPU each need page-locked memory, and from the page cache this many outrun its bus already.
        let cores = if self.to_gpu { self.cores.min(READS_IN_FLIGHT) } else { self.cores };
        let wanted_reads = if self.to_gpu && self.has_waited_for_disk {
            (self.waiting / BLOCKS_FOR_EACH_READER).clamp(READS_IN_FLIGHT, MOST_READS_FOR_GPU)
        } else {
            cores.max(READS_IN_FLIGHT)
        };
        let reads = self.max_threads.unwrap_or(wanted_reads).min(self.max_buffers);
        let threads = if self.has_waited_for_disk { reads } else { reads.min(cores) };
        // A thread with several reads in flight has one buffer more, for the block that it is checking.
        let affordable_depth = (self.max_buffers / threads.max(1)).saturating_sub(1);
        let depth = (reads / threads.max(1)).min(affordable_depth);
        PoolSize { threads, depth, buffers_per_thread: if depth > 1 { depth + 1 } else { 1 } }
    }
}

impl ReaderPool {
    pub fn new(context: &Context, goal: Goal) -> Self {
        let conditions = Conditions {
            cores: os::cores(),
            max_threads: context.options.tuning.max_threads,
            max_buffers: (context.budget / 2 / SCRATCH) as usize,
            to_gpu: false,
            waiting: 0,
            has_waited_for_disk: false,
        };
        Self { queue: DiskQueue::default(), goal, conditions, buffers_in_use: 0 }
    }

    pub fn queue(&self) -> &DiskQueue {
        &self.queue
    }

    /// How many buffers of a block each the memory budget allows.
    pub fn max_buffers(&self) -> usize {
        self.conditions.max_buffers
    }

    /// Says that some jobs have their targets on a GPU.
    pub fn expect_gpu(&mut self) {
        self.conditions.to_gpu = true;
    }

    /// The readers that should start now, at most one for each waiting job. The caller must run each on a thread, and
    /// pass its report to [`reader_stopped`](Self::reader_stopped).
    pub fn new_readers(&mut self) -> impl Iterator<Item = DiskReader> {
        self.conditions.waiting = self.queue.len();
        let PoolSize { threads, depth, buffers_per_thread } = self.conditions.pool_size();
        let free_buffers = (threads * buffers_per_thread).saturating_sub(self.buffers_in_use);
        let count = (free_buffers / buffers_per_thread).min(self.conditions.waiting);
        self.buffers_in_use += count * buffers_per_thread;
        (0..count).map(move |_| DiskReader {
            queue: self.queue.clone(),
            goal: self.goal,
            depth,
            buffers: buffers_per_thread,
            reports_waiting: !self.conditions.has_waited_for_disk,
        })
    }

    pub fn reader_stopped(&mut self, report: &ReaderReport) {
        self.buffers_in_use -= report.buffers;
        self.conditions.has_waited_for_disk |= report.has_waited_for_disk;
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::file::testing::Fixture;
    use crate::transfer::job::Job;

    const TWO_CORES: Conditions = Conditions {
        cores: 2,
        max_threads: None,
        max_buffers: 64,
        to_gpu: false,
        waiting: 0,
        has_waited_for_disk: false,
    };

    #[test]
    fn few_cores_keep_the_disk_busy_by_depth_and_else_by_threads() {
        assert_eq!(TWO_CORES.pool_size(), PoolSize { threads: 2, depth: 8, buffers_per_thread: 9 });
        let waited = Conditions { has_waited_for_disk: true, ..TWO_CORES };
        assert_eq!(waited.pool_size(), PoolSize { threads: 16, depth: 1, buffers_per_thread: 1 });
    }

    #[test]
    fn many_cores_are_all_used_except_for_a_gpu() {
        let host = Conditions { cores: 48, ..TWO_CORES };
        assert_eq!(host.pool_size().threads, 48);
        assert_eq!(Conditions { to_gpu: true, ..host }.pool_size().threads, 16);
    }

    #[test]
    fn a_long_read_from_disk_to_a_gpu_has_a_deeper_queue() {
        let from_disk = Conditions { to_gpu: true, has_waited_for_disk: true, ..TWO_CORES };
        let threads = [10, 256, 100_000].map(|waiting| Conditions { waiting, ..from_disk }.pool_size().threads);
        assert_eq!(threads, [16, 32, 64]);
    }

    #[test]
    fn there_is_always_a_reader_and_no_limit_is_ever_passed() {
        let mut random = fastrand::Rng::with_seed(6);
        for _ in 0..10_000 {
            let conditions = Conditions {
                cores: random.usize(1..200),
                max_threads: random.bool().then(|| random.usize(1..100)),
                max_buffers: random.usize(1..300),
                to_gpu: random.bool(),
                waiting: random.usize(..1000),
                has_waited_for_disk: random.bool(),
            };
            let size = conditions.pool_size();
            assert!((1..=conditions.max_threads.unwrap_or(usize::MAX)).contains(&size.threads), "{conditions:?}");
            assert!(size.threads * size.buffers_per_thread <= conditions.max_buffers, "{conditions:?}");
        }
    }

    #[test]
    fn a_reader_starts_only_for_a_waiting_job_and_with_free_buffers() {
        let fixture = Fixture::new();
        let file = fixture.absent("a", 1);
        let mut pool = ReaderPool { conditions: TWO_CORES, ..ReaderPool::new(&fixture.context, Goal::Memory) };
        assert_eq!(pool.new_readers().count(), 0);

        pool.queue.extend((0..100).map(|_| Job::new(&file, 0, 0)));
        assert_eq!(pool.new_readers().count(), 2);
        assert_eq!(pool.new_readers().count(), 0);

        // The other reader still has 9 of the 16 buffers.
        pool.reader_stopped(&ReaderReport { buffers: 9, has_waited_for_disk: true, to_fetch: Vec::new() });
        assert_eq!(pool.new_readers().count(), 7);
    }
}
