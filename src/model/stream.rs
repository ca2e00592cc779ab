//! Tensors one at a time, in bounded memory.

use std::collections::{HashMap, VecDeque};
use std::sync::Arc;

use tokio::sync::OnceCell;

use super::{Loaded, Model, Pick, ReadOptions};
use crate::runtime::Task;
use crate::transfer::{self, Goal, Plan};
use crate::{Result, Tensor};

/// Yields tensors in order, and reads a little ahead. It holds about the memory budget, or three tensors if they are
/// larger.
pub struct TensorStream {
    model: Model,
    options: ReadOptions,
    unread: VecDeque<Pick>,
    reading: VecDeque<Task<Result<Loaded>>>,
    ready: std::vec::IntoIter<Tensor>,
    /// The shards that will be read whole and have a published hash. Each is checked before any of it is yielded.
    to_verify: Arc<HashMap<usize, OnceCell<()>>>,
}

impl Model {
    /// Reads the tensors called `names` as they are taken. Nothing is read before the first is asked for.
    pub fn stream<S: AsRef<str>>(&self, names: &[S], options: ReadOptions) -> Result<TensorStream> {
        let (picks, shards) = (self.pick_all(names)?, &self.0.shards);
        let mut wanted = self.group(&picks, 0..picks.len());
        wanted.retain(|shard, places| {
            places.len() == shards[*shard].header.tensors.len() && shards[*shard].file.awaits_digest()
        });
        Ok(TensorStream {
            model: self.clone(),
            options,
            unread: picks.into(),
            reading: VecDeque::new(),
            ready: Vec::new().into_iter(),
            to_verify: Arc::new(wanted.into_keys().map(|shard| (shard, OnceCell::new())).collect()),
        })
    }

    async fn verify_shard(&self, shard: usize) -> Result<()> {
        let (context, plan) = (&self.0.context, Plan::whole(&self.0.shards[shard].file).quietly());
        match transfer::run(context, vec![plan], Goal::Cache { verify: false }).await {
            Err(error) if transfer::is_cache_failure(&error) => {
                context.warn("unhashed", format!("streaming without the hub's hash, which needs the cache: {error}"));
                Ok(())
            }
            other => other.map(drop),
        }
    }
}

impl TensorStream {
    /// The next tensor. After an error there are no more. Safe to cancel.
    pub async fn next(&mut self) -> Option<Result<Tensor>> {
        let ahead = self.model.0.context.options.tuning.read_ahead;
        loop {
            if let Some(tensor) = self.ready.next() {
                return Some(Ok(tensor));
            }
            let batch = match self.read_ahead(ahead.max(1)) {
                Ok(()) => self.reading.front_mut()?.await,
                Err(error) => Err(error),
            };
            self.reading.pop_front();
            match batch.and_then(|batch| self.read_ahead(ahead).map(|()| batch)) {
                Ok(batch) => self.ready = batch.tensors.into_iter(),
                Err(error) => {
                    (self.unread, self.reading) = Default::default();
                    return Some(Err(error));
                }
            }
        }
    }

    /// Has `batches` under way. They and the one that the caller is taking share the memory budget.
    fn read_ahead(&mut self, batches: usize) -> Result<()> {
        let context = &self.model.0.context;
        context.check_process()?;
        while self.reading.len() < batches && !self.unread.is_empty() {
            let sizes = self.unread.iter().scan(0, |sum, pick| {
                *sum += self.model.stored(*pick).info.size;
                Some(*sum)
            });
            let count = sizes.take_while(|sum| *sum <= context.budget / (batches as u64 + 2)).count().max(1);
            let picks: Vec<_> = self.unread.drain(..count).collect();
            let (model, options, to_verify) = (self.model.clone(), self.options, self.to_verify.clone());
            self.reading.push_back(context.spawn(async move {
                for pick in &picks {
                    if let Some(verified) = to_verify.get(&pick.shard) {
                        verified.get_or_try_init(|| model.verify_shard(pick.shard)).await?;
                    }
                }
                model.read_picks(picks, options, None).await
            })?);
        }
        Ok(())
    }
}
