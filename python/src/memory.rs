//! Lends the caller's own tensors and buffers to the library, which reads or fills them in place, and has a framework
//! allocate new ones.

use std::sync::Arc;
use std::sync::mpsc::{self, RecvTimeoutError, Sender};
use std::time::Duration;

use mega_loader::{Device, Tensor, TensorInfo};
use pyo3::prelude::*;

use crate::error::{Exception, Result};
use crate::tensor::element_width;
use crate::waiting::wait;

const SIGNAL_CHECK_INTERVAL: Duration = Duration::from_millis(50);

/// The `Memory` of `_core/memory.py`.
#[derive(FromPyObject)]
pub(crate) struct Memory {
    name: String,
    dtype: String,
    shape: Vec<u64>,
    device: String,
    address: u64,
    /// Keeps `address` valid.
    owner: Py<PyAny>,
}

impl Memory {
    /// A tensor over this memory, which holds `loan` until it is dropped.
    #[allow(unsafe_code)]
    fn borrow(self, loan: Sender<()>) -> mega_loader::Result<Tensor> {
        let info = TensorInfo::new(self.name, self.dtype.parse()?, self.shape)?;
        let device = self.device.parse()?;
        // SAFETY: the package takes all these fields from one contiguous tensor or buffer, which `owner` keeps alive.
        // As with any of a framework's own operations, the user must not use or resize it from another thread
        // meanwhile.
        unsafe { Tensor::from_raw(info, device, self.address, (self.owner, loan)) }
    }
}

/// Runs `work` on a tensor for each of `memories`, and returns only when no thread can touch them any more.
///
/// That holds after a failure or Ctrl-C too, unless a further signal ends the wait.
pub(crate) fn lend<T: Send, F>(
    py: Python<'_>,
    memories: Vec<Memory>,
    work: impl FnOnce(Vec<Tensor>) -> F + Send,
) -> Result<T>
where
    F: Future<Output = mega_loader::Result<T>> + Send,
{
    // Nothing is sent. The channel closes when the last tensor has been dropped.
    let (loan, loans) = mpsc::channel();
    let outcome = wait(py, async move {
        let tensors = memories.into_iter().map(move |memory| memory.borrow(loan.clone()));
        work(tensors.collect::<mega_loader::Result<_>>()?).await
    });
    py.detach(move || {
        while loans.recv_timeout(SIGNAL_CHECK_INTERVAL) == Err(RecvTimeoutError::Timeout) {
            Python::attach(|py| py.check_signals())?;
        }
        outcome
    })
}

/// The `Allocator` of `_core/frameworks.py`. Clones share it.
#[derive(Clone)]
pub(crate) struct Allocator(pub Arc<Py<PyAny>>);

impl Allocator {
    /// Has it make the tensors of all reads of `model` to a GPU.
    pub fn serve(&self, model: &mega_loader::Model) {
        let allocator = self.clone();
        model.allocate_with(move |infos, device| Python::attach(|py| allocator.allocate(py, infos, device)));
    }

    /// Each tensor's owner is the `Py<PyAny>` that the function has returned for it.
    #[allow(unsafe_code)]
    fn allocate(&self, py: Python<'_>, infos: Vec<TensorInfo>, device: Device) -> PyResult<Vec<Tensor>> {
        let layouts: Vec<_> = infos.iter().map(|info| (info.size, element_width(info))).collect();
        let allocations: Vec<(u64, Py<PyAny>)> = self.0.call1(py, (layouts, device.to_string()))?.extract(py)?;
        let tensors = infos.into_iter().zip(allocations).map(|(info, (address, owner))| {
            // SAFETY: the function returns new memory of the sizes that it is given, which `owner` keeps alive and
            // nothing else refers to. The host never reads it in place.
            unsafe { Tensor::from_raw(info, device, address, owner) }.map_err(|error| Exception::from(error).into())
        });
        tensors.collect()
    }
}
