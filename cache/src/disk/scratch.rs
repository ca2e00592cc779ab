//! Temporary names, under which a file or folder is built before it is renamed into place.

use std::fs;
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};

/// An unused path on the cache's filesystem. Whatever is still at the path is deleted when this is dropped.
pub(crate) struct Scratch {
    pub path: PathBuf,
}

impl Drop for Scratch {
    fn drop(&mut self) {
        // What cannot be deleted now is swept away later.
        let _ = remove(&self.path);
    }
}

/// A name that no other call returns. It includes the process id, because a forked child inherits the state of the
/// random generator.
pub(crate) fn unique_name() -> String {
    format!("{}-{:016x}", std::process::id(), fastrand::u64(..))
}

/// Whether `name` came from [`unique_name`], perhaps with a leading dot or an extension.
pub(crate) fn is_scratch_name(name: &str) -> bool {
    let stem = name.trim_start_matches('.').split('.').next().unwrap_or_default();
    let Some((process, random)) = stem.split_once('-') else { return false };
    process.parse::<u32>().is_ok() && random.len() == 16 && u64::from_str_radix(random, 16).is_ok()
}

/// Deletes a file or a folder. It is no error if nothing is there.
pub(crate) fn remove(path: &Path) -> io::Result<()> {
    let removed = match fs::remove_file(path) {
        Err(error) if error.kind() != ErrorKind::NotFound && path.is_dir() => fs::remove_dir_all(path),
        other => other,
    };
    match removed {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(()),
        other => other,
    }
}
