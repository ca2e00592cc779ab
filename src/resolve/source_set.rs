//! Keeps a list of sources to one version.
//!
//! Each source of a list may be cached and confirmed, and yet be of another version than the rest. So the cache also
//! records which versions have been confirmed together, and a list is loaded without the store only if they have.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use mega_cache::{Key, OwnedPath};

use super::file_set::version_key;
use super::snapshot::Snapshot;
use super::source::{Address, Need};
use crate::context::Context;
use crate::{Error, ErrorKind, Result};

/// The record that certain versions of several sources belong together. It says nothing but that it exists.
pub(crate) struct SourceSetRecord {
    context: Arc<Context>,
    name: Key,
    is_written: AtomicBool,
}

/// The cache keeps all such records under this key.
fn records_key() -> Key {
    Key::of(["lists"])
}

fn record_name(snapshots: &[Snapshot]) -> Key {
    let weights: Vec<_> = snapshots.iter().flat_map(|snapshot| snapshot.files.needed(Need::Weights)).collect();
    version_key(&weights)
}

/// Whether these versions have been confirmed together. Local files need no record, and nor do files of one manifest
/// or one commit.
pub(super) fn belong_together(context: &Context, snapshots: &[Snapshot]) -> bool {
    let has_first_version = |Snapshot { files, .. }: &Snapshot| {
        files.are_tied_by_hashes(Need::Weights) && files.version == snapshots[0].files.version
    };
    snapshots.iter().all(|snapshot| !snapshot.files.folder.is_remote())
        || snapshots.iter().all(has_first_version)
        || context.cache.record(&records_key(), &record_name(snapshots)).is_some()
}

impl SourceSetRecord {
    /// `None` for a single source. Unless the record exists already, each snapshot will have to be revalidated.
    pub fn of(context: &Arc<Context>, snapshots: &mut [Snapshot]) -> Result<Option<Self>> {
        if snapshots.len() < 2 {
            return Ok(None);
        }
        check_same_commit(snapshots)?;
        let is_written = belong_together(context, snapshots);
        if !is_written {
            if let Some(stale) = snapshots.iter().find(|snapshot| snapshot.is_from_records()) {
                let kind =
                    if stale.files.folder.is_offline(context) { ErrorKind::Offline } else { ErrorKind::Unreachable };
                let message = format!(
                    "`{}` cannot be checked, and its cached version has never been loaded with the rest of this list",
                    stale.files.shards[0].label
                );
                return Err(Error::new(kind, message, "run again with the store, or name the model's folder"));
            }
            snapshots.iter_mut().for_each(Snapshot::invalidate);
        }
        Ok(Some(Self { context: context.clone(), name: record_name(snapshots), is_written: is_written.into() }))
    }

    /// Writes the record, unless it exists. Call this when every snapshot has been revalidated.
    pub async fn write(&self, snapshots: &[Snapshot]) {
        if self.is_written.swap(true, Relaxed) {
            return;
        }
        for snapshot in snapshots {
            snapshot.attach(OwnedPath::record(&records_key(), &self.name)).await;
        }
        // If this fails, the only harm is that the list is refused offline.
        let _ = self.context.cache.put_record(&records_key(), &self.name, b"{}", false);
    }
}

/// Each `hf://` source resolves its branch for itself, and a commit may have come between two of them.
fn check_same_commit(snapshots: &[Snapshot]) -> Result<()> {
    let mut commits = HashMap::new();
    for files in snapshots.iter().filter(|snapshot| !snapshot.is_from_records()).map(|snapshot| &snapshot.files) {
        if let (Address::Remote(folder), Some(commit)) = (&files.folder, files.commit())
            && commits.insert(folder.identity(), commit).is_some_and(|earlier| earlier != commit)
        {
            return Err(Error::changed(&folder.to_string()));
        }
    }
    Ok(())
}
