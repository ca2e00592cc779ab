//! Reads the options from the environment: first the configuration file, then the `MEGA_*` variables.
//!
//! A variable that is blank counts as unset.

use std::ffi::OsString;
use std::path::Path;

use super::fields::Options;
use super::file::{self, Origin};
use super::parse::invalid_setting;
use super::settings::SETTINGS;
use crate::{Error, Result};

impl Options {
    /// The defaults, overridden by the configuration file and then by the `MEGA_*` variables.
    ///
    /// The file is the one that `MEGATENSORS_CONFIG` names, or else `./megatensors.json` if there is one. The latter
    /// can only tune a load: its other keys, such as `cache_dir` and `offline`, are ignored with a warning.
    pub fn from_env() -> Result<Self> {
        Self::from_env_with(&[])
    }

    /// The options as [`from_env`](Self::from_env) would read them if these `MEGA_*` variables had these values.
    pub fn from_env_with(overrides: &[(&str, &str)]) -> Result<Self> {
        let is_known = |name: &str| name == "MEGA_CACHE_DIR" || SETTINGS.iter().any(|it| it.variable == Some(name));
        if let Some((name, _)) = overrides.iter().find(|(name, _)| !is_known(name)) {
            let hint = "name one of the MEGA_* variables; credentials are read only from the environment";
            return Err(Error::argument(format!("`{name}` is no setting"), hint));
        }
        let lookup = |name: &str| match overrides.iter().rfind(|(given, _)| *given == name) {
            Some((_, value)) => Some(value.into()),
            None => std::env::var_os(name),
        };
        read_options(lookup, Path::new("megatensors.json"))
    }
}

/// `lookup` gives the value of a variable. `default_file` is the configuration file to try if none is named.
fn read_options(lookup: impl Fn(&str) -> Option<OsString>, default_file: &Path) -> Result<Options> {
    let variable = |name: &str| lookup(name).filter(|value| !value.to_string_lossy().trim().is_empty());
    let mut options = Options::default();

    if let Some(named) = variable("MEGATENSORS_CONFIG") {
        file::apply(&mut options, named.as_ref(), Origin::Named)?;
    } else if default_file.symlink_metadata().is_ok() {
        file::apply(&mut options, default_file, Origin::Found)?;
    }

    // These variables are not in the table, since a path need not be valid text.
    if let Some(folder) = variable("MEGA_CACHE_DIR") {
        options.cache_dir = Some(folder.into());
    }
    if let Some(path) = variable("MEGA_SIGNED_BY") {
        options.set_signed_by(path.as_ref()).map_err(|error| error.with_suffix(" (from MEGA_SIGNED_BY)"))?;
    }
    for setting in SETTINGS {
        if let Some(name) = setting.variable
            && let Some(value) = variable(name)
        {
            let value = value.to_string_lossy();
            let text = value.trim();
            (setting.apply)(&mut options, text).ok_or_else(|| invalid_setting(name, text, setting.wanted))?;
        }
    }
    Ok(options)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{Backend, ErrorKind};

    /// The options with these variables, and a configuration file that holds `json`.
    fn options(json: &str, origin: Origin, variables: &[(&str, &str)]) -> Result<Options> {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("megatensors.json");
        std::fs::write(&path, json).unwrap();
        let lookup = |name: &str| {
            if name == "MEGATENSORS_CONFIG" && origin == Origin::Named {
                return Some(path.clone().into());
            }
            variables.iter().find(|(key, _)| *key == name).map(|(_, value)| value.into())
        };
        read_options(lookup, &path)
    }

    #[test]
    fn a_variable_overrides_the_file_unless_it_is_blank() {
        let json = r#"{"backend": "mmap", "concurrency": 4, "cache_dir": "cache"}"#;
        let options = options(json, Origin::Named, &[("MEGA_BACKEND", " NoGDS "), ("MEGA_CONCURRENCY", " ")]).unwrap();
        assert_eq!(options.backend, Backend::NoGds);
        assert_eq!(options.concurrency, Some(4));
        assert_eq!(options.cache_dir, Some(options.tuning.file.unwrap().with_file_name("cache")));
        assert_eq!(options.stall_timeout, Options::default().stall_timeout);
    }

    #[test]
    fn a_file_that_was_only_found_can_only_tune() {
        let json = r#"{"offline": true, "concurrency": 4}"#;
        let found = options(json, Origin::Found, &[]).unwrap();
        assert!(!found.offline);
        assert_eq!(found.concurrency, Some(4));
        assert!(matches!(&found.tuning.warnings[..], [warning] if warning.starts_with("ignoring `offline`")));

        let named = options(json, Origin::Named, &[]).unwrap();
        assert!(named.offline && named.tuning.warnings.is_empty());
    }

    #[test]
    fn the_more_specific_key_wins_whatever_the_order_in_the_file() {
        let json = r#"{"backend": "mmap", "loader": "3fs", "parallel": {"queue_size": 4}, "queue_size": 0}"#;
        let options = options(json, Origin::Named, &[]).unwrap();
        assert_eq!(options.backend, Backend::Mmap);
        assert_eq!(options.tuning.read_ahead, 5);
        assert!(options.tuning.warnings.is_empty());
    }

    #[test]
    fn a_bad_value_is_refused_by_its_name() {
        for (json, variables, start) in [
            ("{}", &[("MEGA_CACHE_LIMIT", "500")][..], "MEGA_CACHE_LIMIT cannot be `500`"),
            (r#"{"cache_dir": ["a"]}"#, &[], "`cache_dir` in "),
            (r#"{"gds": true}"#, &[], "`gds` in "),
        ] {
            let error = options(json, Origin::Named, variables).unwrap_err();
            assert_eq!(error.kind(), ErrorKind::InvalidArgument);
            assert!(error.to_string().starts_with(start), "{error}");
        }
    }
}
