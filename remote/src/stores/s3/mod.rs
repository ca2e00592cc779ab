//! S3, and the stores that are compatible with it.
//!
//! object_store only signs the requests. They are sent in the same way as those of every other store.

mod account;
pub(crate) mod checksums;
mod credentials;
mod encryption;
mod endpoint;
mod express;
mod listing;
mod name;
mod refusals;
mod region;
mod signing;

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use async_trait::async_trait;
use base64::Engine;
use base64::prelude::BASE64_STANDARD as BASE64;
use http::header::SERVER;
use http::{HeaderMap, HeaderName, HeaderValue, Method};
use md5::{Digest, Md5};
use tokio::sync::OnceCell;
use tokio::task::spawn_blocking;
use tokio::time::timeout;
use url::Url;

pub(crate) use self::account::Account;
use self::account::BucketState;
use self::checksums::ChecksumQuery;
use self::encryption::COPY_SOURCE;
use self::express::SessionKeys;
use self::name::{BucketKind, BucketName, ObjectVersion, is_host_label};
use self::refusals::Refused;
use self::signing::sign;
use super::call::{Call, fetch_parsed};
use super::store::{Bucket, Dialect, Page, Prefixes, Store, WhichPage};
use crate::checksum::Checksum;
use crate::error::{Error, ErrorKind, Result};
use crate::net::address::{encode_path, origin};
use crate::net::payload::Payload;
use crate::net::refusal::Refusal;
use crate::net::reply::{date, header};
use crate::net::request::{StoreRequest, headers};
use crate::net::session::Session;
use crate::util::locked;
use crate::version::{ObjectInfo, Version};

/// How much of a reply to CreateSession is read.
const LONGEST_SESSION: usize = 64 << 10;

/// One bucket, or an access point to one.
pub(super) struct S3 {
    /// For the requests that others depend on: those for a directory bucket's keys, and for a bucket's region.
    session: Session,
    account: Arc<Account>,
    name: BucketName,
    state: Arc<BucketState>,
    /// If the URL has a `versionId`, it opens that object alone, as a presigned URL does. The bucket's listings, and
    /// any manifest or shard beside the object, are of the present, and must not be mixed with it.
    only_version: Option<ObjectVersion>,
    /// Whether the last listing came from MinIO.
    is_minio: AtomicBool,
}

impl S3 {
    /// The bucket and the key that `text` names, which is a URL without its `s3://`.
    pub async fn locate(session: &Session, account: &OnceCell<Arc<Account>>, text: &str) -> Result<(Self, String)> {
        let (name, key) = BucketName::split(text)?;
        let only_version = ObjectVersion::parse(key)?;
        let key = only_version.as_ref().map_or(key, |version| &version.key).to_owned();
        let account = Account::get_or_load(account, session.settings()).await?;
        let state = account.bucket_state(&name.text);
        Ok((Self { session: session.clone(), account, name, state, only_version, is_minio: false.into() }, key))
    }

    /// The region that the store or the bucket's name says it is in.
    fn own_region(&self) -> Option<String> {
        match &self.name.kind {
            BucketKind::AccessPoint { region, .. } => Some(region.clone()),
            _ => locked(&self.state.region).clone(),
        }
    }

    /// The region to make requests for.
    async fn region(&self) -> String {
        match self.own_region() {
            Some(region) => region,
            None => self.account.home_region.get().await.into(),
        }
    }

    fn url(&self, region: &str, path: &str) -> Result<Url> {
        self.account.endpoint.url(&self.name, region, self.state.refuses_paths.load(Relaxed), &encode_path(path))
    }

