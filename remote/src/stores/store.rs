//! The traits that a store implements: [`Store`] for reading, and [`Bucket`] if it can also be written to.
//!
//! Paths are percent-decoded and have no leading slash. The path of a folder is empty or ends in a slash.

use std::any::Any;
use std::sync::Arc;

use async_trait::async_trait;
use bytes::Bytes;
use http::{HeaderMap, Method};
use md5::Md5;
use reqwest::Response;
use sha2::{Digest, Sha256};
use url::Url;

use crate::checksum::Checksum;
use crate::error::{Error, ErrorKind, Result};
use crate::net::address::encode;
use crate::net::payload::Payload;
use crate::net::refusal::Refusal;
use crate::net::reply::date;
use crate::net::request::StoreRequest;
use crate::net::session::Session;
use crate::net::transport::RequestSender;
use crate::version::{Listing, ObjectInfo, Version};

/// The most files that one folder may hold.
const MAX_LISTED: usize = 200_000;

/// Somewhere to read objects from.
#[async_trait]
pub(crate) trait Store: Any + Send + Sync {
    /// The URL that messages show for `path`. It holds no secret.
    fn display(&self, path: &str) -> String;

    /// The text that cache keys for `path` are made from. It names the endpoint and the path, and has nothing that
    /// changes when a URL is signed again.
    fn identity(&self, path: &str) -> String;

    /// Addresses and signs one attempt to GET the object `path`, in this `version` if one is known.
    async fn request(&self, path: &str, version: Option<&Version>) -> Result<StoreRequest>;

    /// Words the store's refusal of `request` for the user. If the cause can be mended, as an expired token can, this
    /// does so and returns an error that asks for a retry.
    async fn explain(&self, request: &StoreRequest, refusal: &Refusal<'_>) -> Error;

    /// Sends `request`, with `headers` such as `Range` and `If-Match`.
    ///
    /// A store that does not understand those headers translates them, and turns its answer into a reply that has a
    /// range and an ETag.
    async fn exchange(
        &self,
        sender: RequestSender<'_>,
        request: &StoreRequest,
        headers: &HeaderMap,
    ) -> Result<Response> {
        sender.send(request, headers).await
    }

    /// Lists what is directly in `folder`. `None` if the store has no listings. A bucket is listed by [`Bucket::page`]
    /// instead.
    async fn list(&self, _session: &Session, _folder: &str) -> Result<Option<Listing>> {
        Ok(None)
    }

    /// Where requests go, unless the URL itself says so.
    fn endpoint(&self) -> Option<Url> {
        None
    }

    /// The branch, tag or commit that was asked for, in a store that has them.
    fn revision(&self) -> &str {
        ""
    }

    /// This store at another branch, tag or commit, if it has them and one can have this name.
    fn at_revision(&self, _revision: &str) -> Option<Arc<dyn Store>> {
        None
    }

    /// Whether [`request`](Self::request) gives the hub's kind of link, which should be followed only once for a file.
    fn has_download_links(&self) -> bool {
        false
    }

    /// The variable that forbids requests to this store alone, if one does.
    fn offline_variable(&self) -> Option<&'static str> {
        None
    }

    /// Whether its files belong to commits, of which any can be asked for.
    fn has_commits(&self) -> bool {
        false
    }

    /// Whether a file's version is a hash, which only a listing tells.
    fn lists_hashes(&self) -> bool {
        self.has_commits()
    }

    /// This store as a bucket, if it is one.
    fn as_bucket(&self) -> Option<&dyn Bucket> {
        None
    }
}

/// A store that has paged listings and can be written to: S3, Google Cloud Storage or Azure.
#[async_trait]
pub(crate) trait Bucket: Store {
    fn dialect(&self) -> Dialect;

