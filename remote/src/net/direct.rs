//! Connections that go through no proxy.
//!
//! rustls asks its socket for one record of 16 KiB at a time, and each of those calls also sends an acknowledgement.
//! A buffer between the two saves most of them. reqwest has no place for one, so this uses hyper's client itself.

use std::time::Duration;

use http::HeaderValue;
use http::header::{ACCEPT, USER_AGENT};
use hyper_rustls::HttpsConnector;
use hyper_util::client::legacy::connect::{Connected, Connection, HttpConnector};
use hyper_util::client::legacy::{Client, Error};
use hyper_util::rt::{TokioExecutor, TokioIo, TokioTimer};
use reqwest::{Body, Response, ResponseBuilderExt};
use rustls::ClientConfig;
use tokio::io::{AsyncRead, AsyncWrite, BufReader};
use tokio::net::TcpStream;
use tower::util::MapResponse;
use url::Url;

use super::dns::SharedLookups;

pub(super) const AGENT: &str = concat!("mega/", env!("CARGO_PKG_VERSION"));
/// The most that is taken from a socket, and passed on, at once. More would not stay in the core's cache.
const READ_SIZE: usize = 256 << 10;
const KEEPALIVE: Duration = Duration::from_secs(15);

/// A socket, with or without a buffer.
trait Socket: AsyncRead + AsyncWrite + Send + Unpin {}

impl<T: AsyncRead + AsyncWrite + Send + Unpin> Socket for T {}

impl Connection for Box<dyn Socket> {
    fn connected(&self) -> Connected {
        Connected::new()
    }
}

type Wrap = fn(TokioIo<TcpStream>) -> TokioIo<Box<dyn Socket>>;

/// A pool of connections of one scheme.
pub(super) struct DirectClient(Client<HttpsConnector<MapResponse<HttpConnector<SharedLookups>, Wrap>>, Body>);

impl DirectClient {
    pub fn new(tls: ClientConfig, has_tls: bool) -> Self {
        let mut tcp = HttpConnector::new_with_resolver(SharedLookups::default());
        tcp.enforce_http(false);
        tcp.set_nodelay(true);
        tcp.set_keepalive(Some(KEEPALIVE));
        tcp.set_keepalive_interval(Some(KEEPALIVE));
        tcp.set_keepalive_retries(Some(3));
        tcp.set_tcp_user_timeout(Some(2 * KEEPALIVE));
        let wrap: Wrap = if has_tls {
            |socket| TokioIo::new(Box::new(BufReader::with_capacity(READ_SIZE, socket.into_inner())))
        } else {
            |socket| TokioIo::new(Box::new(socket.into_inner()))
        };
        let connector = HttpsConnector::from((MapResponse::new(tcp, wrap), tls));
        let mut builder = Client::builder(TokioExecutor::new());
        Self(builder.pool_timer(TokioTimer::new()).http1_max_buf_size(READ_SIZE).build(connector))
    }

    /// Sends `request`, which is for `url`.
    pub async fn send(&self, url: Url, mut request: http::Request<Body>) -> Result<Response, Error> {
        request.headers_mut().entry(USER_AGENT).or_insert(HeaderValue::from_static(AGENT));
        request.headers_mut().entry(ACCEPT).or_insert(HeaderValue::from_static("*/*"));
        let (head, body) = self.0.request(request).await?.into_parts();
        let mut reply = http::Response::builder().url(url).body(Body::wrap(body)).expect("it has no headers yet");
        *reply.status_mut() = head.status;
        *reply.headers_mut() = head.headers;
        Ok(reply.into())
    }
}
