"""The rest of megatensors' API, with megatensors as the oracle."""

import dataclasses
import datetime
import fcntl
import hashlib
import json
import os
import resource
import shutil
import subprocess
import sys
import time
import zlib

import mega_loader
import megatensors
import numpy as np
import pytest
import safetensors.torch
import tokenizers
import torch
import transformers
import zstandard
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec, rsa
from mega_loader import (
    DType,
    InvalidArgumentError,
    MegaTensorsMetadata,
    SigningConfig,
    append_footer_overlay,
    convert_model,
    load_kv_tensor,
    load_model,
    load_state_dict,
    load_tokenizer,
    mega_open,
    open_kv_cache,
    resolve_artifacts,
    sign_artifact,
    write_kv_cache,
)
from megatensors.frameworks import get_framework_op
from support.models import FIXTURES, flip_byte
from support.writers import assert_same, mega_header

MEGA = FIXTURES / "mega"
INDEX = "model.mega.index.json"


def their_state(path):
    return megatensors.load_state_dict(str(path), nogds=True)


def copy_of(fixture, tmp_path):
    return shutil.copyfile(MEGA / fixture / "model.mega", tmp_path / f"{fixture}.mega")


def publish(store, fixture):
    shutil.copytree(MEGA / fixture, store.root / "models" / fixture)
    return f"s3://models/{fixture}/"


def save(folder, state):
    folder.mkdir(exist_ok=True)
    safetensors.torch.save_file({key: value.clone() for key, value in state.items()}, folder / "model.safetensors")
    (folder / "config.json").write_text('{"model_type": "toy"}')
    return folder


@pytest.fixture
def weights(tmp_path):
    torch.manual_seed(0)
    state = {"a": torch.randn(40, 30), "b": torch.zeros(5000).bfloat16(), "c": torch.arange(7)}
    return save(tmp_path / "weights", state), state


def test_an_open_model_answers_as_megatensors_does():
    index = str(MEGA / "sharded-relative" / INDEX)
    assert resolve_artifacts(index) == megatensors.resolve_artifacts(index)
    with mega_open(index) as ours, megatensors.mega_open(index, nogds=True) as theirs:
        names = theirs.keys()
        assert (ours.keys(), ours.metadata()) == (names, theirs.metadata())
        assert ours.index_metadata() == {index: megatensors.convert.read_index_metadata(index)}
        for name in names:
            assert ours.fb.get_shape(name) == theirs.fb.get_shape(name)
            assert ours.fb.get_filename(name) == theirs.fb.get_filename(name)
        name = next(name for name in names if len(theirs.fb.get_shape(name)) == 2)
        for call in [
            lambda model: model.get_tensor_wrapped(name).get_raw(),
            lambda model: model.fb.get_tensor(name, megatensors.st_types.Device(), megatensors.st_types.DType.F32),
            lambda model: model.fb.get_sharded(name, 1),
            lambda model: model.fb.push_tensor(name, 0),
            lambda model: model.fb.get_multi_cols([name, name], 1).get_raw(),
            lambda model: model.fb.as_dict({name: 0})[name].get_raw(),
        ]:
            torch.testing.assert_close(call(ours), call(theirs), rtol=0, atol=0)
        for call in [
            lambda: ours.fb.get_filename("absent"),
            lambda: ours.fb.get_tensor(name, "abacus"),
            lambda: ours.fb.get_sharded(name, 2),
            lambda: ours.fb.push_tensor(name, 1),
            lambda: ours.fb.get_multi_cols([], 0),
            lambda: ours.fb.get_multi_cols(names, 0),
            lambda: ours.fb.close() or ours.get_tensor(name),
        ]:
            with pytest.raises(ValueError, match="hint: "):
                call()


def test_shards_are_found_beside_their_index(store):
    url = publish(store, "sharded")
    assert resolve_artifacts(url + INDEX) == [f"{url}model-0000{n}-of-00003.mega" for n in (1, 2, 3)]


class Tied(torch.nn.Module):
    def __init__(self, reads_its_weights=False):
        super().__init__()
        self.embed, self.norm = torch.nn.Embedding(8, 4), torch.nn.BatchNorm1d(4)
        self.head = torch.nn.Linear(4, 8)
        self.head.weight = self.embed.weight
        self.register_buffer("table", torch.arange(3.0), persistent=False)
        self.scale = self.norm.weight.sum().item() if reads_its_weights else 1


