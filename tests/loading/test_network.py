"""Stores that stall, cut, throttle, redirect and change."""

import collections
import gzip
import itertools
import os
import re
import threading
import time

import pytest
from mega_loader import OfflineError, load_state_dict
from servers.faults import PLACES, with_body
from servers.stores import Store, published
from support.command import fails, load, on_terminal, prefetch, run
from support.models import BLOCK, cached_files, hash_arrays, hashes, read_digests, write_model

pytestmark = pytest.mark.alone

QUICK = {"MEGA_STALL_TIMEOUT": 0.3, "MEGA_RETRY_TIMEOUT": 1}


def on_bulk_request(store, number, action):
    """Calls `action` with the handler of the request for blocks with this `number`."""
    count = itertools.count(1)
    store.script = lambda handler: handler.asked.is_bulk and next(count) == number and action(handler)


def test_progress_renews_the_timeouts(store):
    digests = write_model(store.root / "models/m", shards=1, tensors=1, size=4_000_000)
    replies = itertools.count()

    def drip_and_then_cut(handler, data, _):
        """The first reply lasts five timeouts, and the first twenty are cut."""
        number = next(replies)
        for at in range(0, 1_000_000, 20_000) if number == 0 else [0]:
            handler.wfile.write(data[at : at + 20_000] if number < 20 else data)
            time.sleep(0.04 * (number == 0))

    store.script = with_body(drip_and_then_cut)
    loaded = load("s3://models/m", MEGA_STALL_TIMEOUT=0.4, MEGA_RETRY_TIMEOUT=0.4)
    assert loaded["tensors"] == digests and loaded["stats"]["retries"] >= 20
    assert [request.range.start for request in store.log if request.is_bulk][1] >= 1_000_000


def test_the_rest_of_a_straggler_is_asked_for_again(store, large):
    stragglers, finished, count = [], [], itertools.count()

    def send(handler, data, start):
        is_straggler = next(count) == 5
        if is_straggler:
            stragglers.append(handler.asked)
        step = 2000 if is_straggler else 200_000
        for at in range(0, len(data), step):
            handler.wfile.write(data[at : at + step])
            time.sleep(0.02)
        finished.append(handler.asked)

    store.script = with_body(send)
    screen = on_terminal("load", large.url, MEGA_CONCURRENCY="16")
    shown = [float(number) for number in re.findall(rb"([\d.]+) MB of", screen)]
    assert len(shown) > 1 and shown == sorted(shown)
    # The straggler's reply is given up, and another brings the bytes that it had yet to send.
    [slow] = stragglers
    assert not any(asked is slow for asked in finished)
    assert any(asked.path == slow.path and asked.range.start in slow.range[1:] for asked in store.log)
    assert load(large.url, MEGA_OFFLINE=1)["tensors"] == large.digests


def test_throttling_is_waited_out_and_then_reported(store, model):
    store.set(error_rate=1)
    assert "503 SlowDown" in fails("throttled", "load", model.url, **QUICK)
    assert store.stats["requests"] < 12
    threading.Timer(1, store.set, kwargs={"error_rate": 0.3}).start()
    assert load(model.url)["tensors"] == model.digests


def test_pauses_grow_and_keep_ranges_from_retrying_in_step(store, model):
    times = collections.defaultdict(list)

    def refuse_four_times(handler):
        tries = times[handler.path, handler.asked.range]
        tries.append(time.monotonic())
        return len(tries) <= 4 and handler.refuse(429, "TooManyRequests")

    store.script = lambda handler: handler.asked.is_bulk and refuse_four_times(handler)
    assert load(model.url)["tensors"] == model.digests
    pauses = [tries[4] - tries[3] for tries in times.values() if len(tries) > 4]
    assert len(pauses) >= 9 and min(pauses) > 0.19 and max(pauses) - min(pauses) > 0.02


def test_a_server_that_ignores_ranges_only_later_is_read_right(store, model):
    on_bulk_request(store, 3, lambda _: store.set(ignore_range=True, cut_rate=0.2))
    assert load(model.url)["tensors"] == model.digests


@pytest.mark.parametrize("etag", [None, 'W/"same"'])
def test_without_a_strong_etag_nothing_is_trusted_across_runs(store, model, cache, etag):
    def weaken(handler):
        start = type(handler).start
        handler.start = lambda status, headers: start(handler, status, headers | ({"ETag": etag} if etag else {}))

    store.set(no_etag=True)
    store.script, source = weaken, f"{store.url}/models/llama/"
    assert load(source)["tensors"] == model.digests
    replaced = write_model(model.folder, seed=1)
    assert load(source)["tensors"] == replaced
    assert not any("if-match" in request.headers for request in store.log)
    assert len(cached_files(cache, larger_than=10_000)) == 3


