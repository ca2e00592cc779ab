//! Checks a copy of a file that lies outside the cache, by the CRCs of its blocks.

use std::fs::File;
use std::ops::Range;
use std::path::Path;
use std::sync::Arc;

use mega_cache::{Crc, Fill, block_count, block_range};

use crate::Result;
use crate::backend::nogds::{Reader, Readers, SCRATCH};
use crate::base::ranges::length;
use crate::base::runtime::{all, blocking};
use crate::file::{Origin, SourceFile};
use crate::memory::host::Buffer;

/// How many blocks one thread takes at a time.
const BLOCKS_PER_TASK: usize = 8;
const MAX_THREADS: u64 = 16;

/// Whether the file at `path` has the bytes of `file`, which must be whole on local disk. Like a load, this does not
/// fill the page cache.
pub(crate) async fn is_intact_copy(file: &Arc<SourceFile>, path: &Path) -> Result<bool> {
    let Ok(copy) = File::open(path) else { return Ok(false) };
    let context = &file.context;
    let comparison = Arc::new(Comparison {
        original: file.clone(),
        cached: file.entry().map(|entry| entry.fills()).unwrap_or_default(),
        copy,
        copy_reader: context.file_reader(),
    });
    context.reporter.add_total(file.size);

    let count = block_count(file.size);
    let compare_from = |first: usize| {
        let comparison = comparison.clone();
        blocking(move || comparison.blocks_match(first..count.min(first + BLOCKS_PER_TASK)))
    };
    let tasks = (0..count).step_by(BLOCKS_PER_TASK).map(compare_from).collect();
    let threads = (context.budget / 2 / SCRATCH).min(MAX_THREADS) as usize;
    Ok(!all(tasks, threads).await?.contains(&false))
}

struct Comparison {
    original: Arc<SourceFile>,
    /// The cache's table of a remote original, which has its CRCs.
    cached: Vec<Fill>,
    copy: File,
    copy_reader: Reader,
}

impl Comparison {
    fn blocks_match(&self, blocks: Range<usize>) -> Result<bool> {
        let mut scratch = Buffer::with_len(SCRATCH)?;
        let mut all_match = true;
        for block in blocks {
            let range = block_range(self.original.size, block);
            let expected = match &self.original.origin {
                Origin::Local(local) => read_crc(&*local.file()?, &local.reader, &range, &mut scratch),
                _ => self.cached.get(block).map(|fill| fill.crc),
            };
            all_match &=
                expected.is_some() && read_crc(&self.copy, &self.copy_reader, &range, &mut scratch) == expected;
            self.original.context.reporter.add_done(length(&range));
        }
        Ok(all_match)
    }
}

/// The CRC of `range` of `file`, or `None` if it cannot be read.
fn read_crc(file: &File, reader: &Reader, range: &Range<u64>, scratch: &mut [u8]) -> Option<u32> {
    let mut crc = Crc::default();
    reader.read(file, range.clone(), Readers::One, &mut [], scratch, &mut |_, bytes| crc.update(bytes)).ok()?;
    Some(crc.value())
}