@pytest.mark.parametrize("assign", [False, True])
def test_a_model_is_built_from_its_index(store, assign):
    expected = megatensors.load_model(str(MEGA / "linear" / INDEX), nogds=True).state_dict()
    url = publish(store, "linear")
    for permission in [
        {"allowed_classes": ["torch.nn.Linear"]},
        {"allowed_classes": [torch.nn.Linear]},
        {"model_class": "torch.nn.Linear"},
    ]:
        module = load_model(url, assign=assign, **permission)
        assert type(module) is torch.nn.Linear and module.weight.requires_grad
        assert_same(module.state_dict(), expected)
    options = {"model_class": torch.nn.Linear, "model_kwargs": {"bias": False}, "assign": assign}
    with pytest.raises(RuntimeError, match=r"(?s)Unexpected key.*hint: "):
        load_model(url, **options)
    module = load_model(url, dtype=DType.F64, strict=False, **options)
    assert module.bias is None and module.weight.dtype == (torch.float64 if assign else torch.float32)


def test_a_class_that_a_file_names_is_not_imported_unless_allowed(weights, tmp_path, monkeypatch):
    (tmp_path / "planted.py").write_text("from torch.nn import Identity as Net")
    monkeypatch.syspath_prepend(tmp_path)
    index = convert_model(weights[0], metadata={"model.class": "planted.Net"}).index_path
    for allowed in [(), ["planted"], "planted.Network", [torch.nn.Identity]]:
        with pytest.raises(InvalidArgumentError, match=r"allowed_classes=\['planted.Net'\]"):
            load_model(index, allowed_classes=allowed)
    assert "planted" not in sys.modules
    assert type(load_model(index, allowed_classes=["planted.Net"], strict=False)) is torch.nn.Identity
    for model_class in [None, "no.such.Class", "torch.pi", dict]:
        with pytest.raises(InvalidArgumentError):
            load_model(MEGA / "single", model_class=model_class)


@pytest.mark.parametrize("assign", [False, True])
@pytest.mark.parametrize("reads_its_weights", [False, True])
@pytest.mark.parametrize("left_out", [[], ["head.weight"], ["embed.weight"], ["norm.weight"]], ids=str)
def test_ties_and_what_the_model_lacks_survive(tmp_path, assign, reads_its_weights, left_out):
    torch.manual_seed(0)
    state = Tied().state_dict()
    folder = save(tmp_path / "tied", {key: value for key, value in state.items() if key not in left_out})
    options = {"model_kwargs": {"reads_its_weights": reads_its_weights}, "strict": left_out != ["norm.weight"]}
    module = load_model(folder, model_class=Tied, assign=assign, **options)
    assert module.head.weight is module.embed.weight and module.table.tolist() == [0, 1, 2]
    assert_same(module.state_dict(), state)


def test_assigned_weights_are_the_files_pages_and_were_never_allocated(tmp_path):
    def build():
        module = transformers.LlamaForCausalLM(config)
        built.append({parameter.device.type for parameter in module.parameters()})
        return module

    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 2, "num_hidden_layers": 1}
    config, built = transformers.LlamaConfig(vocab_size=64, tie_word_embeddings=True, **sizes), []
    torch.manual_seed(0)
    (original := build()).save_pretrained(tmp_path / "llama")
    module = load_model(tmp_path / "llama", model_class=build, assign=True)
    assert built == [{"cpu"}, {"meta"}]
    with open("/proc/self/maps") as maps:
        spans = [line.split()[0].split("-") for line in maps if str(tmp_path / "llama") in line]
    for parameter in module.parameters():
        assert any(int(start, 16) <= parameter.data_ptr() < int(end, 16) for start, end in spans)
    module._mega_state_owner.close()
    tokens = torch.tensor([[1, 5, 9]])
    torch.testing.assert_close(module(tokens).logits, original(tokens).logits)


