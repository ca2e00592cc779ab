//! Taking a version from the cache's records: offline, while the store is down, or ahead of its answer.

use std::pin::pin;
use std::sync::Arc;
use std::time::{Duration, Instant};

use futures_util::future::join_all;
use mega_remote::OutageAlarm;

use super::Need;
use super::files::Files;
use super::folder::Folder;
use super::record::{Recalled, Records};
use super::resolve::{Resolved, Resolver};
use super::settle::is_being_completed;
use super::source::Place;
use crate::base::os;
use crate::base::runtime::{blocking, locked};
use crate::context::Context;
use crate::format::layout;
use crate::transfer::{SourceFile, offline};
use crate::{Error, ErrorKind, Result};

/// Files are opened by the thousand, so for this long after an outage the next ones do not wait for the store again.
const OUTAGE_LASTS: Duration = Duration::from_secs(10);

pub(super) enum Found {
    InStore(Resolved),
    InCache(Recalled),
}

/// The store's current version. If the store is down, and not merely slow, the last one that is whole in the cache.
pub(super) async fn resolve_or_recall(resolver: &Resolver<'_>, records: &Records) -> Result<Found> {
    let Resolver { context, selection, need } = *resolver;
    let source = records.source().to_string();
    let store = source.split('/').take(3).collect::<Vec<_>>().join("/");
    let cached = || records.newest_whole(need).filter(|_| selection.may_be_stale(context));
    let is_one_of_many = selection.is_raw || selection.is_in_list;
    let was_down =
        locked(&context.outage).as_ref().is_some_and(|(down, at)| *down == store && at.elapsed() < OUTAGE_LASTS);
    if is_one_of_many
        && was_down
        && let Some(version) = cached()
    {
        return Ok(Found::InCache(version));
    }
    let fall_back = |cause: &Error| {
        let version = cached()?;
        let message = format!("cannot check `{source}` for a newer version ({cause}); using the cached one");
        context.reporter.warn(if is_one_of_many { &store } else { &source }, message);
        *locked(&context.outage) = Some((store.clone(), Instant::now()));
        Some(Found::InCache(version))
    };

    let alarm = Arc::new(OutageAlarm::default());
    let place = Place::Remote(records.source().with_alarm(&alarm));
    let mut resolving = pin!(resolver.resolve(&place));
    let resolved = tokio::select! {
        biased;
        resolved = &mut resolving => resolved,
        cause = alarm.wait() => match fall_back(&cause.into()) {
            Some(found) => return Ok(found),
            None => resolving.await,
        },
    };
    match resolved {
        Err(error) if matches!(error.kind(), ErrorKind::Unreachable | ErrorKind::Throttled) => {
            fall_back(&error).ok_or(error)
        }
        Err(error) if !error.missing().is_empty() => {
            let Some(version) = records.newest_whole(Need::Weights).or_else(|| records.newest_whole(need)) else {
                return Err(error);
            };
            let folder = Folder::unlisted(context, version.files.folder.clone());
            let folder = folder.below(layout::parent(&error.missing()[0])).list().await?;
            if is_being_completed(&folder, &version.files.needed(Need::Everything), error.missing()).await? {
                let version = cached().ok_or(error.clone())?;
                context
                    .reporter
                    .warn(&source, format!("an upload seems to be under way: {error}; using the cached version"));
                return Ok(Found::InCache(version));
            }
            let has_lost_weights = error.missing().iter().any(|name| layout::holds_weights(name));
            if has_lost_weights && !folder.names().into_iter().any(layout::holds_weights) {
                records.withdraw(need, false);
            }
            Err(error)
        }
        Err(error) if error.kind() == ErrorKind::NotFound => {
            records.withdraw(need, layout::is_nothing_there(&error));
            Err(error)
        }
        other => other.map(Found::InStore),
    }
}

/// The latest version, if it is whole and the store can say that it is still the current one.
pub(super) async fn guess(place: &Place, records: Option<&Records>) -> Result<Recalled> {
    let unfit = || offline([place.to_string()]);
    let latest = records
        .and_then(|records| records.all().next())
        .filter(|it| it.confirmed && !it.withdrawn)
        .ok_or_else(unfit)?;
    let weights = latest.files.needed(Need::Weights);
    // Its files will be open twice.
    if weights.iter().any(|file| file.is_unpinned()) || !os::allow_open_files(6 * weights.len() + 300) {
        return Err(unfit());
    }
    // Opening a thousand entries takes one core as long as a round trip.
    let check = |share: &[Arc<SourceFile>]| {
        let share = share.to_vec();
        blocking(move || share.iter().all(|file| file.is_on_disk()))
    };
    let verdicts = join_all(weights.chunks(weights.len().div_ceil(os::cores()).max(64)).map(check)).await;
    (latest.files.can_serve(Need::Weights) && !verdicts.contains(&false)).then_some(latest).ok_or_else(unfit)
}

/// The version to use offline: a whole one, or else the latest, of which the wanted part may be there.
pub(super) fn recall(context: &Context, place: &Place, records: &Records, need: Need) -> Result<Recalled> {
    if context.options.no_stale {
        let message = format!("mega is offline, so it cannot confirm that the cached `{place}` is the latest");
        return Err(Error::new(
            ErrorKind::Offline,
            message,
            "unset MEGA_OFFLINE, or leave out --no-stale and MEGA_NO_STALE",
        ));
    }
    let Some(latest) = records.serving(need).next() else {
        context.cache.check_readable()?;
        if records.all().next().is_some() {
            let hint =
                "it was cached with other --all, --files or --exclude-files; give the same, or unset MEGA_OFFLINE";
            return Err(offline([place.to_string()]).with_hint(hint));
        }
        return Err(offline([place.to_string()]));
    };
    if latest.withdrawn {
        let message = format!("`{place}` was gone from its store when that was last asked");
        return Err(Error::new(
            ErrorKind::NotFound,
            message,
            "if it is there again, unset MEGA_OFFLINE and run once more",
        ));
    }
    match records.newest_whole(need) {
        Some(whole) => {
            let keys = |files: &Files| files.shards.iter().map(|shard| shard.key.clone()).collect::<Vec<_>>();
            if keys(&whole.files) != keys(&latest.files) {
                let message =
                    format!("the cache has only part of the latest version of `{place}`; using an earlier one");
                context.reporter.warn(&place.to_string(), message);
            }
            Ok(whole)
        }
        None if need != Need::Weights && latest.files.companions.is_none() => {
            Err(offline([format!("{place}")])
                .with_hint("its config and tokenizer files come only with `mega prefetch`"))
        }
        None if !latest.files.can_serve(need) => Err(offline([format!("the weights of {place}")])),
        None => Ok(latest),
    }
}
