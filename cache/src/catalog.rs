//! What belongs to each cached model, and when it was last used.

use std::collections::BTreeSet;
use std::fs;
use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use crate::files::remove;
use crate::folder::FOLDERS;
use crate::links::LINKS;
use crate::pins::PINS;
use crate::records::record_name;
use crate::{At, Cache, Key, Model, Result};

pub(crate) const CATALOG: &str = "catalog";

/// One version of one source: the keys of its record.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct ModelId {
    /// The source.
    pub source: Key,
    /// The version.
    pub version: Key,
}

impl ModelId {
    pub(crate) fn card_name(&self) -> String {
        format!("{CATALOG}/{}-{}", self.source, self.version)
    }

    pub(crate) fn of_card(name: &str) -> Option<Self> {
        let (source, version) = name.strip_prefix(CATALOG)?.strip_prefix('/')?.split_once('-')?;
        Some(Self { source: Key::parse(source)?, version: Key::parse(version)? })
    }
}

/// A model's entry in the catalog. This is stored, so its serialised form is fixed.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Card {
    /// The URL or path, without secrets.
    pub source: String,
    /// Tells the same URL at two endpoints apart.
    pub place: Key,
    /// Which of the source's sets of weights.
    pub variant: Option<String>,
    /// Whether its files are known to be of one version.
    pub confirmed: bool,
    /// Whether companions were looked for. If not, a card with the same weights that has them is the same model.
    pub has_companions: bool,
    /// Names the choice of its folder's files, unless that was the default.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub choice: Option<String>,
    /// Its files, cached or not.
    pub files: Vec<CardFile>,
    /// What else goes when it does.
    pub belongings: BTreeSet<Belonging>,
}

/// A file of a model.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct CardFile {
    /// The path below the model's folder.
    pub name: String,
    /// In bytes.
    pub size: u64,
    /// The key of its entry.
    pub entry: Key,
    /// Whether the model is whole only with it.
    pub is_needed: bool,
}

/// Something in the cache, by its path there. It is only ever compared with what a survey finds.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Belonging(pub(crate) String);

impl Belonging {
    /// See [`Cache::put_record`].
    pub fn record(source: &Key, version: &Key) -> Self {
        Self(record_name(source, version))
    }

    /// See [`Cache::set_link`].
    pub fn link(from: &Key) -> Self {
        Self(format!("{LINKS}/{from}"))
    }

    /// See [`Cache::link_folder`].
    pub fn folder(key: &Key) -> Self {
        Self(format!("{FOLDERS}/{key}"))
    }
}

impl Cache {
    pub(crate) fn card_path(&self, id: &ModelId) -> PathBuf {
        self.area(&id.card_name())
    }

    /// The card of the model `id`.
    pub fn card(&self, id: &ModelId) -> Option<Card> {
        serde_json::from_slice(&fs::read(self.card_path(id)).ok()?).ok()
    }

    /// Stores a card, which keeps the belongings that it had, and makes this its last use. A new one may wait for an
    /// eviction, which does not know what it shares. With `durable`, waits for the disk.
    pub fn put_card(&self, id: &ModelId, mut card: Card, durable: bool) -> Result<()> {
        let (path, stored) = (self.card_path(id), self.card(id));
        card.belongings.extend(stored.iter().flat_map(|stored| stored.belongings.iter().cloned()));
        if stored.as_ref() != Some(&card) {
            let _turn = stored.is_none().then(|| self.take_turn()).transpose()?;
            let put = if self.path(PINS, &id.source).exists() { Self::replace_surely } else { Self::put_file };
            put(self, &path, &serde_json::to_vec(&card).expect("a card is plain data"))?;
        }
        self.touch(&path);
        if durable { self.sync(&path) } else { Ok(()) }
    }

    /// Stores the card of a version that has only a record, whose time becomes its last use.
    pub fn adopt(&self, id: &ModelId, card: Card) -> Result<()> {
        self.put_card(id, card, false)?;
        let (path, seen) = (self.card_path(id), fs::metadata(self.area(&record_name(&id.source, &id.version))));
        seen.and_then(|seen| fs::File::open(&path)?.set_modified(seen.modified()?)).at("write", &path)
    }

    /// Whether `model` has been used or pinned since it was surveyed.
    pub(crate) fn has_moved_on(&self, model: &Model) -> bool {
        let used = |id| fs::metadata(self.card_path(id)).and_then(|meta| meta.modified()).ok();
        let is_kept = |id: &ModelId| self.is_pinned_at(id) && !self.is_expendable(&id.source);
        model.ids.iter().any(|id| used(id) > Some(model.last_used) || is_kept(id))
    }

    /// Makes this the last use of the model `id`.
    pub(crate) fn note_use(&self, id: &ModelId) {
        self.touch(&self.card_path(id));
    }

    /// Removes the card and the record of `id`, and leaves its entries to the caller. False if it is held or is the
    /// version that was pinned.
    pub fn forget(&self, id: &ModelId) -> bool {
        let is_free = self.ledger().is_ok_and(|ledger| !ledger.is_held(id)) && !self.is_pinned_at(id);
        if is_free {
            self.remove_record(&id.source, &id.version);
        }
        is_free && remove(&self.card_path(id)).is_ok()
    }
}
