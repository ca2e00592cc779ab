//! Methods under their old names. // SHIM: the whole file

use std::ops::Range;
use std::sync::Arc;

use mega_cache::{Belonging, Key};
use mega_remote::{ObjectInfo, Place};

use super::page_cache::PageCacheReleaser;
use super::peer;
use super::plan::Plan;
use crate::context::Context;
use crate::file::SourceFile;
use crate::format::HeaderBytes;
use crate::format::manifest::FileChecksums;
use crate::memory::host::Buffer;
use crate::{Result, Tensor};

impl SourceFile {
    pub fn at_source(context: &Arc<Context>, folder: &Place, info: ObjectInfo) -> Result<Arc<Self>> {
        Self::direct(context, folder, info)
    }
    pub fn sums(&self) -> Option<&Arc<FileChecksums>> {
        self.manifest_checksums()
    }
    pub fn edges(&self) -> Option<&HeaderBytes> {
        self.header_bytes()
    }
    pub fn has_digest(&self) -> bool {
        self.has_hub_digest()
    }
    pub fn link(&self) -> Option<Belonging> {
        self.first_version_link()
    }
    pub fn fingerprint(&self) -> Key {
        peer::fingerprint(self)
    }
    pub fn can_relay(&self) -> bool {
        peer::can_share(self)
    }
    pub fn blocks_at_hand(&self) -> Vec<bool> {
        peer::available_blocks(self)
    }
    pub async fn relay_out(self: &Arc<Self>, range: Range<u64>) -> Result<(Buffer, u32, bool)> {
        peer::read_piece(self, range).await.map(|piece| (piece.bytes, piece.check, piece.fetched))
    }
    pub async fn relay_in(self: &Arc<Self>, range: Range<u64>, data: Tensor, check: u32, sync: bool) -> Result<()> {
        peer::write_piece(self, range, data, check, sync).await
    }
}

impl Plan {
    pub fn keep(&mut self, range: Range<u64>) {
        self.add_uncounted(range);
    }
    pub fn quietly(self) -> Self {
        self.uncounted()
    }
    pub fn leaving(self, releaser: Option<&Arc<PageCacheReleaser>>) -> Self {
        self.releasing_pages(releaser)
    }
}
