//! `mega cache`: runs the methods of [`Cache`](crate::Cache), and prints their results as tables.

use std::path::PathBuf;
use std::time::SystemTime;

use serde_json::json;

use super::args::CacheCommand;
use super::invocation::Invocation;
use super::output::Output;
use super::text::counted;
use crate::base::error::{printable, size};
use crate::{CacheAudit, CachedModel, PruneOptions, Removal, Result};

/// The table's columns: each one's heading, and whether it is aligned to the right.
const COLUMNS: [(&str, bool); 7] = [
    ("SOURCE", false),
    ("VERSION", false),
    ("SIZE", true),
    ("CACHED", true),
    ("LAST USE", false),
    ("PIN", false),
    ("STATE", false),
];
/// A longer cell is printed in full, but does not widen its column.
const MAX_COLUMN_WIDTH: usize = 200;

type Row = [String; COLUMNS.len()];

pub(super) fn cache(invocation: &mut Invocation<'_>, command: &CacheCommand) -> Result<Output> {
    let Invocation { loader, console, common } = invocation;
    let cache = loader.cache();
    let sources = |models: &[PathBuf]| models.iter().map(|model| common.source(model)).collect();
    let output = match command {
        CacheCommand::Dir => {
            console.show_warnings();
            Output::new(json!({"path": cache.dir().to_string_lossy()}), format!("{}\n", cache.dir().display()))
        }
        CacheCommand::Ls => {
            let listing = console.wait_for(cache.list())?;
            let usage =
                format!("{} used of {}, in {}\n", size(listing.used), size(listing.limit), cache.dir().display());
            Output::new(listing.to_json(cache.dir()), table(&listing.models) + &usage)
        }
        CacheCommand::Rm { models, force } => {
            removal_output(&console.wait_for(cache.remove(sources(models), *force))?, false)
        }
        CacheCommand::Prune { to, older_than, dry_run } => {
            let options = PruneOptions::parse(to.as_deref(), older_than.as_deref(), *dry_run)?;
            removal_output(&console.wait_for(cache.prune(options))?, *dry_run)
        }
        CacheCommand::Pin { models } => models_output(&console.wait_for(cache.pin(sources(models)))?),
        CacheCommand::Unpin { models } => models_output(&console.wait_for(cache.unpin(sources(models)))?),
        CacheCommand::Verify { models, repair } => {
            audit_output(&console.wait_for(cache.verify(sources(models), *repair))?)
        }
        CacheCommand::Metrics => {
            let metrics = console.wait_for(cache.metrics())?;
            Output::new(json!(metrics), metrics.to_string())
        }
    };
    Ok(output)
}

fn models_output(models: &[CachedModel]) -> Output {
    Output::new(json!({"models": models}), table(models))
}

fn removal_output(removal: &Removal, is_dry_run: bool) -> Output {
    let count = counted(removal.removed.len() as u64, "model");
    let freed = size(removal.freed);
    let summary = if is_dry_run {
        format!("would remove {count}, and free {freed}\n")
    } else {
        format!("removed {count}, and freed {freed}\n")
    };
    Output::new(json!(removal), table(&removal.removed) + &summary)
}

fn audit_output(audit: &CacheAudit) -> Output {
    let mut text = String::new();
    for damage in &audit.damaged {
        let state = if damage.repaired { "repaired" } else { "damaged" };
        let blocks = counted(damage.blocks as u64, "block");
        let line = format!("{state}: {blocks} of {} in {}", damage.file, damage.source);
        text += &format!("{} ({})\n", printable(&line), damage.version);
    }
    text += &format!("checked {}{}\n", size(audit.checked), if audit.damaged.is_empty() { ", all good" } else { "" });
    Output::new(json!(audit), text).with_failure(audit.check().err())
}

/// A table with a row for each model. Without models it is empty, and has no headings.
fn table(models: &[CachedModel]) -> String {
    if models.is_empty() {
        return String::new();
    }
    let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs_f64();
    let mut rows = vec![COLUMNS.map(|(heading, _)| heading.to_owned())];
    rows.extend(models.iter().map(|model| row(model, now)));
    let width = |column: usize| rows.iter().map(|row| row[column].chars().count()).max().unwrap_or(0);
    let widths: Vec<_> = (0..COLUMNS.len()).map(|column| width(column).min(MAX_COLUMN_WIDTH)).collect();

    let mut text = String::new();
    for row in &rows {
        let mut cells = Vec::new();
        for ((cell, &width), (_, is_right_aligned)) in row.iter().zip(&widths).zip(COLUMNS) {
            cells.push(if is_right_aligned { format!("{cell:>width$}") } else { format!("{cell:width$}") });
        }
        text += cells.join("  ").trim_end();
        text += "\n";
    }
    text
}

/// The cells for `model`. `now` is in seconds since 1970.
fn row(model: &CachedModel, now: f64) -> Row {
    let variant = model.variant.as_ref().map(|name| format!(" ({name})")).unwrap_or_default();
    let states = [("in use", model.in_use), ("old", model.old), ("previous", model.previous)]
        .into_iter()
        .filter(|(_, holds)| *holds);
    [
        printable(&format!("{}{variant}", model.source)),
        model.version.clone(),
        size(model.size).to_string(),
        format!("{}%", (u128::from(model.cached) * 100).checked_div(model.size.into()).unwrap_or(100)),
        ago((now - model.last_used) as u64),
        if model.pinned { "yes" } else { "" }.into(),
        states.map(|(state, _)| state).collect::<Vec<_>>().join(", "),
    ]
}

fn ago(seconds: u64) -> String {
    match seconds {
        ..60 => "just now".into(),
        60..3600 => format!("{} min ago", seconds / 60),
        3600..172_800 => format!("{} h ago", seconds / 3600),
        _ => format!("{} days ago", seconds / 86_400),
    }
}
