//! `mega manifest`, which writes a source's checksums, and `mega verify`, which checks a source against them.

use std::path::Path;

use serde_json::json;

use super::invocation::Invocation;
use super::output::Output;
use super::text::counted;
use crate::Result;
use crate::base::error::printable;

pub(super) fn write(invocation: &mut Invocation<'_>, source: &Path) -> Result<Output> {
    let (path, files) =
        invocation.console.wait_for(invocation.loader.write_manifest(invocation.common.source(source)))?;
    let text = format!("wrote {}, for {}\n", printable(&path), counted(files.len() as u64, "file"));
    Ok(Output::new(json!({"path": path, "files": files, "stats": invocation.loader.stats()}), text))
}

/// Lists the damaged files and tensors. If there are any, the exit status is a failure.
pub(super) fn verify(invocation: &mut Invocation<'_>, source: &Path) -> Result<Output> {
    let audit = invocation.console.wait_for(invocation.loader.verify(invocation.common.source(source)))?;
    let failure = audit.check().err();
    let json = json!({
        "verified": failure.is_none(), "files": audit.files, "damaged": audit.damaged,
        "stats": invocation.loader.stats(),
    });
    let mut text = String::new();
    for damage in &audit.damaged {
        text += &format!("{} {}\n", printable(&damage.file), damage.problem);
        text.extend(damage.tensors.iter().map(|tensor| format!("  {}\n", printable(tensor))));
    }
    if failure.is_none() {
        text += &format!("verified {}\n", counted(audit.files.len() as u64, "file"));
    }
    Ok(Output::new(json, text).with_failure(failure))
}
