//! Keeps in the cache what is unpacked from a registry's archives: their files, and the lists of those.
//!
//! A file is written as an unfinished entry, under the key that it will be opened by. So it is no more trusted than
//! what a killed run has left: the first read compares it with its hash, and only then is it sealed.

use std::sync::Arc;

use mega_cache::{BLOCK_SIZE, Cache, Claim, Entry, Key, OwnedPath, SpaceRequest, Writer, block_count, block_range};
use mega_remote::{UnpackCache, UnpackedFile};

#[derive(Debug)]
pub(crate) struct Unpacked(pub Cache);

/// The cache keeps all lists as records under this key.
fn records_key() -> Key {
    Key::of(["layers"])
}

/// Where the list `name` is kept. It must leave the cache with the model: as long as it is there, a missing file is
/// fetched by itself, which in a compressed layer means reading all that comes before it.
pub(crate) fn listing_path(name: &str) -> OwnedPath {
    OwnedPath::record(&records_key(), &Key::of([name]))
}

impl UnpackCache for Unpacked {
    fn listing(&self, name: &str) -> Option<Vec<u8>> {
        self.0.record(&records_key(), &Key::of([name]))
    }

    fn put_listing(&self, name: &str, listing: &[u8]) {
        // Without it, the next run unpacks the layer again.
        let _ = self.0.put_record(&records_key(), &Key::of([name]), listing, false);
    }

    fn create(&self, identity: [String; 3], size: u64, footprint: u64) -> Option<Box<dyn UnpackedFile>> {
        let entry = self.0.open(&Key::of(identity), size).ok()?;
        if !entry.is_complete() {
            let request = SpaceRequest { entry: entry.clone(), blocks: (0..block_count(size)).collect() };
            if !matches!(self.0.reserve(&[request], footprint, false), Ok(None)) {
                return None;
            }
        }
        Some(Box::new(EntryCopy { entry, size, offset: 0, writer: None }))
    }
}

/// Fills an entry from front to back. A block that cannot be written is left out, and is fetched when it is needed.
struct EntryCopy {
    entry: Arc<Entry>,
    size: u64,
    offset: u64,
    /// For the block at `offset`, unless that is there already, or another process is writing it.
    writer: Option<Box<Writer>>,
}

impl EntryCopy {
    fn begin(&self, block: usize) -> Option<Box<Writer>> {
        let Claim::Won(mut writer) = self.entry.claim(block).ok()? else { return None };
        writer.restart().ok()?;
        Some(writer)
    }
}

impl UnpackedFile for EntryCopy {
    fn append(&mut self, mut bytes: &[u8]) {
        while !bytes.is_empty() {
            let block = (self.offset / BLOCK_SIZE) as usize;
            let range = block_range(self.size, block);
            if self.offset == range.start {
                self.writer = self.begin(block);
            }
            let (piece, rest) = bytes.split_at(bytes.len().min((range.end - self.offset) as usize));
            self.writer.take_if(|writer| writer.append(piece).is_err());
            self.offset += piece.len() as u64;
            bytes = rest;
            if self.offset == range.end
                && let Some(writer) = self.writer.take()
            {
                writer.start_writeback();
            }
        }
    }

    fn discard(&self) {
        // A sealed entry has passed its check in an earlier run. If this fails, the first read finds the damage.
        if !self.entry.is_frozen() {
            let _ = self.entry.discard();
        }
    }
}
