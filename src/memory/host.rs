//! Host memory for tensors.
//!
//! The tensors of one read share a mapping, so that small ones get huge pages too, but each has pages of its own and
//! gives them back when it is dropped. The smallest are on the heap.
//!
//! The invariant behind each `unsafe` here: the bytes of a `Buffer` are initialised, stay allocated while
//! it lives, and are reachable through no other `Buffer`.
#![allow(unsafe_code)]

use std::alloc::{self, Layout};
use std::fs::File;
use std::io;
use std::ops::{Deref, DerefMut, Range};
use std::sync::Arc;

use memmap2::{MmapOptions, MmapRaw};

use crate::base::os;
use crate::base::ranges::length;
use crate::{Error, ErrorKind, Result};

pub(crate) const HUGE_PAGE: usize = 2 << 20;
/// A buffer below this size goes on the heap, since rounding it up to whole pages would waste too much.
const SMALL: usize = 32 << 10;
const HEAP_ALIGNMENT: usize = 64;

/// Bytes in host memory with one owner, like a `Box<[u8]>` that can come from other places than the heap.
pub(crate) struct Buffer {
    pub(super) start: *mut u8,
    pub(super) len: usize,
    backing: Backing,
}

/// Where a buffer's bytes come from, which decides how they are freed.
enum Backing {
    Heap(Layout),
    /// Whole pages of an anonymous mapping.
    Pages(Arc<MmapRaw>),
    /// A mapped file, or the caller's own memory. Dropping the value frees it.
    Owner(#[expect(dead_code, reason = "it keeps the bytes alive")] Box<dyn Send + Sync>),
}

// SAFETY: a buffer owns its bytes, as a `Box<[u8]>` does.
unsafe impl Send for Buffer {}
// SAFETY: as above.
unsafe impl Sync for Buffer {}

impl Buffer {
    /// Zeroed buffers of these sizes. Each is aligned to 64 bytes, and from 32 KiB on to a page.
    pub fn allocate(sizes: &[u64]) -> Result<Vec<Self>> {
        let page_size = os::page_size();
        let mapped_len = |size: u64| if size < SMALL as u64 { 0 } else { (size as usize).next_multiple_of(page_size) };
        let total = sizes.iter().map(|size| mapped_len(*size)).fold(0, usize::saturating_add);
        let no_memory = |cause: io::Error| {
            let message = format!("cannot allocate {} for tensors: {cause}", bytesize::ByteSize(total as u64));
            Error::new(ErrorKind::NoSpace, message, "load fewer tensors at a time, or borrow them").with_source(cause)
        };
        // One huge page more than is needed, so that the first buffer can start on one.
        let map = MmapOptions::new().len(total.saturating_add(HUGE_PAGE)).map_anon().map_err(no_memory)?;
        let map = Arc::new(MmapRaw::from(map));
        let mut offset = map.as_ptr().align_offset(HUGE_PAGE);
        os::prefer_huge_pages(&map, offset, total / HUGE_PAGE * HUGE_PAGE);

        let mut buffers = Vec::with_capacity(sizes.len());
        for &size in sizes {
            if size < SMALL as u64 {
                buffers.push(Self::on_heap(size as usize));
            } else {
                let start = map.as_mut_ptr().wrapping_add(offset);
                buffers.push(Self { start, len: size as usize, backing: Backing::Pages(map.clone()) });
                offset += mapped_len(size);
            }
        }
        Ok(buffers)
    }

    /// One zeroed buffer, aligned as [`Buffer::allocate`] says.
    pub fn with_len(len: u64) -> Result<Self> {
        if len < SMALL as u64 {
            return Ok(Self::on_heap(len as usize));
        }
        Ok(Self::allocate(&[len])?.remove(0))
    }

    pub fn copy_of(bytes: &[u8]) -> Result<Self> {
        let mut buffer = Self::with_len(bytes.len() as u64)?;
        buffer.copy_from_slice(bytes);
        Ok(buffer)
    }

    fn on_heap(len: usize) -> Self {
        let layout = Layout::from_size_align(len.max(1), HEAP_ALIGNMENT).expect("a small size and a power of two");
        // SAFETY: the size is not zero.
        let start = unsafe { alloc::alloc_zeroed(layout) };
        if start.is_null() {
            alloc::handle_alloc_error(layout);
        }
        Self { start, len, backing: Backing::Heap(layout) }
    }

