//! Brings a model onto local disk, and hands it over as a folder that any tool can read.
//!
//! Other tools check nothing, so every file is checked here first: cached blocks against their CRCs, and weights
//! against their own checksums.

mod export;
mod held;
mod link;
mod options;

use std::collections::{BTreeSet, HashSet};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use self::export::Export;
pub use self::held::HeldFolder;
use self::link::link_folder;
pub use self::options::PrefetchOptions;
use super::weight_files::check_whole;
use crate::base::error::some_of;
use crate::base::runtime::{all, blocking};
use crate::context::Context;
use crate::file::SourceFile;
use crate::format::layout;
use crate::format::manifest::MANIFEST;
use crate::model::OpenModel;
use crate::read::{ModelReader, Thoroughness};
use crate::resolve::{Address, FileSet, Need, Pattern, Purpose, Source, check_local_folder, open_settled, version_key};
use crate::transfer::{self, Goal, PageCacheReleaser, Plan, Recheck};
use crate::{DirectIo, Error, Result};

/// Opens `source` for the files that `options` choose, and reads its headers.
pub(super) async fn open(context: Arc<Context>, source: Source, options: &PrefetchOptions) -> Result<OpenModel> {
    OpenModel::open(context, source.for_files(options.choice.clone()), options.purpose()).await
}

pub(crate) async fn prefetch(context: Arc<Context>, source: Source, options: PrefetchOptions) -> Result<HeldFolder> {
    prefetch_opened(open(context, source, &options).await?, options).await
}

pub(super) async fn prefetch_opened(model: OpenModel, options: PrefetchOptions) -> Result<HeldFolder> {
    let reader = ModelReader::new(model, Arc::default());
    reader.spawn(hand_over(reader.clone(), options))?.await
}

async fn hand_over(reader: Arc<ModelReader>, options: PrefetchOptions) -> Result<HeldFolder> {
    let context = reader.context();
    let [snapshot] = &reader.model.snapshots[..] else {
        return Err(Error::argument("a prefetch makes one folder, from one source", "prefetch them one by one"));
    };
    let export = Export::prepare(context, &snapshot.files, snapshot.variant.as_deref(), &options).await?;
    if export.as_ref().is_none_or(Export::is_in_place) {
        check_local_folder(context, &snapshot.files, Need::Everything).await?;
    }

    let files = snapshot.files.needed(Need::Everything);
    let files_key = version_key(&files);
    let mut prefetch = Prefetch {
        reader: &reader,
        options: &options,
        verify: options.verify && options.verified.as_ref() != Some(&files_key),
        shard_names: reader.model.shards.iter().map(|shard| &*shard.file.name).collect(),
        files,
        left_out: snapshot.files.left_out.clone(),
    };
    let fetched = prefetch.fetch().await? | prefetch.check().await?;
    reader.finish_read(fetched).await?;

    let is_in_place = prefetch.is_in_place();
    let Prefetch { files, left_out, .. } = prefetch;
    context.reporter.meters.calls.add_bytes(files.iter().map(|file| file.size).sum());
    let entries: Vec<_> = files.iter().filter_map(|file| file.entry()).collect();
    let cache = context.cache.clone();
    blocking(move || cache.sync_sealed(&entries)).await?;
    let path = match (export, &snapshot.files.folder) {
        (Some(export), _) => export.finish(&files).await?,
        (None, Address::Local(folder)) => folder.clone(),
        (None, Address::Remote(_)) => link_folder(context, snapshot, files).await?,
    };
    snapshot.record_durably().await?;
    let is_pinned = options.pin && (!snapshot.is_stale() || snapshot.files.folder.is_offline(context));
    if is_pinned {
        snapshot.pin(options.previous_version).await?;
    }
    context.charge_small_files().await;
    let mut folder = HeldFolder::new(path, snapshot, files_key, if is_in_place { Vec::new() } else { left_out });
    folder.is_pinned = is_pinned;
    Ok(folder)
}

/// A prefetch under way.
struct Prefetch<'a> {
    reader: &'a ModelReader,
    options: &'a PrefetchOptions,
    /// Whether blocks that are cached already are read against their CRCs.
    verify: bool,
    /// The files whose headers mega has parsed.
    shard_names: HashSet<&'a str>,
    /// What the folder will hold.
    files: Vec<Arc<SourceFile>>,
    left_out: Vec<String>,
}

