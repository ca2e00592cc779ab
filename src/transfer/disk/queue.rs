//! The jobs that wait for a reader thread.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex};

use crate::base::runtime::locked;
use crate::memory::upload::GpuUploader;
use crate::transfer::job::Job;

/// A queue of jobs. Its clones share them.
#[derive(Clone, Default)]
pub(crate) struct DiskQueue(Arc<Mutex<VecDeque<Job>>>);

impl DiskQueue {
    pub fn push_back(&self, job: Job) {
        locked(&self.0).push_back(job);
    }

    pub fn push_front(&self, job: Job) {
        locked(&self.0).push_front(job);
    }

    pub fn extend(&self, jobs: impl Iterator<Item = Job>) {
        locked(&self.0).extend(jobs);
    }

    pub fn pop_front(&self) -> Option<Job> {
        locked(&self.0).pop_front()
    }

    pub fn len(&self) -> usize {
        locked(&self.0).len()
    }

    pub fn is_empty(&self) -> bool {
        locked(&self.0).is_empty()
    }

    pub fn clear(&self) {
        locked(&self.0).clear();
    }

    /// The way to the GPU that the next job's targets are on, if they are on one.
    pub fn next_uplink(&self) -> Option<Arc<GpuUploader>> {
        locked(&self.0).front()?.uploader.clone()
    }
}
