//! A push to a bucket. Each file is a multipart upload, which no reader sees until it is completed.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use futures_util::{StreamExt, TryFutureExt};
use mega_remote::{ObjectInfo, Uploader};

use super::changes::{Changes, Versions};
use super::contents::{Comparisons, Contents, Existing, Trace, names_that_matter};
use super::lease::Lease;
use super::outgoing::Outgoing;
use super::plan::{Stock, parts};
use super::source::SourceFolder;
use super::survey::{AT_ONCE, Survey, etag_of, list, survey, survey_base};
use super::swap::Swapper;
use super::upload::{Filled, Job, fill, mend};
use super::{PushOptions, PushedFile, conflict};
use crate::base::runtime::all;
use crate::context::Context;
use crate::format::layout;
use crate::format::manifest::{JOURNAL, Journal, MANIFEST, Manifest, Sha, Staged, State};
use crate::model::Place;
use crate::transfer::SourceFile;
use crate::{Error, ErrorKind, Result};

/// What has to be done.
struct Work<'a> {
    changes: Changes<'a>,
    /// The ETag of the manifest that is there.
    manifest_etag: Option<String>,
    jobs: Vec<Job<'a>>,
}

struct Push<'a> {
    context: &'a Arc<Context>,
    source: &'a SourceFolder,
    options: &'a PushOptions,
    to: &'a Uploader,
    base: Option<(Uploader, Survey)>,
}

pub(super) async fn push(
    context: &Arc<Context>,
    source: &SourceFolder,
    to: Uploader,
    base: Option<Place>,
    options: &PushOptions,
) -> Result<Vec<PushedFile>> {
    let base = if let Some(base) = base { Some(survey_base(context, base).await?) } else { None };
    let push = Push { context, source, options, to: &to, base };
    // A push that is refused must write nothing, not even its journal. So it plans before it takes the lease, and again
    // once it has it. The second time, no file is read that has not changed.
    let mut seen = Comparisons::new();
    let left = Swapper::new(context, &to).read(JOURNAL).await?.and_then(|found| Journal::parse(&found.bytes));
    let work = push.plan(left.as_ref(), &mut seen).await?;
    if options.dry_run {
        return Ok(work.report(work.jobs.iter().map(Job::to_send)));
    }
    drop(work);
    let lease = Lease::take(context, &to).await?;
    let failure = tokio::select! {
        pushed = push.run(&lease, &mut seen) => match pushed {
            Ok(pushed) => return Ok(pushed),
            Err(failure) => failure,
        },
        error = lease.keep() => (error, false),
    };
    // What cannot be done now is done by the next push.
    match tokio::time::timeout(context.options.stall_timeout, push.withdraw(&lease, &failure)).await {
        // Then the failure was the other push's doing.
        Ok(Err(lost)) if lost.kind() == ErrorKind::Conflict => Err(lost),
        _ => Err(failure.0),
    }
}

fn version_of(info: &ObjectInfo) -> String {
    etag_of(info).unwrap_or_default()
}

impl Work<'_> {
    /// `sent` has the bytes that are sent for each job.
    fn report(&self, sent: impl Iterator<Item = u64>) -> Vec<PushedFile> {
        self.changes.report(&self.jobs.iter().map(|job| job.own.name()).zip(sent).collect())
    }
}

impl<'a> Push<'a> {
    /// The uploads of the journal `left` that have been completed: each file's hash and ETag.
    async fn completed(&self, left: Option<&Journal>) -> Result<BTreeMap<String, (Sha, String)>> {
        let results = left.into_iter().flat_map(Journal::filled).map(async |(upload, sha256)| {
            Ok(self.to.result_of(upload).await?.map(|etag| (upload.name.clone(), (sha256, etag))))
        });
        Ok(all(results.collect(), AT_ONCE).await?.into_iter().flatten().collect())
    }

    /// What `here` holds, as far as ETags tell.
    async fn contents(&self, here: &Survey, left: Option<&Journal>) -> Result<Contents> {
        let completed = self.completed(left).await?;
        let manifest_time = here.objects.iter().find(|info| info.name == MANIFEST).and_then(|info| info.modified);
        let mut files = BTreeMap::new();
        for info in &here.objects {
            let (name, version) = (&info.name, version_of(info));
            let upload = completed.get(name).filter(|(_, etag)| *etag == version);
            let trace = match left {
                Some(_) if upload.is_some() => Trace::Placed,
                Some(left) => Trace::of(left, name, &version, info.modified <= manifest_time),
                None => Trace::None,
            };
            let sha256 = upload.map(|(hash, _)| *hash).or(here.known.get(name).map(|(_, sums)| sums.sha256));
            let file = SourceFile::at_source(self.context, self.to.place(), info.clone()).ok();
            files.insert(name.clone(), Existing { version, file, sha256, trace, is_off_limits: false });
        }
        let label = self.to.place().to_string();
        Ok(Contents { label, manifest: here.manifest.clone(), files, indexes: BTreeMap::new() })
    }

