//! Hands a tensor's memory to a framework, with no copy.
//!
//! It goes out as integers of the element's width, or as flat bytes if the elements are narrower than a byte. Python
//! then views it as its own dtype, since frameworks know more dtypes than their importers accept.
#![allow(unsafe_code)]

use std::sync::Arc;

use dlpark::ffi::{DLDataType, DLDataTypeCode, DLDevice, DLManagedTensor, DLManagedTensorVersioned};
use dlpark::metadata::Dynamic;
use dlpark::python::{DlpackExporter, ExportRequest, export_dlpack};
use dlpark::{DlpackFlags, Managed, ManagedTensorBase};
use pyo3::exceptions::PyBufferError;
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyTuple};

#[pyclass(frozen, module = "mega_loader._native")]
pub(crate) struct Tensor {
    /// Rust never reads the bytes again: they are the framework's to change.
    owner: Arc<mega_loader::Tensor>,
    address: usize,
    shape: Vec<i64>,
    /// Bytes of one exported element.
    width: u8,
}

impl Tensor {
    pub fn new(mut tensor: mega_loader::Tensor) -> Self {
        let address = tensor.bytes_mut().map_or(0, |bytes| bytes.as_mut_ptr().expose_provenance());
        let info = tensor.info();
        let (shape, width) = match info.size.checked_div(info.shape.iter().product()) {
            Some(width @ 1..) => (info.shape.iter().map(|length| *length as i64).collect(), width as u8),
            _ => (vec![info.size as i64], 1),
        };
        Self { owner: Arc::new(tensor), address, shape, width }
    }

    fn export<M: ManagedTensorBase>(&self) -> PyResult<Managed<M>> {
        let prepared = Dynamic::compact(self.shape.clone()).prepare_as::<M>();
        let mut header =
            prepared.map_err(|error| PyBufferError::new_err(error.to_string()))?.initialize(self.owner.clone());
        header
            .set_data(std::ptr::with_exposed_provenance_mut(self.address))
            .set_dtype(DLDataType::scalar(DLDataTypeCode::INT, self.width * 8))
            .set_device(self.device());
        // SAFETY: shape and width describe exactly the tensor's bytes, which are writable and which the header's clone
        // of `owner` keeps alive.
        Ok(unsafe { header.finish() })
    }
}

impl DlpackExporter for Tensor {
    fn device(&self) -> DLDevice {
        DLDevice::CPU
    }

    fn flags(&self) -> DlpackFlags {
        DlpackFlags::empty()
    }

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
    fn describe(&self) -> crate::Description {
        crate::describe(self.owner.info())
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
        export_dlpack(self, py, ExportRequest::parse(stream, max_version, dl_device, copy)?)
    }

    fn __dlpack_device__(&self) -> (u32, i32) {
        self.device().into()
    }

    /// For NumPy, whose older releases make what comes by DLPack read-only.
    #[getter]
    fn __array_interface__<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyDict>> {
        let interface = PyDict::new(py);
        interface.set_item("version", 3)?;
        interface.set_item("shape", PyTuple::new(py, &self.shape)?)?;
        interface.set_item("typestr", format!("<i{}", self.width))?;
        interface.set_item("data", (self.address, false))?;
        Ok(interface)
    }
}
