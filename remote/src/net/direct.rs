//! Requests that go through no proxy.
//!
//! hyper speaks HTTP on a [pooled](super::pool) connection. If the reply to a GET gives its length, hyper stops after
//! the head, and the [body](super::sized_body) is read straight from the socket. reqwest has no way to do that.

use std::future::poll_fn;
use std::io;
use std::sync::OnceLock;
use std::time::Duration;

use bytes::BytesMut;
use futures_util::FutureExt;
use http::header::{ACCEPT, CONNECTION, HOST, USER_AGENT};
use http::{HeaderValue, Method, Request, Uri, Version};
use http_body::Body as _;
use http_body_util::BodyExt;
use hyper::body::Incoming;
use hyper::client::conn::http1::{Builder, Connection, SendRequest};
use reqwest::{Body, Response, ResponseBuilderExt};
use rustls::ClientConfig;
use tower::BoxError;
use url::{Position, Url};

use super::pool::{Connector, Pool, Shelf, Socket};
use super::sized_body::{ReadAhead, SizedBody};

pub(super) const AGENT: &str = concat!("mega/", env!("CARGO_PKG_VERSION"));
/// The most that hyper holds of an upload, or of a body that it reads itself.
const HYPER_BUFFER: usize = 256 << 10;
/// How often a request whose connection is slow to open looks for an idle one instead.
const LOOK_AGAIN: Duration = Duration::from_millis(250);

