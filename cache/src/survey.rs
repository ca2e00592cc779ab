//! Everything that a cache holds: how much room each thing takes, and which models need it.
//!
//! A survey reads the whole cache, so nothing on the way of a warm start may take one.

use std::cmp::Reverse;
use std::collections::{BTreeSet, HashMap, HashSet};
use std::fs::{self, Metadata};
use std::io::{self, ErrorKind};
use std::path::Path;
use std::time::{Duration, Instant, SystemTime};

use crate::catalog::CATALOG;
use crate::entry::{DATA, PARTIAL, SEALED, TABLE};
use crate::files::{TMP, is_scratch_name};
use crate::folder::FOLDERS;
use crate::ledger::Ledger;
use crate::links::LINKS;
use crate::pins::{PINS, Pin, PinScope};
use crate::records::{RECORDS, record_name};
use crate::{At, Cache, Card, Key, ModelId, Result, os, table};

/// Starts the name of an entry, whichever area it is in. Other things are named by their paths.
const ENTRY: &str = "entry/";

/// A cache as it was at one time.
#[derive(Debug)]
pub struct Survey {
    pub(crate) cache: Cache,
    pub(crate) things: HashMap<String, Thing>,
    pub(crate) ledger: Option<Ledger>,
    pub(crate) took: Duration,
    /// Bytes that the cache takes on disk, or has reserved.
    pub used: u64,
    /// The most that it may take: its limit, or what its disk allows.
    pub limit: u64,
    /// The most recently used first.
    pub models: Vec<Model>,
}

/// What is removed in one piece.
#[derive(Debug)]
pub(crate) struct Thing {
    pub bytes: u64,
    pub modified: SystemTime,
    /// How many models need it.
    pub users: usize,
    /// The folders and links that lead to this entry, and go with it.
    pub dependents: Vec<String>,
    /// Whether it has no use apart from some entry.
    pub is_dependent: bool,
    /// For an entry that is not complete, the bytes that it has. A folder that has outlived its entries has none.
    pub unfinished: Option<u64>,
}

/// One version of a model.
#[derive(Clone, Debug)]
pub struct Model {
    /// Its keys.
    pub id: ModelId,
    /// What it is made of.
    pub card: Card,
    /// Bytes of its weights, and of the other files that are cached.
    pub size: u64,
    /// How many of those are there.
    pub cached: u64,
    /// When it was last opened or closed.
    pub last_used: SystemTime,
    /// Whether a pin on its source keeps it.
    pub is_pinned: bool,
    /// Whether a later version has taken its place.
    pub is_old: bool,
    /// Whether it can be loaded with no word from the store.
    pub is_whole: bool,
    /// Whether the cache has all its companions too.
    is_full: bool,
    /// When it was last its source's current version.
    seen: SystemTime,
    /// Its own, and those under which it was met without its companions.
    pub(crate) ids: Vec<ModelId>,
    pub(crate) things: BTreeSet<String>,
}

fn entry_name(key: &Key) -> String {
    format!("{ENTRY}{key}")
}

pub(crate) fn entry_key(name: &str) -> Option<&str> {
    name.strip_prefix(ENTRY)
}

/// What has gone meanwhile or is closed to this user is left out. Any other failure might hide a pin.
fn present<T>(result: io::Result<T>, path: &Path) -> Result<Option<T>> {
    use ErrorKind::{IsADirectory, NotADirectory, NotFound, PermissionDenied};
    match result {
        Err(error) if matches!(error.kind(), NotFound | NotADirectory | IsADirectory | PermissionDenied) => Ok(None),
        other => other.map(Some).at("read", path),
    }
}

fn children(folder: &Path) -> Result<Vec<(String, Metadata)>> {
    let mut found = Vec::new();
    for item in present(fs::read_dir(folder), folder)?.into_iter().flatten() {
        let Some(item) = present(item, folder)? else { break };
        found.extend(item.file_name().into_string().ok().zip(present(item.metadata(), folder)?));
    }
    Ok(found)
}

