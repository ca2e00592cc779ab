"""Each bad source has its own error, and leaves nothing in the way of the next run."""

import json
import os

import pytest
from mega_loader import NotFoundError, iter_tensors
from servers.stores import published
from support.command import fails, load, run
from support.models import LFS_POINTER, cached_files, shard_name, write_model

PAGE = b"<!DOCTYPE html>\n<html><body>Please sign in</body></html>"

SPOILED = {
    "missing": (None, "not_found", "lacks the shard"),
    "one byte short": (lambda data: data[:-1], "corrupt", "truncated: it should have 10000360 bytes, and has 10000359"),
    "a mebibyte short": (lambda data: data[: -(1 << 20)], "corrupt", "truncated"),
    "cut in its header": (lambda data: data[:50], "corrupt", "truncated"),
    "empty": (lambda data: b"", "corrupt", "is empty"),
    "too long": (lambda data: data + b"\0", "invalid_format", "accounts for"),
    "LFS pointer": (lambda data: LFS_POINTER, "invalid_format", "Git LFS pointer"),
    "HTML page": (lambda data: PAGE, "invalid_format", "HTML page"),
    "noise": (lambda data: data[5000:], "invalid_format", "not a safetensors, MEGA, GGUF or PyTorch file"),
}


@pytest.mark.sampled
@pytest.mark.parametrize("place", ["s3", "http", "disk"])
@pytest.mark.parametrize("spoiled", SPOILED)
def test_a_bad_shard_is_named_before_any_weights_move(store, model, cache, spoiled, place):
    spoil, kind, words = SPOILED[spoiled]
    source = {"s3": model.url, "http": f"{store.url}/models/llama/", "disk": model.folder}[place]
    shard, good = model.shard(2), model.shard(2).read_bytes()
    shard.write_bytes(spoil(good)) if spoil else shard.unlink()
    for command in ("load", "prefetch"):
        message = fails(kind, command, source)
        assert words in message and shard.name in message
    # A shard that is no longer than a header is asked for whole.
    is_tiny = shard.exists() and shard.stat().st_size < 16 << 10
    assert not any(request.is_bulk for request in store.log if not (is_tiny and shard.name in request.path))
    index = (model.folder / "model.safetensors.index.json").read_bytes()
    assert {path.read_bytes() for path in cached_files(cache)} <= {index}
    assert not list(cache.glob("v1/models/*/*"))
    shard.write_bytes(good)
    assert load(source)["tensors"] == model.digests


@pytest.mark.parametrize("place", ["disk", "s3", "http", "hub"])
def test_a_stream_yields_nothing_of_a_model_that_lacks_a_shard(store, place):
    folder = store.root / "models/m"
    write_model(folder, size=1000)
    (folder / shard_name(2)).unlink()
    with published(place, store, folder) as source, pytest.raises(NotFoundError, match=shard_name(2)):
        next(iter_tensors(source, framework="numpy"))


@pytest.mark.parametrize("place", ["http", "hub"])
@pytest.mark.parametrize("name", ["model.safetensors", "model.gguf", "pytorch_model.bin"])
def test_a_pointer_that_is_served_for_its_file_is_explained(store, name, place):
    (store.root / "models" / name).write_bytes(LFS_POINTER)
    with published(place, store, store.root / "models") as source:
        message = fails("invalid_format", "load", f"{source}/")
    assert name in message and "Git LFS pointer" in message and "git lfs pull" in message


@pytest.mark.parametrize(
    ("text", "kind", "words"),
    [
        (LFS_POINTER, "invalid_format", "Git LFS pointer"),
        (PAGE, "invalid_format", "HTML page"),
        (b"", "corrupt", "is empty"),
        (b'{"weight_map": {"a": "model-0', "invalid_format", "EOF"),
        (b"{}", "invalid_format", "weight_map"),
        (b'{"weight_map": {"a": "../../../etc/passwd"}}', "invalid_format", "not a path inside"),
        (b'{"weight_map": {"a": "/etc/passwd"}}', "invalid_format", "not a path inside"),
    ],
)
def test_a_bad_index_is_not_cached(model, cache, text, kind, words):
    (model.folder / "model.safetensors.index.json").write_bytes(text)
    message = fails(kind, "load", model.url)
    assert words in message and "model.safetensors.index.json" in message
    assert not cached_files(cache)


