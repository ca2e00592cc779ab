//! `mega verify`: reads a source itself, bypassing the cache, and checks it against every checksum that it has.
//!
//! Damage does not stop an audit, but is listed in its result. What fails only in some reads was damaged on the way,
//! and is not reported.

mod encodings;
mod signature;

use std::ops::Range;
use std::sync::Arc;

use mega_cache::block_range;
use mega_remote::{Assumption, Checksum};
use serde::Serialize;

use super::describe::ChunkHasher;
use super::weight_files::header_of;
use crate::base::error::some_of;
use crate::base::ranges::{merge, overlaps_any};
use crate::base::runtime::all;
use crate::context::Context;
use crate::file::{FileHasher, MAX_TRIES, SourceFile};
use crate::format::manifest::{FileChecksums, Manifest, chunk_ranges};
use crate::format::signature::SIGNATURE;
use crate::format::{Header, layout};
use crate::read::{ChecksumScan, FailedChecksum, has_checksums};
use crate::resolve::{
    Folder, ManifestLookup, ManifestState, Need, Purpose, Source, blame_push, check_no_push_is_committing, find_files,
    is_exempt, manifest_version, signature_of,
};
use crate::transfer::{files_at_once, may_be_foreign, published_checksum, scan, with_true_parts};
use crate::{Error, ErrorKind, Result};

/// The result of checking a source.
#[derive(Clone, Debug, Default, Serialize)]
#[non_exhaustive]
pub struct Audit {
    /// The files that have something on record, by their paths below the folder.
    pub files: Vec<String>,
    /// Those of them that fail it.
    pub damaged: Vec<Damage>,
}

/// What is wrong with one file.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Damage {
    /// The path below the folder.
    pub file: String,
    /// In words for people, to follow the file's name.
    pub problem: String,
    /// The tensors that are affected, as far as they can be told.
    pub tensors: Vec<String>,
}

impl Audit {
    /// An error that names all damage, if there is any.
    pub fn check(&self) -> Result<()> {
        let describe = |Damage { file, problem, tensors }: &Damage| match tensors.len() {
            0 => format!("`{file}` {problem}"),
            _ => format!("`{file}` {problem}, which affects {}", some_of(tensors)),
        };
        let message = self.damaged.iter().map(describe).collect::<Vec<_>>().join("; ");
        let hint = "delete what is damaged and push again, or if the change is meant, run `mega manifest` and renew any \
                    signature";
        if self.damaged.is_empty() { Ok(()) } else { Err(Error::new(ErrorKind::Corrupt, message, hint)) }
    }
}

/// What is wrong with a file.
struct Finding {
    problem: String,
    /// The bytes that are affected, as far as they can be told.
    ranges: Vec<Range<u64>>,
}

/// How one file has fared.
enum FileState {
    NoChecksums,
    Intact,
    Damaged(Damage),
}

