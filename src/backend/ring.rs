//! Direct reads that go on while their thread does other work, by io_uring.
//!
//! The ring owns each buffer until the kernel has reported its read, and leaks it if that report cannot be had.
#![allow(unsafe_code)]

use std::io::{self, ErrorKind};
use std::os::fd::AsRawFd;

use io_uring::{IoUring, opcode, types};

use super::nogds::{Direct, SECTOR};
use crate::memory::host::Buffer;

/// Reads under way, each with a tag of the caller's.
pub(crate) struct Ring<T> {
    /// `None` once a call on it has failed.
    kernel: Option<IoUring>,
    reads: Vec<Option<(T, Direct, Buffer)>>,
}

impl<T> Ring<T> {
    /// Fails where io_uring is absent or forbidden, as it is in many containers.
    pub fn new(depth: usize) -> io::Result<Self> {
        Ok(Self { kernel: Some(IoUring::new(depth as u32)?), reads: (0..depth).map(|_| None).collect() })
    }

    pub fn has_room(&self) -> bool {
        self.kernel.is_some() && self.reads.iter().any(Option::is_none)
    }

    /// Starts `read` into the start of `buffer`. There must be room.
    pub fn start(&mut self, tag: T, read: Direct, mut buffer: Buffer) {
        let slot = self.reads.iter().position(Option::is_none).expect("there is room");
        let into = &mut buffer[..read.len().next_multiple_of(SECTOR as usize)];
        let entry = opcode::Read::new(types::Fd(read.file.as_raw_fd()), into.as_mut_ptr(), into.len() as u32);
        let entry = entry.offset(read.range.start).build().user_data(slot as u64);
        self.reads[slot] = Some((tag, read, buffer));
        // SAFETY: the slot keeps the file open and the buffer untouched until `finish` has the completion.
        self.kernel.take_if(|kernel| unsafe { kernel.submission().push(&entry) }.is_err() || enter(kernel, 0).is_err());
    }

    /// Waits for a read to end, if any is under way. Only one that got all its bytes comes with its buffer.
    pub fn finish(&mut self) -> Option<(T, Option<(Direct, Buffer)>)> {
        let any = self.reads.iter().position(Option::is_some)?;
        while let Some(kernel) = &mut self.kernel {
            if let Some(done) = kernel.completion().next() {
                let (tag, read, buffer) = self.reads[done.user_data() as usize].take()?;
                let is_whole = usize::try_from(done.result()).is_ok_and(|count| count >= read.len());
                return Some((tag, is_whole.then_some((read, buffer))));
            }
            self.kernel.take_if(|kernel| enter(kernel, 1).is_err());
        }
        let (tag, _, buffer) = self.reads[any].take()?;
        std::mem::forget(buffer);
        Some((tag, None))
    }
}

/// Submits what is queued, and waits for `count` completions.
fn enter(kernel: &IoUring, count: usize) -> io::Result<usize> {
    loop {
        match kernel.submit_and_wait(count) {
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
