//! Publishes a model from any source, with a manifest, to a bucket, a registry or another folder. Only what has
//! changed is moved.
//!
//! A push first decides, and writes nothing:
//!
//! 1. `source` chooses the files, and checks what it can without downloading them.
//! 2. `identify` finds out which of the destination's files mega knows.
//! 3. `plan`, a pure function, decides what to replace, delete and keep, or refuses the push.
//!
//! Then `bucket` or `folder` carries the plan out, always in this order:
//!
//! 1. The new files are staged where no reader sees them. `reading` checks their bytes on the way. `encode` makes
//!    their patches and packs.
//! 2. The journal is marked as committing, and the files are put in place.
//! 3. The manifest is replaced.
//! 4. The superseded weights are deleted, and the journal is removed.
//!
//! So a reader that meets files of two versions can always tell, from the journal or from the manifest's hashes. If a
//! push is killed, the next one carries on from its journal.
//!
//! A `registry` needs no journal, since moving a tag replaces all files at once.

mod bucket;
mod destination;
mod encode;
mod file_to_publish;
mod folder;
mod identify;
mod local_packs;
mod manifest_only;
mod options;
mod plan;
mod provenance;
mod reading;
mod registry;
mod report;
mod source;

use std::sync::Arc;

use mega_remote::RegistryWriter;

use self::destination::{Destination, locate};
pub(crate) use self::file_to_publish::FileToPublish;
pub(crate) use self::manifest_only::write_manifest;
pub use self::options::PushOptions;
pub use self::report::{PushAction, PushChange, Pushed, PushedFile};
use self::source::PushSource;
use crate::context::Context;
use crate::file::SourceFile;
use crate::format::layout;
use crate::resolve::{Address, Folder, ManifestLookup, Purpose, manifest_above, open_settled};
use crate::{Error, ErrorKind, Result, Source, Tensor};

/// What a caller gives to be pushed.
pub(crate) enum Pushable {
    Source(Source),
    Tensors(Vec<Tensor>),
}

/// Publishes the model `from` at `to`.
pub(crate) async fn push(context: Arc<Context>, from: Pushable, to: Source, options: PushOptions) -> Result<Pushed> {
    if options.patch_only && options.no_patch {
        return Err(Error::argument("--patch-only and --no-patch contradict each other", "leave one out"));
    }
    let _phases = context.reporter.phased_work();
    let to = locate(&context, to, "destination").await?;
    let destination = Destination::at(&to)?;
    destination.check_online(&context)?;
    if options.patch_only && matches!(destination, Destination::Folder(_)) {
        let message = format!("--patch-only needs a bucket, and `{to}` is a local folder");
        return Err(Error::argument(message, "push to an s3://, gs:// or az:// URL"));
    }
    if matches!(destination, Destination::Registry(_)) {
        registry::check_options(&to, &options)?;
    }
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
    let source = match from {
        Pushable::Source(from) => PushSource::open(&context, from, &to, &options).await?,
        Pushable::Tensors(tensors) => {
            let companions = companions_for_tensors(&context, &to, &options).await?;
            PushSource::of_tensors(&context, tensors, companions, &options).await?
        }
    };
    let pushed = match destination {
        Destination::Folder(to) => {
            if let Some(base) = base {
                context.reporter.warn("base", format!("`{base}` is not used: a local folder gets whole copies"));
            }
            folder::push(&context, &source, &to, &options).await
        }
        Destination::Bucket(to) => bucket::push(&context, &source, to, base, &options).await,
        Destination::Registry(to) => registry::push(&context, &source, &to, base, &options).await,
    };
    match pushed {
        Ok(pushed) => Ok(pushed),
        Err(error) => Err(source.explain(error).await),
    }
}

/// The config and the other files of the base that hold no weights, so that tensors that are pushed to a new folder
/// make a whole model. A folder that has been pushed to keeps its own.
async fn companions_for_tensors(
    context: &Arc<Context>,
    to: &Address,
    options: &PushOptions,
) -> Result<Vec<Arc<SourceFile>>> {
    let Some(base) = &options.base else { return Ok(Vec::new()) };
    let has_been_pushed_to = match to {
        Address::Remote(tag) if tag.is_in_registry() => !RegistryWriter::new(tag, &[])?.layers().await?.is_empty(),
        _ => ManifestLookup::default().find(&Folder::unlisted(context, to.clone()).list().await?).await?.exists(),
    };
    if has_been_pushed_to {
        return Ok(Vec::new());
    }
    let snapshots =
        open_settled(context, &base.clone().for_files(options.choice.clone()), Purpose::LatestFolder).await?;
    let companions = snapshots[0].files.companions.iter().flatten();
    let is_wanted = |file: &&Arc<SourceFile>| {
        file.manifest_checksums().is_some() && !layout::holds_weights(&file.name) && !layout::is_any_index(&file.name)
    };
    Ok(companions.filter(is_wanted).cloned().collect())
}
