//! Carries out a push to a bucket.
//!
//! Each file is a multipart upload, which no reader sees until it is completed. No upload is completed until all have
//! all their parts. The journal is both the lock (see `lease`) and the record of the uploads: each file is named there
//! before its upload begins, so the next push can resume or abort whatever a killed push left.
//!
//! A request of a killed push may still take effect after this push has taken over. Several steps here guard against
//! that.

mod conditional;
mod copies;
mod dependents;
mod encodings;
mod hidden;
mod lease;
mod listing;
mod parts;
mod planner;
mod relay;
mod upload;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use futures_util::{StreamExt, TryFutureExt};
use mega_remote::{Part, Uploader};

pub(super) use self::conditional::ConditionalWriter;
use self::copies::{StoredObject, can_copy_between};
pub(super) use self::dependents::is_marker;
use self::encodings::{Encoded, EncodingPush};
use self::hidden::HiddenWriter;
use self::lease::{ExpectedManifest, Lease};
pub(super) use self::listing::StoredManifest;
use self::listing::{BucketListing, REQUESTS_AT_ONCE};
use self::planner::{Planner, UploadPlan, version_of};
use self::upload::{FileUpload, StoredPart, resend_lost_parts, store_parts};
use super::destination::another_push_is_writing;
use super::encode::{keep_in_cache, list};
use super::file_to_publish::{FileToPublish, etag_of};
use super::identify::ComparisonCache;
use super::options::PushOptions;
use super::plan::PushPlan;
use super::report::Pushed;
use super::source::PushSource;
use crate::base::runtime::{all, all_without_cancelling};
use crate::context::Context;
use crate::format::layout;
use crate::format::manifest::{JOURNAL, Journal, MANIFEST, Manifest, PushState, StagedFile};
use crate::resolve::Address;
use crate::{Error, ErrorKind, Result};

/// Pushes `source` to the folder `to` in a bucket. Data is copied inside the store from that folder, from `base`, and
/// from the source if it is in the same store.
pub(super) async fn push(
    context: &Arc<Context>,
    source: &PushSource,
    to: Uploader,
    base: Option<Address>,
    options: &PushOptions,
) -> Result<Pushed> {
    let base = match base {
        Some(base) => Some(BucketListing::of_base(context, base).await?),
        None => None,
    };
    if let Some((base, _)) = &base
        && options.patch_only
        && base.place().relative_to(to.place()).is_none()
    {
        let message = format!("--patch-only cannot build `{}` on `{}`", to.place(), base.place());
        return Err(Error::argument(message, "keep both in one bucket, or leave --patch-only out"));
    }
    if let Some(manifest) = base.as_ref().and_then(|(_, listing)| listing.manifest.as_ref()) {
        source.learn_from(manifest);
    }
    let originals =
        source.remote().and_then(|remote| Uploader::new(&remote.folder)).filter(|it| can_copy_between(it, &to));
    let planner = Planner { context, source, options, to: &to, base, originals };
    let push = BucketPush { context, source, options, to: &to, planner };
    // A push that is refused must write nothing, not even its journal. So it plans before it takes the lease, and again
    // once it holds it. The second plan reuses the comparisons, and reads only files that have changed.
    let mut comparisons = ComparisonCache::new();
    let journal = ConditionalWriter::new(context, &to).read(JOURNAL).await?;
    let inherited = journal.and_then(|found| Journal::parse(&found.bytes));
    let upload_plan = push.planner.plan(inherited.as_ref(), &mut comparisons).await?;
    if options.dry_run {
        let encoded = push.encode(None, &upload_plan).await?;
        return Ok(push.report(&upload_plan, upload_plan.uploads.iter().map(FileUpload::bytes_to_send), &encoded));
    }
    drop(upload_plan);
    let lease = Lease::take(context, &to).await?;
    let failure = tokio::select! {
        pushed = push.run(&lease, &mut comparisons) => match pushed {
            Ok(pushed) => return Ok(pushed),
            Err(failure) => failure,
        },
        error = lease.keep_renewing() => Failure::from(error),
    };
    // The clean-up is best effort: the next push does whatever is left.
    match tokio::time::timeout(context.options.stall_timeout, push.clean_up(&lease, &failure)).await {
        // If the lease turns out to be lost, the other push is the real cause of the failure.
        Ok(Err(lost)) if lost.kind() == ErrorKind::Conflict => Err(lost),
        _ => Err(failure.error),
    }
}

