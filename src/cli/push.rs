//! `mega push`: publishes a model, and prints what happened to each file.

use super::args::Push;
use super::invocation::Invocation;
use super::output::Output;
use super::text::{counted, print_left_out};
use crate::base::error::{printable, size};
use crate::{PushChange, PushOptions, Result};

pub(super) fn push(invocation: &mut Invocation<'_>, arguments: &Push) -> Result<Output> {
    let options = PushOptions {
        base: arguments.base.as_ref().map(Into::into),
        dry_run: arguments.dry_run,
        delete: arguments.delete,
        force: arguments.force,
        follow_links: arguments.follow_links,
        choice: arguments.files.choice(),
    };
    let source = invocation.common.source(&arguments.source);
    let pushed = invocation.console.wait_for(invocation.loader.push(source, &arguments.destination, options))?;
    let stats = invocation.loader.stats();

    let mut text = String::new();
    let mut unchanged = 0;
    for file in &pushed.files {
        let name = printable(&file.name);
        let mut amounts = size(file.bytes_uploaded).to_string();
        if file.bytes_reused > 0 {
            amounts += &format!(", reusing {}", size(file.bytes_reused));
        }
        match file.change {
            PushChange::Unchanged => unchanged += 1,
            PushChange::New => text += &format!("new      {name}  {amounts}\n"),
            PushChange::Replaced => text += &format!("replace  {name}  {amounts}\n"),
            PushChange::Deleted => text += &format!("delete   {name}\n"),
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
