//! What a store says about a file: its size, and what tells its current version from all others.

use std::time::SystemTime;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use serde::{Deserialize, Serialize};

use crate::checksum::{Algorithm, Checksum, Published, Wrapping};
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

/// Where a file is in a registry. The cache stores this, so its serialised form is fixed.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct LayerFile {
    /// The SHA-256 of the image's manifest, in hexadecimal.
    pub image: String,
    /// The SHA-256 of the layer, in hexadecimal.
    pub(crate) layer: String,
    /// `None` if the file is the whole layer.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) member: Option<Member>,
}

/// Where a file is in a layer that is a tar archive.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Member {
    pub layer_size: u64,
    pub compression: Option<Compression>,
    /// Where the file starts in the uncompressed archive.
    pub offset: u64,
    pub check: MemberCheck,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Compression {
    Gzip,
    Zstd,
}

/// What ties the bytes of a file in an archive to the layer's digest.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum MemberCheck {
    /// The file's own SHA-256, from a read of the whole layer that has matched.
    Sha256(String),
    /// The layer is these bytes, which are in base64, then the file, and then zeros.
    Wrapped(String),
}

impl MemberCheck {
    pub fn wrapped(header: &[u8]) -> Self {
        Self::Wrapped(BASE64_STANDARD.encode(header))
    }
}

impl LayerFile {
    /// Whether the file has been unpacked from an archive, so that the cache may have it under its own key.
    pub fn is_unpacked(&self) -> bool {
        matches!(self.member, Some(Member { check: MemberCheck::Sha256(_), .. }))
    }

    fn sha256(&self) -> Option<&str> {
        match self.member.as_ref().map(|member| &member.check) {
            None => Some(&self.layer),
            Some(MemberCheck::Sha256(own)) => Some(own),
            Some(MemberCheck::Wrapped(_)) => None,
        }
    }

    /// The checksum of the file, which has `size` bytes.
    pub(crate) fn checksum(&self, size: u64) -> Option<Checksum> {
        let Some(Member { check: MemberCheck::Wrapped(header), layer_size, offset, .. }) = &self.member else {
            return Checksum::from_hex(Algorithm::Sha256, self.sha256()?);
        };
        let padding = layer_size.checked_sub(offset + size)?.try_into().ok()?;
        let wrapping = Some(Wrapping { header: BASE64_STANDARD.decode(header).ok()?, padding });
        Some(Checksum { wrapping, ..Checksum::from_hex(Algorithm::Sha256, &self.layer)? })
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
    /// A file of an image in a registry.
    Layer(Box<LayerFile>),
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

    /// The hub's commit or the registry's image that the file is of, in hexadecimal. Neither ever changes.
    pub fn commit(&self) -> Option<&str> {
        match self {
            Self::Commit { commit, .. } => Some(commit),
            Self::Layer(file) => Some(&file.image),
            _ => None,
        }
    }

    /// The SHA-256 of the file in hexadecimal, if the hub or a registry has told it.
    pub fn sha256(&self) -> Option<&str> {
        match self {
            Self::Commit { digest: Digest::Sha256(hex), .. } => Some(hex),
            Self::Layer(file) => file.sha256(),
            _ => None,
        }
    }

    /// Where the file is in its layer, if that is an archive.
    pub(crate) fn member(&self) -> Option<&Member> {
        if let Self::Layer(file) = self { file.member.as_ref() } else { None }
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
