//! The options of a conversion.

use std::str::FromStr;

use serde_json::{Map, Value};

use crate::base::options::{invalid_setting, one_of, parse_size};
use crate::{Error, Result};

/// A format to write.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Format {
    /// With a checksum for each tensor.
    #[default]
    Mega,
    /// As transformers and diffusers name its files.
    Safetensors,
}

impl FromStr for Format {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let found = one_of(text, &[(Self::Mega, "mega"), (Self::Safetensors, "safetensors")]);
        found.ok_or_else(|| invalid_setting("the format", text, "mega or safetensors"))
    }
}

/// Which MEGA shards repeat the metadata that the index has.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum ShardMetadata {
    /// None does.
    Minimal,
    /// The first.
    #[default]
    First,
    /// Every one.
    All,
}

impl FromStr for ShardMetadata {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let found = one_of(text, &[(Self::Minimal, "minimal"), (Self::First, "first"), (Self::All, "all")]);
        found.ok_or_else(|| invalid_setting("the shard metadata", text, "first, minimal or all"))
    }
}

/// How to compress MEGA tensors with zstd.
#[derive(Clone, Copy, Debug)]
pub struct Compression {
    /// zstd's level.
    pub level: i32,
    /// A tensor stays plain unless it shrinks to this share of its size.
    pub min_ratio: f64,
}

impl Default for Compression {
    fn default() -> Self {
        Self { level: 3, min_ratio: 0.98 }
    }
}

/// How to convert. Start from the default, and set fields.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct ConvertOptions {
    /// What to write.
    pub format: Format,
    /// The most bytes of tensors in a shard, unless it has only one. The default is 5 GB.
    pub shard_size: u64,
    /// How the files' names start. `None` is `model`, or what diffusers expects.
    pub basename: Option<String>,
    /// What the offset of each MEGA tensor is a multiple of. The default is 4096.
    pub alignment: u64,
    /// Only for MEGA.
    pub compression: Option<Compression>,
    /// Entries to add to the source's metadata.
    pub metadata: Map<String, Value>,
    /// Only for MEGA.
    pub shard_metadata: ShardMetadata,
    /// Replace files in the folder that mega did not write, or that have been edited since.
    pub force: bool,
}

impl Default for ConvertOptions {
    fn default() -> Self {
        Self {
            format: Format::default(),
            shard_size: 5_000_000_000,
            basename: None,
            alignment: 4096,
            compression: None,
            metadata: Map::new(),
            shard_metadata: ShardMetadata::default(),
            force: false,
        }
    }
}

impl ConvertOptions {
    /// Sets the shard size from text such as `5GB` or `1.5 GiB`.
    pub fn set_shard_size(&mut self, text: &str) -> Result<()> {
        let invalid = || invalid_setting("the shard size", text, "a size such as 5GB or 512MiB");
        parse_size(text.trim()).map(|size| self.shard_size = size).ok_or_else(invalid)
    }

    pub(super) fn check(&self) -> Result<()> {
        let is_plain = |name: &String| mega_cache::is_safe_name(name) && !name.contains('/') && !name.starts_with('.');
        let is_sound =
            |Compression { level, min_ratio }| zstd::compression_level_range().contains(&level) && min_ratio > 0.0;
        let (message, hint) = if self.shard_size == 0 {
            ("the shard size is zero", "use a size such as 5GB")
        } else if !(1..=1 << 30).contains(&self.alignment) {
            ("the alignment is not between 1 byte and 1 GiB", "use 4096")
        } else if !self.basename.as_ref().is_none_or(is_plain) {
            ("the basename is not a plain file name", "use one such as `model`")
        } else if self.compression.is_some() && self.format != Format::Mega {
            ("safetensors has no compression", "convert to MEGA, or do not compress")
        } else if !self.compression.is_none_or(is_sound) {
            ("the compression level or ratio is out of range", "use a level up to 22, and a ratio above zero")
        } else {
            return Ok(());
        };
        Err(Error::argument(message, hint))
    }
}
