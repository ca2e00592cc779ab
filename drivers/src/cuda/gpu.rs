//! Starting the CUDA driver, and making calls in a GPU's context.
#![allow(unsafe_code)]

use std::ffi::CStr;
use std::sync::{Mutex, OnceLock};

use cudarc::driver::result::{self, DriverError};
use cudarc::driver::sys::{self, CUdevice_attribute as Attribute, CUresult};

use crate::error::{Error, Result};
use crate::util::locked;

/// A GPU. It is set up once, and lasts as long as the process.
#[derive(Debug)]
pub struct Gpu {
    ordinal: usize,
    device: sys::CUdevice,
    context: sys::CUcontext,
    /// The stream that all of this crate's copies go through.
    pub(super) stream: sys::CUstream,
}

// SAFETY: the driver's handles may be used from any thread.
unsafe impl Send for Gpu {}
// SAFETY: the driver's handles may be used from many threads at once.
unsafe impl Sync for Gpu {}

/// Waits for all work on a GPU when it is dropped. In a struct, put it before the fields that such work may be
/// using, so that it is dropped first.
#[derive(Debug)]
pub struct SyncOnDrop(pub &'static Gpu);

impl Drop for SyncOnDrop {
    fn drop(&mut self) {
        // If this fails, the context is lost and runs nothing.
        let _ = self.0.finish_all();
    }
}

/// Keeps a GPU's context current on this thread. When it is dropped, the thread's earlier context is put back.
pub(crate) struct ContextGuard(sys::CUcontext);

impl Drop for ContextGuard {
    fn drop(&mut self) {
        // SAFETY: this was the thread's context a moment ago, or is null.
        let _ = unsafe { result::ctx::set_current(self.0) };
    }
}

trait Doing<T> {
    /// Turns a driver's error into one that says that `action` has failed.
    fn doing(self, action: impl std::fmt::Display) -> Result<T>;
}

impl<T> Doing<T> for std::result::Result<T, DriverError> {
    fn doing(self, action: impl std::fmt::Display) -> Result<T> {
        self.map_err(|DriverError(code)| {
            let hint = match code {
                CUresult::CUDA_ERROR_OUT_OF_MEMORY => {
                    "free some GPU memory (PyTorch keeps what it frees until empty_cache()), or use load_into"
                }
                CUresult::CUDA_ERROR_NO_DEVICE => "check CUDA_VISIBLE_DEVICES; start a container with `--gpus all`",
                CUresult::CUDA_ERROR_STUB_LIBRARY => "take the toolkit's `stubs` folder off LD_LIBRARY_PATH",
                _ => "check the GPU with `nvidia-smi` and `mega doctor`",
            };
            Error::new(format!("cannot {action}: {code:?}"), hint)
        })
    }
}

/// Starts the driver, or says why it cannot be used.
fn start() -> Result<()> {
    // This holds the id of the process that has started it.
    static STARTED: OnceLock<Result<u32>> = OnceLock::new();
    let started = STARTED.get_or_init(|| {
        // SAFETY: this loads NVIDIA's library. Without the check, the first call to it would panic.
        if !unsafe { sys::is_culib_present() } {
            let hint = "install the NVIDIA driver, start the container with `--gpus all`, or use the device `cpu`";
            return Err(Error::new("there is no NVIDIA driver: libcuda cannot be loaded", hint));
        }
        result::init().doing("start CUDA").map(|()| std::process::id())
    });
    if started.clone()? != std::process::id() {
        return Err(Error::new("CUDA cannot be used after a fork", "start child processes with `spawn`"));
    }
    Ok(())
}

/// The CUDA version that the driver supports, and the name of each GPU. This makes no context.
pub fn describe() -> Result<(String, Vec<String>)> {
    start()?;
    let mut version = 0;
    // SAFETY: `version` outlives the call.
    unsafe { sys::cuDriverGetVersion(&mut version) }.result().doing("ask the driver's version")?;
    let name = |ordinal| result::device::get(ordinal).and_then(result::device::get_name);
    let names = result::device::get_count().and_then(|count| (0..count).map(name).collect());
    Ok((format!("{}.{}", version / 1000, version % 1000 / 10), names.doing("list the GPUs")?))
}

impl Gpu {
    /// The GPU with this number. The first call for each takes long.
    pub fn get(ordinal: usize) -> Result<&'static Self> {
        static GPUS: Mutex<Vec<&'static Gpu>> = Mutex::new(Vec::new());
        start()?;
        let mut gpus = locked(&GPUS);
        if let Some(gpu) = gpus.iter().find(|gpu| gpu.ordinal == ordinal) {
            return Ok(gpu);
        }
        let count = result::device::get_count().doing("count the GPUs")?;
        if ordinal >= count as usize {
            let message = format!("there is no cuda:{ordinal}; the number of visible GPUs is {count}");
            return Err(Error::new(message, "check the device and CUDA_VISIBLE_DEVICES"));
        }
        let action = format!("set up cuda:{ordinal}");
        let device = result::device::get(ordinal as i32).doing(&action)?;
        // SAFETY: `device` came from the driver.
        let context = unsafe { result::primary_ctx::retain(device) }.doing(&action)?;
        let mut gpu = Self { ordinal, device, context, stream: result::stream::null() };
        gpu.stream = gpu.call(&action, || result::stream::create(result::stream::StreamKind::NonBlocking))?;
        Ok(gpus.push_mut(Box::leak(Box::new(gpu))))
    }

    /// The `N` of `cuda:N`.
    pub fn ordinal(&self) -> usize {
        self.ordinal
    }

    /// Makes this GPU's context current on this thread, until the result is dropped.
    pub(crate) fn enter(&self) -> Result<ContextGuard> {
        start()?;
        let before = result::ctx::get_current().doing("ask for the CUDA context")?;
        // SAFETY: the context is retained for good.
        unsafe { result::ctx::set_current(self.context) }.doing("enter the CUDA context")?;
        Ok(ContextGuard(before.unwrap_or(std::ptr::null_mut())))
    }

    /// Runs `call` in this GPU's context. An error says that `action` has failed.
    pub(crate) fn call<T>(
        &self,
        action: &str,
        call: impl FnOnce() -> std::result::Result<T, DriverError>,
    ) -> Result<T> {
        let _current = self.enter()?;
        call().doing(format_args!("{action} on cuda:{}", self.ordinal))
    }

    fn has(&self, attribute: Attribute) -> bool {
        // SAFETY: `device` came from the driver.
        unsafe { result::device::get_attribute(self.device, attribute) }.is_ok_and(|value| value != 0)
    }

    /// Whether the GPU reaches host memory through the host's own page tables, as on Grace and GB10.
    pub fn shares_host_memory(&self) -> bool {
        self.has(Attribute::CU_DEVICE_ATTRIBUTE_PAGEABLE_MEMORY_ACCESS_USES_HOST_PAGE_TABLES)
    }

    /// Whether host memory that is read-only can be registered with this GPU.
    pub(crate) fn registers_read_only(&self) -> bool {
        self.has(Attribute::CU_DEVICE_ATTRIBUTE_READ_ONLY_HOST_REGISTER_SUPPORTED)
    }

    /// The GPU's address on the PCI bus, as Linux spells it.
    pub fn pci_address(&self) -> Option<String> {
        let mut text = [0; 32];
        // SAFETY: the driver writes at most 31 bytes to `text`.
        unsafe { sys::cuDeviceGetPCIBusId(text.as_mut_ptr().cast(), 31, self.device) }.result().ok()?;
        Some(CStr::from_bytes_until_nul(&text).ok()?.to_str().ok()?.to_ascii_lowercase())
    }

    /// The GPU's locally unique identifier, by which Direct3D finds the same GPU.
    #[cfg(windows)]
    pub(crate) fn luid(&self) -> Result<[u8; 8]> {
        let (mut luid, mut mask) = ([0u8; 8], 0);
        // SAFETY: the driver writes eight bytes to `luid`, and one number to `mask`.
        let asked = unsafe { sys::cuDeviceGetLuid(luid.as_mut_ptr().cast(), &mut mask, self.device) };
        asked.result().doing("identify the GPU").map(|()| luid)
    }

    /// Waits for the copies that this crate has started.
    pub fn finish_copies(&self) -> Result<()> {
        // SAFETY: the stream is never destroyed.
        self.call("finish copying", || unsafe { result::stream::synchronize(self.stream) })
    }

    /// Waits for all of the process's work on this GPU, whichever stream it is on.
    pub fn finish_all(&self) -> Result<()> {
        self.call("wait for earlier work", result::ctx::synchronize)
    }
}
