//! One version of one source, kept in the cache for as long as it is open.
//!
//! A version is *confirmed* once its files are known to belong together: a commit or a manifest ties them, or a
//! [second listing](super::revalidate) has found them unchanged. Only a confirmed version is ever loaded without the
//! store.

use std::collections::BTreeSet;
use std::io::ErrorKind::{PermissionDenied, ReadOnlyFilesystem};
use std::sync::Arc;
use std::time::{Duration, Instant};

use futures_util::FutureExt;
use futures_util::future::Shared;
use mega_cache::{CatalogEntry, Hold, Key, ModelId, OwnedPath, PinScope, PreviousVersion};
use tokio::sync::Mutex;

use super::fallback::{Resolved, current_or_cached, likely_current, named_version, offline_version};
use super::file_set::{FileSet, version_key};
use super::find::{find_files, short_id};
use super::published::{ManifestLookup, blame_push};
use super::records::{CachedVersion, VersionRecords, is_called};
use super::revalidate::check_unchanged;
use super::signed::{UnreadCheck, cached_signature, check_contents, check_names, has_cached_signature};
use super::source::{Address, Need, Purpose, RawAddress, Revision, Selection};
use super::uploads::at_least;
use crate::base::runtime::{all, blocking};
use crate::context::Context;
use crate::file::SourceFile;
use crate::format::{Index, parse_index};
use crate::transfer::read_document;
use crate::{Error, ErrorKind, Result};

/// Small reads that fetch within this time of a revalidation do not cause another.
const REVALIDATE_EVERY: Duration = Duration::from_secs(1);

pub(crate) struct Snapshot {
    context: Arc<Context>,
    need: Need,
    pub variant: Option<String>,
    /// What a pin of it keeps. After a rollback, the latest version must be able to make room for its successor.
    pub pin_scope: PinScope,
    pub files: FileSet,
    /// `files.indexes`, parsed.
    indexes: Vec<Index>,
    /// `None` if the cache keeps no record of the source, as for a local folder.
    recorded: Option<Recorded>,
    discovery: Discovery,
    /// Whether the version was confirmed already when it was opened.
    pub(super) was_confirmed: bool,
    /// Whether the files are of one version whatever a second listing would show.
    is_self_consistent: bool,
    /// See [`put_off_multipart_query`](Self::put_off_multipart_query).
    owes_multipart_query: bool,
    /// The keys of the files that were not wholly cached when it was opened.
    unfinished: Vec<Key>,
    validity: Mutex<Validity>,
    /// For a load of all tensors, the check of the signed files that it does not read. It runs beside the load.
    unread_check: Option<Shared<UnreadCheck>>,
}

/// How a version was learnt of.
#[derive(Clone, Copy, PartialEq)]
enum Discovery {
    /// The store, or the filesystem, has it now.
    Store,
    /// It came from the cache's records, without the store saying that it is the latest.
    Stale,
    /// It came from the cache's records, because a revision names it.
    Revision,
}

/// The version's place in the cache.
struct Recorded {
    records: VersionRecords,
    id: ModelId,
    hold: Arc<Hold>,
}

#[derive(Default)]
struct Validity {
    is_confirmed: bool,
    /// Confirmed with every byte on disk. Nothing more can be learnt from the store then.
    is_final: bool,
    revalidated_at: Option<Instant>,
}

/// Whether a write waits for the disk.
#[derive(PartialEq)]
enum Durability {
    Eventual,
    Synced,
}

impl Snapshot {
    /// Opens the current version at `address`, or the cached one if that is allowed and the store cannot be asked. With
    /// a revision, a cached version of that name comes first; the caller checks that any other [has](Self::is_at) it.
    pub(super) async fn open(
        context: &Arc<Context>,
        address: &RawAddress,
        selection: &Selection,
        manifests: &ManifestLookup,
    ) -> Result<Self> {
        let address = locate(context, address, selection).await?;
        let Some(revision) = &selection.revision else {
            return Self::open_current(context, address, selection, manifests).await;
        };
        let at_revision = address.clone().at_revision(Some(revision))?;
        let has_commits = address.has_commits();
        // A commit may have been cached under the name of its branch. Only the hub knows where a branch or a tag is.
        let places = match has_commits {
            false => vec![&address],
            true if revision.is_commit() => vec![&address, &at_revision],
            true => Vec::new(),
        };
        for place in places {
            if let Some(records) = records_of(context, place, selection)
                && let Some(version) = named_version(context, &records, revision, selection.need())?
                && !lacks_signature(context, &records, &version.files)
            {
                return Self::from_resolved(context, selection, Some(records), Resolved::ByRevision(version)).await;
            }
        }
        // On the hub, the address has the revision now, so whatever is found there is what was asked for.
        let selection = Selection { revision: (!has_commits).then(|| revision.clone()), ..selection.clone() };
        Self::open_current(context, at_revision, &selection, manifests).await.map_err(|error| {
            let is_outage = matches!(error.kind(), ErrorKind::Unreachable | ErrorKind::Throttled);
            if is_outage && !has_commits { revision.needs_store(error) } else { error }
        })
    }

