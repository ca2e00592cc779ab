//! One request to any store: sending it within a deadline, and having the store explain a refusal.

use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::time::{Duration, Instant};

use http::{HeaderMap, StatusCode};
use reqwest::Response;
use url::Url;

use super::store::Store;
use crate::error::{Error, ErrorKind, Result, Retry};
use crate::net::address::origin;
use crate::net::pause::AskedWait;
use crate::net::refusal::Refusal;
use crate::net::reply::is_html;
use crate::net::request::StoreRequest;
use crate::net::session::Session;
use crate::net::transport::redirect_target;

/// How much of a refusal's body is read.
const LONGEST_REFUSAL: usize = 16 << 10;
/// How much of a listing's body is read.
const LONGEST_LISTING: usize = 64 << 20;
/// How often a listing that cannot be parsed is fetched again, in case it was damaged on the way.
const UNREADABLE_RETRIES: u32 = 5;

/// One attempt at a request.
pub(crate) struct Call<'a> {
    pub session: &'a Session,
    pub store: &'a dyn Store,
    /// What errors call the file or folder that is asked for.
    pub subject: &'a str,
    pub request: StoreRequest,
    /// Headers that are not signed, and go to every server that the request is redirected to.
    pub headers: HeaderMap,
    /// How long to wait for the head of the reply.
    pub wait: Duration,
    /// If false, a redirect is returned as the reply.
    pub follows_redirects: bool,
}

impl<'a> Call<'a> {
    /// A call with no further headers, which waits for the stall timeout.
    pub fn new(session: &'a Session, store: &'a dyn Store, subject: &'a str, request: StoreRequest) -> Self {
        let wait = session.settings().stall_timeout;
        Self { session, store, subject, request, headers: HeaderMap::new(), wait, follows_redirects: true }
    }

    /// Sends the request once. Any reply but a success is an error, except for 412 and 416. Those are about the
    /// object's version or size, and are left to the caller.
    ///
    /// While the service has asked for a [pause](crate::net::pause), this fails without sending anything.
    pub async fn send(self) -> Result<Response> {
        let Self { session, store, subject, request, headers, wait, follows_redirects } = self;
        if let Some(variable) = store.offline_variable() {
            let message = format!("{variable} is set, so `{subject}` cannot be fetched");
            return Err(Error::new(ErrorKind::Offline, message, format!("unset {variable} and run again")));
        }
        let link = session.link();
        let service = origin(&request.url);
        let began = Instant::now();
        session.pauses().admit(&service, began, |message| session.announce(message))?;
        let exchange = async {
            let sender = session.sender(subject);
            if follows_redirects {
                store.exchange(sender, &request, &headers).await
            } else {
                sender.send_once(&request, &headers).await
            }
        };
        let deadline = async {
            match &request.write {
                Some((_, payload)) if payload.len() > 0 => {
                    payload.until_stalled(link, wait, session.settings().retry_timeout).await;
                }
                _ => tokio::time::sleep(wait).await,
            }
        };
        let mut response = tokio::select! {
            biased;
            sent = exchange => sent?,
            () = deadline => return Err(Error::silent(subject, &service, wait)),
        };
        let status = response.status();
        if !status.is_server_error() && status != StatusCode::TOO_MANY_REQUESTS {
            link.note_answer(began.elapsed());
        }
        let is_wanted_redirect = !follows_redirects && redirect_target(&request.url, &response).is_some();
        if status.is_success() || matches!(status.as_u16(), 412 | 416) || is_wanted_redirect {
            session.pauses().note_answer(&service, began);
            return Ok(response);
        }

        let body = session.read_body(&mut response, LONGEST_REFUSAL, subject).await.unwrap_or_default();
        let refusal = Refusal::parse(&response, &body, subject);
        let asked_wait = AskedWait::parse(response.headers());
        drop(response);
        let mut error = store.explain(&request, &refusal).await;
        match (error.retry, asked_wait) {
            (Retry::Later, Some(wait)) => {
                error.retry = session.pauses().note_refusal(&service, wait, &error, Instant::now());
            }
            (Retry::Later, None) => {}
            _ => session.pauses().note_answer(&service, began),
        }
        // Asking for a file that may not be there is no failure, and an error that is retried is counted by the
        // backoff.
        if error.retry == Retry::Never && error.kind != ErrorKind::NotFound {
            link.meter.add_error();
        }
        if error.kind == ErrorKind::Throttled {
            link.note_throttled();
        }
        Err(Error { refusal: Some((refusal.status, refusal.code.unwrap_or_default().into())), ..error })
    }
}

/// A reply whose body has been parsed.
pub(super) struct Parsed<T> {
    pub value: T,
    pub headers: HeaderMap,
    /// Where the reply came from, after redirects.
    pub url: Url,
}

/// Fetches and parses a listing or other metadata, with retries. `address` makes the request for each attempt.
pub(super) async fn fetch_parsed<T, F: Future<Output = Result<StoreRequest>>>(
    session: &Session,
    store: &dyn Store,
    subject: &str,
    address: impl Fn() -> F,
    parse: impl Fn(&[u8]) -> std::result::Result<T, String>,
) -> Result<Parsed<T>> {
    let unreadable = AtomicU32::new(0);
    let attempt = || async {
        let mut response = Call::new(session, store, subject, address().await?).send().await?;
        let body = session.read_body(&mut response, LONGEST_LISTING, subject).await?;
        let origin = origin(response.url());
        match parse(&body) {
            Ok(value) => Ok(Parsed { value, headers: response.headers().clone(), url: response.url().clone() }),
            Err(_) if is_html(&body) => Err(Error::html(subject, &origin)),
            Err(cause) => {
                let message = format!("{origin} sent a listing of `{subject}` that cannot be read: {cause}");
                let error = Error::new(ErrorKind::InvalidFormat, message, "check that the endpoint is the right one");
                let has_retries_left = unreadable.fetch_add(1, Relaxed) < UNREADABLE_RETRIES;
                Err(if has_retries_left { error.with_retry(Retry::Now) } else { error })
            }
        }
    };
    session.retrying(attempt).await
}
