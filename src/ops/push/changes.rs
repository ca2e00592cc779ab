//! Decides what a push deletes and keeps at its destination, or refuses it. It does no I/O.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use super::contents::{Contents, Trace};
use super::outgoing::{Outgoing, has_generic_extension};
use super::source::SourceFolder;
use super::weights::{self, NewWeights};
use super::{PushChange, PushOptions, PushedFile};
use crate::base::error::some_of;
use crate::context::Context;
use crate::format::layout;
use crate::format::manifest::{Entries, FileChecksums, Manifest};
use crate::{Error, ErrorKind, Result};

/// Each file's ETag, or its inode, size and time.
pub(super) type Versions = BTreeMap<String, String>;

/// What a push does to a destination.
pub(super) struct Changes<'a> {
    source: &'a SourceFolder,
    options: &'a PushOptions,
    /// As it was when this was decided.
    pub there: Contents,
    pub deleted: Versions,
}

impl<'a> Changes<'a> {
    /// `there` must have been [identified](Contents::identify).
    pub fn decide(
        context: &Context,
        source: &'a SourceFolder,
        there: Contents,
        options: &'a PushOptions,
    ) -> Result<Self> {
        let mut changes = Self { source, options, there, deleted: Versions::new() };
        changes.check_overwrites()?;
        let weights = new_weights(source, &changes.there);
        changes.deleted = changes.to_delete(&weights);
        changes.check_files_against_folders()?;
        changes.check_rivals(context, &weights)?;
        changes.check_not_mixed(context, &weights)?;
        changes.warn_of_the_rest(context, &weights);
        Ok(changes)
    }

    /// Whether the manifest, or the journal of a killed push, knows the file `name` as it is now.
    fn is_known(&self, name: &str) -> bool {
        let is_listed = self.there.entry(name).is_some();
        match self.there.files[name].trace {
            Trace::Placed | Trace::Stale => true,
            Trace::MaybeStale if !is_listed => true,
            _ => self.there.true_entry(name).is_some(),
        }
    }

    /// Whether a push wrote the file `name` as it is now.
    fn was_pushed(&self, name: &str) -> bool {
        let is_on_record = self.there.manifest.as_ref().is_some_and(|manifest| manifest.was_pushed(name));
        self.is_placed(name) || is_on_record && self.there.true_entry(name).is_some()
    }

    fn is_placed(&self, name: &str) -> bool {
        self.there.files.get(name).is_some_and(|existing| existing.trace == Trace::Placed)
    }

    /// The destination's files that the push neither brings nor deletes.
    fn staying(&self) -> impl Iterator<Item = &str> {
        let names = self.there.files.keys().map(String::as_str);
        names.filter(|name| !self.source.has(name) && !self.deleted.contains_key(*name))
    }

    fn check_overwrites(&self) -> Result<()> {
        let is_lost = |own: &&Outgoing| {
            self.there.files.contains_key(own.name()) && !self.there.has_identical(own) && !self.is_known(own.name())
        };
        let lost: Vec<_> = self.source.files.iter().filter(is_lost).map(Outgoing::name).collect();
        if lost.is_empty() || self.options.force {
            return Ok(());
        }
        let message = format!(
            "the push would replace {} in `{}`, which mega did not write, or which someone has changed since",
            some_of(lost),
            self.there.label
        );
        Err(conflict(
            message,
            "use --force to replace them, leave them out with --exclude-files, or push to another folder",
        ))
    }

    fn to_delete(&self, weights: &NewWeights<'_>) -> Versions {
        let there = &self.there;
        // What a killed push added was never published, and is not what a load took.
        let is_unpublished = |name: &str| self.is_placed(name) && there.entry(name).is_none();
        let is_other_runtimes = |name: &str| {
            has_generic_extension(name) && there.true_entry(name).is_some_and(|sums| sums.header.is_empty())
        };
        let names = there.files.keys().map(String::as_str);
        let before: Vec<_> = names.filter(|name| !is_unpublished(name) && !is_other_runtimes(name)).collect();
        let replaced = weights.replaced(&before, &there.indexes);

        let mut deleted = Versions::new();
        for (name, existing) in &there.files {
            let is_spared = self.source.has(name) || self.source.leaves_out(name) || existing.is_off_limits;
            let is_overdue = existing.trace == Trace::Stale && there.entry(name).is_none();
            let is_replaced = replaced.contains(name.as_str()) && self.is_known(name);
            let is_unwanted = self.options.delete && self.was_pushed(name);
            if !is_spared && (is_replaced || is_unwanted || is_overdue || is_unpublished(name)) {
                deleted.insert(name.clone(), existing.version.clone());
            }
        }
        // An index that stays keeps its shards.
        let staying =
            there.indexes.iter().filter(|(index, _)| !self.source.has(index) && !deleted.contains_key(*index));
        for shard in staying.flat_map(|(_, shards)| shards).collect::<Vec<_>>() {
            deleted.remove(shard);
        }
        deleted
    }

