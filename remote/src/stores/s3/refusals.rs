//! What S3's refusals mean, and mending those that say how the request should have been made.

use std::sync::atomic::Ordering::Relaxed;

use http::Method;
use http::header::AUTHORIZATION;

use super::account::{Account, BucketState};
use super::encryption::KEY_VARIABLE;
use super::express;
use super::name::BucketName;
use crate::error::{Error, ErrorKind, Retry};
use crate::net::refusal::Refusal;
use crate::net::reply::header;
use crate::net::request::StoreRequest;
use crate::stores::quote::with_store_message;
use crate::util::locked;

/// How CoreWeave, Alibaba and Tencent say that the bucket belongs in the host name.
const PATH_STYLE_CODES: [&str; 3] =
    ["PathStyleRequestNotAllowed", "SecondLevelDomainForbidden", "PathStyleDomainForbidden"];
const EXPIRED_CODES: [&str; 4] = ["ExpiredToken", "TokenRefreshRequired", "InvalidToken", "InvalidTokenId"];
/// A customer's key that is missing, and one that is not wanted, share a code with much else. These words of the
/// message tell them apart, on AWS and on MinIO.
const KEY_IS_MISSING: &str = "stored using a form of Server Side Encryption";
const KEY_IS_UNWANTED: &str = "parameters are not applicable";

/// Whether `refusal` means that the bucket is in another region, but does not say which. That is how the regions that
/// an account must opt in to answer.
pub(super) fn lacks_region(refusal: &Refusal<'_>) -> bool {
    let code = refusal.code.as_deref().unwrap_or_default();
    refusal.region.is_none() && ["IllegalLocationConstraintException", "PermanentRedirect"].contains(&code)
}

/// A request that a bucket has refused.
pub(super) struct Refused<'a> {
    pub account: &'a Account,
    pub bucket: &'a BucketName,
    pub state: &'a BucketState,
    pub request: &'a StoreRequest,
    pub refusal: &'a Refusal<'a>,
    /// The region that requests to the bucket are made for at present.
    pub current_region: &'a str,
    /// The region that the store says the bucket is in.
    pub named_region: Option<&'a str>,
}

