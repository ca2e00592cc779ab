//! Ranges of one pinned version of an object, through cuts, stalls and stragglers.

use std::ops::Range;
use std::pin::pin;
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, Instant, SystemTime};

use crc_fast::CrcAlgorithm;
use http::header::{CONTENT_TYPE, IF_MATCH, RANGE};
use http::{HeaderMap, HeaderValue};
use reqwest::Response;
use serde::{Deserialize, Serialize};
use tokio::sync::OnceCell;
use url::Url;

use crate::client::Call;
use crate::error::Retry;
use crate::reply::{compression, content_range, etag, header, origin};
use crate::retry::Patience;
use crate::stores::Request;
use crate::stores::bucket::{Bucket, Dialect};
use crate::stores::s3::checksums;
use crate::transport::failure;
use crate::{Algorithm, Checksum, Error, ErrorKind, Place, Published, Result, locked};

/// How often a body's pace is looked at.
const TICK: Duration = Duration::from_millis(50);

/// No part but the last may be smaller than 5 MiB, so an object up to this size has only one.
const SMALL: u64 = 4 << 20;

/// How a gzip stream starts.
const GZIP: &[u8] = b"\x1f\x8b\x08";

/// A published hash of a whole object, in hexadecimal.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Digest {
    /// SHA-256 of the bytes.
    Sha256(String),
    /// Git's name for the bytes as a blob.
    GitBlob(String),
}

impl Digest {
    fn checksum(&self) -> Option<Checksum> {
        match self {
            Self::Sha256(hex) => Checksum::from_hex(Algorithm::Sha256, hex),
            Self::GitBlob(hex) => Checksum::from_hex(Algorithm::GitBlob, hex),
        }
    }
}

/// What tells one version of an object from another. The cache stores this, so its serialised form is fixed.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Version {
    /// A strong ETag from a reply. Every later reply must carry it.
    Etag(String),
    /// A strong ETag from a listing. Replies must not contradict it.
    ListedEtag(String),
    /// A file in a commit.
    Commit {
        /// The commit's id.
        commit: String,
        /// The file's hash.
        digest: Digest,
    },
    /// No validator, but a manifest has the hash of each block.
    Hashed {
        /// The SHA-256 of the object, in hexadecimal.
        sha256: String,
        /// As for an unpinned object.
        clue: String,
    },
    /// Nothing trustworthy: the object is read in one stream, and each look at it counts as a new version.
    Unpinned {
        /// A weak ETag or a date. A change in it is a change, but not the reverse.
        clue: String,
        /// Tells this look from others.
        nonce: String,
    },
}

/// One version of a file in a folder.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct ObjectInfo {
    /// The path below the folder.
    pub name: String,
    /// In bytes.
    pub size: u64,
    /// The pin.
    pub version: Version,
    /// When it was written, in seconds since 1970 by the store's clock.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub modified: Option<u64>,
    /// The store's clock when it told of this version. `None` for a version that the cache remembers.
    #[serde(skip)]
    pub seen_at: Option<SystemTime>,
    /// What came with the listing. [`Object::checksum`] may know more.
    #[serde(skip)]
    pub(crate) checksum: Published,
}

impl ObjectInfo {
    /// A file that a store has just told of, with no checksum.
    pub(crate) fn new(name: String, size: u64, version: Version, modified: Option<SystemTime>) -> Self {
        let modified = modified.and_then(|time| time.duration_since(SystemTime::UNIX_EPOCH).ok());
        let modified = modified.map(|since| since.as_secs());
        Self { name, size, version, modified, seen_at: Some(SystemTime::now()), checksum: Published::Nothing }
    }

    /// The same version, under the path `name`.
    pub fn named(self, name: String) -> Self {
        Self { name, ..self }
    }
}

/// How a fetch ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fetched {
    /// Every byte was delivered.
    All,
    /// The server ignores ranges. Ask for all that is still wanted in one stream.
    NeedsOneStream,
}

/// A pinned object.
pub struct Object {
    place: Place,
    info: ObjectInfo,
    subject: String,
    one_stream: AtomicBool,
    /// Where the last request was redirected to. Going there directly saves a round trip and the hub's rate limit.
    shortcut: Mutex<Option<Url>>,
    /// For an unpinned object, the length and CRC of the longest start seen so far. Each new stream must repeat it.
    seen: Mutex<(u64, u64)>,
    /// Set once there is nothing more to ask.
    checksum: OnceCell<Published>,
}

enum Failure<E> {
    Remote(Error),
    Sink(E),
}

impl<E> From<Error> for Failure<E> {
    fn from(error: Error) -> Self {
        Self::Remote(error)
    }
}