/// The state that stays the same throughout a push.
struct BucketPush<'a> {
    context: &'a Arc<Context>,
    source: &'a PushSource,
    options: &'a PushOptions,
    to: &'a Uploader,
    planner: Planner<'a>,
}

/// Notes `uploads` in `journal`, and if they have all their parts, the hashes of their files.
fn record_uploads(journal: &mut Journal, uploads: &[FileUpload<'_>], have_all_parts: bool) {
    for upload in uploads {
        let sha256 = have_all_parts.then(|| upload.file.sha256());
        journal.files.insert(upload.file.name().into(), StagedFile { upload: upload.multipart.clone(), sha256 });
    }
}

/// Why a push failed.
struct Failure {
    error: Error,
    /// Whether it failed while completing its uploads.
    is_in_completion: bool,
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        Self { error, is_in_completion: false }
    }
}

impl<'a> BucketPush<'a> {
    /// The result of `upload_plan`. `sent` has the number of bytes sent for each of its uploads.
    fn report(&self, upload_plan: &UploadPlan<'_>, sent: impl Iterator<Item = u64>, encoded: &Encoded) -> Pushed {
        let UploadPlan { plan, uploads, .. } = upload_plan;
        let names = uploads.iter().map(|upload| upload.file.name());
        let sent = names.zip(sent).chain(self.new_patch_only_files(plan).map(|name| (name, 0))).collect();
        self.source.report(plan, &sent, &encoded.sizes, self.options.dry_run)
    }

    /// The names of the files that the push brings, and writes only as patches or packs.
    fn new_patch_only_files(&self, plan: &PushPlan) -> impl Iterator<Item = &str> {
        self.source
            .names()
            .iter()
            .map(String::as_str)
            .filter(|name| plan.is_patch_only(name) && !plan.is_unchanged(name))
    }

    /// Writes the patches and packs, or without a `lease` only estimates them.
    async fn encode(&self, lease: Option<&Lease<'_>>, upload_plan: &UploadPlan<'_>) -> Result<Encoded> {
        let UploadPlan { plan, listing, hidden, .. } = upload_plan;
        let BucketPush { context, source, options, to, .. } = *self;
        // A dry run does not download a remote source to hash it.
        if lease.is_some() || source.remote().is_none() {
            let is_needed = lease.is_some() || options.pack || options.patch_only;
            FileToPublish::hash_in_phase(context, source.weights().filter(|_| is_needed).collect()).await?;
        }
        let base = self.planner.base.as_ref().map_or((to, listing), |(folder, listing)| (folder, listing));
        let writer = lease.map(|lease| HiddenWriter { context, lease });
        let originals = self.planner.originals.as_ref();
        EncodingPush { context, source, options, plan, to, listing, hidden, base, originals, writer }.run().await
    }

