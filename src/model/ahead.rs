//! A restart reads the cached version while the store is being asked whether that is still the current one.
//!
//! The read has a [tentative](Context::tentative) context. Its tensors are used only if the real open finds the same files.
//! After any failure of its own, the real model is read as usual.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use super::pin::Pinned;
use super::{Loaded, Model, Need, ReadOptions, Source};
use crate::base::runtime::{Task, locked};
use crate::context::Context;
use crate::transfer::{SourceFile, Verdict};
use crate::{Backend, Device, Result};

/// Readers stop after the block that they are at, unless the disk hangs.
const LONGEST_STOP: Duration = Duration::from_secs(2);
const REPORT_EVERY: Duration = Duration::from_millis(50);

/// What is known of the function that names the tensors to load. Not part of the stable interface.
#[doc(hidden)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Chooser {
    /// It must be asked only about the version that is loaded.
    Unknown,
    /// It may be asked about any.
    Pure,
    /// It is pure, and names all.
    All,
}

struct Ahead {
    guess: Model,
    /// Of the tensors.
    size: u64,
    reading: Task<Result<Loaded>>,
}

impl Model {
    /// Opens `source`, and reads the tensors that `choose` names. A read ahead asks it about the cached version first.
    pub(crate) async fn load(
        context: &Arc<Context>,
        mut source: Source,
        options: ReadOptions,
        choose: &mut impl FnMut(&Self) -> Vec<String>,
        chooser: Chooser,
    ) -> Result<Loaded> {
        let settings = &context.options;
        let is_copied = matches!(settings.backend, Backend::Auto | Backend::NoGds) && !options.borrow;
        let is_plain = is_copied && !options.verify && settings.trusted_roots.is_none() && !settings.offline;
        source.selection.is_wanted_whole = is_plain && chooser == Chooser::All;
        // A GPU takes longer to start than the store does to answer.
        let may_read_ahead =
            is_plain && chooser != Chooser::Unknown && options.device == Device::Cpu && source.addresses.len() == 1;
        let open = context.reporter.meters.call("open", Self::open(context.clone(), source.clone(), Need::Weights));
        let opening = context.spawn(open)?;
        let ahead = if may_read_ahead { Ahead::start(context, source, options, choose).await } else { None };
        let model = opening.await?;
        if let Some(ahead) = ahead
            && let Some(loaded) = model.spawn(ahead.finish(model.clone()))?.await?
        {
            return Ok(loaded);
        }
        // Once a crowd of small shards has brought every byte, the second look need not wait for the read.
        let (early, has_crowd) =
            (model.clone(), model.0.shards.iter().any(|shard| shard.file.came_early.load(Relaxed)));
        let look = model.spawn(async move {
            let is_fetched =
                |pin: &Pinned| pin.files.shards[0].info().is_some() && pin.files.are_on_disk(Need::Weights);
            if has_crowd && early.0.pins.iter().all(is_fetched) { early.confirm_version(true).await } else { Ok(()) }
        })?;
        let names = choose(&model);
        tokio::try_join!(model.read(&names, options), look).map(|(loaded, ())| loaded)
    }

    fn weights(&self) -> Vec<Arc<SourceFile>> {
        self.0.pins[0].files.needed(Need::Weights)
    }
}

impl Ahead {
    async fn start(
        context: &Arc<Context>,
        source: Source,
        options: ReadOptions,
        choose: &mut impl FnMut(&Model) -> Vec<String>,
    ) -> Option<Self> {
        let open = Model::open(Arc::new(context.speculative()), source, Need::Weights);
        let guess = context.spawn(open).ok()?.await.ok()?;
        let (model, requests) = (guess.clone(), guess.request_all(&choose(&guess)).ok()?);
        let size = requests.iter().map(|request| request.info.size).sum();
        let read = async move {
            let to_prove = model.to_prove(&requests, options, false);
            model.read_requests(requests, to_prove, options, None).await
        };
        Some(Self { guess, size, reading: context.spawn(read).ok()? })
    }

    fn is_of(&self, model: &Model) -> bool {
        let (guessed, real) = (self.guess.weights(), model.weights());
        let is_same = |(a, b): (&Arc<SourceFile>, &Arc<SourceFile>)| {
            (&a.name, &a.key, a.entry_key(), a.sums().is_some()) == (&b.name, &b.key, b.entry_key(), b.sums().is_some())
                && b.check_not_rejected().is_ok()
                // The guess cannot ask the store for a checksum, so it checks only what has passed before.
                && !b.is_due_for_check()
                && (a.is_due_for_check() || a.verifier.has_passed() == b.verifier.has_passed())
        };
        self.guess.0.pins[0].files.is_pipeline == model.0.pins[0].files.is_pipeline
            && guessed.len() == real.len()
            && guessed.iter().zip(&real).all(is_same)
    }

    /// The tensors, if they are `model`'s.
    async fn finish(mut self, model: Model) -> Result<Option<Loaded>> {
        if self.is_of(&model)
            && let Some(loaded) = self.adopt(&model.0.context).await
        {
            model.confirm(false).await?;
            for route in &loaded.routes {
                locked(&model.0.context.reads).note(route, Verdict::Final(route.checked_by));
            }
            return Ok(Some(Loaded { stale: model.is_stale(), ..loaded }));
        }
        // Its memory and its room in the cache may be needed for the real one.
        let files: Vec<_> = self.guess.weights().iter().map(Arc::downgrade).collect();
        drop(self);
        released(files).await;
        Ok(None)
    }

    /// Waits for the read, which counts from now on.
    async fn adopt(&mut self, context: &Context) -> Option<Loaded> {
        let (tentative, mut counted) = (&self.guess.0.context, 0);
        let _call = context.reporter.meters.calls.start_named("read");
        context.reporter.add_total(self.size);
        loop {
            let outcome = tokio::time::timeout(REPORT_EVERY, &mut self.reading).await;
            let done = if outcome.is_ok() { self.size } else { tentative.reporter.progress().done.min(self.size) };
            context.reporter.add_done(done - std::mem::replace(&mut counted, done));
            if let Ok(outcome) = outcome {
                return outcome.ok().inspect(|_| context.reporter.absorb(&tentative.reporter));
            }
        }
    }
}

async fn released(files: Vec<Weak<SourceFile>>) {
    let began = Instant::now();
    while files.iter().any(|file| file.strong_count() > 0) && began.elapsed() < LONGEST_STOP {
        tokio::time::sleep(Duration::from_millis(1)).await;
    }
}
