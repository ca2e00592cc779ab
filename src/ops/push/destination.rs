//! Turns an address into a destination that can be written to: a local folder, a folder in a bucket, or a tag.

use std::path::PathBuf;

use mega_remote::{RegistryWriter, StorePath, Uploader};

use crate::context::Context;
use crate::format::manifest::Manifest;
use crate::resolve::Address;
use crate::{Error, ErrorKind, Result, Source};

const WRITABLE_PLACES: &str = "use an s3://, gs://, az:// or oci:// URL, or a path";

/// Where a push or a manifest is written.
pub(super) enum Destination {
    Folder(PathBuf),
    Bucket(Uploader),
    Registry(StorePath),
}

impl Destination {
    /// Fails if `place` is in a store that mega cannot write to.
    pub fn at(place: &Address) -> Result<Self> {
        match place {
            Address::Local(path) => Ok(Self::Folder(path.clone())),
            Address::Remote(remote) if remote.is_in_registry() => {
                RegistryWriter::new(remote, &[])?;
                Ok(Self::Registry(remote.clone()))
            }
            Address::Remote(remote) => Uploader::new(remote).map(Self::Bucket).ok_or_else(|| {
                Error::new(ErrorKind::Unsupported, format!("`{place}` cannot be written to"), WRITABLE_PLACES)
            }),
        }
    }

    /// Fails if this is in a store and mega is offline.
    pub fn check_online(&self, context: &Context) -> Result<()> {
        if context.options.offline && !matches!(self, Self::Folder(_)) {
            return Err(Error::new(
                ErrorKind::Offline,
                "mega is offline, and this writes to a store",
                "unset MEGA_OFFLINE",
            ));
        }
        Ok(())
    }
}

/// The error for a destination that another push holds.
pub(super) fn another_push_is_writing(folder: impl std::fmt::Display) -> Error {
    Error::new(
        ErrorKind::Conflict,
        format!("another push is writing to `{folder}`"),
        "wait until it has ended, then run again",
    )
}

/// Resolves an address that is not a source. Errors name it by its `role`, such as "destination".
pub(super) async fn locate(context: &Context, address: Source, role: &str) -> Result<Address> {
    let address = address.only_address()?;
    address.check_spelling(role)?;
    address.locate(context).await.map_err(|error| match error.kind() {
        ErrorKind::InvalidArgument => Error::argument(format!("the {role} cannot be used: {error}"), error.hint()),
        ErrorKind::Unsupported => {
            Error::new(error.kind(), format!("the {role} cannot be used: {error}"), WRITABLE_PLACES)
        }
        _ => error,
    })
}

/// Fails if `manifest`, which is that of `folder`, has files without an object of their own. This is for work that
/// would leave them out of the next manifest, and so lose them.
pub(super) fn refuse_if_patch_only(manifest: &Manifest, folder: &impl std::fmt::Display) -> Result<()> {
    if manifest.patch_only_files().next().is_none() {
        return Ok(());
    }
    let message = format!("`{folder}` holds a version that was pushed with --patch-only, which this would lose");
    Err(Error::new(ErrorKind::Conflict, message, "only a push to its bucket can change it"))
}
