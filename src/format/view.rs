//! Which bytes of a storage make up a tensor, or a slice of one, and in what order.

use std::ops::Range;

use crate::base::ranges::length;
use crate::{Dtype, TensorInfo};

/// A gap that is no larger than a page is cheaper to read than to pass over.
pub(crate) const SMALL_GAP: u64 = 4096;

/// The indices from `start` up to `stop`, `step` apart.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Cut {
    /// The first index.
    pub start: u64,
    /// One past the last, at most.
    pub stop: u64,
    /// At least 1.
    pub step: u64,
}

impl From<Range<u64>> for Cut {
    fn from(range: Range<u64>) -> Self {
        Self { start: range.start, stop: range.end, step: 1 }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Axis {
    pub len: u64,
    /// In bytes.
    pub stride: u64,
}

/// A grid of units: elements, or for a packed dtype the blocks along the last dimension.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct View {
    /// Of the first unit, in bytes.
    pub(super) offset: u64,
    /// Outermost first.
    pub(super) axes: Vec<Axis>,
    /// Bytes of a unit.
    pub(super) width: u64,
    /// Bits to flip in each unit, for a view that PyTorch has marked as negated or conjugated.
    pub(super) flip: u64,
}

impl View {
    pub fn bytes(range: Range<u64>) -> Self {
        Self { offset: range.start, axes: vec![Axis { len: length(&range), stride: 1 }], width: 1, flip: 0 }
    }

    /// All of a storage. If rows do not end on whole bytes, it has no grid but the bytes.
    pub(super) fn row_major(info: &TensorInfo) -> Self {
        let (Some(lens), (_, width)) = (units(info.dtype, &info.shape), info.dtype.block()) else {
            return Self::bytes(0..info.size);
        };
        let strides = lens
            .iter()
            .rev()
            .scan(width, |stride, &len| Some(Axis { len, stride: std::mem::replace(stride, *stride * len.max(1)) }));
        let mut axes: Vec<_> = strides.collect();
        axes.reverse();
        Self { offset: 0, axes, width, flip: 0 }
    }

    fn is_empty(&self) -> bool {
        self.axes.iter().any(|axis| axis.len == 0)
    }

    /// One past its last byte in the storage, unless that overflows.
    pub(super) fn end(&self) -> Option<u64> {
        if self.is_empty() {
            return Some(0);
        }
        let reach = |end: u64, axis: &Axis| end.checked_add((axis.len - 1).checked_mul(axis.stride)?);
        self.axes.iter().try_fold(self.offset.checked_add(self.width)?, reach)
    }

    /// The part of this view of `info` that `cuts` choose, with its shape. Dimensions past the cuts are taken whole.
    pub fn cut(mut self, info: &TensorInfo, cuts: &[Cut]) -> Result<(Self, Vec<u64>), String> {
        let (mut shape, (block, _)) = (info.shape.clone(), info.dtype.block());
        if cuts.len() > shape.len() {
            return Err(format!("it has {} dimensions, not {}", shape.len(), cuts.len()));
        }
        if units(info.dtype, &shape).is_none() && !cuts.is_empty() {
            return Err("its rows do not end on whole bytes".into());
        }
        for (number, (&Cut { start, stop, step }, axis)) in cuts.iter().zip(&mut self.axes).enumerate() {
            if start > stop || stop > shape[number] || step == 0 {
                return Err(format!("{start}:{stop}:{step} does not fit a dimension of {}", shape[number]));
            }
            let unit = if number + 1 == shape.len() { block } else { 1 };
            if unit > 1 && (step > 1 || !start.is_multiple_of(unit) || !stop.is_multiple_of(unit)) {
                return Err(format!("{} is packed in blocks of {unit} along the last dimension", info.dtype));
            }
            shape[number] = (stop - start).div_ceil(step);
            self.offset = self.offset.saturating_add((start / unit).saturating_mul(axis.stride));
            *axis = Axis { len: shape[number] / unit, stride: axis.stride.saturating_mul(step) };
        }
        Ok((self, shape))
    }

    /// The length of the runs that lie in the storage as they will in memory, and the fewest axes that place them.
    fn runs(&self) -> (u64, Vec<Axis>) {
        let mut axes: Vec<_> = self.axes.iter().copied().filter(|axis| axis.len != 1).collect();
        axes.dedup_by(|inner, outer| {
            let joins = inner.stride.checked_mul(inner.len) == Some(outer.stride);
            *outer = if joins { Axis { len: outer.len * inner.len, stride: inner.stride } } else { *outer };
            joins
        });
        let run = axes.pop_if(|axis| axis.stride == self.width).map_or(1, |axis| axis.len);
        (run * self.width, axes)
    }

    /// Its range of the storage, if that needs only to be copied.
    pub fn contiguous(&self) -> Option<Range<u64>> {
        if self.is_empty() {
            return Some(0..0);
        }
        let (run, axes) = self.runs();
        (axes.is_empty() && self.flip == 0).then(|| self.offset..self.offset + run)
    }

