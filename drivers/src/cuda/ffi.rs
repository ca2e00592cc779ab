//! The CUDA driver's functions, after `cuda.h`. The types are cudarc's.
//!
//! cudarc could load them too, but it tries `libcuda.so` first, which may be the toolkit's stub, and it panics if a
//! function is missing.
#![allow(unsafe_code)]

use std::ffi::{c_char, c_int, c_uint, c_void};

use cudarc::driver::result::DriverError;
use cudarc::driver::sys::{
    CUcontext, CUdevice, CUdevice_attribute, CUdeviceptr, CUevent, CUfunction, CUmodule, CUresult, CUstream,
};

use crate::error::{Error, Result};

/// The names to try, in order. The first is the one that the driver installs.
const LIBRARIES: &[&str] = if cfg!(windows) { &["nvcuda.dll"] } else { &["libcuda.so.1", "libcuda.so"] };

macro_rules! functions {
    ($($name:ident($($parameter:ty),*);)*) => {
        /// Every driver since CUDA 8 has them all.
        #[derive(Debug)]
        #[allow(non_snake_case)]
        pub(crate) struct Api {
            $(pub $name: unsafe extern "C" fn($($parameter),*) -> CUresult,)*
        }

        impl Api {
            fn find_in(library: &libloading::Library) -> Result<Self> {
                Ok(Self {
                    $(
                        // SAFETY: the types follow cuda.h, and the library stays loaded.
                        $name: *unsafe { library.get(stringify!($name)) }.map_err(|_| missing(stringify!($name)))?,
                    )*
                })
            }
        }
    };
}

functions! {
    cuInit(c_uint);
    cuDriverGetVersion(*mut c_int);
    cuDeviceGetCount(*mut c_int);
    cuDeviceGet(*mut CUdevice, c_int);
    cuDeviceGetName(*mut c_char, c_int, CUdevice);
    cuDeviceGetPCIBusId(*mut c_char, c_int, CUdevice);
    cuDeviceGetAttribute(*mut c_int, CUdevice_attribute, CUdevice);
    cuDevicePrimaryCtxRetain(*mut CUcontext, CUdevice);
    cuCtxGetCurrent(*mut CUcontext);
    cuCtxSetCurrent(CUcontext);
    cuCtxSynchronize();
    cuStreamCreate(*mut CUstream, c_uint);
    cuStreamSynchronize(CUstream);
    cuEventCreate(*mut CUevent, c_uint);
    cuEventRecord(CUevent, CUstream);
    cuEventSynchronize(CUevent);
    cuEventDestroy_v2(CUevent);
    cuMemAlloc_v2(*mut CUdeviceptr, usize);
    cuMemAllocManaged(*mut CUdeviceptr, usize, c_uint);
    cuMemPrefetchAsync(CUdeviceptr, usize, CUdevice, CUstream);
    cuMemFree_v2(CUdeviceptr);
    cuMemHostAlloc(*mut *mut c_void, usize, c_uint);
    cuMemFreeHost(*mut c_void);
    cuMemHostRegister_v2(*mut c_void, usize, c_uint);
    cuMemHostUnregister(*mut c_void);
    cuMemHostGetDevicePointer_v2(*mut CUdeviceptr, *mut c_void, c_uint);
    cuMemcpyHtoDAsync_v2(CUdeviceptr, *const c_void, usize, CUstream);
    cuMemcpyDtoHAsync_v2(*mut c_void, CUdeviceptr, usize, CUstream);
    cuMemcpyDtoDAsync_v2(CUdeviceptr, CUdeviceptr, usize, CUstream);
    cuMemsetD8Async(CUdeviceptr, u8, usize, CUstream);
    cuModuleLoadData(*mut CUmodule, *const c_void);
    cuModuleGetFunction(*mut CUfunction, CUmodule, *const c_char);
    cuLaunchKernel(
        CUfunction, c_uint, c_uint, c_uint, c_uint, c_uint, c_uint, c_uint, CUstream, *mut *mut c_void, *mut *mut c_void
    );
}

impl Api {
    /// Loads the driver's library, for good.
    pub(super) fn load() -> Result<Self> {
        // SAFETY: this runs the initialisers of NVIDIA's library, which is what using it means.
        let Some(library) = LIBRARIES.iter().find_map(|name| unsafe { libloading::Library::new(*name) }.ok()) else {
            let hint = "install the NVIDIA driver, start the container with `--gpus all`, or use the device `cpu`";
            return Err(Error::new("there is no NVIDIA driver: libcuda cannot be loaded", hint));
        };
        // It is never unloaded, so its functions stay valid.
        Self::find_in(&std::mem::ManuallyDrop::new(library))
    }
}

fn missing(function: &str) -> Error {
    Error::new(format!("the NVIDIA driver has no function {function}"), "upgrade the driver")
}

/// The value that `call` writes through the pointer that it is given.
pub(crate) fn output<T: Default>(call: impl FnOnce(*mut T) -> CUresult) -> std::result::Result<T, DriverError> {
    let mut value = T::default();
    call(&mut value).result().map(|()| value)
}
