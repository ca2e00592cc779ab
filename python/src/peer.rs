//! A model's pieces, for ranks and nodes that fill each other's caches. The package's `_distributed` carries them.

use mega_loader::Exchange;
use pyo3::prelude::*;

use crate::error::Result;
use crate::fork::ProcessOwned;
use crate::memory::{Memory, lend};
use crate::tensor::Tensor;
use crate::waiting::wait;

/// One version of a model as numbered pieces. Peers with the same version number them alike.
#[pyclass(frozen, module = "mega_loader._native")]
pub(crate) struct PeerModel {
    pub model: ProcessOwned<Exchange>,
}

/// A piece's bytes, and the CRC that its receiver checks.
#[pyclass(frozen, get_all, module = "mega_loader._native")]
pub(crate) struct Piece {
    data: Py<Tensor>,
    crc: u32,
}

impl PeerModel {
    pub fn new(model: Exchange) -> Self {
        Self { model: ProcessOwned::new(model) }
    }
}

#[pymethods]
impl PeerModel {
    /// Equal on peers that have the same files, as far as that can be known without reading them.
    fn version(&self) -> String {
        self.model.version()
    }

    /// Changes when one of the model's local files does. It can be compared only on one machine.
    fn local_stamp(&self) -> String {
        self.model.stamp()
    }

    /// Whether this is a cached version that the store has not confirmed as the latest.
    fn is_stale(&self) -> bool {
        self.model.is_recalled()
    }

    /// In bytes.
    fn piece_sizes(&self) -> Vec<u64> {
        self.model.sizes()
    }

    /// A byte for each piece, which is 1 if the piece is cached.
    fn cached_pieces(&self, py: Python<'_>) -> Result<Vec<u8>> {
        Ok(wait(py, self.model.held())?.into_iter().map(u8::from).collect())
    }

    /// The pieces that a read of the tensor `name` needs, or all those of its file.
    #[pyo3(signature = (name, *, whole_file))]
    fn pieces_of(&self, name: &str, whole_file: bool) -> Result<Vec<usize>> {
        Ok(self.model.pieces_of(name, whole_file)?)
    }

    /// Reads a piece from the cache, or else from the store into the cache.
    fn read(&self, py: Python<'_>, piece: usize) -> Result<Piece> {
        let (data, crc) = wait(py, self.model.read(piece))?;
        Ok(Piece { data: Py::new(py, Tensor::new(data))?, crc })
    }

    /// Caches a piece that another peer has read, or raises `CorruptError`.
    #[pyo3(signature = (piece, data, *, crc))]
    fn write(&self, py: Python<'_>, piece: usize, data: Memory, crc: u32) -> Result<()> {
        lend(py, vec![data], |mut data| self.model.write(piece, data.remove(0), crc))
    }

    /// Makes what has been written fit for use offline, as a read of it would.
    fn revalidate(&self, py: Python<'_>) -> Result<()> {
        wait(py, self.model.confirm())
    }

    /// Makes room in the cache for all pieces.
    fn reserve(&self, py: Python<'_>) -> Result<()> {
        wait(py, self.model.reserve())
    }
}
