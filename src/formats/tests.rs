use super::*;

/// Parses `file` as the transfer does, giving only the bytes that are asked for.
fn parse(file: &[u8]) -> Result<Header, Error> {
    let mut edges = Edges::new(file.len() as u64);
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
    let head = [&(MAX_HEADER + 1).to_le_bytes()[..], &[b'{'; 248]].concat();
    let Err(Stop::Refused(refusal)) = parse_header(&Edges { head, ..Edges::new(1 << 40) }) else { panic!() };
    assert!(refusal.what.contains("limit"));
}

#[test]
fn a_damaged_file_is_refused_or_describes_ranges_inside_itself() {
    let mut rng = fastrand::Rng::with_seed(1);
    let read = |name| std::fs::read(format!("{}/tests/fixtures/mega/{name}/model.mega", env!("CARGO_MANIFEST_DIR")));
    let mut samples: Vec<_> = ["edge-shapes", "overlay", "tables", "checksums"].map(|name| read(name).unwrap()).into();
    samples.push(safetensors(
        &format!("{{{},{}}}", record("a", "F16", "2,3", "0,12"), record("b", "U8", "", "12,13")),
        13,
    ));
    let mut accepted = 0;
    for sample in &samples {
        assert!(parse(sample).is_ok());
        for _ in 0..5000 {
            let mut file = sample.clone();
            for _ in 0..rng.usize(1..4) {
                let at = rng.usize(..file.len().min(1200));
                let at = if rng.u8(..4) == 0 { file.len() - 1 - at % 100 } else { at };
                file[at] = [0, 1, 0xff, rng.u8(..)][rng.usize(..4)];
            }
            file.truncate(if rng.u8(..8) == 0 { rng.usize(..file.len()) } else { file.len() });
            for stored in parse(&file).iter().flat_map(|header| &header.tensors) {
                assert!(stored.range.end <= file.len() as u64);
                assert!(stored.encoding.is_some() || stored.range.end - stored.range.start == stored.info.size);
                accepted += 1;
            }
        }
    }
    assert!(accepted > 1000);
}
