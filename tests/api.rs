//! The Rust API, on local files. The Python tests drive the same code against servers.

use std::path::{Path, PathBuf};

use mega_loader::{Backend, ErrorKind, Loader, Options, ReadOptions, Tensor, block_on};
use serde_json::{Value, json};
use sha2::{Digest, Sha256};

const SHARDED: &str = "sharded/model.mega.index.json";

fn fixture(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures/mega").join(name)
}

fn loader() -> Loader {
    let mut options = Options::default();
    options.cache_dir = Some(env!("CARGO_TARGET_TMPDIR").into());
    Loader::new(options).unwrap()
}

fn assert_all_of(artifact: &str, tensors: &[Tensor]) {
    let describe = |tensor: &Tensor| {
        let (info, sha256) = (tensor.info(), hex::encode(Sha256::digest(tensor.bytes().unwrap())));
        (info.name.clone(), json!({"dtype": info.dtype.name(), "shape": info.shape, "sha256": sha256}))
    };
    let expected: Value = serde_json::from_slice(&std::fs::read(fixture("expected.json")).unwrap()).unwrap();
    assert_eq!(Value::Object(tensors.iter().map(describe).collect()), expected[artifact]);
}

#[test]
fn copies_and_views_outlive_their_loader() {
    for (borrow, backend) in [(false, Backend::NoGds), (true, Backend::Mmap)] {
        let mut options = ReadOptions::default();
        options.borrow = borrow;
        let loaded = block_on(loader().load(fixture(SHARDED), options)).unwrap();
        assert_eq!((loaded.backend, loaded.routes.len()), (backend, 3));
        assert_all_of(SHARDED, &loaded.tensors);
    }
}

#[tokio::test]
async fn a_stream_runs_on_the_callers_executor_in_the_callers_order() {
    let model = tokio::spawn(async { loader().open(fixture("sharded")).await }).await.unwrap().unwrap();
    let mut names: Vec<_> = model.tensors().map(|info| info.name.clone()).collect();
    names.reverse();
    let (mut stream, mut tensors) = (model.stream(&names, ReadOptions::default()).unwrap(), Vec::new());
    while let Some(tensor) = stream.next().await {
        tensors.push(tensor.unwrap());
    }
    assert!(tensors.iter().map(|tensor| &tensor.info().name).eq(&names));
    assert_all_of(SHARDED, &tensors);
}

#[test]
fn each_verify_reads_the_files() {
    let loader = loader();
    let model = block_on(loader.open(fixture("signed/model.mega"))).unwrap();
    let read = [(); 3].map(|()| block_on(model.verify()).map(|()| loader.stats().disk_reads.bytes).unwrap());
    assert!(read[1] > read[0] && read[2] - read[1] == read[1] - read[0], "{read:?}");
}

#[test]
#[allow(unsafe_code)]
fn a_file_that_could_change_is_viewed_only_on_a_promise() {
    let folder = tempfile::tempdir().unwrap();
    let header = br#"{"t":{"dtype":"U8","shape":[3],"data_offsets":[0,3]}}"#;
    let path = folder.path().join("model.safetensors");
    std::fs::write(&path, [&(header.len() as u64).to_le_bytes()[..], header, &[1, 2, 3]].concat()).unwrap();
    let map = |cache_local| {
        let mut options = Options::default();
        options.cache_dir = Some(folder.path().join("cache"));
        options.cache_local = cache_local;
        block_on(block_on(Loader::new(options).unwrap().open(&path)).unwrap().map()).unwrap()
    };

    let cached = map(true);
    assert_eq!(cached.host(cached.locate("t").unwrap()).unwrap(), [1, 2, 3]);

    let mut in_place = map(false);
    let location = in_place.locate("t").unwrap().clone();
    assert_eq!(in_place.host(&location).unwrap_err().kind(), ErrorKind::InvalidArgument);
    // SAFETY: nothing else knows of the file.
    unsafe { in_place.assume_unchanging() };
    assert_eq!(in_place.host(&location).unwrap(), [1, 2, 3]);
}

#[test]
fn unknown_and_repeated_names_are_refused() {
    let model = block_on(loader().open(fixture("single"))).unwrap();
    let name = &*model.tensors().next().unwrap().name;
    let kind = |names: &[&str]| block_on(model.read(names, ReadOptions::default())).unwrap_err().kind();
    assert_eq!(kind(&[name, "absent"]), ErrorKind::NotFound);
    assert_eq!(kind(&[name, name]), ErrorKind::InvalidArgument);
}
