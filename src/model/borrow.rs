//! Tensors as views of their files.

use super::read::Outcome;
use super::request::{Request, by_shard};
use super::{Model, ReadOptions, Route};
use crate::backend::destination::{ASKED_FOR, Destination};
use crate::memory::host::Buffer;
use crate::memory::region::Memory;
use crate::transfer::{self, Plan};
use crate::{Backend, Error, Result};

/// What GPU kernels take for granted.
const GPU_ALIGNMENT: u64 = 16;

impl Model {
    /// Maps those of `requests` that should and can be, into `memories`.
    pub(super) async fn borrow(
        &self,
        requests: &[Request],
        options: ReadOptions,
        destination: &Destination,
        memories: &mut [Option<Memory>],
        outcome: &mut Outcome,
    ) -> Result<()> {
        let (context, shards, gpu) = (&self.0.context, &self.0.shards, destination.gpu());
        let backend = if gpu.is_some() { Backend::Unified } else { Backend::Mmap };
        let demanded = context.options.backend == backend;
        if !(options.borrow || demanded) || gpu.is_some_and(|gpu| !gpu.shares_host_memory()) {
            return Ok(());
        }
        let mut wanted = by_shard(requests, 0..requests.len());
        // Only a whole file can be mapped. It is not worth fetching for a few of its tensors.
        wanted.retain(|shard, places| demanded || self.wants_all(requests, places) || shards[*shard].file.is_on_disk());
        let fall_back =
            |error: Error| context.reporter.warn("borrow", format!("copying instead of borrowing: {error}"));
        match transfer::store(context, wanted.keys().map(|shard| Plan::whole(&shards[*shard].file)).collect(), false)
            .await
        {
            Ok(report) => outcome.fetched = report.fetched,
            Err(error) if transfer::is_cache_failure(&error) && !demanded => {
                fall_back(error);
                outcome.fetched = true;
                return Ok(());
            }
            Err(error) => return Err(error),
        }
        for (shard, places) in wanted {
            let file = &shards[shard].file;
            let mappable = |place: usize| {
                let alignment = if gpu.is_some() { GPU_ALIGNMENT } else { requests[place].info.dtype.alignment() };
                let range = self.locate(&requests[place])?;
                (!range.is_empty() && range.start.is_multiple_of(alignment)).then_some((place, range))
            };
            let mut located: Vec<_> = places.into_iter().filter_map(mappable).collect();
            located.sort_by_key(|(_, range)| range.start);
            // Of tensors that share bytes, the others are copied: a write to one must not show in them.
            located.dedup_by(|(_, next), (_, kept)| next.start < kept.end);
            let (places, ranges): (Vec<_>, Vec<_>) = located.into_iter().unzip();
            let views = file.with_whole(|whole, _| Buffer::map(whole, &ranges));
            file.check_unwritten()?;
            match views.and_then(|views| views.map_err(|error| Error::io("map", &file.label, &error))) {
                Err(error) if demanded => return Err(error),
                Err(error) => fall_back(error),
                Ok(views) if views.is_empty() => {}
                Ok(views) => {
                    for (place, view) in places.iter().zip(views) {
                        memories[*place] =
                            Some(if let Some(gpu) = gpu { Memory::shared_with(gpu, view) } else { Memory::Host(view) });
                    }
                    let reason = if demanded { ASKED_FOR } else { "borrowed" };
                    outcome.note(shard, Route::new(&file.label, backend, reason), false);
                }
            }
        }
        Ok(())
    }
}
