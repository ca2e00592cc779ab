//! Carries out a push to a local folder.
//!
//! Files are staged in a hidden folder inside the destination, synced, and renamed into place. An advisory lock on the
//! folder keeps other pushes out, and the kernel releases it if this process dies. A push never writes through a
//! symbolic link, and never writes or deletes a file of its own source.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::{self, File, TryLockError};
use std::io;
use std::os::unix::fs::{FileExt, OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use mega_cache::Cache;

use super::destination::{another_push_is_writing, refuse_if_patch_only};
use super::encode;
use super::file_to_publish::FileToPublish;
use super::identify::{ComparisonCache, OpenFiles, folders_of, identify, relevant_names};
use super::local_packs::{self, LocalPacks};
use super::options::PushOptions;
use super::plan::{DestinationState, ExistingFile, JournalStatus, PushPlan, Versions, is_index};
use super::reading::{Reading, read_checked};
use super::report::Pushed;
use super::source::{LocalSource, PushSource};
use crate::base::os;
use crate::base::runtime::{all, blocking};
use crate::context::Context;
use crate::file::SourceFile;
use crate::format::layout;
use crate::format::manifest::{JOURNAL, Journal, MANIFEST, Manifest, StagedFile};
use crate::ops::stage::StagingFolder;
use crate::resolve::local_names;
use crate::transfer::files_at_once;
use crate::{Error, ErrorKind, Phase, Result};

const STAGING_FOLDER: &str = ".mega-push";

/// Pushes `source` to the local folder `to`.
pub(super) async fn push(
    context: &Arc<Context>,
    source: &PushSource,
    to: &Path,
    options: &PushOptions,
) -> Result<Pushed> {
    let nearest_existing = to.ancestors().find(|path| path.exists());
    if let Some(file) = nearest_existing
        && !file.is_dir()
    {
        let message = format!("the destination `{}` cannot be a folder: `{}` is a file", to.display(), file.display());
        return Err(Error::new(ErrorKind::Conflict, message, "push to another folder"));
    }
    if source.remote().is_none() {
        FileToPublish::hash_in_phase(context, source.files.iter().collect()).await?;
    }
    // Locking creates a missing folder. A refused push still leaves nothing behind: an empty folder causes no refusal.
    let locked = if options.dry_run { None } else { Some(LockedFolder::new(context, to)?) };
    let destination = LocalDestination::new(to, source);
    let (mut state, open_files) = destination.read_state(context)?;
    if let Some(manifest) = &state.manifest {
        refuse_if_patch_only(manifest, &to.display())?;
    }
    identify(context, source, &mut state, &open_files, &mut ComparisonCache::new()).await?;
    let is_there = |file: &&FileToPublish| file.known_sha256().is_some_and(|hash| state.has_content(file.name(), hash));
    let (unchanged, written): (Vec<_>, Vec<_>) = source.files.iter().partition(is_there);
    written.iter().try_for_each(|file| destination.check_writable(file.name()))?;
    let plan = PushPlan::new(source.summary(), state, options)?;
    if !options.force && plan.doomed().into_iter().any(layout::is_weight_file) && local_packs::has_markers(to) {
        let message = format!("a version that was pushed with --patch-only may be built on `{}`", to.display());
        return Err(Error::new(ErrorKind::Conflict, message, "push to its bucket, which can tell; or use --force"));
    }
    for warning in &plan.warnings {
        context.reporter.warn(warning, warning);
    }
    let sent = written.iter().map(|file| (file.name(), file.size())).collect();
    let mut packs = LocalPacks::find(to, plan.destination.manifest.as_ref());
    let Some(locked) = locked else {
        if options.pack {
            packs.add_missing(source, None).await?;
        }
        return Ok(source.report(&plan, &sent, &packs.sizes, true));
    };

    FileToPublish::hash_in_phase(context, unchanged).await?;
    context.reporter.begin_phase(Phase::Sending);
    context.reporter.add_total(written.iter().map(|file| file.size()).sum());
    let staging = written.iter().map(|file| stage(&locked, source, file));
    all(staging.collect(), files_at_once(context)).await?;
    if options.pack {
        packs.add_missing(source, Some(&locked.staging)).await?;
    }

    // Staging takes a while, so check that neither folder has changed meanwhile.
    source.check_unchanged().await?;
    written.iter().try_for_each(|file| destination.check_writable(file.name()))?;
    packs.staged.iter().try_for_each(|path| destination.check_writable(path))?;
    plan.check_still_holds(&destination.list(plan.destination.manifest.as_ref()))?;

    let journal = destination.next_journal(&locked, &plan, &written);
    let entries = FileToPublish::manifest_entries(&source.files);
    let mut manifest = plan.manifest(&entries, None, &written.iter().map(|file| (file.name(), None)).collect());
    source.note_provenance(&mut manifest, plan.destination.manifest.as_ref());
    manifest.set_encodings(encode::list::for_manifest(&packs.pool, &manifest.files, BTreeSet::new()));
    let obsolete_packs = local_packs::obsolete(to, &manifest);
    // Whenever a file is written, write the manifest too, even if it is the same. A file that is newer than its
    // manifest counts as edited, so later damage to it would go unnoticed.
    let is_current = written.is_empty() && plan.destination.manifest.as_ref() == Some(&manifest);
    let manifest = if is_current { None } else { Some(manifest.to_checked_bytes()?) };
    let staged: Vec<_> = packs.staged.into_iter().chain(written.iter().map(|file| file.name().to_owned())).collect();
    let commit = move || {
        locked.commit(&journal, &staged, manifest)?;
        obsolete_packs.iter().try_for_each(|path| locked.remove(path))
    };
    blocking(commit).await?;
    Ok(source.report(&plan, &sent, &packs.sizes, false))
}

/// Copies `file` into the staging folder and syncs it. Afterwards the file is hashed, and the copy has those hashes.
async fn stage(locked: &LockedFolder, source: &PushSource, file: &FileToPublish) -> Result<()> {
    let failed = |error| locked.staging.write_error(file.name(), &error);
    let original = source.local().map(|local| local.real_paths[file.name()].as_path());
    let output = Arc::new(locked.create_copy(file.name(), original).map_err(failed)?);
    let write = |offset: u64, bytes: Vec<u8>| {
        let output = output.clone();
        blocking(move || {
            output.write_all_at(&bytes, offset).map(|()| os::start_writeback(&output, offset, bytes.len() as u64))
        })
    };
    let mut reading = Reading::begin(file).await?;
    while let Some(block) = reading.next().await? {
        file.handle.context.reporter.add_done(block.bytes.len() as u64);
        write(block.range.start, block.bytes).await.map_err(failed)?;
    }
    for wrong in reading.finish().await? {
        write(wrong.start, read_checked(file, wrong).await?).await.map_err(failed)?;
    }
    blocking(move || output.sync_all()).await.map_err(failed)
}

/// A folder that is locked against other writers until this is dropped.
pub(super) struct LockedFolder {
    staging: StagingFolder,
}

impl LockedFolder {
    /// Creates `folder` if need be, and locks it. Where the filesystem has no locks, this only warns.
    pub fn new(context: &Context, folder: &Path) -> Result<Self> {
        let lock = StagingFolder::open_folder(folder)?;
        match lock.try_lock() {
            Err(TryLockError::WouldBlock) => return Err(another_push_is_writing(folder.display())),
            Err(TryLockError::Error(error)) => {
                let message = format!(
                    "`{}` cannot be locked ({error}), so two pushes at once may not notice each other",
                    folder.display()
                );
                context.reporter.warn("lock", message);
            }
            Ok(()) => {}
        }
        Ok(Self { staging: StagingFolder::new(folder, STAGING_FOLDER, lock) })
    }

    /// Renames the staged file `name` into place, and syncs the folder that it is now in.
    fn move_in(&self, name: &str) -> Result<()> {
        let path = self.staging.folder.join(name);
        let sync_parent = |()| File::open(path.parent().unwrap_or(&path))?.sync_all();
        self.staging.move_in(name).and_then(sync_parent).map_err(|error| self.staging.write_error(name, &error))
    }

    /// Replaces the small file `name` atomically and durably.
    pub fn put(&self, name: &str, bytes: &[u8]) -> Result<()> {
        self.staging.write(name, bytes)?;
        self.move_in(name)
    }

    fn remove(&self, name: &str) -> Result<()> {
        self.staging.remove(name).map_err(|error| self.staging.write_error(name, &error))
    }

    /// Creates the staged copy of a file. It gets the permissions of a local `original`, so that a private file stays
    /// private. Those in mega's cache say nothing about the file, so a copy from there or from a store follows the
    /// umask.
    fn create_copy(&self, name: &str, original: Option<&Path>) -> io::Result<File> {
        let mode = match original.filter(|path| Cache::root_above(path).is_none()) {
            Some(path) => fs::metadata(path)?.permissions().mode() & 0o777 | 0o600,
            None => 0o666,
        };
        let path = self.staging.hidden_path.join(name);
        os::create_parent(&path)?;
        File::options().write(true).create_new(true).mode(mode).open(path)
    }

    /// Moves the `staged` files in, writes the manifest if there is a new one, and deletes the journal's stale files.
    fn commit(&self, journal: &Journal, staged: &[String], manifest: Option<Vec<u8>>) -> Result<()> {
        if !staged.is_empty() || !journal.stale.is_empty() {
            self.put(JOURNAL, &journal.to_bytes())?;
        }
        staged.iter().try_for_each(|name| self.move_in(name))?;
        if let Some(bytes) = manifest {
            self.put(MANIFEST, &bytes)?;
        }
        for (name, version) in &journal.stale_versions {
            if version_of(&self.staging.folder.join(name)).as_ref() == Some(version) {
                self.remove(name)?;
            }
        }
        self.remove(JOURNAL)
    }
}

/// Reads the manifest of `folder`. One that is unreadable or damaged counts as absent. One from a later version of mega
/// is an error, so that it is not overwritten.
pub(super) fn read_manifest(folder: &Path) -> Result<Option<Manifest>> {
    let path = folder.join(MANIFEST);
    let Ok(bytes) = fs::read(&path) else { return Ok(None) };
    match Manifest::parse(&bytes, &path.display().to_string()) {
        Ok(manifest) => Ok(Some(manifest)),
        Err(error) if error.kind() == ErrorKind::Unsupported => Err(error.with_hint("upgrade mega")),
        Err(_) => Ok(None),
    }
}

/// The inode, size and time of the file at `path`, or `None` if there is no file. A broken link counts as a file.
fn version_of(path: &Path) -> Option<String> {
    let meta = fs::metadata(path).or_else(|_| path.symlink_metadata()).ok()?;
    (!meta.is_dir()).then(|| os::stamp(&meta))
}

/// The versions of the files in `to` that are among `names`, or are in the same folder as one of them.
fn list(to: &Path, names: &BTreeSet<&str>) -> Versions {
    let in_folder = |folder: &str| {
        local_names(&to.join(folder)).into_iter().map(|name| [folder, &name].concat()).collect::<Vec<_>>()
    };
    let beside = folders_of(names).into_iter().flat_map(in_folder);
    let all_names: BTreeSet<_> = names.iter().map(|name| name.to_string()).chain(beside).collect();
    all_names.into_iter().filter_map(|name| version_of(&to.join(&name)).map(|version| (name, version))).collect()
}

/// The folders between `to` and its file `name`.
fn folders_above<'a>(to: &'a Path, name: &'a str) -> impl Iterator<Item = PathBuf> {
    name.match_indices('/').map(move |(slash, _)| to.join(&name[..slash]))
}

