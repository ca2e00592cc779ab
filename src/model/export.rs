//! Copying a model into a folder of the user's.
//!
//! The copies are staged first. Then the files that they supersede are removed, and only then are they moved in, the
//! index last. So the folder holds the old version, or the new, or visibly lacks files; never a mixture.

use std::collections::BTreeMap;
use std::fs::{self, File, TryLockError};
use std::io::{self, ErrorKind::NotFound, Seek};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};

use crate::context::Context;
use crate::runtime::blocking;
use crate::transfer::{self, ModelFile, Plan};
use crate::{Error, ErrorKind, Result, os};

const STAGE: &str = ".mega-staging";
const LEDGER: &str = ".mega-files.json";

/// The files that mega has put in the folder: the only ones that it will remove. Its serialised form is fixed.
#[derive(Serialize, Deserialize)]
struct Ledger {
    version: u32,
    files: BTreeMap<String, Copied>,
}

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

pub(super) async fn copy_to(context: &Arc<Context>, files: &[Arc<ModelFile>], to: &Path) -> Result<PathBuf> {
    let destination = Arc::new(Destination::lock(context, os::absolute(to)?).await?);
    let old = destination.ledger();
    let (mut new, mut stale) = (BTreeMap::new(), Vec::new());
    for file in files {
        match old.get(&file.name).filter(|copied| Some(*copied) == destination.describe(file, "").ok().as_ref()) {
            Some(copied) => drop(new.insert(file.name.clone(), copied.clone())),
            // A local source may be the destination itself.
            None if file.is_at(&destination.folder.join(&file.name)) => {}
            None => stale.push(file.clone()),
        }
    }
    // The copying is left to the kernel, which can share extents, so the CRCs are checked beforehand.
    transfer::store(context, stale.iter().map(|file| Plan::whole(file).quietly()).collect(), true).await?;
    for file in stale.iter().cloned() {
        let (destination, name) = (destination.clone(), file.name.clone());
        new.insert(name, blocking(move || destination.stage(&file)).await?);
    }
    let kept: Vec<_> = files.iter().map(|file| file.name.clone()).collect();
    blocking(move || {
        let swapped = destination.swap(old, new, &kept, &stale);
        swapped
            .map(|()| destination.folder.clone())
            .map_err(|e| Error::io("write to", destination.folder.display(), &e))
    })
    .await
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

    fn ledger(&self) -> BTreeMap<String, Copied> {
        let stored = fs::read(self.folder.join(LEDGER)).ok().and_then(|bytes| serde_json::from_slice(&bytes).ok());
        let mut files =
            stored.filter(|ledger: &Ledger| ledger.version == 1).map(|ledger| ledger.files).unwrap_or_default();
        files.retain(|name, _| mega_cache::is_safe_name(name));
        files
    }

    /// The copy of `file` in the folder, or in the part of it called `area`.
    fn describe(&self, file: &ModelFile, area: &str) -> io::Result<Copied> {
        let meta = fs::metadata(self.folder.join(area).join(&file.name))?;
        Ok(Copied { key: file.key.to_string(), stamp: os::stamp(&meta) })
    }

    fn stage(&self, file: &ModelFile) -> Result<Copied> {
        let path = self.folder.join(STAGE).join(&file.name);
        let copy = |mut from: &File| {
            create_parent(&path)?;
            let mut to = File::create(&path)?;
            from.rewind()?;
            if io::copy(&mut from, &mut to)? != file.size {
                return Err(io::ErrorKind::UnexpectedEof.into());
            }
            to.sync_all()
        };
        let copied = file.with_whole(copy).and_then(|()| self.describe(file, STAGE));
        file.check_unwritten()?;
        copied.map_err(|error| Error::io("write", self.folder.join(&file.name).display(), &error))
    }

    fn swap(
        &self,
        mut old: BTreeMap<String, Copied>,
        new: BTreeMap<String, Copied>,
        kept: &[String],
        staged: &[Arc<ModelFile>],
    ) -> io::Result<()> {
        if old == new && staged.is_empty() {
            return Ok(());
        }
        old.retain(|name, _| !kept.contains(name));
        // Until the end, the ledger lists both, so that a run after a kill knows what to remove.
        self.write_ledger(old.clone().into_iter().chain(new.clone()).collect())?;
        for name in staged.iter().rev().map(|file| &file.name).chain(old.keys()) {
            fs::remove_file(self.folder.join(name))
                .or_else(|error| if error.kind() == NotFound { Ok(()) } else { Err(error) })?;
        }
        File::open(&self.folder)?.sync_all()?;
        for file in staged {
            let path = self.folder.join(&file.name);
            create_parent(&path)?;
            fs::rename(self.folder.join(STAGE).join(&file.name), path)?;
        }
        self.write_ledger(new)
    }

    fn write_ledger(&self, files: BTreeMap<String, Copied>) -> io::Result<()> {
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
