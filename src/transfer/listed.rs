//! A file that its folder's manifest lists.
//!
//! Its entry in the cache is named by its content, so files with the same bytes share one. That is safe because every
//! writer of such an entry checks a block's SHA-256 before it writes the block's last bytes; a complete block has passed.
//!
//! But an object can be replaced under an unchanged manifest, and must not then be answered from the cache. One that is
//! suspected of it gets an entry of its own, so that all its bytes are fetched.

use std::ops::Range;
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering::Relaxed};
use std::sync::{Arc, Mutex, OnceLock};

use mega_cache::{Belonging, Key};
use mega_remote::{Place, Version};

use super::SourceFile;
use super::donors::Donors;
use crate::format::manifest::{FileChecksums, Manifest, Sha};
use crate::{Error, ErrorKind, Result};

/// With a quarter of all replies damaged, one block in 65,000 fails this often. A load then starts over once.
pub(crate) const TRIES: u8 = 8;

pub(crate) struct Listed {
    pub sums: Arc<FileChecksums>,
    /// The manifest's word on whether this is the object that it was written for, if it has one.
    is_vouched_for: Option<bool>,
    /// Names the address and the content together.
    place: Key,
    /// The key of its entry, and whether it is suspected.
    entry: OnceLock<(Key, bool)>,
    pub(super) donors: Mutex<Option<Arc<Donors>>>,
    /// The CRC of each block of a local file that has passed since it was opened. Later reads are held to that.
    pub(super) passed: Vec<OnceLock<u32>>,
    pub(super) has_offered: AtomicBool,
    good: AtomicU32,
    bad: AtomicU32,
}

impl Listed {
    /// `remote` is the folder and the file's pin, unless it is local.
    pub(super) fn new(manifest: &Manifest, name: &str, remote: Option<(&Place, &Version)>) -> Option<Self> {
        let sums = manifest.files.get(name)?.clone();
        let at_home = remote.filter(|(folder, _)| manifest.location == Some(folder.join("").to_string()));
        let is_vouched_for = at_home.zip(sums.etag.as_ref()).map(|((_, pin), etag)| pin.tag() == Some(etag));
        let address = remote.map(|(folder, _)| folder.join(name).identity()).unwrap_or_default();
        let place = Key::of(address.into_iter().chain([sums.sha256.to_string()]));
        let passed = sums.blocks.iter().filter(|_| remote.is_none()).map(|_| OnceLock::new()).collect();
        let (entry, donors, has_offered, good, bad) = Default::default();
        Some(Self { sums, is_vouched_for, place, entry, donors, passed, has_offered, good, bad })
    }

    /// Whether the manifest was written for another upload of it.
    pub(super) fn is_replaced(&self) -> bool {
        self.is_vouched_for == Some(false)
    }
}

impl SourceFile {
    fn entry_choice<'a>(&self, listed: &'a Listed) -> &'a (Key, bool) {
        listed.entry.get_or_init(|| {
            // A copy of a folder has new ETags. Then the first one that this cache meets is taken to be right.
            let is_first = || {
                let first = self.context.cache.link(&listed.place);
                // Without the link, a later replacement goes unnoticed, and the manifest's version is loaded.
                first.is_none().then(|| self.context.cache.set_link(&listed.place, &self.key));
                first.is_none_or(|first| first == self.key)
            };
            let content = listed.sums.content();
            match listed.is_vouched_for.unwrap_or_else(is_first) {
                true => (content, false),
                false => (Key::of([content.to_string(), self.key.to_string()]), true),
            }
        })
    }

    pub fn entry_key(&self) -> &Key {
        self.listed.as_ref().map_or(&self.key, |listed| &self.entry_choice(listed).0)
    }

    /// The link that remembers the first ETag at its address, if it has one.
    pub fn link(&self) -> Option<Belonging> {
        self.listed
            .as_ref()
            .filter(|listed| listed.is_vouched_for.is_none())
            .map(|listed| Belonging::link(&listed.place))
    }

    pub(super) fn is_suspected(&self) -> bool {
        self.as_remote().is_some() && self.listed.as_ref().is_some_and(|listed| self.entry_choice(listed).1)
    }

    pub fn sums(&self) -> Option<&Arc<FileChecksums>> {
        self.listed.as_ref().map(|listed| &listed.sums)
    }

    /// Whether a block that has arrived for the `tries`th time is good. Fails once trying again is of no use.
    pub(super) fn judge(&self, block: usize, hash: Sha, tries: u8) -> Result<bool> {
        let Some(listed) = &self.listed else { return Ok(true) };
        let is_good = hash == listed.sums.blocks[block];
        if is_good { &listed.good } else { &listed.bad }.fetch_add(1, Relaxed);
        // A file that is another altogether should not be fetched eight times.
        let is_hopeless = listed.bad.load(Relaxed) > 24 + 3 * listed.good.load(Relaxed);
        if !is_good && (tries >= TRIES || is_hopeless) {
            return Err(self.mismatch(&mega_cache::block_range(self.size, block)));
        }
        Ok(is_good)
    }

    pub(super) fn mismatch(&self, range: &Range<u64>) -> Error {
        self.check_unwritten().err().unwrap_or_else(|| {
            let cause = if self.is_suspected() { ", and has been replaced since that was written" } else { "" };
            contradiction(&self.label, &format!("in bytes {} to {}{cause}", range.start, range.end))
        })
    }
}

pub(super) fn contradiction(file: &str, how: &str) -> Error {
    let hint =
        "`mega verify` names the damage; delete the file and push again, or run `mega manifest` if the change is meant";
    Error::new(ErrorKind::Corrupt, format!("`{file}` does not match its manifest {how}"), hint)
}
