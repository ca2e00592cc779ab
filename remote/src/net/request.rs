//! A request that a store has addressed and signed.

use http::{HeaderMap, HeaderName, HeaderValue, Method};
use url::Url;

use super::payload::Payload;

/// One attempt at a request, with the address and the credentials that its store has given it.
#[derive(Clone)]
pub(crate) struct StoreRequest {
    pub url: Url,
    /// The headers that authorise it, and all others that a signature covers. They go only to the origin of `url`.
    pub credentials: HeaderMap,
    /// The method and the body, unless it is a GET.
    pub write: Option<(Method, Payload)>,
}

impl StoreRequest {
    /// A GET of `url` without credentials in its headers.
    pub fn anonymous(url: Url) -> Self {
        Self { url, credentials: HeaderMap::new(), write: None }
    }

    pub fn method(&self) -> &Method {
        static GET: Method = Method::GET;
        self.write.as_ref().map_or(&GET, |(method, _)| method)
    }

    /// This request for `url`, to which it has been redirected. It keeps its credentials only within its origin.
    pub fn redirected(&self, url: Url) -> Self {
        let credentials = if url.origin() == self.url.origin() { self.credentials.clone() } else { HeaderMap::new() };
        Self { url, credentials, write: self.write.clone() }
    }
}

/// The headers among `pairs` that have a value that a header can hold.
pub(crate) fn headers<const N: usize>(pairs: [(HeaderName, Option<String>); N]) -> HeaderMap {
    pairs.into_iter().filter_map(|(name, value)| Some((name, HeaderValue::try_from(value?).ok()?))).collect()
}
