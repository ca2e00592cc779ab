//! A slow mount, such as NFS or FUSE, as a store.
//!
//! It answers requests as an HTTP server would, and so gets the same version checks, retries and deadlines. Every call
//! on the mount runs on a thread of its own, since it may never return.

use std::fs::{self, File, Metadata};
use std::io::{self, ErrorKind as Io};
use std::ops::Range;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::Path;
use std::pin::{Pin, pin};
use std::task::{Context, Poll};
use std::time::Duration;

use async_trait::async_trait;
use bytes::Bytes;
use http::HeaderMap;
use http_body::{Body, Frame};
use reqwest::Response;
use tokio::sync::mpsc;
use tokio::task::spawn_blocking;
use url::Url;

use super::store::{Store, check_listing_length};
use crate::error::{Error, ErrorKind, Result};
use crate::net::address::MOUNT_ORIGIN;
use crate::net::refusal::Refusal;
use crate::net::reply::emulate_reply;
use crate::net::request::StoreRequest;
use crate::net::session::Session;
use crate::net::transport::RequestSender;
use crate::version::{Listing, ObjectInfo, Version};

/// How much of a file is read at a time.
const PIECE: u64 = 512 << 10;

pub(crate) struct Mount;

/// What stands for a file's ETag.
///
/// It includes the time of the last status change, which nobody can set. So it also tells a file from a copy that has
/// kept its size and modification time. It leaves out the inode number, which FUSE makes up anew at each mount.
fn tag(meta: &Metadata) -> String {
    format!("{}-{}.{}-{}.{}", meta.len(), meta.mtime(), meta.mtime_nsec(), meta.ctime(), meta.ctime_nsec())
}

/// Words a failure to read `subject` for the user. One that may pass is retried.
fn explain_io_error(subject: &str, error: io::Error) -> Error {
    let (kind, hint) = match error.kind() {
        Io::NotFound | Io::NotADirectory | Io::IsADirectory => (ErrorKind::NotFound, "check the path, and the mount"),
        Io::PermissionDenied => (ErrorKind::AccessDenied, "check the permissions"),
        Io::InvalidInput | Io::InvalidFilename => (ErrorKind::InvalidFormat, "name a weight file, or its folder"),
        _ => return Error::broken(subject, MOUNT_ORIGIN, &error).with_source(error),
    };
    Error::new(kind, format!("cannot read `{subject}`: {error}"), hint).with_source(error)
}

async fn on_thread<T: Send + 'static>(work: impl FnOnce() -> io::Result<T> + Send + 'static) -> io::Result<T> {
    spawn_blocking(work).await?
}

fn list(folder: &Path) -> io::Result<Listing> {
    let mut listing = Listing::default();
    for item in fs::read_dir(folder)? {
        let item = item?;
        let Ok(name) = item.file_name().into_string() else { continue };
        match fs::metadata(item.path()) {
            Ok(meta) if meta.is_dir() => listing.folders.push(name),
            Ok(meta) if !meta.is_file() => {}
            Ok(meta) => {
                listing.files.push(ObjectInfo::new(name, meta.len(), Version::Etag(tag(&meta)), meta.modified().ok()))
            }
            // A symbolic link that leads nowhere is left out.
            Err(_) if item.file_type()?.is_symlink() => {}
            Err(error) if error.kind() == Io::NotFound => {}
            Err(error) => return Err(error),
        }
    }
    Ok(listing)
}

#[async_trait]
impl Store for Mount {
    fn display(&self, path: &str) -> String {
        format!("/{path}")
    }

    fn identity(&self, path: &str) -> String {
        format!("mount /{path}")
    }

    async fn request(&self, path: &str, _: Option<&Version>) -> Result<StoreRequest> {
        Ok(StoreRequest::anonymous(Url::from_file_path(self.display(path)).expect("the path is absolute")))
    }