    /// Maps `ranges` of `file`, copy-on-write. Fails unless they are in order, do not overlap, and lie inside the file.
    ///
    /// The buffers break the module's invariant if the file is changed while they live. A sealed file in the cache
    /// never is. For any other file, call this only if the user has accepted that risk, by asking to borrow.
    pub fn map(file: &File, ranges: &[Range<u64>]) -> io::Result<Vec<Self>> {
        // Without `no_reserve_swap`, a file larger than memory could not be mapped for writing.
        // SAFETY: the file does not change, or the user has accepted that it may, as the doc comment says.
        let map = Arc::new(MmapRaw::from(unsafe { MmapOptions::new().no_reserve_swap().map_copy(file) }?));
        let mut buffers = Vec::with_capacity(ranges.len());
        let mut previous_end = 0;
        for range in ranges {
            if range.start < previous_end || range.end < range.start || range.end > map.len() as u64 {
                return Err(io::ErrorKind::UnexpectedEof.into());
            }
            previous_end = range.end;
            let start = map.as_mut_ptr().wrapping_add(range.start as usize);
            buffers.push(Self { start, len: length(range) as usize, backing: Backing::Owner(Box::new(map.clone())) });
        }
        Ok(buffers)
    }

    /// A buffer over memory that `owner` keeps alive.
    ///
    /// # Safety
    /// The module's invariant must hold for `len` bytes at `start`, until `owner` is dropped.
    pub unsafe fn foreign(start: *mut u8, len: usize, owner: Box<dyn Send + Sync>) -> Self {
        // An empty tensor's address may be null, which that of a slice must never be.
        let start = if len == 0 { std::ptr::dangling_mut() } else { start };
        Self { start, len, backing: Backing::Owner(owner) }
    }
}

/// Copies with non-temporal stores, which bypass the core's caches. That is faster if `to` is not in those caches,
/// since an ordinary store would first read what it overwrites.
pub(super) fn copy_non_temporal(to: &mut [u8], from: &[u8]) {
    assert_eq!(to.len(), from.len());
    #[cfg(target_arch = "x86_64")]
    if to.len() >= SMALL {
        use std::arch::x86_64::{__m128i, _mm_loadu_si128, _mm_sfence, _mm_stream_si128};
        // SAFETY: any bytes are a valid vector.
        let (head, middle, tail) = unsafe { to.align_to_mut::<__m128i>() };
        let (first, rest) = from.split_at(head.len());
        let (vectors, last) = rest.split_at(size_of_val(middle));
        head.copy_from_slice(first);
        tail.copy_from_slice(last);
        // SAFETY: each pointer is from a reference to 16 bytes, those written are aligned, and the fence follows.
        unsafe {
            for (to, from) in middle.iter_mut().zip(vectors.as_chunks::<16>().0) {
                _mm_stream_si128(to, _mm_loadu_si128(from.as_ptr().cast()));
            }
            _mm_sfence();
        }
        return;
    }
    to.copy_from_slice(from);
}

impl std::fmt::Debug for Buffer {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{} bytes at {:?}", self.len, self.start)
    }
}

impl Deref for Buffer {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        // SAFETY: the module's invariant.
        unsafe { std::slice::from_raw_parts(self.start, self.len) }
    }
}

impl AsRef<[u8]> for Buffer {
    fn as_ref(&self) -> &[u8] {
        self
    }
}

impl DerefMut for Buffer {
    fn deref_mut(&mut self) -> &mut [u8] {
        // SAFETY: the module's invariant.
        unsafe { std::slice::from_raw_parts_mut(self.start, self.len) }
    }
}

impl Drop for Buffer {
    fn drop(&mut self) {
        match &self.backing {
            // SAFETY: `start` came from `alloc_zeroed` with this layout.
            Backing::Heap(layout) => unsafe { alloc::dealloc(self.start, *layout) },
            // SAFETY: the buffer starts on a page, and no other shares its last one.
            Backing::Pages(map) => unsafe { os::release_pages(map, self.start.addr() - map.as_ptr().addr(), self.len) },
            Backing::Owner(_) => {}
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_non_temporal_copy_writes_its_bytes_and_no_others() {
        let mut from = vec![0; SMALL + 64];
        fastrand::Rng::with_seed(0).fill(&mut from);
        for (start, len) in (0..17).flat_map(|start| (SMALL - 1..SMALL + 17).map(move |len| (start, len))) {
            let (mut to, mut expected) = (vec![0; from.len()], vec![0; from.len()]);
            copy_non_temporal(&mut to[start..start + len], &from[3..3 + len]);
            expected[start..start + len].copy_from_slice(&from[3..3 + len]);
            assert!(to == expected, "{len} bytes at {start}");
        }
    }
}
