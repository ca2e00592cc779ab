//! Takes each shard by the backend that suits it. Drivers check nothing, so `auto` gives them only local files that
//! have no checksums, and takes nogds instead if one fails.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use super::read::Outcome;
use super::{Model, Route};
use crate::backend::destination::{ASKED_FOR, Choice, Destination};
use crate::backend::staged::{Engine, Order};
use crate::base::runtime::{blocking, stoppable};
use crate::memory::target::Target;
use crate::transfer::{self, Goal, Plan};
use crate::{Backend, Error, Result};

/// The shards that one engine is to read.
struct Share {
    engine: Arc<dyn Engine>,
    backend: Backend,
    reason: &'static str,
    shards: Vec<usize>,
    orders: Vec<Order>,
}

impl Model {
    /// `targets` gives a shard's, and is called again for one that starts over.
    pub(super) async fn copy(
        &self,
        shards: Vec<usize>,
        mut targets: impl FnMut(usize) -> Vec<Target>,
        destination: &Arc<Destination>,
        outcome: &mut Outcome,
    ) -> Result<()> {
        let context = &self.0.context;
        let file = |shard: usize| &self.0.shards[shard].file;
        let mut unsealed = Vec::new();
        if context.options.backend.needs_whole_files() {
            unsealed.extend(shards.iter().copied().filter(|shard| !file(*shard).is_whole()));
            let plans = unsealed.iter().map(|shard| Plan::whole(file(*shard)));
            outcome.fetched |= transfer::store(context, plans.collect(), false).await?.fetched;
        }

        let (mut shares, mut by_nogds) = (Vec::<Share>::new(), Vec::new());
        for (shard, choice, path) in self.choose(shards, destination).await? {
            match choice {
                Choice::NoGds(reason) => by_nogds.push((shard, reason.to_owned())),
                Choice::Unusable(backend, error) => by_nogds.push((shard, self.fall_back(shard, backend, error)?)),
                Choice::Driver(backend, engine, file, reason) => {
                    let share = match shares.iter().position(|share| Arc::ptr_eq(&share.engine, &engine)) {
                        Some(known) => &mut shares[known],
                        None => {
                            shares.push_mut(Share { engine, backend, reason, shards: Vec::new(), orders: Vec::new() })
                        }
                    };
                    share.shards.push(shard);
                    share.orders.push(Order { file, path, targets: targets(shard) });
                }
            }
        }
        for Share { engine, backend, reason, shards, orders } in shares {
            let size = |order: &Order| order.targets.iter().map(|target| target.window.len() as u64).sum::<u64>();
            let sizes: Vec<_> = orders.iter().map(size).collect();
            let results = self.drive(engine, orders, sizes.iter().sum()).await;
            for ((shard, size), result) in shards.into_iter().zip(sizes).zip(results) {
                file(shard).check_unwritten()?;
                if let Err(error) = result {
                    by_nogds.push((shard, self.fall_back(shard, backend, error.into())?));
                    continue;
                }
                if file(shard).info().is_some() && !unsealed.contains(&shard) {
                    context.reporter.add_from_cache(size);
                }
                let gds_mode = if backend == Backend::Gds { Some(destination.gds()?.driver.mode()) } else { None };
                let route = Route { gds_mode, ..Route::new(&file(shard).label, backend, reason) };
                outcome.note(shard, route, false);
            }
        }
        if let Some(refusal) = destination.refusal_to_register() {
            context.reporter.warn(
                "register",
                format!("copying from mapped pages that are not registered, which is slower: {refusal}"),
            );
        }

        let plan = |(shard, _): &(usize, _)| self.0.shards[*shard].plan(targets(*shard), destination.uplink.clone());
        let report = transfer::run(context, by_nogds.iter().map(plan).collect(), Goal::Memory).await?;
        if let Some(gpu) = destination.gpu() {
            let copies = context.reporter.meters.copies.clone();
            blocking(move || copies.attempt(0, || gpu.finish_copies())).await?;
        }
        outcome.fetched |= report.fetched;
        let backend = if context.options.backend == Backend::Unified { Backend::Unified } else { Backend::NoGds };
        for (shard, reason) in by_nogds {
            outcome.note(shard, Route::new(&file(shard).label, backend, reason), true);
        }
        Ok(())
    }

    async fn choose(
        &self,
        shards: Vec<usize>,
        destination: &Arc<Destination>,
    ) -> Result<Vec<(usize, Choice, std::path::PathBuf)>> {
        let (model, destination) = (self.clone(), destination.clone());
        let choose = move |shard: usize| {
            let (file, backend) = (&model.0.shards[shard].file, model.0.context.options.backend);
            let has_checksums = file.info().is_some() || file.sums().is_some() || model.0.shards[shard].has_checks();
            if backend == Backend::Auto && has_checksums {
                return Ok((shard, Choice::NoGds("it checks every block"), Default::default()));
            }
            let chosen = file.with_whole(|whole, path| (destination.choose(whole, path), path.into()));
            let (choice, path) = match chosen {
                Ok(chosen) => chosen,
                Err(error) if backend.needs_whole_files() => return Err(error),
                Err(_) => (Choice::NoGds(ASKED_FOR), Default::default()),
            };
            Ok((shard, choice, path))
        };
        blocking(move || shards.into_iter().map(choose).collect()).await
    }

    async fn drive(&self, engine: Arc<dyn Engine>, orders: Vec<Order>, size: u64) -> Vec<mega_drivers::Result<()>> {
        let context = self.0.context.clone();
        context.reporter.add_total(size);
        stoppable(move |stop| {
            let uncounted = std::sync::atomic::AtomicU64::new(size);
            let count = |bytes| {
                uncounted.fetch_sub(bytes, Relaxed);
                context.reporter.add_done(bytes);
            };
            let results = context.reporter.meters.disk_reads.time(size as usize, || engine.read(orders, stop, &count));
            results
                .iter()
                .filter(|result| result.is_err())
                .for_each(|_| context.reporter.meters.disk_reads.add_error());
            count(uncounted.load(Relaxed));
            results
        })
        .await
    }

    /// Under `auto`, warns once and gives the reason to report. A backend that was asked for by name fails.
    fn fall_back(&self, shard: usize, backend: Backend, error: Error) -> Result<String> {
        let (context, file) = (&self.0.context, &self.0.shards[shard].file.label);
        if context.options.backend != Backend::Auto {
            return Err(error.and(&format!(" (reading `{file}` by {backend})")));
        }
        let advice = "`mega doctor` says more, and asking for nogds silences this";
        context
            .reporter
            .warn(&backend.to_string(), format!("reading `{file}` by nogds, not {backend}: {error}; {advice}"));
        Ok(format!("{backend} is unusable: {error}"))
    }
}