    async fn open_current(
        context: &Arc<Context>,
        address: Address,
        selection: &Selection,
        manifests: &ManifestLookup,
    ) -> Result<Self> {
        let records = records_of(context, &address, selection);
        let resolved = match &records {
            None => Resolved::FromStore(find_files(context, &address, selection, manifests).await?),
            Some(records) if context.options.offline => {
                Resolved::FromCache(offline_version(context, records, selection)?)
            }
            Some(records) => current_or_cached(context, records, selection, manifests).await?,
        };
        Self::from_resolved(context, selection, records, resolved).await
    }

    /// Opens the cached version that is most likely still current, for a speculative read. The store is not asked, and
    /// the cache is not changed. Its indexes are not read either, since the real snapshot checks the shards against
    /// them.
    pub async fn speculative(context: &Arc<Context>, address: &RawAddress, selection: &Selection) -> Option<Self> {
        if selection.revision.is_some() {
            return None;
        }
        let Ok(Address::Remote(remote)) = locate(context, address, selection).await else { return None };
        let records = VersionRecords::new(context, &remote, selection);
        let version = likely_current(&records).await?;
        // The read can be shown to have had the signed bytes only by comparing two manifests.
        let may_be_signed = || {
            version.files.manifest.exists()
                && has_cached_signature(context, &records.id(&version.files), &version.files)
        };
        if context.options.checks_signatures() && !may_be_signed() {
            return None;
        }
        Some(Self { discovery: Discovery::Stale, ..Self::new(context, selection, version.files, version.is_confirmed) })
    }

    /// Opens the last version of the same source that is wholly cached, if there is one.
    pub(super) async fn last_usable(&self, selection: &Selection) -> Result<Option<Self>> {
        let Some(Recorded { records, .. }) = &self.recorded else { return Ok(None) };
        let Some(version) = records.newest_usable(self.need) else { return Ok(None) };
        let resolved = Resolved::FromCache(version);
        Ok(Some(Self::from_resolved(&self.context, selection, Some(records.clone()), resolved).await?))
    }

    async fn from_resolved(
        context: &Arc<Context>,
        selection: &Selection,
        records: Option<VersionRecords>,
        resolved: Resolved,
    ) -> Result<Self> {
        let discovery = match resolved {
            Resolved::FromStore(_) => Discovery::Store,
            Resolved::FromCache(_) => Discovery::Stale,
            Resolved::ByRevision(_) => Discovery::Revision,
        };
        let (files, indexes, is_confirmed) = match resolved {
            Resolved::FromStore(found) => {
                let is_confirmed = records.as_ref().is_some_and(|records| records.is_confirmed(&found.files));
                (found.files, found.indexes, is_confirmed)
            }
            Resolved::FromCache(version) | Resolved::ByRevision(version) => {
                let CachedVersion { mut files, is_confirmed, .. } = version;
                if let Some(records) = &records
                    && context.options.checks_signatures()
                {
                    files.signature = cached_signature(context, &records.id(&files), &files).await?;
                }
                let reads = files.indexes.iter().map(|file| read_document(file, parse_index));
                let indexes = all(reads.collect(), 16).await?;
                (files, indexes, is_confirmed)
            }
        };
        let mut recorded = None;
        if let Some(records) = records {
            let id = records.id(&files);
            let hold = Arc::new(context.hold(&id).await);
            recorded = Some(Recorded { records, id, hold });
        }
        Ok(Self { indexes, recorded, discovery, ..Self::new(context, selection, files, is_confirmed) })
    }

