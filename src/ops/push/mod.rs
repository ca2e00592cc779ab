//! Publishing a local folder, with its manifest, moving only what has changed.
//!
//! First, nothing is written: the folder's files are chosen (`walk`) and checked (`recorded`), the destination's are
//! identified (`contents`), and `changes` decides what to replace, delete and keep, or refuses.
//!
//! Then everything is staged out of sight. The journal is marked as committing, the files are put in place, the manifest
//! is swapped, the weights that were replaced are deleted, and the journal goes. Readers that meet files of both versions
//! find the journal, or the manifest's hashes, against them. The next push carries on from a journal that was left.

mod bucket;
mod changes;
mod contents;
mod folder;
mod from_cache;
mod lease;
mod outgoing;
mod plan;
mod recorded;
mod remanifest;
mod report;
mod source;
mod survey;
mod swap;
mod upload;
mod walk;
mod weights;

use std::path::PathBuf;
use std::sync::Arc;

use mega_remote::Uploader;

pub(crate) use self::outgoing::Outgoing;
pub(crate) use self::remanifest::write_manifest;
pub use self::report::{PushAction, PushChange, Pushed, PushedFile};
use self::source::SourceFolder;
use crate::context::Context;
use crate::model::Place;
use crate::{Error, ErrorKind, FileChoice, Result, Source};

const WRITABLE_PLACES: &str = "use an s3://, gs:// or az:// URL, or a path";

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
                Error::new(ErrorKind::Unsupported, format!("`{place}` cannot be written to"), WRITABLE_PLACES)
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

/// Understands the address of the `role`, such as "destination". Errors about addresses otherwise speak of a source.
async fn locate(context: &Context, address: Source, role: &str) -> Result<Place> {
    address.single()?.0.locate(context).await.map_err(|error| {
        if !matches!(error.kind(), ErrorKind::InvalidArgument | ErrorKind::Unsupported) {
            return error;
        }
        let text = error.to_string();
        match text.strip_prefix("the source ") {
            Some(fault) => Error::new(error.kind(), format!("the {role} {fault}"), error.hint()),
            None if error.kind() == ErrorKind::Unsupported => {
                let message = format!("the {role} cannot be used: {}", text.replace(" sources ", " URLs "));
                Error::new(error.kind(), message, WRITABLE_PLACES)
            }
            None => Error::new(error.kind(), format!("the {role} cannot be used: {text}"), error.hint()),
        }
    })
}

pub(crate) async fn push(context: Arc<Context>, from: Source, to: Source, options: PushOptions) -> Result<Pushed> {
    let _phases = context.reporter.phased_work();
    let Place::Local(folder) = from.single()?.0.locate(&context).await? else {
        return Err(Error::argument(
            "a push starts from a local folder",
            "`mega prefetch` the model, and push the folder that it prints",
        ));
    };
    let to = locate(&context, to, "destination").await?;
    let target = Target::of(&to)?;
    check_online(&context, &target)?;
    if let Some((above, prefix)) = crate::model::publisher_above(&context, &to).await {
        let message =
            format!("the manifest of `{above}` lists the files of `{to}`, and a push there would contradict it");
        let hint = format!("push the folder above to `{above}`, with --files '{prefix}*' if need be");
        return Err(Error::new(ErrorKind::Conflict, message, hint));
    }
    let base = match options.base.clone() {
        Some(base) => Some(locate(&context, base, "base").await?),
        None => None,
    };
    let (source, mut files) = match target {
        Target::Folder(to) => {
            if let Some(base) = base {
                context.reporter.warn("base", format!("`{base}` is not used: a local folder gets whole copies"));
            }
            let source = SourceFolder::open(&context, &folder, Some(&to), &options).await?;
            let files = folder::push(&context, &source, &to, &options).await?;
            (source, files)
        }
        Target::Bucket(to) => {
            let source = SourceFolder::open(&context, &folder, None, &options).await?;
            let files = bucket::push(&context, &source, to, base, &options).await?;
            (source, files)
        }
    };
    files.sort_by(|a, b| a.name.cmp(&b.name));
    Ok(Pushed { dry_run: options.dry_run, files, left_out: source.left_out.into_iter().collect() })
}
