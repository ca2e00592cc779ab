//! `mega.journal.json`: a push's lock, and what the next push needs to carry on from it. Its serialised form is fixed.

use std::collections::{BTreeMap, BTreeSet};

use mega_remote::Upload;
use serde::{Deserialize, Serialize};

use super::Sha;

pub(crate) const JOURNAL: &str = "mega.journal.json";
const FORMAT: &str = "mega-journal";

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum State {
    /// No file has been replaced.
    Staging,
    /// The folder may hold files of two versions.
    Committing,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Journal {
    pub format: String,
    pub version: u32,
    pub state: State,
    pub owner: String,
    /// Another push may take over once the file has not changed for this long.
    pub lease_ms: u64,
    /// Makes each renewal a change.
    pub beat: u64,
    /// The files that may have uploads under way. Each is listed before its upload begins. In a local folder, the
    /// files that the push adds, which the next deletes if it lacks them.
    pub files: BTreeMap<String, Staged>,
    /// The files to delete after the commit.
    pub stale: BTreeSet<String>,
    /// The version that each of `stale` had, so that a file that someone has written since is not deleted. A version is
    /// an ETag, or a local file's inode, size and time.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub stale_versions: BTreeMap<String, String>,
    /// The versions of files that this push, or a killed one before it, may have put in place. In a bucket, only those
    /// that the uploads in `files` no longer show.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub placed: BTreeMap<String, BTreeSet<String>>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct Staged {
    pub upload: Option<Upload>,
    /// Of the file, once all its parts are there.
    pub sha256: Option<Sha>,
}

impl Journal {
    pub fn new(lease_ms: u64) -> Self {
        Self {
            format: FORMAT.into(),
            version: 1,
            state: State::Staging,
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
        self.state = State::Committing;
        self.stale = stale.keys().cloned().collect();
        self.stale_versions = stale;
    }

    /// Every file that it says something about.
    pub fn names(&self) -> impl Iterator<Item = &String> {
        self.files.keys().chain(&self.stale).chain(self.placed.keys())
    }

    pub fn parse(bytes: &[u8]) -> Option<Self> {
        let mut journal: Self = serde_json::from_slice(bytes).ok()?;
        journal.files.retain(|name, staged| {
            mega_cache::is_safe_name(name) && staged.upload.as_ref().is_none_or(|upload| upload.name == *name)
        });
        journal.stale.retain(|name| mega_cache::is_safe_name(name));
        journal.placed.retain(|name, _| mega_cache::is_safe_name(name));
        Some(journal)
    }

    /// A journal that cannot be read may be committing. Some servers answer for any name, with what is no journal.
    pub fn may_be_committing(bytes: &[u8]) -> bool {
        match Self::parse(bytes) {
            Some(journal) => journal.state == State::Committing,
            None => [FORMAT, "committing"]
                .iter()
                .any(|word| String::from_utf8_lossy(&bytes[..bytes.len().min(200)]).contains(word)),
        }
    }

    /// The uploads that have all their parts, each with the hash of its file.
    pub fn filled(&self) -> impl Iterator<Item = (&Upload, Sha)> {
        self.files.values().filter_map(|staged| staged.upload.as_ref().zip(staged.sha256))
    }

    pub fn to_bytes(&self) -> Vec<u8> {
        serde_json::to_vec(self).expect("a journal is plain data")
    }
}
