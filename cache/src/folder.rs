//! A model as an ordinary folder: links to sealed entries, under their own names.

use std::fs;
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use crate::files::{create_parent, publish_dir};
use crate::{At, Cache, Entry, Key, Result, os};

/// Whether `name`, joined to a folder, stays inside it on every system.
pub fn is_safe_name(name: &str) -> bool {
    !name.contains(|c: char| c == '\\' || c.is_control())
        && name.split('/').all(|part| !matches!(part, "" | "." | ".."))
}

impl Cache {
    /// The folder `key`, holding `files`. It appears whole; links in it that no longer lead to the entries are mended.
    pub fn link_folder(&self, key: &Key, files: &[(&str, Arc<Entry>)]) -> Result<PathBuf> {
        let folder = self.path("folders", key);
        if !folder.exists() {
            let scratch = self.scratch()?;
            fs::create_dir(&scratch.0).at("create", &folder)?;
            self.link_all(&scratch.0, files)?;
            publish_dir(&scratch.0, &folder)?;
        }
        self.link_all(&folder, files)?;
        Ok(folder)
    }

    fn link_all(&self, folder: &Path, files: &[(&str, Arc<Entry>)]) -> Result<()> {
        for (name, entry) in files {
            let path = folder.join(name);
            if !is_safe_name(name) {
                return Err(io::Error::from(ErrorKind::InvalidFilename)).at("create", &path);
            }
            if entry.is_at(&path) {
                continue;
            }
            let data = entry.data_path().filter(|_| entry.is_sealed());
            let data = data.ok_or_else(|| io::Error::other("its data has left the cache")).at("create", &path)?;
            let link = self.scratch()?;
            create_parent(&path)?;
            // Linux refuses hard links to another user's read-only files.
            fs::hard_link(&data, &link.0)
                .or_else(|_| os::symlink(&data, &link.0))
                .and_then(|()| fs::rename(&link.0, &path))
                .at("create", &path)?;
        }
        Ok(())
    }
}
