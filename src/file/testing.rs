//! Files for unit tests. Their store is a folder that is read as a mount, so it answers range requests without a
//! network.

use std::fs;
use std::path::PathBuf;
use std::sync::Arc;

use mega_cache::BLOCK_SIZE;
use mega_remote::{Digest, ObjectInfo, StorePath, Version};
use serde_json::json;
use tempfile::TempDir;

use super::SourceFile;
use crate::context::Context;
use crate::format::manifest::{FileChecksums, Hash, Manifest, Sha};
use crate::{Options, block_on};

/// A store and a cache in a temporary folder.
pub(crate) struct Fixture {
    pub context: Arc<Context>,
    pub store: PathBuf,
    root: Arc<TempDir>,
}

impl Fixture {
    pub fn new() -> Self {
        let root = tempfile::tempdir().unwrap();
        fs::create_dir(root.path().join("store")).unwrap();
        Self::open(Arc::new(root), Options::default())
    }

    /// A later run with the same store and cache.
    pub fn next_run(&self, options: Options) -> Self {
        Self::open(self.root.clone(), options)
    }

    fn open(root: Arc<TempDir>, mut options: Options) -> Self {
        options.cache_dir = Some(root.path().join("cache"));
        // The default limit depends on how full the disk is.
        options.cache_limit.get_or_insert(1 << 30);
        Self { context: Arc::new(Context::new(options).unwrap()), store: root.path().join("store"), root }
    }

    /// Runs `work` on the crate's threads, and waits.
    pub fn wait<T: Send + 'static>(&self, work: impl Future<Output = T> + Send + 'static) -> T {
        block_on(self.context.process.spawn(work))
    }

    /// Writes a file to the store.
    pub fn put(&self, name: &str, bytes: &[u8]) {
        fs::write(self.store.join(name), bytes).unwrap();
    }

    fn place(&self) -> StorePath {
        self.context.client.mount(self.store.to_str().unwrap())
    }

    /// A remote file as a listing would describe it, whatever the store has.
    pub fn object(&self, name: &str, size: u64, version: Version, manifest: Option<&Manifest>) -> Arc<SourceFile> {
        SourceFile::remote(&self.context, &self.place(), info(name, size, version), manifest).unwrap()
    }

    /// A remote file that the store does not have, for tests that fetch nothing.
    pub fn absent(&self, name: &str, size: u64) -> Arc<SourceFile> {
        self.object(name, size, Version::Etag("1".into()), None)
    }

    /// A remote file for which the hub has published the hash of `bytes`.
    pub fn on_hub(&self, name: &str, bytes: &[u8]) -> Arc<SourceFile> {
        let version = Version::Commit { commit: "1".into(), digest: Digest::Sha256(Sha::of(bytes).to_string()) };
        self.object(name, bytes.len() as u64, version, None)
    }

    /// The current version of a file in the store, which publishes no checksum.
    pub fn remote(&self, name: &'static str, manifest: Option<&Manifest>) -> Arc<SourceFile> {
        SourceFile::remote(&self.context, &self.place(), self.stat(name), manifest).unwrap()
    }

    /// The current version of a file in the store, to be read without the cache.
    pub fn direct(&self, name: &'static str) -> Arc<SourceFile> {
        SourceFile::direct(&self.context, &self.place(), self.stat(name)).unwrap()
    }

    /// A file in the store's folder, opened as a local file.
    pub fn local(&self, name: &str, manifest: Option<&Manifest>) -> Arc<SourceFile> {
        SourceFile::local(&self.context, &self.store, name, manifest).unwrap()
    }

    fn stat(&self, name: &'static str) -> ObjectInfo {
        let place = self.place();
        self.wait(async move { place.stat(name).await }).unwrap()
    }
}

fn info(name: &str, size: u64, version: Version) -> ObjectInfo {
    serde_json::from_value(json!({"name": name, "size": size, "version": version})).unwrap()
}

pub(crate) fn random_bytes(len: u64, seed: u64) -> Vec<u8> {
    let mut bytes = vec![0; len as usize];
    fastrand::Rng::with_seed(seed).fill(&mut bytes);
    bytes
}

/// A manifest that lists one file with these `bytes`, in chunks of 1 MiB.
pub(crate) fn manifest_of(name: &str, bytes: &[u8]) -> Manifest {
    let chunk = |chunk: &[u8]| (chunk.len() as u64, Hash(twox_hash::XxHash3_128::oneshot(chunk).to_be_bytes()));
    let checksums = FileChecksums {
        size: bytes.len() as u64,
        sha256: Sha::of(bytes),
        etag: None,
        header: Vec::new(),
        blocks: bytes.chunks(BLOCK_SIZE as usize).map(Sha::of).collect(),
        chunks: bytes.chunks(1 << 20).map(chunk).collect(),
    };
    Manifest::new(None, [(name.into(), Arc::new(checksums))].into())
}
