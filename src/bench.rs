//! Exposes the parsers and the planner to `benches/micro.rs`. It is not part of the crate's interface.

use std::path::Path;
use std::sync::Arc;

use crate::file::SourceFile;
use crate::format::{self, Extent, HeaderBytes};
use crate::memory::host::Buffer;
use crate::memory::region::Memory;
use crate::memory::target::Target;
use crate::memory::window::PendingMemory;
use crate::transfer::Plan;
use crate::{Loader, Options, TensorInfo};

/// As much of a file as its parser needs.
pub struct ParserInput(HeaderBytes);

impl ParserInput {
    /// A file that has `head` and then `zeros` zero bytes.
    pub fn new(head: Vec<u8>, zeros: u64) -> Self {
        let size = head.len() as u64 + zeros;
        let tail = vec![0; zeros.min(1 << 16) as usize];
        Self(HeaderBytes { head, tail, ..HeaderBytes::new(size) })
    }

    /// A MEGA file that holds `tensors`, back to back.
    pub fn mega(tensors: &[TensorInfo]) -> Self {
        let mut extents = Vec::new();
        let mut end = 0;
        for info in tensors {
            extents.push([Extent::plain(end, info.size)]);
            end += info.size;
        }
        let placed: Vec<_> = tensors.iter().zip(&extents).map(|(info, extent)| (info, &extent[..])).collect();
        Self::new(format::write_mega::header(&placed, &Default::default(), 4096).expect("a valid header"), end)
    }

    /// Parses it as a weight file, and returns the number of its tensors.
    pub fn parse_header(&self) -> usize {
        format::parse_header(&self.0).expect("a valid header").tensors.len()
    }

    /// Parses it as an index, and returns the number of its tensors.
    pub fn parse_index(&self) -> usize {
        format::parse_index(&self.0).expect("a valid index").weight_map.len()
    }
}

/// A local file, and memory for tensors that together fill it.
pub struct Planner {
    file: Arc<SourceFile>,
    tensors: Vec<PendingMemory>,
}

impl Planner {
    /// Treats the file `name` in `folder` as `count` tensors of one size.
    pub fn new(folder: &Path, name: &str, count: u64) -> Self {
        let context = Loader::new(Options::default()).expect("the defaults are valid").context;
        let file = SourceFile::local(&context, folder, name, None).expect("the file is there");
        let buffers = Buffer::allocate(&vec![file.size / count; count as usize]).expect("it is only address space");
        Self { file, tensors: buffers.into_iter().map(Memory::Host).map(PendingMemory::new).collect() }
    }

    /// Plans the read of all tensors.
    pub fn load(&mut self) -> impl Sized + use<> {
        let offsets = (0..).step_by(self.file.size as usize / self.tensors.len());
        let targets =
            self.tensors.iter_mut().zip(offsets).map(|(memory, offset)| Target { offset, window: memory.window() });
        Plan::into_memory(&self.file, targets.collect(), None)
    }

    /// Plans a prefetch of the whole file.
    pub fn prefetch(&self) -> impl Sized + use<> {
        Plan::whole(&self.file)
    }
}
