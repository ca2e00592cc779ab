//! A path in a store, which may turn out to be a folder or a file.

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::time::Duration;

use http::header::{DATE, ETAG, LAST_MODIFIED, RANGE};
use http::{HeaderMap, HeaderValue};

use crate::client::Call;
use crate::error::Retry;
use crate::reply::{compression, content_range, date, etag, header, origin, read_body};
use crate::stores::bucket::Dialect;
use crate::stores::s3::checksums::etag_as_md5;
use crate::stores::{Store, bucket};
use crate::{
    Algorithm, Checksum, Client, Error, ErrorKind, Object, ObjectInfo, OutageAlarm, Published, Result, Version,
    is_html, nonce,
};

/// Enough of a file to tell it from a web page.
const PROBE: usize = 256;
/// A file that comes without a length is measured by reading it, up to this size.
const LONGEST_UNMEASURED: usize = 64 << 20;

const NO_BUCKET: [&str; 2] = ["NoSuchBucket", "ContainerNotFound"];

/// A path in a store. It displays as a URL without secrets.
#[derive(Clone)]
pub struct Place {
    pub(crate) client: Client,
    pub(crate) store: Arc<dyn Store>,
    /// Decoded, with no leading slash.
    pub(crate) path: String,
    pub(crate) is_tentative: bool,
}

/// What is directly in a folder.
#[derive(Debug, Default)]
pub struct Listing {
    /// The files, each with its version.
    pub files: Vec<ObjectInfo>,
    /// The names of the folders, without slashes.
    pub folders: Vec<String>,
}

/// A small file as it is now.
#[derive(Clone, Debug)]
pub struct Document {
    /// Its start, if it is past the limit that was given.
    pub bytes: Vec<u8>,
    /// Without quotes. Empty if it has none.
    pub etag: String,
    /// How long ago it was written at the least, by the store's clock.
    pub age: Duration,
}

impl fmt::Display for Place {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.store.display(&self.path))
    }
}

impl Place {
    /// Text that tells this place from all others, and holds no signature. A final slash makes no difference.
    pub fn identity(&self) -> [String; 2] {
        [self.store.identity(self.path.trim_end_matches('/')), self.store.revision().into()]
    }

    /// Words that name the endpoint, to follow a message about this place. Empty where the URL names it.
    pub fn whereabouts(&self) -> String {
        self.store.endpoint().map(|url| format!(" (at {})", origin(&url))).unwrap_or_default()
    }

    /// Whether every file has a hash, and a source means one commit.
    pub fn has_commits(&self) -> bool {
        self.store.has_commits()
    }

    /// The folder that holds this place, and its name there. `None` if it is spelled as a folder.
    pub fn split(&self) -> Option<(Self, &str)> {
        let (folder, name) = self.path.split_at(self.path.rfind('/').map_or(0, |slash| slash + 1));
        (!name.is_empty()).then(|| (Self { path: folder.into(), ..self.clone() }, name))
    }

    /// The same place, spelled without a final slash.
    pub fn as_file(&self) -> Self {
        Self { path: self.path.trim_end_matches('/').into(), ..self.clone() }
    }

    /// The same place, for files that are seldom there. Some gateways answer 500 or 502 for any name that they do not
    /// know, so after a few of those the question fails as `Unsupported`.
    pub fn tentative(&self) -> Self {
        Self { is_tentative: self.store.as_bucket().is_none(), ..self.clone() }
    }

    /// The same place, whose requests tell `alarm` of an outage.
    pub fn with_alarm(&self, alarm: &Arc<OutageAlarm>) -> Self {
        let mut place = self.clone();
        place.client.alarm = Some(alarm.clone());
        place
    }

    async fn retrying<T, F: Future<Output = Result<T>>>(&self, attempt: impl Fn() -> F) -> Result<T> {
        if self.is_tentative { self.retrying_optional(attempt).await } else { self.client.retrying(attempt).await }
    }

    /// Retries a request that a server may not know. After a few answers of 500 or 502, it fails as `Unsupported`.
    pub(crate) async fn retrying_optional<T, F: Future<Output = Result<T>>>(
        &self,
        attempt: impl Fn() -> F,
    ) -> Result<T> {
        let failures = AtomicU32::new(0);
        let judge = |error: Error| match error.refusal {
            Some((500 | 502, _)) if failures.fetch_add(1, Relaxed) >= 4 => {
                Error { kind: ErrorKind::Unsupported, ..error.retry(Retry::Never) }
            }
            _ => error,
        };
        self.client.retrying(|| async { attempt().await.map_err(judge) }).await
    }

    /// The place `name` in this folder.
    pub fn join(&self, name: &str) -> Self {
        let slash = if self.path.is_empty() || self.path.ends_with('/') { "" } else { "/" };
        Self { path: format!("{}{slash}{name}", self.path), ..self.clone() }
    }

    /// A version of a file in this folder, ready to read.
    pub fn object(&self, info: ObjectInfo) -> Object {
        Object::new(self.join(&info.name), info)
    }

    /// What is directly in this folder, or `None` if the store has no listings.
    pub async fn list(&self) -> Result<Option<Listing>> {
        self.store.list(&self.client, &self.join("").path).await
    }

    /// The same, but also `None` where that would take more than one request.
    pub async fn list_if_small(&self) -> Result<Option<Listing>> {
        let Some(bucket) = self.store.as_bucket() else { return Ok(None) };
        unless_unlistable(bucket::list(bucket, &self.client, &self.join("").path, false).await)
    }

