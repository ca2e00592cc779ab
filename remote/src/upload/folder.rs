//! Sending any request about a folder in a bucket, with the retries that writes need.

use std::sync::Arc;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use bytes::Bytes;
use http::{HeaderMap, HeaderName, Method};
use serde::de::DeserializeOwned;

use super::pacer::WritePacer;
use crate::error::{Error, ErrorKind, Result, Retry};
use crate::net::payload::Payload;
use crate::net::refusal::Refusal;
use crate::store_path::StorePath;
use crate::stores::call::Call;
use crate::stores::store::{Bucket, Dialect};

/// How much of a reply's body is read.
pub(super) const LONGEST_REPLY: usize = 16 << 20;
/// The error codes, in the body of a reply that began as a success, that are worth a retry.
const TRANSIENT_CODES: [&str; 3] = ["InternalError", "SlowDown", "ServiceUnavailable"];

/// A request about a file in the folder, or about its bucket. The default is a GET of the bucket.
#[derive(Default)]
pub(super) struct BucketRequest<'a> {
    /// The file's path below the folder. `None` for the bucket itself.
    pub name: Option<&'a str>,
    pub query: &'a str,
    pub headers: HeaderMap,
    /// The method and the body, unless it is a GET.
    pub write: Option<(Method, Payload)>,
    /// Whether the store has work to do before it answers, as for a copy or a completion.
    pub is_slow: bool,
    /// Whether its connection must not be used again. MinIO hangs up without notice after it has refused a write
    /// without reading the body, which would cost the next request a retry.
    pub ends_connection: bool,
}

impl<'a> BucketRequest<'a> {
    /// A GET of the file `name` with this `query`.
    pub fn new(name: &'a str, query: &'a str) -> Self {
        Self { name: Some(name), query, ..Self::default() }
    }
}

/// A reply that is a success, a 412 or a 416.
pub(super) struct Reply {
    pub status: u16,
    pub headers: HeaderMap,
    /// Empty if it would be the object's own data.
    body: Vec<u8>,
}

/// A folder that is known to be in a bucket.
#[derive(Clone)]
pub(super) struct BucketFolder {
    path: StorePath,
    pacer: Arc<WritePacer>,
}

impl BucketFolder {
    /// `None` unless `folder` is in a bucket.
    pub fn new(folder: &StorePath) -> Option<Self> {
        folder.store.as_bucket().map(|_| Self { path: folder.join(""), pacer: Arc::default() })
    }

    pub fn path(&self) -> &StorePath {
        &self.path
    }

    pub fn bucket(&self) -> &dyn Bucket {
        self.path.store.as_bucket().expect("`new` has checked it")
    }

    pub fn dialect(&self) -> Dialect {
        self.bucket().dialect()
    }

    /// Whether uploads are made of Azure's blocks, as opposed to S3's parts.
    pub fn uses_blocks(&self) -> bool {
        self.dialect() == Dialect::Azure
    }

    /// The header of the metadata that says which upload made an object.
    pub fn token_header(&self) -> HeaderName {
        HeaderName::from_static(match self.dialect() {
            Dialect::S3 => "x-amz-meta-mega-upload",
            Dialect::Google => "x-goog-meta-mega-upload",
            Dialect::Azure => "x-ms-meta-megaupload",
        })
    }

    /// The value of [`BucketRequest::write`] for a small body.
    pub fn write(&self, method: Method, body: impl Into<Bytes>) -> Option<(Method, Payload)> {
        Some((method, self.dialect().payload(body.into())))
    }

