//! To a GPU through rings of pinned buffers: one is filled and checked while the last few are being copied.

use std::collections::VecDeque;
use std::sync::Mutex;

use mega_cache::BLOCK_SIZE;
use mega_drivers::Room;
use mega_drivers::cuda::{Gpu, Pinned};

use super::target::{Target, overlaps};
use crate::Result;
use crate::base::os::numa::{Node, Visit};
use crate::base::runtime::locked;

/// Replies come in small pieces, and are gathered to this size. Each request in flight holds one such buffer.
const PIECE: usize = 512 << 10;

/// The way to one GPU.
pub(crate) struct Uplink {
    pub gpu: &'static Gpu,
    node: Option<Node>,
    /// How many buffers of each size may be left to the GPU before one is waited for.
    depth: usize,
    /// The buffers that no thread is filling, the oldest first.
    blocks: Mutex<VecDeque<Pinned>>,
    pieces: Mutex<VecDeque<Pinned>>,
}

/// Bytes of a reply that have yet to be sent.
pub(crate) struct Gathered {
    buffer: Pinned,
    offset: u64,
    len: usize,
}

impl Uplink {
    pub fn new(gpu: &'static Gpu, depth: usize, set_numa: bool) -> Self {
        let node = gpu.pci_address().filter(|_| set_numa).and_then(|address| Node::of_device(&address));
        Self { gpu, node, depth: depth.max(1), blocks: Mutex::default(), pieces: Mutex::default() }
    }

    /// Keeps this thread on the GPU's NUMA node until the result is dropped.
    pub fn go_near(&self) -> Option<Visit> {
        self.node.as_ref()?.visit()
    }

    fn take(&self, ring: &Mutex<VecDeque<Pinned>>, len: usize) -> Result<Pinned> {
        let oldest = {
            let mut ring = locked(ring);
            if ring.len() >= self.depth { ring.pop_front() } else { None }
        };
        let allocate = || {
            let _near = self.go_near();
            Pinned::allocate(self.gpu, len)
        };
        Ok(oldest.map_or_else(allocate, Ok)?)
    }

    /// Lends a block's worth of pinned memory to `fill`, and starts to copy it to `targets` as the `len` bytes at
    /// `offset` in the file.
    pub fn send_block<T>(
        &self,
        targets: &mut [Target],
        offset: u64,
        len: usize,
        fill: impl FnOnce(&mut [u8]) -> T,
    ) -> Result<T> {
        let mut buffer = self.take(&self.blocks, BLOCK_SIZE as usize)?;
        let filled = fill(buffer.bytes()?);
        send(Gathered { buffer, offset, len }, targets, &self.blocks).map(|()| filled)
    }

    /// Takes the next `bytes` of a block, which lie at `offset`. With `is_last`, leaves nothing unsent.
    pub fn send_piece(
        &self,
        pending: &mut Option<Gathered>,
        targets: &mut [Target],
        mut offset: u64,
        mut bytes: &[u8],
        is_last: bool,
    ) -> Result<()> {
        while !bytes.is_empty() && !targets.is_empty() {
            let mut gathered = match pending.take() {
                Some(gathered) => gathered,
                None => Gathered { buffer: self.take(&self.pieces, PIECE)?, offset, len: 0 },
            };
            let (now, later) = bytes.split_at(bytes.len().min(PIECE - gathered.len));
            gathered.buffer.bytes()?[gathered.len..][..now.len()].copy_from_slice(now);
            (gathered.len, offset, bytes) = (gathered.len + now.len(), offset + now.len() as u64, later);
            if gathered.len == PIECE || is_last {
                send(gathered, targets, &self.pieces)?;
            } else {
                *pending = Some(gathered);
            }
        }
        Ok(())
    }
}

fn send(mut gathered: Gathered, targets: &mut [Target], ring: &Mutex<VecDeque<Pinned>>) -> Result<()> {
    gathered.buffer.send(overlaps(targets, gathered.offset, gathered.len).map(|overlap| match overlap {
        (Room::Device(slice), part) => (slice, part),
        (Room::Host(_), _) => unreachable!("all targets of a read are on its device"),
    }))?;
    locked(ring).push_back(gathered.buffer);
    Ok(())
}
