//! S3's checksums of whole objects.
//!
//! Listings leave them out, and so do replies with a range, so they take a HEAD or a GET of the whole object. An object
//! that was uploaded in parts may have a *composite* checksum: the checksum of its parts' checksums. To compute that,
//! one has to know where each part ends, which takes further requests.

use futures_util::{StreamExt, TryStreamExt, stream};
use http::header::{CONTENT_LENGTH, IF_MATCH};
use http::{HeaderMap, HeaderName, Method};

use crate::checksum::{Algorithm, Assumption, Checksum};
use crate::error::{Error, ErrorKind, Result, Retry};
use crate::net::reply::{etag, header};
use crate::net::request::headers;
use crate::net::session::Session;
use crate::stores::call::Call;
use crate::stores::store::{Bucket, Dialect};
use crate::version::ObjectInfo;

/// The headers that can hold a checksum, the preferred first. CRCs are preferred, since they can be computed block by
/// block, in any order.
const HEADERS: [(&str, Algorithm); 5] = [
    ("x-amz-checksum-crc64nvme", Algorithm::Crc64Nvme),
    ("x-amz-checksum-crc32c", Algorithm::Crc32c),
    ("x-amz-checksum-crc32", Algorithm::Crc32),
    ("x-amz-checksum-sha256", Algorithm::Sha256),
    ("x-amz-checksum-sha1", Algorithm::Sha1),
];
/// The most parts that S3 allows an object.
const MOST_PARTS: u64 = 10_000;
/// How many parts' sizes are asked for at once.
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

/// The number of parts that `etag` ends in, as that of a multipart upload does.
fn part_count(etag: &str) -> Option<u64> {
    etag.rsplit_once('-')?.1.parse().ok()
}

