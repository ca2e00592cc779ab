//! What the caller's cache does for a registry's archives.
//!
//! The names in a compressed layer are known only once all of it has been read. So that it is read only once, its files
//! go to the cache on the way.

use std::fmt::Debug;

/// A cache for what is learnt from unpacking a layer. It may fail or forget at any time, which only costs requests.
pub trait UnpackCache: Debug + Send + Sync {
    /// The list of files that was stored under `name`.
    fn listing(&self, name: &str) -> Option<Vec<u8>>;

    /// Stores a list of files under `name`.
    fn put_listing(&self, name: &str, listing: &[u8]);

    /// Starts a copy of the object that has this [`identity`](crate::Object::identity) and `size`, and belongs to an
    /// image of about `footprint` bytes. `None` if there is no room.
    fn create(&self, identity: [String; 3], size: u64, footprint: u64) -> Option<Box<dyn UnpackedFile>>;
}

/// The copy of a file that is being unpacked. Its bytes have not been checked.
pub trait UnpackedFile: Send + Sync {
    /// Takes the file's next bytes.
    fn append(&mut self, bytes: &[u8]);

    /// Removes the copy, since its layer is damaged.
    fn discard(&self);
}
