//! Matches what a user types to the models that the cache lists, and leads from those back to their files.

use std::sync::Arc;

use mega_cache::Key;

use super::records::VersionRecords;
use super::source::{Need, Purpose, RawAddress, Revision, Source};
use crate::context::Context;
use crate::file::SourceFile;
use crate::{Error, ErrorKind, Result};

/// What a user calls cached models: a source, or a version.
#[derive(Clone)]
pub(crate) struct CacheName {
    /// The text as typed, without secrets.
    pub typed: String,
    pub variant: Option<String>,
    /// The start of the id, if only one version of the source is meant.
    pub revision: Option<Revision>,
    /// The key that the catalog has for this address.
    pub key: Key,
    address: mega_remote::StorePath,
}

impl CacheName {
    pub async fn of(context: &Context, source: Source) -> Result<Self> {
        let mut address = source.only_address()?.locate(context).await?;
        let mut revision = source.wanted_revision().cloned();
        let at_revision = address.clone().at_revision(revision.as_ref())?;
        // The cache lists a branch or a tag of the hub as a source of its own.
        if revision.take_if(|revision| address.has_commits() && !revision.is_commit()).is_some() {
            address = at_revision;
        }
        let address = address.into_store(context)?;
        let typed = match source.only_address()? {
            RawAddress::Path(path) if !path.to_string_lossy().contains('?') => path.display().to_string(),
            _ => address.to_string().split('?').next().unwrap_or_default().into(),
        };
        let variant = source.select(Purpose::Tensors).variant;
        Ok(Self { typed, variant, revision, key: Key::of(address.identity()), address })
    }

    /// The address as the catalog shows it.
    pub fn shown(&self) -> String {
        self.address.to_string()
    }
}

/// The files of the cached `model`, ready to fetch. If the user has named it, their URL is used, since it may carry a
/// signature that the catalog's does not.
pub(crate) async fn cached_files(
    context: &Arc<Context>,
    model: &mega_cache::ModelVersion,
    name: Option<&CacheName>,
) -> Result<Vec<Arc<SourceFile>>> {
    let name = match name {
        Some(name) if name.key == model.catalog_entry.place => name.clone(),
        _ => CacheName::of(context, (&model.catalog_entry.source).into()).await?,
    };
    let Some(version) = VersionRecords::with_key(context, &name.address, &model.id.source).get(&model.id.version)
    else {
        let message =
            format!("`{}` was cached from another endpoint, or its record is lost", model.catalog_entry.source);
        return Err(Error::new(ErrorKind::NotFound, message, "name it, with the settings that it was loaded with"));
    };
    Ok(version.files.needed(Need::Everything))
}
