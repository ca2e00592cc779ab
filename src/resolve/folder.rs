//! A folder on disk or in a store, with its listing if it has one, from which files are opened.
//!
//! A folder is in one of three states, by what its store allows: listed by the store, listed only by its manifest, or
//! not listed at all. Only in the first is a name that is not in the listing known to be absent.

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::Arc;
use std::{fmt, fs, io};

use futures_util::future::try_join_all;
use mega_remote::{Listing, ObjectInfo};

use super::links;
use super::manifest_state::ManifestState;
use super::signature_state::SignatureState;
use super::source::Address;
use crate::base::os;
use crate::base::runtime::{all, blocking};
use crate::context::Context;
use crate::file::SourceFile;
use crate::format::layout;
use crate::format::manifest::{MANIFEST, Manifest};
use crate::format::signature::SIGNATURE;
use crate::{Error, ErrorKind, Result};

/// The names in a folder. Those of subfolders end in a slash. A store's listing gives each file's size and version too.
type Entries = BTreeMap<String, Option<ObjectInfo>>;

#[derive(Clone)]
enum Contents {
    Unknown,
    /// The names that the manifest lists, or without one a trusted signature. The folder may hold others.
    FromManifest(Arc<Entries>),
    /// The store's or the filesystem's own listing.
    FromStore(Arc<Entries>),
}

#[derive(Clone)]
pub(crate) struct Folder {
    pub(super) context: Arc<Context>,
    /// The model's folder. Files are named by their paths below it.
    pub(super) root: Address,
    /// The path from `root` to this folder: empty, or ending in a slash.
    pub(super) prefix: String,
    pub(super) manifest: ManifestState,
    pub(super) signature: SignatureState,
    contents: Contents,
    bypasses_cache: bool,
}

impl fmt::Display for Folder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.address().fmt(f)
    }
}

impl Folder {
    pub fn unlisted(context: &Arc<Context>, root: Address) -> Self {
        Self {
            context: context.clone(),
            root,
            prefix: String::new(),
            manifest: ManifestState::default(),
            signature: SignatureState::default(),
            contents: Contents::Unknown,
            bypasses_cache: false,
        }
    }

    /// The folder `prefix` below this one, unlisted.
    pub(super) fn subfolder(&self, prefix: &str) -> Self {
        Self {
            prefix: self.path_of(prefix),
            manifest: self.manifest.clone(),
            signature: self.signature.clone(),
            ..Self::unlisted(&self.context, self.root.clone())
        }
    }

    /// The folder above the model's, unlisted, and the name that the model's has there.
    pub(super) fn parent(&self) -> Option<(Self, String)> {
        let (parent, name) = match &self.root {
            Address::Local(path) => (Address::Local(path.parent()?.into()), path.file_name()?.to_str()?.to_owned()),
            Address::Remote(remote) => {
                remote.as_file().split().map(|(parent, name)| (Address::Remote(parent), name.into()))?
            }
        };
        Some((Self::unlisted(&self.context, parent), name))
    }

    /// The parent folder, if this one is named like a component of a model. A push would then have gone to the parent.
    pub(super) fn enclosing_model(&self) -> Option<Self> {
        let (parent, name) = self.parent()?;
        layout::is_part_of_model(&name).then_some(parent)
    }

    /// The path of this folder's `name`, from the model's folder.
    pub(super) fn path_of(&self, name: &str) -> String {
        [&self.prefix, name].concat()
    }

    fn address(&self) -> Address {
        match &self.root {
            root if self.prefix.is_empty() => root.clone(),
            Address::Local(path) => Address::Local(path.join(&self.prefix)),
            Address::Remote(remote) => Address::Remote(remote.join(&self.prefix)),
        }
    }

    /// Words that name the store's endpoint, to append to a message. Empty for a local folder.
    pub(super) fn endpoint_note(&self) -> String {
        if let Address::Remote(remote) = &self.root { remote.endpoint_note() } else { String::new() }
    }

