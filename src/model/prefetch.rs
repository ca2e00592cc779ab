//! A model onto local disk, as a folder.

use std::collections::HashSet;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use mega_cache::{Belonging, Hold, Key};

use super::export::Export;
use super::files::Files;
use super::pin::Pinned;
use super::record::version_key;
use super::source::Place;
use super::{FileChoice, Model, Need, Pattern, Source, claims_to_be_weights, header_of, settle};
use crate::base::runtime::{all, blocking};
use crate::context::Context;
use crate::format::manifest::MANIFEST;
use crate::format::{layout, refuse_pointer};
use crate::transfer::{self, Goal, Plan, Recheck, SourceFile, Trail};
use crate::{DirectIo, Error, ErrorKind, Result};

/// How to prefetch. Start from the default, and set fields.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct PrefetchOptions {
    /// Copy the files to this folder too, and return it. Changes made there cannot reach the cache.
    pub to: Option<PathBuf>,
    /// With `to`: replace files there that mega did not write, or that have been edited since.
    pub force: bool,
    /// Which files of the folder, if not the default ones.
    pub choice: FileChoice,
    /// Fetch only the blocks of tensors that match one of these. The folder then lacks the shards that are not whole.
    pub include: Vec<Pattern>,
    /// Read what is cached already, and fetch again what fails its CRC. This is the default; without it, only its
    /// size and time are checked.
    pub verify: bool,
    /// Keep the model from eviction, until it is unpinned.
    pub pin: bool,
    /// Nothing is about to read the files, so they need not stay in the page cache.
    pub(crate) is_for_later: bool,
    /// For a watch: a stale version will do, though it is not pinned.
    pub(crate) accepts_stale: bool,
    /// For a watch: the [version](HeldFolder::version) that has been verified lately, and need not be again.
    pub(crate) verified: Option<Key>,
}

impl Default for PrefetchOptions {
    fn default() -> Self {
        Self {
            to: None,
            force: false,
            choice: FileChoice::default(),
            include: Vec::new(),
            verify: true,
            pin: false,
            is_for_later: false,
            accepts_stale: false,
            verified: None,
        }
    }
}

impl PrefetchOptions {
    /// A pin or a copy outlasts an outage, and would put an old version in the place of a newer one.
    pub(crate) fn needs_latest(&self) -> bool {
        (self.pin || self.to.is_some()) && !self.accepts_stale
    }
}

/// A model's local folder, which is not evicted while this lives.
#[derive(Debug)]
pub struct HeldFolder {
    path: PathBuf,
    /// Both by their paths below the folder.
    shards: Vec<String>,
    indexes: Vec<String>,
    first_part: Option<String>,
    left_out: Vec<String>,
    pub(crate) hold: Option<Arc<Hold>>,
    is_stale: bool,
    /// Names its files together.
    #[cfg_attr(not(feature = "cli"), expect(dead_code))]
    pub(crate) version: Key,
}

impl HeldFolder {
    /// Where it is.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// Whether it holds a cached version that the store has not confirmed as the latest.
    pub fn is_stale(&self) -> bool {
        self.is_stale
    }

    /// The first of its weight files, for tools that take a file. The folder itself if it has none.
    pub fn first_weights(&self) -> PathBuf {
        self.first_part.as_ref().map_or(self.path.clone(), |name| self.path.join(name))
    }

    /// The weight files that were chosen, and their indexes, by their paths below the folder.
    #[doc(hidden)]
    pub fn weights(&self) -> (&[String], &[String]) {
        (&self.shards, &self.indexes)
    }