    async fn exchange(
        &self,
        sender: RequestSender<'_>,
        request: &StoreRequest,
        headers: &HeaderMap,
    ) -> Result<Response> {
        let path = request.url.to_file_path().expect("it was made from a path");
        let operation = sender.count_request();
        let opened = on_thread(move || open(&path)).await;
        let (meta, file) = opened.map_err(|error| explain_io_error(sender.subject, error))?;
        let tag = tag(&meta);
        let (reply, range) = emulate_reply(&request.url, headers, &tag, meta.len());
        let (body, pieces) = mpsc::channel(1);
        spawn_blocking(move || {
            let _operation = operation;
            send_range(&file, &tag, range.unwrap_or_default(), &body);
        });
        Ok(reply.body(reqwest::Body::wrap(Pieces(pieces))).expect("the headers are valid").into())
    }

    async fn list(&self, session: &Session, folder: &str) -> Result<Option<Listing>> {
        let subject = &self.display(folder);
        let attempt = || async {
            let path = subject.clone();
            let wait = session.settings().retry_timeout.max(Duration::from_secs(1));
            let mut listing = pin!(tokio::time::timeout(wait, on_thread(move || list(path.as_ref()))));
            // A second thread would hang too. So a silent mount is reported as down, and then waited for.
            let stall = session.settings().stall_timeout;
            let listed = match tokio::time::timeout(stall, &mut listing).await {
                Ok(listed) => listed,
                Err(_) => {
                    session.report_outage(&Error::silent(subject, MOUNT_ORIGIN, stall));
                    listing.await
                }
            };
            match listed {
                Ok(Ok(listing)) => check_listing_length(listing.files.len(), subject).map(|()| Some(listing)),
                Ok(Err(error)) if error.kind() == Io::NotADirectory => Ok(Some(Listing::default())),
                Ok(Err(error)) if error.kind() == Io::PermissionDenied => Ok(None),
                Ok(Err(error)) => Err(explain_io_error(subject, error)),
                Err(_) => Err(Error::silent(subject, MOUNT_ORIGIN, wait)),
            }
        };
        session.retrying(attempt).await
    }

    async fn explain(&self, _: &StoreRequest, refusal: &Refusal<'_>) -> Error {
        refusal.error("no credentials")
    }
}

/// Opens `path`, if it is an ordinary file.
fn open(path: &Path) -> io::Result<(Metadata, File)> {
    // Opening a pipe would wait for its writer.
    match fs::metadata(path)? {
        meta if meta.is_file() => File::open(path).and_then(|file| Ok((file.metadata()?, file))),
        meta if meta.is_dir() => Err(Io::IsADirectory.into()),
        _ => Err(io::Error::new(Io::InvalidInput, "it is not an ordinary file")),
    }
}

/// Sends `range` of `file` to `body` piece by piece, until one fails or nobody is listening.
fn send_range(file: &File, expected_tag: &str, range: Range<u64>, body: &mpsc::Sender<io::Result<Frame<Bytes>>>) {
    for start in range.clone().step_by(PIECE as usize) {
        let piece = read_piece(file, expected_tag, start, PIECE.min(range.end - start) as usize);
        let has_failed = piece.is_err();
        if body.blocking_send(piece).is_err() || has_failed {
            return;
        }
    }
}

/// Reads `len` bytes at `start`. It fails if the file has been written to meanwhile, and the retry then finds another
/// ETag.
fn read_piece(file: &File, expected_tag: &str, start: u64, len: usize) -> io::Result<Frame<Bytes>> {
    let mut piece = vec![0; len];
    file.read_exact_at(&mut piece, start)?;
    if tag(&file.metadata()?) != expected_tag {
        return Err(io::Error::other("it has changed"));
    }
    Ok(Frame::data(piece.into()))
}

/// The body of a reply, which comes from the thread that reads the file.
struct Pieces(mpsc::Receiver<io::Result<Frame<Bytes>>>);

impl Body for Pieces {
    type Data = Bytes;
    type Error = io::Error;

    fn poll_frame(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Option<io::Result<Frame<Bytes>>>> {
        self.0.poll_recv(context)
    }
}
