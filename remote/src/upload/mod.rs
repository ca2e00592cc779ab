//! Writing to a folder in a bucket: conditional puts, and uploads in parts, some of them copied. Every request is
//! retried, so one whose reply was lost may find its own effect.

mod blocks;
mod multipart;
mod progress;

use std::ops::Range;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use bytes::Bytes;
use http::header::{CACHE_CONTROL, HeaderName, IF_MATCH, IF_NONE_MATCH, RANGE};
use http::{HeaderMap, Method};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use tokio::task::spawn_blocking;

use crate::client::Call;
use crate::error::Retry;
use crate::payload::Payload;
use crate::reply::{Refusal, etag, header, read_body};
use crate::retry::Patience;
use crate::stores::bucket::{Bucket, Dialect};
use crate::stores::{encode, headers};
use crate::{Error, ErrorKind, ObjectInfo, Place, Result, nonce};

/// What a put demands of the object that is there.
#[derive(Clone, Copy, Debug)]
pub enum Condition<'a> {
    /// Nothing.
    None,
    /// That there is none.
    Absent,
    /// That `If-Match` with this very text holds.
    Matches(&'a str),
}

/// How a put ended.
#[derive(Debug)]
pub enum Put {
    /// With this ETag.
    Stored(String),
    /// The condition did not hold.
    Unmet,
    /// The store has no conditions.
    Unsupported,
}

/// A multipart upload. A journal stores this, so its serialised form is fixed.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Upload {
    /// The path below the folder.
    pub name: String,
    /// The store's name for it.
    pub id: String,
    /// Ours, which the finished object carries.
    token: String,
}

/// A part that the store has.
#[derive(Clone, Debug, Deserialize)]
pub struct Part {
    /// From 1.
    #[serde(rename = "PartNumber")]
    pub number: usize,
    /// With its quotes. For most stores, it is the part's MD5.
    #[serde(rename = "ETag")]
    pub etag: String,
}

struct Reply {
    status: u16,
    headers: HeaderMap,
    body: Vec<u8>,
}

/// Writes to one folder.
#[derive(Clone)]
pub struct Uploader(Place);

/// Whether the store says that it does not know what was asked of it.
fn is_unknown_to_store(error: &Error) -> bool {
    matches!(error.refusal, Some((400 | 405 | 501, _)))
        && error.retry == Retry::Never
        && error.kind != ErrorKind::AccessDenied
}

impl Uploader {
    /// `None` unless `folder` is in a store that can be written to.
    pub fn new(folder: &Place) -> Option<Self> {
        folder.store.as_bucket().map(|_| Self(folder.join("")))
    }

    /// The folder.
    pub fn place(&self) -> &Place {
        &self.0
    }

    fn bucket(&self) -> &dyn Bucket {
        self.0.store.as_bucket().expect("`new` has checked it")
    }

    fn dialect(&self) -> Dialect {
        self.bucket().dialect()
    }

    fn has_blocks(&self) -> bool {
        self.dialect() == Dialect::Azure
    }

    /// An object's metadata that tells which upload made it.
    fn token_header(&self) -> HeaderName {
        HeaderName::from_static(match self.dialect() {
            Dialect::S3 => "x-amz-meta-mega-upload",
            Dialect::Google => "x-goog-meta-mega-upload",
            Dialect::Azure => "x-ms-meta-megaupload",
        })
    }

    fn body(&self, method: Method, bytes: impl Into<Bytes>) -> Option<(Method, Payload)> {
        Some((method, Payload::new(bytes.into(), self.dialect())))
    }

    fn demand(&self, condition: Condition<'_>) -> HeaderMap {
        let generation = HeaderName::from_static("x-goog-if-generation-match");
        let (name, value) = match (condition, self.dialect()) {
            (Condition::None, _) => return HeaderMap::new(),
            (Condition::Absent, Dialect::Google) => (generation, "0"),
            (Condition::Matches(text), Dialect::Google) => (generation, text.trim_matches('"')),
            (Condition::Absent, _) => (IF_NONE_MATCH, "*"),
            (Condition::Matches(text), _) => (IF_MATCH, text),
        };
        headers([(name, Some(value.into()))])
    }

