//! Failures, worded for the user, each with what to do next and whether a retry can help.
//!
//! No URL gets into an error, or into its source, with its query or its password.

use std::error::Error as StdError;
use std::fmt::{self, Display};
use std::io;
use std::sync::Arc;
use std::time::{Duration, Instant};

/// The classes of failure that a caller can branch on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ErrorKind {
    /// There is no such bucket, repository or object.
    NotFound,
    /// Credentials are missing or were refused.
    AccessDenied,
    /// The store gave no usable answer in time.
    Unreachable,
    /// The store kept asking for fewer requests.
    Throttled,
    /// The object is no longer the version that was being read.
    Changed,
    /// The answer is not what was asked for, but for example a web page.
    InvalidFormat,
    /// What has arrived does not match its hash.
    Corrupt,
    /// The store behaves in a way that cannot be read safely.
    Unsupported,
    /// A URL or a setting is wrong.
    InvalidArgument,
    /// A setting forbids requests to the store.
    Offline,
}

/// Whether trying again can help, and when.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Retry {
    Never,
    /// The cause is already mended, for example by new credentials or a new connection.
    Now,
    /// The store has failed or is throttling, which may pass.
    Later,
    /// No connection could be made. That is more often a wrong address than an outage.
    Unconnected,
    /// There was no answer for some time. The store may only be slow.
    Silent,
    /// The service has asked for a pause, of which so many seconds are left. No request is sent before `next_try`.
    Paused {
        next_try: Instant,
        seconds_left: u32,
    },
}

/// A failed remote operation.
#[derive(Clone, Debug)]
pub struct Error {
    /// The class of the failure.
    pub kind: ErrorKind,
    /// What went wrong, with the object and the endpoint.
    pub message: String,
    /// What the user can do next.
    pub hint: String,
    pub(crate) retry: Retry,
    /// Whether the credentials are good, and only lack the permission for this kind of request.
    pub(crate) lacks_permission: bool,
    /// If the store has refused the request, its HTTP status and its own error code, which may be empty.
    pub(crate) refusal: Option<(u16, Box<str>)>,
    /// The error of the library or the system that this one stems from.
    pub(crate) source: Option<Arc<dyn StdError + Send + Sync>>,
}

/// The result of a remote operation.
pub type Result<T> = std::result::Result<T, Error>;

impl Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.message)
    }
}

// This is not derived, because `source()` would then return the `Arc`, which cannot be downcast to the error in it.
impl StdError for Error {
    fn source(&self) -> Option<&(dyn StdError + 'static)> {
        self.source.as_deref().map(|source| source as _)
    }
}

impl Error {
    /// An error that is not retried.
    pub(crate) fn new(kind: ErrorKind, message: impl Into<String>, hint: impl Into<String>) -> Self {
        Self {
            kind,
            message: message.into(),
            hint: hint.into(),
            retry: Retry::Never,
            lacks_permission: false,
            refusal: None,
            source: None,
        }
    }

    pub(crate) fn with_retry(self, retry: Retry) -> Self {
        Self { retry, ..self }
    }

    /// Keeps `source`, which must hold no secret, as the error's cause.
    pub(crate) fn with_source(self, source: impl StdError + Send + Sync + 'static) -> Self {
        Self { source: Some(Arc::new(source)), ..self }
    }

    /// A URL or a setting is wrong.
    pub(crate) fn argument(message: impl Into<String>, hint: impl Into<String>) -> Self {
        Self::new(ErrorKind::InvalidArgument, message, hint)
    }

    /// A request for `subject` to the server `origin` broke down, and is worth retrying.
    pub(crate) fn broken(subject: &str, origin: &str, cause: impl Display) -> Self {
        let message = format!("cannot reach `{subject}` at {origin}: {cause}");
        let hint = "check the endpoint and the network, then run again; what was fetched is kept";
        Self::new(ErrorKind::Unreachable, message, hint).with_retry(Retry::Later)
    }

    /// The server `origin` has sent nothing of `subject` for the time `waited`.
    pub(crate) fn silent(subject: &str, origin: &str, waited: Duration) -> Self {
        Self::broken(subject, origin, format_args!("no answer for {waited:.1?}")).with_retry(Retry::Silent)
    }

    /// `subject` is no longer the version that was being read, as `evidence` shows.
    pub(crate) fn changed(subject: &str, evidence: impl Display) -> Self {
        let message = format!("`{subject}` changed while it was being read ({evidence})");
        Self::new(ErrorKind::Changed, message, "run again to load the new version")
    }

    /// The server `origin` has sent a web page in place of `subject`.
    pub(crate) fn html(subject: &str, origin: &str) -> Self {
        let message = format!("{origin} sent an HTML page instead of `{subject}`");
        let hint = "this is often a login, proxy or maintenance page; check the URL or endpoint in a browser";
        Self::new(ErrorKind::InvalidFormat, message, hint)
    }

    /// Whether the store has refused the request with this error code of its own, such as `NoSuchKey`.
    pub(crate) fn has_code(&self, code: &str) -> bool {
        self.refusal.as_ref().is_some_and(|(_, own)| **own == *code)
    }
}

/// The message of the deepest cause of `error`. The outer layers tend to add little but a URL, which may hold a secret.
pub(crate) fn root_cause(mut error: &(dyn StdError + 'static)) -> String {
    // An error of this crate is already worded for the user, and says more than its cause.
    while !error.is::<Error>()
        && let Some(source) = error.source()
    {
        error = source;
    }
    error.to_string()
}

/// The first error of type `T` among `error` and its causes.
pub(crate) fn find_cause<'a, T: StdError + 'static>(mut error: &'a (dyn StdError + 'static)) -> Option<&'a T> {
    loop {
        if let Some(found) = error.downcast_ref() {
            return Some(found);
        }
        // The `source()` of an `io::Error` skips the error that it wraps.
        error = match error.downcast_ref::<io::Error>().and_then(io::Error::get_ref) {
            Some(wrapped) => wrapped,
            None => error.source()?,
        };
    }
}

/// Whether `error` stems from a server's TLS certificate that is missing or was not accepted.
pub(crate) fn is_certificate_error(error: &(dyn StdError + 'static)) -> bool {
    use rustls::Error::{InvalidCertRevocationList, InvalidCertificate, NoCertificatesPresented};
    matches!(find_cause(error), Some(InvalidCertificate(_) | InvalidCertRevocationList(_) | NoCertificatesPresented))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_bad_certificate_is_told_by_its_type_and_not_by_its_words() {
        let wrapped = |error: rustls::Error| io::Error::other(io::Error::new(io::ErrorKind::InvalidData, error));
        let untrusted = wrapped(rustls::CertificateError::UnknownIssuer.into());
        assert!(is_certificate_error(&Error::argument("", "").with_source(untrusted)));
        assert!(!is_certificate_error(&wrapped(rustls::Error::DecryptError)));
        assert!(!is_certificate_error(&io::Error::other("cannot resolve certificate.example")));
    }

    #[test]
    fn a_cause_is_kept_as_the_source_but_does_not_replace_the_message() {
        let error = Error::argument("cannot read `ca.pem`", "").with_source(io::Error::from(io::ErrorKind::NotFound));
        let source = error.source().and_then(|source| source.downcast_ref::<io::Error>());
        assert_eq!(source.map(io::Error::kind), Some(io::ErrorKind::NotFound));
        assert_eq!(root_cause(&error), "cannot read `ca.pem`");
    }
}
