//! What a source is opened for, and how that changes which of its files are taken.

use super::file_choice::FileChoice;
use super::revision::Revision;
use crate::context::Context;

/// Why a source is being opened.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Purpose {
    /// To read tensors, without knowing which.
    Tensors,
    /// To read every tensor through the cache, right away.
    AllTensors,
    /// To read byte ranges of one file, which is not parsed.
    RawFile,
    /// To hand over the config and tokenizer files, without weights.
    Companions,
    /// To hand over the whole folder, while the cache's last version will do if the store cannot confirm it.
    Folder,
    /// To hand over the whole folder for a pin or a copy. Those outlast an outage, so the version must be the latest.
    LatestFolder,
    /// To share the folder's blocks with other nodes. Each then opens it as a `Folder`, which checks what it has got.
    Sharing,
    /// To convert the weights, and copy the rest of the folder.
    Conversion,
    /// To write a new manifest of the folder.
    NewManifest,
    /// To see that a local folder's weights are whole, before it is pushed.
    PushCheck,
}

/// Which of a model's files matter.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Need {
    /// The shards and their indexes.
    Weights,
    /// The files that config and tokenizer calls read.
    Companions,
    Everything,
}

impl Purpose {
    pub fn need(self) -> Need {
        match self {
            Self::Tensors | Self::AllTensors | Self::RawFile | Self::PushCheck => Need::Weights,
            Self::Companions => Need::Companions,
            Self::Folder | Self::LatestFolder | Self::Sharing | Self::Conversion | Self::NewManifest => {
                Need::Everything
            }
        }
    }

    /// Whether the files are wanted as they are, so that weights which mega cannot load are no failure.
    pub fn is_for_files(self) -> bool {
        matches!(self, Self::Folder | Self::LatestFolder | Self::Sharing | Self::NewManifest | Self::PushCheck)
    }

    /// Whether mega itself is going to read the tensors.
    pub fn reads_tensors(self) -> bool {
        !self.is_for_files() && self != Self::Companions
    }

    /// Whether the folder's manifest is passed over, because a new one is being made. The cache keeps no record then.
    pub fn ignores_manifest(self) -> bool {
        matches!(self, Self::NewManifest | Self::PushCheck)
    }

    /// Whether a later step compares the files' bytes with the model's signature, so that only their names are now.
    pub fn checks_signed_bytes_later(self) -> bool {
        matches!(self, Self::Sharing | Self::PushCheck)
    }

    /// Whether a weight file that the source names always brings the files beside it.
    pub(super) fn takes_neighbours(self) -> bool {
        matches!(self, Self::Companions | Self::Conversion | Self::NewManifest)
    }

    /// Whether `--cache-local` applies, so that a local path is read through the cache.
    pub fn may_cache_local_files(self) -> bool {
        !matches!(self, Self::Conversion | Self::NewManifest | Self::PushCheck)
    }
}

/// What decides, beside its address, which files a source has.
#[derive(Clone)]
pub(crate) struct Selection {
    pub purpose: Purpose,
    /// In lower case.
    pub variant: Option<String>,
    /// The version that is wanted, if not the latest.
    pub revision: Option<Revision>,
    /// Which files are taken beside the weights, or in their place.
    pub choice: FileChoice,
    /// Whether the address is one of several. A part of a split file then does not bring the other parts.
    pub is_in_list: bool,
    /// Whether a weight file that is named brings the files beside it.
    pub has_neighbours: bool,
}

impl Selection {
    pub fn need(&self) -> Need {
        self.purpose.need()
    }

    pub fn variant(&self) -> Option<&str> {
        self.variant.as_deref()
    }

    /// Whether the cache's last version may be used while the store is down, or an upload is under way.
    pub fn may_be_stale(&self, context: &Context) -> bool {
        let needs_latest = matches!(self.purpose, Purpose::LatestFolder | Purpose::Conversion);
        !needs_latest && !context.options.no_stale && self.revision.is_none()
    }
}
