//! Arithmetic on ranges of bytes.

use std::ops::Range;

pub(crate) fn length(range: &Range<u64>) -> u64 {
    range.end - range.start
}

/// What `a` and `b` have in common, counted from the start of each.
pub(crate) fn overlap(a: &Range<u64>, b: &Range<u64>) -> Option<(Range<usize>, Range<usize>)> {
    let (from, to) = (a.start.max(b.start), a.end.min(b.end));
    let within = |range: &Range<u64>| (from - range.start) as usize..(to - range.start) as usize;
    (from < to).then(|| (within(a), within(b)))
}

/// Whether `range` overlaps any of `sorted`, which are in order and apart.
pub(crate) fn touches(sorted: &[Range<u64>], range: &Range<u64>) -> bool {
    let next = sorted.get(sorted.partition_point(|other| other.end <= range.start));
    next.is_some_and(|next| overlap(next, range).is_some())
}

/// Sorts `ranges`, and joins those that are at most `gap` apart.
pub(crate) fn merge(mut ranges: Vec<Range<u64>>, gap: u64) -> Vec<Range<u64>> {
    ranges.retain(|range| !range.is_empty());
    ranges.sort_by_key(|range| range.start);
    ranges.dedup_by(|next, last| {
        let joins = next.start <= last.end.saturating_add(gap);
        last.end = if joins { last.end.max(next.end) } else { last.end };
        joins
    });
    ranges
}

/// Two of `items` whose ranges overlap, if there are any.
pub(crate) fn clash<T: Copy>(items: impl Iterator<Item = (Range<u64>, T)>) -> Option<[T; 2]> {
    let mut items: Vec<_> = items.filter(|(range, _)| !range.is_empty()).collect();
    items.sort_by_key(|(range, _)| range.start);
    items.array_windows().find(|[a, b]| a.0.end > b.0.start).map(|[a, b]| [a.1, b.1])
}
