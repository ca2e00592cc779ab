//! HTTP requests: connections, certificates and redirects.

use std::sync::{Arc, OnceLock};

use http::header::{ACCEPT_ENCODING, CONTENT_LENGTH, LOCATION};
use http::{HeaderMap, HeaderValue};
use hyper_util::client::proxy::matcher::Matcher;
use reqwest::dns::{Addrs, Name, Resolve, Resolving};
use reqwest::{Certificate, Response};
use url::Url;

use crate::error::{Retry, root_cause};
use crate::reply::{header, origin};
use crate::stores::{Request, variable};
use crate::{Error, ErrorKind, Link, Operation, Result};

const MAX_REDIRECTS: usize = 10;

/// Two lazy clients, because reading the system's certificates takes longer than a warm start from a plain endpoint.
#[derive(Default)]
pub(crate) struct Transport {
    plain: OnceLock<Result<reqwest::Client>>,
    secure: OnceLock<Result<reqwest::Client>>,
    /// For each of the two.
    proxy_faults: [OnceLock<Option<Error>>; 2],
}

/// The way to a store, for requests about one thing.
#[derive(Clone, Copy)]
pub(crate) struct Wire<'a> {
    pub transport: &'a Transport,
    pub link: &'a Arc<Link>,
    /// What errors call the thing asked for.
    pub subject: &'a str,
}

impl Wire<'_> {
    /// Counts a request, which lasts until the result is dropped.
    pub fn begin(self) -> Operation {
        self.link.note_request(self.subject)
    }

    /// Follows a GET's redirects. The request's credentials go to its own origin alone; `headers` go everywhere.
    pub async fn send(self, request: &Request, headers: &HeaderMap) -> Result<Response> {
        let (Self { transport, link, subject }, mut url) = (self, request.url.clone());
        for _ in 0..=MAX_REDIRECTS {
            let mut builder = match &request.write {
                None => transport.client(&url)?.get(url.clone()),
                Some((method, payload)) => {
                    let builder = transport.client(&url)?.request(method.clone(), url.clone());
                    builder.header(CONTENT_LENGTH, payload.len()).body(payload.body(link))
                }
            };
            builder = builder.headers(headers.clone());
            if url.origin() == request.url.origin() {
                builder = builder.headers(request.credentials.clone());
            }
            let operation = Arc::new(self.begin());
            let sent = builder.header(ACCEPT_ENCODING, HeaderValue::from_static("identity")).send().await;
            let mut response = sent.map_err(|error| failure(subject, &url, error))?;
            response.extensions_mut().insert(operation);
            link.meter.add_bytes(request.write.as_ref().map_or(0, |(_, payload)| payload.len() as u64));
            if response.status() == 407 {
                return Err(refused_by_proxy(subject, &url));
            }
            // A bucket that names its region wants a new signature, not a new address.
            let moved = response.status().is_redirection() && !response.headers().contains_key("x-amz-bucket-region");
            let Some(next) = header(response.headers(), LOCATION)
                .filter(|_| moved && request.write.is_none())
                .and_then(|to| url.join(to).ok())
            else {
                return Ok(response);
            };
            if next.scheme() != "https" && (next.scheme(), url.scheme()) != ("http", "http") {
                let message = format!("{} redirects `{subject}` to an insecure address", origin(&url));
                return Err(Error::new(ErrorKind::Unsupported, message, "give the final URL, if you trust it"));
            }
            url = next;
            if url.origin() == request.url.origin() && url.username().is_empty() {
                // These fail only for a URL with no host.
                let _ = url.set_username(request.url.username()).and(url.set_password(request.url.password()));
            }
        }
        let cause = format_args!("more than {MAX_REDIRECTS} redirects");
        Err(Error::broken(subject, &origin(&request.url), cause).retry(Retry::Never))
    }
}

impl Transport {
    pub fn client(&self, url: &Url) -> Result<&reqwest::Client> {
        let secure = url.scheme() == "https";
        if let Some(fault) = self.proxy_faults[usize::from(secure)].get_or_init(|| proxy_fault(url))
            && !is_exempt(url)
        {
            return Err(fault.clone());
        }
        let cell = if secure { &self.secure } else { &self.plain };
        cell.get_or_init(|| Self::build(secure)).as_ref().map_err(Clone::clone)
    }

    fn build(secure: bool) -> Result<reqwest::Client> {
        // HTTP/2 would put all ranges on one TCP connection.
        let builder = reqwest::Client::builder()
            .http1_only()
            .redirect(reqwest::redirect::Policy::none())
            .user_agent(concat!("mega/", env!("CARGO_PKG_VERSION")))
            .dns_resolver(Arc::new(ShuffledDns));
        // reqwest takes the star for names only, and not for addresses.
        let builder = if are_all_exempt() { builder.no_proxy() } else { builder };
        let builder = if secure { builder.tls_certs_merge(extra_certificates()?) } else { builder.tls_certs_only([]) };
        builder.build().map_err(|error| {
            let hint = "install the system's CA certificates, or name a PEM file in SSL_CERT_FILE";
            Error::argument(format!("cannot set up TLS: {}", root_cause(&error)), hint)
        })
    }
}

