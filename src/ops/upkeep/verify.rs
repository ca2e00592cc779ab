//! `mega cache verify`: reads cached blocks against their CRCs, and can fetch the bad ones again.
//!
//! A file that several models share is read once and repaired once. Damage is a result, not an error, and a repair that
//! fails is only a warning, so one run reports everything.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use mega_cache::{CatalogFile, Counts, Entry, Key, ModelVersion, block_count, block_range};
use serde::Serialize;

use super::cache::Cache;
use super::listing::version_id;
use super::select::select;
use crate::base::error::some_of;
use crate::base::os;
use crate::base::ranges::length;
use crate::base::runtime::{all, blocking, stoppable};
use crate::context::Context;
use crate::resolve::{CacheName, cached_files};
use crate::transfer::{self, Goal, Plan, Recheck};
use crate::{Error, ErrorKind, Result, Source};

/// What a check of the cache found.
#[derive(Clone, Debug, Default, Serialize)]
#[non_exhaustive]
pub struct CacheAudit {
    /// How many bytes were read.
    pub checked: u64,
    /// The damaged files. A file that several models share is listed once for each.
    pub damaged: Vec<CacheDamage>,
}

/// A cached file that fails its CRCs.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct CacheDamage {
    /// Its model's URL or path.
    pub source: String,
    /// Its model's version.
    pub version: String,
    /// Its path in the model.
    pub file: String,
    /// How many of its blocks are bad.
    pub blocks: usize,
    /// Whether they have been fetched again.
    pub repaired: bool,
}

impl CacheAudit {
    /// Fails with [`ErrorKind::Corrupt`] if any damage has not been repaired.
    pub fn check(&self) -> Result<()> {
        let left = self.damaged.iter().filter(|damage| !damage.repaired);
        let left: Vec<_> = left.map(|damage| format!("{} of {}", damage.file, damage.source)).collect();
        if left.is_empty() {
            return Ok(());
        }
        let hint = "`mega cache verify --repair` or the next load fetches the bad blocks, if the store still has them";
        Err(Error::new(ErrorKind::Corrupt, format!("the cache's {} is damaged", some_of(&left)), hint))
    }
}

impl Cache {
    /// Reads every cached block of `models`, or of all models if that is empty. With `repair`, fetches the bad blocks
    /// again.
    ///
    /// Damage does not make this fail. It is listed in the result, and [`CacheAudit::check`] turns it into an error.
    pub async fn verify(&self, models: Vec<Source>, repair: bool) -> Result<CacheAudit> {
        let find = |cache: &mega_cache::Cache, names: Vec<CacheName>| {
            let inventory = cache.inventory()?;
            if names.is_empty() {
                return Ok(inventory.models.iter().map(|model| (model.clone(), None)).collect());
            }
            let selected = select(&inventory, &names)?;
            Ok(selected.into_iter().map(|(model, name)| (model.clone(), Some(name.clone()))).collect())
        };
        let models = self.run_blocking(models, find).await?;
        self.context.spawn(verify(self.context.clone(), models, repair))?.await
    }
}

/// Checks `models`, each of which comes with the name that the user gave for it, if any.
async fn verify(
    context: Arc<Context>,
    models: Vec<(ModelVersion, Option<CacheName>)>,
    repair: bool,
) -> Result<CacheAudit> {
    let mut seen = HashSet::new();
    let files = models.iter().flat_map(|(model, _)| &model.catalog_entry.files).filter(|file| seen.insert(&file.entry));
    let files: Vec<_> = files.cloned().collect();
    context.reporter.add_total(files.iter().fold(0, |sum, file| file.size.saturating_add(sum)));
    let checks = files.iter().map(|file| {
        let (context, file) = (context.clone(), file.clone());
        stoppable(move |stop| check_file(&context, &file, stop))
    });
    let checks = all(checks.collect(), os::cores().max(8)).await?;
    let checked = checks.iter().map(|check| check.bytes_read).sum();
    let bad_blocks: HashMap<&Key, _> =
        files.iter().zip(checks).map(|(file, check)| (&file.entry, check.bad_blocks)).collect();

    let mut repaired = HashSet::new();
    if repair {
        for (model, name) in &models {
            for file in &model.catalog_entry.files {
                let blocks = &bad_blocks[&file.entry];
                if blocks.is_empty() || repaired.contains(&file.entry) {
                    continue;
                }
                if let Err(error) = repair_file(&context, model, name.as_ref(), file, blocks).await {
                    context.reporter.warn(&error.to_string(), format!("cannot repair: {error}; {}", error.hint()));
                } else {
                    repaired.insert(&file.entry);
                }
            }
        }
    }
    context.update_cache_counters(Counts::default());

    let mut damaged = Vec::new();
    for (model, _) in &models {
        for file in model.catalog_entry.files.iter().filter(|file| !bad_blocks[&file.entry].is_empty()) {
            damaged.push(CacheDamage {
                source: model.catalog_entry.source.clone(),
                version: version_id(model),
                file: file.name.clone(),
                blocks: bad_blocks[&file.entry].len(),
                repaired: repaired.contains(&file.entry),
            });
        }
    }
    Ok(CacheAudit { checked, damaged })
}

