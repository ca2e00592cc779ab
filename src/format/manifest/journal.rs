//! `mega.journal.json`: the record that a push keeps in the destination while it runs.
//!
//! It is the push's lock. It tells readers when the folder may hold files of two versions. And if the push is killed,
//! it tells the next one what to finish or clean up.

use std::collections::{BTreeMap, BTreeSet};

use mega_remote::Upload;
use serde::{Deserialize, Serialize};

use super::hash::Sha;

/// The name of the journal in its folder.
pub(crate) const JOURNAL: &str = "mega.journal.json";
const FORMAT: &str = "mega-journal";

/// How far a push is.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum PushState {
    /// No file has been replaced.
    Staging,
    /// The folder may hold files of two versions.
    Committing,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Journal {
    pub format: String,
    pub version: u32,
    pub state: PushState,
    /// Identifies the push that holds the lock.
    pub owner: String,
    /// Another push may take over once the journal has not changed for this many milliseconds.
    pub lease_ms: u64,
    /// Counts the renewals of the lease, so that each one changes the journal.
    pub beat: u64,
    /// In a bucket, the files that may have uploads under way. Each is listed before its upload begins. In a local
    /// folder, the files that the push adds. The next push deletes those that its own source lacks.
    pub files: BTreeMap<String, StagedFile>,
    /// The files to delete after the commit.
    pub stale: BTreeSet<String>,
    /// The version that each of `stale` had, so that a file that someone has written since is not deleted. A version is
    /// an ETag, or a local file's inode, size and time.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub stale_versions: BTreeMap<String, String>,
    /// The versions of files that this push, or a killed one before it, may have put in place. In a bucket, it leaves
    /// out those that can be told from the uploads in `files`.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub placed: BTreeMap<String, BTreeSet<String>>,
}

/// How far the upload of one file is.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct StagedFile {
    /// Its upload, once that has begun.
    pub upload: Option<Upload>,
    /// The file's hash, once all its parts have been uploaded.
    pub sha256: Option<Sha>,
}

impl Journal {
    /// The journal of a new push, with an owner that is unique to it.
    pub fn new(lease_ms: u64) -> Self {
        Self {
            format: FORMAT.into(),
            version: 1,
            state: PushState::Staging,
            owner: format!("{}-{:032x}", std::process::id(), fastrand::u128(..)),
            lease_ms,
            beat: 0,
            files: BTreeMap::new(),
            stale: BTreeSet::new(),
            stale_versions: BTreeMap::new(),
            placed: BTreeMap::new(),
        }
    }

    /// Marks it as committing. `stale` has the files to delete afterwards, each with its version.
    pub fn begin_commit(&mut self, stale: BTreeMap<String, String>) {
        self.state = PushState::Committing;
        self.stale = stale.keys().cloned().collect();
        self.stale_versions = stale;
    }

    /// The name of every file that it mentions. A name may come more than once.
    pub fn names(&self) -> impl Iterator<Item = &String> {
        self.files.keys().chain(&self.stale).chain(self.placed.keys())
    }

    /// `None` if `bytes` are not a valid journal. Entries whose names lead out of the folder are dropped.
    pub fn parse(bytes: &[u8]) -> Option<Self> {
        let mut journal: Self = serde_json::from_slice(bytes).ok()?;
        journal.files.retain(|name, staged| {
            mega_cache::is_safe_name(name) && staged.upload.as_ref().is_none_or(|upload| upload.name == *name)
        });
        journal.stale.retain(|name| mega_cache::is_safe_name(name));
        journal.placed.retain(|name, _| mega_cache::is_safe_name(name));
        Some(journal)
    }

    /// Whether `bytes`, which were found under the journal's name, may be those of a push that is committing.
    ///
    /// A damaged journal may be. But some servers answer a request for any name, so bytes that do not even start like a
    /// journal do not count.
    pub fn may_be_committing(bytes: &[u8]) -> bool {
        match Self::parse(bytes) {
            Some(journal) => journal.state == PushState::Committing,
            None => {
                let start = String::from_utf8_lossy(&bytes[..bytes.len().min(200)]);
                start.contains(FORMAT) || start.contains("committing")
            }
        }
    }

    /// The uploads that have all their parts, each with the hash of its file.
    pub fn complete_uploads(&self) -> impl Iterator<Item = (&Upload, Sha)> {
        self.files.values().filter_map(|staged| staged.upload.as_ref().zip(staged.sha256))
    }

    /// The content of its file.
    pub fn to_bytes(&self) -> Vec<u8> {
        serde_json::to_vec(self).expect("a journal is plain data")
    }
}
