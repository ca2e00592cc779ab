//! The access tokens of Google and Azure.
//!
//! object_store gets them, and renews them before they expire. This module has it use this crate's connections, falls
//! back on the last token while a renewal fails, and gets a new token when a store refuses the current one.

use std::fmt;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use async_trait::async_trait;
use http::StatusCode;
use object_store::client::{
    HttpClient, HttpConnector, HttpError, HttpErrorKind, HttpRequest, HttpResponse, HttpService,
};
use object_store::{ClientOptions, CredentialProvider, RetryConfig};
use reqwest::Response;
use url::Url;

use crate::error::{Error, ErrorKind, Result, Retry, find_cause, is_certificate_error, root_cause};
use crate::net::transport::Transport;
use crate::util::locked;

/// A metadata service answers at once. On a machine that has none, its address may swallow the request.
const METADATA_TIMEOUT: Duration = Duration::from_secs(3);
const LOGIN_TIMEOUT: Duration = Duration::from_secs(20);
/// After a renewal has failed, the last token is used for this long before the next try.
const RENEW_AGAIN_AFTER: Duration = Duration::from_secs(30);

/// A token service has answered with a server error, or with 429. object_store's own error for that is private, so the
/// [`Connector`] returns this one instead.
#[derive(Debug, thiserror::Error)]
#[error("Server returned non-2xx status code: {0}")]
struct ServiceBusy(StatusCode);

/// Sends object_store's requests with this crate's certificates and proxies.
#[derive(Clone, Default)]
pub(super) struct Connector(Arc<Transport>);

impl fmt::Debug for Connector {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Connector")
    }
}

impl HttpConnector for Connector {
    fn connect(&self, _: &ClientOptions) -> object_store::Result<HttpClient> {
        Ok(HttpClient::new(self.clone()))
    }
}

#[async_trait]
impl HttpService for Connector {
    async fn call(&self, request: HttpRequest) -> std::result::Result<HttpResponse, HttpError> {
        let (head, body) = request.into_parts();
        let url = Url::parse(&head.uri.to_string()).map_err(|error| HttpError::new(HttpErrorKind::Unknown, error))?;
        let broken = |error: reqwest::Error| HttpError::new(HttpErrorKind::Connect, error.without_url());
        let (client, timeout) = if url.scheme() == "https" {
            let client = self.0.client(&url).map_err(|error| HttpError::new(HttpErrorKind::Unknown, error))?;
            (client.clone(), LOGIN_TIMEOUT)
        } else {
            // Only metadata services do without TLS, and no proxy can ask one on this machine's behalf.
            let client = reqwest::Client::builder().no_proxy().tls_certs_only([]).build().map_err(broken)?;
            (client, METADATA_TIMEOUT)
        };
        let request = client.request(head.method, url).headers(head.headers).timeout(timeout);
        let reply = request.body(body.as_bytes().cloned().unwrap_or_default()).send().await.map_err(broken)?;
        let status = reply.status();
        if status.is_server_error() || status == StatusCode::TOO_MANY_REQUESTS {
            return Err(HttpError::new(HttpErrorKind::Unknown, ServiceBusy(status)));
        }
        // A refusal's body is dropped. It would end up in an error, and may echo a secret.
        let body = if status.is_success() { reply.bytes().await.map_err(broken)? } else { Default::default() };
        let mut response = HttpResponse::new(body.into());
        *response.status_mut() = status;
        Ok(response)
    }
}

/// Turns off object_store's own retries, since this crate retries the whole request.
pub(super) fn no_retries() -> RetryConfig {
    RetryConfig { max_retries: 0, ..RetryConfig::default() }
}

type Provider<C> = Arc<dyn CredentialProvider<Credential = C>>;