    /// Fetches one page of the listing of `folder`.
    async fn page(&self, session: &Session, folder: &str, which: WhichPage<'_>) -> Result<Page>;

    /// Addresses one attempt at any request about the object `path`, or about the bucket itself if that is empty.
    async fn address(
        &self,
        path: &str,
        query: Option<&str>,
        headers: HeaderMap,
        write: Option<(Method, Payload)>,
    ) -> Result<StoreRequest>;

    /// The headers that name the object `path` as the source of a copy. `None` if the store cannot copy parts.
    async fn copy_source(&self, path: &str) -> Result<Option<HeaderMap>>;

    /// Asks for the checksum of the version `info` of the object `path`. `None` if it has none, or the store refuses.
    async fn checksum(&self, _session: &Session, _path: &str, _info: &ObjectInfo) -> Result<Option<Checksum>> {
        Ok(None)
    }

    /// Asks where each of the `count` parts of the version `info` of `path` ends. `None` if the store does not say.
    async fn part_ends(
        &self,
        _session: &Session,
        _path: &str,
        _info: &ObjectInfo,
        _count: u64,
    ) -> Result<Option<Vec<u64>>> {
        Ok(None)
    }

    /// Which prefixes the store can list, as far as its replies have shown.
    fn prefixes(&self) -> Prefixes {
        Prefixes::Any
    }

    /// The headers that say how a new object is encrypted, and who may read it. `address` adds them where they belong.
    fn new_object_headers(&self) -> HeaderMap {
        HeaderMap::new()
    }
}

/// Which prefixes a bucket takes in its listings of objects and of multipart uploads.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Prefixes {
    Any,
    /// Any for objects, but for uploads only a whole key or none. MinIO is like this.
    UploadsOnlyByKey,
    /// Only those that end in a slash, and its listings are in no order. S3's directory buckets are like this.
    OnlyFolders,
}

/// Whose API a bucket speaks.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Dialect {
    S3,
    Google,
    Azure,
}

impl Dialect {
    /// `bytes` as the body of a request, with the hash by which such a store checks it. Hashing a large one takes long.
    pub fn payload(self, bytes: Bytes) -> Payload {
        let hash = match self {
            Self::S3 => Sha256::digest(&bytes).to_vec(),
            Self::Google | Self::Azure => Md5::digest(&bytes).to_vec(),
        };
        Payload::new(bytes, hash)
    }
}

/// One page of the listing of a folder in a bucket.
pub(crate) struct Page {
    pub files: Vec<ObjectInfo>,
    pub folders: Vec<String>,
    /// The token that leads to the next page, if there is one.
    pub next: Option<String>,
}

impl Page {
    /// Notes the store's clock in each file, from the headers of the `reply` that this page came in.
    pub fn dated(mut self, reply: &HeaderMap) -> Self {
        let now = Some(date(reply));
        for file in &mut self.files {
            file.seen_at = now;
        }
        self
    }
}

/// Which page of a listing is wanted.
#[derive(Clone, Copy)]
pub(crate) enum WhichPage<'a> {
    First,
    /// The one that this token leads to.
    Next(&'a str),
    /// A page that holds only the first name with this prefix.
    OneName(&'a str),
}

impl WhichPage<'_> {
    /// The query that asks for this page of `folder`, given a store's parameters for the token and the page's size.
    pub fn query(self, folder: &str, token_parameter: &str, size_parameter: &str) -> String {
        let rest = match self {
            Self::First => String::new(),
            Self::Next(token) => format!("&{token_parameter}={}", encode(token)),
            Self::OneName(prefix) => format!("{}&{size_parameter}=1", encode(prefix)),
        };
        format!("delimiter=%2F&prefix={}{rest}", encode(folder))
    }
}

/// Fails if the listing of the folder `subject` has grown too long.
pub(super) fn check_listing_length(length: usize, subject: &str) -> Result<()> {
    if length > MAX_LISTED {
        let message = format!("`{subject}` holds more than {MAX_LISTED} entries");
        return Err(Error::new(ErrorKind::Unsupported, message, "name the index file"));
    }
    Ok(())
}
