//! Holds a version's files to its OpenSSF model signature, if `--signed-by` or `--trusted-roots` asks for that.
//!
//! 1. [`lookup`] reads `model.sig`, from the store while the manifest is read, or from the cache, and verifies it.
//! 2. [`names`] checks that each file is covered, and that no signed file is missing.
//! 3. [`contents`] gives each file that is going to be used a *signed* hash for each of its blocks. Those come from the
//!    manifest if the signature covers that, and otherwise from reading the whole file.
//! 4. [`local_folder`] checks the rest of a folder that is handed over in place.
//!
//! No later layer knows of the signature. Each checks the bytes that it moves against the block hashes, as it does for
//! any manifest, and so slices, patches and pieces from peers are all covered.

mod contents;
mod local_folder;
mod lookup;
mod names;

pub(crate) use self::contents::check_other_files;
pub(super) use self::contents::{UnreadCheck, check_contents};
pub(crate) use self::local_folder::check_local_folder;
pub(crate) use self::lookup::signature_of;
pub(super) use self::lookup::{cached_signature, has_cached_signature, read_signature, verify_found};
pub(super) use self::names::check_names;
