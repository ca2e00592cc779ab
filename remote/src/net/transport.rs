//! Sending one HTTP request: connections, certificates and redirects.
//!
//! Credentials go only to the origin that they were made for, and a redirect may not leave TLS.

use std::sync::{Arc, OnceLock};

use http::header::{ACCEPT_ENCODING, CONTENT_LENGTH, LOCATION};
use http::{HeaderMap, HeaderValue, Method};
use reqwest::{Certificate, Response};
use url::Url;

use super::address::origin;
use super::dns::SharedLookups;
use super::link::Link;
use super::proxy;
use super::reply::header;
use super::request::StoreRequest;
use crate::error::{Error, ErrorKind, Result, Retry, is_certificate_error, root_cause};
use crate::meter::Operation;
use crate::settings::variable;

pub(crate) const MAX_REDIRECTS: usize = 10;

/// The pools of connections. There is one for each scheme, made at its first use, because reading the system's
/// certificates takes longer than a whole warm start from an endpoint without TLS.
#[derive(Default)]
pub(crate) struct Transport {
    http: LazyClient,
    https: LazyClient,
}

#[derive(Default)]
struct LazyClient {
    client: OnceLock<Result<reqwest::Client>>,
    /// What is wrong with the proxy that is set for this scheme, if anything.
    proxy_error: OnceLock<Option<Error>>,
}

impl Transport {
    /// The client for requests to `url`.
    pub fn client(&self, url: &Url) -> Result<&reqwest::Client> {
        let has_tls = url.scheme() == "https";
        let lazy = if has_tls { &self.https } else { &self.http };
        if let Some(error) = lazy.proxy_error.get_or_init(|| proxy::unusable_setting(url))
            && !proxy::is_exempt(url)
        {
            return Err(error.clone());
        }
        lazy.client.get_or_init(|| build_client(has_tls)).as_ref().map_err(Clone::clone)
    }
}

fn build_client(has_tls: bool) -> Result<reqwest::Client> {
    // HTTP/2 would put all ranges on one TCP connection.
    let mut builder = reqwest::Client::builder()
        .http1_only()
        .redirect(reqwest::redirect::Policy::none())
        .user_agent(concat!("mega/", env!("CARGO_PKG_VERSION")))
        .dns_resolver(Arc::new(SharedLookups::default()));
    // reqwest applies a `*` in NO_PROXY only to host names, and not to IP addresses.
    if proxy::are_all_exempt() {
        builder = builder.no_proxy();
    }
    builder = if has_tls { builder.tls_certs_merge(extra_certificates()?) } else { builder.tls_certs_only([]) };
    builder.build().map_err(|error| {
        let hint = "install the system's CA certificates, or name a PEM file in SSL_CERT_FILE";
        Error::argument(format!("cannot set up TLS: {}", root_cause(&error)), hint).with_source(error)
    })
}

/// The certificates in `AWS_CA_BUNDLE`. They are added to the system's, whereas `SSL_CERT_FILE` replaces those.
fn extra_certificates() -> Result<Vec<Certificate>> {
    // Images often point both variables at the system's bundle, which is slow to parse twice.
    let bundle = variable("AWS_CA_BUNDLE").filter(|path| Some(path) != variable("SSL_CERT_FILE").as_ref());
    let Some(path) = bundle else { return Ok(Vec::new()) };
    let unreadable = |cause: String| {
        let message = format!("cannot read the certificates in `{path}`: {cause}");
        Error::argument(message, "point AWS_CA_BUNDLE at a PEM file")
    };
    let pem = std::fs::read(&path).map_err(|error| unreadable(error.to_string()).with_source(error))?;
    Certificate::from_pem_bundle(&pem).map_err(|error| unreadable(root_cause(&error)).with_source(error))
}

/// Sends requests about one file or folder, and counts them.
#[derive(Clone, Copy)]
pub(crate) struct RequestSender<'a> {
    pub transport: &'a Transport,
    pub link: &'a Arc<Link>,
    /// What errors call the file or folder.
    pub subject: &'a str,
}

