//! Writes a manifest beside converted safetensors files, which cannot hold checksums themselves.

use std::sync::Arc;

use crate::Result;
use crate::base::runtime::all;
use crate::context::Context;
use crate::file::SourceFile;
use crate::format::manifest::MANIFEST;
use crate::ops::destination::LockedDestination;
use crate::ops::push::FileToPublish;

/// Stages a manifest of the staged files `names`. Companions are left out, since people edit them.
pub(super) async fn stage(context: &Arc<Context>, destination: &LockedDestination, names: &[String]) -> Result<()> {
    let open = async |name: &String| {
        FileToPublish::new(SourceFile::local(context, &destination.stage.hidden_path, name, None)?).await
    };
    let files = all(names.iter().map(open).collect(), 16).await?;
    FileToPublish::hash_all(context, &files, true).await?;
    destination.stage.write(MANIFEST, &FileToPublish::manifest(&files, None).to_checked_bytes()?)
}
