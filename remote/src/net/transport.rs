//! Sending one HTTP request: connections and redirects.
//!
//! Credentials go only to the origin that they were made for, and a redirect may not leave TLS.

use std::error::Error as StdError;
use std::sync::{Arc, OnceLock};

use http::header::{ACCEPT_ENCODING, CONTENT_LENGTH, LOCATION};
use http::{HeaderMap, HeaderValue, Method};
use reqwest::{RequestBuilder, Response};
use url::Url;

use super::address::origin;
use super::direct::{AGENT, DirectClient, Failure};
use super::dns::SharedLookups;
use super::link::Link;
use super::reply::header;
use super::request::StoreRequest;
use super::{proxy, tls};
use crate::error::{Error, ErrorKind, Result, Retry, is_certificate_error, root_cause};
use crate::meter::Operation;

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
    clients: OnceLock<Result<Clients>>,
    /// What is wrong with the proxy that is set for this scheme, if anything.
    proxy_error: OnceLock<Option<Error>>,
}

struct Clients {
    /// It can do all, and is used where there is a proxy.
    general: reqwest::Client,
    direct: DirectClient,
    has_proxy: bool,
}

impl Transport {
    /// A client for requests to `url`.
    pub fn client(&self, url: &Url) -> Result<&reqwest::Client> {
        Ok(&self.clients(url)?.general)
    }

    fn clients(&self, url: &Url) -> Result<&Clients> {
        let lazy = if url.scheme() == "https" { &self.https } else { &self.http };
        if let Some(error) = lazy.proxy_error.get_or_init(|| proxy::unusable_setting(url))
            && !proxy::is_exempt(url)
        {
            return Err(error.clone());
        }
        lazy.clients.get_or_init(|| Clients::for_scheme_of(url)).as_ref().map_err(Clone::clone)
    }
}

impl Clients {
    fn for_scheme_of(url: &Url) -> Result<Self> {
        let has_tls = url.scheme() == "https";
        let config = if has_tls { tls::trusting_the_system()? } else { tls::trusting_nobody()? };
        let mut builder = reqwest::Client::builder()
            .http1_only()
            .redirect(reqwest::redirect::Policy::none())
            .user_agent(AGENT)
            .dns_resolver(SharedLookups::default())
            .tls_backend_preconfigured(config.clone());
        // reqwest applies a `*` in NO_PROXY only to host names, and not to IP addresses.
        if proxy::are_all_exempt() {
            builder = builder.no_proxy();
        }
        let general = builder.build().map_err(tls::setup_error)?;
        Ok(Self { general, direct: DirectClient::new(config, has_tls), has_proxy: proxy::setting_for(url).is_some() })
    }

    /// Sends `request`, which is for `subject` at `url`.
    async fn send(&self, subject: &str, url: &Url, request: RequestBuilder) -> Result<Response> {
        let explain = |error| explain_failure(subject, url, error);
        if self.has_proxy && !proxy::is_exempt(url) {
            return request.send().await.map_err(explain);
        }
        let request = request.build().map_err(explain)?;
        // A user name and a password have been moved from this one to a header.
        let bare_url = request.url().clone();
        let sent = self.direct.send(bare_url, request.try_into().map_err(explain)?).await;
        sent.map_err(|failure| explain_any_failure(subject, url, matches!(failure, Failure::Connect(_)), failure))
    }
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
        let clients = self.transport.clients(url)?;
        let client = &clients.general;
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
        let builder = builder.header(ACCEPT_ENCODING, HeaderValue::from_static("identity"));
        let mut response = clients.send(self.subject, url, builder).await?;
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
    explain_any_failure(subject, url, error.is_connect(), error.without_url())
}

fn explain_any_failure(
    subject: &str,
    url: &Url,
    is_connect: bool,
    error: impl StdError + Send + Sync + 'static,
) -> Error {
    let cause = root_cause(&error);
    let broken = Error::broken(subject, &origin(url), &cause);
    let explained = if is_certificate_error(&error) {
        let hint = "if the server has a private CA, name its PEM file in SSL_CERT_FILE or AWS_CA_BUNDLE".into();
        Error { hint, ..broken.with_retry(Retry::Never) }
    } else if proxy::wants_credentials(&error) {
        proxy::refusal(subject, url)
    } else if is_connect {
        let message = format!("cannot connect to {} for `{subject}`: {cause}", origin(url));
        let hint = proxy::connection_hint(url).unwrap_or_default() + &broken.hint;
        Error { message, hint, ..broken.with_retry(Retry::Unconnected) }
    } else {
        broken
    };
    explained.with_source(error)
}
