//! Checking a source itself, rather than what a load gets of it, against all that is on record.

use std::ops::Range;
use std::sync::Arc;

use mega_cache::block_range;
use mega_remote::{Assumption, Checksum};
use serde::Serialize;

use super::folder::Folder;
use super::pass::{Pass, has_checks};
use super::publication::{Publication, check_idle};
use super::resolve::Resolver;
use super::source::Place;
use super::{Need, Source, header_of};
use crate::base::error::some_of;
use crate::base::ranges::{merge, touches};
use crate::base::runtime::all;
use crate::context::Context;
use crate::format::manifest::{FileChecksums, Manifest, placed};
use crate::format::{Header, layout};
use crate::ops::describe::Chunker;
use crate::transfer::{
    FileHasher, SourceFile, TRIES, files_at_once, may_be_foreign, published_checksum, scan, with_true_parts,
};
use crate::{Error, ErrorKind, Result};

/// What was found of a source.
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
        let hint = "delete what is damaged and push again, or run `mega manifest` if the change is meant";
        if self.damaged.is_empty() { Ok(()) } else { Err(Error::new(ErrorKind::Corrupt, message, hint)) }
    }
}

/// What is wrong, and where.
type Finding = (String, Vec<Range<u64>>);

pub(crate) async fn audit(context: Arc<Context>, source: Source) -> Result<Audit> {
    let (address, selection) = source.for_files(Default::default()).single()?;
    let place = address.locate(&context).await?;
    if context.options.offline && matches!(place, Place::Remote(_)) {
        return Err(Error::new(ErrorKind::Offline, "mega is offline, and this reads the store", "unset MEGA_OFFLINE"));
    }
    // A damaged index or a missing shard must be reported with the rest, so a folder's manifest comes before its model.
    let (mut root, mut names, mut publication) = (place.clone(), Vec::new(), Publication::default());
    if !place.looks_like_file() {
        publication = Publication::of(&Folder::unlisted(&context, place.clone()), &selection.publications).await?;
        names.extend(publication.manifest.iter().flat_map(|manifest| manifest.files.keys().cloned()));
    }
    match (Resolver { context: &context, selection: &selection, need: Need::Everything }).resolve(&place).await {
        Ok((files, _)) => {
            names.extend(files.needed(Need::Everything).iter().map(|file| file.name.clone()));
            (root, publication) = (files.folder, files.publication);
        }
        Err(error) if names.is_empty() => return Err(error),
        Err(_) => {}
    }
    names.sort();
    names.dedup();

    // Each file is asked for by name, since a listing may be damaged on the way too.
    let folder = Folder::unlisted(&context, root.clone()).at_source();
    let files = folder.files(&names).await?;
    context.reporter.add_total(files.iter().flatten().map(|file| file.size).sum());
    let checks = names.iter().zip(files).map(|(name, file)| check(name, file, publication.manifest.as_deref()));
    let mut audit = Audit::default();
    for (name, found) in names.iter().zip(all(checks.collect(), files_at_once(&context)).await?) {
        match found {
            Some(damage) => {
                audit.files.push(name.clone());
                audit.damaged.extend(damage);
            }
            None if layout::is_weight_file(name) => context.reporter.warn(name, format!("`{name}` has no checksums")),
            None => {}
        }
    }
    check_idle(&folder).await?;
    if let Err(error) = audit.check() {
        let explained = publication.explain(&context, &root, error).await;
        return if explained.kind() == ErrorKind::Changed { Err(explained) } else { Ok(audit) };
    }
    if audit.files.is_empty() {
        let hint = "write them with `mega manifest`, or upload with `mega push`";
        return Err(Error::new(ErrorKind::NotFound, format!("`{place}` has no checksums"), hint));
    }
    Ok(audit)
}

/// `None` if nothing is on record for the file.
async fn check(
    name: &str,
    file: Result<Arc<SourceFile>>,
    manifest: Option<&Manifest>,
) -> Result<Option<Option<Damage>>> {
    let damage = |problem: String, tensors| Ok(Some(Some(Damage { file: name.into(), problem, tensors })));
    let sums = manifest.and_then(|manifest| manifest.files.get(name));
    let file = match file {
        Err(error) if error.kind() == ErrorKind::NotFound && manifest.is_some() && sums.is_none() => return Ok(None),
        Err(error) if error.kind() == ErrorKind::NotFound => return damage("is missing".into(), Vec::new()),
        other => other?,
    };
    let finding = match sums {
        Some(sums) => against_manifest(&file, sums).await?,
        None => None,
    };
    if sums.is_some() && finding.is_none() {
        return Ok(Some(None));
    }
    let header = match header_of(&file).await {
        Err(error) if finding.is_none() && error.kind() == ErrorKind::Corrupt => {
            return damage(error.to_string().replacen(&format!("`{}` ", file.label), "", 1), Vec::new());
        }
        Err(error) if finding.is_none() && !may_be_foreign(name, &error) => return Err(error),
        header => header.unwrap_or_default(),
    };
    let finding = match finding {
        None => match published_checksum(&file).await? {
            None if !header.as_deref().is_some_and(has_checks) => return Ok(None),
            checksum => against_itself(&file, header.clone(), checksum).await?,
        },
        found => found,
    };
    let Some((problem, ranges)) = finding else { return Ok(Some(None)) };
    damage(problem, header.map(|header| header.tensors_in(&merge(ranges, 0))).unwrap_or_default())
}

