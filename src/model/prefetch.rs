//! A model onto local disk, as a folder.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use mega_cache::{Belonging, Hold};

use super::pin::Pinned;
use super::source::Place;
use super::{Model, Need, Pattern, Source, export};
use crate::context::Context;
use crate::runtime::blocking;
use crate::transfer::{self, Goal, ModelFile, Plan, Trail};
use crate::{DirectIo, Error, Result};

/// How to prefetch. Start from the default, and set fields.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct PrefetchOptions {
    /// Copy the files to this folder too, and return it. Changes made there cannot reach the cache.
    pub to: Option<PathBuf>,
    /// Fetch only the blocks of tensors that match one of these. The folder then lacks the shards that are not whole.
    pub include: Vec<Pattern>,
    /// Read what is cached already, and fetch again what fails its CRC. Otherwise its size and time are checked.
    pub verify: bool,
    /// Keep the model from eviction, until it is unpinned.
    pub pin: bool,
    /// Nothing is about to read the files, so they need not stay in the page cache.
    pub(crate) is_for_later: bool,
}

/// A model's local folder, which is not evicted while this lives.
#[derive(Debug)]
pub struct HeldFolder {
    path: PathBuf,
    first_shard: String,
    hold: Option<Arc<Hold>>,
    /// Whether its version is the cache's word rather than the store's.
    #[cfg_attr(not(feature = "cli"), expect(dead_code))]
    pub(crate) is_recalled: bool,
}

impl HeldFolder {
    /// Where it is.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// The first of its weight files, for tools that take a file.
    pub fn first_weights(&self) -> PathBuf {
        self.path.join(&self.first_shard)
    }

    /// Makes the hold outlast an `exec`, for as long as the new program keeps the descriptors that it is given.
    pub fn bequeath(&self) -> std::io::Result<()> {
        self.hold.as_ref().map_or(Ok(()), |hold| hold.bequeath())
    }
}

impl Model {
    pub(crate) async fn prefetch(self, options: PrefetchOptions) -> Result<HeldFolder> {
        self.spawn(self.clone().bring(options))?.await
    }

    async fn bring(self, options: PrefetchOptions) -> Result<HeldFolder> {
        let (context, [pin]) = (&self.0.context, &self.0.pins[..]) else {
            return Err(Error::argument("a prefetch makes one folder, from one source", "prefetch them one by one"));
        };
        let mut files = pin.files.needed(Need::Everything);
        let is_shard = |file: &Arc<ModelFile>| self.0.shards.iter().any(|shard| Arc::ptr_eq(&shard.file, file));
        let spares_memory = options.is_for_later && options.to.is_none() && context.options.direct_io != DirectIo::Off;
        let (trail, mut fetched) = (spares_memory.then(Arc::<Trail>::default), false);
        if !options.include.is_empty() {
            // A part that is asked for is worth evicting for, however large the whole is.
            files.iter().for_each(|file| file.footprint.store(0, Relaxed));
            let plans =
                self.plan_included(&options.include)?.into_iter().map(|plan| plan.leaving(trail.as_ref())).collect();
            fetched = transfer::run(context, plans, Goal::Cache { verify: options.verify }).await?.fetched;
            let left_out: Vec<_> = files.extract_if(.., |file| is_shard(file) && !file.is_on_disk()).collect();
            if !left_out.is_empty() {
                let names = crate::error::some_of(left_out.iter().map(|file| &file.name));
                let message =
                    format!("the chosen tensors are cached, but the folder lacks {names}, of which the rest is not");
                context.warn(&format!("included {}", pin.files.folder), message);
            }
        }
        let is_counted = |file: &Arc<ModelFile>| !options.include.is_empty() && is_shard(file);
        let plan = |file| if is_counted(file) { Plan::whole(file).quietly() } else { Plan::whole(file) };
        let plans = files.iter().map(|file| plan(file).leaving(trail.as_ref())).collect();
        fetched |= transfer::store(context, plans, options.verify).await?.fetched;
        // A local file would be read for nothing, since there is nowhere to note that it has passed.
        let is_signed = context.options.trusted_roots.is_some();
        let is_audited = matches!(pin.files.folder, Place::Local(_)) && (options.verify || options.to.is_some());
        let is_due = |file: &ModelFile| is_signed || file.is_on_disk() && (file.info().is_some() || is_audited);
        let due = (0..self.0.shards.len()).filter(|shard| is_due(&self.0.shards[*shard].file));
        fetched |= self.prove(due.collect(), is_audited).await?;
        self.confirm(fetched).await?;
        context.meters.calls.add_bytes(files.iter().map(|file| file.size).sum());
        let (cache, entries) = (context.cache.clone(), Vec::from_iter(files.iter().filter_map(|file| file.entry())));
        blocking(move || cache.sync_sealed(&entries)).await?;

        let path = match (options.to, &pin.files.folder) {
            (Some(to), _) => export::copy_to(context, &pin.files, &files, pin.variant.as_deref(), &to).await?,
            (None, Place::Local(folder)) => folder.clone(),
            (None, Place::Remote(_)) => link(context, pin, files).await?,
        };
        pin.remember(true).await?;
        if options.pin {
            pin.pin_in_cache().await?;
        }
        context.settle().await;
        let (first_shard, hold) = (pin.files.shards[0].name.clone(), pin.hold.clone());
        Ok(HeldFolder { path, first_shard, hold, is_recalled: pin.recalled })
    }

