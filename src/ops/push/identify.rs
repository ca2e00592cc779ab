//! Works out which of a destination's files mega knows, by reading them. It writes nothing.
//!
//! A file is compared only with what it could be: the source's file of that name, and the manifest's entry for it. The
//! comparison stops at the first block that matches neither, so an unrelated file costs little.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::Arc;

use futures_util::StreamExt;
use mega_cache::Key;

use super::file_to_publish::FileToPublish;
use super::plan::{DestinationState, Indexes, is_index, is_weights};
use super::source::PushSource;
use crate::base::runtime::all;
use crate::context::Context;
use crate::file::SourceFile;
use crate::format::manifest::{FileChecksums, Journal, Manifest, Sha};
use crate::format::{layout, parse_index};
use crate::transfer::{files_at_once, read_ahead, read_document};
use crate::{ErrorKind, Phase, Result};

/// The destination's files that are open for reading, by name.
pub(super) type OpenFiles = BTreeMap<String, Arc<SourceFile>>;

/// The results of earlier comparisons. The key is one version of a file and the hashes that it was compared with. The
/// value is the hash that matched, if any.
pub(super) type ComparisonCache = HashMap<(Key, Vec<Sha>), Option<Sha>>;

/// A file at the destination, and the checksums that it might match.
struct Comparison<'a> {
    file: &'a Arc<SourceFile>,
    candidates: Vec<&'a FileChecksums>,
}

impl Comparison<'_> {
    fn cache_key(&self) -> (Key, Vec<Sha>) {
        (self.file.key.clone(), self.candidates.iter().map(|sums| sums.sha256).collect())
    }
}

/// The names of the files that the source, the manifest or the journal mentions.
pub(super) fn relevant_names<'a>(
    source: &'a PushSource,
    manifest: Option<&'a Manifest>,
    journal: Option<&'a Journal>,
) -> BTreeSet<&'a str> {
    let listed = manifest.into_iter().flat_map(|manifest| manifest.files.keys());
    let in_journal = journal.into_iter().flat_map(Journal::names);
    source.names().iter().chain(listed).chain(in_journal).map(String::as_str).collect()
}

/// The folders that hold `names`, and the top folder.
pub(super) fn folders_of<'a>(names: &BTreeSet<&'a str>) -> BTreeSet<&'a str> {
    names.iter().map(|name| layout::parent(name)).chain([""]).collect()
}

/// Fills in the hashes of the files in `state`, and its indexes. This hashes those of the source's files that cannot
/// otherwise be told from the destination's.
pub(super) async fn identify(
    context: &Context,
    source: &PushSource,
    state: &mut DestinationState,
    open_files: &OpenFiles,
    cache: &mut ComparisonCache,
) -> Result<()> {
    if let Some(manifest) = &state.manifest {
        source.learn_from(manifest);
    }
    let mut alike = Vec::new();
    if source.remote().is_some() {
        alike.extend(
            source.files.iter().filter(|file| open_files.get(file.name()).is_some_and(|it| it.size == file.size())),
        );
    } else if source.files.iter().any(|file| state.files.contains_key(file.name())) {
        // Local files are cheap to read, and are needed in full for finding their unchanged parts.
        alike.extend(&source.files);
    }
    // Hashing a remote file is a download. It is spared if the hub has the file's hash, and the destination's is known.
    let unknown = alike.iter().copied().filter(|file| file.known_sha256().is_none()).collect();
    FileToPublish::hash_in_phase(context, unknown).await?;
    compare(context, source, state, open_files, cache).await?;
    alike.retain(|file| !file.is_hashed() && state.files[file.name()].sha256.is_none());
    if !alike.is_empty() {
        FileToPublish::hash_in_phase(context, alike).await?;
        compare(context, source, state, open_files, cache).await?;
    }
    state.indexes = read_indexes(source, state, open_files).await?;
    Ok(())
}