impl Object {
    pub(crate) fn new(place: Place, info: ObjectInfo) -> Self {
        let one_stream = AtomicBool::new(matches!(info.version, Version::Unpinned { .. }));
        let checksum = OnceCell::new_with(match (&info.version, &info.checksum) {
            (Version::Commit { digest, .. }, _) => Some(digest.checksum().into()),
            // Nothing would tie a checksum to the version that is read.
            (Version::Unpinned { .. } | Version::Hashed { .. }, _) => Some(Published::Nothing),
            (_, Published::OnRequest) if info.size == 0 => Some(Published::Nothing),
            (_, Published::OnRequest) => None,
            (_, known) => Some(known.clone()),
        });
        let (shortcut, seen) = Default::default();
        Self { subject: place.to_string(), place, info, one_stream, shortcut, seen, checksum }
    }

    /// What is known of its checksum so far.
    pub fn checksum(&self) -> &Published {
        self.checksum.get().unwrap_or(&Published::OnRequest)
    }

    /// Asks the store for the checksum, if that takes a request and has not been done.
    pub async fn ask_for_checksum(&self) -> Result<&Published> {
        let ask = || async {
            let Some(bucket) = self.place.store.as_bucket() else { return Ok(Published::Nothing) };
            let _slot = self.place.client.link().slot_for(0).await;
            bucket.checksum(&self.place, &self.info).await.map(Published::from)
        };
        self.checksum.get_or_try_init(ask).await
    }

    /// Whether a fetch of the whole object would learn its checksum, before the first byte, with no request more.
    pub fn fetch_tells_checksum(&self) -> bool {
        self.teller_of_checksum().is_some()
    }

    fn teller_of_checksum(&self) -> Option<&dyn Bucket> {
        let is_due = !self.checksum.initialized() && self.info.size <= SMALL;
        self.place.store.as_bucket().filter(|bucket| is_due && bucket.dialect() == Dialect::S3)
    }

    /// Asks where each of the `count` parts that the object was uploaded in ends. `None` if the store does not tell.
    pub async fn part_ends(&self, count: usize) -> Result<Option<Vec<u64>>> {
        let Some(bucket) = self.place.store.as_bucket() else { return Ok(None) };
        bucket.part_ends(&self.place, &self.info, count as u64).await
    }

    /// The version that is read.
    pub fn info(&self) -> &ObjectInfo {
        &self.info
    }

    /// Text that is equal for two objects exactly when they are the same version at the same address.
    pub fn identity(&self) -> [String; 3] {
        let version = match &self.info.version {
            Version::Etag(tag) | Version::ListedEtag(tag) => format!("etag {tag}"),
            Version::Commit { digest: Digest::Sha256(hex) | Digest::GitBlob(hex), .. } => format!("hash {hex}"),
            Version::Hashed { sha256, clue } => format!("hashed {sha256} {clue}"),
            Version::Unpinned { nonce, .. } => format!("nonce {nonce}"),
        };
        [self.place.store.identity(&self.place.path), self.info.size.to_string(), version]
    }

    /// Whether every request costs a read from the object's start, so that there should be only one.
    pub fn needs_one_stream(&self) -> bool {
        self.one_stream.load(Relaxed)
    }

    /// Reads a small range.
    pub async fn read(&self, range: Range<u64>) -> Result<Vec<u8>> {
        let mut bytes = Vec::new();
        let append = |_, piece: &[u8]| {
            bytes.extend_from_slice(piece);
            Ok::<_, Error>(())
        };
        self.fetch(range, true, append).await?;
        Ok(bytes)
    }

    /// Gives `sink` each byte of `range` once, in order, with its offset. After a failure, discard what it did with
    /// the bytes of an unpinned object.
    ///
    /// With `one_stream`, a reply that holds the whole object is read from its start; without, it ends the fetch.
    pub async fn fetch<E: From<Error>>(
        &self,
        mut range: Range<u64>,
        one_stream: bool,
        mut sink: impl FnMut(u64, &[u8]) -> std::result::Result<(), E>,
    ) -> std::result::Result<Fetched, E> {
        let mut patience = Patience::new(&self.place.client);
        let mut done = range.is_empty();
        while !done {
            let before = range.start;
            let attempt = match self.begin(&range, patience.failures()).await {
                Ok((response, _)) if response.status() == 200 && !one_stream && range != (0..self.info.size) => {
                    return Ok(Fetched::NeedsOneStream);
                }
                Ok((response, holds)) => self.receive(response, holds, &mut range, &mut sink).await,
                Err(error) => Err(error.into()),
            };
            if range.start > before {
                patience.note_progress();
            }
            match attempt {
                Ok(()) => done = range.is_empty(),
                Err(Failure::Sink(error)) => return Err(error),
                Err(Failure::Remote(error)) => patience.wait(error).await?,
            }
        }
        Ok(Fetched::All)
    }

