//! `mega prefetch` without `--watch`: brings models onto local disk, and prints their folders.

use serde_json::{Value, json};

use super::args::Prefetch;
use super::console::print_line;
use super::invocation::Invocation;
use super::model_list::{ListedModel, listed_models};
use super::output::Output;
use super::pins::replace_pinned;
use super::sharing::warn_if_private;
use super::text::{HOW_TO_CHOOSE_FILES, print_left_out, traffic_line};
use crate::{Error, HeldFolder, Result};

pub(super) fn prefetch(invocation: &mut Invocation<'_>, arguments: &Prefetch) -> Result<Output> {
    let listed = listed_models(arguments, invocation.common)?;
    if arguments.to.is_some() && listed.len() > 1 {
        return Err(Error::argument("--to takes one model, since files of two would collide", "run once for each"));
    }
    if listed.is_empty()
        && let Some(list) = &arguments.list
    {
        let effect = if arguments.unpin_others { "every pin is taken off" } else { "nothing is fetched" };
        let message = format!("the list `{}` names no models, so {effect}", list.display());
        invocation.loader.context.reporter.warn("empty list", message);
        invocation.console.show_warnings();
    }
    // Hold every folder until the end, so that fetching a later model cannot evict one that is about to be printed.
    let held = if arguments.unpin_others {
        replace_pinned(invocation, &listed, arguments.options())?
    } else {
        let hold = |model: &ListedModel| {
            invocation.console.wait_for(invocation.loader.hold(model.source(), arguments.options()))
        };
        listed.iter().map(hold).collect::<Result<_>>()?
    };
    warn_if_private(invocation.loader, held.iter().map(HeldFolder::path));
    let mut models = Vec::new();
    let mut text = String::new();
    for (model, folder) in listed.iter().zip(&held) {
        print_left_out(folder.left_out(), HOW_TO_CHOOSE_FILES);
        models.push(folder_json(model, folder));
        text += &format!("{}\n", folder.path().display());
    }
    let stats = invocation.loader.stats();
    if stats.bytes_saved > 0 {
        print_line(&format!("mega: {}", traffic_line(&stats).trim_end()));
    }
    Ok(Output::new(json!({"models": models, "stats": stats}), text))
}

/// One item of `models` in the JSON output.
pub(super) fn folder_json(model: &ListedModel, folder: &HeldFolder) -> Value {
    json!({
        "source": model.shown(), "path": folder.path().to_string_lossy(), "stale": folder.is_stale(),
        "version": folder.version(), "left_out": folder.left_out(),
    })
}