    /// `name` is a file's, or `None` for the bucket. `is_slow` is for what the store works on before it answers.
    async fn call(
        &self,
        name: Option<&str>,
        query: &str,
        mut headers: HeaderMap,
        write: Option<(Method, Payload)>,
        is_slow: bool,
    ) -> Result<Reply> {
        // S3's signature covers the body.
        if let Some((Method::PUT, payload)) =
            write.as_ref().filter(|(_, body)| body.len() > 0 && self.dialect() != Dialect::S3)
        {
            headers.insert("content-md5", BASE64_STANDARD.encode(&payload.hash).try_into().expect("base64 is text"));
        }
        let (client, store, file) = (&self.0.client, self.bucket(), self.0.join(name.unwrap_or_default()));
        let (subject, path) = (&file.to_string(), if name.is_some() { &*file.path } else { "" });
        let (stall, longest) = (client.settings().stall_timeout, client.settings().retry_timeout);
        let wait = if is_slow { stall.max(longest / 2) } else { stall };
        let attempt = || async {
            let query = Some(query).filter(|query| !query.is_empty());
            let request = store.address(path, query, headers.clone(), write.clone()).await?;
            let call = Call { store, subject, request: request.clone(), headers: HeaderMap::new(), wait };
            let mut response = client.send(call).await?;
            let is_data = name.is_some() && write.is_none() && query.is_none();
            let body = if is_data { Vec::new() } else { read_body(&mut response, 16 << 20, subject, client).await? };
            // A copy or a completion starts its reply before it knows how it ends.
            let refusal = Refusal::of(&response, &body, subject);
            if let Some(code) = refusal.code.clone().filter(|_| refusal.status == 200) {
                let error = store.explain(&request, &refusal).await;
                let is_passing = ["InternalError", "SlowDown", "ServiceUnavailable"].contains(&&*code);
                let error = if is_passing {
                    Error { kind: ErrorKind::Unreachable, ..error.retry(Retry::Later) }
                } else {
                    error
                };
                return Err(Error { refusal: Some((400, code.into())), ..error });
            }
            Ok(Reply { status: response.status().as_u16(), headers: response.headers().clone(), body })
        };
        let taken = || write.as_ref().map_or(0, |(_, payload)| payload.taken());
        let (mut patience, mut furthest) = (Patience::new(client), 0);
        loop {
            let before = taken();
            let error = match attempt().await {
                // The store's reason is not the user's mistake.
                Err(error) if error.kind == ErrorKind::InvalidArgument && error.refusal.is_some() => {
                    let hint = "the store's code says why; look it up, then push again".into();
                    Error { kind: ErrorKind::Unsupported, hint, ..error }
                }
                Err(error) => error,
                done => return done,
            };
            // On a slow link, one attempt can take longer than all retries may.
            if taken() - before > furthest {
                furthest = taken() - before;
                patience.note_progress();
            }
            patience.wait(error).await?;
        }
    }

    fn parse<T: DeserializeOwned>(&self, name: &str, reply: &Reply) -> Result<T> {
        quick_xml::de::from_reader(&reply.body[..]).map_err(|_| self.senseless(name))
    }

    fn senseless(&self, name: &str) -> Error {
        let message =
            format!("the store's answer about `{}` makes no sense{}", self.0.join(name), self.0.whereabouts());
        Error::new(ErrorKind::Unsupported, message, "check that the endpoint is a store with uploads in parts")
    }

    /// Writes a small file.
    pub async fn put(&self, name: &str, bytes: Vec<u8>, condition: Condition<'_>) -> Result<Put> {
        let (mut sent, is_conditional) = (self.demand(condition), !matches!(condition, Condition::None));
        sent.extend(headers([(
            HeaderName::from_static("x-ms-blob-type"),
            self.has_blocks().then(|| "BlockBlob".into()),
        )]));
        // Google would let caches serve it for an hour.
        sent.extend(headers([(CACHE_CONTROL, (self.dialect() == Dialect::Google).then(|| "no-cache".into()))]));
        let is_unmet =
            |error: &Error| ["NoSuchKey", "BlobNotFound", "BlobAlreadyExists"].iter().any(|code| error.has_code(code));
        match self.call(Some(name), "", sent, self.body(Method::PUT, bytes), false).await {
            Ok(Reply { status: 200..300, headers, .. }) => Ok(Put::Stored(etag(&headers).unwrap_or_default().into())),
            Ok(_) => Ok(Put::Unmet),
            Err(error) if is_conditional && is_unmet(&error) => Ok(Put::Unmet),
            Err(error) if is_conditional && is_unknown_to_store(&error) => Ok(Put::Unsupported),
            Err(error) => Err(error),
        }
    }

    /// Removes a file, if it is there.
    pub async fn delete(&self, name: &str) -> Result<()> {
        self.remove(name, "").await
    }

    /// Asks to remove a file only if it has this ETag. False if the store would not; it may also ignore the condition.
    pub async fn delete_if(&self, name: &str, etag: &str) -> Result<bool> {
        let headers = self.demand(Condition::Matches(&format!("\"{etag}\"")));
        match self.call(Some(name), "", headers, self.body(Method::DELETE, ""), false).await {
            Ok(reply) => Ok(reply.status != 412),
            Err(error) if error.retry == Retry::Never => Ok(false),
            Err(error) => Err(error),
        }
    }

    /// If not, an upload can be completed until its file is next written.
    pub fn can_abort(&self) -> bool {
        !self.has_blocks()
    }

    /// Throws an upload's parts away, if it is there.
    pub async fn abort(&self, name: &str, id: &str) -> Result<()> {
        if self.has_blocks() { Ok(()) } else { self.remove(name, &format!("uploadId={}", encode(id))).await }
    }