def test_a_model_that_is_replaced_while_its_module_is_built_is_refused(tmp_path):
    def build():
        save(folder, {"weight": torch.zeros(3, 4)})
        return torch.nn.Linear(4, 3)

    folder = save(tmp_path / "linear", torch.nn.Linear(4, 3).state_dict())
    with pytest.raises(mega_loader.ChangedError):
        load_model(folder, model_class=build, assign=True, strict=False)


@pytest.mark.parametrize("name", [f"sharded/{INDEX}", "embedded-metadata/model.mega"])
def test_a_tokenizer_is_rebuilt_from_metadata(store, name):
    theirs = megatensors.load_tokenizer(str(MEGA / name))
    for source in (MEGA / name, publish(store, name.split("/")[0])):
        ours = load_tokenizer(source)
        assert ours.encode("hello world") == [32, 25, 44, 39]
        assert ours.encode("the café, <s>quick z") == theirs.encode("the café, <s>quick z")
        assert ours.special_tokens_map == theirs.special_tokens_map
        assert ours.decode(ours.encode("the café")) == " the café"


def test_a_models_own_tokenizer_comes_first_and_no_weights_move(store, model):
    inner = tokenizers.Tokenizer(tokenizers.models.WordLevel({"?": 0, "hello": 1, "world": 2}, "?"))
    inner.normalizer, inner.pre_tokenizer = tokenizers.normalizers.Lowercase(), tokenizers.pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=inner, chat_template="hi").save_pretrained(model.folder)
    shutil.copyfile(MEGA / "embedded-metadata/model.mega", model.folder / "other.mega")
    for source in (model.url, model.url + "other.mega", model.folder / "other.mega"):
        tokenizer = load_tokenizer(source)
        assert (tokenizer.encode("HELLO World"), tokenizer.chat_template) == ([1, 2], "hi")
    assert not any(request.is_bulk for request in store.log)


