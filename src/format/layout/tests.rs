use super::numbering::gguf_parts;
use super::{base_name, choose, single_beside};

/// The names that are chosen among `names`, or the kind of the error. `names` may end in `--` and a variant.
fn chosen(names: &str) -> String {
    let (names, variant) = names.split_once(" -- ").map_or((names, None), |(names, variant)| (names, Some(variant)));
    match choose("f", &names.split_whitespace().collect::<Vec<_>>(), variant) {
        Ok(choice) => choice.into_names().join(" "),
        Err(error) => error.kind().to_string(),
    }
}

fn check(cases: &[(&str, &str)]) {
    cases.iter().for_each(|(names, expected)| assert_eq!(chosen(names), *expected, "{names}"));
}

#[test]
fn one_set_is_chosen_in_the_documented_order() {
    check(&[
        ("m.mega.index.json model.safetensors.index.json", "m.mega.index.json"),
        ("model.safetensors model.safetensors.index.json", "model.safetensors.index.json"),
        ("consolidated.safetensors.index.json m.safetensors.index.json", "m.safetensors.index.json"),
        ("model.mega model.safetensors model.gguf", "model.safetensors"),
        ("consolidated.safetensors", "consolidated.safetensors"),
        ("consolidated.safetensors m-1-of-1.safetensors", "m-1-of-1.safetensors"),
        ("adapter_model.safetensors model.safetensors", "model.safetensors"),
        ("b.safetensors a.SAFETENSORS ._a.safetensors", "a.SAFETENSORS b.safetensors"),
        ("m.1.safetensors m.2.safetensors", "m.1.safetensors m.2.safetensors"),
        ("model.mega model.gguf", "model.mega"),
        ("m.gguf mmproj-m.gguf pytorch_model.bin", "m.gguf"),
        ("pytorch_model.bin pytorch_model.bin.index.json", "pytorch_model.bin.index.json"),
        ("pytorch_model.bin optimizer.safetensors bf16/", "pytorch_model.bin"),
        ("model.fp16.safetensors head.safetensors", "head.safetensors model.fp16.safetensors"),
        ("adapter_model.safetensors value_head.safetensors pytorch_model.bin", "pytorch_model.bin"),
        ("last.ckpt", "last.ckpt"),
        ("ema.pt pytorch_model.bin", "pytorch_model.bin"),
        ("net.pth optimizer.pt training_args.bin rng_state_0.pth original/", "net.pth"),
    ]);
}

#[test]
fn copies_of_weights_have_one_base_name() {
    let usual = "model.safetensors model-00001-of-00002.safetensors model.safetensors.index.fp16.json tf_model.h5 \
                 pytorch_model.fp16-1-of-2.bin consolidated.00.pth model_qint8_avx512.onnx model.onnx_data \
                 openvino_model.xml flax_model.msgpack ggml-model-Q4_0.gguf model.non_ema.bin";
    usual.split_whitespace().for_each(|name| assert_eq!(base_name(name), "model", "{name}"));
    assert_eq!(base_name("Qwen3-8B-UD-Q4_K_XL.gguf"), base_name("qwen3-8b.BF16-00001-of-00002.gguf"));
    let others = "mtp.safetensors model.mtp.safetensors model_head.pt adapter_model.bin model-rank-0.safetensors f5.pt";
    others.split_whitespace().for_each(|name| assert!(!["model", ""].contains(&&*base_name(name)), "{name}"));
}

#[test]
fn a_variant_is_found_however_it_is_spelled() {
    let sharded = "model.safetensors model.fp16-1-of-1.safetensors model.safetensors.index.fp16.json";
    check(&[
        (sharded, "model.safetensors"),
        (&format!("{sharded} -- fp16"), "model.safetensors.index.fp16.json"),
        ("unet.fp16.safetensors unet.safetensors", "unet.safetensors"),
        ("unet.fp16.safetensors", "unet.fp16.safetensors"),
        ("m-1-of-1.fp16.safetensors m-1-of-1.safetensors -- fp16", "m-1-of-1.fp16.safetensors"),
        ("model.safetensors pytorch_model.fp16.bin -- fp16", "pytorch_model.fp16.bin"),
        ("model.safetensors m-Q4_K.gguf m-Q4_K_M.gguf m-IQ4_K.gguf -- q4_k", "m-Q4_K.gguf"),
        ("m.BF16.gguf m.F16.gguf mmproj-F16.gguf -- f16", "m.F16.gguf"),
        ("m-Q2_K.gguf Q8_0/ docs/ -- q8_0", "Q8_0/"),
    ]);
}

