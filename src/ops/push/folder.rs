//! A push to a local folder. Files are staged in a hidden folder and renamed; the lock is the kernel's.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::{self, File, TryLockError};
use std::io::{self, ErrorKind::NotFound, Write};
use std::os::unix::fs::{OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use mega_cache::{Cache, Crc};

use super::changes::{Changes, Versions};
use super::contents::{Comparisons, Contents, Existing, Trace, folders_of, names_that_matter};
use super::outgoing::Outgoing;
use super::source::SourceFolder;
use super::{PushOptions, PushedFile, conflict, weights};
use crate::base::os;
use crate::base::runtime::{all, blocking};
use crate::context::Context;
use crate::format::manifest::{JOURNAL, Journal, MANIFEST, Manifest, Staged};
use crate::model::local_names;
use crate::ops::stage::Stage;
use crate::transfer::{SourceFile, files_at_once, scan};
use crate::{Error, ErrorKind, Phase, Result};

const STAGE: &str = ".mega-push";

/// A folder, locked against other writers.
pub(super) struct Locked(Stage);

impl Locked {
    pub fn new(context: &Context, folder: &Path) -> Result<Self> {
        let lock = Stage::open_folder(folder)?;
        match lock.try_lock() {
            Err(TryLockError::WouldBlock) => return Err(conflict(folder.display())),
            Err(TryLockError::Error(error)) => {
                let message = format!(
                    "`{}` cannot be locked ({error}), so two pushes at once may not notice each other",
                    folder.display()
                );
                context.reporter.warn("lock", message);
            }
            Ok(()) => {}
        }
        Ok(Self(Stage::new(folder, STAGE, lock)))
    }

    fn place(&self, name: &str) -> Result<()> {
        let path = self.0.folder.join(name);
        let moved = os::create_parent(&path).and_then(|()| fs::rename(self.0.path.join(name), &path));
        moved
            .and_then(|()| File::open(path.parent().unwrap_or(&path))?.sync_all())
            .map_err(|error| self.0.failure(name, &error))
    }

    /// Replaces a small file, and waits for the disk.
    pub fn put(&self, name: &str, bytes: &[u8]) -> Result<()> {
        self.0.write(name, bytes)?;
        self.place(name)
    }

    fn remove(&self, name: &str) -> Result<()> {
        match fs::remove_file(self.0.folder.join(name)) {
            Err(error) if error.kind() != NotFound => Err(self.0.failure(name, &error)),
            _ => Ok(()),
        }
    }

    /// Creates the staged copy of the file `original`, which no more users may read than may read that. The modes in
    /// mega's cache are the cache's own, so a copy from there follows the umask alone.
    fn create_copy(&self, name: &str, original: &Path) -> io::Result<File> {
        let is_cached = Cache::root_above(original).is_some();
        let mode = if is_cached { 0o666 } else { fs::metadata(original)?.permissions().mode() & 0o777 | 0o600 };
        let path = self.0.path.join(name);
        os::create_parent(&path)?;
        File::options().write(true).create_new(true).mode(mode).open(path)
    }

    /// Moves the `staged` files in, writes the manifest if there is a new one, and deletes what `journal` says.
    fn commit(&self, journal: &Journal, staged: &[String], manifest: Option<Vec<u8>>) -> Result<()> {
        if !staged.is_empty() || !journal.stale.is_empty() {
            self.put(JOURNAL, &journal.to_bytes())?;
        }
        staged.iter().try_for_each(|name| self.place(name))?;
        if let Some(bytes) = manifest {
            self.put(MANIFEST, &bytes)?;
        }
        for (name, version) in &journal.stale_versions {
            if version_of(&self.0.folder.join(name)).as_ref() == Some(version) {
                self.remove(name)?;
            }
        }
        self.remove(JOURNAL)
    }
}

/// A manifest that cannot be read lists nothing, but one from a later version is not written over.
pub(super) fn read_manifest(folder: &Path) -> Result<Option<Manifest>> {
    let path = folder.join(MANIFEST);
    match fs::read(&path).map(|bytes| Manifest::parse(&bytes, &path.display().to_string())) {
        Ok(Err(error)) if error.kind() == ErrorKind::Unsupported => Err(error.with_hint("upgrade mega")),
        other => Ok(other.ok().and_then(Result::ok)),
    }
}

/// `None` if there is nothing at `path`, or a folder. A link that leads nowhere is a file too.
fn version_of(path: &Path) -> Option<String> {
    let meta = fs::metadata(path).or_else(|_| path.symlink_metadata()).ok()?;
    (!meta.is_dir()).then(|| os::stamp(&meta))
}

/// The files of `to` that are among `names`, or lie beside one of them.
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

/// A local destination.
struct Destination<'a> {
    path: &'a Path,
    source: &'a SourceFolder,
    /// Its path with no links in it.
    real_path: PathBuf,
    /// The files that the source's links lead to.
    link_targets: BTreeSet<&'a Path>,
    /// What a killed push has left.
    journal: Option<Journal>,
}

