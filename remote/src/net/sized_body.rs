//! A body of known length that is read straight from its socket, into a buffer that belongs to the thread.
//!
//! Large reads, and the large writes to the cache that follow from them, cost the kernel much less for each byte.
//! hyper would need a buffer of that size for each of hundreds of connections.

use std::cell::Cell;
use std::io;
use std::ops::Range;
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use bytes::Bytes;
use http_body::{Body, Frame, SizeHint};
use hyper::rt::{Read, ReadBuf};

use super::pool::{Shelf, Socket};

/// The most that is read at once. With more, the bytes would leave the core's caches before they are hashed.
const READ_SIZE: usize = 512 << 10;
const PAGE: usize = 4096;

thread_local! {
    /// The buffer of the piece that was last dropped on this thread.
    static SPARE_BUFFER: Cell<Vec<u8>> = const { Cell::new(Vec::new()) };
}

/// Each piece of it keeps a whole buffer alive, so a reader should drop one piece before it asks for the next.
pub(super) struct SizedBody {
    /// What has yet to be passed on of what was read with the head.
    read_ahead: ReadAhead,
    /// How many bytes have been taken from the socket.
    received: u64,
    len: u64,
    /// `None` once the body has been received.
    socket: Option<Socket>,
    /// Where the socket goes then, if it can take another request.
    shelf: Option<Shelf>,
    /// Whether the last poll has given a piece.
    has_had_its_turn: bool,
}

/// The first bytes of a body, and the error that has followed them, if any.
pub(super) struct ReadAhead {
    pub bytes: Bytes,
    pub error: Option<io::Error>,
}

impl SizedBody {
    /// A body of `len` bytes, which begins with `read_ahead` and goes on in `socket`.
    pub fn new(mut read_ahead: ReadAhead, len: u64, socket: Socket, mut shelf: Option<Shelf>) -> Self {
        if read_ahead.bytes.len() as u64 > len {
            read_ahead.bytes.truncate(len as usize);
            shelf = None;
        }
        let mut body = Self { read_ahead, received: 0, len, socket: Some(socket), shelf, has_had_its_turn: false };
        body.note_received(body.read_ahead.bytes.len());
        body
    }

    fn note_received(&mut self, count: usize) {
        self.received += count as u64;
        if self.received == self.len
            && let (Some(socket), Some(shelf)) = (self.socket.take(), self.shelf.take())
        {
            shelf.put(socket);
        }
    }
}

impl Body for SizedBody {
    type Data = Bytes;
    type Error = io::Error;

    fn poll_frame(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Option<io::Result<Frame<Bytes>>>> {
        let body = self.get_mut();
        if !body.read_ahead.bytes.is_empty() {
            return Poll::Ready(Some(Ok(Frame::data(std::mem::take(&mut body.read_ahead.bytes)))));
        }
        let Some(socket) = &mut body.socket else { return Poll::Ready(None) };
        if let Some(error) = body.read_ahead.error.take() {
            return Poll::Ready(Some(Err(error)));
        }
        // Replies take turns, so that a fast one does not keep the others from being read.
        if std::mem::take(&mut body.has_had_its_turn) {
            context.waker().wake_by_ref();
            return Poll::Pending;
        }

        let mut piece = Piece::at(body.received, body.len - body.received);
        let mut buffer = ReadBuf::new(&mut piece.buffer[piece.range.clone()]);
        ready!(Pin::new(socket).poll_read(context, buffer.unfilled()))?;
        let count = buffer.filled().len();
        if count == 0 {
            return Poll::Ready(Some(Err(io::Error::new(io::ErrorKind::UnexpectedEof, "the reply ended early"))));
        }
        piece.range.end = piece.range.start + count;
        body.note_received(count);
        body.has_had_its_turn = true;
        Poll::Ready(Some(Ok(Frame::data(Bytes::from_owner(piece)))))
    }

    fn size_hint(&self) -> SizeHint {
        SizeHint::with_exact(self.len - self.received + self.read_ahead.bytes.len() as u64)
    }
}

/// A part of a buffer. The buffer goes back to the thread when this is dropped.
struct Piece {
    buffer: Vec<u8>,
    range: Range<usize>,
}

impl Piece {
    /// Room for the next read of a body, which is at `offset` and has `left` bytes to go. It ends at a multiple of
    /// [`READ_SIZE`], since the page cache makes its largest pages for aligned writes.
    fn at(offset: u64, left: u64) -> Self {
        let mut buffer = SPARE_BUFFER.take();
        if buffer.is_empty() {
            buffer = vec![0; READ_SIZE + PAGE];
        }
        // Bytes lie within their pages as they will in the file, since copies between such places are the fastest.
        let first_page = buffer.as_ptr().align_offset(PAGE);
        let skipped = (offset % READ_SIZE as u64) as usize;
        let start = first_page + skipped % PAGE;
        let len = left.min((READ_SIZE - skipped) as u64) as usize;
        Self { buffer, range: start..start + len }
    }
}

impl AsRef<[u8]> for Piece {
    fn as_ref(&self) -> &[u8] {
        &self.buffer[self.range.clone()]
    }
}

impl Drop for Piece {
    fn drop(&mut self) {
        // This fails only while the thread is ending.
        let _ = SPARE_BUFFER.try_with(|spare| spare.set(std::mem::take(&mut self.buffer)));
    }
}
