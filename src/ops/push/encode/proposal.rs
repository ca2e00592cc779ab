//! Decides whether a file's patch or pack is worth making.

use mega_cache::Key;

use super::base::Base;
use super::matching::Matching;
use super::sample;
use super::weights::Weights;
use crate::Result;
use crate::format::manifest::{Encoding, HiddenKind, Sha};

/// With fewer bytes to save than this, the requests for an encoding would cost more than the bytes.
const WORTH_ENCODING: u64 = 256 << 10;
/// An encoding that leaves more than this share of the bytes is not worth decoding.
pub(super) const MAX_SHARE: f64 = 0.95;

/// How many bytes of encodings were sent for one file.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct EncodedSizes {
    pub patch: u64,
    pub pack: u64,
}

impl EncodedSizes {
    /// Counts `encoding`, which has just been written.
    pub fn add(&mut self, encoding: &Encoding) {
        match HiddenKind::of(&encoding.path) {
            Some(HiddenKind::Pack) => self.pack += encoding.size,
            _ => self.patch += encoding.size,
        }
    }
}

/// Whether an encoding must have every block, because nothing else will give them.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Coverage {
    EveryBlock,
    WherePays,
}

/// A patch or a pack that is worth making.
pub(crate) struct Proposal<'a> {
    pub(super) weights: &'a Weights<'a>,
    pub(super) coverage: Coverage,
    /// `None` for a pack.
    pub(super) against: Option<(&'a Base, Matching)>,
    /// About how many bytes it will have.
    estimate: u64,
}

impl<'a> Weights<'a> {
    /// Its pack, unless a sample shows that it would not shrink.
    pub async fn propose_pack(&'a self, coverage: Coverage) -> Result<Option<Proposal<'a>>> {
        let size = self.file.size();
        if coverage == Coverage::WherePays && size < WORTH_ENCODING {
            return Ok(None);
        }
        let share = sample::pack_share(self).await?;
        let proposal = Proposal { weights: self, coverage, against: None, estimate: (size as f64 * share) as u64 };
        Ok((coverage == Coverage::EveryBlock || share <= MAX_SHARE).then_some(proposal))
    }

    /// Its patch against `base`, unless a sample shows that other means would move no more.
    pub async fn propose_patch(&'a self, base: &'a Base, coverage: Coverage) -> Result<Option<Proposal<'a>>> {
        let matching = base.match_file(self);
        let (size, changed, same) = (self.file.size(), matching.changed_bytes(), matching.same_bytes());
        // A reader finds the chunks that are the same by itself.
        if coverage == Coverage::WherePays && changed < WORTH_ENCODING {
            return Ok(None);
        }
        let shares = sample::patch_shares(self, base, &matching).await?;
        // The XOR of unrelated weights shrinks too, but less than they do alone.
        let pays = shares.is_some_and(|shares| shares.patch <= MAX_SHARE * shares.pack);
        let is_mostly_the_same = coverage == Coverage::EveryBlock && same >= size / 2;
        let estimate = (changed as f64 * shares.map_or(1.0, |shares| shares.patch)) as u64 + (size - changed - same);
        let proposal = Proposal { weights: self, coverage, against: Some((base, matching)), estimate };
        Ok((pays || is_mostly_the_same).then_some(proposal))
    }
}

impl Proposal<'_> {
    /// The content key and the size of each file that it is applied to.
    pub fn bases(&self) -> impl Iterator<Item = (Key, u64)> {
        self.against.iter().flat_map(|(base, matching)| matching.base_numbers().into_iter().map(|it| base.content(it)))
    }

    /// A path to write it to.
    pub fn new_path(&self) -> String {
        if self.against.is_some() { HiddenKind::Patch.new_path() } else { HiddenKind::Pack.new_path() }
    }

    /// What stands for it in a dry run, which does not make it.
    pub fn guess(&self) -> Encoding {
        let no_hash = Sha::of(&[]);
        let bases = self.bases().map(|(key, _)| key).collect();
        Encoding {
            path: self.new_path(),
            size: self.estimate,
            etag: None,
            sha256: no_hash,
            table_offset: 0,
            table_sha256: no_hash,
            bases,
            partial: false,
        }
    }

    /// Whether the tensors have been so reordered that a block draws on many of the base's.
    pub fn is_scattered(&self) -> bool {
        let blocks = mega_cache::block_count(self.weights.file.size());
        self.against.as_ref().is_some_and(|(_, matching)| matching.segments.len() > 4 * blocks + 64)
    }
}
