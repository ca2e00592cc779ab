//! Which bytes of a storage make up a tensor, or a slice of one, and in what order.
//!
//! A [`View`] is an offset and a stride for each dimension, as in NumPy or PyTorch, but counted in bytes. Reading one
//! takes two steps: [`View::spans`] says which ranges of the storage are needed, and [`View::gather`] copies the
//! elements out of them in row-major order.

use std::ops::Range;

use super::TensorInfo;
use crate::Dtype;
use crate::base::ranges::length;

/// A gap that is no larger than a page is cheaper to read than to skip.
pub(crate) const SMALL_GAP: u64 = 4096;

/// A slice of one dimension: the indices from `start` up to `stop`, `step` apart.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Cut {
    /// The first index.
    pub start: u64,
    /// All indices are below this.
    pub stop: u64,
    /// The distance between indices, at least 1.
    pub step: u64,
}

impl From<Range<u64>> for Cut {
    fn from(range: Range<u64>) -> Self {
        Self { start: range.start, stop: range.end, step: 1 }
    }
}

/// One dimension of a view.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Axis {
    /// The number of units along it.
    pub len: u64,
    /// The bytes from one of those to the next.
    pub stride: u64,
}

/// A grid of units in a storage. A unit is an element, or for a packed dtype a block along the last dimension.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct View {
    /// Where the first unit is in the storage, in bytes.
    pub(super) offset: u64,
    /// The dimensions, outermost first.
    pub(super) axes: Vec<Axis>,
    /// The bytes in a unit.
    pub(super) width: u64,
    /// Bits to flip in each unit, for a view that PyTorch has marked as negated or conjugated.
    pub(super) flip: u64,
}

impl View {
    /// The bytes of a storage in `range`, as one dimension.
    pub fn bytes(range: Range<u64>) -> Self {
        Self { offset: range.start, axes: vec![Axis { len: length(&range), stride: 1 }], width: 1, flip: 0 }
    }

    /// The view of a tensor that fills its storage in row-major order. If its rows do not end on whole bytes, it is
    /// viewed as plain bytes.
    pub(super) fn row_major(info: &TensorInfo) -> Self {
        let Some(lens) = shape_in_units(info.dtype, &info.shape) else {
            return Self::bytes(0..info.size);
        };
        let (_, width) = info.dtype.block();
        let mut axes = Vec::with_capacity(lens.len());
        let mut stride = width;
        for &len in lens.iter().rev() {
            axes.push(Axis { len, stride });
            stride *= len.max(1);
        }
        axes.reverse();
        Self { offset: 0, axes, width, flip: 0 }
    }

    fn is_empty(&self) -> bool {
        self.axes.iter().any(|axis| axis.len == 0)
    }

    /// The offset just past its last byte in the storage. `None` if that overflows.
    pub(super) fn end(&self) -> Option<u64> {
        if self.is_empty() {
            return Some(0);
        }
        let mut end = self.offset.checked_add(self.width)?;
        for axis in &self.axes {
            end = end.checked_add((axis.len - 1).checked_mul(axis.stride)?)?;
        }
        Some(end)
    }

    /// Slices this view of the tensor `info`, with one of `cuts` for each of its first dimensions. Returns the slice's
    /// view and shape, or the reason why the tensor cannot be sliced so.
    pub fn cut(mut self, info: &TensorInfo, cuts: &[Cut]) -> Result<(Self, Vec<u64>), String> {
        let mut shape = info.shape.clone();
        let (block_elements, _) = info.dtype.block();
        if cuts.len() > shape.len() {
            return Err(format!("it has {} dimensions, not {}", shape.len(), cuts.len()));
        }
        if shape_in_units(info.dtype, &shape).is_none() && !cuts.is_empty() {
            return Err("its rows do not end on whole bytes".into());
        }
        for (dimension, (&Cut { start, stop, step }, axis)) in cuts.iter().zip(&mut self.axes).enumerate() {
            if start > stop || stop > shape[dimension] || step == 0 {
                return Err(format!("{start}:{stop}:{step} does not fit a dimension of {}", shape[dimension]));
            }
            let unit = if dimension + 1 == shape.len() { block_elements } else { 1 };
            if unit > 1 && (step > 1 || !start.is_multiple_of(unit) || !stop.is_multiple_of(unit)) {
                return Err(format!("{} is packed in blocks of {unit} along the last dimension", info.dtype));
            }
            shape[dimension] = (stop - start).div_ceil(step);
            self.offset = self.offset.saturating_add((start / unit).saturating_mul(axis.stride));
            *axis = Axis { len: shape[dimension] / unit, stride: axis.stride.saturating_mul(step) };
        }
        Ok((self, shape))
    }

