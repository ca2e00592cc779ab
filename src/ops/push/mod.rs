//! Publishes a local folder, with a manifest, to a bucket or to another folder. Only what has changed is moved.
//!
//! A push first decides, and writes nothing:
//!
//! 1. `source` chooses the folder's files, and checks that they are complete and undamaged.
//! 2. `identify` finds out which of the destination's files mega knows.
//! 3. `plan`, a pure function, decides what to replace, delete and keep, or refuses the push.
//!
//! Then `bucket` or `folder` carries the plan out, always in this order:
//!
//! 1. The new files are staged where no reader sees them.
//! 2. The journal is marked as committing, and the files are put in place.
//! 3. The manifest is replaced.
//! 4. The superseded weights are deleted, and the journal is removed.
//!
//! So a reader that meets files of two versions can always tell, from the journal or from the manifest's hashes. If a
//! push is killed, the next one carries on from its journal.

mod bucket;
mod destination;
mod file_to_publish;
mod folder;
mod identify;
mod manifest_only;
mod options;
mod plan;
mod report;
mod source;

use std::sync::Arc;

use self::destination::{Destination, locate};
pub(crate) use self::file_to_publish::FileToPublish;
pub(crate) use self::manifest_only::write_manifest;
pub use self::options::PushOptions;
pub use self::report::{PushAction, PushChange, Pushed, PushedFile};
use self::source::SourceFolder;
use crate::context::Context;
use crate::resolve::{Address, manifest_above};
use crate::{Error, ErrorKind, Result, Source};

/// Publishes the local folder `from` at `to`.
pub(crate) async fn push(context: Arc<Context>, from: Source, to: Source, options: PushOptions) -> Result<Pushed> {
    let _phases = context.reporter.phased_work();
    let Address::Local(folder) = from.locate(&context).await? else {
        return Err(Error::argument(
            "a push starts from a local folder",
            "`mega prefetch` the model, and push the folder that it prints",
        ));
    };
    let to = locate(&context, to, "destination").await?;
    let destination = Destination::at(&to)?;
    destination.check_online(&context)?;
    if let Some((above, prefix)) = manifest_above(&context, &to).await {
        let message =
            format!("the manifest of `{above}` lists the files of `{to}`, and a push there would contradict it");
        let hint = format!("push the folder above to `{above}`, with --files '{prefix}*' if need be");
        return Err(Error::new(ErrorKind::Conflict, message, hint));
    }
    let base = match options.base.clone() {
        Some(base) => Some(locate(&context, base, "base").await?),
        None => None,
    };
    let (source, mut files) = match destination {
        Destination::Folder(to) => {
            if let Some(base) = base {
                context.reporter.warn("base", format!("`{base}` is not used: a local folder gets whole copies"));
            }
            let source = SourceFolder::open(&context, &folder, Some(&to), &options).await?;
            let files = folder::push(&context, &source, &to, &options).await?;
            (source, files)
        }
        Destination::Bucket(to) => {
            let source = SourceFolder::open(&context, &folder, None, &options).await?;
            let files = bucket::push(&context, &source, to, base, &options).await?;
            (source, files)
        }
    };
    files.sort_by(|a, b| a.name.cmp(&b.name));
    Ok(Pushed { dry_run: options.dry_run, files, left_out: source.left_out.into_iter().collect() })
}
