//! Reading what a server sent: headers, small bodies and refusals.

use std::ops::Range;
use std::time::SystemTime;

use http::HeaderMap;
use http::header::{AsHeaderName, CONTENT_ENCODING, CONTENT_RANGE, DATE, ETAG, IF_MATCH, RANGE};
use reqwest::{Response, ResponseBuilderExt};
use url::Url;

use crate::error::Retry;
use crate::transport::failure;
use crate::{Client, Error, ErrorKind, Result};

/// Scheme, host and port: the part of a URL that holds no secret.
pub(crate) fn origin(url: &Url) -> String {
    if url.scheme() == "file" { crate::stores::mount::ORIGIN.into() } else { url.origin().ascii_serialization() }
}

pub(crate) fn header(headers: &HeaderMap, name: impl AsHeaderName) -> Option<&str> {
    headers.get(name)?.to_str().ok()
}

/// The store's clock when it sent a reply, or else ours.
pub(crate) fn date(headers: &HeaderMap) -> SystemTime {
    header(headers, DATE).and_then(|text| httpdate::parse_http_date(text).ok()).unwrap_or_else(SystemTime::now)
}

/// An ETag without its quotes, unless it is weak and so says nothing about bytes.
pub(crate) fn strong_tag(etag: &str) -> Option<&str> {
    Some(etag.trim().trim_matches('"')).filter(|tag| !tag.is_empty() && !tag.starts_with("W/"))
}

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

/// The head that a server would give a request with `headers` for a file of this `tag` and `size`, and the range of its
/// body, if it has one.
pub(crate) fn made_reply(
    url: &Url,
    headers: &HeaderMap,
    tag: &str,
    size: u64,
) -> (http::response::Builder, Option<Range<u64>>) {
    let (reply, Range { start, end }) =
        (http::Response::builder().url(url.clone()), asked_range(headers).unwrap_or(0..size));
    let (reply, end) = (reply.header(ETAG, tag), end.min(size));
    if header(headers, IF_MATCH).is_some_and(|pinned| pinned.trim_matches('"') != tag) {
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

/// The body, or its start once `enough` bytes have come.
pub(crate) async fn read_body(reply: &mut Response, enough: usize, subject: &str, client: &Client) -> Result<Vec<u8>> {
    let (mut body, stall) = (Vec::new(), client.settings().stall_timeout);
    while body.len() < enough {
        match tokio::time::timeout(stall, reply.chunk()).await {
            Ok(Ok(Some(chunk))) => body.extend_from_slice(&chunk),
            Ok(Ok(None)) => break,
            Ok(Err(error)) => return Err(failure(subject, reply.url(), error)),
            Err(_) => return Err(Error::silent(subject, &origin(reply.url()), stall)),
        }
    }
    Ok(body)
}

/// A reply that carries no data.
pub(crate) struct Refusal<'a> {
    pub subject: &'a str,
    pub url: Url,
    pub status: u16,
    /// The store's name for the error, such as `NoSuchKey`. The rest of a body may echo secrets, and is not kept.
    pub code: Option<String>,
    /// The region that the store says the bucket is in.
    pub region: Option<String>,
}

impl<'a> Refusal<'a> {
    pub async fn read(mut response: Response, subject: &'a str, client: &Client) -> Self {
        let body = read_body(&mut response, 16 << 10, subject, client).await.unwrap_or_default();
        Self::of(&response, &body, subject)
    }

    pub fn of(response: &Response, body: &[u8], subject: &'a str) -> Self {
        let (body, headers) = (String::from_utf8_lossy(body), response.headers());
        let is_word = |text: &&str| {
            (1..64).contains(&text.len()) && text.chars().all(|c| c.is_ascii_alphanumeric() || ".-".contains(c))
        };
        let word = |name: &str, tag: &str| {
            let in_body = || Some(body.split_once(&format!("<{tag}>"))?.1.split_once('<')?.0);
            header(headers, name).or_else(in_body).filter(is_word).map(String::from)
        };
        // Google and Hadoop write JSON.
        let json = serde_json::from_str::<serde_json::Value>(&body).unwrap_or_default();
        let named =
            ["/error/errors/0/reason", "/RemoteException/exception"].iter().find_map(|at| json.pointer(at)?.as_str());
        let code = word("x-error-code", "Code").or_else(|| word("x-ms-error-code", "Code"));
        let (code, region) = (code.or(named.filter(is_word).map(String::from)), word("x-amz-bucket-region", "Region"));
        Self { subject, url: response.url().clone(), status: response.status().as_u16(), code, region }
    }

    /// The error that the status alone implies. `who` says which credentials were sent.
    pub fn error(&self, who: &str) -> Error {
        let subject = self.subject;
        let (kind, what, hint, retry) = match self.status {
            404 | 410 => (ErrorKind::NotFound, format!("`{subject}` was not found"), "check the URL", Retry::Never),
            401 | 403 => {
                let hint = "check the credentials and their permissions";
                (ErrorKind::AccessDenied, format!("access to `{subject}` was denied"), hint, Retry::Never)
            }
            429 | 503 => {
                let hint = "try again later, or lower MEGA_CONCURRENCY; what was fetched is kept";
                (ErrorKind::Throttled, format!("the store is throttling requests for `{subject}`"), hint, Retry::Later)
            }
            408 | 500 | 502 | 504.. => {
                let hint = "try again later; what was fetched is kept";
                (ErrorKind::Unreachable, format!("the store failed to serve `{subject}`"), hint, Retry::Later)
            }
            _ => {
                let hint = "check the URL and the endpoint";
                (ErrorKind::InvalidArgument, format!("the request for `{subject}` was rejected"), hint, Retry::Never)
            }
        };
        Error::new(kind, self.describe(&what, who), hint).retry(retry)
    }

    pub fn no_bucket(&self, who: &str, hint: &str) -> Error {
        Error::new(
            ErrorKind::NotFound,
            self.describe(&format!("the bucket of `{}` does not exist", self.subject), who),
            hint,
        )
    }

    /// `what`, followed by the status, the endpoint and `who`.
    pub fn describe(&self, what: &str, who: &str) -> String {
        let code = self.code.as_ref().map(|code| format!(" {code}")).unwrap_or_default();
        format!("{what} (HTTP {}{code} from {}; {who})", self.status, origin(&self.url))
    }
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
    fn weak_tags_pin_nothing() {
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
