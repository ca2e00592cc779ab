//! The way back from what the cache lists to sources and files.

use std::sync::Arc;

use mega_cache::{Key, Model};
use mega_remote::Place as Remote;

use super::Need;
use super::record::Records;
use super::source::{Address, Source};
use crate::base::runtime::blocking;
use crate::context::Context;
use crate::transfer::SourceFile;
use crate::{Error, ErrorKind, Result};

/// What a user calls cached models: a source, or a version.
#[derive(Clone)]
pub(crate) struct CacheName {
    /// Without secrets.
    pub typed: String,
    pub variant: Option<String>,
    /// As a card has it.
    pub key: Key,
    place: Remote,
}

impl CacheName {
    pub async fn of(context: &Context, source: Source) -> Result<Self> {
        let (address, selection) = source.single()?;
        let place = address.locate(context).await?.into_store(context)?;
        let typed = match address {
            Address::Path(path) if !path.to_string_lossy().contains('?') => path.display().to_string(),
            _ => place.to_string().split('?').next().unwrap_or_default().into(),
        };
        Ok(Self { typed, variant: selection.variant, key: Key::of(place.identity()), place })
    }

    /// As a card has it.
    pub fn shown(&self) -> String {
        self.place.to_string()
    }
}

/// Gives cards to the versions that an earlier release cached, where the settings still lead to the same endpoint. The
/// rest get theirs when they are next loaded.
pub(crate) async fn catalog_earlier(context: &Arc<Context>) {
    let cache = context.cache.clone();
    for id in blocking(move || cache.uncatalogued()).await {
        if let Some(source) = Records::source_of(context, &id)
            && let Ok(name) = CacheName::of(context, source.into()).await
            && let records = Records::at(context, &name.place, &id.source)
            && let Some(version) = records.get(&id.version)
        {
            let (cache, card) = (context.cache.clone(), records.card(&version.files, version.confirmed));
            // In a cache that cannot be written, they stay unlisted.
            let _ = blocking(move || cache.adopt(&id, card)).await;
        }
    }
}

/// The files of `model`, ready to fetch. `name` may carry a signature that its card does not.
pub(crate) async fn recall_files(
    context: &Arc<Context>,
    model: &Model,
    name: Option<&CacheName>,
) -> Result<Vec<Arc<SourceFile>>> {
    let name = match name.filter(|name| name.key == model.card.place) {
        Some(name) => name.clone(),
        None => CacheName::of(context, (&model.card.source).into()).await?,
    };
    let version = Records::at(context, &name.place, &model.id.source).get(&model.id.version);
    version.map(|version| version.files.needed(Need::Everything)).ok_or_else(|| {
        let message = format!("`{}` was cached from another endpoint, or its record is lost", model.card.source);
        Error::new(ErrorKind::NotFound, message, "name it, with the settings that it was loaded with")
    })
}
