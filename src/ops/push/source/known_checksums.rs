//! Checks the files that are pushed against checksums that already exist for them, so that a damaged file is not
//! published with fresh, matching checksums.
//!
//! The checksums come from a manifest, from the hub client's records, or from mega's cache. A file that was saved after
//! its checksum was recorded counts as edited on purpose, and is not checked against it.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::SystemTime;

use mega_remote::{Algorithm, Checksum};

use super::cache_crcs;
use super::walk::RealPaths;
use crate::base::runtime::blocking;
use crate::context::Context;
use crate::file::FileHasher;
use crate::format::manifest::{Hash, MANIFEST, Manifest, Sha};
use crate::ops::push::file_to_publish::FileToPublish;
use crate::read::has_checksums;
use crate::resolve::links;
use crate::transfer::scan;
use crate::{Error, ErrorKind, Result};

const COPY_AGAIN: &str = "copy the file again; if the change is meant, `touch` the file, or run `mega manifest`";
const PREFETCH_AGAIN: &str = "repair it with `mega prefetch --verify`, then push again";
const DOWNLOAD_AGAIN: &str = "download the file again; if the change is meant, `touch` it";

enum Expected {
    Sha256(Sha),
    /// The Git object id, which is the only hash that the hub has for a small file.
    GitBlob(Vec<u8>),
    BlockCrcs(Vec<u32>),
}

/// A checksum that the file `name` should have.
struct KnownChecksum {
    name: String,
    expected: Expected,
    /// Where the checksum is from, in words that complete "it does not match".
    origin: String,
    hint: &'static str,
}

/// Fails if one of `files` does not match a checksum that is known for it.
///
/// The files are hashed only if there is something to check. That includes the checksums inside MEGA and ZIP files,
/// which hashing checks by itself.
pub(super) async fn check(
    context: &Arc<Context>,
    root: &Path,
    real_paths: &RealPaths,
    files: &[FileToPublish],
) -> Result<()> {
    let mut known = {
        let (context, root, real_paths) = (context.clone(), root.to_owned(), real_paths.clone());
        blocking(move || find_on_disk(&context, &root, &real_paths)).await?
    };
    for (name, crcs) in cache_crcs::find(context, root, real_paths).await {
        let origin = "the checksums that it got in mega's cache".into();
        known.push(KnownChecksum { name, expected: Expected::BlockCrcs(crcs), origin, hint: PREFETCH_AGAIN });
    }
    if known.is_empty() && !files.iter().any(|file| file.header.as_deref().is_some_and(has_checksums)) {
        return Ok(());
    }
    FileToPublish::hash_in_phase(context, files.iter().collect()).await?;
    let by_name: BTreeMap<_, _> = files.iter().map(|file| (file.name(), file)).collect();
    for KnownChecksum { name, expected, origin, hint } in known {
        let file = by_name[&*name];
        if !matches(file, expected).await? {
            file.handle.check_unmoved()?;
            let message = format!("`{}` is damaged: it does not match {origin}", file.handle.label);
            return Err(Error::new(ErrorKind::Corrupt, message, hint));
        }
    }
    Ok(())
}

async fn matches(file: &FileToPublish, expected: Expected) -> Result<bool> {
    Ok(match expected {
        Expected::Sha256(hash) => file.sha256() == hash,
        Expected::BlockCrcs(crcs) => file.hashes().block_crcs == crcs,
        Expected::GitBlob(value) => {
            let checksum =
                Checksum { algorithm: Algorithm::GitBlob, value, part_ends: None, assumption: None, wrapping: None };
            let hasher = FileHasher::new(&checksum, file.handle.size);
            scan(&file.handle, false, hasher, |hasher, block| hasher.update(&block.bytes)).await?.matches()
        }
    })
}

/// The checksums in manifests and in the hub client's records.
fn find_on_disk(context: &Context, root: &Path, real_paths: &RealPaths) -> Result<Vec<KnownChecksum>> {
    let mut known = in_manifests(context, root, real_paths)?;
    known.extend(real_paths.iter().filter_map(|(name, target)| of_hub_file(root, name, target)));
    Ok(known)
}

/// The modification time of `path`. For a link, that is the link's own time.
fn modified(path: &Path) -> Option<SystemTime> {
    path.symlink_metadata().and_then(|meta| meta.modified()).ok()
}

/// The checksums in the manifests of the folder, of its subfolders, and of its parent, which lists the folder's files
/// if it is one component of a pipeline.
fn in_manifests(context: &Context, root: &Path, real_paths: &RealPaths) -> Result<Vec<KnownChecksum>> {
    let mut folders: BTreeSet<PathBuf> = root.ancestors().take(2).map(Into::into).collect();
    for name in real_paths.keys() {
        folders.extend(Path::new(name).ancestors().skip(1).map(|folder| root.join(folder)));
    }
    let mut known = Vec::new();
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
            let Some((name, target)) = name.and_then(|name| real_paths.get_key_value(name)) else { continue };
            // The link's time counts as well as its target's: pointing a link at another file is an edit too.
            if modified(target).max(modified(&file)) <= written {
                let origin = format!("`{label}`, and was not saved after that");
                known.push(KnownChecksum {
                    name: name.clone(),
                    expected: Expected::Sha256(sums.sha256),
                    origin,
                    hint: COPY_AGAIN,
                });
            }
        }
    }
    Ok(known)
}

/// The hash that the hub's client recorded for the file `name`. In its cache, the hash is the name of the blob. In a
/// folder that it downloaded into, the hash is in a metadata file.
fn of_hub_file(root: &Path, name: &str, target: &Path) -> Option<KnownChecksum> {
    let is_blob = target.parent().is_some_and(|folder| folder.ends_with("blobs") && links::is_hub_folder(folder));
    let (hash, recorded_at) = if is_blob {
        // The client makes the link once the blob is complete.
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
    Some(KnownChecksum {
        name: name.into(),
        expected,
        origin: "the hash that it has on the hub".into(),
        hint: DOWNLOAD_AGAIN,
    })
}