def test_a_tokenizer_that_is_absent_broken_or_code_is_refused(weights, tmp_path):
    folder, path = weights[0], copy_of("embedded-metadata", tmp_path)
    with pytest.raises(ValueError, match="no tokenizer files"):
        load_tokenizer(folder)
    append_footer_overlay(path, {"tokenizer.merges": ["not there"]})
    (folder / "tokenizer.json").write_text("{")
    for source in (path, folder):
        with pytest.raises(mega_loader.InvalidFormatError):
            load_tokenizer(source)
    (folder / "custom.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    config = {"tokenizer_class": "Custom", "auto_map": {"AutoTokenizer": ["custom.Custom", None]}}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    with pytest.raises(mega_loader.UnsupportedError, match="needs code"):
        load_tokenizer(folder)
    assert not (tmp_path / "ran").exists()
    append_footer_overlay(path := copy_of("overlay", tmp_path), {"tokenizer.ggml.model": "gpt2"})
    with pytest.raises(mega_loader.UnsupportedError, match="GGUF"):
        load_tokenizer(path)


@pytest.mark.parametrize("compression", ["none", "zstd"])
def test_megatensors_reads_what_is_converted(weights, tmp_path, compression):
    folder, state = weights
    options = {"basename": "toy", "max_shard_size": "6KB", "compression": compression, "metadata": {"acme.n": 3}}
    theirs = megatensors.convert_model(folder, tmp_path / "theirs", **options)
    ours = convert_model(folder, **options)
    assert ours.index_path == folder / theirs.index_path.name
    assert ours.shard_paths == [folder / path.name for path in theirs.shard_paths]
    assert (ours.tensor_count, ours.payload_nbytes) == (theirs.tensor_count, theirs.payload_nbytes)
    assert megatensors.convert.read_index_metadata(ours.index_path)["acme.n"] == 3
    assert any(mega_header(path).has_encoded_tensors for path in ours.shard_paths) == (compression == "zstd")
    assert_same(their_state(ours.index_path), state)
    assert_same(load_state_dict(theirs.index_path), state)


def test_a_remote_model_is_converted_to_safetensors(store, tmp_path):
    url = publish(store, "zstd")
    result = convert_model(url, "out", format="safetensors")
    assert [result.index_path] == result.shard_paths == [tmp_path / "out/model.safetensors"]
    assert_same(safetensors.torch.load_file(result.index_path), their_state(MEGA / "zstd" / INDEX))
    for output, options in [
        (None, {}),
        ("s3://models/out/", {}),
        ("bad", {"format": "onnx"}),
        ("bad", {"compression": "lz4"}),
        ("bad", {"max_shard_size": "large"}),
        ("bad", {"alignment": -1}),
        ("bad", {"shard_metadata": "some"}),
        ("bad", {"metadata": {"key": object()}}),
        ("bad", {"signing": "key.pem"}),
    ]:
        with pytest.raises(InvalidArgumentError):
            convert_model(url, output, **options)
    assert not list(tmp_path.glob("bad/*"))


def test_payload_hashes_are_checked(store, tmp_path):
    theirs = mega_header(MEGA / "checksums/model.mega")
    header = MegaTensorsMetadata.from_file(publish(store, "checksums") + "model.mega", get_framework_op("pt"))
    assert header.metadata == theirs.metadata
    assert [(name, each.dtype.name, each.shape) for name, each in header.tensors.items()] == [
        (name, each.dtype.name, each.shape) for name, each in theirs.tensors.items()
    ]
    assert header.verify_payload_sha256() and header.verify_payload_crc32(hex(theirs.compute_payload_crc32()))
    flip_byte(path := copy_of("checksums", tmp_path), theirs.header_length)
    damaged, plain = MegaTensorsMetadata.from_file(path), MegaTensorsMetadata.from_file(MEGA / "single")
    for call in [
        damaged.verify_payload_sha256,
        damaged.verify_payload_crc32,
        lambda: header.verify_payload_sha256("0" * 64),
        lambda: plain.verify_payload_crc32(0),
    ]:
        with pytest.raises(mega_loader.CorruptError) as caught:
            call()
        assert isinstance(caught.value, ValueError)
    for call in [plain.verify_payload_sha256, lambda: MegaTensorsMetadata.from_file(MEGA / "sharded")]:
        with pytest.raises(InvalidArgumentError):
            call()


@pytest.mark.parametrize("fixture", ["single", "edge-shapes", "tables", "overlay"])
def test_the_payload_is_where_megatensors_finds_it(fixture):
    path = MEGA / fixture / "model.mega"
    ours, theirs = MegaTensorsMetadata.from_file(path), mega_header(path)
    assert ours.verify_payload_sha256(theirs.compute_payload_sha256().upper())
    assert ours.verify_payload_crc32(theirs.compute_payload_crc32())


def test_verify_checks_what_borrowing_skips(tmp_path):
    path = convert_model(save(tmp_path / "m", {"w": torch.zeros(5000)})).shard_paths[0]
    flip_byte(path, mega_header(path).header_length)
    assert load_state_dict(path, borrow=True)["w"].any()
    with pytest.raises(mega_loader.CorruptError):
        load_state_dict(path, borrow=True, verify=True)


def test_a_footer_keeps_the_earlier_ones_entries(tmp_path):
    path = copy_of("single", tmp_path)
    before, state = mega_header(path).metadata, their_state(path)
    values = {"é": "ü", "n": 1 << 40, "minus": -1, "x": 0.1, "flag": True, "none": [], "grid": [[1, -2], ["a"]]}
    append_footer_overlay(path, {"first": 1, "n": 0})
    megatensors.append_footer_overlay(str(path), {"theirs": [1, 2], "n": 1}, generation=2)
    append_footer_overlay(path, values, generation=3)
    append_footer_overlay(path.as_uri(), {"general.name": "last"})
    expected = before | values | {"theirs": [1, 2], "general.name": "last"}
    assert mega_header(path).metadata == MegaTensorsMetadata.from_file(path).metadata == expected
    assert_same(their_state(path), state)
    assert_same(load_state_dict(path), state)


@pytest.mark.parametrize("fixture", ["checksums", "signed"])
def test_a_crash_in_an_append_leaves_the_old_metadata_or_the_new(tmp_path, monkeypatch, fixture):
    path, states = copy_of(fixture, tmp_path), []
    old, digest = mega_header(path).metadata, mega_header(path).compute_payload_sha256()
    monkeypatch.setattr(os, "fsync", lambda _: states.append(path.read_bytes()))
    append_footer_overlay(path, {"note": "x" * 2000})
    torn = states[1][:-1000] + states[0][-1000:]
    for state, expected in zip([torn, *states], [old, old, old, old | {"note": "x" * 2000}], strict=True):
        path.write_bytes(state)
        header = MegaTensorsMetadata.from_file(path)
        assert mega_header(path).metadata == header.metadata == expected and header.verify_payload_sha256(digest)


def test_a_refused_append_changes_nothing(weights, tmp_path):
    path = copy_of("overlay", tmp_path)
    before = path.read_bytes()
    deep = json.loads("[" * 100 + "]" * 100)
    for metadata in [{"general.alignment": 8}, {"a": None}, {"a": [1, "b"]}, {"a": 1 << 64}, {1: 1}, {"a": deep}]:
        with pytest.raises(mega_loader.MegaError):
            append_footer_overlay(path, metadata)
    for target, options, error in [
        (path, {"generation": 0}, InvalidArgumentError),
        ("s3://models/model.mega", {}, InvalidArgumentError),
        ("absent.mega", {}, mega_loader.NotFoundError),
        (weights[0] / "model.safetensors", {}, mega_loader.InvalidFormatError),
    ]:
        with pytest.raises(error):
            append_footer_overlay(target, {"a": 1}, **options)
    with open(path) as held, pytest.raises(mega_loader.ConflictError):
        fcntl.flock(held, fcntl.LOCK_EX)
        append_footer_overlay(path, {"a": 1})
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 20, limits[1]))
    try:
        with pytest.raises(mega_loader.NoSpaceError):
            append_footer_overlay(path, {"a": "x" * (1 << 20)})
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert path.read_bytes() == before


