//! Benchmarks of the parsers and the planner, on a model with many small tensors: `cargo bench --features bench`.

use criterion::{Criterion, Throughput};
use mega_loader::bench::{ParserInput, Planner};
use mega_loader::{Dtype, TensorInfo};
use serde_json::{Map, json};

const TENSORS: u64 = 10_000;
const TOKENS: u64 = 150_000;
const SHAPE: [u64; 2] = [1024, 256];
/// The bytes of one F16 tensor.
const SIZE: u64 = SHAPE[0] * SHAPE[1] * 2;

/// Each tensor's name and its offset in the payload.
fn tensors() -> impl Iterator<Item = (String, u64)> {
    (0..TENSORS).map(|n| (format!("model.layers.{}.mlp.experts.{}.up_proj.weight", n / 256, n % 256), n * SIZE))
}

fn safetensors() -> ParserInput {
    let record = |(name, at)| (name, json!({"dtype": "F16", "shape": SHAPE, "data_offsets": [at, at + SIZE]}));
    let header = serde_json::to_vec(&Map::from_iter(tensors().map(record))).unwrap();
    ParserInput::new([&(header.len() as u64).to_le_bytes()[..], &header].concat(), TENSORS * SIZE)
}

/// It has a vocabulary in its metadata, as real GGUF models do.
fn gguf() -> ParserInput {
    let u32s = |numbers: &[u32]| Vec::from_iter(numbers.iter().flat_map(|number| number.to_le_bytes()));
    let u64s = |numbers: &[u64]| Vec::from_iter(numbers.iter().flat_map(|number| number.to_le_bytes()));
    let text = |text: &str| [u64s(&[text.len() as u64]), text.into()].concat();
    // GGUF's codes for two types of metadata, and ggml's for a dtype.
    let (array, string, f16) = (9, 8, 1);
    let mut parts = vec![b"GGUF".into(), u32s(&[3]), u64s(&[TENSORS, 1])];
    parts.extend([text("tokenizer.ggml.tokens"), u32s(&[array, string]), u64s(&[TOKENS])]);
    parts.extend((0..TOKENS).map(|token| text(&format!("t{token}"))));
    parts.extend(tensors().flat_map(|(name, at)| [text(&name), u32s(&[2]), u64s(&SHAPE), u32s(&[f16]), u64s(&[at])]));
    let mut header = parts.concat();
    header.resize(header.len().next_multiple_of(32), 0);
    ParserInput::new(header, TENSORS * SIZE)
}

fn parsers(criterion: &mut Criterion) {
    let infos: Vec<_> = tensors().map(|(name, _)| TensorInfo::new(name, Dtype::F16, SHAPE.into()).unwrap()).collect();
    let pytorch = ParserInput::new(include_bytes!("../tests/fixtures/samples/zip.pt").into(), 0);
    let mut group = criterion.benchmark_group("parse");
    for (name, input) in
        [("safetensors", safetensors()), ("mega", ParserInput::mega(&infos)), ("gguf", gguf()), ("pytorch", pytorch)]
    {
        group.throughput(Throughput::Elements(input.parse_header() as u64));
        group.bench_function(name, |bencher| bencher.iter(|| input.parse_header()));
    }
    let shards = tensors().map(|(name, at)| (name, json!(format!("model-{:05}.safetensors", at / SIZE / 100))));
    let index = ParserInput::new(json!({"weight_map": Map::from_iter(shards)}).to_string().into(), 0);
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
