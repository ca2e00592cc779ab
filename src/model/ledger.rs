//! A folder of the user's that mega writes a model into.
//!
//! The new files are staged first. Then the files that they supersede are removed, and only then are they moved in, the
//! index last. So the folder holds the old version, or the new, or visibly lacks files; never a mixture. A ledger lists
//! what mega has put there, and no other file is ever changed.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::{self, File, TryLockError};
use std::io::{self, ErrorKind::NotFound, Read, Seek};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant, SystemTime};

use serde::{Deserialize, Serialize};

use super::folder::local_names;
use super::layout::{self, Choice};
use crate::context::Context;
use crate::error::some_of;
use crate::stage::Stage;
use crate::transfer::ModelFile;
use crate::{Error, ErrorKind, Result, os};

const STAGE: &str = ".mega-staging";
const LEDGER: &str = ".mega-files.json";
/// What the ledger has for the version of a file that was converted rather than copied.
pub(super) const CONVERTED: &str = "converted";

/// The files that mega has put in the folder. Its serialised form is fixed.
#[derive(Serialize, Deserialize)]
struct Ledger {
    version: u32,
    files: Copies,
}

pub(super) type Copies = BTreeMap<String, Copied>;

#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub(super) struct Copied {
    /// Which version of which file.
    pub key: String,
    /// Shows whether the copy has been touched since.
    stamp: String,
}

/// The folder, locked against other writers.
pub(super) struct Destination {
    pub stage: Stage,
}

pub(super) fn read_ledger(folder: &Path) -> Copies {
    let stored = fs::read(folder.join(LEDGER)).ok().and_then(|bytes| serde_json::from_slice(&bytes).ok());
    let mut files = stored.filter(|ledger: &Ledger| ledger.version == 1).map(|ledger| ledger.files).unwrap_or_default();
    files.retain(|name, _| mega_cache::is_safe_name(name));
    files
}

fn stamp(path: &Path) -> io::Result<String> {
    fs::metadata(path).map(|meta| os::stamp(&meta))
}

impl Copied {
    pub fn is_untouched(&self, path: &Path) -> bool {
        stamp(path).is_ok_and(|stamp| stamp == self.stamp)
    }
}

/// When a conversion wrote the file `name` of `folder`, if the ledger says that one did and the file still has that time.
pub(super) fn converted_at(ledger: &Copies, folder: &Path, name: &str) -> Option<SystemTime> {
    let row = ledger.get(name).filter(|row| row.key == CONVERTED)?;
    let meta = fs::metadata(folder.join(name)).ok()?;
    // A stamp starts with the inode, which a copy of the folder does not keep.
    let size_and_time = |stamp: &str| stamp.split_once(' ').map(|(_, rest)| rest.to_owned());
    if size_and_time(&row.stamp) == size_and_time(&os::stamp(&meta)) { meta.modified().ok() } else { None }
}

/// Fails if a load of `folder` would find other weights than `ours`, once the files `leaving` have gone.
pub(super) fn check_chosen(folder: &Path, ours: &[String], leaving: &[String], variant: Option<&str>) -> Result<()> {
    let parents: BTreeSet<_> = ours.iter().map(|name| layout::parent(name)).collect();
    // With weights of its own, the folder's choice covers those in its subfolders.
    for parent in parents.iter().take(if parents.contains("") { 1 } else { usize::MAX }) {
        let within = |names: &'_ [String]| {
            names.iter().filter_map(|name| name.strip_prefix(parent)).map(String::from).collect::<Vec<_>>()
        };
        let (ours, leaving, folder) = (within(ours), within(leaving), folder.join(parent));
        let others: Vec<_> =
            local_names(&folder).into_iter().filter(|name| !leaving.contains(name) && !ours.contains(name)).collect();
        let names: Vec<_> = ours.iter().chain(&others).map(String::as_str).collect();
        let has_twin = |index: &str| layout::single_beside(index, &names).is_some_and(|it| !ours.contains(&it.into()));
        match layout::choose("", &names, variant).or_else(|_| layout::choose("", &names, None)) {
            Ok(Choice::Index(name)) if ours.contains(&name) && !has_twin(&name) => {}
            Ok(Choice::Files { names, .. }) if names == ours => {}
            _ => {
                let rivals = others.iter().filter(|name| layout::is_rival(name));
                return Err(conflict(format!(
                    "`{}` already holds other weights: {}",
                    folder.display(),
                    some_of(rivals)
                )));
            }
        }
    }
    Ok(())
}

