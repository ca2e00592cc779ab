//! A look at a folder, on disk or in a store.

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::Arc;
use std::{fmt, fs, io};

use mega_remote::{Listing, ObjectInfo};

use super::links;
use super::publication::Publication;
use super::source::{Place, Selection};
use crate::base::os;
use crate::base::runtime::{all, blocking};
use crate::context::Context;
use crate::format::layout;
use crate::format::manifest::{MANIFEST, Manifest};
use crate::transfer::SourceFile;
use crate::{Error, ErrorKind, Result};

/// Names in a folder. Remote files come with their versions, and the names of subfolders end in a slash.
type Entries = BTreeMap<String, Option<ObjectInfo>>;

#[derive(Clone)]
pub(super) struct Folder {
    pub context: Arc<Context>,
    /// The model's folder, which its files are named from.
    pub root: Place,
    /// The way from there to this one: nothing, or a path that ends in a slash.
    pub prefix: String,
    listing: Option<Arc<Entries>>,
    /// Whether the listing is the store's own, rather than the manifest's.
    has_versions: bool,
    pub publication: Publication,
    /// Whether its files are read with no part for the cache.
    is_at_source: bool,
}

impl fmt::Display for Folder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.place().fmt(f)
    }
}

impl Folder {
    pub fn unlisted(context: &Arc<Context>, root: Place) -> Self {
        Self {
            context: context.clone(),
            root,
            prefix: String::new(),
            listing: None,
            has_versions: false,
            publication: Publication::default(),
            is_at_source: false,
        }
    }

    /// The folder `prefix` below this one, unlisted.
    pub fn below(&self, prefix: &str) -> Self {
        Self {
            prefix: [&self.prefix, prefix].concat(),
            publication: self.publication.clone(),
            ..Self::unlisted(&self.context, self.root.clone())
        }
    }

    /// The folder that holds this one, if this is named like a part of a model, which a push would have come to that way.
    pub fn above(&self) -> Option<Self> {
        let (root, name) = match &self.root {
            Place::Local(path) => (Place::Local(path.parent()?.into()), path.file_name()?.to_str()?.to_owned()),
            Place::Remote(place) => place.as_file().split().map(|(above, name)| (Place::Remote(above), name.into()))?,
        };
        layout::is_part_of_model(&name).then(|| Self::unlisted(&self.context, root))
    }

    fn place(&self) -> Place {
        match &self.root {
            root if self.prefix.is_empty() => root.clone(),
            Place::Local(path) => Place::Local(path.join(&self.prefix)),
            Place::Remote(place) => Place::Remote(place.join(&self.prefix)),
        }
    }

    /// Words that name the endpoint, to follow a message.
    pub fn whereabouts(&self) -> String {
        if let Place::Remote(place) = &self.root { place.whereabouts() } else { String::new() }
    }

    /// Lists the folder, where the store has listings and allows them.
    pub async fn list(self) -> Result<Self> {
        let listing = match self.place() {
            Place::Local(path) => match blocking(move || list_local(&path)).await {
                Err(error) if error.kind() == io::ErrorKind::PermissionDenied => None,
                listed => Some(listed.map_err(|error| Error::io("list", &self, &error))?),
            },
            Place::Remote(place) => place.list().await?.map(entries),
        };
        Ok(Self { has_versions: listing.is_some(), listing: listing.map(Arc::new), ..self }.or_listed_by_manifest())
    }

    /// The same, for a remote folder whose listing takes one request.
    pub async fn list_if_small(self) -> Result<Self> {
        let Place::Remote(place) = self.place() else { return Ok(self) };
        let listing = place.list_if_small().await?.map(entries).map(Arc::new);
        Ok(Self { has_versions: listing.is_some(), listing, ..self })
    }

    /// Lists the file `name` and the manifest, and nothing else.
    pub async fn list_only(self, name: &str) -> Result<Self> {
        let Place::Remote(place) = self.place() else { return Ok(self) };
        let (file, manifest) = tokio::try_join!(place.look_up(name), place.look_up(MANIFEST))?;
        let listing = file
            .zip(manifest)
            .map(|(file, manifest)| Arc::new(entries(file).into_iter().chain(entries(manifest)).collect()));
        Ok(Self { has_versions: listing.is_some(), listing, ..self })
    }

    /// Looks for the manifest, whose checksums its files then carry.
    pub async fn published(self, selection: &Selection) -> Result<Self> {
        let publication = if selection.ignores_manifest {
            Publication::ignored()
        } else {
            Publication::of(&self, &selection.publications).await?
        };
        Ok(Self { publication, ..self }.or_listed_by_manifest())
    }

    fn or_listed_by_manifest(mut self) -> Self {
        let names = |manifest: &Manifest| manifest.names(&self.prefix).map(|name| (name.into(), None)).collect();
        self.listing = self.listing.take().or_else(|| self.publication.manifest.as_deref().map(names).map(Arc::new));
        self
    }

    pub fn at_source(self) -> Self {
        Self { is_at_source: true, ..self }
    }

