//! Asking the hub once where a file's bytes are, for all ranges of that file.
//!
//! The hub answers a request for `.../resolve/...` with a redirect to a signed URL on its CDN, and counts it towards a
//! quota. If the request has a `Range`, the signed URL is good for that range alone. So the hub is asked without one,
//! and the ranges go straight to the address that it gives, until that stops working.

use std::collections::HashMap;
use std::pin::pin;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use bytes::Bytes;
use http::Method;
use tokio::sync::OnceCell;
use url::Url;

use crate::error::{Error, Result, Retry};
use crate::net::payload::Payload;
use crate::net::request::StoreRequest;
use crate::net::session::Session;
use crate::net::transport::{MAX_REDIRECTS, next_address, too_many_redirects};
use crate::stores::call::Call;
use crate::stores::hub::is_download_link;
use crate::stores::store::Store;
use crate::util::locked;

/// If a signed URL keeps failing for a cause that may pass, the hub is asked for another, but only this often.
const RENEW_EVERY: Duration = Duration::from_secs(10);

/// Where the files of one source are.
#[derive(Default)]
pub(crate) struct Resolver {
    /// By the hub's address for each file.
    answers: Mutex<HashMap<Url, Arc<LastAnswer>>>,
    /// Set once the first question has ended, however it did.
    first_question: OnceCell<()>,
}

/// The hub's last answer about one file, and when it came. It is locked while the hub is asked.
type LastAnswer = tokio::sync::Mutex<Option<(Result<Url>, Instant)>>;

/// Where to send a request for a file.
pub(crate) struct Location {
    pub request: StoreRequest,
    /// Whether the hub was asked for this very request, so that the address cannot have expired.
    pub is_fresh: bool,
    resolved_at: Instant,
    last_answer: Arc<LastAnswer>,
}

impl Resolver {
    /// Where `request` for the file `subject` should go. Callers that come while the hub is asked share its answer, or
    /// its failure.
    pub async fn locate(
        &self,
        session: &Session,
        store: &dyn Store,
        subject: &str,
        request: &StoreRequest,
    ) -> Result<Location> {
        let came_at = Instant::now();
        let last_answer = locked(&self.answers).entry(request.url.clone()).or_default().clone();
        let mut last = last_answer.lock().await;
        let shared = last.clone().filter(|(answer, time)| answer.is_ok() || *time > came_at);
        let is_fresh = shared.is_none();
        let (answer, resolved_at) = match shared {
            Some(shared) => shared,
            None => {
                last.insert((self.ask_in_turn(ask(session, store, subject, request)).await, Instant::now())).clone()
            }
        };
        drop(last);
        Ok(Location { request: request.redirected(answer?), is_fresh, resolved_at, last_answer })
    }

    /// Runs `question`. The first one goes alone, so that if the quota is used up, the hub does not have to say so for
    /// each of a hundred shards.
    async fn ask_in_turn(&self, question: impl Future<Output = Result<Url>>) -> Result<Url> {
        let mut question = pin!(question);
        let mut answer_if_first = None;
        self.first_question.get_or_init(|| async { answer_if_first = Some(question.as_mut().await) }).await;
        match answer_if_first {
            Some(answer) => answer,
            None => question.await,
        }
    }

    /// Makes the next [`locate`](Self::locate) of `request` ask the hub, since a branch may have moved.
    pub fn forget(&self, request: &StoreRequest) {
        locked(&self.answers).remove(&request.url);
    }
}

impl Location {
    /// Notes that a request to this address has failed with `error`, after so many `earlier_failures`. If another
    /// address may do better, the next request asks the hub again.
    pub async fn note_failure(&self, error: &Error, earlier_failures: u32) {
        let may_have_expired = error.retry == Retry::Never;
        let keeps_failing = earlier_failures >= 2 && self.resolved_at.elapsed() >= RENEW_EVERY;
        if may_have_expired || keeps_failing {
            // Of the requests that fail together, only the first finds this answer still there.
            self.last_answer.lock().await.take_if(|(_, time)| *time == self.resolved_at);
        }
    }
}

/// Asks where the file of `request` is. A HEAD comes first, because a mirror may serve the file itself, and would start
/// to send all of it. The hub's own client asks in that way too.
async fn ask(session: &Session, store: &dyn Store, subject: &str, request: &StoreRequest) -> Result<Url> {
    let head = StoreRequest { write: Some((Method::HEAD, Payload::new(Bytes::new(), Vec::new()))), ..request.clone() };
    match follow(session, store, subject, &head).await {
        Err(error) if may_only_refuse_head(&error) => follow(session, store, subject, request).await,
        answer => answer,
    }
}

/// Whether a GET might succeed where a HEAD has failed with `error`. The hub's own refusals have a code.
fn may_only_refuse_head(error: &Error) -> bool {
    let Some((status, code)) = &error.refusal else { return false };
    *status == 501 || (error.retry == Retry::Never && code.is_empty())
}

/// Follows the redirects of `request` for as long as they stay on a hub, as those for a renamed repository do. Returns
/// the first address that is elsewhere, or the one that serves the file.
async fn follow(session: &Session, store: &dyn Store, subject: &str, request: &StoreRequest) -> Result<Url> {
    let mut url = request.url.clone();
    for _ in 0..=MAX_REDIRECTS {
        let call = Call::new(session, store, subject, request.redirected(url.clone()));
        let reply = Call { follows_redirects: false, ..call }.send().await?;
        let Some(next) = next_address(subject, request, &url, &reply)? else { return Ok(url) };
        // The redirect to a file's bytes describes them, wherever it leads.
        let leads_to_bytes = reply.headers().contains_key("x-linked-etag");
        let stays_on_a_hub = next.origin() == url.origin() || is_download_link(next.path());
        if leads_to_bytes || !stays_on_a_hub {
            return Ok(next);
        }
        url = next;
    }
    Err(too_many_redirects(subject, request))
}