    /// Sends `request`, with retries.
    pub async fn send(&self, mut request: BucketRequest<'_>) -> Result<Reply> {
        // S3 needs no such header, since its signature covers the body.
        if let Some((Method::PUT, payload)) = &request.write
            && payload.len() > 0
            && self.dialect() != Dialect::S3
        {
            let md5 = BASE64_STANDARD.encode(&payload.hash).try_into().expect("base64 is text");
            request.headers.insert("content-md5", md5);
        }
        let bytes_sent = || request.write.as_ref().map_or(0, |(_, payload)| payload.sent());
        let mut backoff = self.path.session.backoff();
        let mut furthest = 0;
        loop {
            let sent_before = bytes_sent();
            let error = match self.paced_attempt(&request).await {
                Ok(reply) => return Ok(reply),
                // The user did not write this request, so its rejection is not the user's mistake.
                Err(error) if error.kind == ErrorKind::InvalidArgument && error.refusal.is_some() => {
                    let hint = "the store's code says why; look it up, then push again".into();
                    Error { kind: ErrorKind::Unsupported, hint, ..error }
                }
                Err(error) => error,
            };
            // On a slow link one attempt can outlast the whole retry timeout, so getting further counts as progress.
            let sent = bytes_sent() - sent_before;
            if sent > furthest {
                furthest = sent;
                backoff.note_progress();
            }
            backoff.wait(error).await?;
        }
    }

    /// One attempt. If it writes or deletes a whole file, it first waits until the store will take that.
    async fn paced_attempt(&self, request: &BucketRequest<'_>) -> Result<Reply> {
        let Some(name) = request.name.filter(|_| request.write.is_some() && request.query.is_empty()) else {
            return self.attempt(request).await;
        };
        self.pacer.wait(name).await;
        let result = self.attempt(request).await;
        match &result {
            Ok(Reply { status: 200..300, .. }) => self.pacer.note_write(name),
            Err(Error { refusal: Some((429, _)), .. }) => self.pacer.note_refusal(name),
            _ => {}
        }
        result
    }

    async fn attempt(&self, request: &BucketRequest<'_>) -> Result<Reply> {
        let session = &self.path.session;
        let bucket = self.bucket();
        let file = self.path.join(request.name.unwrap_or_default());
        let subject = &file.to_string();
        let path = if request.name.is_some() { &*file.path } else { "" };
        let query = Some(request.query).filter(|query| !query.is_empty());
        let signed = bucket.address(path, query, request.headers.clone(), request.write.clone()).await?;
        let mut call = Call::new(session, bucket, subject, signed.clone());
        if request.ends_connection {
            call.headers.insert(http::header::CONNECTION, http::HeaderValue::from_static("close"));
        }
        if request.is_slow {
            call.wait = call.wait.max(session.settings().retry_timeout / 2);
        }
        let mut response = call.send().await?;
        let is_objects_data = request.name.is_some() && request.write.is_none() && query.is_none();
        let body =
            if is_objects_data { Vec::new() } else { session.read_body(&mut response, LONGEST_REPLY, subject).await? };

        // The reply to a copy or a completion starts as a 200 before the store knows how it ends.
        let refusal = Refusal::parse(&response, &body, subject);
        if refusal.status == 200
            && let Some(code) = &refusal.code
        {
            let mut error = bucket.explain(&signed, &refusal).await;
            if TRANSIENT_CODES.contains(&code.as_str()) {
                error = Error { kind: ErrorKind::Unreachable, ..error.with_retry(Retry::Later) };
            }
            return Err(Error { refusal: Some((400, code.as_str().into())), ..error });
        }
        Ok(Reply { status: response.status().as_u16(), headers: response.headers().clone(), body })
    }

    /// Parses the XML body of a `reply` about the file `name`.
    pub fn parse<T: DeserializeOwned>(&self, name: &str, reply: &Reply) -> Result<T> {
        quick_xml::de::from_reader(&reply.body[..]).map_err(|error| self.bad_reply(name).with_source(error))
    }

    /// The error for a reply about the file `name` that lacks what it should have.
    pub fn bad_reply(&self, name: &str) -> Error {
        let message =
            format!("the store's answer about `{}` makes no sense{}", self.path.join(name), self.path.endpoint_note());
        Error::new(ErrorKind::Unsupported, message, "check that the endpoint is a store with uploads in parts")
    }
}