    /// Adds the URL's `versionId`, if it has one, to `request`. It then fails for anything but a read of that object.
    fn add_version(&self, request: &mut StoreRequest, path: &str) -> Result<()> {
        let Some(version) = &self.only_version else { return Ok(()) };
        if path != version.key || !matches!(*request.method(), Method::GET | Method::HEAD) {
            let named = self.display(&version.key);
            let message = format!("cannot use `{}`: `{named}` opens only that object, for reading", self.display(path));
            let hint = "a versionId works only for a source that is one file";
            return Err(Error { lacks_permission: true, ..Error::new(ErrorKind::AccessDenied, message, hint) });
        }
        let rest = request.url.query().map(|query| format!("{query}&")).unwrap_or_default();
        request.url.set_query(Some(&(rest + &version.parameter())));
        Ok(())
    }

    /// Signs `request` with the keys that it needs, unless access is anonymous.
    async fn authorize(&self, mut request: StoreRequest, region: &str, subject: &str) -> Result<StoreRequest> {
        let Some(keys) = self.account.credentials.get(subject).await? else { return Ok(request) };
        if !self.name.is_directory() {
            return sign(request, &keys.secret, "s3", region, subject);
        }
        if request.credentials.contains_key(COPY_SOURCE) {
            return sign(request, &keys.secret, "s3express", region, subject);
        }
        let create = async {
            let mut url = self.url(region, "")?;
            url.set_query(Some("session="));
            // The writes of a session must ask for the same encryption as the session itself.
            let request = StoreRequest { url, credentials: self.account.encryption.managed.clone(), write: None };
            self.create_session(sign(request, &keys.secret, "s3express", region, subject)?, subject).await
        };
        // Requests take turns to ask, so without a deadline each would wait for the failures of all before it.
        let wait = self.session.settings().stall_timeout;
        let silent = |_| Error::silent(subject, &origin(&request.url), wait);
        let session = timeout(wait, self.state.sessions.get(create)).await.map_err(silent)??;
        request.credentials.insert(express::TOKEN_HEADER, session.token.clone());
        sign(request, &session.secret, "s3express", region, subject)
    }

    async fn create_session(&self, request: StoreRequest, subject: &str) -> Result<SessionKeys> {
        let mut reply = Call::new(&self.session, self, subject, request).send().await?;
        let body = self.session.read_body(&mut reply, LONGEST_SESSION, subject).await?;
        SessionKeys::parse(&body, date(reply.headers())).ok_or_else(|| {
            let message = format!("{} sent no session for `{subject}`", origin(reply.url()));
            Error::new(ErrorKind::Unsupported, message, "a name that ends in --x-s3 needs an endpoint of S3 Express")
        })
    }

    /// Asks for the bucket's region with a HEAD of the bucket. The reply names it even if it is a refusal.
    async fn ask_for_region(&self, subject: &str) -> Option<String> {
        let region = self.region().await;
        let head = Some((Method::HEAD, Dialect::S3.payload(Default::default())));
        let request = StoreRequest { write: head, ..StoreRequest::anonymous(self.url(&region, "").ok()?) };
        let request = self.authorize(request, &region, subject).await.ok()?;
        let no_headers = HeaderMap::new();
        let sent = self.session.sender(subject).send(&request, &no_headers);
        let reply = timeout(self.session.settings().stall_timeout, sent).await.ok()?.ok()?;
        header(reply.headers(), "x-amz-bucket-region").filter(|region| is_host_label(region)).map(String::from)
    }
}

#[async_trait]
impl Bucket for S3 {
    fn dialect(&self) -> Dialect {
        Dialect::S3
    }

    async fn page(&self, session: &Session, folder: &str, which: WhichPage<'_>) -> Result<Page> {
        let query = format!("encoding-type=url&list-type=2&{}", which.query(folder, "continuation-token", "max-keys"));
        let address = || self.address("", Some(&query), HeaderMap::new(), None);
        let reply =
            fetch_parsed(session, self, &self.display(folder), address, |body| listing::parse(body, folder)).await?;
        self.is_minio.store(header(&reply.headers, SERVER).is_some_and(|server| server.starts_with("MinIO")), Relaxed);
        Ok(reply.value.dated(&reply.headers))
    }

    async fn checksum(&self, session: &Session, path: &str, info: &ObjectInfo) -> Result<Option<Checksum>> {
        ChecksumQuery { bucket: self, session, path, info }.checksum().await
    }