/// What `AWS_CA_BUNDLE` adds to the system's certificates, which `SSL_CERT_FILE` replaces.
fn extra_certificates() -> Result<Vec<Certificate>> {
    // Images often point both variables at the system's bundle, which is slow to parse twice.
    let bundle = variable("AWS_CA_BUNDLE").filter(|path| Some(path) != variable("SSL_CERT_FILE").as_ref());
    let Some(path) = bundle else { return Ok(Vec::new()) };
    let unreadable = |cause: String| {
        Error::argument(
            format!("cannot read the certificates in `{path}`: {cause}"),
            "point AWS_CA_BUNDLE at a PEM file",
        )
    };
    let pem = std::fs::read(&path).map_err(|error| unreadable(error.to_string()))?;
    Certificate::from_pem_bundle(&pem).map_err(|error| unreadable(root_cause(&error)))
}

/// The variable that names a proxy for `url`.
fn proxy_setting(url: &Url) -> Option<String> {
    let names = [format!("{}_proxy", url.scheme()), "all_proxy".into()].into_iter();
    names.flat_map(|name| [name.to_ascii_uppercase(), name]).find(|name| variable(name).is_some())
}

fn exemptions() -> String {
    variable("NO_PROXY").or_else(|| variable("no_proxy")).unwrap_or_default()
}

fn are_all_exempt() -> bool {
    exemptions().split(',').any(|host| host.trim() == "*")
}

/// By reqwest's own rules, which are asked about a proxy that they can use.
fn is_exempt(url: &Url) -> bool {
    let rules = Matcher::builder().all("http://proxy").no(exemptions()).build();
    are_all_exempt() || origin(url).parse().is_ok_and(|uri| rules.intercept(&uri).is_none())
}

/// The proxy in the variable `name`, if it can be used.
fn proxy_url(name: &str) -> Option<Url> {
    let text = variable(name).map(|text| if text.contains("://") { text } else { format!("http://{text}") })?;
    Url::parse(&text).ok().filter(|url| ["http", "https"].contains(&url.scheme()) && text.parse::<http::Uri>().is_ok())
}

/// reqwest would pass over a proxy that it cannot use, and connect without it.
fn proxy_fault(url: &Url) -> Option<Error> {
    let name = proxy_setting(url).filter(|name| proxy_url(name).is_none())?;
    let hint = "write it like http://user:password@host:port; SOCKS is not supported";
    Some(Error::argument(format!("{name} names no usable proxy"), hint))
}

fn refused_by_proxy(subject: &str, url: &Url) -> Error {
    let message = format!("the proxy refuses to fetch `{subject}` from {} (HTTP 407)", origin(url));
    let setting = proxy_setting(url).unwrap_or_else(|| "HTTPS_PROXY".into());
    Error::new(ErrorKind::AccessDenied, message, format!("write {setting} like http://user:password@host:port"))
}

pub(crate) fn failure(subject: &str, url: &Url, error: reqwest::Error) -> Error {
    let error = error.without_url();
    let cause = root_cause(&error);
    let broken = Error::broken(subject, &origin(url), &cause);
    if cause.contains("certificate") {
        let hint = "if the server has a private CA, name its PEM file in SSL_CERT_FILE or AWS_CA_BUNDLE".into();
        Error { hint, ..broken.retry(Retry::Never) }
    } else if cause.contains("proxy authorization") {
        refused_by_proxy(subject, url)
    } else if error.is_connect() {
        let advise = |name: String| {
            let address = proxy_url(&name).map(|proxy| origin(&proxy))?;
            Some(format!("check the proxy {address} in {name}, or add the host to NO_PROXY; else "))
        };
        let proxy = proxy_setting(url).filter(|_| !is_exempt(url)).and_then(advise);
        let hint = proxy.unwrap_or_default() + &broken.hint;
        let message = format!("cannot connect to {} for `{subject}`: {cause}", origin(url));
        Error { message, hint, ..broken.retry(Retry::Unconnected) }
    } else {
        broken
    }
}

/// A store's name stands for many servers. Shuffling spreads connections over them.
struct ShuffledDns;

impl Resolve for ShuffledDns {
    fn resolve(&self, name: Name) -> Resolving {
        Box::pin(async move {
            let mut addresses: Vec<_> = tokio::net::lookup_host((name.as_str(), 0)).await?.collect();
            fastrand::shuffle(&mut addresses);
            Ok(Box::new(addresses.into_iter()) as Addrs)
        })
    }
}