impl<'a> Destination<'a> {
    fn new(path: &'a Path, source: &'a SourceFolder) -> Self {
        Self {
            path,
            source,
            real_path: path.canonicalize().unwrap_or_else(|_| path.into()),
            link_targets: source.targets.values().map(PathBuf::as_path).collect(),
            journal: fs::read(path.join(JOURNAL)).ok().and_then(|bytes| Journal::parse(&bytes)),
        }
    }

    /// Whether its file `name` lies in the source, as in `mega push dest/checkpoint-500 dest`, or is linked from there.
    fn is_in_source(&self, name: &str) -> bool {
        let (path, root) = (self.real_path.join(name), &self.source.root);
        root.starts_with(&self.real_path) && path.starts_with(root) || self.link_targets.contains(&*path)
    }

    fn list(&self, manifest: Option<&Manifest>) -> Versions {
        list(self.path, &names_that_matter(self.source, manifest, self.journal.as_ref()))
    }

    fn trace(&self, name: &str, version: &str) -> Trace {
        let Some(journal) = &self.journal else { return Trace::None };
        let modified = |name: &str| self.path.join(name).metadata().and_then(|meta| meta.modified()).ok();
        let is_older = modified(name) <= modified(JOURNAL);
        // A journal without versions names only the files that its push added.
        if journal.files.contains_key(name) && !journal.placed.contains_key(name) && is_older {
            return Trace::Placed;
        }
        Trace::of(journal, name, version, is_older)
    }

    fn contents(&self, context: &Arc<Context>) -> Result<Contents> {
        let manifest = read_manifest(self.path)?;
        let is_listed = |name: &str| manifest.as_ref().is_some_and(|manifest| manifest.files.contains_key(name));
        let mut files = BTreeMap::new();
        for (name, version) in self.list(manifest.as_ref()) {
            let is_needed = self.source.has(&name) || is_listed(&name) || weights::is_index(&name);
            let file = if is_needed { SourceFile::local(context, self.path, &name, None).ok() } else { None };
            let is_off_limits = self.is_in_source(&name) || folders_above(self.path, &name).any(|it| it.is_symlink());
            let trace = self.trace(&name, &version);
            files.insert(name, Existing { version, file, sha256: None, trace, is_off_limits });
        }
        Ok(Contents { label: self.path.display().to_string(), manifest, files, indexes: BTreeMap::new() })
    }

