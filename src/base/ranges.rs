//! Arithmetic on ranges of bytes. An empty range overlaps nothing.

use std::ops::Range;

pub(crate) fn length(range: &Range<u64>) -> u64 {
    range.end - range.start
}

/// The bytes that `a` and `b` have in common: first counted from the start of `a`, then from the start of `b`.
pub(crate) fn overlap(a: &Range<u64>, b: &Range<u64>) -> Option<(Range<usize>, Range<usize>)> {
    let start = a.start.max(b.start);
    let end = a.end.min(b.end);
    if start >= end {
        return None;
    }
    let within = |range: &Range<u64>| (start - range.start) as usize..(end - range.start) as usize;
    Some((within(a), within(b)))
}

/// Whether `range` overlaps any of `sorted`, which must be in order and not overlap each other.
pub(crate) fn overlaps_any(sorted: &[Range<u64>], range: &Range<u64>) -> bool {
    let next = sorted.get(sorted.partition_point(|other| other.end <= range.start));
    next.is_some_and(|next| overlap(next, range).is_some())
}

/// Sorts `ranges`, drops the empty ones, and joins those that are at most `gap` bytes apart.
pub(crate) fn merge(mut ranges: Vec<Range<u64>>, gap: u64) -> Vec<Range<u64>> {
    ranges.retain(|range| !range.is_empty());
    ranges.sort_by_key(|range| range.start);
    ranges.dedup_by(|next, last| {
        let is_near = next.start <= last.end.saturating_add(gap);
        if is_near {
            last.end = last.end.max(next.end);
        }
        is_near
    });
    ranges
}

/// Two of `items` whose ranges overlap, if there are any.
pub(crate) fn find_overlapping_pair<T: Copy>(items: impl Iterator<Item = (Range<u64>, T)>) -> Option<[T; 2]> {
    let mut items: Vec<_> = items.filter(|(range, _)| !range.is_empty()).collect();
    items.sort_by_key(|(range, _)| range.start);
    items.array_windows().find(|[a, b]| a.0.end > b.0.start).map(|[a, b]| [a.1, b.1])
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_overlap_is_counted_from_the_start_of_each_range() {
        assert_eq!(overlap(&(10..20), &(15..40)), Some((5..10, 0..5)));
        assert_eq!(overlap(&(10..20), &(20..30)), None);
        assert_eq!(overlap(&(10..20), &(15..15)), None);
    }

    #[test]
    fn merging_joins_ranges_up_to_the_gap() {
        let ranges = vec![30..40, 0..10, 2..5, 21..21, 12..20];
        assert_eq!(merge(ranges.clone(), 0), [0..10, 12..20, 30..40]);
        assert_eq!(merge(ranges.clone(), 2), [0..20, 30..40]);
        assert_eq!(merge(ranges, u64::MAX).first(), Some(&(0..40)));
    }

    #[test]
    fn ranges_that_only_meet_do_not_overlap() {
        let sorted = [0..10, 20..30];
        assert!(overlaps_any(&sorted, &(9..12)));
        assert!(overlaps_any(&sorted, &(10..50)));
        assert!(!overlaps_any(&sorted, &(10..20)));
        assert_eq!(find_overlapping_pair([(10..20, 'a'), (0..10, 'b'), (5..5, 'c')].into_iter()), None);
        assert_eq!(find_overlapping_pair([(10..20, 'a'), (0..11, 'b')].into_iter()), Some(['b', 'a']));
    }
}
