//! Not taking an upload that is under way for a version.
//!
//! Without a manifest, nothing says which shards belong together: a folder in which two of three have been replaced is
//! a valid model. So a folder that looks half replaced must stand still for the settle time first. Meanwhile the last
//! whole version in the cache is used, or else the open waits. An upload that has died half way stands still too, and
//! only a manifest can catch that.

use std::collections::{BTreeMap, HashSet};
use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

use mega_cache::Key;

use super::company::Company;
use super::folder::Folder;
use super::ledger::read_ledger;
use super::pin::Pinned;
use super::record::version_key;
use super::source::{Address, Place, Selection};
use super::{Need, layout};
use crate::context::Context;
use crate::manifest::Manifest;
use crate::runtime::{Task, all};
use crate::transfer::ModelFile;
use crate::{Error, ErrorKind, Result};

/// Shards that were written further apart than this, with none in between, are not of one upload.
const LONGEST_GAP: u64 = 3600;
const LOOK_EVERY: Duration = Duration::from_secs(1);

/// What is known of one shard of a set.
#[derive(Clone, Copy, Debug, Default)]
struct ShardState {
    /// In seconds.
    modified: Option<u64>,
    /// Whether the last confirmed version has this very upload of it.
    is_as_cached: bool,
    /// Whether it is not among the chosen weights, and that version has no file of its name.
    is_added: bool,
}

/// Why a set of shards looks half replaced, if it does.
fn suspicion(shards: &[ShardState]) -> Option<&'static str> {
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

/// A folder that must not be loaded yet.
struct Unsettled {
    folder: String,
    reason: &'static str,
    /// Whether the store's clock will show when it has stood still for long enough. If not, only waiting can.
    has_clock: bool,
}

/// Opens each address, and returns once they make up a version that has settled, or the last one in the cache.
pub(super) async fn open_settled(
    context: &Arc<Context>,
    addresses: &[Address],
    selection: &Selection,
    need: Need,
) -> Result<Vec<Pinned>> {
    let settle_time = context.options.settle_time;
    let (began, patience) = (Instant::now(), settle_time + context.retry_timeout());
    // The files that the last look found, and when they were first seen.
    let mut watched: Option<(Key, Instant)> = None;
    loop {
        let is_late = began.elapsed() >= patience;
        let selection = selection.afresh();
        let opening =
            addresses.iter().map(|address| Pinned::open(context.clone(), address.clone(), selection.clone(), need));
        match all(opening.collect(), 64).await {
            // An upload may bring its index before its shards.
            Err(error) if watched.is_some() && !is_late && may_be_upload(&error) => {}
            Err(error) => return Err(super::source::with_url_advice(error, addresses)),
            Ok(mut pins) => {
                let files =
                    version_key(&Vec::from_iter(pins.iter().flat_map(|pin| pin.files.needed(Need::Everything))));
                watched.take_if(|(earlier, _)| *earlier != files);
                let watched_for = watched.get_or_insert((files, Instant::now())).1.elapsed();
                let Some(Unsettled { folder, reason, has_clock }) =
                    assess(context, &mut pins, &selection, watched_for).await?
                else {
                    return Ok(pins);
                };
                let state = format!("an upload to `{folder}` seems to be under way: {reason}");
                if has_clock && let Some(cached) = last_whole(context, &pins, &selection).await? {
                    context.warn(&folder, format!("{state}; using the cached version"));
                    return Ok(cached);
                }
                if is_late {
                    let message = format!("{state}, and it has not stood still for {settle_time:?} in {patience:?}");
                    let hint = "run again when the upload has finished; `mega push` replaces a model in one step";
                    return Err(Error::new(ErrorKind::Changed, message, hint).into_final());
                }
                context.announce(
                    &folder,
                    format!("{state}; waiting until it is whole, or has stood still for {settle_time:?}"),
                );
            }
        }
        tokio::time::sleep(LOOK_EVERY.min(settle_time / 4).min(patience.saturating_sub(began.elapsed()))).await;
    }
}

fn may_be_upload(error: &Error) -> bool {
    use ErrorKind::{Changed, InvalidArgument, InvalidFormat, NotFound};
    matches!(error.kind(), Changed | InvalidArgument | InvalidFormat | NotFound)
}

