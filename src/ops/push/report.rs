//! The result of a push: what happened to each file, and how many bytes were sent.

use serde::Serialize;
use serde_json::{Value, json};

use super::encode::EncodedSizes;
use crate::{Provenance, Stats};

/// What a push did with a file.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum PushAction {
    /// It was written, from bytes that were sent or that the store already had.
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
    /// A file of that name was overwritten.
    Replaced,
    /// The destination already had a file of that name with the same bytes.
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
    /// How that changed the destination.
    pub change: PushChange,
    /// How many bytes were sent for it, with its patch and its pack, not counting retries.
    pub bytes_uploaded: u64,
    /// How many of its bytes did not have to be sent.
    pub bytes_reused: u64,
    /// The size of the patch that was sent for it. A dry run estimates this and the next.
    pub patch_bytes: u64,
    /// The size of the pack that was sent for it.
    pub pack_bytes: u64,
    /// Whether it has no object of its own, so that only mega can read it.
    pub patch_only: bool,
}

/// What a push did, or in a dry run would do.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Pushed {
    /// Whether nothing was written.
    pub dry_run: bool,
    /// The files that were pushed or deleted, sorted by name.
    pub files: Vec<PushedFile>,
    /// The source's files that were left out, sorted. A subfolder that was skipped is named once, with a final slash.
    pub left_out: Vec<String>,
    /// The id of the destination's version afterwards. `None` in a dry run that would have to hash files to know it.
    pub version: Option<String>,
    /// Where the pushed weights came from. `None` for a local source, unless its manifest says.
    pub provenance: Option<Provenance>,
}

impl Pushed {
    /// The total of the files' bytes that were sent.
    pub fn bytes_uploaded(&self) -> u64 {
        self.files.iter().map(|file| file.bytes_uploaded).sum()
    }

    /// The total of the files' bytes that the destination already had.
    pub fn bytes_reused(&self) -> u64 {
        self.files.iter().map(|file| file.bytes_reused).sum()
    }

    /// The JSON that the command prints and the Python package returns.
    #[doc(hidden)]
    pub fn to_json(&self, stats: Stats) -> Value {
        let mut stats = json!(stats);
        stats["bytes_uploaded"] = self.bytes_uploaded().into();
        stats["bytes_reused"] = self.bytes_reused().into();
        json!({
            "dry_run": self.dry_run, "files": self.files, "left_out": self.left_out, "version": self.version,
            "provenance": self.provenance, "stats": stats,
        })
    }
}

impl PushedFile {
    /// The result for a file of `size` bytes, of which `sent` were sent.
    pub(super) fn new(name: &str, change: PushChange, size: u64, sent: u64) -> Self {
        let action = match change {
            PushChange::New | PushChange::Replaced => PushAction::Uploaded,
            PushChange::Unchanged => PushAction::Unchanged,
            PushChange::Deleted => PushAction::Deleted,
        };
        Self {
            name: name.into(),
            action,
            change,
            bytes_uploaded: sent,
            bytes_reused: size - sent,
            patch_bytes: 0,
            pack_bytes: 0,
            patch_only: false,
        }
    }

    /// Adds the encodings that were sent for it.
    pub(super) fn add_encodings(&mut self, EncodedSizes { patch, pack }: EncodedSizes, patch_only: bool) {
        self.patch_bytes = patch;
        self.pack_bytes = pack;
        self.patch_only = patch_only;
        self.bytes_uploaded += patch + pack;
        if patch_only {
            self.bytes_reused = self.bytes_reused.saturating_sub(patch + pack);
        }
    }
}
