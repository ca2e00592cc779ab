//! Listing folders that other processes are changing meanwhile.
//!
//! What has vanished, or is closed to this user, is left out. Any other failure is an error: it might hide a pin, and
//! an eviction would then remove a pinned model.

use std::fs::{self, Metadata};
use std::io::{self, ErrorKind};
use std::path::Path;

use crate::error::{At, Result};

/// The `result` of reading `path`, or `None` if that has vanished or is closed to this user.
pub(crate) fn if_present<T>(result: io::Result<T>, path: &Path) -> Result<Option<T>> {
    use ErrorKind::{IsADirectory, NotADirectory, NotFound, PermissionDenied};
    match result {
        Err(error) if matches!(error.kind(), NotFound | NotADirectory | IsADirectory | PermissionDenied) => Ok(None),
        other => other.map(Some).at("read", path),
    }
}

/// The name and metadata of everything directly in `folder`. Symbolic links are not followed.
pub(crate) fn children(folder: &Path) -> Result<Vec<(String, Metadata)>> {
    let mut found = Vec::new();
    let Some(listing) = if_present(fs::read_dir(folder), folder)? else { return Ok(found) };
    for child in listing {
        let Some(child) = if_present(child, folder)? else { break };
        if let Some(meta) = if_present(child.metadata(), folder)?
            && let Ok(name) = child.file_name().into_string()
        {
            found.push((name, meta));
        }
    }
    Ok(found)
}

/// Calls `visit` for everything below `folder`, at any depth. Symbolic links are not followed.
pub(crate) fn walk(folder: &Path, visit: &mut impl FnMut(&Path, &Metadata)) -> Result<()> {
    for (name, meta) in children(folder)? {
        let path = folder.join(name);
        visit(&path, &meta);
        if meta.is_dir() {
            walk(&path, visit)?;
        }
    }
    Ok(())
}
