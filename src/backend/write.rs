//! Writes host or GPU memory to a file, with ordinary writes or through cuFile.
//!
//! Both ways return `Ok` early once their `stop` flag is set, so the caller must check that flag before it uses the
//! file.

use std::fs::File;
use std::ops::Range;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use mega_cache::BLOCK_SIZE;
use mega_drivers::cufile::Gds;
use mega_drivers::{Driver, Staged, Writable};

use super::staged::DriverPool;
use crate::base::os;
use crate::base::ranges::overlap;
use crate::memory::region::Memory;
use crate::{Error, Result};

/// What a file is to hold: some memories, back to back.
pub(crate) struct Contents<'a> {
    /// Each memory that is not empty, with its range in the file.
    parts: Vec<(Range<u64>, &'a Memory)>,
    /// The size of the file.
    pub len: u64,
}

impl<'a> Contents<'a> {
    pub fn new(memories: impl Iterator<Item = &'a Memory>) -> Self {
        let mut parts = Vec::new();
        let mut len = 0;
        for memory in memories.filter(|memory| memory.len() > 0) {
            parts.push((len..len + memory.len() as u64, memory));
            len += memory.len() as u64;
        }
        Self { parts, len }
    }

    /// The file's range, cut into spans of at most `size` bytes.
    fn spans(&self, size: u64) -> Vec<Range<u64>> {
        (0..self.len).step_by(size as usize).map(|start| start..self.len.min(start + size)).collect()
    }

    /// The pieces of memory that make up `span` of the file, each with its range counted from the start of the span.
    fn sources(&self, span: &Range<u64>) -> impl Iterator<Item = (Staged<'a>, Range<usize>)> {
        let first = self.parts.partition_point(|(range, _)| range.end <= span.start);
        self.parts[first..].iter().map_while(|(range, memory)| {
            let (in_memory, in_span) = overlap(range, span)?;
            Some((memory.part(in_memory), in_span))
        })
    }

    /// Writes `file`, which messages call `label`, with ordinary writes. One thread is enough, since the disk is slower
    /// than the copies from a GPU.
    pub fn write(&self, file: &File, label: &str, stop: &AtomicBool) -> Result<()> {
        let mut from_gpu = Vec::new();
        for span in self.spans(BLOCK_SIZE) {
            if stop.load(Relaxed) {
                break;
            }
            for (source, part) in self.sources(&span) {
                let bytes = match source {
                    Staged::Host(bytes) => bytes,
                    Staged::Device(slice) => {
                        from_gpu.resize(part.len(), 0);
                        slice.read(&mut from_gpu)?;
                        &from_gpu
                    }
                };
                let offset = span.start + part.start as u64;
                os::write_at(file, bytes, offset).map_err(|error| Error::io("write", label, &error))?;
            }
        }
        Ok(())
    }

    /// Writes `file` through cuFile. That writes whole sectors, so the caller must cut the file to its length
    /// afterwards.
    pub fn write_gds(&self, pool: &DriverPool<Gds>, file: File, stop: &AtomicBool) -> Result<()> {
        let gds = &pool.driver;
        let layout = gds.shape();
        let file = gds.open(file, "".as_ref())?;
        let spans = self.spans(layout.span);
        let first_error = OnceLock::new();
        pool.run_in_parallel(spans.chunks(layout.batch).collect(), |lane, batch| {
            if first_error.get().is_some() || stop.load(Relaxed) {
                return;
            }
            let fill = |index: usize, staging: Writable<'_>| self.copy_span(&batch[index], staging);
            if let Err(error) = pool.with_lane(lane, |lane| gds.write(lane, &file, batch, fill)) {
                let _ = first_error.set(error);
            }
        });
        match first_error.into_inner() {
            Some(error) => Err(error.into()),
            None => Ok(()),
        }
    }

    /// Copies the bytes of `span` to the start of a driver's `staging` memory, and waits until they have arrived.
    fn copy_span(&self, span: &Range<u64>, staging: Writable<'_>) -> mega_drivers::Result<()> {
        let mut sources = self.sources(span);
        match staging {
            Writable::Host(bytes) => {
                sources.try_for_each(|(source, part)| Writable::Host(&mut bytes[part]).fill(source))
            }
            Writable::Device(slice) => {
                let started = sources.try_for_each(|(source, part)| Writable::Device(slice.part(part)).fill(source));
                // Even after a failure, wait for the copies that were started.
                let finished = slice.gpu().finish_copies();
                started.and(finished)
            }
        }
    }
}
