//! Lends the caller's memory to a read, and makes sure that it has been given back before the call returns.

use std::ffi::c_void;
use std::sync::mpsc::{Receiver, Sender, channel};

use mega_loader::{Device, Tensor, TensorInfo};

use crate::error::{MegaError, Result};

/// The `device` that stands for host memory. Any other is the number of a GPU, in CUDA's order.
pub const MEGA_HOST: i32 = -1;

pub(crate) fn device_of(number: i32) -> Result<Device> {
    match number {
        MEGA_HOST => Ok(Device::Cpu),
        0.. => Ok(Device::Cuda(number as usize)),
        _ => Err(MegaError::argument(format!("the device cannot be {number}"))),
    }
}

/// Dropping this waits until every tensor that it has made is dropped. After a failure, that can be a little after the
/// read has returned, and until then the memory may be written to.
pub(crate) struct Loan {
    /// Each tensor has a clone. Nothing is ever sent.
    sender: Option<Sender<()>>,
    receiver: Receiver<()>,
}

impl Loan {
    pub fn new() -> Self {
        let (sender, receiver) = channel();
        Self { sender: Some(sender), receiver }
    }

    /// # Safety
    /// There must be `info.size` bytes at `address` on `device`, which nothing else uses until this loan is dropped.
    pub unsafe fn tensor(&self, info: TensorInfo, device: Device, address: *mut c_void) -> Result<Tensor> {
        if address.is_null() && info.size > 0 {
            return Err(MegaError::argument("`destination` is NULL"));
        }
        // SAFETY: the caller promises the memory for as long as the loan, which outlasts this clone.
        Ok(unsafe { Tensor::from_raw(info, device, address.expose_provenance() as u64, self.sender.clone()) }?)
    }
}

impl Drop for Loan {
    fn drop(&mut self) {
        self.sender = None;
        // This fails when the last sender has gone.
        let _ = self.receiver.recv();
    }
}