@pytest.mark.parametrize("size", [2_500_000, 500_000], ids=["same size", "smaller"])
@pytest.mark.parametrize("place", PLACES)
def test_a_server_that_ignores_if_match_mixes_no_versions(store, model, place, size):
    """The smaller file is answered with 416. The hub's commit stays as it was, so its CDN is simply wrong."""
    count = itertools.count(1)

    def replace_after_two_ranges(handler):
        del handler.headers["If-Match"]
        if handler.asked.is_bulk and next(count) == 3:
            write_model(model.folder, size=size, seed=1)

    with published(place, store, model.folder) as source:
        store.script, source = replace_after_two_ranges, f"{source}/{model.shard(1).name}"
        if place == "hub":
            fails("changed" if size == 500_000 else "corrupt", "load", source, MEGA_CONCURRENCY=1)
        else:
            assert load(source, MEGA_CONCURRENCY=1)["tensors"] == read_digests(model.shard(1))


def test_a_writer_between_two_shards_is_caught_by_the_second_look(store, model, tmp_path):
    new, listings = write_model(tmp_path / "new", seed=1), itertools.count(1)

    def upload(*shards):
        for number in shards:
            (tmp_path / "new" / model.shard(number).name).replace(model.shard(number))

    upload(1)
    store.script = lambda handler: handler.asked.is_listing and next(listings) == 2 and upload(2, 3)
    assert load(model.url)["tensors"] == new
    assert load(model.url, MEGA_OFFLINE=1)["tensors"] == new


def test_a_model_that_keeps_changing_is_an_error_and_is_never_loaded_offline(store, model):
    listings = itertools.count(1)
    store.script = lambda handler: handler.asked.is_listing and next(listings) % 2 == 0 and model.shard(3).touch()
    assert model.shard(3).name in fails("changed", "load", model.url)
    fails("offline", "load", model.url, MEGA_OFFLINE=1)


def test_a_header_that_is_damaged_on_the_way_is_caught(store, model):
    def rename_tensor(handler):
        def body(file, start, end):
            handler.wfile.write(file.read(end).replace(b'"pt"', b'"tf"'))

        handler.body = body if handler.asked.range[:1] == range(1) and not handler.asked.is_bulk else original(handler)

    def original(handler):
        return lambda *arguments: type(handler).body(handler, *arguments)

    store.script = rename_tensor
    assert "two reads of its header differ" in fails("corrupt", "load", model.url)
    store.script = None
    assert load(model.url)["tensors"] == model.digests


def test_a_reply_with_another_range_is_not_used(store, model):
    on_bulk_request(store, 2, lambda handler: handler.headers.replace_header("Range", "bytes=9999990-9999999"))
    loaded = load(model.url)
    assert loaded["tensors"] == model.digests and loaded["stats"]["retries"] == 1


def test_a_range_that_a_proxy_has_compressed_is_not_taken_for_data(store, model):
    def compress(handler):
        start = type(handler).start
        handler.start = lambda status, headers: start(handler, status, headers | {"Content-Encoding": "gzip"})
        with_body(lambda _, data, __: handler.wfile.write(gzip.compress(data, 1)))(handler)

    store.script = lambda handler: handler.asked.is_bulk and compress(handler)
    done = run("load", model.url, "--include", "layers.1.w3", MEGA_RETRY_TIMEOUT=0.2)
    assert done.returncode == 1 and "gzip" in done.stderr


def test_redirects_are_followed_and_a_loop_ends(store, model, tmp_path):
    def relay(handler):
        if handler.path.startswith("/loop"):
            return handler.redirect(handler.path)
        if handler.path.startswith("/moved"):
            return handler.redirect(store.url + handler.path.removeprefix("/moved"), 307)
        if handler.path.startswith("/a/b/"):
            return handler.redirect("/moved" + handler.path.removeprefix("/a/b"), 308)
        return handler.redirect(f"../../a/b{handler.path}", 301)

    with Store(tmp_path / "nothing") as front:
        front.script = relay
        source = front.url.replace("://", "://me:secret@") + "/models/llama/"
        assert load(source)["tensors"] == model.digests
        assert all("authorization" in request.headers for request in front.log)
        assert not any(name in request.headers for request in store.log for name in ("authorization", "referer"))
        assert "redirects" in fails("unreachable", "load", f"{front.url}/loop/model.safetensors")


