//! Works out which bytes of which objects make up a range of a file. It does no I/O.
//!
//! A patch is the XOR of two versions, so the range is the XOR of some bytes of a version that is there in full, and of
//! the same bytes of each patch since. The versions in between are never built.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

use mega_cache::{Entry, Key, block_range, blocks_of};

use super::cached_bases::CachedBases;
use super::encoded_file::{Encoded, Start};
use super::object::EncodedObject;
use crate::base::ranges::{length, overlap};
use crate::format::encoding::{Piece, Segment};
use crate::format::manifest::{Content, Encoding, MAX_CHAIN_LENGTH};

/// The most ranges that are followed for one block. Only a hostile chain of patches cuts it into so many.
const MAX_STEPS: usize = 1 << 20;

/// A block's record, and the pieces of it that are wanted.
pub(super) struct RecordUse {
    pub object: Arc<EncodedObject>,
    /// Where the record is in the object.
    pub stored: Range<u64>,
    /// How many bytes it decodes to.
    pub len: u64,
    pub pieces: Vec<Piece>,
}

/// How to make a range of a file: start with zeros, copy `cached` and `whole` into them, and XOR `records` over that.
#[derive(Default)]
pub(super) struct Recipe {
    pub cached: Vec<(Arc<Entry>, Piece)>,
    pub whole: Vec<(Arc<EncodedObject>, Piece)>,
    /// By the object's label and the block.
    pub records: BTreeMap<(String, usize), RecordUse>,
}

impl Recipe {
    /// The ranges of objects that have to be fetched.
    pub fn to_fetch(&self) -> impl Iterator<Item = (&Arc<EncodedObject>, &Range<u64>)> {
        let whole = self.whole.iter().map(|(object, piece)| (object, &piece.from));
        whole.chain(self.records.values().map(|record| (&record.object, &record.stored)))
    }
}

/// What one content is read from.
pub(super) enum Step<'a> {
    Whole(Arc<EncodedObject>),
    /// A patch, or a pack, which is a patch without bases.
    Records(&'a Encoding, Arc<EncodedObject>),
}

/// Makes recipes from one kind of [`Start`].
pub(super) struct Planner<'a> {
    pub encoded: &'a Encoded,
    pub start: Start,
    /// Empty unless it starts from the cache.
    pub bases: Arc<CachedBases>,
}

impl<'a> Planner<'a> {
    /// What to read for `content`, of those objects that have not proved unusable.
    pub fn step(&self, key: &Key) -> Option<(&'a Content, Step<'a>)> {
        let encoded = self.encoded;
        let content = encoded.list.contents.get(key)?;
        let records = |encoding: Option<&'a Encoding>| Some(Step::Records(encoding?, encoded.usable(encoding?)?));
        let patch = || records(content.patch.as_ref());
        let pack = || records(content.full_pack());
        let whole = || {
            let object = encoded.object(&content.whole.as_ref()?.path, content.size);
            (!object.is_unusable()).then_some(Step::Whole(object))
        };
        let step = match self.start {
            Start::Cache => patch().filter(|_| self.bases.patched.contains(key)),
            Start::Packs => pack().or_else(whole).or_else(patch),
            Start::WholeObjects => whole().or_else(pack).or_else(patch),
        };
        Some((content, step?))
    }

    /// The recipe for `range` of the file. `None` if some of its bytes cannot be had in this way. The tables of the
    /// objects must have been read.
    pub fn recipe(&self, range: Range<u64>) -> Option<Recipe> {
        let mut recipe = Recipe::default();
        let mut wanted = vec![(&self.encoded.content, Piece { from: range, to: 0 }, 0)];
        for _ in 0..MAX_STEPS {
            let Some((key, piece, depth)) = wanted.pop() else { return Some(recipe) };
            if let Some(entry) = self.bases.covering(key, &piece.from) {
                recipe.cached.push((entry.clone(), piece));
                continue;
            }
            let (content, encoding, object) = match self.step(key).filter(|_| depth <= MAX_CHAIN_LENGTH)? {
                (content, Step::Records(encoding, object)) => (content, encoding, object),
                (_, Step::Whole(object)) => {
                    recipe.whole.push((object, piece));
                    continue;
                }
            };
            let table = object.known_table()?;
            for block in blocks_of(&piece.from) {
                let range = block_range(content.size, block);
                let (in_block, in_piece) = overlap(&range, &piece.from)?;
                let stored = table.record(block)?;
                let record = || RecordUse { object: object.clone(), stored, len: length(&range), pieces: Vec::new() };
                let part = Piece { from: in_block.start as u64..in_block.end as u64, to: piece.to + in_piece.start };
                recipe.records.entry((object.label.clone(), block)).or_insert_with(record).pieces.push(part);
            }
            for segment in Segment::within(&table.segments, piece.from.clone()) {
                let from = segment.base_offset..segment.base_offset + segment.len;
                let to = piece.to + (segment.offset - piece.from.start) as usize;
                wanted.push((encoding.bases.get(segment.base)?, Piece { from, to }, depth + 1));
            }
        }
        None
    }
}
