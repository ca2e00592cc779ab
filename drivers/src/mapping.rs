//! Files mapped into memory, which a GPU can read in place once their pages are registered with it.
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
use crate::driver::{Driver, SpanSink, Staged, StagingLayout};
use crate::error::{Error, Result};
use crate::util::{length, locked};

/// Mappings start at multiples of this, which is a multiple of the page size of every system that has a GPU.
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

/// Adds up what registrations cost. Clones share the totals.
#[derive(Clone, Debug, Default)]
pub struct RegistrationMeter(Arc<Mutex<Registrations>>);

impl RegistrationMeter {
    /// The totals so far.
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
    /// Registers `len` bytes at `start`, with these `CU_MEMHOSTREGISTER` flags.
    ///
    /// # Safety
    /// The memory must stay mapped until the registration is dropped.
    pub(crate) unsafe fn new(gpu: &'static Gpu, start: *mut u8, len: usize, flags: u32) -> Result<Self> {
        // SAFETY: the caller keeps the memory mapped.
        let register = || unsafe { (gpu.api.cuMemHostRegister_v2)(start.cast(), len, flags) }.result();
        gpu.call("register host memory", register)?;
        Ok(Self { gpu, start: start.expose_provenance() })
    }

    fn pointer(&self) -> *mut c_void {
        std::ptr::with_exposed_provenance_mut(self.start)
    }
}

impl Drop for Registration {
    fn drop(&mut self) {
        // SAFETY: this is the address that was registered.
        let _ = self
            .gpu
            .call("unregister host memory", || unsafe { (self.gpu.api.cuMemHostUnregister)(self.pointer()) }.result());
    }
}

/// A mapped range of a file that a GPU can read. The file must not be truncated or written to while this lives.
#[derive(Debug)]
pub struct Registered {
    // Dropped before the mapping.
    registration: Registration,
    map: MmapRaw,
    /// Where the range starts in the mapping.
    skip: usize,
    meter: RegistrationMeter,
}

fn cannot_map(error: std::io::Error) -> Error {
    Error::new(format!("cannot map the file: {error}"), "use the nogds backend")
}

impl Registered {
    /// Maps `range`, which must be inside `file` and not empty, and registers its pages.
    pub fn new(gpu: &'static Gpu, file: &File, range: Range<u64>, meter: &RegistrationMeter) -> Result<Self> {
        let start = range.start / GRANULE * GRANULE;
        let mut options = MmapOptions::new();
        options.offset(start).len(length(&(start..range.end)));
        // A driver that cannot register read-only pages takes private ones, at the price of a copy of each.
        let (map, flags) = if gpu.registers_read_only() {
            (options.map_raw_read_only(file), sys::CU_MEMHOSTREGISTER_READ_ONLY)
        } else {
            // SAFETY: whoever makes a `Registered` promises that the file does not change while it lives.
            (unsafe { options.map_copy(file) }.map(MmapRaw::from), 0)
        };
        let map = map.map_err(cannot_map)?;
        let began = Instant::now();
        let flags = flags | sys::CU_MEMHOSTREGISTER_DEVICEMAP;
        // SAFETY: the mapping and its registration are kept together, and the registration is dropped first.
        let registration = unsafe { Registration::new(gpu, map.as_mut_ptr(), map.len(), flags) }?;
        let mut count = locked(&meter.0);
        count.bytes += map.len() as u64;
        count.peak_bytes = count.peak_bytes.max(count.bytes);
        count.time += began.elapsed();
        Ok(Self { registration, map, skip: (range.start - start) as usize, meter: meter.clone() })
    }

    /// The bytes of the range, for the host to read.
    fn bytes(&self) -> &[u8] {
        // SAFETY: the mapping is readable, and the file does not change while a `Registered` lives.
        unsafe { &std::slice::from_raw_parts(self.map.as_ptr(), self.map.len())[self.skip..] }
    }

    /// The address at which the GPU finds the range's first byte.
    pub fn device_address(&self) -> Result<u64> {
        let gpu = self.registration.gpu;
        let mut address = 0;
        // SAFETY: the pointer is registered, and `address` outlives the call.
        let ask =
            || unsafe { (gpu.api.cuMemHostGetDevicePointer_v2)(&mut address, self.registration.pointer(), 0) }.result();
        gpu.call("find registered memory", ask).map(|()| address + self.skip as u64)
    }
}

impl Drop for Registered {
    fn drop(&mut self) {
        locked(&self.meter.0).bytes -= self.map.len() as u64;
    }
}

/// A driver that reads by mapping each span, and registers it with the GPU for as long as it is copied from.
pub struct Mapper {
    gpu: Option<&'static Gpu>,
    most_bytes: u64,
    /// Why registering has been given up, if it has. CUDA then stages the copies itself.
    pub refused: std::sync::OnceLock<Error>,
}

impl Mapper {
    /// A driver for copies to `gpu`, or else to the host, with at most `most_bytes` registered at once.
    pub fn new(gpu: Option<&'static Gpu>, most_bytes: u64) -> Self {
        Self { gpu, most_bytes, refused: Default::default() }
    }

    /// Maps and registers `span`. `None` if there is no GPU, or if registering has failed, this time or before.
    fn register(&self, file: &File, span: Range<u64>) -> Option<Registered> {
        let gpu = self.gpu.filter(|_| self.refused.get().is_none())?;
        match Registered::new(gpu, file, span, &RegistrationMeter::default()) {
            Ok(registered) => Some(registered),
            Err(error) => {
                let _ = self.refused.set(error);
                None
            }
        }
    }
}

impl Driver for Mapper {
    type File = File;
    type Lane = ();

    fn shape(&self) -> StagingLayout {
        // Some lanes fault pages in and register them while others copy.
        const LANES: u64 = 4;
        let span = (self.most_bytes / LANES / GRANULE).clamp(1, 1024) * GRANULE;
        StagingLayout { lanes: LANES as usize, batch: 1, span, alignment: GRANULE }
    }

    fn open(&self, file: File, _: &Path) -> Result<File> {
        Ok(file)
    }

    fn lane(&self) -> Result<()> {
        Ok(())
    }

    fn read(&self, (): &mut (), file: &File, spans: &[Range<u64>], sink: &mut SpanSink) -> Result<()> {
        for (number, span) in spans.iter().cloned().enumerate() {
            match self.register(file, span.clone()) {
                Some(registered) => sink(number, Staged::Host(registered.bytes()))?,
                None => sink(number, Staged::Host(&map(file, span)?))?,
            }
        }
        Ok(())
    }
}

/// Maps `range` of `file` for the host alone.
fn map(file: &File, range: Range<u64>) -> Result<Mmap> {
    // SAFETY: a `Mapper` only copies out of the mapping, and by choosing this backend its user has accepted that the
    // file must not change meanwhile.
    unsafe { MmapOptions::new().offset(range.start).len(length(&range)).map(file) }.map_err(cannot_map)
}
