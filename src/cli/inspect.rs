//! `mega inspect`: lists a model's tensors and metadata, from its headers alone.

use std::path::Path;

use serde_json::{Map, Value, json};

use super::invocation::Invocation;
use super::output::Output;
use super::text::{tensors_json, tensors_summary};
use crate::base::error::{printable, size};
use crate::{Model, Provenance, Result};

pub(super) fn inspect(invocation: &mut Invocation<'_>, source: &Path) -> Result<Output> {
    let model = invocation.console.wait_for(invocation.loader.open(invocation.common.source(source)))?;
    let infos: Vec<_> = model.tensors().cloned().collect();
    let files: Vec<_> = model.metadata().map(|(file, _)| file.to_owned()).collect();

    let rows: Vec<_> = infos.iter().map(|info| (printable(&info.name), format!("{:?}", info.shape), info)).collect();
    let name_width = rows.iter().map(|row| row.0.chars().count()).max().unwrap_or(0).min(120);
    let shape_width = rows.iter().map(|row| row.1.len()).max().unwrap_or(0);
    let mut text = String::new();
    for (name, shape, info) in rows {
        let size = size(info.size).to_string();
        text += &format!("{name:name_width$}  {:7}  {shape:shape_width$}  {size:>9}\n", info.dtype);
    }
    let mut metadata = Map::new();
    for (file, entries) in model.index_metadata().chain(model.metadata()) {
        if !entries.is_empty() {
            text += &format!("\n{}\n", printable(file));
        }
        for (key, value) in entries {
            text += &format!("  {} = {}\n", printable(key), abbreviated(value));
        }
        metadata.insert(file.into(), entries.clone().into());
    }
    text += "\n";
    if let Some(provenance) = provenance_of(&model) {
        text += &format!("from {provenance}\n");
    }
    text += &format!("version {}\n{}\n", model.version(), tensors_summary(&infos, &files));
    let json = json!({
        "backend": null, "verified": false, "stale": model.is_stale(), "version": model.version(),
        "provenance": provenance_of(&model), "tensors": tensors_json(&infos), "metadata": metadata,
        "stats": invocation.loader.stats(),
    });
    Ok(Output::new(json, text))
}

/// Where the weights were first pushed from, if a manifest lists them and says so.
fn provenance_of(model: &Model) -> Option<&Provenance> {
    let files = model.reader.model.files();
    let are_listed = files.shards.iter().all(|shard| files.manifest.lists(&shard.name));
    files.manifest.parsed.as_ref()?.provenance.as_ref().filter(|_| are_listed)
}

/// The first 100 characters of a metadata value. In full, a tokenizer's vocabulary would fill the screen.
fn abbreviated(value: &Value) -> String {
    let text = printable(&value.to_string());
    match text.char_indices().nth(100) {
        Some((end, _)) => format!("{}... (--json shows all)", &text[..end]),
        None => text,
    }
}