def certify(subject, key, issuer=None, purpose=None):
    """`issuer` is a certificate and its key. With no `purpose`, the certificate is an authority's."""
    name, now = x509.Name.from_rfc4514_string(subject), datetime.datetime.now(datetime.timezone.utc)
    builder = x509.CertificateBuilder(issuer[0].subject if issuer else name, name, key.public_key(), 1)
    builder = builder.not_valid_before(now - datetime.timedelta(1)).not_valid_after(now + datetime.timedelta(1))
    builder = builder.add_extension(x509.BasicConstraints(not purpose, None), True)
    builder = builder.add_extension(x509.KeyUsage(True, *[False] * 4, not purpose, *[False] * 3), True)
    if purpose:
        builder = builder.add_extension(x509.ExtendedKeyUsage([purpose]), False)
    return builder.sign(issuer[1] if issuer else key, hashes.SHA256()), key


def make_identity(key, subject="CN=Publisher,O=Acme", purpose=x509.oid.ExtendedKeyUsageOID.CODE_SIGNING):
    """A bundle whose key has the password `made-up`, and its root."""
    root = certify("CN=Root", ec.generate_private_key(ec.SECP256R1()))
    middle = certify("CN=Middle", ec.generate_private_key(ec.SECP256R1()), root)
    leaf, pem = certify(subject, key, middle, purpose), serialization.Encoding.PEM
    secret = key.private_bytes(
        pem, serialization.PrivateFormat.PKCS8, serialization.BestAvailableEncryption(b"made-up")
    )
    return secret + leaf[0].public_bytes(pem) + middle[0].public_bytes(pem), root[0].public_bytes(pem).decode()


def make_config(**identity):
    bundle, root = make_identity(ec.generate_private_key(ec.SECP256R1()), **identity)
    return SigningConfig.from_pem_bundle(bundle, model_id="toy", key_password="made-up", algorithm="sha256-ecdsa"), root


@pytest.mark.parametrize("algorithm", ["sha256-rsa-pss", "sha256-rsa-pkcs1", "sha256-ecdsa"])
def test_signatures_pass_both_ways(weights, tmp_path, monkeypatch, algorithm):
    key = rsa.generate_private_key(65537, 2048) if "rsa" in algorithm else ec.generate_private_key(ec.SECP256R1())
    bundle, root = make_identity(key)
    monkeypatch.setenv("MEGA_SIGNING_PASSWORD", "made-up")
    for package in (mega_loader, megatensors):
        config = package.SigningConfig.from_pem_bundle(bundle, model_id="toy", algorithm=algorithm)
        result = package.convert_model(weights[0], tmp_path / package.__name__, max_shard_size=6000, signing=config)
        assert_same(load_state_dict(result.index_path, trusted_roots=root), weights[1])
        for path in result.shard_paths:
            append_footer_overlay(path, {"note": "the signature stays"})
            ours, theirs = MegaTensorsMetadata.from_file(path).verify_trust(root), mega_header(path).verify_trust(root)
            assert (ours["trusted"], ours["risk"]) == (theirs["trusted"], theirs["risk"]) == (True, "trusted")
            assert (ours["publisher"], ours["model_id"]) == ("CN=Publisher,O=Acme", "toy")


