//! The manifest's list of patches and packs.
//!
//! It goes by *content*, not by name: each entry is for the bytes that have one
//! [content key](super::FileChecksums::content_key), in this version of the model or an earlier one. An entry's patch
//! names the contents that it is applied to, which have entries of their own. So the list holds whole chains.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use mega_cache::{Key, is_safe_name};
use serde::{Deserialize, Serialize};

use super::checksums::FileChecksums;
use super::hash::Sha;
use crate::format::encoding::MAX_TABLE_SIZE;

/// The hidden folder, beside the manifest, that holds the patches and packs.
pub(crate) const ENCODINGS_FOLDER: &str = ".mega-encodings/";
/// The most patches that a reader applies to one block. Pushes stay far below it.
pub(crate) const MAX_CHAIN_LENGTH: usize = 256;
/// The most bytes in one content, as in any file.
const MAX_SIZE: u64 = 8 << 40;

/// What an object in the hidden folder is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum HiddenKind {
    Patch,
    Pack,
    Whole,
}

impl HiddenKind {
    fn extension(self) -> &'static str {
        match self {
            Self::Patch => "patch",
            Self::Pack => "pack",
            Self::Whole => "whole",
        }
    }

    /// A path for a new object of this kind. No path is used twice, so an object never changes under a reader.
    pub fn new_path(self) -> String {
        format!("{ENCODINGS_FOLDER}{:032x}.{}", fastrand::u128(..), self.extension())
    }

    /// The kind of the object at `path`, if that is one that [`new_path`](Self::new_path) gives.
    pub fn of(path: &str) -> Option<Self> {
        let (id, extension) = path.strip_prefix(ENCODINGS_FOLDER)?.split_once('.')?;
        let is_id = id.len() == 32 && id.bytes().all(|digit| digit.is_ascii_hexdigit());
        [Self::Patch, Self::Pack, Self::Whole].into_iter().find(|kind| is_id && kind.extension() == extension)
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Encodings {
    /// The manifest's files that have no object of their own, and so can only be decoded.
    pub only: BTreeSet<String>,
    pub contents: BTreeMap<Key, Content>,
}

/// The objects that give one content. Their paths count from the manifest's folder, and may start with `../`.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Content {
    pub size: u64,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub whole: Option<WholeObject>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub pack: Option<Encoding>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub patch: Option<Encoding>,
}

/// An object that has a content as it is.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct WholeObject {
    pub path: String,
    /// The path of the folder whose manifest has the object. It is empty, or ends in a slash.
    pub folder: String,
    /// By this, a push knows that the object has not been replaced. Readers go by the blocks' hashes.
    pub etag: String,
}

/// A patch or a pack.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Encoding {
    pub path: String,
    pub size: u64,
    /// Its ETag, if it was written to a bucket. Like a [`WholeObject`]'s, it is only for a push.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub etag: Option<String>,
    pub sha256: Sha,
    /// Where its table starts. That takes the rest of the object.
    pub table_offset: u64,
    pub table_sha256: Sha,
    /// The contents that a patch is applied to.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub bases: Vec<Key>,
    /// Whether some blocks have no record.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub partial: bool,
}

/// What a reader with an empty cache needs in order to build a content.
#[derive(Debug, Default)]
pub(crate) struct Chain {
    /// The contents whose patches are applied.
    pub patched: BTreeSet<Key>,
    /// The contents that it starts from, which are there in full.
    pub starts: BTreeSet<Key>,
    /// The most patches that are applied to one block.
    pub length: usize,
    /// The size of those patches, as a share of the content's.
    pub share: f64,
}

impl Encoding {
    /// The path of the folder whose manifest has the object. It is empty, or ends in a slash.
    pub fn folder(&self) -> &str {
        self.path.rsplit_once(ENCODINGS_FOLDER).map_or("", |(folder, _)| folder)
    }
}

impl Content {
    pub fn of_size(size: u64) -> Self {
        Self { size, ..Self::default() }
    }

    /// Its pack, if that has every block.
    pub fn full_pack(&self) -> Option<&Encoding> {
        self.pack.as_ref().filter(|pack| !pack.partial)
    }

