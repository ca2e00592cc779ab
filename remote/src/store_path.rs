//! A path in a store, which may turn out to be a folder or a file: listing it, and finding a file's current version.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use futures_util::FutureExt;
use http::HeaderMap;
use http::header::{DATE, ETAG, LAST_MODIFIED, RANGE};

use crate::checksum::{Algorithm, Checksum, Published};
use crate::error::{Error, ErrorKind, Result, Retry};
use crate::layers;
use crate::net::address::origin;
use crate::net::outage::OutageAlarm;
use crate::net::reply::{compression, content_range, date, etag, header, is_html, time_header};
use crate::net::request::headers;
use crate::net::session::Session;
use crate::object::Object;
use crate::resolver::Resolver;
use crate::stores::bucket::{self, Pages};
use crate::stores::call::Call;
use crate::stores::registry::repository::Repository;
use crate::stores::s3::checksums::etag_as_md5;
use crate::stores::store::{Dialect, Store};
use crate::version::{Listing, ObjectInfo, Version};

/// Enough bytes of a file to tell it from a web page.
const PROBE: usize = 256;
/// A file that comes without a length is measured by reading it, up to this size.
const LONGEST_UNMEASURED: usize = 64 << 20;
/// The error codes that mean that the whole bucket is missing, not just a file.
const NO_BUCKET: [&str; 2] = ["NoSuchBucket", "ContainerNotFound"];

/// A path in a store. It displays as a URL without secrets.
#[derive(Clone)]
pub struct StorePath {
    pub(crate) session: Session,
    pub(crate) store: Arc<dyn Store>,
    resolver: Arc<Resolver>,
    /// Percent-decoded, and without a leading slash.
    pub(crate) path: String,
    /// Whether a few server errors mean that a file is not there. See [`StorePath::optional`].
    is_optional: bool,
}

/// A small file, as it is now.
#[derive(Clone, Debug)]
pub struct Document {
    /// Its content, or only the start if it is longer than the limit that was given.
    pub bytes: Vec<u8>,
    /// Its ETag without quotes. Empty if it has none.
    pub etag: String,
    /// The least time that has passed since it was written, by the store's clock.
    pub age: Duration,
}

impl fmt::Display for StorePath {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.store.display(&self.path))
    }
}

impl StorePath {
    pub(crate) fn new(session: Session, store: Arc<dyn Store>, path: String) -> Self {
        Self { session, store, resolver: Arc::default(), path, is_optional: false }
    }

    /// Text that tells this path from all others, and holds no signature. A final slash makes no difference.
    pub fn identity(&self) -> [String; 2] {
        [self.store.identity(self.path.trim_end_matches('/')), self.store.revision().into()]
    }

    /// Text like ` (at https://host)`, to follow a message about this path. Empty if the URL itself names the endpoint.
    pub fn endpoint_note(&self) -> String {
        self.store.endpoint().map(|url| format!(" (at {})", origin(&url))).unwrap_or_default()
    }

    /// Whether the store's files belong to commits, so that each has a hash and a source means one commit.
    pub fn has_commits(&self) -> bool {
        self.store.has_commits()
    }

    /// Whether it is in an OCI registry.
    pub fn is_in_registry(&self) -> bool {
        Repository::of(&*self.store).is_some()
    }

    /// The names of the [listings](crate::UnpackCache::listing) that it takes to list this path's image without
    /// unpacking it again. Empty unless it is in a registry, and has been listed.
    pub fn unpacked_listings(&self) -> Vec<String> {
        Repository::of(&*self.store).map(layers::files::listing_names).unwrap_or_default()
    }

    /// This path at another branch, tag or commit. `None` if its store has none, or none can have this name.
    pub fn at_revision(&self, revision: &str) -> Option<Self> {
        Some(Self { store: self.store.at_revision(revision)?, ..self.clone() })
    }

