//! `.mega-files.json`: what `prefetch --to` and `convert` have written into a folder.
//!
//! A file is mega's only while it has the inode, size and time that its row records. Once it is edited or replaced, even
//! by the same bytes, it is the user's.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::Path;
use std::time::SystemTime;

use serde::{Deserialize, Serialize};

use crate::base::os;
use crate::transfer::SourceFile;

pub(super) const LEDGER: &str = ".mega-files.json";
const VERSION: u32 = 1;
/// What the ledger has for the version of a file that was converted rather than copied.
pub(super) const CONVERTED: &str = "converted";

/// The serialised form, which is fixed.
#[derive(Serialize, Deserialize)]
struct Stored {
    version: u32,
    files: Copies,
    /// The first release did not record them.
    #[serde(default)]
    folders: Option<BTreeSet<String>>,
}

#[derive(Clone, Default)]
pub(super) struct Ledger {
    pub files: Copies,
    /// The subfolders that mega has made, without a final slash.
    pub folders: BTreeSet<String>,
}

pub(super) type Copies = BTreeMap<String, Copied>;

#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub(super) struct Copied {
    /// Which version of which file.
    pub key: String,
    /// The key of the cache's entry that it was copied from, if that is not `key`. A push checks the copy against it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    entry: Option<String>,
    /// Shows whether the copy has been touched since.
    pub stamp: String,
}

impl Ledger {
    /// One that is missing or cannot be read lists nothing, so that every file counts as the user's.
    pub fn read(folder: &Path) -> Self {
        let stored = fs::read(folder.join(LEDGER)).ok().and_then(|bytes| serde_json::from_slice(&bytes).ok());
        let Some(Stored { version: VERSION, mut files, folders }) = stored else { return Self::default() };
        files.retain(|name, _| mega_cache::is_safe_name(name));
        let around_files = || files.keys().flat_map(|name| folders_above(name)).map(String::from).collect();
        let mut folders = folders.unwrap_or_else(around_files);
        folders.retain(|name| mega_cache::is_safe_name(name));
        Self { files, folders }
    }

    pub fn to_bytes(&self) -> Vec<u8> {
        let stored = Stored { version: VERSION, files: self.files.clone(), folders: Some(self.folders.clone()) };
        serde_json::to_vec_pretty(&stored).expect("a ledger is plain data")
    }
}

pub(super) fn read_ledger(folder: &Path) -> Copies {
    Ledger::read(folder).files
}

impl Copied {
    /// The row for a copy of `file` that has this `stamp`.
    pub fn of(file: &SourceFile, stamp: String) -> Self {
        let entry = (*file.entry_key() != file.key).then(|| file.entry_key().to_string());
        Self { key: file.key.to_string(), entry, stamp }
    }

    pub fn converted(stamp: String) -> Self {
        Self { key: CONVERTED.into(), entry: None, stamp }
    }

    /// Whether `name` in `folder` is still the file that mega wrote, and is not reached through a link.
    pub fn is_untouched(&self, folder: &Path, name: &str) -> bool {
        stamp_of(&folder.join(name)).as_ref() == Some(&self.stamp) && link_above(folder, name).is_none()
    }
}

/// Tells what is at `path` from anything that takes its place. A link is not followed.
pub(super) fn stamp_of(path: &Path) -> Option<String> {
    path.symlink_metadata().ok().map(|meta| os::stamp(&meta))
}

/// The subfolders on the way to `name`, outermost first: `a` and `a/b` for `a/b/c`.
pub(super) fn folders_above(name: &str) -> impl Iterator<Item = &str> {
    name.match_indices('/').map(|(slash, _)| &name[..slash])
}

/// The first subfolder of `folder` on the way to `name` that is a link.
pub(super) fn link_above<'a>(folder: &Path, name: &'a str) -> Option<&'a str> {
    folders_above(name).find(|above| folder.join(above).is_symlink())
}

/// When a conversion wrote the file `name` of `folder`, if the ledger says that one did and the file still has that time.
pub(super) fn converted_at(ledger: &Copies, folder: &Path, name: &str) -> Option<SystemTime> {
    let row = ledger.get(name).filter(|row| row.key == CONVERTED)?;
    let meta = fs::metadata(folder.join(name)).ok()?;
    // A stamp starts with the inode, which a copy of the folder does not keep.
    let size_and_time = |stamp: &str| stamp.split_once(' ').map(|(_, rest)| rest.to_owned());
    if size_and_time(&row.stamp) == size_and_time(&os::stamp(&meta)) { meta.modified().ok() } else { None }
}
