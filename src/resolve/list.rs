//! Lists a folder for [`Loader::list`](crate::Loader::list).

use std::sync::Arc;

use super::source::Source;
use crate::context::Context;
use crate::{Error, ErrorKind, Result};

/// The names directly in a folder, with the size of each that is a file. A folder that does not exist is empty.
pub(crate) async fn list(context: Arc<Context>, source: Source) -> Result<Vec<(String, Option<u64>)>> {
    let address = source.locate(&context).await?;
    if context.options.offline && address.is_remote() {
        let message = format!("mega is offline, and cannot list `{address}`");
        return Err(Error::new(ErrorKind::Offline, message, "unset MEGA_OFFLINE"));
    }
    let listing = match address.clone().into_store(&context)?.list().await.map_err(Error::from) {
        Ok(Some(listing)) => listing,
        Ok(None) => {
            return Err(Error::new(ErrorKind::Unsupported, format!("`{address}` cannot be listed"), "name its files"));
        }
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok(Vec::new()),
        Err(error) => return Err(error),
    };
    let files = listing.files.into_iter().map(|info| (info.name, Some(info.size)));
    Ok(files.chain(listing.folders.into_iter().map(|name| (name, None))).collect())
}
