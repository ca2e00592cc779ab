//! [`Uploader`], which writes to one folder in the same way for all three kinds of bucket.

use std::ops::Range;

use bytes::Bytes;
use http::header::{CACHE_CONTROL, HeaderName, IF_MATCH, IF_NONE_MATCH, RANGE};
use http::{HeaderMap, HeaderValue, Method};
use sha2::{Digest, Sha256};
use tokio::task::spawn_blocking;

use super::folder::{BucketFolder, BucketRequest, Reply};
use super::types::{Condition, Part, Put, Upload};
use super::{blocks, multipart};
use crate::error::{Error, ErrorKind, Result, Retry};
use crate::net::address::encode;
use crate::net::reply::{etag, header};
use crate::net::request::headers;
use crate::store_path::StorePath;
use crate::stores::store::Dialect;
use crate::util::nonce;
use crate::version::ObjectInfo;

/// The error codes with which some stores, instead of a 412, say that a condition did not hold.
const UNMET_CODES: [&str; 3] = ["NoSuchKey", "BlobNotFound", "BlobAlreadyExists"];

/// Writes to one folder in a bucket.
#[derive(Clone)]
pub struct Uploader {
    folder: BucketFolder,
}

impl Uploader {
    /// An uploader for `folder`. `None` unless that is in a store that can be written to.
    pub fn new(folder: &StorePath) -> Option<Self> {
        BucketFolder::new(folder).map(|folder| Self { folder })
    }

    /// The folder that it writes to.
    pub fn place(&self) -> &StorePath {
        self.folder.path()
    }

    /// Writes the small file `name` in one request, if `condition` holds.
    pub async fn put(&self, name: &str, bytes: Vec<u8>, condition: Condition<'_>) -> Result<Put> {
        let mut headers = condition_headers(condition, self.folder.dialect());
        match self.folder.dialect() {
            Dialect::S3 => {}
            // Google would otherwise let caches serve the file for an hour.
            Dialect::Google => _ = headers.insert(CACHE_CONTROL, HeaderValue::from_static("no-cache")),
            Dialect::Azure => _ = headers.insert("x-ms-blob-type", HeaderValue::from_static("BlockBlob")),
        }
        let write = self.folder.write(Method::PUT, bytes);
        let is_conditional = !matches!(condition, Condition::None);
        // Each push has one such put refused on purpose, to see whether the store obeys conditions.
        let ends_connection = matches!(condition, Condition::Absent);
        match self.folder.send(BucketRequest { headers, write, ends_connection, ..BucketRequest::new(name, "") }).await
        {
            Ok(Reply { status: 200..300, headers, .. }) => Ok(Put::Stored(etag(&headers).unwrap_or_default().into())),
            Ok(_) => Ok(Put::Unmet),
            Err(error) if is_conditional && UNMET_CODES.iter().any(|code| error.has_code(code)) => Ok(Put::Unmet),
            Err(error) if is_conditional && is_unknown_to_store(&error) => Ok(Put::Unsupported),
            Err(error) => Err(error),
        }
    }

    /// Removes the file `name`, if it is there.
    pub async fn delete(&self, name: &str) -> Result<()> {
        self.delete_if_present(name, "").await
    }

    /// Asks the store to remove the file `name` only if it has this ETag. Returns false if the store would not. Some
    /// stores ignore the condition.
    pub async fn delete_if(&self, name: &str, etag: &str) -> Result<bool> {
        let headers = condition_headers(Condition::Matches(&format!("\"{etag}\"")), self.folder.dialect());
        let write = self.folder.write(Method::DELETE, "");
        match self.folder.send(BucketRequest { headers, write, ..BucketRequest::new(name, "") }).await {
            Ok(reply) => Ok(reply.status != 412),
            Err(error) if error.retry == Retry::Never => Ok(false),
            Err(error) => Err(error),
        }
    }

