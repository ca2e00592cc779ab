//! cuFile's batch interface, which takes many requests in one call and completes them in any order.
#![allow(unsafe_code)]

use std::ops::Range;
use std::time::Instant;

use super::buffer::{StagingBuffer, padded_length};
use super::ffi::{Completion, Direction, Functions, Handle, IoParams, coded_failure, failure};
use super::file::GdsFile;
use crate::cuda::Gpu;
use crate::driver::QUEUE_DEADLINE;
use crate::error::Result;

/// cuFile's `CUFILE_BATCH`.
const BATCH_MODE: i32 = 1;
// The values of `CUfileStatus_t` that are told apart here.
const WAITING: i32 = 0x01;
const PENDING: i32 = 0x02;
const COMPLETE: i32 = 0x10;

/// A handle that takes one batch of requests at a time.
pub(super) struct Batch {
    functions: &'static Functions,
    gpu: Option<&'static Gpu>,
    handle: Handle,
}

// SAFETY: a batch may be used from any thread, by one at a time.
unsafe impl Send for Batch {}

impl Batch {
    pub fn new(functions: &'static Functions, gpu: Option<&'static Gpu>, requests: usize) -> Result<Self> {
        let mut handle = std::ptr::null_mut();
        // SAFETY: `handle` outlives the call.
        unsafe { (functions.make_batch)(&mut handle, requests as u32) }.doing("set up a batch")?;
        Ok(Self { functions, gpu, handle })
    }

    /// Moves each span between the file and the buffer with the same index. Returns how many bytes of each have moved.
    ///
    /// If requests may still be under way after a failure, the buffers are leaked, and `buffers` is left empty.
    pub fn run(
        &mut self,
        direction: Direction,
        buffers: &mut Vec<StagingBuffer>,
        file: &GdsFile,
        spans: &[Range<u64>],
    ) -> Result<Vec<usize>> {
        let action = direction.verb();
        let request = |(cookie, (span, buffer)): (usize, (&Range<u64>, &mut StagingBuffer))| IoParams {
            mode: BATCH_MODE,
            buffer: buffer.pointer(),
            file_offset: span.start as i64,
            buffer_offset: 0,
            size: padded_length(span),
            file: file.handle,
            opcode: direction as i32,
            cookie,
        };
        let mut requests: Vec<_> = spans.iter().zip(&mut *buffers).enumerate().map(request).collect();
        // SAFETY: each buffer has room for its padded span. They and the requests are kept until all are complete.
        let submitted = unsafe { (self.functions.submit)(self.handle, spans.len() as u32, requests.as_mut_ptr(), 0) };
        let completions =
            submitted.doing("submit a batch").and_then(|()| self.collect(spans.len())).inspect_err(|_| {
                // SAFETY: the handle is alive.
                unsafe { (self.functions.cancel)(self.handle) };
                // Cancelling is only an attempt, so the memory may still be written to.
                std::mem::forget((requests, std::mem::take(buffers)));
            })?;
        let moved = |completion: Completion| match (completion.status, completion.result) {
            (COMPLETE, count @ 0..) => Ok(count as usize),
            (_, code @ ..0) => Err(coded_failure(action, code.saturating_neg())),
            (status, _) => Err(failure(action, format_args!("a request ended with the status {status:#x}"))),
        };
        completions.into_iter().map(moved).collect()
    }

    /// Waits for `count` requests, which end in any order. Returns their completions in the order of the requests.
    fn collect(&mut self, count: usize) -> Result<Vec<Completion>> {
        let deadline = Instant::now() + QUEUE_DEADLINE;
        let mut ended = vec![None; count];
        let mut events = vec![Completion::default(); count];
        let mut left = count;
        while left > 0 {
            if Instant::now() > deadline {
                return Err(failure("finish a batch", format_args!("no answer for {QUEUE_DEADLINE:?}")));
            }
            let mut got = left as u32;
            let mut timeout = libc::timespec { tv_sec: 1, tv_nsec: 0 };
            // SAFETY: `events` has room for `got` entries, and all three outlive the call.
            unsafe { (self.functions.collect)(self.handle, 1, &mut got, events.as_mut_ptr(), &mut timeout) }
                .doing("finish a batch")?;
            for event in events.iter().take(got as usize).filter(|event| !matches!(event.status, WAITING | PENDING)) {
                let end = ended.get_mut(event.cookie).ok_or_else(|| failure("finish a batch", "an unknown request"))?;
                if end.replace(*event).is_none() {
                    left -= 1;
                }
            }
        }
        Ok(ended.into_iter().flatten().collect())
    }
}

impl Drop for Batch {
    fn drop(&mut self) {
        if let Ok(_current) = self.gpu.map(Gpu::enter).transpose() {
            // SAFETY: the handle is alive, and is not used again.
            unsafe { (self.functions.destroy_batch)(self.handle) };
        }
    }
}
