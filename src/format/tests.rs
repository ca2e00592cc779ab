use super::*;

/// Parses `file` as the transfer does, giving only the bytes that are asked for.
pub(super) fn parse(file: &[u8]) -> Result<Header, Error> {
    let mut edges = HeaderBytes::new(file.len() as u64);
    loop {
        match parse_header(&edges) {
            Ok(header) => return Ok(header),
            Err(Stop::Refused(refusal)) => return Err(refusal.about("f")),
            Err(Stop::NeedHead(len)) => {
                assert!(len as usize > edges.head.len());
                edges.head = file[..len as usize].into();
            }
            Err(Stop::NeedTail(len)) => {
                assert!(len as usize > edges.tail.len());
                edges.tail = file[file.len() - len as usize..].into();
            }
            Err(Stop::NeedPieces(ranges)) => {
                assert!(
                    !ranges.is_empty() && ranges.iter().all(|range| !range.is_empty() && edges.get(range).is_none())
                );
                for range in ranges {
                    edges.add_piece(range.start, file[range.start as usize..range.end as usize].into());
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