    /// A listing of the file `name` alone, where the store has such.
    pub async fn look_up(&self, name: &str) -> Result<Option<Listing>> {
        let Some(bucket) = self.store.as_bucket() else { return Ok(None) };
        unless_unlistable(bucket::look_up(bucket, &self.client, &self.join("").path, name).await)
    }

    /// The current version of the file `name` in this folder.
    pub async fn stat(&self, name: &str) -> Result<ObjectInfo> {
        self.stat_with(name, name.ends_with(".html") || name.ends_with(".htm")).await
    }

    /// The same for a file that is known to exist, so that what looks like a web page is no server's stand-in for it.
    pub async fn stat_known(&self, name: &str) -> Result<ObjectInfo> {
        self.stat_with(name, true).await
    }

    async fn stat_with(&self, name: &str, may_be_html: bool) -> Result<ObjectInfo> {
        let file = self.join(name);
        let found = match file.split().filter(|_| self.store.has_commits()) {
            Some((folder, last)) => {
                let listed = folder.list().await?.unwrap_or_default().files.into_iter().find(|info| info.name == last);
                let message = format!("`{file}` was not found{}", file.whereabouts());
                let missing = || Error::new(ErrorKind::NotFound, message, "check the URL");
                listed.ok_or_else(missing)
            }
            None => self.retrying(|| file.probe(may_be_html)).await,
        };
        found.map(|info| info.named(name.into()))
    }

    /// Reads whichever version of the file `name` is there, up to about `limit` bytes.
    pub async fn read_current(&self, name: &str, limit: usize) -> Result<Option<Document>> {
        let file = self.join(name);
        let (client, store, subject) = (&self.client, &*self.store, &file.to_string());
        let attempt = || async {
            let (request, wait) = (store.request(&file.path, None).await?, client.settings().stall_timeout);
            let mut reply = client.send(Call { store, subject, request, headers: HeaderMap::new(), wait }).await?;
            let time = |name| httpdate::parse_http_date(header(reply.headers(), name)?).ok();
            let age = time(DATE).zip(time(LAST_MODIFIED)).and_then(|(now, then)| now.duration_since(then).ok());
            // Both times are in whole seconds.
            let age = age.unwrap_or_default().saturating_sub(Duration::from_secs(1));
            let etag = etag(reply.headers()).unwrap_or_default().into();
            Ok(Document { bytes: read_body(&mut reply, limit, subject, client).await?, etag, age })
        };
        match self.retrying(attempt).await {
            Err(error) if error.kind == ErrorKind::NotFound && !NO_BUCKET.iter().any(|code| error.has_code(code)) => {
                Ok(None)
            }
            other => other.map(Some),
        }
    }

    /// Learns size and version from a ranged GET, which works where HEAD is forbidden, as on presigned URLs.
    async fn probe(&self, may_be_html: bool) -> Result<ObjectInfo> {
        let (client, store, subject) = (&self.client, &*self.store, &self.to_string());
        let request = store.request(&self.path, None).await?;
        let headers = HeaderMap::from_iter(HeaderValue::try_from(format!("bytes=0-{}", PROBE - 1)).map(|v| (RANGE, v)));
        let wait = client.settings().stall_timeout;
        let mut reply = client.send(Call { store, subject, request, headers, wait }).await?;
        let (status, headers, origin) = (reply.status().as_u16(), reply.headers().clone(), origin(reply.url()));
        let unsupported = |what: &str| {
            let message = format!("{origin} sends `{subject}` {what}");
            Error::new(ErrorKind::Unsupported, message, "serve the file as it is, with a Content-Length")
        };
        let size = match status {
            206 => Some(content_range(&headers).ok_or_else(|| unsupported("with a bad Content-Range"))?.1),
            416 => Some(0),
            _ => reply.content_length(),
        };
        let start = read_body(&mut reply, size.map_or(LONGEST_UNMEASURED, |_| PROBE), subject, client).await?;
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
            None => Version::unpinned(header(&headers, ETAG).or(header(&headers, LAST_MODIFIED)).unwrap_or_default()),
        };
        let modified = header(&headers, LAST_MODIFIED).and_then(|text| httpdate::parse_http_date(text).ok());
        let info = ObjectInfo::new(String::new(), size.unwrap_or(start.len() as u64), version, modified);
        Ok(ObjectInfo { seen_at: Some(date(&headers)), checksum: self.checksum_in(&headers), ..info })
    }

    /// What a reply with a range says of the whole object's checksum. A web address may be a presigned one.
    fn checksum_in(&self, reply: &HeaderMap) -> Published {
        if self.store.as_bucket().is_some_and(|bucket| bucket.dialect() != Dialect::Azure) {
            return Published::OnRequest;
        }
        let azure = header(reply, "x-ms-blob-content-md5").and_then(|text| Checksum::from_base64(Algorithm::Md5, text));
        azure.or_else(|| etag_as_md5(reply)).into()
    }
}

/// Reading one file must not depend on a store's having listings.
fn unless_unlistable(listed: Result<Option<Listing>>) -> Result<Option<Listing>> {
    match listed {
        Err(error) if error.forbidden || error.retry == Retry::Never && error.kind != ErrorKind::AccessDenied => {
            Ok(None)
        }
        other => other,
    }
}

impl Version {
    /// The ETag, or what stands for it, without quotes.
    pub fn tag(&self) -> Option<&str> {
        if let Self::Etag(tag) | Self::ListedEtag(tag) = self { Some(tag) } else { None }
    }

    pub(crate) fn unpinned(clue: &str) -> Self {
        Self::Unpinned { clue: clue.into(), nonce: nonce() }
    }
}
