//! A model onto local disk, as a folder.

use std::path::PathBuf;
use std::sync::Arc;

use super::source::Place;
use super::{Model, Need, Pattern, export};
use crate::runtime::blocking;
use crate::transfer::{self, Goal, ModelFile, Plan};
use crate::{Error, ErrorKind, Result};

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
}

impl Model {
    pub(crate) async fn prefetch(self, options: PrefetchOptions) -> Result<PathBuf> {
        let (context, [pin]) = (&self.0.context, &self.0.pins[..]) else {
            return Err(Error::argument("a prefetch makes one folder, from one source", "prefetch them one by one"));
        };
        let mut files = pin.files.needed(Need::Everything);
        let mut fetched = false;
        if !options.include.is_empty() {
            let plans = self.plan_included(&options.include)?;
            fetched = transfer::run(context, plans, Goal::Cache { verify: options.verify }).await?.fetched;
            let is_shard = |file: &Arc<ModelFile>| self.0.shards.iter().any(|shard| Arc::ptr_eq(&shard.file, file));
            let left_out: Vec<_> = files.extract_if(.., |file| is_shard(file) && !file.is_on_disk()).collect();
            if !left_out.is_empty() {
                let names = crate::error::some_of(left_out.iter().map(|file| &file.name));
                let message =
                    format!("the chosen tensors are cached, but the folder lacks {names}, of which the rest is not");
                context.warn(&format!("included {}", pin.files.folder), message);
            }
        }
        fetched |= transfer::store(context, files.iter().map(Plan::whole).collect(), options.verify).await?.fetched;
        self.confirm(fetched).await?;
        pin.remember(true).await?;

        match (options.to, &pin.files.folder) {
            (Some(to), _) => export::copy_to(context, &pin.files, &files, &to).await,
            (None, Place::Local(folder)) => Ok(folder.clone()),
            (None, Place::Remote(_)) => {
                let context = context.clone();
                blocking(move || link(&context.cache, &files)).await
            }
        }
    }

    fn plan_included(&self, patterns: &[Pattern]) -> Result<Vec<Plan>> {
        let mut plans = Vec::new();
        for shard in &self.0.shards {
            let mut chosen: Vec<_> = shard.header.tensors.iter().collect();
            chosen.retain(|stored| Pattern::choose(patterns, &stored.info.name));
            chosen.sort_by_key(|stored| stored.range.start);
            // The range of an encoded tensor may not locate all its bytes.
            if chosen.iter().any(|stored| stored.encoding.is_some()) {
                plans.push(Plan::whole(&shard.file));
            } else if !chosen.is_empty() {
                let mut plan = Plan::new(&shard.file);
                chosen.iter().for_each(|stored| plan.add(stored.range.clone()));
                plans.push(plan);
            }
        }
        if plans.is_empty() { Err(Pattern::unmatched(patterns)) } else { Ok(plans) }
    }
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

fn link(cache: &mega_cache::Cache, files: &[Arc<ModelFile>]) -> Result<PathBuf> {
    let gone =
        |file: &ModelFile| Error::new(ErrorKind::Io, format!("`{}` has left the cache", file.label), "run again");
    let entries = files.iter().map(|file| Ok((&*file.name, file.entry().ok_or_else(|| gone(file))?)));
    Ok(cache.link_folder(&folder_key(files), &entries.collect::<Result<Vec<_>>>()?)?)
}
