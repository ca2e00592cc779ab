//! An open model, and a stream of its tensors.

use std::sync::Mutex;

use mega_loader::{Cut, Distrust, ReadOptions, Signature, TensorStream};
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use pyo3::types::PyDict;
use serde_json::{Map, Value, json};

use crate::error::Result;
use crate::fork::ProcessOwned;
use crate::memory::{Memory, lend};
use crate::peer::PeerModel;
use crate::tensor::{Tensor, TensorInfo};
use crate::values::{Report, report};
use crate::waiting::wait;

/// One version of a model, whose headers have been read.
#[pyclass(frozen, module = "mega_loader._native")]
pub(crate) struct Model {
    model: ProcessOwned<mega_loader::Model>,
    read_options: ReadOptions,
}

impl Model {
    pub fn new(model: mega_loader::Model, read_options: ReadOptions) -> Self {
        Self { model: ProcessOwned::new(model), read_options }
    }
}

/// A Python `range` that ascends.
#[derive(FromPyObject)]
struct Range {
    start: u64,
    stop: u64,
    step: u64,
}

fn to_cuts(ranges: Vec<Range>) -> Vec<Cut> {
    ranges.into_iter().map(|Range { start, stop, step }| Cut { start, stop, step }).collect()
}

#[pymethods]
impl Model {
    /// File by file, in the order that is fastest to read.
    fn tensors(&self) -> Vec<TensorInfo> {
        self.model.tensors().map(TensorInfo::from).collect()
    }

    /// The metadata in each weight file's header, by the file's path or URL.
    fn metadata<'py>(&self, py: Python<'py>) -> Result<Bound<'py, PyDict>> {
        by_file(py, self.model.metadata())
    }

    /// The metadata in each index file, by the file's path or URL.
    fn index_metadata<'py>(&self, py: Python<'py>) -> Result<Bound<'py, PyDict>> {
        by_file(py, self.model.index_metadata())
    }

    /// The path or URL of the file that holds the tensor `name`.
    fn file_of(&self, name: &str) -> Result<&str> {
        Ok(self.model.file_of(name)?)
    }

    /// Reads the weight files, and raises `CorruptError` if one fails a checksum.
    fn verify(&self, py: Python<'_>) -> Result<()> {
        wait(py, self.model.verify())
    }

    /// Judges each weight file's signature by the PEM certificates `roots`.
    fn signatures<'py>(&self, py: Python<'py>, roots: &[u8]) -> Result<Report<'py>> {
        let verdicts = wait(py, self.model.signatures(roots))?;
        let files = self.model.metadata().map(|(file, _)| file);
        let rows: Vec<_> = files.zip(&verdicts).map(|(file, verdict)| describe_verdict(file, verdict)).collect();
        report(py, rows)
    }

    fn read(&self, py: Python<'_>, name: &str) -> Result<Tensor> {
        let mut loaded = wait(py, self.model.read(&[name], self.read_options))?;
        Ok(Tensor::new(loaded.tensors.remove(0)))
    }

    /// Reads several tensors in one go, and returns them in the order of `names`.
    fn read_all(&self, py: Python<'_>, names: Vec<String>) -> Result<Vec<Tensor>> {
        let loaded = wait(py, self.model.read(&names, self.read_options))?;
        Ok(loaded.tensors.into_iter().map(Tensor::new).collect())
    }

    /// Reads the part of a tensor that `cuts` give, one for each of its leading dimensions.
    fn read_slice(&self, py: Python<'_>, name: &str, cuts: Vec<Range>) -> Result<Tensor> {
        let mut loaded = wait(py, self.model.read_slice(name, &to_cuts(cuts), self.read_options))?;
        Ok(Tensor::new(loaded.tensors.remove(0)))
    }

    /// Fills each of `tensors` with the model's tensor of the same name.
    fn read_into(&self, py: Python<'_>, tensors: Vec<Memory>) -> Result<()> {
        lend(py, tensors, |tensors| async { self.model.read_into_with(tensors, self.read_options).await.map(drop) })
    }

    /// The tensors `names` in order, read ahead within the memory budget.
    fn stream(&self, names: Vec<String>) -> Result<Stream> {
        let stream = self.model.stream(&names, self.read_options)?;
        Ok(Stream { stream: ProcessOwned::new(Mutex::new(stream)) })
    }

    /// Parts of tensors in order, each given as for `read_slice`, read ahead within the memory budget.
    fn stream_slices(&self, slices: Vec<(String, Vec<Range>)>) -> Result<Stream> {
        let slices: Vec<_> = slices.into_iter().map(|(name, ranges)| (name, to_cuts(ranges))).collect();
        let stream = self.model.stream_slices(&slices, self.read_options)?;
        Ok(Stream { stream: ProcessOwned::new(Mutex::new(stream)) })
    }

    /// The weight files, as pieces to share with peers.
    fn for_peers(&self) -> PeerModel {
        PeerModel::new(self.model.exchange())
    }
}

fn by_file<'a, 'py>(
    py: Python<'py>,
    files: impl Iterator<Item = (&'a str, &'a Map<String, Value>)>,
) -> Result<Bound<'py, PyDict>> {
    let by_file = PyDict::new(py);
    for (file, metadata) in files {
        by_file.set_item(file, report(py, metadata)?)?;
    }
    Ok(by_file)
}

/// The result of `verify_trust` for one file. What its signer has stated is given only if it is trusted.
fn describe_verdict(file: &str, verdict: &std::result::Result<Signature, Distrust>) -> Value {
    let signature = verdict.as_ref().ok();
    let distrust = verdict.as_ref().err();
    json!({
        "file": file,
        "trusted": verdict.is_ok(),
        "risk": distrust.map_or("trusted", |distrust| distrust.risk),
        "reason": distrust.map(|distrust| &distrust.reason),
        "publisher": signature.map(|signature| &signature.publisher),
        "model_id": signature.map(|signature| &signature.model_id),
        "created_at": signature.map(|signature| signature.created_at),
        "expires_at": signature.map(|signature| signature.expires_at),
    })
}

/// Tensors that are read ahead of the caller.
#[pyclass(frozen, module = "mega_loader._native")]
pub(crate) struct Stream {
    stream: ProcessOwned<Mutex<TensorStream>>,
}

#[pymethods]
impl Stream {
    /// The next tensor, or `None` after the last. Only one thread may wait for it.
    fn take(&self, py: Python<'_>) -> Result<Option<Tensor>> {
        let mut guard = self.stream.try_lock().map_err(|_| PyValueError::new_err("the iterator is already running"))?;
        let stream = &mut *guard;
        let tensor = wait(py, async { stream.next().await.transpose() })?;
        Ok(tensor.map(Tensor::new))
    }
}