    fn is_unpinned(&self) -> bool {
        matches!(self.info.version, Version::Unpinned { .. })
    }

    /// Asks for `range`. Returns the reply, checked against the pin, and the range that it holds.
    async fn begin(&self, range: &Range<u64>, failures: u32) -> Result<(Response, Range<u64>)> {
        let (client, store) = (&self.place.client, &*self.place.store);
        let asked = if self.is_unpinned() { 0..range.end.max(locked(&self.seen).0) } else { range.clone() };
        let mut headers = HeaderMap::new();
        let mut add = |name, value: String| headers.extend(HeaderValue::try_from(value).map(|value| (name, value)));
        // S3 sends the checksum only in a reply to a request without a range.
        let teller = self.teller_of_checksum().filter(|_| asked == (0..self.info.size));
        if teller.is_none() {
            add(RANGE, format!("bytes={}-{}", asked.start, asked.end - 1));
        }
        if let Some(tag) = self.info.version.tag() {
            add(IF_MATCH, format!("\"{tag}\""));
        }

        let request = match teller {
            Some(bucket) => bucket.address(&self.place.path, None, checksums::checksum_mode(), None).await?,
            None => store.request(&self.place.path, Some(&self.info.version)).await?,
        };
        let home = request.url.origin();
        let shortcut = locked(&self.shortcut).clone();
        let request = shortcut.clone().map_or(request, Request::anonymous);
        let stall = client.settings().stall_timeout;
        let wait = client.link().late_after().map_or(stall, |late| (late * (1 << failures.min(10))).min(stall));
        let sent = client.send(Call { store, subject: &self.subject, request, headers, wait }).await;
        let checked = sent.and_then(|response| Ok((self.check(&response, &asked)?, response)));
        *locked(&self.shortcut) =
            checked.as_ref().ok().map(|(_, to)| to.url().clone()).filter(|to| to.has_host() && to.origin() != home);
        match checked {
            Ok((holds, response)) => {
                if teller.is_some() {
                    // If a HEAD is under way, its answer is the same.
                    _ = self.checksum.set(checksums::of_small_object(response.headers(), self.info.size).into());
                }
                Ok((response, holds))
            }
            // Signed addresses expire. Only the store's own address has the last word.
            Err(error) if shortcut.is_some() && error.retry == Retry::Never => Err(error.retry(Retry::Now)),
            Err(error) if error.kind == ErrorKind::NotFound && !matches!(self.info.version, Version::Commit { .. }) => {
                Err(Error::changed(&self.subject, "it was deleted"))
            }
            // It may be only the checksum that is refused.
            Err(error) if teller.is_some() && error.retry == Retry::Never && error.refusal.is_some() => {
                _ = self.checksum.set(Published::Nothing);
                Err(error.retry(Retry::Now))
            }
            Err(error) => Err(error),
        }
    }

    fn check(&self, response: &Response, asked: &Range<u64>) -> Result<Range<u64>> {
        let (headers, size, origin) = (response.headers(), self.info.size, origin(response.url()));
        let broken = |cause| Error::broken(&self.subject, &origin, cause);
        let changed = |evidence: &str| Error::changed(&self.subject, format_args!("{origin} {evidence}"));
        let (holds, total) = match response.status().as_u16() {
            200 => (0..size, response.content_length()),
            206 => {
                let (holds, total) =
                    content_range(headers).ok_or_else(|| broken("a reply with a bad Content-Range"))?;
                (holds, Some(total))
            }
            412 => return Err(changed("has another ETag")),
            416 => return Err(changed("has a shorter object")),
            _ => return Err(broken("a reply with no data")),
        };
        if total != Some(size) && header(headers, CONTENT_TYPE).is_some_and(|kind| kind.starts_with("text/html")) {
            return Err(Error::html(&self.subject, &origin));
        }
        if let Some(total) = total.filter(|total| *total != size) {
            return Err(changed(&format!("now has {total} bytes, not {size}")));
        }
        match (&self.info.version, etag(headers)) {
            (Version::Etag(ours) | Version::ListedEtag(ours), Some(theirs)) if ours != theirs => {
                return Err(changed("has another ETag"));
            }
            (Version::Etag(_), None) => return Err(broken("a reply without the object's ETag")),
            (Version::ListedEtag(_), None) if total.is_none() => return Err(broken("a reply with no ETag or length")),
            _ => {}
        }
        if !holds.contains(&asked.start) || response.content_length().is_some_and(|len| len > holds.end - holds.start) {
            return Err(broken("a reply with another range than was asked for"));
        }
        if response.status() == 200 && *asked != holds {
            self.one_stream.store(true, Relaxed);
        }
        Ok(holds)
    }

