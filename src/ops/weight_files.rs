//! Checks on files that are named like weights, and that a job hands over or publishes without loading them.

use std::ops::Range;
use std::sync::Arc;

use crate::file::SourceFile;
use crate::format::{Header, has_weight_signature, layout, refuse_lfs_pointer};
use crate::transfer::{read_header, read_range};
use crate::{ErrorKind, Result};

/// The sizes that a Git LFS pointer can have.
const POINTER_SIZES: Range<u64> = 100..300;

/// The header of `file`, or `None` if its name is not that of a weight file.
pub(super) async fn header_of(file: &Arc<SourceFile>) -> Result<Option<Arc<Header>>> {
    if layout::is_weight_file(&file.name) { read_header(file.clone()).await.map(Some) } else { Ok(None) }
}

/// Whether the name or the first bytes of `file` show a weight format. A `.bin` file may hold any data, which would
/// look like a header that has been cut off.
pub(super) async fn claims_to_be_weights(file: &Arc<SourceFile>) -> Result<bool> {
    if layout::must_be_loadable(&file.name) {
        return Ok(true);
    }
    if file.size < 4 {
        return Ok(false);
    }
    let start =
        if file.is_on_disk() { read_range(file, 0..4).await?.0.to_vec() } else { file.read_at_source(0..4).await? };
    Ok(has_weight_signature(&start))
}

/// Fails if `file`, which is on disk, is named like weights and is provably an LFS pointer or cut short.
pub(super) async fn check_whole(file: &Arc<SourceFile>) -> Result<()> {
    if POINTER_SIZES.contains(&file.size) && file.check_not_rejected().is_ok() {
        let (bytes, _) = read_range(file, 0..file.size).await?;
        match refuse_lfs_pointer(&bytes, &file.label) {
            Err(error) if layout::holds_weights(&file.name) => return Err(error),
            Err(error) => file.context.reporter.warn(&file.label, error.to_string()),
            Ok(()) => {}
        }
    }
    if !layout::is_weight_file(&file.name) || !claims_to_be_weights(file).await? {
        return Ok(());
    }
    match header_of(file).await {
        Err(error) if error.kind() == ErrorKind::Corrupt => Err(error),
        _ => Ok(()),
    }
}
