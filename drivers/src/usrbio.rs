//! The 3FS filesystem, through its USRBIO library.
//!
//! Reads bypass FUSE. They go to the 3FS client process through a ring in shared memory, and the client puts the bytes
//! into a shared buffer.
#![allow(unsafe_code)]

use std::ffi::{CString, c_char, c_int, c_void};
use std::fs::File;
use std::ops::Range;
use std::os::fd::AsRawFd;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::OnceLock;
use std::time::{SystemTime, UNIX_EPOCH};

use crate::cuda::Gpu;
use crate::driver::{Driver, QUEUE_DEADLINE, SpanSink, Staged, StagingLayout};
use crate::error::{Error, Result};
use crate::library::{Library, site_packages};
use crate::mapping::Registration;
use crate::util::length;

const ANY_NUMA_NODE: c_int = -1;

/// Room for the library's `hf3fs_ior` or `hf3fs_iov`, which the caller allocates. An iov starts with its base address.
#[repr(C)]
struct Opaque {
    base: *mut u8,
    rest: [u64; 511],
}

#[repr(C)]
#[derive(Clone, Copy, Default)]
struct Completion {
    index_and_reserved: [i32; 2],
    result: i64,
    cookie: usize,
}

/// The library's path and its functions.
struct Functions {
    path: PathBuf,
    mount_point: unsafe extern "C" fn(*mut c_char, c_int, *const c_char) -> c_int,
    make_ring: unsafe extern "C" fn(*mut Opaque, *const c_char, c_int, bool, c_int, c_int, c_int, u64) -> c_int,
    destroy_ring: unsafe extern "C" fn(*mut Opaque),
    make_buffer: unsafe extern "C" fn(*mut Opaque, *const c_char, usize, usize, c_int) -> c_int,
    unlink_buffer: unsafe extern "C" fn(*mut Opaque),
    destroy_buffer: unsafe extern "C" fn(*mut Opaque),
    register: unsafe extern "C" fn(c_int, u64) -> c_int,
    deregister: unsafe extern "C" fn(c_int),
    prepare: unsafe extern "C" fn(*const Opaque, *const Opaque, bool, *mut c_void, c_int, usize, u64, usize) -> c_int,
    submit: unsafe extern "C" fn(*const Opaque) -> c_int,
    wait: unsafe extern "C" fn(*const Opaque, *mut Completion, c_int, c_int, *const libc::timespec) -> c_int,
}

fn functions() -> Result<&'static Functions> {
    static FUNCTIONS: OnceLock<Result<Functions>> = OnceLock::new();
    let load = || {
        let hint = "put the folder of 3FS's client library on LD_LIBRARY_PATH";
        let library = Library::find("libhf3fs_api_shared.so", site_packages(), hint)?;
        // SAFETY: the fields' types follow hf3fs_usrbio.h.
        unsafe {
            Ok(Functions {
                mount_point: library.function("hf3fs_extract_mount_point")?,
                make_ring: library.function("hf3fs_iorcreate4")?,
                destroy_ring: library.function("hf3fs_iordestroy")?,
                make_buffer: library.function("hf3fs_iovcreate")?,
                unlink_buffer: library.function("hf3fs_iovunlink")?,
                destroy_buffer: library.function("hf3fs_iovdestroy")?,
                register: library.function("hf3fs_reg_fd")?,
                deregister: library.function("hf3fs_dereg_fd")?,
                prepare: library.function("hf3fs_prep_io")?,
                submit: library.function("hf3fs_submit_ios")?,
                wait: library.function("hf3fs_wait_for_ios")?,
                path: library.path,
            })
        }
    };
    FUNCTIONS.get_or_init(load).as_ref().map_err(Clone::clone)
}

/// The path of the library that would be used.
pub fn describe() -> Result<String> {
    functions().map(|functions| functions.path.display().to_string())
}

fn failure(action: &str, cause: impl std::fmt::Display) -> Error {
    Error::new(format!("3FS cannot {action}: {cause}"), "check the 3FS mount, or use the nogds backend")
}

/// Reads the `status` of a call that returns a count, or a negated `errno`.
fn check_count(action: &str, status: i64) -> Result<usize> {
    usize::try_from(status)
        .map_err(|_| failure(action, std::io::Error::from_raw_os_error(status.saturating_neg() as i32)))
}

fn c_path(path: &Path) -> Result<CString> {
    CString::new(path.as_os_str().as_bytes()).map_err(|error| failure("take the path", error))
}

