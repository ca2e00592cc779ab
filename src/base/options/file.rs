//! The configuration file, whose keys are those of megatensors and some of our own.
//!
//! A file that is merely found in the working folder may have come with a cloned repository. So it can only tune a
//! load. It cannot choose where bytes come from, which version is taken, who can read the cache or who pays.

use std::collections::BTreeMap;
use std::path::Path;

use serde_json::{Map, Value};

use super::fields::Options;
use super::parse::invalid_setting;
use super::settings::SETTINGS;
use crate::base::os;
use crate::base::text::read_text;
use crate::{Error, Result};

/// The keys of these sections work at the top level too.
const OPTIONAL_SECTIONS: [&str; 2] = ["debug", "parallel"];

/// The keys that only tune a load. Any other counts only in a file that `MEGATENSORS_CONFIG` names.
#[rustfmt::skip]
const TUNING_KEYS: [&str; 28] = [
    "backend", "cache_limit", "cache_local", "concurrency", "direct_io", "framework", "loader", "memory_budget",
    "base.bbuf_size_kb", "base.copier_type", "base.max_threads",
    "debug.debug_log", "debug.disable_cache", "debug.set_numa",
    "parallel.max_concurrent_producers", "parallel.queue_size", "parallel.use_pipeline", "parallel.use_tqdm_on_load",
    "gds.batch_limit", "gds.batch_pool_size", "gds.compat", "gds.engine", "gds.max_request_size", "gds.thread_count",
    "3fs.buffer_size", "3fs.entries", "3fs.io_depth", "3fs.mount_point",
];

/// How the configuration file was chosen, which decides what it may set.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Origin {
    /// The user named it. All its keys count.
    Named,
    /// It was found in the working folder. Only [`TUNING_KEYS`] count.
    Found,
}

/// Applies the configuration file at `path` to `options`, and leaves a warning there for keys that it ignores.
pub(super) fn apply(options: &mut Options, path: &Path, origin: Origin) -> Result<()> {
    let path = os::absolute(path)?;
    let label = path.display().to_string();
    let mut values = flatten(read(&path)?);
    options.tuning.file = Some(path);
    let invalid = |key: &str, text: &str, wanted: &str| invalid_setting(&format!("`{key}` in `{label}`"), text, wanted);

    let mut untrusted = Vec::new();
    for setting in SETTINGS {
        let Some(value) = take_value(&mut values, setting.key) else { continue };
        let Some(text) = as_text(&value) else { continue };
        if origin == Origin::Found && !TUNING_KEYS.contains(&setting.key) {
            untrusted.push(format!("`{}`", setting.key));
        } else if value.is_array() || value.is_object() || (setting.apply)(options, &text).is_none() {
            return Err(invalid(setting.key, &text, setting.wanted));
        }
    }
    if !untrusted.is_empty() {
        options.tuning.warnings.push(format!(
            "ignoring {} in `{label}`, since a file that is found in the working folder can only tune a load; \
             if you trust it, name it in MEGATENSORS_CONFIG",
            untrusted.join(", ")
        ));
    }

    // What is left is an unknown key, or a section that is not an object.
    for (key, value) in values {
        if !is_section(&key) {
            options.tuning.warnings.push(format!("`{label}` has the unknown key `{key}`, which is ignored"));
        } else if !value.is_null() {
            return Err(invalid(&key, &value.to_string(), "an object of settings"));
        }
    }
    Ok(())
}

fn read(path: &Path) -> Result<Map<String, Value>> {
    let unreadable = |error| {
        Error::io("read the configuration file", path.display(), &error)
            .with_hint("check the file and MEGATENSORS_CONFIG")
    };
    let broken = |cause: &str| {
        let message = format!("the configuration file `{}` is broken: {cause}", path.display());
        Error::argument(message, "it must be one JSON object, with no comments or trailing commas")
    };
    let text = read_text(path).map_err(unreadable)?.map_err(broken)?;
    serde_json::from_str(&text).map_err(|error| broken(&error.to_string()).with_source(error))
}

fn is_section(name: &str) -> bool {
    SETTINGS.iter().any(|setting| setting.key.split_once('.').is_some_and(|(section, _)| section == name))
}

/// The values of `document`, with those in a section under keys of the form `section.key`.
fn flatten(document: Map<String, Value>) -> BTreeMap<String, Value> {
    let mut values = BTreeMap::new();
    for (name, value) in document {
        match value {
            Value::Object(section) if is_section(&name) => {
                values.extend(section.into_iter().map(|(key, value)| (format!("{name}.{key}"), value)));
            }
            value => {
                values.insert(name, value);
            }
        }
    }
    values
}

/// Removes the value of `key` and returns it. If the key may also stand at the top level, the one in its section wins.
fn take_value(values: &mut BTreeMap<String, Value>, key: &str) -> Option<Value> {
    let at_top_level = match key.split_once('.') {
        Some((section, bare_key)) if OPTIONAL_SECTIONS.contains(&section) => values.remove(bare_key),
        _ => None,
    };
    values.remove(key).or(at_top_level)
}

/// `value` as it would be written in a variable. `None` if it is null or blank, which counts as unset.
fn as_text(value: &Value) -> Option<String> {
    match value {
        Value::Null => None,
        Value::String(text) if text.trim().is_empty() => None,
        Value::String(text) => Some(text.trim().to_owned()),
        Value::Number(number) => Some(number.to_string().trim_end_matches(".0").to_owned()),
        other => Some(other.to_string()),
    }
}
