//! Checks that a model's shards belong together and agree with their index, and indexes the tensors by name.

use std::collections::BTreeMap;
use std::sync::atomic::Ordering::Relaxed;

use serde_json::Value;

use super::names::NameIndex;
use super::shard::Shard;
use crate::base::runtime::all;
use crate::context::Context;
use crate::file::forget_header;
use crate::resolve::{Need, Snapshot};
use crate::transfer::{HEADERS_AT_ONCE, reread_document, reread_header};
use crate::{Error, ErrorKind, Result};

/// Each tensor of `shards` by its name. `is_lenient` allows the disagreements that other programs can load.
pub(super) async fn index_tensors(
    context: &Context,
    snapshots: &[Snapshot],
    shards: &[Shard],
    is_lenient: bool,
) -> Result<NameIndex> {
    let checked = check(context, snapshots, shards, is_lenient).await;
    if checked.is_err() {
        forget_possible_damage(snapshots, shards).await?;
    }
    checked
}

async fn check(context: &Context, snapshots: &[Snapshot], shards: &[Shard], is_lenient: bool) -> Result<NameIndex> {
    check_gguf_splits(shards)?;
    let has_index = snapshots.iter().any(|snapshot| !snapshot.files.indexes.is_empty());
    let by_name = match NameIndex::new(shards) {
        // Each rank's share of a model has the same names.
        Err(_) if is_lenient && !has_index => return Ok(NameIndex::default()),
        other => other?,
    };
    for snapshot in snapshots {
        let indexes: Vec<_> = snapshot.indexes().collect();
        for (file, index) in indexes {
            let component = snapshot.files.component(&file.name);
            let is_present = |name: &str| by_name.find(shards, &[component, name].concat()).is_some();
            let Some((name, shard)) = index.weight_map.iter().find(|(name, _)| !is_present(name)) else { continue };
            let message = format!("`{}` puts tensor `{name}` in `{shard}`, which does not have it", file.label);
            if !is_lenient {
                let hint =
                    "the index and the shards are of different versions; finish the upload, or upload them again";
                return Err(Error::new(ErrorKind::InvalidFormat, message, hint));
            }
            // The index is about to be handed over, so make sure that it was not damaged on the way.
            if file.request_count.load(Relaxed) > 0 {
                reread_document(file).await?;
            }
            context.reporter.warn(&file.label, message);
        }
    }
    Ok(by_name)
}

/// One part of a split GGUF file.
struct SplitPart<'a> {
    shard: &'a Shard,
    /// Counted from zero.
    number: u64,
    /// How many tensors all the parts have together, if it says.
    total_tensors: Option<u64>,
}

/// The parts of a split GGUF file say how many they are, whatever they have been renamed to.
fn check_gguf_splits(shards: &[Shard]) -> Result<()> {
    let mut splits = BTreeMap::<_, Vec<_>>::new();
    for shard in shards {
        let field = |key: &str| shard.header.metadata.get(key).and_then(Value::as_u64);
        if let (Some(count @ 2..), Some(number)) = (field("split.count"), field("split.no")) {
            let part = SplitPart { shard, number, total_tensors: field("split.tensors.count") };
            splits.entry((&shard.prefix, count)).or_default().push(part);
        }
    }
    for ((_, count), parts) in splits {
        let label = &parts[0].shard.file.label;
        if let Some(absent) = (0..count).find(|number| parts.iter().all(|part| part.number != *number)) {
            let message = format!("`{label}` is one of {count} parts, and part {} was not found", absent + 1);
            let hint = "keep all parts together, named like m-00001-of-00003.gguf";
            return Err(Error::new(ErrorKind::NotFound, message, hint));
        }
        let total: u64 = parts.iter().map(|part| part.shard.header.tensors.len() as u64).sum();
        if parts.iter().any(|part| part.total_tensors.is_some_and(|claimed| claimed != total)) {
            let message = format!("`{label}` and its other parts disagree on how many tensors they have");
            let hint = "they are of different versions; upload them again";
            return Err(Error::new(ErrorKind::InvalidFormat, message, hint));
        }
    }
    Ok(())
}

/// A disagreement may come from a header or an index that was damaged on the way. This fails as `corrupt` if a second
/// read shows that, and otherwise takes them out of the cache, so that they cannot fail the next run too.
async fn forget_possible_damage(snapshots: &[Snapshot], shards: &[Shard]) -> Result<()> {
    all(shards.iter().map(|shard| reread_header(&shard.file)).collect(), HEADERS_AT_ONCE).await?;
    let indexes = snapshots.iter().flat_map(|snapshot| &snapshot.files.indexes);
    all(indexes.map(reread_document).collect(), 16).await?;
    for file in snapshots.iter().flat_map(|snapshot| snapshot.files.needed(Need::Weights)) {
        if file.request_count.load(Relaxed) > 0 {
            file.discard();
        } else if !file.is_offline() && !file.is_on_disk() {
            forget_header(&file);
        }
    }
    Ok(())
}