/// The 3FS mount that `path` is on, as the library sees it.
pub fn mount_of(path: &Path) -> Result<PathBuf> {
    let functions = functions()?;
    let path = c_path(path)?;
    let mut mount = [0u8; 256];
    // SAFETY: the library writes no more than the size that it is given.
    match unsafe { (functions.mount_point)(mount.as_mut_ptr().cast(), mount.len() as c_int, path.as_ptr()) } {
        with_nul @ 2..=256 => Ok(std::ffi::OsStr::from_bytes(&mount[..with_nul as usize - 1]).into()),
        _ => Err(failure("read the file", "it is not on a 3FS mount")),
    }
}

/// The sizes of a ring.
#[derive(Clone, Copy, Debug)]
pub struct Settings {
    /// The most reads under way at once.
    pub entries: usize,
    /// How many reads the client gathers before it serves them. With 0, it takes each as it comes.
    pub io_depth: i32,
    /// The bytes of shared memory that the reads go into.
    pub buffer_size: u64,
}

impl Default for Settings {
    fn default() -> Self {
        Self { entries: 64, io_depth: 0, buffer_size: 64 << 20 }
    }
}

/// USRBIO, set up for one mount and one destination.
pub struct Usrbio {
    functions: &'static Functions,
    mount: CString,
    gpu: Option<&'static Gpu>,
    io_depth: c_int,
    layout: StagingLayout,
}

/// A file that is registered with the library.
pub struct UsrbioFile {
    functions: &'static Functions,
    file: File,
}

impl Drop for UsrbioFile {
    fn drop(&mut self) {
        // SAFETY: the descriptor is registered, and still open.
        unsafe { (self.functions.deregister)(self.file.as_raw_fd()) };
    }
}

/// A structure of the library's, and the function that destroys it.
struct Owned {
    opaque: Box<Opaque>,
    destroy: unsafe extern "C" fn(*mut Opaque),
}

// SAFETY: rings and buffers may be used from any thread, by one at a time.
unsafe impl Send for Owned {}

impl Owned {
    fn make(make: impl FnOnce(*mut Opaque) -> c_int, destroy: unsafe extern "C" fn(*mut Opaque)) -> Result<Self> {
        let mut opaque = Box::new(Opaque { base: std::ptr::null_mut(), rest: [0; _] });
        check_count("set up its shared memory", make(&mut *opaque).into())?;
        Ok(Self { opaque, destroy })
    }
}

impl Drop for Owned {
    fn drop(&mut self) {
        // SAFETY: it was made by the library. The client has a mapping of its own, so a late read harms nothing here.
        unsafe { (self.destroy)(&mut *self.opaque) };
    }
}

/// A ring and its buffer.
pub struct UsrbioLane {
    // Dropped before the buffer.
    _registration: Option<Registration>,
    ring: Owned,
    buffer: Owned,
}

impl Usrbio {
    /// A driver for files under `mount`, and for copies to `gpu` or else to the host. It takes about `staging` bytes of
    /// memory.
    pub fn new(mount: &Path, gpu: Option<&'static Gpu>, settings: Settings, staging: u64) -> Result<Self> {
        const ALIGNMENT: u64 = 4096;
        let size = settings.buffer_size.min(staging);
        let batch = settings.entries.max(1);
        let span = (size / batch as u64 / ALIGNMENT).max(1) * ALIGNMENT;
        let lanes = (staging / (span * batch as u64)).clamp(1, 4) as usize;
        // With a positive depth the client waits for a full group, and the last reads of a file seldom make one.
        let io_depth = -settings.io_depth.saturating_abs();
        let layout = StagingLayout { lanes, batch, span, alignment: ALIGNMENT };
        Ok(Self { functions: functions()?, mount: c_path(mount)?, gpu, io_depth, layout })
    }

    /// The start of the part of the lane's buffer that the span `number` of a batch is read into.
    fn span_buffer(&self, lane: &UsrbioLane, number: usize) -> *mut u8 {
        lane.buffer.opaque.base.wrapping_add(number * self.layout.span as usize)
    }

    /// Queues a read for the rest of each span, of which `done` bytes have been read. Returns how many it has queued.
    fn queue_rest(
        &self,
        lane: &mut UsrbioLane,
        file: &UsrbioFile,
        spans: &[Range<u64>],
        done: &[usize],
    ) -> Result<usize> {
        let descriptor = file.file.as_raw_fd();
        let mut queued = 0;
        for (number, (span, &done)) in spans.iter().zip(done).enumerate() {
            if done >= length(span) {
                continue;
            }
            let into = self.span_buffer(lane, number).wrapping_add(done).cast();
            let offset = span.start as usize + done;
            let rest = (length(span) - done) as u64;
            // SAFETY: the range is inside the span's own part of the buffer, and only this thread uses the ring.
            let status = unsafe {
                (self.functions.prepare)(
                    &*lane.ring.opaque,
                    &*lane.buffer.opaque,
                    true,
                    into,
                    descriptor,
                    offset,
                    rest,
                    number,
                )
            };
            check_count("queue a read", status.into())?;
            queued += 1;
        }
        Ok(queued)
    }

