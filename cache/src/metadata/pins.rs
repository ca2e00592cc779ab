//! Pins, with which the user keeps models from being evicted.
//!
//! A source has at most one pin: a file that names the version that was pinned, and perhaps the one before it.

use std::fs;
use std::io::{self, ErrorKind};

use super::catalog;
use crate::context::CacheContext;
use crate::disk::dir::CacheDir;
use crate::disk::layout::PINS;
use crate::disk::scratch::remove;
use crate::error::{At, Result};
use crate::key::{Key, ModelId};

/// Follows the version in the file of a pin whose scope is [`PinScope::Version`].
const ONLY: &str = " only";
/// Comes before the previous version, at the end of the file.
const AFTER: &str = " after ";

/// What becomes of the pinned version when the pin moves to another.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PreviousVersion {
    /// It is an old version like any other.
    Release,
    /// It stays for a rollback, and is evicted only after everything else that is not pinned.
    Keep,
}

/// Which versions a pin keeps.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PinScope {
    /// The version that was pinned, and every version of its source that is not old.
    Source,
    /// Only the version that was pinned.
    Version,
}

/// The contents of a pin's file.
#[derive(PartialEq, Eq)]
pub(crate) struct Pin {
    version: String,
    pub scope: PinScope,
    /// The version that is [kept](PreviousVersion::Keep).
    previous: Option<String>,
}

impl Pin {
    /// Reads a pin's file. A damaged one names no version, but still keeps the versions that are not old.
    pub fn parse(bytes: &[u8]) -> Self {
        let text = String::from_utf8_lossy(bytes);
        let (text, previous) = match text.split_once(AFTER) {
            Some((text, previous)) => (text, Some(previous.into())),
            None => (&*text, None),
        };
        match text.strip_suffix(ONLY) {
            Some(version) => Self { version: version.into(), scope: PinScope::Version, previous },
            None => Self { version: text.into(), scope: PinScope::Source, previous },
        }
    }

    fn to_text(&self) -> String {
        let mut text = self.version.clone();
        if self.scope == PinScope::Version {
            text += ONLY;
        }
        if let Some(previous) = &self.previous {
            text += AFTER;
            text += previous;
        }
        text
    }

    /// Whether `id` is the version that is kept for a rollback.
    pub fn follows(&self, id: &ModelId) -> bool {
        self.previous.as_deref() == Some(id.version.as_str())
    }

    /// Whether `id` is the version that was pinned.
    pub fn names(&self, id: &ModelId) -> bool {
        self.version == id.version.as_str()
    }
}

fn get(dir: &CacheDir, source: &Key) -> Option<Pin> {
    Some(Pin::parse(&fs::read(dir.key_path(PINS, source)).ok()?))
}

/// Whether the source of `id` has a pin that names this very version.
pub(crate) fn is_pinned_version(dir: &CacheDir, id: &ModelId) -> bool {
    get(dir, &id.source).is_some_and(|pin| pin.names(id))
}

/// Whether `pin` is at the version `id` as users see it. It may name another record of it, with other companions.
fn is_at_same_version(dir: &CacheDir, pin: &Pin, id: &ModelId) -> bool {
    let shown = |version: Key| catalog::get(dir, &ModelId { source: id.source.clone(), version })?.version;
    let is_shown_alike = |pinned: String| Some(pinned) == shown(id.version.clone());
    pin.names(id) || Key::parse(&pin.version).and_then(shown).is_some_and(is_shown_alike)
}

/// Replaces the pin of the source of `id` with one that names that version, and waits until it is on disk.
pub(crate) fn pin(context: &CacheContext, id: &ModelId, scope: PinScope, previous: PreviousVersion) -> Result<()> {
    let dir = &context.dir;
    let path = dir.key_path(PINS, &id.source);
    let stored = get(dir, &id.source);
    let previous = match &stored {
        Some(stored) if is_at_same_version(dir, stored, id) => stored.previous.clone(),
        Some(stored) if previous == PreviousVersion::Keep => Some(stored.version.clone()),
        _ => None,
    };
    let pin = Pin { version: id.version.to_string(), scope, previous };
    if stored.as_ref() != Some(&pin) {
        let _guard = context.lock_eviction()?;
        if catalog::get(dir, id).is_none() {
            return Err(io::Error::new(ErrorKind::NotFound, "its model has just been evicted")).at("write", &path);
        }
        dir.put_file_synced(&path, pin.to_text().as_bytes())?;
    }
    dir.sync(&catalog::path(dir, id))?;
    dir.sync(&path)
}

/// Removes the pin of `source`, if it has one.
pub(crate) fn unpin(dir: &CacheDir, source: &Key) -> Result<()> {
    dir.access()?;
    let path = dir.key_path(PINS, source);
    remove(&path).at("remove", &path)
}
