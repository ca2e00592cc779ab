//! The way in for `benches/micro.rs`. It is not part of the interface.

use std::path::Path;
use std::sync::Arc;

use crate::format::{self, Extent, HeaderBytes};
use crate::memory::host::Buffer;
use crate::memory::region::{Filling, Memory};
use crate::memory::target::Target;
use crate::transfer::{Plan, SourceFile};
use crate::{Loader, Options, TensorInfo};

/// The start of a file, for the parsers.
pub struct Head(HeaderBytes);

impl Head {
    /// Of a file in which `data` zero bytes follow.
    pub fn new(head: Vec<u8>, data: u64) -> Self {
        let size = head.len() as u64 + data;
        Self(HeaderBytes { head, tail: vec![0; data.min(1 << 16) as usize], ..HeaderBytes::new(size) })
    }

    /// Of a MEGA file.
    pub fn mega(tensors: &[TensorInfo]) -> Self {
        let mut end = 0;
        let place = |info: &TensorInfo| {
            end += info.size;
            [Extent::plain(end - info.size, info.size)]
        };
        let extents: Vec<_> = tensors.iter().map(place).collect();
        let placed: Vec<_> = tensors.iter().zip(&extents).map(|(info, extent)| (info, &extent[..])).collect();
        Self::new(format::write_mega::header(&placed, &Default::default(), 4096).expect("a valid header"), end)
    }

    /// The number of its tensors.
    pub fn parse_header(&self) -> usize {
        format::parse_header(&self.0).expect("a valid header").tensors.len()
    }

    /// The same for an index.
    pub fn parse_index(&self) -> usize {
        format::parse_index(&self.0).expect("a valid index").weight_map.len()
    }
}

/// A file, and memory for tensors that fill it.
pub struct Planner(Arc<SourceFile>, Vec<Filling>);

impl Planner {
    /// For `count` tensors of one size.
    pub fn new(folder: &Path, name: &str, count: u64) -> Self {
        let context = Loader::new(Options::default()).expect("the defaults are valid").context;
        let file = SourceFile::local(&context, folder, name, None).expect("the file is there");
        let buffers = Buffer::allocate(&vec![file.size / count; count as usize]).expect("it is only address space");
        Self(file, buffers.into_iter().map(Memory::Host).map(Filling::new).collect())
    }

    /// Plans the read of all tensors.
    pub fn load(&mut self) -> impl Sized + use<> {
        let offsets = (0..).step_by(self.0.size as usize / self.1.len());
        let targets = self.1.iter_mut().zip(offsets).map(|(memory, offset)| Target { offset, window: memory.window() });
        Plan::into_memory(&self.0, targets.collect(), None)
    }

    /// Plans a prefetch.
    pub fn prefetch(&self) -> impl Sized + use<> {
        Plan::whole(&self.0)
    }
}
