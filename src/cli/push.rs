//! `mega push`: publishes a model, and prints what happened to each file.

use super::args::Push;
use super::invocation::Invocation;
use super::output::Output;
use super::text::{counted, print_left_out};
use crate::base::error::{printable, size};
use crate::{PushChange, PushOptions, PushedFile, Result};

pub(super) fn push(invocation: &mut Invocation<'_>, arguments: &Push) -> Result<Output> {
    let options = PushOptions {
        base: arguments.base.as_ref().map(Into::into),
        dry_run: arguments.dry_run,
        delete: arguments.delete,
        force: arguments.force,
        follow_links: arguments.follow_links,
        pack: arguments.pack,
        patch_only: arguments.patch_only,
        no_patch: arguments.no_patch,
        choice: arguments.files.choice(),
    };
    let source = invocation.common.source(&arguments.source);
    let pushed = invocation.console.wait_for(invocation.loader.push(source, &arguments.destination, options))?;
    let stats = invocation.loader.stats();

    let mut text = String::new();
    let mut unchanged = 0;
    for file in &pushed.files {
        let name = printable(&file.name);
        let amounts = amounts(file);
        match file.change {
            PushChange::Unchanged if file.bytes_uploaded == 0 => unchanged += 1,
            PushChange::Unchanged => {
                text += &format!(
                    "encode   {name}  {amounts}
"
                )
            }
            PushChange::New => {
                text += &format!(
                    "new      {name}  {amounts}
"
                )
            }
            PushChange::Replaced => {
                text += &format!(
                    "replace  {name}  {amounts}
"
                )
            }
            PushChange::Deleted => {
                text += &format!(
                    "delete   {name}
"
                )
            }
        }
    }
    let advice = if arguments.files.choice().may_remove() { "" } else { "; --all takes them too" };
    print_left_out(&pushed.left_out, advice);

    if let Some(provenance) = &pushed.provenance {
        text += &format!("from {provenance}\n");
    }
    if let Some(version) = &pushed.version {
        text += &format!("version {version}\n");
    }
    let sent = size(pushed.bytes_uploaded());
    let reused = size(pushed.bytes_reused());
    let unchanged = counted(unchanged, "file");
    if pushed.dry_run {
        text += &format!("would send {sent} and reuse {reused}; {unchanged} unchanged\n");
    } else {
        text += &format!("sent {sent} and reused {reused} in {:.2} s; {unchanged} unchanged\n", stats.seconds);
    }
    Ok(Output::new(pushed.to_json(stats), text))
}

/// Such as "33.6 MB, reusing 235.5 MB, a patch of 1.1 MB".
fn amounts(file: &PushedFile) -> String {
    let mut parts = Vec::new();
    if !file.patch_only && file.change != PushChange::Unchanged {
        parts.push(size(file.bytes_uploaded - file.patch_bytes - file.pack_bytes).to_string());
        if file.bytes_reused > 0 {
            parts.push(format!("reusing {}", size(file.bytes_reused)));
        }
    }
    for (kind, bytes) in [("patch", file.patch_bytes), ("pack", file.pack_bytes)] {
        if bytes > 0 {
            parts.push(format!("a {kind} of {}", size(bytes)));
        }
    }
    if parts.is_empty() { "from an earlier version".into() } else { parts.join(", ") }
}
