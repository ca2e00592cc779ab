//! Decides what a push replaces, deletes and keeps, or refuses the push.
//!
//! Nothing here does I/O: [`PushPlan::new`] maps a [`SourceSummary`] and a [`DestinationState`] to a plan, so a dry run
//! and a real push decide alike, for a bucket and for a folder. Unless the push is forced, a plan guarantees that:
//!
//! - no file is overwritten unless mega knows its current content;
//! - a load of the destination afterwards takes the new weights;
//! - no set of shards mixes two versions.
//!
//! Forced or not, it deletes only files that the manifest or a killed push's journal accounts for.

mod inputs;
#[cfg(test)]
mod tests;
mod weights;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

pub(super) use self::inputs::{DestinationState, ExistingFile, JournalStatus, NewFile, SourceSummary};
pub(super) use self::weights::{Indexes, is_index, is_weights};
use self::weights::{NewWeights, has_generic_extension};
use super::options::PushOptions;
use super::report::{PushChange, PushedFile};
use crate::base::error::some_of;
use crate::format::layout;
use crate::format::manifest::{Entries, FileChecksums, Manifest};
use crate::{Error, ErrorKind, Result};

/// The version of each file, by name. A version is an ETag, or a local file's inode, size and time.
pub(super) type Versions = BTreeMap<String, String>;

/// What a push does to a destination.
pub(super) struct PushPlan {
    source: SourceSummary,
    force: bool,
    delete: bool,
    patch_only: bool,
    /// The destination as it was when the plan was made.
    pub destination: DestinationState,
    /// The files that the new manifest no longer has.
    pub deleted: Versions,
    /// Messages for the caller to show.
    pub warnings: Vec<String>,
}

impl PushPlan {
    /// Plans a push, or fails with a conflict that says why it is refused.
    pub fn new(source: SourceSummary, destination: DestinationState, options: &PushOptions) -> Result<Self> {
        let mut plan = Self {
            source,
            force: options.force,
            delete: options.delete,
            patch_only: options.patch_only,
            destination,
            deleted: Versions::new(),
            warnings: Vec::new(),
        };
        plan.check_overwrites()?;
        let weights = new_weights(&plan.source, &plan.destination);
        plan.deleted = plan.files_to_delete(&weights);
        plan.check_files_against_folders()?;

        let hazards = [
            plan.competing_weights(&weights),
            plan.half_replaced_weights(),
            plan.mixed_shards(&weights),
            plan.visible_old_weights(&weights),
        ];
        for hazard in hazards.into_iter().flatten() {
            if !plan.force {
                return Err(conflict(hazard.message, hazard.hint));
            }
            plan.warnings.push(hazard.message);
        }
        let about_kept_files = plan.warnings_about_kept_files(&weights);
        plan.warnings.extend(about_kept_files);
        Ok(plan)
    }

    /// Whether the source has the file `name`, and the destination has it with the same content.
    pub fn is_unchanged(&self, name: &str) -> bool {
        is_unchanged(&self.source, &self.destination, name)
    }

    /// Whether the destination has the source's file `name` as an object of its own.
    pub fn is_in_place(&self, name: &str) -> bool {
        self.is_unchanged(name) && !self.destination.files[name].is_patch_only
    }

    /// Whether the file `name` will have no object of its own after the push.
    pub fn is_patch_only(&self, name: &str) -> bool {
        match self.source.files.get(name) {
            Some(file) => self.patch_only && file.has_header && !self.is_in_place(name),
            None => {
                self.destination.files.get(name).is_some_and(|it| it.is_patch_only) && !self.deleted.contains_key(name)
            }
        }
    }

    /// The objects to delete once the new manifest is in place.
    pub fn obsolete(&self) -> Versions {
        let objects = self.destination.files.iter().filter(|(_, it)| !(it.is_patch_only && it.version.is_empty()));
        let obsolete = objects.filter(|(name, _)| self.deleted.contains_key(*name) || self.is_patch_only(name));
        obsolete.map(|(name, existing)| (name.clone(), existing.version.clone())).collect()
    }

    /// The files whose objects the push deletes, or replaces with other bytes.
    pub fn doomed(&self) -> BTreeSet<&str> {
        let objects = self.destination.files.iter().filter(|(_, it)| !it.is_patch_only).map(|(name, _)| name.as_str());
        objects
            .filter(|name| self.deleted.contains_key(*name) || (self.source.has(name) && !self.is_unchanged(name)))
            .collect()
    }

