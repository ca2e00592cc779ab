//! From a [`Source`] to a [`Snapshot`]: the files of one version of a model.
//!
//! [`open_settled`] is the way in. For each address of the source:
//!
//! 1. [`find`] lists the folder, reads its manifest, and chooses one set of weights and the files that go with them. If
//!    the store is down, [`fallback`] takes the last version from the cache's [`records`] instead. It also takes a
//!    version that a revision names from there, without asking the store.
//! 2. [`settle`] waits if the folder looks half uploaded.
//! 3. [`signed`] holds the files to the model's signature, if the user asks for one.
//!
//! After a read, [`Snapshot::revalidate`] lists the folder again, to show that the files still belong together.
//!
//! This layer reads indexes, manifests and headers, but no tensors. It reads whole files only to check a signature, or
//! to see whether a conversion's source has changed.

mod cache_name;
pub(crate) mod conversion_record;
mod fallback;
mod file_set;
mod find;
mod folder;
pub(crate) mod links;
mod list;
mod manifest_state;
mod published;
mod records;
mod revalidate;
mod settle;
mod signature_state;
mod signed;
mod snapshot;
mod source;
mod source_set;
#[cfg(test)]
mod tests;
mod uploads;
pub(crate) mod written_files;

pub(crate) use self::cache_name::{CacheName, cached_files};
pub(crate) use self::file_set::{FileSet, version_key};
pub(crate) use self::find::{find_files, manifest_version};
pub(crate) use self::folder::{Folder, local_names};
pub(crate) use self::list::list;
pub(crate) use self::manifest_state::ManifestState;
pub(crate) use self::published::{ManifestLookup, blame_push, check_no_push_is_committing, manifest_above};
pub(crate) use self::revalidate::check_unchanged;
pub(crate) use self::settle::open_settled;
pub(crate) use self::signature_state::{TrustedSignature, is_exempt};
pub(crate) use self::signed::{check_local_folder, check_other_files, signature_of};
pub(crate) use self::snapshot::{Snapshot, joint_version};
pub(crate) use self::source::{Address, Need, Purpose};
pub use self::source::{FileChoice, Pattern, Source};
pub(crate) use self::source_set::SourceSetRecord;
