//! The body of a write, and telling a slow upload from a stalled one.

use std::convert::Infallible;
use std::pin::Pin;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex};
use std::task::{Context, Poll, ready};
use std::time::{Duration, Instant};

use bytes::Bytes;
use http_body::{Body, Frame, SizeHint};
use tokio::sync::mpsc;

use super::link::Link;
use crate::util::locked;

/// How much a connection is handed at a time, and so how finely progress is seen.
const PIECE: usize = 256 << 10;

/// The body of a request. Clones share the count of what has been sent.
#[derive(Clone)]
pub(crate) struct Payload {
    bytes: Bytes,
    /// The hash by which the store checks it.
    pub hash: Vec<u8>,
    /// How many bytes have been handed to connections, over all attempts.
    sent: Arc<AtomicU64>,
    /// If there is one, `bytes` is empty.
    stream: Option<Arc<Stream>>,
}

/// The bytes of a payload that is too large to hold, and so can be sent only once.
struct Stream {
    len: usize,
    receiver: Mutex<mpsc::Receiver<Bytes>>,
    /// Whether the connection is waiting for bytes, which is not its fault.
    is_starved: AtomicBool,
}

impl Payload {
    pub fn new(bytes: Bytes, hash: Vec<u8>) -> Self {
        Self { bytes, hash, sent: Arc::default(), stream: None }
    }

    /// A payload of `len` bytes that come from `receiver`. If that ends early, the request fails.
    pub fn streamed(len: u64, receiver: mpsc::Receiver<Bytes>) -> Self {
        let stream = Stream { len: len as usize, receiver: Mutex::new(receiver), is_starved: AtomicBool::new(false) };
        Self { stream: Some(Arc::new(stream)), ..Self::new(Bytes::new(), Vec::new()) }
    }

    /// Tells the sender of a streamed payload that no more is wanted.
    pub fn close(&self) {
        if let Some(stream) = &self.stream {
            locked(&stream.receiver).close();
        }
    }

    pub fn len(&self) -> usize {
        self.stream.as_ref().map_or(self.bytes.len(), |stream| stream.len)
    }

    pub fn bytes(&self) -> &Bytes {
        &self.bytes
    }

    /// How many bytes have been handed to connections, over all attempts.
    pub fn sent(&self) -> u64 {
        self.sent.load(Relaxed)
    }

    /// The body for one attempt.
    pub fn body(&self, link: &Arc<Link>) -> reqwest::Body {
        reqwest::Body::wrap(Pieces {
            at_hand: self.bytes.clone(),
            left: self.len(),
            payload: self.clone(),
            link: link.clone(),
        })
    }

    /// Returns once an attempt that starts now has stalled. The payload must not be empty.
    ///
    /// Progress shows only when a socket has room again, which on a crowded link takes long. So a large upload has
    /// stalled when no upload at all has moved for `stall_timeout`, or when it has not moved itself for `longest`.
    pub async fn until_stalled(&self, link: &Link, stall_timeout: Duration, longest: Duration) {
        let began = Instant::now();
        let sent_earlier = self.sent();
        let attempts = 1 + (sent_earlier / self.len() as u64).min(8) as u32;
        let mut own = Progress { count: sent_earlier, at: began };
        let mut all_uploads = Progress { count: link.pieces_sent.load(Relaxed), at: began };
        loop {
            tokio::time::sleep(stall_timeout / 8).await;
            own.update(self.sent());
            all_uploads.update(link.pieces_sent.load(Relaxed));
            if self.stream.as_ref().is_some_and(|stream| stream.is_starved.load(Relaxed)) {
                own.at = Instant::now();
                all_uploads.at = own.at;
            }
            // When all is handed over, the socket still holds some megabytes. Their time is estimated from the time so
            // far, and each attempt is given longer, in case the link is too slow for the estimate.
            let is_all_handed_over = own.count - sent_earlier >= self.len() as u64;
            let allowed =
                if is_all_handed_over { (stall_timeout + (own.at - began)) * attempts } else { stall_timeout };
            let last_moved = if self.len() <= PIECE { own.at } else { all_uploads.at };
            if last_moved.elapsed() > allowed || own.at.elapsed() > longest.max(allowed) {
                return;
            }
        }
    }
}

/// The last value that was read from a counter, and when that was first seen.
struct Progress {
    count: u64,
    at: Instant,
}

impl Progress {
    fn update(&mut self, count: u64) {
        if count != self.count {
            *self = Self { count, at: Instant::now() };
        }
    }
}

/// A body that is handed over piece by piece, and counts the pieces.
struct Pieces {
    payload: Payload,
    at_hand: Bytes,
    /// How many bytes are yet to be handed over, with those at hand.
    left: usize,
    link: Arc<Link>,
}

impl Body for Pieces {
    type Data = Bytes;
    type Error = Infallible;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, Infallible>>> {
        if self.at_hand.is_empty()
            && self.left > 0
            && let Some(stream) = self.payload.stream.clone()
        {
            let next = locked(&stream.receiver).poll_recv(context);
            stream.is_starved.store(next.is_pending(), Relaxed);
            self.at_hand = ready!(next).unwrap_or_default();
        }
        let len = self.at_hand.len().min(PIECE).min(self.left);
        self.left -= len;
        self.payload.sent.fetch_add(len as u64, Relaxed);
        // Only full pieces count. A push renews its lease by small writes, which must not pass for progress.
        if len == PIECE {
            self.link.pieces_sent.fetch_add(1, Relaxed);
        }
        Poll::Ready((len > 0).then(|| Ok(Frame::data(self.at_hand.split_to(len)))))
    }

    fn is_end_stream(&self) -> bool {
        self.left == 0
    }

    fn size_hint(&self) -> SizeHint {
        SizeHint::with_exact(self.left as u64)
    }
}