pub(crate) async fn audit(context: Arc<Context>, source: Source) -> Result<Audit> {
    let address = source.locate(&context).await?;
    if context.options.offline && address.is_remote() {
        return Err(Error::new(ErrorKind::Offline, "mega is offline, and this reads the store", "unset MEGA_OFFLINE"));
    }

    // The manifest is read before the model, so that a damaged index or a missing shard is reported with the rest.
    let manifests = ManifestLookup::default();
    let mut root = address.clone();
    let mut manifest = ManifestState::default();
    if !address.looks_like_file() {
        manifest = manifests.find(&Folder::unlisted(&context, address.clone())).await?;
    }
    let mut names: Vec<_> = manifest.parsed.iter().flat_map(|manifest| manifest.files.keys().cloned()).collect();
    let mut version = manifest.parsed.as_ref().map(|manifest| manifest_version(&manifest.files)).unwrap_or_default();
    match find_files(&context, &address, &source.select(Purpose::Folder), &manifests).await {
        Ok(found) => {
            names.extend(found.files.needed(Need::Everything).iter().map(|file| file.name.clone()));
            version = found.files.version;
            root = found.files.folder;
            manifest = found.files.manifest;
        }
        Err(error) if names.is_empty() => return Err(error),
        Err(_) => {}
    }
    if let Some(revision) = source.wanted_revision()
        && !address.has_commits()
        && !revision.matches(&version)
    {
        let message = format!("`{address}` is at version {version}, not {revision}");
        return Err(Error::new(ErrorKind::NotFound, message, "`mega cache verify` checks a cached version"));
    }
    // A model is signed after its manifest is written, so the signature in a manifest is an earlier one.
    names.retain(|name| name != SIGNATURE);
    let weights = names.iter().map(String::as_str);
    let signature = signature_of(&context, &root).await?.require(&context.options, &root, weights)?;
    if let Some(signature) = &signature
        && !address.looks_like_file()
    {
        names.extend(signature.paths().filter(|path| !is_exempt(path)).map(String::from));
    }
    names.sort();
    names.dedup();

    // Each file is requested by name, since a listing may be damaged on the way too.
    let folder = Folder::unlisted(&context, root.clone()).bypassing_cache();
    let mut files = folder.files(&names).await?;
    let store = root.clone().into_store(&context)?;
    if let Some(manifest) = &manifest.parsed {
        for (name, file) in names.iter().zip(&mut files).filter(|(name, _)| manifest.is_patch_only(name)) {
            *file = SourceFile::listed(&context, &store, manifest, name)?.bypassing_cache();
        }
    }
    context.reporter.add_total(files.iter().flatten().map(|file| file.size).sum());
    let check = async |(name, file): (&String, Result<Arc<SourceFile>>)| {
        let state = check_file(name, file.clone(), manifest.parsed.as_deref()).await?;
        let Some(signature) = signature.as_ref().filter(|_| !matches!(state, FileState::Damaged(_))) else {
            return Ok(state);
        };
        Ok(match signature::find_problem(signature, name, file).await? {
            Some(problem) => FileState::Damaged(Damage { file: name.clone(), problem, tensors: Vec::new() }),
            None => FileState::Intact,
        })
    };
    let checks = names.iter().zip(files).map(check);
    let mut audit = Audit::default();
    for (name, state) in names.iter().zip(all(checks.collect(), files_at_once(&context)).await?) {
        match state {
            FileState::NoChecksums if layout::is_weight_file(name) => {
                context.reporter.warn(name, format!("`{name}` has no checksums"));
            }
            FileState::NoChecksums => {}
            FileState::Intact => audit.files.push(name.clone()),
            FileState::Damaged(damage) => {
                audit.files.push(name.clone());
                audit.damaged.push(damage);
            }
        }
    }

    if let Some(manifest) = &manifest.parsed {
        for (file, problem) in encodings::check(&context, &store, manifest).await? {
            audit.files.push(file.clone());
            audit.damaged.extend(problem.map(|problem| Damage { file, problem: problem.into(), tensors: Vec::new() }));
        }
    }

    check_no_push_is_committing(&folder).await?;
    if let Err(error) = audit.check() {
        let explained = blame_push(&context, &root, &manifest, error).await;
        return if explained.kind() == ErrorKind::Changed { Err(explained) } else { Ok(audit) };
    }
    if audit.files.is_empty() {
        let hint = "write them with `mega manifest`, or upload with `mega push`";
        return Err(Error::new(ErrorKind::NotFound, format!("`{address}` has no checksums"), hint));
    }
    Ok(audit)
}

/// Checks the file `name`, given the result of opening it.
async fn check_file(name: &str, opened: Result<Arc<SourceFile>>, manifest: Option<&Manifest>) -> Result<FileState> {
    let damaged = |problem: String, tensors| FileState::Damaged(Damage { file: name.into(), problem, tensors });
    let described = |Finding { problem, ranges }, header: Option<Arc<Header>>| {
        damaged(problem, header.map(|header| header.tensors_in(&merge(ranges, 0))).unwrap_or_default())
    };
    let checksums = manifest.and_then(|manifest| manifest.files.get(name));
    let file = match opened {
        Ok(file) => file,
        Err(error) if error.kind() != ErrorKind::NotFound => return Err(error),
        Err(_) if manifest.is_some() && checksums.is_none() => return Ok(FileState::NoChecksums),
        Err(_) => return Ok(damaged("is missing".into(), Vec::new())),
    };

    if let Some(checksums) = checksums {
        let finding = match against_manifest(&file, checksums).await {
            Err(error) if file.patch_only().is_some() && error.kind() == ErrorKind::Corrupt => {
                return Ok(damaged("cannot be built from its patches and packs".into(), Vec::new()));
            }
            finding => finding?,
        };
        let Some(finding) = finding else { return Ok(FileState::Intact) };
        // The header only names the tensors that are affected, and may be damaged itself.
        return Ok(described(finding, header_of(&file).await.unwrap_or_default()));
    }

    let header = match header_of(&file).await {
        Ok(header) => header,
        Err(error) if error.kind() == ErrorKind::Corrupt => {
            let without_name = error.to_string().replacen(&format!("`{}` ", file.label), "", 1);
            return Ok(damaged(without_name, Vec::new()));
        }
        Err(error) if may_be_foreign(name, &error) => None,
        Err(error) => return Err(error),
    };
    let published = published_checksum(&file).await?;
    if published.is_none() && !header.as_deref().is_some_and(has_checksums) {
        return Ok(FileState::NoChecksums);
    }
    Ok(match against_other_checksums(&file, header.as_ref(), published).await? {
        Some(finding) => described(finding, header),
        None => FileState::Intact,
    })
}

