//! Opens a source, without taking an upload that is under way for a version.
//!
//! Without a manifest, nothing says which shards belong together: a folder in which two of three have been replaced is
//! a valid model. So a folder that [looks half replaced](super::uploads) must stay unchanged for the settle time first.
//! Meanwhile the last whole version in the cache is used, or else the open waits. An upload that has died half way
//! stays unchanged too, and only a manifest or a demanded signature can catch that.

use std::collections::{BTreeMap, HashSet};
use std::sync::Arc;
use std::time::{Duration, Instant};

use futures_util::FutureExt;
use mega_cache::Key;

use super::file_set::{ChosenNames, version_key};
use super::published::ManifestLookup;
use super::signature_state::check_signers;
use super::snapshot::{Snapshot, joint_version};
use super::source::{Address, Need, Purpose, Selection, Source, with_url_advice};
use super::source_set::belong_together;
use super::uploads::{ShardState, at_least, is_cached_version, time_since_last_write, why_half_replaced};
use super::written_files::WrittenFiles;
use crate::base::runtime::all;
use crate::context::Context;
use crate::file::SourceFile;
use crate::format::layout;
use crate::transfer::files_at_once;
use crate::{Error, ErrorKind, Result};

const POLL_EVERY: Duration = Duration::from_secs(1);
const SOURCES_AT_ONCE: usize = 64;

/// A folder that must not be loaded yet.
struct Unsettled {
    folder: String,
    reason: &'static str,
    /// Whether the store's clock will show when it has been unchanged for long enough. If not, only waiting can.
    has_clock: bool,
}

/// The files that the last poll found, and since when they have been seen.
#[derive(Default)]
struct Watch(Option<(Key, Instant)>);

impl Watch {
    /// Notes a poll's result, and returns for how long it has been the same.
    fn observe(&mut self, snapshots: &[Snapshot]) -> Duration {
        let files: Vec<_> = snapshots.iter().flat_map(|snapshot| snapshot.files.needed(Need::Everything)).collect();
        let version = version_key(&files);
        match &self.0 {
            Some((seen, since)) if *seen == version => since.elapsed(),
            _ => {
                self.0 = Some((version, Instant::now()));
                Duration::ZERO
            }
        }
    }

    fn has_begun(&self) -> bool {
        self.0.is_some()
    }
}

/// Returns a snapshot for each address of `source`, once they make up a settled version, or else the last cached one.
///
/// If the user asks for a signature, the files have been held to it.
pub(crate) async fn open_settled(context: &Arc<Context>, source: &Source, purpose: Purpose) -> Result<Vec<Snapshot>> {
    let selection = source.select(purpose);
    check_signers(&context.options)?;
    // These futures are boxed, since their types nest so deep that a caller's crate would pass its recursion limit.
    let mut snapshots = wait_until_settled(context, source, &selection).boxed().await?;
    let checks = snapshots.iter_mut().map(|snapshot| snapshot.check_signature(&selection).boxed());
    all(checks.collect(), files_at_once(context)).await?;
    Ok(snapshots)
}

