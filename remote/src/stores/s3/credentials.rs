//! AWS credentials, looked for in the same order as the AWS CLI does. All requests share one refresh before each
//! expiry.
//!
//! The chain of sources is walked here and not by aws-config, so that errors can name the source, and so that the
//! sources after the one that answers cost nothing.

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use aws_config::ecs::EcsCredentialsProvider;
use aws_config::environment::EnvironmentVariableCredentialsProvider;
use aws_config::imds::client::error::{ImdsError, TokenError};
use aws_config::imds::credentials::ImdsCredentialsProvider;
use aws_config::profile::{ProfileFileCredentialsProvider, ProfileSet};
use aws_config::provider_config::ProviderConfig;
use aws_config::web_identity_token::WebIdentityTokenCredentialsProvider;
use aws_credential_types::provider::ProvideCredentials;
use aws_credential_types::provider::error::CredentialsError;
use aws_runtime::env_config::file::EnvConfigFiles;
use aws_sdk_sso::operation::get_role_credentials::GetRoleCredentialsError;
use aws_sdk_sts::operation::assume_role::AssumeRoleError;
use aws_sdk_sts::operation::assume_role_with_web_identity::AssumeRoleWithWebIdentityError;
use aws_smithy_runtime_api::client::orchestrator::HttpResponse;
use aws_smithy_runtime_api::client::result::{ConnectorError, SdkError};
use aws_types::os_shim_internal::{Env, Fs};
use http::{HeaderMap, HeaderValue};
use object_store::aws::AwsCredential;
use tokio::sync::Mutex;

use super::endpoint::Variant;
use super::region::{HomeRegion, is_instance_metadata_disabled};
use crate::error::{Error, ErrorKind, Result, Retry, find_cause, is_certificate_error, root_cause};
use crate::net::reply::header;
use crate::settings::{Settings, variable};

/// One set of keys.
pub(super) struct Keys {
    pub secret: AwsCredential,
    /// Where they came from, for messages.
    pub source: String,
    expires: Option<SystemTime>,
    refresh_at: Option<SystemTime>,
}

/// The current keys, and what is needed to find new ones.
pub(super) struct Credentials {
    anonymous: bool,
    region: Arc<HomeRegion>,
    /// Applies to STS and SSO too.
    variant: Variant,
    profile: String,
    /// Whether the profile assumes a role. Only then does the profile come before web identity in the chain.
    has_role: bool,
    /// The profile's keys in the credentials file, if it also has a `credential_process`. The AWS CLI prefers the keys.
    shared_keys: Option<aws_credential_types::Credentials>,
    timeout: Duration,
    current: Mutex<Option<Arc<Keys>>>,
}

/// Makes the provider of one source in the chain.
type MakeProvider<'a> = &'a (dyn Fn(&ProviderConfig) -> Box<dyn ProvideCredentials> + Sync);

/// The settings of a profile that take precedence over any keys in it.
const OUTRANK_KEYS: [&str; 3] = ["role_arn", "sso_session", "sso_start_url"];

/// The keys of the selected profile in the credentials file alone.
async fn shared_keys() -> Option<aws_credential_types::Credentials> {
    let file = EnvConfigFiles::builder().include_default_credentials_file(true).build();
    let profiles = aws_config::profile::load(&Fs::real(), &Env::real(), &file, None).await.ok()?;
    let key = profiles.get("aws_access_key_id")?;
    let secret = profiles.get("aws_secret_access_key")?;
    let token = profiles.get("aws_session_token").map(Into::into);
    Some(aws_credential_types::Credentials::new(key, secret, token, None, ""))
}

/// The HTTP status with which a credential service has refused, if that is the cause of `error`.
fn refusal_status(error: &CredentialsError) -> Option<u16> {
    fn of<E: std::error::Error + 'static>(error: &CredentialsError) -> Option<u16> {
        Some(find_cause::<SdkError<E, HttpResponse>>(error)?.raw_response()?.status().as_u16())
    }
    if let Some(ImdsError::ErrorResponse(refusal)) = find_cause(error) {
        return Some(refusal.response().status().as_u16());
    }
    // The container's provider has no type for a refusal. It reports the status only inside a string.
    let of_container = || root_cause(error).split_once("provider: StatusCode(")?.1.get(..3)?.parse().ok();
    of::<AssumeRoleWithWebIdentityError>(error)
        .or_else(|| of::<AssumeRoleError>(error))
        .or_else(|| of::<GetRoleCredentialsError>(error))
        .or_else(|| of::<TokenError>(error))
        .or_else(of_container)
}

