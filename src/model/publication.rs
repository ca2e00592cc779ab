//! What a folder says of itself: its manifest, and whether a push is in the middle of replacing its files.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};

use mega_cache::{Belonging, Key};
use tokio::sync::OnceCell;

use super::files::is_same_version;
use super::folder::{Folder, may_be_absence};
use super::source::Place;
use crate::base::runtime::{blocking, locked};
use crate::context::Context;
use crate::format::manifest::{self, JOURNAL, Journal, MANIFEST, Manifest};
use crate::transfer::{SourceFile, TRIES, read_range};
use crate::{Error, ErrorKind, Result};

#[derive(Clone, Default)]
pub(super) struct Publication {
    pub manifest: Option<Arc<Manifest>>,
    /// The manifest's file, whether or not it could be used.
    file: Option<Arc<SourceFile>>,
    /// False if a listing showed neither a manifest nor a journal.
    may_be_pushed: bool,
    is_ignored: bool,
}

/// What the sources of one list have found, by folder, so that they all go by one manifest.
pub(super) type Shared = Arc<Mutex<HashMap<String, Arc<OnceCell<Publication>>>>>;

/// The source that manifests are recorded under, for use offline. Each is named by its checksum.
pub(super) fn records() -> Key {
    Key::of(["manifests"])
}

/// Servers have many ways to say that they have no such file, and a signed URL opens only its own.
fn is_absent(error: &Error) -> bool {
    may_be_absence(error) || matches!(error.kind(), ErrorKind::InvalidArgument | ErrorKind::Unsupported)
}

/// A commit is whole and has hashes of its own.
fn is_exempt(folder: &Folder) -> bool {
    matches!(&folder.root, Place::Remote(place) if place.has_commits())
}

impl Publication {
    pub async fn of(folder: &Folder, shared: &Shared) -> Result<Self> {
        let name = if let Place::Remote(place) = &folder.root { place.identity().concat() } else { folder.to_string() };
        let cell = locked(shared).entry(name).or_default().clone();
        cell.get_or_try_init(|| Self::find(folder)).await.cloned()
    }

    async fn find(folder: &Folder) -> Result<Self> {
        if is_exempt(folder) {
            return Ok(Self::default());
        }
        let file = manifest_file(folder).await?;
        let may_be_pushed = file.is_some() || folder.may_have(JOURNAL);
        let manifest = match &file {
            None => None,
            Some(file) => match read(file).await {
                // Some servers answer for any name.
                Err(error) if error.kind() == ErrorKind::InvalidFormat => {
                    match folder.has_versions() || file.info().is_none() {
                        true => return Err(Error::new(ErrorKind::Corrupt, error.to_string(), error.hint())),
                        false => None,
                    }
                }
                Err(error) if error.kind() == ErrorKind::Unsupported => {
                    folder.context.reporter.warn(&file.label, format!("{error}, so its checksums are not used"));
                    None
                }
                other => Some(Arc::new(other?)),
            },
        };
        Ok(Self { manifest, file, may_be_pushed, is_ignored: false })
    }

    /// For work that replaces the manifest or must not go by it.
    pub fn ignored() -> Self {
        Self { may_be_pushed: true, is_ignored: true, ..Self::default() }
    }

    /// Whether a second listing shows a manifest that the first did not, so that bytes went unchecked.
    pub fn has_missed(&self, now: &Folder) -> bool {
        self.file.is_none() && !self.is_ignored && !is_exempt(now) && now.has_versions() && now.may_have(MANIFEST)
    }

    /// Keeps the manifest in the cache, and returns the name to recall it by.
    pub fn remember(&self, context: &Context, durable: bool) -> Result<Option<String>> {
        let Some(manifest) = &self.manifest else { return Ok(None) };
        let name = manifest.checksum.to_string();
        context.cache.put_record(&records(), &Key::of([&name]), &manifest.to_bytes(), durable)?;
        Ok(Some(name))
    }

    /// The manifest's own file, unless it leaves the cache once it is read.
    pub fn cached_file(&self) -> Option<&Arc<SourceFile>> {
        self.file.as_ref().filter(|file| !file.is_unpinned())
    }

    /// What [`Publication::remember`] stores.
    pub fn belonging(&self) -> Option<Belonging> {
        self.manifest.as_ref().map(|manifest| Belonging::record(&records(), &Key::of([manifest.checksum.to_string()])))
    }

    pub fn recall(context: &Context, name: Option<String>) -> Option<Self> {
        let Some(name) = name else { return Some(Self::default()) };
        let (key, cache) = (Key::of([&name]), &context.cache);
        let manifest = Manifest::parse(&cache.record(&records(), &key)?, "")
            .inspect_err(|_| cache.remove_record(&records(), &key));
        Some(Self { manifest: Some(Arc::new(manifest.ok()?)), ..Self::default() })
    }

