//! Checking a copy of a file that lies outside the cache.

use std::fs::File;
use std::path::Path;
use std::sync::Arc;

use mega_cache::{Crc, block_count, block_range};

use super::SourceFile;
use super::file::Origin;
use crate::Result;
use crate::backend::nogds::{Reader, SCRATCH};
use crate::base::ranges::length;
use crate::base::runtime::{all, blocking};
use crate::memory::host::Buffer;

/// The blocks that one thread takes at a time.
const RUN: usize = 8;
const MOST_THREADS: u64 = 16;

/// Whether the file at `path` has the bytes of `file`, which is whole. Like a load, it does not fill the page cache.
pub(crate) async fn is_intact_copy(file: &Arc<SourceFile>, path: &Path) -> Result<bool> {
    let Ok(copy) = File::open(path) else { return Ok(false) };
    let context = &file.context;
    let copy = Arc::new((copy, Reader::new(context)));
    let cached: Arc<[_]> = file.entry().map(|entry| entry.fills()).unwrap_or_default().into();
    context.reporter.add_total(file.size);

    let check_run = |first: usize| {
        let (file, copy, cached) = (file.clone(), copy.clone(), cached.clone());
        blocking(move || {
            let (mut scratch, mut is_intact) = (Buffer::with_len(SCRATCH)?, true);
            for block in first..block_count(file.size).min(first + RUN) {
                let range = block_range(file.size, block);
                let mut crc_in = |source: &File, reader: &Reader| {
                    let mut crc = Crc::default();
                    let read =
                        reader.read(source, range.clone(), &mut [], &mut scratch, &mut |_, bytes| crc.update(bytes));
                    read.is_ok().then(|| crc.value())
                };
                let wanted = match &file.origin {
                    Origin::Local(local) => crc_in(&*local.file()?, &local.reader),
                    Origin::Remote(_) => cached.get(block).map(|fill| fill.crc),
                };
                is_intact &= wanted.is_some() && crc_in(&copy.0, &copy.1) == wanted;
                file.context.reporter.add_done(length(&range));
            }
            Ok(is_intact)
        })
    };
    let runs = (0..block_count(file.size)).step_by(RUN).map(check_run).collect();
    let threads = (context.budget / 2 / SCRATCH).min(MOST_THREADS) as usize;
    Ok(!all(runs, threads).await?.contains(&false))
}
