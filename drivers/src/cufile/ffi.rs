//! libcufile's functions, structures and error codes, after `cufile.h`.
//!
//! Codes from the library are plain integers and not enums, since new releases add to them.
#![allow(unsafe_code)]

use std::ffi::{c_int, c_uint, c_void};
use std::path::{Path, PathBuf};

use crate::error::{Error, Result};
use crate::library::{Library, site_packages};

pub(super) type Handle = *mut c_void;

/// `CUfileOpcode_t`.
#[derive(Clone, Copy)]
pub(super) enum Direction {
    Read = 0,
    Write = 1,
}

impl Direction {
    /// What errors call a transfer in this direction.
    pub fn verb(self) -> &'static str {
        match self {
            Self::Read => "read",
            Self::Write => "write",
        }
    }
}

/// `CUfileError_t`.
#[repr(C)]
#[derive(Clone, Copy)]
pub(super) struct Status {
    pub code: c_int,
    cuda: c_int,
}

/// `CUfileDescr_t`.
#[repr(C)]
pub(super) struct Descriptor {
    pub kind: c_int,
    /// A union of a descriptor and a pointer.
    pub handle: DescriptorHandle,
    pub operations: *const c_void,
}

#[repr(C, align(8))]
pub(super) struct DescriptorHandle(pub c_int);

/// `CUfileDrvProps_t`, with room for later releases to grow.
#[repr(C)]
#[derive(Default)]
pub(super) struct Properties {
    versions: [c_uint; 2],
    sizes: [usize; 2],
    /// A bit for each kind of storage that can go direct.
    pub status: c_uint,
    pub control: c_uint,
    features_and_limits: [c_uint; 4],
    pub max_batch: c_uint,
    room_to_grow: [c_uint; 31],
}

/// `CUfileIOParams_t`: one request of a batch.
#[repr(C)]
pub(super) struct IoParams {
    pub mode: c_int,
    pub buffer: *mut c_void,
    pub file_offset: i64,
    pub buffer_offset: i64,
    pub size: usize,
    pub file: Handle,
    pub opcode: c_int,
    pub cookie: usize,
}

/// `CUfileIOEvents_t`: how one request of a batch has ended.
#[repr(C)]
#[derive(Clone, Copy, Default)]
pub(super) struct Completion {
    pub cookie: usize,
    pub status: c_int,
    pub result: isize,
}

const _: () = assert!(size_of::<Descriptor>() == 24 && size_of::<IoParams>() == 64 && size_of::<Completion>() == 24);

pub(super) type ReadOrWrite = unsafe extern "C" fn(Handle, *mut c_void, usize, i64, i64) -> isize;

/// The library's path and its functions.
pub(super) struct Functions {
    pub path: PathBuf,
    /// Old releases lack this.
    pub version: Result<unsafe extern "C" fn(*mut c_int) -> Status>,
    pub open: unsafe extern "C" fn() -> Status,
    pub properties: unsafe extern "C" fn(*mut Properties) -> Status,
    pub register_file: unsafe extern "C" fn(*mut Handle, *mut Descriptor) -> Status,
    pub deregister_file: unsafe extern "C" fn(Handle),
    pub register_buffer: unsafe extern "C" fn(*const c_void, usize, c_int) -> Status,
    pub deregister_buffer: unsafe extern "C" fn(*const c_void) -> Status,
    pub read: ReadOrWrite,
    pub write: ReadOrWrite,
    pub make_batch: unsafe extern "C" fn(*mut Handle, c_uint) -> Status,
    pub submit: unsafe extern "C" fn(Handle, c_uint, *mut IoParams, c_uint) -> Status,
    pub collect: unsafe extern "C" fn(Handle, c_uint, *mut c_uint, *mut Completion, *mut libc::timespec) -> Status,
    pub cancel: unsafe extern "C" fn(Handle) -> Status,
    pub destroy_batch: unsafe extern "C" fn(Handle),
    /// This came with release 1.14.
    pub set_switch: Result<unsafe extern "C" fn(c_int, bool) -> Status>,
}

impl Functions {
    /// Loads libcufile from where the system looks for it, or else from a CUDA toolkit or a Python wheel.
    pub fn load() -> Result<Self> {
        let named = ["CUDA_HOME", "CUDA_PATH"].into_iter().filter_map(std::env::var_os).map(PathBuf::from);
        let toolkits =
            named.chain([PathBuf::from("/usr/local/cuda")]).flat_map(|at| ["lib64", "lib"].map(|lib| at.join(lib)));
        let in_wheels = |site: PathBuf| ["nvidia/cu13/lib", "nvidia/cufile/lib"].map(|lib| site.join(Path::new(lib)));
        let folders = toolkits.chain(site_packages().into_iter().flat_map(in_wheels)).collect();
        let hint = "run `pip install nvidia-cufile` (nvidia-cufile-cu12 for CUDA 12), or set CUDA_HOME to a toolkit";
        let library = Library::find("libcufile.so.0", folders, hint)?;
        // SAFETY: the fields' types follow cufile.h.
        unsafe {
            Ok(Self {
                version: library.function("cuFileGetVersion"),
                open: library.function("cuFileDriverOpen")?,
                properties: library.function("cuFileDriverGetProperties")?,
                register_file: library.function("cuFileHandleRegister")?,
                deregister_file: library.function("cuFileHandleDeregister")?,
                register_buffer: library.function("cuFileBufRegister")?,
                deregister_buffer: library.function("cuFileBufDeregister")?,
                read: library.function("cuFileRead")?,
                write: library.function("cuFileWrite")?,
                make_batch: library.function("cuFileBatchIOSetUp")?,
                submit: library.function("cuFileBatchIOSubmit")?,
                collect: library.function("cuFileBatchIOGetStatus")?,
                cancel: library.function("cuFileBatchIOCancel")?,
                destroy_batch: library.function("cuFileBatchIODestroy")?,
                set_switch: library.function("cuFileSetParameterBool"),
                path: library.path,
            })
        }
    }
}

impl Status {
    /// Turns a failure into an error that says that cuFile cannot do `action`.
    pub fn doing(self, action: &str) -> Result<()> {
        match self.code {
            0 => Ok(()),
            5011 => Err(failure(action, format_args!("CUDA error {}", self.cuda))),
            code => Err(coded_failure(action, code as isize)),
        }
    }
}

pub(super) fn failure(action: &str, cause: impl std::fmt::Display) -> Error {
    Error::new(format!("cuFile cannot {action}: {cause}"), "run `mega doctor`, or use the nogds backend")
}

/// The error for an `action` that has failed with `code`, which is one of cuFile's own or an `errno`.
pub(super) fn coded_failure(action: &str, code: isize) -> Error {
    let meaning = match code {
        ..=5000 => return failure(action, std::io::Error::from_raw_os_error(code as i32)),
        5001 | 5033 => ", the nvidia-fs driver is not set up",
        5007 | 5009 => ", this GPU or platform has no GPUDirect Storage",
        5008 | 5018 | 5034 => ", the filesystem has no GPUDirect Storage",
        5016 | 5036 => ", no more GPU memory can be pinned",
        5025 => ", permission denied",
        5027 | 5030 if std::fs::File::open("/run/udev").is_err() => ", probably because /run/udev is not mounted",
        _ => "",
    };
    failure(action, format_args!("error {code}{meaning}"))
}
