"""hf:// sources, on a mock of the public hub's redirects."""

import itertools

import pytest
from mega_loader import CorruptError, iter_tensors, mega_open
from support.command import fails, load, prefetch
from support.models import BLOCK, cached_files, contents, flip_byte, write_model


def test_files_come_from_the_cdn_and_the_token_stays_with_the_hub(hub, store, model):
    loaded = load(model.url, HF_TOKEN="hf_madeup\n")
    assert loaded["tensors"] == model.digests and loaded["verified"]
    assert {request.headers["authorization"] for request in hub.front.log} == {"Bearer hf_madeup"}
    assert sum("/resolve/" in request.path for request in hub.front.log) == 4
    assert store.moved < 1.03 * model.size
    store.reset()
    assert load(model.url)["verified"] and not store.log


def test_the_saved_login_is_used_unless_anonymous(hub, model, tmp_path):
    (tmp_path / "home/.cache/huggingface").mkdir(parents=True)
    (tmp_path / "home/.cache/huggingface/token").write_text("hf_saved\r\n")
    load(model.url)
    assert hub.front.log[-1].headers["authorization"] == "Bearer hf_saved"
    load(model.url, "--anonymous")
    assert "authorization" not in hub.front.log[-1].headers


def test_an_expired_redirect_is_resolved_again_at_the_same_commit(hub, store, model):
    count, check = itertools.count(), store.script

    def expire(handler):
        hub.ticket += handler.asked.is_bulk and next(count) == 4
        return check(handler)

    store.script = expire
    assert load(model.url, MEGA_CONCURRENCY=2)["tensors"] == model.digests
    assert hub.ticket == 1 and sum("/revision/" in request.path for request in hub.front.log) == 1


def test_a_new_commit_moves_only_its_new_files(hub, store, model):
    pinned = f"{model.url}@{hub.commit}"
    prefetch(pinned)
    (model.folder / "config.json").write_text("[1]")
    hub.publish()
    store.reset()
    assert contents(prefetch(model.url)) == contents(model.folder)
    assert store.moved == 3
    replaced = write_model(model.folder, seed=1)
    hub.publish()
    assert load(model.url)["tensors"] == replaced
    assert load(pinned, MEGA_OFFLINE=1)["tensors"] == model.digests


@pytest.mark.parametrize("writable", [True, False])
def test_one_damaged_transfer_is_repeated(hub, store, model, cache, writable):
    if not writable:
        cache.write_text("a file is in the way")
    flip_byte(model.shard(2), BLOCK + 1)
    check = store.script

    def mend_for_the_second_try(handler):
        if sum("/revision/" in request.path for request in hub.front.log) == 2 and next(once, False):
            flip_byte(model.shard(2), BLOCK + 1)
        return check(handler)

    once, store.script = iter([True]), mend_for_the_second_try
    loaded = load(model.url)
    assert loaded["tensors"] == model.digests and loaded["verified"]


@pytest.mark.parametrize("command", ["load", "prefetch"])
def test_a_file_that_fails_the_hubs_hash_is_refused_and_not_kept(hub, store, model, cache, command):
    flip_byte(model.shard(2), BLOCK + 1)
    message = fails("corrupt", command, model.url)
    assert model.shard(2).name in message and "hash" in message
    assert store.moved < 2.03 * model.size
    assert model.shard(2).read_bytes() not in [path.read_bytes() for path in cached_files(cache)]


def test_small_files_are_checked_too(hub, model):
    flip_byte(model.folder / "config.json", 3)
    assert "config.json" in fails("corrupt", "prefetch", model.url)


def test_a_stream_yields_nothing_of_a_damaged_shard(hub, model, monkeypatch):
    monkeypatch.setenv("MEGA_MEMORY_BUDGET", "8MiB")
    flip_byte(model.shard(2), 1000)
    names = []
    with pytest.raises(CorruptError):
        names.extend(name for name, _ in iter_tensors(model.url, framework="numpy"))
    assert names == [f"layers.1.w{n}" for n in range(4)]


def test_part_of_a_file_is_verified_only_once_the_whole_has_been(hub, model):
    assert not load(model.url, "--include", "layers.1.w0")["verified"]
    assert load(model.url, "--include", "layers.1.w[23]")["verified"]
    assert load(model.url, "--include", "layers.1.w0")["verified"]


def test_a_refused_repository_says_what_to_do(hub):
    assert "repository" in fails("not_found", "load", "hf://org/other")
    hub.front.script = lambda handler: handler.refuse(401, "GatedRepo")
    assert "HF_TOKEN" in fails("access_denied", "load", "hf://org/name")


@pytest.mark.parametrize("budget", ["8MiB", "512MiB"])
def test_a_loop_over_the_keys_does_not_end_quietly_after_wrong_bytes(hub, model, monkeypatch, budget):
    monkeypatch.setenv("MEGA_MEMORY_BUDGET", budget)
    flip_byte(model.shard(3), 1000)
    with mega_open(model.url, "numpy") as opened:
        with pytest.raises(CorruptError):
            list(map(opened.get_tensor, opened.keys()))
        with pytest.raises(CorruptError):
            opened.get_tensor("layers.3.w0")
