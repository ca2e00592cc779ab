//! Copying a model's files into a folder of the user's.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::Need;
use super::files::Files;
use super::ledger::{Copied, Copies, Destination, check_chosen, read_ledger};
use crate::context::Context;
use crate::runtime::blocking;
use crate::transfer::{self, ModelFile, Plan};
use crate::{Result, os};

/// Copies `files`, which are those of `model` that are whole. With `verify`, the copies that are there are read too.
pub(super) async fn copy_to(
    context: &Arc<Context>,
    model: &Files,
    files: &[Arc<ModelFile>],
    variant: Option<&str>,
    to: &Path,
    verify: bool,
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
    let mut checked = outdated(&folder, files);
    let mut damaged = Vec::new();
    for file in files.iter().filter(|file| verify && !contains(&checked, file)) {
        if !transfer::is_intact_copy(file, &folder.join(&file.name)).await? {
            let path = folder.join(&file.name).display().to_string();
            context.warn(&path, format!("`{path}` is damaged, and is copied again"));
            damaged.push(file.clone());
        }
    }
    checked.extend(damaged.iter().cloned());
    check(checked.iter().collect()).await?;
    let destination = Arc::new(Destination::lock(context, folder.clone()).await?);
    let (outdated, old) = (outdated(&folder, files), read_ledger(&folder));
    let stale: Vec<_> =
        files.iter().filter(|file| contains(&outdated, file) || contains(&damaged, file)).cloned().collect();
    check(stale.iter().filter(|file| !contains(&checked, file)).collect()).await?;

    let superseded = superseded(&folder, &old, model);
    if !model.beside && files.len() == model.needed(Need::Everything).len() {
        let ours: Vec<_> = model.needed(Need::Weights).iter().map(|file| file.name.clone()).collect();
        check_chosen(&folder, &ours, &superseded, variant)?;
    }
    let (mut new, mut staged) = (old.clone(), Vec::new());
    for file in stale {
        let (destination, name, is_ours) = (destination.clone(), file.name.clone(), old.contains_key(&file.name));
        let stage =
            move || destination.copy(&file).and_then(|()| destination.admit(&file.name, file.key.to_string(), is_ours));
        new.insert(staged.push_mut(name).clone(), blocking(stage).await?);
    }
    blocking(move || destination.swap(new, &superseded, &staged)).await.map(|()| folder)
}

fn contains(files: &[Arc<ModelFile>], file: &Arc<ModelFile>) -> bool {
    files.iter().any(|other| Arc::ptr_eq(file, other))
}

/// Those of `files` of which the folder has no untouched copy.
fn outdated(folder: &Path, files: &[Arc<ModelFile>]) -> Vec<Arc<ModelFile>> {
    let ledger = read_ledger(folder);
    let is_current = |file: &ModelFile| {
        ledger
            .get(&file.name)
            .is_some_and(|copied| copied.key == file.key.to_string() && copied.is_untouched(&folder.join(&file.name)))
    };
    files.iter().filter(|file| !is_current(file)).cloned().collect()
}

/// The untouched copies that are not of `model`. A folder's model takes the place of all; a named file's only adds.
fn superseded(folder: &Path, ledger: &Copies, model: &Files) -> Vec<String> {
    let files = model.needed(Need::Everything);
    let keys: BTreeMap<_, _> = files.iter().map(|file| (&file.name, file.key.to_string())).collect();
    let is_superseded = |(name, copied): &(&String, &Copied)| {
        keys.get(name).map_or(!model.beside, |key| *key != copied.key) && copied.is_untouched(&folder.join(name))
    };
    ledger.iter().filter(is_superseded).map(|(name, _)| name.clone()).collect()
}
