//! Stages files for a user's folder: they are written in a hidden folder inside it, and then renamed into place.
//!
//! So a file in the user's folder is never half written. The hidden folder is emptied before use and removed
//! afterwards, so whatever a killed process left there disappears with the next run.

use std::fs::{self, File};
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use crate::base::os;
use crate::{Error, Result};

/// A hidden folder for staged files, which starts empty and is removed on drop.
pub(crate) struct StagingFolder {
    /// The user's folder, where the files are going.
    pub folder: PathBuf,
    /// The hidden folder inside it.
    pub hidden_path: PathBuf,
    _lock: File,
}

impl StagingFolder {
    /// Creates `folder` if need be, and opens it so that the caller can lock it.
    pub fn open_folder(folder: &Path) -> Result<File> {
        let opened = fs::create_dir_all(folder).and_then(|()| File::open(folder));
        opened.map_err(|error| Error::io("create", folder.display(), &error))
    }

    /// Stages in the subfolder `name` of `folder`, and clears it. `lock` must keep other writers out, so that anything
    /// found there was left by a killed one.
    pub fn new(folder: &Path, name: &str, lock: File) -> Self {
        let stage = Self { folder: folder.into(), hidden_path: folder.join(name), _lock: lock };
        stage.clear();
        stage
    }

    fn clear(&self) {
        // A failure is ignored, since leftovers in the hidden folder do no harm.
        let _ = fs::remove_dir_all(&self.hidden_path);
    }

    /// Creates the file that will become `name`.
    pub fn create(&self, name: &str) -> Result<File> {
        let path = self.hidden_path.join(name);
        os::create_parent(&path).and_then(|()| File::create(&path)).map_err(|error| self.write_error(name, &error))
    }

    /// Stages a small file, and syncs it to disk.
    pub fn write(&self, name: &str, bytes: &[u8]) -> Result<()> {
        let mut file = self.create(name)?;
        file.write_all(bytes).and_then(|()| file.sync_all()).map_err(|error| self.write_error(name, &error))
    }

    /// Renames the staged file `name` to its place in the folder.
    pub fn move_in(&self, name: &str) -> io::Result<()> {
        let path = self.folder.join(name);
        os::create_parent(&path)?;
        fs::rename(self.hidden_path.join(name), path)
    }

    /// Removes the file or the link `name` from the folder, if it is there.
    pub fn remove(&self, name: &str) -> io::Result<()> {
        match fs::remove_file(self.folder.join(name)) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
            other => other,
        }
    }

    /// The error for a failure to write `name`. It names the file's final path, which is the one that the user knows.
    pub fn write_error(&self, name: &str, error: &io::Error) -> Error {
        Error::io("write", self.folder.join(name).display(), error)
    }
}

impl Drop for StagingFolder {
    fn drop(&mut self) {
        self.clear();
    }
}