    /// `left` is the journal of a push that did not end.
    async fn plan(&self, left: Option<&Journal>, seen: &mut Comparisons) -> Result<Work<'a>> {
        let here = survey(self.context, self.to, &names_that_matter(self.source, None, left)).await?;
        let mut there = self.contents(&here, left).await?;
        there.identify(self.context, self.source, seen).await?;
        let changes = Changes::decide(self.context, self.source, there, self.options)?;

        let folders = [(self.to, &here)].into_iter().chain(self.base.iter().map(|(folder, found)| (folder, found)));
        let (mut stock, mut objects) = (Stock::default(), Vec::new());
        for (folder, (info, sums)) in
            folders.flat_map(|(folder, found)| found.known.values().map(move |known| (folder, known)))
        {
            stock.add(sums);
            objects.push(Arc::new((folder.clone(), info.clone())));
        }
        // With nothing to copy from, the files can be hashed while they are sent.
        if !objects.is_empty() {
            Outgoing::hash_in_phase(self.context, &self.source.files).await?;
        }
        let mut jobs = Vec::new();
        for own in &self.source.files {
            // Where that push's upload cannot be aborted, only writing the file stops it from landing later.
            let pending = left.filter(|_| !self.to.can_abort()).and_then(|left| left.files.get(own.name())?.sha256);
            if changes.there.has_identical(own) && pending.is_none_or(|hash| hash == own.described().sums.sha256) {
                continue;
            }
            let found = match objects.is_empty() {
                true => vec![None; parts(own.file.size).len()],
                false => stock.find(&own.described().sums),
            };
            let origins = found.into_iter().map(|found| found.map(|(object, range)| (objects[object].clone(), range)));
            jobs.push(Job { own, origins: origins.collect(), upload: None, left: Vec::new() });
        }
        Ok(Work { changes, manifest_etag: here.etag, jobs })
    }

    /// Fails if someone else has written to the folder since `changes` were decided.
    async fn check_undisturbed(&self, left: Option<&Journal>, changes: &Changes<'_>) -> Result<()> {
        let names = names_that_matter(self.source, changes.there.manifest.as_ref(), left);
        let objects = list(self.to, &names).await?;
        let mut now: Versions = objects.iter().map(|info| (info.name.clone(), version_of(info))).collect();
        // The push that this one took over from may have had a completion under way. Such a file is written again.
        for (name, (_, etag)) in self.completed(left).await? {
            let is_identical =
                self.source.files.iter().any(|own| own.name() == name && changes.there.has_identical(own));
            if self.source.has(&name) && !is_identical && now.get(&name) == Some(&etag) {
                now.remove(&name);
            }
        }
        changes.check_still_holds(&now)
    }

    /// The failure comes with whether the store has refused to complete an upload.
    async fn run(&self, lease: &Lease<'_>, seen: &mut Comparisons) -> Result<Vec<PushedFile>, (Error, bool)> {
        let early = |error| (error, false);
        self.abort_outdated(lease).await.map_err(early)?;
        let mut work = self.plan(lease.inherited.as_ref(), seen).await.map_err(early)?;
        lease.expect_manifest(Some(work.manifest_etag.clone())).await;
        let filled = self.stage(lease, &mut work).await.map_err(early)?;
        let etags = self.complete(lease, &work.jobs, &filled).await.map_err(|error| (error, true))?;
        self.publish(lease, &work, etags).await.map_err(early)?;
        Ok(work.report(filled.iter().map(|parts| parts.iter().map(|part| part.sent).sum())))
    }

    /// An earlier push may have asked for a completion that has yet to land. It must not, if it is of other content.
    async fn abort_outdated(&self, lease: &Lease<'_>) -> Result<()> {
        let full: Vec<_> = lease.inherited.iter().flat_map(Journal::filled).collect();
        if full.is_empty() {
            return Ok(());
        }
        Outgoing::hash_in_phase(self.context, &self.source.files).await?;
        let ours: BTreeSet<_> = self.source.files.iter().map(|own| (own.name(), own.described().sums.sha256)).collect();
        let outdated = full.into_iter().filter(|(upload, sha256)| !ours.contains(&(&upload.name, *sha256)));
        all(outdated.map(|(upload, _)| self.to.abort(&upload.name, &upload.id).err_into()).collect(), AT_ONCE)
            .await
            .map(drop)
    }

    /// Some stores copy a part whatever has become of its source.
    async fn check_origins(jobs: &[Job<'_>]) -> Result<()> {
        let origins = jobs.iter().flat_map(|job| job.origins.iter().flatten()).map(|(object, _)| &**object);
        let distinct: BTreeMap<_, _> =
            origins.map(|object| (object.0.place().join(&object.1.name).to_string(), object)).collect();
        let check = async |(label, (folder, then)): (String, &(Uploader, ObjectInfo))| {
            if etag_of(&folder.place().stat(&then.name).await?) == etag_of(then) {
                Ok(())
            } else {
                Err(Error::changed(&label))
            }
        };
        all(distinct.into_iter().map(check).collect(), AT_ONCE).await.map(drop)
    }

    /// Ends with the journal committing, if there is anything to commit.
    async fn stage(&self, lease: &Lease<'_>, work: &mut Work<'a>) -> Result<Vec<Vec<Filled>>> {
        let Work { changes, jobs, .. } = work;
        if jobs.is_empty() && changes.deleted.is_empty() {
            return Ok(Vec::new());
        }
        lease.test_conditions().await?;
        let announce = |journal: &mut Journal| {
            for job in &*jobs {
                journal.files.entry(job.own.name().into()).or_default();
            }
            journal.placed = changes.placed().map(|(name, etag)| (name.clone(), [etag.clone()].into())).collect();
        };
        lease.update(announce).await?;
        all(jobs.iter_mut().map(|job| self.begin(lease, job)).collect(), AT_ONCE).await?;
        let record = |journal: &mut Journal, is_filled: bool| {
            for job in &*jobs {
                let sha256 = is_filled.then(|| job.own.described().sums.sha256);
                journal.files.insert(job.own.name().into(), Staged { upload: job.upload.clone(), sha256 });
            }
        };
        lease.update(|journal| record(journal, false)).await?;

        let files = &self.source.files;
        let filled = fill(self.context, self.to, jobs, Outgoing::hash_all(self.context, files, false)).await?;
        jobs.iter().zip(&filled).try_for_each(|(job, filled)| job.check(filled))?;
        files.iter().try_for_each(|own| own.file.check_unmoved())?;
        if filled.iter().flatten().any(Filled::is_copy) {
            Self::check_origins(jobs).await?;
        }
        self.check_undisturbed(lease.inherited.as_ref(), changes).await?;
        let commit = |journal: &mut Journal| {
            record(journal, true);
            journal.begin_commit(changes.deleted.clone());
        };
        lease.update(commit).await.map(|()| filled)
    }

    /// Goes on with the upload that an earlier push began, if it is still there.
    async fn begin(&self, lease: &Lease<'_>, job: &mut Job<'_>) -> Result<()> {
        let earlier = lease.inherited.as_ref().and_then(|left| left.files.get(job.own.name())?.upload.clone());
        let left = if let Some(upload) = &earlier { self.to.parts(upload).await? } else { None };
        job.upload = Some(if let Some(upload) = earlier.filter(|_| left.is_some()) {
            upload
        } else {
            self.to.begin(job.own.name()).await?
        });
        job.left = left.unwrap_or_default();
        Ok(())
    }

    /// Returns the jobs' ETags. The indexes wait for all the rest.
    async fn complete(&self, lease: &Lease<'_>, jobs: &[Job<'_>], filled: &[Vec<Filled>]) -> Result<Vec<String>> {
        let (mut etags, all): (_, Vec<_>) = (Vec::new(), jobs.iter().zip(filled).collect());
        for group in all.chunk_by(|a, b| layout::is_any_index(a.0.own.name()) == layout::is_any_index(b.0.own.name())) {
            let complete = async |(job, filled): &(&Job<'_>, &Vec<Filled>)| {
                lease.confirm().await?;
                let parts: Vec<_> = filled.iter().map(|filled| filled.part.clone()).collect();
                let refusal = match self.to.complete(job.upload(), &parts).await.map_err(Error::from) {
                    Err(error) if lease.inherited.is_some() && error.kind() == ErrorKind::Unsupported => error,
                    other => return other,
                };
                // A part that the last push had under way may have landed on top of ours.
                let parts = mend(self.context, self.to, job, parts).await?.ok_or(refusal)?;
                Ok(self.to.complete(job.upload(), &parts).await?)
            };
            // None is dropped in flight, so that after a failure the store can say what has been completed.
            let results = futures_util::stream::iter(group.iter().map(complete).collect::<Vec<_>>()).buffered(AT_ONCE);
            etags.extend(results.collect::<Vec<_>>().await.into_iter().collect::<Result<Vec<_>>>()?);
        }
        Ok(etags)
    }

    async fn publish(&self, lease: &Lease<'_>, work: &Work<'_>, etags: Vec<String>) -> Result<()> {
        let written = work.jobs.iter().map(|job| job.own.name()).zip(etags.into_iter().map(Some)).collect();
        let manifest = work.changes.manifest(Some(self.to.place().to_string()), &written);
        if work.changes.there.manifest.as_ref() != Some(&manifest) {
            let bytes = manifest.to_checked_bytes()?;
            lease.confirm().await?;
            lease.expect_manifest(None).await;
            if lease.swapper.swap(MANIFEST, &bytes, work.manifest_etag.clone(), |_| false).await?.is_none() {
                // The push that this one took over from may have had its own manifest under way.
                let now = survey(self.context, self.to, &BTreeSet::new()).await?;
                lease.update(|_| {}).await?;
                let is_theirs = |(left, other): (&Journal, &Manifest)| {
                    let hash = |name| other.files.get(name).map(|sums| sums.sha256);
                    left.state == State::Committing
                        && left.files.iter().all(|(name, staged)| staged.sha256 == hash(name))
                };
                if !lease.inherited.as_ref().zip(now.manifest.as_ref()).is_some_and(is_theirs)
                    || lease.swapper.swap(MANIFEST, &bytes, now.etag, |_| false).await?.is_none()
                {
                    return Err(conflict(self.to.place()));
                }
            }
        }
        all(work.changes.deleted.iter().map(|(name, etag)| self.delete(lease, name, etag)).collect(), AT_ONCE).await?;
        // A request that was repeated may have begun two uploads.
        if lease.inherited.is_some() || self.context.stats().retries > 0 {
            self.abort_all(lease).await?;
        }
        lease.end().await
    }

    /// Deletes the file `name`, unless someone has replaced it. Not every store heeds a condition, so it looks first.
    async fn delete(&self, lease: &Lease<'_>, name: &str, etag: &str) -> Result<()> {
        let (folder, file) = name.split_at(layout::parent(name).len());
        let is_replaced = async || {
            let found = self.to.place().join(folder).look_up(file).await?;
            Ok::<_, Error>(found.unwrap_or_default().files.iter().any(|info| version_of(info) != etag))
        };
        if !is_replaced().await? {
            lease.confirm().await?;
            if self.to.delete_if(name, etag).await? {
                return Ok(());
            }
            // The condition has failed, or the store does not take one.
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
        let abort = async |(name, staged): (&String, &Staged)| {
            let mut ids: BTreeSet<_> = self.to.unfinished(name).await?.into_iter().collect();
            ids.extend(staged.upload.iter().map(|upload| upload.id.clone()));
            for id in ids {
                lease.confirm().await?;
                match self.to.abort(name, &id).await.map_err(Error::from) {
                    Err(error) if error.kind() == ErrorKind::AccessDenied => {
                        self.context
                            .reporter
                            .warn("abort", format!("unfinished uploads may be left in the bucket: {error}"));
                    }
                    other => other?,
                }
            }
            Ok(())
        };
        all(lease.journal().await.files.iter().map(abort).collect(), AT_ONCE).await.map(drop)
    }

    /// After an outage, leaves the uploads to the next push. Otherwise aborts them, and removes the journal unless the
    /// folder may hold files of two versions.
    async fn withdraw(&self, lease: &Lease<'_>, (error, in_completion): &(Error, bool)) -> Result<()> {
        lease.update(|_| {}).await?;
        let is_outage = matches!(error.kind(), ErrorKind::Unreachable | ErrorKind::Throttled);
        if is_outage && !in_completion {
            return lease.hand_over().await;
        }
        self.abort_all(lease).await?;
        let journal = lease.journal().await;
        let results = journal.filled().map(async |(upload, _)| Ok(self.to.result_of(upload).await?));
        let placed = all(results.collect(), AT_ONCE).await?;
        let was_mixed = lease.inherited.as_ref().is_some_and(|left| left.state == State::Committing);
        let is_mixed =
            journal.state == State::Committing && (!in_completion || is_outage || placed.iter().any(Option::is_some));
        if was_mixed || is_mixed { lease.hand_over().await } else { lease.end().await }
    }
}
