//! 3FS, through USRBIO: reads go by a ring in shared memory to its client, past FUSE.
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
use crate::library::{Library, site_packages};
use crate::mapping::Registration;
use crate::{Driver, Error, Place, QUEUE_DEADLINE, Result, Shape, Staged, length};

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

struct Functions {
    path: PathBuf,
    mount_point: unsafe extern "C" fn(*mut c_char, c_int, *const c_char) -> c_int,
    make_ring: unsafe extern "C" fn(*mut Opaque, *const c_char, c_int, bool, c_int, c_int, c_int, u64) -> c_int,
    destroy_ring: unsafe extern "C" fn(*mut Opaque),
    make_buffer: unsafe extern "C" fn(*mut Opaque, *const c_char, usize, usize, c_int) -> c_int,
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

/// The library that would be used.
pub fn describe() -> Result<String> {
    functions().map(|functions| functions.path.display().to_string())
}

fn failure(action: &str, cause: impl std::fmt::Display) -> Error {
    Error::new(format!("3FS cannot {action}: {cause}"), "check the 3FS mount, or use the nogds backend")
}

/// For calls that return a count, or a negated `errno`.
fn counted(action: &str, status: i64) -> Result<usize> {
    usize::try_from(status)
        .map_err(|_| failure(action, std::io::Error::from_raw_os_error(status.saturating_neg() as i32)))
}

fn c_path(path: &Path) -> Result<CString> {
    CString::new(path.as_os_str().as_bytes()).map_err(|error| failure("take the path", error))
}

/// The 3FS mount that `path` is on, as the library sees it.
pub fn mount_of(path: &Path) -> Result<PathBuf> {
    let (functions, path, mut mount) = (functions()?, c_path(path)?, [0u8; 256]);
    // SAFETY: the library writes no more than the size that it is given.
    match unsafe { (functions.mount_point)(mount.as_mut_ptr().cast(), mount.len() as c_int, path.as_ptr()) } {
        with_nul @ 2..=256 => Ok(std::ffi::OsStr::from_bytes(&mount[..with_nul as usize - 1]).into()),
        _ => Err(failure("read the file", "it is not on a 3FS mount")),
    }
}

/// The sizes of a ring.
#[derive(Clone, Copy, Debug)]
pub struct Settings {
    /// Reads under way.
    pub entries: usize,
    /// How the client groups them: 0 takes each as it comes.
    pub io_depth: i32,
    /// Bytes of shared memory for them.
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
    shape: Shape,
}

/// A file that is registered with the library.
pub struct UsrbioFile(&'static Functions, File);

impl Drop for UsrbioFile {
    fn drop(&mut self) {
        // SAFETY: the descriptor is registered, and still open.
        unsafe { (self.0.deregister)(self.1.as_raw_fd()) };
    }
}

/// A structure of the library's, and the function that destroys it.
struct Owned(Box<Opaque>, unsafe extern "C" fn(*mut Opaque));

// SAFETY: rings and buffers may be used from any thread, by one at a time.
unsafe impl Send for Owned {}

impl Owned {
    fn make(make: impl FnOnce(*mut Opaque) -> c_int, destroy: unsafe extern "C" fn(*mut Opaque)) -> Result<Self> {
        let mut opaque = Box::new(Opaque { base: std::ptr::null_mut(), rest: [0; _] });
        counted("set up its shared memory", make(&mut *opaque).into())?;
        Ok(Self(opaque, destroy))
    }
}

impl Drop for Owned {
    fn drop(&mut self) {
        // SAFETY: it was made by the library. The client has a mapping of its own, so a late read harms nothing here.
        unsafe { (self.1)(&mut *self.0) };
    }
}

/// A ring and its buffer.
pub struct Lane {
    // Dropped before the buffer.
    _pinned: Option<Registration>,
    ring: Owned,
    buffer: Owned,
}

impl Usrbio {
    /// For files under `mount`, and copies to `gpu` or else to the host. About `staging` bytes of memory are taken.
    pub fn new(mount: &Path, gpu: Option<&'static Gpu>, settings: Settings, staging: u64) -> Result<Self> {
        const ALIGNMENT: u64 = 4096;
        let (size, batch) = (settings.buffer_size.min(staging), settings.entries.max(1));
        let span = (size / batch as u64 / ALIGNMENT).max(1) * ALIGNMENT;
        let lanes = (staging / (span * batch as u64)).clamp(1, 4) as usize;
        // With a positive depth the client waits for a full group, and the last reads of a file seldom make one.
        let io_depth = -settings.io_depth.saturating_abs();
        let shape = Shape { lanes, batch, span, alignment: ALIGNMENT };
        Ok(Self { functions: functions()?, mount: c_path(mount)?, gpu, io_depth, shape })
    }

    fn slot(&self, lane: &Lane, number: usize) -> *mut u8 {
        lane.buffer.0.base.wrapping_add(number * self.shape.span as usize)
    }

    /// Asks for what `done` lacks of each span, and adds what comes. False if nothing was lacking.
    fn round(&self, lane: &mut Lane, file: &UsrbioFile, spans: &[Range<u64>], done: &mut [usize]) -> Result<bool> {
        let (functions, ring, mut under_way) = (self.functions, &raw const *lane.ring.0, 0);
        for (number, span) in spans.iter().enumerate().filter(|(number, span)| done[*number] < length(span)) {
            let (into, offset) =
                (self.slot(lane, number).wrapping_add(done[number]), span.start as usize + done[number]);
            let (rest, descriptor) = ((length(span) - done[number]) as u64, file.1.as_raw_fd());
            // SAFETY: the range is inside the span's own slot of the buffer, and only this thread uses the ring.
            let status = unsafe {
                (functions.prepare)(ring, &*lane.buffer.0, true, into.cast(), descriptor, offset, rest, number)
            };
            counted("queue a read", status.into())?;
            under_way += 1;
        }
        if under_way == 0 {
            return Ok(false);
        }
        // SAFETY: the ring is alive.
        counted("submit reads", unsafe { (functions.submit)(ring) }.into())?;
        let (mut completions, deadline) = (vec![Completion::default(); under_way], SystemTime::now() + QUEUE_DEADLINE);
        let until = deadline.duration_since(UNIX_EPOCH).unwrap_or_default().as_secs();
        let until = libc::timespec { tv_sec: until as _, tv_nsec: 0 };
        while under_way > 0 {
            // SAFETY: `completions` has room for that many.
            let got = unsafe { (functions.wait)(ring, completions.as_mut_ptr(), under_way as c_int, 1, &until) };
            let got = counted("finish its reads", got.into())?.min(under_way);
            if got == 0 && SystemTime::now() > deadline {
                return Err(failure("finish its reads", format_args!("no answer for {QUEUE_DEADLINE:?}")));
            }
            for completion in &completions[..got] {
                match (counted("read", completion.result)?, done.get_mut(completion.cookie)) {
                    (0, _) | (_, None) => return Err(failure("read", "the file ends early")),
                    (count, Some(done)) => *done += count,
                }
            }
            under_way -= got;
        }
        Ok(true)
    }
}

impl Driver for Usrbio {
    type File = UsrbioFile;
    type Lane = Lane;

    fn shape(&self) -> Shape {
        self.shape
    }

    fn open(&self, file: File, _: &Path) -> Result<UsrbioFile> {
        // SAFETY: the descriptor stays open until it is deregistered. Here alone, a positive result is the error.
        match unsafe { (self.functions.register)(file.as_raw_fd(), 0) } {
            ..=0 => Ok(UsrbioFile(self.functions, file)),
            errno => Err(failure("register the file", std::io::Error::from_raw_os_error(errno))),
        }
    }

    fn lane(&self) -> Result<Lane> {
        let (functions, mount, entries) = (self.functions, self.mount.as_ptr(), self.shape.batch as c_int);
        let size = self.shape.batch * self.shape.span as usize;
        // SAFETY: each structure has more room than the library needs. The buffer outlives its registration.
        unsafe {
            let make = |ring| (functions.make_ring)(ring, mount, entries, true, self.io_depth, 0, ANY_NUMA_NODE, 0);
            let ring = Owned::make(make, functions.destroy_ring)?;
            let make = |buffer| (functions.make_buffer)(buffer, mount, size, 0, ANY_NUMA_NODE);
            let buffer = Owned::make(make, functions.destroy_buffer)?;
            // Unregistered, the copies are slower but as right.
            let pinned = self.gpu.and_then(|gpu| Registration::new(gpu, buffer.0.base, size, 0).ok());
            Ok(Lane { _pinned: pinned, ring, buffer })
        }
    }

    fn read(&self, lane: &mut Lane, file: &UsrbioFile, spans: &[Range<u64>], place: &mut Place) -> Result<()> {
        assert!(spans.len() <= self.shape.batch && spans.iter().all(|span| length(span) as u64 <= self.shape.span));
        let mut done = vec![0; spans.len()];
        while self.round(lane, file, spans, &mut done)? {}
        spans.iter().enumerate().try_for_each(|(number, span)| {
            // SAFETY: the slot is inside the buffer, and every read into it has ended.
            place(number, Staged::Host(unsafe { std::slice::from_raw_parts(self.slot(lane, number), length(span)) }))
        })
    }
}