    /// The view as a grid of runs. A run is a range of bytes that lie in the storage just as they will in memory.
    /// Returns the length of a run, and the fewest axes that say where the runs are.
    fn runs(&self) -> (u64, Vec<Axis>) {
        let mut axes: Vec<_> = self.axes.iter().copied().filter(|axis| axis.len != 1).collect();
        axes.dedup_by(|inner, outer| {
            let are_one_axis = inner.stride.checked_mul(inner.len) == Some(outer.stride);
            if are_one_axis {
                *outer = Axis { len: outer.len * inner.len, stride: inner.stride };
            }
            are_one_axis
        });
        let units_in_run = axes.pop_if(|axis| axis.stride == self.width).map_or(1, |axis| axis.len);
        (units_in_run * self.width, axes)
    }

    /// Its range of the storage, if a plain copy of that range yields the tensor.
    pub fn contiguous(&self) -> Option<Range<u64>> {
        if self.is_empty() {
            return Some(0..0);
        }
        let (run_len, axes) = self.runs();
        (axes.is_empty() && self.flip == 0).then(|| self.offset..self.offset + run_len)
    }

    /// Ranges of the storage that hold all its bytes. They are in order and do not overlap, and may include small gaps.
    pub fn spans(&self) -> Vec<Range<u64>> {
        if self.is_empty() {
            return Vec::new();
        }
        let (mut span_len, mut axes) = self.runs();
        axes.sort_by_key(|axis| axis.stride);
        // Go from the smallest stride to the largest. `covered` is the distance from the first byte to the last, for
        // the axes so far. Those along which the spans stay separate are kept, outermost first.
        let mut covered = span_len;
        let mut separate_axes = Vec::new();
        for axis in axes {
            // An axis whose steps overlap, or leave no gap worth skipping, makes one span of all that is inside it.
            let allowed_gap = if separate_axes.is_empty() { SMALL_GAP } else { 0 };
            let merges = axis.stride <= covered + allowed_gap;
            covered += (axis.len - 1) * axis.stride;
            if merges {
                span_len = covered;
                separate_axes.clear();
            } else {
                separate_axes.insert(0, axis);
            }
        }
        let mut starts = vec![self.offset];
        for axis in separate_axes {
            starts = starts.iter().flat_map(|start| (0..axis.len).map(move |at| start + at * axis.stride)).collect();
        }
        starts.into_iter().map(|start| start..start + span_len).collect()
    }

    /// Copies the tensor's elements to `out`, which has its size. `storage` is the part of the storage from the offset
    /// `base` on, in which at least the [spans](Self::spans) have been read.
    pub fn gather(&self, storage: &[u8], base: u64, out: &mut [u8]) {
        if !self.is_empty() {
            let (_, axes) = self.runs();
            copy_runs(&axes, &storage[(self.offset - base) as usize..], out);
        }
        if self.flip != 0 {
            let flip = &self.flip.to_le_bytes()[..self.width as usize];
            for (byte, bits) in out.iter_mut().zip(flip.iter().cycle()) {
                *byte ^= bits;
            }
        }
    }
}

/// `shape` with its last dimension counted in blocks of `dtype`. `None` if its rows are not whole blocks.
fn shape_in_units(dtype: Dtype, shape: &[u64]) -> Option<Vec<u64>> {
    let (block_elements, _) = dtype.block();
    if !shape.last().unwrap_or(&1).is_multiple_of(block_elements) {
        return None;
    }
    let mut lens = shape.to_vec();
    if let Some(last) = lens.last_mut() {
        *last /= block_elements;
    }
    Some(lens)
}

/// Copies the runs that `axes` find in `from` to `out`, back to back.
fn copy_runs(axes: &[Axis], from: &[u8], out: &mut [u8]) {
    /// With the length known when compiling, each run is one move instead of a call.
    fn copy_short_runs<const N: usize>(from: &[u8], stride: usize, out: &mut [u8]) {
        for (at, run) in out.as_chunks_mut::<N>().0.iter_mut().enumerate() {
            run.copy_from_slice(&from[at * stride..][..N]);
        }
    }
    let [outer, inner @ ..] = axes else {
        out.copy_from_slice(&from[..out.len()]);
        return;
    };
    let part_len = out.len() / outer.len as usize;
    let stride = outer.stride as usize;
    match (inner, part_len) {
        ([], 1) => copy_short_runs::<1>(from, stride, out),
        ([], 2) => copy_short_runs::<2>(from, stride, out),
        ([], 4) => copy_short_runs::<4>(from, stride, out),
        _ => {
            for (at, part) in out.chunks_exact_mut(part_len).enumerate() {
                copy_runs(inner, &from[at * stride..], part);
            }
        }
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