def test_a_publisher_is_spelled_as_megatensors_expects_and_no_secret_shows(tmp_path):
    config, root = make_config(subject="1.2.840.113549.1.9.1=a@example.com,CN=Café\\, Inc,O=Acme")
    config = dataclasses.replace(config, leaf_certificate_pem=config.private_key_pem)
    path = copy_of("tables", tmp_path)
    assert sign_artifact(path, config) == [path]
    assert mega_header(path).verify_trust(root, strict=True)["trusted"]
    assert MegaTensorsMetadata.from_file(path).verify_trust(root, strict=True)["trusted"]
    assert b"PRIVATE" not in path.read_bytes() and "PRIVATE" not in repr(config) and "made-up" not in repr(config)


def test_roots_come_as_a_path_text_or_bytes(store):
    url, root = publish(store, "signed"), MEGA / "signed/root.crt"
    for roots in (root, str(root), root.read_text(), root.read_bytes()):
        assert_same(load_state_dict(url, trusted_roots=roots), their_state(MEGA / "signed/model.mega"))
    for source, roots, error in [
        (url, make_config()[1], mega_loader.AccessDeniedError),
        (MEGA / "single", root, mega_loader.AccessDeniedError),
        (url, "absent.crt", mega_loader.NotFoundError),
        (url, "", mega_loader.MegaError),
        (url, False, InvalidArgumentError),
    ]:
        with pytest.raises(error):
            mega_open(source, trusted_roots=roots)


def test_what_is_not_trusted_has_the_risk_that_megatensors_gives(tmp_path):
    (config, root), now = make_config(), int(time.time())

    def signed(name, **changes):
        path = shutil.copyfile(MEGA / "single/model.mega", tmp_path / f"{name}.mega")
        return sign_artifact(path, dataclasses.replace(config, **changes))[0]

    def amended(key, value):
        append_footer_overlay(path := signed(key), {key: value})
        return path

    flip_byte(damaged := signed("damaged"), mega_header(damaged).header_length)
    for path, options in [
        (MEGA / "single/model.mega", {}),
        (MEGA / "signed/model.mega", {}),
        (damaged, {}),
        (amended("mega.trust.signature.value", "AAAA"), {}),
        (amended("mega.trust.certificate.format", "pgp"), {}),
        (amended("mega.hash.payload.sha256", "0" * 64), {}),
        (signed("expired", created_at=now - 20, expires_at=now - 10), {}),
        (signed("early", created_at=now + 1000), {}),
        (signed("misnamed", publisher="CN=Other"), {}),
        (signed("another"), {"allowed_model_ids": ["toy-2"]}),
    ]:
        theirs = mega_header(path).verify_trust(root, warn=False, **options)
        header = MegaTensorsMetadata.from_file(path)
        with pytest.warns(mega_loader.MegaWarning, match=theirs["risk"]):
            ours = header.verify_trust(root, **options)
        assert (ours["trusted"], ours["source_risk"], ours["risk"]) == (False, True, theirs["risk"]), ours["reason"]
        with pytest.raises(ValueError, match=theirs["risk"]):
            header.verify_trust(root, strict=True, **options)


def test_a_bad_configuration_or_a_damaged_file_is_not_signed(tmp_path):
    config, path = make_config()[0], copy_of("checksums", tmp_path)
    flip_byte(path, mega_header(path).header_length)
    before = path.read_bytes()
    for changes in [
        {"key_password": "wrong"},
        {"key_password": None},
        {"algorithm": "sha256-rsa-pss"},
        {"model_id": "two\nlines"},
        {"publisher": ""},
        {"expires_at": 1},
        {"leaf_certificate_pem": "leaf.pem"},
        {"leaf_certificate_pem": make_config()[0].leaf_certificate_pem},
        vars(make_config(purpose=x509.oid.ExtendedKeyUsageOID.SERVER_AUTH)[0]),
    ]:
        with pytest.raises(InvalidArgumentError):
            sign_artifact(path, dataclasses.replace(config, **changes))
    with pytest.raises(mega_loader.CorruptError):
        sign_artifact(path, config)
    assert path.read_bytes() == before


