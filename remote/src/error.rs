//! Failures, worded for the user. No URL reaches one with its query or password.

/// What a caller can branch on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ErrorKind {
    /// No such bucket, repository or object.
    NotFound,
    /// Credentials are missing or were refused.
    AccessDenied,
    /// The store gave no usable answer in time.
    Unreachable,
    /// The store kept asking us to slow down.
    Throttled,
    /// The object is no longer the version that was pinned.
    Changed,
    /// The answer is not what was asked for, such as a web page.
    InvalidFormat,
    /// The store behaves in a way that cannot be read safely.
    Unsupported,
    /// A URL or setting is wrong.
    InvalidArgument,
}

/// Whether trying again can help.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Retry {
    Never,
    /// The cause is already mended, as by new credentials or a new connection.
    Now,
    Later,
    /// No connection could be made. That is more often a wrong address than an outage.
    Unconnected,
    /// There was no answer for some time. The store may only be slow.
    Silent,
}

/// A failed remote operation.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{message}")]
pub struct Error {
    /// The class of the failure.
    pub kind: ErrorKind,
    /// The cause, the object and the endpoint.
    pub message: String,
    /// What to do next.
    pub hint: String,
    pub(crate) retry: Retry,
    /// The credentials are good, but lack this one permission.
    pub(crate) forbidden: bool,
    /// The status and the code that the store refused with.
    pub(crate) refusal: Option<(u16, Box<str>)>,
}

/// The result of a remote operation.
pub type Result<T> = std::result::Result<T, Error>;

impl Error {
    pub(crate) fn new(kind: ErrorKind, message: impl Into<String>, hint: impl Into<String>) -> Self {
        Self { kind, message: message.into(), hint: hint.into(), retry: Retry::Never, forbidden: false, refusal: None }
    }

    pub(crate) fn retry(self, retry: Retry) -> Self {
        Self { retry, ..self }
    }

    /// The exchange with `origin` about `subject` broke down.
    pub(crate) fn broken(subject: &str, origin: &str, cause: impl std::fmt::Display) -> Self {
        let message = format!("cannot reach `{subject}` at {origin}: {cause}");
        let hint = "check the endpoint and the network, then run again; what was fetched is kept";
        Self::new(ErrorKind::Unreachable, message, hint).retry(Retry::Later)
    }

    /// `origin` has sent nothing about `subject` for the time `waited`.
    pub(crate) fn silent(subject: &str, origin: &str, waited: std::time::Duration) -> Self {
        Self::broken(subject, origin, format_args!("no answer for {waited:.1?}")).retry(Retry::Silent)
    }

    pub(crate) fn changed(subject: &str, evidence: impl std::fmt::Display) -> Self {
        let message = format!("`{subject}` changed while it was being read ({evidence})");
        Self::new(ErrorKind::Changed, message, "run again to load the new version")
    }

    pub(crate) fn html(subject: &str, origin: &str) -> Self {
        let message = format!("{origin} sent an HTML page instead of `{subject}`");
        let hint = "this is often a login, proxy or maintenance page; check the URL or endpoint in a browser";
        Self::new(ErrorKind::InvalidFormat, message, hint)
    }

    pub(crate) fn has_code(&self, code: &str) -> bool {
        self.refusal.as_ref().is_some_and(|(_, own)| **own == *code)
    }

    pub(crate) fn argument(message: impl Into<String>, hint: impl Into<String>) -> Self {
        Self::new(ErrorKind::InvalidArgument, message, hint)
    }
}

/// The deepest cause of `error`. Outer layers tend to add little but a URL, which may hold a secret.
pub(crate) fn root_cause(error: &(dyn std::error::Error + 'static)) -> String {
    std::iter::successors(Some(error), |error| error.source()).last().map(ToString::to_string).unwrap_or_default()
}
