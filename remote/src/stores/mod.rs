//! What differs between stores: addresses, credentials, listings and the meaning of an error code.
//!
//! Retries, redirects, concurrency and the checks on each reply are the same for all stores, and are not done here.
//!
//! # Adding a store
//!
//! 1. Write a module beside this one, with a type that implements [`Store`]. It needs four methods: `display`,
//!    `identity`, `request` and `explain`. `web.rs` is the smallest example.
//!    - If the store has listings, implement `list` too.
//!    - If it does not speak HTTP ranges and ETags, translate in `exchange`, as `webhdfs.rs` does.
//!    - If it is a bucket that can be written to, implement [`Bucket`](store::Bucket) as well, as `google.rs` does.
//!      If its uploads are not S3's, add a [`Dialect`](store::Dialect), and search for each use of that type.
//! 2. Add its scheme to [`SCHEMES`], and to the `match` and the hint in [`locate`]. If it has credentials that are slow
//!    to find, keep them in [`Accounts`].
//! 3. If its URLs name a host, tell the Python package: `SCHEMES_WITH_HOSTS` in `_core/urls.py` strips their secrets,
//!    and `_may_follow` in `_engines/adapters.py` keeps its tokens from hosts that an adapter's config names.
//! 4. Name it in the help (`src/cli/args.rs`, and `src/ops/push/destination.rs` if it can be written to) and the
//!    manual.

mod azure;
pub(crate) mod browser_urls;
pub(crate) mod bucket;
pub(crate) mod call;
mod google;
pub(crate) mod hub;
pub(crate) mod mount;
mod platform;
mod quote;
pub(crate) mod registry;
pub(crate) mod s3;
pub(crate) mod store;
mod tokens;
mod web;
mod webhdfs;

use std::sync::Arc;

use tokio::sync::OnceCell;

use self::registry::repository::{Registries, Repository};
use self::store::Store;
use crate::error::{Error, ErrorKind, Result};
use crate::net::session::Session;
use crate::secrets::find_signed_query;

/// The endpoint and credentials of each cloud. Each is loaded when its first URL is located, and then shared.
#[derive(Default)]
pub(crate) struct Accounts {
    pub s3: OnceCell<Arc<s3::Account>>,
    google: OnceCell<Arc<google::Account>>,
    azure: OnceCell<Arc<azure::Account>>,
    /// What is known of the hub's commits. Its login is quick to find, and may be renewed, so that is not kept.
    hub: Arc<hub::Listings>,
    registries: Arc<Registries>,
}

/// The schemes of all stores.
pub const SCHEMES: [&str; 12] =
    ["s3", "s3a", "s3n", "gs", "gcs", "az", "hf", "oci", "http", "https", "webhdfs", "swebhdfs"];

/// The store that `url` names, and the path in it. This sends no request.
pub(crate) async fn locate(session: &Session, accounts: &Accounts, url: &str) -> Result<(Arc<dyn Store>, String)> {
    let settings = session.settings();
    let url = &browser_urls::resolve_page(url)?.unwrap_or_else(|| url.into());
    let (scheme, rest) = url.split_once("://").unwrap_or_default();
    let scheme = scheme.to_ascii_lowercase();
    // Only a web address has a query. Elsewhere it would become part of the object's key, which messages show.
    if !["http", "https"].contains(&&*scheme) && find_signed_query(rest).is_some() {
        let message = format!("the {scheme}:// URL has a signature or a token in it");
        return Err(Error::argument(message, "leave out the `?` and what follows, or give the signed https:// URL"));
    }
    let (store, path) = match scheme.as_str() {
        "s3" | "s3a" | "s3n" => shared(s3::S3::locate(session, &accounts.s3, rest).await?),
        "gs" | "gcs" => shared(google::Google::locate(settings, &accounts.google, rest).await?),
        "az" => shared(azure::Container::locate(settings, &accounts.azure, rest).await?),
        "webhdfs" => shared(webhdfs::Cluster::locate(settings, false, rest)?),
        "swebhdfs" => shared(webhdfs::Cluster::locate(settings, true, rest)?),
        "http" | "https" => shared(web::Site::locate(url)?),
        "hf" => shared(hub::Repository::locate(settings, &accounts.hub, rest)?),
        "oci" => shared(Repository::locate(session, &accounts.registries, rest)?),
        _ => {
            let hint = "use a path or an s3://, gs://, az://, http(s)://, hf://, oci:// or webhdfs:// URL";
            return Err(Error::new(ErrorKind::Unsupported, format!("`{scheme}://` URLs are not supported"), hint));
        }
    };
    // URL libraries resolve these segments, and would ask for another object.
    if path.split('/').any(|part| part == "." || part == "..") {
        let message = format!("`{}` has `.` or `..` in its path", store.display(&path));
        return Err(Error::argument(message, "spell the path out"));
    }
    Ok((store, path))
}

fn shared((store, path): (impl Store + 'static, String)) -> (Arc<dyn Store>, String) {
    (Arc::new(store), path)
}
