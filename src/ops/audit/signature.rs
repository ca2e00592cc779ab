//! Compares a source's files with its model signature.

use std::sync::Arc;

use crate::Result;
use crate::file::SourceFile;
use crate::resolve::TrustedSignature;
use crate::transfer::matches_signature;

/// What is wrong with the file `name`, in words that follow its name, given the result of opening it.
pub(super) async fn find_problem(
    signature: &TrustedSignature,
    name: &str,
    opened: Result<Arc<SourceFile>>,
) -> Result<Option<String>> {
    let Some(digest) = signature.digest(name) else {
        return Ok(Some(format!("is not covered by `{}`", signature.label())));
    };
    let Ok(file) = opened else { return Ok(Some("is missing".into())) };
    // One read of a remote file may have been damaged on the way.
    let tries = if file.is_remote() { 2 } else { 1 };
    for _ in 0..tries {
        if matches_signature(&file, digest).await? {
            return Ok(None);
        }
    }
    Ok(Some("does not match its signature".into()))
}
