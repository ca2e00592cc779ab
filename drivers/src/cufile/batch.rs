//! cuFile's batch interface.

use std::ops::Range;
use std::time::Instant;

use super::ffi::{Completion, Functions, Handle, Request, coded, failure};
use super::slot::Slot;
use super::{Direction, GdsFile, padded};
use crate::cuda::Gpu;
use crate::{QUEUE_DEADLINE, Result};

const BATCH_MODE: i32 = 1;
const WAITING: i32 = 0x01;
const PENDING: i32 = 0x02;
const COMPLETE: i32 = 0x10;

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

    /// Moves each span between the file and the slot of the same number. Returns how many bytes of each have moved.
    /// If requests may still be under way after a failure, `slots` is left empty.
    pub fn run(
        &mut self,
        direction: Direction,
        action: &str,
        slots: &mut Vec<Slot>,
        file: &GdsFile,
        spans: &[Range<u64>],
    ) -> Result<Vec<usize>> {
        let request = |(cookie, (span, slot)): (usize, (&Range<u64>, &mut Slot))| Request {
            mode: BATCH_MODE,
            buffer: slot.pointer(),
            file_offset: span.start as i64,
            buffer_offset: 0,
            size: padded(span),
            file: file.handle,
            opcode: direction as i32,
            cookie,
        };
        let mut requests: Vec<_> = spans.iter().zip(&mut *slots).enumerate().map(request).collect();
        // SAFETY: each slot has room for its padded span. They and the requests are kept until all are complete.
        let submitted = unsafe { (self.functions.submit)(self.handle, spans.len() as u32, requests.as_mut_ptr(), 0) };
        let completions =
            submitted.doing("submit a batch").and_then(|()| self.collect(spans.len())).inspect_err(|_| {
                // SAFETY: the handle is alive.
                unsafe { (self.functions.cancel)(self.handle) };
                // Cancelling is only an attempt, so the memory may still be written to.
                std::mem::forget((requests, std::mem::take(slots)));
            })?;
        let moved = |completion: Completion| match (completion.status, completion.result) {
            (COMPLETE, count @ 0..) => Ok(count as usize),
            (_, code @ ..0) => Err(coded(action, code.saturating_neg())),
            (status, _) => Err(failure(action, format_args!("a request ended with the status {status:#x}"))),
        };
        completions.into_iter().map(moved).collect()
    }

    /// Waits for `count` requests, which end in any order. Returns their ends by cookie.
    fn collect(&mut self, count: usize) -> Result<Vec<Completion>> {
        let (mut ended, mut events) = (vec![None; count], vec![Completion::default(); count]);
        let (mut left, deadline) = (count, Instant::now() + QUEUE_DEADLINE);
        while left > 0 {
            if Instant::now() > deadline {
                return Err(failure("finish a batch", format_args!("no answer for {QUEUE_DEADLINE:?}")));
            }
            let (mut got, mut patience) = (left as u32, libc::timespec { tv_sec: 1, tv_nsec: 0 });
            // SAFETY: `events` has room for `got` entries, and all three outlive the call.
            unsafe { (self.functions.collect)(self.handle, 1, &mut got, events.as_mut_ptr(), &mut patience) }
                .doing("finish a batch")?;
            for event in events.iter().take(got as usize).filter(|event| !matches!(event.status, WAITING | PENDING)) {
                let end = ended.get_mut(event.cookie).ok_or_else(|| failure("finish a batch", "an unknown request"))?;
                left -= usize::from(end.replace(*event).is_none());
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