    /// Lists the folder, if the store has listings and allows them.
    pub async fn list(self) -> Result<Self> {
        let entries = match self.address() {
            Address::Local(path) => match blocking(move || list_local(&path)).await {
                Ok(entries) => Some(entries),
                Err(error) if error.kind() == io::ErrorKind::PermissionDenied => None,
                Err(error) => return Err(Error::io("list", &self, &error)),
            },
            Address::Remote(remote) => remote.list().await?.map(entries),
        };
        Ok(self.with_listing(entries).or_listed_by_manifest())
    }

    /// Lists a remote folder, if that takes only one request.
    pub(super) async fn list_if_small(self) -> Result<Self> {
        let Address::Remote(remote) = self.address() else { return Ok(self) };
        let listing = remote.list_if_small().await?;
        Ok(self.with_listing(listing.map(entries)))
    }

    /// Lists the file `name` and the manifest of a remote folder, and its signature if that is wanted, and nothing
    /// else.
    pub(super) async fn list_only(self, name: &str) -> Result<Self> {
        let Address::Remote(remote) = self.address() else { return Ok(self) };
        let mut names = vec![name, MANIFEST];
        if self.context.options.checks_signatures() {
            names.push(SIGNATURE);
        }
        let listings = try_join_all(names.into_iter().map(|name| remote.look_up(name))).await?;
        let listings: Option<Vec<_>> = listings.into_iter().collect();
        Ok(self.with_listing(listings.map(|listings| listings.into_iter().flat_map(entries).collect())))
    }

    fn with_listing(self, entries: Option<Entries>) -> Self {
        let contents = entries.map_or(Contents::Unknown, |entries| Contents::FromStore(Arc::new(entries)));
        Self { contents, ..self }
    }

    /// Files that are opened from the result are checked against `manifest`.
    pub(super) fn with_manifest(self, manifest: ManifestState) -> Self {
        Self { manifest, ..self }.or_listed_by_manifest()
    }

    /// Call this after [`with_manifest`](Self::with_manifest).
    pub(super) fn with_signature(self, signature: SignatureState) -> Self {
        Self { signature, ..self }.or_listed_by_manifest()
    }

    fn or_listed_by_manifest(mut self) -> Self {
        let names = match (&self.contents, &self.manifest.parsed, &self.signature.trusted) {
            (Contents::Unknown, Some(manifest), _) => Some(manifest.names(&self.prefix).collect()),
            (Contents::Unknown, None, Some(signature)) => Some(signature.files.names(&self.prefix)),
            _ => None,
        };
        if let Some(names) = names {
            let entries = names.into_iter().map(|name| (name.into(), None)).collect();
            self.contents = Contents::FromManifest(Arc::new(entries));
        }
        self.with_patch_only_files()
    }

    /// Adds to a store's listing the files that have no object of their own. An object that has such a name all the
    /// same is left from an earlier version.
    fn with_patch_only_files(mut self) -> Self {
        if let (Contents::FromStore(entries), Some(manifest)) = (&mut self.contents, &self.manifest.parsed) {
            let below = manifest.patch_only_files().filter_map(|(path, _)| path.strip_prefix(&self.prefix));
            for name in below.filter_map(|path| path.split_inclusive('/').next()) {
                Arc::make_mut(entries).insert(name.into(), None);
            }
        }
        self
    }

    /// Files that are opened from the result are read from their store, and neither from nor into the cache.
    pub fn bypassing_cache(self) -> Self {
        Self { bypasses_cache: true, ..self }
    }

    fn entries(&self) -> Option<&Entries> {
        match &self.contents {
            Contents::Unknown => None,
            Contents::FromManifest(entries) | Contents::FromStore(entries) => Some(entries),
        }
    }

    /// Whether there is a listing, the store's or the manifest's.
    pub(super) fn is_listed(&self) -> bool {
        self.entries().is_some()
    }

