//! Presents cached files as an ordinary folder, made of links into the cache.

use std::path::PathBuf;
use std::sync::Arc;

use mega_cache::{Key, OwnedPath};

use crate::Result;
use crate::base::runtime::blocking;
use crate::context::Context;
use crate::file::SourceFile;
use crate::resolve::Snapshot;

/// Makes the folder of `files`, which are sealed in the cache, unless it exists. It stays as long as `snapshot`'s
/// version.
pub(super) async fn link_folder(
    context: &Context,
    snapshot: &Snapshot,
    files: Vec<Arc<SourceFile>>,
) -> Result<PathBuf> {
    let key = Key::of(files.iter().map(|file| identity(file)));
    snapshot.attach(OwnedPath::folder(&key)).await;
    let cache = context.cache.clone();
    blocking(move || {
        let mut entries = Vec::new();
        for file in &files {
            entries.push((&*file.name, file.entry().ok_or_else(|| file.lost())?));
        }
        Ok(cache.link_folder(&key, &entries)?)
    })
    .await
}

/// What a file adds to its folder's key. One without an ETag has a new key on each run, so its blocks' CRCs are used
/// instead. The folder then keeps its path for as long as the content stays the same.
fn identity(file: &SourceFile) -> String {
    match file.entry() {
        // A run that checks no signature must not share the folder, since it could link other bytes into it.
        _ if file.verifier.is_signed() => {
            let content = file.block_checksums().expect("a signed file has block hashes").content_key();
            format!("signed {content} {}", file.label)
        }
        Some(entry) if file.lacks_etag() => {
            let crcs: String = entry.fills().iter().map(|fill| format!("{:08x}", fill.crc)).collect();
            format!("{} {crcs}", file.label)
        }
        _ => format!("{} {}", file.key, file.name),
    }
}
