//! Planning and scanning, on headers that are made up in memory.

use std::ops::Range;
use std::sync::Arc;

use super::checksums::{ChecksumScan, SCAN_WINDOW};
use super::loaded::Route;
use super::log::ReadLog;
use super::plan::{ReadPlan, into_batches};
use super::request::{TensorRequest, wants_whole_shard};
use crate::file::Verdict;
use crate::format::{Checksum, Codec, Extent, Header, TensorLayout, View};
use crate::model::TensorId;
use crate::{Backend, CheckedBy, Cut, Dtype, TensorInfo};

/// A header with a tensor of `U8` for each shape and list of extents.
fn header(tensors: Vec<(Vec<u64>, Vec<Extent>)>) -> Arc<Header> {
    let mut header = Header::default();
    for (number, (shape, extents)) in tensors.into_iter().enumerate() {
        let first = header.extents.len();
        header.extents.extend(extents);
        let info = TensorInfo::new(format!("t{number}"), Dtype::U8, shape).unwrap();
        header.tensors.push(TensorLayout { info, extents: first..header.extents.len(), view: None });
    }
    Arc::new(header)
}

fn plain(offset: u64, size: u64) -> (Vec<u64>, Vec<Extent>) {
    (vec![size], vec![Extent::plain(offset, size)])
}

/// A tensor of 3,000 bytes in three compressed chunks of 10 bytes each.
fn chunked(offset: u64) -> (Vec<u64>, Vec<Extent>) {
    let chunk = |number: u64| Extent {
        at: number * 1000,
        size: 1000,
        codec: Codec::Zstd,
        ..Extent::plain(offset + number * 10, 10)
    };
    (vec![3000], (0..3).map(chunk).collect())
}

fn request(header: &Arc<Header>, tensor: usize) -> TensorRequest {
    let layout = &header.tensors[tensor];
    let id = TensorId { shard: 0, tensor };
    TensorRequest { id, header: header.clone(), info: layout.info.clone(), view: layout.view() }
}

fn cut(range: Range<u64>) -> Cut {
    Cut { start: range.start, stop: range.end, step: 1 }
}

fn plan(requests: &[TensorRequest]) -> ReadPlan {
    ReadPlan::new(requests, &Vec::from_iter(0..requests.len()))
}

#[test]
fn plain_tensors_are_copied_from_their_offsets() {
    let header = header(vec![plain(100, 50), plain(150, 0), plain(150, 7)]);
    let plan = plan(&[request(&header, 2), request(&header, 0), request(&header, 1)]);
    assert_eq!(Vec::from_iter(plan.copies), [(0, 150), (1, 100), (2, 0)]);
    assert!(plan.assemblies.is_empty());
}

#[test]
fn rows_are_copied_and_columns_are_assembled() {
    let header = header(vec![(vec![4, 10_000], vec![Extent::plain(64, 40_000)])]);
    let rows = plan(&[request(&header, 0).slice(&[cut(1..3)]).unwrap()]);
    assert_eq!(Vec::from_iter(rows.copies), [(0, 10_064)]);

    let columns = plan(&[request(&header, 0).slice(&[cut(0..2), cut(5..8)]).unwrap()]);
    assert!(columns.copies.is_empty());
    assert_eq!(columns.assemblies[0].spans, [5..8, 10_005..10_008]);
    assert_eq!(columns.assemblies[0].held, 5..10_008);
}

#[test]
fn tensors_that_share_bytes_are_assembled_from_one_read() {
    let header = header(vec![plain(0, 100)]);
    let part = |range| TensorRequest { view: View::bytes(range), ..request(&header, 0) };
    assert_eq!(plan(&[part(0..50), part(50..100)]).copies.len(), 2);

    let shared = plan(&[part(0..60), part(50..100)]);
    assert_eq!(shared.assemblies.len(), 1);
    assert_eq!(shared.assemblies[0].positions, [0, 1]);
    assert_eq!(shared.assemblies[0].spans, [0..100; 1]);
}

#[test]
fn a_slice_decodes_only_the_chunks_that_it_touches() {
    let header = header(vec![chunked(0)]);
    let plan = plan(&[request(&header, 0).slice(&[cut(1500..2001)]).unwrap()]);
    let assembly = &plan.assemblies[0];
    assert_eq!(assembly.encoded, [1, 2]);
    assert_eq!(assembly.held, 1000..3000);
    assert_eq!(assembly.cost, 2000 + 20);
}

#[test]
fn batches_keep_to_their_limit_unless_one_assembly_is_larger() {
    let header = header((0..5).map(|number| chunked(number * 30)).collect());
    let requests: Vec<_> = (0..5).map(|tensor| request(&header, tensor)).collect();
    let lengths = |limit| Vec::from_iter(into_batches(plan(&requests).assemblies, limit).iter().map(Vec::len));
    assert_eq!(lengths(2 * 3030), [2, 2, 1]);
    assert_eq!(lengths(2 * 3030 - 1), [1; 5]);
    assert_eq!(lengths(1), [1; 5]);
}

#[test]
fn pieces_cover_a_tensor_once_and_still_count_as_the_whole_shard() {
    let header = header(vec![plain(8, 250)]);
    let pieces = request(&header, 0).into_pieces(100);
    let ranges: Vec<_> = pieces.iter().map(|piece| piece.range_in_file().unwrap()).collect();
    assert_eq!(ranges, [8..108, 108..208, 208..258]);
    assert!(wants_whole_shard(&pieces, &[0, 1, 2]));
    assert!(!wants_whole_shard(&pieces, &[0, 1]));
}

#[test]
fn a_scan_reads_only_what_has_checksums_in_bounded_windows() {
    let summed = |offset, size| Extent { checksum: Some(Checksum::Crc32(0)), ..Extent::plain(offset, size) };
    let far = 10 * SCAN_WINDOW;
    let header = header(vec![
        (vec![SCAN_WINDOW], vec![summed(10, SCAN_WINDOW)]),
        plain(2 * SCAN_WINDOW, SCAN_WINDOW),
        (vec![5], vec![summed(far, 5)]),
    ]);
    assert_eq!(ChecksumScan::new(header).windows(), [10..SCAN_WINDOW, SCAN_WINDOW..SCAN_WINDOW + 10, far..far + 5]);
}

#[test]
fn one_unchecked_read_makes_a_loader_unverified_for_good() {
    let log = ReadLog::default();
    let add = |checked_by| {
        log.add(&Route { checked_by, ..Route::new("a", Backend::NoGds, "") }, Verdict::Final(checked_by));
        log.summary(false, None).unwrap().1["verified"] == true
    };
    assert_eq!(log.summary(false, None).unwrap().1["verified"], false);
    assert!(add(CheckedBy::Store));
    assert!(!add(CheckedBy::None));
    assert!(!add(CheckedBy::Store));
}

#[test]
fn a_summary_is_made_again_only_when_it_has_changed() {
    let log = ReadLog::default();
    let (revision, _) = log.summary(false, None).unwrap();
    assert!(log.summary(false, Some(revision)).is_none());
    assert_eq!(log.summary(true, Some(revision)).unwrap().1["stale"], true);
}