    pub(super) fn is_listed_by_store(&self) -> bool {
        matches!(self.contents, Contents::FromStore(_))
    }

    /// False only if the store's listing shows that there is no `name`.
    pub(super) fn may_have(&self, name: &str) -> bool {
        if let Contents::FromStore(entries) = &self.contents { entries.contains_key(name) } else { true }
    }

    /// The names in the listing, sorted. Empty if there is no listing.
    pub(super) fn names(&self) -> Vec<&str> {
        self.entries().into_iter().flat_map(Entries::keys).map(String::as_str).collect()
    }

    /// What a store's listing says of the file `name`.
    pub(super) fn listed_info(&self, name: &str) -> Option<&ObjectInfo> {
        self.entries()?.get(name)?.as_ref()
    }

    /// The size of the file `name`, if finding it out takes no request.
    pub(super) fn size_of(&self, name: &str) -> Option<u64> {
        if let Address::Local(path) = self.address() {
            return path.join(name).metadata().ok().map(|meta| meta.len());
        }
        match self.entries()?.get(name)? {
            Some(info) => Some(info.size),
            None => Some(self.manifest.parsed.as_ref()?.files.get(&self.path_of(name))?.size),
        }
    }

    /// Whether `name` is a link out of the model's folder, to something that may be private rather than part of a
    /// model.
    pub(super) fn is_untrusted_link(&self, name: &str) -> bool {
        let (Address::Local(root), Address::Local(here)) = (&self.root, self.address()) else { return false };
        let Some(target) = link_target(&here.join(name.trim_end_matches('/'))) else { return false };
        let is_inside = [root, &here].iter().any(|folder| folder.canonicalize().is_ok_and(|it| target.starts_with(it)));
        // Models share a tokenizer or a config by links of the same name.
        let is_shared_config = layout::is_config(name) && target.ends_with(name);
        !(is_inside || is_shared_config || links::is_named_like_weights(&target) || links::is_in_a_cache(&target))
    }

    /// Whether `name` is a link to this folder or one above it, so that a walk through it would never end.
    pub(super) fn is_looping_link(&self, name: &str) -> bool {
        let (Address::Local(here), Some(name)) = (self.address(), name.strip_suffix('/')) else { return false };
        let Some(target) = link_target(&here.join(name)) else { return false };
        here.ancestors().filter_map(|above| above.canonicalize().ok()).any(|above| above.starts_with(&target))
    }

    /// Opens the current version of the file `name`. No bytes are read.
    pub(super) async fn file(&self, name: &str) -> Result<Arc<SourceFile>> {
        let manifest = self.manifest.parsed.clone();
        if let Some(manifest) = manifest.as_ref().filter(|manifest| manifest.is_patch_only(&self.path_of(name))) {
            return self.patch_only_file(manifest, &self.path_of(name));
        }
        match &self.root {
            Address::Local(root) => {
                let (context, root, path) = (self.context.clone(), root.clone(), self.path_of(name));
                blocking(move || SourceFile::local(&context, &root, &path, manifest.as_deref())).await
            }
            Address::Remote(root) => {
                let info = self.object_info(root, name).await?;
                if self.bypasses_cache {
                    return SourceFile::direct(&self.context, root, info);
                }
                let file = SourceFile::remote(&self.context, root, info, manifest.as_deref())?;
                file.compare_with_manifest_time(self.manifest.file.as_ref().and_then(|it| it.modified()));
                Ok(file)
            }
        }
    }

    /// Opens the file `name`, which the model's folder may well lack. [`is_absent`] tells whether an error means that.
    pub(super) async fn optional_file(&self, name: &str) -> Result<Arc<SourceFile>> {
        match &self.root {
            Address::Remote(remote) if !self.is_listed_by_store() => {
                Self::unlisted(&self.context, Address::Remote(remote.optional())).file(name).await
            }
            _ => self.file(name).await,
        }
    }