/// Reads the destination's files whose hash is unknown, and fills it in where it is one of the expected ones.
async fn compare(
    context: &Context,
    source: &PushSource,
    state: &mut DestinationState,
    open_files: &OpenFiles,
    cache: &mut ComparisonCache,
) -> Result<()> {
    let comparisons = comparisons_needed(source, state, open_files);
    let uncached: Vec<_> = comparisons.iter().filter(|it| !cache.contains_key(&it.cache_key())).collect();
    if !uncached.is_empty() {
        context.reporter.begin_phase(Phase::Comparing);
        context.reporter.add_total(uncached.iter().map(|it| it.file.size).sum());
    }
    let work = uncached.iter().map(|it| find_match(it.file, it.candidates.clone())).collect();
    let matches = all(work, files_at_once(context)).await?;
    cache.extend(uncached.iter().map(|it| it.cache_key()).zip(matches));

    let hashes: Vec<_> = comparisons.iter().map(|it| (it.file.name.clone(), cache[&it.cache_key()])).collect();
    for (name, hash) in hashes {
        state.files.entry(name).and_modify(|existing| existing.sha256 = hash);
    }
    Ok(())
}

/// The files whose hash is unknown, and which have the size of the source's file or of the manifest's entry.
fn comparisons_needed<'a>(
    source: &'a PushSource,
    state: &'a DestinationState,
    open_files: &'a OpenFiles,
) -> Vec<Comparison<'a>> {
    let source_files: BTreeMap<_, _> =
        source.files.iter().filter(|file| file.is_hashed()).map(|file| (file.name(), file)).collect();
    let mut comparisons = Vec::new();
    for (name, file) in open_files {
        if state.files[name].sha256.is_some() {
            continue;
        }
        let in_source = source_files.get(name.as_str()).map(|file| file.checksums());
        let in_manifest = state.entry(name).map(Arc::as_ref);
        let candidates: Vec<_> =
            [in_source, in_manifest].into_iter().flatten().filter(|sums| sums.size == file.size).collect();
        if !candidates.is_empty() {
            comparisons.push(Comparison { file, candidates });
        }
    }
    comparisons
}

/// Reads the destination's indexes, in the folders where the push brings weights and other weights are present. An
/// index that cannot be parsed is skipped.
async fn read_indexes(source: &PushSource, state: &DestinationState, open_files: &OpenFiles) -> Result<Indexes> {
    let other_weights = state.files.keys().filter(|name| is_weights(name) && !source.has(name));
    let new_weights = source.names().iter().filter(|name| is_weights(name));
    let shared_folders = &parents_of(other_weights) & &parents_of(new_weights);
    let mut indexes = Indexes::new();
    for (name, file) in open_files {
        let folder = layout::parent(name);
        if !shared_folders.contains(folder) || !is_index(name) {
            continue;
        }
        match read_document(file, parse_index).await {
            Ok(index) => {
                indexes.insert(name.clone(), index.shards.iter().map(|shard| format!("{folder}{shard}")).collect());
            }
            Err(error)
                if matches!(error.kind(), ErrorKind::InvalidFormat | ErrorKind::Corrupt | ErrorKind::Unsupported) => {}
            Err(error) => return Err(error),
        }
    }
    Ok(indexes)
}

fn parents_of<'a>(names: impl Iterator<Item = &'a String>) -> BTreeSet<&'a str> {
    names.map(|name| layout::parent(name)).collect()
}

/// Returns the hash of the first of `candidates` that `file` matches. Stops reading once no candidate is left.
async fn find_match(file: &Arc<SourceFile>, mut candidates: Vec<&FileChecksums>) -> Result<Option<Sha>> {
    let context = &file.context;
    let mut blocks = read_ahead(file, SourceFile::read_block).enumerate();
    while let Some((number, block)) = blocks.next().await {
        let mut block = block?;
        // A remote block that does not match may have been damaged in transit, so read it once more.
        if file.is_remote() && candidates.iter().any(|sums| sums.blocks[number] != block.sha256) {
            let again = file.clone().read_block(number).await?;
            if candidates.iter().any(|sums| sums.blocks[number] == again.sha256) {
                block = again;
            }
        }
        candidates.retain(|sums| sums.blocks[number] == block.sha256);
        if candidates.is_empty() {
            context.reporter.add_done(file.size - block.range.start);
            break;
        }
        context.reporter.add_done(block.bytes.len() as u64);
    }
    Ok(candidates.first().map(|sums| sums.sha256))
}
