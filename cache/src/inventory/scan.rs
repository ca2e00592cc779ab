//! Taking an inventory, by reading every area of the cache.
//!
//! Only things with names that the cache itself gives become items. Anything else is somebody's own file: its space is
//! counted, but it is never removed.

use std::cmp::Reverse;
use std::collections::{BTreeSet, HashMap, HashSet};
use std::fs::{self, Metadata};
use std::path::Path;
use std::sync::Arc;
use std::time::Instant;

use super::item::{Item, Items, entry_name};
use super::model::{ModelVersion, rank_versions};
use super::summary::Inventory;
use crate::context::CacheContext;
use crate::disk::dir::CacheDir;
use crate::disk::layout::{
    CATALOG, DATA, FOLDERS, LINKS, PARTIAL, PINS, RECORDS, SEALED, TABLE, TMP, catalog_name, parse_catalog_name,
};
use crate::disk::os::{self, FileId};
use crate::disk::scratch::is_scratch_name;
use crate::disk::walk::{children, if_present, walk};
use crate::entry::reservation::reserved_but_unallocated;
use crate::error::Result;
use crate::key::Key;
use crate::metadata::links;
use crate::metadata::pins::{Pin, PinScope};
use crate::shared_state::SharedState;
use crate::table;

/// Takes an inventory of the cache.
pub(crate) fn take_inventory(context: &Arc<CacheContext>) -> Result<Inventory> {
    let dir = &context.dir;
    dir.check_readable()?;
    let began = Instant::now();
    let state = SharedState::open_read_only(dir);
    let mut scan = Scan { dir, items: Items::new(), other_bytes: 0, entries_by_data: HashMap::new() };
    scan.count_top_level()?;
    scan.find_entries()?;
    scan.find_folders()?;
    scan.find_small_files()?;
    let models = scan.find_models()?;
    let used = scan.other_bytes + scan.items.values().map(|item| item.bytes).sum::<u64>();
    let limit = context.effective_limit(used);
    Ok(Inventory { context: context.clone(), items: scan.items, state, took: began.elapsed(), used, limit, models })
}

/// An inventory in the making.
struct Scan<'a> {
    dir: &'a CacheDir,
    items: Items,
    /// The space of what is in no item: the cache's own folders, and files that it did not write.
    other_bytes: u64,
    /// The name of the entry that each data file belongs to.
    entries_by_data: HashMap<FileId, String>,
}

