//! Holding one source to one version: finding it, in the store or else in the cache, and confirming it.
//!
//! Pinning each file does not pin a model, since a writer may have been between two files. So after a read that fetched,
//! the source is looked at again; if a file has moved on, the read fails as `changed`. Only a version that has passed
//! this is recorded as confirmed, and only a confirmed one is loaded without the store.

use std::io::ErrorKind::{PermissionDenied, ReadOnlyFilesystem};
use std::pin::pin;
use std::sync::Arc;
use std::time::{Duration, Instant};

use futures_util::future::join_all;
use mega_cache::{Belonging, Card, Hold, Key, ModelId};
use tokio::sync::Mutex;

use super::Need;
use super::files::Files;
use super::record::{Recalled, Records};
use super::resolve::{Resolved, Resolver};
use super::source::{Address, Place, Selection};
use crate::context::Context;
use crate::formats::{Index, parse_index};
use crate::runtime::{all, blocking, locked};
use crate::transfer::{ModelFile, offline, read_document};
use crate::{Error, ErrorKind, Result, os};

/// A store that is silent for this long is taken to be down, if the cache has the model.
const OUTAGE_AFTER: Duration = Duration::from_secs(2);
/// Files are opened by the thousand, so for this long the next ones do not wait for it again.
const OUTAGE_LASTS: Duration = Duration::from_secs(10);
/// Many small reads share one second look in this time.
const CONFIRM_EVERY: Duration = Duration::from_secs(1);

pub(super) struct Pinned {
    context: Arc<Context>,
    need: Need,
    pub variant: Option<String>,
    pub files: Files,
    /// Of `files.indexes`.
    indexes: Vec<Index>,
    /// Those of a remote source, and this version's name in them.
    records: Option<(Records, ModelId)>,
    pub hold: Option<Arc<Hold>>,
    /// Whether the version came from the records rather than from the store.
    pub recalled: bool,
    /// Whether the files are of one version whatever a second look would show.
    is_bound: bool,
    /// The files that were not all in the cache at the start.
    unfinished: Vec<Key>,
    state: Mutex<State>,
}

struct State {
    confirmed: bool,
    /// Confirmed with every byte on disk, after which nothing more can be learnt.
    settled: bool,
    last_look: Option<Instant>,
}

enum Found {
    InStore(Resolved),
    InCache(Recalled),
}

impl Pinned {
    pub async fn open(context: Arc<Context>, address: Address, selection: Selection, need: Need) -> Result<Self> {
        let place = match address.locate(&context).await? {
            Place::Local(path) if selection.is_staged && !path.starts_with(context.cache.root()) => {
                Place::Remote(Place::Local(path).into_store(&context)?)
            }
            place => place,
        };
        let records =
            if let Place::Remote(place) = &place { Some(Records::new(&context, place, &selection)) } else { None };
        let records = records.filter(|_| !selection.ignores_manifest);
        let resolver = Resolver { context: &context, selection: &selection, need };
        let found = match &records {
            _ if context.is_tentative => Found::InCache(guess(&place, records.as_ref()).await?),
            None => Found::InStore(resolver.resolve(&place).await?),
            Some(records) if context.options.offline => Found::InCache(recall(&context, &place, records, need)?),
            Some(records) => resolve_or_recall(&resolver, &place, records).await?,
        };
        let (recalled, confirmed, (files, indexes)) = match found {
            Found::InStore(resolved) => {
                (false, records.as_ref().is_some_and(|records| records.is_confirmed(&resolved.0)), resolved)
            }
            Found::InCache(Recalled { files, confirmed }) => {
                // The real open reads them, and holds the shards to them.
                let unread = files.indexes.iter().filter(|_| !context.is_tentative);
                let indexes = all(unread.map(|file| read_document(file, parse_index)).collect(), 16).await?;
                (true, confirmed, (files, indexes))
            }
        };
        let records = records.filter(|_| !context.is_tentative);
        let id = records.as_ref().map(|records| records.id(&files));
        let records = records.zip(id);
        let hold = match &records {
            Some((_, id)) => Some(Arc::new(context.hold(id).await)),
            None => None,
        };
        let is_bound = files.are_bound_together(need) || selection.is_raw && !files.shards[0].is_unpinned();
        let confirmed = confirmed || is_bound;
        let unfinished =
            files.needed(need).iter().filter(|file| !file.is_on_disk()).map(|file| file.key.clone()).collect();
        let state = Mutex::new(State { confirmed, settled: confirmed && files.are_on_disk(need), last_look: None });
        let variant = selection.variant;
        Ok(Self { context, need, variant, files, indexes, records, hold, is_bound, recalled, unfinished, state })
    }

