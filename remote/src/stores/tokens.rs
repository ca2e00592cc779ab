//! Google's and Azure's tokens. object_store gets them, and renews them before they expire.

use std::fmt;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use async_trait::async_trait;
use object_store::client::{
    HttpClient, HttpConnector, HttpError, HttpErrorKind, HttpRequest, HttpResponse, HttpService,
};
use object_store::{ClientOptions, CredentialProvider, RetryConfig};
use reqwest::Response;
use url::Url;

use crate::error::{Retry, root_cause};
use crate::transport::Transport;
use crate::{Error, ErrorKind, Result, locked};

/// A metadata service answers at once. On a machine that has none, its address may swallow the request.
const METADATA_TIMEOUT: Duration = Duration::from_secs(3);
const LOGIN_TIMEOUT: Duration = Duration::from_secs(20);
const RENEW_AGAIN_AFTER: Duration = Duration::from_secs(30);

/// Gives object_store our certificates and proxies.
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
        // Only metadata services do without TLS, and no proxy can ask one on this machine's behalf.
        let (client, timeout) = match url.scheme() {
            "https" => {
                (self.0.client(&url).map_err(|e| HttpError::new(HttpErrorKind::Unknown, e))?.clone(), LOGIN_TIMEOUT)
            }
            _ => (reqwest::Client::builder().no_proxy().tls_certs_only([]).build().map_err(broken)?, METADATA_TIMEOUT),
        };
        let request = client.request(head.method, url).headers(head.headers).timeout(timeout);
        let reply = request.body(body.as_bytes().cloned().unwrap_or_default()).send().await.map_err(broken)?;
        let status = reply.status();
        // A refusal's body ends up in an error, and may echo a secret.
        let body = if status.is_success() { reply.bytes().await.map_err(broken)? } else { Default::default() };
        let mut response = HttpResponse::new(body.into());
        *response.status_mut() = status;
        Ok(response)
    }
}

/// The retries are ours.
pub(super) fn no_retries() -> RetryConfig {
    RetryConfig { max_retries: 0, ..RetryConfig::default() }
}

type Provider<C> = Arc<dyn CredentialProvider<Credential = C>>;

/// One source of credentials.
pub(super) struct Tokens<C> {
    /// For messages.
    pub source: &'static str,
    hint: &'static str,
    /// Whether nobody has asked for it, so that the machine may not have it.
    is_last_resort: bool,
    make: Box<dyn Fn() -> Option<Provider<C>> + Send + Sync>,
    current: Mutex<Current<C>>,
}

struct Current<C> {
    provider: Provider<C>,
    /// What it last gave.
    last: Option<Arc<C>>,
    /// When it last failed.
    failed: Option<Instant>,
}

impl<C: PartialEq> Tokens<C> {
    /// `None` if `make` cannot use the settings. Its own message is not kept, since it may quote a key.
    pub fn new(
        source: &'static str,
        hint: &'static str,
        is_last_resort: bool,
        make: impl Fn() -> Option<Provider<C>> + Send + Sync + 'static,
    ) -> Option<Self> {
        let current = Mutex::new(Current { provider: make()?, last: None, failed: None });
        Some(Self { source, hint, is_last_resort, current, make: Box::new(make) })
    }

    /// A token is renewed early, so while that fails the last one is used.
    pub async fn get(&self, subject: &str) -> Result<Arc<C>> {
        let provider = match &*locked(&self.current) {
            Current { last: Some(last), failed: Some(at), .. } if at.elapsed() < RENEW_AGAIN_AFTER => {
                return Ok(last.clone());
            }
            current => current.provider.clone(),
        };
        let got = provider.get_credential().await;
        let mut current = locked(&self.current);
        // Its token may have been refused meanwhile.
        if Arc::ptr_eq(&provider, &current.provider) {
            current.last = got.as_ref().ok().cloned().or(current.last.take());
            current.failed = got.is_err().then(Instant::now);
        }
        got.or_else(|error| current.last.clone().ok_or_else(|| self.failure(&error, subject)))
    }

    /// Has `send` try the current credential, and if the store refuses that, a new one that all such requests share.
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
        {
            let mut current = locked(&self.current);
            if let Some(fresh) = current.last.take_if(|last| *last == first).and_then(|_| (self.make)()) {
                current.provider = fresh;
            }
        }
        let second = self.get(subject).await?;
        if second == first { Ok(response) } else { send(second).await }
    }

    fn failure(&self, error: &object_store::Error, subject: &str) -> Error {
        let (cause, source) = (root_cause(error), self.source);
        let is_busy = ["status code: 5", "status code: 429"].iter().any(|status| cause.contains(status));
        let is_unconnected = format!("{error:?}").contains("kind: Connect") && !cause.contains("certificate");
        let message =
            format!("cannot get credentials for `{subject}` from {source}: {}", cause.trim_end_matches([':', ' ']));
        if is_busy || is_unconnected && !self.is_last_resort {
            let retry = if is_busy { Retry::Later } else { Retry::Unconnected };
            return Error::new(ErrorKind::Unreachable, message, "try again later").retry(retry);
        }
        Error::new(ErrorKind::AccessDenied, message, self.hint)
    }

    /// For a token that cannot go into a header.
    pub fn not_text(&self) -> Error {
        Error::new(ErrorKind::AccessDenied, format!("the token of {} is not text", self.source), self.hint)
    }
}
