//! The state that all requests share, and one attempt at a request.

use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::time::{Duration, Instant};

use http::{HeaderMap, StatusCode};
use reqwest::Response;
use tokio::sync::OnceCell;
use url::Url;

use crate::error::Retry;
use crate::reply::{Refusal, origin, read_body};
use crate::retry::Patience;
use crate::stores::{self, Request, Store, azure, google, s3::Account};
use crate::transport::{Transport, Wire};
use crate::{Error, ErrorKind, Link, Meter, OutageAlarm, Place, Result};

/// How to talk to stores. The AWS and hub settings not named here are read where their own tools read them.
#[derive(Clone, Debug)]
pub struct Settings {
    /// The S3 endpoint, ahead of the configured one.
    pub endpoint_url: Option<String>,
    /// Send no credentials to any store.
    pub anonymous: bool,
    /// Agree to pay for requests, in buckets whose owners ask for that.
    pub requester_pays: bool,
    /// The most requests in flight.
    pub max_concurrency: usize,
    /// The most bytes a second to ask for.
    pub max_bandwidth: Option<u64>,
    /// Silence before a request is reissued.
    pub stall_timeout: Duration,
    /// Time without progress before giving up.
    pub retry_timeout: Duration,
    /// The same, for an endpoint that has never accepted a connection.
    pub connect_timeout: Duration,
}

/// Connections, credentials and what has been learnt about the link. Clones share them.
#[derive(Clone)]
pub struct Client {
    shared: Arc<Shared>,
    /// Hears of an outage that this clone's requests meet.
    pub(crate) alarm: Option<Arc<OutageAlarm>>,
}

struct Shared {
    settings: Settings,
    transport: Transport,
    link: Arc<Link>,
    aws: OnceCell<Arc<Account>>,
    google: OnceCell<Arc<google::Account>>,
    azure: OnceCell<Arc<azure::Account>>,
}

/// One request, as its store should address it.
pub(crate) struct Call<'a> {
    pub store: &'a dyn Store,
    /// What errors call the thing asked for.
    pub subject: &'a str,
    pub request: Request,
    /// Headers that go to every hop, unsigned.
    pub headers: HeaderMap,
    /// How long to wait for the head of the reply.
    pub wait: Duration,
}

impl Client {
    /// Does no I/O. Its requests count on `meter`.
    pub fn new(settings: Settings, meter: Arc<Meter>) -> Self {
        let (transport, link) =
            (Transport::default(), Link::new(settings.max_concurrency, settings.max_bandwidth, meter));
        let (aws, google, azure) = Default::default();
        Self { shared: Arc::new(Shared { settings, transport, link, aws, google, azure }), alarm: None }
    }

    /// The place that `url` names. Sends no request.
    pub async fn locate(&self, url: &str) -> Result<Place> {
        let (store, path) = stores::locate(self, url).await?;
        Ok(Place { client: self.clone(), store, path, is_tentative: false })
    }

    /// The place at the absolute `path`, on a mount that is to be read as a store is. Does no I/O.
    pub fn mount(&self, path: &str) -> Place {
        let (store, path) = (Arc::new(stores::mount::Mount), path.trim_start_matches('/').into());
        Place { client: self.clone(), store, path, is_tentative: false }
    }

    /// Where S3 credentials would be taken from, if there is anywhere, and the endpoint. Sends no request, and runs no
    /// credential process.
    pub async fn s3_access(&self) -> Result<(Option<String>, String)> {
        self.aws().await.map(|account| (account.likely_source.clone(), account.describe()))
    }

