//! Fetching ranges of one version of an object.
//!
//! A fetch delivers each byte once and in order, and only bytes of that version. Every reply is checked against the
//! version's size and ETag before its body is used. If a connection breaks, stalls or is far slower than the others,
//! the rest of the range is asked for again.
//!
//! A file in a registry's archive is a part of what is *stored*, which is the layer. Only [`Object::fetch`] knows the
//! difference: all that it calls works on the stored bytes.

use std::ops::Range;
use std::pin::pin;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use http::header::{CONTENT_TYPE, IF_MATCH, RANGE};
use reqwest::Response;
use tokio::sync::OnceCell;
use url::Url;

use crate::checksum::Published;
use crate::decompress::Decompressor;
use crate::error::{Error, ErrorKind, Result, Retry};
use crate::net::address::origin;
use crate::net::link::Link;
use crate::net::reply::{compression, content_range, etag, header};
use crate::net::request::{StoreRequest, headers};
use crate::net::session::Session;
use crate::net::transport::explain_failure;
use crate::replay::{Prefix, ReplayCheck};
use crate::resolver::{Location, Resolver};
use crate::stores::call::Call;
use crate::stores::s3::checksums;
use crate::stores::store::{Bucket, Dialect, Store};
use crate::util::locked;
use crate::version::{Compression, Digest, Member, ObjectInfo, Version};

/// How often the speed of a body is checked.
const TICK: Duration = Duration::from_millis(50);
/// An S3 object of up to this size has only one part, since no part but the last may be smaller than 5 MiB.
const SURELY_ONE_PART: u64 = 4 << 20;
/// The least time that the hub's CDN gets to begin a reply. For bytes that it has not cached, it takes 2 or 3 s.
const CDN_PATIENCE: Duration = Duration::from_secs(5);
/// How a gzip stream starts.
const GZIP_MAGIC: &[u8] = b"\x1f\x8b\x08";

/// How a fetch ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fetched {
    /// Every byte was delivered.
    All,
    /// The server ignores ranges. Ask for all that is still wanted in one stream.
    NeedsOneStream,
}

/// One version of an object in a store, ready to be read.
pub struct Object {
    session: Session,
    store: Arc<dyn Store>,
    path: String,
    info: ObjectInfo,
    /// What errors call the object.
    subject: String,
    needs_one_stream: AtomicBool,
    resolver: Arc<Resolver>,
    /// Where the last request was redirected to, in a store other than the hub. Going there saves a round trip.
    redirected_to: Mutex<Option<Url>>,
    /// If nothing identifies the version: the longest start of the object that was seen. Each stream must repeat it.
    longest_prefix: Mutex<Prefix>,
    /// Set once there is nothing more to ask the store about the checksum.
    checksum: OnceCell<Published>,
}

/// Why an attempt at a fetch ended early.
enum Failure<E> {
    /// The store or the network failed, which may be worth a retry.
    Remote(Error),
    /// The caller's sink failed, which ends the fetch.
    Sink(E),
}

impl<E> From<Error> for Failure<E> {
    fn from(error: Error) -> Self {
        Self::Remote(error)
    }
}

/// Why the read of a compressed layer ends before the layer does.
enum Stop<E> {
    /// All that was wanted has been delivered.
    Done,
    Failed(E),
}

impl<E: From<Error>> From<Error> for Stop<E> {
    fn from(error: Error) -> Self {
        Self::Failed(error.into())
    }
}