    fn id(&self) -> Option<&ModelId> {
        self.records.as_ref().map(|(_, id)| id)
    }

    pub fn indexes(&self) -> impl Iterator<Item = (&Arc<ModelFile>, &Index)> {
        self.files.indexes.iter().zip(&self.indexes)
    }

    /// Makes the next read look at the source again, whatever the records say.
    pub fn doubt(&mut self) {
        *self.state.get_mut() = State { confirmed: false, settled: false, last_look: None };
    }

    /// Records the version as the source's current one. With `durable`, waits for the disk.
    pub async fn remember(&self, durable: bool) -> Result<()> {
        self.put(self.state.lock().await.confirmed, durable).await
    }

    async fn put(&self, confirmed: bool, durable: bool) -> Result<()> {
        let Some((records, id)) = &self.records else { return Ok(()) };
        // The store's word makes a fuller card than a record does.
        let stored = self.recalled.then(|| self.context.cache.card(id)).flatten();
        let carded = self.put_card(stored.unwrap_or_else(|| records.card(&self.files, confirmed)), durable).await;
        match carded.and_then(|()| if self.recalled { Ok(()) } else { records.put(&self.files, confirmed, durable) }) {
            Err(error) if !durable => {
                self.context.warn_uncached(&error);
                Ok(())
            }
            other => other,
        }
    }

    async fn put_card(&self, card: Card, durable: bool) -> Result<()> {
        let Some(id) = self.id().cloned() else { return Ok(()) };
        let cache = self.context.cache.clone();
        match blocking(move || cache.put_card(&id, card, durable)).await {
            // Cards are for eviction, which is then somebody else's business.
            Err(error) if matches!(error.source.kind(), PermissionDenied | ReadOnlyFilesystem) => Ok(()),
            other => Ok(other?),
        }
    }

    /// Has `belonging` stay as long as this version does. If that fails, it is evicted by its own age.
    pub async fn attach(&self, belonging: Belonging) {
        let card = self.id().and_then(|id| self.context.cache.card(id));
        if let Some(card) = card.filter(|card| !card.belongings.contains(&belonging)) {
            let _ = self.put_card(Card { belongings: [belonging].into(), ..card }, false).await;
        }
    }

    /// Keeps this version from eviction until its source is unpinned.
    pub async fn pin_in_cache(&self) -> Result<()> {
        let Some(id) = self.id().cloned() else {
            let folder = self.files.folder.to_string();
            self.context.warn(&folder, format!("`{folder}` is read in place, so it is not pinned; see --cache-local"));
            return Ok(());
        };
        let cache = self.context.cache.clone();
        Ok(blocking(move || cache.pin(&id)).await?)
    }

    /// Call this after each read, before its result is used.
    pub async fn confirm(&self, fetched: bool) -> Result<()> {
        let mut state = self.state.lock().await;
        if state.settled || self.recalled && state.confirmed {
            return Ok(());
        }
        if self.recalled {
            let message = format!("the run that cached `{}` was cut off before it had checked it", self.files.folder);
            return Err(Error::new(ErrorKind::Offline, message, "unset MEGA_OFFLINE and run once more"));
        }
        let whole = self.files.are_on_disk(self.need);
        let is_stale = state.last_look.is_none_or(|time| time.elapsed() > CONFIRM_EVERY);
        if !(whole || !state.confirmed || fetched && is_stale) {
            return Ok(());
        }
        if !self.is_bound
            && let Err(error) =
                self.files.check_unchanged(&self.context, self.need, &self.unfinished, !state.confirmed).await
        {
            if error.kind() == ErrorKind::Changed {
                state.confirmed = false;
                self.records.iter().for_each(|(records, _)| records.remove(&self.files));
            }
            return Err(error);
        }
        *state = State { confirmed: true, settled: whole, last_look: Some(Instant::now()) };
        self.put(true, false).await?;
        self.records.iter().filter(|_| whole).for_each(|(records, _)| records.drop_earlier_unpinned(&self.files));
        Ok(())
    }
}

