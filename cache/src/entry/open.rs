//! Finding and creating entries while other processes seal and remove them.

use std::fs;
use std::io::{self, ErrorKind};
use std::path::Path;
use std::sync::Arc;

use super::handle::Entry;
use crate::context::CacheContext;
use crate::disk::dir::{CacheDir, Moved};
use crate::disk::layout::{DATA, PAGE, PARTIAL, SEALED, TABLE};
use crate::error::{At, Result};
use crate::key::Key;
use crate::table::{ROW, block_count};

/// How often to create an entry that other processes keep removing before it can be opened.
const ATTEMPTS: usize = 8;

/// Opens the entry `key`, if there is one.
pub(crate) fn find(context: &Arc<CacheContext>, key: &Key, size: u64) -> Result<Option<Arc<Entry>>> {
    // The sealed area comes twice, because a partial entry may be sealed between the first two attempts.
    for area in [SEALED, PARTIAL, SEALED] {
        match Entry::open(context, key, size, area) {
            Ok(entry) => {
                // Lock first and look up second. Then an eviction either sees the lock, or is noticed here.
                entry.mark_in_use();
                if entry.folder().is_some() {
                    return Ok(Some(Arc::new(entry)));
                }
            }
            Err(error) if error.kind() == ErrorKind::NotFound => {}
            Err(error) => return Err(error).at("open", &context.dir.key_path(area, key)),
        }
    }
    Ok(None)
}

/// Opens the entry `key`, whatever its size. One that cannot be opened counts as absent.
pub(crate) fn find_any_size(context: &Arc<CacheContext>, key: &Key) -> Option<Arc<Entry>> {
    let data_in = |area| fs::metadata(context.dir.key_path(area, key).join(DATA)).ok();
    let data = data_in(SEALED).or_else(|| data_in(PARTIAL))?;
    find(context, key, data.len()).ok().flatten()
}

/// Opens the entry `key`, and creates an empty one if there is none.
pub(crate) fn find_or_create(context: &Arc<CacheContext>, key: &Key, size: u64) -> Result<Arc<Entry>> {
    let dir = &context.dir;
    let partial = dir.key_path(PARTIAL, key);
    let sealed = dir.key_path(SEALED, key);
    for _ in 0..ATTEMPTS {
        if let Some(entry) = find(context, key, size)? {
            return Ok(entry);
        }
        for folder in [&partial, &sealed] {
            if lacks_a_file(folder) {
                dir.remove_atomically(folder)?;
            }
        }
        // If another process has sealed the same entry meanwhile, the new one is not needed.
        if create_empty(dir, &partial, size)? == Moved::Done && sealed.join(DATA).exists() {
            dir.remove_atomically(&partial)?;
        }
    }
    Err(io::Error::other("it keeps being removed")).at("open", &partial)
}

/// Whether an entry's `folder` exists without its data or its table.
fn lacks_a_file(folder: &Path) -> bool {
    let has_both = || folder.join(DATA).exists() && folder.join(TABLE).exists();
    // A folder that is sealed or removed during these checks seems to lack the files too, hence the last check.
    folder.exists() && !has_both() && folder.exists()
}

/// Creates `folder` in one step, with the files of an entry of `size` bytes that has no blocks yet.
fn create_empty(dir: &CacheDir, folder: &Path, size: u64) -> Result<Moved> {
    let (scratch, access) = dir.scratch()?;
    let table_size = (block_count(size) * ROW) as u64;
    dir.add_uncharged(2 * PAGE + table_size);
    access.create_dirs(&scratch.path).at("create", folder)?;
    for (name, len) in [(DATA, size), (TABLE, table_size)] {
        let file = access.create_file(&scratch.path.join(name)).at("create", folder)?;
        file.set_len(len).at("create", folder)?;
    }
    dir.move_folder(&scratch.path, folder)
}
