//! Writing and removing things in the cache's folder.
//!
//! Both are done by rename, through the `tmp` area, so that no reader ever sees half of a file or folder. What a killed
//! process leaves in `tmp` is swept away before the next eviction.

use std::fs::{self, File};
use std::io::{self, ErrorKind, Write};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::{Duration, SystemTime};

use super::access::Access;
use super::layout::{CATALOG, LAYOUT, PAGE, PARTIAL, RECORDS, SEALED, TMP};
use super::os;
use super::scratch::{Scratch, is_scratch_name, remove, unique_name};
use crate::error::{At, Result};
use crate::key::Key;

/// The extension of something in `tmp` that only waits to be deleted.
const REMOVED: &str = "gone";
/// A temporary name is in use for moments, so one that is this old was left by a killed process.
const ABANDONED_AFTER: Duration = Duration::from_secs(60);

/// A cache's root folder. Nothing is created in it until something is stored.
#[derive(Debug)]
pub(crate) struct CacheDir {
    root: PathBuf,
    is_public: bool,
    /// Bytes that were written without a reservation, and have not yet been added to the shared total of space in use.
    uncharged: AtomicU64,
}

/// How an attempt to move a folder into place ended.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Moved {
    Done,
    /// Another process came first: the new name is taken, or the folder is gone.
    LostRace,
}

/// How an attempt to remove something ended.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Removal {
    Done,
    /// It turned out to be in use, and is still there.
    InUse,
}

impl CacheDir {
    pub fn new(root: &Path, is_public: bool) -> Self {
        Self { root: root.into(), is_public, uncharged: AtomicU64::default() }
    }

    pub fn root(&self) -> &Path {
        &self.root
    }

    /// The full path of `name`, which is an area or a path that starts with one.
    pub fn path(&self, name: &str) -> PathBuf {
        self.root.join(LAYOUT).join(name)
    }

    /// The full path of `key` in `area`.
    pub fn key_path(&self, area: &str, key: &Key) -> PathBuf {
        self.path(area).join(key.as_str())
    }

    /// Checks that the cache can be written, creating its root if need be, and says how to create things in it.
    pub fn access(&self) -> Result<Access> {
        Access::of_root(&self.root, self.is_public)
    }

    /// Like [`CacheDir::access`], but fails instead of creating a missing root.
    pub fn access_if_present(&self) -> Result<Access> {
        fs::metadata(&self.root).at("read", &self.root)?;
        self.access()
    }

    /// Fails if this user may not look into the cache, which would otherwise pass for an empty one.
    pub fn check_readable(&self) -> Result<()> {
        for area in ["", CATALOG, RECORDS, SEALED, PARTIAL] {
            let path = self.path(area);
            if let Err(error) = fs::read_dir(&path)
                && error.kind() == ErrorKind::PermissionDenied
            {
                return Err(error).at("read", &path);
            }
        }
        Ok(())
    }

    /// Notes that `bytes` were written without a reservation.
    pub fn add_uncharged(&self, bytes: u64) {
        self.uncharged.fetch_add(bytes, Relaxed);
    }

    pub fn has_uncharged(&self) -> bool {
        self.uncharged.load(Relaxed) > 0
    }

    /// Returns the bytes that were written without a reservation since the last call.
    pub fn take_uncharged(&self) -> u64 {
        self.uncharged.swap(0, Relaxed)
    }

    /// An unused path in `tmp`, and how to create something there.
    pub fn scratch(&self) -> Result<(Scratch, Access)> {
        let area = self.path(TMP);
        let access = self.access()?;
        access.create_dirs(&area).at("create", &area)?;
        Ok((Scratch { path: area.join(unique_name()) }, access))
    }

    /// Deletes what killed processes have left in `tmp`. What cannot be deleted counts as used space until next time.
    pub fn sweep_scratch(&self) {
        let Ok(listing) = fs::read_dir(self.path(TMP)) else { return };
        for child in listing.flatten().filter(|child| child.file_name().to_str().is_some_and(is_scratch_name)) {
            let path = child.path();
            let age = child.metadata().ok().and_then(|meta| os::changed_at(&meta).elapsed().ok());
            if path.extension().is_some_and(|extension| extension == REMOVED) {
                let _ = remove(&path);
            } else if age.is_some_and(|age| age > ABANDONED_AFTER) {
                let _ = self.remove_atomically(&path);
            }
        }
    }

    /// Creates or replaces the file at `path`, whose folder must exist.
    pub fn replace_file(&self, path: &Path, bytes: &[u8]) -> Result<()> {
        self.write_and_rename(path, bytes, |_| Ok(()))
    }

    /// Creates or replaces the file at `path`, creating its folder too.
    pub fn put_file(&self, path: &Path, bytes: &[u8]) -> Result<()> {
        let put = || self.create_parent(path).and_then(|()| self.replace_file(path, bytes));
        match put() {
            // An eviction removes a folder that it leaves empty, and may just have done so.
            Err(error) if error.is_gone() => put(),
            other => other,
        }
    }

