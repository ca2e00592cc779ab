//! Opening connections, and keeping them between requests.

use std::collections::HashMap;
use std::future::poll_fn;
use std::pin::Pin;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use futures_util::future::BoxFuture;
use futures_util::{FutureExt, TryFutureExt};
use http::Uri;
use hyper::rt::{Read, ReadBuf};
use hyper_rustls::{HttpsConnector, MaybeHttpsStream};
use hyper_util::client::legacy::connect::{Connected, Connection, HttpConnector};
use hyper_util::rt::TokioIo;
use rustls::ClientConfig;
use tokio::io::{AsyncRead, AsyncWrite, BufReader};
use tokio::net::TcpStream;
use tokio::sync::oneshot;
use tokio::task::coop::unconstrained;
use tower::util::MapResponse;
use tower::{BoxError, ServiceExt};
use url::{Origin, Url};

use super::dns::SharedLookups;
use crate::util::locked;

/// rustls asks its socket for one record of 16 KiB at a time, and each of those calls also sends an acknowledgement. A
/// buffer of this size between the two saves most of them.
const TLS_BUFFER: usize = 256 << 10;
const KEEPALIVE: Duration = Duration::from_secs(15);
/// A connection is closed once it has not been used for this long.
const LONGEST_IDLE: Duration = Duration::from_secs(90);
/// How often idle connections are looked at.
const SWEEP_INTERVAL: Duration = Duration::from_secs(2);

/// A TCP connection, with or without a buffer.
pub(super) trait Tcp: AsyncRead + AsyncWrite + Send + Sync + Unpin {}

impl<T: AsyncRead + AsyncWrite + Send + Sync + Unpin> Tcp for T {}

impl Connection for Box<dyn Tcp> {
    fn connected(&self) -> Connected {
        Connected::new()
    }
}

/// A connection, with or without TLS.
pub(super) type Socket = Box<MaybeHttpsStream<TokioIo<Box<dyn Tcp>>>>;

type Wrap = fn(TokioIo<TcpStream>) -> TokioIo<Box<dyn Tcp>>;

/// Opens connections of one scheme.
pub(super) struct Connector(HttpsConnector<MapResponse<HttpConnector<SharedLookups>, Wrap>>);

impl Connector {
    pub fn new(tls: ClientConfig, has_tls: bool) -> Self {
        let mut tcp = HttpConnector::new_with_resolver(SharedLookups::default());
        tcp.enforce_http(false);
        tcp.set_nodelay(true);
        tcp.set_keepalive(Some(KEEPALIVE));
        tcp.set_keepalive_interval(Some(KEEPALIVE));
        tcp.set_keepalive_retries(Some(3));
        tcp.set_tcp_user_timeout(Some(2 * KEEPALIVE));
        let wrap: Wrap = if has_tls {
            |socket| TokioIo::new(Box::new(BufReader::with_capacity(TLS_BUFFER, socket.into_inner())))
        } else {
            |socket| TokioIo::new(Box::new(socket.into_inner()))
        };
        Self(HttpsConnector::from((MapResponse::new(tcp, wrap), tls)))
    }

    pub fn connect(&self, address: Uri) -> BoxFuture<'static, Result<Socket, BoxError>> {
        self.0.clone().oneshot(address).map_ok(Box::new).boxed()
    }
}

/// The idle connections to each origin, each with the time when it was last used. The latest is last.
type IdleSockets = Mutex<HashMap<Origin, Vec<(Socket, Instant)>>>;

/// The connections that wait for a request. They are closed once this and all its shelves are dropped.
pub(super) struct Pool {
    idle: Arc<IdleSockets>,
    _stops_sweeper: oneshot::Sender<()>,
}

impl Pool {
    pub fn new() -> Self {
        let (sender, mut stopped) = oneshot::channel();
        let pool = Self { idle: Arc::default(), _stops_sweeper: sender };
        // This task keeps the sockets alive. It never ends in a forked child, which therefore cannot take them out of
        // the epoll set that it shares with its parent.
        let idle = pool.idle.clone();
        tokio::spawn(async move {
            while tokio::time::timeout(SWEEP_INTERVAL, &mut stopped).await.is_err() {
                locked(&idle).retain(|_, sockets| {
                    sockets.retain_mut(|(socket, since)| is_usable(socket, *since));
                    !sockets.is_empty()
                });
            }
        });
        pool
    }

    /// Where connections to the origin of `url` are kept.
    pub fn shelf(&self, url: &Url) -> Shelf {
        Shelf { idle: self.idle.clone(), origin: url.origin() }
    }
}

/// The part of a pool that is for one origin.
pub(super) struct Shelf {
    idle: Arc<IdleSockets>,
    origin: Origin,
}

impl Shelf {
    /// The connection that was used last, of those that are still open.
    pub fn take(&self) -> Option<Socket> {
        loop {
            let (mut socket, since) = locked(&self.idle).get_mut(&self.origin)?.pop()?;
            if is_usable(&mut socket, since) {
                return Some(socket);
            }
        }
    }

    /// Keeps `socket`, whose last reply has been read to its end.
    pub fn put(self, socket: Socket) {
        locked(&self.idle).entry(self.origin).or_default().push((socket, Instant::now()));
    }
}

/// Whether a `socket` that has been idle `since` then can take a request. There must be nothing to read from it:
/// neither its end, nor bytes that would pass for the reply.
fn is_usable(socket: &mut Socket, since: Instant) -> bool {
    let mut byte = [0];
    let mut buffer = ReadBuf::new(&mut byte);
    let read = poll_fn(|context| Pin::new(&mut *socket).poll_read(context, buffer.unfilled()));
    // Otherwise tokio would make a busy task's read wait even if there is something to read.
    unconstrained(read).now_or_never().is_none() && since.elapsed() < LONGEST_IDLE
}
