//! Pins, with which the user keeps models from being evicted.
//!
//! A source has at most one pin: a file that names the version that was pinned.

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
}

impl Pin {
    /// Reads a pin's file. A damaged one names no version, but still keeps the versions that are not old.
    pub fn parse(bytes: &[u8]) -> Self {
        let text = String::from_utf8_lossy(bytes);
        match text.strip_suffix(ONLY) {
            Some(version) => Self { version: version.into(), scope: PinScope::Version },
            None => Self { version: text.into(), scope: PinScope::Source },
        }
    }

    fn to_text(&self) -> String {
        match self.scope {
            PinScope::Source => self.version.clone(),
            PinScope::Version => format!("{}{ONLY}", self.version),
        }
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

/// Replaces the pin of the source of `id` with one that names that version, and waits until it is on disk.
pub(crate) fn pin(context: &CacheContext, id: &ModelId, scope: PinScope) -> Result<()> {
    let dir = &context.dir;
    let path = dir.key_path(PINS, &id.source);
    let pin = Pin { version: id.version.to_string(), scope };
    if get(dir, &id.source).as_ref() != Some(&pin) {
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