    /// The paths below the source that it lacks. One that ends in a slash stands for a whole folder.
    pub fn left_out(&self) -> &[String] {
        &self.left_out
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
        let export = Export::prepare(context, &pin.files, pin.variant.as_deref(), &options).await?;
        let mut files = pin.files.needed(Need::Everything);
        let version = version_key(&files);
        let verify = options.verify && options.verified.as_ref() != Some(&version);
        let shard_names: HashSet<_> = self.0.shards.iter().map(|shard| &shard.file.name).collect();
        let is_shard = |file: &Arc<SourceFile>| shard_names.contains(&file.name);
        let mut left_out = pin.files.left_out.clone();
        if context.options.trusted_roots.is_some() {
            let is_unsigned = |file: &mut Arc<SourceFile>| layout::holds_weights(&file.name) && !is_shard(file);
            left_out.extend(files.extract_if(.., is_unsigned).map(|file| file.name.clone()));
        }
        let spares_memory = options.is_for_later && options.to.is_none() && context.options.direct_io != DirectIo::Off;
        let (trail, mut fetched) = (spares_memory.then(Arc::<Trail>::default), false);
        if !options.include.is_empty() {
            // A part that is asked for is worth evicting for, however large the whole is.
            files.iter().for_each(|file| file.footprint.store(0, Relaxed));
            let plans =
                self.plan_included(&options.include)?.into_iter().map(|plan| plan.leaving(trail.as_ref())).collect();
            let recheck = if verify { Recheck::Unseen } else { Recheck::Unsealed };
            fetched = transfer::run(context, plans, Goal::Cache(recheck)).await?.fetched;
            let is_unwanted = |file: &mut Arc<SourceFile>| {
                let is_extra = layout::holds_weights(&file.name) && !file.name.contains('/');
                (is_shard(file) || is_extra) && !file.is_on_disk()
            };
            let partial: Vec<_> = files.extract_if(.., is_unwanted).map(|file| file.name.clone()).collect();
            if !partial.is_empty() {
                let names = crate::base::error::some_of(&partial);
                let message =
                    format!("the chosen tensors are cached, but the folder lacks {names}, of which the rest is not");
                context.reporter.warn(&format!("included {}", pin.files.folder), message);
            }
            left_out.extend(partial);
        }
        let is_counted = |file: &Arc<SourceFile>| !options.include.is_empty() && is_shard(file);
        let plan = |file| if is_counted(file) { Plan::whole(file).quietly() } else { Plan::whole(file) };
        let plans = files.iter().map(|file| plan(file).leaving(trail.as_ref())).collect();
        fetched |= transfer::store(context, plans, verify).await?.fetched;
        // A local file would be read for nothing, since there is nowhere to note that it has passed.
        let is_signed = context.options.trusted_roots.is_some();
        let is_audited = matches!(pin.files.folder, Place::Local(_)) && (verify || options.to.is_some());
        let is_due = |file: &SourceFile| is_signed || file.is_on_disk() && (file.info().is_some() || is_audited);
        let due = (0..self.0.shards.len()).filter(|shard| is_due(&self.0.shards[*shard].file));
        fetched |= self.prove(due.collect(), is_audited).await?;
        if is_audited {
            check_local_companions(context, &pin.files).await?;
        }
        let is_in_place = matches!(pin.files.folder, Place::Local(_)) && options.to.is_none();
        if !is_in_place || pin.files.is_plain {
            all(files.iter().filter(|file| !is_shard(file)).map(check_whole).collect(), 16).await?;
        }
        self.confirm(fetched).await?;
        context.reporter.meters.calls.add_bytes(files.iter().map(|file| file.size).sum());
        let (cache, entries) = (context.cache.clone(), Vec::from_iter(files.iter().filter_map(|file| file.entry())));
        blocking(move || cache.sync_sealed(&entries)).await?;

        let path = match (export, &pin.files.folder) {
            (Some(export), _) => export.finish(&files).await?,
            (None, Place::Local(folder)) => folder.clone(),
            (None, Place::Remote(_)) => link(context, pin, files).await?,
        };
        pin.remember(true).await?;
        if options.pin && (!pin.recalled || context.options.offline) {
            pin.pin_in_cache().await?;
        }
        context.charge_small_files().await;
        let names = |files: &[Arc<SourceFile>]| files.iter().map(|file| file.name.clone()).collect();
        let (shards, indexes, hold) = (names(&pin.files.shards), names(&pin.files.indexes), pin.hold.clone());
        left_out.retain(|_| !is_in_place);
        left_out.sort();
        let first_part =
            pin.parts().iter().map(|file| file.name.clone()).min_by_key(|name| !layout::holds_weights(name));
        Ok(HeldFolder { path, shards, indexes, first_part, left_out, hold, is_stale: pin.recalled, version })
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

/// Fails if `file`, which is on disk and is not among the shards, is named like weights and provably lacks them.
pub(super) async fn check_whole(file: &Arc<SourceFile>) -> Result<()> {
    const POINTER_SIZES: std::ops::Range<u64> = 100..300;
    if POINTER_SIZES.contains(&file.size) && file.check_not_rejected().is_ok() {
        match refuse_pointer(&transfer::read_range(file, 0..file.size).await?.0, &file.label) {
            Err(error) if layout::holds_weights(&file.name) => return Err(error),
            Err(error) => file.context.reporter.warn(&file.label, error.to_string()),
            Ok(()) => {}
        }
    }
    if !layout::is_weight_file(&file.name) || !claims_to_be_weights(file).await? {
        return Ok(());
    }
    match header_of(file).await {
        Err(error) if error.kind() == ErrorKind::Corrupt => Err(error),
        _ => Ok(()),
    }
}

/// Checks the config and tokenizer files of a local folder against its manifest. One that is newer than that is an edit.
async fn check_local_companions(context: &Arc<Context>, files: &Files) -> Result<()> {
    let Place::Local(folder) = &files.folder else { return Ok(()) };
    let modified = |name: &str| folder.join(name).metadata().and_then(|meta| meta.modified()).ok();
    let is_covered = |file: &&Arc<SourceFile>| file.sums().is_some() && modified(&file.name) <= modified(MANIFEST);
    let plans = files.companions.iter().flatten().filter(is_covered).map(|file| Plan::whole(file).quietly());
    transfer::run(context, plans.collect(), Goal::Cache(Recheck::All)).await.map(drop)
}

/// Brings only the companions onto local disk, and returns their folder.
pub(crate) async fn companions(context: Arc<Context>, source: Source) -> Result<PathBuf> {
    let (address, selection) = source.with_neighbours().single()?;
    let pin = settle::open_settled(&context, &[address], &selection, Need::Companions).await?.remove(0);
    if let Place::Local(folder) = &pin.files.folder {
        return Ok(folder.clone());
    }
    let files = pin.files.needed(Need::Companions);
    pin.remember(false).await?;
    let fetched = transfer::store(&context, files.iter().map(Plan::whole).collect(), true).await?.fetched;
    pin.confirm(fetched).await?;
    let folder = link(&context, &pin, files).await;
    context.charge_small_files().await;
    folder
}

/// An unpinned file is a new entry on each run. Going by its content keeps the folder, whose links then move on.
fn folder_key(files: &[Arc<SourceFile>]) -> Key {
    let part = |file: &Arc<SourceFile>| match file.entry().filter(|_| file.is_unpinned()) {
        Some(entry) => format!(
            "{} {}",
            file.label,
            entry.fills().iter().map(|fill| format!("{:08x}", fill.crc)).collect::<String>()
        ),
        None => format!("{} {}", file.key, file.name),
    };
    Key::of(files.iter().map(part))
}

async fn link(context: &Context, pin: &Pinned, files: Vec<Arc<SourceFile>>) -> Result<PathBuf> {
    let (cache, key) = (context.cache.clone(), folder_key(&files));
    pin.attach(Belonging::folder(&key)).await;
    let link = move || {
        let entries = files.iter().map(|file| Ok((&*file.name, file.entry().ok_or_else(|| file.lost())?)));
        Ok(cache.link_folder(&key, &entries.collect::<Result<Vec<_>>>()?)?)
    };
    blocking(link).await
}
