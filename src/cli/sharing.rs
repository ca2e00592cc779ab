//! Says so when a folder is handed over that other users might be expected to read, and cannot.

use std::path::Path;

use super::commands::Session;
use super::console::say;
use crate::base::error::printable;

impl Session<'_> {
    /// Warns about the first of `folders` that calls for it, and returns whether one did.
    pub fn warn_if_closed<'a>(&self, folders: impl IntoIterator<Item = &'a Path>) -> bool {
        let context = &self.loader.context;
        let (cache, is_public) = (&context.cache, context.options.cache_public);
        if !is_public && !cache.lets_others_enter() {
            return false;
        }
        let is_closed = |folder: &Path| folder.starts_with(cache.root()) && !cache.lets_others_read(folder);
        if !folders.into_iter().any(is_closed) {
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
        say(&format!("warning: only the cache's owner and group can read the model; {advice}"));
        true
    }
}
