"""A published model, from the real hub and from a real S3 server."""

import functools
import hashlib
import json

import pytest
import safetensors.torch
import torch
from mega_loader import iter_tensors, load_state_dict, mega_open
from support.command import fails, load, mega, prefetch
from support.models import FIXTURES, MEGA_FIXTURES, cached_files, contents, read_digests, write_model
from support.writers import mega_digests, save

URL = "s3://models/smol/"
digests_of = functools.cache(read_digests)


def test_the_hubs_model_comes_with_its_config_and_tokenizer(smol):
    assert json.loads((smol / "config.json").read_text())["hidden_size"] == 576
    assert "chat_template" in json.loads((smol / "tokenizer_config.json").read_text())


def test_the_command_reads_what_safetensors_reads(minio, smol):
    cold, warm = load(URL), load(URL)
    assert cold["tensors"] == warm["tensors"] == digests_of(smol)
    assert len(cold["tensors"]) == 272
    assert (warm["stats"]["requests"], warm["stats"]["bytes_fetched"]) == (1, 0)
    digests = [hashlib.sha256(folder.joinpath("tokenizer.json").read_bytes()) for folder in (smol, prefetch(URL))]
    assert digests[0].digest() == digests[1].digest()


@pytest.mark.sampled
@pytest.mark.parametrize("name", ["model.gguf", "pytorch_model.bin"])
def test_the_model_is_the_same_in_another_format(minio, smol, tmp_path, name):
    save(tmp_path / "saved" / name, safetensors.torch.load_file(smol / "model.safetensors"))
    minio.upload(tmp_path / "saved", name + ".d")
    loaded = load(f"s3://models/{name}.d/")
    assert loaded["tensors"] == digests_of(smol) and loaded["verified"]
    assert loaded["stats"]["bytes_fetched"] < 1.01 * (tmp_path / "saved" / name).stat().st_size


def test_megatensors_reads_the_converted_model(minio, smol, tmp_path):
    mega("convert", URL, tmp_path / "out", "--shard-size", "100MB")
    assert mega_digests(tmp_path / "out/model.mega.index.json") == digests_of(smol)
    assert (tmp_path / "out/tokenizer.json").read_bytes() == (smol / "tokenizer.json").read_bytes()


def test_every_mega_fixture_gives_its_digests(minio):
    minio.upload(FIXTURES / "mega", "fixtures")
    assert {
        artifact: load(f"s3://models/fixtures/{artifact}")["tensors"] for artifact in MEGA_FIXTURES
    } == MEGA_FIXTURES


def one_by_one(url):
    with mega_open(url) as model:
        return {name: model.get_tensor(name) for name in model.keys()}  # noqa: SIM118


@pytest.mark.sampled
@pytest.mark.parametrize(
    "read",
    [load_state_dict, lambda url: load_state_dict(url, borrow=True), lambda url: dict(iter_tensors(url)), one_by_one],
    ids=["copy", "borrow", "stream", "one by one"],
)
def test_python_reads_what_safetensors_reads(minio, smol, read):
    expected = safetensors.torch.load_file(smol / "model.safetensors")
    for _ in ("cold", "warm"):
        torch.testing.assert_close(dict(read(URL)), expected, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("setting", "words"), [("AWS_ACCESS_KEY_ID", "does not know the access key"), ("AWS_SECRET_ACCESS_KEY", "is wrong")]
)
def test_a_wrong_key_is_named_but_not_shown(minio, cache, setting, words):
    message = fails("access_denied", "load", URL, **{setting: "not-the-right-one"})
    assert words in message and minio.env["AWS_ENDPOINT_URL"] in message and URL in message and "403" in message
    assert "not-the-right-one" not in message and not cached_files(cache)


def test_odd_keys_are_signed_right_and_an_overwrite_is_noticed(minio, tmp_path):
    prefix = "a b/ü+[1]~%20&=?#*"
    for seed in (0, 1):
        digests = write_model(tmp_path / "model", seed=seed)
        minio.upload(tmp_path / "model", prefix)
        assert load(f"s3://models/{prefix}")["tensors"] == digests
    assert contents(prefetch(f"s3://models/{prefix}/")) == contents(tmp_path / "model")


def test_a_wrong_region_is_corrected(minio, tmp_path):
    digests = write_model(tmp_path / "model", size=1000)
    minio.upload(tmp_path / "model", "region")
    assert load("s3://models/region", AWS_REGION="eu-west-1")["tensors"] == digests


def test_presigned_urls_share_a_cache_entry(minio, tmp_path):
    digests = write_model(tmp_path / "model", shards=1)
    minio.upload(tmp_path / "model", "signed")
    target = {"Bucket": "models", "Key": "signed/model-00001-of-00001.safetensors"}
    first, second = (load(minio.client.generate_presigned_url("get_object", target, seconds)) for seconds in (60, 90))
    assert first["tensors"] == second["tensors"] == digests
    assert second["stats"]["bytes_fetched"] == 0


def test_a_public_folder_that_cannot_be_listed_loads_anonymously(minio, tmp_path):
    digests = write_model(tmp_path / "model", size=1000)
    minio.upload(tmp_path / "model", "public")
    fails("access_denied", "load", "s3://models/public", "--anonymous")
    allow = {"Effect": "Allow", "Principal": "*", "Action": "s3:GetObject", "Resource": "arn:aws:s3:::models/public/*"}
    minio.client.put_bucket_policy(Bucket="models", Policy=json.dumps({"Version": "2012-10-17", "Statement": [allow]}))
    assert load("s3://models/public", "--anonymous")["tensors"] == digests
