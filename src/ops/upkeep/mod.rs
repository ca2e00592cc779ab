//! Looking after the cache by hand: what it holds, and removing, pinning and checking that.

mod metrics;
#[cfg(feature = "cli")]
mod rollout;
mod verify;

use std::collections::HashSet;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use mega_cache::{Key, Model, PinScope, Pruning, Survey};
use serde::Serialize;

pub use self::metrics::CacheMetrics;
#[cfg(feature = "cli")]
pub(crate) use self::metrics::write_family;
pub use self::verify::{CacheAudit, CacheDamage};
use crate::base::options::{expected, parse_cache_size, parse_duration};
use crate::base::runtime::blocking;
use crate::context::Context;
use crate::model::{CacheName, catalog_earlier};
use crate::{Error, ErrorKind, Result, Source};

/// How much of a version's key is shown.
const VERSION_DIGITS: usize = 8;

/// A loader's cache. Where a method takes models, each is a source, which means all its cached versions, or the
/// `version` of a [`CachedModel`]. Only repairs use the network.
#[derive(Clone)]
pub struct Cache {
    pub(crate) context: Arc<Context>,
}

/// One version of a model in the cache.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct CachedModel {
    /// Its URL or path, without secrets.
    pub source: String,
    /// The variant that was asked for.
    pub variant: Option<String>,
    /// Tells it from the source's other versions.
    pub version: String,
    /// Bytes of its weights, and of the companions that are cached.
    pub size: u64,
    /// How many of those the cache has.
    pub cached: u64,
    /// Seconds since 1970.
    pub last_used: f64,
    /// Whether a pin keeps it.
    pub pinned: bool,
    /// Whether a process has it open or mapped.
    pub in_use: bool,
    /// Whether a later version has taken its place.
    pub old: bool,
}

/// What a cache holds.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct CacheListing {
    /// Bytes that it takes on disk, or has reserved.
    pub used: u64,
    /// The most that it may take: its limit, or what its disk allows.
    pub limit: u64,
    /// The most recently used first.
    pub models: Vec<CachedModel>,
}

/// What has left a cache.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Removal {
    /// The models.
    pub removed: Vec<CachedModel>,
    /// The bytes that only they took.
    pub freed: u64,
}

/// How to prune. Start from the default, and set fields.
#[derive(Clone, Copy, Debug, Default)]
#[non_exhaustive]
pub struct PruneOptions {
    /// The size to come down to, in place of the limit.
    pub to: Option<u64>,
    /// Also remove what has not been used for this long.
    pub older_than: Option<Duration>,
    /// Only say what would go.
    pub dry_run: bool,
}

impl PruneOptions {
    /// From a size such as `100GB` and a time such as `30d`.
    pub fn parse(to: Option<&str>, older_than: Option<&str>, dry_run: bool) -> Result<Self> {
        let size = |text| {
            parse_cache_size(text)
                .ok_or_else(|| expected("the size to prune to", text, "a size with its unit, such as 100GB"))
        };
        // A bare number would be seconds, where days are likelier to be meant.
        let age = |text: &str| {
            let span = parse_duration(text.trim()).filter(|_| text.contains(char::is_alphabetic));
            span.ok_or_else(|| expected("the age", text, "a time with its unit, such as 30d or 12h"))
        };
        Ok(Self { to: to.map(size).transpose()?, older_than: older_than.map(age).transpose()?, dry_run })
    }
}

fn version(model: &Model) -> String {
    model.id.version.to_string()[..VERSION_DIGITS].into()
}

fn describe(model: &Model, in_use: bool) -> CachedModel {
    CachedModel {
        source: model.card.source.clone(),
        variant: model.card.variant.clone(),
        version: version(model),
        size: model.size,
        cached: model.cached,
        last_used: model.last_used.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default().as_secs_f64(),
        pinned: model.is_pinned,
        in_use,
        old: model.is_old,
    }
}

impl From<mega_cache::Removed> for Removal {
    fn from(gone: mega_cache::Removed) -> Self {
        Self { removed: gone.models.iter().map(|model| describe(model, false)).collect(), freed: gone.bytes }
    }
}

fn absent(name: &str) -> Error {
    let hint = "`mega cache ls` lists what is; `mega prefetch` adds to it";
    Error::new(ErrorKind::NotFound, format!("`{name}` is not in the cache"), hint)
}

/// The models that `name` means.
fn meant<'a>(survey: &'a Survey, name: &CacheName) -> Option<Vec<&'a Model>> {
    let has_variant = |model: &&Model| name.variant.is_none() || name.variant == model.card.variant;
    let find = |is_meant: &dyn Fn(&Model) -> bool| {
        Some(Vec::from_iter(survey.models.iter().filter(has_variant).filter(|model| is_meant(model))))
            .filter(|found| !found.is_empty())
    };
    let below = name.shown().strip_suffix("/*").map(|folder| format!("{folder}/"));
    // Where the same URL is cached from several endpoints, the one that is configured is meant.
    find(&|model| name.typed == version(model))
        .or_else(|| find(&|model| name.key == model.card.place))
        .or_else(|| find(&|model| name.shown().trim_end_matches('/') == model.card.source.trim_end_matches('/')))
        .or_else(|| find(&|model| below.as_ref().is_some_and(|below| model.card.source.starts_with(below))))
}

/// The models that `names` mean, each once, with the name that chose it.
fn choose<'a>(survey: &'a Survey, names: &'a [CacheName]) -> Result<Vec<(&'a Model, &'a CacheName)>> {
    let (mut chosen, mut seen) = (Vec::new(), HashSet::new());
    for name in names {
        let found = meant(survey, name).ok_or_else(|| absent(&name.typed))?;
        chosen.extend(found.into_iter().filter(|m| seen.insert(&m.id)).map(|model| (model, name)));
    }
    Ok(chosen)
}

