//! Finds out whether other loaders on this machine are reading the same model.
//!
//! A loader that is alone reads the disk with direct I/O. Several would then each read all of it, so they go through
//! the page cache instead, where the kernel reads each page once, for whoever asks first. None waits for another.

use std::sync::{Arc, OnceLock};

use mega_cache::{Key, Presence};

use super::source_file::{Origin, SourceFile};
use crate::backend::nogds::Readers;

/// Gives the `files` of one model a [`Presence`] in common. So loaders see each other even at different files.
pub(crate) fn share_presence(files: &[Arc<SourceFile>]) {
    // The largest file stands for the model, since loaders may differ in the small ones that they take.
    let Some(largest) = files.iter().max_by_key(|file| (file.size, &file.name)) else { return };
    let cache = &largest.context.cache;
    // A local file's own key has its path in it, which may differ between containers.
    let (folder, key) = match &largest.origin {
        Origin::Local(local) => (local.path.parent().unwrap_or(&local.path), Key::of([&local.stamp])),
        Origin::Cached(..) => (cache.root(), largest.key.clone()),
        Origin::Direct(_) | Origin::Memory(_) => return,
    };
    let presence = Arc::new(Presence::new(folder, &key, cache.descriptors()));
    for slot in files.iter().filter_map(|file| presence_slot(file)) {
        slot.get_or_init(|| presence.clone());
    }
}

/// Tells other loaders that this one is reading the model of `file`, and returns whether any of them is too.
pub(crate) fn announce_reading(file: &SourceFile) -> Readers {
    let presence = presence_slot(file).and_then(OnceLock::get);
    if presence.is_some_and(|presence| presence.announce()) { Readers::Several } else { Readers::One }
}

/// `None` if the file is never read from local disk.
fn presence_slot(file: &SourceFile) -> Option<&OnceLock<Arc<Presence>>> {
    match &file.origin {
        Origin::Local(local) => Some(&local.presence),
        Origin::Cached(_, handle) => Some(&handle.presence),
        Origin::Direct(_) | Origin::Memory(_) => None,
    }
}
