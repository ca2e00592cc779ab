//! Building URLs, and showing them without their secrets.

use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use url::Url;

use crate::error::{Error, Result};

/// What errors name in place of a server, for a file on a mount.
pub(crate) const MOUNT_ORIGIN: &str = "its mount";

/// The characters that RFC 3986 does not call unreserved. AWS's signatures need exactly these escaped.
const RESERVED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'.').remove(b'_').remove(b'~');

/// The scheme, host and port of `url`: the part that holds no secret.
pub(crate) fn origin(url: &Url) -> String {
    if url.scheme() == "file" { MOUNT_ORIGIN.into() } else { url.origin().ascii_serialization() }
}

/// Percent-encodes `text`, for one segment of a path or one value in a query.
pub(crate) fn encode(text: &str) -> String {
    utf8_percent_encode(text, RESERVED).to_string()
}

/// Percent-encodes `path`, except for its slashes.
pub(crate) fn encode_path(path: &str) -> String {
    encode(path).replace("%2F", "/")
}

/// `base` with `encoded_path` added to its path.
pub(crate) fn below(base: &Url, encoded_path: &str) -> Url {
    let mut url = base.clone();
    url.set_path(&format!("{}/{encoded_path}", base.path().trim_end_matches('/')));
    url
}

/// Parses the endpoint that `setting` gives as `text`. Errors do not repeat the text, since it may hold a password.
pub(crate) fn parse_endpoint(text: &str, setting: &str) -> Result<Url> {
    let is_plain = |url: &Url| url.username().is_empty() && url.password().is_none() && url.query().is_none();
    match Url::parse(text.trim()) {
        Ok(url) if ["http", "https"].contains(&url.scheme()) && is_plain(&url) => Ok(url),
        _ => {
            let message = format!("{setting} is not a plain http:// or https:// URL");
            Err(Error::argument(message, "write it like https://host:9000"))
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_key_is_escaped_below_the_endpoints_own_path() {
        let endpoint = parse_endpoint(" http://host:9000/s3/ ", "the endpoint").unwrap();
        let url = below(&endpoint, &encode_path("a b/c+d%2F~é.bin"));
        assert_eq!(url.as_str(), "http://host:9000/s3/a%20b/c%2Bd%252F~%C3%A9.bin");
    }

    #[test]
    fn an_endpoint_with_a_secret_or_another_scheme_is_refused_and_not_repeated() {
        for text in ["https://ann:secret@host", "https://host/?sig=secret", "ftp://secret", "secret:9000", ""] {
            let error = parse_endpoint(text, "HF_ENDPOINT").unwrap_err();
            assert_eq!(error.message, "HF_ENDPOINT is not a plain http:// or https:// URL");
        }
    }
}