/// The cached versions of `pins`, if they may be used, and are known to belong together.
async fn last_whole(context: &Context, pins: &[Pinned], selection: &Selection) -> Result<Option<Vec<Pinned>>> {
    if !selection.may_be_stale(context) {
        return Ok(None);
    }
    let cached = all(pins.iter().map(|pin| pin.last_whole(selection)).collect(), 64).await?;
    Ok(cached
        .into_iter()
        .collect::<Option<Vec<_>>>()
        .filter(|pins| pins.len() == 1 || Company::is_recorded(context, pins)))
}

/// `watched_for` is how long these very files have been seen to stay.
async fn assess(
    context: &Context,
    pins: &mut [Pinned],
    selection: &Selection,
    watched_for: Duration,
) -> Result<Option<Unsettled>> {
    if context.options.settle_time.is_zero() || selection.is_raw {
        return Ok(None);
    }
    // Of a list of sources, those in one folder are a set.
    let mut sets = BTreeMap::<_, Vec<_>>::new();
    for pin in pins {
        sets.entry(pin.files.folder.to_string()).or_default().push(pin);
    }
    for (folder, mut set) in sets {
        let is_single = set.iter().map(|pin| pin.parts().len()).sum::<usize>() < 2;
        if is_single || set.iter().all(|pin| is_exempt(pin, selection)) {
            continue;
        }
        let shards: Vec<_> = set.iter().flat_map(|pin| shard_states(pin)).collect();
        // An adapter that has been added, or was not fetched before, does not make the rest half replaced.
        if shards.iter().any(|shard| shard.is_as_cached)
            && shards.iter().all(|shard| shard.is_as_cached || shard.is_added)
        {
            continue;
        }
        let lacks_index = set.iter().any(|pin| has_unnumbered_shards(pin));
        let reason = suspicion(&shards).or(lacks_index.then_some("it has shards without numbers, and no index"));
        let still_for = still_for(&Vec::from_iter(set.iter().flat_map(|pin| pin.files.needed(Need::Everything))));
        if let Some(reason) = reason.filter(|_| still_for.unwrap_or(watched_for) < context.options.settle_time) {
            return Ok(Some(Unsettled { folder, reason, has_clock: still_for.is_some() }));
        }
        if since_last_part(&mut set).await?.is_some_and(|age| whole_seconds(age) < context.options.settle_time) {
            return Ok(Some(Unsettled {
                folder,
                reason: "one of its shards is being uploaded in parts",
                has_clock: true,
            }));
        }
    }
    Ok(None)
}

fn is_exempt(pin: &Pinned, selection: &Selection) -> bool {
    let lists_all = |manifest: &Manifest| pin.parts().iter().all(|shard| manifest.files.contains_key(&shard.name));
    let has_manifest = pin.files.publication.manifest.as_deref().is_some_and(lists_all);
    match &pin.files.folder {
        _ if has_manifest => true,
        // A push publishes the folder as its owner has it. One that mega fills gets all its new files in one step.
        Place::Local(path) => selection.ignores_manifest || !read_ledger(path).is_empty(),
        Place::Remote(_) => pin.recalled || pin.was_confirmed,
    }
}

fn shard_states(pin: &Pinned) -> Vec<ShardState> {
    let cached = pin.last_confirmed_parts();
    let cached: BTreeMap<_, _> = cached.iter().map(|shard| (&shard.name, shard)).collect();
    let chosen: HashSet<_> = pin.files.shards.iter().map(|shard| &shard.name).collect();
    let state = |shard: &Arc<ModelFile>| {
        // A shard that is uploaded again with the same bytes keeps its ETag. The first release recorded no times.
        let is_same = |old: &&Arc<ModelFile>| {
            old.key == shard.key && old.modified().is_none_or(|time| Some(time) == shard.modified())
        };
        let is_added = !pin.files.is_plain && !cached.contains_key(&shard.name) && !chosen.contains(&shard.name);
        ShardState { modified: shard.modified(), is_as_cached: cached.get(&shard.name).is_some_and(is_same), is_added }
    };
    pin.parts().iter().map(state).collect()
}

