//! One object that a manifest's list of encodings names: a patch, a pack, or a whole copy of a file.
//!
//! It is read without asking the store for its version. Only a store that is down is an error here. Any other failure
//! is a [`Problem`], after which the reader looks for another way to the same bytes.

use std::ops::Range;
use std::sync::{Arc, OnceLock};

use mega_remote::{Fetched, Object, ObjectInfo, StorePath};
use tokio::sync::OnceCell;

use crate::base::ranges::length;
use crate::context::Context;
use crate::file::{MAX_TRIES, offline_error};
use crate::format::encoding::Table;
use crate::format::manifest::{Encoding, Sha};
use crate::{Error, ErrorKind, Result};

/// Why an object is of no use.
pub(crate) type Problem = Error;

/// Whether a read waits for its turn on the link.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Pacing {
    WaitForSlot,
    /// The caller holds a slot. Waiting for a second one could last for ever.
    HasSlot,
}

pub(crate) struct EncodedObject {
    context: Arc<Context>,
    pub label: String,
    /// `None` if its path leads out of the store.
    object: Option<Object>,
    table: OnceCell<Result<Arc<Table>, Problem>>,
    problem: OnceLock<Problem>,
}

impl EncodedObject {
    /// The object of `size` bytes at `path`, which counts from `folder`.
    pub fn new(context: &Arc<Context>, folder: &StorePath, path: &str, size: u64) -> Self {
        let place = folder.resolve(path);
        let open =
            |(parent, name): (StorePath, &str)| parent.object(ObjectInfo::hashed(name.into(), size, String::new()));
        Self {
            context: context.clone(),
            label: place.as_ref().map_or(path.into(), ToString::to_string),
            object: place.as_ref().and_then(StorePath::split).map(open),
            table: OnceCell::new(),
            problem: OnceLock::new(),
        }
    }

    /// Whether it is known to be missing, refused, cut short, or without a valid table.
    pub fn is_unusable(&self) -> bool {
        self.problem.get().is_some()
    }

    /// The problem that it is damaged in the way that `how` says.
    pub fn damaged(&self, how: &str) -> Problem {
        Error::new(ErrorKind::Corrupt, format!("`{}` {how}", self.label), "")
    }

    fn give_up(&self, problem: Problem) -> Problem {
        self.problem.get_or_init(|| problem).clone()
    }

    /// Gives `sink` the bytes of `range` as they arrive. An error of the sink's is returned as it is.
    pub async fn fetch(
        &self,
        range: Range<u64>,
        mut sink: impl FnMut(&[u8]) -> Result<()>,
    ) -> Result<Result<(), Problem>> {
        if self.context.options.offline {
            return Err(offline_error([&self.label]));
        }
        let Some(object) = &self.object else { return Ok(Err(self.give_up(self.damaged("is outside the store")))) };
        if let Some(problem) = self.problem.get() {
            return Ok(Err(problem.clone()));
        }
        let mut has_sink_failed = false;
        let receive = |_, bytes: &[u8]| sink(bytes).inspect_err(|_| has_sink_failed = true);
        let fetched: Result<Fetched> = object.fetch(range, true, receive).await;
        if object.needs_one_stream() {
            let message =
                format!("the server of `{}` ignores ranges, so it is read from its start each time", self.label);
            self.context.reporter.warn("encodings without ranges", message);
        }
        match fetched {
            Ok(_) => Ok(Ok(())),
            Err(error) if has_sink_failed => Err(error),
            Err(error) => match error.kind() {
                ErrorKind::Unreachable | ErrorKind::Throttled | ErrorKind::Offline => Err(error),
                ErrorKind::Changed => Ok(Err(self.give_up(self.damaged("is missing, or has the wrong size")))),
                _ => Ok(Err(self.give_up(error))),
            },
        }
    }

    /// The bytes of `range`, which must be short.
    pub async fn read(&self, range: Range<u64>, pacing: Pacing) -> Result<Result<Vec<u8>, Problem>> {
        let mut _slot = None;
        if pacing == Pacing::WaitForSlot {
            let slot = self.context.client.link().slot_for(length(&range)).await;
            slot.charge(length(&range));
            _slot = Some(slot);
        }
        let mut bytes = Vec::with_capacity(length(&range).min(mega_cache::BLOCK_SIZE * 2) as usize);
        let append = |piece: &[u8]| {
            bytes.extend_from_slice(piece);
            Ok(())
        };
        let fetched = self.fetch(range, append).await?;
        Ok(fetched.map(|()| bytes))
    }

    /// Its table, which is read once. It is `encoding`, of a content of `size` bytes whose bases have `base_sizes`.
    pub async fn table(
        &self,
        encoding: &Encoding,
        size: u64,
        base_sizes: &[u64],
        pacing: Pacing,
    ) -> Result<Result<Arc<Table>, Problem>> {
        let read = async || {
            for _ in 0..MAX_TRIES {
                let bytes = match self.read(encoding.table_offset..encoding.size, pacing).await? {
                    Ok(bytes) => bytes,
                    Err(problem) => return Ok(Err(problem)),
                };
                if Sha::of(&bytes) == encoding.table_sha256 {
                    let table = Table::parse(&bytes, encoding.table_offset, size, base_sizes).map(Arc::new);
                    return Ok(
                        table.ok_or_else(|| self.give_up(self.damaged("has a table that this mega cannot read")))
                    );
                }
            }
            Ok(Err(self.give_up(self.damaged("has a damaged table"))))
        };
        self.table.get_or_try_init(read).await.cloned()
    }

    /// Its table, if that has been read.
    pub fn known_table(&self) -> Option<&Arc<Table>> {
        self.table.get()?.as_ref().ok()
    }
}