    pub fn has_versions(&self) -> bool {
        self.has_versions
    }

    pub fn may_have(&self, name: &str) -> bool {
        self.listing.as_ref().is_none_or(|names| !self.has_versions || names.contains_key(name))
    }

    pub fn is_listed(&self) -> bool {
        self.listing.is_some()
    }

    pub fn names(&self) -> Vec<&str> {
        self.listing.iter().flat_map(|entries| entries.keys()).map(String::as_str).collect()
    }

    /// The size of the file `name`, if that takes no request.
    pub fn size_of(&self, name: &str) -> Option<u64> {
        if let Place::Local(path) = self.place() {
            return path.join(name).metadata().ok().map(|meta| meta.len());
        }
        let listed = self.listing.as_ref()?.get(name)?.as_ref().map(|info| info.size);
        listed.or_else(|| Some(self.publication.manifest.as_ref()?.files.get(&[&self.prefix, name].concat())?.size))
    }

    /// Whether `name` is a link out of the model's folder, to what may be private rather than a part of a model.
    pub fn leads_astray(&self, name: &str) -> bool {
        let (Place::Local(root), Place::Local(here)) = (&self.root, self.place()) else { return false };
        let link = here.join(name.trim_end_matches('/'));
        let Some(target) = link.is_symlink().then(|| link.canonicalize().ok()).flatten() else { return false };
        let is_inside = [root, &here].iter().any(|folder| folder.canonicalize().is_ok_and(|it| target.starts_with(it)));
        // Models share a tokenizer or a config by links of the same name.
        let is_shared_config = layout::is_config(name) && target.ends_with(name);
        !(is_inside || is_shared_config || links::is_named_like_weights(&target) || links::is_in_a_cache(&target))
    }

    /// Whether `name` is a link to a folder that the way to it leads through, so that a walk would never end.
    pub fn leads_back(&self, name: &str) -> bool {
        let (Place::Local(here), Some(name)) = (self.place(), name.strip_suffix('/')) else { return false };
        let Some(target) =
            Some(here.join(name)).filter(|path| path.is_symlink()).and_then(|path| path.canonicalize().ok())
        else {
            return false;
        };
        here.ancestors().filter_map(|above| above.canonicalize().ok()).any(|above| above.starts_with(&target))
    }

    /// The current version of the file `name`.
    pub async fn file(&self, name: &str) -> Result<Arc<SourceFile>> {
        let (path, manifest) = ([&self.prefix, name].concat(), self.publication.manifest.clone());
        match &self.root {
            Place::Local(root) => {
                let (context, root) = (self.context.clone(), root.clone());
                blocking(move || SourceFile::local(&context, &root, &path, manifest.as_deref())).await
            }
            Place::Remote(root) => {
                let listed = self
                    .listing
                    .as_ref()
                    .filter(|_| self.has_versions && !name.contains('/'))
                    .map(|files| files.get(name));
                let was_published = manifest.as_ref().is_some_and(|manifest| manifest.files.contains_key(&path));
                // A README may be written in HTML. A checksum or the reader's own listing vouches for it.
                let may_be_html = (was_published || self.is_at_source) && !layout::is_rival(name) && name != MANIFEST;
                let info = match listed {
                    Some(Some(Some(info))) => info.clone().named(path),
                    // Where the two disagree, it may be the listing that is wrong.
                    Some(_) if was_published => root.stat(&path).await?,
                    Some(_) => {
                        let message = format!("`{}` was not found{}", root.join(&path), root.whereabouts());
                        return Err(Error::new(ErrorKind::NotFound, message, "check the URL"));
                    }
                    None if may_be_html => root.stat_known(&path).await?,
                    None => root.stat(&path).await?,
                };
                match self.is_at_source {
                    true => SourceFile::at_source(&self.context, root, info),
                    false => SourceFile::remote(&self.context, root, info, manifest.as_deref()),
                }
            }
        }
    }

    /// Asks for all of `names` side by side.
    pub async fn files<S: AsRef<str>>(&self, names: &[S]) -> Result<Vec<Result<Arc<SourceFile>>>> {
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
pub(super) fn may_be_absence(error: &Error) -> bool {
    matches!(error.kind(), ErrorKind::NotFound | ErrorKind::AccessDenied | ErrorKind::InvalidFormat)
}

fn entries(Listing { files, folders }: Listing) -> Entries {
    let files = files.into_iter().map(|info| (info.name.clone(), Some(info)));
    files.chain(folders.into_iter().map(|name| (name + "/", None))).collect()
}

fn list_local(path: &Path) -> io::Result<Entries> {
    let items = fs::read_dir(path)?.collect::<io::Result<Vec<_>>>()?;
    let name =
        |item: fs::DirEntry| Some(item.file_name().into_string().ok()? + if item.path().is_dir() { "/" } else { "" });
    Ok(items.into_iter().filter_map(name).map(|name| (name, None)).collect())
}

/// The names in a local folder, or none.
pub(crate) fn local_names(path: &Path) -> Vec<String> {
    list_local(path).unwrap_or_default().into_keys().collect()
}
