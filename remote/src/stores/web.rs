//! Plain HTTP. The URL's query and password go to every file beside it, and never into messages.

use async_trait::async_trait;
use percent_encoding::percent_decode_str;
use url::Url;

use super::{Request, Store, encode_path};
use crate::reply::{Refusal, origin};
use crate::secrets::find_signed_query;
use crate::{Error, ErrorKind, Result, Version};

/// Query parameters of S3 and GCS that say who may read, not what is read.
const SIGNATURE_PREFIXES: [&str; 2] = ["x-amz-", "x-goog-"];
/// The same for their older scheme, CloudFront and Azure. These common words count only beside the first of their row.
#[rustfmt::skip]
const SIGNATURE_NAMES: [&[&str]; 2] = [
    &["signature", "awsaccesskeyid", "googleaccessid", "expires", "policy", "key-pair-id"],
    &["sig", "se", "st", "sp", "sv", "sr", "spr", "sip", "ss", "srt", "skoid", "sktid", "skt", "ske", "sks", "skv"],
];

pub(super) struct Site {
    url: Url,
    path: String,
}

impl Site {
    pub fn locate(text: &str) -> Result<(Self, String)> {
        let invalid = |cause| Error::argument(format!("the URL is not valid: {cause}"), "check its host and port");
        let mut url = Url::parse(text).map_err(invalid)?;
        url.set_fragment(None);
        let path = percent_decode_str(&url.path()[1..]).decode_utf8_lossy().into_owned();
        // Some CDNs take a token as a folder of the path. In a file's name, it is a query that has lost its `?`.
        let name = url.path().rsplit('/').next().unwrap_or_default();
        if find_signed_query(name).is_some() || find_signed_query(&path).is_some_and(|at| path[at..].contains('?')) {
            let hint = "copy it again: a plain `?` must come before its parameters";
            return Err(Error::argument("the URL is not valid: its signature has become part of its path", hint));
        }
        Ok((Self { url, path: path.clone() }, path))
    }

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

    async fn request(&self, path: &str, _: Option<&Version>) -> Result<Request> {
        let mut url = self.url.clone();
        // A signature covers the path as it was spelled.
        if path != self.path {
            url.set_path(&format!("/{}", encode_path(path)));
        }
        Ok(Request::anonymous(url))
    }

    async fn explain(&self, request: &Request, refusal: &Refusal<'_>) -> Error {
        let signed = self.url.query_pairs().any(|(name, _)| self.is_signature(&name));
        let who = if signed || self.url.password().is_some() { "credentials from the URL" } else { "no credentials" };
        let mut error = refusal.error(who);
        if signed && matches!(error.kind, ErrorKind::AccessDenied | ErrorKind::InvalidArgument) {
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