async fn against_manifest(file: &Arc<SourceFile>, sums: &FileChecksums) -> Result<Option<Finding>> {
    if file.size != sums.size {
        return Ok(Some((format!("has {} bytes, and should have {}", file.size, sums.size), vec![0..file.size; 1])));
    }
    let state = (Chunker::new(sums.chunks.iter().map(|(size, _)| *size)), Vec::new());
    let (chunker, hashes) = scan(file, true, state, |(chunker, hashes), block| {
        chunker.take(&block.bytes);
        hashes.push(block.sha256);
    })
    .await?;
    let mut bad = Vec::new();
    for block in (0..hashes.len()).filter(|block| hashes[*block] != sums.blocks[*block]) {
        // It may have been damaged on the way. Once the file has proved bad, that matters less.
        let (mut tries, mut is_bad) = (if bad.len() < 4 { TRIES } else { 1 }, true);
        while is_bad && tries > 0 && file.info().is_some() {
            (tries, is_bad) = (tries - 1, file.clone().read_block(block).await?.sha256 != sums.blocks[block]);
        }
        bad.extend(is_bad.then(|| block_range(file.size, block)));
    }
    let Some(first) = bad.first() else { return Ok(None) };
    let problem =
        format!("differs from the manifest in {} of its {} blocks, from byte {}", bad.len(), hashes.len(), first.start);
    // Chunks end with tensors, so they tell which of a block's are hit.
    let differing = placed(&sums.chunks).zip(&chunker.chunks).filter(|((_, hash), (_, found))| hash != found);
    let is_in_bad = |range: &Range<u64>| touches(&bad, range);
    Ok(Some((problem, differing.map(|((range, _), _)| range).filter(is_in_bad).collect())))
}

/// Against the file's own checksums, and its store's or the hub's. What fails only in some reads was damaged on the way.
async fn against_itself(
    file: &Arc<SourceFile>,
    header: Option<Arc<Header>>,
    mut checksum: Option<Checksum>,
) -> Result<Option<Finding>> {
    let mut lasting: Option<Vec<Option<usize>>> = None;
    for round in 0..if file.info().is_some() { 3 } else { 1 } {
        if let Some(assumed) = checksum.as_ref().filter(|_| round == 1) {
            checksum = with_true_parts(file, assumed).await?.or(checksum);
        }
        let state = (header.clone().map(Pass::new), checksum.as_ref().map(|it| FileHasher::new(it, file.size)));
        let (pass, digest) = scan(file, round == 0, state, |(pass, digest), block| {
            pass.iter_mut().for_each(|pass| pass.take(block.range.clone(), &block.bytes));
            digest.iter_mut().for_each(|digest| digest.update(&block.bytes));
        })
        .await?;
        let mut failed = match pass {
            Some(pass) => pass.finish(file).await?.0,
            None => Vec::new(),
        };
        failed.extend(digest.is_some_and(|digest| !digest.matches()).then_some(None));
        failed.retain(|subject| lasting.as_ref().is_none_or(|earlier| earlier.contains(subject)));
        if lasting.insert(failed).is_empty() {
            return Ok(None);
        }
    }
    let extents = lasting.into_iter().flatten().flatten();
    let ranges = extents.filter_map(|extent| Some(header.as_ref()?.extents[extent].range.clone()));
    let ranges: Vec<_> = ranges.collect();
    let is_doubtful = ranges.is_empty() && checksum.is_some_and(|it| it.assumption == Some(Assumption::EtagIsMd5));
    let problem = if is_doubtful { "does not match its ETag, which looks like an MD5" } else { "fails its checksums" };
    Ok(Some((problem.into(), ranges)))
}

impl Place {
    fn looks_like_file(&self) -> bool {
        match self {
            Self::Local(path) => !path.is_dir(),
            Self::Remote(place) => place.split().is_some_and(|(_, name)| layout::names_a_file(name)),
        }
    }
}
