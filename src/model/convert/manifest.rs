//! Checksums for safetensors files, which have no place for their own.

use std::sync::Arc;

use crate::Result;
use crate::base::runtime::all;
use crate::context::Context;
use crate::format::manifest::MANIFEST;
use crate::model::destination::Destination;
use crate::ops::push::Outgoing;
use crate::transfer::SourceFile;

/// Stages a manifest of the staged files `names`. Companions are left out, since people edit them.
pub(super) async fn stage(context: &Arc<Context>, destination: &Destination, names: &[String]) -> Result<()> {
    let open =
        async |name: &String| Outgoing::new(SourceFile::local(context, &destination.stage.path, name, None)?).await;
    let files = all(names.iter().map(open).collect(), 16).await?;
    Outgoing::hash_all(context, &files, true).await?;
    destination.stage.write(MANIFEST, &Outgoing::manifest(&files, None).to_checked_bytes()?)
}
