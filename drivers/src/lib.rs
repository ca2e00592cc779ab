//! Vendors' libraries behind safe types. Each is loaded when it is first needed, so one build serves every machine.
//! Knows nothing of models, caches or networks.
//!
//! [`cuda`] gives device and pinned memory. The others are [`Driver`]s, which bring spans of a file into staging memory
//! of their own, from where the caller copies what it wants.

pub mod cuda;
#[cfg(target_os = "linux")]
pub mod cufile;
#[cfg(windows)]
pub mod dstorage;
#[cfg(target_os = "linux")]
mod library;
pub mod mapping;
#[cfg(target_os = "linux")]
pub mod usrbio;

use std::fs::File;
use std::ops::Range;
use std::path::Path;
use std::sync::{Mutex, MutexGuard, PoisonError};

use crate::cuda::DeviceSlice;

/// A driver is absent, or has failed.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{message}")]
pub struct Error {
    /// The cause.
    pub message: String,
    /// What to do next.
    pub hint: &'static str,
}

/// The result of a call to a driver.
pub type Result<T> = std::result::Result<T, Error>;

impl Error {
    fn new(message: impl Into<String>, hint: &'static str) -> Self {
        Self { message: message.into(), hint }
    }
}

/// How much work a driver takes at once. Its staging memory is the product of the first three.
#[derive(Clone, Copy, Debug)]
pub struct Shape {
    /// Threads, each with a lane.
    pub lanes: usize,
    /// The most spans in one call.
    pub batch: usize,
    /// The most bytes in a span. A multiple of `alignment`.
    pub span: u64,
    /// A span starts at a multiple of this.
    pub alignment: u64,
}

/// A span of a file, where a driver has put it.
#[derive(Clone, Copy)]
pub enum Staged<'a> {
    /// In host memory.
    Host(&'a [u8]),
    /// In a GPU's memory.
    Device(DeviceSlice<'a>),
}

/// Memory to be written.
pub enum Room<'a> {
    /// On the host.
    Host(&'a mut [u8]),
    /// On a GPU.
    Device(DeviceSlice<'a>),
}

impl Room<'_> {
    /// Copies `source`, of the same length, here. A copy within a GPU is only started: see [`cuda::Gpu::finish_copies`].
    pub fn fill(self, source: Staged<'_>) -> Result<()> {
        match (self, source) {
            (Self::Host(room), Staged::Host(bytes)) => room.copy_from_slice(bytes),
            (Self::Host(room), Staged::Device(slice)) => slice.read(room)?,
            (Self::Device(room), Staged::Host(bytes)) => room.gpu().write(&[(room, bytes)])?,
            (Self::Device(room), Staged::Device(slice)) => room.start_copy(slice)?,
        }
        Ok(())
    }
}

impl<'a> From<Room<'a>> for Staged<'a> {
    fn from(room: Room<'a>) -> Self {
        match room {
            Room::Host(bytes) => Self::Host(bytes),
            Room::Device(slice) => Self::Device(slice),
        }
    }
}

/// Takes a span's number in its batch, and its bytes. It must be done with them when it returns.
pub type Place<'a> = dyn FnMut(usize, Staged<'_>) -> Result<()> + 'a;

/// A way to read files.
pub trait Driver: Send + Sync + 'static {
    /// A file that is ready to be read.
    type File: Send + Sync;
    /// One thread's staging memory and queue. Drop it after a failure.
    type Lane: Send;

    /// How much work it takes at once.
    fn shape(&self) -> Shape;

    /// Readies `file`, which is or was at `path`.
    fn open(&self, file: File, path: &Path) -> Result<Self::File>;

    /// Makes a lane.
    fn lane(&self) -> Result<Self::Lane>;

    /// Reads `spans`, which fit the shape and lie inside the file, and gives each to `place`.
    fn read(&self, lane: &mut Self::Lane, file: &Self::File, spans: &[Range<u64>], place: &mut Place) -> Result<()>;
}

/// How long a queue of reads may go without an answer.
#[cfg(any(target_os = "linux", windows))]
const QUEUE_DEADLINE: std::time::Duration = std::time::Duration::from_secs(60);

fn length(span: &Range<u64>) -> usize {
    (span.end - span.start) as usize
}

fn locked<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