    /// Creates or replaces the file at `path`, and its folder, so that a power cut leaves the old bytes or the new.
    pub fn put_file_synced(&self, path: &Path, bytes: &[u8]) -> Result<()> {
        self.create_parent(path)?;
        self.write_and_rename(path, bytes, File::sync_all)
    }

    fn write_and_rename(&self, path: &Path, bytes: &[u8], before_rename: fn(&File) -> io::Result<()>) -> Result<()> {
        let (scratch, access) = self.scratch()?;
        self.add_uncharged((bytes.len() as u64).next_multiple_of(PAGE));
        let mut file = access.create_file(&scratch.path).at("write", path)?;
        file.write_all(bytes).at("write", path)?;
        before_rename(&file).at("write", path)?;
        drop(file);
        fs::rename(&scratch.path, path).at("write", path)
    }

    /// Creates the folder that is to hold `path`, unless it exists.
    pub fn create_parent(&self, path: &Path) -> Result<()> {
        let Some(parent) = path.parent() else { return Ok(()) };
        // The folders on the way may date from before the cache was made public.
        if self.is_public
            && let Ok(access) = self.access_if_present()
        {
            access.open_to_others(&self.root, parent);
        }
        if parent.is_dir() {
            return Ok(());
        }
        self.add_uncharged(PAGE);
        self.access()?.create_dirs(parent).at("create", parent)
    }

    /// Sets the modification time of `path` to now. A read-only cache keeps the times that it has.
    pub fn touch(&self, path: &Path) {
        if let (Ok(file), Ok(_)) = (File::open(path), self.access_if_present()) {
            // An explicit time is finer than the kernel's own clock, but only the file's owner may give one.
            let _ = file.set_modified(SystemTime::now()).or_else(|_| os::touch(&file));
        }
    }

    /// Waits until `path`, and each folder from the root down to it, is on disk.
    pub fn sync(&self, path: &Path) -> Result<()> {
        path.ancestors().take_while(|above| above.starts_with(&self.root)).try_for_each(sync_one)
    }

    /// Takes a file or folder out of sight in one step, and then deletes it. Open files in it stay readable.
    pub fn remove_atomically(&self, path: &Path) -> Result<()> {
        self.remove_unless_in_use(path, || false).map(drop)
    }

    /// Takes a file or folder out of sight, and asks `is_in_use` once nobody can find it any more. Depending on the
    /// answer, it is put back or deleted.
    pub fn remove_unless_in_use(&self, path: &Path, is_in_use: impl Fn() -> bool) -> Result<Removal> {
        self.access()?;
        if let Ok((mut scratch, _)) = self.scratch() {
            scratch.path.set_extension(REMOVED);
            match fs::rename(path, &scratch.path) {
                Ok(()) => {
                    let is_put_back = is_in_use() && os::rename_no_replace(&scratch.path, path).is_ok();
                    return Ok(if is_put_back { Removal::InUse } else { Removal::Done });
                }
                Err(error) if error.kind() == ErrorKind::NotFound => return Ok(Removal::Done),
                Err(_) => {}
            }
        }
        // A full disk has no room for the new name, and overlayfs cannot rename a folder of its image.
        remove(path).at("remove", path)?;
        Ok(Removal::Done)
    }

    /// Moves the folder `from` to `to`, unless another process has come first.
    pub fn move_folder(&self, from: &Path, to: &Path) -> Result<Moved> {
        self.create_parent(to)?;
        let Err(error) = fs::rename(from, to) else { return Ok(Moved::Done) };
        match error.kind() {
            ErrorKind::AlreadyExists | ErrorKind::DirectoryNotEmpty | ErrorKind::NotFound => Ok(Moved::LostRace),
            ErrorKind::CrossesDevices if !from.starts_with(self.path(TMP)) => self.move_folder_by_links(from, to),
            _ => Err(error).at("create", to),
        }
    }

    /// Moves a folder on overlayfs, which cannot rename a folder of its image but can link to the files in it.
    fn move_folder_by_links(&self, from: &Path, to: &Path) -> Result<Moved> {
        let (scratch, access) = self.scratch()?;
        access.create_dirs(&scratch.path).at("create", to)?;
        for child in fs::read_dir(from).at("create", to)? {
            let child = child.at("create", to)?;
            fs::hard_link(child.path(), scratch.path.join(child.file_name())).at("create", to)?;
        }
        let moved = self.move_folder(&scratch.path, to)?;
        self.remove_atomically(from)?;
        Ok(moved)
    }
}

/// Waits until the one file or folder at `path` is on disk.
pub(crate) fn sync_one(path: &Path) -> Result<()> {
    match File::open(path).and_then(|file| file.sync_all()) {
        // A read-only image has nothing to write.
        Err(error) if matches!(error.kind(), ErrorKind::InvalidInput | ErrorKind::ReadOnlyFilesystem) => Ok(()),
        other => other.at("write", path),
    }
}