async fn wait_until_settled(context: &Arc<Context>, source: &Source, selection: &Selection) -> Result<Vec<Snapshot>> {
    let settle_time = context.options.settle_time;
    let longest_wait = settle_time + context.retry_timeout();
    let began = Instant::now();
    let mut watch = Watch::default();
    loop {
        let is_last_poll = began.elapsed() >= longest_wait;
        match open_all(context, source, selection).await {
            // An upload may bring its index before its shards.
            Err(error) if watch.has_begun() && !is_last_poll && may_be_caused_by_upload(&error) => {}
            Err(error) => return Err(with_url_advice(error, source.addresses())),
            Ok(mut snapshots) => {
                let unchanged_for = watch.observe(&snapshots);
                let Some(Unsettled { folder, reason, has_clock }) =
                    find_unsettled(context, &mut snapshots, selection, unchanged_for).await?
                else {
                    return Ok(snapshots);
                };
                let state = format!("an upload to `{folder}` seems to be under way: {reason}");
                if has_clock && let Some(cached) = last_usable(context, &snapshots, selection).await? {
                    context.reporter.warn(&folder, format!("{state}; using the cached version"));
                    return Ok(cached);
                }
                if is_last_poll {
                    let message =
                        format!("{state}, and it has not stood still for {settle_time:?} in {longest_wait:?}");
                    let hint = "run again when the upload has finished; `mega push` replaces a model in one step";
                    return Err(Error::new(ErrorKind::Changed, message, hint).into_final());
                }
                let message = format!("{state}; waiting until it is whole, or has stood still for {settle_time:?}");
                context.reporter.announce(&folder, message);
            }
        }
        let time_left = longest_wait.saturating_sub(began.elapsed());
        tokio::time::sleep(POLL_EVERY.min(settle_time / 4).min(time_left)).await;
    }
}

async fn open_all(context: &Arc<Context>, source: &Source, selection: &Selection) -> Result<Vec<Snapshot>> {
    let manifests = ManifestLookup::default();
    let opening = source.addresses().iter().map(|address| Snapshot::open(context, address, selection, &manifests));
    let snapshots = all(opening.collect(), SOURCES_AT_ONCE).await?;
    if let Some(revision) = &selection.revision {
        let version = joint_version(&snapshots);
        if !revision.matches(&version) && !snapshots.iter().all(|snapshot| snapshot.is_at(revision)) {
            let folder = &snapshots[0].files.folder;
            if snapshots.iter().any(|snapshot| snapshot.has_withdrawn(revision)) {
                return Err(revision.withdrawn(folder, &version));
            }
            return Err(revision.not_found(folder, &version));
        }
    }
    Ok(snapshots)
}

fn may_be_caused_by_upload(error: &Error) -> bool {
    use ErrorKind::{Changed, InvalidArgument, InvalidFormat, NotFound};
    matches!(error.kind(), Changed | InvalidArgument | InvalidFormat | NotFound)
}

/// The cached versions of `snapshots`, if stale ones are allowed, each has one, and they are known to belong together.
async fn last_usable(
    context: &Context,
    snapshots: &[Snapshot],
    selection: &Selection,
) -> Result<Option<Vec<Snapshot>>> {
    if !selection.may_be_stale(context) {
        return Ok(None);
    }
    let opening = snapshots.iter().map(|snapshot| snapshot.last_usable(selection));
    let cached: Option<Vec<_>> = all(opening.collect(), SOURCES_AT_ONCE).await?.into_iter().collect();
    Ok(cached.filter(|cached| cached.len() == 1 || belong_together(context, cached)))
}

/// The first folder of `snapshots` that must not be loaded yet. Polls have seen no change for `unchanged_for`.
async fn find_unsettled(
    context: &Context,
    snapshots: &mut [Snapshot],
    selection: &Selection,
    unchanged_for: Duration,
) -> Result<Option<Unsettled>> {
    let purpose = selection.purpose;
    let settle_time = context.options.settle_time;
    if settle_time.is_zero() || purpose == Purpose::RawFile {
        return Ok(None);
    }
    // Of a list of sources, those in one folder are one set of shards.
    let mut sets = BTreeMap::<_, Vec<_>>::new();
    for snapshot in snapshots {
        sets.entry(snapshot.files.folder.to_string()).or_default().push(snapshot);
    }
    for (folder, mut set) in sets {
        let is_one_file = set.iter().map(|snapshot| snapshot.weight_files().len()).sum::<usize>() < 2;
        if is_one_file || set.iter().all(|snapshot| is_known_to_be_whole(snapshot, purpose)) {
            continue;
        }
        let shards: Vec<_> = set.iter().flat_map(|snapshot| shard_states(snapshot)).collect();
        if is_cached_version(&shards) {
            continue;
        }
        let mut reason = why_half_replaced(&shards);
        if reason.is_none() && set.iter().any(|snapshot| has_unnumbered_shards(snapshot)) {
            reason = Some("it has shards without numbers, and no index");
        }
        if let Some(reason) = reason {
            let files: Vec<_> = set.iter().flat_map(|snapshot| snapshot.files.needed(Need::Everything)).collect();
            let by_clock = time_since_last_write(&files);
            if by_clock.unwrap_or(unchanged_for) < settle_time {
                return Ok(Some(Unsettled { folder, reason, has_clock: by_clock.is_some() }));
            }
        }
        // A warm start is spared the request.
        if let [snapshot] = &mut set[..]
            && snapshot.put_off_multipart_query(selection)
        {
            continue;
        }
        if time_since_last_part(&mut set).await?.is_some_and(|age| at_least(age) < settle_time) {
            let reason = "one of its shards is being uploaded in parts";
            return Ok(Some(Unsettled { folder, reason, has_clock: true }));
        }
    }
    Ok(None)
}

