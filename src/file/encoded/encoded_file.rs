//! [`Encoded`]: the encodings of one file, and which of them have failed.

use std::collections::HashMap;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::sync::{Arc, Mutex, OnceLock};

use mega_cache::Key;
use mega_remote::StorePath;

use super::cached_bases::CachedBases;
use super::object::EncodedObject;
use crate::base::runtime::locked;
use crate::context::Context;
use crate::format::manifest::{Content, Encoding, Encodings, Manifest};
use crate::{Error, ErrorKind};

/// A file that has an object of its own stops using its encodings once they have failed this many times more than they
/// have passed.
const MAX_EXCESS_FAILURES: u32 = 8;

/// What the patches are applied to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Start {
    /// Earlier contents in the cache.
    Cache,
    /// The nearest contents that the store has in full, as packs where there is a choice.
    Packs,
    /// The same, as whole objects where there is a choice.
    WholeObjects,
}

/// What a manifest's list of encodings offers one file, and how that has fared.
pub(crate) struct Encoded {
    pub(super) context: Arc<Context>,
    pub(super) list: Arc<Encodings>,
    /// The manifest's folder.
    folder: StorePath,
    label: String,
    pub(super) content: Key,
    pub(super) size: u64,
    /// Whether the file has no object of its own.
    pub is_patch_only: bool,
    /// The objects that have been opened, by their paths.
    objects: Mutex<HashMap<String, Arc<EncodedObject>>>,
    cached_bases: Mutex<Option<Arc<CachedBases>>>,
    passed_count: AtomicU32,
    failed_count: AtomicU32,
    first_problem: OnceLock<Error>,
}

impl Encoded {
    /// `None` if `manifest`, which is that of `folder`, has no encodings for its file `name`.
    pub fn new(context: &Arc<Context>, folder: &StorePath, manifest: &Manifest, name: &str) -> Option<Arc<Self>> {
        let list = manifest.encodings()?;
        let checksums = manifest.files.get(name)?;
        let content = checksums.content_key();
        let is_patch_only = manifest.is_patch_only(name);
        (is_patch_only || list.contents.contains_key(&content)).then(|| {
            Arc::new(Self {
                context: context.clone(),
                list: list.clone(),
                folder: folder.clone(),
                label: folder.join(name).to_string(),
                content,
                size: checksums.size,
                is_patch_only,
                objects: Mutex::default(),
                cached_bases: Mutex::default(),
                passed_count: AtomicU32::new(0),
                failed_count: AtomicU32::new(0),
                first_problem: OnceLock::new(),
            })
        })
    }

    /// The object at `path`, which has `size` bytes.
    pub(super) fn object(&self, path: &str, size: u64) -> Arc<EncodedObject> {
        let mut objects = locked(&self.objects);
        let open = || Arc::new(EncodedObject::new(&self.context, &self.folder, path, size));
        objects.entry(path.into()).or_insert_with(open).clone()
    }

    /// The object of `encoding`, unless it has proved to be of no use.
    pub(super) fn usable(&self, encoding: &Encoding) -> Option<Arc<EncodedObject>> {
        Some(self.object(&encoding.path, encoding.size)).filter(|object| !object.is_unusable())
    }

    fn own_entry(&self) -> Option<&Content> {
        self.list.contents.get(&self.content)
    }

    /// The file's own pack, if it has one that may be of use.
    pub fn pack(&self) -> Option<(&Encoding, Arc<EncodedObject>)> {
        let pack = self.own_entry()?.pack.as_ref()?;
        Some((pack, self.usable(pack)?))
    }

    /// The contents in the cache that patches lead from. The first call opens them, which keeps them from eviction
    /// until [`close_bases`](Self::close_bases).
    pub(super) fn cached_bases(&self) -> Arc<CachedBases> {
        let find = || Arc::new(CachedBases::find(&self.context.cache, &self.list, &self.content));
        locked(&self.cached_bases).get_or_insert_with(find).clone()
    }

    pub fn close_bases(&self) {
        *locked(&self.cached_bases) = None;
    }

    /// About how many bytes have to be fetched for each byte that is built from `start`. `None` if nothing leads from
    /// there.
    pub fn cost(&self, start: Start) -> Option<f64> {
        match start {
            Start::Cache => self.cached_bases().share,
            Start::Packs | Start::WholeObjects => Some(1.0),
        }
    }

    /// Whether the cache has all of the earlier contents that the patches lead from.
    pub fn has_whole_bases(&self) -> bool {
        self.cached_bases().are_complete
    }

    /// Whether the encodings are worth another try.
    pub fn is_promising(&self) -> bool {
        self.is_patch_only || self.failed_count.load(Relaxed) <= MAX_EXCESS_FAILURES + self.passed_count.load(Relaxed)
    }

    /// Has the file read from its own object from now on.
    pub fn set_aside(&self) {
        self.failed_count.store(u32::MAX / 2, Relaxed);
    }

    /// Notes that a decoded block has matched the manifest.
    pub fn note_pass(&self) {
        self.passed_count.fetch_add(1, Relaxed);
    }

    /// Notes that an object could not be used, or that what was decoded from it is wrong.
    pub fn note_failure(&self, problem: Error) {
        self.failed_count.fetch_add(1, Relaxed);
        if !self.is_patch_only {
            let message = format!("`{}` is fetched without its patch or pack: {problem}", self.label);
            self.context.reporter.warn("encodings", message);
        }
        self.first_problem.get_or_init(|| problem);
    }

    /// The error for a file without an object of its own, once no way to decode it is left.
    pub fn cannot_be_built(&self) -> Error {
        let problem = self.first_problem.get();
        let why = problem.map_or("its manifest lists no chain that leads to it".into(), Error::to_string);
        let message = format!("`{}` was pushed with --patch-only, and cannot be built: {why}", self.label);
        match problem {
            Some(refusal) if refusal.kind() == ErrorKind::AccessDenied => {
                Error::new(refusal.kind(), message, "allow reading the folders of the versions that it builds on")
            }
            _ => {
                let hint = "`mega verify` names the damage; push the model again without --patch-only";
                Error::new(ErrorKind::Corrupt, message, hint)
            }
        }
    }
}
