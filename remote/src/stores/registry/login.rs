//! Getting into a registry: whether it speaks TLS, and the `Authorization` header for each request.
//!
//! The first request goes without a login. The registry's 401 then says what it wants: the password with each request,
//! or a token from a service that it names. A token is renewed before it expires, and whenever it stops working.

use std::sync::Mutex;
use std::time::{Duration, Instant};

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use docker_credential::DockerCredential;
use http::header::{AUTHORIZATION, CONTENT_TYPE};
use http::{HeaderMap, HeaderValue, Method};
use serde::Deserialize;
use tokio::sync::OnceCell;
use url::Url;

use super::address::{RegistryHost, is_loopback};
use super::credentials::{Credentials, Lookup};
use crate::error::{Error, ErrorKind, Result, Retry, find_cause, is_certificate_error};
use crate::net::address::{below, origin};
use crate::net::payload::Payload;
use crate::net::refusal::Refusal;
use crate::net::request::{StoreRequest, headers};
use crate::net::session::Session;
use crate::util::locked;

/// How long a token lasts if its service does not say.
const DEFAULT_LIFETIME: u64 = 60;
/// A service's claim that a token lasts longer than this is not believed.
const LONGEST_LIFETIME: u64 = 24 * 3600;
const LONGEST_TOKEN_REPLY: usize = 1 << 20;

/// Access to some repositories of one registry.
pub(super) struct Login {
    host: RegistryHost,
    /// What tokens are asked for, such as `repository:team/llama:pull`.
    scopes: Vec<String>,
    endpoint: OnceCell<Url>,
    state: Mutex<State>,
    /// Held while a header is made, so that a hundred requests share one token.
    lookup: tokio::sync::Mutex<Lookup>,
}

#[derive(Default)]
struct State {
    /// What the registry has asked for.
    challenge: Option<Challenge>,
    current: Option<Authorization>,
    /// The description of the last [`Credentials`].
    who: Option<String>,
}

#[derive(Clone)]
enum Challenge {
    Basic,
    Bearer { realm: Url, service: Option<String> },
}

struct Authorization {
    header: HeaderValue,
    renew_at: Option<Instant>,
    /// Whether the registry has taken it. If it is refused later, it has expired, and another may do.
    was_accepted: bool,
}

#[derive(Deserialize)]
struct TokenReply {
    token: Option<String>,
    access_token: Option<String>,
    expires_in: Option<u64>,
}

impl Challenge {
    /// The first challenge that is understood in a `WWW-Authenticate` header.
    fn parse(header: &str) -> Option<Self> {
        http_auth::parse_challenges(header).ok()?.iter().find_map(|challenge| {
            let parameter = |wanted: &str| {
                let found = challenge.params.iter().find(|(name, _)| name.eq_ignore_ascii_case(wanted));
                found.map(|(_, value)| value.to_unescaped())
            };
            match challenge.scheme.to_ascii_lowercase().as_str() {
                "basic" => Some(Self::Basic),
                "bearer" => {
                    Some(Self::Bearer { realm: parameter("realm")?.parse().ok()?, service: parameter("service") })
                }
                _ => None,
            }
        })
    }
}

fn secret_header(text: String) -> Option<HeaderValue> {
    let mut value = HeaderValue::try_from(text).ok()?;
    value.set_sensitive(true);
    Some(value)
}

fn basic_header(user: &str, password: &str) -> HeaderValue {
    secret_header(format!("Basic {}", BASE64_STANDARD.encode(format!("{user}:{password}")))).expect("base64 is plain")
}

impl Login {
    pub fn new(host: RegistryHost, scopes: Vec<String>) -> Self {
        Self { host, scopes, endpoint: OnceCell::new(), state: Mutex::default(), lookup: Default::default() }
    }

    /// Which login is sent, for messages.
    pub fn who(&self) -> String {
        locked(&self.state).who.clone().unwrap_or_else(|| "no login, since it has asked for none".into())
    }

    pub fn hint(&self) -> String {
        let host = self.host.as_str();
        format!("check the repository's name; log in with `docker login {host}`, or name a login in DOCKER_CONFIG")
    }

    /// Where the registry's API is. Only a loopback host may be without TLS, and it is asked whether it has it.
    pub async fn endpoint(&self, session: &Session, subject: &str) -> Result<Url> {
        let (secure, plain) = (self.host.url("https"), self.host.url("http"));
        if let Some(known) = self.endpoint.get() {
            return Ok(known.clone());
        }
        if !is_loopback(&secure) {
            return Ok(secure);
        }
        let wait = session.settings().stall_timeout;
        let (request, no_headers) = (StoreRequest::anonymous(below(&secure, "v2/")), HeaderMap::new());
        let found = match tokio::time::timeout(wait, session.sender(subject).send_once(&request, &no_headers)).await {
            Err(_) => return Err(Error::silent(subject, &origin(&secure), wait)),
            Ok(Ok(_)) => secure,
            Ok(Err(error)) if is_certificate_error(&error) => return Err(error),
            Ok(Err(error)) if matches!(find_cause(&error), Some(rustls::Error::InvalidMessage(_))) => plain,
            // It may be down, or listen on port 80 alone. So plain HTTP is tried, and the question stays open.
            Ok(Err(_)) => return Ok(plain),
        };
        Ok(self.endpoint.get_or_init(|| async { found }).await.clone())
    }