async fn resolve_or_recall(resolver: &Resolver<'_>, place: &Place, records: &Records) -> Result<Found> {
    let Resolver { context, need, .. } = *resolver;
    let signs_of_life = || {
        let traffic = context.client.link().traffic();
        (traffic.answers, traffic.bytes)
    };
    let store = place.to_string().split('/').take(3).collect::<Vec<_>>().join("/");
    let is_down =
        locked(&context.outage).as_ref().is_some_and(|(down, at)| *down == store && at.elapsed() < OUTAGE_LASTS);
    if let Some(version) = (is_down && resolver.selection.is_raw).then(|| records.newest_whole(need)).flatten() {
        return Ok(Found::InCache(version));
    }
    let mut resolving = pin!(resolver.resolve(place));
    loop {
        let before = signs_of_life();
        let failure = match tokio::time::timeout(OUTAGE_AFTER, &mut resolving).await {
            Ok(Err(error)) if matches!(error.kind(), ErrorKind::Unreachable | ErrorKind::Throttled) => Some(error),
            Ok(answered) => return answered.map(Found::InStore),
            Err(_) if signs_of_life() == before => None,
            Err(_) => continue,
        };
        if let Some(version) = records.newest_whole(need) {
            let cause = failure.map_or(format!("no answer for {OUTAGE_AFTER:?}"), |error| error.to_string());
            let message = format!("cannot check `{place}` for a newer version ({cause}); using the cached one");
            context.warn(&if resolver.selection.is_raw { store.clone() } else { place.to_string() }, message);
            *locked(&context.outage) = Some((store, Instant::now()));
            return Ok(Found::InCache(version));
        }
        failure.map_or(Ok(()), Err)?;
    }
}

/// The latest version, if it is whole and the store can say that it is still the current one.
async fn guess(place: &Place, records: Option<&Records>) -> Result<Recalled> {
    let unfit = || offline([place.to_string()]);
    let latest = records.and_then(|records| records.all().next()).filter(|it| it.confirmed).ok_or_else(unfit)?;
    let weights = latest.files.needed(Need::Weights);
    // Its files will be open twice.
    if weights.iter().any(|file| file.is_unpinned()) || !os::allow_open_files(6 * weights.len() + 300) {
        return Err(unfit());
    }
    // Opening a thousand entries takes one core as long as a round trip.
    let check = |share: &[Arc<ModelFile>]| {
        let share = share.to_vec();
        blocking(move || share.iter().all(|file| file.is_on_disk()))
    };
    let verdicts = join_all(weights.chunks(weights.len().div_ceil(os::cores()).max(64)).map(check)).await;
    (latest.files.can_serve(Need::Weights) && !verdicts.contains(&false)).then_some(latest).ok_or_else(unfit)
}

/// The version to use offline: a whole one, or else the latest, of which the wanted part may be there.
fn recall(context: &Context, place: &Place, records: &Records, need: Need) -> Result<Recalled> {
    let Some(latest) = records.all().next() else {
        context.cache.check_readable()?;
        return Err(offline([place.to_string()]));
    };
    match records.newest_whole(need) {
        Some(whole) => {
            let keys = |files: &Files| files.shards.iter().map(|shard| shard.key.clone()).collect::<Vec<_>>();
            if keys(&whole.files) != keys(&latest.files) {
                let message =
                    format!("the cache has only part of the latest version of `{place}`; using an earlier one");
                context.warn(&place.to_string(), message);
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