    /// Whether the manifest, or the journal of a killed push, accounts for the current content of the file `name`.
    fn is_known(&self, name: &str) -> bool {
        let is_listed = self.destination.entry(name).is_some();
        match self.destination.files[name].journal_status {
            JournalStatus::Placed | JournalStatus::Stale => true,
            JournalStatus::MaybeStale if !is_listed => true,
            _ => self.destination.matching_entry(name).is_some(),
        }
    }

    /// Whether the current content of the file `name` was written by a push.
    fn was_pushed(&self, name: &str) -> bool {
        let is_marked = self.destination.manifest.as_ref().is_some_and(|manifest| manifest.was_pushed(name));
        self.destination.is_placed(name) || (is_marked && self.destination.matching_entry(name).is_some())
    }

    /// The destination's files that are not in the source and are not deleted.
    fn kept_files(&self) -> impl Iterator<Item = &str> {
        let names = self.destination.files.keys().map(String::as_str);
        names.filter(|name| !self.source.has(name) && !self.deleted.contains_key(*name))
    }

    /// Fails if the push would overwrite content that mega does not know, unless it is forced.
    fn check_overwrites(&self) -> Result<()> {
        let is_lost = |name: &&String| {
            self.destination.files.contains_key(*name) && !self.is_unchanged(name) && !self.is_known(name)
        };
        let mut lost: Vec<_> = self.source.files.keys().filter(is_lost).collect();
        lost.sort_by_key(|name| layout::is_any_index(name));
        if lost.is_empty() || self.force {
            return Ok(());
        }
        let message = format!(
            "the push would replace {} in `{}`, which mega did not write, or which someone has changed since",
            some_of(lost),
            self.destination.label
        );
        Err(conflict(
            message,
            "use --force to replace them, leave them out with --exclude-files, or push to another folder",
        ))
    }

    fn files_to_delete(&self, weights: &NewWeights<'_>) -> Versions {
        let destination = &self.destination;
        // A file that a killed push added was never published, so no load has taken it.
        let is_unpublished = |name: &str| destination.is_placed(name) && destination.entry(name).is_none();
        let is_for_another_runtime = |name: &str| {
            has_generic_extension(name) && destination.matching_entry(name).is_some_and(|sums| sums.header.is_empty())
        };
        let names = destination.files.keys().map(String::as_str);
        let before: Vec<_> = names.filter(|name| !is_unpublished(name) && !is_for_another_runtime(name)).collect();
        let replaced = weights.replaced(&before, &destination.indexes);

        let mut deleted = Versions::new();
        for (name, existing) in &destination.files {
            let is_spared = self.source.has(name) || self.source.leaves_out(name) || existing.is_protected;
            // A killed push had already taken it out of the manifest, and was about to delete it.
            let is_overdue = existing.journal_status == JournalStatus::Stale && destination.entry(name).is_none();
            let is_replaced = replaced.contains(name.as_str()) && self.is_known(name);
            let is_unwanted = self.delete && self.was_pushed(name);
            if !is_spared && (is_replaced || is_unwanted || is_overdue || is_unpublished(name)) {
                deleted.insert(name.clone(), existing.version.clone());
            }
        }
        // Do not delete a shard that a remaining index names.
        let kept_indexes =
            destination.indexes.iter().filter(|(index, _)| !self.source.has(index) && !deleted.contains_key(*index));
        let needed_shards: Vec<_> = kept_indexes.flat_map(|(_, shards)| shards).collect();
        for shard in needed_shards {
            deleted.remove(shard);
        }
        deleted
    }

    /// Fails if one name would be both a file and a folder. A bucket can hold both `notes` and `notes/first.txt`, but
    /// they could not be fetched into a local folder.
    fn check_files_against_folders(&self) -> Result<()> {
        let kept: BTreeSet<_> =
            self.kept_files().filter(|name| self.destination.matching_entry(name).is_some()).collect();
        for name in self.source.files.keys().map(String::as_str).chain(kept.iter().copied()) {
            let mut folders = name.match_indices('/').map(|(slash, _)| &name[..slash]);
            if let Some(file) = folders.find(|folder| self.source.has(folder) || kept.contains(folder)) {
                let message = format!("`{file}` would be both a file and a folder in `{}`", self.destination.label);
                return Err(conflict(message, "remove the old one, as --delete does if a push wrote it"));
            }
        }
        Ok(())
    }