    /// The headers that authorise a request now.
    pub async fn headers(&self, session: &Session, subject: &str) -> Result<HeaderMap> {
        let as_map = |header| HeaderMap::from_iter([(AUTHORIZATION, header)]);
        let mut lookup = self.lookup.lock().await;
        let challenge = {
            let state = locked(&self.state);
            let Some(challenge) = &state.challenge else { return Ok(HeaderMap::new()) };
            if let Some(current) = &state.current
                && current.renew_at.is_none_or(|time| Instant::now() < time)
            {
                return Ok(as_map(current.header.clone()));
            }
            challenge.clone()
        };
        // The login is looked up each time, since those of the clouds expire too.
        let Credentials { secret, description } = lookup.run(session.settings(), &self.host).await;
        locked(&self.state).who = Some(description);
        let (header, renew_at) = match (challenge, secret) {
            (Challenge::Basic, Some(DockerCredential::UsernamePassword(user, password))) => {
                (basic_header(&user, &password), None)
            }
            (Challenge::Basic, _) => {
                let message = format!("access to `{subject}` was denied (HTTP 401; {})", self.who());
                return Err(Error::new(ErrorKind::AccessDenied, message, self.hint()));
            }
            (Challenge::Bearer { realm, service }, secret) => {
                let request = self.token_request(realm, service, secret, subject)?;
                let asked_at = Instant::now();
                let (header, lifetime) = self.fetch_token(session, &request, subject).await?;
                (header, Some(asked_at + lifetime.mul_f64(0.75)))
            }
        };
        locked(&self.state).current = Some(Authorization { header: header.clone(), renew_at, was_accepted: false });
        Ok(as_map(header))
    }

    fn token_request(
        &self,
        mut realm: Url,
        service: Option<String>,
        secret: Option<DockerCredential>,
        subject: &str,
    ) -> Result<StoreRequest> {
        let stays_on_loopback = realm.scheme() == "http" && is_loopback(&realm) && is_loopback(&self.host.url("http"));
        if realm.scheme() != "https" && !stays_on_loopback {
            let message = format!("the registry of `{subject}` asks for its login at an insecure address");
            return Err(Error::new(ErrorKind::Unsupported, message, "give its token service an https:// address"));
        }
        let service = service.map(|name| ("service", name));
        if let Some(DockerCredential::IdentityToken(token)) = secret {
            let form = url::form_urlencoded::Serializer::new(String::new())
                .extend_pairs([("grant_type", "refresh_token"), ("client_id", "mega"), ("refresh_token", &token)])
                .extend_pairs(service.into_iter().chain([("scope", self.scopes.join(" "))]))
                .finish();
            let credentials = headers([(CONTENT_TYPE, Some("application/x-www-form-urlencoded".into()))]);
            let write = Some((Method::POST, Payload::new(form.into(), Vec::new())));
            return Ok(StoreRequest { url: realm, credentials, write });
        }
        realm.query_pairs_mut().extend_pairs(service).extend_pairs(self.scopes.iter().map(|scope| ("scope", scope)));
        let mut request = StoreRequest::anonymous(realm);
        if let Some(DockerCredential::UsernamePassword(user, password)) = secret {
            request.credentials.insert(AUTHORIZATION, basic_header(&user, &password));
        }
        Ok(request)
    }

    /// Asks once for a token. Returns its header, and how long it lasts.
    async fn fetch_token(
        &self,
        session: &Session,
        request: &StoreRequest,
        subject: &str,
    ) -> Result<(HeaderValue, Duration)> {
        let (service, wait) = (origin(&request.url), session.settings().stall_timeout);
        let sent = tokio::time::timeout(wait, session.sender(subject).send(request, &HeaderMap::new())).await;
        let mut reply = sent.map_err(|_| Error::silent(subject, &service, wait))??;
        let body = session.read_body(&mut reply, LONGEST_TOKEN_REPLY, subject).await?;
        if !reply.status().is_success() {
            let refusal = Refusal::parse(&reply, &body, subject);
            let error = refusal.error(&self.who());
            if error.retry != Retry::Never {
                return Err(error);
            }
            // Whatever the status, it says nothing about whether the model is there.
            let message = refusal.describe(&format!("no token for `{subject}` was granted"), &self.who());
            return Err(Error::new(ErrorKind::AccessDenied, message, self.hint()));
        }
        let granted = serde_json::from_slice(&body).ok().and_then(|reply: TokenReply| {
            let token = reply.token.filter(|token| !token.is_empty()).or(reply.access_token)?;
            let seconds = reply.expires_in.filter(|seconds| *seconds > 0).unwrap_or(DEFAULT_LIFETIME);
            Some((secret_header(format!("Bearer {token}"))?, Duration::from_secs(seconds.min(LONGEST_LIFETIME))))
        });
        granted.ok_or_else(|| {
            let message = format!("{service} was asked for a token for `{subject}`, and has sent something else");
            Error::new(ErrorKind::InvalidFormat, message, "check that no proxy or login page is in the way")
        })
    }

    /// Notes that the registry has taken the login of `request`.
    pub fn note_accepted(&self, request: &StoreRequest) {
        if let Some(current) = &mut locked(&self.state).current {
            current.was_accepted |= request.credentials.get(AUTHORIZATION) == Some(&current.header);
        }
    }

    /// Notes that the registry has answered `request` with a 401 that has this `challenge`. Returns whether another
    /// attempt may succeed.
    pub fn note_refused(&self, request: &StoreRequest, challenge: Option<&str>) -> bool {
        let mut state = locked(&self.state);
        let challenge = challenge.and_then(Challenge::parse);
        let is_understood = challenge.is_some();
        state.challenge = challenge.or(state.challenge.take());
        let Some(sent) = request.credentials.get(AUTHORIZATION) else { return is_understood };
        // If the current one is another, it has been renewed since this request was sent.
        state.current.take_if(|current| current.header == sent).is_none_or(|refused| refused.was_accepted)
    }
}