    fn new(context: &Arc<Context>, selection: &Selection, files: FileSet, is_recorded_as_confirmed: bool) -> Self {
        let need = selection.need();
        let is_one_versioned_file = selection.purpose == Purpose::RawFile && !files.shards[0].lacks_etag();
        let is_self_consistent = files.are_tied_by_hashes(need) || is_one_versioned_file;
        let is_confirmed = is_recorded_as_confirmed || is_self_consistent;
        let unfinished =
            files.needed(need).iter().filter(|file| !file.is_on_disk()).map(|file| file.key.clone()).collect();
        let is_final = is_confirmed && files.are_on_disk(need);
        Self {
            context: context.clone(),
            need,
            variant: selection.variant.clone(),
            pin_scope: if selection.revision.is_some() { PinScope::Version } else { PinScope::Source },
            files,
            indexes: Vec::new(),
            recorded: None,
            discovery: Discovery::Store,
            was_confirmed: is_confirmed,
            is_self_consistent,
            owes_multipart_query: false,
            unfinished,
            validity: Mutex::new(Validity { is_confirmed, is_final, revalidated_at: None }),
            unread_check: None,
        }
    }

    /// Holds the files to the model's signature, if the options demand one or the trusted roots vouch for one.
    pub(super) async fn check_signature(&mut self, selection: &Selection) -> Result<()> {
        match self.compare_with_signature(selection).await {
            Err(error) if !self.is_from_records() => {
                Err(blame_push(&self.context, &self.files.folder, &self.files.manifest, error).await)
            }
            outcome => outcome,
        }
    }

    async fn compare_with_signature(&mut self, selection: &Selection) -> Result<()> {
        let (context, purpose) = (&self.context, selection.purpose);
        let shard_names = self.files.shards.iter().map(|shard| &*shard.name);
        let Some(signature) = self.files.signature.require(&context.options, &self.files.folder, shard_names)? else {
            return Ok(());
        };
        check_names(&signature, &self.files, selection)?;
        if purpose.checks_signed_bytes_later() {
            return Ok(());
        }
        let is_from_records = self.is_from_records();
        let unread_check = check_contents(context, &signature, &mut self.files, purpose, is_from_records).await?;

        // Without a manifest, an index was parsed before its bytes could be checked.
        for (file, index) in self.files.indexes.iter().zip(&mut self.indexes) {
            if file.verifier.is_signed() && file.manifest_checksums().is_none() {
                let signed = read_document(file, parse_index).await?;
                if signed.shards != index.shards {
                    return Err(Error::changed(&file.label));
                }
                *index = signed;
            }
        }
        match unread_check {
            Some(check) if purpose == Purpose::AllTensors => self.unread_check = Some(check.shared()),
            Some(check) => check.await?,
            None => {}
        }
        Ok(())
    }

    /// Whether it is a cached version that stands in for the store's latest.
    pub fn is_stale(&self) -> bool {
        self.discovery == Discovery::Stale
    }

    /// Whether it was opened from the cache's records, without the store.
    pub(super) fn is_from_records(&self) -> bool {
        self.discovery != Discovery::Store
    }

    /// Whether it is the version that `revision` asks for. The hub has resolved the revision itself.
    pub(super) fn is_at(&self, revision: &Revision) -> bool {
        self.discovery == Discovery::Revision || self.files.folder.has_commits() || is_called(&self.files, revision)
    }

    /// Whether the cache has the version that `revision` asks for, but has seen it deleted from the store.
    pub(super) fn has_withdrawn(&self, revision: &Revision) -> bool {
        let mut versions = self.recorded.iter().flat_map(|recorded| recorded.records.all());
        versions.any(|version| version.is_withdrawn && version.named(revision).is_some())
    }

    /// Each index, as a file and parsed.
    pub fn indexes(&self) -> impl Iterator<Item = (&Arc<SourceFile>, &Index)> {
        self.files.indexes.iter().zip(&self.indexes)
    }

    /// See [`FileSet::weight_files`].
    pub fn weight_files(&self) -> Vec<Arc<SourceFile>> {
        self.files.weight_files(self.need)
    }

    /// The [weight files](FileSet::weight_files) of the last confirmed version of the same source.
    pub(super) fn last_confirmed_weight_files(&self) -> Vec<Arc<SourceFile>> {
        let Some(Recorded { records, .. }) = &self.recorded else { return Vec::new() };
        // In a plain folder, another choice of files has other weights, though nothing has been uploaded.
        let is_comparable =
            |other: &FileSet| !(other.is_plain || self.files.is_plain) || other.choice == self.files.choice;
        let last = records.all().find(|version| version.is_confirmed && is_comparable(&version.files));
        last.map(|version| version.files.weight_files(self.need)).unwrap_or_default()
    }