/// A local folder that is pushed to.
struct LocalDestination<'a> {
    path: &'a Path,
    source: &'a PushSource,
    /// `path` with all links resolved.
    real_path: PathBuf,
    /// The source's files, with all links resolved.
    source_paths: BTreeSet<&'a Path>,
    /// The journal that a killed push left.
    journal: Option<Journal>,
}

impl<'a> LocalDestination<'a> {
    fn new(path: &'a Path, source: &'a PushSource) -> Self {
        Self {
            path,
            source,
            real_path: path.canonicalize().unwrap_or_else(|_| path.into()),
            source_paths: source
                .local()
                .iter()
                .flat_map(|local| local.real_paths.values())
                .map(PathBuf::as_path)
                .collect(),
            journal: fs::read(path.join(JOURNAL)).ok().and_then(|bytes| Journal::parse(&bytes)),
        }
    }

    /// Whether the file `name` is inside the source, as in `mega push dest/checkpoint-500 dest`, or is the target of
    /// one of the source's links.
    fn is_in_source(&self, name: &str) -> bool {
        let path = self.real_path.join(name);
        let Some(LocalSource { root, .. }) = self.source.local() else { return false };
        let is_inside_source = root.starts_with(&self.real_path) && path.starts_with(root);
        is_inside_source || self.source_paths.contains(&*path)
    }

