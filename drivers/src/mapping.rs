//! Files as memory, which a GPU can read in place once its pages are registered.
//!
//! Each registration has a mapping of its own. So two never overlap, even where they share a page of the file, and
//! dropping one discards its pages from the process.
#![allow(unsafe_code)]

use std::ffi::c_void;
use std::fs::File;
use std::ops::Range;
use std::path::Path;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use cudarc::driver::sys;
use memmap2::{Mmap, MmapOptions, MmapRaw};

use crate::cuda::Gpu;
use crate::{Driver, Error, Place, Result, Shape, Staged, length, locked};

/// A multiple of the page size of every system that has a GPU.
const GRANULE: u64 = 64 << 10;

/// What registering pages with a GPU has cost.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Registrations {
    /// Bytes that are registered now.
    pub bytes: u64,
    /// The most that were at one time.
    pub peak_bytes: u64,
    /// Time spent in registering, summed over threads.
    pub time: Duration,
}

/// Counts registrations. Clones share the count.
#[derive(Clone, Debug, Default)]
pub struct Meter(Arc<Mutex<Registrations>>);

impl Meter {
    /// The count so far.
    pub fn read(&self) -> Registrations {
        *locked(&self.0)
    }
}

/// Host memory that is registered with a GPU until this is dropped.
#[derive(Debug)]
pub(crate) struct Registration {
    gpu: &'static Gpu,
    start: usize,
}

impl Registration {
    /// # Safety
    /// The memory must stay mapped until the registration is dropped.
    pub(crate) unsafe fn new(gpu: &'static Gpu, start: *mut u8, len: usize, flags: u32) -> Result<Self> {
        // SAFETY: the caller's promise.
        gpu.call("register host memory", || unsafe { sys::cuMemHostRegister_v2(start.cast(), len, flags) }.result())?;
        Ok(Self { gpu, start: start.expose_provenance() })
    }

    fn pointer(&self) -> *mut c_void {
        std::ptr::with_exposed_provenance_mut(self.start)
    }
}

impl Drop for Registration {
    fn drop(&mut self) {
        // SAFETY: this is the address that was registered.
        let _ =
            self.gpu.call("unregister host memory", || unsafe { sys::cuMemHostUnregister(self.pointer()) }.result());
    }
}

/// A range of a file, mapped, that a GPU can read. The file must not be truncated or written to while this lives.
#[derive(Debug)]
pub struct Registered {
    // Dropped before the mapping.
    registration: Registration,
    map: MmapRaw,
    /// Where the range starts in the mapping.
    skip: usize,
    meter: Meter,
}

fn cannot_map(error: std::io::Error) -> Error {
    Error::new(format!("cannot map the file: {error}"), "use the nogds backend")
}

impl Registered {
    /// Maps `range`, which must be inside `file` and not empty, and registers its pages.
    pub fn new(gpu: &'static Gpu, file: &File, range: Range<u64>, meter: &Meter) -> Result<Self> {
        let start = range.start / GRANULE * GRANULE;
        let mut options = MmapOptions::new();
        options.offset(start).len(length(&(start..range.end)));
        // A driver that cannot register read-only pages takes private ones, at the price of a copy of each.
        let (map, flags) = if gpu.registers_read_only() {
            (options.map_raw_read_only(file), sys::CU_MEMHOSTREGISTER_READ_ONLY)
        } else {
            // SAFETY: the type's rule about the file.
            (unsafe { options.map_copy(file) }.map(MmapRaw::from), 0)
        };
        let (map, began) = (map.map_err(cannot_map)?, Instant::now());
        let flags = flags | sys::CU_MEMHOSTREGISTER_DEVICEMAP;
        // SAFETY: the two are kept together, and dropped in the right order.
        let registration = unsafe { Registration::new(gpu, map.as_mut_ptr(), map.len(), flags) }?;
        let mut count = locked(&meter.0);
        count.bytes += map.len() as u64;
        (count.peak_bytes, count.time) = (count.peak_bytes.max(count.bytes), count.time + began.elapsed());
        Ok(Self { registration, map, skip: (range.start - start) as usize, meter: meter.clone() })
    }

    /// The range, for the host.
    fn bytes(&self) -> &[u8] {
        // SAFETY: the mapping is readable, and by the type's rule nothing changes it.
        unsafe { &std::slice::from_raw_parts(self.map.as_ptr(), self.map.len())[self.skip..] }
    }

    /// Where the GPU finds the range's first byte.
    pub fn device_address(&self) -> Result<u64> {
        let mut address = 0;
        // SAFETY: the pointer is registered, and `address` outlives the call.
        let ask =
            || unsafe { sys::cuMemHostGetDevicePointer_v2(&mut address, self.registration.pointer(), 0) }.result();
        self.registration.gpu.call("find registered memory", ask).map(|()| address + self.skip as u64)
    }
}

impl Drop for Registered {
    fn drop(&mut self) {
        locked(&self.meter.0).bytes -= self.map.len() as u64;
    }
}

/// Maps `range` of `file` for the host alone. The file must not be truncated or written to while the mapping lives.
pub fn map(file: &File, range: Range<u64>) -> Result<Mmap> {
    // SAFETY: the caller has taken that risk by asking for a mapping.
    unsafe { MmapOptions::new().offset(range.start).len(length(&range)).map(file) }.map_err(cannot_map)
}

/// Reads by mapping each span and registering it, for as long as it is copied from.
pub struct Mapper {
    gpu: Option<&'static Gpu>,
    most_bytes: u64,
    /// Why registering has been given up, if it has. The driver then stages the copies itself.
    pub refused: std::sync::OnceLock<Error>,
}

impl Mapper {
    /// For copies to `gpu`, or else to the host, with at most `most_bytes` registered at once.
    pub fn new(gpu: Option<&'static Gpu>, most_bytes: u64) -> Self {
        Self { gpu, most_bytes, refused: Default::default() }
    }
}

impl Driver for Mapper {
    type File = File;
    type Lane = ();

    fn shape(&self) -> Shape {
        // Some lanes fault pages in and register them while others copy.
        const LANES: u64 = 4;
        let span = (self.most_bytes / LANES / GRANULE).clamp(1, 1024) * GRANULE;
        Shape { lanes: LANES as usize, batch: 1, span, alignment: GRANULE }
    }

    fn open(&self, file: File, _: &Path) -> Result<File> {
        Ok(file)
    }

    fn lane(&self) -> Result<()> {
        Ok(())
    }

    fn read(&self, (): &mut (), file: &File, spans: &[Range<u64>], place: &mut Place) -> Result<()> {
        for (number, span) in spans.iter().cloned().enumerate() {
            let gpu = self.gpu.filter(|_| self.refused.get().is_none());
            let registered = gpu.map(|gpu| Registered::new(gpu, file, span.clone(), &Meter::default()));
            match registered.and_then(|tried| tried.map_err(|error| self.refused.set(error)).ok()) {
                Some(registered) => place(number, Staged::Host(registered.bytes()))?,
                None => place(number, Staged::Host(&map(file, span)?))?,
            }
        }
        Ok(())
    }
}