    /// Plans the push again under the lease, and carries it out.
    async fn run(&self, lease: &Lease<'_>, comparisons: &mut ComparisonCache) -> Result<Pushed, Failure> {
        self.abort_outdated(lease).await?;
        let mut upload_plan = self.planner.plan(lease.inherited.as_ref(), comparisons).await?;
        let expected =
            upload_plan.listing.manifest_etag.clone().map_or(ExpectedManifest::Absent, ExpectedManifest::Etag);
        lease.expect_manifest(expected).await;
        // A file that a killed push has put in place is known only by its SHA-256 so far.
        let unchanged = self.source.files.iter().filter(|file| upload_plan.plan.is_unchanged(file.name()));
        let is_written = |file: &&FileToPublish| upload_plan.uploads.iter().any(|it| it.file.name() == file.name());
        let unhashed = unchanged.filter(|file| !file.is_hashed() && !is_written(file)).collect();
        FileToPublish::hash_in_phase(self.context, unhashed).await?;
        let parts = self.stage(lease, &mut upload_plan).await?;
        let encoded = self.encode(Some(lease), &upload_plan).await?;
        self.begin_commit(lease, &upload_plan, &parts).await?;
        let completed = self.complete_all(lease, &upload_plan.uploads, &parts).await;
        let etags = completed.map_err(|error| Failure { error, is_in_completion: true })?;
        let manifest = self.publish(lease, &upload_plan, etags, &encoded).await?;
        if self.options.patch_only {
            let base =
                self.planner.base.as_ref().map_or(&upload_plan.listing, |(_, listing)| listing).manifest.as_ref();
            let files: Vec<_> = self.source.weights().filter(|file| manifest.is_patch_only(file.name())).collect();
            keep_in_cache(self.context, &files, (self.to.place(), &manifest), base).await;
        }
        let sent = parts.iter().map(|parts| parts.iter().map(|part| part.bytes_sent).sum());
        Ok(self.report(&upload_plan, sent, &encoded))
    }

    /// Aborts the killed push's finished uploads whose content differs from the source's. It may have asked the store
    /// to complete them, and that must not happen after this push has written its own files.
    async fn abort_outdated(&self, lease: &Lease<'_>) -> Result<()> {
        let finished: Vec<_> = lease.inherited.iter().flat_map(Journal::complete_uploads).collect();
        let names: BTreeSet<_> = finished.iter().map(|(upload, _)| upload.name.as_str()).collect();
        let files = &self.source.files;
        let unknown = files.iter().filter(|file| names.contains(file.name()) && file.known_sha256().is_none());
        let unknown = unknown.collect();
        FileToPublish::hash_in_phase(self.context, unknown).await?;
        let in_source: BTreeSet<_> = files.iter().map(|file| (file.name(), file.known_sha256())).collect();
        let outdated =
            finished.into_iter().filter(|(upload, sha256)| !in_source.contains(&(&upload.name, Some(*sha256))));
        let aborts = outdated.map(|(upload, _)| self.to.abort(&upload.name, &upload.id).err_into()).collect();
        all(aborts, REQUESTS_AT_ONCE).await.map(drop)
    }