    /// Finds kept weights that a load would take instead of the new ones, or could not tell from them.
    fn competing_weights(&self, weights: &NewWeights<'_>) -> Option<Hazard> {
        // Weights that the manifest already lists beside the source's unchanged ones are not this push's doing.
        let is_new_neighbour =
            |name: &&str| weights.changes_folder_of(name) || self.destination.matching_entry(name).is_none();
        let neighbours: Vec<_> = self.kept_files().filter(is_new_neighbour).collect();
        let competing = weights.competing_files(&neighbours, &self.destination.indexes);
        if competing.is_empty() {
            return None;
        }
        let is_deletable = |name: &&str| {
            self.was_pushed(name) && !self.source.leaves_out(name) && !self.destination.files[*name].is_protected
        };
        let hint = if competing.iter().all(is_deletable) {
            "use --delete to remove them, or --force to push beside them"
        } else {
            "move them away, push to another folder, or use --force to push beside them"
        };
        let message = format!(
            "`{}` also holds {}, which a load would take for the model's, or could not tell from the new weights",
            self.destination.label,
            some_of(competing)
        );
        Some(Hazard { message, hint })
    }

    /// Finds weights that a killed push replaced and this push does not bring. Their set may mix two versions.
    fn half_replaced_weights(&self) -> Option<Hazard> {
        let destination = &self.destination;
        let is_half_replaced =
            |name: &&str| destination.is_placed(name) && destination.matching_entry(name).is_none() && is_weights(name);
        let names: Vec<_> = self.kept_files().filter(is_half_replaced).collect();
        if names.is_empty() {
            return None;
        }
        let label = &destination.label;
        let message =
            format!("a push that was killed has replaced {} in `{label}`, and perhaps not the rest", some_of(names));
        Some(Hazard { message, hint: "push those weights again first" })
    }

    /// Finds old shards that would stay, because they are left out, while others of their set are replaced.
    fn mixed_shards(&self, weights: &NewWeights<'_>) -> Option<Hazard> {
        let is_old_shard = |name: &&str| self.source.left_out.contains(*name) && weights.changes_set_of(name);
        let old_shards: Vec<_> = self.kept_files().filter(is_old_shard).collect();
        if old_shards.is_empty() {
            return None;
        }
        let label = &self.destination.label;
        let message =
            format!("`{label}` would have new shards beside the old {}, which are left out", some_of(old_shards));
        Some(Hazard { message, hint: "push the whole set, or use --force if they belong together" })
    }

    /// Finds older copies of the weights that would stay, and that other tools would load for want of the new ones.
    fn visible_old_weights(&self, weights: &NewWeights<'_>) -> Option<Hazard> {
        let is_visible = |name: &&str| self.patch_only && !self.is_patch_only(name) && weights.outdates(name);
        let names: Vec<_> = self.kept_files().filter(is_visible).collect();
        if names.is_empty() {
            return None;
        }
        let label = &self.destination.label;
        let message = format!(
            "`{label}` would keep {}, which other tools would load in place of the new weights",
            some_of(names)
        );
        Some(Hazard { message, hint: "remove them, as --delete does if a push wrote them, or push to another folder" })
    }

    /// Warnings about files that stay at the destination though the user may expect otherwise.
    fn warnings_about_kept_files(&self, weights: &NewWeights<'_>) -> Vec<String> {
        let mut warnings = Vec::new();
        let mut warn = |names: Vec<&str>, what: &str| {
            if !names.is_empty() {
                warnings.push(format!("`{}` keeps {}, {what}", self.destination.label, some_of(names)));
            }
        };
        let was_listed = self.kept_files().filter(|name| self.destination.entry(name).is_some());
        let (listed, altered): (Vec<_>, Vec<_>) =
            was_listed.partition(|name| self.destination.matching_entry(name).is_some());
        warn(altered, "which no longer matches the manifest and is taken out of it; `mega manifest` lists it again");
        let outdated = listed.iter().copied().filter(|name| weights.outdates(name));
        warn(outdated.collect(), "an older copy of the weights, which another tool may load");
        if self.delete && self.destination.manifest.as_ref().is_some_and(|manifest| manifest.pushed.is_none()) {
            let unclaimed = listed.iter().copied().filter(|name| !self.source.leaves_out(name));
            warn(unclaimed.collect(), "since its manifest does not say whether a push wrote them");
        }
        warnings
    }

    /// The files that a killed push put in place, with their versions. This push's journal must keep listing them until
    /// a manifest does.
    pub fn placed(&self) -> impl Iterator<Item = (&String, &String)> {
        let placed =
            self.destination.files.iter().filter(|(_, existing)| existing.journal_status == JournalStatus::Placed);
        placed.map(|(name, existing)| (name, &existing.version))
    }

