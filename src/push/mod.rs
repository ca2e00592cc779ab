//! Publishing a local folder, with its manifest, moving only what has changed.
//!
//! Everything is staged out of sight. Then the journal is marked as committing, the files are put in place, the manifest
//! is swapped, what it no longer lists is deleted, and the journal goes. Readers that meet files of both versions find
//! the journal, or the manifest's hashes, against them. The next push carries on from a journal that was left.

mod bucket;
mod folder;
mod lease;
mod outgoing;
mod plan;
mod remanifest;
mod survey;
mod swap;
mod upload;

use std::collections::BTreeSet;
use std::path::PathBuf;
use std::sync::Arc;

use mega_remote::Uploader;
use serde::Serialize;
use serde_json::{Value, json};

pub(crate) use self::outgoing::Outgoing;
pub(crate) use self::remanifest::write_manifest;
use crate::context::Context;
use crate::error::some_of;
use crate::model::{Place, layout};
use crate::{Error, ErrorKind, FileChoice, Result, Source, Stats};

/// How to push. Start from the default, and set fields.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct PushOptions {
    /// Another folder in the store, with a manifest, to copy unchanged data from.
    pub base: Option<Source>,
    /// Write nothing, and report what would move.
    pub dry_run: bool,
    /// Also delete the files that an earlier push wrote, and that the folder lacks.
    pub delete: bool,
    /// Replace files that the destination's manifest does not know as they are now.
    pub force: bool,
    /// Follow links that lead out of the folder, wherever to.
    pub follow_links: bool,
    /// Which files of the folder, if not the default ones.
    pub choice: FileChoice,
}

/// What a push did with a file.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum PushAction {
    /// It was written, from bytes that were sent or that the store had.
    Uploaded,
    /// It was there already.
    Unchanged,
    /// The last manifest listed it, and the folder lacks it.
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
        json!({"dry_run": self.dry_run, "files": self.files, "stats": stats})
    }
}

impl PushedFile {
    fn written(name: &str, size: u64, sent: u64) -> Self {
        Self { name: name.into(), action: PushAction::Uploaded, bytes_uploaded: sent, bytes_reused: size - sent }
    }

    fn unchanged(name: &str, size: u64) -> Self {
        Self { action: PushAction::Unchanged, ..Self::written(name, size, 0) }
    }

    fn deleted(name: &str) -> Self {
        Self { action: PushAction::Deleted, ..Self::written(name, 0, 0) }
    }
}

/// Where files can be written.
enum Target {
    Folder(PathBuf),
    Bucket(Uploader),
}

impl Target {
    fn of(place: &Place) -> Result<Self> {
        match place {
            Place::Local(path) => Ok(Self::Folder(path.clone())),
            Place::Remote(remote) => Uploader::new(remote).map(Self::Bucket).ok_or_else(|| {
                Error::new(
                    ErrorKind::Unsupported,
                    format!("`{place}` cannot be written to"),
                    "use an s3://, gs:// or az:// URL, or a path",
                )
            }),
        }
    }
}

fn conflict(folder: impl std::fmt::Display) -> Error {
    Error::new(
        ErrorKind::Conflict,
        format!("another push is writing to `{folder}`"),
        "wait until it has ended, then run again",
    )
}

fn check_online(context: &Context, target: &Target) -> Result<()> {
    if context.options.offline && matches!(target, Target::Bucket(_)) {
        return Err(Error::new(
            ErrorKind::Offline,
            "mega is offline, and this writes to a store",
            "unset MEGA_OFFLINE",
        ));
    }
    Ok(())
}

pub(crate) async fn push(context: Arc<Context>, from: Source, to: Source, options: PushOptions) -> Result<Pushed> {
    let locate = async |source: Source| source.single()?.0.locate(&context).await;
    let (Place::Local(folder), target) = (locate(from).await?, Target::of(&locate(to).await?)?) else {
        return Err(Error::argument(
            "a push starts from a local folder",
            "`mega prefetch` the model, and push the folder that it prints",
        ));
    };
    check_online(&context, &target)?;
    let base = if let Some(base) = options.base { Some(locate(base).await?) } else { None };
    let mut pushed = match target {
        Target::Folder(to) => {
            base.iter().for_each(|base| {
                context.warn("base", format!("`{base}` is not used: a local folder gets whole copies"))
            });
            folder::push(&context, Outgoing::gather(&context, &folder, Some(&to)).await?, &to, options.dry_run).await?
        }
        Target::Bucket(to) => {
            bucket::push(&context, Outgoing::gather(&context, &folder, None).await?, to, base, options.dry_run).await?
        }
    };
    pushed.sort_by(|a, b| a.name.cmp(&b.name));
    Ok(Pushed { dry_run: options.dry_run, files: pushed })
}

/// Warns if files that are there, and are not mega's to delete, would be loaded instead of `ours`.
fn warn_if_hidden<'a>(
    context: &Context,
    folder: impl std::fmt::Display,
    ours: &'a [Outgoing],
    there: impl Iterator<Item = &'a String>,
) {
    let ours: BTreeSet<_> = ours.iter().map(Outgoing::name).filter(|name| !name.contains('/')).collect();
    let others: BTreeSet<_> = there.map(String::as_str).filter(|name| !ours.contains(name)).collect();
    let choose = |names: Vec<&str>| layout::choose("", &names, None).ok().map(layout::Choice::into_names);
    let meant = choose(ours.iter().copied().collect());
    if meant.is_some() && meant != choose(ours.union(&others).copied().collect()) {
        let rivals = some_of(others.iter().filter(|name| layout::is_rival(name)));
        context.warn(
            "hidden",
            format!("`{folder}` also holds {rivals}, which a load will take for the model's; delete them"),
        );
    }
}
