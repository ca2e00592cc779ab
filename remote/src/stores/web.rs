//! Plain HTTP, which has no listings.
//!
//! The query and the password of the URL are sent for every file beside it too. They never appear in messages.

use async_trait::async_trait;
use percent_encoding::percent_decode_str;
use url::Url;

use super::store::Store;
use super::{browser_urls, hub};
use crate::error::{Error, ErrorKind, Result};
use crate::net::address::{encode_path, origin};
use crate::net::refusal::Refusal;
use crate::net::request::StoreRequest;
use crate::secrets::find_signed_query;
use crate::version::Version;

/// The prefixes of S3's and Google's query parameters that say who may read, as opposed to what is read.
const SIGNATURE_PREFIXES: [&str; 2] = ["x-amz-", "x-goog-"];
/// The parameters of other signatures: first those of CloudFront and of S3's and Google's older scheme, then Azure's.
/// They are common words, so they count only in a query that has the first name of their row.
#[rustfmt::skip]
const SIGNATURE_NAMES: [&[&str]; 2] = [
    &["signature", "awsaccesskeyid", "googleaccessid", "expires", "policy", "key-pair-id"],
    &["sig", "se", "st", "sp", "sv", "sr", "spr", "sip", "ss", "srt", "skoid", "sktid", "skt", "ske", "sks", "skv"],
];

/// A web server.
pub(super) struct Site {
    /// The URL as it was given, without its fragment.
    url: Url,
    /// The decoded path of that URL.
    path: String,
    /// Whether it is a download link of the hub, or of the mirror in `HF_ENDPOINT`.
    is_on_hub: bool,
    offline_variable: Option<&'static str>,
}

impl Site {
    /// The server and the path that the URL `text` names.
    pub fn locate(text: &str) -> Result<(Self, String)> {
        let mut url = Url::parse(text).map_err(|cause| {
            Error::argument(format!("the URL is not valid: {cause}"), "check its host and port").with_source(cause)
        })?;
        url.set_fragment(None);
        let path = percent_decode_str(&url.path()[1..]).decode_utf8_lossy().into_owned();
        // Some CDNs take a token as a folder of the path, which is fine. But a token in the file's name, or after an
        // encoded `?`, is a query that was mangled in copying.
        let name = url.path().rsplit('/').next().unwrap_or_default();
        if find_signed_query(name).is_some() || find_signed_query(&path).is_some_and(|at| path[at..].contains('?')) {
            let hint = "copy it again: a plain `?` must come before its parameters";
            return Err(Error::argument("the URL is not valid: its signature has become part of its path", hint));
        }
        let is_on_hub = hub::is_download_link(url.path()) && browser_urls::is_on_hub(&url);
        let offline_variable = if is_on_hub { hub::offline_variable() } else { None };
        Ok((Self { url, path: path.clone(), is_on_hub, offline_variable }, path))
    }

    fn is_signed(&self) -> bool {
        self.url.query_pairs().any(|(name, _)| self.is_signature(&name))
    }

    /// Whether the query parameter `name` is part of the URL's signature.
    fn is_signature(&self, name: &str) -> bool {
        let name = name.to_ascii_lowercase();
        let is_present = |wanted: &str| self.url.query_pairs().any(|(name, _)| name.eq_ignore_ascii_case(wanted));
        SIGNATURE_NAMES.iter().any(|names| names.contains(&&*name) && is_present(names[0]))
            || SIGNATURE_PREFIXES.iter().any(|prefix| name.starts_with(prefix))
    }
}

#[async_trait]
impl Store for Site {
    fn display(&self, path: &str) -> String {
        let parts: Vec<_> =
            path.split('/').map(|part| if find_signed_query(part).is_some() { "..." } else { part }).collect();
        format!("{}/{}", origin(&self.url), parts.join("/"))
    }

    fn identity(&self, path: &str) -> String {
        let mut query: Vec<_> = self.url.query_pairs().filter(|(name, _)| !self.is_signature(name)).collect();
        query.sort();
        let query = url::form_urlencoded::Serializer::new(String::new()).extend_pairs(query).finish();
        format!("{}/{}?{query}", origin(&self.url), encode_path(path))
    }

    fn has_download_links(&self) -> bool {
        // Any host may be a mirror of the hub. A signed URL is the end of the way already, and opens no HEAD.
        hub::is_download_link(self.url.path()) && !self.is_signed()
    }

    fn offline_variable(&self) -> Option<&'static str> {
        self.offline_variable
    }

    async fn request(&self, path: &str, _: Option<&Version>) -> Result<StoreRequest> {
        let mut url = self.url.clone();
        // The URL's own path is left as it was spelled, since a signature covers that spelling.
        if path != self.path {
            url.set_path(&format!("/{}", encode_path(path)));
        }
        Ok(StoreRequest::anonymous(url))
    }

    async fn explain(&self, request: &StoreRequest, refusal: &Refusal<'_>) -> Error {
        if self.is_on_hub && refusal.status == 429 {
            let error = hub::rate_limit_error(refusal, "no token, which is sent only for an hf:// URL", false);
            return Error { hint: format!("write the link as an hf:// URL and {}", error.hint), ..error };
        }
        let is_signed = self.is_signed();
        let who =
            if is_signed || self.url.password().is_some() { "credentials from the URL" } else { "no credentials" };
        let mut error = refusal.error(who);
        if is_signed && matches!(error.kind, ErrorKind::AccessDenied | ErrorKind::InvalidArgument) {
            error.kind = ErrorKind::AccessDenied;
            error.hint = if request.url.path() == self.url.path() {
                "the URL's signature may have expired; sign it again, and what was fetched is kept".into()
            } else {
                "the URL's signature may have expired, or cover only one file; from Python, list each shard's URL"
                    .into()
            };
        }
        error
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn identity(url: &str) -> String {
        let (site, path) = Site::locate(url).unwrap();
        site.identity(&path)
    }

    #[test]
    fn signing_again_keeps_the_identity_and_other_parameters_change_it() {
        assert_eq!(identity("https://me:pw@h/a%20b?v=1&X-Amz-Signature=s"), "https://h/a%20b?v=1");
        assert_eq!(identity("https://h/a%20b?sig=t&v=2"), "https://h/a%20b?v=2");
        assert_eq!(identity("https://h/a?token=t&st=1"), "https://h/a?st=1&token=t");
    }
}
