//! `mega.manifest.json`: the checksums of a folder's files.
//!
//! A parsed manifest has passed its own checksum, and none of its names leads out of the folder.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use mega_cache::is_safe_name;
use serde::{Deserialize, Serialize};

use super::checksums::FileChecksums;
use super::encodings::Encodings;
use super::hash::Sha;
use super::journal::JOURNAL;
use super::provenance::Provenance;
use crate::base::text::decode_text;
use crate::{Error, ErrorKind, Result};

/// The name of the manifest in its folder.
pub(crate) const MANIFEST: &str = "mega.manifest.json";
/// The most bytes in a manifest. It is enough to describe 8 TB.
pub(crate) const MAX_MANIFEST_SIZE: u64 = 256 << 20;
const FORMAT: &str = "mega-manifest";
const VERSION: u32 = 1;
/// The version of a manifest with files that have no object of their own. A release that knows only the first version
/// then refuses to push over it, and so cannot lose those files.
const PATCH_ONLY_VERSION: u32 = 2;

/// The checksums of files, by their paths from the manifest's folder.
pub(crate) type Entries = BTreeMap<String, Arc<FileChecksums>>;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Manifest {
    format: String,
    version: u32,
    /// The `s3://` folder that it was written to, if it was written to one.
    pub location: Option<String>,
    pub files: Entries,
    /// The hash of `location` and `files`, since a manifest can be damaged like any other file.
    pub checksum: Sha,
    /// Those of `files` that a push wrote, which `--delete` may remove. `None` if the manifest does not say.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub pushed: Option<BTreeSet<String>>,
    /// Where the weights came from, if they were pushed from a store.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub provenance: Option<Provenance>,
    /// For each file that was pushed from an object that no manifest lists, a hash of that object's address and version
    /// and of the file's `sha256`. By it, the next push knows the object without reading it.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub copied: BTreeMap<String, Sha>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    encodings: Option<Arc<Encodings>>,
    /// The hash of `encodings`. It is not part of `checksum`, which releases that know no encodings compute too.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    encodings_checksum: Option<Sha>,
}

impl Manifest {
    /// A manifest of `files`, none of which is marked as pushed.
    pub fn new(location: Option<String>, files: Entries) -> Self {
        let checksum = checksum(&location, &files);
        Self {
            format: FORMAT.into(),
            version: VERSION,
            location,
            files,
            checksum,
            pushed: Some(BTreeSet::new()),
            provenance: None,
            copied: BTreeMap::new(),
            encodings: None,
            encodings_checksum: None,
        }
    }

    /// Its patches and packs, if it has any.
    pub fn encodings(&self) -> Option<&Arc<Encodings>> {
        self.encodings.as_ref()
    }

    pub fn set_encodings(&mut self, encodings: Encodings) {
        self.version = if encodings.only.is_empty() { VERSION } else { PATCH_ONLY_VERSION };
        self.encodings = (encodings != Encodings::default()).then(|| Arc::new(encodings));
        self.encodings_checksum = self.encodings.as_ref().map(hash_of);
    }

    /// The files that have no object of their own, and so can only be decoded from patches and packs.
    pub fn patch_only_files(&self) -> impl Iterator<Item = (&String, &Arc<FileChecksums>)> {
        let names = self.encodings.iter().flat_map(|encodings| &encodings.only);
        names.filter_map(|name| self.files.get_key_value(name))
    }

    /// Whether `name` is one of the [`patch_only_files`](Self::patch_only_files).
    pub fn is_patch_only(&self, name: &str) -> bool {
        self.encodings.as_ref().is_some_and(|encodings| encodings.only.contains(name))
    }

    /// The paths of the objects that its [`patch_only_files`](Self::patch_only_files) are built from.
    pub fn needed_paths(&self) -> BTreeSet<String> {
        let contents = self.patch_only_files().map(|(_, sums)| sums.content_key());
        let needed = self.encodings.as_ref().map(|encodings| encodings.needed_for(contents)).unwrap_or_default();
        needed.paths().cloned().collect()
    }

    /// Whether a push is known to have written the file `name`, with the content that is listed.
    pub fn was_pushed(&self, name: &str) -> bool {
        self.pushed.as_ref().is_some_and(|pushed| pushed.contains(name))
    }