/// The ETag of `reply` as an MD5, if it probably is one.
///
/// The ETag of an S3 object that was uploaded in one part is its MD5, unless KMS or the customer's key encrypts it,
/// or it is in a directory bucket. Other servers make up ETags of the same length, so this needs a reply that has
/// S3's request id.
pub(crate) fn etag_as_md5(reply: &HeaderMap) -> Option<Checksum> {
    let has_kms = header(reply, "x-amz-server-side-encryption").is_some_and(|kind| kind != "AES256");
    let has_customer_key = reply.contains_key("x-amz-server-side-encryption-customer-algorithm");
    let is_express = header(reply, "x-amz-storage-class") == Some("EXPRESS_ONEZONE");
    if has_kms || has_customer_key || is_express || !reply.contains_key("x-amz-request-id") {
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

/// Asks about the checksum of one version of one object.
pub(super) struct ChecksumQuery<'a> {
    pub bucket: &'a dyn Bucket,
    pub session: &'a Session,
    pub path: &'a str,
    pub info: &'a ObjectInfo,
}

impl ChecksumQuery<'_> {
    /// Asks for the checksum. `None` if the object has none that can be used, or the store refuses.
    pub async fn checksum(&self) -> Result<Option<Checksum>> {
        // The first part's size is asked for at once, which saves a round trip if the checksum is a composite.
        let has_parts = self.info.version.tag().and_then(part_count).is_some_and(|count| count > 1);
        let first_part = async { if has_parts { self.part_size(1).await } else { Ok(None) } };
        let (reply, first_part) = tokio::try_join!(self.head(None, checksum_mode()), first_part)?;
        let Some(reply) = reply else { return Ok(None) };
        let size = self.info.size;
        let (checksum, count) = match parse(&reply) {
            None => return Ok(etag_as_md5(&reply)),
            Some((checksum, None)) => return Ok(Some(checksum)),
            Some((checksum, Some(1))) => return Ok(Some(Checksum { part_ends: Some(vec![size]), ..checksum })),
            Some((checksum, Some(count @ 2..=MOST_PARTS))) => (checksum, count),
            Some(_) => return Ok(None),
        };
        if let Some(ends) = first_part.and_then(|first| equal_parts(first, count, size)) {
            let assumption = (count > 2).then_some(Assumption::EqualParts);
            return Ok(Some(Checksum { part_ends: Some(ends), assumption, ..checksum }));
        }
        let ends = self.part_ends(count).await?;
        Ok(ends.map(|ends| Checksum { part_ends: Some(ends), ..checksum }))
    }

    /// Asks for the size of each of `count` parts, and returns where they end. `None` if the store does not say.
    pub async fn part_ends(&self, count: u64) -> Result<Option<Vec<u64>>> {
        let sizes = stream::iter(1..=count).map(|part| self.part_size(part)).buffered(PARTS_AT_ONCE);
        let mut ends = Vec::new();
        let mut end = 0u64;
        for size in sizes.try_collect::<Vec<_>>().await? {
            let Some(size) = size else { return Ok(None) };
            end = end.saturating_add(size);
            ends.push(end);
        }
        // A store that does not know `partNumber` gives the whole object's size each time.
        Ok((end == self.info.size).then_some(ends))
    }

    async fn part_size(&self, part: u64) -> Result<Option<u64>> {
        let reply = self.head(Some(&format!("partNumber={part}")), HeaderMap::new()).await?;
        Ok(reply.and_then(|reply| header(&reply, CONTENT_LENGTH)?.parse().ok()))
    }

    /// Sends a HEAD for this version of the object, and returns the reply's headers.
    ///
    /// `None` if the store refuses. If that matters, the reads of the object will be refused too, and will say why.
    async fn head(&self, query: Option<&str>, signed: HeaderMap) -> Result<Option<HeaderMap>> {
        let subject = &self.bucket.display(self.path);
        let our_tag = self.info.version.tag();
        let attempt = || async {
            let method = Some((Method::HEAD, Dialect::S3.payload(Default::default())));
            let request = self.bucket.address(self.path, query, signed.clone(), method).await?;
            let headers = headers([(IF_MATCH, our_tag.map(|tag| format!("\"{tag}\"")))]);
            Call { headers, ..Call::new(self.session, self.bucket, subject, request) }.send().await
        };
        let reply = match self.session.retrying_optional(attempt).await {
            Err(error) if error.kind == ErrorKind::NotFound => return Ok(None),
            Err(error) if error.retry == Retry::Never && error.refusal.is_some() => return Ok(None),
            reply => reply?,
        };
        let has_other_tag = etag(reply.headers()).zip(our_tag).is_some_and(|(theirs, ours)| theirs != ours);
        // Asked about one part, some stores give that part's own ETag.
        if reply.status() == 412 || (has_other_tag && query.is_none()) {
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
    fn an_etag_counts_as_an_md5_only_from_s3_and_without_kms() {
        let etag = ("etag", "\"0123456789abcdef0123456789abcdef\"");
        let from_s3 = ("x-amz-request-id", "1");
        let assumption = |pairs: &[_]| etag_as_md5(&reply(pairs)).map(|checksum| checksum.assumption);
        let encrypted = |kind| assumption(&[etag, from_s3, ("x-amz-server-side-encryption", kind)]);
        assert_eq!(assumption(&[etag, from_s3]), Some(Some(Assumption::EtagIsMd5)));
        assert_eq!(encrypted("AES256"), Some(Some(Assumption::EtagIsMd5)));
        assert_eq!(encrypted("aws:kms"), None);
        assert_eq!(assumption(&[etag]), None);
        assert_eq!(assumption(&[("etag", "\"0123456789abcdef0123456789abcdef-2\""), from_s3]), None);
    }

    #[test]
    fn parts_are_taken_to_be_equal_only_if_they_add_up() {
        assert_eq!(equal_parts(8, 3, 20), Some(vec![8, 16, 20]));
        assert_eq!(equal_parts(8, 3, 24), Some(vec![8, 16, 24]));
        assert_eq!([equal_parts(8, 3, 25), equal_parts(8, 3, 16), equal_parts(0, 3, 20)], [None, None, None]);
    }
}
