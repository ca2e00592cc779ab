//! A look at a folder, on disk or in a store.

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::Arc;
use std::{fs, io};

use mega_remote::ObjectInfo;

use super::source::Place;
use crate::context::Context;
use crate::runtime::{all, blocking};
use crate::transfer::ModelFile;
use crate::{Error, ErrorKind, Result, os};

pub(super) struct Folder {
    pub context: Arc<Context>,
    pub place: Place,
    /// The files directly in it, if it has been listed. Remote ones come with their versions.
    listing: Option<BTreeMap<String, Option<ObjectInfo>>>,
}

impl Folder {
    pub fn unlisted(context: &Arc<Context>, place: Place) -> Self {
        Self { context: context.clone(), place, listing: None }
    }

    /// Lists the folder, where the store has listings and allows them.
    pub async fn list(context: &Arc<Context>, place: Place) -> Result<Self> {
        let listing = match place.clone() {
            Place::Local(path) => match blocking(move || list_local(&path)).await {
                Err(error) if error.kind() == io::ErrorKind::PermissionDenied => None,
                listed => Some(listed.map_err(|error| Error::io("list", &place, &error))?),
            },
            Place::Remote(place) => {
                place.list().await?.map(|files| files.into_iter().map(|info| (info.name.clone(), Some(info))).collect())
            }
        };
        Ok(Self { context: context.clone(), place, listing })
    }

    pub fn is_listed(&self) -> bool {
        self.listing.is_some()
    }

    pub fn names(&self) -> Vec<&str> {
        self.listing.iter().flatten().map(|(name, _)| name.as_str()).collect()
    }

    /// The current version of the file `name`.
    pub async fn file(&self, name: &str) -> Result<Arc<ModelFile>> {
        match &self.place {
            Place::Local(path) => {
                let (context, path, name) = (self.context.clone(), path.clone(), name.to_owned());
                blocking(move || ModelFile::local(&context, &path, &name)).await
            }
            Place::Remote(place) => {
                let listed = self.listing.as_ref().filter(|_| !name.contains('/')).map(|files| files.get(name));
                let info = match listed {
                    Some(Some(Some(info))) => info.clone(),
                    Some(_) => {
                        let message = format!("`{}` was not found{}", place.join(name), place.whereabouts());
                        return Err(Error::new(ErrorKind::NotFound, message, "check the URL"));
                    }
                    None => place.stat(name).await?,
                };
                ModelFile::remote(&self.context, place, info)
            }
        }
    }

    /// Asks for all of `names` side by side.
    pub async fn files<S: AsRef<str>>(&self, names: &[S]) -> Result<Vec<Result<Arc<ModelFile>>>> {
        // A file in the cache takes three descriptors, and there are connections too.
        os::allow_open_files(3 * names.len() + 300);
        let ask = |name| async move {
            match self.file(name).await {
                Err(error) if !may_be_absence(&error) => Err(error),
                answer => Ok(answer),
            }
        };
        all(names.iter().map(AsRef::as_ref).map(ask).collect(), 64).await
    }
}

/// Servers answer a request for a file that is not there with 404, with 403, or with a web page.
fn may_be_absence(error: &Error) -> bool {
    matches!(error.kind(), ErrorKind::NotFound | ErrorKind::AccessDenied | ErrorKind::InvalidFormat)
}

fn list_local(path: &Path) -> io::Result<BTreeMap<String, Option<ObjectInfo>>> {
    let items = fs::read_dir(path)?.collect::<io::Result<Vec<_>>>()?;
    let files = items.into_iter().filter(|item| !item.path().is_dir());
    Ok(files.filter_map(|item| Some((item.file_name().into_string().ok()?, None))).collect())
}
