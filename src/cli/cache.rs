//! `mega cache`.

use std::path::PathBuf;
use std::time::SystemTime;

use serde_json::json;

use super::args::CacheCommand;
use super::commands::{Report, Session, counted};
use crate::base::error::{printable, size};
use crate::{CacheAudit, CachedModel, PruneOptions, Removal, Result};

impl Session<'_> {
    pub fn cache(mut self, command: &CacheCommand) -> Result<(Report, u8)> {
        let (cache, console) = (self.loader.cache(), &mut self.console);
        let sources = |models: &[PathBuf]| models.iter().map(|model| self.common.source(model)).collect();
        let pins = |models: Vec<CachedModel>| (json!({"models": models}), table(&models));
        let (json, text) = match command {
            CacheCommand::Dir => {
                console.show_warnings();
                (json!({"path": cache.dir().to_string_lossy()}), format!("{}\n", cache.dir().display()))
            }
            CacheCommand::Ls => {
                let listing = console.watch(cache.list())?;
                let (used, limit, folder) = (size(listing.used), size(listing.limit), cache.dir().display());
                (
                    listing.to_json(cache.dir()),
                    format!("{}{used} used of {limit}, in {folder}\n", table(&listing.models)),
                )
            }
            CacheCommand::Rm { models, force } => {
                removal(&console.watch(cache.remove(sources(models), *force))?, false)
            }
            CacheCommand::Prune { to, older_than, dry_run } => {
                let options = PruneOptions::parse(to.as_deref(), older_than.as_deref(), *dry_run)?;
                removal(&console.watch(cache.prune(options))?, *dry_run)
            }
            CacheCommand::Pin { models } => pins(console.watch(cache.pin(sources(models)))?),
            CacheCommand::Unpin { models } => pins(console.watch(cache.unpin(sources(models)))?),
            CacheCommand::Verify { models, repair } => {
                return Ok(audit(&console.watch(cache.verify(sources(models), *repair))?));
            }
            CacheCommand::Metrics => {
                console.watch(cache.metrics()).map(|metrics| (json!(metrics), metrics.to_string()))?
            }
        };
        Ok((Report { json, text }, 0))
    }
}

fn removal(removal: &Removal, is_dry_run: bool) -> (serde_json::Value, String) {
    let (count, freed) = (counted(removal.removed.len() as u64, "model"), size(removal.freed));
    let summary = match is_dry_run {
        true => format!("would remove {count}, and free {freed}\n"),
        false => format!("removed {count}, and freed {freed}\n"),
    };
    (json!(removal), table(&removal.removed) + &summary)
}

fn audit(audit: &CacheAudit) -> (Report, u8) {
    let (json, mut text) = (json!(audit), String::new());
    for damage in &audit.damaged {
        let (state, blocks) = (if damage.repaired { "repaired" } else { "damaged" }, damage.blocks as u64);
        let line = format!("{state}: {} of {} in {}", counted(blocks, "block"), damage.file, damage.source);
        text += &format!("{} ({})\n", printable(&line), damage.version);
    }
    text += &format!("checked {}{}\n", size(audit.checked), if audit.damaged.is_empty() { ", all good" } else { "" });
    Report { json, text }.ending(audit.check().err())
}

fn table(models: &[CachedModel]) -> String {
    const IS_NUMBER: [bool; 7] = [false, false, true, true, false, false, false];
    let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs_f64();
    let row = |model: &CachedModel| {
        let variant = model.variant.as_ref().map(|name| format!(" ({name})")).unwrap_or_default();
        let states = [("in use", model.in_use), ("old", model.old)].into_iter().filter(|(_, holds)| *holds);
        [
            printable(&format!("{}{variant}", model.source)),
            model.version.clone(),
            size(model.size).to_string(),
            format!("{}%", (u128::from(model.cached) * 100).checked_div(model.size.into()).unwrap_or(100)),
            ago((now - model.last_used) as u64),
            if model.pinned { "yes" } else { "" }.into(),
            states.map(|(state, _)| state).collect::<Vec<_>>().join(", "),
        ]
    };
    let head = ["SOURCE", "VERSION", "SIZE", "CACHED", "LAST USE", "PIN", "STATE"].map(String::from);
    let rows: Vec<_> = models.first().map(|_| head).into_iter().chain(models.iter().map(row)).collect();
    let widths: [_; 7] = std::array::from_fn(|at| rows.iter().map(|row| row[at].chars().count()).max().unwrap_or(0));
    let line = |row: &[String; 7]| {
        let cell = |at: usize| match (&row[at], widths[at].min(200)) {
            (text, width) if IS_NUMBER[at] => format!("{text:>width$}"),
            (text, width) => format!("{text:width$}"),
        };
        format!("{}\n", (0..row.len()).map(cell).collect::<Vec<_>>().join("  ").trim_end())
    };
    rows.iter().map(line).collect()
}

fn ago(seconds: u64) -> String {
    match seconds {
        ..60 => "just now".into(),
        60..3600 => format!("{} min ago", seconds / 60),
        3600..172_800 => format!("{} h ago", seconds / 3600),
        _ => format!("{} days ago", seconds / 86_400),
    }
}