    /// Fails if someone has changed a file that the plan depends on. `now` is a fresh listing of the same folders.
    pub fn check_still_holds(&self, now: &Versions) -> Result<()> {
        let names: BTreeSet<_> = self.destination.files.keys().chain(now.keys()).collect();
        let mut disturbed = Vec::new();
        for name in names {
            let existing = self.destination.files.get(name);
            let is_patch_only = existing.is_some_and(|existing| existing.is_patch_only);
            let then = existing.filter(|_| !is_patch_only).map(|existing| &existing.version);
            if then == now.get(name) || (is_patch_only && !self.source.has(name)) {
                continue;
            }
            let matters = if self.source.has(name) {
                self.is_unchanged(name) || (!self.force && now.contains_key(name))
            } else if self.deleted.contains_key(name) {
                now.contains_key(name)
            } else {
                let may_compete = then.is_none() && layout::is_weights_or_index(name) && !self.force;
                may_compete || self.destination.matching_entry(name).is_some()
            };
            if matters {
                disturbed.push(name);
            }
        }
        if disturbed.is_empty() {
            return Ok(());
        }
        let message = format!("someone changed {} in `{}` during the push", some_of(disturbed), self.destination.label);
        Err(conflict(message, "nothing was replaced; run again when they are done"))
    }

    /// The destination's manifest after the push.
    ///
    /// `source_entries` has the checksums of the source's files, and `written` names those that the push wrote. For a
    /// bucket, `location` is its folder, and `written` has each file's new ETag.
    pub fn manifest(
        &self,
        source_entries: &Entries,
        location: Option<String>,
        written: &BTreeMap<&str, Option<String>>,
    ) -> Manifest {
        let has_etag = |name: &str| location.is_some() && !self.is_patch_only(name);
        let etag_now = |name: &str| has_etag(name).then(|| self.destination.files[name].version.clone());
        let with_etag = |sums: &FileChecksums, etag| Arc::new(FileChecksums { etag, ..sums.clone() });
        // If the old manifest does not say which files a push wrote, assume that of the files that are in the source.
        let is_unrecorded = self.destination.manifest.as_ref().is_some_and(|manifest| manifest.pushed.is_none());
        let mut files = Entries::new();
        let mut pushed = BTreeSet::new();
        for (name, sums) in source_entries {
            let name = name.as_str();
            let etag = written.get(name).cloned().unwrap_or_else(|| etag_now(name));
            files.insert(name.into(), with_etag(sums, etag));
            let is_adopted = is_unrecorded && self.destination.matching_entry(name).is_some();
            if written.contains_key(name) || self.was_pushed(name) || is_adopted {
                pushed.insert(name.into());
            }
        }
        for name in self.kept_files() {
            let Some(sums) = self.destination.matching_entry(name) else { continue };
            files.insert(name.into(), with_etag(sums, etag_now(name)));
            if self.was_pushed(name) {
                pushed.insert(name.into());
            }
        }
        let mut manifest = Manifest::new(location, files);
        manifest.pushed = Some(pushed);
        manifest
    }

    /// What happens to each file. `sent` names the files that are written, each with the number of bytes sent for it.
    pub fn report(&self, sent: &BTreeMap<&str, u64>) -> Vec<PushedFile> {
        let mut report = Vec::new();
        for (name, file) in &self.source.files {
            let (change, sent) = match sent.get(name.as_str()) {
                None => (PushChange::Unchanged, 0),
                Some(sent) if self.destination.files.contains_key(name) => (PushChange::Replaced, *sent),
                Some(sent) => (PushChange::New, *sent),
            };
            report.push(PushedFile::new(name, change, file.size, sent));
        }
        report.extend(self.deleted.keys().map(|name| PushedFile::new(name, PushChange::Deleted, 0, 0)));
        report
    }
}

/// A reason to refuse a push, which `--force` turns into a warning.
struct Hazard {
    message: String,
    hint: &'static str,
}

fn conflict(message: String, hint: &str) -> Error {
    Error::new(ErrorKind::Conflict, message, hint)
}

fn is_unchanged(source: &SourceSummary, destination: &DestinationState, name: &str) -> bool {
    let sha256 = source.files.get(name).and_then(|file| file.sha256);
    sha256.is_some_and(|sha256| destination.has_content(name, sha256))
}

/// The source's weights, and which of them the destination has not published yet.
fn new_weights<'a>(source: &'a SourceSummary, destination: &DestinationState) -> NewWeights<'a> {
    let mut paths = Vec::new();
    let mut changed = Vec::new();
    for (name, file) in &source.files {
        // A `model.bin` that mega cannot read is for another runtime, and must not replace a PyTorch model.
        if !file.has_header && has_generic_extension(name) {
            continue;
        }
        let is_published = is_unchanged(source, destination, name) && destination.matching_entry(name).is_some();
        if !is_published || destination.is_placed(name) {
            changed.push(name.as_str());
        }
        paths.push(name.as_str());
    }
    NewWeights::new(&paths, &changed)
}