    async fn delete_if_present(&self, name: &str, query: &str) -> Result<()> {
        let write = self.folder.write(Method::DELETE, "");
        match self.folder.send(BucketRequest { write, ..BucketRequest::new(name, query) }).await {
            Err(error) if error.kind != ErrorKind::NotFound => Err(error),
            _ => Ok(()),
        }
    }

    /// Whether [`Uploader::abort`] has any effect. If not, an upload can be completed until its file is next written.
    pub fn can_abort(&self) -> bool {
        !self.folder.uses_blocks()
    }

    /// Throws away the parts of the upload `id` to the file `name`, if there is such an upload.
    pub async fn abort(&self, name: &str, id: &str) -> Result<()> {
        if !self.can_abort() {
            return Ok(());
        }
        self.delete_if_present(name, &format!("uploadId={}", encode(id))).await
    }

    /// Starts an upload in parts to the file `name`. If a reply is lost, the retry leaves a second upload behind, which
    /// only [`Uploader::unfinished`] finds.
    pub async fn begin(&self, name: &str) -> Result<Upload> {
        let token = nonce();
        let (id, block_id_length) = if self.folder.uses_blocks() {
            (token.clone(), blocks::foreign_id_length(&self.folder, name).await?)
        } else {
            (multipart::begin(&self.folder, name, &token).await?, None)
        };
        Ok(Upload { name: name.into(), id, protection: self.protection(&token), token, block_id_length })
    }

    /// The value of [`Upload::protection`] for an upload with this `token` that begins now. The token salts the hash,
    /// so that journals do not show which objects share a key.
    fn protection(&self, token: &str) -> String {
        let headers = self.folder.bucket().new_object_headers();
        if headers.is_empty() {
            return String::new();
        }
        let mut hash = Sha256::new_with_prefix(token);
        for (name, value) in &headers {
            hash.update([name.as_ref(), b":".as_slice(), value.as_bytes(), b"\n"].concat());
        }
        hex::encode(hash.finalize())
    }

    /// Sends the part `number` of `upload`, with its hash for the store to check.
    pub async fn send(&self, upload: &Upload, number: usize, bytes: Bytes) -> Result<Part> {
        let dialect = self.folder.dialect();
        let payload = spawn_blocking(move || dialect.payload(bytes)).await.expect("hashing does not panic");
        let part = if self.folder.uses_blocks() {
            blocks::put(&self.folder, upload, number, payload, None).await?
        } else {
            multipart::put(&self.folder, upload, number, payload, None).await?
        };
        part.ok_or_else(|| self.folder.bad_reply(&upload.name))
    }

    /// Has the store make the part `number` of `upload` by copying `range` of `object`, which is in the folder of
    /// `source`.
    ///
    /// The inner error says why the store would not copy, in which case the part can still be sent. The outer one is a
    /// failure to reach the store.
    pub async fn copy(
        &self,
        upload: &Upload,
        number: usize,
        (source, object): (&Uploader, &ObjectInfo),
        range: Range<u64>,
    ) -> Result<Result<Part>> {
        let dialect = self.folder.dialect();
        let from = source.folder.path().join(&object.name);
        let source_headers = source.folder.bucket().copy_source(&from.path).await?;
        let Some(mut source_headers) = source_headers.filter(|_| source.folder.dialect() == dialect) else {
            let message = format!("`{from}` cannot be copied from in parts");
            let hint = "use S3 or Azure, and a base in the same store";
            return Ok(Err(Error::new(ErrorKind::Unsupported, message, hint)));
        };
        let (range_header, version_header) = if self.folder.uses_blocks() {
            ("x-ms-source-range", "x-ms-source-if-match")
        } else {
            ("x-amz-copy-source-range", "x-amz-copy-source-if-match")
        };
        // A whole object is copied without a range, since S3 refuses any range of an object under 5 MB.
        let range = (range != (0..object.size)).then(|| format!("bytes={}-{}", range.start, range.end - 1));
        source_headers.extend(headers([
            (HeaderName::from_static(range_header), range),
            (HeaderName::from_static(version_header), object.version.tag().map(|tag| format!("\"{tag}\""))),
        ]));
        let no_body = dialect.payload(Bytes::new());
        let copied = if self.folder.uses_blocks() {
            // An empty object needs no block, and so no copy.
            blocks::put(&self.folder, upload, number, no_body, (object.size > 0).then_some(source_headers)).await
        } else {
            multipart::put(&self.folder, upload, number, no_body, Some(source_headers)).await
        };
        match copied {
            Ok(Some(part)) => Ok(Ok(part)),
            Ok(None) => Ok(Err(Error::changed(&from.to_string(), "the store says that it has another ETag"))),
            Err(error) if error.retry == Retry::Never => Ok(Err(error)),
            Err(error) => Err(error),
        }
    }