    /// Submits the `queued` reads and waits for them all. What each has read is added to its span's count in `done`.
    fn submit_and_wait(&self, lane: &mut UsrbioLane, queued: usize, done: &mut [usize]) -> Result<()> {
        let ring = &raw const *lane.ring.opaque;
        // SAFETY: the ring is alive.
        check_count("submit reads", unsafe { (self.functions.submit)(ring) }.into())?;
        let deadline = SystemTime::now() + QUEUE_DEADLINE;
        let until = deadline.duration_since(UNIX_EPOCH).unwrap_or_default().as_secs();
        let until = libc::timespec { tv_sec: until as _, tv_nsec: 0 };
        let mut completions = vec![Completion::default(); queued];
        let mut under_way = queued;
        while under_way > 0 {
            // SAFETY: `completions` has room for that many.
            let got = unsafe { (self.functions.wait)(ring, completions.as_mut_ptr(), under_way as c_int, 1, &until) };
            let got = check_count("finish its reads", got.into())?.min(under_way);
            if got == 0 && SystemTime::now() > deadline {
                return Err(failure("finish its reads", format_args!("no answer for {QUEUE_DEADLINE:?}")));
            }
            for completion in &completions[..got] {
                match (check_count("read", completion.result)?, done.get_mut(completion.cookie)) {
                    (0, _) | (_, None) => return Err(failure("read", "the file ends early")),
                    (count, Some(done)) => *done += count,
                }
            }
            under_way -= got;
        }
        Ok(())
    }
}

impl Driver for Usrbio {
    type File = UsrbioFile;
    type Lane = UsrbioLane;

    fn shape(&self) -> StagingLayout {
        self.layout
    }

    fn open(&self, file: File, _: &Path) -> Result<UsrbioFile> {
        // SAFETY: the descriptor stays open until it is deregistered. For this one call, an error is a positive number.
        match unsafe { (self.functions.register)(file.as_raw_fd(), 0) } {
            ..=0 => Ok(UsrbioFile { functions: self.functions, file }),
            errno => Err(failure("register the file", std::io::Error::from_raw_os_error(errno))),
        }
    }

    fn lane(&self) -> Result<UsrbioLane> {
        let functions = self.functions;
        let mount = self.mount.as_ptr();
        let entries = self.layout.batch as c_int;
        let size = self.layout.batch * self.layout.span as usize;
        // SAFETY: each structure has more room than the library needs. The buffer outlives its registration.
        unsafe {
            let make = |ring| (functions.make_ring)(ring, mount, entries, true, self.io_depth, 0, ANY_NUMA_NODE, 0);
            let ring = Owned::make(make, functions.destroy_ring)?;
            let make = |buffer| (functions.make_buffer)(buffer, mount, size, 0, ANY_NUMA_NODE);
            let mut buffer = Owned::make(make, functions.destroy_buffer)?;
            // The client has mapped it by now. With its name in /dev/shm, it would outlast a process that is killed.
            (functions.unlink_buffer)(&mut *buffer.opaque);
            // If the buffer cannot be registered with the GPU, copies from it are slower, but still correct.
            let registration = self.gpu.and_then(|gpu| Registration::new(gpu, buffer.opaque.base, size, 0).ok());
            Ok(UsrbioLane { _registration: registration, ring, buffer })
        }
    }

    fn read(&self, lane: &mut UsrbioLane, file: &UsrbioFile, spans: &[Range<u64>], sink: &mut SpanSink) -> Result<()> {
        assert!(spans.len() <= self.layout.batch && spans.iter().all(|span| length(span) as u64 <= self.layout.span));
        let mut done = vec![0; spans.len()];
        // A read may fall short, so this takes as many rounds as it needs.
        loop {
            let queued = self.queue_rest(lane, file, spans, &done)?;
            if queued == 0 {
                break;
            }
            self.submit_and_wait(lane, queued, &mut done)?;
        }
        spans.iter().enumerate().try_for_each(|(number, span)| {
            // SAFETY: the span's part is inside the buffer, and every read into it has ended.
            sink(
                number,
                Staged::Host(unsafe { std::slice::from_raw_parts(self.span_buffer(lane, number), length(span)) }),
            )
        })
    }
}
