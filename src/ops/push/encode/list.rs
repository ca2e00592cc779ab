//! Puts together the list of encodings for a new manifest. It does no I/O.
//!
//! A push gathers all that it knows of into one *pool*: the old manifest's list, the base's, and what it writes. The
//! manifest then gets the part of the pool that is still of use.

use std::collections::BTreeSet;

use mega_cache::Key;

use crate::format::manifest::{Content, Encoding, Encodings, Entries};

/// A manifest lists this many patches in a row. A chain that would be longer gets a full version instead, which at two
/// thirds of the model adds 1.4% to each step.
const MAX_PATCHES: usize = 48;
/// The same holds once several patches add up to this share of the model.
const MAX_CHAIN_SHARE: f64 = 0.5;

/// Adds to `pool` what `other` has and it lacks. `moved` gives each of the other's paths as the pool counts them, or
/// `None` if they cannot be.
pub(crate) fn merge(pool: &mut Encodings, other: &Encodings, moved: impl Fn(&str) -> Option<String>) {
    let move_encoding = |encoding: &Option<Encoding>| {
        encoding.as_ref().and_then(|encoding| Some(Encoding { path: moved(&encoding.path)?, ..encoding.clone() }))
    };
    for (key, theirs) in &other.contents {
        let ours = entry(pool, key, theirs.size);
        ours.pack = ours.pack.take().or_else(|| move_encoding(&theirs.pack));
        ours.patch = ours.patch.take().or_else(|| move_encoding(&theirs.patch));
        ours.whole = ours.whole.take().or_else(|| {
            let mut whole = theirs.whole.clone()?;
            (whole.path, whole.folder) = (moved(&whole.path)?, moved(&whole.folder)?);
            Some(whole)
        });
    }
}

/// The pool's entry for the content `key`, which has `size` bytes.
pub(crate) fn entry<'a>(pool: &'a mut Encodings, key: &Key, size: u64) -> &'a mut Content {
    pool.contents.entry(key.clone()).or_insert_with(|| Content::of_size(size))
}

/// Takes out of `pool` the objects that `is_lost`. That is given an object's path, its size, and any ETag.
pub(crate) fn forget(pool: &mut Encodings, is_lost: impl Fn(&str, u64, Option<&str>) -> bool) {
    for content in pool.contents.values_mut() {
        content.whole.take_if(|whole| is_lost(&whole.path, content.size, Some(&whole.etag)));
        content.pack.take_if(|pack| is_lost(&pack.path, pack.size, pack.etag.as_deref()));
        content.patch.take_if(|patch| is_lost(&patch.path, patch.size, patch.etag.as_deref()));
    }
}

/// Whether `content` has to be written in full: `pool` has no chain for it, or one that is too long.
pub(crate) fn needs_full_version(pool: &Encodings, content: &Key) -> bool {
    pool.chain(content)
        .is_none_or(|chain| chain.length > MAX_PATCHES || (chain.length > 1 && chain.share > MAX_CHAIN_SHARE))
}

/// The list for a manifest with these `files`, of which `only` have no object of their own. It has what those are built
/// from, the packs in the manifest's own folder, and the recent patches.
pub(crate) fn for_manifest(pool: &Encodings, files: &Entries, only: BTreeSet<String>) -> Encodings {
    let mut list = pool.needed_for(only.iter().map(|name| files[name].content_key()));
    list.only = only;
    for key in files.values().map(|checksums| checksums.content_key()) {
        let Some(content) = pool.contents.get(&key) else { continue };
        if let Some(pack) = content.pack.as_ref().filter(|pack| pack.folder().is_empty()) {
            entry(&mut list, &key, content.size).pack = Some(pack.clone());
        }
        add_recent_patches(&mut list, pool, &key);
    }
    list
}

/// Adds the patches that lead to `content`, the latest first, for as long as a reader would gain by them.
fn add_recent_patches(list: &mut Encodings, pool: &Encodings, content: &Key) {
    let mut seen = BTreeSet::from([content]);
    let mut level = vec![content];
    let mut share = 0.0;
    for length in 1..=MAX_PATCHES {
        let contents = level.drain(..).map(|key| (key, &pool.contents[key]));
        let patches: Vec<_> =
            contents.filter_map(|(key, content)| Some((key, content, content.patch.as_ref()?))).collect();
        share += patches.iter().map(|(_, content, patch)| content.share_of(patch)).fold(0.0, f64::max);
        if length > 1 && share > MAX_CHAIN_SHARE {
            break;
        }
        for (key, content, patch) in patches {
            entry(list, key, content.size).patch = Some(patch.clone());
            for base in &patch.bases {
                entry(list, base, pool.contents[base].size);
                level.extend(seen.insert(base).then_some(base));
            }
        }
    }
}