    /// Ranges of the storage that hold all its bytes, in order and apart.
    pub fn spans(&self) -> Vec<Range<u64>> {
        if self.is_empty() {
            return Vec::new();
        }
        let (mut span, mut axes) = self.runs();
        axes.sort_by_key(|axis| axis.stride);
        // From the inside out. An axis whose steps leave no gap worth passing over joins all that is inside it.
        let (mut reach, mut apart) = (span, Vec::new());
        for axis in axes {
            let joins = axis.stride <= if apart.is_empty() { reach + SMALL_GAP } else { reach };
            reach += (axis.len - 1) * axis.stride;
            (span, apart) = if joins { (reach, Vec::new()) } else { (span, [vec![axis], apart].concat()) };
        }
        let mut starts = vec![self.offset];
        for axis in apart {
            starts = starts.iter().flat_map(|start| (0..axis.len).map(move |at| start + at * axis.stride)).collect();
        }
        starts.into_iter().map(|start| start..start + span).collect()
    }

    /// Fills `out`, which has the tensor's size, from `storage`, which starts at the offset `base` and has the spans.
    pub fn gather(&self, storage: &[u8], base: u64, out: &mut [u8]) {
        if !self.is_empty() {
            copy(&self.runs().1, &storage[(self.offset - base) as usize..], out);
        }
        if self.flip != 0 {
            let flip = &self.flip.to_le_bytes()[..self.width as usize];
            out.iter_mut().zip(flip.iter().cycle()).for_each(|(byte, bits)| *byte ^= bits);
        }
    }
}

/// `shape` in units, if its rows are whole blocks.
fn units(dtype: Dtype, shape: &[u64]) -> Option<Vec<u64>> {
    let (block, mut lens) = (dtype.block().0, shape.to_vec());
    let last = lens.last().copied().unwrap_or(1);
    lens.last_mut().into_iter().for_each(|last| *last /= block);
    last.is_multiple_of(block).then_some(lens)
}

fn copy(axes: &[Axis], from: &[u8], out: &mut [u8]) {
    /// With the width known, each element is one move.
    fn elements<const N: usize>(from: &[u8], stride: usize, out: &mut [u8]) {
        for (at, element) in out.as_chunks_mut::<N>().0.iter_mut().enumerate() {
            element.copy_from_slice(&from[at * stride..][..N]);
        }
    }
    let [outer, inner @ ..] = axes else { return out.copy_from_slice(&from[..out.len()]) };
    let (part, stride) = (out.len() / outer.len as usize, outer.stride as usize);
    match (inner, part) {
        ([], 1) => elements::<1>(from, stride, out),
        ([], 2) => elements::<2>(from, stride, out),
        ([], 4) => elements::<4>(from, stride, out),
        _ => out.chunks_exact_mut(part).enumerate().for_each(|(at, out)| copy(inner, &from[at * stride..], out)),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_cut_of_any_view_gathers_its_elements_from_its_spans_alone() {
        let mut rng = fastrand::Rng::with_seed(3);
        for _ in 0..3000 {
            let stride = |rng: &mut fastrand::Rng| 2 * [0, 1, 1, 3, 4, 12, 2500, 7000, 30_000][rng.usize(..9)];
            let axes: Vec<_> =
                (0..rng.usize(..5)).map(|_| Axis { len: rng.u64(1..5), stride: stride(&mut rng) }).collect();
            let info = TensorInfo::new("t", Dtype::I16, axes.iter().map(|axis| axis.len).collect()).unwrap();
            let whole = View { offset: 2 * rng.u64(..9), axes, width: 2, flip: 0 };
            let cut = |len: &u64| Cut { start: rng.u64(..=len / 2), stop: *len, step: rng.u64(1..3) };
            let cuts: Vec<_> = info.shape.iter().map(cut).collect();

            let mut offsets = vec![whole.offset];
            for (cut, axis) in cuts.iter().zip(&whole.axes) {
                let steps = || (cut.start..cut.stop).step_by(cut.step as usize).map(|at| at * axis.stride);
                offsets = offsets.iter().flat_map(|base| steps().map(move |step| base + step)).collect();
            }
            let byte = |offset: u64| (offset % 251) as u8 + 1;
            let expected: Vec<_> = offsets.iter().flat_map(|offset| [byte(*offset), byte(offset + 1)]).collect();

            let (view, shape) = whole.cut(&info, &cuts).unwrap();
            let (spans, mut out) = (view.spans(), vec![0; 2 * shape.iter().product::<u64>() as usize]);
            let mut storage = vec![0; view.end().unwrap() as usize];
            spans.iter().cloned().flatten().for_each(|offset| storage[offset as usize] = byte(offset));
            view.gather(&storage, 0, &mut out);
            assert_eq!(out, expected, "{view:?}");
            assert!(spans.array_windows().all(|[a, b]| a.end <= b.start), "{view:?}");
            assert!(view.contiguous().is_none_or(|range| storage[range.start as usize..range.end as usize] == out));
        }
    }
}
