//! On a restart, reads the cached version while the store is being asked whether that is still the current one.
//!
//! The read has a [speculative](Context::speculative) context, so it fetches nothing, changes nothing, and reports
//! nothing until it is adopted. Its tensors are used only if the real open finds the same files. If it fails in any
//! way, the real model is read as usual.

use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use super::fill;
use super::loaded::Loaded;
use super::model::Model;
use super::options::ReadOptions;
use super::reader::{Delivery, ModelReader};
use super::request::TensorRequest;
use crate::base::runtime::Task;
use crate::context::Context;
use crate::file::{SourceFile, Verdict};
use crate::model::OpenModel;
use crate::resolve::{Need, Purpose, Source};
use crate::{CheckedBy, Result};

/// How long to wait for a cancelled read to end. Its threads stop after the block that they are at, unless the disk
/// hangs.
const LONGEST_STOP: Duration = Duration::from_secs(2);
const REPORT_EVERY: Duration = Duration::from_millis(50);

pub(super) struct SpeculativeRead {
    cached: Arc<ModelReader>,
    /// The bytes of the tensors.
    size: u64,
    reading: Task<Result<Loaded>>,
}

impl SpeculativeRead {
    /// Starts to read the tensors that `choose` names from the cached version of `source`, if it has a suitable one.
    pub async fn start(
        context: &Arc<Context>,
        source: &Source,
        purpose: Purpose,
        options: ReadOptions,
        choose: &impl Fn(&Model) -> Vec<String>,
    ) -> Option<Self> {
        let open = OpenModel::speculative(Arc::new(context.speculative()), source.clone(), purpose);
        let cached = ModelReader::new(context.spawn(open).ok()?.await?, Arc::default());
        let names = choose(&Model { reader: cached.clone() });
        let requests = TensorRequest::for_each_name(&cached.model, &names).ok()?;
        let size = requests.iter().map(|request| request.info.size).sum();
        let reader = cached.clone();
        let read = async move {
            let check_first = reader.shards_to_check_first(&requests, options, Delivery::AtOnce);
            fill::read(reader, requests, check_first, options, None).await
        };
        Some(Self { cached, size, reading: context.spawn(read).ok()? })
    }

    /// The tensors, if they are those of the `real` model. Otherwise cancels the read, and waits for it to end.
    pub async fn finish(mut self, real: Arc<ModelReader>) -> Result<Option<Loaded>> {
        if self.is_of(&real.model)
            && let Some(mut loaded) = self.adopt(real.context()).await
        {
            real.finish_read(false).await?;
            let is_signed = real.model.files().signature.trusted.is_some();
            for route in &mut loaded.routes {
                // The real model has the same block hashes, and its signature vouches for them.
                if is_signed && route.checked_by == CheckedBy::Manifest {
                    route.checked_by = CheckedBy::Signature;
                }
                real.log.add(route, Verdict::Final(route.checked_by));
            }
            return Ok(Some(Loaded { stale: real.model.is_stale(), version: real.model.version(), ..loaded }));
        }
        // The real read may need this one's memory, and the room that its files take in the cache.
        let files: Vec<_> = self.cached.model.needed(Need::Weights).iter().map(Arc::downgrade).collect();
        drop(self);
        wait_until_closed(files).await;
        Ok(None)
    }

    fn is_of(&self, real: &OpenModel) -> bool {
        let cached = &self.cached.model;
        let (cached_files, real_files) = (cached.needed(Need::Weights), real.needed(Need::Weights));
        !real.needs_mega_signatures()
            && cached.files().is_pipeline == real.files().is_pipeline
            && cached_files.len() == real_files.len()
            && cached_files.iter().zip(&real_files).all(|(cached, real)| can_stand_for(cached, real))
    }

    /// Waits for the read, and reports its progress to `context` from now on. `None` if it fails.
    async fn adopt(&mut self, context: &Context) -> Option<Loaded> {
        let buffered = &self.cached.context().reporter;
        let _call = context.reporter.meters.calls.start_named("read");
        context.reporter.add_total(self.size);
        let mut reported = 0;
        let result = loop {
            if let Ok(result) = tokio::time::timeout(REPORT_EVERY, &mut self.reading).await {
                break result;
            }
            let done = buffered.progress().done.min(self.size);
            context.reporter.add_done(done - reported);
            reported = done;
        };
        context.reporter.add_done(self.size - reported);
        let loaded = result.ok()?;
        context.reporter.absorb(buffered);
        Some(loaded)
    }
}

/// Whether a read of `cached` gives the same bytes, checked in the same way, as a read of `real` would.
fn can_stand_for(cached: &SourceFile, real: &SourceFile) -> bool {
    let is_same_file = cached.name == real.name && cached.key == real.key && cached.entry_key() == real.entry_key();
    let has_same_hashes = || real.manifest_checksums().is_some_and(|sums| cached.manifest_checksums() == Some(sums));
    is_same_file
        && (!real.verifier.is_signed() || has_same_hashes())
        && cached.manifest_checksums().is_some() == real.manifest_checksums().is_some()
        && real.check_not_rejected().is_ok()
        // The speculative read cannot ask the store for a checksum, so it can vouch only for what has passed before.
        && !real.is_due_for_check()
        && (cached.is_due_for_check() || cached.verifier.has_passed() == real.verifier.has_passed())
}

async fn wait_until_closed(files: Vec<Weak<SourceFile>>) {
    let began = Instant::now();
    while files.iter().any(|file| file.strong_count() > 0) && began.elapsed() < LONGEST_STOP {
        tokio::time::sleep(Duration::from_millis(1)).await;
    }
}