    async fn remove(&self, name: &str, query: &str) -> Result<()> {
        match self.call(Some(name), query, HeaderMap::new(), self.body(Method::DELETE, ""), false).await {
            Err(error) if error.kind != ErrorKind::NotFound => Err(error),
            _ => Ok(()),
        }
    }

    /// Starts an upload. If a reply is lost, that leaves another, which only [`Uploader::unfinished`] finds.
    pub async fn begin(&self, name: &str) -> Result<Upload> {
        let token = nonce();
        let id = if self.has_blocks() { token.clone() } else { self.begin_multipart(name, &token).await? };
        Ok(Upload { name: name.into(), id, token })
    }

    /// Sends a part, with its hash for the store to check.
    pub async fn send(&self, upload: &Upload, number: usize, bytes: Bytes) -> Result<Part> {
        let dialect = self.dialect();
        let payload = spawn_blocking(move || Payload::new(bytes, dialect)).await.expect("hashing does not panic");
        let part = match self.has_blocks() {
            true => self.put_block(upload, number, payload, None).await?,
            false => self.put_part(upload, number, payload, None).await?,
        };
        part.ok_or_else(|| self.senseless(&upload.name))
    }

    /// Makes a part of `range` of an object in `folder`, inside the store. The inner error is why the store would not.
    pub async fn copy(
        &self,
        upload: &Upload,
        number: usize,
        (folder, object): (&Uploader, &ObjectInfo),
        range: Range<u64>,
    ) -> Result<Result<Part>> {
        let (from, nothing) = (folder.0.join(&object.name), Payload::new(Bytes::new(), self.dialect()));
        let Some(mut source) =
            folder.bucket().copy_source(&from.path).await?.filter(|_| folder.dialect() == self.dialect())
        else {
            let message = format!("`{from}` cannot be copied from in parts");
            return Ok(Err(Error::new(
                ErrorKind::Unsupported,
                message,
                "use S3 or Azure, and a base in the same store",
            )));
        };
        let names = match self.has_blocks() {
            true => ["x-ms-source-range", "x-ms-source-if-match"],
            false => ["x-amz-copy-source-range", "x-amz-copy-source-if-match"],
        };
        // S3 refuses a range of an object under 5 MB.
        let range = (range != (0..object.size)).then(|| format!("bytes={}-{}", range.start, range.end - 1));
        let [range_name, pin_name] = names.map(HeaderName::from_static);
        source.extend(headers([(range_name, range), (pin_name, object.version.tag().map(|tag| format!("\"{tag}\"")))]));
        let copied = match self.has_blocks() {
            true => self.put_block(upload, number, nothing, Some(source).filter(|_| object.size > 0)).await,
            false => self.put_part(upload, number, nothing, Some(source)).await,
        };
        match copied {
            Ok(part) => {
                Ok(part.ok_or_else(|| Error::changed(&from.to_string(), "the store says that it has another ETag")))
            }
            Err(error) if error.retry == Retry::Never => Ok(Err(error)),
            Err(error) => Err(error),
        }
    }

    /// Puts the object in place. Returns its ETag.
    pub async fn complete(&self, upload: &Upload, parts: &[Part]) -> Result<String> {
        let completed = match self.has_blocks() {
            true => self.commit_blocks(upload, parts).await,
            false => self.complete_multipart(upload, parts).await,
        };
        match completed {
            Err(error) if error.retry == Retry::Never => self.result_of(upload).await?.ok_or(error),
            other => other,
        }
    }

    /// The ETag of the object, if it is the one that `upload` made.
    pub async fn result_of(&self, upload: &Upload) -> Result<Option<String>> {
        // An empty object refuses any range.
        let mut reply =
            self.call(Some(&upload.name), "", headers([(RANGE, Some("bytes=0-0".into()))]), None, false).await;
        if matches!(reply, Ok(Reply { status: 416, .. })) {
            reply = self.call(Some(&upload.name), "", HeaderMap::new(), None, false).await;
        }
        match reply {
            Ok(Reply { headers, .. }) => Ok(etag(&headers)
                .filter(|_| header(&headers, self.token_header()) == Some(&upload.token))
                .map(Into::into)),
            Err(error) if error.kind == ErrorKind::NotFound || error.forbidden => Ok(None),
            Err(error) => Err(error),
        }
    }

    /// The parts that an upload has. `None` if it is gone, or may not be asked about.
    pub async fn parts(&self, upload: &Upload) -> Result<Option<Vec<Part>>> {
        if self.has_blocks() { self.staged_blocks(upload).await } else { self.list_parts(upload).await }
    }

    /// The ids of the uploads under way to the file `name`, as far as the store tells.
    pub async fn unfinished(&self, name: &str) -> Result<Vec<String>> {
        if self.has_blocks() { Ok(Vec::new()) } else { self.list_uploads(name).await }
    }
}