    /// Fails if writing the file `name` would reach outside the destination or into the source, or cannot work.
    fn check_writable(&self, name: &str) -> Result<()> {
        let refuse = |path: &Path, what: &str, hint: &str| {
            Err(Error::new(ErrorKind::Conflict, format!("`{}` {what}", path.display()), hint))
        };
        let (path, remove_it) = (self.path.join(name), "remove it, or push to another folder");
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

    /// The journal for committing `changes`, whose `written` files are staged.
    fn next_journal(&self, locked: &Locked, changes: &Changes<'_>, written: &[&Outgoing]) -> Journal {
        let mut journal = Journal::new(0);
        for (name, version) in changes.placed() {
            journal.placed.entry(name.clone()).or_default().insert(version.clone());
        }
        for name in written.iter().map(|own| own.name()) {
            // A rename keeps the version.
            journal.placed.entry(name.into()).or_default().extend(version_of(&locked.0.path.join(name)));
            if !changes.there.files.contains_key(name) {
                journal.files.insert(name.into(), Staged::default());
            }
        }
        journal.begin_commit(changes.deleted.clone());
        journal
    }
}

async fn stage(locked: &Locked, own: &Outgoing, original: &Path) -> Result<()> {
    let failed = |error| locked.0.failure(own.name(), &error);
    let state = (locked.create_copy(own.name(), original).map_err(failed)?, Ok(()), Vec::new());
    let (file, written, crcs) =
        scan(&own.file, true, state, |(file, written, crcs): &mut (File, io::Result<()>, _), block| {
            if written.is_ok() {
                *written = file.write_all(&block.bytes);
                os::start_writeback(file, block.range.start, block.bytes.len() as u64);
                crcs.push(Crc::of(&block.bytes));
            }
        })
        .await?;
    blocking(move || written.and_then(|()| file.sync_all())).await.map_err(failed)?;
    if crcs == own.described().crcs { Ok(()) } else { Err(Error::changed(&own.file.label)) }
}

pub(super) async fn push(
    context: &Arc<Context>,
    source: &SourceFolder,
    to: &Path,
    options: &PushOptions,
) -> Result<Vec<PushedFile>> {
    if let Some(file) = to.ancestors().find(|path| path.exists()).filter(|path| !path.is_dir()) {
        let message = format!("the destination `{}` cannot be a folder: `{}` is a file", to.display(), file.display());
        return Err(Error::new(ErrorKind::Conflict, message, "push to another folder"));
    }
    Outgoing::hash_in_phase(context, &source.files).await?;
    // This makes the folder if there is none, and then there is nothing in it to refuse the push for.
    let locked = if options.dry_run { None } else { Some(Locked::new(context, to)?) };
    let destination = Destination::new(to, source);
    let mut there = destination.contents(context)?;
    there.identify(context, source, &mut Comparisons::new()).await?;
    let written: Vec<_> = source.files.iter().filter(|own| !there.has_identical(own)).collect();
    written.iter().try_for_each(|own| destination.check_writable(own.name()))?;
    let changes = Changes::decide(context, source, there, options)?;
    let report = changes.report(&written.iter().map(|own| (own.name(), own.file.size)).collect());
    let Some(locked) = locked else { return Ok(report) };

    context.reporter.begin_phase(Phase::Sending);
    context.reporter.add_total(written.iter().map(|own| own.file.size).sum());
    let staging = written.iter().map(|own| stage(&locked, own, &source.targets[own.name()]));
    all(staging.collect(), files_at_once(context)).await?;
    source.files.iter().try_for_each(|own| own.file.check_unmoved())?;
    written.iter().try_for_each(|own| destination.check_writable(own.name()))?;
    changes.check_still_holds(&destination.list(changes.there.manifest.as_ref()))?;

    let journal = destination.next_journal(&locked, &changes, &written);
    let manifest = changes.manifest(None, &written.iter().map(|own| (own.name(), None)).collect());
    // A manifest that is older than a file would take damage to that file for an edit.
    let is_current = written.is_empty() && changes.there.manifest.as_ref() == Some(&manifest);
    let manifest = if is_current { None } else { Some(manifest.to_checked_bytes()?) };
    let staged: Vec<_> = written.iter().map(|own| own.name().to_owned()).collect();
    blocking(move || locked.commit(&journal, &staged, manifest)).await?;
    Ok(report)
}
