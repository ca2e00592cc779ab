//! The names of the files and folders in a cache. They are a stored format, which `docs/cache.md` describes.
//!
//! An *area* is a folder directly below [`LAYOUT`]. Paths here are relative to [`LAYOUT`].

use crate::key::{Key, ModelId};

/// The folder below the cache's root that holds this version of the layout.
pub(crate) const LAYOUT: &str = "v1";

/// The area of entries that are still being filled.
pub(crate) const PARTIAL: &str = "partial";
/// The area of entries that are complete and are never written again.
pub(crate) const SEALED: &str = "sealed";
/// The area of models laid out as ordinary folders.
pub(crate) const FOLDERS: &str = "folders";
/// The area of catalog entries.
pub(crate) const CATALOG: &str = "catalog";
/// The area of records, with a folder for each source.
pub(crate) const RECORDS: &str = "models";
/// The area of links from one key to another.
pub(crate) const LINKS: &str = "links";
/// The area of pins.
pub(crate) const PINS: &str = "pins";
/// The area of things that are about to be renamed into place, or deleted.
pub(crate) const TMP: &str = "tmp";
/// The file through which processes coordinate.
pub(crate) const SHARED_STATE: &str = "ledger";

/// In an entry's folder: the object's bytes, each at its own offset.
pub(crate) const DATA: &str = "data";
/// In an entry's folder: the length and CRC of each block.
pub(crate) const TABLE: &str = "table";
/// In a sealed entry's folder: the size and modification time that the data had when it was sealed.
pub(crate) const STAMP: &str = "stamp";

/// The disk space that a folder or a small file takes.
pub(crate) const PAGE: u64 = 4096;

/// The path of the record of one version of `source`.
pub(crate) fn record_name(source: &Key, version: &Key) -> String {
    format!("{RECORDS}/{source}/{version}.json")
}

/// The path of the catalog entry of `id`.
pub(crate) fn catalog_name(id: &ModelId) -> String {
    format!("{CATALOG}/{}-{}", id.source, id.version)
}

/// The model whose catalog entry is at the path `name`, if it is such a path.
pub(crate) fn parse_catalog_name(name: &str) -> Option<ModelId> {
    let (source, version) = name.strip_prefix(CATALOG)?.strip_prefix('/')?.split_once('-')?;
    Some(ModelId { source: Key::parse(source)?, version: Key::parse(version)? })
}