    fn plan_included(&self, patterns: &[Pattern]) -> Result<Vec<Plan>> {
        let mut plans = Vec::new();
        for shard in &self.0.shards {
            let (header, mut plan) = (&shard.header, None);
            let chosen =
                header.tensors.iter().zip(shard.infos()).filter(|(_, info)| Pattern::choose(patterns, &info.name));
            for (stored, _) in chosen {
                let plan = plan.get_or_insert_with(|| Plan::new(&shard.file));
                shard.ranges_of(stored).into_iter().for_each(|range| plan.add(range));
            }
            plans.extend(plan);
        }
        if plans.is_empty() { Err(Pattern::unmatched(patterns)) } else { Ok(plans) }
    }
}

/// Brings only the companions onto local disk, and returns their folder.
pub(crate) async fn companions(context: Arc<Context>, source: Source) -> Result<PathBuf> {
    let (address, selection) = source.with_neighbours().single()?;
    let pin = Pinned::open(context.clone(), address, selection, Need::Companions).await?;
    if let Place::Local(folder) = &pin.files.folder {
        return Ok(folder.clone());
    }
    let files = pin.files.needed(Need::Companions);
    pin.remember(false).await?;
    let fetched = transfer::store(&context, files.iter().map(Plan::whole).collect(), true).await?.fetched;
    pin.confirm(fetched).await?;
    let folder = link(&context, &pin, files).await;
    context.settle().await;
    folder
}

/// An unpinned file is a new entry on each run. Going by its content keeps the folder, whose links then move on.
fn folder_key(files: &[Arc<ModelFile>]) -> mega_cache::Key {
    let part = |file: &Arc<ModelFile>| match file.entry().filter(|_| file.is_unpinned()) {
        Some(entry) => format!(
            "{} {}",
            file.label,
            entry.fills().iter().map(|fill| format!("{:08x}", fill.crc)).collect::<String>()
        ),
        None => format!("{} {}", file.key, file.name),
    };
    mega_cache::Key::of(files.iter().map(part))
}

async fn link(context: &Context, pin: &Pinned, files: Vec<Arc<ModelFile>>) -> Result<PathBuf> {
    let (cache, key) = (context.cache.clone(), folder_key(&files));
    pin.attach(Belonging::folder(&key)).await;
    let link = move || {
        let entries = files.iter().map(|file| Ok((&*file.name, file.entry().ok_or_else(|| file.lost())?)));
        Ok(cache.link_folder(&key, &entries.collect::<Result<Vec<_>>>()?)?)
    };
    blocking(link).await
}
