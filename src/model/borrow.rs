//! Tensors as views of their files.

use super::read::Outcome;
use super::{Model, Pick, ReadOptions, Route};
use crate::backends::destination::{ASKED_FOR, Destination};
use crate::backends::host::Buffer;
use crate::backends::memory::Memory;
use crate::transfer::{self, Plan};
use crate::{Backend, Error, Result};

/// What GPU kernels take for granted.
const GPU_ALIGNMENT: u64 = 16;

impl Model {
    /// Maps those of `picks` that should and can be, into `memories`.
    pub(super) async fn borrow(
        &self,
        picks: &[Pick],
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
        let mut wanted = self.group(picks, 0..picks.len());
        // Only a whole file can be mapped. It is not worth fetching for a few of its tensors.
        wanted.retain(|shard, places| {
            demanded || places.len() == shards[*shard].header.tensors.len() || shards[*shard].file.is_on_disk()
        });
        let fall_back = |error: Error| context.warn("borrow", format!("copying instead of borrowing: {error}"));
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
        for (shard, mut places) in wanted {
            let file = &shards[shard].file;
            places.retain(|place| {
                let stored = self.stored(picks[*place]);
                let alignment = if gpu.is_some() { GPU_ALIGNMENT } else { stored.info.dtype.bits().div_ceil(8) };
                !stored.range.is_empty() && stored.range.start.is_multiple_of(alignment)
            });
            let ranges: Vec<_> = places.iter().map(|place| self.stored(picks[*place]).range.clone()).collect();
            let views = file.with_whole(|whole, _| Buffer::map(whole, &ranges));
            file.check_unwritten()?;
            match views.map_err(|error| Error::io("map", &file.label, &error)) {
                Err(error) if demanded => return Err(error),
                Err(error) => fall_back(error),
                Ok(views) if views.is_empty() => {}
                Ok(views) => {
                    for (place, view) in places.iter().zip(views) {
                        memories[*place] =
                            Some(if let Some(gpu) = gpu { Memory::shared_with(gpu, view) } else { Memory::Host(view) });
                    }
                    let reason = if demanded { ASKED_FOR } else { "borrowed" }.into();
                    outcome.routes.insert(shard, Route { file: file.label.clone(), backend, reason, gds_mode: None });
                }
            }
        }
        Ok(())
    }
}
