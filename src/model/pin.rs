//! Holding one source to one version: finding it, in the store or else in the cache, and confirming it.
//!
//! Pinning each file does not pin a model, since a writer may have been between two files. So after a read that fetched,
//! the source is looked at again; if a file has moved on, the read fails as `changed`. Only a version that has passed
//! this is recorded as confirmed, and only a confirmed one is loaded without the store.

use std::io::ErrorKind::{PermissionDenied, ReadOnlyFilesystem};
use std::sync::Arc;
use std::time::{Duration, Instant};

use mega_cache::{Belonging, Card, Hold, Key, ModelId};
use tokio::sync::Mutex;

use super::Need;
use super::files::Files;
use super::recall::{Found, guess, recall, resolve_or_recall};
use super::record::{Recalled, Records};
use super::resolve::Resolver;
use super::source::{Address, Place, Selection};
use crate::base::runtime::{all, blocking};
use crate::context::Context;
use crate::format::{Index, parse_index};
use crate::transfer::{SourceFile, read_document};
use crate::{Error, ErrorKind, Result};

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
    /// Whether it was known to be one version when it was opened.
    pub was_confirmed: bool,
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
            _ if !context.may_repair => Found::InCache(guess(&place, records.as_ref()).await?),
            None => Found::InStore(resolver.resolve(&place).await?),
            Some(records) if context.options.offline => Found::InCache(recall(&context, &place, records, need)?),
            Some(records) => resolve_or_recall(&resolver, records).await?,
        };
        Self::new(context, &selection, need, records, found).await
    }

    /// The last version of the same source that is whole in the cache.
    pub async fn last_whole(&self, selection: &Selection) -> Result<Option<Self>> {
        let Some((records, _)) = &self.records else { return Ok(None) };
        let Some(version) = records.newest_whole(self.need) else { return Ok(None) };
        Self::new(self.context.clone(), selection, self.need, Some(records.clone()), Found::InCache(version))
            .await
            .map(Some)
    }

    pub fn parts(&self) -> Vec<Arc<SourceFile>> {
        self.files.parts(self.need)
    }

    /// The [parts](Files::parts) of the last version of the same source that was confirmed.
    pub fn last_confirmed_parts(&self) -> Vec<Arc<SourceFile>> {
        // Another choice of files has other parts, though nothing has been uploaded.
        let is_alike = |version: &Recalled| {
            !(version.files.is_plain || self.files.is_plain) || version.files.choice == self.files.choice
        };
        let version =
            self.records.as_ref().and_then(|(records, _)| records.all().find(|it| it.confirmed && is_alike(it)));
        version.map(|version| version.files.parts(self.need)).unwrap_or_default()
    }

    async fn new(
        context: Arc<Context>,
        selection: &Selection,
        need: Need,
        records: Option<Records>,
        found: Found,
    ) -> Result<Self> {
        let (recalled, confirmed, (files, indexes)) = match found {
            Found::InStore(resolved) => {
                (false, records.as_ref().is_some_and(|records| records.is_confirmed(&resolved.0)), resolved)
            }
            Found::InCache(Recalled { files, confirmed, .. }) => {
                // The real open reads them, and holds the shards to them.
                let unread = files.indexes.iter().filter(|_| context.may_repair);
                let indexes = all(unread.map(|file| read_document(file, parse_index)).collect(), 16).await?;
                (true, confirmed, (files, indexes))
            }
        };
        let records = records.filter(|_| context.may_repair);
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
        let variant = selection.variant.clone();
        Ok(Self {
            context,
            need,
            variant,
            files,
            indexes,
            records,
            hold,
            is_bound,
            recalled,
            was_confirmed: confirmed,
            unfinished,
            state,
        })
    }

    fn id(&self) -> Option<&ModelId> {
        self.records.as_ref().map(|(_, id)| id)
    }

    pub fn indexes(&self) -> impl Iterator<Item = (&Arc<SourceFile>, &Index)> {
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
                self.context.reporter.warn_uncached(&error);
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
            self.context
                .reporter
                .warn(&folder, format!("`{folder}` is read in place, so it is not pinned; see --cache-local"));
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
