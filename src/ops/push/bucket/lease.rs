//! Lets one push at a time write to a folder in a bucket.
//!
//! The lock is the journal, which is only ever replaced by a conditional write. Its holder rewrites it several times in
//! each lease period. Another push may take over a journal that has not changed for a whole period, and inherits its
//! contents. Every write that finds someone else's journal fails with a conflict.
//!
//! The period grows as a push goes on, since a bucket with versioning keeps every journal that was written.

use std::time::{Duration, Instant};

use mega_remote::{Document, Uploader};

use super::conditional::ConditionalWriter;
use crate::context::Context;
use crate::format::manifest::{JOURNAL, Journal, MANIFEST, PushState};
use crate::ops::push::destination::another_push_is_writing;
use crate::{Error, Result};

/// The longest that a push waits for another, whatever period that one's journal claims.
const MAX_LEASE_PERIOD: Duration = Duration::from_secs(600);
/// The period is a tenth of the time that the push has taken, but at most this many times the first period.
const MAX_PERIOD_GROWTH: u32 = 4;

/// The right to write to a folder, and the journal that represents it.
pub(super) struct Lease<'a> {
    pub writer: ConditionalWriter<'a>,
    first_period: Duration,
    taken: Instant,
    state: tokio::sync::Mutex<LeaseState>,
    /// The journal that a killed or failed push left, if this push took one over.
    pub inherited: Option<Journal>,
}

struct LeaseState {
    journal: Journal,
    /// The ETag of the journal in the store.
    etag: String,
    /// When the last successful write was sent.
    renewed: Instant,
    /// The period that that write claimed.
    period: Duration,
    has_ended: bool,
    expected_manifest: ExpectedManifest,
}

/// The manifest that the folder should have. Finding another shows that a second push ran while the lease had lapsed.
pub(super) enum ExpectedManifest {
    /// Any manifest is accepted.
    Unknown,
    Absent,
    Etag(String),
}

impl<'a> Lease<'a> {
    /// Takes the lease. If there is a journal, this waits for its period to run out and takes it over. If the journal
    /// changes meanwhile, its writer is alive, and this fails with a conflict.
    pub async fn take(context: &'a Context, to: &'a Uploader) -> Result<Self> {
        let writer = ConditionalWriter::new(context, to);
        let period = context.options.stall_timeout.min(MAX_LEASE_PERIOD);
        let mut journal = Journal::new(period.as_millis() as u64);
        let mut inherited = None;
        // Read before writing: a store that ignores conditions would let a live push's journal be overwritten.
        let found = writer.read(JOURNAL).await?;
        if let Some(found) = &found {
            // If the journal cannot be understood, assume the worst: that its push was replacing files.
            let left = Journal::parse(&found.bytes).filter(|left| left.version == 1);
            let left = left.unwrap_or_else(|| Journal { state: PushState::Committing, ..journal.clone() });
            let their_period = Duration::from_millis(left.lease_ms).min(MAX_LEASE_PERIOD);
            let deadline = Instant::now() + their_period.saturating_sub(found.age);
            while Instant::now() < deadline {
                tokio::time::sleep((their_period / 8).min(Duration::from_secs(1))).await;
                if writer.read(JOURNAL).await?.is_none_or(|now| now.bytes != found.bytes) {
                    return Err(another_push_is_writing(to.place()));
                }
            }
            let Journal { state, files, stale, stale_versions, placed, .. } = left.clone();
            journal = Journal { state, files, stale, stale_versions, placed, ..journal };
            inherited = Some(left);
        }
        let bytes = journal.to_bytes();
        let renewed = Instant::now();
        let etag = writer.replace(JOURNAL, &bytes, found.map(|found| found.etag), |_| false).await?;
        let etag = etag.ok_or_else(|| another_push_is_writing(to.place()))?;
        let state = LeaseState {
            journal,
            etag,
            renewed,
            period,
            has_ended: false,
            expected_manifest: ExpectedManifest::Unknown,
        };
        Ok(Self { writer, first_period: period, taken: renewed, state: state.into(), inherited })
    }

    /// Finds out whether the store obeys the conditions of writes, and warns if it does not.
    pub async fn test_conditions(&self) -> Result<()> {
        let mut state = self.state.lock().await;
        if let Some(etag) = self.writer.test_conditions(JOURNAL, state.journal.to_bytes()).await? {
            state.etag = etag;
        }
        Ok(())
    }