    /// The variable that forbids requests to this store, such as `HF_HUB_OFFLINE`, if one does.
    pub fn offline_variable(&self) -> Option<&'static str> {
        self.store.offline_variable()
    }

    /// The folder that holds this path, and its name there. `None` if it is empty or ends in a slash.
    pub fn split(&self) -> Option<(Self, &str)> {
        let (folder, name) = self.path.split_at(self.path.rfind('/').map_or(0, |slash| slash + 1));
        (!name.is_empty()).then(|| (Self { path: folder.into(), ..self.clone() }, name))
    }

    /// This path without a final slash.
    pub fn as_file(&self) -> Self {
        Self { path: self.path.trim_end_matches('/').into(), ..self.clone() }
    }

    /// The path `name` in this folder.
    pub fn join(&self, name: &str) -> Self {
        let slash = if self.path.is_empty() || self.path.ends_with('/') { "" } else { "/" };
        Self { path: format!("{}{slash}{name}", self.path), ..self.clone() }
    }

    /// What the `relative` path leads to from this folder. It may start with `../`. `None` if that leaves the store.
    pub fn resolve(&self, mut relative: &str) -> Option<Self> {
        let mut folder = self.clone();
        while let Some(rest) = relative.strip_prefix("../") {
            folder = folder.as_file().split()?.0;
            relative = rest;
        }
        Some(folder.join(relative))
    }

    /// The path that [leads](Self::resolve) from `folder` to this one. `None` if they are in different buckets, or if
    /// no such path could be told from a step up.
    pub fn relative_to(&self, folder: &Self) -> Option<String> {
        if self.store.identity("") != folder.store.identity("") {
            return None;
        }
        let mut above = folder.join("");
        let mut steps_up = String::new();
        loop {
            if let Some(rest) = self.path.strip_prefix(&above.path) {
                let is_plain = rest.split_terminator('/').all(|part| !matches!(part, "" | "." | ".."));
                return is_plain.then(|| steps_up + rest);
            }
            above = above.as_file().split()?.0;
            steps_up += "../";
        }
    }

    /// This path, for asking about files that are seldom there.
    ///
    /// Some gateways answer 500 or 502 for any name that they do not know. So, except in a bucket, a request through
    /// the result fails as [`ErrorKind::Unsupported`] after a few such answers, instead of being retried to the end.
    pub fn optional(&self) -> Self {
        Self { is_optional: self.store.as_bucket().is_none(), ..self.clone() }
    }

    /// This path, with requests that set off `alarm` if they find the store down.
    pub fn with_alarm(&self, alarm: &Arc<OutageAlarm>) -> Self {
        Self { session: self.session.with_alarm(alarm), ..self.clone() }
    }

    /// The version `info` of a file in this folder, ready to be read.
    pub fn object(&self, info: ObjectInfo) -> Object {
        let file = self.join(&info.name);
        Object::new(file.session, file.store, file.resolver, file.path, info)
    }

    /// Lists what is directly in this folder. `None` if the store has no listings, or does not allow them.
    pub async fn list(&self) -> Result<Option<Listing>> {
        let folder = self.join("").path;
        if let Some(repository) = Repository::of(&*self.store) {
            // Unboxed, this future is nested too deeply for the compiler to see that its callers' are `Send`.
            return layers::files::list(&self.session, &self.store, repository, &folder).boxed().await.map(Some);
        }
        match self.store.as_bucket() {
            Some(bucket) => bucket::list(bucket, &self.session, &folder, Pages::All).await,
            None => self.store.list(&self.session, &folder).await,
        }
    }

    /// Lists what is directly in this folder, if it is in a bucket and that takes only one request.
    pub async fn list_if_small(&self) -> Result<Option<Listing>> {
        let Some(bucket) = self.store.as_bucket() else { return Ok(None) };
        none_if_unlistable(bucket::list(bucket, &self.session, &self.join("").path, Pages::OnlyOne).await)
    }

    /// A listing that holds only the file `name` of this folder, or nothing if there is no such file. `None` if the
    /// store cannot give such a listing.
    pub async fn look_up(&self, name: &str) -> Result<Option<Listing>> {
        let Some(bucket) = self.store.as_bucket() else { return Ok(None) };
        none_if_unlistable(bucket::look_up(bucket, &self.session, &self.join("").path, name).await)
    }

    /// The current version of the file `name` in this folder. It fails if the server sends a web page in its place.
    pub async fn stat(&self, name: &str) -> Result<ObjectInfo> {
        let may_be_html = name.ends_with(".html") || name.ends_with(".htm");
        self.stat_with(name, may_be_html).await
    }

    /// The current version of the file `name`, which is known to exist. So if it looks like a web page, that is its
    /// real content, and not a server's error page.
    pub async fn stat_known(&self, name: &str) -> Result<ObjectInfo> {
        self.stat_with(name, true).await
    }

    async fn stat_with(&self, name: &str, may_be_html: bool) -> Result<ObjectInfo> {
        let file = self.join(name);
        let info = match file.split() {
            Some((folder, file_name)) if self.store.lists_hashes() => {
                let files = folder.list().await?.unwrap_or_default().files;
                files.into_iter().find(|info| info.name == file_name).ok_or_else(|| {
                    let message = format!("`{file}` was not found{}", file.endpoint_note());
                    Error::new(ErrorKind::NotFound, message, "check the URL")
                })?
            }
            _ => self.retrying(|| file.probe(may_be_html)).await?,
        };
        Ok(info.named(name.into()))
    }

    /// Reads whichever version of the file `name` is there now, up to about `limit` bytes. `None` if there is none.
    pub async fn read_current(&self, name: &str, limit: usize) -> Result<Option<Document>> {
        let file = self.join(name);
        let subject = &file.to_string();
        let attempt = || async {
            let request = self.store.request(&file.path, None).await?;
            let mut reply = Call::new(&self.session, &*self.store, subject, request).send().await?;
            let age = least_age(reply.headers());
            let etag = etag(reply.headers()).unwrap_or_default().into();
            Ok(Document { bytes: self.session.read_body(&mut reply, limit, subject).await?, etag, age })
        };
        match self.retrying(attempt).await {
            Err(error) if error.kind == ErrorKind::NotFound && !NO_BUCKET.iter().any(|code| error.has_code(code)) => {
                Ok(None)
            }
            other => other.map(Some),
        }
    }

    async fn retrying<T, F: Future<Output = Result<T>>>(&self, attempt: impl Fn() -> F) -> Result<T> {
        if self.is_optional {
            self.session.retrying_optional(attempt).await
        } else {
            self.session.retrying(attempt).await
        }
    }

    /// Learns this file's size and version from a GET of its first bytes. Unlike a HEAD, that works on presigned URLs.
    async fn probe(&self, may_be_html: bool) -> Result<ObjectInfo> {
        let subject = &self.to_string();
        let mut request = self.store.request(&self.path, None).await?;
        if self.store.has_download_links() {
            self.resolver.forget(&request);
            request = self.resolver.locate(&self.session, &*self.store, subject, &request).await?.request;
        }
        let range = headers([(RANGE, Some(format!("bytes=0-{}", PROBE - 1)))]);
        let mut reply =
            Call { headers: range, ..Call::new(&self.session, &*self.store, subject, request) }.send().await?;
        let status = reply.status().as_u16();
        let headers = reply.headers().clone();
        let origin = origin(reply.url());
        let unsupported = |what: &str| {
            let message = format!("{origin} sends `{subject}` {what}");
            Error::new(ErrorKind::Unsupported, message, "serve the file as it is, with a Content-Length")
        };
        let size = match status {
            206 => Some(content_range(&headers).ok_or_else(|| unsupported("with a bad Content-Range"))?.1),
            // An empty file has no range at all.
            416 => Some(0),
            _ => reply.content_length(),
        };
        let enough = if size.is_some() { PROBE } else { LONGEST_UNMEASURED };
        let start = self.session.read_body(&mut reply, enough, subject).await?;
        if status != 416 && is_html(&start) && !may_be_html {
            return Err(Error::html(subject, &origin));
        }
        if compression(&headers).is_some() {
            return Err(unsupported("compressed, though it was asked not to"));
        }
        if size.is_none() && start.len() >= LONGEST_UNMEASURED {
            return Err(unsupported("without saying how long it is"));
        }
        let version = match etag(&headers) {
            Some(tag) => Version::Etag(tag.into()),
            None => {
                let clue = header(&headers, ETAG).or(header(&headers, LAST_MODIFIED));
                Version::unidentified(clue.unwrap_or_default())
            }
        };
        let modified = time_header(&headers, LAST_MODIFIED);
        let info = ObjectInfo::new(String::new(), size.unwrap_or(start.len() as u64), version, modified);
        Ok(ObjectInfo { seen_at: Some(date(&headers)), checksum: self.checksum_in(&headers), ..info })
    }

    /// What the reply to a ranged GET says about the checksum of the whole object.
    fn checksum_in(&self, reply: &HeaderMap) -> Published {
        if self.store.as_bucket().is_some_and(|bucket| bucket.dialect() != Dialect::Azure) {
            return Published::OnRequest;
        }
        // A plain web address may be a presigned one of Azure's or S3's.
        let azure = header(reply, "x-ms-blob-content-md5").and_then(|text| Checksum::from_base64(Algorithm::Md5, text));
        azure.or_else(|| etag_as_md5(reply)).into()
    }
}

/// The least time that has passed since a file was written, by the headers of a reply. Zero if they do not say.
fn least_age(reply: &HeaderMap) -> Duration {
    let (Some(now), Some(written)) = (time_header(reply, DATE), time_header(reply, LAST_MODIFIED)) else {
        return Duration::ZERO;
    };
    // Both times are in whole seconds.
    now.duration_since(written).unwrap_or_default().saturating_sub(Duration::from_secs(1))
}

/// Turns a store's refusal to list into `None`, since reading one file must not depend on listings. Bad credentials and
/// outages stay errors.
fn none_if_unlistable(listed: Result<Option<Listing>>) -> Result<Option<Listing>> {
    match listed {
        Err(error) if error.lacks_permission => Ok(None),
        Err(error) if error.retry == Retry::Never && error.kind != ErrorKind::AccessDenied => Ok(None),
        other => other,
    }
}