    /// Which token would go to the hub.
    pub fn hub_access(&self) -> &'static str {
        stores::hub::token().filter(|_| !self.settings().anonymous).map_or("no token", |(_, source)| source)
    }

    /// The link that this client's requests share.
    pub fn link(&self) -> &Arc<Link> {
        &self.shared.link
    }

    pub(crate) fn report_outage(&self, cause: &Error) {
        if let Some(alarm) = &self.alarm {
            alarm.raise(cause);
        }
    }

    pub(crate) fn settings(&self) -> &Settings {
        &self.shared.settings
    }

    pub(crate) async fn aws(&self) -> Result<Arc<Account>> {
        self.shared.aws.get_or_try_init(async || Account::load(self.settings()).await.map(Arc::new)).await.cloned()
    }

    pub(crate) async fn google(&self) -> Result<Arc<google::Account>> {
        self.shared.google.get_or_try_init(async || google::Account::load(self.settings()).map(Arc::new)).await.cloned()
    }

    pub(crate) async fn azure(&self) -> Result<Arc<azure::Account>> {
        self.shared.azure.get_or_try_init(async || azure::Account::load(self.settings()).map(Arc::new)).await.cloned()
    }

    /// Sends `call` once. Replies that speak of the object's version or size (412, 416) are left to the caller.
    pub(crate) async fn send(&self, call: Call<'_>) -> Result<Response> {
        let Call { store, subject, request, headers, wait } = call;
        let (began, wire) = (Instant::now(), Wire { transport: &self.shared.transport, link: self.link(), subject });
        let silence = async {
            match &request.write {
                Some((_, payload)) if payload.len() > 0 => {
                    payload.silence(self.link(), wait, self.settings().retry_timeout).await
                }
                _ => tokio::time::sleep(wait).await,
            }
        };
        let response = tokio::select! {
            biased;
            sent = store.exchange(wire, &request, &headers) => sent?,
            () = silence => return Err(Error::silent(subject, &origin(&request.url), wait)),
        };
        let status = response.status();
        if !status.is_server_error() && status != StatusCode::TOO_MANY_REQUESTS {
            self.link().note_answer(began.elapsed());
        }
        if status.is_success() || matches!(status.as_u16(), 412 | 416) {
            return Ok(response);
        }
        let refusal = Refusal::read(response, subject, self).await;
        let error = store.explain(&request, &refusal).await;
        // Asking for a file that may not be there is no failure, and one that is retried is counted then.
        if error.retry == Retry::Never && error.kind != ErrorKind::NotFound {
            self.link().meter.add_error();
        }
        if error.kind == ErrorKind::Throttled {
            self.link().note_throttled();
        }
        Err(Error { refusal: Some((refusal.status, refusal.code.unwrap_or_default().into())), ..error })
    }

    /// Fetches and parses a listing or the like, with retries. `address` is called for each attempt.
    pub(crate) async fn document<T, F: Future<Output = Result<Request>>>(
        &self,
        store: &dyn Store,
        subject: &str,
        address: impl Fn() -> F,
        parse: impl Fn(&[u8]) -> std::result::Result<T, String>,
    ) -> Result<(T, HeaderMap, Url)> {
        const LIMIT: usize = 64 << 20;
        let unreadable = AtomicU32::new(0);
        let attempt = || async {
            let (request, wait) = (address().await?, self.settings().stall_timeout);
            let mut response = self.send(Call { store, subject, request, headers: HeaderMap::new(), wait }).await?;
            let body = read_body(&mut response, LIMIT, subject, self).await?;
            let origin = origin(response.url());
            match parse(&body) {
                Ok(parsed) => Ok((parsed, response.headers().clone(), response.url().clone())),
                Err(_) if crate::is_html(&body) => Err(Error::html(subject, &origin)),
                Err(cause) => {
                    let message = format!("{origin} sent a listing of `{subject}` that cannot be read: {cause}");
                    let error =
                        Error::new(ErrorKind::InvalidFormat, message, "check that the endpoint is the right one");
                    // It may have been damaged on the way.
                    Err(error.retry(if unreadable.fetch_add(1, Relaxed) < 5 { Retry::Now } else { Retry::Never }))
                }
            }
        };
        self.retrying(attempt).await
    }

    pub(crate) async fn retrying<T, F: Future<Output = Result<T>>>(&self, attempt: impl Fn() -> F) -> Result<T> {
        let mut patience = Patience::new(self);
        loop {
            match attempt().await {
                Err(error) if error.retry != Retry::Never => patience.wait(error).await?,
                done => return done,
            }
        }
    }
}
