//! Checked blocks on local disk, shared by processes. Knows nothing of networks or tensors.
//!
//! An [`Entry`] holds one version of one object. The layout is in `docs/cache.md`.
//!
//! Nothing is trusted because of how it was written. Every block has a CRC that readers check, and sealing checks each
//! block that the sealer has not seen itself. So a kill, a power cut or a filesystem whose locks do nothing can cost a
//! refetch but not a wrong byte, and locks only keep processes from doing the same work.
//!
//! A [`Card`] says which entries make up a model. Eviction goes by whole models, and spares those that are held.

mod access;
mod catalog;
mod descriptors;
mod entry;
mod eviction;
mod files;
mod folder;
mod fork;
mod ledger;
mod links;
mod os;
mod pins;
mod records;
mod seal;
mod space;
mod survey;
mod table;
mod writer;

use std::collections::HashSet;
use std::path::{Path, PathBuf};
use std::sync::atomic::AtomicU64;
use std::sync::{Arc, Mutex};
use std::time::Duration;
use std::{fmt, io};

use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

pub use catalog::{Belonging, Card, CardFile, ModelId};
pub use descriptors::{DescriptorPool, Pooled};
pub use entry::{Data, Entry};
pub use eviction::{Pruning, Removed};
pub use folder::is_safe_name;
pub use ledger::{Counts, Hold};
pub use os::{Disk, disk, open_file_limit};
pub use pins::PinScope;
pub use seal::{Seal, Unsealed};
pub use space::{Shortfall, Want};
pub use survey::{Model, Survey};
pub use table::{BLOCK_SIZE, Crc, Fill, block_count, block_range, blocks_of};
pub use writer::{Claim, Writer};

/// The folder below the cache's root that holds this version of the layout.
const LAYOUT: &str = "v1";

/// A filesystem call that failed.
#[derive(Debug, thiserror::Error)]
#[error("cannot {action} `{}`: {source}", path.display())]
pub struct Error {
    action: &'static str,
    path: PathBuf,
    /// What the operating system said.
    pub source: io::Error,
}

impl Error {
    /// Whether another process has removed what it was about.
    pub fn is_gone(&self) -> bool {
        self.source.kind() == io::ErrorKind::NotFound
    }

    /// Whether the disk or a quota is full.
    pub fn is_full(&self) -> bool {
        matches!(self.source.kind(), io::ErrorKind::StorageFull | io::ErrorKind::QuotaExceeded)
    }
}

/// The result of a cache operation.
pub type Result<T> = std::result::Result<T, Error>;

trait At<T> {
    fn at(self, action: &'static str, path: &Path) -> Result<T>;
}

impl<T> At<T> for io::Result<T> {
    fn at(self, action: &'static str, path: &Path) -> Result<T> {
        self.map_err(|source| Error { action, path: path.to_owned(), source })
    }
}

/// The name of something in the cache. It is a hash, so neither a secret nor a hostile path can get into it.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(try_from = "String")]
pub struct Key(String);

impl TryFrom<String> for Key {
    type Error = &'static str;

    fn try_from(text: String) -> std::result::Result<Self, Self::Error> {
        Self::parse(&text).ok_or("not a key")
    }
}

impl Key {
    /// The key for whatever `parts` identify together.
    pub fn of<S: AsRef<str>>(parts: impl IntoIterator<Item = S>) -> Self {
        let mut hash = Sha256::new();
        for part in parts {
            hash.update((part.as_ref().len() as u64).to_le_bytes());
            hash.update(part.as_ref());
        }
        Self(hex::encode(&hash.finalize()[..16]))
    }

    fn parse(text: &str) -> Option<Self> {
        (text.len() == 32 && text.bytes().all(|digit| digit.is_ascii_hexdigit())).then(|| Self(text.into()))
    }
}

impl fmt::Display for Key {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

/// A cache folder. Nothing is created in it until something is stored.
#[derive(Clone, Debug)]
pub struct Cache(Arc<Shared>);

#[derive(Debug)]
struct Shared {
    root: PathBuf,
    limit: Option<u64>,
    is_public: bool,
    patience: Duration,
    /// See [`Cache::set_expendable`].
    expendable: Mutex<HashSet<Key>>,
    /// Bytes that were written without a reservation, and that the ledger has yet to hear of.
    uncharged: AtomicU64,
    /// The ledger's pulse when a process was last taken to be stopped in its turn.
    stopped_pulse: AtomicU64,
    descriptors: Arc<DescriptorPool>,
}

impl Cache {
    /// The cache in the folder `root`. With no `limit`, it leaves a tenth of its disk free. Unless it `is_public`, what
    /// it stores is closed to users outside the folder's owner and group. A process that keeps a lock on all of it for
    /// longer than `patience` is taken to be stopped.
    pub fn new(root: &Path, limit: Option<u64>, is_public: bool, patience: Duration) -> Self {
        Self(Arc::new(Shared {
            root: root.into(),
            limit,
            is_public,
            patience,
            expendable: Mutex::default(),
            uncharged: AtomicU64::default(),
            stopped_pulse: AtomicU64::default(),
            descriptors: Arc::default(),
        }))
    }

    /// Its folder.
    pub fn root(&self) -> &Path {
        &self.0.root
    }

    /// The pool that its entries' descriptors are in, for other files that may be as many.
    pub fn descriptors(&self) -> &Arc<DescriptorPool> {
        &self.0.descriptors
    }

    fn area(&self, name: &str) -> PathBuf {
        self.root().join(LAYOUT).join(name)
    }

    fn path(&self, area: &str, key: &Key) -> PathBuf {
        self.area(area).join(&key.0)
    }
}
