//! Tells how well a file would encode, from a few small samples that are spread over it.

use mega_cache::{BLOCK_SIZE, block_range, blocks_of};

use super::base::Base;
use super::matching::Matching;
use super::weights::{Weights, width_at};
use crate::Result;
use crate::base::runtime::all;
use crate::format::encoding::{Encoder, Segment, xor};
use crate::ops::push::reading::peek;

const SAMPLES: u64 = 8;
const SAMPLE_SIZE: u64 = 64 << 10;

/// The sizes of the encoded samples, as shares of their own.
#[derive(Clone, Copy)]
pub(super) struct Shares {
    pub patch: f64,
    pub pack: f64,
}

/// Up to [`SAMPLES`] short parts of `segments`, at even steps through their bytes.
fn spread(segments: &[Segment]) -> Vec<Segment> {
    let total: u64 = segments.iter().map(|segment| segment.len).sum();
    let step = total.div_ceil(SAMPLES).max(SAMPLE_SIZE);
    let mut samples = Vec::new();
    // The first is not at the very start, where a file has its header.
    let mut next = (step.min(total) - SAMPLE_SIZE.min(total)) / 2;
    for segment in segments {
        while next < segment.len {
            let start = segment.offset + next;
            samples.extend(Segment::within(std::slice::from_ref(segment), start..start + SAMPLE_SIZE));
            next += step;
        }
        next -= segment.len;
    }
    samples
}

/// Cuts `segment` where the blocks of its base end, since the cache may have only some of those.
fn by_base_block(segment: &Segment) -> impl Iterator<Item = Segment> {
    let in_base = segment.base_offset..segment.base_offset + segment.len;
    blocks_of(&in_base).map(move |block| {
        let base_offset = in_base.start.max(block as u64 * BLOCK_SIZE);
        let len = block_range(in_base.end, block).end - base_offset;
        Segment { offset: segment.offset + (base_offset - in_base.start), len, base: segment.base, base_offset }
    })
}

fn encoded_len(weights: &Weights<'_>, sample: &Segment, bytes: &[u8]) -> f64 {
    Encoder::new().record(bytes, |offset| width_at(&weights.widths, sample.offset + offset as u64)).len() as f64
}

/// The share of its size that the pack of `weights` would have.
pub(super) async fn pack_share(weights: &Weights<'_>) -> Result<f64> {
    let samples = spread(&[Segment { offset: 0, len: weights.file.size(), base: 0, base_offset: 0 }]);
    let encode = async |sample: &Segment| Ok(encoded_len(weights, sample, &peek(weights.file, sample.range()).await?));
    let lengths = all(samples.iter().map(encode).collect(), SAMPLES as usize).await?;
    Ok(lengths.iter().sum::<f64>() / samples.iter().map(|sample| sample.len as f64).sum::<f64>())
}

/// How the changed ranges of `weights` would encode, with `base` and without. `None` if there are none that can be
/// compared.
pub(super) async fn patch_shares(weights: &Weights<'_>, base: &Base, matching: &Matching) -> Result<Option<Shares>> {
    let comparable: Vec<_> =
        matching.changed.iter().flat_map(by_base_block).filter(|segment| base.has(segment)).collect();
    let samples = spread(&comparable);
    let encode = async |sample: &Segment| {
        let Some(old) = base.peek(sample).await? else { return Ok([0.0; 3]) };
        let mut bytes = peek(weights.file, sample.range()).await?;
        let alone = encoded_len(weights, sample, &bytes);
        xor(&mut bytes, &old);
        Ok([sample.len as f64, alone, encoded_len(weights, sample, &bytes)])
    };
    let lengths = all(samples.iter().map(encode).collect(), SAMPLES as usize).await?;
    let [plain, pack, patch] = [0, 1, 2].map(|column| lengths.iter().map(|row| row[column]).sum::<f64>());
    Ok((plain > 0.0).then(|| Shares { patch: patch / plain, pack: (pack / plain).min(1.0) }))
}
