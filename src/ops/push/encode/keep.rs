//! Caches the weights that were pushed with `--patch-only`, so that the next push has its base at hand.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use mega_cache::{BLOCK_SIZE, block_count};
use mega_remote::StorePath;

use crate::Result;
use crate::base::runtime::{all, blocking};
use crate::context::Context;
use crate::file::SourceFile;
use crate::format::manifest::Manifest;
use crate::ops::push::file_to_publish::FileToPublish;
use crate::ops::push::reading::read_block;
use crate::transfer::{Keeper, drop_kept};

/// Caches `files`, which the new `manifest` of `folder` lists, in place of what was kept of the `base`. A failure is
/// only a warning, since the push is done.
pub(crate) async fn keep_in_cache(
    context: &Arc<Context>,
    files: &[&FileToPublish],
    (folder, manifest): (&StorePath, &Manifest),
    base: Option<&Manifest>,
) {
    let contents = |manifest: &Manifest| BTreeSet::from_iter(manifest.files.values().map(|sums| sums.content_key()));
    let superseded = &base.map(contents).unwrap_or_default() - &contents(manifest);
    let cache = context.cache.clone();
    blocking(move || superseded.iter().for_each(|content| drop_kept(&cache, content))).await;

    let footprint = files.iter().map(|file| file.size()).sum();
    for file in files {
        let kept = async {
            let listed = SourceFile::listed(context, folder, manifest, file.name())?;
            listed.footprint.store(footprint, Relaxed);
            keep(file, &listed).await
        };
        if let Err(error) = kept.await {
            context.reporter.warn("keep", format!("the next push will have to download its base: {error}"));
        }
    }
}

async fn keep(file: &FileToPublish, listed: &Arc<SourceFile>) -> Result<()> {
    let Some(keeper) = Keeper::begin(listed).await? else { return Ok(()) };
    let copy = async |block| {
        let (keeper, bytes) = (keeper.clone(), read_block(file, block).await?);
        blocking(move || keeper.write(block, &bytes)).await
    };
    let at_once = (listed.context.budget / 4 / BLOCK_SIZE).clamp(1, 8) as usize;
    all((0..block_count(file.size())).map(copy).collect(), at_once).await?;
    keeper.finish();
    Ok(())
}