/// Gives `visit` all that is below `folder`, without following links.
pub(crate) fn walk(folder: &Path, visit: &mut impl FnMut(&Path, &Metadata)) -> Result<()> {
    for (name, meta) in children(folder)? {
        let path = folder.join(name);
        visit(&path, &meta);
        if meta.is_dir() {
            walk(&path, visit)?;
        }
    }
    Ok(())
}

fn is_keyed_folder(name: &str, meta: &Metadata) -> bool {
    meta.is_dir() && Key::parse(name).is_some()
}

fn is_keyed_file(name: &str, meta: &Metadata) -> bool {
    meta.is_file() && name.trim_end_matches(".json").split('-').all(|part| Key::parse(part).is_some())
}

impl Thing {
    fn new(meta: &Metadata) -> Self {
        let (bytes, modified) = (os::allocated(meta), meta.modified().unwrap_or(SystemTime::UNIX_EPOCH));
        Self { bytes, modified, users: 0, dependents: Vec::new(), is_dependent: false, unfinished: None }
    }
}

impl Cache {
    /// Fails if this user may not look into the cache, which would otherwise pass for an empty one.
    pub fn check_readable(&self) -> Result<()> {
        ["", CATALOG, RECORDS, SEALED, PARTIAL].into_iter().try_for_each(|area| match fs::read_dir(self.area(area)) {
            Err(error) if error.kind() == ErrorKind::PermissionDenied => Err(error).at("read", &self.area(area)),
            _ => Ok(()),
        })
    }

    /// Looks at everything. It writes nothing and waits for nobody.
    pub fn survey(&self) -> Result<Survey> {
        self.check_readable()?;
        let (began, cache, ledger) = (Instant::now(), self.clone(), self.ledger_to_read());
        let (things, took, used, limit, models) = Default::default();
        let mut survey = Survey { cache, things, ledger, took, used, limit, models };
        let top = children(&self.area(""))?.into_iter().map(|(_, meta)| meta);
        let roots = [self.root(), &self.area("")].map(fs::metadata).into_iter().flatten();
        survey.used = top.chain(roots).map(|meta| os::allocated(&meta)).sum();
        let data = survey.find_entries()?;
        survey.find_folders(&data)?;
        survey.find_small_files()?;
        survey.find_models()?;
        survey.used += survey.things.values().map(|thing| thing.bytes).sum::<u64>();
        (survey.limit, survey.took) = (self.limit_at(survey.used), began.elapsed());
        Ok(survey)
    }
}

impl Survey {
    /// What `area` has under names that the cache gives. Anything else is somebody's own: it is counted and left alone.
    fn ours(&mut self, area: &str, is_ours: impl Fn(&str, &Metadata) -> bool) -> Result<Vec<(String, Metadata)>> {
        let mut found = children(&self.cache.area(area))?;
        let foreign = found.extract_if(.., |(name, meta)| !is_ours(name, meta));
        self.used += foreign.map(|(_, meta)| os::allocated(&meta)).sum::<u64>();
        Ok(found)
    }

    /// Returns the entry that each data file belongs to.
    fn find_entries(&mut self) -> Result<HashMap<os::FileId, String>> {
        let mut owners = HashMap::new();
        // In this order, one that is being sealed is not missed.
        for area in [PARTIAL, SEALED] {
            for (key, meta) in self.ours(area, is_keyed_folder)? {
                let (folder, name) = (self.cache.area(area).join(&key), format!("{ENTRY}{key}"));
                let (mut thing, files) = (Thing::new(&meta), children(&folder)?);
                thing.bytes += files.iter().map(|(_, meta)| os::allocated(meta)).sum::<u64>();
                let find = |wanted| files.iter().find(|(name, _)| name == wanted).map(|(_, meta)| meta);
                match find(DATA).zip(find(TABLE)) {
                    None => thing.unfinished = Some(0),
                    Some((data, _)) => {
                        owners.insert(os::file_id(data), name.clone());
                        if area == PARTIAL {
                            let rows = present(fs::read(folder.join(TABLE)), &folder)?.unwrap_or_default();
                            thing.unfinished = Some(table::filled(&rows, data.len())).filter(|sum| *sum < data.len());
                            thing.bytes += crate::space::unallocated(&folder, data);
                        }
                    }
                }
                // The sealed one takes the place of a partial that has just become it.
                let partial = self.things.get(&name).filter(|_| self.cache.area(PARTIAL).join(&key).exists());
                thing.bytes += partial.map_or(0, |partial| partial.bytes);
                self.things.insert(name, thing);
            }
        }
        Ok(owners)
    }

