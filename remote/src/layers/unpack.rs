//! Finds the files in a layer that is an archive, at the least cost.
//!
//! A large uncompressed tar with one file in it shows that at its two ends, and the file is then read by ranges. Any
//! other archive is read once from front to back, and checked against its digest. Its files go to the caller's cache
//! on the way, and so does their list, so that it need not be read again.

use std::io::{self, Read};
use std::pin::pin;
use std::sync::Arc;

use bytes::Bytes;
use futures_util::{StreamExt, stream};
use sha2::{Digest, Sha256};
use tokio::sync::mpsc;

use super::archive::{Archive, Contents, Failure};
use crate::error::{Error, ErrorKind, Result};
use crate::net::session::Session;
use crate::object::Object;
use crate::stores::registry::image::{ArchivedFile, Image, Layer};
use crate::stores::registry::manifest::quoted;
use crate::stores::store::Store;
use crate::unpack_cache::UnpackedFile;
use crate::version::{Compression, LayerFile, Member, ObjectInfo, Version};

/// How much of a layer one request asks for. A layer of up to this size is always read whole.
const PIECE: u64 = 4 << 20;
const PIECES_AHEAD: usize = 8;
/// How much of a tar is read for its first header.
const HEAD: u64 = 8 << 10;
/// The most padding after the last file. GNU tar fills up to 10 KiB.
const LONGEST_TAIL: u64 = 32 << 10;
/// Reading a layer of this size takes long enough to say so.
const WORTH_ANNOUNCING: u64 = 256 << 20;

/// The name under which the cache keeps the list of the files in `layer`.
pub(crate) fn listing_name(store: &dyn Store, image: &Image, layer: &Layer) -> String {
    format!("{} {} {}", store.identity(""), layer.digest, if image.is_container { "container" } else { "archive" })
}

/// The file at `path` in `layer`, which is all of it or its `member`.
pub(super) fn file_info(image: &str, layer: &str, path: &str, size: u64, member: Option<Member>) -> ObjectInfo {
    let version = Version::Layer(Box::new(LayerFile { image: image.into(), layer: layer.into(), member }));
    ObjectInfo::new(path.into(), size, version, None)
}

/// One layer that is an archive.
pub(super) struct ArchiveLayer<'a> {
    session: &'a Session,
    store: &'a Arc<dyn Store>,
    image: &'a Image,
    layer: &'a Layer,
    archive: Archive,
    blob: Object,
}

impl<'a> ArchiveLayer<'a> {
    pub fn new(
        session: &'a Session,
        store: &'a Arc<dyn Store>,
        image: &'a Image,
        layer: &'a Layer,
        compression: Option<Compression>,
    ) -> Self {
        let archive = Archive { layer_size: layer.size, compression, is_container: image.is_container };
        let info = file_info(&image.digest, &layer.digest, "", layer.size, None);
        let blob = Object::new(session.clone(), store.clone(), Arc::default(), String::new(), info);
        Self { session, store, image, layer, archive, blob }
    }

    fn label(&self) -> String {
        format!("the layer sha256:{} of `{}`", &self.layer.digest[..12], self.store.display(""))
    }

    /// Its files, and the copies of those that have gone to the cache just now.
    pub async fn contents(&self) -> Result<(Contents, Vec<Box<dyn UnpackedFile>>)> {
        let cache = self.session.settings().unpack_cache.as_ref();
        let name = listing_name(&**self.store, self.image, self.layer);
        if let Some(known) = cache.and_then(|cache| serde_json::from_slice(&cache.listing(&name)?).ok()) {
            return Ok((known, Vec::new()));
        }
        if self.archive.compression.is_none()
            && self.layer.size > PIECE
            && let Some(file) = self.layer.only_file.get_or_try_init(|| self.only_file()).await?
        {
            return Ok((Contents { files: vec![file.clone()], deleted: Vec::new() }, Vec::new()));
        }
        let (contents, copies) = self.unpack().await?;
        if let Some(cache) = cache {
            cache.put_listing(&name, &serde_json::to_vec(&contents).expect("a listing is plain data"));
        }
        Ok((contents, copies))
    }

    /// Its file, if there is nothing else in it but headers and zeros.
    async fn only_file(&self) -> Result<Option<ArchivedFile>> {
        let head = self.read(0..HEAD).await?;
        let Some(file) = self.archive.first_file(&head).map_err(|failure| self.explain(failure))? else {
            return Ok(None);
        };
        let end = file.member.offset + file.size;
        if self.layer.size - end > LONGEST_TAIL {
            return Ok(None);
        }
        let tail = self.read(end..self.layer.size).await?;
        Ok(tail.iter().all(|byte| *byte == 0).then_some(file))
    }

    async fn read(&self, range: std::ops::Range<u64>) -> Result<Vec<u8>> {
        let slot = self.session.link().slot_for(range.end - range.start).await;
        slot.charge(range.end - range.start);
        self.blob.read(range).await
    }