impl Scan<'_> {
    /// Counts the space of the root, the layout's folder, and what is directly in that.
    fn count_top_level(&mut self) -> Result<()> {
        let layout = self.dir.path("");
        for (_, meta) in children(&layout)? {
            self.other_bytes += os::allocated(&meta);
        }
        for folder in [self.dir.root(), &layout] {
            self.other_bytes += fs::metadata(folder).map_or(0, |meta| os::allocated(&meta));
        }
        Ok(())
    }

    /// Lists those children of `area` that pass `is_ours`, and counts the space of the rest.
    fn list(&mut self, area: &str, is_ours: impl Fn(&str, &Metadata) -> bool) -> Result<Vec<(String, Metadata)>> {
        let mut found = children(&self.dir.path(area))?;
        for (_, foreign) in found.extract_if(.., |(name, meta)| !is_ours(name, meta)) {
            self.other_bytes += os::allocated(&foreign);
        }
        Ok(found)
    }

    fn find_entries(&mut self) -> Result<()> {
        // In this order, an entry that is sealed during the scan is not missed.
        for area in [PARTIAL, SEALED] {
            for (key, meta) in self.list(area, is_keyed_folder)? {
                let name = entry_name(&key);
                let mut item = self.measure_entry(area, &key, &meta)?;
                // An entry that was seen in both areas counts twice only if it really is in both.
                if let Some(partial) = self.items.get(&name)
                    && self.dir.path(PARTIAL).join(&key).exists()
                {
                    item.bytes += partial.bytes;
                }
                self.items.insert(name, item);
            }
        }
        Ok(())
    }

    /// The item for the entry `key` in `area`, whose folder has the metadata `meta`.
    fn measure_entry(&mut self, area: &str, key: &str, meta: &Metadata) -> Result<Item> {
        let folder = self.dir.path(area).join(key);
        let files = children(&folder)?;
        let mut item = Item::new(meta);
        item.bytes += files.iter().map(|(_, meta)| os::allocated(meta)).sum::<u64>();
        let find = |wanted| files.iter().find(|(name, _)| name == wanted).map(|(_, meta)| meta);
        let (Some(data), Some(_)) = (find(DATA), find(TABLE)) else {
            item.unfinished = Some(0);
            return Ok(item);
        };
        self.entries_by_data.insert(os::file_id(data), entry_name(key));
        if area == PARTIAL {
            let rows = if_present(fs::read(folder.join(TABLE)), &folder)?.unwrap_or_default();
            let filled = table::filled(&rows, data.len());
            item.unfinished = (filled < data.len()).then_some(filled);
            item.bytes += reserved_but_unallocated(&folder, data);
        }
        Ok(item)
    }

    /// Finds the models' folders, and what is in `tmp`. Their links to entries take no space of their own.
    fn find_folders(&mut self) -> Result<()> {
        // Several folders may link to one file that is no longer an entry's.
        let mut counted = HashSet::new();
        for area in [FOLDERS, TMP] {
            for (key, meta) in self.list(area, |name, meta| is_keyed_folder(name, meta) || is_scratch_name(name))? {
                let name = format!("{area}/{key}");
                let mut item = Item { bytes: 0, ..Item::new(&meta) };
                let mut linked_entries = BTreeSet::new();
                let mut has_outlived_an_entry = false;
                let mut visit = |path: &Path, meta: &Metadata| {
                    let target = if meta.is_symlink() { fs::metadata(path).ok() } else { None };
                    if let Some(entry) = self.entries_by_data.get(&os::file_id(target.as_ref().unwrap_or(meta))) {
                        linked_entries.insert(entry.clone());
                        return;
                    }
                    has_outlived_an_entry |= !meta.is_dir();
                    if counted.insert(os::file_id(meta)) {
                        item.bytes += os::allocated(meta);
                    }
                };
                let path = self.dir.path(&name);
                visit(&path, &meta);
                if meta.is_dir() {
                    walk(&path, &mut visit)?;
                }
                // What is in `tmp` may be in use, so it is left to the sweep, which goes by its age.
                item.is_dependent = area == TMP || (!has_outlived_an_entry && !linked_entries.is_empty());
                item.unfinished = has_outlived_an_entry.then_some(0);
                for entry in &linked_entries {
                    self.add_dependent(entry, &name);
                }
                self.items.insert(name, item);
            }
        }
        Ok(())
    }

    /// Notes that the item `dependent` is removed with `entry`. Returns false if there is no such entry.
    fn add_dependent(&mut self, entry: &str, dependent: &str) -> bool {
        let Some(entry) = self.items.get_mut(entry) else { return false };
        entry.dependents.push(dependent.into());
        true
    }

    /// Finds the catalog entries, pins, links and records.
    fn find_small_files(&mut self) -> Result<()> {
        let mut folders = [CATALOG, PINS, LINKS].map(String::from).to_vec();
        for (source, meta) in self.list(RECORDS, is_keyed_folder)? {
            self.other_bytes += os::allocated(&meta);
            folders.push(format!("{RECORDS}/{source}"));
        }
        for folder in folders {
            for (file, meta) in self.list(&folder, is_keyed_file)? {
                let name = format!("{folder}/{file}");
                let mut item = Item::new(&meta);
                if folder == LINKS
                    && let Some(from) = Key::parse(&file)
                    && let Some(to) = links::get(self.dir, &from)
                {
                    item.is_dependent = self.add_dependent(&entry_name(&to), &name);
                }
                self.items.insert(name, item);
            }
        }
        Ok(())
    }

    /// Reads the catalog, and counts the users of each item. Returns the models, the most recently used first.
    fn find_models(&mut self) -> Result<Vec<ModelVersion>> {
        let mut models = Vec::new();
        for (source, versions) in self.read_catalog()? {
            let pin_name = format!("{PINS}/{source}");
            let pin = self.read_pin(&pin_name)?;
            let is_source_pinned = pin.as_ref().is_some_and(|pin| pin.scope == PinScope::Source);
            for mut model in rank_versions(versions, pin.as_ref()) {
                // A pin's file is removed with the last version that it could keep.
                if model.is_pinned || is_source_pinned {
                    model.items.insert(pin_name.clone());
                }
                model.items.retain(|name| self.items.contains_key(name));
                for name in &model.items {
                    if let Some(item) = self.items.get_mut(name) {
                        item.users += 1;
                    }
                }
                models.push(model);
            }
        }
        models.sort_by_key(|model| Reverse(model.last_used));
        Ok(models)
    }

    /// The versions of each source. A catalog entry that is damaged is left out.
    fn read_catalog(&self) -> Result<HashMap<Key, Vec<ModelVersion>>> {
        let mut sources = HashMap::<_, Vec<_>>::new();
        for id in self.items.keys().filter_map(|name| parse_catalog_name(name)) {
            let path = self.dir.path(&catalog_name(&id));
            let versions = sources.entry(id.source.clone()).or_default();
            if let Some(json) = if_present(fs::read(&path), &path)?
                && let Ok(entry) = serde_json::from_slice(&json)
            {
                versions.push(ModelVersion::new(id, entry, &self.items));
            }
        }
        Ok(sources)
    }

    /// The pin whose file is the item `name`, if there is such an item. One that cannot be read counts as damaged.
    fn read_pin(&self, name: &str) -> Result<Option<Pin>> {
        if !self.items.contains_key(name) {
            return Ok(None);
        }
        let path = self.dir.path(name);
        let bytes = if_present(fs::read(&path), &path)?.unwrap_or_default();
        Ok(Some(Pin::parse(&bytes)))
    }
}

fn is_keyed_folder(name: &str, meta: &Metadata) -> bool {
    meta.is_dir() && Key::parse(name).is_some()
}

fn is_keyed_file(name: &str, meta: &Metadata) -> bool {
    meta.is_file() && name.trim_end_matches(".json").split('-').all(|part| Key::parse(part).is_some())
}
