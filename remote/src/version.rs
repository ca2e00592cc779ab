//! What a store says about a file: its size, and what tells its current version from all others.

use std::time::SystemTime;

use serde::{Deserialize, Serialize};

use crate::checksum::{Algorithm, Checksum, Published};
use crate::util::nonce;

/// A hash of a whole object that its store has published, in hexadecimal.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Digest {
    /// The SHA-256 of the bytes.
    Sha256(String),
    /// Git's object id for the bytes as a blob.
    GitBlob(String),
}

impl Digest {
    pub(crate) fn to_checksum(&self) -> Option<Checksum> {
        match self {
            Self::Sha256(hex) => Checksum::from_hex(Algorithm::Sha256, hex),
            Self::GitBlob(hex) => Checksum::from_hex(Algorithm::GitBlob, hex),
        }
    }
}

/// What tells one version of an object from another. The cache stores this, so its serialised form is fixed.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Version {
    /// A strong ETag from a reply. Every later reply must carry the same one.
    Etag(String),
    /// A strong ETag from a listing. A reply may lack an ETag, but must not carry another.
    ListedEtag(String),
    /// A file in a commit.
    Commit {
        /// The commit's id.
        commit: String,
        /// The file's hash.
        digest: Digest,
    },
    /// The store has no strong ETag, but a manifest has the hash of each block.
    Hashed {
        /// The SHA-256 of the object, in hexadecimal.
        sha256: String,
        /// A weak ETag or a date. If it changes, so has the object, but the object can change without it.
        clue: String,
    },
    /// Nothing reliable identifies the version. The object is read in one stream, and counts as a new version each time
    /// that the store is asked about it.
    Unpinned {
        /// A weak ETag or a date. If it changes, so has the object, but the object can change without it.
        clue: String,
        /// Random text, which tells this answer of the store's from all others.
        nonce: String,
    },
}

impl Version {
    /// The strong ETag, or what the store has in its place, without quotes.
    pub fn tag(&self) -> Option<&str> {
        match self {
            Self::Etag(tag) | Self::ListedEtag(tag) => Some(tag),
            _ => None,
        }
    }

    /// A new version for an object that has only a weak ETag or a date, which is `clue`.
    pub(crate) fn unidentified(clue: &str) -> Self {
        Self::Unpinned { clue: clue.into(), nonce: nonce() }
    }

    /// Whether nothing reliable identifies this version.
    pub(crate) fn is_unidentified(&self) -> bool {
        matches!(self, Self::Unpinned { .. })
    }
}

/// One version of a file in a folder.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct ObjectInfo {
    /// The path below the folder.
    pub name: String,
    /// The size in bytes.
    pub size: u64,
    /// What tells this version from others.
    pub version: Version,
    /// When it was written, in seconds since 1970 by the store's clock.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub modified: Option<u64>,
    /// The store's clock when it reported this version. `None` for a version that comes from the cache.
    #[serde(skip)]
    pub seen_at: Option<SystemTime>,
    /// What the listing said about the checksum. [`Object::checksum`](crate::Object::checksum) may know more.
    #[serde(skip)]
    pub(crate) checksum: Published,
}

impl ObjectInfo {
    /// A file that a store has just reported, without a checksum.
    pub(crate) fn new(name: String, size: u64, version: Version, modified: Option<SystemTime>) -> Self {
        let modified = modified.and_then(|time| time.duration_since(SystemTime::UNIX_EPOCH).ok());
        let modified = modified.map(|since| since.as_secs());
        Self { name, size, version, modified, seen_at: Some(SystemTime::now()), checksum: Published::Nothing }
    }

    /// A file that the store has not been asked about, because its reader checks it by hashes. `sha256` is that of the
    /// whole, in hexadecimal.
    pub fn hashed(name: String, size: u64, sha256: String) -> Self {
        Self { seen_at: None, ..Self::new(name, size, Version::Hashed { sha256, clue: String::new() }, None) }
    }

    /// This version of the file, under the path `name`.
    pub fn named(self, name: String) -> Self {
        Self { name, ..self }
    }
}

/// What is directly in a folder.
#[derive(Clone, Debug, Default)]
pub struct Listing {
    /// The files, each with its version.
    pub files: Vec<ObjectInfo>,
    /// The names of the folders, without slashes.
    pub folders: Vec<String>,
}
