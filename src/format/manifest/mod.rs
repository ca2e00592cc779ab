//! `mega.manifest.json`: the checksums of a folder's files. `docs/manifest.md` describes it; its serialised form is fixed.

mod journal;

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::sync::Arc;

use mega_cache::{Key, block_count, is_safe_name};
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

pub(crate) use self::journal::{JOURNAL, Journal, Staged, State};
use super::decode_text;
use crate::{Error, ErrorKind, Result};

pub(crate) const MANIFEST: &str = "mega.manifest.json";
/// Enough for 8 TB.
pub(crate) const LARGEST: u64 = 256 << 20;
const FORMAT: &str = "mega-manifest";

/// A hash, written in hexadecimal.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub(crate) struct Hash<const N: usize>(pub [u8; N]);

pub(crate) type Sha = Hash<32>;
/// XXH3 with 128 bits. It only finds data again: what is put together from chunks is checked by SHA-256.
pub(crate) type ChunkHash = Hash<16>;

impl Sha {
    pub fn of(bytes: &[u8]) -> Self {
        Self(Sha256::digest(bytes).into())
    }
}

impl<const N: usize> std::fmt::Display for Hash<N> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(&hex::encode(self.0))
    }
}

impl<const N: usize> Serialize for Hash<N> {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}

impl<'de, const N: usize> Deserialize<'de> for Hash<N> {
    fn deserialize<D: serde::Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let mut bytes = [0; N];
        hex::decode_to_slice(String::deserialize(deserializer)?, &mut bytes).map_err(serde::de::Error::custom)?;
        Ok(Self(bytes))
    }
}

/// The checksums of one file.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct FileChecksums {
    pub size: u64,
    pub sha256: Sha,
    /// What the object had in the bucket of the manifest's `location`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub etag: Option<String>,
    /// The offset, size and hash of each range that its tensor directory is read from.
    pub header: Vec<(u64, u64, Sha)>,
    pub blocks: Vec<Sha>,
    /// The size and hash of each, back to back. They start where tensors do, and so move with them.
    pub chunks: Vec<(u64, ChunkHash)>,
}

/// Each of `chunks` with its range.
pub(crate) fn placed(chunks: &[(u64, ChunkHash)]) -> impl Iterator<Item = (Range<u64>, ChunkHash)> {
    chunks
        .iter()
        .scan(0, |end: &mut u64, &(size, hash)| Some((std::mem::replace(end, end.saturating_add(size))..*end, hash)))
}

impl FileChecksums {
    /// Names the content by just what each block is checked against, so that a false manifest cannot borrow a name.
    pub fn content(&self) -> Key {
        let blocks = Sha::of(self.blocks.iter().map(|hash| hash.0).collect::<Vec<_>>().as_flattened());
        Key::of(["content".into(), self.size.to_string(), blocks.to_string()])
    }

    fn is_consistent(&self) -> bool {
        let header_size = self.header.iter().try_fold(0, |sum: u64, (offset, size, _)| {
            offset.checked_add(*size).filter(|end| *end <= self.size).and(sum.checked_add(*size))
        });
        self.blocks.len() == block_count(self.size)
            && self.chunks.iter().try_fold(0, |sum: u64, (size, _)| sum.checked_add(*size).filter(|_| *size > 0))
                == Some(self.size)
            && header_size.is_some_and(|size| size <= 2 * LARGEST)
    }
}

pub(crate) type Entries = BTreeMap<String, Arc<FileChecksums>>;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Manifest {
    format: String,
    version: u32,
    /// The `s3://` folder that it was written to, if it was.
    pub location: Option<String>,
    pub files: Entries,
    /// Of `location` and `files`, since a manifest can be damaged like any other file.
    pub checksum: Sha,
    /// Those of `files` that a push wrote, which `--delete` may remove. `None` if the manifest does not say.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub pushed: Option<BTreeSet<String>>,
}

fn checksum(location: &Option<String>, files: &Entries) -> Sha {
    Sha::of(&serde_json::to_vec(&(location, files)).expect("a manifest is plain data"))
}

impl Manifest {
    pub fn new(location: Option<String>, files: Entries) -> Self {
        let checksum = checksum(&location, &files);
        Self { format: FORMAT.into(), version: 1, location, files, checksum, pushed: Some(BTreeSet::new()) }
    }

    /// Whether a push is known to have written the file `name`, with the content that is listed.
    pub fn was_pushed(&self, name: &str) -> bool {
        self.pushed.as_ref().is_some_and(|pushed| pushed.contains(name))
    }

    pub fn to_bytes(&self) -> Vec<u8> {
        let mut bytes = serde_json::to_vec(self).expect("a manifest is plain data");
        bytes.push(b'\n');
        bytes
    }

    /// The same, unless it could not be read again.
    pub fn to_checked_bytes(&self) -> Result<Vec<u8>> {
        let too_large = || {
            Error::new(ErrorKind::Unsupported, "the manifest would be past the limit of 256 MiB", "split the folder")
        };
        Some(self.to_bytes()).filter(|bytes| bytes.len() as u64 <= LARGEST).ok_or_else(too_large)
    }

    /// The error is `InvalidFormat` for what is no manifest at all, and `Unsupported` for one of a later version.
    pub fn parse(bytes: &[u8], label: &str) -> Result<Self> {
        #[derive(Deserialize)]
        struct Kind {
            format: String,
            version: u32,
        }
        let refuse =
            |kind, what: &str| Error::new(kind, format!("`{label}` {what}"), "write it again with `mega manifest`");
        let text = decode_text(bytes).unwrap_or_else(|| String::from_utf8_lossy(bytes).into());
        let parsed = serde_json::from_str::<Self>(&text);
        let kind = || serde_json::from_str::<Kind>(&text).ok().filter(|kind| kind.format == FORMAT);
        match parsed {
            Ok(manifest) if (&*manifest.format, manifest.version) == (FORMAT, 1) => {
                manifest.check().map_err(|what| refuse(ErrorKind::Corrupt, &what))
            }
            _ if kind().is_some_and(|kind| kind.version > 1) => {
                Err(refuse(ErrorKind::Unsupported, "is from a later version of mega"))
            }
            _ if !text.contains(FORMAT) && !text.contains("\"chunks\"") => {
                Err(refuse(ErrorKind::InvalidFormat, "is not a manifest"))
            }
            Ok(_) => Err(refuse(ErrorKind::Corrupt, "is damaged: its format or version is wrong")),
            Err(error) => Err(refuse(ErrorKind::Corrupt, &format!("is damaged: {error}"))),
        }
    }

    fn check(self) -> Result<Self, String> {
        if self.checksum != checksum(&self.location, &self.files) {
            return Err("is damaged: it fails its own checksum".into());
        }
        let is_sound = |name: &str, sums: &FileChecksums| {
            is_safe_name(name) && ![MANIFEST, JOURNAL].contains(&name) && sums.is_consistent()
        };
        match self.files.iter().find(|(name, sums)| !is_sound(name, sums)) {
            Some((name, _)) => Err(format!("is damaged: its entry for `{name}` is not valid")),
            None => Ok(self),
        }
    }

    /// The names directly in the folder `prefix`, with a slash after those of subfolders.
    pub fn names<'a>(&'a self, prefix: &'a str) -> impl Iterator<Item = &'a str> {
        let below = self.files.range(prefix.to_owned()..).map_while(move |(name, _)| name.strip_prefix(prefix));
        below.filter_map(|name| name.split_inclusive('/').next())
    }
}
