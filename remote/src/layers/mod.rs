//! From the layers of an image in a registry to its files.
//!
//! [`files`] puts the list together. A layer that is an archive is looked into by [`unpack`], with the tar reader in
//! [`archive`].

mod archive;
pub(crate) mod files;
mod unpack;