    /// `error`, unless a push explains it: then `changed`.
    pub async fn explain(&self, context: &Arc<Context>, root: &Place, error: Error) -> Error {
        if !self.may_be_pushed
            || !matches!(
                error.kind(),
                ErrorKind::Corrupt | ErrorKind::NotFound | ErrorKind::InvalidFormat | ErrorKind::InvalidArgument
            )
        {
            return error;
        }
        // In this order, a commit that ends between the two questions has changed the manifest.
        let folder = Folder::unlisted(context, root.clone());
        if let Err(changed) = check_idle(&folder).await {
            return if changed.kind() == ErrorKind::Changed { changed } else { error };
        }
        match (&self.file, manifest_file(&folder).await) {
            (Some(then), Ok(Some(now))) if !is_same_version(then, &now) => Error::changed(&root.to_string()),
            (None, Ok(Some(_))) if !self.is_ignored => Error::changed(&root.to_string()),
            _ => error,
        }
    }
}

async fn manifest_file(folder: &Folder) -> Result<Option<Arc<SourceFile>>> {
    let found = match &folder.root {
        Place::Remote(place) if !folder.has_versions() => {
            Folder::unlisted(&folder.context, Place::Remote(place.tentative())).file(MANIFEST).await
        }
        _ => folder.file(MANIFEST).await,
    };
    match found {
        Err(error) if error.kind() == ErrorKind::Unsupported => {
            folder.context.reporter.warn("manifest", format!("going on without a manifest: {error}"));
            Ok(None)
        }
        Err(error) if is_absent(&error) && (error.kind() == ErrorKind::NotFound || !folder.has_versions()) => Ok(None),
        other => other.map(Some),
    }
}

/// A manifest that fails its own checksum may have been damaged on the way.
async fn read(file: &Arc<SourceFile>) -> Result<Manifest> {
    if file.size > manifest::LARGEST {
        let message = format!("`{}` has {} bytes, past the limit of 256 MiB for a manifest", file.label, file.size);
        return Err(Error::new(ErrorKind::InvalidFormat, message, "write it again with `mega manifest`"));
    }
    let mut tries = if file.info().is_some() { TRIES } else { 1 };
    loop {
        let ((bytes, _), label) = (read_range(file, 0..file.size).await?, file.label.clone());
        let parsed = blocking(move || Manifest::parse(&bytes, &label)).await;
        if parsed.is_err() || file.is_unpinned() {
            file.discard();
        }
        tries -= 1;
        if tries == 0 || !parsed.as_ref().is_err_and(|error| error.kind() != ErrorKind::InvalidFormat) {
            return parsed;
        }
    }
}

/// The folder above `place`, if `place` is named like a component, and the manifest there lists files in it;
/// with the path from there to `place`.
pub(crate) async fn publisher_above(context: &Arc<Context>, place: &Place) -> Option<(String, String)> {
    let above = Folder::unlisted(context, place.clone()).above()?;
    let prefix = format!("{}/", place.to_string().trim_end_matches('/').rsplit('/').next()?);
    // A writer may have no right to read there.
    let manifest = Publication::find(&above).await.ok()?.manifest?;
    let lists_it = manifest.names(&prefix).next().is_some();
    lists_it.then(|| (above.to_string(), prefix))
}

pub(crate) async fn check_local_is_idle(context: &Arc<Context>, folder: &std::path::Path) -> Result<()> {
    check_idle(&Folder::unlisted(context, Place::Local(folder.into()))).await
}

/// Fails as `changed` while a push is committing to `folder`, or was killed in the middle of that.
pub(super) async fn check_idle(folder: &Folder) -> Result<()> {
    if is_exempt(folder) || !folder.may_have(JOURNAL) {
        return Ok(());
    }
    let journal = match &folder.root {
        Place::Local(path) => std::fs::read(path.join(JOURNAL)).ok(),
        Place::Remote(place) => match place.tentative().read_current(JOURNAL, 16 << 20).await.map_err(Error::from) {
            Err(error) if is_absent(&error) => None,
            other => other?.map(|document| document.bytes),
        },
    };
    if journal.is_some_and(|bytes| Journal::may_be_committing(&bytes)) {
        let message = format!("a push is replacing the files of `{folder}`");
        return Err(Error::new(
            ErrorKind::Changed,
            message,
            "run again in a moment; if that push was killed, push again",
        ));
    }
    Ok(())
}