/// Why a request got no reply.
#[derive(Debug, thiserror::Error)]
pub(super) enum Failure {
    #[error("cannot connect")]
    Connect(#[source] BoxError),
    #[error("the request failed")]
    Exchange(#[source] BoxError),
}

/// A client for one scheme.
pub(super) struct DirectClient {
    connector: Connector,
    /// It is made by the first request, since it needs a runtime.
    pool: OnceLock<Pool>,
}

impl DirectClient {
    pub fn new(tls: ClientConfig, has_tls: bool) -> Self {
        Self { connector: Connector::new(tls, has_tls), pool: OnceLock::new() }
    }

    /// Sends `request`, which is for `url`.
    pub async fn send(&self, url: Url, request: Request<Body>) -> Result<Response, Failure> {
        let shelf = self.pool.get_or_init(Pool::new).shelf(&url);
        let mut connecting = self.connector.connect(request.uri().clone());
        let socket = loop {
            if let Some(socket) = shelf.take() {
                break socket;
            }
            if let Ok(connected) = tokio::time::timeout(LOOK_AGAIN, &mut connecting).await {
                break connected.map_err(Failure::Connect)?;
            }
        };
        drop(connecting);
        exchange(socket, shelf, url, request).boxed().await.map_err(Failure::Exchange)
    }
}

/// Sends `request` on `socket`, which goes back to `shelf` once the reply has been read.
async fn exchange(socket: Socket, shelf: Shelf, url: Url, mut request: Request<Body>) -> Result<Response, BoxError> {
    *request.uri_mut() = Uri::try_from(&url[Position::BeforePath..Position::AfterQuery])?;
    let headers = request.headers_mut();
    headers.entry(HOST).or_insert(HeaderValue::try_from(&url[Position::BeforeHost..Position::AfterPort])?);
    headers.entry(USER_AGENT).or_insert(HeaderValue::from_static(AGENT));
    headers.entry(ACCEPT).or_insert(HeaderValue::from_static("*/*"));
    let is_get = request.method() == Method::GET;

    let (mut sender, connection) = Builder::new().max_buf_size(HYPER_BUFFER).handshake(socket).await?;
    let reply = sender.send_request(request);
    let exchange = Exchange { sender, connection, shelf };
    let (head, body) = if is_get {
        exchange.take_over(reply).await?.into_parts()
    } else {
        tokio::spawn(exchange.finish());
        reply.await?.map(Body::wrap).into_parts()
    };

    let mut response = http::Response::builder().url(url).body(body)?;
    *response.status_mut() = head.status;
    *response.headers_mut() = head.headers;
    Ok(response.into())
}

/// A connection that has been given one request. Nothing is sent or received unless it is polled.
struct Exchange {
    sender: SendRequest<Body>,
    connection: Connection<Socket, Body>,
    shelf: Shelf,
}

impl Exchange {
    /// Lets hyper carry the exchange through, and puts the socket back if it can take another request.
    async fn finish(mut self) {
        let is_reusable = tokio::select! {
            biased;
            _ = &mut self.connection => false,
            ready = self.sender.ready() => ready.is_ok(),
        };
        let parts = self.connection.into_parts();
        if is_reusable && parts.read_buf.is_empty() {
            self.shelf.put(parts.io);
        }
    }

    /// Waits for the head of `reply`. If that gives the length of the body, takes the socket over from hyper.
    async fn take_over(
        mut self,
        reply: impl Future<Output = hyper::Result<http::Response<Incoming>>>,
    ) -> hyper::Result<http::Response<Body>> {
        let mut reply = std::pin::pin!(reply);
        let (reply, has_ended) = tokio::select! {
            biased;
            reply = &mut reply => (reply?, false),
            // If the connection has failed before the head, the reply has the error.
            _ = poll_fn(|context| self.connection.poll_without_shutdown(context)) => (reply.await?, true),
        };
        let Some(len) = reply.body().size_hint().exact() else {
            if !has_ended {
                tokio::spawn(self.finish());
            }
            return Ok(reply.map(Body::wrap));
        };
        let shelf = (!has_ended && stays_open(&reply)).then_some(self.shelf);

        let parts = self.connection.into_parts();
        let (head, body) = reply.into_parts();
        let read_ahead = read_ahead(body, &parts.read_buf).await;
        Ok(http::Response::from_parts(head, Body::wrap(SizedBody::new(read_ahead, len, parts.io, shelf))))
    }
}

/// What hyper has read past a head, once its connection has been taken apart. It has queued the first of those bytes
/// in `body`, and had yet to look at the `unparsed` ones.
async fn read_ahead(mut body: Incoming, unparsed: &[u8]) -> ReadAhead {
    let (mut bytes, mut error) = (BytesMut::new(), None);
    // This does not wait, since nothing feeds the queue any more.
    while let Some(frame) = body.frame().await {
        match frame {
            Ok(frame) => bytes.extend_from_slice(&frame.into_data().unwrap_or_default()),
            // That is only how hyper reports being taken apart.
            Err(cause) if cause.is_incomplete_message() => {}
            Err(cause) => error = Some(io::Error::other(cause)),
        }
    }
    bytes.extend_from_slice(unparsed);
    ReadAhead { bytes: bytes.freeze(), error }
}

/// Whether the server will take another request after `reply`.
fn stays_open(reply: &http::Response<Incoming>) -> bool {
    let values = reply.headers().get_all(CONNECTION).iter().filter_map(|value| value.to_str().ok());
    let options: Vec<_> = values.flat_map(|value| value.split(',')).map(str::trim).collect();
    let has = |wanted| options.iter().any(|option| option.eq_ignore_ascii_case(wanted));
    !has("close") && (reply.version() == Version::HTTP_11 || has("keep-alive"))
}

#[cfg(test)]
mod tests {
    use std::io::{BufRead, BufReader, Write};
    use std::net::TcpListener;
    use std::sync::mpsc;

    use super::super::tls::trusting_nobody;
    use super::*;

    /// What a server does with one request.
    struct Script {
        /// Sent with a pause after each.
        writes: Vec<Vec<u8>>,
        hangs_up: bool,
    }

    /// Sends a request for each of `scripts`. Returns the bodies, and which connection each request came on.
    async fn fetch(method: &Method, scripts: Vec<Script>) -> (Vec<Option<Vec<u8>>>, Vec<usize>) {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let url = Url::parse(&format!("http://{}/a", listener.local_addr().unwrap())).unwrap();
        let (count, (done, served)) = (scripts.len(), mpsc::channel());
        std::thread::spawn(move || {
            let mut scripts = scripts.into_iter();
            for (number, socket) in listener.incoming().map(Result::unwrap).enumerate() {
                socket.set_nodelay(true).unwrap();
                for _ in BufReader::new(&socket).lines().map_while(Result::ok).filter(String::is_empty) {
                    let script = scripts.next().unwrap();
                    for bytes in script.writes {
                        let _ = (&socket).write_all(&bytes);
                        std::thread::sleep(Duration::from_millis(1));
                    }
                    if script.hangs_up {
                        socket.shutdown(std::net::Shutdown::Both).unwrap();
                    }
                    done.send(number).unwrap();
                }
            }
        });

        let client = DirectClient::new(trusting_nobody().unwrap(), false);
        let (mut bodies, mut connections) = (Vec::new(), Vec::new());
        for _ in 0..count {
            let request = Request::builder().method(method).uri(url.as_str()).body(Body::default()).unwrap();
            let body = async { client.send(url.clone(), request).await.unwrap().bytes().await.ok().map(Vec::from) };
            bodies.push(tokio::time::timeout(Duration::from_secs(30), body).await.unwrap());
            connections.push(served.recv().unwrap());
            // The runtime has yet to hear of what the server did last.
            tokio::time::sleep(Duration::from_millis(10)).await;
        }
        (bodies, connections)
    }

    fn reply(headers: &str, body: &[u8]) -> Vec<u8> {
        [format!("HTTP/1.1 206 Partial Content\r\n{headers}\r\n\r\n").as_bytes(), body].concat()
    }

    #[tokio::test]
    async fn a_body_is_whole_however_it_is_cut_and_its_connection_is_used_again() {
        let mut random = fastrand::Rng::with_seed(4);
        let (mut scripts, mut expected) = (Vec::new(), Vec::new());
        for len in [0, 1, 100, 8100, 8192, 20_000, 70_000, 2_500_001] {
            let mut body = vec![0; len];
            random.fill(&mut body);
            let whole = reply(&format!("Content-Length: {len}"), &body);
            for cut in [0, 20, whole.len() - len, whole.len() - len / 2, whole.len() - 1] {
                scripts.push(Script { writes: vec![whole[..cut].into(), whole[cut..].into()], hangs_up: false });
                expected.push(Some(body.clone()));
            }
        }
        let (bodies, connections) = fetch(&Method::GET, scripts).await;
        assert!(bodies == expected);
        assert!(connections.iter().all(|number| *number == 0), "{connections:?}");
    }

    #[tokio::test]
    async fn a_connection_is_used_again_only_after_a_clean_end() {
        let sized = |headers: &str, body| reply(&format!("Content-Length: 3{headers}"), body);
        let forged = [&b"abc"[..], &sized("", b"bad")].concat();
        let chunked = vec![reply("Transfer-Encoding: chunked", b"2\r\nab\r\n"), b"1\r\nc\r\n0\r\n\r\n".into()];
        let (whole, failed) = (Some(b"abc".to_vec()), None);
        let cases = [
            (chunked, false, &whole, true),
            (vec![b"HTTP/1.1 103 Early Hints\r\n\r\n".into(), sized("", b"abc")], false, &whole, true),
            (vec![reply("Server: old", b"ab"), b"c".into()], true, &whole, false),
            (vec![sized("\r\nConnection: Upgrade, Close", b"a"), b"bc".into()], false, &whole, false),
            (vec![b"HTTP/1.0 200 OK\r\nContent-Length: 3\r\n\r\na".into(), b"bc".into()], false, &whole, false),
            (vec![sized("", b"a"), b"bc".into()], true, &whole, false),
            (vec![sized("", &forged)], false, &whole, false),
            (vec![sized("", b"a"), forged[1..].into()], false, &whole, false),
            (vec![sized("", b"ab")], true, &failed, false),
        ];
        for method in [Method::GET, Method::DELETE] {
            for (writes, hangs_up, body, is_reused) in cases.clone() {
                let shown = format!("{method} {}", String::from_utf8_lossy(&writes.concat()));
                let next = Script { writes: vec![sized("", b"xyz")], hangs_up: false };
                let (bodies, connections) = fetch(&method, vec![Script { writes, hangs_up }, next]).await;
                assert_eq!(bodies, [body.clone(), Some(b"xyz".into())], "{shown}");
                assert_eq!(connections, [0, usize::from(!is_reused)], "{shown}");
            }
        }
    }
}