/// Whether a credential service is busy or failing, or does not take connections. A pod's agent, for one, may start
/// after the pod.
fn may_pass(error: &CredentialsError) -> bool {
    let is_unconnected = find_cause::<ConnectorError>(error).is_some() && !is_certificate_error(error);
    is_unconnected || matches!(refusal_status(error), Some(429 | 500..))
}

impl Credentials {
    pub async fn new(settings: &Settings, region: Arc<HomeRegion>, variant: Variant, profiles: &ProfileSet) -> Self {
        let has = |key: &str| profiles.get(key).is_some();
        let may_have_both = has("credential_process") && !OUTRANK_KEYS.into_iter().any(has);
        Self {
            anonymous: settings.anonymous,
            region,
            variant,
            profile: profiles.selected_profile().into(),
            has_role: has("role_arn"),
            shared_keys: if may_have_both { shared_keys().await } else { None },
            timeout: settings.retry_timeout,
            current: Mutex::default(),
        }
    }

    /// The keys to sign a request about `subject` with, or `None` for anonymous access.
    pub async fn get(&self, subject: &str) -> Result<Option<Arc<Keys>>> {
        if self.anonymous {
            return Ok(None);
        }
        let mut current = self.current.lock().await;
        let is_ahead = |time: Option<SystemTime>| time.is_none_or(|time| SystemTime::now() < time);
        if !current.as_ref().is_some_and(|keys| is_ahead(keys.refresh_at)) {
            match self.find(subject).await {
                Ok(keys) => *current = Some(keys),
                // Keys are refreshed early, so the old ones may still be good.
                Err(_) if current.as_ref().is_some_and(|keys| is_ahead(keys.expires)) => {}
                Err(error) => return Err(error),
            }
        }
        Ok(current.clone())
    }

    /// Looks for new keys, after the store has refused the session token in the headers `sent`. Returns whether there
    /// is now another token to try.
    pub async fn renew(&self, sent: &HeaderMap, subject: &str) -> bool {
        let was_sent = |keys: &Arc<Keys>| keys.secret.token.as_deref() == header(sent, "x-amz-security-token");
        let mut current = self.current.lock().await;
        if current.as_ref().is_some_and(was_sent)
            && let Ok(keys) = self.find(subject).await
        {
            *current = Some(keys);
        }
        current.as_ref().is_some_and(|keys| !was_sent(keys))
    }

    /// The keys that were last found.
    pub async fn current(&self) -> Option<Arc<Keys>> {
        self.current.lock().await.clone()
    }

