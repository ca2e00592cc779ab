//! Finding out whether someone else's multipart upload to a folder is making progress.

use std::time::{Duration, SystemTime};

use futures_util::{StreamExt, TryStreamExt, stream};
use http::HeaderMap;
use serde::Deserialize;

use super::folder::{BucketFolder, LONGEST_REPLY};
use super::multipart::uploads_marker;
use crate::error::{Result, Retry};
use crate::net::address::encode;
use crate::net::reply::date;
use crate::store_path::StorePath;
use crate::stores::call::Call;
use crate::stores::store::Prefixes;

/// How many listings are asked for at once.
const AT_ONCE: usize = 16;
/// The most pages of one listing. A page has 1,000 uploads or parts, and an upload has at most 10,000 parts.
const MOST_PAGES: usize = 10;
/// MinIO lists the uploads of one whole key or of the whole bucket, but not of a prefix. Up to this many keys are asked
/// about one by one.
const MOST_KEYS: usize = 64;

/// The fields that are needed here of a reply to ListMultipartUploads or ListParts.
#[derive(Default, Deserialize)]
#[serde(rename_all = "PascalCase", default)]
struct UploadsPage {
    is_truncated: bool,
    next_key_marker: String,
    next_upload_id_marker: String,
    next_part_number_marker: String,
    upload: Vec<UploadOrPart>,
    part: Vec<UploadOrPart>,
}

#[derive(Default, Deserialize)]
#[serde(rename_all = "PascalCase", default)]
struct UploadOrPart {
    key: String,
    upload_id: String,
    #[serde(alias = "Initiated")]
    last_modified: String,
}

impl UploadOrPart {
    fn age(&self, now: SystemTime) -> Option<Duration> {
        let time = humantime::parse_rfc3339(&self.last_modified).ok()?;
        Some(now.duration_since(time).unwrap_or_default())
    }
}

impl StorePath {
    /// How long ago, by the store's clock, a multipart upload to one of the files `names` in this folder last began or
    /// gained a part. `None` if there is no such upload, or the store does not list them.
    pub async fn since_last_part(&self, names: &[String]) -> Result<Option<Duration>> {
        let Some(folder) = BucketFolder::new(self).filter(|folder| !folder.uses_blocks()) else { return Ok(None) };
        let mut keys: Vec<_> = names.iter().map(|name| self.join(name).path).collect();
        keys.sort();
        let prefixes = if folder.bucket().prefixes() != Prefixes::UploadsOnlyByKey {
            vec![folder.path().path.clone()]
        } else if keys.len() <= MOST_KEYS {
            keys.clone()
        } else {
            vec![String::new()]
        };
        let ages = stream::iter(prefixes).map(|prefix| since_last_activity(&folder, prefix, &keys)).buffered(AT_ONCE);
        Ok(ages.try_collect::<Vec<_>>().await?.into_iter().flatten().min())
    }
}

/// How long ago an upload below `prefix` to one of the sorted `keys` last began or gained a part.
async fn since_last_activity(folder: &BucketFolder, prefix: String, keys: &[String]) -> Result<Option<Duration>> {
    let mut ages = Vec::new();
    let mut marker = String::new();
    for _ in 0..MOST_PAGES {
        let (page, now) = fetch_page(folder, "", &format!("{marker}prefix={}&uploads=", encode(&prefix))).await?;
        for upload in page.upload.iter().filter(|upload| keys.binary_search(&upload.key).is_ok()) {
            ages.push(upload.age(now));
            ages.push(age_of_newest_part(folder, upload).await?);
        }
        if !page.is_truncated || page.next_key_marker.is_empty() {
            break;
        }
        marker = uploads_marker(&page.next_key_marker, &page.next_upload_id_marker);
    }
    Ok(ages.into_iter().flatten().min())
}

async fn age_of_newest_part(folder: &BucketFolder, upload: &UploadOrPart) -> Result<Option<Duration>> {
    let mut ages = Vec::new();
    let mut marker = String::new();
    for _ in 0..MOST_PAGES {
        let query = format!("{marker}uploadId={}", encode(&upload.upload_id));
        let (page, now) = fetch_page(folder, &upload.key, &query).await?;
        ages.extend(page.part.iter().filter_map(|part| part.age(now)));
        if !page.is_truncated || page.next_part_number_marker.is_empty() {
            break;
        }
        marker = format!("part-number-marker={}&", encode(&page.next_part_number_marker));
    }
    Ok(ages.into_iter().min())
}

/// Fetches one page of uploads or parts, and the store's time. A page that is refused or cannot be parsed counts as
/// empty, since readers seldom have this permission.
async fn fetch_page(folder: &BucketFolder, key: &str, query: &str) -> Result<(UploadsPage, SystemTime)> {
    let session = &folder.path().session;
    let subject = &folder.path().to_string();
    let attempt = || async {
        // This runs beside the reads of headers, so it counts towards the limit on concurrency as they do.
        let _slot = session.link().slot_for(0).await;
        let request = folder.bucket().address(key, Some(query), HeaderMap::new(), None).await?;
        let mut reply = Call::new(session, folder.bucket(), subject, request).send().await?;
        let body = session.read_body(&mut reply, LONGEST_REPLY, subject).await?;
        Ok((quick_xml::de::from_reader(&body[..]).unwrap_or_default(), date(reply.headers())))
    };
    match session.retrying_optional(attempt).await {
        Err(error) if error.retry == Retry::Never => Ok((UploadsPage::default(), SystemTime::now())),
        page => page,
    }
}