    /// The current versions of the files in the folders that the push concerns.
    fn list(&self, manifest: Option<&Manifest>) -> Versions {
        list(self.path, &relevant_names(self.source, manifest, self.journal.as_ref()))
    }

    fn journal_status(&self, name: &str, version: &str) -> JournalStatus {
        let Some(journal) = &self.journal else { return JournalStatus::Unmentioned };
        let modified = |name: &str| self.path.join(name).metadata().and_then(|meta| meta.modified()).ok();
        let is_older = modified(name) <= modified(JOURNAL);
        // A journal that records no versions names only the files that its push added.
        if journal.files.contains_key(name) && !journal.placed.contains_key(name) && is_older {
            return JournalStatus::Placed;
        }
        JournalStatus::of(journal, name, version, is_older)
    }

    /// Lists the destination, and opens the files that may have to be read. No file's hash is known yet.
    fn read_state(&self, context: &Arc<Context>) -> Result<(DestinationState, OpenFiles)> {
        let manifest = read_manifest(self.path)?;
        let is_listed = |name: &str| manifest.as_ref().is_some_and(|manifest| manifest.files.contains_key(name));
        let mut files = BTreeMap::new();
        let mut open_files = OpenFiles::new();
        for (name, version) in self.list(manifest.as_ref()) {
            let may_be_read = self.source.has(&name) || is_listed(&name) || is_index(&name);
            if may_be_read && let Ok(file) = SourceFile::local(context, self.path, &name, None) {
                open_files.insert(name.clone(), file);
            }
            let is_protected = self.is_in_source(&name) || folders_above(self.path, &name).any(|it| it.is_symlink());
            let journal_status = self.journal_status(&name, &version);
            files.insert(
                name,
                ExistingFile { version, sha256: None, journal_status, is_protected, is_patch_only: false },
            );
        }
        let label = self.path.display().to_string();
        Ok((DestinationState { label, manifest, files, indexes: BTreeMap::new() }, open_files))
    }