impl Prefetch<'_> {
    /// Whether the result is the source's own local folder, which keeps all that it has.
    fn is_in_place(&self) -> bool {
        !self.reader.model.files().folder.is_remote() && self.options.to.is_none()
    }

    fn is_shard(&self, file: &SourceFile) -> bool {
        self.shard_names.contains(&*file.name)
    }

    /// Moves the files that are `unwanted` to those that are left out, and returns their names.
    fn leave_out(&mut self, unwanted: impl Fn(&Self, &SourceFile) -> bool) -> Vec<String> {
        let (leaving, staying): (Vec<_>, _) = self.files.iter().cloned().partition(|file| unwanted(self, file));
        self.files = staying;
        let names: Vec<_> = leaving.iter().map(|file| file.name.clone()).collect();
        self.left_out.extend(names.iter().cloned());
        names
    }

    /// A part that is asked for is worth evicting for, however large the whole model is.
    fn ignore_footprint(&self) {
        for file in &self.files {
            file.footprint.store(0, Relaxed);
        }
    }

    /// Brings the files into the cache, and seals them. Returns whether anything was fetched.
    async fn fetch(&mut self) -> Result<bool> {
        let (context, options) = (self.reader.context(), self.options);
        if self.reader.model.needs_mega_signatures() {
            // Only the shards have had their signatures checked.
            self.leave_out(|this, file| layout::holds_weights(&file.name) && !this.is_shard(file));
        }
        if options.without_shards {
            self.leave_out(Self::is_shard);
            self.ignore_footprint();
        }
        let spares_page_cache =
            options.is_for_later && options.to.is_none() && context.options.direct_io != DirectIo::Off;
        let releaser = spares_page_cache.then(Arc::<PageCacheReleaser>::default);
        let is_partial = !options.include.is_empty();
        let mut fetched = false;
        if is_partial {
            fetched = self.fetch_included(releaser.as_ref()).await?;
        }
        let mut plans = Vec::new();
        for file in &self.files {
            let is_counted_already = is_partial && self.is_shard(file);
            let plan = if is_counted_already { Plan::whole(file).uncounted() } else { Plan::whole(file) };
            plans.push(plan.releasing_pages(releaser.as_ref()));
        }
        Ok(transfer::cache_and_seal(context, plans, self.verify).await?.fetched || fetched)
    }

    /// Fetches only the tensors that `include` names, and leaves out the weight files that are not whole afterwards.
    async fn fetch_included(&mut self, releaser: Option<&Arc<PageCacheReleaser>>) -> Result<bool> {
        let model = &self.reader.model;
        self.ignore_footprint();
        let plans = plan_included(model, &self.options.include)?.into_iter().map(|plan| plan.releasing_pages(releaser));
        let recheck = if self.verify { Recheck::Unseen } else { Recheck::Unsealed };
        let fetched = transfer::run(&model.context, plans.collect(), Goal::Cache(recheck)).await?.fetched;

        let incomplete = self.leave_out(|this, file| {
            let is_other_weights = layout::holds_weights(&file.name) && !file.name.contains('/');
            (this.is_shard(file) || is_other_weights) && !file.is_on_disk()
        });
        if !incomplete.is_empty() {
            let names = some_of(&incomplete);
            let message =
                format!("the chosen tensors are cached, but the folder lacks {names}, of which the rest is not");
            model.context.reporter.warn(&format!("included {}", model.files().folder), message);
        }
        Ok(fetched)
    }

    /// Checks the files against the checksums that a transfer does not. Returns whether anything was fetched.
    async fn check(&self) -> Result<bool> {
        let model = &self.reader.model;
        let must_be_signed = model.needs_mega_signatures();
        // A local file has nowhere to be marked as checked, so it is read in full each time, or not at all.
        let local_folder = match &model.files().folder {
            Address::Local(folder) if self.verify || self.options.to.is_some() => Some(folder),
            _ => None,
        };
        let mut shards = BTreeSet::new();
        for (number, shard) in model.shards.iter().enumerate() {
            let is_checkable = shard.file.is_remote() || local_folder.is_some();
            if !self.options.without_shards && (must_be_signed || (shard.file.is_on_disk() && is_checkable)) {
                shards.insert(number);
            }
        }
        let thoroughness = if local_folder.is_some() { Thoroughness::ReadAll } else { Thoroughness::TrustMarks };
        let fetched = self.reader.check_shards(&shards, thoroughness).await?;
        if let Some(folder) = local_folder {
            check_local_companions(&model.context, folder, model.files()).await?;
        }
        if !self.is_in_place() || model.files().is_plain {
            let unparsed = self.files.iter().filter(|file| !self.is_shard(file));
            all(unparsed.map(check_whole).collect(), 16).await?;
        }
        Ok(fetched)
    }
}

/// For each shard with tensors that match `patterns`, the plan that caches those.
fn plan_included(model: &OpenModel, patterns: &[Pattern]) -> Result<Vec<Plan>> {
    let mut plans = Vec::new();
    for shard in &model.shards {
        let mut plan = None;
        for (tensor, _) in shard.infos().enumerate().filter(|(_, info)| Pattern::choose(patterns, &info.name)) {
            let plan = plan.get_or_insert_with(|| Plan::new(&shard.file));
            for range in shard.ranges_of(tensor) {
                plan.add(range);
            }
        }
        plans.extend(plan);
    }
    if plans.is_empty() { Err(Pattern::unmatched(patterns)) } else { Ok(plans) }
}

/// Checks the companions in a local `folder` against its manifest. One that is newer than the manifest is the user's
/// edit.
async fn check_local_companions(context: &Arc<Context>, folder: &Path, files: &FileSet) -> Result<()> {
    let modified = |name: &str| folder.join(name).metadata().and_then(|meta| meta.modified()).ok();
    let is_covered =
        |file: &&Arc<SourceFile>| file.manifest_checksums().is_some() && modified(&file.name) <= modified(MANIFEST);
    let plans = files.companions.iter().flatten().filter(is_covered).map(|file| Plan::whole(file).uncounted());
    transfer::run(context, plans.collect(), Goal::Cache(Recheck::All)).await?;
    Ok(())
}

/// Brings only the config and tokenizer files onto local disk, and returns their folder.
pub(crate) async fn prefetch_companions(context: Arc<Context>, source: Source) -> Result<PathBuf> {
    source.only_address()?;
    let snapshot = open_settled(&context, &source, Purpose::Companions).await?.remove(0);
    context.reporter.note_version(snapshot.files.folder.to_string(), snapshot.files.version.clone());
    if let Address::Local(folder) = &snapshot.files.folder {
        check_local_folder(&context, &snapshot.files, Need::Companions).await?;
        return Ok(folder.clone());
    }
    let files = snapshot.files.needed(Need::Companions);
    snapshot.record().await;
    let fetched = transfer::cache_and_seal(&context, files.iter().map(Plan::whole).collect(), true).await?.fetched;
    snapshot.revalidate(fetched).await?;
    let folder = link_folder(&context, &snapshot, files).await;
    context.charge_small_files().await;
    folder
}
