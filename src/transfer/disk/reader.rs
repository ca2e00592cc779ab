//! One reader thread: takes jobs from the queue, and keeps the disk at work on the next ones meanwhile.
//!
//! Threads that each wait for their read leave the disk idle while they check and copy. So a reader starts the direct
//! reads of several jobs by io_uring, and handles each job when its bytes are there. That is only a shortcut: if such a
//! read fails or falls short, the job is read in the usual way, which finds the cause.

use std::cell::OnceCell;

use mega_remote::Operation;

use super::block::{self, Outcome};
use super::queue::DiskQueue;
use crate::Result;
use crate::backend::nogds::SCRATCH;
use crate::backend::ring::Ring;
use crate::memory::host::Buffer;
use crate::transfer::goal::Goal;
use crate::transfer::job::Job;

/// The work of one thread.
pub(crate) struct DiskReader {
    pub(super) queue: DiskQueue,
    pub(super) goal: Goal,
    /// The most reads to have in flight.
    pub(super) depth: usize,
    /// How many buffers the pool has counted for it.
    pub(super) buffers: usize,
    /// Whether it stops once it has had to wait for the disk, so that the pool can start more threads.
    pub(super) reports_waiting: bool,
}

/// What a reader has to tell when it stops.
pub(crate) struct ReaderReport {
    pub(super) buffers: usize,
    pub(super) has_waited_for_disk: bool,
    /// The jobs whose blocks the cache has no good copy of.
    pub to_fetch: Vec<Job>,
}

impl DiskReader {
    /// Carries out jobs until the queue is empty, or until it has something that the scheduler should act on.
    pub fn run(self) -> Result<ReaderReport> {
        let mut scratch = Buffer::with_len(SCRATCH)?;
        let _near_gpu = self.queue.next_uplink().and_then(|uploader| uploader.run_near_gpu());
        let mut reads = ReadsInFlight::new(&self);
        let mut report = ReaderReport { buffers: self.buffers, has_waited_for_disk: false, to_fetch: Vec::new() };
        while let Some(job) = reads.next_job(&mut scratch) {
            let was_in_flight = job.finished_read.is_some();
            match block::read_block(job, self.goal, &mut scratch)? {
                Outcome::Finished { from_disk } => {
                    report.has_waited_for_disk |= self.reports_waiting && from_disk && !was_in_flight;
                }
                Outcome::MustFetch(job) => report.to_fetch.push(job),
            }
            if report.has_waited_for_disk || !report.to_fetch.is_empty() {
                reads.close();
            }
        }
        Ok(report)
    }
}

/// Each read carries its job, and the operation that meters it.
type JobRing = Ring<(Job, Operation)>;

/// The jobs that one reader has taken from the queue and started to read.
struct ReadsInFlight<'a> {
    reader: &'a DiskReader,
    /// Made on first use. `None` where io_uring is not available.
    ring: OnceCell<Option<JobRing>>,
    spare_buffer: Option<Buffer>,
    is_closed: bool,
}

impl<'a> ReadsInFlight<'a> {
    fn new(reader: &'a DiskReader) -> Self {
        Self { reader, ring: OnceCell::new(), spare_buffer: None, is_closed: false }
    }

    /// Takes no more jobs from the queue. Those that have been started are still handed out.
    fn close(&mut self) {
        self.is_closed = true;
    }

    /// The next job to handle. If its read has finished, `scratch` is swapped for the buffer that holds its bytes.
    fn next_job(&mut self, scratch: &mut Buffer) -> Option<Job> {
        if let Some(job) = self.start_reads() {
            return Some(job);
        }
        let ((mut job, _), finished) = self.ring()?.finish()?;
        let Some((read, buffer)) = finished else {
            // The job is read in the usual way, which needs more threads.
            self.close();
            return Some(job);
        };
        job.file.context.reporter.meters.disk_reads.add_bytes(read.len() as u64);
        job.finished_read = Some(read);
        self.spare_buffer = Some(std::mem::replace(scratch, buffer));
        if let Some(unstarted) = self.start_reads() {
            self.reader.queue.push_front(unstarted);
        }
        Some(job)
    }

    fn ring(&mut self) -> Option<&mut JobRing> {
        self.ring.get_mut()?.as_mut()
    }

    /// Starts the reads of jobs from the queue until the ring is full. Stops at a job that has to be read in the usual
    /// way, and returns it.
    fn start_reads(&mut self) -> Option<Job> {
        let DiskReader { queue, goal, depth, .. } = self.reader;
        while !self.is_closed && self.ring().is_none_or(|ring| ring.has_free_slot()) {
            let job = queue.pop_front()?;
            // A ring is not worth making for a single job.
            let is_worthwhile = *depth > 1 && (self.ring().is_some() || !queue.is_empty());
            if !is_worthwhile {
                return Some(job);
            }
            let Some(read) = block::direct_read(&job, *goal) else { return Some(job) };
            if self.ring.get_or_init(|| Ring::new(*depth).ok()).is_none() {
                return Some(job);
            }
            let Some(buffer) = self.spare_buffer.take().or_else(|| Buffer::with_len(SCRATCH).ok()) else {
                return Some(job);
            };
            let operation = job.file.context.reporter.meters.disk_reads.start(0);
            self.ring().expect("it has been made").start((job, operation), read, buffer);
        }
        None
    }
}