    /// A bucket can hold both `notes` and `notes/first.txt`, but no folder that it is fetched into can.
    fn check_files_against_folders(&self) -> Result<()> {
        let kept: BTreeSet<_> = self.staying().filter(|name| self.there.true_entry(name).is_some()).collect();
        for name in self.source.targets.keys().map(String::as_str).chain(kept.iter().copied()) {
            let mut folders = name.match_indices('/').map(|(slash, _)| &name[..slash]);
            if let Some(file) = folders.find(|folder| self.source.has(folder) || kept.contains(folder)) {
                let message = format!("`{file}` would be both a file and a folder in `{}`", self.there.label);
                return Err(conflict(message, "remove the old one, as --delete does if a push wrote it"));
            }
        }
        Ok(())
    }

    /// Weights that the manifest has together with the source's have been there all along, and are no news.
    fn check_rivals(&self, context: &Context, weights: &NewWeights<'_>) -> Result<()> {
        let is_news = |name: &&str| weights.changes_folder_of(name) || self.there.true_entry(name).is_none();
        let rivals = weights.rivals(&Vec::from_iter(self.staying().filter(is_news)), &self.there.indexes);
        if rivals.is_empty() {
            return Ok(());
        }
        let is_deletable = |name: &&str| {
            self.was_pushed(name) && !self.source.leaves_out(name) && !self.there.files[*name].is_off_limits
        };
        let hint = match rivals.iter().all(is_deletable) {
            true => "use --delete to remove them, or --force to push beside them",
            false => "move them away, push to another folder, or use --force to push beside them",
        };
        let message = format!(
            "`{}` also holds {}, which a load would take for the model's, or could not tell from the new weights",
            self.there.label,
            some_of(rivals)
        );
        self.refuse_unless_forced(context, message, hint)
    }

    /// No set may end up with shards of two versions.
    fn check_not_mixed(&self, context: &Context, weights: &NewWeights<'_>) -> Result<()> {
        let label = &self.there.label;
        let is_half_done = |name: &&str| self.is_placed(name) && self.there.true_entry(name).is_none();
        let half_done: Vec<_> = self.staying().filter(is_half_done).filter(|name| weights::is_weights(name)).collect();
        if !half_done.is_empty() {
            let message = format!(
                "a push that was killed has replaced {} in `{label}`, and perhaps not the rest",
                some_of(half_done)
            );
            self.refuse_unless_forced(context, message, "push those weights again first")?;
        }
        let is_old_shard = |name: &&str| self.source.left_out.contains(*name) && weights.changes_set_of(name);
        let old_shards: Vec<_> = self.staying().filter(is_old_shard).collect();
        if !old_shards.is_empty() {
            let message =
                format!("`{label}` would have new shards beside the old {}, which are left out", some_of(old_shards));
            self.refuse_unless_forced(context, message, "push the whole set, or use --force if they belong together")?;
        }
        Ok(())
    }

    fn refuse_unless_forced(&self, context: &Context, message: String, hint: &str) -> Result<()> {
        if !self.options.force {
            return Err(conflict(message, hint));
        }
        context.reporter.warn(&message, &message);
        Ok(())
    }

    fn warn_of_the_rest(&self, context: &Context, weights: &NewWeights<'_>) {
        let warn = |names: Vec<&str>, what: &str| {
            if !names.is_empty() {
                let message = format!("`{}` keeps {}, {what}", self.there.label, some_of(names));
                context.reporter.warn(&message, &message);
            }
        };
        let was_listed = self.staying().filter(|name| self.there.entry(name).is_some());
        let (listed, altered): (Vec<_>, Vec<_>) = was_listed.partition(|name| self.there.true_entry(name).is_some());
        warn(altered, "which no longer matches the manifest and is taken out of it; `mega manifest` lists it again");
        let outdated = listed.iter().copied().filter(|name| weights.outdates(name));
        warn(outdated.collect(), "an older copy of the weights, which another tool may load");
        if self.options.delete && self.there.manifest.as_ref().is_some_and(|manifest| manifest.pushed.is_none()) {
            let unclaimed = listed.iter().copied().filter(|name| !self.source.leaves_out(name));
            warn(unclaimed.collect(), "since its manifest does not say whether a push wrote them");
        }
    }

