//! Starting the CUDA driver, and making calls in a GPU's context.
#![allow(unsafe_code)]

use std::ffi::{CStr, c_char, c_int};
use std::sync::{Mutex, OnceLock};

use cudarc::driver::result::DriverError;
use cudarc::driver::sys::{self, CUdevice_attribute as Attribute, CUresult};

use super::ffi::{Api, output};
use crate::error::{Error, Result};
use crate::util::locked;

/// A GPU. It is set up once, and lasts as long as the process.
#[derive(Debug)]
pub struct Gpu {
    pub(crate) api: &'static Api,
    ordinal: usize,
    pub(super) device: sys::CUdevice,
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
pub(crate) struct ContextGuard {
    api: &'static Api,
    before: sys::CUcontext,
}

impl Drop for ContextGuard {
    fn drop(&mut self) {
        // SAFETY: this was the thread's context a moment ago, or is null.
        let _ = unsafe { (self.api.cuCtxSetCurrent)(self.before) };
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
fn start() -> Result<&'static Api> {
    // This holds the id of the process that has started it.
    static STARTED: OnceLock<Result<(u32, Api)>> = OnceLock::new();
    let started = STARTED.get_or_init(|| {
        let api = Api::load()?;
        // SAFETY: the call takes no pointers.
        unsafe { (api.cuInit)(0) }.result().doing("start CUDA")?;
        Ok((std::process::id(), api))
    });
    let (process, api) = started.as_ref().map_err(Clone::clone)?;
    if *process != std::process::id() {
        return Err(Error::new("CUDA cannot be used after a fork", "start child processes with `spawn`"));
    }
    Ok(api)
}

/// How many GPUs this process can see. This makes no context.
pub fn visible_gpus() -> Result<usize> {
    let api = start()?;
    // SAFETY: the driver writes one number.
    output(|count| unsafe { (api.cuDeviceGetCount)(count) }).map(|count| count as usize).doing("count the GPUs")
}

/// The CUDA version that the driver supports, and the name of each GPU. This makes no context.
pub fn describe() -> Result<(String, Vec<String>)> {
    let api = start()?;
    // SAFETY: the driver writes one number.
    let version = output(|version| unsafe { (api.cuDriverGetVersion)(version) }).doing("ask the driver's version")?;
    // SAFETY: the driver writes one number, and then no more text than there is room for.
    let name = |ordinal: usize| unsafe {
        let device = output(|device| (api.cuDeviceGet)(device, ordinal as c_int))?;
        text(|text, room| (api.cuDeviceGetName)(text, room, device))
    };
    let names = (0..visible_gpus()?).map(|ordinal| name(ordinal).doing("list the GPUs")).collect::<Result<_>>()?;
    Ok((format!("{}.{}", version / 1000, version % 1000 / 10), names))
}

/// The text that `call` writes, when it is given a buffer and its size.
fn text(call: impl FnOnce(*mut c_char, c_int) -> CUresult) -> std::result::Result<String, DriverError> {
    let mut text = [0u8; 256];
    call(text.as_mut_ptr().cast(), 255).result()?;
    Ok(CStr::from_bytes_until_nul(&text).unwrap_or_default().to_string_lossy().into())
}

impl Gpu {
    /// The GPU with this number. The first call for each takes long.
    pub fn get(ordinal: usize) -> Result<&'static Self> {
        static GPUS: Mutex<Vec<&'static Gpu>> = Mutex::new(Vec::new());
        let api = start()?;
        let mut gpus = locked(&GPUS);
        if let Some(gpu) = gpus.iter().find(|gpu| gpu.ordinal == ordinal) {
            return Ok(gpu);
        }
        let count = visible_gpus()?;
        if ordinal >= count {
            let message = format!("there is no cuda:{ordinal}; the number of visible GPUs is {count}");
            return Err(Error::new(message, "check the device and CUDA_VISIBLE_DEVICES"));
        }
        let action = format!("set up cuda:{ordinal}");
        // SAFETY: the driver writes one number.
        let device = output(|device| unsafe { (api.cuDeviceGet)(device, ordinal as c_int) }).doing(&action)?;
        // SAFETY: `device` came from the driver, which writes one handle.
        let context = output(|context| unsafe { (api.cuDevicePrimaryCtxRetain)(context, device) }).doing(&action)?;
        let mut gpu = Self { api, ordinal, device, context, stream: std::ptr::null_mut() };
        let flags = sys::CUstream_flags::CU_STREAM_NON_BLOCKING as u32;
        // SAFETY: the driver writes one handle.
        gpu.stream = gpu.call(&action, || output(|stream| unsafe { (api.cuStreamCreate)(stream, flags) }))?;
        Ok(gpus.push_mut(Box::leak(Box::new(gpu))))
    }

    /// The `N` of `cuda:N`.
    pub fn ordinal(&self) -> usize {
        self.ordinal
    }

    /// Makes this GPU's context current on this thread, until the result is dropped.
    pub(crate) fn enter(&self) -> Result<ContextGuard> {
        let api = start()?;
        // SAFETY: the driver writes one handle.
        let before = output(|context| unsafe { (api.cuCtxGetCurrent)(context) }).doing("ask for the CUDA context")?;
        // SAFETY: the context is retained for good.
        unsafe { (api.cuCtxSetCurrent)(self.context) }.result().doing("enter the CUDA context")?;
        Ok(ContextGuard { api, before })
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
        // SAFETY: `device` came from the driver, which writes one number.
        output(|value| unsafe { (self.api.cuDeviceGetAttribute)(value, attribute, self.device) })
            .is_ok_and(|value| value != 0)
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
        // SAFETY: the driver writes no more text than there is room for.
        let address = text(|text, room| unsafe { (self.api.cuDeviceGetPCIBusId)(text, room, self.device) });
        Some(address.ok()?.to_ascii_lowercase())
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
        self.call("finish copying", || unsafe { (self.api.cuStreamSynchronize)(self.stream) }.result())
    }

    /// Waits for all of the process's work on this GPU, whichever stream it is on.
    pub fn finish_all(&self) -> Result<()> {
        // SAFETY: the call takes no pointers.
        self.call("wait for earlier work", || unsafe { (self.api.cuCtxSynchronize)() }.result())
    }
}
