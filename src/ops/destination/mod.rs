//! A folder of the user's that `prefetch --to` or `convert` writes a model into.
//!
//! An [`Update`] first decides what changes, and refuses if that would cost a file of the user's. The new files are
//! then staged. To commit, the old files are removed, the new `.mega-files.json` is put in place, and the new files are
//! moved in, the index last. So the folder holds the old version, or the new, or visibly lacks files; never a mixture.
//! And wherever a run is killed, that file lists each file of mega's as it is, so the next run needs no `--force`.

mod compare;
mod competing;
mod manifest;
mod sources;
mod update;

use std::collections::BTreeSet;
use std::fs::{self, File, TryLockError};
use std::io::{self, Seek};
use std::path::{Component, Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};

pub(crate) use self::compare::{files_differ, is_known_to_differ, whole_file_differs};
pub(crate) use self::competing::is_hidden_by_others;
use self::manifest::Amendment;
pub(crate) use self::sources::{Sources, without_destination};
use self::update::Changes;
pub(crate) use self::update::Update;
use crate::base::os;
use crate::context::Context;
use crate::file::SourceFile;
use crate::format::layout;
use crate::format::manifest::{JOURNAL, Journal, MANIFEST};
use crate::ops::stage::StagingFolder;
use crate::resolve::written_files::{WRITTEN_FILES, WrittenFile, WrittenFiles, folders_above, link_above, stamp_of};
use crate::{Error, ErrorKind, Result};

const STAGE: &str = ".mega-staging";

/// `to` as an absolute path. Fails if it is a URL, also one whose two slashes a path library has folded into one.
pub(crate) fn local_folder(to: &Path) -> Result<PathBuf> {
    let is_scheme = |text: &str| text.len() > 1 && text.chars().all(|c| c.is_ascii_alphanumeric() || c == '+');
    let starts_with_scheme = match to.components().next() {
        None => return Err(Error::argument("the destination is empty", "give the path of a local folder")),
        Some(Component::Normal(first)) => first.to_string_lossy().trim().strip_suffix(':').is_some_and(is_scheme),
        Some(_) => false,
    };
    if starts_with_scheme || to.to_string_lossy().contains("://") {
        // The URL is not repeated, since it may hold a secret.
        let hint = "give a path; to publish that folder to a bucket, run `mega push FOLDER URL`";
        return Err(Error::argument("the destination must be a local folder, not a URL", hint));
    }
    os::absolute(to)
}

/// The folder, locked against other writers.
pub(crate) struct LockedDestination {
    pub stage: StagingFolder,
    context: Arc<Context>,
}

impl LockedDestination {
    /// Waits for another writer for as long as it makes progress.
    pub async fn lock(context: &Arc<Context>, folder: PathBuf) -> Result<Self> {
        let lock = StagingFolder::open_folder(&folder)?;
        let staged = || size_of_tree(&folder.join(STAGE));
        let mut progress = (staged(), Instant::now());
        while let Err(TryLockError::WouldBlock) = lock.try_lock() {
            if staged() != progress.0 {
                progress = (staged(), Instant::now());
            } else if progress.1.elapsed() > context.retry_timeout() {
                let message = format!("another process has locked `{}`, and makes no progress", folder.display());
                return Err(Error::new(ErrorKind::Conflict, message, "end that process, or use another folder"));
            }
            tokio::time::sleep(Duration::from_millis(50)).await;
        }
        // A live push holds the lock. What a killed one has left would keep every load out of the folder.
        if fs::read(folder.join(JOURNAL)).is_ok_and(|bytes| Journal::may_be_committing(&bytes)) {
            let message = format!("a push was killed while it replaced the files of `{}`", folder.display());
            return Err(Error::new(ErrorKind::Conflict, message, "run that push again, or use another folder"));
        }
        Ok(Self { stage: StagingFolder::new(&folder, STAGE, lock), context: context.clone() })
    }

    /// Stages a copy of `file`, which is whole.
    pub fn copy(&self, file: &SourceFile) -> Result<()> {
        let mut to = self.stage.create(&file.name)?;
        let copied = file.with_whole(|mut from, _| {
            from.rewind()?;
            if io::copy(&mut from, &mut to)? != file.size {
                return Err(io::ErrorKind::UnexpectedEof.into());
            }
            to.sync_all()
        })?;
        file.check_unwritten()?;
        copied.map_err(|error| self.stage.write_error(&file.name, &error))
    }