    /// Walks the chain until a source has keys, or fails.
    async fn find(&self, subject: &str) -> Result<Arc<Keys>> {
        let profile = format!("the profile `{}`", self.profile);
        let mut chain: [(&str, MakeProvider); 5] = [
            ("the environment", &|_| Box::new(EnvironmentVariableCredentialsProvider::new())),
            ("web identity", &|config| {
                Box::new(WebIdentityTokenCredentialsProvider::builder().configure(config).build())
            }),
            (&profile, &|config| match &self.shared_keys {
                Some(keys) => Box::new(keys.clone()),
                None => Box::new(ProfileFileCredentialsProvider::builder().configure(config).build()),
            }),
            ("the container", &|config| Box::new(EcsCredentialsProvider::builder().configure(config).build())),
            ("instance metadata", &|config| Box::new(ImdsCredentialsProvider::builder().configure(config).build())),
        ];
        if self.has_role {
            chain.swap(1, 2);
        }
        let config = ProviderConfig::without_region()
            .with_region(Some(aws_config::Region::new(self.region.get().await.to_owned())))
            .with_use_fips(Some(self.variant.fips))
            .with_use_dual_stack(Some(self.variant.dual_stack));
        for (source, provider) in chain {
            let failed = |kind, cause: &str| {
                let message = format!("cannot get credentials for `{subject}` from {source}: {cause}");
                Error::new(kind, message, "check them with `aws sts get-caller-identity`, or log in again")
            };
            let silent = || failed(ErrorKind::Unreachable, "no answer in time").with_retry(Retry::Later);
            let provider = provider(&config);
            match tokio::time::timeout(self.timeout, provider.provide_credentials()).await.map_err(|_| silent())? {
                Ok(found) => {
                    let unusable = || failed(ErrorKind::AccessDenied, "they hold characters that no key has");
                    return Keys::new(&found, source).map(Arc::new).ok_or_else(unusable);
                }
                Err(CredentialsError::CredentialsNotLoaded(_)) => {}
                Err(CredentialsError::ProviderTimedOut(_)) => return Err(silent()),
                // The SDK's errors are not kept as sources, since they can hold a reply that has keys in it.
                Err(error) if may_pass(&error) => {
                    let busy = failed(ErrorKind::Unreachable, &root_cause(&error)).with_retry(Retry::Later);
                    return Err(Error {
                        hint: "check that the service can be reached, or try again later".into(),
                        ..busy
                    });
                }
                Err(cause) => {
                    let mut error = failed(ErrorKind::AccessDenied, &root_cause(&cause));
                    if is_certificate_error(&cause) {
                        error.hint = "if the login service has a private CA, name its PEM file in SSL_CERT_FILE".into();
                    }
                    return Err(error);
                }
            }
        }
        let message = format!(
            "no AWS credentials for `{subject}` in the environment, {profile}, web identity, the container or \
             instance metadata"
        );
        let hint = "set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY or AWS_PROFILE; a public bucket needs --anonymous";
        Err(Error::new(ErrorKind::AccessDenied, message, hint))
    }
}

/// Describes the first source in the chain that is set up, going by the settings alone.
pub(super) fn likely_source(profiles: &ProfileSet) -> Option<String> {
    let is_set = |name: &str| variable(name).is_some();
    let methods = OUTRANK_KEYS.into_iter().chain(["credential_process", "aws_access_key_id"]);
    if is_set("AWS_ACCESS_KEY_ID") && is_set("AWS_SECRET_ACCESS_KEY") {
        Some("the environment".into())
    } else if is_set("AWS_WEB_IDENTITY_TOKEN_FILE") && profiles.get("role_arn").is_none() {
        Some("web identity".into())
    } else if let Some(method) = methods.into_iter().find(|method| profiles.get(method).is_some()) {
        Some(format!("the profile `{}` ({method})", profiles.selected_profile()))
    } else if is_set("AWS_CONTAINER_CREDENTIALS_RELATIVE_URI") || is_set("AWS_CONTAINER_CREDENTIALS_FULL_URI") {
        Some("the container".into())
    } else {
        (!is_instance_metadata_disabled()).then(|| "instance metadata, if this machine has it".into())
    }
}

impl Keys {
    /// `None` if the keys cannot go into a header, since the signer would panic on those.
    fn new(found: &aws_credential_types::Credentials, source: &str) -> Option<Self> {
        // Keys that come from a mounted secret often end in a newline.
        let secret = AwsCredential {
            key_id: found.access_key_id().trim().into(),
            secret_key: found.secret_access_key().trim().into(),
            token: found.session_token().map(|token| token.trim().into()),
        };
        let fits = |text: &String| text.is_ascii() && HeaderValue::from_str(text).is_ok();
        if !fits(&secret.key_id) || !secret.token.iter().all(fits) {
            return None;
        }
        let now = SystemTime::now();
        let expires = found.expiry();
        // Keys are refreshed when a quarter of their life is left, or five minutes if that is less.
        let refresh_at = expires.map(|expires| {
            let life = expires.duration_since(now).unwrap_or_default();
            let margin = (life / 4).min(Duration::from_secs(300));
            now + (life - margin).max(Duration::from_millis(500))
        });
        Some(Self { secret, source: source.into(), expires, refresh_at })
    }
}