    /// Whether the question about multipart uploads need not be asked now, because the cache has a record of these very
    /// weight files together, by their folder or their index. Unless that record is confirmed, the question is only put
    /// off until the first [revalidation](Self::revalidate).
    pub(super) fn put_off_multipart_query(&mut self, selection: &Selection) -> bool {
        let Address::Remote(folder) = &self.files.folder else { return false };
        let weights = version_key(&self.weight_files());
        let indexes = self.files.indexes.iter().map(|index| folder.join(&index.name));
        let mut is_recorded = false;
        for source in indexes.chain([folder.clone()]) {
            for version in VersionRecords::new(&self.context, &source, selection).all() {
                if version_key(&version.files.weight_files(self.need)) == weights {
                    if version.is_confirmed {
                        return true;
                    }
                    is_recorded = true;
                }
            }
        }
        self.owes_multipart_query = is_recorded;
        is_recorded
    }

    /// Fails as `changed` if the source has other files now, or one of them is being replaced.
    async fn check_source(&self, is_first: bool) -> Result<()> {
        // The question comes before the listing, so that an upload which ends between the two shows in the listing.
        if is_first
            && self.owes_multipart_query
            && let Address::Remote(folder) = &self.files.folder
        {
            let names: Vec<_> = self.weight_files().iter().map(|file| file.name.clone()).collect();
            let since_last_part = folder.since_last_part(&names).await?;
            if since_last_part.is_some_and(|age| at_least(age) < self.context.options.settle_time) {
                return Err(Error::changed(&folder.to_string()));
            }
        }
        check_unchanged(&self.context, &self.files, self.need, &self.unfinished, is_first).await
    }

    /// What keeps this version from eviction. It does so until the last clone is dropped.
    pub fn hold(&self) -> Option<Arc<Hold>> {
        self.recorded.as_ref().map(|recorded| recorded.hold.clone())
    }

    /// Fails as `changed` unless the files are known to be of one version. Call this after each read, before its result
    /// is used. It lists the source again only if that can tell something new; `fetched` says whether the read fetched.
    pub async fn revalidate(&self, fetched: bool) -> Result<()> {
        if let Some(check) = &self.unread_check {
            check.clone().await?;
        }
        let mut validity = self.validity.lock().await;
        if self.is_beyond_doubt(&validity) {
            return Ok(());
        }
        if self.is_from_records() {
            let message = format!("the run that cached `{}` was cut off before it had checked it", self.files.folder);
            return Err(Error::new(ErrorKind::Offline, message, "unset MEGA_OFFLINE and run once more"));
        }
        let is_whole = self.files.are_on_disk(self.need);
        let is_recent = validity.revalidated_at.is_some_and(|time| time.elapsed() <= REVALIDATE_EVERY);
        let is_due = is_whole || !validity.is_confirmed || (fetched && !is_recent);
        if !is_due {
            return Ok(());
        }
        if !self.is_self_consistent {
            let is_first = !validity.is_confirmed;
            if let Err(error) = self.check_source(is_first).await {
                if error.kind() == ErrorKind::Changed {
                    validity.is_confirmed = false;
                    if let Some(recorded) = &self.recorded {
                        recorded.records.remove(&self.files);
                    }
                }
                return Err(error);
            }
        }
        *validity = Validity { is_confirmed: true, is_final: is_whole, revalidated_at: Some(Instant::now()) };
        if let Err(error) = self.write_record(&validity, Durability::Eventual).await {
            self.context.reporter.warn_uncached(&error);
        }
        if is_whole && let Some(recorded) = &self.recorded {
            recorded.records.drop_earlier_unversioned(&self.files);
        }
        Ok(())
    }

    /// Makes the next [`revalidate`](Self::revalidate) list the source, whatever the records say.
    pub(super) fn invalidate(&mut self) {
        *self.validity.get_mut() = Validity::default();
    }

    /// Records this as the source's current version. If the cache cannot be written, that is only a warning.
    pub async fn record(&self) {
        let validity = self.validity.lock().await;
        if let Err(error) = self.write_record(&validity, Durability::Eventual).await {
            self.context.reporter.warn_uncached(&error);
        }
    }

    /// Records this as the source's current version, and waits until the disk has the record.
    pub async fn record_durably(&self) -> Result<()> {
        let validity = self.validity.lock().await;
        self.write_record(&validity, Durability::Synced).await
    }

    /// Whether [`revalidate`](Self::revalidate), having passed, will never have anything more to do.
    pub async fn is_final(&self) -> bool {
        self.is_beyond_doubt(&*self.validity.lock().await)
    }

