//! What a destination holds, whether it is a bucket or a local folder, and which of that mega knows.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::Arc;

use futures_util::StreamExt;
use mega_cache::{Key, block_count};

use super::outgoing::Outgoing;
use super::source::SourceFolder;
use super::weights::{self, Indexes};
use crate::base::runtime::all;
use crate::context::Context;
use crate::format::manifest::{FileChecksums, Journal, Manifest, Sha};
use crate::format::{layout, parse_index};
use crate::transfer::{SourceFile, files_at_once, read_document};
use crate::{ErrorKind, Phase, Result};

/// The blocks of one file that are read ahead of a comparison.
const AHEAD: usize = 8;

/// What the journal of a killed push says of a file as it is now.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Trace {
    None,
    /// That push put it there.
    Placed,
    /// That push was going to delete it.
    Stale,
    /// The same, from a journal without versions. Its writer deleted whatever its folder lacked, which is too much.
    MaybeStale,
}

/// A file at the destination.
pub(super) struct Existing {
    /// Its ETag, or a local file's inode, size and time.
    pub version: String,
    /// `None` if it cannot be read, or need not be.
    pub file: Option<Arc<SourceFile>>,
    /// Known only if it is the source's file, the manifest's, or a killed push's.
    pub sha256: Option<Sha>,
    pub trace: Trace,
    /// Whether it must not be deleted whatever else is true: it is part of the source, or lies behind a link.
    pub is_off_limits: bool,
}

pub(super) struct Contents {
    /// The destination's path or URL.
    pub label: String,
    pub manifest: Option<Manifest>,
    /// The files in the [folders that matter](folders_of).
    pub files: BTreeMap<String, Existing>,
    /// Empty where the folder holds no weights but those that are pushed.
    pub indexes: Indexes,
}

/// What reading a version of a file has shown: which of some hashes it has, if any.
pub(super) type Comparisons = HashMap<(Key, Vec<Sha>), Option<Sha>>;

/// The files that the source, the manifest or the journal names.
pub(super) fn names_that_matter<'a>(
    source: &'a SourceFolder,
    manifest: Option<&'a Manifest>,
    journal: Option<&'a Journal>,
) -> BTreeSet<&'a str> {
    let listed = manifest.into_iter().flat_map(|manifest| manifest.files.keys());
    let in_journal = journal.into_iter().flat_map(Journal::names);
    source.targets.keys().chain(listed).chain(in_journal).map(String::as_str).collect()
}

/// The folders that hold `names`, and the top one.
pub(super) fn folders_of<'a>(names: &BTreeSet<&'a str>) -> BTreeSet<&'a str> {
    names.iter().map(|name| layout::parent(name)).chain([""]).collect()
}

impl Trace {
    /// `is_older` says whether the file was written before the push that left `journal` committed.
    pub fn of(journal: &Journal, name: &str, version: &str, is_older: bool) -> Self {
        let stale_version = journal.stale_versions.get(name);
        if journal.placed.get(name).is_some_and(|versions| versions.contains(version)) {
            Self::Placed
        } else if stale_version.is_some_and(|stale| stale == version) {
            Self::Stale
        } else if stale_version.is_none() && journal.stale.contains(name) && is_older {
            Self::MaybeStale
        } else {
            Self::None
        }
    }
}

impl Contents {
    /// The manifest's entry for `name`, whether or not the file is still like that.
    pub fn entry(&self, name: &str) -> Option<&Arc<FileChecksums>> {
        self.manifest.as_ref()?.files.get(name)
    }

    /// The manifest's entry for `name`, if the file is still like that.
    pub fn true_entry(&self, name: &str) -> Option<&Arc<FileChecksums>> {
        self.entry(name).filter(|sums| self.sha256(name) == Some(sums.sha256))
    }

    pub fn has_identical(&self, own: &Outgoing) -> bool {
        self.sha256(own.name()).is_some_and(|hash| hash == own.described().sums.sha256)
    }

    fn sha256(&self, name: &str) -> Option<Sha> {
        self.files.get(name)?.sha256
    }

