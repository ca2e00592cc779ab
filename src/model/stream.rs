//! Tensors one at a time, in bounded memory.

use std::collections::{BTreeSet, VecDeque};

use super::request::{Request, by_shard};
use super::{Loaded, Model, ReadOptions};
use crate::base::runtime::Task;
use crate::{Result, Tensor};

/// Yields tensors in order, and reads a little ahead. It holds about the memory budget, or two tensors if they are
/// larger.
pub struct TensorStream {
    model: Model,
    options: ReadOptions,
    unread: VecDeque<Request>,
    /// Each batch with its size.
    reading: VecDeque<(Task<Result<Loaded>>, u64)>,
    ready: std::vec::IntoIter<Tensor>,
    /// The shards that are checked before any of them is yielded.
    to_prove: BTreeSet<usize>,
}

impl Model {
    /// Reads the tensors called `names` as they are taken. Nothing is read before the first is asked for.
    ///
    /// A store's checksum covers a whole file, so damage may be found only after some of that file's tensors have been
    /// yielded. The stream then fails before it ends: discard all that it gave.
    pub fn stream<S: AsRef<str>>(&self, names: &[S], options: ReadOptions) -> Result<TensorStream> {
        let requests = self.request_all(names)?;
        let to_prove = self.to_prove(&requests, options, true);
        Ok(self.stream_requests(requests, to_prove, options))
    }

    pub(super) fn stream_requests(
        &self,
        requests: Vec<Request>,
        to_prove: BTreeSet<usize>,
        options: ReadOptions,
    ) -> TensorStream {
        for (shard, places) in by_shard(&requests, 0..requests.len()) {
            if self.wants_all(&requests, &places) {
                self.0.shards[shard].file.verifier.expect_whole();
            }
        }
        let (reading, ready) = (VecDeque::new(), Vec::new().into_iter());
        TensorStream { model: self.clone(), options, unread: requests.into(), reading, ready, to_prove }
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
                Ok(()) => (&mut self.reading.front_mut()?.0).await,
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
        let share = context.budget / (batches as u64 + 2);
        while self.reading.len() < batches && !self.unread.is_empty() {
            // A tensor that is larger than a batch takes the place of several.
            let under_way: u64 = self.reading.iter().map(|(_, size)| size).sum();
            if under_way > 0 && under_way + self.unread[0].info.size > share * batches as u64 {
                break;
            }
            let sizes = self.unread.iter().scan(0, |sum, request| {
                *sum += request.info.size;
                Some(*sum)
            });
            let count = sizes.take_while(|sum| *sum <= share).count().max(1);
            let requests: Vec<_> = self.unread.drain(..count).collect();
            let size = requests.iter().map(|request| request.info.size).sum();
            let shards = requests.iter().map(|request| request.pick.shard);
            let to_prove = shards.filter(|shard| self.to_prove.contains(shard)).collect();
            let (model, options) = (self.model.clone(), self.options);
            let work = async move { model.read_requests(requests, to_prove, options, None).await };
            self.reading.push_back((self.model.spawn(context.reporter.meters.call("read", work))?, size));
        }
        Ok(())
    }
}
