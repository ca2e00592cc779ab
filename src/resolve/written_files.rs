//! `.mega-files.json`: the list of what `prefetch --to` and `convert` have written into a folder.
//!
//! A file is mega's only while it has the inode, size and time that the list records. Once it is edited or replaced,
//! even by the same bytes, it is the user's.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::Path;
use std::time::SystemTime;

use serde::{Deserialize, Serialize};

use crate::base::os;
use crate::file::SourceFile;

pub(crate) const WRITTEN_FILES: &str = ".mega-files.json";
const VERSION: u32 = 1;
/// The `key` of a file that was converted rather than copied.
const CONVERTED: &str = "converted";

/// The serialised form, which is fixed.
#[derive(Serialize, Deserialize)]
struct Stored {
    version: u32,
    files: BTreeMap<String, WrittenFile>,
    /// Absent from what the first release wrote.
    #[serde(default)]
    folders: Option<BTreeSet<String>>,
}

/// What mega has written into one folder. All names are paths below it.
#[derive(Clone, Default)]
pub(crate) struct WrittenFiles {
    pub files: BTreeMap<String, WrittenFile>,
    /// The subfolders that mega has made, without a final slash.
    pub folders: BTreeSet<String>,
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub(crate) struct WrittenFile {
    /// Identifies the version of the source file that this is a copy of.
    pub key: String,
    /// The key of the cache's entry that it was copied from, if that is not `key`. A push checks the copy against it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    entry: Option<String>,
    /// Its inode, size and time when it was written.
    pub stamp: String,
    /// Whether the file that it was copied from had matched a model signature.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    signed: bool,
}

impl WrittenFiles {
    /// Reads the list in `folder`. If it is missing or cannot be read, it is empty, so every file counts as the user's.
    pub fn read(folder: &Path) -> Self {
        let stored = fs::read(folder.join(WRITTEN_FILES)).ok().and_then(|bytes| serde_json::from_slice(&bytes).ok());
        let Some(Stored { version: VERSION, mut files, folders }) = stored else { return Self::default() };
        files.retain(|name, _| mega_cache::is_safe_name(name));
        let folders_of_files = || files.keys().flat_map(|name| folders_above(name)).map(String::from).collect();
        let mut folders = folders.unwrap_or_else(folders_of_files);
        folders.retain(|name| mega_cache::is_safe_name(name));
        Self { files, folders }
    }

    pub fn to_bytes(&self) -> Vec<u8> {
        let stored = Stored { version: VERSION, files: self.files.clone(), folders: Some(self.folders.clone()) };
        serde_json::to_vec_pretty(&stored).expect("the list is plain data")
    }

    /// When a conversion wrote the file `name` of `folder`. `None` if none did, or the file has changed since.
    pub fn converted_at(&self, folder: &Path, name: &str) -> Option<SystemTime> {
        let written = self.files.get(name).filter(|written| written.is_converted())?;
        let meta = fs::metadata(folder.join(name)).ok()?;
        // A stamp starts with the inode, which a copy of the folder does not keep.
        let size_and_time = |stamp: &str| stamp.split_once(' ').map(|(_, rest)| rest.to_owned());
        if size_and_time(&written.stamp) == size_and_time(&os::stamp(&meta)) { meta.modified().ok() } else { None }
    }
}

impl WrittenFile {
    /// The entry for a copy of `file`.
    pub fn copy_of(file: &SourceFile, stamp: String) -> Self {
        let entry = (*file.entry_key() != file.key).then(|| file.entry_key().to_string());
        Self { key: file.key.to_string(), entry, stamp, signed: file.verifier.is_signed() }
    }

    /// The entry for a file that a conversion has made.
    pub fn converted(stamp: String) -> Self {
        Self { key: CONVERTED.into(), entry: None, stamp, signed: false }
    }

    /// Whether it is a copy of this version of `file`. For a signed file, a copy that was made unchecked does not
    /// count.
    pub fn is_copy_of(&self, file: &SourceFile) -> bool {
        self.key == file.key.to_string() && (self.signed || !file.verifier.is_signed())
    }

    pub fn is_converted(&self) -> bool {
        self.key == CONVERTED
    }

    /// Whether `name` in `folder` is still the file that mega wrote, and is not reached through a link.
    pub fn is_untouched(&self, folder: &Path, name: &str) -> bool {
        stamp_of(&folder.join(name)).as_ref() == Some(&self.stamp) && link_above(folder, name).is_none()
    }
}

/// The inode, size and time of what is at `path`. A link is not followed.
pub(crate) fn stamp_of(path: &Path) -> Option<String> {
    path.symlink_metadata().ok().map(|meta| os::stamp(&meta))
}

/// The subfolders on the way to `name`, outermost first: `a` and `a/b` for `a/b/c`.
pub(crate) fn folders_above(name: &str) -> impl Iterator<Item = &str> {
    name.match_indices('/').map(|(slash, _)| &name[..slash])
}

/// The first subfolder of `folder` on the way to `name` that is a link.
pub(crate) fn link_above<'a>(folder: &Path, name: &'a str) -> Option<&'a str> {
    folders_above(name).find(|above| folder.join(above).is_symlink())
}
