//! Hands a loaded tensor's memory to a framework, with no copy.
//!
//! It goes out as integers of the element's width, or as flat bytes if the elements have no whole width. Python then
//! views it as its own dtype, since frameworks know more dtypes than their importers accept. Memory that the
//! framework has allocated itself is simply handed back.
#![allow(unsafe_code)]

use std::sync::Arc;

use dlpark::ffi::{DLDataType, DLDataTypeCode, DLDevice, DLManagedTensor, DLManagedTensorVersioned};
use dlpark::metadata::Dynamic;
use dlpark::python::{DlpackExporter, ExportRequest, export_dlpack};
use dlpark::{DlpackFlags, Managed, ManagedTensorBase};
use mega_loader::{Device, TensorMemory};
use pyo3::exceptions::PyBufferError;
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyTuple};

/// What a header says of a tensor.
#[derive(Clone, PartialEq)]
#[pyclass(frozen, eq, get_all, module = "mega_loader._native")]
pub(crate) struct TensorInfo {
    name: String,
    /// Spelled as in safetensors or ggml.
    dtype: &'static str,
    /// Counted in values, even where they are packed. Each access gives a new list.
    shape: Vec<u64>,
    /// In bytes.
    size: u64,
}

impl From<&mega_loader::TensorInfo> for TensorInfo {
    fn from(info: &mega_loader::TensorInfo) -> Self {
        Self { name: info.name.clone(), dtype: info.dtype.name(), shape: info.shape.clone(), size: info.size }
    }
}

/// The bytes of one element as it is handed over: its own width, or 1 if that is not whole.
pub(crate) fn element_width(info: &mega_loader::TensorInfo) -> u8 {
    whole_width(info).unwrap_or(1)
}

fn whole_width(info: &mega_loader::TensorInfo) -> Option<u8> {
    let count: u64 = info.shape.iter().product();
    // ggml has blocks that take more than a byte for each element, but no whole number of them.
    (info.size > 0 && info.size.is_multiple_of(count)).then(|| (info.size / count) as u8)
}

/// A tensor that has been read. Frameworks take it by DLPack, by NumPy's array interface, or as its `allocation`.
#[pyclass(frozen, module = "mega_loader._native")]
pub(crate) struct Tensor {
    info: mega_loader::TensorInfo,
    memory: Memory,
}

enum Memory {
    Own(Arc<TensorMemory>),
    /// What the framework's allocator has returned for it.
    Allocated(Py<PyAny>),
}

impl Tensor {
    pub fn new(tensor: mega_loader::Tensor) -> Self {
        let (info, memory) = tensor.into_parts();
        let memory = memory.into_gpu_owner().map_or_else(|own| Memory::Own(Arc::new(own)), Memory::Allocated);
        Self { info, memory }
    }

    fn own(&self) -> PyResult<OwnMemory<'_>> {
        match &self.memory {
            Memory::Own(owner) => Ok(OwnMemory { info: &self.info, owner }),
            Memory::Allocated(_) => Err(PyBufferError::new_err("the tensor's memory is its framework's")),
        }
    }
}

/// A tensor whose memory the library has allocated.
struct OwnMemory<'a> {
    info: &'a mega_loader::TensorInfo,
    /// It is all that the framework keeps alive. Rust never reads the bytes again: they are the framework's to change.
    owner: &'a Arc<TensorMemory>,
}

impl OwnMemory<'_> {
    /// The shape that is exported.
    fn shape(&self) -> Vec<i64> {
        match whole_width(self.info) {
            Some(_) => self.info.shape.iter().map(|length| *length as i64).collect(),
            None => vec![self.info.size as i64],
        }
    }

    /// The bytes of one exported element.
    fn width(&self) -> u8 {
        element_width(self.info)
    }

    fn export<M: ManagedTensorBase>(&self) -> PyResult<Managed<M>> {
        let prepared = Dynamic::compact(self.shape()).prepare_as::<M>();
        let mut header =
            prepared.map_err(|error| PyBufferError::new_err(error.to_string()))?.initialize(self.owner.clone());
        header
            .set_data(std::ptr::with_exposed_provenance_mut(self.owner.address() as usize))
            .set_dtype(DLDataType::scalar(DLDataTypeCode::INT, self.width() * 8))
            .set_device(self.device());
        // SAFETY: shape and width describe exactly the tensor's bytes, which are writable and which the header's clone
        // of `owner` keeps alive.
        Ok(unsafe { header.finish() })
    }
}

impl DlpackExporter for OwnMemory<'_> {
    fn device(&self) -> DLDevice {
        if let Device::Cuda(ordinal) = self.owner.device() { DLDevice::cuda(ordinal as i32) } else { DLDevice::CPU }
    }

    fn flags(&self) -> DlpackFlags {
        DlpackFlags::empty()
    }

    /// A read waits for its copies, so the tensor is ready for any stream.
    fn prepare_export(&self, _: Python<'_>, _: &ExportRequest<'_>) -> PyResult<()> {
        Ok(())
    }

    fn export_legacy(&self, _: Python<'_>) -> PyResult<Managed<DLManagedTensor>> {
        self.export()
    }

    fn export_versioned(&self, _: Python<'_>) -> PyResult<Managed<DLManagedTensorVersioned>> {
        self.export()
    }
}

#[pymethods]
impl Tensor {
    #[getter]
    fn info(&self) -> TensorInfo {
        (&self.info).into()
    }

    /// What the framework's allocator has returned for this tensor, if its memory is from there.
    #[getter]
    fn allocation(&self) -> Option<&Py<PyAny>> {
        if let Memory::Allocated(allocation) = &self.memory { Some(allocation) } else { None }
    }

    #[pyo3(signature = (*, stream=None, max_version=None, dl_device=None, copy=None))]
    fn __dlpack__<'py>(
        &self,
        py: Python<'py>,
        stream: Option<&Bound<'py, PyAny>>,
        max_version: Option<(u32, u32)>,
        dl_device: Option<(u32, i32)>,
        copy: Option<bool>,
    ) -> PyResult<Py<PyAny>> {
        export_dlpack(&self.own()?, py, ExportRequest::parse(stream, max_version, dl_device, copy)?)
    }

    fn __dlpack_device__(&self) -> PyResult<(u32, i32)> {
        Ok(self.own()?.device().into())
    }

    /// For NumPy, whose older releases make what comes by DLPack read-only.
    #[getter]
    fn __array_interface__<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyDict>> {
        let memory = self.own()?;
        if memory.owner.device() != Device::Cpu {
            return Err(PyBufferError::new_err("the tensor is not in host memory"));
        }
        let interface = PyDict::new(py);
        interface.set_item("version", 3)?;
        interface.set_item("shape", PyTuple::new(py, memory.shape())?)?;
        interface.set_item("typestr", format!("<i{}", memory.width()))?;
        interface.set_item("data", (memory.owner.address(), false))?;
        Ok(interface)
    }
}
