//! The sessions of S3 Express.
//!
//! A directory bucket takes the user's own keys only for CreateSession and for copies. Every other request is signed
//! with the keys of a session, which last five minutes. All requests to a bucket share one session.

use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant, SystemTime};

use http::HeaderValue;
use object_store::aws::AwsCredential;
use serde::Deserialize;

use crate::error::Result;
use crate::util::locked;

pub(super) const TOKEN_HEADER: &str = "x-amz-s3session-token";
/// How long a session lasts, by AWS's documentation.
const LIFE: Duration = Duration::from_secs(300);

/// The keys of one session.
pub(super) struct SessionKeys {
    /// Its `token` is empty, since the signer would put that into the wrong header.
    pub secret: AwsCredential,
    pub token: HeaderValue,
    refresh_at: Instant,
    expires: Instant,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct CreateSessionResult {
    credentials: SessionCredentials,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct SessionCredentials {
    access_key_id: String,
    secret_access_key: String,
    session_token: String,
    expiration: String,
}

impl SessionKeys {
    /// Reads a reply to CreateSession, which the store sent when its clock said `store_time`. The parser's error is not
    /// kept, since it may quote a key.
    pub fn parse(body: &[u8], store_time: SystemTime) -> Option<Self> {
        let found = quick_xml::de::from_reader::<_, CreateSessionResult>(body).ok()?.credentials;
        // The signer would panic on anything else.
        if ![&found.access_key_id, &found.session_token].iter().all(|text| text.bytes().all(|c| c.is_ascii_graphic())) {
            return None;
        }
        let mut token = HeaderValue::try_from(found.session_token).ok()?;
        token.set_sensitive(true);
        let end = humantime::parse_rfc3339(&found.expiration).ok();
        let life = end.and_then(|end| end.duration_since(store_time).ok()).map_or(LIFE, |life| life.min(LIFE));
        let now = Instant::now();
        Some(Self {
            secret: AwsCredential { key_id: found.access_key_id, secret_key: found.secret_access_key, token: None },
            token,
            refresh_at: now + life * 3 / 4,
            expires: now + life,
        })
    }
}

/// The current session of one bucket.
#[derive(Default)]
pub(super) struct ExpressSessions {
    current: Mutex<Option<Arc<SessionKeys>>>,
    /// Held by the one request that is making a new session.
    creating: tokio::sync::Mutex<()>,
}

impl ExpressSessions {
    /// The keys to sign with. If they are missing or near their end, `create` is run for new ones. Meanwhile, and if
    /// that fails, the old ones serve for as long as they last.
    pub async fn get(&self, create: impl Future<Output = Result<SessionKeys>>) -> Result<Arc<SessionKeys>> {
        let usable = || locked(&self.current).clone().filter(|keys| Instant::now() < keys.expires);
        let _creating = match (self.creating.try_lock(), usable()) {
            (Ok(guard), _) => guard,
            (Err(_), Some(keys)) => return Ok(keys),
            (Err(_), None) => self.creating.lock().await,
        };
        if let Some(keys) = usable().filter(|keys| Instant::now() < keys.refresh_at) {
            return Ok(keys);
        }
        match create.await {
            Ok(keys) => Ok(locked(&self.current).insert(Arc::new(keys)).clone()),
            Err(error) => usable().ok_or(error),
        }
    }

    /// Drops the session whose `token` the store has refused, unless another has already replaced it.
    pub fn discard(&self, token: &HeaderValue) {
        locked(&self.current).take_if(|keys| keys.token == token);
    }
}
