//! Warns when a cache looks shared with other users, but they cannot read the model's folder in it.

use std::path::Path;

use super::console::print_line;
use crate::Loader;
use crate::base::error::printable;

/// Warns once if other users cannot read one of `folders`, though the cache lets them in or is set to be public.
/// Returns whether it warned.
pub(super) fn warn_if_private<'a>(loader: &Loader, folders: impl IntoIterator<Item = &'a Path>) -> bool {
    let cache = &loader.context.cache;
    let is_public = loader.context.options.cache_public;
    if !is_public && !cache.lets_others_enter() {
        return false;
    }
    let is_private = |folder: &Path| folder.starts_with(cache.root()) && !cache.lets_others_read(folder);
    if !folders.into_iter().any(is_private) {
        return false;
    }
    let root = printable(&cache.root().to_string_lossy());
    let advice = if is_public {
        format!("MEGA_CACHE_PUBLIC opens only new files, as far as the folder allows; run `chmod -R o+rX {root}`")
    } else {
        format!(
            "if others must, as in a container that runs as another user, set MEGA_CACHE_PUBLIC=1 and run \
             `chmod -R o+rX {root}`; otherwise `chmod o= {root}` ends this warning"
        )
    };
    print_line(&format!("warning: only the cache's owner and group can read the model; {advice}"));
    true
}
