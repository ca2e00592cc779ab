//! What all requests of a client share: its settings, its connections, its link, its pauses and its retry policy.

use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

use reqwest::Response;

use super::address::origin;
use super::backoff::Backoff;
use super::link::Link;
use super::outage::OutageAlarm;
use super::pause::Pauses;
use super::transport::{RequestSender, Transport, explain_failure};
use crate::error::{Error, ErrorKind, Result, Retry};
use crate::meter::Meter;
use crate::settings::Settings;

/// How often an optional request is retried after an answer of 500 or 502.
const OPTIONAL_RETRIES: u32 = 4;

/// Tells the user something while requests go on.
pub(crate) type Announcer = Arc<dyn Fn(&str) + Send + Sync>;

/// A handle on what all requests of a client share.
#[derive(Clone)]
pub(crate) struct Session {
    shared: Arc<Shared>,
    link: Arc<Link>,
    /// Goes off if a request through this handle finds its store down.
    alarm: Option<Arc<OutageAlarm>>,
    announcer: Option<Announcer>,
}

struct Shared {
    settings: Settings,
    transport: Transport,
    pauses: Pauses,
}

impl Session {
    pub fn new(settings: Settings, meter: Arc<Meter>) -> Self {
        let link = Link::new(settings.max_concurrency, settings.max_bandwidth, meter);
        let shared = Shared { settings, transport: Transport::default(), pauses: Pauses::default() };
        Self { shared: Arc::new(shared), link, alarm: None, announcer: None }
    }

    pub fn with_alarm(&self, alarm: &Arc<OutageAlarm>) -> Self {
        Self { alarm: Some(alarm.clone()), ..self.clone() }
    }

    pub fn with_announcer(&self, announcer: Announcer) -> Self {
        Self { announcer: Some(announcer), ..self.clone() }
    }

    /// This handle with a [sibling](Link::sibling) of its link.
    pub fn with_own_link(&self, meter: Arc<Meter>) -> Self {
        Self { link: self.link.sibling(meter), ..self.clone() }
    }

    /// Tells the user `message`, if anyone listens.
    pub fn announce(&self, message: &str) {
        if let Some(announcer) = &self.announcer {
            announcer(message);
        }
    }

    pub fn pauses(&self) -> &Pauses {
        &self.shared.pauses
    }

    pub fn settings(&self) -> &Settings {
        &self.shared.settings
    }

    pub fn link(&self) -> &Arc<Link> {
        &self.link
    }

    /// A sender for requests whose errors name `subject`.
    pub fn sender<'a>(&'a self, subject: &'a str) -> RequestSender<'a> {
        RequestSender { transport: &self.shared.transport, link: self.link(), subject }
    }

    /// Sets off this handle's alarm, if it has one.
    pub fn report_outage(&self, cause: &Error) {
        if let Some(alarm) = &self.alarm {
            alarm.raise(cause);
        }
    }

    /// The retry state for one new operation.
    pub fn backoff(&self) -> Backoff<'_> {
        Backoff::new(self.settings(), self.link(), self.alarm.as_deref())
    }

    /// Repeats `attempt` until it succeeds, fails for good, or runs out of time.
    pub async fn retrying<T, F: Future<Output = Result<T>>>(&self, attempt: impl Fn() -> F) -> Result<T> {
        let mut backoff = self.backoff();
        loop {
            match attempt().await {
                Ok(value) => return Ok(value),
                Err(error) => backoff.wait(error).await?,
            }
        }
    }

    /// Repeats `attempt`, which is a request that a server may not understand. Some answer those with 500 or 502, so
    /// after a few such answers this fails as [`ErrorKind::Unsupported`].
    pub async fn retrying_optional<T, F: Future<Output = Result<T>>>(&self, attempt: impl Fn() -> F) -> Result<T> {
        let failures = AtomicU32::new(0);
        let give_up_early = |error: Error| match error.refusal {
            Some((500 | 502, _)) if failures.fetch_add(1, Relaxed) >= OPTIONAL_RETRIES => {
                Error { kind: ErrorKind::Unsupported, ..error.with_retry(Retry::Never) }
            }
            _ => error,
        };
        self.retrying(|| async { attempt().await.map_err(give_up_early) }).await
    }

    /// Reads a small body into memory. It stops early once it has `enough` bytes.
    pub async fn read_body(&self, reply: &mut Response, enough: usize, subject: &str) -> Result<Vec<u8>> {
        let stall_timeout = self.settings().stall_timeout;
        let mut body = Vec::new();
        while body.len() < enough {
            match tokio::time::timeout(stall_timeout, reply.chunk()).await {
                Ok(Ok(Some(chunk))) => body.extend_from_slice(&chunk),
                Ok(Ok(None)) => break,
                Ok(Err(error)) => return Err(explain_failure(subject, reply.url(), error)),
                Err(_) => return Err(Error::silent(subject, &origin(reply.url()), stall_timeout)),
            }
        }
        Ok(body)
    }
}
