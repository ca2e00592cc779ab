//! Reads and parses a small file that describes a model, such as an index.
//!
//! It is read whole, so it is cached and checked like any other file. One that cannot be parsed leaves the cache, where
//! it would fail every later run.

use std::sync::Arc;

use super::header::is_worth_rereading;
use super::run::read_range;
use crate::base::runtime::blocking;
use crate::file::SourceFile;
use crate::format::{HeaderBytes, Parsed, Refusal, Stop};
use crate::{Error, ErrorKind, Result};

/// Reads all of `file`, and gives it to `parse`.
pub(crate) async fn read_document<T: Send + 'static>(
    file: &Arc<SourceFile>,
    parse: fn(&HeaderBytes) -> Parsed<T>,
) -> Result<T> {
    file.check_not_rejected()?;
    // The parser may refuse the file for its size alone.
    if let Err(Stop::Refused(refusal)) = parse(&HeaderBytes::new(file.size)) {
        return Err(refuse(file, refusal));
    }
    let (bytes, _) = read_range(file, 0..file.size).await?;
    match blocking(move || parse(&HeaderBytes::whole(bytes.to_vec()))).await {
        Ok(parsed) => Ok(parsed),
        Err(Stop::Refused(refusal)) => Err(refuse(file, refusal)),
        Err(_) => unreachable!("the parser has the whole file"),
    }
}

fn refuse(file: &SourceFile, refusal: Refusal) -> Error {
    let error = refusal.about(&file.label);
    if error.kind() != ErrorKind::Unsupported {
        file.discard();
    }
    error
}

/// Reads `file` from the store again, and fails as `corrupt` if that differs from the cache's copy. Call this before
/// blaming the file for what it says.
pub(crate) async fn reread_document(file: &Arc<SourceFile>) -> Result<()> {
    if !is_worth_rereading(file) {
        return Ok(());
    }
    let at_source = file.read_at_source(0..file.size).await?;
    let (cached, _) = read_range(file, 0..file.size).await?;
    if at_source == *cached { Ok(()) } else { Err(file.reject("two reads of it differ")) }
}
