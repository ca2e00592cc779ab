//! A model as the user names it: one or more addresses, a variant and a revision.

mod address;
mod file_choice;
mod pattern;
mod revision;
mod selection;

use std::fmt;
use std::path::{Path, PathBuf};

pub(crate) use self::address::{Address, RawAddress, with_url_advice};
pub use self::file_choice::FileChoice;
pub use self::pattern::Pattern;
pub(crate) use self::revision::Revision;
pub(crate) use self::selection::{Need, Purpose, Selection};
use crate::context::Context;
use crate::{Error, Result};

/// A folder, an index or a weight file: a path, or a `file://`, `s3://`, `gs://`, `az://`, `http(s)://`, `hf://`,
/// `oci://` or `webhdfs://` URL.
///
/// Collect several to read them as one model.
#[derive(Clone)]
pub struct Source {
    addresses: Vec<RawAddress>,
    /// In lower case.
    variant: Option<String>,
    revision: Option<Revision>,
    has_neighbours: bool,
    choice: FileChoice,
}

impl Source {
    fn new(addresses: Vec<RawAddress>) -> Self {
        Self { addresses, variant: None, revision: None, has_neighbours: false, choice: FileChoice::default() }
    }

    /// Chooses among the sets of weights in a folder: a precision such as `fp16`, or a quantisation such as `Q4_K_M`.
    #[must_use]
    pub fn variant(mut self, name: &str) -> Self {
        self.variant = Some(name.trim().to_lowercase()).filter(|name| !name.is_empty());
        self
    }

    /// Asks for one version, by its id or the first four or more digits of that. It comes from the cache if it is whole
    /// there, and otherwise from the store, which must still have it. On the hub, `revision` may also be a branch, a
    /// tag or a commit.
    #[must_use]
    pub fn revision(mut self, revision: &str) -> Self {
        self.revision = Some(Revision::new(revision));
        self
    }

    /// Applies the [variant](Self::variant) and the [revision](Self::revision) that are given.
    #[doc(hidden)]
    #[must_use]
    pub fn narrowed(self, variant: Option<&str>, revision: Option<&str>) -> Self {
        Self { revision: revision.map(Revision::new), ..self.variant(variant.unwrap_or_default()) }
    }

    /// If the source names a weight file, takes the config and tokenizer files beside it too, of the same version.
    #[doc(hidden)]
    #[must_use]
    pub fn with_neighbours(mut self) -> Self {
        self.has_neighbours = true;
        self
    }

    /// Sets which of the folder's files are taken, when it is opened as a folder rather than for its tensors.
    #[doc(hidden)]
    #[must_use]
    pub fn for_files(mut self, choice: FileChoice) -> Self {
        self.choice = choice;
        self
    }

    pub(crate) fn addresses(&self) -> &[RawAddress] {
        &self.addresses
    }

    /// The address of a source that must not be a list.
    pub(crate) fn only_address(&self) -> Result<&RawAddress> {
        match &self.addresses[..] {
            [address] => Ok(address),
            _ => Err(Error::argument("this takes one source, not a list", "give one path or URL")),
        }
    }

    /// Parses the [only address](Self::only_address). On the hub, the result is at the source's revision.
    pub(crate) async fn locate(&self, context: &Context) -> Result<Address> {
        self.only_address()?.locate(context).await?.at_revision(self.revision.as_ref())
    }

    pub(crate) fn wanted_revision(&self) -> Option<&Revision> {
        self.revision.as_ref()
    }

    /// What decides which files this source has, when it is opened for `purpose`.
    pub(crate) fn select(&self, purpose: Purpose) -> Selection {
        Selection {
            purpose,
            variant: if purpose == Purpose::RawFile { None } else { self.variant.clone() },
            revision: self.revision.clone(),
            choice: self.choice.clone(),
            is_in_list: self.addresses.len() > 1,
            has_neighbours: self.has_neighbours || purpose.takes_neighbours(),
        }
    }
}

impl fmt::Debug for Source {
    /// Shows no address, since a URL may hold a secret.
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Source").finish_non_exhaustive()
    }
}

impl From<&Path> for Source {
    fn from(path: &Path) -> Self {
        Self::new(vec![RawAddress::new(path)])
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
        let mut all = Self::new(Vec::new());
        for source in sources.into_iter().map(Into::into) {
            all.addresses.extend(source.addresses);
            all.variant = all.variant.or(source.variant);
            all.revision = all.revision.or(source.revision);
        }
        all
    }
}
