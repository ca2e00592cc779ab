//! Fetches what the [recipes](super::recipe) of some blocks need, and puts the blocks together.
//!
//! The blocks go in batches, so that neighbouring records of a patch come in one request, and memory stays bounded.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::ops::Range;
use std::sync::Arc;

use mega_cache::{BLOCK_SIZE, block_range, blocks_of};

use super::encoded_file::{Encoded, Start};
use super::object::{EncodedObject, Pacing, Problem};
use super::recipe::{Planner, Recipe, Step};
use crate::backend::nogds::read_exact;
use crate::base::error::some_of;
use crate::base::ranges::length;
use crate::base::runtime::{all, blocking};
use crate::context::Context;
use crate::format::encoding::Decoder;
use crate::{Error, ErrorKind, Result};

const REQUESTS_AT_ONCE: usize = 64;
/// Ranges of one object that are at most this far apart are fetched together.
const SMALL_GAP: u64 = 16 << 10;

/// The bytes that one batch fetches, unless a single block needs more.
pub(crate) fn batch_size(context: &Context) -> u64 {
    (4 * BLOCK_SIZE).min(context.budget / 4)
}

/// Some blocks of one file that are to be put together.
pub(crate) struct Rebuild {
    encoded: Arc<Encoded>,
    /// The blocks that have yet to be fetched, each with its recipe if it has one.
    blocks: VecDeque<(usize, Option<Recipe>)>,
}

impl Encoded {
    /// Reads the tables that are needed, and plans how to make `blocks` from `start`.
    pub async fn rebuild(self: &Arc<Self>, blocks: Vec<usize>, start: Start) -> Result<Rebuild> {
        let bases = if start == Start::Cache { self.cached_bases() } else { Arc::default() };
        let planner = Planner { encoded: self, start, bases };
        // An object that turns out to be unusable may have a stand-in, whose table is needed then.
        loop {
            let problems = self.read_tables(&planner).await?;
            if problems.is_empty() {
                break;
            }
            problems.into_iter().for_each(|problem| self.note_failure(problem));
        }
        let plan = |block| (block, planner.recipe(block_range(self.size, block)));
        Ok(Rebuild { encoded: self.clone(), blocks: blocks.into_iter().map(plan).collect() })
    }

    /// Reads the tables of all objects that `planner` would use. Returns what is wrong with any of them.
    async fn read_tables(&self, planner: &Planner<'_>) -> Result<Vec<Problem>> {
        let mut seen = BTreeSet::from([&self.content]);
        let mut keys = vec![&self.content];
        let mut reads = Vec::new();
        while let Some(key) = keys.pop() {
            let Some((content, Step::Records(encoding, object))) = planner.step(key) else { continue };
            keys.extend(encoding.bases.iter().filter(|base| seen.insert(*base)));
            let base_sizes: Vec<_> = encoding.bases.iter().map(|base| self.list.contents[base].size).collect();
            reads.push(async move { object.table(encoding, content.size, &base_sizes, Pacing::WaitForSlot).await });
        }
        Ok(all(reads, REQUESTS_AT_ONCE).await?.into_iter().filter_map(Result::err).collect())
    }

    /// Reads `range` from the store alone, unchecked.
    pub async fn read(self: &Arc<Self>, range: Range<u64>) -> Result<Vec<u8>> {
        let mut bytes = Vec::new();
        for block in blocks_of(&range) {
            let block_start = block as u64 * BLOCK_SIZE;
            let built = self.read_block(block).await?;
            let end = built.len().min((range.end - block_start) as usize);
            bytes.extend_from_slice(&built[range.start.saturating_sub(block_start) as usize..end]);
        }
        Ok(bytes)
    }

    async fn read_block(self: &Arc<Self>, block: usize) -> Result<Vec<u8>> {
        // The first is tried twice, since its failure may have been damage on the way.
        for start in [Start::Packs, Start::WholeObjects, Start::Packs] {
            let mut batch = self.rebuild(vec![block], start).await?.next_batch().await?.expect("there is a block");
            let mut bytes = vec![0; length(&block_range(self.size, block)) as usize];
            if let Some(bytes) = blocking(move || batch.build(0, &mut bytes).then_some(bytes)).await {
                return Ok(bytes);
            }
        }
        Err(self.cannot_be_built())
    }
}

impl Rebuild {
    /// Fetches what the next few blocks need. `None` once there are no more.
    pub async fn next_batch(&mut self) -> Result<Option<Batch>> {
        let limit = batch_size(&self.encoded.context);
        let mut recipes = Vec::new();
        let mut size = 0;
        while size < limit
            && let Some((_, recipe)) = self.blocks.pop_front()
        {
            size += recipe.iter().flat_map(Recipe::to_fetch).map(|(_, range)| length(range)).sum::<u64>();
            recipes.push(recipe);
        }
        if recipes.is_empty() {
            return Ok(None);
        }

        let requests = requests_for(recipes.iter().flatten());
        let reads = requests.iter().map(|(object, range)| object.read(range.clone(), Pacing::WaitForSlot));
        let replies = all(reads.collect(), REQUESTS_AT_ONCE).await?;
        let mut fetched = Fetched::new();
        for ((object, range), reply) in requests.into_iter().zip(replies) {
            match reply {
                Ok(bytes) => fetched.entry(object.label.clone()).or_default().push((range.start, bytes)),
                Err(problem) => self.encoded.note_failure(problem),
            }
        }
        Ok(Some(Batch { encoded: self.encoded.clone(), recipes, fetched, decoder: Decoder::new() }))
    }
}