    async fn part_ends(
        &self,
        session: &Session,
        path: &str,
        info: &ObjectInfo,
        count: u64,
    ) -> Result<Option<Vec<u64>>> {
        ChecksumQuery { bucket: self, session, path, info }.part_ends(count).await
    }

    fn prefixes(&self) -> Prefixes {
        if self.name.is_directory() {
            Prefixes::OnlyFolders
        } else if self.is_minio.load(Relaxed) {
            Prefixes::UploadsOnlyByKey
        } else {
            Prefixes::Any
        }
    }

    fn new_object_headers(&self) -> HeaderMap {
        self.account.encryption.new_object_headers()
    }

    async fn copy_source(&self, path: &str) -> Result<Option<HeaderMap>> {
        let version = self.only_version.as_ref().map(|version| format!("?{}", version.parameter()));
        let source = self.name.copy_source(path) + &version.unwrap_or_default();
        Ok(Some(headers([(HeaderName::from_static(COPY_SOURCE), Some(source))])))
    }

    /// The signature covers `headers` and the SHA-256 of the body, so the store checks the body too.
    async fn address(
        &self,
        path: &str,
        query: Option<&str>,
        headers: HeaderMap,
        write: Option<(Method, Payload)>,
    ) -> Result<StoreRequest> {
        let region = self.region().await;
        let mut request = StoreRequest { url: self.url(&region, path)?, credentials: headers, write };
        request.url.set_query(query);
        self.add_version(&mut request, path)?;
        if self.account.requester_pays {
            request.credentials.insert("x-amz-request-payer", HeaderValue::from_static("requester"));
        }
        if !path.is_empty() {
            self.account.encryption.add_headers(&mut request, !self.name.is_directory());
        }
        if let Some((Method::PUT, payload)) = &request.write
            && self.state.needs_md5.load(Relaxed)
        {
            let bytes = payload.bytes().clone();
            let md5 = spawn_blocking(move || Md5::digest(bytes)).await.expect("hashing does not panic");
            request.credentials.insert("content-md5", BASE64.encode(md5).try_into().expect("base64 is text"));
        }
        self.authorize(request, &region, &self.display(path)).await
    }
}

#[async_trait]
impl Store for S3 {
    fn display(&self, path: &str) -> String {
        match &self.only_version {
            Some(version) if version.key == path => format!("s3://{}/{path}?{}", self.name.text, version.parameter()),
            _ => format!("s3://{}/{path}", self.name.text),
        }
    }

    fn identity(&self, path: &str) -> String {
        let version = self.only_version.as_ref().map(|version| format!("?{}", version.parameter()));
        format!("s3 {} {}/{path}{}", self.account.identity(), self.name.text, version.unwrap_or_default())
    }

    fn endpoint(&self) -> Option<Url> {
        let region = self.own_region().or_else(|| self.account.home_region.if_known().map(String::from))?;
        self.url(&region, "").ok()
    }

    fn as_bucket(&self) -> Option<&dyn Bucket> {
        Some(self)
    }

    async fn request(&self, path: &str, _: Option<&Version>) -> Result<StoreRequest> {
        self.address(path, None, HeaderMap::new(), None).await
    }

    async fn explain(&self, request: &StoreRequest, refusal: &Refusal<'_>) -> Error {
        let named_region = match self.name.kind {
            // Their names hold their zone or their region.
            BucketKind::Directory { .. } | BucketKind::AccessPoint { .. } => None,
            BucketKind::General if refusals::lacks_region(refusal) => self.ask_for_region(refusal.subject).await,
            BucketKind::General => refusal.region.clone().filter(|_| matches!(refusal.status, 301 | 307 | 400)),
        };
        let refused = Refused {
            account: &self.account,
            bucket: &self.name,
            state: &self.state,
            request,
            refusal,
            current_region: &self.region().await,
            named_region: named_region.as_deref(),
        };
        refused.explain().await
    }
}
