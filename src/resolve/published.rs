//! Reads what `mega push` leaves in a folder: the manifest, and the journal that shows a push replacing the files.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};

use tokio::sync::OnceCell;

use super::file_set::is_same_version;
use super::folder::{Folder, is_absent};
use super::manifest_state::ManifestState;
use super::signature_state::SignatureState;
use super::signed::{read_signature, verify_found};
use super::source::Address;
use crate::base::runtime::{blocking, locked};
use crate::context::Context;
use crate::file::{MAX_TRIES, SourceFile};
use crate::format::manifest::{self, JOURNAL, Journal, MANIFEST, Manifest};
use crate::transfer::read_range;
use crate::{Error, ErrorKind, Result};

const LARGEST_JOURNAL: usize = 16 << 20;

/// Finds manifests and signatures, each folder's only once. The addresses of one source share a lookup, and so go by
/// one manifest.
#[derive(Default)]
pub(crate) struct ManifestLookup {
    by_folder: Mutex<HashMap<String, Arc<FolderCells>>>,
}

#[derive(Default)]
struct FolderCells {
    manifest: OnceCell<ManifestState>,
    signature: OnceCell<SignatureState>,
}

impl ManifestLookup {
    pub async fn find(&self, folder: &Folder) -> Result<ManifestState> {
        self.cells(folder).manifest.get_or_try_init(|| find_manifest(folder)).await.cloned()
    }

    /// The state of the folder's signature, if the user asks for one. `manifest` gives the manifest that it may cover,
    /// and is awaited while the signature is read.
    pub(super) async fn find_signature(
        &self,
        folder: &Folder,
        manifest: impl Future<Output = Result<ManifestState>>,
    ) -> Result<SignatureState> {
        if !folder.context.options.checks_signatures() {
            return Ok(SignatureState::default());
        }
        let find = || async {
            let (found, manifest) = tokio::try_join!(read_signature(folder), manifest)?;
            verify_found(found, manifest.parsed).await
        };
        self.cells(folder).signature.get_or_try_init(find).await.cloned()
    }

    fn cells(&self, folder: &Folder) -> Arc<FolderCells> {
        let name = match &folder.root {
            Address::Remote(remote) => remote.identity().concat(),
            Address::Local(_) => folder.to_string(),
        };
        locked(&self.by_folder).entry(name).or_default().clone()
    }
}

/// Whether `folder` is a commit on the hub. That never changes and has hashes of its own, so it needs no manifest.
fn is_commit(folder: &Folder) -> bool {
    matches!(&folder.root, Address::Remote(remote) if remote.has_commits())
}

/// Whether `folder` is a commit or a registry's image, whose files no push can replace.
fn is_immutable(folder: &Folder) -> bool {
    is_commit(folder) || matches!(&folder.root, Address::Remote(remote) if remote.is_in_registry())
}

async fn find_manifest(folder: &Folder) -> Result<ManifestState> {
    if is_commit(folder) {
        return Ok(ManifestState::default());
    }
    let Some(file) = manifest_file(folder).await? else {
        return Ok(ManifestState { may_be_pushed: folder.may_have(JOURNAL), ..ManifestState::default() });
    };
    // With a manifest, files are cached under other keys than those that their archive was unpacked to.
    if file.is_unpacked() {
        return Ok(ManifestState::default());
    }
    let parsed = match read_manifest(&file).await {
        Ok(manifest) => Some(Arc::new(manifest)),
        Err(error) if error.kind() == ErrorKind::InvalidFormat => {
            let surely_exists = folder.is_listed_by_store() || file.is_local();
            if surely_exists {
                return Err(Error::new(ErrorKind::Corrupt, error.to_string(), error.hint()));
            }
            // Some servers answer a request for any name.
            None
        }
        Err(error) if error.kind() == ErrorKind::Unsupported => {
            folder.context.reporter.warn(&file.label, format!("{error}, so its checksums are not used"));
            None
        }
        Err(error) => return Err(error),
    };
    Ok(ManifestState { parsed, file: Some(file), may_be_pushed: true, is_ignored: false })
}

async fn manifest_file(folder: &Folder) -> Result<Option<Arc<SourceFile>>> {
    match folder.optional_file(MANIFEST).await {
        Ok(file) => Ok(Some(file)),
        Err(error) if error.kind() == ErrorKind::Unsupported => {
            folder.context.reporter.warn("manifest", format!("going on without a manifest: {error}"));
            Ok(None)
        }
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
        Err(error) if is_absent(&error) && !folder.is_listed_by_store() => Ok(None),
        Err(error) => Err(error),
    }
}

