//! Lets a framework allocate the GPU memory of new tensors, so that they are its own in every way.
//!
//! Its allocator is called on the caller's thread, since that is where a framework keeps its current stream and its
//! memory pool. The read then treats the memory as if the caller had passed it to `read_into`.

use mega_drivers::cuda::Gpu;

use super::options::ReadOptions;
use super::request::TensorRequest;
use crate::memory::region::Memory;
use crate::{Backend, Device, Error, ErrorKind, Result, Tensor, TensorInfo};

type Allocate = dyn Fn(Vec<TensorInfo>, Device) -> Result<Vec<Tensor>> + Send + Sync;

pub(super) struct Allocator(Box<Allocate>);

impl Allocator {
    pub fn new<E: std::error::Error + Send + Sync + 'static>(
        allocate: impl Fn(Vec<TensorInfo>, Device) -> Result<Vec<Tensor>, E> + Send + Sync + 'static,
    ) -> Self {
        Self(Box::new(move |infos, device| {
            allocate(infos, device).map_err(|error| failure(&format!("has failed: {error}")).with_source(error))
        }))
    }

    /// Memory for each of `requests`. `None` for the host, and where the options ask for managed or mapped memory.
    pub fn allocate(
        &self,
        requests: &[TensorRequest],
        options: ReadOptions,
        backend: Backend,
    ) -> Result<Option<Vec<Memory>>> {
        let Device::Cuda(ordinal) = options.device else { return Ok(None) };
        if backend == Backend::Unified || (options.borrow && Gpu::get(ordinal)?.shares_host_memory()) {
            return Ok(None);
        }
        let tensors = self.0(requests.iter().map(|request| request.info.clone()).collect(), options.device)?;
        let fits = |(tensor, request): (&Tensor, &TensorRequest)| {
            let has_memory = tensor.address() != 0 || request.info.size == 0;
            tensor.info == request.info && tensor.device() == options.device && has_memory
        };
        if tensors.len() != requests.len() || !tensors.iter().zip(requests).all(fits) {
            return Err(failure(&format!("has not given memory on {}", options.device)));
        }
        Ok(Some(tensors.into_iter().map(|tensor| tensor.data).collect()))
    }
}

fn failure(what: &str) -> Error {
    Error::new(
        ErrorKind::Device,
        format!("the framework's allocator {what}"),
        "allocate the tensors, and use load_into",
    )
}
