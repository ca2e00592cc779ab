//! S3's checksums. Listings leave them out, and so do replies with a range, so they take a HEAD or a whole GET.

use futures_util::{StreamExt, TryStreamExt, stream};
use http::header::{CONTENT_LENGTH, IF_MATCH};
use http::{HeaderMap, HeaderName, Method};

use super::S3;
use crate::client::Call;
use crate::error::Retry;
use crate::payload::Payload;
use crate::reply::{etag, header};
use crate::stores::bucket::{Bucket, Dialect};
use crate::stores::headers;
use crate::{Algorithm, Assumption, Checksum, Error, ErrorKind, ObjectInfo, Place, Result};

/// CRCs come first, since they can be computed block by block, in any order.
const HEADERS: [(&str, Algorithm); 5] = [
    ("x-amz-checksum-crc64nvme", Algorithm::Crc64Nvme),
    ("x-amz-checksum-crc32c", Algorithm::Crc32c),
    ("x-amz-checksum-crc32", Algorithm::Crc32),
    ("x-amz-checksum-sha256", Algorithm::Sha256),
    ("x-amz-checksum-sha1", Algorithm::Sha1),
];
/// S3's own limit.
const MOST_PARTS: u64 = 10_000;
const PARTS_AT_ONCE: usize = 16;

/// The header that asks for a checksum. It must be signed.
pub(crate) fn checksum_mode() -> HeaderMap {
    headers([(HeaderName::from_static("x-amz-checksum-mode"), Some("ENABLED".into()))])
}

/// The checksum in a reply, and the number of its parts if it is a composite.
fn parse(reply: &HeaderMap) -> Option<(Checksum, Option<u64>)> {
    let (text, algorithm) = HEADERS.iter().find_map(|(name, algorithm)| Some((header(reply, *name)?, *algorithm)))?;
    let (value, parts) = match text.split_once('-') {
        Some((value, count)) => (value, Some(count.parse().ok()?)),
        None if header(reply, "x-amz-checksum-type") == Some("COMPOSITE") => (text, Some(part_count(etag(reply)?)?)),
        None => (text, None),
    };
    Some((Checksum::from_base64(algorithm, value)?, parts))
}

/// The ETag of a multipart upload ends in the number of its parts.
fn part_count(etag: &str) -> Option<u64> {
    etag.rsplit_once('-')?.1.parse().ok()
}

/// The ETag of an object that was uploaded in one part is its MD5, unless KMS or the customer's key encrypts it.
/// Other servers make up ETags of the same length, so a reply that lacks S3's request id is not taken at its word.
pub(crate) fn etag_as_md5(reply: &HeaderMap) -> Option<Checksum> {
    let has_kms = header(reply, "x-amz-server-side-encryption").is_some_and(|kind| kind != "AES256");
    let has_customer_key = reply.contains_key("x-amz-server-side-encryption-customer-algorithm");
    if has_kms || has_customer_key || !reply.contains_key("x-amz-request-id") {
        return None;
    }
    let checksum = Checksum::from_hex(Algorithm::Md5, etag(reply)?)?;
    Some(Checksum { assumption: Some(Assumption::EtagIsMd5), ..checksum })
}

/// The checksum in the reply to a GET of a whole object that is too small to have two parts.
pub(crate) fn of_small_object(reply: &HeaderMap, size: u64) -> Option<Checksum> {
    match parse(reply) {
        Some((checksum, None)) => Some(checksum),
        Some((checksum, Some(1))) => Some(Checksum { part_ends: Some(vec![size]), ..checksum }),
        _ => etag_as_md5(reply),
    }
}

/// Where `count` parts end if all but the last have `first` bytes. `None` if that does not add up to `size`.
fn equal_parts(first: u64, count: u64, size: u64) -> Option<Vec<u64>> {
    (first > 0 && size.div_ceil(first) == count).then(|| (1..=count).map(|part| size.min(part * first)).collect())
}

impl S3 {
    pub(super) async fn ask_for_checksum(&self, file: &Place, info: &ObjectInfo) -> Result<Option<Checksum>> {
        // Asking for the first part's size only once the checksum turns out to be a composite would take a round trip.
        let has_parts = info.version.tag().and_then(part_count).is_some_and(|count| count > 1);
        let first_part = async { if has_parts { self.part_size(file, info, 1).await } else { Ok(None) } };
        let (reply, first_part) = tokio::try_join!(self.head(file, info, None, checksum_mode()), first_part)?;
        let Some(reply) = reply else { return Ok(None) };
        let (checksum, count) = match parse(&reply) {
            None => return Ok(etag_as_md5(&reply)),
            Some((checksum, None)) => return Ok(Some(checksum)),
            Some((checksum, Some(1))) => return Ok(Some(Checksum { part_ends: Some(vec![info.size]), ..checksum })),
            Some((checksum, Some(count @ 2..=MOST_PARTS))) => (checksum, count),
            Some(_) => return Ok(None),
        };
        if let Some(ends) = first_part.and_then(|first| equal_parts(first, count, info.size)) {
            let assumption = (count > 2).then_some(Assumption::EqualParts);
            return Ok(Some(Checksum { part_ends: Some(ends), assumption, ..checksum }));
        }
        let ends = self.ask_for_part_ends(file, info, count).await?;
        Ok(ends.map(|ends| Checksum { part_ends: Some(ends), ..checksum }))
    }

