//! Settings. They are read once, where the library or the command starts, and passed down as an [`Options`] value.
//!
//! From the lowest precedence to the highest, they come from the defaults (`fields`), the configuration file (`file`),
//! the `MEGA_*` variables (`env`), and whatever the caller then sets. To add a setting, give it a field in `fields` and
//! a row in `settings`.

mod env;
mod fields;
pub(crate) mod file;
mod modes;
mod parse;
mod settings;

pub use self::fields::Options;
pub use self::modes::{Backend, DirectIo};
pub(crate) use self::parse::invalid_setting;
pub(crate) use self::parse::{one_of, parse_cache_size, parse_duration, parse_size};
