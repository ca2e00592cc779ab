//! `prefetch --to`: copies a model's files into a folder of the user's.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::options::PrefetchOptions;
use crate::base::runtime::blocking;
use crate::context::Context;
use crate::file::SourceFile;
use crate::format::layout;
use crate::ops::destination::{self, LockedDestination, Sources, Update};
use crate::resolve::written_files::{WrittenFile, WrittenFiles};
use crate::resolve::{FileSet, Need};
use crate::transfer::{self, Plan};
use crate::{Phase, Result};

/// Files by their paths below the model's folder.
type ByName = BTreeMap<String, Arc<SourceFile>>;

/// A copy of one version of a model, for `prefetch --to`.
pub(super) struct Export<'a> {
    context: &'a Arc<Context>,
    model: &'a FileSet,
    variant: Option<&'a str>,
    folder: PathBuf,
    /// All that the copy should hold. The indexes come last.
    files: Vec<Arc<SourceFile>>,
    force: bool,
    verify: bool,
}

impl<'a> Export<'a> {
    /// `None` if `options` ask for no copy. It fails if the destination is in the way, as far as that can be told
    /// before any weights are fetched.
    pub async fn prepare(
        context: &'a Arc<Context>,
        model: &'a FileSet,
        variant: Option<&'a str>,
        options: &PrefetchOptions,
    ) -> Result<Option<Self>> {
        let Some(to) = &options.to else { return Ok(None) };
        let folder = destination::local_folder(to)?;
        let files = [destination::without_destination(model, &folder), model.needed(Need::Weights)].concat();
        let export = Self { context, model, variant, folder, files, force: options.force, verify: options.verify };
        let mut certain = export.files.clone();
        if !options.include.is_empty() || model.signature.needs_mega_signatures(&context.options) {
            // It is not known yet which of these will be whole, or signed.
            certain.retain(|file| !layout::holds_weights(&file.name));
        }
        if !export.is_in_place() && export.check(&certain).await.is_err() {
            // What is in the way may be the work of another run that is under way, which holds the lock.
            let _destination = LockedDestination::lock(context, export.folder.clone()).await?;
            export.check(&certain).await?;
        }
        Ok(Some(export))
    }

    /// Copies the files that are among `whole`, and returns the folder.
    pub async fn finish(self, whole: &[Arc<SourceFile>]) -> Result<PathBuf> {
        if self.is_in_place() {
            return Ok(self.folder);
        }
        let whole = by_name(whole);
        let files: Vec<_> = self.files.iter().filter(|file| whole.contains_key(&file.name)).cloned().collect();

        // The copying is left to the kernel, which can share extents, so the CRCs are checked beforehand. That takes
        // long and shows no progress to others, so it is done outside the lock, unless the folder changes meanwhile.
        let damaged = self.damaged_copies(&files).await?;
        let checked: BTreeSet<_> = self.update(&files, &damaged).incoming.into_iter().collect();
        self.check_crcs(checked.iter().map(|name| &whole[name]).collect()).await?;
        let destination = LockedDestination::lock(self.context, self.folder.clone()).await?;
        let update = self.update(&files, &damaged);
        let unchecked = update.incoming.iter().filter(|name| !checked.contains(*name));
        self.check_crcs(unchecked.map(|name| &whole[name]).collect()).await?;

        let (whole, destination) = (Arc::new(whole), Arc::new(destination));
        let files = whole.clone();
        let plan = move || update.plan(|name| destination::whole_file_differs(&files[name], &update.folder.join(name)));
        let changes = blocking(plan).await?;
        let _phases = self.context.reporter.phased_work();
        self.context.reporter.begin_phase(Phase::Sending);
        self.context.reporter.add_total(changes.write.iter().map(|name| whole[name].size).sum());
        for name in &changes.write {
            let (destination, file) = (destination.clone(), whole[name].clone());
            blocking(move || destination.copy(&file)).await?;
            self.context.reporter.add_done(whole[name].size);
        }
        blocking(move || destination.commit(&changes, |name, stamp| WrittenFile::copy_of(&whole[name], stamp))).await?;
        Ok(self.folder)
    }

