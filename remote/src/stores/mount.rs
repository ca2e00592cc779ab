//! A slow mount, such as NFS or FUSE, as a store. It answers requests as a server would, so it gets the same pins,
//! retries and deadlines. Every call on it has a thread of its own, since it may never return.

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

use super::{Request, Store, Wire, check_listing_length};
use crate::reply::{Refusal, made_reply};
use crate::{Client, Error, ErrorKind, Listing, ObjectInfo, Result, Version};

/// What errors name in place of a server.
pub(crate) const ORIGIN: &str = "its mount";
const PIECE: u64 = 512 << 10;

pub(crate) struct Mount;

/// Nobody can set the time of change, so this also tells a copy that has kept the size and the time of modification.
/// Inode numbers are left out, as FUSE makes them up at each mount.
fn tag(meta: &Metadata) -> String {
    format!("{}-{}.{}-{}.{}", meta.len(), meta.mtime(), meta.mtime_nsec(), meta.ctime(), meta.ctime_nsec())
}

fn failure(subject: &str, error: &io::Error) -> Error {
    let (kind, hint) = match error.kind() {
        Io::NotFound | Io::NotADirectory | Io::IsADirectory => (ErrorKind::NotFound, "check the path, and the mount"),
        Io::PermissionDenied => (ErrorKind::AccessDenied, "check the permissions"),
        Io::InvalidInput | Io::InvalidFilename => (ErrorKind::InvalidFormat, "name a weight file, or its folder"),
        _ => return Error::broken(subject, ORIGIN, error),
    };
    Error::new(kind, format!("cannot read `{subject}`: {error}"), hint)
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
            // A link that leads nowhere.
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

    async fn request(&self, path: &str, _: Option<&Version>) -> Result<Request> {
        Ok(Request::anonymous(Url::from_file_path(self.display(path)).expect("the path is absolute")))
    }

    async fn exchange(&self, wire: Wire<'_>, request: &Request, headers: &HeaderMap) -> Result<Response> {
        let (path, operation) = (request.url.to_file_path().expect("it was made from a path"), wire.begin());
        let (meta, file) = on_thread(move || open(&path)).await.map_err(|error| failure(wire.subject, &error))?;
        let (tag, (sender, pieces)) = (tag(&meta), mpsc::channel(1));
        let (reply, range) = made_reply(&request.url, headers, &tag, meta.len());
        spawn_blocking(move || {
            let _operation = operation;
            send(&file, &tag, range.unwrap_or_default(), &sender);
        });
        Ok(reply.body(reqwest::Body::wrap(Pieces(pieces))).expect("the headers are valid").into())
    }

    async fn list(&self, client: &Client, folder: &str) -> Result<Option<Listing>> {
        let subject = &self.display(folder);
        let attempt = || async {
            let (path, wait) = (subject.clone(), client.settings().retry_timeout.max(Duration::from_secs(1)));
            let mut listing = pin!(tokio::time::timeout(wait, on_thread(move || list(path.as_ref()))));
            // Another thread would hang too, so a silent mount is reported and then waited for.
            let stall = client.settings().stall_timeout;
            let listed = match tokio::time::timeout(stall, &mut listing).await {
                Ok(listed) => listed,
                Err(_) => {
                    client.report_outage(&Error::silent(subject, ORIGIN, stall));
                    listing.await
                }
            };
            match listed {
                Ok(Ok(listing)) => check_listing_length(listing.files.len(), subject).map(|()| Some(listing)),
                Ok(Err(error)) if error.kind() == Io::NotADirectory => Ok(Some(Listing::default())),
                Ok(Err(error)) if error.kind() == Io::PermissionDenied => Ok(None),
                Ok(Err(error)) => Err(failure(subject, &error)),
                Err(_) => Err(Error::silent(subject, ORIGIN, wait)),
            }
        };
        client.retrying(attempt).await
    }

    async fn explain(&self, _: &Request, refusal: &Refusal<'_>) -> Error {
        refusal.error("no credentials")
    }
}

fn open(path: &Path) -> io::Result<(Metadata, File)> {
    // Opening a pipe would wait for its writer.
    match fs::metadata(path)? {
        meta if meta.is_file() => File::open(path).and_then(|file| Ok((file.metadata()?, file))),
        meta if meta.is_dir() => Err(Io::IsADirectory.into()),
        _ => Err(io::Error::new(Io::InvalidInput, "it is not an ordinary file")),
    }
}

/// A piece that was read while the file was written to is not sent. The retry then finds another tag.
fn send(file: &File, pinned: &str, range: Range<u64>, sender: &mpsc::Sender<io::Result<Frame<Bytes>>>) {
    for start in range.clone().step_by(PIECE as usize) {
        let mut piece = vec![0; PIECE.min(range.end - start) as usize];
        let read = file.read_exact_at(&mut piece, start).and_then(|()| file.metadata()).and_then(|meta| {
            if tag(&meta) == pinned { Ok(Frame::data(piece.into())) } else { Err(io::Error::other("it has changed")) }
        });
        let has_failed = read.is_err();
        if sender.blocking_send(read).is_err() || has_failed {
            return;
        }
    }
}

struct Pieces(mpsc::Receiver<io::Result<Frame<Bytes>>>);

impl Body for Pieces {
    type Data = Bytes;
    type Error = io::Error;

    fn poll_frame(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Option<io::Result<Frame<Bytes>>>> {
        self.0.poll_recv(context)
    }
}
