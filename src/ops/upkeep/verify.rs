//! Reading the cache against its CRCs, and fetching again what fails.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use mega_cache::{CardFile, Counts, Entry, Key, Model, block_count, block_range};
use serde::Serialize;

use super::{Cache, choose, version};
use crate::base::error::some_of;
use crate::base::os;
use crate::base::ranges::length;
use crate::base::runtime::{all, blocking, stoppable};
use crate::context::Context;
use crate::model::{CacheName, recall_files};
use crate::transfer::{self, Goal, Plan, Recheck};
use crate::{Error, ErrorKind, Result, Source};

/// What a check of the cache found.
#[derive(Clone, Debug, Default, Serialize)]
#[non_exhaustive]
pub struct CacheAudit {
    /// Bytes that were read.
    pub checked: u64,
    /// A file that several models share is named once for each.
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
    /// Fails as `corrupt` if damage is left.
    pub fn check(&self) -> Result<()> {
        let left = self.damaged.iter().filter(|damage| !damage.repaired);
        let left: Vec<_> = left.map(|damage| format!("{} of {}", damage.file, damage.source)).collect();
        let hint = "`mega cache verify --repair` or the next load fetches the bad blocks, if the store still has them";
        let error = || Error::new(ErrorKind::Corrupt, format!("the cache's {} is damaged", some_of(&left)), hint);
        if left.is_empty() { Ok(()) } else { Err(error()) }
    }
}

impl Cache {
    /// Reads every cached block of `models`, or of all if there are none. With `repair`, fetches the bad ones again.
    /// Damage is in the result; see [`CacheAudit::check`].
    pub async fn verify(&self, models: Vec<Source>, repair: bool) -> Result<CacheAudit> {
        let find = |cache: &mega_cache::Cache, names: Vec<CacheName>| {
            let survey = cache.survey()?;
            let named = choose(&survey, &names)?.into_iter().map(|(model, name)| (model.clone(), Some(name.clone())));
            let all = survey.models.iter().filter(|_| names.is_empty()).map(|model| (model.clone(), None));
            Ok(named.chain(all).collect())
        };
        let models = self.with(models, find).await?;
        self.context.spawn(verify(self.context.clone(), models, repair))?.await
    }
}

async fn verify(context: Arc<Context>, models: Vec<(Model, Option<CacheName>)>, repair: bool) -> Result<CacheAudit> {
    let mut seen = HashSet::new();
    let files = models.iter().flat_map(|(model, _)| &model.card.files).filter(|file| seen.insert(&file.entry));
    let files: Vec<_> = files.cloned().collect();
    context.reporter.add_total(files.iter().fold(0, |sum, file| file.size.saturating_add(sum)));
    let checks = files.iter().map(|file| {
        let (context, file) = (context.clone(), file.clone());
        stoppable(move |stop| check(&context, &file, stop))
    });
    let checks = all(checks.collect(), os::cores().max(8)).await?;
    let mut audit = CacheAudit { checked: checks.iter().map(|(bytes, _)| bytes).sum(), damaged: Vec::new() };
    let bad: HashMap<&Key, _> = files.iter().map(|file| &file.entry).zip(checks.into_iter().map(|c| c.1)).collect();

    let mut mended = HashSet::new();
    for (model, name) in models.iter().filter(|_| repair) {
        for file in model.card.files.iter().filter(|file| !bad[&file.entry].is_empty()) {
            if mended.contains(&file.entry) {
                continue;
            }
            match mend(&context, model, name.as_ref(), file, &bad[&file.entry]).await {
                Ok(()) => _ = mended.insert(&file.entry),
                Err(error) => {
                    context.reporter.warn(&error.to_string(), format!("cannot repair: {error}; {}", error.hint()))
                }
            }
        }
    }
    context.update_cache_counters(Counts::default());
    for (model, _) in &models {
        audit.damaged.extend(model.card.files.iter().filter(|file| !bad[&file.entry].is_empty()).map(|file| {
            let (source, blocks) = (model.card.source.clone(), bad[&file.entry].len());
            let (file, repaired) = (file.name.clone(), mended.contains(&file.entry));
            CacheDamage { source, version: version(model), file, blocks, repaired }
        }));
    }
    Ok(audit)
}

/// The bytes that were read, and the blocks that are bad.
fn check(context: &Context, file: &CardFile, stop: &AtomicBool) -> Result<(u64, Vec<usize>)> {
    let (mut bytes, mut bad, mut buffer) = (0, Vec::new(), Vec::new());
    let entry = transfer::is_within_limit(file.size).then(|| context.cache.find(&file.entry, file.size));
    let Some(entry) = entry.transpose()?.flatten() else {
        context.reporter.add_done(file.size);
        return Ok((bytes, bad));
    };
    for block in (0..block_count(file.size)).take_while(|_| !stop.load(Relaxed)) {
        // A writer may have started the block again under the first read.
        let mut is_good = || entry.read(block, &mut buffer) && (entry.is_checked(block) || !entry.is_frozen());
        bad.extend(Some(block).filter(|_| !is_good() && !is_good()));
        let range = block_range(file.size, block);
        context.reporter.add_done(length(&range));
        bytes += buffer.len() as u64;
    }
    if bad.is_empty() && is_too_long(&entry, file.size) {
        bad.push(block_count(file.size).saturating_sub(1));
    }
    Ok((bytes, bad))
}

fn is_too_long(entry: &Entry, size: u64) -> bool {
    entry.metadata().is_ok_and(|meta| meta.len() > size)
}

async fn mend(
    context: &Arc<Context>,
    model: &Model,
    name: Option<&CacheName>,
    file: &CardFile,
    blocks: &[usize],
) -> Result<()> {
    let _hold = context.hold(&model.id).await;
    let files = recall_files(context, model, name).await?;
    let Some(known) = files.iter().find(|known| *known.entry_key() == file.entry) else {
        // It is the manifest, of which the records have another copy.
        return Ok(context.cache.find(&file.entry, file.size)?.map_or(Ok(()), |entry| entry.discard())?);
    };
    if known.is_unpinned() {
        let message = format!("the store cannot say whether `{}` is still the version that is cached", known.label);
        return Err(Error::new(ErrorKind::Unsupported, message, "prefetch the model again"));
    }
    context.reporter.mute(&known.label);
    let entry = known.entry();
    if blocking(move || entry.is_some_and(|entry| entry.is_frozen() || entry.is_complete())).await {
        return transfer::store(context, vec![Plan::whole(known).quietly()], true).await.map(drop);
    }
    let mut plan = Plan::new(known);
    blocks.iter().for_each(|block| plan.keep(block_range(file.size, *block)));
    transfer::run(context, vec![plan], Goal::Cache(Recheck::All)).await.map(drop)
}
