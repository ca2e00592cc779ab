//! MEGA, version 1: the format of the megatensors library.
//!
//! A `.mega` file holds, in order: typed metadata, a record for each tensor, optional tables, the payload, and an
//! optional footer that amends the metadata. A `.megakv` file has the same start, records of its own, and no footer.
//! All numbers are little-endian.
//!
//! The parsers and the writers do no I/O. The Python package has no codec of its own, and uses these.

mod fields;
mod footer;
pub(super) mod kv;
mod spec;
mod weights;
pub(crate) mod write;

pub(crate) use self::spec::PAYLOAD_SHA256;
pub(super) use self::weights::parse;