/// One source of credentials of type `C`.
pub(super) struct Tokens<C> {
    /// What messages call the source.
    pub source: &'static str,
    /// What to advise if it gives no credentials.
    hint: &'static str,
    /// Whether it is tried only because nothing else is set. If it cannot be reached, this machine probably has none.
    is_last_resort: bool,
    /// Makes a new provider, which has no token cached.
    make: Box<dyn Fn() -> Option<Provider<C>> + Send + Sync>,
    current: Mutex<Current<C>>,
}

struct Current<C> {
    provider: Provider<C>,
    /// The last credential that it gave.
    last: Option<Arc<C>>,
    /// When its last attempt failed, if that did fail.
    failed: Option<Instant>,
}

impl<C: PartialEq> Tokens<C> {
    /// `None` if `make` cannot use the settings. object_store's reason is not kept, since it may quote a key.
    pub fn new(
        source: &'static str,
        hint: &'static str,
        is_last_resort: bool,
        make: impl Fn() -> Option<Provider<C>> + Send + Sync + 'static,
    ) -> Option<Self> {
        let current = Mutex::new(Current { provider: make()?, last: None, failed: None });
        Some(Self { source, hint, is_last_resort, current, make: Box::new(make) })
    }

    /// The credential for a request about `subject`. Tokens are renewed well before they expire, so while that fails
    /// the last one is returned.
    pub async fn get(&self, subject: &str) -> Result<Arc<C>> {
        let provider = match &*locked(&self.current) {
            Current { last: Some(last), failed: Some(at), .. } if at.elapsed() < RENEW_AGAIN_AFTER => {
                return Ok(last.clone());
            }
            current => current.provider.clone(),
        };
        let got = provider.get_credential().await;
        let mut current = locked(&self.current);
        // The provider may have been replaced meanwhile, because its token was refused.
        if Arc::ptr_eq(&provider, &current.provider) {
            if let Ok(credential) = &got {
                current.last = Some(credential.clone());
            }
            current.failed = got.is_err().then(Instant::now);
        }
        got.or_else(|error| current.last.clone().ok_or_else(|| self.explain(error, subject)))
    }

    /// Calls `send` with the current credential. If the store refuses that, it is called once more with a new one,
    /// which all the requests that were refused share.
    pub async fn send<F: Future<Output = Result<Response>>>(
        &self,
        subject: &str,
        send: impl Fn(Arc<C>) -> F,
    ) -> Result<Response> {
        let first = self.get(subject).await?;
        let response = send(first.clone()).await?;
        if response.status() != 401 {
            return Ok(response);
        }
        self.discard(&first);
        let second = self.get(subject).await?;
        if second == first { Ok(response) } else { send(second).await }
    }

    /// Starts afresh with a new provider, unless another request has already done so for the `refused` credential.
    fn discard(&self, refused: &Arc<C>) {
        let mut current = locked(&self.current);
        if current.last.take_if(|last| last == refused).is_some()
            && let Some(provider) = (self.make)()
        {
            current.provider = provider;
        }
    }

    /// Words a failure to get credentials for the user, and decides whether to retry.
    fn explain(&self, error: object_store::Error, subject: &str) -> Error {
        let cause = root_cause(&error);
        let cause = cause.trim_end_matches([':', ' ']);
        let message = format!("cannot get credentials for `{subject}` from {}: {cause}", self.source);
        let is_unconnected = find_cause::<HttpError>(&error).is_some_and(|http| http.kind() == HttpErrorKind::Connect)
            && !is_certificate_error(&error);
        let explained = if find_cause::<ServiceBusy>(&error).is_some() {
            Error::new(ErrorKind::Unreachable, message, "try again later").with_retry(Retry::Later)
        } else if is_unconnected && !self.is_last_resort {
            Error::new(ErrorKind::Unreachable, message, "try again later").with_retry(Retry::Unconnected)
        } else {
            Error::new(ErrorKind::AccessDenied, message, self.hint)
        };
        explained.with_source(error)
    }

    /// The error for a token that cannot go into a header.
    pub fn not_text(&self) -> Error {
        Error::new(ErrorKind::AccessDenied, format!("the token of {} is not text", self.source), self.hint)
    }
}
