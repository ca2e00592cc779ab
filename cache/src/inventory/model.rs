//! The cached versions of a model, and which of them are old or pinned. Nothing here does I/O.

use std::cmp::Reverse;
use std::collections::{BTreeSet, HashMap};
use std::time::SystemTime;

use super::item::{Items, entry_name};
use crate::disk::layout::{catalog_name, record_name};
use crate::key::ModelId;
use crate::metadata::catalog::CatalogEntry;
use crate::metadata::pins::{Pin, PinScope};

/// One cached version of a model, as an inventory found it.
#[derive(Clone, Debug)]
pub struct ModelVersion {
    /// The keys that it is stored under.
    pub id: ModelId,
    /// What the catalog says about it.
    pub catalog_entry: CatalogEntry,
    /// The bytes of its weights, and of those of its other files that are cached.
    pub size: u64,
    /// How many of those bytes are cached.
    pub cached: u64,
    /// When it was last opened or closed.
    pub last_used: SystemTime,
    /// Whether a pin on its source keeps it.
    pub is_pinned: bool,
    /// Whether a later version has taken its place.
    pub is_old: bool,
    /// Whether it was pinned before the pinned version, and is kept for a rollback while there is room.
    pub is_previous: bool,
    /// Whether it can be loaded without the store.
    pub is_whole: bool,
    /// Whether all its companion files are cached too.
    has_all_files: bool,
    /// When it was last seen to be its source's current version.
    last_seen: SystemTime,
    /// Its own id, and those under which its weights were cached without companions.
    pub(crate) ids: Vec<ModelId>,
    /// The names of the items that it needs.
    pub(crate) items: BTreeSet<String>,
}

impl ModelVersion {
    /// The version `id`, whose catalog entry must be among `items`. [`rank_versions`] decides if it is old or pinned.
    pub(crate) fn new(id: ModelId, entry: CatalogEntry, items: &Items) -> Self {
        let mut size = 0u64;
        let mut cached = 0u64;
        for file in &entry.files {
            let present = items.get(&entry_name(&file.entry)).map_or(0, |item| item.unfinished.unwrap_or(file.size));
            if file.is_needed || present == file.size {
                size = size.saturating_add(file.size);
                cached = cached.saturating_add(present.min(file.size));
            }
        }
        let size_of_all_files = entry.files.iter().try_fold(0u64, |sum, file| sum.checked_add(file.size));

        let catalog_file = catalog_name(&id);
        let record_file = record_name(&id.source, &id.version);
        let last_used = items[&catalog_file].modified;
        let last_seen = items.get(&record_file).map(|record| record.modified);
        let mut needed = BTreeSet::from([catalog_file, record_file]);
        needed.extend(entry.files.iter().map(|file| entry_name(&file.entry)));
        needed.extend(entry.belongings.iter().map(|path| path.0.clone()));
        Self {
            size,
            cached,
            last_used,
            is_pinned: false,
            is_old: false,
            is_previous: false,
            is_whole: entry.confirmed && last_seen.is_some() && cached == size,
            has_all_files: entry.has_companions && size_of_all_files == Some(size),
            last_seen: last_seen.unwrap_or(SystemTime::UNIX_EPOCH),
            ids: vec![id.clone()],
            items: needed,
            id,
            catalog_entry: entry,
        }
    }

    /// The name and the key of each file that the model cannot do without.
    fn weights(&self) -> BTreeSet<(&str, &str)> {
        let needed = self.catalog_entry.files.iter().filter(|file| file.is_needed);
        needed.map(|file| (file.name.as_str(), file.entry.as_str())).collect()
    }

    /// Whether some file has the same name in both versions, but other content.
    fn has_changed_file(&self, other: &Self) -> bool {
        let theirs: HashMap<_, _> = other.catalog_entry.files.iter().map(|file| (&file.name, &file.entry)).collect();
        self.catalog_entry.files.iter().any(|file| theirs.get(&file.name).is_some_and(|entry| **entry != file.entry))
    }

    /// Whether this version makes `earlier`, which was seen before it, old.
    fn supersedes(&self, earlier: &Self) -> bool {
        // Another choice of files from the same folder is not another version. Only the default choice can supersede
        // a different one, and only if a file has changed.
        let is_other_choice = self.catalog_entry.choice != earlier.catalog_entry.choice;
        if is_other_choice && (self.catalog_entry.choice.is_some() || !self.has_changed_file(earlier)) {
            return false;
        }
        if !earlier.is_whole {
            return true;
        }
        // If only a companion such as the config has changed, the earlier version stays until the new one is cached.
        let lacks_only_companions = !self.has_all_files && earlier.has_all_files && self.weights() == earlier.weights();
        self.is_whole && !lacks_only_companions
    }

    fn is_kept_by(&self, pin: &Pin) -> bool {
        self.ids.iter().any(|id| pin.names(id)) || (pin.scope == PinScope::Source && !self.is_old)
    }

    /// Whether it has the same weights as `other`, and is not known to have another id.
    fn is_same_model(&self, other: &Self) -> bool {
        let ids = self.catalog_entry.version.as_ref().zip(other.catalog_entry.version.as_ref());
        ids.is_none_or(|(ours, theirs)| ours == theirs) && self.weights() == other.weights()
    }

