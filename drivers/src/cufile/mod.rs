//! GPUDirect Storage. Tensors are seldom aligned in a file, so aligned spans go to registered staging buffers.
#![allow(unsafe_code)]

mod batch;
mod ffi;
mod probe;
mod slot;

use std::fs::File;
use std::ops::Range;
use std::os::fd::AsRawFd;
use std::path::Path;
use std::sync::OnceLock;

use self::batch::Batch;
use self::ffi::{Descriptor, DescriptorHandle, Functions, Handle, coded, failure};
pub use self::probe::{check_direct_path, check_hazards, describe};
use self::slot::Slot;
use crate::cuda::Gpu;
use crate::{Driver, Error, Place, Result, Room, Shape, length};

/// Offsets, sizes and addresses must be multiples of this to go direct.
const ALIGNMENT: u64 = 4096;

/// How reads and writes are given to cuFile.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Engine {
    /// One call at a time from each of many threads.
    #[default]
    Mt,
    /// In batches.
    Batch,
}

/// Whether cuFile may serve a request by ordinary system calls, which it calls compatibility mode.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Compat {
    /// As cuFile's own configuration says.
    #[default]
    Auto,
    /// Always.
    On,
    /// Never: go direct or fail.
    Off,
}

/// What is known of the way that cuFile's bytes take.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Mode {
    /// From storage to the GPU by DMA.
    Direct,
    /// By ordinary system calls. This is not GPUDirect Storage.
    Compat,
    /// DMA is possible, but cuFile may use compatibility mode for a file and not say so.
    Unknown,
}

/// How the `gds` backend works. Start from the default, and set fields.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Settings {
    /// How requests are given to cuFile.
    pub engine: Engine,
    /// Whether it may use ordinary system calls. The first use of cuFile decides this for the process.
    pub compat: Compat,
    /// The most threads of the `mt` engine.
    pub thread_count: usize,
    /// The most batches under way.
    pub batch_pool_size: usize,
    /// The most requests in a batch.
    pub batch_limit: usize,
    /// The most bytes in a request.
    pub max_request_size: u64,
}

impl Default for Settings {
    fn default() -> Self {
        let (engine, compat) = Default::default();
        Self { engine, compat, thread_count: 16, batch_pool_size: 16, batch_limit: 128, max_request_size: 16 << 20 }
    }
}

/// cuFile, set up for one destination.
pub struct Gds {
    functions: &'static Functions,
    gpu: Option<&'static Gpu>,
    engine: Engine,
    mode: Mode,
    storage: u32,
    shape: Shape,
    /// Why a batch was given up. Its buffers were leaked, so no more are made.
    lost: OnceLock<Error>,
}

/// A file that is registered with cuFile.
pub struct GdsFile {
    functions: &'static Functions,
    handle: Handle,
    _file: File,
}

// SAFETY: cuFile's file handles may be used from many threads.
unsafe impl Send for GdsFile {}
// SAFETY: as above.
unsafe impl Sync for GdsFile {}

impl Drop for GdsFile {
    fn drop(&mut self) {
        // SAFETY: the handle is registered, and no call is using it.
        unsafe { (self.functions.deregister_file)(self.handle) };
    }
}

/// Staging buffers, which are made as they are needed.
pub struct Lane {
    batch: Option<Batch>,
    slots: Vec<Slot>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Direction {
    Read = 0,
    Write = 1,
}

impl Gds {
    /// Opens the driver, for memory of `gpu` or else of the host. At most `staging` bytes of it are taken.
    pub fn new(gpu: Option<&'static Gpu>, settings: Settings, staging: u64) -> Result<Self> {
        let opened = probe::open(gpu, settings.compat)?;
        let mode = if gpu.is_some() { opened.mode } else { Mode::Compat };
        let refusal = match (settings.compat, mode) {
            (Compat::Off, Mode::Compat) => Some("it has no direct path here, and compat mode is off"),
            (Compat::Off, Mode::Unknown) => {
                Some("compat mode cannot be turned off; set allow_compat_mode in cufile.json")
            }
            (Compat::On, Mode::Direct | Mode::Unknown) => {
                Some("this process has already started it without compat mode")
            }
            _ => None,
        };
        if let Some(refusal) = refusal {
            return Err(failure("be used", refusal));
        }
        let span = (settings.max_request_size.min(staging) / ALIGNMENT).max(1) * ALIGNMENT;
        let slots = (staging / span).max(1) as usize;
        let (lanes, batch) = match settings.engine {
            Engine::Mt => (settings.thread_count.clamp(1, slots), 1),
            Engine::Batch => {
                let lanes = settings.batch_pool_size.clamp(1, slots.div_ceil(4));
                (lanes, settings.batch_limit.clamp(1, opened.max_batch.min(slots / lanes)))
            }
        };
        let shape = Shape { lanes, batch, span, alignment: ALIGNMENT };
        Ok(Self {
            functions: opened.functions,
            gpu,
            engine: settings.engine,
            mode,
            storage: opened.storage,
            shape,
            lost: OnceLock::new(),
        })
    }

    /// The way that the bytes take.
    pub fn mode(&self) -> Mode {
        self.mode
    }