fn conflict(message: String) -> Error {
    Error::new(ErrorKind::Conflict, message, "mega replaces only what it wrote: move that away, or use another folder")
}

impl Destination {
    /// Waits for another writer for as long as it makes progress.
    pub async fn lock(context: &Context, folder: PathBuf) -> Result<Self> {
        let lock = Stage::open_folder(&folder)?;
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
                return Err(Error::new(ErrorKind::Conflict, message, "end that process, or use another folder"));
            }
            tokio::time::sleep(Duration::from_millis(50)).await;
        }
        Ok(Self { stage: Stage::new(&folder, STAGE, lock) })
    }

    /// Stages a copy of `file`, which is whole.
    pub fn copy(&self, file: &ModelFile) -> Result<()> {
        let mut to = self.stage.create(&file.name)?;
        let copied = file.with_whole(|mut from, _| {
            from.rewind()?;
            if io::copy(&mut from, &mut to)? != file.size {
                return Err(io::ErrorKind::UnexpectedEof.into());
            }
            to.sync_all()
        })?;
        file.check_unwritten()?;
        copied.map_err(|error| self.stage.failure(&file.name, &error))
    }

    /// The ledger's row for a staged file. One that is in its way and is not ours is taken over only if it has the same
    /// bytes.
    pub fn admit(&self, name: &str, key: String, is_ours: bool) -> Result<Copied> {
        let (path, target) = (self.stage.path.join(name), self.stage.folder.join(name));
        if !is_ours && target.symlink_metadata().is_ok() && !have_same_bytes(&path, &target).unwrap_or(false) {
            return Err(conflict(format!("`{}` exists, and differs from the model's", target.display())));
        }
        Ok(Copied { key, stamp: stamp(&path).map_err(|error| self.stage.failure(name, &error))? })
    }

    /// Moves the `staged` files in, in their order.
    pub fn swap(&self, ledger: Copies, superseded: &[String], staged: &[String]) -> Result<()> {
        self.try_swap(ledger, superseded, staged)
            .map_err(|error| Error::io("write to", self.stage.folder.display(), &error))
    }

    fn try_swap(&self, mut ledger: Copies, superseded: &[String], staged: &[String]) -> io::Result<()> {
        if superseded.is_empty() && staged.is_empty() {
            return Ok(());
        }
        // Until the end, the ledger lists both, so that a run after a kill knows what is ours.
        self.write_ledger(ledger.clone())?;
        for name in staged.iter().rev().chain(superseded) {
            fs::remove_file(self.stage.folder.join(name))
                .or_else(|error| if error.kind() == NotFound { Ok(()) } else { Err(error) })?;
        }
        File::open(&self.stage.folder)?.sync_all()?;
        for name in staged {
            let path = self.stage.folder.join(name);
            os::create_parent(&path)?;
            fs::rename(self.stage.path.join(name), path)?;
        }
        ledger.retain(|name, _| self.stage.folder.join(name).exists());
        self.write_ledger(ledger)
    }

    fn write_ledger(&self, files: Copies) -> io::Result<()> {
        let path = self.stage.path.join(LEDGER);
        os::create_parent(&path)?;
        fs::write(&path, serde_json::to_vec_pretty(&Ledger { version: 1, files })?)?;
        File::open(&path)?.sync_all()?;
        fs::rename(path, self.stage.folder.join(LEDGER))?;
        File::open(&self.stage.folder)?.sync_all()
    }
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
