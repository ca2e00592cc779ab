//! Publishing and removing by rename, so that no reader sees half of anything.

use std::fs;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};
use std::time::Duration;

use crate::{At, Cache, Result, os};

/// A scratch name is in use for moments; one this old was left by a killed process.
const ABANDONED_AFTER: Duration = Duration::from_secs(3600);

/// An unused name on the cache's filesystem. Whatever is still there is removed on drop.
pub(crate) struct Scratch(pub(crate) PathBuf);

impl Drop for Scratch {
    fn drop(&mut self) {
        remove(&self.0);
    }
}

fn remove(path: &Path) {
    // What cannot be removed now is swept later.
    let _ = fs::remove_file(path).or_else(|_| fs::remove_dir_all(path));
}

impl Cache {
    pub(crate) fn create_root(&self) -> Result<()> {
        os::create_private_dir(&self.root).at("create the cache folder", &self.root)
    }

    pub(crate) fn scratch(&self) -> Result<Scratch> {
        let area = self.area("tmp");
        match fs::read_dir(&area) {
            Ok(items) => items.flatten().filter(is_abandoned).for_each(|item| remove(&item.path())),
            Err(_) => {
                self.create_root()?;
                fs::create_dir_all(&area).at("create", &area)?;
            }
        }
        // The process id keeps forked children, who inherit the generator's state, apart.
        Ok(Scratch(area.join(format!("{}-{:016x}", std::process::id(), fastrand::u64(..)))))
    }

    /// Replaces the file at `path`, whose folder must exist.
    pub(crate) fn publish_file(&self, path: &Path, bytes: &[u8]) -> Result<()> {
        let scratch = self.scratch()?;
        fs::write(&scratch.0, bytes).and_then(|()| fs::rename(&scratch.0, path)).at("write", path)
    }

    /// Takes a folder out of sight at once, then deletes it. Open files in it stay readable.
    pub(crate) fn retire(&self, path: &Path) -> Result<()> {
        match fs::rename(path, &self.scratch()?.0) {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(()),
            other => other.at("remove", path),
        }
    }
}

fn is_abandoned(item: &fs::DirEntry) -> bool {
    let age = item.metadata().and_then(|meta| meta.modified()).ok().and_then(|time| time.elapsed().ok());
    age.is_some_and(|age| age > ABANDONED_AFTER)
}

pub(crate) fn create_parent(path: &Path) -> Result<()> {
    path.parent().map_or(Ok(()), |parent| fs::create_dir_all(parent).at("create", parent))
}

/// Moves the folder `from` to `to`. False if `to` is taken or `from` is gone: another process came first.
pub(crate) fn publish_dir(from: &Path, to: &Path) -> Result<bool> {
    create_parent(to)?;
    match fs::rename(from, to) {
        Ok(()) => Ok(true),
        Err(error) => match error.kind() {
            ErrorKind::AlreadyExists | ErrorKind::DirectoryNotEmpty | ErrorKind::NotFound => Ok(false),
            _ => Err(error).at("create", to),
        },
    }
}
