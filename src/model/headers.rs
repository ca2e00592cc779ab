//! Reads the headers of a model's shards, many at once.

use std::sync::Arc;

use super::shard::Shard;
use super::signature::TrustedRoots;
use crate::Result;
use crate::base::runtime::all;
use crate::context::Context;
use crate::file::SourceFile;
use crate::format::Header;
use crate::format::signature::SIGNATURE;
use crate::resolve::{FileSet, Need, Purpose, Snapshot};
use crate::transfer::{HEADERS_AT_ONCE, fetch_small_shards, may_be_foreign, read_header, small_shards};

/// Any file that is shorter than this looks like a header that has been cut off.
const SHORTEST_HEADER: u64 = 16;

/// If there are very many small shards, fetches them whole. That halves the requests of a load of all tensors.
pub(super) async fn fetch_if_many_and_small(snapshots: &[Snapshot]) -> Result<()> {
    let shards: Vec<_> = snapshots.iter().flat_map(|snapshot| &snapshot.files.shards).cloned().collect();
    let small = small_shards(&shards);
    if small.is_empty() {
        return Ok(());
    }
    // Recorded first, so that the cache knows whose files they are if this run ends early.
    for snapshot in snapshots {
        snapshot.record().await;
    }
    fetch_small_shards(&small).await
}

/// The shards of all `snapshots`. With `is_lenient`, a file in a format that mega cannot read is skipped. With `roots`,
/// each must be signed.
pub(super) async fn read_shards(
    context: &Context,
    snapshots: &[Snapshot],
    purpose: Purpose,
    is_lenient: bool,
    roots: Option<&TrustedRoots>,
) -> Result<Vec<Shard>> {
    let mut files = Vec::new();
    for snapshot in snapshots {
        files.extend(snapshot.files.shards.iter().map(|file| (&snapshot.files, file)));
    }
    let reads = files.iter().map(|(_, file)| header_of(context, Arc::clone(file), purpose, is_lenient));
    let headers = all(reads.collect(), HEADERS_AT_ONCE).await?;

    let mut shards = Vec::new();
    for ((set, file), header) in files.into_iter().zip(headers) {
        let Some(header) = header else { continue };
        if let Some(warning) = &header.warning
            && !purpose.is_for_files()
        {
            context.reporter.warn(&file.label, format!("`{}` {warning}", file.label));
        }
        if purpose != Purpose::RawFile {
            warn_if_unlisted(context, set, file);
        }
        let shard = Shard::new(file.clone(), header, set.component(&file.name));
        shards.push(with_mega_signature(context, set, shard, roots)?);
    }
    Ok(shards)
}

/// A shard for each file of `set`. A safetensors file has its tensors, named `FILE/TENSOR`. Any other file is one
/// tensor of bytes, named `FILE/`. With `roots`, each must be signed.
pub(super) async fn read_shards_by_file(
    context: &Context,
    set: &FileSet,
    roots: Option<&TrustedRoots>,
) -> Result<Vec<Shard>> {
    let files = set.needed(Need::Everything);
    let reads = files.iter().map(|file| {
        let purpose = if file.name.ends_with(".safetensors") { Purpose::Tensors } else { Purpose::RawFile };
        header_of(context, file.clone(), purpose, false)
    });
    let headers = all(reads.collect(), HEADERS_AT_ONCE).await?;

    let mut shards = Vec::new();
    for (file, header) in files.iter().zip(headers) {
        let header = header.expect("only a lenient read skips a file");
        warn_if_unlisted(context, set, file);
        let shard = Shard::new(file.clone(), header, &format!("{}/", file.name));
        shards.push(with_mega_signature(context, set, shard, roots)?);
    }
    Ok(shards)
}

/// With `roots`, fails unless `shard` has a MEGA signature that leads to them, or its `set` has a `model.sig` that
/// does.
fn with_mega_signature(context: &Context, set: &FileSet, shard: Shard, roots: Option<&TrustedRoots>) -> Result<Shard> {
    let Some(roots) = roots.filter(|_| set.signature.needs_mega_signatures(&context.options)) else { return Ok(shard) };
    roots.require_signature(&shard)?;
    Ok(shard.with_required_signature())
}

fn warn_if_unlisted(context: &Context, set: &FileSet, file: &SourceFile) {
    if set.manifest.exists() && file.block_checksums().is_none() && file.name != SIGNATURE {
        let message =
            format!("`{}` is not in the manifest beside it, so it is not checked; run `mega manifest`", file.label);
        context.reporter.warn(&format!("unlisted in {}", set.folder), message);
    }
}

async fn header_of(
    context: &Context,
    file: Arc<SourceFile>,
    purpose: Purpose,
    is_lenient: bool,
) -> Result<Option<Arc<Header>>> {
    if purpose == Purpose::RawFile {
        return Ok(Some(Arc::new(Header::raw(file.size))));
    }
    // Beside a model in another format, a tiny `.bin` file may be any data.
    let is_other_data = file.size < SHORTEST_HEADER && file.name.ends_with(".bin") && !file.name.contains("model");
    if is_lenient && is_other_data {
        return Ok(None);
    }
    // Each is a task of its own, so that headers are parsed on all cores.
    match context.spawn(read_header(file.clone()))?.await {
        Ok(header) => Ok(Some(header)),
        Err(error) if is_lenient && may_be_foreign(&file.name, &error) => Ok(None),
        Err(error) => Err(error),
    }
}
