//! Direct reads through io_uring, which go on while their thread does other work.
//!
//! The kernel writes to a buffer until it reports that read as complete. So the ring owns each buffer until then, and
//! leaks it if the report cannot be had. A read that fails here is simply handed back, for the caller to make again
//! with `pread`.
#![allow(unsafe_code)]

use std::io::{self, ErrorKind};
use std::os::fd::AsRawFd;

use io_uring::{IoUring, opcode, types};

use super::nogds::{DirectRead, SECTOR};
use crate::memory::host::Buffer;

/// Reads that are under way, each with a tag of type `T` by which the caller knows it.
pub(crate) struct Ring<T> {
    /// The kernel's queues. `None` once a call on them has failed.
    queues: Option<IoUring>,
    /// The reads under way. The kernel knows each by its index here.
    slots: Vec<Option<InFlight<T>>>,
}

struct InFlight<T> {
    tag: T,
    read: DirectRead,
    buffer: Buffer,
}

impl<T> Ring<T> {
    /// A ring for up to `depth` reads at once. Fails where io_uring is absent or forbidden, as in many containers.
    pub fn new(depth: usize) -> io::Result<Self> {
        Ok(Self { queues: Some(IoUring::new(depth as u32)?), slots: (0..depth).map(|_| None).collect() })
    }

    /// Whether another read can be started.
    pub fn has_free_slot(&self) -> bool {
        self.queues.is_some() && self.slots.iter().any(Option::is_none)
    }

    /// Starts `read` into the start of `buffer`. Call it only if [`Ring::has_free_slot`].
    pub fn start(&mut self, tag: T, read: DirectRead, mut buffer: Buffer) {
        let slot = self.slots.iter().position(Option::is_none).expect("a slot is free");
        let into = &mut buffer[..read.len().next_multiple_of(SECTOR as usize)];
        let entry = opcode::Read::new(types::Fd(read.file.as_raw_fd()), into.as_mut_ptr(), into.len() as u32)
            .offset(read.range.start)
            .build()
            .user_data(slot as u64);
        self.slots[slot] = Some(InFlight { tag, read, buffer });
        let Some(queues) = &mut self.queues else { return };
        // SAFETY: the slot keeps the file open and the buffer untouched until `finish` has the completion.
        let is_queued = unsafe { queues.submission().push(&entry) }.is_ok();
        if !is_queued || submit_and_wait(queues, 0).is_err() {
            self.queues = None;
        }
    }

    /// Waits for any read to end, and returns its tag. If it got all its bytes, the read and its buffer come too.
    /// `None` if no read is under way.
    pub fn finish(&mut self) -> Option<(T, Option<(DirectRead, Buffer)>)> {
        let any_slot = self.slots.iter().position(Option::is_some)?;
        while let Some(queues) = &mut self.queues {
            if let Some(completion) = queues.completion().next() {
                let InFlight { tag, read, buffer } = self.slots[completion.user_data() as usize].take()?;
                let is_complete = usize::try_from(completion.result()).is_ok_and(|count| count >= read.len());
                return Some((tag, is_complete.then_some((read, buffer))));
            }
            if submit_and_wait(queues, 1).is_err() {
                self.queues = None;
            }
        }
        // The ring has failed, and the kernel may yet write to this buffer.
        let InFlight { tag, buffer, .. } = self.slots[any_slot].take()?;
        std::mem::forget(buffer);
        Some((tag, None))
    }
}

/// Submits what is queued, and waits for `count` completions, going on after a signal.
fn submit_and_wait(queues: &IoUring, count: usize) -> io::Result<usize> {
    loop {
        match queues.submit_and_wait(count) {
            Err(error) if error.kind() == ErrorKind::Interrupted => {}
            other => return other,
        }
    }
}

impl<T> Drop for Ring<T> {
    fn drop(&mut self) {
        while self.finish().is_some() {}
    }
}
