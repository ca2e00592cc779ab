//! The hub's listings of folders, and the memory of them that saves calls to its API.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};

use serde::Deserialize;
use tokio::sync::OnceCell;

use crate::util::locked;
use crate::version::{Digest, Listing};

/// A file or a folder in the API's listing.
#[derive(Deserialize)]
pub(super) struct TreeEntry {
    r#type: String,
    pub path: String,
    oid: String,
    #[serde(default)]
    size: u64,
    lfs: Option<Lfs>,
}

#[derive(Deserialize)]
struct Lfs {
    oid: String,
    size: u64,
}

pub(super) fn is_hex(text: &str, digits: usize) -> bool {
    text.len() == digits && text.bytes().all(|digit| digit.is_ascii_hexdigit())
}

impl TreeEntry {
    pub fn is_file(&self) -> bool {
        self.r#type == "file"
    }

    /// The file's size and hash. `None` if the hash is starred out, as in a gated repository that is not open to us.
    pub fn size_and_digest(&self) -> Option<(u64, Digest)> {
        match &self.lfs {
            Some(lfs) => is_hex(&lfs.oid, 64).then(|| (lfs.size, Digest::Sha256(lfs.oid.clone()))),
            None => Some((self.size, Digest::GitBlob(self.oid.clone()))),
        }
    }
}

/// The folders that a client has listed. A commit never changes, so none is listed twice. Only the latest commit of
/// each source is kept.
#[derive(Default)]
pub(crate) struct Listings(Mutex<HashMap<String, ListedCommit>>);

#[derive(Default)]
struct ListedCommit {
    commit: String,
    folders: HashMap<String, Arc<OnceCell<Listing>>>,
}

impl Listings {
    /// The place for the listing of `folder` at `commit`, which is what `source` stands for at present.
    pub(super) fn of(&self, source: String, commit: &str, folder: &str) -> Arc<OnceCell<Listing>> {
        let mut sources = locked(&self.0);
        let listed = sources.entry(source).or_default();
        if listed.commit != commit {
            *listed = ListedCommit { commit: commit.into(), folders: HashMap::new() };
        }
        listed.folders.entry(folder.into()).or_default().clone()
    }
}
