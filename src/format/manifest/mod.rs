//! The two files that mega keeps in a folder that it has pushed: the manifest, with the checksums of the folder's
//! files, and the journal of a push that is under way.
//!
//! Other versions of mega read both, so their serialised forms are fixed: no field may be renamed or reordered.
//! `docs/manifest.md` describes them.

mod checksums;
mod document;
mod encodings;
mod hash;
mod journal;
mod provenance;

pub(crate) use self::checksums::FileChecksums;
pub(crate) use self::checksums::chunk_ranges;
pub(crate) use self::document::MAX_MANIFEST_SIZE;
pub(crate) use self::document::{Entries, MANIFEST, Manifest};
pub(crate) use self::encodings::{
    Content, ENCODINGS_FOLDER, Encoding, Encodings, HiddenKind, MAX_CHAIN_LENGTH, WholeObject,
};
pub(crate) use self::hash::{ChunkHash, Hash, Sha};
pub(crate) use self::journal::{JOURNAL, Journal};
pub(crate) use self::journal::{PushState, StagedFile};
pub use self::provenance::Provenance;