/// Whether a load of `name` would use `model`'s source.
fn is_of(model: &Model, name: &CacheName) -> bool {
    let is_file = || crate::format::layout::is_weight_file(&model.card.source);
    model.card.place == name.key && (model.card.variant == name.variant || model.card.variant.is_none() && is_file())
}

impl Cache {
    /// Its folder, which may not exist yet.
    pub fn dir(&self) -> &Path {
        self.context.cache.root()
    }

    /// Runs `work` on a thread that may wait for the disk, once the `models` have been understood.
    async fn with<T: Send + 'static>(
        &self,
        models: Vec<Source>,
        work: impl FnOnce(&mega_cache::Cache, Vec<CacheName>) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let context = self.context.clone();
        let work = async move {
            let mut names = Vec::new();
            for model in models {
                names.push(CacheName::of(&context, model).await?);
            }
            catalog_earlier(&context).await;
            blocking(move || work(&context.cache, names)).await
        };
        self.context.spawn(work)?.await
    }

    /// What it holds.
    pub async fn list(&self) -> Result<CacheListing> {
        let list = |cache: &mega_cache::Cache, _| {
            let survey = cache.survey()?;
            let models = survey.models.iter().map(|model| describe(model, survey.is_in_use(model))).collect();
            Ok(CacheListing { used: survey.used, limit: survey.limit, models })
        };
        self.with(Vec::new(), list).await
    }

    /// The versions that it has of `source`, at the endpoint that is configured, the most recently used first.
    pub async fn versions(&self, source: impl Into<Source>) -> Result<Vec<CachedModel>> {
        let find = |cache: &mega_cache::Cache, names: Vec<CacheName>| {
            let survey = cache.survey()?;
            let found = survey.models.iter().filter(|model| is_of(model, &names[0]));
            Ok(found.map(|model| describe(model, survey.is_in_use(model))).collect())
        };
        self.with(vec![source.into()], find).await
    }

    /// Removes `models`. Without `force`, it removes none if one is pinned or open. Their tensors stay valid.
    pub async fn remove(&self, models: Vec<Source>, force: bool) -> Result<Removal> {
        let refuse = move |survey: &Survey, model: &Model| {
            let (state, hint) = match (model.is_pinned, survey.is_held(model)) {
                (true, _) if !force => ("pinned", "run `mega cache unpin` first, or add --force"),
                (_, true) if !force => ("in use", "wait until it is closed, or add --force"),
                _ => return Ok(model.id.clone()),
            };
            Err(Error::new(ErrorKind::Conflict, format!("`{}` is {state}", model.card.source), hint))
        };
        let remove = move |cache: &mega_cache::Cache, names: Vec<CacheName>| {
            cache.remove(|survey| choose(survey, &names)?.into_iter().map(|(model, _)| refuse(survey, model)).collect())
        };
        self.with(models, remove).await.map(Into::into)
    }

    /// Removes old versions and partly cached models, and evicts down to the limit. It spares what is pinned or in use.
    pub async fn prune(&self, PruneOptions { to, older_than, dry_run }: PruneOptions) -> Result<Removal> {
        let unused_since = older_than.and_then(|age| SystemTime::now().checked_sub(age));
        let pruning = Pruning { size: to, unused_since, dry_run };
        self.with(Vec::new(), move |cache, _| Ok(cache.prune(pruning)?.into())).await
    }

    /// Keeps `models` from eviction, and returns their versions that it keeps. An old version that is named is kept
    /// alone. Each pin replaces the one that its source had.
    pub async fn pin(&self, models: Vec<Source>) -> Result<Vec<CachedModel>> {
        self.set_pins(models, true).await
    }

    /// Takes the pins off the sources of `models`, and returns their versions.
    pub async fn unpin(&self, models: Vec<Source>) -> Result<Vec<CachedModel>> {
        self.set_pins(models, false).await
    }

    async fn set_pins(&self, models: Vec<Source>, pinned: bool) -> Result<Vec<CachedModel>> {
        let set = move |cache: &mega_cache::Cache, names: Vec<CacheName>| {
            let (before, mut sources) = (cache.survey()?, HashSet::<&Key>::new());
            let mut chosen = choose(&before, &names)?;
            chosen.sort_by_key(|(model, _)| (model.is_old, !model.is_whole));
            for (model, _) in chosen.into_iter().filter(|(model, _)| sources.insert(&model.id.source)) {
                // An old version comes first only if it was named by itself.
                let scope = if model.is_old { PinScope::Version } else { PinScope::Source };
                let changed =
                    if pinned { cache.pin_with_scope(&model.id, scope) } else { cache.unpin(&model.id.source) };
                match changed {
                    Err(error) if error.is_gone() => return Err(absent(&model.card.source)),
                    other => other?,
                }
            }
            let after = cache.survey()?;
            let changed = after.models.iter().filter(|m| sources.contains(&m.id.source) && m.is_pinned == pinned);
            Ok(changed.map(|model| describe(model, after.is_in_use(model))).collect())
        };
        self.with(models, set).await
    }
}

impl CacheListing {
    /// The JSON of `mega cache ls`, for the cache in `folder`.
    #[doc(hidden)]
    pub fn to_json(&self, folder: impl Into<PathBuf>) -> serde_json::Value {
        let path = folder.into().to_string_lossy().into_owned();
        serde_json::json!({"path": path, "used": self.used, "limit": self.limit, "models": self.models})
    }
}
