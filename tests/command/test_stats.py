"""Statistics, the line that names a load's limit, traces, and shell completions."""

import collections
import itertools
import json
import os
import subprocess
from pathlib import Path

import pytest
from mega_loader import NotFoundError, load_state_dict, mega_open
from support.command import fails, mega, run

STAGES = ["calls", "network", "disk_reads", "disk_writes", "hashing", "decoding", "copies"]
SIZE = 400_000


@pytest.fixture
def small(publish):
    """Each reply leaves in one piece, so that a busy machine makes no straggler whose rest is asked for again."""
    return publish("small", size=SIZE // 4)


def counts(activity):
    return activity["operations"], activity["bytes"], activity["errors"]


def last_line(*arguments, **env):
    done = run("load", *arguments, **env)
    assert done.returncode == 0, done.stderr
    return done.stdout.splitlines()[-1]


def read_trace(path="trace.json"):
    """Each stage's operations, once they are checked against Chrome's format."""
    events = json.loads(Path(path).read_text())["traceEvents"]
    stages = {event["pid"]: event["args"]["name"].replace(" ", "_") for event in events if event["ph"] == "M"}
    assert list(stages.values()) == STAGES
    spans, tracks = {stage: [] for stage in STAGES}, collections.defaultdict(list)
    for event in (event for event in events if event["ph"] != "M"):
        assert event["ph"] == "X" and event["name"] and event["ts"] >= 0 and event["dur"] >= 0
        spans[stages[event["pid"]]].append(event)
        tracks[event["tid"]].append(event)
    for track in tracks.values():
        assert len({event["pid"] for event in track}) == 1
        times = sorted((event["ts"], event["ts"] + event["dur"]) for event in track)
        assert all(end <= start for (_, end), (start, _) in itertools.pairwise(times))
    return spans


def covered(spans):
    """The microseconds in which at least one was under way."""
    total = until = 0
    for start, end in sorted((span["ts"], span["ts"] + span["dur"]) for span in spans):
        total, until = total + max(0, end - max(start, until)), max(until, end)
    return total


def test_counts_are_the_store_s_own_cold_and_warm(store, small):
    cold = mega("load", small.url)["stats"]
    assert (cold["requests"], cold["bytes_fetched"], cold["retries"]) == (store.stats["requests"], store.moved, 0)
    assert counts(cold["network"]) == (store.stats["requests"], store.moved, 0)
    assert counts(cold["calls"]) == (2, SIZE, 0)
    size = small.size + (small.folder / "model.safetensors.index.json").stat().st_size
    assert cold["disk_writes"]["bytes"] == size and cold["bytes_from_cache"] == 0

    store.reset()
    warm = mega("load", small.url)["stats"]
    assert counts(warm["network"]) == (store.stats["requests"], store.moved, 0) == (1, 0, 0)
    assert warm["bytes_from_cache"] == SIZE and warm["hashing"]["bytes"] == size
    assert warm["disk_reads"]["bytes"] >= size and counts(warm["disk_writes"]) == (0, 0, 0)


def test_each_refusal_is_one_error_of_the_network_and_none_of_the_call(store, small):
    refusals = [(503, "SlowDown"), (500, "InternalError")]

    def refuse_two(handler):
        return handler.asked.is_listing and refusals and handler.refuse(*refusals.pop())

    store.script = refuse_two
    stats = mega("load", small.url)["stats"]
    assert counts(stats["network"]) == (store.stats["requests"] + 2, store.moved, 2)
    assert stats["retries"] == 2 and counts(stats["calls"]) == (2, SIZE, 0)


def test_python_fills_stats_and_writes_a_trace(store, small):
    stats = {}
    load_state_dict(small.url, framework="numpy", stats=stats, trace="trace.json")
    assert counts(stats["network"]) == (store.stats["requests"], store.moved, 0)
    assert stats["calls"]["bytes"] == SIZE
    assert len(read_trace()["network"]) == store.stats["requests"]
    assert stats.keys() == {*mega("inspect", small.url)["stats"], "verified", "version", "stale", "routes"}


def test_python_has_both_after_a_failure(store):
    stats = {}
    with pytest.raises(NotFoundError):
        load_state_dict("s3://models/absent/", framework="numpy", stats=stats, trace="trace.json")
    assert counts(stats["calls"]) == (1, 0, 1) and counts(stats["network"]) == (store.stats["requests"], 0, 0)
    assert len(read_trace()["network"]) == store.stats["requests"]


def test_an_open_model_counts_as_it_goes(small):
    with mega_open(small.url, framework="numpy") as model:
        assert counts(model.stats()["calls"]) == (1, 0, 0)
        tensor = model.get_tensor("layers.1.w0")
        assert counts(model.stats()["calls"]) == (2, tensor.nbytes, 0)


def test_a_slow_store_is_named_as_the_limit(store, publish):
    # The cache is left out, since a busy disk can take any time to sync.
    tiny = publish("tiny", size=100)
    store.set(latency_ms=400)
    assert last_line(tiny.url, MEGA_CACHE_LIMIT=0).startswith("limited by waiting for the store: ")
    store.set(latency_ms=0, conn_mbps=0.5)
    assert last_line(publish("slow").url, MEGA_CACHE_LIMIT=0).startswith("limited by the network: busy for ")


def test_a_load_that_fetches_nothing_is_limited_by_something_local(small):
    mega("prefetch", small.url)
    local = ("limited by reading from the disk", "limited by hashing", "limited by copying into memory")
    assert last_line(small.url, MEGA_OFFLINE=1).startswith(local)
    assert last_line(small.folder).startswith(local)


def test_a_trace_has_every_operation_and_agrees_with_the_statistics(store, model):
    store.set(latency_ms=20)
    for busy in ("network", "disk_writes", "copies"), ("disk_reads", "hashing"):
        stats = mega("load", model.url, "--trace", "trace.json")["stats"]
        trace = read_trace()
        assert [span["name"] for span in trace["calls"]] == ["open", "read"]
        assert all(trace[stage] for stage in busy)
        # A cold load may leave writes, or the slower of two requests, under way.
        for stage in ("calls", "disk_reads", "hashing"):
            spans, activity = trace[stage], stats[stage]
            assert len(spans) == activity["operations"]
            assert sum(span["dur"] for span in spans) == round(activity["work_seconds"] * 1e6)
            assert covered(spans) == round(activity["busy_seconds"] * 1e6)
            if activity["busy_seconds"]:
                assert activity["busy_bandwidth"] == pytest.approx(activity["bytes"] / activity["busy_seconds"], abs=1)


def test_a_failure_gets_its_trace(store, small):
    store.script = lambda handler: handler.asked.is_bulk and handler.refuse(403, "AccessDenied")
    fails("access_denied", "load", small.url, "--trace", "trace.json")
    trace = read_trace()
    assert [span["name"] for span in trace["calls"]] == ["open", "read"]
    assert f"{small.url}model.safetensors.index.json" in {span["name"] for span in trace["network"]}


def test_a_trace_holds_no_secret_of_a_url(store, small):
    path = f"models/small/{small.shard(1).name}"

    def redirect(handler):
        is_first = path in handler.path and "first-secret" in handler.path
        return is_first and handler.redirect(f"/{path}?Signature=second-secret")

    store.script = redirect
    url = f"{store.url.replace('://', '://user:third-secret@')}/models/small/?X-Amz-Signature=first-secret"
    mega("load", url, "--trace", "trace.json")
    assert any("second-secret" in request.path for request in store.log)
    assert any(span["name"].endswith(path) for span in read_trace()["network"])
    assert "secret" not in Path("trace.json").read_text()


def test_a_trace_that_cannot_be_written_is_refused_before_any_request(store, small):
    assert "absent/trace.json" in fails("not_found", "load", small.url, "--trace", "absent/trace.json")
    with pytest.raises(NotFoundError, match=r"absent/trace\.json"):
        load_state_dict(small.url, framework="numpy", trace="absent/trace.json")
    assert not store.log


@pytest.mark.parametrize(
    ("typed", "offered"),
    [("pre", ["prefetch"]), ("cache p", ["prune", "pin"]), ("load --trac", ["--trace"]), ("completions z", ["zsh"])],
)
def test_bash_completes(typed, offered):
    Path("script").write_text(run("completions", "bash").stdout)
    press_tab = """
        source ./script
        COMP_WORDS=(mega "$@") COMP_CWORD=$#
        [[ $(complete -p mega) =~ -F\\ ([^ ]+) ]]
        "${BASH_REMATCH[1]}" mega "${COMP_WORDS[-1]}" "${COMP_WORDS[-2]}"
        echo "${COMPREPLY[@]}"
    """
    command = ["bash", "-c", press_tab, "bash", *typed.split()]
    assert subprocess.check_output(command, env={"PATH": os.defpath}, text=True).split() == offered


@pytest.mark.parametrize("shell", ["zsh", "fish", "elvish", "powershell"])
def test_other_shells_get_a_script_whatever_the_settings(shell):
    done = run("completions", shell, MEGA_CACHE_LIMIT="nonsense")
    assert done.returncode == 0 and "prefetch" in done.stdout and "max-bandwidth" in done.stdout
