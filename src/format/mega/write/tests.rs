use serde_json::json;

use super::*;
use crate::format::{Extent, Header, HeaderBytes, parse_header};
use crate::{Dtype, ErrorKind, TensorInfo};

fn parse(file: &[u8]) -> Header {
    parse_header(&HeaderBytes::whole(file.into())).unwrap()
}

/// A file with one tensor of 100 bytes, and `metadata`.
fn weight_file(metadata: serde_json::Value) -> Vec<u8> {
    let info = TensorInfo::new("w", Dtype::U8, vec![100]).unwrap();
    let mut file = header(&[(&info, &[Extent::plain(0, 100)])], metadata.as_object().unwrap(), 32).unwrap();
    file.extend([7; 100]);
    file
}

fn layout_of(file: &[u8]) -> MegaLayout {
    MegaLayout::parse(&HeaderBytes::whole(file.into())).unwrap()
}

fn apply(file: &mut Vec<u8>, write: &FileWrite) {
    let start = write.offset as usize;
    let end = start + write.data.len();
    file.resize(file.len().max(end), 0);
    file[start..end].copy_from_slice(&write.data);
}

fn text(key: &str, value: &str) -> MetadataEntry {
    MetadataEntry::new(key, TypedValues::Text(vec![value.into()]))
}

fn kv_entry(data: &[u8]) -> KvEntry<'_> {
    KvEntry {
        name: "k",
        data,
        dtype: Dtype::F16,
        shape: &[1, 3],
        layer: 4,
        role: 1,
        sequence: 1 << 40,
        token_start: 9,
        token_count: 3,
        flags: 0,
        codec: 0,
        shuffle_width: 0,
        checksum_kind: 1,
        expected_checksum: None,
    }
}

#[test]
fn metadata_reads_back_and_what_has_no_type_becomes_text() {
    let typed = json!({"n": 1u64 << 40, "minus": [1, -2], "x": 0.5, "flag": true, "none": [], "grid": [[1], ["a"]]});
    let metadata = parse(&weight_file(typed.clone())).metadata;
    for (key, value) in typed.as_object().unwrap() {
        assert_eq!(metadata[key], *value);
    }
    let metadata = parse(&weight_file(json!({"mixed": [1, "a"], "object": {"a": null}}))).metadata;
    assert_eq!(metadata["mixed"], json!(["1", "a"]));
    assert_eq!(metadata["object"], r#"{"a":null}"#);
}

#[test]
fn an_append_shows_only_with_its_last_write_and_keeps_the_payload() {
    let mut file = weight_file(json!({"note": "old"}));
    let payload = layout_of(&file).payload();
    assert_eq!(file[payload.start as usize..], [7; 100]);
    for note in ["first", "second"] {
        let before = parse(&file).metadata;
        let [extend, overlay, trailer] =
            layout_of(&file).plan_append(&[text("note", note), text(note, "")], 1).unwrap();
        for write in [extend, overlay] {
            apply(&mut file, &write);
            assert_eq!(parse(&file).metadata, before);
        }
        apply(&mut file, &trailer);
        assert_eq!(parse(&file).metadata["note"], note);
        assert_eq!(layout_of(&file).payload(), payload);
    }
    assert!(parse(&file).metadata.contains_key("first"));
}

#[test]
fn the_write_that_extends_a_file_lies_within_one_sector() {
    let layout = layout_of(&weight_file(json!({})));
    for length in 0..600 {
        let [extend, ..] = layout.plan_append(&[text("note", &"x".repeat(length))], 1).unwrap();
        assert_eq!(extend.offset / 512, (extend.offset + extend.data.len() as u64 - 1) / 512);
    }
}

#[test]
fn a_footer_cannot_change_the_layout() {
    let layout = layout_of(&weight_file(json!({})));
    let error = layout.plan_append(&[text("mega.chunk_directory.format", "v2")], 1).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::InvalidArgument);
}

#[test]
fn a_sidecar_reads_back() {
    let data = [1, 2, 3, 4, 5, 6];
    let encoded = encode_kv_cache("c", &[kv_entry(&data)], &[text("megakv.format", "v9")], 32).unwrap();
    assert_eq!(encoded.paddings, [26]);
    let header = parse(&[&encoded.header[..], &data, &[0; 26]].concat());
    assert_eq!(header.tensors[0].info.shape, [1, 3]);
    assert_eq!(header.extents[0].range.start, encoded.header.len() as u64);
    assert!(header.extents[0].checksum.unwrap().matches(&data));
    assert_eq!(header.metadata["megakv.format"], "v9");
    let place = json!({"layer": 4, "role": 1, "sequence": 1u64 << 40, "token_start": 9, "token_count": 3});
    assert_eq!(header.metadata["mega.kv.entries"]["k"], place);
}

#[test]
fn a_sidecar_that_could_not_be_read_is_refused() {
    let good = kv_entry(&[0; 6]);
    for bad in [
        kv_entry(&[0; 5]),
        KvEntry { codec: 9, ..good.clone() },
        KvEntry { checksum_kind: 3, ..good.clone() },
        KvEntry { expected_checksum: Some(&[1]), ..good.clone() },
        KvEntry { shape: &[1 << 40, 1 << 40], ..good.clone() },
    ] {
        assert_eq!(encode_kv_cache("c", &[bad], &[], 32).unwrap_err().kind(), ErrorKind::InvalidArgument);
    }
}
