"""`mega prefetch` with a list, and with `--watch`."""

import contextlib
import json
import os
import re
import signal
import socket
import subprocess
import threading
import time
from pathlib import Path

import pytest
from support.command import fails, listed, mega, names, prefetch, run
from support.machine import on_two_cores
from support.models import SMALL, contents, flip_byte, write_model

LIST = Path("models.txt")
OFTEN = ("--interval", "50ms")
SECRET = "hush0hush"


def write_list(*lines):
    """By rename, so that it is never seen half written."""
    Path("draft").write_text("".join(f"{line}\n" for line in lines))
    os.replace("draft", LIST)


def pinned():
    return sorted(names(model for model in listed() if model["pinned"]))


def wait_for_rounds(watcher, store, count=3):
    """Each round of a model that has not changed is one listing."""
    before = len(store.log)
    watcher.wait(lambda: sum(request.is_listing for request in store.log[before:]) > count)


@contextlib.contextmanager
def between_rounds(store):
    """Keeps a request waiting, and so the command, which makes one at a time while nothing changes."""
    arrived, gate = threading.Event(), threading.Event()
    store.script = lambda _: arrived.set() or not gate.wait(60)
    assert arrived.wait(60)
    yield
    gate.set()


@pytest.mark.parametrize("encoding, end", [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n")])
def test_a_list_may_have_comments_and_come_from_any_editor(publish, encoding, end):
    a, b, c = publish("a"), publish("модель#2"), publish("with space")
    lines = ["# models", "", f"  {b.url}\t# a comment", " ", f"#{a.url}absent", f"{c.url} ", b.url]
    LIST.write_bytes(end.join(lines).encode(encoding))
    done = mega("prefetch", a.url, "--list", LIST)["models"]
    assert [model["source"] for model in done] == [a.url, b.url, c.url]
    assert [contents(model["path"]) for model in done] == [contents(model.folder) for model in (a, b, c)]


def write_variants(store):
    folder = store.root / "models/both"
    write_model(store.root / "draft", 1, 1, 1000)
    folder.mkdir()
    for variant in ("fp16", "bf16"):
        (folder / f"model.{variant}.safetensors").hardlink_to(next(store.root.glob("draft/*.safetensors")))
    return "s3://models/both/"


def test_a_line_s_variant_is_ahead_of_the_flag(store):
    url = write_variants(store)
    write_list(f"{url} --variant fp16  # small", url)
    done = mega("prefetch", "--list", LIST, "--variant", "bf16")["models"]
    assert [[*contents(model["path"])] for model in done] == [["model.fp16.safetensors"], ["model.bf16.safetensors"]]


@pytest.mark.parametrize("mode", [[], ["--watch"]], ids=["once", "watch"])
@pytest.mark.parametrize(
    "text, cause",
    [
        (b"s3://models/a/\r\n\r\nURL --variant", "line 3"),
        (b"URL --variant a b", "line 1"),
        (b"# first\nURL --pin", "line 2"),
        (b"--variant fp16", "line 1"),
        (b"URL\n\xff\xff\n", "UTF-8"),
        (b"URL\n#" + b"x" * (1 << 20), "1 MiB"),
    ],
    ids=["no variant", "two variants", "another option", "no source", "not text", "too large"],
)
def test_a_broken_list_is_named_and_nothing_is_done(store, mode, text, cause):
    LIST.write_bytes(text.replace(b"URL", f"{store.url}/models/a/?X-Amz-Signature={SECRET}".encode()))
    message = fails("invalid_argument", "prefetch", "--list", LIST, *mode)
    assert LIST.name in message and cause in message and SECRET not in message and not store.log


@pytest.mark.parametrize("mode", [[], ["--watch"]], ids=["once", "watch"])
def test_a_missing_list_is_an_error_that_unpins_nothing(publish, mode):
    prefetch(publish("a").url, "--pin")
    assert LIST.name in fails("not_found", "prefetch", "--list", LIST, "--pin", "--unpin-others", *mode)
    assert pinned() == ["a"]


@pytest.mark.parametrize(
    "arguments, culprit",
    [
        ("--unpin-others", "--pin"),
        ("--interval 5s", "--watch"),
        ("--listen 127.0.0.1:0", "--watch"),
        ("--watch --to copy", "--to"),
        ("--watch --include x", "--include"),
        ("--watch --interval 0", "--interval"),
        ("--watch --interval soon", "--interval"),
        ("--watch --listen 9464", "--listen"),
        ("--watch --listen 127.0.0.1:99999", "--listen"),
    ],
)
def test_wrong_arguments_are_refused_before_any_request(store, arguments, culprit):
    assert culprit in fails("invalid_argument", "prefetch", "s3://models/a/", *arguments.split()) and not store.log


def test_a_port_that_is_taken_is_named(store):
    address = store.url.removeprefix("http://")
    assert address in fails("io", "prefetch", "s3://models/a/", "--watch", "--listen", address) and not store.log


def test_the_list_becomes_the_whole_set_of_pins_though_the_others_take_its_room(store, publish, room_for):
    room_for(2)
    a, b, c = map(publish, "abc")
    mega("prefetch", a.url, b.url, "--pin")
    write_list(c.url, b.url.rstrip("/"))
    fails("no_space", "prefetch", "--list", LIST, "--pin")
    store.reset()
    mega("prefetch", "--list", LIST, "--pin", "--unpin-others")
    assert sorted(names(listed())) == pinned() == ["b", "c"] and store.moved < 1.2 * SMALL
    write_list("# none")
    assert mega("prefetch", "--list", LIST, "--pin", "--unpin-others")["models"] == []
    assert pinned() == [] and len(listed()) == 2


def test_a_variant_that_is_not_listed_is_unpinned(store):
    url = write_variants(store)
    prefetch(url, "--variant", "fp16", "--pin")
    prefetch(url, "--variant", "BF16", "--pin", "--unpin-others")
    assert {model["variant"]: model["pinned"] for model in listed()} == {"fp16": False, "bf16": True}


def test_a_listed_model_keeps_its_pin_when_its_prefetch_fails(store, publish):
    url = publish("a").url
    prefetch(url, "--pin")
    store.script = lambda handler: handler.refuse(403, "AccessDenied")
    fails("access_denied", "prefetch", url, "--pin", "--unpin-others")
    assert pinned() == ["a"]


def test_a_folder_is_printed_when_it_changes_and_an_unchanged_model_costs_a_listing(store, publish, watch):
    first = contents(publish("a").folder)
    watcher = watch("s3://models/a/", "--pin", *OFTEN, listen=())
    assert contents(watcher.folders(1)[0]) == first
    store.reset()
    wait_for_rounds(watcher, store)
    assert not store.asked_for and len(watcher.out) == len(watcher.err) == watcher.said("is at version") == 1
    second = contents(publish("next").folder)
    with between_rounds(store):
        (store.root / "models/a").rename(store.root / "models/old")
        (store.root / "models/next").rename(store.root / "models/a")
    assert [contents(folder) for folder in watcher.folders(2)] == [first, second]
    states = [(True, True, False), (False, False, True)]
    watcher.wait(lambda: sorted([(m["pinned"], m["in_use"], m["old"]) for m in listed()], reverse=True) == states)


def test_json_is_one_object_a_line(publish, watch):
    models = [publish("a"), publish("b")]
    watcher = watch(*(model.url for model in models), "s3://models/absent/", "--json", *OFTEN)
    watcher.wait(lambda: len(watcher.out) >= 2 and watcher.said("absent") >= 2)
    lines = sorted(map(json.loads, watcher.out), key=lambda line: line["models"][0]["source"])
    for model, line in zip(models, lines, strict=True):
        [entry] = line["models"]
        assert entry["source"] == model.url and contents(entry["path"]) == contents(model.folder)
        assert line.keys() == {"time", "models", "stats"} and line["stats"]["bytes_fetched"] >= model.size


def test_the_list_is_followed_between_checks_and_what_is_listed_is_held(store, publish, watch):
    a, b = publish("a"), publish("b")
    write_list(a.url)
    watcher = watch("--list", LIST)
    watcher.folders(1)
    assert mega("cache", "prune", "--to", 0)["removed"] == [] and pinned() == []
    store.reset()
    write_list(b.url)
    assert contents(watcher.folders(2)[1]) == contents(b.folder)
    assert names(mega("cache", "prune", "--to", 0)["removed"]) == ["a"]
    assert a.url not in watcher.get("/metrics")[1]
    assert sum("list-type" in request.path for request in store.log) <= 2


def test_a_model_that_leaves_the_list_makes_room_for_the_next(publish, room_for, watch):
    room_for(1)
    a, b = publish("a"), publish("b")
    write_list(a.url)
    watcher = watch("--list", LIST, "--pin", "--unpin-others", *OFTEN)
    watcher.folders(1)
    write_list(b.url)
    watcher.folders(2)
    assert names(listed()) == pinned() == ["b"] and not watcher.said("error")


def test_a_list_that_breaks_keeps_the_last_with_one_warning(store, publish, watch):
    a, b = publish("a"), publish("b")
    write_list(a.url)
    watcher = watch("--list", LIST, "--pin", "--unpin-others", *OFTEN)
    watcher.folders(1)
    for count, spoil in enumerate([LIST.unlink, lambda: write_list(f"{b.url} --oops")], 1):
        spoil()
        watcher.wait(lambda count=count: watcher.said("warning") >= count)
        wait_for_rounds(watcher, store)
        assert watcher.said("warning") == watcher.said(LIST.name) == count
        assert watcher.is_ready() and names(listed()) == pinned() == ["a"]
    write_list(b.url)
    watcher.wait(lambda: pinned() == ["b"])


def test_a_source_that_is_misspelt_keeps_old_pins_on_until_it_is_mended(store, publish, watch):
    prefetch(publish("old").url, "--pin")
    url = publish("a").url
    write_list("s4://models/a/", url)
    watcher = watch("--list", LIST, "--pin", "--unpin-others", *OFTEN)
    watcher.folders(1)
    wait_for_rounds(watcher, store)
    assert pinned() == ["a", "old"] and watcher.get("/ready") == (503, "not cached: s4://models/a/\n")
    write_list(url)
    watcher.wait(lambda: pinned() == ["a"])


def test_a_model_that_fails_is_named_and_tried_again_and_stops_no_other(store, publish, watch):
    late, a = "s3://models/late/", publish("a")
    watcher = watch(late, a.url, *OFTEN)
    watcher.folders(1)
    watcher.wait(
        lambda: watcher.of(late, "failures_total") >= 2 and watcher.said(f"error: there is nothing at `{late}")
    )
    status, text = watcher.get("/ready")
    assert status == 503 and late in text and a.url not in text and watcher.get("/live")[0] == 200
    assert watcher.metrics()["mega_watch_ready"] == 0 and watcher.of(a.url, "failures_total") == 0
    assert [watcher.of(source, "ready") for source in (late, a.url)] == [0, 1]
    assert watcher.of(late, "last_success_timestamp_seconds") == 0
    publish("draft").folder.rename(store.root / "models/late")
    watcher.wait(watcher.is_ready)
    assert watcher.metrics()["mega_watch_ready"] == 1


def test_a_failure_is_tried_again_after_a_pause_that_doubles_and_is_not_the_interval(store, watch):
    began, watcher = time.monotonic(), watch("s3://models/absent/", "--interval", "1h")
    watcher.wait(lambda: watcher.said("error:") >= 3)
    assert time.monotonic() - began > 0.9 * (1 + 2)


def test_ready_waits_for_the_last_byte_and_outlasts_a_refresh_that_fails(store, model, watch):
    gate, began = threading.Event(), int(time.time())
    store.script = lambda handler: handler.asked.is_bulk and model.shard(3).name in handler.path and not gate.wait(60)
    watcher = watch(model.url, *OFTEN, MEGA_STALL_TIMEOUT=60)
    watcher.wait(lambda: 0 < watcher.metrics()["mega_watch_pending_bytes"] < model.size / 2)
    assert not watcher.is_ready() and watcher.get("/live")[0] == 200 and not watcher.out
    gate.set()
    watcher.wait(watcher.is_ready)
    assert contents(watcher.folders(1)[0]) == contents(model.folder)
    assert began <= watcher.of(model.url, "last_success_timestamp_seconds") <= time.time()
    store.script = lambda handler: handler.refuse(403, "AccessDenied")
    watcher.wait(lambda: watcher.of(model.url, "failures_total"))
    assert watcher.is_ready() and watcher.metrics()["mega_watch_pending_bytes"] == 0 and listed()[0]["in_use"]


def test_a_list_from_a_pipe_is_read_once(store, publish, watch):
    url = publish("a").url
    os.mkfifo("list")
    watcher = watch("--list", "list", *OFTEN, listen=())
    Path("list").write_text(url)
    watcher.folders(1)
    wait_for_rounds(watcher, store)


def test_an_outage_leaves_the_node_ready_and_is_no_success(store, publish, watch):
    url = publish("a").url
    watcher = watch(url, *OFTEN, MEGA_RETRY_TIMEOUT=0.1)
    watcher.folders(1)
    store.set(down=True)
    watcher.wait(lambda: watcher.said("using the cached one"))
    later = int(time.time()) + 1
    watcher.wait(lambda: time.time() > later)
    rounds = watcher.said("using the cached one")
    watcher.wait(lambda: watcher.said("using the cached one") > rounds + 1)
    assert watcher.is_ready() and watcher.of(url, "last_success_timestamp_seconds") < later


def test_a_model_that_has_left_the_cache_and_cannot_be_fetched_is_not_ready(store, publish, watch):
    url = publish("a").url
    watcher = watch(url, *OFTEN)
    watcher.folders(1)
    store.script = lambda handler: handler.refuse(403, "AccessDenied")
    watcher.wait(lambda: watcher.of(url, "failures_total"))
    mega("cache", "rm", "--force", url)
    failures = watcher.of(url, "failures_total")
    watcher.wait(lambda: watcher.of(url, "failures_total") > failures + 1)
    assert not watcher.is_ready() and watcher.of(url, "ready") == 0


def test_a_model_that_is_removed_by_force_is_fetched_again(store, publish, watch):
    a = publish("a")
    watcher = watch(a.url, "--pin", *OFTEN)
    [folder] = watcher.folders(1)
    with between_rounds(store):
        mega("cache", "rm", "--force", a.url)
        assert not folder.exists()
    watcher.wait(lambda: pinned() == ["a"])
    assert contents(folder) == contents(a.folder) and listed()[0]["in_use"]


def test_only_the_first_round_verifies(store, publish, watch):
    a = publish("a")
    folder = prefetch(a.url)
    flip_byte(folder / a.shard(1).name, 100_000)
    watcher = watch(a.url, "--verify", *OFTEN)
    assert contents(watcher.folders(1)[0]) == contents(a.folder)
    with between_rounds(store):
        flip_byte(folder / a.shard(2).name, 100_000)
        store.reset()
    wait_for_rounds(watcher, store)
    assert not store.asked_for


def test_metrics_are_the_cache_s_and_the_watch_s_in_prometheus_s_format(store, publish, room_for, watch):
    # Without a limit, that gauge moves with the disk's free space.
    room_for(3)
    odd, both = publish('say "a\\b"').url, write_variants(store)
    write_list(odd, f"{both} --variant fp16", f"{both} --variant bf16")
    watcher = watch("--list", LIST)
    watcher.wait(watcher.is_ready)
    text = watcher.get("/metrics")[1]
    assert text.startswith(run("cache", "metrics").stdout)
    assert [watcher.of(both, "ready", variant) for variant in ("fp16", "bf16")] == [1, 1]
    assert watcher.of(r"s3://models/say \"a\\b\"/", "ready") == 1
    types = dict(re.findall(r"^# TYPE (\w+) (\w+)$", text, re.MULTILINE))
    label = r'"(?:[^"\\\n]|\\["\\n])*"'
    for line in text.splitlines():
        sample = re.fullmatch(rf"(\w+)(?:\{{source={label},variant={label}(?:,version={label})?\}})? \d+", line)
        assert line.startswith("# ") or types[sample[1]] == ("counter" if sample[1].endswith("_total") else "gauge")


def test_probes_are_answered_while_every_receiver_waits_for_the_disk(machine, large, watch):
    watcher = watch(large.url, preexec_fn=on_two_cores, **machine.env("stuck_disk"))
    watcher.wait(lambda: machine.log.exists() and machine.log.read_text().count("stuck_threads") == 2)
    assert watcher.get("/live")[0] == 200 and not watcher.is_ready()


def test_the_server_outlasts_odd_and_idle_clients(watch):
    write_list()
    watcher = watch("--list", LIST)
    address = ("127.0.0.1", watcher.port)
    with socket.create_connection(address), socket.create_connection(address, 60) as odd:
        odd.sendall(b"\x16\x03\x01 not HTTP\r\n\r\n")
        assert odd.recv(100).startswith(b"HTTP/1.1 400")
        assert [watcher.get(path)[0] for path in ("/", "/ready?verbose", "/live")] == [404, 200, 200]
        assert watcher.get("/ready", "HEAD") == (200, "") and watcher.get("/ready", "POST")[0] == 405


@pytest.mark.parametrize(
    "source",
    [
        f"http://HOST/models/NAME/?X-Amz-Signature={SECRET}",
        f"http://ann:{SECRET}@HOST/models/NAME/",
        f"http://ann:{SECRET}@127.0.0.1:port/models/NAME/",
        f"htp://ann:{SECRET}@HOST/models/NAME/",
        f"HOST/models/NAME/?X-Amz-Signature={SECRET}",
    ],
    ids=["signed", "password", "wrong port", "wrong scheme", "no scheme"],
)
def test_no_secret_of_a_url_is_shown(store, publish, watch, source):
    publish("a")
    source = source.replace("HOST", store.url.removeprefix("http://"))
    write_list(source.replace("NAME", "a"), source.replace("NAME", "absent"))
    watcher = watch("--list", LIST, "--json", "--verbose", "--pin", "--unpin-others", *OFTEN)
    is_right = source.startswith("http://") and ":port" not in source
    watcher.wait(lambda: watcher.said("error:") >= 2 and len(watcher.out) == is_right)
    shown = [*watcher.out, *watcher.err, watcher.get("/ready")[1], watcher.get("/metrics")[1]]
    assert not [text for text in shown if SECRET in text]


def test_a_signature_that_is_renewed_in_the_list_moves_no_weights_and_keeps_the_pin(store, publish, watch):
    publish("a")
    url = f"{store.url}/models/a/"
    write_list(f"{url}?X-Amz-Signature=first")
    watcher = watch("--list", LIST, "--pin", "--unpin-others", *OFTEN)
    watcher.folders(1)
    store.reset()
    write_list(f"{url}?X-Amz-Signature=second")
    watcher.wait(lambda: any("second" in request.path for request in store.log) and watcher.is_ready())
    assert not any(request.is_bulk for request in store.log) and pinned() == ["a"] and watcher.of(url, "ready") == 1


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT], ids=["TERM", "INT"])
def test_a_signal_ends_the_first_process_of_a_container(publish, watch, number):
    contain = ["unshare", "--map-root-user", "--pid", "--fork", "--kill-child"]
    if subprocess.run([*contain, "true"]).returncode:
        pytest.skip("this system allows no user namespaces, so nothing can be process 1")
    watcher = watch(publish("a").url, launch=lambda command, **options: subprocess.Popen(contain + command, **options))
    watcher.folders(1)
    first = int(Path(f"/proc/{watcher.process.pid}/task/{watcher.process.pid}/children").read_text())
    assert f"NSpid:\t{first}\t1\n" in Path(f"/proc/{first}/status").read_text()
    os.kill(first, number)
    assert watcher.process.wait(60) == 128 + number and not listed()[0]["in_use"]
