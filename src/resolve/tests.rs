//! Resolving local folders. The weight files are empty, since only their names and their indexes are read.

use std::fs;
use std::sync::Arc;

use serde_json::{Map, Value, json};
use tempfile::TempDir;

use super::{Need, Purpose, Snapshot, Source, open_settled};
use crate::context::Context;
use crate::{ErrorKind, FileChoice, Options, Result, block_on};

const SHARDS: [&str; 2] = ["model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors"];
const INDEX: &str = "model.safetensors.index.json";

struct Fixture {
    folder: TempDir,
    context: Arc<Context>,
    _cache: TempDir,
}

impl Fixture {
    fn new(names: &[&str]) -> Self {
        let cache = TempDir::new().unwrap();
        let options = Options { cache_dir: Some(cache.path().into()), ..Options::default() };
        let context = Arc::new(Context::new(options).unwrap());
        let fixture = Self { folder: TempDir::new().unwrap(), context, _cache: cache };
        for name in names {
            fixture.write(name, "");
        }
        fixture
    }

    fn write(&self, name: &str, text: &str) {
        let path = self.folder.path().join(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, text).unwrap();
    }

    fn with_index(self) -> Self {
        let weight_map: Map<_, _> = SHARDS.iter().map(|shard| (format!("in {shard}"), Value::from(*shard))).collect();
        self.write(INDEX, &json!({"weight_map": weight_map}).to_string());
        self
    }

    fn source(&self) -> Source {
        self.folder.path().into()
    }

    fn open(&self, source: Source, purpose: Purpose) -> Result<Arc<Snapshot>> {
        let context = self.context.clone();
        let open = async move { open_settled(&context, &source, purpose).await };
        Ok(Arc::new(block_on(self.context.call("open", open))?.remove(0)))
    }

    fn failure(&self, purpose: Purpose) -> crate::Error {
        self.open(self.source(), purpose).err().expect("it should fail")
    }

    fn revalidate(&self, snapshot: Arc<Snapshot>) -> Result<()> {
        block_on(self.context.call("revalidate", async move { snapshot.revalidate(false).await }))
    }
}

fn names(snapshot: &Snapshot, need: Need) -> Vec<String> {
    let mut names: Vec<_> = snapshot.files.needed(need).iter().map(|file| file.name.clone()).collect();
    names.sort();
    names
}

#[test]
fn a_load_takes_the_index_and_its_shards_only() {
    let fixture = Fixture::new(&[SHARDS[0], SHARDS[1], "pytorch_model.bin", "config.json"]).with_index();
    let snapshot = fixture.open(fixture.source(), Purpose::Tensors).unwrap();
    assert_eq!(names(&snapshot, Need::Everything), [SHARDS[0], SHARDS[1], INDEX]);
}

#[test]
fn a_missing_shard_is_named() {
    let error = Fixture::new(&[SHARDS[0]]).with_index().failure(Purpose::Tensors);
    assert_eq!(error.kind(), ErrorKind::NotFound);
    assert_eq!(error.missing_files(), [SHARDS[1]]);
}

#[test]
fn a_single_file_wins_only_over_an_index_that_has_lost_its_shards() {
    let fixture = Fixture::new(&["model.safetensors"]).with_index();
    let snapshot = fixture.open(fixture.source(), Purpose::Tensors).unwrap();
    assert_eq!(names(&snapshot, Need::Weights), ["model.safetensors"]);
    fixture.revalidate(snapshot).unwrap();

    let both = Fixture::new(&["model.safetensors", SHARDS[0], SHARDS[1]]).with_index();
    assert_eq!(both.failure(Purpose::Tensors).kind(), ErrorKind::InvalidArgument);
}

#[test]
fn a_variant_chooses_its_own_weights() {
    let fixture = Fixture::new(&["model.safetensors", "model.fp16.safetensors"]);
    let snapshot = fixture.open(fixture.source().variant(" FP16"), Purpose::Tensors).unwrap();
    assert_eq!(names(&snapshot, Need::Weights), ["model.fp16.safetensors"]);
}

#[test]
fn a_folder_takes_unknown_files_and_names_what_it_leaves_out() {
    let taken = ["1_Pooling/config.json", "config.json", "model.safetensors", "odd.dat"];
    let left = ["checkpoint-5/model.safetensors", "pytorch_model.bin"];
    let fixture = Fixture::new(&[&taken[..], &left].concat());
    let snapshot = fixture.open(fixture.source(), Purpose::Folder).unwrap();
    assert_eq!(names(&snapshot, Need::Everything), taken);
    assert_eq!(snapshot.files.left_out, ["checkpoint-5/", "pytorch_model.bin"]);

    let everything = fixture.source().for_files(FileChoice { all: true, ..FileChoice::default() });
    assert_eq!(names(&fixture.open(everything, Purpose::Folder).unwrap(), Need::Everything).len(), 6);
}

#[test]
fn a_foreign_format_is_a_folder_but_cannot_be_loaded() {
    let fixture = Fixture::new(&["config.json", "model.onnx"]);
    let snapshot = fixture.open(fixture.source(), Purpose::Folder).unwrap();
    assert!(snapshot.files.is_plain);
    assert_eq!(names(&snapshot, Need::Everything), ["config.json", "model.onnx"]);
    assert_eq!(fixture.failure(Purpose::Tensors).kind(), ErrorKind::Unsupported);
}

#[test]
fn revalidation_fails_once_a_shard_is_replaced() {
    let fixture = Fixture::new(&SHARDS).with_index();
    let open = || fixture.open(fixture.source(), Purpose::Tensors).unwrap();
    fixture.revalidate(open()).unwrap();
    let snapshot = open();
    fixture.write(SHARDS[1], "another version");
    assert_eq!(fixture.revalidate(snapshot).unwrap_err().kind(), ErrorKind::Changed);
}
