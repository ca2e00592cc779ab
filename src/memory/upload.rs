//! Copies bytes to a GPU through page-locked host buffers, so that one is being filled and checked while the last few
//! are still being copied.
//!
//! A copy is only started here. A buffer waits for its own copy before it is filled again, but whoever wants to use the
//! tensors must first call [`Gpu::finish_copies`].

use std::collections::VecDeque;
use std::sync::Mutex;

use mega_cache::BLOCK_SIZE;
use mega_drivers::Writable;
use mega_drivers::cuda::{Gpu, PageLockedBuffer};

use super::target::{Target, overlaps};
use crate::Result;
use crate::base::os::numa::{AffinityGuard, NumaNode};
use crate::base::runtime::locked;

/// Replies from a store arrive in small pieces, which are collected to this size before they are copied. Each request
/// in flight holds one such buffer.
const REPLY_BUFFER: usize = 512 << 10;

/// Uploads to one GPU. Any number of threads may use it at once.
pub(crate) struct GpuUploader {
    pub gpu: &'static Gpu,
    /// The NUMA node nearest to the GPU, if threads are to run there.
    node: Option<NumaNode>,
    /// How many buffers of each size may be left to the GPU before the oldest is waited for and used again.
    depth: usize,
    /// The buffers for blocks read from disk that no thread is filling, the oldest first.
    block_buffers: Mutex<VecDeque<PageLockedBuffer>>,
    /// The buffers for replies that no thread is filling, the oldest first.
    reply_buffers: Mutex<VecDeque<PageLockedBuffer>>,
}

/// Bytes in a page-locked buffer that have yet to be copied to the GPU.
pub(crate) struct PendingUpload {
    buffer: PageLockedBuffer,
    /// Where they start in the file.
    offset: u64,
    len: usize,
}

impl GpuUploader {
    /// `depth` is the number of copies that may be under way. With `set_numa`, threads can be kept near the GPU.
    pub fn new(gpu: &'static Gpu, depth: usize, set_numa: bool) -> Self {
        let node = gpu.pci_address().filter(|_| set_numa).and_then(|address| NumaNode::of_device(&address));
        Self { gpu, node, depth: depth.max(1), block_buffers: Mutex::default(), reply_buffers: Mutex::default() }
    }

    /// Keeps this thread on the GPU's NUMA node until the result is dropped.
    pub fn run_near_gpu(&self) -> Option<AffinityGuard> {
        self.node.as_ref()?.confine_thread()
    }

    /// The oldest buffer in `queue` if that is full, or else a new one of `len` bytes.
    fn take_buffer(&self, queue: &Mutex<VecDeque<PageLockedBuffer>>, len: usize) -> Result<PageLockedBuffer> {
        let oldest = {
            let mut queue = locked(queue);
            if queue.len() >= self.depth { queue.pop_front() } else { None }
        };
        if let Some(buffer) = oldest {
            return Ok(buffer);
        }
        // Pages are allocated on the node where the thread runs.
        let _near_gpu = self.run_near_gpu();
        Ok(PageLockedBuffer::allocate(self.gpu, len)?)
    }

    /// Calls `fill` to put the `len` bytes at `offset` in the file at the start of a block-sized buffer, then starts to
    /// copy them to `targets`. Returns what `fill` returns.
    pub fn send_block<T>(
        &self,
        targets: &mut [Target],
        offset: u64,
        len: usize,
        fill: impl FnOnce(&mut [u8]) -> T,
    ) -> Result<T> {
        let mut buffer = self.take_buffer(&self.block_buffers, BLOCK_SIZE as usize)?;
        let outcome = fill(buffer.bytes()?);
        PendingUpload { buffer, offset, len }.start(targets, &self.block_buffers)?;
        Ok(outcome)
    }

    /// Adds the next `bytes` of a reply, which lie at `offset` in the file, to `pending`, and starts to copy that to
    /// `targets` whenever it is full. Set `is_last` for the last bytes of a block, so that none stay pending.
    pub fn send_piece(
        &self,
        pending: &mut Option<PendingUpload>,
        targets: &mut [Target],
        mut offset: u64,
        mut bytes: &[u8],
        is_last: bool,
    ) -> Result<()> {
        while !bytes.is_empty() && !targets.is_empty() {
            let mut upload = match pending.take() {
                Some(upload) => upload,
                None => PendingUpload { buffer: self.take_buffer(&self.reply_buffers, REPLY_BUFFER)?, offset, len: 0 },
            };
            let (fitting, rest) = bytes.split_at(bytes.len().min(REPLY_BUFFER - upload.len));
            upload.buffer.bytes()?[upload.len..][..fitting.len()].copy_from_slice(fitting);
            upload.len += fitting.len();
            offset += fitting.len() as u64;
            bytes = rest;
            if upload.len == REPLY_BUFFER || is_last {
                upload.start(targets, &self.reply_buffers)?;
            } else {
                *pending = Some(upload);
            }
        }
        Ok(())
    }
}

impl PendingUpload {
    /// Starts the copies to `targets`, and puts the buffer at the end of `queue`.
    fn start(mut self, targets: &mut [Target], queue: &Mutex<VecDeque<PageLockedBuffer>>) -> Result<()> {
        let copies = overlaps(targets, self.offset, self.len).map(|(destination, part)| match destination {
            Writable::Device(to) => (to, part),
            Writable::Host(_) => unreachable!("all targets of a read are on its device"),
        });
        self.buffer.send(copies)?;
        locked(queue).push_back(self.buffer);
        Ok(())
    }
}