/// What reading one cached file found.
#[derive(Default)]
struct FileCheck {
    bytes_read: u64,
    bad_blocks: Vec<usize>,
}

/// Reads the cached blocks of `file` against their CRCs, until `stop` is set.
fn check_file(context: &Context, file: &CatalogFile, stop: &AtomicBool) -> Result<FileCheck> {
    let mut check = FileCheck::default();
    let entry =
        if crate::file::is_within_limit(file.size) { context.cache.find(&file.entry, file.size)? } else { None };
    let Some(entry) = entry else {
        context.reporter.add_done(file.size);
        return Ok(check);
    };
    let mut buffer = Vec::new();
    for block in (0..block_count(file.size)).take_while(|_| !stop.load(Relaxed)) {
        // A block may be missing from an entry that is still being filled, but not from a frozen one.
        let mut is_good = || entry.read(block, &mut buffer) && (entry.is_checked(block) || !entry.is_frozen());
        // A block is bad only if it fails twice, since a writer may have restarted it during the first read.
        let has_passed = (0..2).any(|_| is_good());
        if !has_passed {
            check.bad_blocks.push(block);
        }
        context.reporter.add_done(length(&block_range(file.size, block)));
        check.bytes_read += buffer.len() as u64;
    }
    // No CRC covers bytes past the end of the file, so they count as damage to the last block.
    if check.bad_blocks.is_empty() && is_too_long(&entry, file.size) {
        check.bad_blocks.push(block_count(file.size).saturating_sub(1));
    }
    Ok(check)
}

fn is_too_long(entry: &Entry, size: u64) -> bool {
    entry.metadata().is_ok_and(|meta| meta.len() > size)
}

/// Fetches the bad `blocks` of `file` from the store of `model`.
async fn repair_file(
    context: &Arc<Context>,
    model: &ModelVersion,
    name: Option<&CacheName>,
    file: &CatalogFile,
    blocks: &[usize],
) -> Result<()> {
    let _hold = context.hold(&model.id).await;
    let files = cached_files(context, model, name).await?;
    let Some(known) = files.iter().find(|known| *known.entry_key() == file.entry) else {
        // The file is the manifest. The model's record has another copy of it, so the entry can simply be dropped.
        if let Some(entry) = context.cache.find(&file.entry, file.size)? {
            entry.discard()?;
        }
        return Ok(());
    };
    if known.lacks_etag() {
        let message = format!("the store cannot say whether `{}` is still the version that is cached", known.label);
        return Err(Error::new(ErrorKind::Unsupported, message, "prefetch the model again"));
    }
    // The audit reports this damage, so the transfer need not warn about it.
    context.reporter.mute(&known.label);
    let entry = known.entry();
    if blocking(move || entry.is_some_and(|entry| entry.is_frozen() || entry.is_complete())).await {
        return transfer::cache_and_seal(context, vec![Plan::whole(known).uncounted()], true).await.map(drop);
    }
    let mut plan = Plan::new(known);
    for block in blocks {
        plan.add_uncounted(block_range(file.size, *block));
    }
    transfer::run(context, vec![plan], Goal::Cache(Recheck::All)).await.map(drop)
}