    /// Asks for the size of each of `count` parts. `None` if the store does not tell.
    pub(super) async fn ask_for_part_ends(
        &self,
        file: &Place,
        info: &ObjectInfo,
        count: u64,
    ) -> Result<Option<Vec<u64>>> {
        let sizes = stream::iter(1..=count).map(|part| self.part_size(file, info, part)).buffered(PARTS_AT_ONCE);
        let (mut ends, mut end) = (Vec::new(), 0u64);
        for size in sizes.try_collect::<Vec<_>>().await? {
            let Some(size) = size else { return Ok(None) };
            end = end.saturating_add(size);
            ends.push(end);
        }
        // A store that does not know `partNumber` gives the whole object's size each time.
        Ok((end == info.size).then_some(ends))
    }

    async fn part_size(&self, file: &Place, info: &ObjectInfo, part: u64) -> Result<Option<u64>> {
        let reply = self.head(file, info, Some(&format!("partNumber={part}")), HeaderMap::new()).await?;
        Ok(reply.and_then(|reply| header(&reply, CONTENT_LENGTH)?.parse().ok()))
    }

    /// The headers of this version of the object. `None` if the store refuses: the reads will say why, if it matters.
    async fn head(
        &self,
        file: &Place,
        info: &ObjectInfo,
        query: Option<&str>,
        signed: HeaderMap,
    ) -> Result<Option<HeaderMap>> {
        let (client, subject) = (&file.client, &file.to_string());
        let attempt = || async {
            let method = Some((Method::HEAD, Payload::new(Default::default(), Dialect::S3)));
            let request = self.address(&file.path, query, signed.clone(), method).await?;
            let headers = headers([(IF_MATCH, info.version.tag().map(|tag| format!("\"{tag}\"")))]);
            let wait = client.settings().stall_timeout;
            client.send(Call { store: self, subject, request, headers, wait }).await
        };
        let reply = match file.retrying_optional(attempt).await {
            Err(error) if error.kind == ErrorKind::NotFound => return Ok(None),
            Err(error) if error.retry == Retry::Never && error.refusal.is_some() => return Ok(None),
            reply => reply?,
        };
        let is_other = etag(reply.headers()).zip(info.version.tag()).is_some_and(|(theirs, ours)| theirs != ours);
        // Some stores give a part's own ETag.
        if reply.status() == 412 || is_other && query.is_none() {
            return Err(Error::changed(subject, "it has another ETag"));
        }
        Ok(reply.status().is_success().then(|| reply.headers().clone()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn reply(pairs: &[(&'static str, &str)]) -> HeaderMap {
        pairs.iter().map(|(name, value)| (HeaderName::from_static(name), value.parse().unwrap())).collect()
    }

    #[test]
    fn a_composite_is_told_by_its_suffix_or_by_its_type() {
        let parts = |pairs: &[_]| parse(&reply(pairs)).map(|(checksum, parts)| (checksum.value, parts));
        assert_eq!(parts(&[("x-amz-checksum-crc32", "AQIDBA==")]), Some((vec![1, 2, 3, 4], None)));
        assert_eq!(parts(&[("x-amz-checksum-crc32", "AQIDBA==-3")]), Some((vec![1, 2, 3, 4], Some(3))));
        let typed = [("x-amz-checksum-crc32", "AQIDBA=="), ("x-amz-checksum-type", "COMPOSITE"), ("etag", "\"a-7\"")];
        assert_eq!(parts(&typed), Some((vec![1, 2, 3, 4], Some(7))));
        assert_eq!(parts(&[("x-amz-checksum-crc64nvme", "AQIDBA==")]), None);
    }

    #[test]
    fn parts_are_taken_to_be_equal_only_if_they_add_up() {
        assert_eq!(equal_parts(8, 3, 20), Some(vec![8, 16, 20]));
        assert_eq!(equal_parts(8, 3, 24), Some(vec![8, 16, 24]));
        assert_eq!([equal_parts(8, 3, 25), equal_parts(8, 3, 16), equal_parts(0, 3, 20)], [None, None, None]);
    }
}
