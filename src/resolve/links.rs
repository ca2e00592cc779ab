//! Which symbolic links a push or a copy follows by default.
//!
//! A link in a cloned or unpacked folder may lead to a private key, which must not be published or copied.

use std::path::Path;

use mega_cache::Cache;

use crate::Error;
use crate::format::layout;

/// Whether `target`, a path with no links in it, lies in mega's cache or in the cache of the hub's client.
pub(crate) fn is_in_a_cache(target: &Path) -> bool {
    Cache::root_above(target).is_some() || target.ancestors().any(is_hub_folder)
}

/// Whether `folder` is part of the hub client's cache, which keeps a repository's files in `blobs`, and links to them
/// from `snapshots`.
pub(crate) fn is_hub_folder(folder: &Path) -> bool {
    const PAIR: [&str; 2] = ["blobs", "snapshots"];
    PAIR.iter().any(|name| folder.ends_with(name)) && PAIR.iter().all(|name| folder.with_file_name(name).is_dir())
}

/// Whether `target` has the name of a weight file or an index. The link's own name proves nothing.
pub(crate) fn is_named_like_weights(target: &Path) -> bool {
    let name = target.file_name().and_then(|name| name.to_str()).unwrap_or_default();
    layout::holds_weights(name) || name.contains(".index.") && name.ends_with(".json")
}

/// The error for a `link` that is not followed.
pub(crate) fn leads_outside(link: &Path, target: &Path) -> Error {
    Error::argument(
        format!("`{}` is a link to `{}`, outside the folder", link.display(), target.display()),
        "leave it out with --exclude-files, or publish what it leads to with --follow-links",
    )
}
