//! Holds the files that are pushed to the checksums that are on record for them, so that damage is not published under
//! fresh ones. A file that was saved later than its record is an edit, and is not held to it.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::SystemTime;

use mega_remote::{Algorithm, Checksum};

use super::from_cache;
use super::outgoing::Outgoing;
use super::source::{SourceFolder, Targets};
use crate::base::runtime::blocking;
use crate::context::Context;
use crate::format::manifest::{Hash, MANIFEST, Manifest, Sha};
use crate::model::links;
use crate::model::pass::has_checks;
use crate::transfer::{FileHasher, scan};
use crate::{Error, ErrorKind, Result};

const COPY_AGAIN: &str = "copy the file again; if the change is meant, `touch` the file, or run `mega manifest`";
const PREFETCH_AGAIN: &str = "repair it with `mega prefetch --verify`, then push again";
const DOWNLOAD_AGAIN: &str = "download the file again; if the change is meant, `touch` it";

enum Expected {
    Sha256(Sha),
    /// Git's name for the file, which the hub has for small ones.
    GitBlob(Vec<u8>),
    BlockCrcs(Vec<u32>),
}

/// What a file should be.
struct Record {
    name: String,
    expected: Expected,
    /// Who says so, in words that follow "it does not match".
    authority: String,
    hint: &'static str,
}

/// Hashes the files if there is anything to hold them to. Hashing itself checks those that a file has of itself.
pub(super) async fn check(context: &Arc<Context>, source: &SourceFolder) -> Result<()> {
    let (shared, root, targets) = (context.clone(), source.root.clone(), source.targets.clone());
    let mut records = blocking(move || find_records(&shared, &root, &targets)).await?;
    for (name, crcs) in from_cache::block_crcs(context, source).await {
        let authority = "the checksums that it got in mega's cache".into();
        records.push(Record { name, expected: Expected::BlockCrcs(crcs), authority, hint: PREFETCH_AGAIN });
    }
    if records.is_empty() && !source.files.iter().any(|own| own.header.as_deref().is_some_and(has_checks)) {
        return Ok(());
    }
    Outgoing::hash_in_phase(context, &source.files).await?;
    let by_name: BTreeMap<_, _> = source.files.iter().map(|own| (own.name(), own)).collect();
    for Record { name, expected, authority, hint } in records {
        let own = by_name[&*name];
        if !matches(own, expected).await? {
            own.file.check_unmoved()?;
            let message = format!("`{}` is damaged: it does not match {authority}", own.file.label);
            return Err(Error::new(ErrorKind::Corrupt, message, hint));
        }
    }
    Ok(())
}

async fn matches(own: &Outgoing, expected: Expected) -> Result<bool> {
    Ok(match expected {
        Expected::Sha256(hash) => own.described().sums.sha256 == hash,
        Expected::BlockCrcs(crcs) => own.described().crcs == crcs,
        Expected::GitBlob(value) => {
            let checksum = Checksum { algorithm: Algorithm::GitBlob, value, part_ends: None, assumption: None };
            let hasher = FileHasher::new(&checksum, own.file.size);
            scan(&own.file, false, hasher, |hasher, block| hasher.update(&block.bytes)).await?.matches()
        }
    })
}

fn find_records(context: &Context, root: &Path, targets: &Targets) -> Result<Vec<Record>> {
    let mut records = in_manifests(context, root, targets)?;
    records.extend(targets.iter().filter_map(|(name, target)| of_hub_file(root, name, target)));
    Ok(records)
}

/// The time of `path` itself, even if it is a link.
fn modified(path: &Path) -> Option<SystemTime> {
    path.symlink_metadata().and_then(|meta| meta.modified()).ok()
}

/// From the folder's manifest, those of its subfolders, and that of the folder above, of which it may be a component.
fn in_manifests(context: &Context, root: &Path, targets: &Targets) -> Result<Vec<Record>> {
    let mut folders: BTreeSet<PathBuf> = root.ancestors().take(2).map(Into::into).collect();
    for name in targets.keys() {
        folders.extend(Path::new(name).ancestors().skip(1).map(|folder| root.join(folder)));
    }
    let mut records = Vec::new();
    for folder in folders {
        let Some(path) = folder.join(MANIFEST).canonicalize().ok().filter(|path| path.is_file()) else { continue };
        let label = folder.join(MANIFEST).display().to_string();
        let bytes = fs::read(&path).map_err(|error| Error::io("read", &label, &error));
        let manifest = match bytes.and_then(|bytes| Manifest::parse(&bytes, &label)) {
            Ok(manifest) => manifest,
            Err(error) if folder != root || error.kind() == ErrorKind::Unsupported => {
                context.reporter.warn(&label, format!("{error}, so its checksums are not used"));
                continue;
            }
            Err(error) if error.kind() == ErrorKind::InvalidFormat => {
                return Err(Error::new(ErrorKind::Corrupt, error.to_string(), error.hint()));
            }
            Err(error) => return Err(error),
        };
        let written = modified(&path);
        for (listed, sums) in &manifest.files {
            let file = folder.join(listed);
            let name = file.strip_prefix(root).ok().and_then(Path::to_str);
            let Some((name, target)) = name.and_then(|name| targets.get_key_value(name)) else { continue };
            // Pointing a link at another file is an edit too.
            if modified(target).max(modified(&file)) <= written {
                let authority = format!("`{label}`, and was not saved after that");
                records.push(Record {
                    name: name.clone(),
                    expected: Expected::Sha256(sums.sha256),
                    authority,
                    hint: COPY_AGAIN,
                });
            }
        }
    }
    Ok(records)
}

/// The hub's client names a snapshot's blobs by their hashes, and notes the hashes of what it downloads into a folder.
fn of_hub_file(root: &Path, name: &str, target: &Path) -> Option<Record> {
    let is_blob = target.parent().is_some_and(|folder| folder.ends_with("blobs") && links::is_hub_folder(folder));
    let (hash, recorded_at) = if is_blob {
        // The link is made once the blob is whole.
        (target.file_name()?.to_str()?.to_owned(), modified(&root.join(name)))
    } else {
        let note = root.join(format!(".cache/huggingface/download/{name}.metadata"));
        (fs::read_to_string(&note).ok()?.lines().nth(1)?.to_owned(), modified(&note))
    };
    if modified(target) > recorded_at {
        return None;
    }
    let hash = hex::decode(hash).ok()?;
    let expected = match hash.len() {
        20 => Expected::GitBlob(hash),
        _ => Expected::Sha256(Hash(hash.try_into().ok()?)),
    };
    Some(Record {
        name: name.into(),
        expected,
        authority: "the hash that it has on the hub".into(),
        hint: DOWNLOAD_AGAIN,
    })
}
