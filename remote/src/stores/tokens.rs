//! The access tokens of Google and Azure.
//!
//! object_store gets them, and renews them before they expire. This module has it use this crate's connections, falls
//! back on the last token while a renewal fails, and gets a new token when a store refuses the current one.

use std::fmt;
use std::sync::{Arc, Mutex, OnceLock};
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
use crate::settings::variable;
use crate::util::locked;

/// A metadata service answers at once. On a machine that has none, its address may swallow the request.
const METADATA_TIMEOUT: Duration = Duration::from_secs(3);
const LOGIN_TIMEOUT: Duration = Duration::from_secs(20);
/// After a renewal has failed, the last token is used for this long before the next try.
const RENEW_AGAIN_AFTER: Duration = Duration::from_secs(30);
/// How long a metadata server gets to start, in a pod that may have none. GKE's needs a few seconds.
const POD_START: Duration = Duration::from_secs(10);

/// Where tokens come from, which decides for how long a service that takes no connection is tried.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Issuer {
    /// The user has set it up.
    Configured,
    /// The metadata server of the cloud that this machine is in. It is waited for as a store is.
    Metadata,
    /// The metadata server, in a pod with no sign of which cloud it is in. A sandbox hides those signs.
    MetadataIfAny,
    /// The metadata server, though nothing suggests that there is one. It is asked only once.
    LastResort,
}

impl Issuer {
    /// The metadata server of a cloud. `is_in_cloud` says whether there is a sign that this machine has it.
    pub fn metadata(is_in_cloud: bool) -> Self {
        if is_in_cloud {
            Self::Metadata
        } else if variable("KUBERNETES_SERVICE_HOST").is_some() {
            Self::MetadataIfAny
        } else {
            Self::LastResort
        }
    }

    /// Whether to try again, if it has taken no connection for the time `waited`.
    fn retry(self, waited: Duration) -> Retry {
        match self {
            Self::Configured => Retry::Unconnected,
            Self::Metadata => Retry::Later,
            Self::MetadataIfAny if waited < POD_START => Retry::Later,
            Self::MetadataIfAny | Self::LastResort => Retry::Never,
        }
    }
}

/// A token service has answered that it is failing, busy or not ready. object_store's own error for that is private, so
/// the [`Connector`] returns this one instead.
#[derive(Debug, thiserror::Error)]
#[error("Server returned non-2xx status code: {0}")]
struct ServiceBusy(StatusCode);

/// Sends object_store's requests with this crate's certificates and proxies.
#[derive(Clone, Default)]
pub(super) struct Connector {
    transport: Arc<Transport>,
    /// The statuses that are worth a retry, besides server errors and 429.
    not_ready: &'static [StatusCode],
}

impl Connector {
    /// For a service that answers with one of `statuses` until it is ready.
    pub fn waiting_out(statuses: &'static [StatusCode]) -> Self {
        Self { not_ready: statuses, ..Self::default() }
    }
}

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
            let client = self.transport.client(&url).map_err(|error| HttpError::new(HttpErrorKind::Unknown, error))?;
            (client.clone(), LOGIN_TIMEOUT)
        } else {
            // Only metadata services do without TLS, and no proxy can ask one on this machine's behalf.
            let client = reqwest::Client::builder().no_proxy().tls_certs_only([]).build().map_err(broken)?;
            (client, METADATA_TIMEOUT)
        };
        let request = client.request(head.method, url).headers(head.headers).timeout(timeout);
        let reply = request.body(body.as_bytes().cloned().unwrap_or_default()).send().await.map_err(broken)?;
        let status = reply.status();
        let is_not_ready = self.not_ready.contains(&status);
        if status.is_server_error() || status == StatusCode::TOO_MANY_REQUESTS || is_not_ready {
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
    issuer: Issuer,
    /// When the issuer first failed to take a connection.
    first_unconnected: OnceLock<Instant>,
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
        issuer: Issuer,
        make: impl Fn() -> Option<Provider<C>> + Send + Sync + 'static,
    ) -> Option<Self> {
        let current = Mutex::new(Current { provider: make()?, last: None, failed: None });
        Some(Self { source, hint, issuer, first_unconnected: OnceLock::new(), current, make: Box::new(make) })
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
        let retry = if is_unconnected {
            self.issuer.retry(self.first_unconnected.get_or_init(Instant::now).elapsed())
        } else {
            Retry::Never
        };
        let explained = if find_cause::<ServiceBusy>(&error).is_some() {
            Error::new(ErrorKind::Unreachable, message, "try again later").with_retry(Retry::Later)
        } else if retry != Retry::Never {
            Error::new(ErrorKind::Unreachable, message, format!("try again later, or {}", self.hint)).with_retry(retry)
        } else {
            Error::new(ErrorKind::AccessDenied, message, self.hint)
        };
        explained.with_source(error)
    }

    /// The credential that was last given out.
    pub fn last(&self) -> Option<Arc<C>> {
        locked(&self.current).last.clone()
    }

    /// The error for a token that cannot go into a header.
    pub fn not_text(&self) -> Error {
        Error::new(ErrorKind::AccessDenied, format!("the token of {} is not text", self.source), self.hint)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_metadata_server_is_waited_for_as_long_as_there_is_reason_to_expect_one() {
        let retries = |issuer: Issuer| [Duration::ZERO, POD_START].map(|waited| issuer.retry(waited));
        assert_eq!(retries(Issuer::Metadata), [Retry::Later, Retry::Later]);
        assert_eq!(retries(Issuer::MetadataIfAny), [Retry::Later, Retry::Never]);
        assert_eq!(retries(Issuer::LastResort), [Retry::Never, Retry::Never]);
    }
}