    /// Makes `changes`, whose files have been staged. `entry_for` makes each one's entry from its name and stamp.
    pub fn commit(&self, changes: &Changes, entry_for: impl Fn(&str, String) -> WrittenFile) -> Result<()> {
        let folder = &self.stage.folder;
        let old = WrittenFiles::read(folder);
        let failed = |error| Error::io("write to", folder.display(), &error);
        if changes.write.is_empty() && changes.remove.is_empty() {
            self.remove_empty_folders(&old, &[]);
            return Ok(());
        }
        let amendment = Amendment::stage(&self.stage, changes)?;
        // It is staged before anything is removed, so that a full disk costs nothing.
        let written = self.written_after(old.clone(), changes, entry_for)?;
        self.stage.write(WRITTEN_FILES, &written.to_bytes())?;
        changes.check_still_safe(folder)?;

        amendment.apply(&self.context, &self.stage).map_err(failed)?;
        // Indexes go first and come last, so that no load meanwhile takes the files for a whole model.
        let mut leaving: Vec<_> = changes.remove.keys().cloned().collect();
        leaving.sort_by_key(|name| !layout::is_any_index(name) && name != MANIFEST);
        for name in &leaving {
            self.stage.remove(name).map_err(failed)?;
        }
        self.sync_folders_of(&leaving).map_err(failed)?;
        let removed_folders = self.remove_empty_folders(&old, &changes.write);
        self.stage.move_in(WRITTEN_FILES).and_then(|()| self.sync_folders_of(&[])).map_err(failed)?;
        for name in &changes.write {
            self.stage.move_in(name).map_err(failed)?;
        }
        if !removed_folders.is_empty() {
            // The user may make a folder of such a name later.
            let folders = &written.folders - &removed_folders;
            self.stage.write(WRITTEN_FILES, &WrittenFiles { folders, ..written }.to_bytes())?;
            self.stage.move_in(WRITTEN_FILES).map_err(failed)?;
        }
        self.sync_folders_of(&changes.write).map_err(failed)
    }

    /// What `.mega-files.json` lists once `changes` are made.
    fn written_after(
        &self,
        mut written: WrittenFiles,
        changes: &Changes,
        entry_for: impl Fn(&str, String) -> WrittenFile,
    ) -> Result<WrittenFiles> {
        let folder = &self.stage.folder;
        written.files.retain(|name, _| !changes.remove.contains_key(name) && folder.join(name).exists());
        written.folders.retain(|name| folder.join(name).is_dir());
        for name in &changes.write {
            let meta =
                self.stage.hidden_path.join(name).metadata().map_err(|error| self.stage.write_error(name, &error))?;
            written.files.insert(name.clone(), entry_for(name, os::stamp(&meta)));
            let is_new = |above: &&str| changes.remove.contains_key(*above) || stamp_of(&folder.join(above)).is_none();
            written.folders.extend(folders_above(name).skip_while(|above| !is_new(above)).map(String::from));
        }
        Ok(written)
    }

    /// Removes the empty subfolders that mega made, except those that the files `coming` need, and returns them.
    fn remove_empty_folders(&self, written: &WrittenFiles, coming: &[String]) -> BTreeSet<String> {
        let folder = &self.stage.folder;
        let needed: BTreeSet<_> = coming.iter().flat_map(|name| folders_above(name)).collect();
        let mut removed = BTreeSet::new();
        // In this order, a folder comes after those inside it.
        for name in written.folders.iter().rev() {
            let may_go = !needed.contains(name.as_str()) && link_above(folder, name).is_none();
            if may_go && fs::remove_dir(folder.join(name)).is_ok() {
                removed.insert(name.clone());
            }
        }
        removed
    }

    /// Waits until the disk has the folder's names, and those of the subfolders on the way to `names`.
    fn sync_folders_of(&self, names: &[String]) -> io::Result<()> {
        let folders: BTreeSet<_> = names.iter().flat_map(|name| folders_above(name)).chain([""]).collect();
        folders.into_iter().try_for_each(|name| File::open(self.stage.folder.join(name))?.sync_all())
    }
}

fn size_of_tree(folder: &Path) -> u64 {
    let size = |item: fs::DirEntry| match item.metadata() {
        Ok(meta) if meta.is_dir() => size_of_tree(&item.path()),
        Ok(meta) => meta.len(),
        Err(_) => 0,
    };
    fs::read_dir(folder).into_iter().flatten().flatten().map(size).sum()
}
