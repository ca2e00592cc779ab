//! The MEGA codec, for the package's writers. They do the I/O, and these say which bytes to write.

use std::num::NonZeroU32;
use std::ops::Range;

use mega_loader::artifact::{self, MetadataEntry, TypedValues};
use pyo3::conversion::FromPyObjectOwned;
use pyo3::prelude::*;
use pyo3::pybacked::PyBackedBytes;
use pyo3::types::{PyBytes, PyDict};

use crate::error::Result;

/// Where the payload of a valid `.mega` file is, and how to append a footer to it.
#[pyclass(frozen, module = "mega_loader._native")]
pub(crate) struct MegaLayout {
    layout: artifact::MegaLayout,
}

/// Bytes to write at an offset of a file.
#[pyclass(frozen, get_all, module = "mega_loader._native")]
pub(crate) struct FileWrite {
    offset: u64,
    data: Vec<u8>,
}

#[pymethods]
impl MegaLayout {
    /// Parses a file of `size` bytes, which errors call `label`. `read(offset, size)` returns exactly that many bytes.
    #[new]
    #[pyo3(signature = (label, *, size, read))]
    fn new(label: &str, size: u64, read: &Bound<'_, PyAny>) -> Result<Self> {
        let read_range = |range: Range<u64>| -> Result<Vec<u8>> {
            Ok(read.call1((range.start, range.end - range.start))?.extract()?)
        };
        Ok(Self { layout: artifact::read_layout(label, size, read_range)? })
    }

    #[getter]
    fn payload_start(&self) -> u64 {
        self.layout.payload().start
    }

    #[getter]
    fn payload_end(&self) -> u64 {
        self.layout.payload().end
    }

    /// The writes that add `metadata` by a footer. Make them in order, and sync each before the next.
    #[pyo3(signature = (metadata, *, generation))]
    fn plan_append(&self, metadata: &Bound<'_, PyDict>, generation: u64) -> Result<Vec<FileWrite>> {
        let writes = self.layout.plan_append(&metadata_entries(metadata)?, generation)?;
        Ok(writes.into_iter().map(|write| FileWrite { offset: write.offset, data: write.data }).collect())
    }
}

/// An entry of `write_kv_cache`, with every field present.
#[derive(FromPyObject)]
#[pyo3(from_item_all)]
pub(crate) struct KvEntry {
    name: String,
    data: PyBackedBytes,
    dtype: String,
    shape: Vec<u64>,
    layer_id: u32,
    kv_role: u32,
    sequence_id: u64,
    token_start: u64,
    token_count: u64,
    flags: u32,
    codec: u32,
    shuffle_elem_size: u32,
    checksum_type: u32,
    checksum: Option<PyBackedBytes>,
}

impl KvEntry {
    fn parse(&self) -> Result<artifact::KvEntry<'_>> {
        Ok(artifact::KvEntry {
            name: &self.name,
            data: &self.data,
            dtype: self.dtype.parse()?,
            shape: &self.shape,
            layer: self.layer_id,
            role: self.kv_role,
            sequence: self.sequence_id,
            token_start: self.token_start,
            token_count: self.token_count,
            flags: self.flags,
            codec: self.codec,
            shuffle_width: self.shuffle_elem_size,
            checksum_kind: self.checksum_type,
            expected_checksum: self.checksum.as_deref(),
        })
    }
}

/// The contents of a `.megakv` file, in parts to be written one after another. The entries' data is not copied.
#[pyfunction]
#[pyo3(signature = (label, entries, *, metadata, alignment))]
pub(crate) fn encode_kv_cache<'py>(
    py: Python<'py>,
    label: &str,
    entries: Vec<KvEntry>,
    metadata: &Bound<'py, PyDict>,
    alignment: NonZeroU32,
) -> Result<Vec<Bound<'py, PyBytes>>> {
    let metadata = metadata_entries(metadata)?;
    let parsed = entries.iter().map(KvEntry::parse).collect::<Result<Vec<_>>>()?;
    let encoded = py.detach(|| artifact::encode_kv_cache(label, &parsed, &metadata, alignment.get()))?;

    let mut parts = vec![PyBytes::new(py, &encoded.header)];
    for (entry, padding) in entries.into_iter().zip(encoded.paddings) {
        let Ok(data) = entry.data.into_pyobject(py);
        parts.push(data);
        parts.push(PyBytes::new(py, &vec![0; padding]));
    }
    Ok(parts)
}

/// The entries of a dictionary from `plain_metadata`.
fn metadata_entries(metadata: &Bound<'_, PyDict>) -> PyResult<Vec<MetadataEntry>> {
    let mut entries = Vec::new();
    for (key, value) in metadata {
        entries.push(MetadataEntry::new(key.extract::<String>()?, typed_values(&[value])?));
    }
    Ok(entries)
}

/// `values` as the first type that holds them all. Integers get the types that megatensors writes, where they fit.
fn typed_values(values: &[Bound<'_, PyAny>]) -> PyResult<TypedValues> {
    fn all<'py, T: FromPyObjectOwned<'py>>(values: &[Bound<'py, PyAny>]) -> PyResult<Vec<T>> {
        values.iter().map(|value| value.extract().map_err(Into::into)).collect()
    }

    if let Ok(texts) = all(values) {
        Ok(TypedValues::Text(texts))
    } else if let Ok(flags) = all(values) {
        Ok(TypedValues::Bool(flags))
    } else if let Ok(numbers) = all(values) {
        Ok(TypedValues::U32(numbers))
    } else if let Ok(numbers) = all(values) {
        Ok(TypedValues::U64(numbers))
    } else if let Ok(numbers) = all(values) {
        Ok(TypedValues::I64(numbers))
    } else if let Ok(numbers) = all(values) {
        Ok(TypedValues::F64(numbers))
    } else {
        let arrays: Vec<Vec<Bound<'_, PyAny>>> = all(values)?;
        let arrays = arrays.iter().map(|items| typed_values(items)).collect::<PyResult<_>>()?;
        Ok(TypedValues::Array(arrays))
    }
}