def test_an_index_of_another_version_is_refused(model):
    path = model.folder / "model.safetensors.index.json"
    index = json.loads(path.read_text())
    index["weight_map"]["lm_head"] = model.shard(1).name
    path.write_text(json.dumps(index))
    assert "puts tensor `lm_head`" in fails("invalid_format", "load", model.url)


def test_what_is_absent_is_told_apart(store, model):
    assert "bucket of `s3://absent/x/` does not exist" in fails("not_found", "load", "s3://absent/x/")
    assert f"there is nothing at `s3://models/lama` (at {store.url})" in fails("not_found", "load", "s3://models/lama")
    assert "NoSuchKey" in fails("not_found", "load", "s3://models/llama/absent.safetensors")
    assert "usual name" in fails("not_found", "load", f"{store.url}/models/lama/")
    assert "hf://org/name" in fails("not_found", "load", "org/name")
    assert "no tensor matches `layers`" in fails("not_found", "load", model.url, "--include", "layers")
    assert "no tensor matches" in fails("not_found", "prefetch", model.url, "--include", "layers")


def test_a_pipe_is_refused_without_waiting(tmp_path):
    os.mkfifo(tmp_path / "model.safetensors")
    assert "not an ordinary file" in fails("invalid_format", "load", tmp_path)


@pytest.mark.parametrize(
    ("arguments", "env", "kind", "words"),
    [
        (["load"], {}, "invalid_argument", "<SOURCE>"),
        (["load", ""], {}, "invalid_argument", "SOURCE"),
        (["load", "s3:/b/k"], {}, "invalid_argument", "one slash"),
        (["load", "s3://"], {}, "invalid_argument", "bucket"),
        (["load", "hf://gpt2"], {}, "invalid_argument", "hf://org/name"),
        (["load", "ftp://host/x"], {}, "unsupported", "ftp://"),
        (["load", "x", "--include", "[a"], {}, "invalid_argument", "unclosed"),
        (["load", "x", "--device", "tpu"], {}, "invalid_argument", "tpu"),
        (["load", "x", "--backend", "fast"], {}, "invalid_argument", "fast"),
        (["prefetch", "x", "y", "--to", "z"], {}, "invalid_argument", "--to"),
        (["load", "x"], {"MEGA_CONCURRENCY": "0"}, "invalid_argument", "MEGA_CONCURRENCY"),
        (["load", "x"], {"MEGA_MEMORY_BUDGET": "1k"}, "invalid_argument", "8MiB"),
        (["load", "x"], {"MEGA_OFFLINE": "maybe"}, "invalid_argument", "MEGA_OFFLINE"),
        (["load", "x"], {"MEGA_STALL_TIMEOUT": "-1"}, "invalid_argument", "MEGA_STALL_TIMEOUT"),
    ],
)
def test_wrong_usage_is_explained(arguments, env, kind, words):
    assert words in fails(kind, *arguments, **env)


def test_secrets_reach_neither_output_nor_cache(store, model, cache):
    source = f"{store.url.replace('://', '://me:hunter2@')}/models/llama/?X-Amz-Signature=hunter2"
    store.set(cut_rate=0.3)
    runs = [run("prefetch", source, "--json", "--verbose"), run("inspect", source, "--json"), run("load", "x", source)]
    store.script = lambda handler: handler.refuse(403, f"Bad {handler.path}")
    runs.append(run("load", source, "--json", "--verbose"))
    runs.append(run("load", "host/model.safetensors?Signature=hunter2"))
    assert [done.returncode for done in runs] == [0, 0, 2, 1, 1]
    assert "retrying" in runs[0].stderr
    assert "hunter2" not in "".join(done.stdout + done.stderr for done in runs)
    assert not any(b"hunter2" in bytes(path) + path.read_bytes() for path in cache.rglob("*") if path.is_file())