impl Refused<'_> {
    /// The error for the user. It asks for a retry if the cause has been mended.
    pub async fn explain(&self) -> Error {
        let keys = self.account.credentials.current().await;
        let who = keys.as_ref().map_or("no credentials".into(), |keys| format!("credentials from {}", keys.source));
        let error = self.word(&who);
        if self.mend().await {
            return error.with_retry(Retry::Now);
        }
        let sent = |name| header(&self.request.credentials, name);
        let secrets = [
            sent(AUTHORIZATION.as_str()).and_then(|text| text.rsplit('=').next()),
            sent("x-amz-security-token"),
            sent(express::TOKEN_HEADER),
            keys.as_ref().map(|keys| &*keys.secret.secret_key),
            self.account.encryption.secret(),
        ];
        with_store_message(error, self.refusal, &secrets.map(Option::unwrap_or_default))
    }

    fn code(&self) -> &str {
        self.refusal.code.as_deref().unwrap_or_default()
    }

    fn says(&self, words: &str) -> bool {
        self.refusal.message.as_ref().is_some_and(|message| message.contains(words))
    }

    /// Learns what the refusal teaches. Returns whether the request would now be made differently.
    async fn mend(&self) -> bool {
        let Self { account, state, request, refusal, .. } = self;
        if let Some(region) = self.named_region
            && self.move_to(region)
        {
            return true;
        }
        if PATH_STYLE_CODES.contains(&self.code()) {
            state.refuses_paths.store(true, Relaxed);
            return self.has_address_changed(self.current_region);
        }
        // The reply to a HEAD has no body, and so no code.
        let is_bad_head = request.method() == Method::HEAD && refusal.status == 400;
        if (self.says(KEY_IS_UNWANTED) || is_bad_head) && account.encryption.learn(request, false) {
            return true;
        }
        if self.says(KEY_IS_MISSING) {
            return account.encryption.learn(request, true);
        }
        if EXPIRED_CODES.contains(&self.code()) {
            return self.renew().await;
        }
        if is_bad_head && request.credentials.contains_key("x-amz-security-token") {
            return self.renew().await;
        }
        let lacks_md5 = request.method() == Method::PUT && !request.credentials.contains_key("content-md5");
        if refusal.status == 400 && lacks_md5 && self.says("Content-MD5") {
            state.needs_md5.store(true, Relaxed);
            return true;
        }
        false
    }

    /// Notes that the bucket is in `region`. Returns whether the request was made for another.
    fn move_to(&self, region: &str) -> bool {
        *locked(&self.state.region) = Some(region.into());
        // Another request may have learnt the region while this one was under way.
        let signature = header(&self.request.credentials, AUTHORIZATION);
        let was_signed_for_another = signature.is_some_and(|text| !text.contains(&format!("/{region}/")));
        self.current_region != region || was_signed_for_another || self.has_address_changed(region)
    }

    fn has_address_changed(&self, region: &str) -> bool {
        let url = self.account.endpoint.url(self.bucket, region, self.state.refuses_paths.load(Relaxed), "");
        url.is_ok_and(|url| url.origin() != self.request.url.origin())
    }

    /// Replaces the token that was refused. Returns whether there will be another to try.
    async fn renew(&self) -> bool {
        let sent = &self.request.credentials;
        match sent.get(express::TOKEN_HEADER) {
            Some(token) => {
                self.state.sessions.discard(token);
                true
            }
            None => self.account.credentials.renew(sent, self.refusal.subject).await,
        }
    }

    /// Words the refusal. `who` says which credentials were sent.
    fn word(&self, who: &str) -> Error {
        let refusal = self.refusal;
        let error = refusal.error(who);
        let denied = |what: &str, hint: &str| {
            let message = refusal.describe(&format!("cannot use `{}`: {what}", refusal.subject), who);
            Error::new(ErrorKind::AccessDenied, message, hint)
        };
        if let Some(region) = self.named_region.filter(|_| refusal.status != 400) {
            return Error { hint: format!("the bucket is in {region}; use that region's endpoint"), ..error };
        }
        if self.says(KEY_IS_MISSING) {
            return denied("it is encrypted with a customer's key", &format!("set {KEY_VARIABLE} to that key"));
        }
        match self.code() {
            code if EXPIRED_CODES.contains(&code) => {
                denied("the session token has expired or is not valid", "log in again")
            }
            code if PATH_STYLE_CODES.contains(&code) => {
                let hint =
                    "give the endpoint by its host name, and set `addressing_style = virtual` in the AWS profile";
                denied("the store refuses this addressing style", hint)
            }
            code if code.starts_with("KMS.") && error.retry == Retry::Never => {
                denied("its KMS key cannot be used", "check the key's id, its state and its policy")
            }
            "InvalidAccessKeyId" => denied("the store does not know the access key", "check the key and the endpoint"),
            "SignatureDoesNotMatch" => denied("the secret key is wrong", "check the secret key"),
            "RequestTimeTooSkewed" => denied("this machine's clock is wrong", "set the clock"),
            "InvalidObjectState" => denied("it is archived", "restore it first"),
            "AccessControlListNotSupported" => denied("the bucket has ACLs turned off", "unset MEGA_S3_ACL"),
            "IllegalLocationConstraintException" => {
                Error { hint: "the bucket is in another region; name that in AWS_REGION".into(), ..error }
            }
            "AccessDenied" => {
                Error { lacks_permission: true, hint: format!("{}; {}", error.hint, self.advice_on_denial()), ..error }
            }
            // The body was damaged on the way, or another write to the key was under way.
            "RequestTimeout"
            | "XAmzContentSHA256Mismatch"
            | "BadDigest"
            | "IncompleteBody"
            | "ConditionalRequestConflict"
            | "OperationAborted" => Error { kind: ErrorKind::Unreachable, ..error.with_retry(Retry::Later) },
            "NoSuchBucket" => refusal.no_bucket(who, "check the bucket's name, the endpoint and the addressing style"),
            _ => error,
        }
    }

    /// What else than a missing permission for the request itself may be behind an `AccessDenied`.
    fn advice_on_denial(&self) -> String {
        let request = self.request;
        if self.bucket.is_directory() {
            "a directory bucket needs s3express:CreateSession".into()
        } else if matches!(*request.method(), Method::PUT | Method::POST) {
            "if a policy demands encryption or an ACL, set MEGA_S3_SSE, MEGA_S3_SSE_KMS_KEY_ID or MEGA_S3_ACL".into()
        } else if self.account.encryption.secret().is_some() {
            format!("{KEY_VARIABLE} must be the key that the object was written with")
        } else if request.url.query_pairs().any(|(name, _)| name == "versionId") {
            "a versionId needs s3:GetObjectVersion".into()
        } else {
            "if the bucket's readers pay, add --requester-pays".into()
        }
    }
}
