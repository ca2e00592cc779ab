//! Publishing and removing by rename, so that no reader sees half of anything.

use std::fs::{self, File};
use std::io::{self, ErrorKind, Write};
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use crate::access::Access;
use crate::{At, Cache, Result, os};

pub(crate) const TMP: &str = "tmp";
/// Ends the name of something that only waits to be deleted.
const RETIRED: &str = "gone";
/// A scratch name is in use for moments; one this old was left by a killed process.
const ABANDONED_AFTER: Duration = Duration::from_secs(60);
/// What a folder or a small file takes on disk.
pub(crate) const PAGE: u64 = 4096;

/// An unused name on the cache's filesystem. Whatever is still there is removed on drop.
pub(crate) struct Scratch {
    pub path: PathBuf,
    pub access: Access,
}

impl Drop for Scratch {
    fn drop(&mut self) {
        // What cannot be removed now is swept later.
        let _ = remove(&self.path);
    }
}

/// The process id keeps forked children, who inherit the generator's state, apart.
pub(crate) fn unique_name() -> String {
    format!("{}-{:016x}", std::process::id(), fastrand::u64(..))
}

pub(crate) fn is_scratch_name(name: &str) -> bool {
    let parts = name.trim_start_matches('.').split('.').next().and_then(|stem| stem.split_once('-'));
    parts.is_some_and(|(id, random)| {
        id.parse::<u32>().is_ok() && random.len() == 16 && u64::from_str_radix(random, 16).is_ok()
    })
}

/// Deletes a file or a folder, if it is there.
pub(crate) fn remove(path: &Path) -> io::Result<()> {
    let is_folder = |error: &io::Error| error.kind() != ErrorKind::NotFound && path.is_dir();
    let removed = fs::remove_file(path).or_else(|e| if is_folder(&e) { fs::remove_dir_all(path) } else { Err(e) });
    removed.or_else(|error| if error.kind() == ErrorKind::NotFound { Ok(()) } else { Err(error) })
}

pub(crate) fn sync_one(path: &Path) -> Result<()> {
    match File::open(path).and_then(|file| file.sync_all()) {
        // An image has nothing to write.
        Err(error) if matches!(error.kind(), ErrorKind::InvalidInput | ErrorKind::ReadOnlyFilesystem) => Ok(()),
        other => other.at("write", path),
    }
}

impl Cache {
    pub(crate) fn scratch(&self) -> Result<Scratch> {
        let (area, access) = (self.area(TMP), self.access()?);
        access.create_dirs(&area).at("create", &area)?;
        Ok(Scratch { path: area.join(unique_name()), access })
    }

    /// Deletes what killed processes have left.
    pub(crate) fn sweep_scratch(&self) {
        let items = fs::read_dir(self.area(TMP)).into_iter().flatten().flatten();
        for item in items.filter(|item| item.file_name().to_str().is_some_and(is_scratch_name)) {
            let (path, age) = (item.path(), item.metadata().ok().and_then(|meta| os::changed(&meta).elapsed().ok()));
            // The rest is counted as used, and tried again next time.
            if path.extension().is_some_and(|end| end == RETIRED) {
                let _ = remove(&path);
            } else if age > Some(ABANDONED_AFTER) {
                let _ = self.retire(&path);
            }
        }
    }

    /// Replaces the file at `path`, whose folder must exist.
    pub(crate) fn publish_file(&self, path: &Path, bytes: &[u8]) -> Result<()> {
        self.publish_with(path, bytes, |_| Ok(()))
    }

    /// The same, so that a power cut leaves the old bytes or the new.
    pub(crate) fn replace_surely(&self, path: &Path, bytes: &[u8]) -> Result<()> {
        self.create_parent(path).and_then(|()| self.publish_with(path, bytes, File::sync_all))
    }

    fn publish_with(&self, path: &Path, bytes: &[u8], finish: fn(&File) -> io::Result<()>) -> Result<()> {
        let scratch = self.scratch()?;
        self.charge_later((bytes.len() as u64).next_multiple_of(PAGE));
        let file = scratch.access.create_file(&scratch.path);
        let written = file.and_then(|mut file| file.write_all(bytes).and_then(|()| finish(&file)));
        written.and_then(|()| fs::rename(&scratch.path, path)).at("write", path)
    }

