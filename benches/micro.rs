//! The parsers and the planner: `cargo bench --features bench`.

use criterion::{Criterion, Throughput};
use mega_loader::bench::{Head, Planner};
use mega_loader::{Dtype, TensorInfo};
use serde_json::{Map, json};

const TENSORS: u64 = 10_000;
const TOKENS: u64 = 150_000;
const SHAPE: [u64; 2] = [1024, 256];
const SIZE: u64 = SHAPE[0] * SHAPE[1] * 2;

fn names() -> impl Iterator<Item = (String, u64)> {
    (0..TENSORS).map(|n| (format!("model.layers.{}.mlp.experts.{}.up_proj.weight", n / 256, n % 256), n * SIZE))
}

fn safetensors() -> Head {
    let record = |(name, at)| (name, json!({"dtype": "F16", "shape": SHAPE, "data_offsets": [at, at + SIZE]}));
    let header = serde_json::to_vec(&Map::from_iter(names().map(record))).unwrap();
    Head::new([&(header.len() as u64).to_le_bytes()[..], &header].concat(), TENSORS * SIZE)
}

fn gguf() -> Head {
    let words = |words: &[u32]| Vec::from_iter(words.iter().flat_map(|word| word.to_le_bytes()));
    let longs = |longs: &[u64]| Vec::from_iter(longs.iter().flat_map(|long| long.to_le_bytes()));
    let text = |text: &str| [longs(&[text.len() as u64]), text.into()].concat();
    let (array, string, f16) = (9, 8, 1);
    let mut parts = vec![b"GGUF".into(), words(&[3]), longs(&[TENSORS, 1])];
    parts.extend([text("tokenizer.ggml.tokens"), words(&[array, string]), longs(&[TOKENS])]);
    parts.extend((0..TOKENS).map(|token| text(&format!("t{token}"))));
    parts.extend(names().flat_map(|(name, at)| [text(&name), words(&[2]), longs(&SHAPE), words(&[f16]), longs(&[at])]));
    let mut header = parts.concat();
    header.resize(header.len().next_multiple_of(32), 0);
    Head::new(header, TENSORS * SIZE)
}

fn parsers(criterion: &mut Criterion) {
    let infos: Vec<_> = names().map(|(name, _)| TensorInfo::new(name, Dtype::F16, SHAPE.into()).unwrap()).collect();
    let pytorch = Head::new(include_bytes!("../tests/fixtures/samples/zip.pt").into(), 0);
    let mut group = criterion.benchmark_group("parse");
    for (name, head) in
        [("safetensors", safetensors()), ("mega", Head::mega(&infos)), ("gguf", gguf()), ("pytorch", pytorch)]
    {
        group.throughput(Throughput::Elements(head.parse_header() as u64));
        group.bench_function(name, |bencher| bencher.iter(|| head.parse_header()));
    }
    let shards = names().map(|(name, at)| (name, json!(format!("model-{:05}.safetensors", at / SIZE / 100))));
    let index = Head::new(json!({"weight_map": Map::from_iter(shards)}).to_string().into(), 0);
    group.throughput(Throughput::Elements(TENSORS));
    group.bench_function("index", |bencher| bencher.iter(|| index.parse_index()));
}

fn planner(criterion: &mut Criterion) {
    let folder = tempfile::tempdir().unwrap();
    std::fs::File::create(folder.path().join("sparse")).unwrap().set_len(TENSORS * SIZE).unwrap();
    let mut planner = Planner::new(folder.path(), "sparse", TENSORS);
    let mut group = criterion.benchmark_group("plan");
    group.throughput(Throughput::BytesDecimal(TENSORS * SIZE));
    group.bench_function("load", |bencher| bencher.iter(|| drop(planner.load())));
    group.bench_function("prefetch", |bencher| bencher.iter(|| planner.prefetch()));
}

fn main() {
    let mut criterion = Criterion::default().configure_from_args();
    parsers(&mut criterion);
    planner(&mut criterion);
    criterion.final_summary();
}