    /// A folder takes room only for the files that are no entry's any more.
    fn find_folders(&mut self, owners: &HashMap<os::FileId, String>) -> Result<()> {
        let mut counted = HashSet::new();
        for area in [FOLDERS, TMP] {
            for (key, meta) in self.ours(area, |name, meta| is_keyed_folder(name, meta) || is_scratch_name(name))? {
                let (name, mut thing) = (format!("{area}/{key}"), Thing { bytes: 0, ..Thing::new(&meta) });
                let (mut entries, mut is_stale, path) = (BTreeSet::new(), false, self.cache.area(&name));
                let mut visit = |path: &Path, meta: &Metadata| {
                    let followed = meta.is_symlink().then(|| fs::metadata(path).ok()).flatten();
                    match owners.get(&os::file_id(followed.as_ref().unwrap_or(meta))) {
                        Some(entry) => _ = entries.insert(entry),
                        None => {
                            is_stale |= !meta.is_dir();
                            thing.bytes += if counted.insert(os::file_id(meta)) { os::allocated(meta) } else { 0 };
                        }
                    }
                };
                visit(&path, &meta);
                if meta.is_dir() {
                    walk(&path, &mut visit)?;
                }
                thing.is_dependent = area == TMP || !is_stale && !entries.is_empty();
                thing.unfinished = is_stale.then_some(0);
                entries.into_iter().for_each(|entry| _ = self.add_dependent(entry, &name));
                self.things.insert(name, thing);
            }
        }
        Ok(())
    }

    fn add_dependent(&mut self, entry: &str, name: &str) -> bool {
        self.things.get_mut(entry).map(|entry| entry.dependents.push(name.into())).is_some()
    }

    fn find_small_files(&mut self) -> Result<()> {
        let mut areas = [CATALOG, PINS, LINKS].map(String::from).to_vec();
        for (source, meta) in self.ours(RECORDS, is_keyed_folder)? {
            self.used += os::allocated(&meta);
            areas.push(format!("{RECORDS}/{source}"));
        }
        for area in areas {
            for (file, meta) in self.ours(&area, is_keyed_file)? {
                let (name, mut thing) = (format!("{area}/{file}"), Thing::new(&meta));
                let target = Key::parse(&file).filter(|_| area == LINKS).and_then(|from| self.cache.link(&from));
                thing.is_dependent = target.is_some_and(|to| self.add_dependent(&entry_name(&to), &name));
                self.things.insert(name, thing);
            }
        }
        Ok(())
    }

    fn find_models(&mut self) -> Result<()> {
        let mut sources = HashMap::<_, Vec<_>>::new();
        for id in self.things.keys().filter_map(|name| ModelId::of_card(name)) {
            let path = self.cache.area(&id.card_name());
            let card = present(fs::read(&path), &path)?.and_then(|bytes| serde_json::from_slice(&bytes).ok());
            sources.entry(id.source.clone()).or_default().extend(card.map(|card| self.model(id, card)));
        }
        for (source, versions) in sources {
            let (pin, mut versions) = (format!("{PINS}/{source}"), fold(versions));
            let path = self.things.contains_key(&pin).then(|| self.cache.area(&pin));
            let pinned = path.map(|path| present(fs::read(&path), &path)).transpose()?;
            let pinned = pinned.map(|bytes| Pin::parse(&bytes.unwrap_or_default()));
            for rank in 0..versions.len() {
                let (later, [model, ..]) = versions.split_at_mut(rank) else { break };
                model.is_old = later.iter().any(|later| later.supersedes(model));
                model.is_pinned = pinned.as_ref().is_some_and(|pinned| pinned.keeps(model));
                // A pin goes with the last version that it is for.
                if model.is_pinned || pinned.as_ref().is_some_and(|pinned| pinned.scope == PinScope::Source) {
                    model.things.insert(pin.clone());
                }
                model.things.retain(|name| self.things.get_mut(name).map(|thing| thing.users += 1).is_some());
            }
            self.models.extend(versions);
        }
        self.models.sort_by_key(|model| Reverse(model.last_used));
        Ok(())
    }

