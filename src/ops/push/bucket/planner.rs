//! Looks at a bucket and decides what a push has to upload. Nothing here writes.

use std::collections::BTreeMap;
use std::sync::Arc;

use mega_remote::{ObjectInfo, Uploader};

use super::copies::{KnownObjects, copy_rest_from_original};
use super::encodings::HiddenState;
use super::listing::{BucketListing, REQUESTS_AT_ONCE, list_objects};
use super::upload::FileUpload;
use crate::base::runtime::all;
use crate::context::Context;
use crate::file::SourceFile;
use crate::format::manifest::{Journal, MANIFEST, Manifest, Sha};
use crate::ops::push::file_to_publish::{FileToPublish, etag_of};
use crate::ops::push::identify::{ComparisonCache, OpenFiles, identify, relevant_names};
use crate::ops::push::options::PushOptions;
use crate::ops::push::plan::{DestinationState, ExistingFile, JournalStatus, PushPlan, Versions};
use crate::ops::push::source::PushSource;
use crate::{Error, ErrorKind, Result};

pub(super) struct Planner<'a> {
    pub context: &'a Arc<Context>,
    pub source: &'a PushSource,
    pub options: &'a PushOptions,
    pub to: &'a Uploader,
    /// The folder of `--base`, and what it holds.
    pub base: Option<(Uploader, BucketListing)>,
    /// The source's folder, if the store can copy from there.
    pub originals: Option<Uploader>,
}

/// A [`PushPlan`], and the uploads that carry it out.
pub(super) struct UploadPlan<'a> {
    pub plan: PushPlan,
    /// What the destination holds.
    pub listing: BucketListing,
    pub hidden: HiddenState,
    pub uploads: Vec<FileUpload<'a>>,
    pub known_objects: KnownObjects,
}

impl UploadPlan<'_> {
    /// Whether it writes or deletes any object outside the hidden folder, apart from the manifest.
    pub fn touches_files(&self) -> bool {
        !self.uploads.is_empty() || !self.plan.obsolete().is_empty()
    }
}

/// An upload of a killed push that the store has completed.
struct CompletedUpload {
    sha256: Sha,
    etag: String,
}

pub(super) fn version_of(info: &ObjectInfo) -> String {
    etag_of(info).unwrap_or_default()
}

impl<'a> Planner<'a> {
    /// Asks the store which of the uploads in the `inherited` journal were completed. The result is by file name.
    async fn completed_uploads(&self, inherited: Option<&Journal>) -> Result<BTreeMap<String, CompletedUpload>> {
        let results = inherited.into_iter().flat_map(Journal::complete_uploads).map(async |(upload, sha256)| {
            Ok(self.to.result_of(upload).await?.map(|etag| (upload.name.clone(), CompletedUpload { sha256, etag })))
        });
        Ok(all(results.collect(), REQUESTS_AT_ONCE).await?.into_iter().flatten().collect())
    }

    /// The destination's state as far as ETags tell it, and its files, ready to be read.
    async fn read_state(
        &self,
        listing: &BucketListing,
        inherited: Option<&Journal>,
    ) -> Result<(DestinationState, OpenFiles)> {
        let completed = self.completed_uploads(inherited).await?;
        let manifest_time = listing.objects.iter().find(|info| info.name == MANIFEST).and_then(|info| info.modified);
        let mut files = BTreeMap::new();
        let mut open_files = OpenFiles::new();
        for info in &listing.objects {
            let name = &info.name;
            let version = version_of(info);
            let upload = completed.get(name).filter(|upload| upload.etag == version);
            let journal_status = match inherited {
                Some(_) if upload.is_some() => JournalStatus::Placed,
                Some(journal) => JournalStatus::of(journal, name, &version, info.modified <= manifest_time),
                None => JournalStatus::Unmentioned,
            };
            let in_manifest = listing.known.get(name).map(|(_, sums)| sums.sha256);
            let sha256 = upload.map(|upload| upload.sha256).or(in_manifest);
            if let Ok(file) = SourceFile::direct(self.context, self.to.place(), info.clone()) {
                open_files.insert(name.clone(), file);
            }
            let is_protected = self.source.remote().is_some_and(|remote| remote.contains(name));
            files.insert(
                name.clone(),
                ExistingFile { version, sha256, journal_status, is_protected, is_patch_only: false },
            );
        }
        for (name, sums) in listing.manifest.iter().flat_map(Manifest::patch_only_files) {
            // An object of this name is no part of the model. It matters only if the push is going to write there.
            let object = files.get(name);
            if object.is_some() && self.source.has(name) {
                continue;
            }
            let leftover =
                object.filter(|it| matches!(it.journal_status, JournalStatus::Placed | JournalStatus::Stale));
            let existing = ExistingFile {
                version: leftover.map(|it| it.version.clone()).unwrap_or_default(),
                sha256: Some(sums.sha256),
                journal_status: JournalStatus::Unmentioned,
                is_protected: false,
                is_patch_only: true,
            };
            files.insert(name.clone(), existing);
            open_files.remove(name);
        }
        let label = self.to.place().to_string();
        let state = DestinationState { label, manifest: listing.manifest.clone(), files, indexes: BTreeMap::new() };
        Ok((state, open_files))
    }