async fn against_manifest(file: &Arc<SourceFile>, expected: &FileChecksums) -> Result<Option<Finding>> {
    if file.size != expected.size {
        let problem = format!("has {} bytes, and should have {}", file.size, expected.size);
        return Ok(Some(Finding { problem, ranges: vec![0..file.size; 1] }));
    }
    let state = (ChunkHasher::new(expected.chunks.iter().map(|(size, _)| *size)), Vec::new());
    let (chunk_hasher, hashes) = scan(file, true, state, |(chunk_hasher, hashes), block| {
        chunk_hasher.update(&block.bytes);
        hashes.push(block.sha256);
    })
    .await?;
    let mut bad_blocks = Vec::new();
    for block in (0..hashes.len()).filter(|block| hashes[*block] != expected.blocks[*block]) {
        // A remote block may have been damaged on the way. Once the file has proved bad, that matters less.
        let rereads = match file.info() {
            None => 0,
            Some(_) if bad_blocks.len() < 4 => MAX_TRIES,
            Some(_) => 1,
        };
        let mut is_bad = true;
        for _ in 0..rereads {
            is_bad = file.clone().read_block(block).await?.sha256 != expected.blocks[block];
            if !is_bad {
                break;
            }
        }
        if is_bad {
            bad_blocks.push(block_range(file.size, block));
        }
    }
    let Some(first) = bad_blocks.first() else { return Ok(None) };
    let problem = format!(
        "differs from the manifest in {} of its {} blocks, from byte {}",
        bad_blocks.len(),
        hashes.len(),
        first.start
    );
    // Chunks end where tensors do, so they tell which tensors of a bad block are affected.
    let mut ranges = Vec::new();
    for ((range, hash), (_, found)) in chunk_ranges(&expected.chunks).zip(&chunk_hasher.chunks) {
        if hash != *found && overlaps_any(&bad_blocks, &range) {
            ranges.push(range);
        }
    }
    Ok(Some(Finding { problem, ranges }))
}

/// Checks `file` against its own checksums, and against the one that its store or the hub has `published`.
async fn against_other_checksums(
    file: &Arc<SourceFile>,
    header: Option<&Arc<Header>>,
    mut published: Option<Checksum>,
) -> Result<Option<Finding>> {
    let mut failures = scan_for_failures(file, header, published.as_ref(), true).await?;
    if file.is_remote() && !failures.is_empty() {
        // The first read may have assumed the sizes of an upload's parts wrongly.
        if let Some(assumed) = &published {
            published = with_true_parts(file, assumed).await?.or(published);
        }
        // Only what fails in three reads counts.
        for _ in 0..2 {
            let again = scan_for_failures(file, header, published.as_ref(), false).await?;
            failures.retain(|failure| again.contains(failure));
            if failures.is_empty() {
                break;
            }
        }
    }
    if failures.is_empty() {
        return Ok(None);
    }
    let range_of = |failure: &FailedChecksum| Some(header?.extents[failure.extent()?].range.clone());
    let ranges: Vec<_> = failures.iter().filter_map(range_of).collect();
    let is_doubtful = ranges.is_empty() && published.is_some_and(|it| it.assumption == Some(Assumption::EtagIsMd5));
    let problem = if is_doubtful { "does not match its ETag, which looks like an MD5" } else { "fails its checksums" };
    Ok(Some(Finding { problem: problem.into(), ranges }))
}

/// Reads `file` once, and returns what fails. `reports_progress` says whether the read counts towards progress.
async fn scan_for_failures(
    file: &Arc<SourceFile>,
    header: Option<&Arc<Header>>,
    published: Option<&Checksum>,
    reports_progress: bool,
) -> Result<Vec<FailedChecksum>> {
    let state = (header.cloned().map(ChecksumScan::new), published.map(|it| FileHasher::new(it, file.size)));
    let (own, hasher) = scan(file, reports_progress, state, |(own, hasher), block| {
        if let Some(own) = own {
            own.update(block.range.clone(), &block.bytes);
        }
        if let Some(hasher) = hasher {
            hasher.update(&block.bytes);
        }
    })
    .await?;
    let mut failures = match own {
        Some(own) => own.finish(file).await?.0,
        None => Vec::new(),
    };
    if hasher.is_some_and(|hasher| !hasher.matches()) {
        failures.push(FailedChecksum::Whole);
    }
    Ok(failures)
}