    /// Takes in `other`, which has the same weights and was cached without companions.
    fn absorb(&mut self, other: Self) {
        self.last_seen = self.last_seen.max(other.last_seen);
        self.last_used = self.last_used.max(other.last_used);
        self.is_whole |= other.is_whole;
        self.ids.extend(other.ids);
        self.items.extend(other.items);
    }

    /// A whole version with one file of weights, last seen and used `time` seconds after 1970. Its source is `name`.
    #[cfg(test)]
    pub(crate) fn example(name: &str, time: u64) -> Self {
        use super::item::Item;
        use crate::key::Key;
        use crate::metadata::catalog::CatalogFile;

        let key = Key::of([name]);
        let id = ModelId { source: key.clone(), version: key.clone() };
        let names = [catalog_name(&id), record_name(&key, &key), entry_name(&key)];
        let items = names.map(|name| (name, Item::example(1, 1, time))).into();
        let entry = CatalogEntry {
            source: name.into(),
            place: key.clone(),
            variant: None,
            version: None,
            confirmed: true,
            has_companions: true,
            choice: None,
            files: vec![CatalogFile { name: "model.safetensors".into(), size: 1, entry: key, is_needed: true }],
            belongings: BTreeSet::new(),
        };
        Self::new(id, entry, &items)
    }
}

/// Sorts the `versions` of one source, the latest first, and marks those that are old and those that `pin` keeps.
pub(crate) fn rank_versions(versions: Vec<ModelVersion>, pin: Option<&Pin>) -> Vec<ModelVersion> {
    let mut versions = merge_weights_only(versions);
    versions.sort_by_key(|version| Reverse(version.last_seen));
    for rank in 0..versions.len() {
        let is_old = versions[..rank].iter().any(|later| later.supersedes(&versions[rank]));
        let version = &mut versions[rank];
        version.is_old = is_old;
        version.is_pinned = pin.is_some_and(|pin| version.is_kept_by(pin));
        version.is_previous = !version.is_pinned && pin.is_some_and(|pin| version.ids.iter().any(|id| pin.follows(id)));
    }
    versions
}

/// Merges each version that was cached without companions into the latest one that is the same model and has its
/// companions too, if there is one.
fn merge_weights_only(versions: Vec<ModelVersion>) -> Vec<ModelVersion> {
    let (mut merged, weights_only): (Vec<_>, Vec<_>) =
        versions.into_iter().partition(|version| version.catalog_entry.has_companions);
    for version in weights_only {
        let same =
            merged.iter_mut().filter(|other| other.catalog_entry.has_companions && other.is_same_model(&version));
        match same.max_by_key(|other| other.last_seen) {
            Some(other) => other.absorb(version),
            None => merged.push(version),
        }
    }
    merged
}

#[cfg(test)]
mod tests {
    use super::*;

    fn partial(name: &str, time: u64) -> ModelVersion {
        ModelVersion { is_whole: false, ..ModelVersion::example(name, time) }
    }

    fn names_where(versions: &[ModelVersion], test: impl Fn(&ModelVersion) -> bool) -> Vec<&str> {
        versions.iter().filter(|version| test(version)).map(|version| version.catalog_entry.source.as_str()).collect()
    }

    #[test]
    fn a_whole_version_is_old_only_once_a_later_one_is_whole() {
        let versions = vec![ModelVersion::example("v1", 1), ModelVersion::example("v2", 2), partial("v3", 3)];
        assert_eq!(names_where(&rank_versions(versions, None), |version| version.is_old), ["v1"]);
        let versions = vec![partial("v1", 1), partial("v2", 2)];
        assert_eq!(names_where(&rank_versions(versions, None), |version| version.is_old), ["v1"]);
    }

    #[test]
    fn a_pin_keeps_its_version_and_unless_it_says_only_the_current_one() {
        let versions = || (1..=3).map(|time| ModelVersion::example(&format!("v{time}"), time)).collect::<Vec<_>>();
        let first = versions()[0].id.version.to_string();
        for (text, kept) in [(first.clone(), &["v3", "v1"][..]), (first + " only", &["v1"]), (String::new(), &["v3"])] {
            let ranked = rank_versions(versions(), Some(&Pin::parse(text.as_bytes())));
            assert_eq!(names_where(&ranked, |version| version.is_pinned), kept, "{text}");
        }
    }

    #[test]
    fn weights_that_were_cached_alone_join_the_version_that_has_their_companions() {
        let full = ModelVersion::example("full", 1);
        let mut alone = ModelVersion::example("alone", 2);
        alone.catalog_entry.has_companions = false;
        alone.catalog_entry.files.clone_from(&full.catalog_entry.files);
        let ranked = rank_versions(vec![alone.clone(), full.clone()], None);
        assert_eq!(ranked.len(), 1);
        assert_eq!(ranked[0].ids, [full.id, alone.id]);
        assert_eq!(ranked[0].last_used, alone.last_used);
    }
}