/// The requests that bring all that `recipes` need. Each of their ranges lies inside the last request of its object
/// that starts at or before it.
fn requests_for<'a>(recipes: impl Iterator<Item = &'a Recipe>) -> Vec<(Arc<EncodedObject>, Range<u64>)> {
    let mut wanted: Vec<_> = recipes.flat_map(Recipe::to_fetch).collect();
    wanted.sort_by_key(|(object, range)| (&object.label, range.start, std::cmp::Reverse(range.end)));
    let mut requests: Vec<(Arc<EncodedObject>, Range<u64>)> = Vec::new();
    for (object, range) in wanted {
        // A long request is not made longer, so that a batch is spread over several connections.
        let joins = |last: &Range<u64>| {
            range.end <= last.end || (range.start <= last.end + SMALL_GAP && range.end - last.start <= BLOCK_SIZE)
        };
        match requests.last_mut() {
            Some((same, last)) if Arc::ptr_eq(same, object) && joins(last) => last.end = last.end.max(range.end),
            _ => requests.push((object.clone(), range.clone())),
        }
    }
    requests
}

/// For the label of each object, the ranges of it that have arrived, in order: each one's offset and its bytes.
type Fetched = BTreeMap<String, Vec<(u64, Vec<u8>)>>;

fn find<'a>(fetched: &'a Fetched, object: &EncodedObject, range: &Range<u64>) -> Option<&'a [u8]> {
    let replies = fetched.get(&object.label)?;
    let (start, bytes) = replies[..replies.partition_point(|(start, _)| *start <= range.start)].last()?;
    bytes.get((range.start - start) as usize..(range.end - start) as usize)
}

/// Some consecutive blocks of a [`Rebuild`], whose ingredients have been fetched.
pub(crate) struct Batch {
    encoded: Arc<Encoded>,
    recipes: Vec<Option<Recipe>>,
    fetched: Fetched,
    decoder: Decoder,
}

impl Batch {
    pub fn block_count(&self) -> usize {
        self.recipes.len()
    }

    /// How many bytes were fetched for it.
    pub fn fetched_bytes(&self) -> u64 {
        self.fetched.values().flatten().map(|(_, bytes)| bytes.len() as u64).sum()
    }

    /// Fills `out` with the block at `index`, on the calling thread. Returns false if something for it is lacking or
    /// damaged.
    pub fn build(&mut self, index: usize, out: &mut [u8]) -> bool {
        self.try_to_build(index, out).is_some()
    }

    fn try_to_build(&mut self, index: usize, out: &mut [u8]) -> Option<()> {
        let recipe = self.recipes[index].as_ref()?;
        let meters = &self.encoded.context.reporter.meters;
        let copied = recipe.cached.iter().map(|(_, piece)| piece).chain(recipe.whole.iter().map(|(_, piece)| piece));
        if copied.map(|piece| length(&piece.from)).sum::<u64>() < out.len() as u64 {
            out.fill(0);
        }
        for (entry, piece) in &recipe.cached {
            // Its CRC is not compared, since the hash of the result covers it.
            let into = &mut out[piece.to..][..length(&piece.from) as usize];
            let data = entry.file().ok()?;
            meters.disk_reads.attempt(into.len(), || read_exact(&data, into, piece.from.start)).ok()?;
        }
        for (object, piece) in &recipe.whole {
            let bytes = find(&self.fetched, object, &piece.from)?;
            out[piece.to..][..bytes.len()].copy_from_slice(bytes);
        }
        for record in recipe.records.values() {
            let stored = find(&self.fetched, &record.object, &record.stored)?;
            let decode = || self.decoder.xor_record(stored, record.len, &record.pieces, out);
            if meters.decoding.time(record.len as usize, decode).is_none() {
                self.encoded.note_failure(record.object.damaged("is damaged"));
                return None;
            }
        }
        Some(())
    }

    /// The problem that the block at `index` has been built, and does not match the manifest.
    pub fn mismatch(&self, index: usize) -> Error {
        let recipe = self.recipes[index].as_ref().expect("the block has been built");
        let labels: BTreeSet<_> = recipe.to_fetch().map(|(object, _)| &object.label).collect();
        let base = if recipe.cached.is_empty() { "" } else { " and from the cache" };
        let message = format!("what is built from {}{base} does not match the manifest", some_of(labels));
        Error::new(ErrorKind::Corrupt, message, "")
    }
}