    /// Whether the folder is the source's own.
    pub fn is_in_place(&self) -> bool {
        let is_there = |file: &Arc<SourceFile>| {
            let path = self.folder.join(&file.name);
            file.is_at(&path) || Path::new(&file.label) == path
        };
        !self.files.is_empty() && self.files.iter().all(is_there)
    }

    /// Fails if copying `files`, which need not have been fetched, is known to be refused.
    async fn check(&self, files: &[Arc<SourceFile>]) -> Result<()> {
        let update = self.update(files, &BTreeSet::new());
        let files = by_name(files);
        let plan = move || {
            // Under `--force`, the user's bytes make no difference to whether it is refused.
            let differs = |name: &str| destination::is_known_to_differ(&files[name], &update.folder.join(name));
            update.plan(|name| Ok(!update.force && differs(name)))
        };
        blocking(plan).await.map(drop)
    }

    /// What it takes for the folder to hold `files`, if its copies of the files `damaged` are not to be kept.
    fn update(&self, files: &[Arc<SourceFile>], damaged: &BTreeSet<String>) -> Update {
        let written = WrittenFiles::read(&self.folder);
        let is_outdated = |file: &&Arc<SourceFile>| damaged.contains(&file.name) || !self.has_copy(&written, file);
        let incoming = files.iter().filter(is_outdated).map(|file| file.name.clone()).collect();

        // If the source is a folder, it replaces all that mega wrote before. A source that names one file only adds to
        // that.
        let wanted = by_name(&self.files);
        let mut superseded = damaged.clone();
        for (name, entry) in &written.files {
            if wanted.get(name).map_or(!self.model.is_named_file, |file| !entry.is_copy_of(file)) {
                superseded.insert(name.clone());
            }
        }
        let mut weights: Vec<_> = self.model.needed(Need::Weights).iter().map(|file| file.name.clone()).collect();
        let copied = by_name(files);
        if self.model.is_named_file || !weights.iter().all(|name| copied.contains_key(name)) {
            // The folder is not meant to load as this model.
            weights.clear();
        }
        let mut sources = Sources::default();
        sources.add(self.model, &self.files, &self.folder);
        Update {
            folder: self.folder.clone(),
            written,
            incoming,
            superseded,
            weights,
            variant: self.variant.map(String::from),
            expected: wanted.into_keys().collect(),
            sources,
            force: self.force,
        }
    }

    /// Whether the folder has mega's own copy of this version of `file`, going by its size and time.
    fn has_copy(&self, written: &WrittenFiles, file: &SourceFile) -> bool {
        let entry = written.files.get(&file.name);
        entry.is_some_and(|entry| entry.is_copy_of(file) && entry.is_untouched(&self.folder, &file.name))
    }

    /// The names of mega's copies of `files` whose bytes have changed, though they have kept their size and time.
    async fn damaged_copies(&self, files: &[Arc<SourceFile>]) -> Result<BTreeSet<String>> {
        let written = WrittenFiles::read(&self.folder);
        let mut damaged = BTreeSet::new();
        for file in files.iter().filter(|file| self.verify && self.has_copy(&written, file)) {
            let path = self.folder.join(&file.name);
            if !transfer::is_intact_copy(file, &path).await? {
                let path = path.display().to_string();
                self.context.reporter.warn(&path, format!("`{path}` is damaged, and is copied again"));
                damaged.insert(file.name.clone());
            }
        }
        Ok(damaged)
    }

    async fn check_crcs(&self, files: Vec<&Arc<SourceFile>>) -> Result<()> {
        let plans = files.into_iter().map(|file| Plan::whole(file).uncounted()).collect();
        transfer::cache_and_seal(self.context, plans, true).await.map(drop)
    }
}

fn by_name(files: &[Arc<SourceFile>]) -> ByName {
    files.iter().map(|file| (file.name.clone(), file.clone())).collect()
}
