//! Checks each patch and pack that a manifest lists against the hash that it was written with.

use std::sync::Arc;

use mega_remote::StorePath;
use sha2::{Digest, Sha256};

use crate::base::runtime::all;
use crate::context::Context;
use crate::file::SourceFile;
use crate::format::manifest::{Content, Encoding, Manifest};
use crate::transfer::{files_at_once, scan};
use crate::{Error, ErrorKind, Result};

/// Only what fails in this many reads is not damage on the way.
const READS: usize = 3;

/// The path of each encoding of `manifest`, which is that of `folder`, and what is wrong with it.
pub(super) async fn check(
    context: &Arc<Context>,
    folder: &StorePath,
    manifest: &Manifest,
) -> Result<Vec<(String, Option<&'static str>)>> {
    let contents = manifest.encodings().into_iter().flat_map(|list| list.contents.values());
    let encodings: Vec<_> = contents.flat_map(Content::encodings).collect();
    let checks = encodings.iter().map(|encoding| problem_of(context, folder, encoding)).collect();
    let problems = all(checks, files_at_once(context)).await?;
    let needed = manifest.needed_paths();
    let mut results = Vec::new();
    for (encoding, problem) in encodings.into_iter().zip(problems) {
        // An earlier version in another folder may be deleted at any time, unless this one is built on it.
        let may_be_gone = !encoding.folder().is_empty() && !needed.contains(&encoding.path);
        if !(may_be_gone && problem == Some(MISSING)) {
            results.push((encoding.path.clone(), problem));
        }
    }
    Ok(results)
}

const MISSING: &str = "is missing";

async fn problem_of(context: &Arc<Context>, folder: &StorePath, encoding: &Encoding) -> Result<Option<&'static str>> {
    let place = folder.resolve(&encoding.path);
    let Some((parent, name)) = place.as_ref().and_then(StorePath::split) else { return Ok(Some(MISSING)) };
    let info = match parent.stat_known(name).await.map_err(Error::from) {
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok(Some(MISSING)),
        info => info?,
    };
    if info.size != encoding.size {
        return Ok(Some("has the wrong size"));
    }
    let file = SourceFile::direct(context, &parent, info)?;
    context.reporter.add_total(file.size);
    for read in 0..READS {
        let hash = scan(&file, read == 0, Sha256::new(), |hash, block| hash.update(&block.bytes)).await?;
        if hash.finalize()[..] == encoding.sha256.0 {
            return Ok(None);
        }
    }
    Ok(Some("differs from the manifest"))
}