    /// Writes the journal, which renews the lease.
    async fn write(&self, state: &mut LeaseState) -> Result<()> {
        let owner = state.journal.owner.clone();
        let lost = || another_push_is_writing(self.writer.to.place());
        let is_ours = |bytes: &[u8]| Journal::parse(bytes).is_some_and(|journal| journal.owner == owner);
        if state.has_ended {
            return Err(lost());
        }
        // During a long pause, another push may have taken over and removed the journal. The condition would not catch
        // that everywhere: MinIO accepts `If-Match` on a key that does not exist.
        if state.renewed.elapsed() > state.period / 2 {
            self.writer.read(JOURNAL).await?.filter(|now| is_ours(&now.bytes)).ok_or_else(lost)?;
        }
        let longest = (self.first_period * MAX_PERIOD_GROWTH).min(MAX_LEASE_PERIOD);
        let period = (self.taken.elapsed() / 10).clamp(self.first_period, longest);
        // A lease that is being handed over keeps its period of zero.
        if state.journal.lease_ms > 0 {
            state.journal.lease_ms = period.as_millis() as u64;
        }
        state.journal.beat += 1;
        let bytes = state.journal.to_bytes();
        let sent = Instant::now();
        state.etag = self.writer.replace(JOURNAL, &bytes, Some(state.etag.clone()), is_ours).await?.ok_or_else(lost)?;
        // The same can happen while the write itself is delayed. Then the write has recreated the journal, which must
        // be removed again. The sign of it is a changed manifest.
        let has_lapsed = state.renewed.elapsed() > state.period;
        state.renewed = sent;
        state.period = period;
        if has_lapsed && self.has_manifest_changed(&state.expected_manifest).await? {
            self.remove(state).await?;
            return Err(lost());
        }
        Ok(())
    }

    async fn has_manifest_changed(&self, expected: &ExpectedManifest) -> Result<bool> {
        let expected_etag = match expected {
            ExpectedManifest::Unknown => return Ok(false),
            ExpectedManifest::Absent => None,
            ExpectedManifest::Etag(etag) => Some(etag),
        };
        let now = self.writer.to.place().read_current(MANIFEST, 0).await?;
        Ok(now.as_ref().map(|now| &now.etag) != expected_etag)
    }

    /// Changes the journal and writes it. Fails with a conflict if the lease has been lost.
    pub async fn update(&self, change: impl FnOnce(&mut Journal)) -> Result<()> {
        let mut state = self.state.lock().await;
        change(&mut state.journal);
        self.write(&mut state).await
    }

    /// Changes the journal, and leaves the writing to the next renewal.
    pub async fn amend(&self, change: impl FnOnce(&mut Journal)) {
        change(&mut self.state.lock().await.journal);
    }

    /// Renews the lease. Fails with a conflict if it has been lost.
    pub async fn renew(&self) -> Result<()> {
        self.update(|_| {}).await
    }

    /// Renews the lease if a quarter of its period has passed, so that most of a period is left afterwards.
    pub async fn renew_if_due(&self) -> Result<()> {
        let mut state = self.state.lock().await;
        if !state.has_ended && state.renewed.elapsed() >= state.period / 4 {
            self.write(&mut state).await
        } else {
            Ok(())
        }
    }

    /// Sets the manifest that the folder should have from here on.
    pub async fn expect_manifest(&self, expected: ExpectedManifest) {
        self.state.lock().await.expected_manifest = expected;
    }

    /// A copy of the current journal.
    pub async fn journal(&self) -> Journal {
        self.state.lock().await.journal.clone()
    }

    /// Renews the lease for as long as the future is polled. Returns only if a renewal fails.
    pub async fn keep_renewing(&self) -> Error {
        loop {
            tokio::time::sleep(self.first_period / 16).await;
            if let Err(error) = self.renew_if_due().await {
                return error;
            }
        }
    }

    /// Gives the lease up by removing the journal.
    pub async fn end(&self) -> Result<()> {
        self.renew_if_due().await?;
        self.remove(&mut *self.state.lock().await).await
    }

    async fn remove(&self, state: &mut LeaseState) -> Result<()> {
        state.has_ended = true;
        // The delete is conditional, so that a retry of it cannot remove the next push's journal.
        let is_ours = |now: Document| Journal::parse(&now.bytes).is_some_and(|it| it.owner == state.journal.owner);
        if !self.writer.to.delete_if(JOURNAL, &state.etag).await?
            && self.writer.read(JOURNAL).await?.is_some_and(is_ours)
        {
            self.writer.to.delete(JOURNAL).await?;
        }
        Ok(())
    }

    /// Gives the lease up but leaves the journal, which the next push may take over at once.
    pub async fn hand_over(&self) -> Result<()> {
        let mut state = self.state.lock().await;
        state.journal.lease_ms = 0;
        self.write(&mut state).await?;
        state.has_ended = true;
        Ok(())
    }
}
