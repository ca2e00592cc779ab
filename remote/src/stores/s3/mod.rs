//! S3, and the stores that are compatible with it.
//!
//! object_store only signs the requests. They are sent in the same way as those of every other store.

mod account;
pub(crate) mod checksums;
mod credentials;
mod listing;

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use async_trait::async_trait;
use http::header::{AUTHORIZATION, SERVER};
use http::{HeaderMap, HeaderName, HeaderValue, Method};
use object_store::aws::AwsAuthorizer;
use object_store::client::HttpRequestBody;
use tokio::sync::OnceCell;
use url::Url;

pub(crate) use self::account::Account;
use self::checksums::ChecksumQuery;
use super::bucket;
use super::call::fetch_parsed;
use super::store::{Bucket, Dialect, Page, Prefixes, Store, WhichPage};
use crate::checksum::Checksum;
use crate::error::{Error, ErrorKind, Result, Retry};
use crate::net::address::encode_path;
use crate::net::payload::Payload;
use crate::net::refusal::Refusal;
use crate::net::reply::header;
use crate::net::request::{StoreRequest, headers};
use crate::net::session::Session;
use crate::version::{ObjectInfo, Version};

/// One bucket.
pub(super) struct S3 {
    account: Arc<Account>,
    name: String,
    /// Whether the last listing came from MinIO.
    is_minio: AtomicBool,
}

impl S3 {
    /// The bucket and the key that `text` names, which is a URL without its `s3://`.
    pub async fn locate(session: &Session, account: &OnceCell<Arc<Account>>, text: &str) -> Result<(Self, String)> {
        let (name, key) = bucket::split("s3", text)?;
        let account = Account::get_or_load(account, session.settings()).await?;
        Ok((Self { account, name: name.into(), is_minio: false.into() }, key.into()))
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
        if self.is_minio.load(Relaxed) { Prefixes::UploadsOnlyByKey } else { Prefixes::Any }
    }

    async fn copy_source(&self, path: &str) -> Result<Option<HeaderMap>> {
        let source = format!("/{}/{}", self.name, encode_path(path));
        Ok(Some(headers([(HeaderName::from_static("x-amz-copy-source"), Some(source))])))
    }

    /// The signature covers `headers` and the SHA-256 of the body, so the store checks the body too.
    async fn address(
        &self,
        path: &str,
        query: Option<&str>,
        mut headers: HeaderMap,
        write: Option<(Method, Payload)>,
    ) -> Result<StoreRequest> {
        let region = self.account.region(&self.name);
        let mut url: Url = self.account.url(&self.name, &region, &encode_path(path))?;
        url.set_query(query);
        if self.account.requester_pays {
            headers.insert("x-amz-request-payer", HeaderValue::from_static("requester"));
        }
        let Some(keys) = self.account.credentials.get(&self.display(path)).await? else {
            return Ok(StoreRequest { url, credentials: headers, write });
        };
        let unsignable = |cause: String| {
            Error::argument(format!("cannot sign a request for `{}`: {cause}", self.display(path)), "check the URL")
        };
        let (method, hash) = write.as_ref().map(|(method, payload)| (method.clone(), &payload.hash[..])).unzip();
        let request = http::Request::builder()
            .method(method.unwrap_or_default())
            .uri(url.as_str())
            .body(HttpRequestBody::empty());
        let mut request = request.map_err(|error| unsignable(error.to_string()).with_source(error))?;
        *request.headers_mut() = headers;
        let signed = AwsAuthorizer::new(&keys.secret, "s3", &region).try_authorize(&mut request, hash);
        signed.map_err(|error| unsignable(error.to_string()).with_source(error))?;
        Ok(StoreRequest { url, credentials: request.into_parts().0.headers, write })
    }
}

#[async_trait]
impl Store for S3 {
    fn display(&self, path: &str) -> String {
        format!("s3://{}/{path}", self.name)
    }

    fn identity(&self, path: &str) -> String {
        format!("s3 {} {}/{path}", self.account.identity(), self.name)
    }

    fn endpoint(&self) -> Option<Url> {
        self.account.url(&self.name, &self.account.region(&self.name), "").ok()
    }

    fn as_bucket(&self) -> Option<&dyn Bucket> {
        Some(self)
    }

    async fn request(&self, path: &str, _: Option<&Version>) -> Result<StoreRequest> {
        self.address(path, None, HeaderMap::new(), None).await
    }

    async fn explain(&self, request: &StoreRequest, refusal: &Refusal<'_>) -> Error {
        let credentials = &self.account.credentials;
        let who = credentials.describe().await;
        let mut error = refusal.error(&who);
        let signature = header(&request.credentials, AUTHORIZATION).unwrap_or_default();
        if let Some(region) = refusal.region.as_ref().filter(|_| matches!(refusal.status, 301 | 307 | 400)) {
            let is_new = self.account.region(&self.name) != *region;
            // Another request may have learnt the region while this one was under way.
            let was_signed_for_another = !signature.is_empty() && !signature.contains(&format!("/{region}/"));
            if is_new || was_signed_for_another {
                self.account.set_region(&self.name, region);
                return error.with_retry(Retry::Now);
            }
            if refusal.status != 400 {
                error.hint = format!("the bucket is in {region}; use that region's endpoint");
            }
        }
        let subject = refusal.subject;
        let denied = |what: &str, hint: &str| {
            let message = refusal.describe(&format!("cannot use `{subject}`: {what}"), &who);
            Error::new(ErrorKind::AccessDenied, message, hint)
        };
        let is_head = request.write.as_ref().is_some_and(|(method, _)| method == Method::HEAD);
        match refusal.code.as_deref().unwrap_or_default() {
            // The reply to a HEAD has no body and so no code, but the cause may be an expired token.
            "" if is_head && refusal.status == 400 && request.credentials.contains_key("x-amz-security-token") => {
                let renewed = credentials.renew(&request.credentials, subject).await;
                if renewed { error.with_retry(Retry::Now) } else { error }
            }
            "ExpiredToken" | "TokenRefreshRequired" | "InvalidToken" | "InvalidTokenId" => {
                let renewed = credentials.renew(&request.credentials, subject).await;
                let error = denied("the session token has expired or is not valid", "log in again");
                error.with_retry(if renewed { Retry::Now } else { Retry::Never })
            }
            "InvalidAccessKeyId" => denied("the store does not know the access key", "check the key and the endpoint"),
            "SignatureDoesNotMatch" => denied("the secret key is wrong", "check the secret key"),
            "RequestTimeTooSkewed" => denied("this machine's clock is wrong", "set the clock"),
            "SecondLevelDomainForbidden" | "PathStyleDomainForbidden" => {
                denied("the store refuses this addressing style", "set `addressing_style = virtual` in the AWS profile")
            }
            "InvalidObjectState" => denied("it is archived", "restore it first"),
            "AccessDenied" => {
                let hint = format!("{}; if the bucket's readers pay, add --requester-pays", error.hint);
                Error { lacks_permission: true, hint, ..error }
            }
            // The body was damaged on the way, or another write to the key was under way.
            "RequestTimeout"
            | "XAmzContentSHA256Mismatch"
            | "BadDigest"
            | "IncompleteBody"
            | "ConditionalRequestConflict"
            | "OperationAborted" => Error { kind: ErrorKind::Unreachable, ..error.with_retry(Retry::Later) },
            "NoSuchBucket" => refusal.no_bucket(&who, "check the bucket's name, the endpoint and the addressing style"),
            _ => error,
        }
    }
}