    /// The files that a killed push has put in place. The journal must go on showing that until the manifest does.
    pub fn placed(&self) -> impl Iterator<Item = (&String, &String)> {
        let placed = self.there.files.iter().filter(|(_, existing)| existing.trace == Trace::Placed);
        placed.map(|(name, existing)| (name, &existing.version))
    }

    /// Fails if someone has written a file that this decision rests on. `now` has the files of the same folders.
    pub fn check_still_holds(&self, now: &Versions) -> Result<()> {
        let names: BTreeSet<_> = self.there.files.keys().chain(now.keys()).collect();
        let mut disturbed = Vec::new();
        for name in names {
            let then = self.there.files.get(name).map(|existing| &existing.version);
            if then == now.get(name) {
                continue;
            }
            let matters = if let Some(own) = self.source.files.iter().find(|own| own.name() == name) {
                self.there.has_identical(own) || (!self.options.force && now.contains_key(name))
            } else if self.deleted.contains_key(name) {
                now.contains_key(name)
            } else {
                let is_new_rival = then.is_none() && layout::is_rival(name) && !self.options.force;
                is_new_rival || self.there.true_entry(name).is_some()
            };
            if matters {
                disturbed.push(name);
            }
        }
        if disturbed.is_empty() {
            return Ok(());
        }
        let message = format!("someone changed {} in `{}` during the push", some_of(disturbed), self.there.label);
        Err(conflict(message, "nothing was replaced; run again when they are done"))
    }

    /// The manifest afterwards. `location` is given for a bucket, and so are the ETags of the files that were `written`.
    pub fn manifest(&self, location: Option<String>, written: &BTreeMap<&str, Option<String>>) -> Manifest {
        let etag_now = |name: &str| location.as_ref().map(|_| self.there.files[name].version.clone());
        // Where the manifest does not say who wrote what, a file that is in the source is taken for a push's.
        let is_unrecorded = self.there.manifest.as_ref().is_some_and(|manifest| manifest.pushed.is_none());
        let (mut files, mut pushed) = (Entries::new(), BTreeSet::new());
        for own in &self.source.files {
            let name = own.name();
            files.insert(name.into(), own.sums(written.get(name).cloned().unwrap_or_else(|| etag_now(name))));
            let is_adopted = is_unrecorded && self.there.true_entry(name).is_some();
            if written.contains_key(name) || self.was_pushed(name) || is_adopted {
                pushed.insert(name.into());
            }
        }
        for name in self.staying() {
            let Some(sums) = self.there.true_entry(name) else { continue };
            files.insert(name.into(), Arc::new(FileChecksums { etag: etag_now(name), ..FileChecksums::clone(sums) }));
            if self.was_pushed(name) {
                pushed.insert(name.into());
            }
        }
        let mut manifest = Manifest::new(location, files);
        manifest.pushed = Some(pushed);
        manifest
    }

    /// `sent` has the files that are written, each with the bytes that are sent of it.
    pub fn report(&self, sent: &BTreeMap<&str, u64>) -> Vec<PushedFile> {
        let of_own = |own: &Outgoing| {
            let (change, sent) = match sent.get(own.name()) {
                None => (PushChange::Unchanged, 0),
                Some(sent) if self.there.files.contains_key(own.name()) => (PushChange::Replaced, *sent),
                Some(sent) => (PushChange::New, *sent),
            };
            PushedFile::new(own.name(), change, own.file.size, sent)
        };
        let deleted = self.deleted.keys().map(|name| PushedFile::new(name, PushChange::Deleted, 0, 0));
        self.source.files.iter().map(of_own).chain(deleted).collect()
    }
}

fn conflict(message: String, hint: &str) -> Error {
    Error::new(ErrorKind::Conflict, message, hint)
}

fn new_weights<'a>(source: &'a SourceFolder, there: &Contents) -> NewWeights<'a> {
    let (mut paths, mut changed) = (Vec::new(), Vec::new());
    // Another runtime's `model.bin` is no copy of a PyTorch model.
    for own in source.files.iter().filter(|own| own.header.is_some() || !has_generic_extension(own.name())) {
        let name = own.name();
        let is_published = there.has_identical(own) && there.true_entry(name).is_some();
        if !is_published || there.files[name].trace == Trace::Placed {
            changed.push(name);
        }
        paths.push(name);
    }
    NewWeights::new(&paths, &changed)
}
