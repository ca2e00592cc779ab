//! Reads the headers of a model's shards, and checks that they belong together.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use serde_json::Value;

use super::pin::Pinned;
use super::shard::Shard;
use super::signature::Roots;
use super::source::Selection;
use super::{Need, Pick};
use crate::base::runtime::all;
use crate::context::Context;
use crate::format::Header;
use crate::transfer::{
    HEADERS_AT_ONCE, SourceFile, crowd, fetch_crowd, forget_header, may_be_foreign, read_header, reread_document,
    reread_header,
};
use crate::{Error, ErrorKind, Result};

/// Any file that is shorter seems to have lost the rest of a header.
const SHORTEST_HEADER: u64 = 16;

pub(super) async fn read_shards(
    context: &Context,
    pins: &[Pinned],
    roots: Option<&Roots>,
    selection: &Selection,
) -> Result<(Vec<Shard>, HashMap<String, Pick>)> {
    let files: Vec<_> = pins.iter().flat_map(|pin| pin.files.shards.iter().map(|file| (&pin.files, file))).collect();
    let crowd = if selection.is_wanted_whole {
        crowd(&Vec::from_iter(files.iter().map(|(_, file)| Arc::clone(file))))
    } else {
        Vec::new()
    };
    // So that the cache knows whose they are, if this run ends early.
    for pin in pins.iter().filter(|_| !crowd.is_empty()) {
        pin.remember(false).await?;
    }
    fetch_crowd(&crowd).await?;
    for (_, file) in files.iter().filter(|_| selection.is_wanted_whole) {
        file.verifier.expect_whole();
    }
    let is_raw = selection.is_raw;
    // Signatures are in headers.
    let is_lenient = selection.is_for_files && roots.is_none();
    let header = async |file: Arc<SourceFile>| {
        if is_raw {
            return Ok(Some(Arc::new(Header::raw(file.size))));
        }
        // Beside a model in another format, this may be any scrap of data.
        let is_scrap = file.size < SHORTEST_HEADER && file.name.ends_with(".bin") && !file.name.contains("model");
        if is_lenient && is_scrap {
            return Ok(None);
        }
        match context.spawn(read_header(file.clone()))?.await {
            Err(error) if is_lenient && may_be_foreign(&file.name, &error) => Ok(None),
            header => header.map(Some),
        }
    };
    let headers = all(files.iter().map(|(_, file)| header(Arc::clone(file))).collect(), HEADERS_AT_ONCE).await?;
    let mut shards = Vec::new();
    for ((files, file), header) in files.into_iter().zip(headers) {
        let Some(header) = header else { continue };
        if let Some(what) = header.warning.as_ref().filter(|_| !selection.is_for_files) {
            context.reporter.warn(&file.label, format!("`{}` {what}", file.label));
        }
        if files.publication.manifest.is_some() && file.sums().is_none() && !is_raw {
            let message =
                format!("`{}` is not in the manifest beside it, so it is not checked; run `mega manifest`", file.label);
            context.reporter.warn(&format!("unlisted in {}", files.folder), message);
        }
        let shard = shards.push_mut(Shard::new(file.clone(), header, files.component(&file.name)));
        roots.iter().try_for_each(|roots| roots.demand(shard))?;
    }
    let checked = match check_splits(&shards) {
        Ok(()) => check_names(context, &shards, pins, is_lenient).await,
        Err(error) => Err(error),
    };
    if checked.is_err() {
        forget_doubtful(context, &shards, pins).await?;
    }
    Ok((shards, checked?))
}

/// A header or an index may have been damaged on the way, and must not fail the next run too.
async fn forget_doubtful(context: &Context, shards: &[Shard], pins: &[Pinned]) -> Result<()> {
    all(shards.iter().map(|shard| reread_header(&shard.file)).collect(), HEADERS_AT_ONCE).await?;
    all(pins.iter().flat_map(|pin| &pin.files.indexes).map(reread_document).collect(), 16).await?;
    for file in pins.iter().flat_map(|pin| pin.files.needed(Need::Weights)) {
        if file.fetches.load(Relaxed) > 0 {
            file.discard();
        } else if !context.options.offline && !file.is_on_disk() {
            forget_header(&file);
        }
    }
    Ok(())
}

