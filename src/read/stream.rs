//! Yields tensors one at a time in bounded memory, by reading them in batches ahead of the caller.

use std::collections::{BTreeSet, VecDeque};
use std::sync::Arc;

use super::fill;
use super::loaded::Loaded;
use super::options::ReadOptions;
use super::reader::ModelReader;
use super::request::{TensorRequest, by_shard, wants_whole_shard};
use crate::base::runtime::Task;
use crate::file::announce_reading;
use crate::{Result, Tensor};

/// Yields tensors in order, and reads a little ahead. It holds about the memory budget, or two tensors if they are
/// larger.
pub struct TensorStream {
    reader: Arc<ModelReader>,
    options: ReadOptions,
    /// The shards that are checked whole before any of their tensors is yielded.
    check_first: BTreeSet<usize>,
    unread: VecDeque<TensorRequest>,
    reading: VecDeque<Batch>,
    ready: std::vec::IntoIter<Tensor>,
}

struct Batch {
    read: Task<Result<Loaded>>,
    /// The bytes of its tensors.
    size: u64,
}

impl TensorStream {
    pub(crate) fn new(
        reader: Arc<ModelReader>,
        requests: Vec<TensorRequest>,
        check_first: BTreeSet<usize>,
        options: ReadOptions,
    ) -> Self {
        for (shard, positions) in by_shard(&requests, 0..requests.len()) {
            let file = &reader.model.shards[shard].file;
            // Announced before the first read, so that a loader that gets ahead leaves its pages for this one. In a
            // forked child, the locks that this takes may never be released.
            if reader.context().check_process().is_ok() {
                announce_reading(file);
            }
            if wants_whole_shard(&requests, &positions) {
                file.verifier.expect_whole();
            }
        }
        let unread = requests.into();
        Self { reader, options, check_first, unread, reading: VecDeque::new(), ready: Vec::new().into_iter() }
    }

    /// The next tensor. After an error there are no more. Safe to cancel.
    pub async fn next(&mut self) -> Option<Result<Tensor>> {
        loop {
            if let Some(tensor) = self.ready.next() {
                return Some(Ok(tensor));
            }
            match self.next_batch().await {
                Ok(Some(tensors)) => self.ready = tensors.into_iter(),
                Ok(None) => return None,
                Err(error) => {
                    self.unread.clear();
                    self.reading.clear();
                    return Some(Err(error));
                }
            }
        }
    }

    async fn next_batch(&mut self) -> Result<Option<Vec<Tensor>>> {
        let batches_ahead = self.reader.context().options.tuning.read_ahead;
        self.start_batches(batches_ahead.max(1))?;
        // The batch stays in the queue while it is awaited, so that cancelling loses nothing.
        let Some(batch) = self.reading.front_mut() else { return Ok(None) };
        let loaded = (&mut batch.read).await?;
        self.reading.pop_front();
        self.start_batches(batches_ahead)?;
        Ok(Some(loaded.tensors))
    }

    /// Starts reads until `count` batches are under way. They, and the one that the caller is taking, share the memory
    /// budget.
    fn start_batches(&mut self, count: usize) -> Result<()> {
        let context = self.reader.context();
        context.check_process()?;
        let batch_limit = context.budget / (count as u64 + 2);
        while self.reading.len() < count && !self.unread.is_empty() {
            // A tensor that is larger than a batch takes the place of several.
            let under_way: u64 = self.reading.iter().map(|batch| batch.size).sum();
            if under_way > 0 && under_way + self.unread[0].info.size > batch_limit * count as u64 {
                break;
            }
            let mut requests = Vec::new();
            let mut size = 0;
            while let Some(request) =
                self.unread.pop_front_if(|request| requests.is_empty() || size + request.info.size <= batch_limit)
            {
                size += request.info.size;
                requests.push(request);
            }
            let shards = requests.iter().map(|request| request.id.shard);
            let check_first = shards.filter(|shard| self.check_first.contains(shard)).collect();
            let given = self.reader.callers_memory(&requests, self.options)?;
            let work = fill::read(self.reader.clone(), requests, check_first, self.options, given);
            let read = self.reader.spawn(context.reporter.meters.call("read", work))?;
            self.reading.push_back(Batch { read, size });
        }
        Ok(())
    }
}
