//! A file that exists only as some bytes and tensors in memory, so that it can be pushed without being written first.

use mega_drivers::Staged;

use crate::base::ranges::overlap;
use crate::memory::host::Buffer;
use crate::memory::region::Memory;
use crate::{Result, Tensor};

pub(crate) struct MemoryFile {
    /// Its parts that are not empty, each with the offset at which it ends.
    parts: Vec<(u64, Memory)>,
}

impl MemoryFile {
    /// The file that has `head`, and then the bytes of `tensors` back to back.
    pub fn new(head: &[u8], tensors: Vec<Tensor>) -> Result<Self> {
        let memories = [Memory::Host(Buffer::copy_of(head)?)].into_iter().chain(tensors.into_iter().map(|it| it.data));
        let mut parts = Vec::new();
        let mut end = 0;
        for memory in memories.filter(|memory| memory.len() > 0) {
            end += memory.len() as u64;
            parts.push((end, memory));
        }
        Ok(Self { parts })
    }

    pub(super) fn size(&self) -> u64 {
        self.parts.last().map_or(0, |(end, _)| *end)
    }

    /// Fills `into` from `offset`. The range must lie inside the file.
    pub(super) fn read(&self, offset: u64, into: &mut [u8]) -> Result<()> {
        let wanted = offset..offset + into.len() as u64;
        let first = self.parts.partition_point(|(end, _)| *end <= offset);
        for (end, memory) in &self.parts[first..] {
            let Some((in_memory, in_wanted)) = overlap(&(end - memory.len() as u64..*end), &wanted) else { break };
            match memory.part(in_memory) {
                Staged::Host(bytes) => into[in_wanted].copy_from_slice(bytes),
                Staged::Device(slice) => slice.read(&mut into[in_wanted])?,
            }
        }
        Ok(())
    }
}
