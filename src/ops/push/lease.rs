//! One writer at a time in a bucket's folder, by conditional writes of its journal.

use std::time::{Duration, Instant};

use mega_remote::{Document, Uploader};

use super::conflict;
use super::swap::Swapper;
use crate::context::Context;
use crate::format::manifest::{JOURNAL, Journal, MANIFEST, State};
use crate::{Error, Result};

/// Whatever a journal claims, nobody waits longer for its writer.
const LONGEST_LEASE: Duration = Duration::from_secs(600);

/// The right to write, and the journal that holds it.
pub(super) struct Lease<'a> {
    pub swapper: Swapper<'a>,
    span: Duration,
    held: tokio::sync::Mutex<Held>,
    /// What the push before this one left.
    pub inherited: Option<Journal>,
}

struct Held {
    journal: Journal,
    etag: String,
    /// When the last write was sent.
    renewed: Instant,
    is_over: bool,
    /// The manifest's ETag, if it has one, while that is known.
    manifest: Option<Option<String>>,
}

impl<'a> Lease<'a> {
    /// Takes a journal that is there over if it stays as it is for its lease. If it moves, its writer is alive.
    pub async fn take(context: &'a Context, to: &'a Uploader) -> Result<Self> {
        let (swapper, span) = (Swapper::new(context, to), context.options.stall_timeout.min(LONGEST_LEASE));
        let (mut journal, mut inherited) = (Journal::new(span.as_millis() as u64), None);
        // A store that ignores conditions would otherwise let a live journal be written over.
        let found = swapper.read(JOURNAL).await?;
        if let Some(found) = &found {
            let left = Journal::parse(&found.bytes).filter(|left| left.version == 1);
            let left = left.unwrap_or_else(|| Journal { state: State::Committing, ..journal.clone() });
            let theirs = Duration::from_millis(left.lease_ms).min(LONGEST_LEASE);
            let deadline = Instant::now() + theirs.saturating_sub(found.age);
            while Instant::now() < deadline {
                tokio::time::sleep((theirs / 8).min(Duration::from_secs(1))).await;
                swapper
                    .read(JOURNAL)
                    .await?
                    .filter(|now| now.bytes == found.bytes)
                    .ok_or_else(|| conflict(to.place()))?;
            }
            let Journal { state, files, stale, stale_versions, placed, .. } = left.clone();
            journal = Journal { state, files, stale, stale_versions, placed, ..journal };
            inherited = Some(left);
        }
        let (bytes, renewed) = (journal.to_bytes(), Instant::now());
        let etag = swapper.swap(JOURNAL, &bytes, found.map(|found| found.etag), |_| false).await?;
        let etag = etag.ok_or_else(|| conflict(to.place()))?;
        let held = Held { journal, etag, renewed, is_over: false, manifest: None };
        Ok(Self { swapper, span, held: held.into(), inherited })
    }

    /// Finds out whether the store heeds conditions.
    pub async fn test_conditions(&self) -> Result<()> {
        let mut held = self.held.lock().await;
        if let Some(etag) = self.swapper.test_conditions(JOURNAL, held.journal.to_bytes()).await? {
            held.etag = etag;
        }
        Ok(())
    }

    async fn write(&self, held: &mut Held) -> Result<()> {
        let (owner, lost) = (held.journal.owner.clone(), || conflict(self.swapper.to.place()));
        let is_ours = |bytes: &[u8]| Journal::parse(bytes).is_some_and(|journal| journal.owner == owner);
        if held.is_over {
            return Err(lost());
        }
        // After a pause, another push may have come and gone, and MinIO takes `If-Match` on a key that is not there.
        if held.renewed.elapsed() > self.span / 2 {
            self.swapper.read(JOURNAL).await?.filter(|now| is_ours(&now.bytes)).ok_or_else(lost)?;
        }
        held.journal.beat += 1;
        let (bytes, sent) = (held.journal.to_bytes(), Instant::now());
        held.etag = self.swapper.swap(JOURNAL, &bytes, Some(held.etag.clone()), is_ours).await?.ok_or_else(lost)?;
        // The same goes for a write that was itself held up. Then the journal is ours, and must not stay.
        let has_lapsed = std::mem::replace(&mut held.renewed, sent).elapsed() > self.span;
        if let Some(then) = held.manifest.clone().filter(|_| has_lapsed)
            && self.swapper.to.place().read_current(MANIFEST, 0).await?.map(|now| now.etag) != then
        {
            self.remove(held).await?;
            return Err(lost());
        }
        Ok(())
    }

    /// Changes the journal. This fails as a conflict if the lease has been lost.
    pub async fn update(&self, change: impl FnOnce(&mut Journal)) -> Result<()> {
        let mut held = self.held.lock().await;
        change(&mut held.journal);
        self.write(&mut held).await
    }

    /// Makes sure that the lease has some time left.
    pub async fn confirm(&self) -> Result<()> {
        let mut held = self.held.lock().await;
        if !held.is_over && held.renewed.elapsed() >= self.span / 4 { self.write(&mut held).await } else { Ok(()) }
    }

    /// Says which manifest is there, so that a push that has come and gone can be noticed. `None` is "not known".
    pub async fn expect_manifest(&self, etag: Option<Option<String>>) {
        self.held.lock().await.manifest = etag;
    }

    pub async fn journal(&self) -> Journal {
        self.held.lock().await.journal.clone()
    }

    /// Renews the lease for as long as it is polled. Ends only if that fails.
    pub async fn keep(&self) -> Error {
        loop {
            tokio::time::sleep(self.span / 16).await;
            if let Err(error) = self.confirm().await {
                return error;
            }
        }
    }

    /// Removes the journal.
    pub async fn end(&self) -> Result<()> {
        self.confirm().await?;
        self.remove(&mut *self.held.lock().await).await
    }

    async fn remove(&self, held: &mut Held) -> Result<()> {
        held.is_over = true;
        // A request that is repeated must not remove the next push's.
        let is_ours = |now: Document| now.bytes == held.journal.to_bytes();
        if !self.swapper.to.delete_if(JOURNAL, &held.etag).await?
            && self.swapper.read(JOURNAL).await?.is_some_and(is_ours)
        {
            self.swapper.to.delete(JOURNAL).await?;
        }
        Ok(())
    }

    /// Leaves the journal for the next push, which need not wait.
    pub async fn hand_over(&self) -> Result<()> {
        let mut held = self.held.lock().await;
        held.journal.lease_ms = 0;
        self.write(&mut held).await.map(|()| held.is_over = true)
    }
}