    async fn unpack(&self) -> Result<(Contents, Vec<Box<dyn UnpackedFile>>)> {
        if self.layer.size >= WORTH_ANNOUNCING {
            let (label, megabytes) = (self.label(), self.layer.size / 1_000_000);
            self.session.announce(&format!("unpacking {label} ({megabytes} MB), to find the files in it"));
        }
        let (sender, receiver) = mpsc::channel(2);
        let (archive, create) = (self.archive, self.copy_maker());
        // If this future is dropped, the channel closes, and the thread ends at the next piece.
        let reading = tokio::task::spawn_blocking(move || {
            let mut layer = HashingReader { receiver, piece: Bytes::new(), hasher: Sha256::new() };
            let mut copies = Vec::new();
            let read = archive.read(&mut layer, create, &mut copies);
            let read = read.and_then(|contents| Ok((contents, layer.finish()?)));
            (read, copies)
        });
        let fetched = self.fetch_into(sender).await;
        let (read, copies) = reading.await.expect("the reader does not panic");
        let checked = fetched.and_then(|()| match read {
            Ok((contents, digest)) if digest == self.layer.digest => Ok(contents),
            Ok(_) => Err(self.damaged("it does not match its digest")),
            Err(failure) => Err(self.explain(failure)),
        });
        if checked.is_err() {
            copies.iter().for_each(|copy| copy.discard());
        }
        Ok((checked?, copies))
    }

    /// A function that starts the cache's copy of a file in this layer.
    fn copy_maker(&self) -> impl Fn(&ArchivedFile) -> Option<Box<dyn UnpackedFile>> + use<> {
        let (session, store) = (self.session.clone(), self.store.clone());
        let (image, layer) = (self.image.digest.clone(), self.layer.digest.clone());
        let footprint = self.image.layers.iter().fold(0, |sum: u64, layer| sum.saturating_add(layer.size));
        move |file| {
            let cache = session.settings().unpack_cache.as_ref().filter(|_| file.size > 0)?;
            let info = file_info(&image, &layer, &file.path, file.size, Some(file.member.clone()));
            let object = Object::new(session.clone(), store.clone(), Arc::default(), file.path.clone(), info);
            cache.create(object.identity(), file.size, footprint)
        }
    }

    /// Sends the layer's bytes in order, until they end or the reader has given up.
    async fn fetch_into(&self, reader: mpsc::Sender<Bytes>) -> Result<()> {
        let size = self.layer.size;
        let first_end = size.min(PIECE);
        if reader.send(self.read(0..first_end).await?.into()).await.is_err() {
            return Ok(());
        }
        if self.blob.needs_one_stream() {
            return self.stream_into(reader, first_end).await;
        }
        let starts = (first_end..size).step_by(PIECE as usize);
        let reads = starts.map(|start| self.read(start..size.min(start.saturating_add(PIECE))));
        let mut pieces = stream::iter(reads).buffered(PIECES_AHEAD);
        while let Some(piece) = pieces.next().await {
            if reader.send(piece?.into()).await.is_err() {
                break;
            }
        }
        Ok(())
    }

    /// Sends the bytes from `start` on, for a server that ignores ranges.
    async fn stream_into(&self, reader: mpsc::Sender<Bytes>, start: u64) -> Result<()> {
        let (sender, mut arrived) = mpsc::unbounded_channel();
        let mut fetch = pin!(self.blob.fetch(start..self.layer.size, true, move |_, piece| {
            _ = sender.send(Bytes::copy_from_slice(piece));
            Ok::<_, Error>(())
        }));
        let mut is_fetched = false;
        // The fetch is polled only while no piece waits, so a slow reader holds the server back.
        while !(is_fetched && arrived.is_empty()) {
            tokio::select! {
                biased;
                Some(piece) = arrived.recv() => if reader.send(piece).await.is_err() { break },
                fetched = &mut fetch, if !is_fetched => is_fetched = fetched.map(|_| true)?,
            }
        }
        Ok(())
    }

    fn damaged(&self, evidence: &str) -> Error {
        let hint = "if this happens again, it is damaged in the registry or on the way: push it again";
        Error::new(ErrorKind::Corrupt, format!("{} is damaged: {evidence}", self.label()), hint)
    }

    fn explain(&self, failure: Failure) -> Error {
        match failure {
            Failure::Unreadable(error) => self.damaged(&format!("unpacking fails with {}", quoted(&error.to_string()))),
            Failure::Refused(why) => {
                let hint = "pack the model again as ordinary files, or publish it with `mega push`";
                Error::new(ErrorKind::InvalidFormat, format!("{} {why}", self.label()), hint)
            }
        }
    }
}

/// Reads the pieces of a layer on a thread, and hashes them.
struct HashingReader {
    receiver: mpsc::Receiver<Bytes>,
    piece: Bytes,
    hasher: Sha256,
}

impl HashingReader {
    /// Reads what follows the archive's last file, and returns the layer's SHA-256 in hexadecimal.
    fn finish(&mut self) -> io::Result<String> {
        io::copy(self, &mut io::sink())?;
        Ok(hex::encode(self.hasher.finalize_reset()))
    }
}

impl Read for HashingReader {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        while self.piece.is_empty() {
            let Some(piece) = self.receiver.blocking_recv() else { return Ok(0) };
            self.hasher.update(&piece);
            self.piece = piece;
        }
        let part = self.piece.split_to(buffer.len().min(self.piece.len()));
        buffer[..part.len()].copy_from_slice(&part);
        Ok(part.len())
    }
}
