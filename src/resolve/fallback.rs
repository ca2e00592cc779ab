//! When a version is taken from the cache's records instead of the store: offline, while the store is down, while an
//! upload is under way, when a revision names it, and for a speculative read.

use std::pin::pin;
use std::sync::Arc;
use std::time::{Duration, Instant};

use futures_util::future::join_all;
use mega_remote::OutageAlarm;

use super::file_set::FileSet;
use super::find::{Found, find_files};
use super::folder::Folder;
use super::published::ManifestLookup;
use super::records::{CachedVersion, VersionRecords};
use super::source::{Address, Need, Purpose, Revision, Selection};
use super::uploads::are_missing_files_coming;
use crate::base::os;
use crate::base::runtime::{blocking, locked};
use crate::context::Context;
use crate::file::{SourceFile, offline_error};
use crate::format::layout;
use crate::{Error, ErrorKind, Result};

/// Files are opened by the thousand, so for this long after an outage the next ones do not wait for the store again.
const OUTAGE_LASTS: Duration = Duration::from_secs(10);

/// A version, and where it was learnt of.
pub(super) enum Resolved {
    FromStore(Found),
    /// In place of the store's latest version, which it may or may not be.
    FromCache(CachedVersion),
    /// From the cache too, but it is the very version that was asked for.
    ByRevision(CachedVersion),
}

/// The store's current version. If the store is down, and not merely slow, the last version that is whole in the cache.
/// If a variable of the store's own forbids requests, the version that would be used offline.
pub(super) async fn current_or_cached(
    context: &Arc<Context>,
    records: &VersionRecords,
    selection: &Selection,
    manifests: &ManifestLookup,
) -> Result<Resolved> {
    if let Some(variable) = records.source().offline_variable() {
        let name_the_variable = |error: Error| {
            let hint = error.hint().replace("MEGA_OFFLINE", variable);
            error.with_hint(&hint)
        };
        return offline_version(context, records, selection).map(Resolved::FromCache).map_err(name_the_variable);
    }
    let source = records.source().to_string();
    let store = source.split('/').take(3).collect::<Vec<_>>().join("/");
    let is_one_of_many = selection.purpose == Purpose::RawFile || selection.is_in_list;
    let was_just_down =
        locked(&context.outage).as_ref().is_some_and(|(down, at)| *down == store && at.elapsed() < OUTAGE_LASTS);
    if is_one_of_many
        && was_just_down
        && let Some(version) = stale_version(context, records, selection)
    {
        return Ok(Resolved::FromCache(version));
    }
    let fall_back = |cause: &Error| {
        let version = stale_version(context, records, selection)?;
        let message = format!("cannot check `{source}` for a newer version ({cause}); using the cached one");
        context.reporter.warn(if is_one_of_many { &store } else { &source }, message);
        *locked(&context.outage) = Some((store.clone(), Instant::now()));
        Some(Resolved::FromCache(version))
    };

    // The alarm goes off at the first signs of an outage, long before the requests have used up their retries.
    let alarm = Arc::new(OutageAlarm::default());
    let address = Address::Remote(records.source().with_alarm(&alarm));
    let mut finding = pin!(find_files(context, &address, selection, manifests));
    let found = tokio::select! {
        biased;
        found = &mut finding => found,
        cause = alarm.wait() => match fall_back(&cause.into()) {
            Some(cached) => return Ok(cached),
            None => finding.await,
        },
    };
    match found {
        Ok(found) => Ok(Resolved::FromStore(found)),
        Err(error) if matches!(error.kind(), ErrorKind::Unreachable | ErrorKind::Throttled) => {
            fall_back(&error).ok_or(error)
        }
        Err(error) if !error.missing_files().is_empty() => {
            cached_during_upload(context, records, selection, error).await.map(Resolved::FromCache)
        }
        Err(error) => {
            if error.kind() == ErrorKind::NotFound {
                records.withdraw(selection.need(), error.is_empty_folder());
            }
            Err(error)
        }
    }
}

/// The cached version to use without the store's confirmation, if there is one and that is allowed.
fn stale_version(context: &Context, records: &VersionRecords, selection: &Selection) -> Option<CachedVersion> {
    if selection.may_be_stale(context) { records.newest_usable(selection.need()) } else { None }
}

