//! Tests of the parsers together, through [`parse_header`].

mod fuzz;

use super::limits::MAX_HEADER;
use super::*;
use crate::Error;

/// Parses `file` as the transfer does, giving only the bytes that are asked for.
fn parse(file: &[u8]) -> Result<Header, Error> {
    let mut read = HeaderBytes::new(file.len() as u64);
    loop {
        match parse_header(&read) {
            Ok(header) => return Ok(header),
            Err(Stop::Refused(refusal)) => return Err(refusal.about("f")),
            Err(Stop::NeedHead(len)) => {
                assert!(len as usize > read.head.len());
                read.head = file[..len as usize].into();
            }
            Err(Stop::NeedTail(len)) => {
                assert!(len as usize > read.tail.len());
                read.tail = file[file.len() - len as usize..].into();
            }
            Err(Stop::NeedPieces(ranges)) => {
                assert!(
                    !ranges.is_empty() && ranges.iter().all(|range| !range.is_empty() && read.get(range).is_none())
                );
                for range in ranges {
                    read.add_piece(range.start, file[range.start as usize..range.end as usize].into());
                }
            }
        }
    }
}

fn safetensors(header: &str, data: usize) -> Vec<u8> {
    [&(header.len() as u64).to_le_bytes(), header.as_bytes(), &vec![0; data]].concat()
}

fn record(name: &str, dtype: &str, shape: &str, offsets: &str) -> String {
    format!(r#""{name}":{{"dtype":"{dtype}","shape":[{shape}],"data_offsets":[{offsets}]}}"#)
}

#[test]
fn a_safetensors_header_must_account_for_every_byte_once() {
    let first = record("a", "U8", "4", "0,4");
    for (second, words) in [
        (record("a", "U8", "4", "4,8"), "appears twice"),
        (record("b", "U8", "4", "2,6"), "does not start where"),
        (record("b", "U8", "3", "5,8"), "does not start where"),
        (record("b", "F32", "4", "4,8"), "do not fit"),
        (record("b", "U8", "4", "4,0"), "do not fit"),
        (record("b", "U8", "-4", "4,8"), "in its header"),
        (record("b", "Q9", "4", "4,8"), "tensor `b` the unknown dtype `Q9`"),
        (record("b", "U8", "4294967296,4294967296", "4,8"), "impossible shape"),
        (record("b", "U8", &["1"; 33].join(","), "4,5"), "limit of 32"),
        (record("b", "U8", "5", "4,9"), "truncated"),
    ] {
        let error = parse(&safetensors(&format!("{{{first},{second}}}"), 8)).unwrap_err();
        assert!(error.to_string().contains(words), "{second}: {error}");
    }
}

#[test]
fn a_huge_header_is_refused_before_it_is_read() {
    let head = [&(MAX_HEADER + 1).to_le_bytes()[..], &[b'{'; 1000]].concat();
    let Err(Stop::Refused(refusal)) = parse_header(&HeaderBytes { head, ..HeaderBytes::new(1 << 40) }) else {
        panic!()
    };
    assert!(refusal.what.contains("limit"));
}

#[test]
fn a_pointer_and_a_web_page_are_told_from_other_invalid_files() {
    let pointer = parse(b"version https://git-lfs.github.com/spec/v1\n").unwrap_err();
    assert!(pointer.is_placeholder() && pointer.is_lfs_pointer());
    let page = parse(b"<!DOCTYPE html><html><body>Sign in</body></html>").unwrap_err();
    assert!(page.is_placeholder() && !page.is_lfs_pointer());
    let other = parse(b"neither weights nor a placeholder").unwrap_err();
    assert!(!other.is_placeholder() && other.kind() == page.kind());
}