/// Nothing says how many such shards there are to be, until the index comes. The shares of ranks never get one.
fn has_unnumbered_shards(pin: &Pinned) -> bool {
    let is_unnumbered = |names: &Vec<String>| {
        let names: Vec<_> = names.iter().map(String::as_str).collect();
        names.len() > 1 && layout::first_of_whole_set(&names).is_none() && !layout::is_of_a_rank(names[0])
    };
    let mut chosen = pin.files.looks.iter().filter_map(|look| look.choice.as_ref());
    matches!(pin.files.folder, Place::Remote(_)) && chosen.any(|(_, names)| is_unnumbered(names))
}

/// The least time since any of `files` was written, by its store's clock. `None` if their times make no sense.
fn still_for(files: &[Arc<ModelFile>]) -> Option<Duration> {
    let newest = files.iter().filter_map(|file| Some((file.modified()?, file))).max_by_key(|(time, _)| *time)?;
    let now = newest.1.info().and_then(|info| info.seen_at).unwrap_or_else(SystemTime::now);
    let now = now.duration_since(SystemTime::UNIX_EPOCH).ok()?.as_secs();
    // A store's servers may disagree by a second or two.
    (newest.0 <= now + 2).then(|| whole_seconds(Duration::from_secs(now.saturating_sub(newest.0))))
}

/// Stores give times in whole seconds, so the difference of two may be a second more than the truth.
fn whole_seconds(span: Duration) -> Duration {
    span.saturating_sub(Duration::from_secs(1))
}

/// Whether the files `missing` from `folder` seem to be on their way: it has a new weight file or index that the
/// `cached` version lacks, or one of them is being uploaded in parts.
pub(super) async fn is_being_completed(folder: &Folder, cached: &[Arc<ModelFile>], missing: &[String]) -> Result<bool> {
    let (Place::Remote(place), settle_time) = (&folder.root, folder.context.options.settle_time) else {
        return Ok(false);
    };
    let keys: HashSet<_> = cached.iter().map(|file| &file.key).collect();
    let mut names = folder.names();
    names.retain(|name| layout::is_rival(name) && folder.has_versions());
    let mut new: Vec<_> = folder.files(&names).await?.into_iter().flatten().collect();
    new.retain(|file| !keys.contains(&file.key));
    if new.is_empty() {
        return Ok(false);
    }
    Ok(still_for(&new).is_some_and(|time| time < settle_time)
        || place.since_last_part(missing).await?.is_some_and(|age| whole_seconds(age) < settle_time))
}

/// Starts to ask about multipart uploads to `shards`, which a cold load does beside the reading of its index.
pub(super) fn ask_about_parts(folder: &Folder, shards: &[Arc<ModelFile>]) -> Option<Task<Result<Option<Duration>>>> {
    let Place::Remote(place) = folder.root.clone() else { return None };
    let is_exempt = folder.publication.manifest.is_some() || folder.context.options.settle_time.is_zero();
    // A pipeline's components are asked about together, later.
    if is_exempt || shards.len() < 2 || !folder.prefix.is_empty() {
        return None;
    }
    let names: Vec<_> = shards.iter().map(|shard| shard.name.clone()).collect();
    Some(folder.context.process.spawn(async move { Ok(place.since_last_part(&names).await?) }))
}

async fn since_last_part(set: &mut [&mut Pinned]) -> Result<Option<Duration>> {
    if let [pin] = set
        && let Some(asked) = pin.files.since_last_part.take()
    {
        return asked.await;
    }
    let Place::Remote(folder) = &set[0].files.folder else { return Ok(None) };
    let names: Vec<_> = set.iter().flat_map(|pin| pin.parts()).map(|shard| shard.name.clone()).collect();
    Ok(folder.since_last_part(&names).await?)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn written_at(times: &[u64]) -> Vec<ShardState> {
        times.iter().map(|time| ShardState { modified: Some(*time), ..ShardState::default() }).collect()
    }

    #[test]
    fn a_long_upload_is_one_version_and_a_gap_is_two() {
        assert!(suspicion(&written_at(&[9000, 0, 3000, 6000])).is_none());
        assert!(suspicion(&written_at(&[0, 3600])).is_none());
        assert!(suspicion(&written_at(&[3601, 0, 3602])).is_some());
    }

    #[test]
    fn all_new_shards_are_a_version_and_some_are_not() {
        let cached = |flags: [bool; 2]| flags.map(|is_as_cached| ShardState { is_as_cached, ..ShardState::default() });
        assert!(suspicion(&cached([false, false])).is_none());
        assert!(suspicion(&cached([true, false])).is_some());
    }
}
