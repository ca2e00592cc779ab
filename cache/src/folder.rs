//! A model as an ordinary folder: links to sealed entries, under their own names.

use std::collections::HashMap;
use std::fs;
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use crate::entry::{DATA, SEALED, STAMP, TABLE};
use crate::files::PAGE;
use crate::survey::walk;
use crate::{At, Cache, Entry, Fill, Key, LAYOUT, Result, block_count, block_range, os};

pub(crate) const FOLDERS: &str = "folders";
/// The note that says where a replaced entry was linked: a line for each path below [`FOLDERS`].
const LINKED: &str = "linked";

/// Whether `name`, joined to a folder, stays inside it on every system.
pub fn is_safe_name(name: &str) -> bool {
    !name.contains(|c: char| c == '\\' || c.is_control())
        && name.split('/').all(|part| !matches!(part, "" | "." | ".."))
}

impl Cache {
    /// The folder `key`, holding `files`. It appears whole; links in it that no longer lead to the entries are mended.
    pub fn link_folder(&self, key: &Key, files: &[(&str, Arc<Entry>)]) -> Result<PathBuf> {
        let folder = self.path(FOLDERS, key);
        let link_all = |folder: &Path| files.iter().try_for_each(|(name, entry)| entry.link(folder, name));
        if !folder.exists() {
            let scratch = self.scratch()?;
            self.charge_later(PAGE);
            scratch.access.create_dirs(&scratch.path).at("create", &folder)?;
            link_all(&scratch.path)?;
            self.publish_dir(&scratch.path, &folder)?;
        }
        link_all(&folder)?;
        self.sync(&folder).map(|()| folder)
    }

    /// The root of the cache in whose folders or sealed entries `path` lies, if any. `path` must have no links in it.
    pub fn root_above(path: &Path) -> Option<&Path> {
        path.ancestors().find_map(|keyed| {
            Key::parse(keyed.file_name()?.to_str()?)?;
            let (area, layout) = (keyed.parent()?, keyed.parent()?.parent()?);
            let is_area = area.ends_with(FOLDERS) || area.ends_with(SEALED);
            layout.parent().filter(|_| is_area && layout.ends_with(LAYOUT))
        })
    }

    /// For each of `paths` that is a hard or symbolic link to a sealed entry of the cache at `root`, the CRCs of that
    /// entry's blocks. `None` also if the data has been written to since it was sealed.
    pub fn crcs_of_links(root: &Path, paths: &[PathBuf]) -> Vec<Option<Vec<u32>>> {
        let mut entries = HashMap::new();
        for item in fs::read_dir(root.join(LAYOUT).join(SEALED)).into_iter().flatten().flatten() {
            if let Ok(data) = fs::metadata(item.path().join(DATA)) {
                entries.insert(os::file_id(&data), item.path());
            }
        }
        let crcs = |path: &PathBuf| {
            let data = fs::metadata(path).ok()?;
            sealed_crcs(entries.get(&os::file_id(&data))?, &data)
        };
        paths.iter().map(crcs).collect()
    }
}

/// The CRCs in the table of the sealed entry in `folder`, if it is whole and its `data` has not been written to since.
fn sealed_crcs(folder: &Path, data: &fs::Metadata) -> Option<Vec<u32>> {
    if !os::fits_stamp(data, &fs::read_to_string(folder.join(STAMP)).ok()?) {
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

impl Entry {
    fn link(&self, folder: &Path, name: &str) -> Result<()> {
        let path = folder.join(name);
        if !is_safe_name(name) {
            return Err(io::Error::from(ErrorKind::InvalidFilename)).at("create", &path);
        }
        if self.is_at(&path) {
            return Ok(());
        }
        let data = self.data_path().filter(|_| self.is_sealed());
        let data = data
            .ok_or_else(|| io::Error::new(ErrorKind::NotFound, "its data has left the cache"))
            .at("create", &path)?;
        let link = self.cache.scratch()?;
        self.cache.create_parent(&path)?;
        // Linux refuses hard links to another user's read-only files.
        fs::hard_link(&data, &link.path)
            .or_else(|_| os::symlink(&data, &link.path))
            .and_then(|()| fs::rename(&link.path, &path))
            .at("create", &path)
    }

    /// Takes this data, which is damaged, out of the folders that have it. `fresh` takes its places when it is sealed.
    pub(crate) fn pass_links_to(&self, fresh: &Self) -> Result<()> {
        let Some(ours) = self.metadata().ok().filter(os::has_names) else { return Ok(()) };
        let (area, mut paths) = (self.cache.area(FOLDERS), Vec::new());
        walk(&area, &mut |path, meta| paths.extend(os::same_file(meta, &ours).then(|| path.to_owned())))?;
        let names: Vec<_> = paths.iter().filter_map(|path| path.strip_prefix(&area).ok()?.to_str()).collect();
        if !names.is_empty() {
            fresh.set_note(LINKED, names.join("\n").as_bytes())?;
        }
        paths.iter().try_for_each(|path| crate::files::remove(path).at("remove", path))
    }

    /// Whether a folder lacks this file until it is sealed.
    pub fn is_missed(&self) -> bool {
        self.note(LINKED).is_some()
    }

    /// The next prefetch mends what this cannot.
    pub(crate) fn take_passed_links(&self) {
        let Some(names) = self.note(LINKED).and_then(|note| String::from_utf8(note).ok()) else { return };
        for (key, name) in names.lines().filter_map(|line| line.split_once('/')) {
            let folder = Key::parse(key).map(|key| self.cache.path(FOLDERS, &key)).filter(|folder| folder.exists());
            folder.map(|folder| self.link(&folder, name));
        }
        self.remove_note(LINKED);
    }
}
