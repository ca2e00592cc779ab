//! A model as an ordinary folder, for other tools to read: links to sealed entries, under the files' own names.
//!
//! A new folder appears whole. A file that turns out to be damaged leaves its folders at once, and the entry that
//! replaces it takes its places there when that is sealed.

use std::collections::HashMap;
use std::fs;
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::handle::Entry;
use super::notes::LINKED;
use crate::disk::dir::CacheDir;
use crate::disk::layout::{DATA, FOLDERS, LAYOUT, PAGE, SEALED, STAMP, TABLE};
use crate::disk::os;
use crate::disk::scratch::remove;
use crate::disk::walk::walk;
use crate::error::{At, Result};
use crate::key::Key;
use crate::table::{Fill, block_count, block_range};

/// Whether `name`, joined to a folder, stays inside that folder on every system.
pub fn is_safe_name(name: &str) -> bool {
    !name.contains(|c: char| c == '\\' || c.is_control())
        && name.split('/').all(|part| !matches!(part, "" | "." | ".."))
}

/// Creates the folder `key` with a link to each of `files`, or mends the links of one that exists.
pub(crate) fn link_folder(dir: &CacheDir, key: &Key, files: &[(&str, Arc<Entry>)]) -> Result<PathBuf> {
    let folder = dir.key_path(FOLDERS, key);
    let link_all = |folder: &Path| files.iter().try_for_each(|(name, entry)| link_file(entry, folder, name));
    if !folder.exists() {
        let (scratch, access) = dir.scratch()?;
        dir.add_uncharged(PAGE);
        access.create_dirs(&scratch.path).at("create", &folder)?;
        link_all(&scratch.path)?;
        dir.move_folder(&scratch.path, &folder)?;
    }
    link_all(&folder)?;
    dir.sync(&folder)?;
    Ok(folder)
}

/// Makes `name` in `folder` lead to the data of `entry`, which must be sealed.
fn link_file(entry: &Entry, folder: &Path, name: &str) -> Result<()> {
    let path = folder.join(name);
    if !is_safe_name(name) {
        return Err(io::Error::from(ErrorKind::InvalidFilename)).at("create", &path);
    }
    if entry.has_data_at(&path) {
        return Ok(());
    }
    let Some(data) = entry.data_path().filter(|_| entry.is_sealed()) else {
        return Err(io::Error::new(ErrorKind::NotFound, "its data has left the cache")).at("create", &path);
    };
    let (link, _) = entry.context.dir.scratch()?;
    entry.context.dir.create_parent(&path)?;
    // Linux refuses hard links to another user's read-only files.
    fs::hard_link(&data, &link.path).or_else(|_| os::symlink(&data, &link.path)).at("create", &path)?;
    fs::rename(&link.path, &path).at("create", &path)
}

/// Takes the data of `damaged` out of every folder, and notes those paths in `fresh` for [`restore_links`].
pub(crate) fn unlink_damaged(damaged: &Entry, fresh: &Entry) -> Result<()> {
    let Some(data) = damaged.metadata().ok().filter(os::has_names) else { return Ok(()) };
    let area = damaged.context.dir.path(FOLDERS);
    let mut paths = Vec::new();
    walk(&area, &mut |path, meta| {
        if os::same_file(meta, &data) {
            paths.push(path.to_owned());
        }
    })?;
    let names: Vec<_> = paths.iter().filter_map(|path| path.strip_prefix(&area).ok()?.to_str()).collect();
    if !names.is_empty() {
        fresh.set_note(LINKED, names.join("\n").as_bytes())?;
    }
    paths.iter().try_for_each(|path| remove(path).at("remove", path))
}

/// Links `entry`, which has just been sealed, wherever [`unlink_damaged`] took its predecessor out. What fails here is
/// mended by the next prefetch.
pub(super) fn restore_links(entry: &Entry) {
    let Some(paths) = entry.note(LINKED).and_then(|note| String::from_utf8(note).ok()) else { return };
    for (key, name) in paths.lines().filter_map(|path| path.split_once('/')) {
        let Some(key) = Key::parse(key) else { continue };
        let folder = entry.context.dir.key_path(FOLDERS, &key);
        if folder.exists() {
            let _ = link_file(entry, &folder, name);
        }
    }
    entry.remove_note(LINKED);
}

/// The root of the cache in whose folders or sealed entries `path` lies, going by the names in `path` alone.
pub(crate) fn root_above(path: &Path) -> Option<&Path> {
    path.ancestors().find_map(|keyed| {
        Key::parse(keyed.file_name()?.to_str()?)?;
        let area = keyed.parent()?;
        let layout = area.parent()?;
        let is_in_cache = (area.ends_with(FOLDERS) || area.ends_with(SEALED)) && layout.ends_with(LAYOUT);
        if is_in_cache { layout.parent() } else { None }
    })
}

/// For each of `paths` that leads to an untouched sealed entry of the cache at `root`, the CRCs of its blocks.
pub(crate) fn crcs_of_links(root: &Path, paths: &[PathBuf]) -> Vec<Option<Vec<u32>>> {
    let mut folders_by_data = HashMap::new();
    for folder in fs::read_dir(root.join(LAYOUT).join(SEALED)).into_iter().flatten().flatten() {
        if let Ok(data) = fs::metadata(folder.path().join(DATA)) {
            folders_by_data.insert(os::file_id(&data), folder.path());
        }
    }
    let crcs = |path: &PathBuf| {
        let data = fs::metadata(path).ok()?;
        sealed_crcs(folders_by_data.get(&os::file_id(&data))?, &data)
    };
    paths.iter().map(crcs).collect()
}

/// The CRCs in the table of the sealed entry in `folder`, if it is complete and its `data` has not been touched since.
fn sealed_crcs(folder: &Path, data: &fs::Metadata) -> Option<Vec<u32>> {
    if !os::matches_stamp(data, &fs::read_to_string(folder.join(STAMP)).ok()?) {
        return None;
    }
    let table = fs::read(folder.join(TABLE)).ok()?;
    let (rows, _) = table.as_chunks();
    let crc = |block: usize| {
        let range = block_range(data.len(), block);
        let fill = Fill::decode(*rows.get(block)?, &range);
        fill.covers(&range).then_some(fill.crc)
    };
    (0..block_count(data.len())).map(crc).collect()
}
