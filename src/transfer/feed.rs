//! Hands one reader its jobs, and keeps the disk at work on the next ones meanwhile.
//!
//! Threads that each wait for a read leave the disk idle while they check and copy. A read ahead is only a shortcut: if it
//! fails or falls short, its job is read in the usual way, which finds the cause.

use std::cell::OnceCell;

use mega_remote::Operation;

use super::Goal;
use super::plan::Job;
use super::read::{Queue, as_direct};
use crate::backend::nogds::SCRATCH;
use crate::backend::ring::Ring;
use crate::base::runtime::locked;
use crate::memory::host::Buffer;

pub(super) struct Feed<'a> {
    queue: &'a Queue,
    goal: Goal,
    /// The most reads to have under way.
    depth: usize,
    ring: OnceCell<Option<Ring<(Job, Operation)>>>,
    spare: Option<Buffer>,
    is_closed: bool,
}

impl<'a> Feed<'a> {
    pub fn new(queue: &'a Queue, goal: Goal, depth: usize) -> Self {
        Self { queue, goal, depth, ring: OnceCell::new(), spare: None, is_closed: false }
    }

    /// From now on, gives only the jobs that it has begun.
    pub fn close(&mut self) {
        self.is_closed = true;
    }

    /// If the job has been read ahead, `scratch` becomes the buffer that holds its bytes.
    pub fn next(&mut self, scratch: &mut Buffer) -> Option<Job> {
        if let Some(job) = self.start_reads() {
            return Some(job);
        }
        let ((mut job, _), read) = self.ring()?.finish()?;
        if let Some((read, buffer)) = read {
            job.file.context.reporter.meters.disk_reads.add_bytes(read.len() as u64);
            (job.in_scratch, self.spare) = (Some(read), Some(std::mem::replace(scratch, buffer)));
            self.start_reads().into_iter().for_each(|other| locked(self.queue).push_front(other));
        } else {
            // The usual way needs more readers.
            self.close();
        }
        Some(job)
    }

    fn ring(&mut self) -> Option<&mut Ring<(Job, Operation)>> {
        self.ring.get_mut()?.as_mut()
    }

    /// Fills the ring from the queue, up to a job that is not for it.
    fn start_reads(&mut self) -> Option<Job> {
        while !self.is_closed && self.ring().is_none_or(|ring| ring.has_room()) {
            let Some(job) = locked(self.queue).pop_front() else { break };
            let is_worth_it = self.depth > 1 && (self.ring().is_some() || !locked(self.queue).is_empty());
            let Some(read) = is_worth_it.then(|| as_direct(&job, self.goal)).flatten() else { return Some(job) };
            if self.ring.get_or_init(|| Ring::new(self.depth).ok()).is_none() {
                return Some(job);
            }
            let Some(buffer) = self.spare.take().or_else(|| Buffer::with_len(SCRATCH).ok()) else { return Some(job) };
            let operation = job.file.context.reporter.meters.disk_reads.start(0);
            self.ring().expect("it has been made").start((job, operation), read, buffer);
        }
        None
    }
}