    /// The content of its file.
    pub fn to_bytes(&self) -> Vec<u8> {
        let mut bytes = serde_json::to_vec(self).expect("a manifest is plain data");
        bytes.push(b'\n');
        bytes
    }

    /// The content of its file, or an error if that is too large for a reader to accept.
    pub fn to_checked_bytes(&self) -> Result<Vec<u8>> {
        let bytes = self.to_bytes();
        if bytes.len() as u64 > MAX_MANIFEST_SIZE {
            let message = "the manifest would be past the limit of 256 MiB";
            return Err(Error::new(ErrorKind::Unsupported, message, "split the folder"));
        }
        Ok(bytes)
    }

    /// Parses and checks the file that messages call `label`.
    ///
    /// The error is `InvalidFormat` if it is no manifest at all, `Unsupported` if it is one of a later version, and
    /// `Corrupt` if it is a damaged one.
    pub fn parse(bytes: &[u8], label: &str) -> Result<Self> {
        let refuse =
            |kind, what: &str| Error::new(kind, format!("`{label}` {what}"), "write it again with `mega manifest`");
        let text = decode_text(bytes).unwrap_or_else(|| String::from_utf8_lossy(bytes).into());
        match serde_json::from_str::<Self>(&text) {
            Ok(manifest) if manifest.format == FORMAT && manifest.has_known_version() => match manifest.damage() {
                None => Ok(manifest),
                Some(damage) => Err(refuse(ErrorKind::Corrupt, &format!("is damaged: {damage}"))),
            },
            _ if is_of_later_version(&text) => Err(refuse(ErrorKind::Unsupported, "is from a later version of mega")),
            // A damaged manifest most likely still has one of these words.
            _ if !text.contains(FORMAT) && !text.contains("\"chunks\"") => {
                Err(refuse(ErrorKind::InvalidFormat, "is not a manifest"))
            }
            Ok(_) => Err(refuse(ErrorKind::Corrupt, "is damaged: its format or version is wrong")),
            Err(error) => Err(refuse(ErrorKind::Corrupt, &format!("is damaged: {error}")).with_source(error)),
        }
    }

    /// Whether it has the version that this release would give it.
    fn has_known_version(&self) -> bool {
        let is_patch_only = self.encodings.as_ref().is_some_and(|encodings| !encodings.only.is_empty());
        self.version == if is_patch_only { PATCH_ONLY_VERSION } else { VERSION }
    }

    /// What is wrong with it, if anything is.
    fn damage(&self) -> Option<String> {
        if self.checksum != checksum(&self.location, &self.files)
            || self.encodings_checksum != self.encodings.as_ref().map(hash_of)
        {
            return Some("it fails its own checksum".into());
        }
        if self.encodings.as_ref().is_some_and(|encodings| !encodings.is_consistent(&self.files)) {
            return Some("its list of patches and packs is not valid".into());
        }
        let is_valid = |name: &str, checksums: &FileChecksums| {
            is_safe_name(name) && ![MANIFEST, JOURNAL].contains(&name) && checksums.is_consistent()
        };
        let (name, _) = self.files.iter().find(|(name, checksums)| !is_valid(name, checksums))?;
        Some(format!("its entry for `{name}` is not valid"))
    }

    /// The names directly in the folder `prefix`. That of a subfolder ends in a slash, and comes once for each file in
    /// it.
    pub fn names<'a>(&'a self, prefix: &'a str) -> impl Iterator<Item = &'a str> {
        let below = self.files.range(prefix.to_owned()..).map_while(move |(name, _)| name.strip_prefix(prefix));
        below.filter_map(|name| name.split_inclusive('/').next())
    }
}

fn checksum(location: &Option<String>, files: &Entries) -> Sha {
    hash_of(&(location, files))
}

fn hash_of(value: &impl Serialize) -> Sha {
    Sha::of(&serde_json::to_vec(value).expect("a manifest is plain data"))
}

/// Whether `text` is a manifest of a later version, whatever its other fields are.
fn is_of_later_version(text: &str) -> bool {
    #[derive(Deserialize)]
    struct Preamble {
        format: String,
        version: u32,
    }
    let is_later = |preamble: Preamble| preamble.format == FORMAT && preamble.version > PATCH_ONLY_VERSION;
    serde_json::from_str(text).is_ok_and(is_later)
}
