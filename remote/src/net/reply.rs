//! Reading the headers of a reply, and making up those of a store that does not speak HTTP ranges.

use std::ops::Range;
use std::time::SystemTime;

use http::HeaderMap;
use http::header::{AsHeaderName, CONTENT_ENCODING, CONTENT_RANGE, DATE, ETAG, IF_MATCH, RANGE};
use reqwest::ResponseBuilderExt;
use url::Url;

/// The header `name`, if it is there and is text.
pub(crate) fn header(headers: &HeaderMap, name: impl AsHeaderName) -> Option<&str> {
    headers.get(name)?.to_str().ok()
}

/// The header `name`, if it is there and is a date.
pub(crate) fn time_header(headers: &HeaderMap, name: impl AsHeaderName) -> Option<SystemTime> {
    httpdate::parse_http_date(header(headers, name)?).ok()
}

/// The store's clock when it sent a reply, or this machine's if the reply has no date.
pub(crate) fn date(headers: &HeaderMap) -> SystemTime {
    time_header(headers, DATE).unwrap_or_else(SystemTime::now)
}

/// `etag` without its quotes. `None` if it is empty or weak, since a weak ETag does not promise equal bytes.
pub(crate) fn strong_tag(etag: &str) -> Option<&str> {
    Some(etag.trim().trim_matches('"')).filter(|tag| !tag.is_empty() && !tag.starts_with("W/"))
}

/// The strong ETag of a reply, without its quotes.
pub(crate) fn etag(headers: &HeaderMap) -> Option<&str> {
    strong_tag(header(headers, ETAG)?)
}

/// The range that a reply holds, and the size of the whole object.
pub(crate) fn content_range(headers: &HeaderMap) -> Option<(Range<u64>, u64)> {
    let (range, size) = header(headers, CONTENT_RANGE)?.strip_prefix("bytes ")?.split_once('/')?;
    let (first, last) = range.split_once('-')?;
    let (first, last, size): (u64, u64, u64) = (first.parse().ok()?, last.parse().ok()?, size.parse().ok()?);
    (first <= last && last < size).then(|| (first..last + 1, size))
}

/// The range that a request's `headers` ask for.
pub(crate) fn asked_range(headers: &HeaderMap) -> Option<Range<u64>> {
    let (first, last) = header(headers, RANGE)?.strip_prefix("bytes=")?.split_once('-')?;
    Some(first.parse().ok()?..last.parse::<u64>().ok()? + 1)
}

/// The head of the reply that an HTTP server would give to a request with `headers`, for a file with this ETag and
/// `size`. Also returns the range of the file that its body should hold, if it has one.
pub(crate) fn emulate_reply(
    url: &Url,
    headers: &HeaderMap,
    tag: &str,
    size: u64,
) -> (http::response::Builder, Option<Range<u64>>) {
    let reply = http::Response::builder().url(url.clone()).header(ETAG, tag);
    let Range { start, end } = asked_range(headers).unwrap_or(0..size);
    let end = end.min(size);
    if header(headers, IF_MATCH).is_some_and(|wanted| wanted.trim_matches('"') != tag) {
        (reply.status(412), None)
    } else if start >= size {
        (reply.status(416), None)
    } else {
        (reply.status(206).header(CONTENT_RANGE, format!("bytes {start}-{}/{size}", end - 1)), Some(start..end))
    }
}

/// How the body is compressed, if the reply says that it is.
pub(crate) fn compression(headers: &HeaderMap) -> Option<&str> {
    header(headers, CONTENT_ENCODING).filter(|name| ["gzip", "br", "zstd", "deflate"].contains(name))
}

/// Whether `bytes` begin like a web page.
pub fn is_html(bytes: &[u8]) -> bool {
    let start = bytes.strip_prefix(b"\xef\xbb\xbf").unwrap_or(bytes).trim_ascii_start();
    let start = start[..start.len().min(200)].to_ascii_lowercase();
    let tags = ["<!doctype html", "<html", "<head", "<body", "<title", "<script", "<meta", "<h1>"];
    start.starts_with(b"<") && tags.iter().any(|tag| start.windows(tag.len()).any(|part| part == tag.as_bytes()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn content_range_must_be_whole_and_in_bounds() {
        let parse = |text: &str| content_range(&HeaderMap::from_iter([(CONTENT_RANGE, text.parse().unwrap())]));
        assert_eq!(parse("bytes 5-9/10"), Some((5..10, 10)));
        for bad in ["bytes 5-10/10", "bytes 9-5/10", "bytes 0-1/*", "bytes */10", "0-1/2", "bytes -1-1/2"] {
            assert_eq!(parse(bad), None, "{bad}");
        }
    }

    #[test]
    fn weak_tags_identify_no_version() {
        assert_eq!(strong_tag("\"abc-2\""), Some("abc-2"));
        assert_eq!(strong_tag("W/\"abc\""), None);
        assert_eq!(strong_tag("\"\""), None);
    }

    #[test]
    fn web_pages_are_told_from_weights_and_listings() {
        assert!(is_html(b"\xef\xbb\xbf\n <!DOCTYPE HTML><html>"));
        assert!(is_html(b"<?xml version=\"1.0\"?>\n<html xmlns>"));
        assert!(!is_html(b"<\0\0\0\0\0\0\0{\"a\":{}}"));
        assert!(!is_html(b"<?xml version=\"1.0\"?><ListBucketResult>"));
    }
}