impl RequestSender<'_> {
    /// Counts a request, which lasts until the result is dropped.
    pub fn count_request(self) -> Operation {
        self.link.note_request(self.subject)
    }

    /// Sends `request`, and follows redirects if it is a GET. Unlike its credentials, `headers` go to every server.
    pub async fn send(self, request: &StoreRequest, headers: &HeaderMap) -> Result<Response> {
        let mut url = request.url.clone();
        for _ in 0..=MAX_REDIRECTS {
            let response = self.send_to(&url, request, headers).await?;
            if request.write.is_some() {
                return Ok(response);
            }
            let Some(next) = next_address(self.subject, request, &url, &response)? else { return Ok(response) };
            url = next;
        }
        Err(too_many_redirects(self.subject, request))
    }

    /// Sends `request`, and returns its reply even if that is a redirect.
    pub async fn send_once(self, request: &StoreRequest, headers: &HeaderMap) -> Result<Response> {
        self.send_to(&request.url, request, headers).await
    }

    /// Sends `request` to `url`, which is its own address or one that it was redirected to.
    async fn send_to(self, url: &Url, request: &StoreRequest, headers: &HeaderMap) -> Result<Response> {
        let client = self.transport.client(url)?;
        let mut builder = match &request.write {
            None => client.get(url.clone()),
            Some((Method::HEAD, _)) => client.head(url.clone()),
            Some((method, payload)) => {
                let builder = client.request(method.clone(), url.clone());
                builder.header(CONTENT_LENGTH, payload.len()).body(payload.body(self.link))
            }
        };
        builder = builder.headers(headers.clone());
        if url.origin() == request.url.origin() {
            builder = builder.headers(request.credentials.clone());
        }
        let operation = Arc::new(self.count_request());
        let sent = builder.header(ACCEPT_ENCODING, HeaderValue::from_static("identity")).send().await;
        let mut response = sent.map_err(|error| explain_failure(self.subject, url, error))?;
        // The request counts as under way until its response is dropped.
        response.extensions_mut().insert(operation);
        if let Some((_, payload)) = &request.write {
            self.link.meter.add_bytes(payload.len() as u64);
        }
        if response.status() == 407 {
            return Err(proxy::refusal(self.subject, url));
        }
        Ok(response)
    }
}

/// Where the `response` from `url` redirects `request` for `subject` to, if that is a redirect to follow.
pub(crate) fn next_address(
    subject: &str,
    request: &StoreRequest,
    url: &Url,
    response: &Response,
) -> Result<Option<Url>> {
    let Some(mut next) = redirect_target(url, response) else { return Ok(None) };
    let stays_without_tls = url.scheme() == "http" && next.scheme() == "http";
    if next.scheme() != "https" && !stays_without_tls {
        let message = format!("{} redirects `{subject}` to an insecure address", origin(url));
        return Err(Error::new(ErrorKind::Unsupported, message, "give the final URL, if you trust it"));
    }
    if next.origin() == request.url.origin() && next.username().is_empty() {
        // These fail only for a URL without a host.
        let _ = next.set_username(request.url.username());
        let _ = next.set_password(request.url.password());
    }
    Ok(Some(next))
}

/// The address in the `response` from `url`, if that is a redirect.
pub(crate) fn redirect_target(url: &Url, response: &Response) -> Option<Url> {
    // A bucket that names its region wants a new signature, not just a new address.
    let names_region = response.headers().contains_key("x-amz-bucket-region");
    if !response.status().is_redirection() || names_region {
        return None;
    }
    url.join(header(response.headers(), LOCATION)?).ok()
}

/// The error for a `request` whose redirects do not end.
pub(crate) fn too_many_redirects(subject: &str, request: &StoreRequest) -> Error {
    let cause = format_args!("more than {MAX_REDIRECTS} redirects");
    Error::broken(subject, &origin(&request.url), cause).with_retry(Retry::Never)
}

/// Words a failure of the connection to `url` for the user, and decides whether to retry.
pub(crate) fn explain_failure(subject: &str, url: &Url, error: reqwest::Error) -> Error {
    let error = error.without_url();
    let cause = root_cause(&error);
    let broken = Error::broken(subject, &origin(url), &cause);
    let explained = if is_certificate_error(&error) {
        let hint = "if the server has a private CA, name its PEM file in SSL_CERT_FILE or AWS_CA_BUNDLE".into();
        Error { hint, ..broken.with_retry(Retry::Never) }
    } else if proxy::wants_credentials(&error) {
        proxy::refusal(subject, url)
    } else if error.is_connect() {
        let message = format!("cannot connect to {} for `{subject}`: {cause}", origin(url));
        let hint = proxy::connection_hint(url).unwrap_or_default() + &broken.hint;
        Error { message, hint, ..broken.with_retry(Retry::Unconnected) }
    } else {
        broken
    };
    explained.with_source(error)
}
