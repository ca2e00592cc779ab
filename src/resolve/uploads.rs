//! The signs that an ordinary upload to a folder is under way. [`settle`](super::settle) acts on them.

use std::collections::HashSet;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use super::file_set::MultipartQuery;
use super::folder::Folder;
use super::source::Address;
use crate::Result;
use crate::file::SourceFile;
use crate::format::layout;

/// Shards that were written more than this many seconds apart, with none in between, are not of one upload.
const LONGEST_GAP: u64 = 3600;

/// What is known of one shard of a set.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct ShardState {
    /// When it was written, in seconds since 1970.
    pub modified: Option<u64>,
    /// Whether the last confirmed version has this very upload of it.
    pub is_as_cached: bool,
    /// Whether it is an extra weight file, such as an adapter, and the last confirmed version has none of its name.
    pub is_added: bool,
}

/// Whether the shards are the cached version's, apart from extra weight files that were added or not fetched before.
pub(super) fn is_cached_version(shards: &[ShardState]) -> bool {
    shards.iter().any(|shard| shard.is_as_cached) && shards.iter().all(|shard| shard.is_as_cached || shard.is_added)
}

/// Why a set of shards looks half replaced, if it does.
pub(super) fn why_half_replaced(shards: &[ShardState]) -> Option<&'static str> {
    let unchanged = shards.iter().filter(|shard| shard.is_as_cached).count();
    let mut times: Vec<_> = shards.iter().filter_map(|shard| shard.modified).collect();
    times.sort_unstable();
    if unchanged > 0 && unchanged < shards.len() {
        Some("only some of its shards differ from the cached version")
    } else if times.array_windows().any(|[earlier, later]| later - earlier > LONGEST_GAP) {
        Some("some of its shards are over an hour newer than the others")
    } else {
        None
    }
}

/// How long it is at least since any of `files` was written, by its store's clock. `None` if the times make no sense.
pub(super) fn time_since_last_write(files: &[Arc<SourceFile>]) -> Option<Duration> {
    let timed = files.iter().filter_map(|file| Some((file.modified()?, file)));
    let (written, newest) = timed.max_by_key(|(time, _)| *time)?;
    let now = newest.info().and_then(|info| info.seen_at).unwrap_or_else(SystemTime::now);
    let now = now.duration_since(SystemTime::UNIX_EPOCH).ok()?.as_secs();
    // A store's servers may disagree by a second or two.
    (written <= now + 2).then(|| at_least(Duration::from_secs(now.saturating_sub(written))))
}

/// The least that `span` can really be. Stores give times in whole seconds, so a difference may be a second too long.
pub(super) fn at_least(span: Duration) -> Duration {
    span.saturating_sub(Duration::from_secs(1))
}

/// Whether the files `missing` from `folder` seem to be on their way. The folder must have a weight file or an index
/// that the `cached` version lacks; and either that is recent, or a missing file is being uploaded in parts.
pub(super) async fn are_missing_files_coming(
    folder: &Folder,
    cached: &[Arc<SourceFile>],
    missing: &[String],
) -> Result<bool> {
    let Address::Remote(remote) = &folder.root else { return Ok(false) };
    if !folder.is_listed_by_store() {
        return Ok(false);
    }
    let mut names = folder.names();
    names.retain(|name| layout::is_weights_or_index(name));
    let cached_keys: HashSet<_> = cached.iter().map(|file| &file.key).collect();
    let mut new_files: Vec<_> = folder.files(&names).await?.into_iter().flatten().collect();
    new_files.retain(|file| !cached_keys.contains(&file.key));
    if new_files.is_empty() {
        return Ok(false);
    }
    let settle_time = folder.context.options.settle_time;
    if time_since_last_write(&new_files).is_some_and(|age| age < settle_time) {
        return Ok(true);
    }
    Ok(remote.since_last_part(missing).await?.is_some_and(|age| at_least(age) < settle_time))
}

/// Starts to ask the store about multipart uploads to `shards`, so that a cold load need not wait for the answer later.
pub(super) fn start_multipart_query(folder: &Folder, shards: &[Arc<SourceFile>]) -> Option<MultipartQuery> {
    let Address::Remote(remote) = folder.root.clone() else { return None };
    let are_tied = folder.manifest.exists() || folder.signature.trusted.is_some();
    let needs_no_check = are_tied || folder.context.options.settle_time.is_zero() || shards.len() < 2;
    // A pipeline's components are asked about together, later.
    if needs_no_check || !folder.prefix.is_empty() {
        return None;
    }
    let names: Vec<_> = shards.iter().map(|shard| shard.name.clone()).collect();
    Some(folder.context.process.spawn(async move { Ok(remote.since_last_part(&names).await?) }))
}

#[cfg(test)]
mod tests {
    use super::*;

    const CACHED: ShardState = ShardState { modified: None, is_as_cached: true, is_added: false };
    const NEW: ShardState = ShardState { modified: None, is_as_cached: false, is_added: false };
    const ADDED: ShardState = ShardState { modified: None, is_as_cached: false, is_added: true };

    fn written_at(times: &[u64]) -> Vec<ShardState> {
        times.iter().map(|time| ShardState { modified: Some(*time), ..ShardState::default() }).collect()
    }

    #[test]
    fn a_long_upload_is_one_version_and_a_gap_is_two() {
        assert!(why_half_replaced(&written_at(&[9000, 0, 3000, 6000])).is_none());
        assert!(why_half_replaced(&written_at(&[0, 3600])).is_none());
        assert!(why_half_replaced(&written_at(&[3601, 0, 3602])).is_some());
    }

    #[test]
    fn all_new_shards_are_a_version_and_some_are_not() {
        assert!(why_half_replaced(&[NEW, NEW]).is_none());
        assert!(why_half_replaced(&[CACHED, NEW]).is_some());
    }

    #[test]
    fn an_added_adapter_leaves_the_cached_version_whole() {
        assert!(is_cached_version(&[CACHED, CACHED, ADDED]));
        assert!(!is_cached_version(&[CACHED, NEW, ADDED]));
        assert!(!is_cached_version(&[ADDED, ADDED]));
    }
}