    /// Fails if writing the file `name` would reach outside the destination or into the source, or cannot work.
    fn check_writable(&self, name: &str) -> Result<()> {
        let refuse = |path: &Path, what: &str, hint: &str| {
            Err(Error::new(ErrorKind::Conflict, format!("`{}` {what}", path.display()), hint))
        };
        let path = self.path.join(name);
        let remove_it = "remove it, or push to another folder";
        if let Some(link) = folders_above(self.path, name).find(|folder| folder.is_symlink()) {
            return refuse(&link, "is a link, and a push does not write through links", remove_it);
        }
        if self.is_in_source(name) {
            return refuse(
                &path,
                "is part of the folder that is pushed, and would be written",
                "push to another folder",
            );
        }
        let file_for_folder = folders_above(self.path, name).find(|folder| folder.exists() && !folder.is_dir());
        match file_for_folder.or(path.is_dir().then_some(path)) {
            Some(blocker) => {
                refuse(&blocker, "is in the way: one version has a file there, and one a folder", remove_it)
            }
            None => Ok(()),
        }
    }

    /// The journal that commits `plan`. The `written` files must be staged already.
    fn next_journal(&self, locked: &LockedFolder, plan: &PushPlan, written: &[&FileToPublish]) -> Journal {
        let mut journal = Journal::new(0);
        for (name, version) in plan.placed() {
            journal.placed.entry(name.clone()).or_default().insert(version.clone());
        }
        for name in written.iter().map(|file| file.name()) {
            // The staged file's version is also the final one, since a rename keeps the inode, size and time.
            journal.placed.entry(name.into()).or_default().extend(version_of(&locked.staging.hidden_path.join(name)));
            if !plan.destination.files.contains_key(name) {
                journal.files.insert(name.into(), StagedFile::default());
            }
        }
        journal.begin_commit(plan.deleted.clone());
        journal
    }
}