#[test]
fn the_absent_parts_of_a_numbered_set_are_named() {
    check(&[
        ("m-02-of-03.mega", "m-01-of-03.mega m-02-of-03.mega m-03-of-03.mega"),
        ("m-0-of-2.mega", "m-0-of-2.mega m-1-of-2.mega"),
        ("m-0-of-1.mega m-1-of-1.mega", "m-0-of-1.mega m-1-of-1.mega"),
    ]);
    assert_eq!(gguf_parts("m-02-of-02.gguf"), ["m-01-of-02.gguf", "m-02-of-02.gguf"]);
    assert_eq!(gguf_parts("m-02-of-02.safetensors"), ["m-02-of-02.safetensors"]);
}

#[test]
fn a_single_file_is_refused_beside_a_complete_set_of_its_name_and_taken_beside_a_leftover() {
    check(&[
        ("m.safetensors m.safetensors.index.json m-1-of-2.safetensors m-2-of-2.safetensors", "invalid_argument"),
        ("m.mega m.mega.index.json m-1-of-1.mega", "invalid_argument"),
        ("m.bin m.bin.index.json m-0-of-1.bin", "invalid_argument"),
        ("m.gguf m-1-of-2.gguf m-2-of-2.gguf", "invalid_argument"),
        ("m.fp16.mega m.mega.index.fp16.json m-1-of-1.fp16.mega -- fp16", "invalid_argument"),
        ("m.safetensors m-1-of-2.safetensors", "m.safetensors"),
        ("m.gguf m-2-of-2.gguf", "m.gguf"),
        ("m.fp16.safetensors m.safetensors.index.json m-1-of-1.safetensors", "m.safetensors.index.json"),
        ("m.safetensors m.mega.index.json m-1-of-1.mega", "m.mega.index.json"),
        ("m.safetensors m.bin m.bin.index.json m-1-of-1.bin", "m.safetensors"),
    ]);
    assert_eq!(single_beside("m.bin.index.fp16.json", &["m.bin", "m.fp16.pt", "m.fp16.bin"]), Some("m.fp16.bin"));
    assert_eq!(single_beside("m.mega.index.json", &["m.safetensors", "m-1-of-1.mega"]), None);
}

#[test]
fn an_unclear_or_absent_model_is_refused() {
    check(&[
        ("a.safetensors.index.json b.safetensors.index.json", "invalid_argument"),
        ("model.safetensors model-1-of-1.safetensors", "invalid_argument"),
        ("model-1-of-1.safetensors model-1-of-2.safetensors", "invalid_argument"),
        ("model.fp16.safetensors model.safetensors.index.bf16.json", "invalid_argument"),
        ("m-Q4_0.gguf m-Q8_0.gguf", "invalid_argument"),
        ("model.gguf model.Q8_0.gguf", "invalid_argument"),
        ("m-Q4_0.gguf Q8_0/", "invalid_argument"),
        ("consolidated.00.pth consolidated.01.pth", "invalid_argument"),
        ("latest.pth epoch_1.pth", "invalid_argument"),
        ("ckpt.pt ckpt.2000.pt", "invalid_argument"),
        ("m.safetensors m.non_ema.safetensors -- ema", "not_found"),
        ("model.safetensors -- fp16", "not_found"),
        ("config.json training_args.bin llama/", "not_found"),
        ("", "not_found"),
    ]);
}

#[test]
fn an_empty_folder_is_told_from_one_that_only_lacks_weights() {
    assert!(choose("f", &[], None).unwrap_err().is_empty_folder());
    assert!(choose("f", &[".DS_Store"], Some("fp16")).unwrap_err().is_empty_folder());
    assert!(!choose("f", &["config.json"], None).unwrap_err().is_empty_folder());
}