    fn model(&self, id: ModelId, card: Card) -> Model {
        let (own, record) = (id.card_name(), record_name(&id.source, &id.version));
        let (mut size, mut cached) = (0u64, 0u64);
        for file in &card.files {
            let has =
                self.things.get(&entry_name(&file.entry)).map_or(0, |entry| entry.unfinished.unwrap_or(file.size));
            if file.is_needed || has == file.size {
                (size, cached) = (size.saturating_add(file.size), cached.saturating_add(has.min(file.size)));
            }
        }
        let (last_used, seen) = (self.things[&own].modified, self.things.get(&record).map(|record| record.modified));
        let entries = card.files.iter().map(|file| entry_name(&file.entry));
        Model {
            things: entries.chain(card.belongings.iter().map(|name| name.0.clone())).chain([own, record]).collect(),
            is_full: card.has_companions
                && Some(size) == card.files.iter().try_fold(0u64, |sum, f| sum.checked_add(f.size)),
            is_whole: card.confirmed && seen.is_some() && cached == size,
            seen: seen.unwrap_or(SystemTime::UNIX_EPOCH),
            ids: vec![id.clone()],
            is_pinned: false,
            is_old: false,
            id,
            card,
            size,
            cached,
            last_used,
        }
    }

    /// Whether a process has `model` open or is prefetching it.
    pub fn is_held(&self, model: &Model) -> bool {
        self.ledger.as_ref().is_some_and(|ledger| model.ids.iter().any(|id| ledger.is_held(id)))
    }

    /// The same, or some file that is its alone is open or mapped.
    pub fn is_in_use(&self, model: &Model) -> bool {
        let is_open = |name: &String| self.things[name].users == 1 && self.cache.is_open(name);
        self.is_held(model) || model.things.iter().any(is_open)
    }

    /// The room that pinned models take.
    pub fn pinned(&self) -> u64 {
        let names: HashSet<_> = self.models.iter().filter(|model| model.is_pinned).flat_map(|m| &m.things).collect();
        names.into_iter().map(|name| self.things[name].bytes).sum()
    }
}

impl Model {
    fn weights(&self) -> BTreeSet<(&str, &str)> {
        self.card.files.iter().filter(|file| file.is_needed).map(|file| (&*file.name, &*file.entry.0)).collect()
    }

    fn contradicts(&self, other: &Self) -> bool {
        let entries: HashMap<_, _> = other.card.files.iter().map(|file| (&file.name, &file.entry)).collect();
        self.card.files.iter().any(|file| entries.get(&file.name).is_some_and(|entry| **entry != file.entry))
    }

    /// Where only a config has changed, the earlier version stays until the new config is cached.
    fn supersedes(&self, earlier: &Self) -> bool {
        // Another choice of files is no other version. Only the default one shows that, by a file that has changed.
        if self.card.choice != earlier.card.choice && (self.card.choice.is_some() || !self.contradicts(earlier)) {
            return false;
        }
        !earlier.is_whole || self.is_whole && (self.is_full || !earlier.is_full || self.weights() != earlier.weights())
    }
}

/// The versions of one source, the latest first. A look at the weights alone joins the latest one that has the same
/// weights and companions too.
fn fold(versions: Vec<Model>) -> Vec<Model> {
    let (mut models, bare): (Vec<_>, Vec<_>) = versions.into_iter().partition(|model| model.card.has_companions);
    for look in bare {
        let same = models.iter_mut().filter(|model| model.card.has_companions);
        match same.filter(|model| model.weights() == look.weights()).max_by_key(|model| model.seen) {
            None => models.push(look),
            Some(model) => {
                (model.seen, model.last_used) = (model.seen.max(look.seen), model.last_used.max(look.last_used));
                model.is_whole |= look.is_whole;
                model.ids.extend(look.ids);
                model.things.extend(look.things);
            }
        }
    }
    models.sort_by_key(|model| Reverse(model.seen));
    models
}