    /// Whether it can be read without any other content.
    pub fn is_there_in_full(&self) -> bool {
        self.whole.is_some() || self.full_pack().is_some()
    }

    /// The size of `encoding`, which is one of its own, as a share of its size.
    pub fn share_of(&self, encoding: &Encoding) -> f64 {
        encoding.size as f64 / self.size.max(1) as f64
    }

    /// Its pack and its patch.
    pub fn encodings(&self) -> impl Iterator<Item = &Encoding> {
        self.pack.iter().chain(&self.patch)
    }

    /// Sets its pack or its patch, whichever the path of `encoding` shows that to be.
    pub fn set(&mut self, encoding: Encoding) {
        match HiddenKind::of(&encoding.path) {
            Some(HiddenKind::Pack) => self.pack = Some(encoding),
            _ => self.patch = Some(encoding),
        }
    }

    /// The paths of its objects.
    pub fn paths(&self) -> impl Iterator<Item = &String> {
        self.whole.iter().map(|whole| &whole.path).chain(self.encodings().map(|encoding| &encoding.path))
    }
}

impl Encodings {
    /// The shortest way to build `content` from the store alone. `None` if there is none.
    pub fn chain(&self, content: &Key) -> Option<Chain> {
        let mut chain = Chain::default();
        let mut level = BTreeSet::from([content]);
        while chain.length <= MAX_CHAIN_LENGTH {
            let mut bases = BTreeSet::new();
            let mut share = None::<f64>;
            for key in level {
                let content = self.contents.get(key)?;
                if content.is_there_in_full() {
                    chain.starts.insert(key.clone());
                    continue;
                }
                let patch = content.patch.as_ref().filter(|patch| !patch.partial)?;
                chain.patched.insert(key.clone());
                bases.extend(&patch.bases);
                share = Some(content.share_of(patch).max(share.unwrap_or_default()));
            }
            let Some(share) = share else { return Some(chain) };
            chain.length += 1;
            chain.share += share;
            level = bases;
        }
        None
    }

    /// The part of the list that the [chains](Self::chain) of `contents` use.
    pub fn needed_for(&self, contents: impl IntoIterator<Item = Key>) -> Self {
        let mut needed = Self::default();
        for chain in contents.into_iter().filter_map(|content| self.chain(&content)) {
            for key in chain.patched {
                let Content { size, patch, .. } = self.contents[&key].clone();
                needed.contents.insert(key, Content { patch, ..Content::of_size(size) });
            }
            for key in chain.starts {
                let start = &self.contents[&key];
                needed.contents.insert(key, Content { pack: start.full_pack().cloned(), patch: None, ..start.clone() });
            }
        }
        needed
    }

    /// The paths of all objects.
    pub fn paths(&self) -> impl Iterator<Item = &String> {
        self.contents.values().flat_map(Content::paths)
    }

    /// Whether it can be the list of a manifest with these `files`.
    pub(super) fn is_consistent(&self, files: &BTreeMap<String, Arc<FileChecksums>>) -> bool {
        let is_safe = |path: &str| is_safe_name(path.trim_start_matches("../"));
        let mut paths = BTreeSet::new();
        let mut is_valid = |encoding: &Encoding| {
            let table_size = encoding.size.checked_sub(encoding.table_offset);
            HiddenKind::of(&encoding.path[encoding.folder().len()..]).is_some()
                && paths.insert(encoding.path.clone())
                && table_size.is_some_and(|size| (1..=MAX_TABLE_SIZE).contains(&size))
                && encoding.bases.iter().all(|base| self.contents.contains_key(base))
        };
        let is_sound = |content: &Content| {
            content.size <= MAX_SIZE
                && content.paths().all(|path| is_safe(path))
                && content.whole.as_ref().is_none_or(|whole| is_safe(&format!("{}name", whole.folder)))
                && content.encodings().all(&mut is_valid)
        };
        let has_its_size = |sums: &FileChecksums| {
            self.contents.get(&sums.content_key()).is_none_or(|content| content.size == sums.size)
        };
        self.only.iter().all(|name| files.contains_key(name))
            && files.values().all(|sums| has_its_size(sums))
            && self.contents.values().all(is_sound)
    }
}