@pytest.mark.parametrize("write", [write_kv_cache, megatensors.write_kv_cache], ids=["ours", "theirs"])
def test_kv_caches_pass_both_ways(store, write):
    torch.manual_seed(0)
    tensors = {"k": torch.randn(3, 5).half().T, "v": torch.randn(2, 3), "odd": torch.arange(3, dtype=torch.uint8)}
    tensors["packed"] = torch.arange(500, dtype=torch.int32)
    packed = zstandard.compress(tensors["packed"].numpy().tobytes())
    entries = [
        {"name": "odd", "data": b"\0\1\2", "logical_dtype": "U8", "checksum_type": 0},
        {"name": "k", "data": tensors["k"], "logical_dtype": "F16", "layer_id": 3, "kv_role": 1, "token_count": 5},
        {"name": "v", "data": tensors["v"].numpy(), "logical_dtype": "F32", "kv_role": 2, "sequence_id": 1 << 40},
        {"name": "packed", "data": packed, "logical_dtype": "I32", "flags": 1, "codec": 1, "logical_nbytes": 2000},
    ]
    entries[2] |= {"checksum_type": 1, "token_start": 9}
    path, url = store.root / "models/cache.megakv", "s3://models/cache.megakv"
    write(str(path), [entry | {"shape": tensors[entry["name"]].shape} for entry in entries], metadata={"a": "b"})
    ours, theirs = open_kv_cache(url), megatensors.open_kv_cache(str(path))
    assert ours.metadata == theirs.metadata and ours.metadata["a"] == "b"
    for mine, other in zip(ours.entries, theirs.entries, strict=True):
        assert (vars(mine) | {"dtype": type(other.dtype)(mine.dtype.name)}).items() <= vars(other).items()
    assert ours.select_entries(layer_id=0, kv_role=2) == [ours.entries_by_name["v"]]
    assert theirs.entries[1].checksum == hashlib.sha256(tensors["k"].numpy().tobytes()).digest()
    assert theirs.entries[2].checksum[:4] == zlib.crc32(tensors["v"].numpy()).to_bytes(4, "little")
    assert_same({name: load_kv_tensor(url, name) for name in tensors}, tensors)
    assert_same({name: megatensors.load_kv_tensor(str(path), name) for name in tensors}, tensors)
    flip_byte(path, theirs.payload_offset + theirs.entries[1].payload_offset)
    with pytest.raises(mega_loader.CorruptError):
        load_kv_tensor(path, "k")


def test_a_bad_kv_entry_leaves_the_old_file(tmp_path):
    path, data = tmp_path / "home/cache.megakv", torch.tensor([1.5, 2]).bfloat16()
    entry = {"name": "k", "data": data, "shape": [2], "logical_dtype": DType.BF16}
    write_kv_cache(path, [entry], alignment=3)
    for entries in [
        [entry, entry],
        [{"name": "k"}],
        [entry | {"shape": [3]}],
        [entry | {"logical_dtype": "Q4_K"}],
        [entry | {"data": np.zeros(2, np.float16)}],
        [entry | {"data": 4}],
        [entry | {"layer_id": -1}],
        [entry | {"codec": 9}],
        [entry | {"checksum": bytes(32)}],
    ]:
        with pytest.raises(InvalidArgumentError):
            write_kv_cache(path, entries)
    assert torch.equal(load_kv_tensor(path, "k"), data) and os.listdir(path.parent) == [path.name]
    with pytest.raises(mega_loader.InvalidFormatError):
        open_kv_cache(MEGA / "single")


def test_importing_the_package_imports_nothing_optional():
    optional = {"torch", "numpy", "jax", "paddle", "transformers", "tokenizers", "cryptography", "typing_extensions"}
    code = f"import sys, mega_loader; print({optional} & sys.modules.keys())"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout == "set()\n"