    /// Joins `parts` into the object, which then replaces any earlier one. Returns its ETag.
    pub async fn complete(&self, upload: &Upload, parts: &[Part]) -> Result<String> {
        let completed = if self.folder.uses_blocks() {
            blocks::commit(&self.folder, upload, parts).await
        } else {
            multipart::complete(&self.folder, upload, parts).await
        };
        match completed {
            // An earlier attempt, whose reply was lost, may have completed it.
            Err(error) if error.retry == Retry::Never => self.result_of(upload).await?.ok_or(error),
            other => other,
        }
    }

    /// The ETag of the object that is there now, if it is the one that `upload` made.
    pub async fn result_of(&self, upload: &Upload) -> Result<Option<String>> {
        let whole = || BucketRequest::new(&upload.name, "");
        let first_byte = headers([(RANGE, Some("bytes=0-0".into()))]);
        let mut reply = self.folder.send(BucketRequest { headers: first_byte, ..whole() }).await;
        // An empty object has no first byte.
        if matches!(reply, Ok(Reply { status: 416, .. })) {
            reply = self.folder.send(whole()).await;
        }
        match reply {
            Ok(Reply { headers, .. }) if header(&headers, self.folder.token_header()) == Some(&upload.token) => {
                Ok(etag(&headers).map(String::from))
            }
            Ok(_) => Ok(None),
            Err(error) if error.kind == ErrorKind::NotFound || error.lacks_permission => Ok(None),
            Err(error) => Err(error),
        }
    }

    /// The parts of `upload` that the store has. `None` if it cannot be resumed: it is gone, the store will not say, or
    /// it was begun with another encryption or ACL than is asked for now.
    pub async fn parts(&self, upload: &Upload) -> Result<Option<Vec<Part>>> {
        if upload.protection != self.protection(&upload.token) {
            Ok(None)
        } else if self.folder.uses_blocks() {
            blocks::list_staged(&self.folder, upload).await
        } else {
            multipart::list_parts(&self.folder, upload).await
        }
    }

    /// The ids of the unfinished uploads to the file `name`, as far as the store says.
    pub async fn unfinished(&self, name: &str) -> Result<Vec<String>> {
        if self.folder.uses_blocks() { Ok(Vec::new()) } else { multipart::list_uploads(&self.folder, name).await }
    }
}

/// The headers that put `condition` to a store of this `dialect`.
fn condition_headers(condition: Condition<'_>, dialect: Dialect) -> HeaderMap {
    let generation = HeaderName::from_static("x-goog-if-generation-match");
    let (name, value) = match (condition, dialect) {
        (Condition::None, _) => return HeaderMap::new(),
        (Condition::Absent, Dialect::Google) => (generation, "0"),
        (Condition::Matches(text), Dialect::Google) => (generation, text.trim_matches('"')),
        (Condition::Absent, _) => (IF_NONE_MATCH, "*"),
        (Condition::Matches(text), _) => (IF_MATCH, text),
    };
    headers([(name, Some(value.into()))])
}

/// Whether the store has refused a request because it does not understand it.
fn is_unknown_to_store(error: &Error) -> bool {
    matches!(error.refusal, Some((400 | 405 | 501, _)))
        && error.retry == Retry::Never
        && error.kind != ErrorKind::AccessDenied
}
