//! A push to a local folder. Files are staged in a hidden folder and renamed; the lock is the kernel's.

use std::collections::BTreeSet;
use std::fs::{self, File, TryLockError};
use std::io::{self, ErrorKind::NotFound, Write};
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use mega_cache::Crc;

use super::outgoing::Outgoing;
use super::{PushedFile, conflict};
use crate::context::Context;
use crate::manifest::{JOURNAL, Journal, MANIFEST, Manifest, State};
use crate::model::local_names;
use crate::runtime::{all, blocking};
use crate::stage::Stage;
use crate::transfer::{ModelFile, files_at_once, scan};
use crate::{Error, ErrorKind, Result, os};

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
                context.warn("lock", message);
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

    /// A name that leads through a link is left alone: that file is not in this folder.
    fn remove(&self, name: &str) -> Result<()> {
        let path = self.0.folder.join(name);
        let is_inside =
            path.ancestors().skip(1).take_while(|above| *above != self.0.folder).all(|above| !above.is_symlink());
        match if is_inside { fs::remove_file(path) } else { Ok(()) } {
            Err(error) if error.kind() != NotFound => Err(self.0.failure(name, &error)),
            _ => Ok(()),
        }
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

/// Whether `folder` has the file already, going by its bytes.
async fn is_there(context: &Arc<Context>, folder: &Path, own: &Outgoing) -> Result<bool> {
    let Some(theirs) =
        ModelFile::local(context, folder, own.name(), None).ok().filter(|file| file.size == own.file.size)
    else {
        return Ok(false);
    };
    let hashes = scan(&theirs, false, Vec::new(), |hashes, block| hashes.push(block.sha256)).await;
    Ok(hashes.is_ok_and(|hashes| hashes == own.described().sums.blocks))
}

async fn stage(locked: &Locked, own: &Outgoing) -> Result<()> {
    let state = (locked.0.create(own.name())?, Ok(()), Vec::new());
    let (file, written, crcs) =
        scan(&own.file, true, state, |(file, written, crcs): &mut (File, io::Result<()>, _), block| {
            if written.is_ok() {
                *written = file.write_all(&block.bytes);
                os::start_writeback(file, block.range.start, block.bytes.len() as u64);
                crcs.push(Crc::of(&block.bytes));
            }
        })
        .await?;
    blocking(move || written.and_then(|()| file.sync_all()))
        .await
        .map_err(|error| locked.0.failure(own.name(), &error))?;
    if crcs == own.described().crcs { Ok(()) } else { Err(Error::changed(&own.file.label)) }
}

pub(super) async fn push(
    context: &Arc<Context>,
    files: Vec<Outgoing>,
    to: &Path,
    dry_run: bool,
) -> Result<Vec<PushedFile>> {
    let locked = (!dry_run).then(|| Locked::new(context, to)).transpose()?;
    let (old, left) = (read_manifest(to)?, fs::read(to.join(JOURNAL)).ok().and_then(|bytes| Journal::parse(&bytes)));
    Outgoing::hash_all(context, &files, true).await?;
    let there = all(files.iter().map(|own| is_there(context, to, own)).collect(), files_at_once(context)).await?;
    let changed: Vec<_> = files.iter().zip(&there).filter(|(_, is_there)| !**is_there).map(|(own, _)| own).collect();

    for path in changed.iter().map(|own| to.join(own.name())) {
        let mut above = path.ancestors().skip(1).take_while(|above| *above != to);
        if let Some(blocker) = above.find(|above| above.is_file()).or(path.is_dir().then_some(&path)) {
            let message =
                format!("`{}` is in the way: one version has a file there, and one a folder", blocker.display());
            return Err(Error::new(ErrorKind::Conflict, message, "remove it, or push to another folder"));
        }
    }

    let listed = old.iter().flat_map(|old| old.files.keys());
    let mut stale: BTreeSet<_> =
        listed.chain(left.iter().flat_map(|left| left.files.keys().chain(&left.stale))).cloned().collect();
    files.iter().for_each(|own| _ = stale.remove(own.name()));
    super::warn_if_hidden(context, to.display(), &files, local_names(to).iter().filter(|name| !stale.contains(*name)));
    let report = |(own, is_there): (&Outgoing, &bool)| match (own.name(), own.file.size) {
        (name, size) if *is_there => PushedFile::unchanged(name, size),
        (name, size) => PushedFile::written(name, size, size),
    };
    let pushed =
        files.iter().zip(&there).map(report).chain(stale.iter().map(|name| PushedFile::deleted(name))).collect();
    let Some(locked) = locked else { return Ok(pushed) };

    context.total.fetch_add(changed.iter().map(|own| own.file.size).sum(), Relaxed);
    all(changed.iter().map(|own| stage(&locked, own)).collect(), files_at_once(context)).await?;
    files.iter().try_for_each(|own| own.file.check_unmoved())?;
    let manifest = Outgoing::manifest(&files, None);
    let names: Vec<String> = changed.iter().map(|own| own.name().into()).collect();
    let commit = move || {
        let (mut journal, bytes) = (Journal::new(0), manifest.to_checked_bytes()?);
        // A later push deletes what the journal names and it lacks, so that is only what was not there before.
        let added = names.iter().filter(|name| !locked.0.folder.join(name).exists()).cloned();
        journal.files =
            left.into_iter().flat_map(|left| left.files).chain(added.map(|name| (name, Default::default()))).collect();
        (journal.state, journal.stale) = (State::Committing, stale);
        if !names.is_empty() || !journal.stale.is_empty() {
            locked.put(JOURNAL, &journal.to_bytes())?;
        }
        names.iter().try_for_each(|name| locked.place(name))?;
        if old != Some(manifest) {
            locked.put(MANIFEST, &bytes)?;
        }
        journal.stale.iter().try_for_each(|name| locked.remove(name))?;
        locked.remove(JOURNAL)
    };
    blocking(commit).await.map(|()| pushed)
}
