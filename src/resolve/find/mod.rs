//! Finds the files of one model at an address, by asking the store or the filesystem.
//!
//! The address may name a folder, an index or a weight file. For a folder:
//!
//! 1. [`candidates`] gathers the names that weights are chosen among, and `format::layout` chooses one set by name.
//! 2. [`weights`] opens that set, reading its index; [`conflicts`] fails if another set there may be newer. A folder of
//!    components goes through [`pipeline`], and one with no weights that mega can read through [`plain`].
//! 3. [`companions`] walks the folder for the other files that go with the weights.
//! 4. [`version`] gives the result its id.

mod candidates;
mod companions;
mod conflicts;
mod entry;
mod found;
mod outdated;
mod pipeline;
mod plain;
mod version;
mod weights;

pub(crate) use self::entry::find_files;
pub(crate) use self::found::Found;
pub(super) use self::version::published_version;
pub(crate) use self::version::{manifest_version, short_id};
