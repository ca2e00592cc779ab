//! From host or device memory to a file.

use std::fs::File;
use std::ops::Range;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use mega_cache::BLOCK_SIZE;
use mega_drivers::Room;
use mega_drivers::cufile::Gds;
use mega_drivers::{Driver, Staged};

use super::staged::Pool;
use crate::base::os;
use crate::base::ranges::overlap;
use crate::memory::region::Memory;
use crate::{Error, Result};

/// What a file is to hold.
pub(crate) struct Contents<'a> {
    /// Back to back, each with its place in the file.
    parts: Vec<(Range<u64>, &'a Memory)>,
    pub len: u64,
}

impl<'a> Contents<'a> {
    pub fn new(memories: impl Iterator<Item = &'a Memory>) -> Self {
        let (mut parts, mut len) = (Vec::new(), 0);
        for memory in memories.filter(|memory| memory.len() > 0) {
            parts.push((len..len + memory.len() as u64, memory));
            len += memory.len() as u64;
        }
        Self { parts, len }
    }

    fn spans(&self, size: u64) -> Vec<Range<u64>> {
        (0..self.len).step_by(size as usize).map(|start| start..self.len.min(start + size)).collect()
    }

    /// The sources of `span`, each with its range in the span.
    fn sources(&self, span: &Range<u64>) -> impl Iterator<Item = (Staged<'a>, Range<usize>)> {
        let first = self.parts.partition_point(|(range, _)| range.end <= span.start);
        let touched = self.parts[first..].iter();
        touched.map_while(|(range, memory)| overlap(range, span).map(|(ours, theirs)| (memory.part(ours), theirs)))
    }

    /// By ordinary writes. The disk is slower than the copies from a GPU, so one thread keeps up with it.
    pub fn write(&self, file: &File, label: &str, stop: &AtomicBool) -> Result<()> {
        let mut copy = Vec::new();
        for span in self.spans(BLOCK_SIZE).iter().take_while(|_| !stop.load(Relaxed)) {
            for (source, part) in self.sources(span) {
                let bytes = match source {
                    Staged::Host(bytes) => bytes,
                    Staged::Device(slice) => {
                        copy.resize(part.len(), 0);
                        slice.read(&mut copy).map(|()| &copy)?
                    }
                };
                os::write_at(file, bytes, span.start + part.start as u64).map_err(|e| Error::io("write", label, &e))?;
            }
        }
        Ok(())
    }

    /// Through cuFile, in whole sectors. Cut the file to its length afterwards.
    pub fn write_gds(&self, pool: &Pool<Gds>, file: File, stop: &AtomicBool) -> Result<()> {
        let (gds, shape, failure) = (&pool.driver, pool.driver.shape(), OnceLock::new());
        let (file, spans) = (gds.open(file, "".as_ref())?, self.spans(shape.span));
        pool.share(spans.chunks(shape.batch).collect(), |lane, spans| {
            let fill = |number: usize, staging: Room<'_>| self.gather(&spans[number], staging);
            if failure.get().is_none() && !stop.load(Relaxed) {
                let written = pool.on_lane(lane, |lane| gds.write(lane, &file, spans, fill));
                written.unwrap_or_else(|error| drop(failure.set(error)));
            }
        });
        Ok(failure.into_inner().map_or(Ok(()), Err)?)
    }

    fn gather(&self, span: &Range<u64>, staging: Room<'_>) -> mega_drivers::Result<()> {
        let mut sources = self.sources(span);
        match staging {
            Room::Host(bytes) => sources.try_for_each(|(source, part)| Room::Host(&mut bytes[part]).fill(source)),
            Room::Device(slice) => sources
                .try_for_each(|(source, part)| Room::Device(slice.part(part)).fill(source))
                .and(slice.gpu().finish_copies()),
        }
    }
}
