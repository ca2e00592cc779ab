//! Copying a model into a folder of the user's.
//!
//! The copies are staged first. Then the files that they supersede are removed, and only then are they moved in, the
//! index last. So the folder holds the old version, or the new, or visibly lacks files; never a mixture. A file that
//! mega did not put there is never changed.

use std::collections::BTreeMap;
use std::fs::{self, File, TryLockError};
use std::io::{self, ErrorKind::NotFound, Read, Seek};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};

use super::Need;
use super::layout::{self, Choice};
use super::resolve::Files;
use crate::context::Context;
use crate::error::some_of;
use crate::runtime::blocking;
use crate::transfer::{self, ModelFile, Plan};
use crate::{Error, ErrorKind, Result, os};

const STAGE: &str = ".mega-staging";
const LEDGER: &str = ".mega-files.json";

/// The files that mega has put in the folder. Its serialised form is fixed.
#[derive(Serialize, Deserialize)]
struct Ledger {
    version: u32,
    files: Copies,
}

type Copies = BTreeMap<String, Copied>;

#[derive(Clone, PartialEq, Serialize, Deserialize)]
struct Copied {
    /// Which version of which file.
    key: String,
    /// Shows whether the copy has been touched since.
    stamp: String,
}

/// The folder, locked against other copiers.
struct Destination {
    folder: PathBuf,
    _lock: File,
}

/// Copies `files`, which are those of `model` that are whole.
pub(super) async fn copy_to(
    context: &Arc<Context>,
    model: &Files,
    files: &[Arc<ModelFile>],
    to: &Path,
) -> Result<PathBuf> {
    let folder = os::absolute(to)?;
    if files.iter().all(|file| file.is_at(&folder.join(&file.name))) && !files.is_empty() {
        return Ok(folder);
    }
    // The copying is left to the kernel, which can share extents, so the CRCs are checked beforehand. That takes long
    // and shows no progress to others, so it is done outside the lock, unless the folder changes meanwhile.
    let check = async |files: Vec<&Arc<ModelFile>>| {
        transfer::store(context, files.into_iter().map(|file| Plan::whole(file).quietly()).collect(), true).await
    };
    let checked = outdated(&folder, files);
    check(checked.iter().collect()).await?;
    let destination = Arc::new(Destination::lock(context, folder.clone()).await?);
    let (stale, old) = (outdated(&folder, files), read_ledger(&folder));
    check(stale.iter().filter(|file| !checked.iter().any(|other| Arc::ptr_eq(file, other))).collect()).await?;

    let superseded = superseded(&folder, &old, model);
    if !model.beside && files.len() == model.needed(Need::Everything).len() {
        check_chosen(&folder, model, &superseded)?;
    }
    let mut new = old.clone();
    for file in stale.iter().cloned() {
        let (destination, name, is_ours) = (destination.clone(), file.name.clone(), old.contains_key(&file.name));
        new.insert(name, blocking(move || destination.stage(&file, is_ours)).await?);
    }
    let swapped = blocking(move || destination.swap(new, &superseded, &stale)).await;
    swapped.map_err(|error| Error::io("write to", folder.display(), &error)).map(|()| folder)
}

fn read_ledger(folder: &Path) -> Copies {
    let stored = fs::read(folder.join(LEDGER)).ok().and_then(|bytes| serde_json::from_slice(&bytes).ok());
    let mut files = stored.filter(|ledger: &Ledger| ledger.version == 1).map(|ledger| ledger.files).unwrap_or_default();
    files.retain(|name, _| mega_cache::is_safe_name(name));
    files
}

fn stamp(path: &Path) -> io::Result<String> {
    fs::metadata(path).map(|meta| os::stamp(&meta))
}

/// Those of `files` of which the folder has no untouched copy.
fn outdated(folder: &Path, files: &[Arc<ModelFile>]) -> Vec<Arc<ModelFile>> {
    let ledger = read_ledger(folder);
    let is_current = |file: &ModelFile| {
        let now = stamp(&folder.join(&file.name)).ok().map(|stamp| Copied { key: file.key.to_string(), stamp });
        now.is_some() && now.as_ref() == ledger.get(&file.name)
    };
    files.iter().filter(|file| !is_current(file)).cloned().collect()
}

/// The untouched copies that are not of `model`. A folder's model takes the place of all; a named file's only adds.
fn superseded(folder: &Path, ledger: &Copies, model: &Files) -> Vec<String> {
    let files = model.needed(Need::Everything);
    let keys: BTreeMap<_, _> = files.iter().map(|file| (&file.name, file.key.to_string())).collect();
    let is_superseded = |(name, copied): &(&String, &Copied)| {
        keys.get(name).map_or(!model.beside, |key| *key != copied.key)
            && stamp(&folder.join(name)).is_ok_and(|stamp| stamp == copied.stamp)
    };
    ledger.iter().filter(is_superseded).map(|(name, _)| name.clone()).collect()
}