    fn is_beyond_doubt(&self, validity: &Validity) -> bool {
        validity.is_final || (self.is_from_records() && validity.is_confirmed)
    }

    async fn write_record(&self, validity: &Validity, durability: Durability) -> Result<()> {
        let confirmed = validity.is_confirmed;
        let durable = durability == Durability::Synced;
        let Some(Recorded { records, id, .. }) = &self.recorded else { return Ok(()) };
        if !self.is_from_records() {
            self.write_catalog_entry(id, records.catalog_entry(&self.files, confirmed), durable).await?;
            return records.put(&self.files, confirmed, durable);
        }
        // Its record stays as it is, since writing that would make it the latest version. So does its catalog entry,
        // which names files that the record does not, such as the manifest's.
        let kept = self.context.cache.catalog_entry(id);
        let mut entry = kept.unwrap_or_else(|| records.catalog_entry(&self.files, confirmed));
        entry.version.get_or_insert_with(|| self.files.version.clone());
        self.write_catalog_entry(id, entry, durable).await
    }

    async fn write_catalog_entry(&self, id: &ModelId, entry: CatalogEntry, durable: bool) -> Result<()> {
        let (cache, id) = (self.context.cache.clone(), id.clone());
        match blocking(move || cache.put_catalog_entry(&id, entry, durable)).await {
            // The catalog is for eviction, which only those who can write to the cache do.
            Err(error) if matches!(error.source.kind(), PermissionDenied | ReadOnlyFilesystem) => Ok(()),
            other => Ok(other?),
        }
    }

    /// Makes `path` stay in the cache as long as this version does. If that fails, it is evicted by its own age.
    pub async fn attach(&self, path: OwnedPath) {
        let Some(Recorded { id, .. }) = &self.recorded else { return };
        if let Some(entry) = self.context.cache.catalog_entry(id)
            && !entry.belongings.contains(&path)
        {
            // The cache adds these to the paths that the entry has.
            let _ = self.write_catalog_entry(id, CatalogEntry { belongings: [path].into(), ..entry }, false).await;
        }
    }

    /// Keeps this version from eviction until its source is unpinned.
    pub async fn pin(&self, previous: PreviousVersion) -> Result<()> {
        let Some(recorded) = &self.recorded else {
            let folder = self.files.folder.to_string();
            let message = format!("`{folder}` is read in place, so it is not pinned; see --cache-local");
            self.context.reporter.warn(&folder, message);
            return Ok(());
        };
        let (cache, id, scope) = (self.context.cache.clone(), recorded.id.clone(), self.pin_scope);
        Ok(blocking(move || cache.pin_with(&id, scope, previous)).await?)
    }
}

/// The id of the model that `snapshots` make up together.
pub(crate) fn joint_version(snapshots: &[Snapshot]) -> String {
    let ids: BTreeSet<_> = snapshots.iter().map(|snapshot| &snapshot.files.version).collect();
    if ids.len() == 1 { snapshots[0].files.version.clone() } else { short_id(Key::of(ids)) }
}

/// Whether the cached `files` are of no use without their signature, which only the store can supply.
fn lacks_signature(context: &Context, records: &VersionRecords, files: &FileSet) -> bool {
    // With trusted roots alone, MEGA files may have signatures of their own.
    let may_be_mega_signed = files.shards.iter().any(|shard| shard.name.ends_with(".mega"));
    let is_needed = context.options.signed_by.is_some() || (context.options.checks_signatures() && !may_be_mega_signed);
    is_needed && !files.folder.is_offline(context) && !has_cached_signature(context, &records.id(files), files)
}

/// The cache's records of `address`. `None` if it keeps none, as for a local folder.
fn records_of(context: &Arc<Context>, address: &Address, selection: &Selection) -> Option<VersionRecords> {
    match address {
        Address::Remote(remote) if !selection.purpose.ignores_manifest() => {
            Some(VersionRecords::new(context, remote, selection))
        }
        _ => None,
    }
}

/// Parses `address`. With `--cache-local`, a path outside the cache is treated as a store.
async fn locate(context: &Context, address: &RawAddress, selection: &Selection) -> Result<Address> {
    let address = address.locate(context).await?;
    let caches_local_files = context.options.cache_local && selection.purpose.may_cache_local_files();
    match &address {
        Address::Local(path) if caches_local_files && !path.starts_with(context.cache.root()) => {
            Ok(Address::Remote(address.into_store(context)?))
        }
        _ => Ok(address),
    }
}
