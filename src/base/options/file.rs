//! The configuration file, whose keys are those of megatensors and some of our own.
//!
//! A file that is merely found in the working folder may have come with a cloned repository. So it can only tune a load.
//! It cannot choose where bytes come from, which version is taken, who can read the cache or who pays.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};

use serde_json::{Map, Value};

use super::settings::SETTINGS;
use super::{Options, expected};
use crate::base::os;
use crate::{Error, Result};

const LARGEST: u64 = 1 << 20;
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

pub(super) fn apply(options: &mut Options) -> Result<()> {
    let named = std::env::var_os("MEGATENSORS_CONFIG").filter(|path| !path.to_string_lossy().trim().is_empty());
    let usual = || Some("megatensors.json".into()).filter(|path| Path::new(path).symlink_metadata().is_ok());
    let is_named = named.is_some();
    let Some(path) = named.or_else(usual) else { return Ok(()) };
    let path = os::absolute(path.as_ref())?;
    let (label, mut values) = (path.display().to_string(), flatten(read(&path)?));
    options.tuning.file = Some(path);
    let mut ignored = Vec::new();
    for setting in SETTINGS {
        let bare = setting.key.split_once('.').filter(|(section, _)| OPTIONAL_SECTIONS.contains(section));
        let at_top = bare.and_then(|(_, key)| values.remove(key));
        let (text, is_scalar) = match values.remove(setting.key).or(at_top) {
            None | Some(Value::Null) => continue,
            Some(Value::String(text)) if text.trim().is_empty() => continue,
            Some(Value::String(text)) => (text.trim().to_owned(), true),
            Some(Value::Number(number)) => (number.to_string().trim_end_matches(".0").to_owned(), true),
            Some(other) => (other.to_string(), other.is_boolean()),
        };
        if !is_named && !TUNING_KEYS.contains(&setting.key) {
            ignored.push(format!("`{}`", setting.key));
            continue;
        }
        if !is_scalar || (setting.apply)(options, &text).is_none() {
            return Err(expected(&format!("`{}` in `{label}`", setting.key), &text, setting.wanted));
        }
    }
    if !ignored.is_empty() {
        options.tuning.warnings.push(format!(
            "ignoring {} in `{label}`, since a file that is found in the working folder can only tune a load; \
             if you trust it, name it in MEGATENSORS_CONFIG",
            ignored.join(", ")
        ));
    }
    for (key, value) in values {
        if is_section(&key) && !value.is_null() {
            return Err(expected(&format!("`{key}` in `{label}`"), &value.to_string(), "an object of settings"));
        } else if !is_section(&key) {
            options.tuning.warnings.push(format!("`{label}` has the unknown key `{key}`, which is ignored"));
        }
    }
    Ok(())
}

/// A small file that a person wrote. The inner error says why it is not such a file.
pub(crate) fn read_text(path: &Path) -> std::io::Result<Result<String, &'static str>> {
    let mut bytes = Vec::new();
    File::open(path)?.take(LARGEST + 1).read_to_end(&mut bytes)?;
    Ok(match crate::format::decode_text(&bytes) {
        _ if bytes.len() as u64 > LARGEST => Err("it is larger than 1 MiB"),
        text => text.ok_or("it is not UTF-8 text"),
    })
}

fn read(path: &Path) -> Result<Map<String, Value>> {
    let text = read_text(path).map_err(|error| {
        Error::io("read the configuration file", path.display(), &error)
            .with_hint("check the file and MEGATENSORS_CONFIG")
    })?;
    let text = text.map_err(String::from);
    text.and_then(|text| serde_json::from_str(&text).map_err(|error| error.to_string())).map_err(|cause| {
        let message = format!("the configuration file `{}` is broken: {cause}", path.display());
        Error::argument(message, "it must be one JSON object, with no comments or trailing commas")
    })
}

fn is_section(name: &str) -> bool {
    SETTINGS.iter().any(|setting| setting.key.split_once('.').is_some_and(|(section, _)| section == name))
}

fn flatten(document: Map<String, Value>) -> BTreeMap<String, Value> {
    let entries = |(name, value): (String, Value)| match value {
        Value::Object(section) if is_section(&name) => {
            section.into_iter().map(|(k, v)| (format!("{name}.{k}"), v)).collect()
        }
        value => vec![(name, value)],
    };
    document.into_iter().flat_map(entries).collect()
}

/// A path in the file counts from the file's folder.
pub(super) fn beside(options: &Options, path: &str) -> PathBuf {
    let folder = options.tuning.file.as_deref().and_then(Path::parent).filter(|_| !Path::new(path).starts_with("~"));
    folder.map_or(path.into(), |folder| folder.join(path))
}