    /// Whether the driver has a direct path for a filesystem of this type, as the mount table spells it.
    pub fn goes_direct_on(&self, filesystem: &str) -> bool {
        // The bits of `CUfileDriverStatusFlags`. 4 to 8 and 11 are kinds of block device.
        let bits: &[u32] = match filesystem {
            "lustre" => &[0],
            "wekafs" => &[1],
            "nfs" | "nfs4" => &[2],
            "gpfs" => &[3],
            "ext4" | "xfs" => &[4, 5, 6, 7, 8, 11],
            "beegfs" => &[9],
            "scatefs" => &[12],
            "virtiofs" => &[13],
            _ => &[],
        };
        bits.iter().any(|bit| self.storage & 1 << bit != 0)
    }

    /// Has `fill` put each span's bytes in staging memory, and writes them. The file may grow up to 4 KiB past the end
    /// of the last span.
    pub fn write(
        &self,
        lane: &mut Lane,
        file: &GdsFile,
        spans: &[Range<u64>],
        mut fill: impl FnMut(usize, Room<'_>) -> Result<()>,
    ) -> Result<()> {
        self.prepare(lane, spans)?;
        (0..spans.len()).try_for_each(|number| fill(number, lane.slots[number].staging(length(&spans[number]))))?;
        self.transfer(Direction::Write, lane, file, spans)
    }

    fn prepare(&self, lane: &mut Lane, spans: &[Range<u64>]) -> Result<()> {
        assert!(spans.len() <= self.shape.batch && spans.iter().all(|span| length(span) as u64 <= self.shape.span));
        self.lost.get().cloned().map_or(Ok(()), Err)?;
        while lane.slots.len() < spans.len() {
            lane.slots.push(Slot::new(self.functions, self.gpu, self.shape.span as usize)?);
        }
        Ok(())
    }

    /// Moves each span between the file and the slot of the same number.
    fn transfer(&self, direction: Direction, lane: &mut Lane, file: &GdsFile, spans: &[Range<u64>]) -> Result<()> {
        let _current = self.gpu.map(Gpu::enter).transpose()?;
        let (call, action) = match direction {
            Direction::Read => (self.functions.read, "read"),
            Direction::Write => (self.functions.write, "write"),
        };
        let moved = match &mut lane.batch {
            Some(batch) => batch.run(direction, action, &mut lane.slots, file, spans).inspect_err(|error| {
                if lane.slots.is_empty() {
                    self.lost.get_or_init(|| error.clone());
                }
            })?,
            None => vec![0; spans.len()],
        };
        // This is all of the `mt` engine's work, and what short transfers have left of a batch's.
        for ((span, slot), mut done) in spans.iter().zip(&mut lane.slots).zip(moved) {
            while done < length(span) {
                let (rest, offset) = (padded(span) - done, span.start as i64 + done as i64);
                // SAFETY: the slot has room for the padded span, and is borrowed for the call.
                match unsafe { call(file.handle, slot.pointer(), rest, offset, done as i64) } {
                    count @ 1.. => done += count as usize,
                    0 => return Err(Error::new("the file ends early", "check that nothing is writing to it")),
                    -1 => match std::io::Error::last_os_error() {
                        error if error.kind() == std::io::ErrorKind::Interrupted => {}
                        error => return Err(failure(action, error)),
                    },
                    code => return Err(coded(action, code.saturating_neg())),
                }
            }
        }
        Ok(())
    }
}

fn padded(span: &Range<u64>) -> usize {
    length(span).next_multiple_of(ALIGNMENT as usize)
}

impl Driver for Gds {
    type File = GdsFile;
    type Lane = Lane;

    fn shape(&self) -> Shape {
        self.shape
    }

    fn open(&self, file: File, _: &Path) -> Result<GdsFile> {
        const OPAQUE_FD: i32 = 1;
        let (_current, mut handle) = (self.gpu.map(Gpu::enter).transpose()?, std::ptr::null_mut());
        let descriptor = DescriptorHandle(file.as_raw_fd());
        let mut descriptor = Descriptor { kind: OPAQUE_FD, handle: descriptor, operations: std::ptr::null() };
        // SAFETY: both outlive the call, and the file stays open for as long as the handle lives.
        unsafe { (self.functions.register_file)(&mut handle, &mut descriptor) }.doing("register the file")?;
        Ok(GdsFile { functions: self.functions, handle, _file: file })
    }

    fn lane(&self) -> Result<Lane> {
        let _current = self.gpu.map(Gpu::enter).transpose()?;
        let batch = (self.engine == Engine::Batch).then(|| Batch::new(self.functions, self.gpu, self.shape.batch));
        Ok(Lane { batch: batch.transpose()?, slots: Vec::new() })
    }

    fn read(&self, lane: &mut Lane, file: &GdsFile, spans: &[Range<u64>], place: &mut Place) -> Result<()> {
        self.prepare(lane, spans)?;
        self.transfer(Direction::Read, lane, file, spans)?;
        (0..spans.len()).try_for_each(|number| place(number, lane.slots[number].staging(length(&spans[number])).into()))
    }
}
