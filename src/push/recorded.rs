//! Holds the files that are pushed to the checksums that are on record for them, so that damage is not published under
//! fresh ones. A file that was saved later than its record is an edit, and is not held to it.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::SystemTime;

use mega_cache::{Cache, Key};
use mega_remote::{Algorithm, Checksum};
use serde::Deserialize;

use super::links;
use super::outgoing::Outgoing;
use super::source::SourceFolder;
use crate::context::Context;
use crate::manifest::{Hash, MANIFEST, Manifest, Sha};
use crate::model::pass::has_checks;
use crate::runtime::blocking;
use crate::transfer::{FileHasher, scan};
use crate::{Error, ErrorKind, Result, os};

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

/// The names of the files, each with the path that it leads to.
type Targets = BTreeMap<String, PathBuf>;

/// Hashes the files if there is anything to hold them to. Hashing itself checks those that a file has of itself.
pub(super) async fn check(context: &Arc<Context>, source: &SourceFolder) -> Result<()> {
    let (shared, root, targets) = (context.clone(), source.root.clone(), source.targets.clone());
    let records = blocking(move || find_records(&shared, &root, &targets)).await?;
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
    records.extend(of_cache_links(context, targets));
    records.extend(of_cache_copies(context, root, targets));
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
                context.warn(&label, format!("{error}, so its checksums are not used"));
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

fn of_cache_entry(name: &str, crcs: Vec<u32>) -> Record {
    let authority = "the checksums that it got in mega's cache".into();
    Record { name: name.into(), expected: Expected::BlockCrcs(crcs), authority, hint: PREFETCH_AGAIN }
}

/// For the files of a prefetched folder, which may be in another cache than this run's, and for other links to entries.
fn of_cache_links(context: &Context, targets: &Targets) -> Vec<Record> {
    let mut roots: BTreeSet<_> = targets.values().filter_map(|target| Cache::root_above(target)).collect();
    roots.insert(context.cache.root());
    let paths: Vec<_> = targets.values().cloned().collect();
    let mut records = Vec::new();
    for root in roots {
        for (name, crcs) in targets.keys().zip(Cache::crcs_of_links(root, &paths)) {
            records.extend(crcs.map(|crcs| of_cache_entry(name, crcs)));
        }
    }
    records
}

/// For the untouched copies that `prefetch --to` has made, as far as the cache still has their entries.
fn of_cache_copies(context: &Context, root: &Path, targets: &Targets) -> Vec<Record> {
    #[derive(Default, Deserialize)]
    struct Ledger {
        files: BTreeMap<String, Copied>,
    }
    #[derive(Deserialize)]
    struct Copied {
        key: String,
        /// The key of its entry, where that is another than the file's own.
        entry: Option<String>,
        stamp: String,
    }
    let bytes = fs::read(root.join(".mega-files.json")).unwrap_or_default();
    let ledger: Ledger = serde_json::from_slice(&bytes).unwrap_or_default();
    let record = |(name, copied): (String, Copied)| {
        let meta = fs::metadata(targets.get(&name)?).ok().filter(|meta| os::stamp(meta) == copied.stamp)?;
        let entry = context.cache.find(&Key::try_from(copied.entry.unwrap_or(copied.key)).ok()?, meta.len()).ok()??;
        entry.is_complete().then(|| of_cache_entry(&name, entry.fills().iter().map(|fill| fill.crc).collect()))
    };
    ledger.files.into_iter().filter_map(record).collect()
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
