"""What is printed cannot drive a terminal or pass for another name, and holds no secret of a mangled URL."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import save_file
from support.command import fails, load, mega, prefetch, run

SECRET = "hush0hush"
HIDDEN = "\u202e\u2066\u200b\u200f\u2028\u00ad\ufeff\U000e0041\x1b\x9b"
ESCAPED = "".join(f"\\u{{{ord(character):x}}}" for character in HIDDEN)
MANGLED = [
    f"http//ann:{SECRET}@HOST/models/a/",
    f"HTTP:/ann:{SECRET}@HOST/models/a/",
    f"http:ann:{SECRET}@HOST/models/a/",
    f"://ann:{SECRET}@HOST/models/a/",
    f"<http://ann:{SECRET}@HOST/models/a/>",
    f"ann:{SECRET}@HOST/models/a/",
    f"http://ann:{SECRET}?x@HOST/models/a/",
    f"http://ann:a/{SECRET}@HOST/models/a/",
    f"http://HOST/models/a/model.safetensors&X-Amz-Signature={SECRET}",
    f"http://HOST/models/a/model.safetensors%3Fsv%3D1%26sig%3Da%2F{SECRET}",
    f"HOST/models/a/&Signature={SECRET}",
    f"s3://models/a/model.safetensors?X-Amz-Signature={SECRET}",
    f"s3a://key:{SECRET}@models/a/",
    f"az://models/a/?sv=1&sig={SECRET}",
    f"hf://org/name/model.safetensors?token={SECRET}",
    f"webhdfs://HOST/a/?delegation={SECRET}",
]


def assert_is_escaped(text):
    assert ESCAPED in text and not set(HIDDEN) & set(text)


def test_invisible_characters_in_names_are_escaped_and_other_scripts_are_not():
    name, readable = f"a{HIDDEN}b", "हिन्दी.שלום.é"
    save_file({name: np.ones(1), readable: np.ones(1)}, "m.safetensors", metadata={name: "x"})
    for command in (["inspect"], ["load", "--digest"]):
        shown = run(*command, "m.safetensors").stdout
        assert_is_escaped(shown)
        assert readable in shown
    assert name in load("m.safetensors")["tensors"]
    assert_is_escaped(fails("not_found", "load", name))


def test_a_source_is_escaped_in_tables_and_metrics(publish, watch):
    url = publish(f"a{HIDDEN}b").url
    watcher = watch(url, f"{url}absent")
    watcher.folders(1)
    assert_is_escaped(run("cache", "ls").stdout)
    assert_is_escaped(watcher.get("/ready")[1])
    assert_is_escaped(watcher.get("/metrics")[1].replace("\\\\", "\\"))


@pytest.fixture
def mangled(store, publish, monkeypatch):
    publish("a")
    monkeypatch.setenv("HF_ENDPOINT", store.url)
    return [source.replace("HOST", store.url.removeprefix("http://")) for source in MANGLED]


def test_a_mangled_url_is_refused_without_its_secret(store, mangled):
    for source in mangled:
        for command in (["load"], ["prefetch"], ["cache", "pin"], ["inspect", "x"], ["prefetch", "--list"]):
            done = run(*command, source, "--json", "--verbose")
            assert done.returncode and SECRET not in done.stdout + done.stderr, (command, source, done.stderr)
    assert not store.log


def test_a_watch_shows_no_secret_of_a_mangled_url(mangled, watch):
    Path("list").write_text("\n".join(mangled))
    watcher = watch("--list", "list")
    watcher.wait(lambda: watcher.said("error:") >= len(mangled))
    assert SECRET not in "".join([*watcher.err, watcher.get("/ready")[1], watcher.get("/metrics")[1]])


def test_a_token_that_is_a_folder_of_the_path_works_and_stays_out_of_the_cache(store, cache, publish):
    model = publish(f"edge-token=Expires=1&Signature={SECRET}/a")
    done = mega("prefetch", model.url.replace("s3:/", store.url))
    assert load(done["models"][0]["path"])["tensors"] == model.digests and SECRET not in str(done)
    assert not [path for path in cache.rglob("*") if path.is_file() and SECRET.encode() in path.read_bytes()]


def test_a_folder_whose_name_looks_like_a_login_is_read(publish):
    shutil.copytree(publish("a").folder, "run:a@2")
    assert prefetch("run:a@2") == Path("run:a@2").absolute()