    /// Delivers what a body, which `holds` some range, has of `wanted`, and moves the start of `wanted` along.
    async fn receive<E>(
        &self,
        mut response: Response,
        holds: Range<u64>,
        wanted: &mut Range<u64>,
        sink: &mut impl FnMut(u64, &[u8]) -> std::result::Result<(), E>,
    ) -> std::result::Result<(), Failure<E>> {
        let (link, stall) = (self.place.client.link(), self.place.client.settings().stall_timeout);
        let url = response.url().clone();
        let broken = |cause: &str| Error::broken(&self.subject, &origin(&url), cause);
        // An object can also be labelled as compressed by mistake. It then comes as it is, at its full length.
        let (mut label, length) = (compression(response.headers()).map(String::from), response.content_length());
        let mut replay = self.is_unpinned().then(|| Replay::new(*locked(&self.seen)));
        let needed = wanted.end.max(replay.as_ref().map_or(0, |replay| replay.earlier.0));
        let (mut at, end) = (holds.start, holds.end.min(needed));

        // Time is counted in ticks that fired, not by the clock: a pause on our side is not the connection's fault.
        let mut tick = pin!(tokio::time::sleep(TICK));
        let (mut silence, mut watched, mut watched_from) =
            (Duration::ZERO, Duration::ZERO, (at, Instant::now(), link.bytes()));
        while at < end {
            let chunk = tokio::select! {
                biased;
                chunk = response.chunk() => chunk.map_err(|error| failure(&self.subject, &url, error))?,
                () = &mut tick => {
                    tick.as_mut().reset((Instant::now() + TICK).into());
                    (silence, watched) = (silence + TICK, watched + TICK);
                    if silence > stall {
                        return Err(Error::silent(&self.subject, &origin(&url), stall).into());
                    }
                    if let Some(slow) = link.is_straggler(at - watched_from.0, link.bytes() - watched_from.2, watched, end - at) {
                        link.note_rate(at - watched_from.0, watched_from.1.elapsed());
                        (watched, watched_from) = (Duration::ZERO, (at, Instant::now(), link.bytes()));
                        if slow && !self.needs_one_stream() {
                            return Err(broken("far slower than other connections").retry(Retry::Now).into());
                        }
                    }
                    continue;
                }
            };
            let chunk = chunk.ok_or_else(|| broken("the reply ended early"))?;
            link.note_bytes(chunk.len());
            if self.needs_one_stream() {
                link.keep_pace(chunk.len() as u64).await;
            }
            if let Some(name) = label.take()
                && (length != Some(holds.end - holds.start) || chunk.starts_with(GZIP))
            {
                return Err(broken(&format!("a reply compressed with {name}, though it was asked not to")).into());
            }
            silence = Duration::ZERO;
            let chunk = &chunk[..chunk.len().min((end - at) as usize)];
            if let Some(replay) = &mut replay {
                let longest = replay.take(chunk).ok_or_else(|| Error::changed(&self.subject, "two reads differ"))?;
                let mut seen = locked(&self.seen);
                *seen = longest.max(*seen);
            }
            let (from, to) = (at.max(wanted.start), wanted.end.min(at + chunk.len() as u64));
            if from < to {
                sink(from, &chunk[(from - at) as usize..(to - at) as usize]).map_err(Failure::Sink)?;
                wanted.start = to;
            }
            at += chunk.len() as u64;
        }
        if at - watched_from.0 >= 1 << 20 {
            link.note_rate(at - watched_from.0, watched_from.1.elapsed());
        }
        if replay.is_some() && at < needed {
            return Err(broken("the reply holds only part of an object that has no ETag").into());
        }
        Ok(())
    }
}

/// Checks that a stream starts with the bytes that an earlier stream had.
struct Replay {
    earlier: (u64, u64),
    crc: crc_fast::Digest,
}

impl Replay {
    fn new(earlier: (u64, u64)) -> Self {
        Self { earlier, crc: crc_fast::Digest::new(CrcAlgorithm::Crc64Nvme) }
    }

    /// The length and CRC of the stream with `chunk` added, or `None` if it has turned out to differ.
    fn take(&mut self, chunk: &[u8]) -> Option<(u64, u64)> {
        let repeated = self.earlier.0.saturating_sub(self.crc.get_amount());
        let (old, new) = chunk.split_at(chunk.len().min(repeated as usize));
        self.crc.update(old);
        if repeated > 0 && repeated == old.len() as u64 && self.crc.finalize() != self.earlier.1 {
            return None;
        }
        self.crc.update(new);
        Some((self.crc.get_amount(), self.crc.finalize()))
    }
}
