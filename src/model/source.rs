//! Where a model is, as the user names it.

use std::fmt;
use std::path::{Path, PathBuf};

use super::FileChoice;
use super::publication::Shared;
use crate::base::os;
use crate::context::Context;
use crate::{Error, ErrorKind, Result};

const SCHEMES: [&str; 11] =
    ["s3:", "s3a:", "s3n:", "gs:", "gcs:", "az:", "hf:", "http:", "https:", "webhdfs:", "swebhdfs:"];

/// A folder, an index or a weight file: a path, or a `file://`, `s3://`, `gs://`, `az://`, `http(s)://`, `hf://` or
/// `webhdfs://` URL.
///
/// Collect several to read them as one model.
#[derive(Clone)]
pub struct Source {
    pub(super) addresses: Vec<Address>,
    pub(super) selection: Selection,
}

/// What decides, beside its address, which files a source has.
#[derive(Clone, Default)]
pub(crate) struct Selection {
    /// In lower case.
    pub variant: Option<String>,
    /// Whether it is one of several, so that a part of a split file does not bring the other parts.
    pub is_in_list: bool,
    /// Whether a weight file that is named has the companions that lie beside it.
    pub has_neighbours: bool,
    /// Whether its manifest is passed over, by work that writes one. Such a look is not recorded.
    pub ignores_manifest: bool,
    /// Whether it is opened for its files and not its tensors, so that weights which mega cannot load are no failure.
    pub is_for_files: bool,
    /// Which files are taken beside the weights, or in their place.
    pub choice: FileChoice,
    /// Whether it names one file, whose bytes are not parsed.
    pub is_raw: bool,
    /// Whether a local path is read through the cache.
    pub is_staged: bool,
    /// Whether all its tensors are about to be read through the cache.
    pub is_wanted_whole: bool,
    /// Whether the work must not take a cached version for the latest without the store's word, unless it is offline.
    needs_latest: bool,
    pub(super) publications: Shared,
}

impl Selection {
    /// Whether the cache's last version will do while the store is down, or an upload is under way.
    pub(super) fn may_be_stale(&self, context: &Context) -> bool {
        !self.needs_latest && !context.options.no_stale
    }

    /// For another look at the same source, which may have a new manifest.
    pub(super) fn afresh(&self) -> Self {
        Self { publications: Shared::default(), ..self.clone() }
    }
}

impl Source {
    /// A weight file that it names brings the config and tokenizer files beside it, of the same version.
    #[doc(hidden)]
    #[must_use]
    pub fn with_neighbours(mut self) -> Self {
        self.selection.has_neighbours = true;
        self
    }

    pub(crate) fn staged(mut self, is_staged: bool) -> Self {
        self.selection.is_staged = is_staged;
        self
    }

    /// Once it needs the latest version, it stays so.
    pub(crate) fn needing_latest(mut self, needs_latest: bool) -> Self {
        self.selection.needs_latest |= needs_latest;
        self
    }

    /// It is opened for the files that `choice` takes, and not for its tensors.
    #[doc(hidden)]
    #[must_use]
    pub fn for_files(mut self, choice: FileChoice) -> Self {
        (self.selection.is_for_files, self.selection.choice) = (true, choice);
        self
    }

    pub(crate) fn without_manifest(mut self) -> Self {
        self.selection.ignores_manifest = true;
        self
    }

    pub(crate) fn single(mut self) -> Result<(Address, Selection)> {
        let address = self.addresses.pop().filter(|_| self.addresses.is_empty());
        let address =
            address.ok_or_else(|| Error::argument("this takes one source, not a list", "give one path or URL"))?;
        Ok((address, self.selection.afresh()))
    }

    /// Chooses among the sets of weights in a folder: a precision such as `fp16`, or a quantisation such as `Q4_K_M`.
    #[must_use]
    pub fn variant(mut self, name: &str) -> Self {
        self.selection.variant = Some(name.trim().to_lowercase()).filter(|name| !name.is_empty());
        self
    }
}

#[derive(Clone)]
pub(crate) enum Address {
    Path(PathBuf),
    Url(String),
}

impl fmt::Debug for Source {
    /// A URL may hold a secret.
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Source").finish_non_exhaustive()
    }
}