    fn patch_only_file(&self, manifest: &Manifest, path: &str) -> Result<Arc<SourceFile>> {
        let Address::Remote(root) = &self.root else {
            let message = format!("`{path}` in `{}` was pushed with --patch-only, so it is no file", self.root);
            return Err(Error::new(ErrorKind::Unsupported, message, "load it from its store, or pass --cache-local"));
        };
        let file = SourceFile::listed(&self.context, root, manifest, path)?;
        if self.bypasses_cache { file.bypassing_cache() } else { Ok(file) }
    }

    /// The size and version of the remote file `name`: from the store's listing if possible, or else by a request.
    async fn object_info(&self, root: &mega_remote::StorePath, name: &str) -> Result<ObjectInfo> {
        let path = self.path_of(name);
        let is_in_manifest = self.manifest.lists(&path);
        if let Contents::FromStore(entries) = &self.contents
            && !name.contains('/')
        {
            return match entries.get(name) {
                Some(Some(info)) => Ok(info.clone().named(path)),
                // Where the listing and the manifest disagree, it may be the listing that is wrong.
                _ if is_in_manifest => Ok(root.stat(&path).await?),
                _ => {
                    let message = format!("`{}` was not found{}", root.join(&path), root.endpoint_note());
                    Err(Error::new(ErrorKind::NotFound, message, "check the URL"))
                }
            };
        }
        // An HTML answer is usually a server's error page. But a README may be HTML, so it is accepted for a file that
        // is known to exist: from the manifest, or from the listing that a caller who bypasses the cache has made.
        let may_be_html =
            (is_in_manifest || self.bypasses_cache) && !layout::is_weights_or_index(name) && name != MANIFEST;
        Ok(if may_be_html { root.stat_known(&path).await? } else { root.stat(&path).await? })
    }

    /// Opens all of `names`, several at once. The inner error is for a file that [may be absent](may_be_absence).
    pub async fn files<S: AsRef<str>>(&self, names: &[S]) -> Result<Vec<Result<Arc<SourceFile>>>> {
        // A file in the cache takes three descriptors, and there are connections too.
        os::allow_open_files(3 * names.len() + 300);
        let open = |name| async move {
            match self.file(name).await {
                Err(error) if !may_be_absence(&error) => Err(error),
                answer => Ok(answer),
            }
        };
        all(names.iter().map(AsRef::as_ref).map(open).collect(), 64).await
    }
}

/// Whether `error` may only mean that a file is not there. Servers say so with 404, with 403, or with a web page.
pub(super) fn may_be_absence(error: &Error) -> bool {
    matches!(error.kind(), ErrorKind::NotFound | ErrorKind::AccessDenied | ErrorKind::InvalidFormat)
}

/// Servers have many ways to say that they have no such file, and a signed URL opens no file but its own.
pub(super) fn is_absent(error: &Error) -> bool {
    may_be_absence(error) || matches!(error.kind(), ErrorKind::InvalidArgument | ErrorKind::Unsupported)
}

/// Where `path` leads, if it is a link to something that exists.
fn link_target(path: &Path) -> Option<std::path::PathBuf> {
    if path.is_symlink() { path.canonicalize().ok() } else { None }
}

fn entries(Listing { files, folders }: Listing) -> Entries {
    let files = files.into_iter().map(|info| (info.name.clone(), Some(info)));
    files.chain(folders.into_iter().map(|name| (name + "/", None))).collect()
}

/// Names that are not UTF-8 are left out.
fn list_local(path: &Path) -> io::Result<Entries> {
    let mut entries = Entries::new();
    for item in fs::read_dir(path)? {
        let item = item?;
        if let Ok(name) = item.file_name().into_string() {
            entries.insert(if item.path().is_dir() { name + "/" } else { name }, None);
        }
    }
    Ok(entries)
}

/// The names in a local folder, those of subfolders with a final slash. Empty if it cannot be listed.
pub(crate) fn local_names(path: &Path) -> Vec<String> {
    list_local(path).unwrap_or_default().into_keys().collect()
}
