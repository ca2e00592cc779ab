//! CRC-32Cs of GPU memory, by the kernel in `crc32c.cu`. The driver compiles its PTX for the GPU on first use.
#![allow(unsafe_code)]

use std::ffi::c_void;
use std::sync::Mutex;

use cudarc::driver::sys;

use super::ffi::output;
use super::gpu::Gpu;
use super::memory::{DeviceMemory, DeviceSlice};
use crate::error::Result;
use crate::util::locked;

const PTX: &str = concat!(include_str!("crc32c.ptx"), "\0");
/// The bytes that one thread takes. Shorter stripes would spend most of their time on joining their CRCs.
const STRIPE: u32 = 1024;
const THREADS_IN_GROUP: u32 = 128;
const MOST_BLOCKS_IN_LAUNCH: usize = 64;
/// This keeps the kernel's offsets within 32 bits.
const LARGEST_BLOCK: u32 = 16 << 20;

/// The kernel, loaded on one GPU.
#[derive(Clone, Copy)]
struct Kernel(sys::CUfunction);

// SAFETY: the driver's handles may be used from any thread.
unsafe impl Send for Kernel {}
// SAFETY: the driver's handles may be used from many threads at once.
unsafe impl Sync for Kernel {}

impl Kernel {
    /// It is loaded once for each GPU, and stays loaded.
    fn of(gpu: &'static Gpu) -> Result<Self> {
        static LOADED: Mutex<Vec<(usize, Kernel)>> = Mutex::new(Vec::new());
        let mut loaded = locked(&LOADED);
        if let Some((_, kernel)) = loaded.iter().find(|(ordinal, _)| *ordinal == gpu.ordinal()) {
            return Ok(*kernel);
        }
        // SAFETY: both strings end in a NUL.
        let kernel = gpu.call("load the CRC kernel", || unsafe {
            let module = output(|module| (gpu.api.cuModuleLoadData)(module, PTX.as_ptr().cast()))?;
            output(|function| (gpu.api.cuModuleGetFunction)(function, module, c"crc32c".as_ptr())).map(Self)
        })?;
        loaded.push((gpu.ordinal(), kernel));
        Ok(kernel)
    }
}

/// Computes CRC-32Cs on one GPU. Any number of threads may use it at once.
pub struct Crc32c {
    kernel: Kernel,
    block: u32,
    /// Where the kernel puts the CRCs. It is locked from a launch until they have been read.
    results: Mutex<DeviceMemory>,
}

impl Crc32c {
    /// For blocks of `block` bytes, which must be a multiple of 1 KiB and at most 16 MiB.
    pub fn new(gpu: &'static Gpu, block: u32) -> Result<Self> {
        assert!(block.is_multiple_of(STRIPE) && (1..=LARGEST_BLOCK).contains(&block));
        let kernel = Kernel::of(gpu)?;
        Ok(Self { kernel, block, results: Mutex::new(DeviceMemory::allocate(gpu, 4 * MOST_BLOCKS_IN_LAUNCH)?) })
    }

    /// The CRC of each block of `bytes`, after all copies that this crate has started. The last block may be short.
    /// `bytes` must be on this GPU, and start at a multiple of 4.
    pub fn of_blocks(&self, bytes: DeviceSlice<'_>) -> Result<Vec<u32>> {
        let most_bytes = MOST_BLOCKS_IN_LAUNCH * self.block as usize;
        let mut crcs = Vec::new();
        for start in (0..bytes.len).step_by(most_bytes) {
            crcs.extend(self.launch(bytes.part(start..bytes.len.min(start + most_bytes)))?);
        }
        Ok(crcs)
    }

    fn launch(&self, bytes: DeviceSlice<'_>) -> Result<Vec<u32>> {
        let gpu = bytes.gpu;
        let memory = locked(&self.results);
        let results = memory.all().part(0..4 * bytes.len.div_ceil(self.block as usize));
        // A kernel that faults takes the whole context with it, so its needs are checked here.
        assert!(std::ptr::eq(results.gpu, gpu) && bytes.address.is_multiple_of(4));

        let len = bytes.len as u32;
        let groups = len.div_ceil(STRIPE * THREADS_IN_GROUP);
        let mut arguments = [
            argument(&bytes.address),
            argument(&len),
            argument(&self.block),
            argument(&STRIPE),
            argument(&results.address),
        ];
        // SAFETY: the arguments are the kernel's, in type and order, and the launch copies them. The kernel touches
        // only the two slices, neither of which is let go before the stream has finished.
        gpu.call("compute CRCs", || unsafe {
            (gpu.api.cuMemsetD8Async)(results.address, 0, results.len, gpu.stream).result()?;
            let (arguments, no_extra) = (arguments.as_mut_ptr(), std::ptr::null_mut());
            (gpu.api.cuLaunchKernel)(
                self.kernel.0,
                groups,
                1,
                1,
                THREADS_IN_GROUP,
                1,
                1,
                0,
                gpu.stream,
                arguments,
                no_extra,
            )
            .result()
        })?;
        let mut crcs = vec![0; results.len];
        results.read(&mut crcs)?;
        Ok(crcs.as_chunks().0.iter().map(|crc| u32::from_le_bytes(*crc)).collect())
    }
}

/// The pointer by which a launch takes `value`. The driver only reads through it.
fn argument<T>(value: &T) -> *mut c_void {
    std::ptr::from_ref(value).cast_mut().cast()
}
