//! Paths and URLs, as typed and as parsed. No error repeats an address that may hold a secret.

use std::fmt;
use std::path::{Path, PathBuf};

use mega_remote::SCHEMES;

use super::revision::Revision;
use crate::base::os;
use crate::context::Context;
use crate::format::layout;
use crate::{Error, ErrorKind, Result};

/// An address as the user typed it.
#[derive(Clone)]
pub(crate) enum RawAddress {
    Path(PathBuf),
    Url(String),
}

impl RawAddress {
    /// Text that starts with a scheme and `://` is a URL. Anything else is a path.
    pub fn new(path: &Path) -> Self {
        let is_scheme = |text: &str| !text.is_empty() && text.chars().all(|c| c.is_ascii_alphanumeric() || c == '+');
        match path.to_str().map(str::trim) {
            Some(text) if text.split_once("://").is_some_and(|(scheme, _)| is_scheme(scheme)) => Self::Url(text.into()),
            _ => Self::Path(path.into()),
        }
    }

    /// Fails if the address is empty, or is a URL that has lost a slash. The error calls it `role`, such as "source".
    pub fn check_spelling(&self, role: &str) -> Result<()> {
        match self {
            Self::Path(path) if path.as_os_str().is_empty() => {
                Err(Error::argument(format!("the {role} is empty"), "give a path or a URL"))
            }
            // Path libraries fold the two slashes into one.
            Self::Path(path) if SCHEMES.iter().any(|scheme| path.starts_with(format!("{scheme}:"))) => {
                let message = format!("the {role} is a URL with one slash after its scheme");
                Err(Error::argument(message, "pass URLs as text, with `://`"))
            }
            _ => Ok(()),
        }
    }

    /// Parses the address, and for a URL finds its store and endpoint.
    pub async fn locate(&self, context: &Context) -> Result<Address> {
        self.check_spelling("source")?;
        match self {
            Self::Path(path) => {
                refuse_mangled_url(path)?;
                Ok(Address::Local(os::absolute(path)?))
            }
            Self::Url(url) if url.to_ascii_lowercase().starts_with("file://") => {
                match url::Url::parse(url).ok().and_then(|url| url.to_file_path().ok()) {
                    Some(path) => Ok(Address::Local(path)),
                    None => Err(Error::argument("the file:// URL is not valid", "write it like file:///models/llama")),
                }
            }
            Self::Url(url) => Ok(Address::Remote(context.client.locate(url).await?)),
        }
    }
}

/// A parsed address. It may turn out to be a folder or a file.
#[derive(Clone)]
pub(crate) enum Address {
    Local(PathBuf),
    Remote(mega_remote::StorePath),
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Local(path) => path.display().fmt(f),
            Self::Remote(remote) => remote.fmt(f),
        }
    }
}

impl Address {
    pub fn is_remote(&self) -> bool {
        matches!(self, Self::Remote(_))
    }

    /// Whether its store may not be asked, because mega is offline, or is so for that store.
    pub fn is_offline(&self, context: &Context) -> bool {
        context.options.offline || matches!(self, Self::Remote(remote) if remote.offline_variable().is_some())
    }

    /// Whether its store can be asked for any commit, branch or tag. Other stores have only their current version.
    pub fn has_commits(&self) -> bool {
        matches!(self, Self::Remote(remote) if remote.has_commits())
    }

    /// Checks `revision`, and in a store that has commits returns this address at that revision.
    pub fn at_revision(self, revision: Option<&Revision>) -> Result<Self> {
        let Some(revision) = revision else { return Ok(self) };
        revision.check(self.has_commits())?;
        let Self::Remote(remote) = &self else { return Ok(self) };
        if !remote.has_commits() {
            return Ok(self);
        }
        let [_, own_revision] = remote.identity();
        if !revision.is_commit() && !["main", revision.as_str()].contains(&&*own_revision) {
            let message = format!("`{self}` has a revision of its own, which is not `{revision}`");
            return Err(Error::argument(message, "give one of the two"));
        }
        let invalid = || Error::argument(format!("`{revision}` is no revision"), "give a branch, a tag or a commit");
        remote.at_revision(revision.as_str()).map(Self::Remote).ok_or_else(invalid)
    }

    /// Whether this is more likely a file than a folder. A remote address is judged by its name alone.
    pub fn looks_like_file(&self) -> bool {
        match self {
            Self::Local(path) => !path.is_dir(),
            Self::Remote(remote) => remote.split().is_some_and(|(_, name)| layout::names_a_file(name)),
        }
    }

    /// The address in a store. A local path is treated as one too, so that its files can be cached.
    pub fn into_store(self, context: &Context) -> Result<mega_remote::StorePath> {
        match self {
            Self::Remote(remote) => Ok(remote),
            Self::Local(path) => match path.to_str() {
                Some(text) => Ok(context.client.mount(text)),
                None => {
                    let message = format!("`{}` is not UTF-8, so it cannot be cached", path.display());
                    Err(Error::argument(message, "rename it"))
                }
            },
        }
    }
}

/// A URL whose scheme is lost or mangled looks like a relative path, which later messages would repeat with its
/// secrets.
fn refuse_mangled_url(path: &Path) -> Result<()> {
    let text = path.to_string_lossy();
    let shown = mega_remote::without_secrets(&text);
    if shown == text || os::absolute(path)?.exists() {
        return Ok(());
    }
    let message = format!("`{shown}` is neither a path that exists nor a URL");
    Err(Error::new(ErrorKind::NotFound, message, "check the path, or start the URL with its scheme, such as https://"))
}

/// If the source that failed to open is a web address with a better spelling, such as `hf://`, says so in the hint.
pub(crate) fn with_url_advice(error: Error, addresses: &[RawAddress]) -> Error {
    use ErrorKind::{AccessDenied, InvalidArgument, InvalidFormat, NotFound, Unreachable};
    let advice = match (addresses, error.kind()) {
        ([RawAddress::Url(url)], AccessDenied | InvalidArgument | InvalidFormat | NotFound | Unreachable) => {
            mega_remote::advice_on_url(url)
        }
        _ => None,
    };
    let Some(advice) = advice else { return error };
    let hint = format!("{advice}; otherwise {}", error.hint());
    error.with_hint(&hint)
}
