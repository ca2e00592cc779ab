//! Starts the kernel that computes the cache's CRCs on a GPU, and tests it before it is trusted.

use mega_cache::{BLOCK_SIZE, Crc};
use mega_drivers::cuda::{Crc32c, DeviceMemory, Gpu};

use crate::{Error, ErrorKind, Result};

/// The lengths that are tried: within a word, around a thread's share, and a whole block with an odd tail.
const TEST_LENGTHS: [usize; 7] = [1, 9, 1023, 1024, 1025, 131_075, BLOCK_SIZE as usize + 1027];

/// The kernel for `gpu`, once it has given the same CRCs as the CPU for some random bytes.
pub(crate) fn start(gpu: &'static Gpu) -> Result<Crc32c> {
    let kernel = Crc32c::new(gpu, BLOCK_SIZE as u32)?;
    let mut bytes = vec![0; TEST_LENGTHS[TEST_LENGTHS.len() - 1]];
    fastrand::Rng::with_seed(1).fill(&mut bytes);
    let memory = DeviceMemory::allocate(gpu, bytes.len())?;
    gpu.write(&[(memory.all(), &bytes)])?;
    for len in TEST_LENGTHS {
        let expected: Vec<_> = bytes[..len].chunks(BLOCK_SIZE as usize).map(Crc::of).collect();
        if kernel.of_blocks(memory.all().part(0..len))? != expected {
            let message = format!("the CRC kernel gives a wrong answer for {len} bytes on cuda:{}", gpu.ordinal());
            return Err(Error::new(
                ErrorKind::Device,
                message,
                "check the GPU with `nvidia-smi`, or upgrade its driver",
            ));
        }
    }
    Ok(kernel)
}
