//! Blocks that come from another node's cache instead of the store, or go to one.

use std::ops::Range;
use std::sync::Arc;

use mega_cache::{BLOCK_SIZE, Claim, Crc, Key, block_count};
use mega_remote::Version;

use super::{Goal, Plan, Recheck, SourceFile, read_range, room};
use crate::base::ranges::length;
use crate::base::runtime::blocking;
use crate::format::manifest::Sha;
use crate::memory::host::Buffer;
use crate::{Error, ErrorKind, Result, Tensor};

impl SourceFile {
    /// Unlike its key, this is the same at every endpoint and on every node. Of a file that [cannot be
    /// relayed](Self::can_relay), it may stay the same when the bytes change.
    pub fn fingerprint(&self) -> Key {
        let version = match self.as_remote().map(|remote| (&remote.object.info().version, remote.object.identity())) {
            Some((Version::Unpinned { clue, .. }, _)) => clue.clone(),
            Some((_, [.., version])) => version,
            None => String::new(),
        };
        // An ETag tells versions apart only at one address.
        let address = || Some(self.label.clone()).filter(|_| self.as_remote().is_some() && !self.has_digest());
        let content = self.sums().map(|sums| sums.sha256.to_string()).or_else(address);
        Key::of([self.name.clone(), self.size.to_string(), version, content.unwrap_or_default()])
    }

    /// Whether it is cached, and two nodes can know that they have the same version.
    pub fn can_relay(&self) -> bool {
        self.as_remote().is_some() && !self.is_unpinned() && self.check_not_rejected().is_ok()
    }

    /// For each block, whether it can be had with no network.
    pub fn blocks_at_hand(&self) -> Vec<bool> {
        let is_cached = self.cached_blocks();
        let at_hand = (0..block_count(self.size)).map(|block| is_cached(block) || self.has_donors(block)).collect();
        self.release_donors();
        at_hand
    }

    /// The check that travels with `bytes`. Those of another file, version or offset fail it too.
    fn relay_check(&self, offset: u64, bytes: &[u8]) -> u32 {
        let mut crc = Crc::default();
        crc.update(format!("{} {offset}", self.fingerprint()).as_bytes());
        self.context.reporter.meters.hashing.time(bytes.len(), || crc.update(bytes));
        crc.value()
    }

    /// Reads `range`, which is whole blocks, through the cache. Returns it with its check, and whether it fetched.
    pub async fn relay_out(self: &Arc<Self>, range: Range<u64>) -> Result<(Buffer, u32, bool)> {
        // A transfer would first hash all of a file that has just become whole, once for each piece that is asked for.
        let (file, wanted) = (self.clone(), range.clone());
        let (bytes, fetched) = match blocking(move || file.read_cached(wanted)).await {
            Some(bytes) => (bytes, false),
            None => read_range(self, range.clone()).await.map(|(bytes, report)| (bytes, report.fetched))?,
        };
        let file = self.clone();
        let (check, bytes) = blocking(move || (file.relay_check(range.start, &bytes), bytes)).await;
        Ok((bytes, check, fetched))
    }

    fn read_cached(&self, range: Range<u64>) -> Option<Buffer> {
        let (entry, mut bytes) = (self.entry()?, Buffer::with_len(length(&range)).ok()?);
        let mut blocks = bytes.chunks_mut(BLOCK_SIZE as usize).zip((range.start / BLOCK_SIZE) as usize..);
        let mut read = |(part, block): (&mut [u8], _)| {
            self.context.reporter.meters.disk_reads.time(part.len(), || entry.read_whole(block, part))
        };
        blocks.all(&mut read).then_some(bytes)
    }

    /// Caches what another node's [`relay_out`](Self::relay_out) gave for `range`, or fails as `corrupt`. With `sync`,
    /// it starts to write them to the disk, and fails if there is no room.
    pub async fn relay_in(self: &Arc<Self>, range: Range<u64>, data: Tensor, check: u32, sync: bool) -> Result<()> {
        let goal = if sync { Goal::Cache(Recheck::Unsealed) } else { Goal::Memory };
        let mut plan = Plan::new(self);
        plan.keep(range.clone());
        if room::reserve(&self.context, &[plan], goal).await? == [false] {
            return Ok(());
        }
        let file = self.clone();
        blocking(move || {
            let bytes = data.bytes().filter(|bytes| file.accepts(&range, bytes, check)).ok_or_else(|| {
                let Range { start, end } = range;
                let message = format!("bytes {start} to {end} of `{}` came damaged from another node", file.label);
                Error::new(ErrorKind::Corrupt, message, "if this happens again, check that node and the network")
            })?;
            goal.tolerate(&file.context, file.write_blocks(range.start, bytes, sync)).map(drop)
        })
        .await
    }

    fn accepts(&self, range: &Range<u64>, bytes: &[u8], check: u32) -> bool {
        let mut blocks = bytes.chunks(BLOCK_SIZE as usize).zip((range.start / BLOCK_SIZE) as usize..);
        let hash = |part: &[u8]| self.context.reporter.meters.hashing.time(part.len(), || Sha::of(part));
        bytes.len() as u64 == length(range)
            && self.relay_check(range.start, bytes) == check
            && self.agrees_with_header(range.start, bytes)
            && self.sums().is_none_or(|sums| blocks.all(|(part, block)| hash(part) == sums.blocks[block]))
    }

    fn write_blocks(&self, offset: u64, bytes: &[u8], sync: bool) -> Result<()> {
        let entry = self.create_entry()?;
        for (part, block) in bytes.chunks(BLOCK_SIZE as usize).zip((offset / BLOCK_SIZE) as usize..) {
            // Whoever has the claim fills the block, or leaves it to the next read.
            if let Claim::Won(mut writer) = entry.claim(block)? {
                writer.restart()?;
                self.context.reporter.meters.disk_writes.attempt(part.len(), || writer.append(part))?;
                sync.then(|| writer.start_writeback());
            }
        }
        Ok(())
    }
}

/// Reserves the cache's room for all of `files`, or fails.
pub(crate) async fn reserve_whole(files: &[Arc<SourceFile>]) -> Result<()> {
    let Some(first) = files.first() else { return Ok(()) };
    let plans: Vec<_> = files.iter().map(Plan::whole).collect();
    room::reserve(&first.context, &plans, Goal::Cache(Recheck::Unsealed)).await.map(drop)
}
