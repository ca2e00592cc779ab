//! What differs between stores: addresses, credentials, listings and the meaning of a refusal.

pub(crate) mod azure;
pub(crate) mod bucket;
pub(crate) mod google;
pub(crate) mod hub;
pub(crate) mod links;
pub(crate) mod mount;
pub(crate) mod s3;
mod tokens;
mod web;
mod webhdfs;

use std::sync::Arc;

use async_trait::async_trait;
use http::{HeaderMap, HeaderName, HeaderValue, Method};
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use reqwest::Response;
use url::Url;

use crate::payload::Payload;
use crate::reply::Refusal;
use crate::secrets::find_signed_query;
use crate::transport::Wire;
use crate::{Client, Error, ErrorKind, Listing, Result, Version};

/// The most files in one folder.
const MAX_LISTED: usize = 200_000;

/// An address and the credentials for it.
#[derive(Clone)]
pub(crate) struct Request {
    pub url: Url,
    /// With any headers that a signature covers.
    pub credentials: HeaderMap,
    /// `None` for a GET.
    pub write: Option<(Method, Payload)>,
}

impl Request {
    pub fn anonymous(url: Url) -> Self {
        Self { url, credentials: HeaderMap::new(), write: None }
    }
}

/// Paths are decoded and have no leading slash; a folder's is empty or ends in a slash.
#[async_trait]
pub(crate) trait Store: Send + Sync {
    /// The URL that messages show for `path`.
    fn display(&self, path: &str) -> String;

    /// What cache keys are made from: endpoint and path, with nothing that changes when a URL is signed again.
    fn identity(&self, path: &str) -> String;

    /// Where requests go, unless the URL says so itself.
    fn endpoint(&self) -> Option<Url> {
        None
    }

    /// The branch, tag or commit that was asked for, in a store that has them.
    fn revision(&self) -> &str {
        ""
    }

    /// Whether its files are those of a commit, whose hashes only a listing tells.
    fn has_commits(&self) -> bool {
        false
    }

    /// This, if it is a store that can be written to.
    fn as_bucket(&self) -> Option<&dyn bucket::Bucket> {
        None
    }

    /// Addresses one attempt to GET the object.
    async fn request(&self, path: &str, version: Option<&Version>) -> Result<Request>;

    /// Sends `request`. A store that speaks otherwise turns `headers` into its own words, and its answer into a reply
    /// with a range and an ETag.
    async fn exchange(&self, wire: Wire<'_>, request: &Request, headers: &HeaderMap) -> Result<Response> {
        wire.send(request, headers).await
    }

    /// What is directly in `folder`, or `None` if the store has no listings.
    async fn list(&self, client: &Client, folder: &str) -> Result<Option<Listing>> {
        let Some(bucket) = self.as_bucket() else { return Ok(None) };
        bucket::list(bucket, client, folder, true).await
    }

    /// Words a refusal of `request`. Where the store can mend the cause, it does, and the error asks for a retry.
    async fn explain(&self, request: &Request, refusal: &Refusal<'_>) -> Error;
}

/// The store and the path that `url` names.
pub(crate) async fn locate(client: &Client, url: &str) -> Result<(Arc<dyn Store>, String)> {
    let url = &links::resolve_page(url)?.unwrap_or_else(|| url.into());
    let (scheme, rest) = url.split_once("://").unwrap_or_default();
    let scheme = scheme.to_ascii_lowercase();
    // Only a web address has a query. Elsewhere it would become part of the key, which messages show.
    if !["http", "https"].contains(&&*scheme) && find_signed_query(rest).is_some() {
        let message = format!("the {scheme}:// URL has a signature or a token in it");
        return Err(Error::argument(message, "leave out the `?` and what follows, or give the signed https:// URL"));
    }
    let (store, path) = match scheme.as_str() {
        "s3" | "s3a" | "s3n" => shared(s3::S3::locate(client, rest).await?),
        "gs" | "gcs" => shared(google::Google::locate(client, rest).await?),
        "az" => shared(azure::Container::locate(client, rest).await?),
        "webhdfs" => shared(webhdfs::Cluster::locate(client, false, rest)?),
        "swebhdfs" => shared(webhdfs::Cluster::locate(client, true, rest)?),
        "http" | "https" => shared(web::Site::locate(url)?),
        "hf" => shared(hub::Repository::locate(client, rest)?),
        _ => {
            let hint = "use a path or an s3://, gs://, az://, http(s)://, hf:// or webhdfs:// URL";
            return Err(Error::new(ErrorKind::Unsupported, format!("`{scheme}://` sources are not supported"), hint));
        }
    };
    // URL libraries fold these away, and would ask for another object.
    if path.split('/').any(|part| part == "." || part == "..") {
        let message = format!("`{}` has `.` or `..` in its path", store.display(&path));
        return Err(Error::argument(message, "spell the path out"));
    }
    Ok((store, path))
}

fn shared((store, path): (impl Store + 'static, String)) -> (Arc<dyn Store>, String) {
    (Arc::new(store), path)
}

/// What RFC 3986 does not call unreserved. SigV4 wants exactly these escaped.
const RESERVED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'.').remove(b'_').remove(b'~');

pub(crate) fn encode(text: &str) -> String {
    utf8_percent_encode(text, RESERVED).to_string()
}

fn encode_path(path: &str) -> String {
    encode(path).replace("%2F", "/")
}

/// Those of `pairs` that have a value.
pub(crate) fn headers<const N: usize>(pairs: [(HeaderName, Option<String>); N]) -> HeaderMap {
    pairs.into_iter().filter_map(|(name, value)| Some((name, HeaderValue::try_from(value?).ok()?))).collect()
}

/// `base`, with `path` (already encoded) added to its path.
fn below(base: &Url, path: &str) -> Url {
    let mut url = base.clone();
    url.set_path(&format!("{}/{path}", base.path().trim_end_matches('/')));
    url
}

/// Parses the endpoint given by `setting`. The text is not repeated in errors, since it may hold a password.
fn parse_endpoint(text: &str, setting: &str) -> Result<Url> {
    let is_plain = |url: &Url| url.username().is_empty() && url.password().is_none() && url.query().is_none();
    Url::parse(text.trim()).ok().filter(|url| ["http", "https"].contains(&url.scheme()) && is_plain(url)).ok_or_else(
        || {
            Error::argument(
                format!("{setting} is not a plain http:// or https:// URL"),
                "write it like https://host:9000",
            )
        },
    )
}

fn check_listing_length(length: usize, subject: &str) -> Result<()> {
    let message = format!("`{subject}` holds more than {MAX_LISTED} entries");
    if length > MAX_LISTED { Err(Error::new(ErrorKind::Unsupported, message, "name the index file")) } else { Ok(()) }
}

/// An environment variable, unless it is blank.
pub(crate) fn variable(name: &str) -> Option<String> {
    std::env::var(name).ok().map(|value| value.trim().to_owned()).filter(|value| !value.is_empty())
}