impl Object {
    pub(crate) fn new(
        session: Session,
        store: Arc<dyn Store>,
        resolver: Arc<Resolver>,
        path: String,
        info: ObjectInfo,
    ) -> Self {
        let checksum = match (&info.version, &info.checksum) {
            (Version::Commit { digest, .. }, _) => Some(digest.to_checksum().into()),
            (Version::Layer(file), _) => Some(file.checksum(info.size).into()),
            // Without an ETag, nothing would tie the store's checksum to the version that is read.
            (Version::Unpinned { .. } | Version::Hashed { .. }, _) => Some(Published::Nothing),
            (_, Published::OnRequest) if info.size == 0 => Some(Published::Nothing),
            (_, Published::OnRequest) => None,
            (_, known) => Some(known.clone()),
        };
        let is_compressed = info.version.member().is_some_and(|member| member.compression.is_some());
        Self {
            subject: store.display(&path),
            needs_one_stream: AtomicBool::new(info.version.is_unidentified() || is_compressed),
            redirected_to: Mutex::default(),
            longest_prefix: Mutex::default(),
            checksum: OnceCell::new_with(checksum),
            session,
            store,
            resolver,
            path,
            info,
        }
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
            Version::Layer(file) => match &file.member {
                None => format!("hash {}", file.layer),
                Some(member) => format!("layer {} at {}", file.layer, member.offset),
            },
            Version::Hashed { sha256, clue } => format!("hashed {sha256} {clue}"),
            Version::Unpinned { nonce, .. } => format!("nonce {nonce}"),
        };
        [self.store.identity(&self.path), self.info.size.to_string(), version]
    }

    /// Whether every request reads from the object's start, so that there should be only one.
    pub fn needs_one_stream(&self) -> bool {
        self.needs_one_stream.load(Relaxed)
    }

    /// Whether a [variable](crate::StorePath::offline_variable) forbids requests to its store.
    pub fn is_offline(&self) -> bool {
        self.store.offline_variable().is_some()
    }

    /// What is known so far about the store's checksum of the object.
    pub fn checksum(&self) -> &Published {
        self.checksum.get().unwrap_or(&Published::OnRequest)
    }

    /// Returns the store's checksum of the object, and asks the store for it if it is not known yet.
    pub async fn ask_for_checksum(&self) -> Result<&Published> {
        let ask = || async {
            let Some(bucket) = self.store.as_bucket() else { return Ok(Published::Nothing) };
            let _slot = self.session.link().slot_for(0).await;
            bucket.checksum(&self.session, &self.path, &self.info).await.map(Published::from)
        };
        self.checksum.get_or_try_init(ask).await
    }

    /// Whether a fetch of the whole object would learn its checksum before the first byte, without another request.
    pub fn fetch_tells_checksum(&self) -> bool {
        self.bucket_that_sends_checksum().is_some()
    }

    /// The object's bucket, if the checksum is still unknown and would come with a GET of the whole object.
    fn bucket_that_sends_checksum(&self) -> Option<&dyn Bucket> {
        let bucket = self.store.as_bucket()?;
        let is_wanted = !self.checksum.initialized() && self.info.size <= SURELY_ONE_PART;
        (is_wanted && bucket.dialect() == Dialect::S3).then_some(bucket)
    }

    /// Asks where each of the `count` parts that the object was uploaded in ends. `None` if the store does not say.
    pub async fn part_ends(&self, count: usize) -> Result<Option<Vec<u64>>> {
        let Some(bucket) = self.store.as_bucket() else { return Ok(None) };
        bucket.part_ends(&self.session, &self.path, &self.info, count as u64).await
    }

    /// Reads a small range into memory.
    pub async fn read(&self, range: Range<u64>) -> Result<Vec<u8>> {
        // Growing it piece by piece would fragment the heap. A longer range is not trusted to exist.
        let mut bytes = Vec::with_capacity(range.end.saturating_sub(range.start).min(16 << 20) as usize);
        let append = |_, piece: &[u8]| {
            bytes.extend_from_slice(piece);
            Ok::<_, Error>(())
        };
        self.fetch(range, true, append).await?;
        Ok(bytes)
    }

    /// Gives `sink` each byte of `range` once, in order, with its offset.
    ///
    /// A server may ignore the range and send the whole object. With `one_stream`, such a reply is read from its start.
    /// Without, the fetch ends as [`Fetched::NeedsOneStream`].
    ///
    /// If the version is [`Version::Unpinned`] and the fetch fails, discard all that `sink` was given: those bytes may
    /// be of two versions.
    pub async fn fetch<E: From<Error>>(
        &self,
        range: Range<u64>,
        one_stream: bool,
        mut sink: impl FnMut(u64, &[u8]) -> std::result::Result<(), E>,
    ) -> std::result::Result<Fetched, E> {
        let member = self.info.version.member();
        let start = member.map_or(0, |member| member.offset);
        let in_archive = start + range.start..start + range.end;
        let sink = |offset, bytes: &[u8]| sink(offset - start, bytes);
        match member {
            Some(Member { compression: Some(compression), .. }) if !range.is_empty() => {
                self.fetch_compressed(*compression, in_archive, sink).await
            }
            _ => self.fetch_stored(in_archive, one_stream, sink).await,
        }
    }

    /// How many bytes are stored.
    fn stored_size(&self) -> u64 {
        self.info.version.member().map_or(self.info.size, |member| member.layer_size)
    }

    /// Gives `sink` the range `wanted` of what the stored bytes decompress to. They are read from their start.
    async fn fetch_compressed<E: From<Error>>(
        &self,
        compression: Compression,
        wanted: Range<u64>,
        mut sink: impl FnMut(u64, &[u8]) -> std::result::Result<(), E>,
    ) -> std::result::Result<Fetched, E> {
        let damaged = || {
            let message = format!("the layer that holds `{}` is damaged: it cannot be decompressed", self.subject);
            Error::new(ErrorKind::Corrupt, message, "if this happens again, push the model again")
        };
        let mut decompressor = Decompressor::new(compression).map_err(|_| damaged())?;
        let mut offset = 0;
        let decompress = |_, mut input: &[u8]| {
            while !input.is_empty() {
                let output = decompressor.step(&mut input).map_err(|_| damaged())?;
                let (from, to) = (offset.max(wanted.start), wanted.end.min(offset + output.len() as u64));
                if from < to {
                    sink(from, &output[(from - offset) as usize..(to - offset) as usize]).map_err(Stop::Failed)?;
                }
                offset += output.len() as u64;
                if offset >= wanted.end {
                    return Err(Stop::Done);
                }
            }
            Ok(())
        };
        match self.fetch_stored(0..self.stored_size(), true, decompress).await {
            Err(Stop::Done) => Ok(Fetched::All),
            Err(Stop::Failed(error)) => Err(error),
            Ok(_) => Err(damaged().into()),
        }
    }

    /// [Fetches](Self::fetch) a range of the stored bytes.
    async fn fetch_stored<E: From<Error>>(
        &self,
        mut range: Range<u64>,
        one_stream: bool,
        mut sink: impl FnMut(u64, &[u8]) -> std::result::Result<(), E>,
    ) -> std::result::Result<Fetched, E> {
        let mut backoff = self.session.backoff();
        let mut is_done = range.is_empty();
        while !is_done {
            let before = range.start;
            let attempt = match self.request(&range, backoff.failures()).await {
                Ok((response, _)) if response.status() == 200 && !one_stream && range != (0..self.stored_size()) => {
                    return Ok(Fetched::NeedsOneStream);
                }
                Ok((response, body_range)) => self.receive(response, body_range, &mut range, &mut sink).await,
                Err(error) => Err(error.into()),
            };
            if range.start > before {
                backoff.note_progress();
            }
            match attempt {
                Ok(()) => is_done = range.is_empty(),
                Err(Failure::Sink(error)) => return Err(error),
                Err(Failure::Remote(error)) => backoff.wait(error).await?,
            }
        }
        Ok(Fetched::All)
    }

    /// Asks for `range` once, after so many `failures`. Returns the reply, whose head has been checked, and the range
    /// of the object that its body holds.
    async fn request(&self, range: &Range<u64>, failures: u32) -> Result<(Response, Range<u64>)> {
        let asked = if self.info.version.is_unidentified() {
            0..range.end.max(locked(&self.longest_prefix).len)
        } else {
            range.clone()
        };
        // S3 sends the checksum only in its reply to a request without a range.
        let checksum_bucket = self.bucket_that_sends_checksum().filter(|_| asked == (0..self.info.size));
        let asks_for_checksum = checksum_bucket.is_some();
        let headers = headers([
            (RANGE, (!asks_for_checksum).then(|| format!("bytes={}-{}", asked.start, asked.end - 1))),
            (IF_MATCH, self.info.version.tag().map(|tag| format!("\"{tag}\""))),
        ]);
        let mut request = match checksum_bucket {
            Some(bucket) => bucket.address(&self.path, None, checksums::checksum_mode(), None).await?,
            None => self.store.request(&self.path, Some(&self.info.version)).await?,
        };
        let own_origin = request.url.origin();
        let mut wait = self.time_to_wait_for_head(failures);
        let mut may_have_expired = false;
        let location = self.locate_on_hub(&request, &asked).await.map_err(|error| self.explain_absence(error))?;
        if let Some(location) = &location {
            request = location.request.clone();
            may_have_expired = !location.is_fresh;
            wait = wait.max(CDN_PATIENCE.min(self.session.settings().stall_timeout));
        } else if let Some(url) = locked(&self.redirected_to).clone() {
            request = StoreRequest::anonymous(url);
            may_have_expired = true;
        }

        let call = Call { headers, wait, ..Call::new(&self.session, &*self.store, &self.subject, request) };
        let checked = call.send().await.and_then(|response| {
            let body_range = self.check_reply(&response, &asked)?;
            Ok((response, body_range))
        });
        match (&location, &checked) {
            (Some(location), Err(error)) => location.note_failure(error, failures).await,
            // A redirect of the hub's for one range is good for no other.
            _ if self.store.has_download_links() => {}
            (_, Ok((response, _))) => {
                let is_elsewhere = response.url().has_host() && response.url().origin() != own_origin;
                *locked(&self.redirected_to) = is_elsewhere.then(|| response.url().clone());
            }
            // Going round by the store's own address would get past the pause.
            (_, Err(Error { retry: Retry::Paused { .. }, .. })) => {}
            (_, Err(_)) => *locked(&self.redirected_to) = None,
        }

        match checked {
            Ok((response, body_range)) => {
                if asks_for_checksum {
                    // This fails if a HEAD is asking too, whose answer will be the same.
                    _ = self.checksum.set(checksums::of_small_object(response.headers(), self.info.size).into());
                }
                Ok((response, body_range))
            }
            // The signed address that a redirect gave may have expired. Only the store's own address has the last word.
            Err(error) if may_have_expired && error.retry == Retry::Never => Err(error.with_retry(Retry::Now)),
            Err(error) if error.kind == ErrorKind::NotFound => Err(self.explain_absence(error)),
            // The store may refuse only to tell the checksum, so try again without asking for it.
            Err(error) if asks_for_checksum && error.retry == Retry::Never && error.refusal.is_some() => {
                _ = self.checksum.set(Published::Nothing);
                Err(error.with_retry(Retry::Now))
            }
            Err(error) => Err(error),
        }
    }

    /// Where the hub says that `request` for the range `asked` should go. `None` if it is to be sent as it is.
    async fn locate_on_hub(&self, request: &StoreRequest, asked: &Range<u64>) -> Result<Option<Location>> {
        // The hub serves the small files that are in Git itself, so asking first would only add a request.
        let is_in_git = matches!(self.info.version, Version::Commit { digest: Digest::GitBlob(_), .. });
        if !self.store.has_download_links() || (is_in_git && *asked == (0..self.info.size)) {
            return Ok(None);
        }
        self.resolver.locate(&self.session, &*self.store, &self.subject, request).await.map(Some)
    }

    /// If `error` says that the object is not there, it has changed since it was found, unless it is in a commit or
    /// an image.
    fn explain_absence(&self, error: Error) -> Error {
        if error.kind == ErrorKind::NotFound && self.info.version.commit().is_none() {
            return Error::changed(&self.subject, "it was deleted");
        }
        error
    }

    /// How long to wait for the head of a reply. It starts from the usual latency, and doubles with each failure.
    fn time_to_wait_for_head(&self, failures: u32) -> Duration {
        let stall_timeout = self.session.settings().stall_timeout;
        match self.session.link().late_after() {
            Some(late) => (late * (1 << failures.min(10))).min(stall_timeout),
            None => stall_timeout,
        }
    }

    /// Checks that `response` is of this version, and has the start of `asked`. Returns the range that its body holds.
    fn check_reply(&self, response: &Response, asked: &Range<u64>) -> Result<Range<u64>> {
        let headers = response.headers();
        let size = self.stored_size();
        let origin = origin(response.url());
        let broken = |cause| Error::broken(&self.subject, &origin, cause);
        let changed = |evidence: &str| match self.info.version {
            // A layer cannot change.
            Version::Layer(_) => {
                let message = format!("`{}` is not as its image describes it: {origin} {evidence}", self.subject);
                Error::new(ErrorKind::Corrupt, message, "push the model again")
            }
            _ => Error::changed(&self.subject, format_args!("{origin} {evidence}")),
        };
        let (body_range, total) = match response.status().as_u16() {
            200 => (0..size, response.content_length()),
            206 => {
                let (range, total) =
                    content_range(headers).ok_or_else(|| broken("a reply with a bad Content-Range"))?;
                (range, Some(total))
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
        let is_too_long = response.content_length().is_some_and(|len| len > body_range.end - body_range.start);
        if !body_range.contains(&asked.start) || is_too_long {
            return Err(broken("a reply with another range than was asked for"));
        }
        if response.status() == 200 && *asked != body_range {
            self.needs_one_stream.store(true, Relaxed);
        }
        Ok(body_range)
    }

    /// Reads a body that holds `body_range` of the object. It gives `sink` the part that is in `wanted`, and moves the
    /// start of `wanted` along as it does.
    async fn receive<E>(
        &self,
        mut response: Response,
        body_range: Range<u64>,
        wanted: &mut Range<u64>,
        sink: &mut impl FnMut(u64, &[u8]) -> std::result::Result<(), E>,
    ) -> std::result::Result<(), Failure<E>> {
        let link = self.session.link();
        let stall_timeout = self.session.settings().stall_timeout;
        let url = response.url().clone();
        let broken = |cause: &str| Error::broken(&self.subject, &origin(&url), cause);
        let mut compression = compression(response.headers()).map(String::from);
        let has_full_length = response.content_length() == Some(body_range.end - body_range.start);
        let mut replay = self.info.version.is_unidentified().then(|| ReplayCheck::new(*locked(&self.longest_prefix)));
        let needed_end = wanted.end.max(replay.as_ref().map_or(0, |replay| replay.earlier.len));
        let end = body_range.end.min(needed_end);
        let mut offset = body_range.start;

        // Time is counted in ticks that have fired, not by the clock: a pause of this process is not the connection's
        // fault.
        let mut tick = pin!(tokio::time::sleep(TICK));
        let mut silence = Duration::ZERO;
        let mut sample = SpeedSample::start(offset, link);
        while offset < end {
            let chunk = tokio::select! {
                biased;
                chunk = response.chunk() => chunk.map_err(|error| explain_failure(&self.subject, &url, error))?,
                () = &mut tick => {
                    tick.as_mut().reset((Instant::now() + TICK).into());
                    silence += TICK;
                    if silence > stall_timeout {
                        return Err(Error::silent(&self.subject, &origin(&url), stall_timeout).into());
                    }
                    if sample.tick_finds_straggler(offset, end, link) && !self.needs_one_stream() {
                        return Err(broken("far slower than other connections").with_retry(Retry::Now).into());
                    }
                    continue;
                }
            };
            let chunk = chunk.ok_or_else(|| broken("the reply ended early"))?;
            link.note_bytes(chunk.len());
            if self.needs_one_stream() {
                link.keep_pace(chunk.len() as u64).await;
            }
            // An object can be labelled as compressed by mistake. It then comes as it is, at its full length.
            if let Some(name) = compression.take()
                && (!has_full_length || chunk.starts_with(GZIP_MAGIC))
            {
                return Err(broken(&format!("a reply compressed with {name}, though it was asked not to")).into());
            }
            silence = Duration::ZERO;
            let chunk = &chunk[..chunk.len().min((end - offset) as usize)];
            if let Some(replay) = &mut replay {
                let prefix = replay.add(chunk).ok_or_else(|| Error::changed(&self.subject, "two reads differ"))?;
                let mut longest = locked(&self.longest_prefix);
                *longest = prefix.max(*longest);
            }
            let from = offset.max(wanted.start);
            let to = wanted.end.min(offset + chunk.len() as u64);
            if from < to {
                sink(from, &chunk[(from - offset) as usize..(to - offset) as usize]).map_err(Failure::Sink)?;
                wanted.start = to;
            }
            offset += chunk.len() as u64;
        }
        sample.finish(offset, link);
        if replay.is_some() && offset < needed_end {
            return Err(broken("the reply holds only part of an object that has no ETag").into());
        }
        Ok(())
    }
}

/// A measurement in progress of one connection's speed.
struct SpeedSample {
    began: Instant,
    /// The body's offset in the object when it began.
    first_offset: u64,
    /// How much the whole link had received when it began.
    first_link_bytes: u64,
    /// The time since then, counted in ticks.
    ticked: Duration,
}

impl SpeedSample {
    fn start(offset: u64, link: &Link) -> Self {
        Self { began: Instant::now(), first_offset: offset, first_link_bytes: link.bytes(), ticked: Duration::ZERO }
    }

    /// Counts a tick, with the body at `offset` on its way to `end`. Returns whether a new connection would do much
    /// better. Once the sample is long enough to tell either way, it is reported to `link` and a new one starts.
    fn tick_finds_straggler(&mut self, offset: u64, end: u64, link: &Link) -> bool {
        self.ticked += TICK;
        let received = offset - self.first_offset;
        let received_by_all = link.bytes() - self.first_link_bytes;
        let Some(is_straggler) = link.is_straggler(received, received_by_all, self.ticked, end - offset) else {
            return false;
        };
        link.note_rate(received, self.began.elapsed());
        *self = Self::start(offset, link);
        is_straggler
    }

    /// Reports the sample to `link` at the end of the body, unless it is too small to mean much.
    fn finish(self, offset: u64, link: &Link) {
        let received = offset - self.first_offset;
        if received >= 1 << 20 {
            link.note_rate(received, self.began.elapsed());
        }
    }
}