    /// The same, making the folder too.
    pub(crate) fn put_file(&self, path: &Path, bytes: &[u8]) -> Result<()> {
        let put = || self.create_parent(path).and_then(|()| self.publish_file(path, bytes));
        // An eviction removes a folder that it leaves empty.
        put().or_else(|error| if error.is_gone() { put() } else { Err(error) })
    }

    pub(crate) fn create_parent(&self, path: &Path) -> Result<()> {
        let Some(parent) = path.parent() else { return Ok(()) };
        self.open_way_to(parent);
        if parent.is_dir() {
            return Ok(());
        }
        self.charge_later(PAGE);
        self.access()?.create_dirs(parent).at("create", parent)
    }

    /// Sets the time of `path` to now. A read-only cache keeps the times it has.
    pub(crate) fn touch(&self, path: &Path) {
        if let (Ok(file), Ok(_)) = (File::open(path), self.access_if_present()) {
            // Only the owner may name the time, which is finer than the kernel's own.
            let _ = file.set_modified(SystemTime::now()).or_else(|_| os::touch(&file));
        }
    }

    /// Like [`Cache::access`], for work that has nothing to do in a cache that is not there.
    pub(crate) fn access_if_present(&self) -> Result<Access> {
        fs::metadata(self.root()).at("read", self.root()).and_then(|_| self.access())
    }

    /// Waits until `path` and its name are on disk.
    pub(crate) fn sync(&self, path: &Path) -> Result<()> {
        path.ancestors().take_while(|above| above.starts_with(self.root())).try_for_each(sync_one)
    }

    /// Takes a folder out of sight at once, then deletes it. Open files in it stay readable.
    pub(crate) fn retire(&self, path: &Path) -> Result<()> {
        self.retire_unless(path, || false).map(drop)
    }

    /// The same, but puts it back if it `is_wanted` once nobody can find it any more. False if it did.
    pub(crate) fn retire_unless(&self, path: &Path, is_wanted: impl Fn() -> bool) -> Result<bool> {
        self.access()?;
        let moved = self.scratch().ok().map(|mut scratch| {
            scratch.path.set_extension(RETIRED);
            fs::rename(path, &scratch.path).map(|()| scratch).map_err(|error| error.kind())
        });
        match moved {
            Some(Ok(scratch)) => Ok(!(is_wanted() && os::rename_new(&scratch.path, path).is_ok())),
            Some(Err(ErrorKind::NotFound)) => Ok(true),
            // A full disk has no room for the new name, and overlayfs cannot rename a folder of its image.
            _ => remove(path).map(|()| true).at("remove", path),
        }
    }

    /// Moves the folder `from` to `to`. False if `to` is taken or `from` is gone: another process came first.
    pub(crate) fn publish_dir(&self, from: &Path, to: &Path) -> Result<bool> {
        self.create_parent(to)?;
        match fs::rename(from, to) {
            Ok(()) => Ok(true),
            Err(error) => match error.kind() {
                ErrorKind::AlreadyExists | ErrorKind::DirectoryNotEmpty | ErrorKind::NotFound => Ok(false),
                ErrorKind::CrossesDevices if !from.starts_with(self.area(TMP)) => self.publish_from_image(from, to),
                _ => Err(error).at("create", to),
            },
        }
    }

    /// overlayfs cannot rename a folder of its image, but can link to the files in it.
    fn publish_from_image(&self, from: &Path, to: &Path) -> Result<bool> {
        let scratch = self.scratch()?;
        let link = |item: io::Result<fs::DirEntry>| {
            item.and_then(|item| fs::hard_link(item.path(), scratch.path.join(item.file_name())))
        };
        let linked = scratch.access.create_dirs(&scratch.path).and_then(|()| fs::read_dir(from)?.try_for_each(link));
        linked.at("create", to)?;
        let is_published = self.publish_dir(&scratch.path, to)?;
        self.retire(from).map(|()| is_published)
    }
}