/// A remote manifest that fails its own checksum may have been damaged on the way, and is fetched again.
async fn read_manifest(file: &Arc<SourceFile>) -> Result<Manifest> {
    if file.size > manifest::MAX_MANIFEST_SIZE {
        let message = format!("`{}` has {} bytes, past the limit of 256 MiB for a manifest", file.label, file.size);
        return Err(Error::new(ErrorKind::InvalidFormat, message, "write it again with `mega manifest`"));
    }
    let mut tries_left = if file.is_remote() { MAX_TRIES } else { 1 };
    loop {
        let (bytes, _) = read_range(file, 0..file.size).await?;
        let label = file.label.clone();
        let parsed = blocking(move || Manifest::parse(&bytes, &label)).await;
        if parsed.is_err() || file.lacks_etag() {
            file.discard();
        }
        tries_left -= 1;
        let may_be_damage = parsed.as_ref().is_err_and(|error| error.kind() != ErrorKind::InvalidFormat);
        if tries_left == 0 || !may_be_damage {
            return parsed;
        }
    }
}

/// Whether the listing `now` shows a manifest that was not there `before`, so that bytes were read unchecked.
pub(super) fn has_manifest_appeared(before: &ManifestState, now: &Folder) -> bool {
    let was_absent = before.file.is_none() && !before.is_ignored;
    was_absent && !is_immutable(now) && now.is_listed_by_store() && now.may_have(MANIFEST)
}

/// Turns `error` into `changed` if a push to the folder `root` explains it. `before` is the manifest that was in use.
pub(crate) async fn blame_push(context: &Arc<Context>, root: &Address, before: &ManifestState, error: Error) -> Error {
    use ErrorKind::{Corrupt, InvalidArgument, InvalidFormat, NotFound};
    if !before.may_be_pushed || !matches!(error.kind(), Corrupt | NotFound | InvalidFormat | InvalidArgument) {
        return error;
    }
    // The journal is read first. A push that ends between the two reads has then changed the manifest.
    let folder = Folder::unlisted(context, root.clone());
    if let Err(changed) = check_no_push_is_committing(&folder).await {
        return if changed.kind() == ErrorKind::Changed { changed } else { error };
    }
    let has_new_manifest = match (&before.file, manifest_file(&folder).await) {
        (Some(then), Ok(Some(now))) => !is_same_version(then, &now),
        (None, Ok(Some(_))) => !before.is_ignored,
        _ => false,
    };
    if has_new_manifest { Error::changed(&root.to_string()) } else { error }
}

/// If `address` is a component of a model whose manifest lists files in it: that model's folder, and the path from
/// there to `address`.
pub(crate) async fn manifest_above(context: &Arc<Context>, address: &Address) -> Option<(String, String)> {
    let above = Folder::unlisted(context, address.clone()).enclosing_model()?;
    let prefix = format!("{}/", address.to_string().trim_end_matches('/').rsplit('/').next()?);
    // Errors are ignored, since a writer may have no right to read there.
    let manifest = find_manifest(&above).await.ok()?.parsed?;
    let lists_it = manifest.names(&prefix).next().is_some();
    lists_it.then(|| (above.to_string(), prefix))
}

/// Fails as `changed` while a push is replacing the files of `folder`, or if one was killed in the middle of that.
pub(crate) async fn check_no_push_is_committing(folder: &Folder) -> Result<()> {
    if is_immutable(folder) || !folder.may_have(JOURNAL) {
        return Ok(());
    }
    let journal = match &folder.root {
        Address::Local(path) => std::fs::read(path.join(JOURNAL)).ok(),
        Address::Remote(remote) => {
            match remote.optional().read_current(JOURNAL, LARGEST_JOURNAL).await.map_err(Error::from) {
                Err(error) if is_absent(&error) => None,
                other => other?.map(|document| document.bytes),
            }
        }
    };
    if journal.is_some_and(|bytes| Journal::may_be_committing(&bytes)) {
        let message = format!("a push is replacing the files of `{folder}`");
        let hint = "run again in a moment; if that push was killed, push again";
        return Err(Error::new(ErrorKind::Changed, message, hint));
    }
    Ok(())
}
