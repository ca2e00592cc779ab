//! Pins, which keep models from eviction. A source has at most one: a file that names the version that was pinned.

use std::collections::HashSet;
use std::fs;
use std::io::{self, ErrorKind};
use std::sync::PoisonError;

use crate::files::remove;
use crate::{At, Cache, Key, Model, ModelId, Result};

pub(crate) const PINS: &str = "pins";
/// Follows the version in a pin whose scope is [`PinScope::Version`].
const ONLY: &str = " only";

/// What a pin keeps.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PinScope {
    /// The version that was pinned, and all of its source's that are not old.
    Source,
    /// That version alone.
    Version,
}

/// The contents of a pin's file.
#[derive(PartialEq, Eq)]
pub(crate) struct Pin {
    version: String,
    pub scope: PinScope,
}

impl Pin {
    /// A damaged pin names no version, and still keeps those that are not old.
    pub fn parse(bytes: &[u8]) -> Self {
        let text = String::from_utf8_lossy(bytes);
        match text.strip_suffix(ONLY) {
            Some(version) => Self { version: version.into(), scope: PinScope::Version },
            None => Self { version: text.into(), scope: PinScope::Source },
        }
    }

    fn text(&self) -> String {
        match self.scope {
            PinScope::Source => self.version.clone(),
            PinScope::Version => format!("{}{ONLY}", self.version),
        }
    }

    fn names(&self, id: &ModelId) -> bool {
        self.version == id.version.0
    }

    pub fn keeps(&self, model: &Model) -> bool {
        model.ids.iter().any(|id| self.names(id)) || self.scope == PinScope::Source && !model.is_old
    }
}

impl Cache {
    fn pin_of(&self, source: &Key) -> Option<Pin> {
        fs::read(self.path(PINS, source)).ok().map(|bytes| Pin::parse(&bytes))
    }

    pub(crate) fn is_pinned_at(&self, id: &ModelId) -> bool {
        self.pin_of(&id.source).is_some_and(|pin| pin.names(id))
    }

    /// Pins the source of `id`, at that version, and waits for the disk.
    pub fn pin(&self, id: &ModelId) -> Result<()> {
        self.pin_with_scope(id, PinScope::Source)
    }

    /// Replaces the pin of the source of `id` with one at that version, and waits for the disk.
    pub fn pin_with_scope(&self, id: &ModelId, scope: PinScope) -> Result<()> {
        let path = self.path(PINS, &id.source);
        let pin = Pin { version: id.version.0.clone(), scope };
        if self.pin_of(&id.source).as_ref() != Some(&pin) {
            let _turn = self.take_turn()?;
            if self.card(id).is_none() {
                return Err(io::Error::new(ErrorKind::NotFound, "its model has just been evicted")).at("write", &path);
            }
            self.replace_surely(&path, pin.text().as_bytes())?;
        }
        self.sync(&self.card_path(id)).and_then(|()| self.sync(&path))
    }

    /// Takes the pin off `source`, if it has one.
    pub fn unpin(&self, source: &Key) -> Result<()> {
        let path = self.path(PINS, source);
        self.access().and_then(|_| remove(&path).at("remove", &path))
    }

    /// Lets this handle and its clones evict the pinned models of `sources`, after all that are not pinned, until it is
    /// called again. Unlike unpinning, it writes nothing: after a failure or a kill, what was not evicted is still pinned.
    pub fn set_expendable(&self, sources: HashSet<Key>) {
        *self.0.expendable.lock().unwrap_or_else(PoisonError::into_inner) = sources;
    }

    pub(crate) fn is_expendable(&self, source: &Key) -> bool {
        self.0.expendable.lock().unwrap_or_else(PoisonError::into_inner).contains(source)
    }
}
