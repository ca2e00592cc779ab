//! Caches a file that this node has just pushed, so that the next push need not download it to make its patch.
//!
//! Such an entry belongs to no version in the catalog. The next push drops it, unless a load has come to use it.

use std::sync::Arc;

use mega_cache::{Cache, Claim, Entry, Key};

use super::goal::Goal;
use super::plan::Plan;
use super::{delta, space};
use crate::Result;
use crate::file::SourceFile;

/// The note on an entry that a push has made.
const KEPT_NOTE: &str = "kept-by-push";

/// Fills the entry of one file.
#[derive(Clone)]
pub(crate) struct Keeper {
    file: Arc<SourceFile>,
    entry: Arc<Entry>,
}

impl Keeper {
    /// Makes room for `file`, as a load would. `None` if the cache has it already, or has no room.
    pub async fn begin(file: &Arc<SourceFile>) -> Result<Option<Self>> {
        let is_new = file.entry().is_none();
        if file.is_on_disk() || space::reserve(&file.context, &[Plan::whole(file)], Goal::Memory).await? == [false] {
            return Ok(None);
        }
        file.close_delta_sources();
        let entry = file.create_entry()?;
        if is_new {
            entry.set_note(KEPT_NOTE, b"1")?;
        }
        Ok(Some(Self { file: file.clone(), entry }))
    }

    /// Writes `block`. The caller must have checked its `bytes` against the file's checksums.
    pub fn write(&self, block: usize, bytes: &[u8]) -> Result<()> {
        // If another process has the claim, it fills the block.
        let Claim::Won(mut writer) = self.entry.claim(block)? else { return Ok(()) };
        writer.restart()?;
        Ok(self.file.context.reporter.meters.disk_writes.attempt(bytes.len(), || writer.append(bytes))?)
    }

    /// Lets later files be built from this one.
    pub fn finish(self) {
        delta::index_chunks(&self.file);
    }
}

/// Removes the entry of `content` if a push has made it, and no load or prefetch has sealed it since.
pub(crate) fn drop_kept(cache: &Cache, content: &Key) {
    if let Some(entry) = cache.find_any(content)
        && entry.note(KEPT_NOTE).is_some()
        && !entry.is_frozen()
    {
        // If this fails, eviction removes it in time.
        let _ = entry.discard_with_links();
    }
}