/// Fails if a load of the folder would find other weights than `model`'s.
fn check_chosen(folder: &Path, model: &Files, leaving: &[String]) -> Result<()> {
    let ours: Vec<_> = model.needed(Need::Weights).iter().map(|file| file.name.clone()).collect();
    let present =
        fs::read_dir(folder).into_iter().flatten().flatten().filter_map(|item| item.file_name().into_string().ok());
    let others: Vec<_> = present.filter(|name| !leaving.contains(name) && !ours.contains(name)).collect();
    match layout::choose("", &ours.iter().chain(&others).map(String::as_str).collect::<Vec<_>>()) {
        Ok(Choice::Index(name)) if ours.contains(&name) => Ok(()),
        Ok(Choice::Files { names, .. }) if names == ours => Ok(()),
        _ => {
            let rivals = some_of(others.iter().filter(|name| layout::is_weight_file(name) || name.contains(".index.")));
            Err(conflict(format!("`{}` already holds other weights: {rivals}", folder.display())))
        }
    }
}

fn conflict(message: String) -> Error {
    Error::new(ErrorKind::Conflict, message, "mega replaces only what it wrote: move that away, or use another folder")
}

impl Destination {
    /// Waits for another copier for as long as it makes progress.
    async fn lock(context: &Context, folder: PathBuf) -> Result<Self> {
        let opened = fs::create_dir_all(&folder).and_then(|()| File::open(&folder));
        let lock = opened.map_err(|error| Error::io("create", folder.display(), &error))?;
        let staged = || {
            let items = fs::read_dir(folder.join(STAGE)).into_iter().flatten().flatten();
            items.filter_map(|item| item.metadata().ok()).map(|meta| meta.len()).sum::<u64>()
        };
        let mut progress = (staged(), Instant::now());
        while let Err(TryLockError::WouldBlock) = lock.try_lock() {
            if staged() != progress.0 {
                progress = (staged(), Instant::now());
            } else if progress.1.elapsed() > context.retry_timeout() {
                let message = format!("another process has locked `{}`, and makes no progress", folder.display());
                return Err(Error::new(ErrorKind::Conflict, message, "end that process, or copy to another folder"));
            }
            tokio::time::sleep(Duration::from_millis(50)).await;
        }
        let destination = Self { folder, _lock: lock };
        destination.clear_stage();
        Ok(destination)
    }

    fn clear_stage(&self) {
        // What stays is in the way of nothing.
        let _ = fs::remove_dir_all(self.folder.join(STAGE));
    }

    /// A file that is in the way and is not ours is taken over only if it has the same bytes.
    fn stage(&self, file: &ModelFile, is_ours: bool) -> Result<Copied> {
        let (path, target) = (self.folder.join(STAGE).join(&file.name), self.folder.join(&file.name));
        let copy = |mut from: &File, _: &Path| {
            create_parent(&path)?;
            let mut to = File::create(&path)?;
            from.rewind()?;
            if io::copy(&mut from, &mut to)? != file.size {
                return Err(io::ErrorKind::UnexpectedEof.into());
            }
            to.sync_all()
        };
        let stamp = file.with_whole(copy).and_then(|()| stamp(&path));
        file.check_unwritten()?;
        let stamp = stamp.map_err(|error| Error::io("write", target.display(), &error))?;
        if !is_ours && target.symlink_metadata().is_ok() && !have_same_bytes(&path, &target).unwrap_or(false) {
            return Err(conflict(format!("`{}` exists, and differs from the model's", target.display())));
        }
        Ok(Copied { key: file.key.to_string(), stamp })
    }

    fn swap(&self, mut ledger: Copies, superseded: &[String], staged: &[Arc<ModelFile>]) -> io::Result<()> {
        if superseded.is_empty() && staged.is_empty() {
            return Ok(());
        }
        // Until the end, the ledger lists both, so that a run after a kill knows what is ours.
        self.write_ledger(ledger.clone())?;
        for name in staged.iter().rev().map(|file| &file.name).chain(superseded) {
            fs::remove_file(self.folder.join(name))
                .or_else(|error| if error.kind() == NotFound { Ok(()) } else { Err(error) })?;
        }
        File::open(&self.folder)?.sync_all()?;
        for file in staged {
            let path = self.folder.join(&file.name);
            create_parent(&path)?;
            fs::rename(self.folder.join(STAGE).join(&file.name), path)?;
        }
        ledger.retain(|name, _| self.folder.join(name).exists());
        self.write_ledger(ledger)
    }

    fn write_ledger(&self, files: Copies) -> io::Result<()> {
        let path = self.folder.join(STAGE).join(LEDGER);
        create_parent(&path)?;
        fs::write(&path, serde_json::to_vec_pretty(&Ledger { version: 1, files })?)?;
        File::open(&path)?.sync_all()?;
        fs::rename(path, self.folder.join(LEDGER))?;
        File::open(&self.folder)?.sync_all()
    }
}

impl Drop for Destination {
    fn drop(&mut self) {
        self.clear_stage();
    }
}

fn create_parent(path: &Path) -> io::Result<()> {
    path.parent().map_or(Ok(()), fs::create_dir_all)
}

fn have_same_bytes(ours: &Path, theirs: &Path) -> io::Result<bool> {
    let (mut left, meta) = (fs::metadata(ours)?.len(), fs::metadata(theirs)?);
    if !meta.is_file() || meta.len() != left {
        return Ok(false);
    }
    let mut sides = [(File::open(ours)?, vec![0; 1 << 20]), (File::open(theirs)?, vec![0; 1 << 20])];
    while left > 0 && sides[0].1 == sides[1].1 {
        let len = left.min(1 << 20);
        sides.iter_mut().try_for_each(|(file, piece)| file.read_exact(&mut piece[..len as usize]))?;
        left -= len;
    }
    Ok(sides[0].1 == sides[1].1)
}