    /// Fills in the files' hashes and the indexes. It hashes the source if there is anything to compare that with.
    pub async fn identify(&mut self, context: &Context, source: &SourceFolder, seen: &mut Comparisons) -> Result<()> {
        if source.files.iter().any(|own| self.files.contains_key(own.name())) {
            Outgoing::hash_in_phase(context, &source.files).await?;
        }
        let ours: BTreeMap<_, _> = source.files.iter().map(|own| (own.name(), own)).collect();
        let mut questions = Vec::new();
        for (name, existing) in self.files.iter().filter(|(_, existing)| existing.sha256.is_none()) {
            let Some(file) = &existing.file else { continue };
            let own = ours.get(name.as_str()).map(|own| &own.described().sums);
            let candidates = own.into_iter().chain(self.entry(name).map(Arc::as_ref));
            let candidates: Vec<_> = candidates.filter(|sums| sums.size == file.size).collect();
            let key = (file.key.clone(), candidates.iter().map(|sums| sums.sha256).collect::<Vec<_>>());
            if !candidates.is_empty() {
                questions.push((key, file, candidates));
            }
        }
        let unanswered: Vec<_> = questions.iter().filter(|(key, ..)| !seen.contains_key(key)).collect();
        if !unanswered.is_empty() {
            context.reporter.begin_phase(Phase::Comparing);
            context.reporter.add_total(unanswered.iter().map(|(_, file, _)| file.size).sum());
        }
        let comparisons = unanswered.iter().map(|(_, file, candidates)| compare(file, candidates.clone())).collect();
        let answers = all(comparisons, files_at_once(context)).await?;
        seen.extend(unanswered.iter().map(|(key, ..)| key.clone()).zip(answers));
        let hashes: Vec<_> = questions.iter().map(|(key, file, _)| (file.name.clone(), seen[key])).collect();
        for (name, hash) in hashes {
            self.files.entry(name).and_modify(|existing| existing.sha256 = hash);
        }
        self.indexes = self.read_indexes(source).await?;
        Ok(())
    }

    async fn read_indexes(&self, source: &SourceFolder) -> Result<Indexes> {
        let others = self.files.keys().filter(|name| weights::is_weights(name) && !source.has(name));
        let ours = source.targets.keys().filter(|name| weights::is_weights(name));
        let shared = &folders_with(others) & &folders_with(ours);
        let mut indexes = Indexes::new();
        for (name, existing) in &self.files {
            let folder = layout::parent(name);
            let is_wanted = shared.contains(folder) && weights::is_index(name);
            let Some(file) = existing.file.as_ref().filter(|_| is_wanted) else { continue };
            match read_document(file, parse_index).await {
                Ok(index) => {
                    indexes.insert(name.clone(), index.shards.iter().map(|shard| format!("{folder}{shard}")).collect());
                }
                Err(error)
                    if matches!(
                        error.kind(),
                        ErrorKind::InvalidFormat | ErrorKind::Corrupt | ErrorKind::Unsupported
                    ) => {}
                Err(error) => return Err(error),
            }
        }
        Ok(indexes)
    }
}

fn folders_with<'a>(names: impl Iterator<Item = &'a String>) -> BTreeSet<&'a str> {
    names.map(|name| layout::parent(name)).collect()
}

/// The hash of whichever of `candidates` describes `file`. It stops at the first block that fits none.
async fn compare(file: &Arc<SourceFile>, mut candidates: Vec<&FileChecksums>) -> Result<Option<Sha>> {
    let context = &file.context;
    let reads = (0..block_count(file.size)).map(|number| context.process.spawn(file.clone().read_block(number)));
    let mut blocks = futures_util::stream::iter(reads).buffered(AHEAD).enumerate().boxed();
    while let Some((number, block)) = blocks.next().await {
        let mut block = block?;
        // It may have been damaged on the way.
        if file.info().is_some() && candidates.iter().any(|sums| sums.blocks[number] != block.sha256) {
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