/// The parts of a split GGUF file say how many they are, whatever they have been renamed to.
fn check_splits(shards: &[Shard]) -> Result<()> {
    let mut splits = BTreeMap::<_, Vec<_>>::new();
    for shard in shards {
        let [count, at, tensors] = ["split.count", "split.no", "split.tensors.count"]
            .map(|key| shard.header.metadata.get(key).and_then(Value::as_u64));
        if let (Some(count @ 2..), Some(at)) = (count, at) {
            splits.entry((&shard.prefix, count)).or_default().push((at, tensors, shard));
        }
    }
    for ((_, count), parts) in splits {
        let (label, held) =
            (&parts[0].2.file.label, parts.iter().map(|part| part.2.header.tensors.len() as u64).sum::<u64>());
        if let Some(absent) = (0..count).find(|number| parts.iter().all(|(at, ..)| at != number)) {
            let message = format!("`{label}` is one of {count} parts, and part {} was not found", absent + 1);
            return Err(Error::new(
                ErrorKind::NotFound,
                message,
                "keep all parts together, named like m-00001-of-00003.gguf",
            ));
        }
        if parts.iter().any(|(_, tensors, _)| tensors.is_some_and(|tensors| tensors != held)) {
            let message = format!("`{label}` and its other parts disagree on how many tensors they have");
            return Err(Error::new(
                ErrorKind::InvalidFormat,
                message,
                "they are of different versions; upload them again",
            ));
        }
    }
    Ok(())
}

/// Checks that the shards belong together, and with their index. `is_lenient` allows what other programs can load.
async fn check_names(
    context: &Context,
    shards: &[Shard],
    pins: &[Pinned],
    is_lenient: bool,
) -> Result<HashMap<String, Pick>> {
    let by_name = match name_tensors(shards) {
        // Each rank's share of a model has the same names.
        Err(_) if is_lenient && pins.iter().all(|pin| pin.files.indexes.is_empty()) => return Ok(HashMap::new()),
        named => named?,
    };
    let indexes: Vec<_> = pins.iter().flat_map(|pin| pin.indexes().map(|index| (&pin.files, index))).collect();
    for (files, (file, index)) in indexes {
        let is_present = |name: &str| by_name.contains_key(&[files.component(&file.name), name].concat());
        let Some((name, shard)) = index.weight_map.iter().find(|(name, _)| !is_present(name)) else { continue };
        let message = format!("`{}` puts tensor `{name}` in `{shard}`, which does not have it", file.label);
        if !is_lenient {
            let hint = "the index and the shards are of different versions; finish the upload, or upload them again";
            return Err(Error::new(ErrorKind::InvalidFormat, message, hint));
        }
        if file.fetches.load(Relaxed) > 0 {
            reread_document(file).await?;
        }
        context.reporter.warn(&file.label, message);
    }
    Ok(by_name)
}

fn name_tensors(shards: &[Shard]) -> Result<HashMap<String, Pick>> {
    let mut by_name = HashMap::new();
    for (shard, Shard { file, .. }) in shards.iter().enumerate() {
        for (tensor, info) in shards[shard].infos().enumerate() {
            if let Some(first) = by_name.insert(info.name.clone(), Pick { shard, tensor }) {
                let (name, first) = (&info.name, &shards[first.shard].file.label);
                let message = format!("tensor `{name}` is in both `{first}` and `{}`", file.label);
                let hint = "these files are not one model; name the file or the index that you want";
                return Err(Error::new(ErrorKind::InvalidFormat, message, hint));
            }
        }
    }
    Ok(by_name)
}
