//! What a push says that it did.

use serde::Serialize;
use serde_json::{Value, json};

use crate::Stats;

/// What a push did with a file.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum PushAction {
    /// It was written, from bytes that were sent or that the store had.
    Uploaded,
    /// It was there already.
    Unchanged,
    /// It was removed from the destination.
    Deleted,
}

/// What became of a file at the destination. Unlike [`PushAction`], it tells a new file from a replaced one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum PushChange {
    /// The destination had no file of that name.
    New,
    /// It had one, which was written over.
    Replaced,
    /// It had one with the same bytes.
    Unchanged,
    /// It was part of the weights that the push replaced, or [`delete`](crate::PushOptions::delete) removed it.
    Deleted,
}

/// One file of a push.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct PushedFile {
    /// The path below the folder.
    pub name: String,
    /// What was done.
    pub action: PushAction,
    /// What that did to the destination.
    pub change: PushChange,
    /// Its bytes that were sent, not counting repeats.
    pub bytes_uploaded: u64,
    /// Its bytes that the store had.
    pub bytes_reused: u64,
}

/// What a push did, or in a dry run would do.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Pushed {
    /// Whether nothing was written.
    pub dry_run: bool,
    /// Sorted by name.
    pub files: Vec<PushedFile>,
    /// The folder's files that were not taken, sorted. A folder that was not entered is named once, with a final slash.
    pub left_out: Vec<String>,
}

impl Pushed {
    /// The bytes of files that were sent.
    pub fn bytes_uploaded(&self) -> u64 {
        self.files.iter().map(|file| file.bytes_uploaded).sum()
    }

    /// The bytes of files that the destination had.
    pub fn bytes_reused(&self) -> u64 {
        self.files.iter().map(|file| file.bytes_reused).sum()
    }

    /// What the command prints and the Python package returns.
    #[doc(hidden)]
    pub fn to_json(&self, stats: Stats) -> Value {
        let mut stats = json!(stats);
        (stats["bytes_uploaded"], stats["bytes_reused"]) = (self.bytes_uploaded().into(), self.bytes_reused().into());
        json!({"dry_run": self.dry_run, "files": self.files, "left_out": self.left_out, "stats": stats})
    }
}

impl PushedFile {
    /// `sent` is how many of its `size` bytes were sent.
    pub(super) fn new(name: &str, change: PushChange, size: u64, sent: u64) -> Self {
        let action = match change {
            PushChange::New | PushChange::Replaced => PushAction::Uploaded,
            PushChange::Unchanged => PushAction::Unchanged,
            PushChange::Deleted => PushAction::Deleted,
        };
        Self { name: name.into(), action, change, bytes_uploaded: sent, bytes_reused: size - sent }
    }
}
