//! Multipart uploads, as S3 and Google's XML API have them.

use http::{HeaderMap, Method};
use quick_xml::escape::escape;
use serde::Deserialize;

use super::folder::{BucketFolder, BucketRequest};
use super::types::{Part, Upload};
use crate::error::{Result, Retry};
use crate::net::address::encode;
use crate::net::payload::Payload;
use crate::net::reply::{etag, header, strong_tag};
use crate::net::request::headers;
use crate::stores::store::{Dialect, Prefixes};

/// The most pages in a list of parts or uploads. An upload has at most 10,000 parts, and a page usually holds 1,000.
const MOST_PAGES: usize = 1000;

/// The fields that are needed here, of all the kinds of reply. Those that a reply lacks are empty.
#[derive(Default, Deserialize)]
#[serde(rename_all = "PascalCase", default)]
struct ReplyBody {
    upload_id: String,
    key: String,
    e_tag: String,
    is_truncated: bool,
    next_key_marker: String,
    next_upload_id_marker: String,
    next_part_number_marker: String,
    part: Vec<Part>,
    upload: Vec<ReplyBody>,
}

/// Starts an upload to the file `name`, whose object is to carry `token`. Returns the store's id for it.
pub(super) async fn begin(folder: &BucketFolder, name: &str, token: &str) -> Result<String> {
    let request = BucketRequest {
        headers: headers([(folder.token_header(), Some(token.into()))]),
        write: folder.write(Method::POST, ""),
        ..BucketRequest::new(name, "uploads=")
    };
    let reply = folder.send(request).await?;
    let id = folder.parse::<ReplyBody>(name, &reply)?.upload_id;
    if id.is_empty() { Err(folder.bad_reply(name)) } else { Ok(id) }
}

/// Sends `payload` as a part, or has the store copy what the headers in `source` name. `None` if the source has
/// changed.
pub(super) async fn put(
    folder: &BucketFolder,
    upload: &Upload,
    number: usize,
    payload: Payload,
    source: Option<HeaderMap>,
) -> Result<Option<Part>> {
    let name = &upload.name;
    let is_copy = source.is_some();
    let query = format!("partNumber={number}&uploadId={}", encode(&upload.id));
    let request = BucketRequest {
        headers: source.unwrap_or_default(),
        write: Some((Method::PUT, payload)),
        is_slow: is_copy,
        ..BucketRequest::new(name, &query)
    };
    let reply = folder.send(request).await?;
    if reply.status == 412 {
        return Ok(None);
    }
    // A copy's ETag must come from the body. A store that does not know a copy's headers takes it for an empty part,
    // and answers with an ETag in the head and no body.
    let tag = if is_copy {
        strong_tag(&folder.parse::<ReplyBody>(name, &reply)?.e_tag).map(String::from)
    } else {
        etag(&reply.headers).map(String::from)
    };
    let tag = tag.ok_or_else(|| folder.bad_reply(name))?;
    Ok(Some(Part { number, etag: format!("\"{tag}\"") }))
}

/// Makes the object from `parts`, and returns its ETag.
pub(super) async fn complete(folder: &BucketFolder, upload: &Upload, parts: &[Part]) -> Result<String> {
    let to_xml = |part: &Part| {
        format!("<Part><PartNumber>{}</PartNumber><ETag>{}</ETag></Part>", part.number, escape(&part.etag))
    };
    let list: String = parts.iter().map(to_xml).collect();
    let query = format!("uploadId={}", encode(&upload.id));
    let request = BucketRequest {
        write: folder.write(Method::POST, format!("<CompleteMultipartUpload>{list}</CompleteMultipartUpload>")),
        is_slow: true,
        ..BucketRequest::new(&upload.name, &query)
    };
    let reply = folder.send(request).await?;
    let body = folder.parse::<ReplyBody>(&upload.name, &reply)?;
    let tag = match folder.dialect() {
        Dialect::Google => header(&reply.headers, "x-goog-generation"),
        _ => strong_tag(&body.e_tag),
    };
    // After this error, the caller asks the object itself for its ETag.
    tag.map(String::from).ok_or_else(|| folder.bad_reply(&upload.name))
}

/// The parts of `upload` that the store has. `None` if the upload is gone, or the store will not say.
pub(super) async fn list_parts(folder: &BucketFolder, upload: &Upload) -> Result<Option<Vec<Part>>> {
    let mut parts = Vec::new();
    let mut marker = String::new();
    for _ in 0..MOST_PAGES {
        let query = format!("{marker}uploadId={}", encode(&upload.id));
        let page: ReplyBody = match folder.send(BucketRequest::new(&upload.name, &query)).await {
            Err(error) if error.retry == Retry::Never => return Ok(None),
            reply => folder.parse(&upload.name, &reply?)?,
        };
        parts.extend(page.part);
        if !page.is_truncated {
            break;
        }
        marker = format!("part-number-marker={}&", encode(&page.next_part_number_marker));
    }
    Ok(Some(parts))
}

/// The ids of the unfinished uploads to the file `name`. It is empty if the store will not say.
pub(super) async fn list_uploads(folder: &BucketFolder, name: &str) -> Result<Vec<String>> {
    let key = folder.path().join(name).path;
    // MinIO takes no prefix but a whole key, and a directory bucket none but a folder.
    let prefix = match folder.bucket().prefixes() {
        Prefixes::OnlyFolders => &key[..key.rfind('/').map_or(0, |slash| slash + 1)],
        Prefixes::Any | Prefixes::UploadsOnlyByKey => &key,
    };
    let mut ids = Vec::new();
    let mut marker = String::new();
    for _ in 0..MOST_PAGES {
        let query = format!("{marker}prefix={}&uploads=", encode(prefix));
        let reply = match folder.send(BucketRequest { query: &query, ..BucketRequest::default() }).await {
            Err(error) if error.retry == Retry::Never => break,
            reply => reply?,
        };
        let page: ReplyBody = folder.parse(name, &reply).unwrap_or_default();
        ids.extend(page.upload.into_iter().filter(|upload| upload.key == key).map(|upload| upload.upload_id));
        if !page.is_truncated || page.next_key_marker.is_empty() {
            break;
        }
        marker = uploads_marker(&page.next_key_marker, &page.next_upload_id_marker);
    }
    Ok(ids)
}

/// The start of the query for the next page of uploads. A directory bucket gives no `upload_id`, and takes none.
pub(super) fn uploads_marker(key: &str, upload_id: &str) -> String {
    let mut marker = format!("key-marker={}&", encode(key));
    if !upload_id.is_empty() {
        marker += &format!("upload-id-marker={}&", encode(upload_id));
    }
    marker
}