impl From<&Path> for Source {
    fn from(path: &Path) -> Self {
        let is_scheme = |text: &str| !text.is_empty() && text.chars().all(|c| c.is_ascii_alphanumeric() || c == '+');
        let url = path.to_str().map(str::trim).filter(|text| text.split_once("://").is_some_and(|(s, _)| is_scheme(s)));
        let address = url.map_or_else(|| Address::Path(path.into()), |url| Address::Url(url.into()));
        Self { addresses: vec![address], selection: Selection::default() }
    }
}

macro_rules! source_from {
    ($($text:ty),*) => {$(
        impl From<$text> for Source {
            fn from(text: $text) -> Self {
                Path::new(&text).into()
            }
        }
    )*};
}

source_from!(&str, String, &String, PathBuf, &PathBuf);

impl<S: Into<Source>> FromIterator<S> for Source {
    fn from_iter<I: IntoIterator<Item = S>>(sources: I) -> Self {
        let mut all = Self { addresses: Vec::new(), selection: Selection::default() };
        for Self { addresses, selection } in sources.into_iter().map(Into::into) {
            all.addresses.extend(addresses);
            all.selection.variant = all.selection.variant.or(selection.variant);
        }
        all
    }
}

/// An address that has been understood. It may turn out to be a folder or a file.
#[derive(Clone)]
pub(crate) enum Place {
    Local(PathBuf),
    Remote(mega_remote::Place),
}

impl fmt::Display for Place {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Local(path) => path.display().fmt(f),
            Self::Remote(place) => place.fmt(f),
        }
    }
}

impl Place {
    /// This place, with a local one taken for a store.
    pub(super) fn into_store(self, context: &Context) -> Result<mega_remote::Place> {
        match self {
            Self::Remote(place) => Ok(place),
            Self::Local(path) => path.to_str().map(|path| context.client.mount(path)).ok_or_else(|| {
                Error::argument(format!("`{}` is not UTF-8, so it cannot be cached", path.display()), "rename it")
            }),
        }
    }
}

/// A URL whose scheme is lost or mangled looks like a relative path, which messages would repeat with its secrets.
fn refuse_mangled_url(path: &Path) -> Result<()> {
    let text = path.to_string_lossy();
    let shown = mega_remote::without_secrets(&text);
    if shown == text || os::absolute(path)?.exists() {
        return Ok(());
    }
    let message = format!("`{shown}` is neither a path that exists nor a URL");
    Err(Error::new(ErrorKind::NotFound, message, "check the path, or start the URL with its scheme, such as https://"))
}

/// Adds to the hint of a failure to open `addresses`, if one is a web address that has a better spelling.
pub(super) fn with_url_advice(error: Error, addresses: &[Address]) -> Error {
    use ErrorKind::{AccessDenied, InvalidArgument, InvalidFormat, NotFound, Unreachable};
    let advice = match (addresses, error.kind()) {
        ([Address::Url(url)], AccessDenied | InvalidArgument | InvalidFormat | NotFound | Unreachable) => {
            mega_remote::advice_on_url(url)
        }
        _ => None,
    };
    let Some(advice) = advice else { return error };
    let hint = format!("{advice}; otherwise {}", error.hint());
    error.with_hint(&hint)
}

impl Address {
    pub async fn locate(&self, context: &Context) -> Result<Place> {
        match self {
            Self::Path(path) if path.as_os_str().is_empty() => {
                Err(Error::argument("the source is empty", "give a path or a URL"))
            }
            // Path libraries fold the two slashes into one. The text is not repeated, since it may hold a secret.
            Self::Path(path) if SCHEMES.iter().any(|scheme| path.starts_with(scheme)) => Err(Error::argument(
                "the source is a URL with one slash after its scheme",
                "pass URLs as text, with `://`",
            )),
            Self::Path(path) => refuse_mangled_url(path).and_then(|()| os::absolute(path)).map(Place::Local),
            Self::Url(url) if url.to_ascii_lowercase().starts_with("file://") => {
                let path = url::Url::parse(url).ok().and_then(|url| url.to_file_path().ok());
                let invalid = || Error::argument("the file:// URL is not valid", "write it like file:///models/llama");
                path.map(Place::Local).ok_or_else(invalid)
            }
            Self::Url(url) => Ok(Place::Remote(context.client.locate(url).await?)),
        }
    }
}