    /// Looks at the destination and decides what to do, without writing. `inherited` is the journal of a killed push.
    pub async fn plan(&self, inherited: Option<&Journal>, comparisons: &mut ComparisonCache) -> Result<UploadPlan<'a>> {
        let names = relevant_names(self.source, None, inherited);
        let (listing, hidden) = tokio::try_join!(
            BucketListing::read(self.context, self.to, &names),
            HiddenState::read(self.context, self.to.place())
        )?;
        let (mut state, open_files) = self.read_state(&listing, inherited).await?;
        identify(self.context, self.source, &mut state, &open_files, comparisons).await?;
        let plan = PushPlan::new(self.source.summary(), state, self.options)?;
        if listing.manifest.is_none()
            && listing.manifest_etag.is_some()
            && hidden.has_encodings()
            && !self.options.force
        {
            let message = format!(
                "the manifest of `{}` is damaged, and the push would delete the patches and packs that it lists",
                self.to.place()
            );
            return Err(Error::new(ErrorKind::Conflict, message, "restore the manifest, or use --force"));
        }
        let breakage = hidden.dependents.hazard(self.to.place(), &plan.doomed());
        if let Some(message) = breakage.as_ref().filter(|_| !self.options.force) {
            let hint = "push to another folder; or first delete that version, or push it in full; or use --force";
            return Err(Error::new(ErrorKind::Conflict, message, hint));
        }
        for warning in plan.warnings.iter().chain(&breakage) {
            self.context.reporter.warn(warning, warning);
        }

        let mut known_objects = KnownObjects::default();
        known_objects.add(self.to, &listing);
        if let Some((base, base_listing)) = &self.base {
            known_objects.add(base, base_listing);
        }
        // With nothing to copy from, local files can be hashed while they are sent. Remote ones always are.
        if !known_objects.is_empty() && self.source.remote().is_none() {
            FileToPublish::hash_in_phase(self.context, self.source.files.iter().collect()).await?;
        }
        let mut uploads = Vec::new();
        for file in &self.source.files {
            // If the store cannot abort a killed push's upload of other content, that upload may still be completed.
            // The only way to prevent it is to write the file, even though it is unchanged.
            let pending_hash = match inherited {
                Some(journal) if !self.to.can_abort() => {
                    journal.files.get(file.name()).and_then(|staged| staged.sha256)
                }
                _ => None,
            };
            let is_safe =
                plan.is_in_place(file.name()) && pending_hash.is_none_or(|hash| Some(hash) == file.known_sha256());
            if is_safe || plan.is_patch_only(file.name()) {
                continue;
            }
            let mut sources = known_objects.find_all(file);
            let copies_original =
                self.originals.as_ref().is_some_and(|folder| copy_rest_from_original(&mut sources, file, folder));
            uploads.push(FileUpload::new(file, sources, copies_original));
        }
        Ok(UploadPlan { plan, listing, hidden, uploads, known_objects })
    }

    /// Fails if someone else has written to the folder since `plan` was made.
    pub async fn check_undisturbed(&self, inherited: Option<&Journal>, plan: &PushPlan) -> Result<()> {
        let names = relevant_names(self.source, plan.destination.manifest.as_ref(), inherited);
        let objects = list_objects(self.to, &names).await?;
        let mut now: Versions = objects.iter().map(|info| (info.name.clone(), version_of(info))).collect();
        // One of the killed push's uploads may have been completed since. That does no harm if this push writes the
        // file.
        for (name, upload) in self.completed_uploads(inherited).await? {
            if self.source.has(&name) && !plan.is_unchanged(&name) && now.get(&name) == Some(&upload.etag) {
                now.remove(&name);
            }
        }
        plan.check_still_holds(&now)
    }
}