/// Handles `error`, which says that the folder lacks some of the model's files. If they seem to be on their way, the
/// cached version is used. If the folder has lost all its weights, the model has been deleted.
async fn cached_during_upload(
    context: &Arc<Context>,
    records: &VersionRecords,
    selection: &Selection,
    error: Error,
) -> Result<CachedVersion> {
    let Some(last) = records.newest_usable(Need::Weights).or_else(|| records.newest_usable(selection.need())) else {
        return Err(error);
    };
    let missing = error.missing_files();
    let root = Folder::unlisted(context, last.files.folder.clone());
    let folder = root.subfolder(layout::parent(&missing[0])).list().await?;
    if are_missing_files_coming(&folder, &last.files.needed(Need::Everything), missing).await? {
        let Some(version) = stale_version(context, records, selection) else { return Err(error) };
        let message = format!("an upload seems to be under way: {error}; using the cached version");
        context.reporter.warn(&records.source().to_string(), message);
        return Ok(version);
    }
    let has_lost_weights = missing.iter().any(|name| layout::holds_weights(name));
    if has_lost_weights && !folder.names().into_iter().any(layout::holds_weights) {
        records.withdraw(selection.need(), false);
    }
    Err(error)
}

/// The cached version that `revision` names, if it can be opened without asking the store what it has now.
pub(super) fn named_version(
    context: &Context,
    records: &VersionRecords,
    revision: &Revision,
    need: Need,
) -> Result<Option<CachedVersion>> {
    let mut named: Vec<_> = records.with_wanted_files(need).filter_map(|version| version.named(revision)).collect();
    if let Some(other) = named.iter().find(|other| other.files.version != named[0].files.version) {
        let (first, second) = (&named[0].files.version, &other.files.version);
        let message = format!("the revision `{revision}` fits the versions {first} and {second}");
        return Err(Error::argument(message, "give more digits"));
    }
    named.retain(|version| version.is_confirmed && !version.is_withdrawn && version.files.covers(need));
    if let Some(whole) = named.iter().position(|version| version.files.are_on_disk(need)) {
        return Ok(Some(named.swap_remove(whole)));
    }
    // The rest of a commit can still be fetched. Offline, the cached part may be all that is wanted.
    Ok(named.into_iter().find(|version| version.files.commit().is_some() || version.files.folder.is_offline(context)))
}

/// The version for a speculative read: the latest, if its weights are all cached and the store can confirm it later.
pub(super) async fn likely_current(records: &VersionRecords) -> Option<CachedVersion> {
    let latest = records.all().next().filter(|version| version.is_confirmed && !version.is_withdrawn)?;
    let weights = latest.files.needed(Need::Weights);
    // Each file will be open twice, with three descriptors each time.
    if weights.iter().any(|file| file.lacks_etag()) || !os::allow_open_files(6 * weights.len() + 300) {
        return None;
    }
    // Opening a thousand entries takes one core as long as a round trip, so the cores share the work.
    let are_cached = |share: &[Arc<SourceFile>]| {
        let share = share.to_vec();
        blocking(move || share.iter().all(|file| file.is_on_disk()))
    };
    let share_size = weights.len().div_ceil(os::cores()).max(64);
    let answers = join_all(weights.chunks(share_size).map(are_cached)).await;
    (latest.files.covers(Need::Weights) && !answers.contains(&false)).then_some(latest)
}

/// The version to use offline: one that is wholly cached, or else the latest, of which the wanted part may be.
pub(super) fn offline_version(
    context: &Context,
    records: &VersionRecords,
    selection: &Selection,
) -> Result<CachedVersion> {
    let source = records.source().to_string();
    let need = selection.need();
    if let Some(revision) = &selection.revision {
        return Err(offline_error([format!("version {revision} of {source}")]));
    }
    if context.options.no_stale {
        let message = format!("mega is offline, so it cannot confirm that the cached `{source}` is the latest");
        let hint = "unset MEGA_OFFLINE, or leave out --no-stale and MEGA_NO_STALE";
        return Err(Error::new(ErrorKind::Offline, message, hint));
    }
    let Some(latest) = records.with_wanted_files(need).next() else {
        context.cache.check_readable()?;
        if records.all().next().is_some() {
            let hint =
                "it was cached with other --all, --files or --exclude-files; give the same, or unset MEGA_OFFLINE";
            return Err(offline_error([source]).with_hint(hint));
        }
        return Err(offline_error([source]));
    };
    if latest.is_withdrawn {
        let message = format!("`{source}` was gone from its store when that was last asked");
        let hint = "if it is there again, unset MEGA_OFFLINE and run once more";
        return Err(Error::new(ErrorKind::NotFound, message, hint));
    }
    if let Some(usable) = records.newest_usable(need) {
        let shard_keys = |files: &FileSet| files.shards.iter().map(|shard| shard.key.clone()).collect::<Vec<_>>();
        if shard_keys(&usable.files) != shard_keys(&latest.files) {
            let message = format!("the cache has only part of the latest version of `{source}`; using an earlier one");
            context.reporter.warn(&source, message);
        }
        return Ok(usable);
    }
    if need != Need::Weights && latest.files.companions.is_none() {
        return Err(offline_error([source]).with_hint("its config and tokenizer files come only with `mega prefetch`"));
    }
    if !latest.files.covers(need) {
        return Err(offline_error([format!("the weights of {source}")]));
    }
    Ok(latest)
}