fn is_known_to_be_whole(snapshot: &Snapshot, purpose: Purpose) -> bool {
    // A signature says which files belong together, as a manifest does.
    if snapshot.files.signature.trusted.is_some() {
        return true;
    }
    let manifest = &snapshot.files.manifest;
    if manifest.exists() && snapshot.weight_files().iter().all(|file| manifest.lists(&file.name)) {
        return true;
    }
    match &snapshot.files.folder {
        // A push publishes a local folder as its owner has it. One that mega fills gets all its new files in one step.
        Address::Local(path) => purpose.ignores_manifest() || !WrittenFiles::read(path).files.is_empty(),
        Address::Remote(_) => snapshot.is_from_records() || snapshot.was_confirmed,
    }
}

fn shard_states(snapshot: &Snapshot) -> Vec<ShardState> {
    let cached = snapshot.last_confirmed_weight_files();
    let cached: BTreeMap<_, _> = cached.iter().map(|file| (&file.name, file)).collect();
    let chosen: HashSet<_> = snapshot.files.shards.iter().map(|shard| &shard.name).collect();
    let state = |file: &Arc<SourceFile>| {
        let old = cached.get(&file.name);
        // The time counts too, since the same bytes uploaded again keep their ETag. The first release recorded no
        // times.
        let is_as_cached = old
            .is_some_and(|old| old.key == file.key && old.modified().is_none_or(|time| Some(time) == file.modified()));
        let is_added = old.is_none() && !snapshot.files.is_plain && !chosen.contains(&file.name);
        ShardState { modified: file.modified(), is_as_cached, is_added }
    };
    snapshot.weight_files().iter().map(state).collect()
}

/// Whether a remote folder has several shards, and neither their names nor an index say how many there should be. The
/// shards of ranks are no sign, since they never get an index.
fn has_unnumbered_shards(snapshot: &Snapshot) -> bool {
    let is_unnumbered = |ChosenNames { names, .. }: &ChosenNames| {
        let names: Vec<_> = names.iter().map(String::as_str).collect();
        names.len() > 1 && layout::first_of_whole_set(&names).is_none() && !layout::is_of_a_rank(names[0])
    };
    let mut chosen = snapshot.files.listings.iter().filter_map(|listing| listing.chosen.as_ref());
    snapshot.files.folder.is_remote() && chosen.any(is_unnumbered)
}

/// How long ago a multipart upload to one of the set's weight files last got a part. `None` if there is no such upload.
async fn time_since_last_part(set: &mut [&mut Snapshot]) -> Result<Option<Duration>> {
    if let [snapshot] = set
        && let Some(query) = snapshot.files.multipart_query.take()
    {
        return query.await;
    }
    let Address::Remote(folder) = &set[0].files.folder else { return Ok(None) };
    let names: Vec<_> = set.iter().flat_map(|snapshot| snapshot.weight_files()).map(|file| file.name.clone()).collect();
    Ok(folder.since_last_part(&names).await?)
}
