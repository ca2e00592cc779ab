//! Where a model's weights were first pushed from.

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::base::error::printable;

/// Where a model's weights were first pushed from. It is a note by whoever pushed them, and proves nothing.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Provenance {
    /// A repository on the hub or in a registry, a folder in a store, or the address of a web server. It holds no credentials.
    pub source: String,
    /// The commit if the source is on the hub, or the image's digest if it is in a registry.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub commit: Option<String>,
}

impl fmt::Display for Provenance {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&printable(&self.source))?;
        match &self.commit {
            Some(digest) if digest.starts_with("sha256:") => write!(f, " at {}", printable(digest)),
            Some(commit) => write!(f, " at commit {}", printable(commit)),
            None => Ok(()),
        }
    }
}
