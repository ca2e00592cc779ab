//! Whether someone else's multipart upload to a folder is making progress.

use std::time::{Duration, SystemTime};

use futures_util::{StreamExt, TryStreamExt, stream};
use http::HeaderMap;
use serde::Deserialize;

use super::Uploader;
use crate::client::Call;
use crate::error::Retry;
use crate::reply::{date, read_body};
use crate::stores::encode;
use crate::{Place, Result};

const AT_ONCE: usize = 16;
/// A page has 1,000 uploads or parts, and an upload has at most 10,000 parts.
const MOST_PAGES: usize = 10;
/// MinIO lists uploads for one whole key or for the whole bucket, and not for a prefix. This many are asked for by key.
const MOST_KEYS: usize = 64;

/// The fields of ListMultipartUploads and ListParts that are of use here.
#[derive(Default, Deserialize)]
#[serde(rename_all = "PascalCase", default)]
struct Page {
    is_truncated: bool,
    next_key_marker: String,
    next_upload_id_marker: String,
    next_part_number_marker: String,
    upload: Vec<Item>,
    part: Vec<Item>,
}

#[derive(Default, Deserialize)]
#[serde(rename_all = "PascalCase", default)]
struct Item {
    key: String,
    upload_id: String,
    #[serde(alias = "Initiated")]
    last_modified: String,
}

impl Item {
    fn age(&self, now: SystemTime) -> Option<Duration> {
        let time = humantime::parse_rfc3339(&self.last_modified).ok()?;
        Some(now.duration_since(time).unwrap_or_default())
    }
}

impl Place {
    /// How long ago, by the store's clock, a multipart upload to one of the files `names` in this folder last began or
    /// gained a part. `None` if there is no such upload, or the store does not list them.
    pub async fn since_last_part(&self, names: &[String]) -> Result<Option<Duration>> {
        let Some(uploader) = Uploader::new(self).filter(|uploader| !uploader.has_blocks()) else { return Ok(None) };
        let mut keys: Vec<_> = names.iter().map(|name| self.join(name).path).collect();
        keys.sort();
        let prefixes = match uploader.bucket().lists_uploads_by_prefix() {
            true => vec![uploader.0.path.clone()],
            false if keys.len() <= MOST_KEYS => keys.clone(),
            false => vec![String::new()],
        };
        let ages = stream::iter(prefixes).map(|prefix| uploader.youngest_upload(prefix, &keys)).buffered(AT_ONCE);
        Ok(ages.try_collect::<Vec<_>>().await?.into_iter().flatten().min())
    }
}

impl Uploader {
    /// Of the uploads below `prefix` to one of `keys`, which are sorted.
    async fn youngest_upload(&self, prefix: String, keys: &[String]) -> Result<Option<Duration>> {
        let (mut ages, mut marker) = (Vec::new(), String::new());
        for _ in 0..MOST_PAGES {
            let (page, now) = self.page("", &format!("{marker}prefix={}&uploads=", encode(&prefix))).await?;
            for upload in page.upload.iter().filter(|upload| keys.binary_search(&upload.key).is_ok()) {
                ages.extend(upload.age(now));
                ages.extend(self.youngest_part(upload).await?);
            }
            if !page.is_truncated || page.next_key_marker.is_empty() {
                break;
            }
            let (key, id) = (encode(&page.next_key_marker), encode(&page.next_upload_id_marker));
            marker = format!("key-marker={key}&upload-id-marker={id}&");
        }
        Ok(ages.into_iter().min())
    }

    async fn youngest_part(&self, upload: &Item) -> Result<Option<Duration>> {
        let (mut ages, mut marker) = (Vec::new(), String::new());
        for _ in 0..MOST_PAGES {
            let (page, now) =
                self.page(&upload.key, &format!("{marker}uploadId={}", encode(&upload.upload_id))).await?;
            ages.extend(page.part.iter().filter_map(|part| part.age(now)));
            if !page.is_truncated || page.next_part_number_marker.is_empty() {
                break;
            }
            marker = format!("part-number-marker={}&", encode(&page.next_part_number_marker));
        }
        Ok(ages.into_iter().min())
    }

    /// With the store's time. A page that is refused or makes no sense is empty: readers seldom have this permission.
    async fn page(&self, key: &str, query: &str) -> Result<(Page, SystemTime)> {
        let (client, store, subject) = (&self.0.client, self.bucket(), &self.0.to_string());
        let attempt = || async {
            let request = store.address(key, Some(query), HeaderMap::new(), None).await?;
            let wait = client.settings().stall_timeout;
            let mut reply = client.send(Call { store, subject, request, headers: HeaderMap::new(), wait }).await?;
            let body = read_body(&mut reply, 16 << 20, subject, client).await?;
            Ok((quick_xml::de::from_reader(&body[..]).unwrap_or_default(), date(reply.headers())))
        };
        match self.0.retrying_optional(attempt).await {
            Err(error) if error.retry == Retry::Never => Ok((Page::default(), SystemTime::now())),
            page => page,
        }
    }
}
