//! The options of a push.

use crate::{FileChoice, Source};

/// Options for a push. Start from the default, and set fields.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct PushOptions {
    /// Another folder in the same store, which has a manifest. Unchanged data is copied from it instead of being sent,
    /// and patches are made against it.
    pub base: Option<Source>,
    /// Write nothing, and report what would move.
    pub dry_run: bool,
    /// Also delete the files that an earlier push wrote and that are not in the source.
    pub delete: bool,
    /// Replace files even if they are not in the destination's manifest, or differ from it.
    pub force: bool,
    /// Follow symbolic links that lead out of a local source, wherever they point.
    pub follow_links: bool,
    /// Also write the weights entropy-coded, so that a node with an empty cache fetches about a third less.
    pub pack: bool,
    /// Write the weights only as patches, and now and then as a pack. Only mega can read such a version.
    pub patch_only: bool,
    /// Write no patches.
    pub no_patch: bool,
    /// Which of the source's files to push, if not the default ones.
    pub choice: FileChoice,
}