    /// Fails if an object that parts were copied from, or were to be, has changed.
    /// Some stores ignore the condition of a copy.
    async fn check_copy_sources(uploads: &[FileUpload<'_>], parts: &[Vec<StoredPart>]) -> Result<()> {
        let mut used: Vec<_> = parts.iter().flatten().filter_map(|part| part.copied_from.as_deref()).collect();
        if !used.is_empty() {
            used.extend(uploads.iter().flat_map(FileUpload::planned_bases));
        }
        let mut objects = BTreeMap::new();
        for object in used {
            objects.insert(object.folder.place().join(&object.info.name).to_string(), object);
        }
        let check = async |(label, object): (String, &StoredObject)| {
            let now = object.folder.place().stat_known(&object.info.name).await?;
            if etag_of(&now) == etag_of(&object.info) { Ok(()) } else { Err(Error::changed(&label)) }
        };
        all(objects.into_iter().map(check).collect(), REQUESTS_AT_ONCE).await.map(drop)
    }

    /// Begins the uploads, and stores all their parts. Returns each upload's parts.
    async fn stage(&self, lease: &Lease<'_>, upload_plan: &mut UploadPlan<'a>) -> Result<Vec<Vec<StoredPart>>> {
        if !upload_plan.touches_files() {
            return Ok(Vec::new());
        }
        let UploadPlan { plan, uploads, known_objects, .. } = upload_plan;
        lease.test_conditions().await?;
        // Name the files in the journal before their uploads begin, so that no upload is ever left without a trace.
        let announce = |journal: &mut Journal| {
            for upload in &*uploads {
                journal.files.entry(upload.file.name().into()).or_default();
            }
            journal.placed = plan.placed().map(|(name, etag)| (name.clone(), [etag.clone()].into())).collect();
        };
        lease.update(announce).await?;
        // After a failure, the clean-up lists the uploads. It would miss one that the store has yet to begin.
        let begins = uploads.iter_mut().map(|upload| self.begin(lease, upload)).collect();
        all_without_cancelling(begins, REQUESTS_AT_ONCE).await?;
        lease.update(|journal| record_uploads(journal, uploads, false)).await?;

        // A remote file is hashed by the read that sends it.
        let local_files = if self.source.remote().is_none() { &self.source.files[..] } else { &[] };
        let hashing = FileToPublish::hash_all(self.context, local_files, false);
        store_parts(self.context, self.to, uploads, known_objects, hashing).await
    }

    /// Checks that nothing has changed at the source or in the store while the `parts` were sent. Then marks the
    /// journal as committing, unless there is no file to write or delete.
    async fn begin_commit(
        &self,
        lease: &Lease<'_>,
        upload_plan: &UploadPlan<'_>,
        parts: &[Vec<StoredPart>],
    ) -> Result<()> {
        let UploadPlan { plan, uploads, .. } = upload_plan;
        uploads.iter().zip(parts).try_for_each(|(upload, parts)| upload.check(parts))?;
        self.source.check_unchanged().await?;
        if !upload_plan.touches_files() {
            return Ok(());
        }
        Self::check_copy_sources(uploads, parts).await?;
        self.planner.check_undisturbed(lease.inherited.as_ref(), plan).await?;
        let commit = |journal: &mut Journal| {
            record_uploads(journal, uploads, true);
            journal.begin_commit(plan.obsolete());
        };
        lease.update(commit).await
    }

    /// Begins the multipart upload of a file, or resumes a killed push's if the store still has it.
    async fn begin(&self, lease: &Lease<'_>, upload: &mut FileUpload<'_>) -> Result<()> {
        let name = upload.file.name();
        let earlier = lease.inherited.as_ref().and_then(|journal| journal.files.get(name)?.upload.clone());
        if let Some(earlier) = earlier
            && let Some(parts) = self.to.parts(&earlier).await?
        {
            upload.multipart = Some(earlier);
            upload.inherited_parts = parts;
        } else {
            upload.multipart = Some(self.to.begin(name).await?);
        }
        Ok(())
    }

    /// Completes the uploads, and returns their ETags. The indexes are completed only after all other files.
    async fn complete_all(
        &self,
        lease: &Lease<'_>,
        uploads: &[FileUpload<'_>],
        parts: &[Vec<StoredPart>],
    ) -> Result<Vec<String>> {
        let index_count = uploads.iter().rev().take_while(|upload| layout::is_any_index(upload.file.name())).count();
        let first_index = uploads.len() - index_count;
        let mut etags = Vec::new();
        for group in [0..first_index, first_index..uploads.len()] {
            let requests: Vec<_> = group.map(|at| self.complete(lease, &uploads[at], &parts[at])).collect();
            // Wait for every request even if one fails, so that the clean-up can ask the store what was completed.
            let results: Vec<_> = futures_util::stream::iter(requests).buffered(REQUESTS_AT_ONCE).collect().await;
            for etag in results {
                etags.push(etag?);
            }
        }
        Ok(etags)
    }

    /// Completes one upload, which makes its file visible. Returns the file's ETag.
    async fn complete(&self, lease: &Lease<'_>, upload: &FileUpload<'_>, parts: &[StoredPart]) -> Result<String> {
        lease.renew_if_due().await?;
        let parts: Vec<Part> = parts.iter().map(|stored| stored.part.clone()).collect();
        let refusal = match self.to.complete(upload.multipart(), &parts).await.map_err(Error::from) {
            Err(error) if lease.inherited.is_some() && error.kind() == ErrorKind::Unsupported => error,
            other => return other,
        };
        // A part that the killed push was still sending may have overwritten one of this push's.
        let parts = resend_lost_parts(self.context, self.to, upload, parts).await?.ok_or(refusal)?;
        Ok(self.to.complete(upload.multipart(), &parts).await?)
    }

    /// Writes the manifest, deletes the superseded files, and ends the lease. `etags` are those of the completed
    /// uploads. Returns the manifest.
    async fn publish(
        &self,
        lease: &Lease<'_>,
        upload_plan: &UploadPlan<'_>,
        etags: Vec<String>,
        encoded: &Encoded,
    ) -> Result<Manifest> {
        let UploadPlan { plan, listing, hidden, uploads, .. } = upload_plan;
        let old = plan.destination.manifest.as_ref();
        let uploaded = uploads.iter().map(|upload| upload.file.name()).zip(etags.into_iter().map(Some));
        let written = uploaded.chain(self.new_patch_only_files(plan).map(|name| (name, None))).collect();
        let entries = FileToPublish::manifest_entries(&self.source.files);
        let mut manifest = plan.manifest(&entries, Some(self.to.place().to_string()), &written);
        self.source.note_provenance(&mut manifest, old);
        let only = manifest.files.keys().filter(|name| plan.is_patch_only(name)).cloned().collect();
        manifest.set_encodings(list::for_manifest(&encoded.pool, &manifest.files, only));
        let is_new = old != Some(&manifest);
        if is_new {
            self.replace_manifest(lease, &manifest, listing.manifest_etag.clone()).await?;
        }
        all(plan.obsolete().iter().map(|(name, etag)| self.delete(lease, name, etag)).collect(), REQUESTS_AT_ONCE)
            .await?;
        // Unless the manifest has been replaced, that of a killed push may still arrive, and need that push's objects.
        if is_new || lease.inherited.is_none() {
            self.delete_hidden(lease, hidden.obsolete(old, &manifest)).await;
        }
        // A request that was retried may have begun a second upload, which would otherwise be left in the bucket.
        if lease.inherited.is_some() || self.context.stats().retries > 0 {
            self.abort_all(lease).await?;
        }
        lease.end().await?;
        Ok(manifest)
    }

    /// Deletes the objects at `paths` in the hidden folder. If that fails, the next push tries again.
    async fn delete_hidden(&self, lease: &Lease<'_>, paths: Vec<String>) {
        let delete = async |path: &String| {
            lease.renew_if_due().await?;
            Ok(self.to.delete(path).await?)
        };
        if let Err(error) = all(paths.iter().map(delete).collect(), REQUESTS_AT_ONCE).await {
            self.context.reporter.warn("hidden", format!("patches or packs that nothing needs are left: {error}"));
        }
    }

    /// Writes `manifest` over the one with `old_etag`. Fails if another live push has written one meanwhile.
    async fn replace_manifest(&self, lease: &Lease<'_>, manifest: &Manifest, old_etag: Option<String>) -> Result<()> {
        let bytes = manifest.to_checked_bytes()?;
        lease.renew_if_due().await?;
        lease.expect_manifest(ExpectedManifest::Unknown).await;
        if lease.writer.replace(MANIFEST, &bytes, old_etag, |_| false).await?.is_some() {
            return Ok(());
        }
        // The manifest has changed. If it is the killed push's, whose request arrived late, it may be overwritten.
        let now = BucketListing::read(self.context, self.to, &BTreeSet::new()).await?;
        lease.renew().await?;
        if let (Some(journal), Some(found)) = (&lease.inherited, &now.manifest)
            && is_manifest_of(journal, found)
            && lease.writer.replace(MANIFEST, &bytes, now.manifest_etag, |_| false).await?.is_some()
        {
            return Ok(());
        }
        Err(another_push_is_writing(self.to.place()))
    }

    /// Deletes the file `name`, unless someone has replaced the version `etag`. Some stores ignore the condition of a
    /// delete, so this checks the version first.
    async fn delete(&self, lease: &Lease<'_>, name: &str, etag: &str) -> Result<()> {
        let (folder, file) = name.split_at(layout::parent(name).len());
        let is_replaced = async || {
            let found = self.to.place().join(folder).look_up(file).await?;
            Ok::<_, Error>(found.unwrap_or_default().files.iter().any(|info| version_of(info) != etag))
        };
        if !is_replaced().await? {
            lease.renew_if_due().await?;
            if self.to.delete_if(name, etag).await? {
                return Ok(());
            }
            // Either the condition did not hold, or the store does not support one.
            if !is_replaced().await? {
                return Ok(self.to.delete(name).await?);
            }
        }
        let label = self.to.place().join(name).to_string();
        self.context.reporter.warn(&label, format!("`{label}` was not deleted, since someone has just replaced it"));
        Ok(())
    }

    /// Aborts every upload to a file that the journal names.
    async fn abort_all(&self, lease: &Lease<'_>) -> Result<()> {
        let abort = async |(name, staged): (&String, &StagedFile)| {
            let mut ids: BTreeSet<_> = self.to.unfinished(name).await?.into_iter().collect();
            ids.extend(staged.upload.iter().map(|upload| upload.id.clone()));
            for id in ids {
                lease.renew_if_due().await?;
                match self.to.abort(name, &id).await.map_err(Error::from) {
                    Err(error) if error.kind() == ErrorKind::AccessDenied => {
                        let message = format!("unfinished uploads may be left in the bucket: {error}");
                        self.context.reporter.warn("abort", message);
                    }
                    other => other?,
                }
            }
            Ok(())
        };
        all(lease.journal().await.files.iter().map(abort).collect(), REQUESTS_AT_ONCE).await.map(drop)
    }

    /// Cleans up after a failure. After an outage, it leaves the uploads for the next push to resume. Otherwise it
    /// aborts them, and removes the journal unless the folder may hold files of two versions.
    async fn clean_up(&self, lease: &Lease<'_>, failure: &Failure) -> Result<()> {
        lease.renew().await?;
        let is_outage = matches!(failure.error.kind(), ErrorKind::Unreachable | ErrorKind::Throttled);
        if is_outage && !failure.is_in_completion {
            return lease.hand_over().await;
        }
        self.abort_all(lease).await?;
        let journal = lease.journal().await;
        let results = journal.complete_uploads().map(async |(upload, _)| Ok(self.to.result_of(upload).await?));
        let etags = all(results.collect(), REQUESTS_AT_ONCE).await?;
        let was_mixed = lease.inherited.as_ref().is_some_and(|inherited| inherited.state == PushState::Committing);
        // Once the journal is committing, the folder is known to be untouched only if the store refused every
        // completion.
        let were_all_refused = failure.is_in_completion && !is_outage && etags.iter().all(Option::is_none);
        let is_mixed = journal.state == PushState::Committing && !were_all_refused;
        if was_mixed || is_mixed { lease.hand_over().await } else { lease.end().await }
    }
}

/// Whether `manifest` is the one that the push with `journal` was about to write.
fn is_manifest_of(journal: &Journal, manifest: &Manifest) -> bool {
    let listed_hash = |name| manifest.files.get(name).map(|sums| sums.sha256);
    journal.state == PushState::Committing
        && journal.files.iter().all(|(name, staged)| staged.sha256 == listed_hash(name))
}