def test_a_redirect_takes_no_signature_or_session_token_elsewhere(store, model, tmp_path):
    with Store(tmp_path / "nothing") as front:
        front.script = lambda handler: handler.redirect(store.url + handler.path, 307)
        assert load(model.url, AWS_ENDPOINT_URL=front.url, AWS_SESSION_TOKEN="madeup")["tensors"] == model.digests
    for name in ("authorization", "x-amz-security-token"):
        assert all(name in it.headers for it in front.log) and not any(name in it.headers for it in store.log)


def test_an_expired_redirect_of_a_plain_url_is_followed_afresh(hub, store, model):
    count, check = itertools.count(), store.script

    def expire(handler):
        hub.ticket += handler.asked.is_bulk and next(count) in (2, 6)
        return check(handler)

    store.script = expire
    assert load(f"{hub.front.url}/org/name/resolve/{hub.commit}/", MEGA_CONCURRENCY=1)["tensors"] == model.digests
    assert hub.ticket == 2


def test_the_size_comes_from_a_ranged_get(store, model):
    store.set(forbid_head=True)
    assert load(f"{store.url}/models/llama/{model.shard(1).name}")["tensors"] == read_digests(model.shard(1))
    assert all(request.range for request in store.log if request.path.endswith(".safetensors"))


def test_an_expired_url_is_explained_and_keeps_its_progress(store, model):
    source, count = f"{store.url}/models/llama/{model.shard(1).name}?Expires=1&Signature=", itertools.count()
    store.set(forbid_head=True)
    store.script = lambda handler: handler.asked.is_bulk and next(count) and handler.refuse(403, "AccessDenied")
    assert "expired" in fails("access_denied", "load", source + "old", MEGA_CONCURRENCY=1)
    store.script = None
    loaded = load(source + "new")
    assert loaded["tensors"] == read_digests(model.shard(1))
    assert loaded["stats"]["bytes_from_cache"] > BLOCK - 1000


def test_a_single_file_overwritten_in_place_is_caught(store, model):
    path, last = model.shard(1), model.shard(1).stat().st_size - 1

    def overwrite_after_the_head(handler):
        def body(*arguments):
            with open(path, "r+b") as file:
                for offset in (1000, last):
                    os.pwrite(file.fileno(), b"x", offset)
            type(handler).body(handler, *arguments)
            del handler.body

        handler.body = body

    on_bulk_request(store, 3, overwrite_after_the_head)
    assert load(f"{store.url}/models/llama/{path.name}", MEGA_CONCURRENCY=1)["tensors"] == read_digests(path)


def test_a_list_of_sources_is_held_to_one_version(store, model, tmp_path, monkeypatch):
    monkeypatch.setenv("MEGA_SETTLE_TIME", "3")

    def read(**settings):
        urls = [model.url + model.shard(number).name for number in (1, 2, 3)]
        return hash_arrays(load_state_dict(urls, framework="numpy", **settings))

    assert read() == read(offline=True) == hashes(model.digests)
    new = write_model(tmp_path / "new", seed=1)
    uploads = [(tmp_path / "new" / model.shard(number).name, model.shard(number)) for number in (1, 2, 3)]
    os.replace(*uploads[0])
    load(model.url + model.shard(1).name)
    with pytest.raises(OfflineError, match="rest of this list"):
        read(offline=True)
    store.reset()
    lock = threading.Lock()

    def finish_upload_after_the_first_look(_):
        with lock:
            while len(store.log) > 3 and len(uploads) > 1:
                os.replace(*uploads.pop())

    store.script = finish_upload_after_the_first_look
    assert read() == hashes(new)


@pytest.mark.parametrize("status", [400, 200])
def test_a_file_with_no_extension_is_tried_before_the_usual_names(store, model, status):
    expected = read_digests(model.shard(1))
    model.shard(1).rename(store.root / "models/123")
    store.script = lambda handler: "123/" in handler.path and not handler.reply(status, b"<html></html>", "text/html")
    assert load(f"{store.url}/models/123")["tensors"] == expected
    store.script = lambda handler: handler.refuse(404 if "123/" in handler.path else 401, "No")
    fails("access_denied", "load", f"{store.url}/models/123")


def test_repeated_prefetches_without_an_etag_keep_one_copy(store, model, cache):
    store.set(no_etag=True)
    assert len({prefetch(f"{store.url}/models/llama/") for _ in range(3)}) == 1
    assert len({path.stat().st_ino for path in cache.rglob("*") if path.stat().st_size > BLOCK}) == 3
