//! The [`Driver`] trait, and the memory that passes through it.
//!
//! A *span* is an aligned range of a file. A *batch* is the spans of one call. A *lane* is what one thread needs to
//! read batches: its own staging memory and queue.

use std::fs::File;
use std::ops::Range;
use std::path::Path;

use crate::cuda::DeviceSlice;
use crate::error::Result;

/// How long a queue of reads may go without an answer.
#[cfg(any(target_os = "linux", windows))]
pub(crate) const QUEUE_DEADLINE: std::time::Duration = std::time::Duration::from_secs(60);

/// A way to read spans of files into staging memory.
pub trait Driver: Send + Sync + 'static {
    /// A file that is ready to be read by this driver.
    type File: Send + Sync;
    /// One thread's staging memory and queue. After a failure, drop it and make another.
    type Lane: Send;

    /// How much work the driver takes at once.
    fn shape(&self) -> StagingLayout;

    /// Makes `file`, which is or was at `path`, ready to be read.
    fn open(&self, file: File, path: &Path) -> Result<Self::File>;

    /// Makes a new lane.
    fn lane(&self) -> Result<Self::Lane>;

    /// Reads `spans`, and gives each to `sink`. They must fit the driver's [`StagingLayout`], and lie inside the file.
    fn read(&self, lane: &mut Self::Lane, file: &Self::File, spans: &[Range<u64>], sink: &mut SpanSink) -> Result<()>;
}

/// How a driver's staging memory is divided. Its size is `lanes * batch * span`.
#[derive(Clone, Copy, Debug)]
pub struct StagingLayout {
    /// The most threads that may read at once, each with its own lane.
    pub lanes: usize,
    /// The most spans in one call.
    pub batch: usize,
    /// The most bytes in one span. It is a multiple of `alignment`.
    pub span: u64,
    /// Each span must start at a multiple of this.
    pub alignment: u64,
}

/// Takes a span's index in its batch, and its bytes. It must be done with the bytes when it returns.
pub type SpanSink<'a> = dyn FnMut(usize, Staged<'_>) -> Result<()> + 'a;

/// Bytes to copy from, such as a span that a driver has read.
#[derive(Clone, Copy)]
pub enum Staged<'a> {
    /// In host memory.
    Host(&'a [u8]),
    /// In a GPU's memory.
    Device(DeviceSlice<'a>),
}

impl Staged<'_> {
    /// The bytes `range` of these.
    pub fn part(self, range: Range<usize>) -> Self {
        match self {
            Self::Host(bytes) => Self::Host(&bytes[range]),
            Self::Device(slice) => Self::Device(slice.part(range)),
        }
    }
}

/// Memory to copy into.
pub enum Writable<'a> {
    /// In host memory.
    Host(&'a mut [u8]),
    /// In a GPU's memory.
    Device(DeviceSlice<'a>),
}

impl Writable<'_> {
    /// Copies `source`, which has the same length, into this memory. A copy within a GPU is only started, and
    /// [`Gpu::finish_copies`](crate::cuda::Gpu::finish_copies) waits for it.
    pub fn fill(self, source: Staged<'_>) -> Result<()> {
        match (self, source) {
            (Self::Host(to), Staged::Host(from)) => to.copy_from_slice(from),
            (Self::Host(to), Staged::Device(from)) => from.read(to)?,
            (Self::Device(to), Staged::Host(from)) => to.gpu().write(&[(to, from)])?,
            (Self::Device(to), Staged::Device(from)) => to.start_copy(from)?,
        }
        Ok(())
    }
}

impl<'a> From<Writable<'a>> for Staged<'a> {
    fn from(memory: Writable<'a>) -> Self {
        match memory {
            Writable::Host(bytes) => Self::Host(bytes),
            Writable::Device(slice) => Self::Device(slice),
        }
    }
}
