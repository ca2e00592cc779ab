"""What a load costs the store, as the server counts it."""

import signal
import time

import pytest
from servers.stores import unused_port
from support.command import fails, finish, load, mega, result, start_load, wait_until
from support.models import BLOCK, size_of, write_model

pytestmark = pytest.mark.alone


def test_a_cold_load_moves_the_model_once(store, large):
    loaded = load(large.url)
    assert loaded["tensors"] == large.digests
    assert large.size <= store.moved <= 1.03 * large.size
    assert loaded["stats"]["requests"] == store.stats["requests"]
    # This store publishes no checksums.
    assert (loaded["backend"], loaded["verified"]) == ("nogds", False)


def test_a_warm_load_makes_one_request_and_moves_nothing(store, large):
    load(large.url)
    store.reset()
    loaded = load(large.url)
    assert loaded["tensors"] == large.digests
    assert (store.stats["requests"], store.moved) == (1, 0)
    assert (loaded["stats"]["bytes_fetched"], loaded["stats"]["bytes_from_cache"]) == (0, 210_000_000)


@pytest.mark.parametrize("name", ["", "/model.safetensors.index.json", "/model-00002-of-00003.safetensors"])
def test_every_spelling_of_a_source_is_warm_after_one_load(store, model, name):
    load(model.url)
    store.reset()
    loaded = load("s3://models/llama" + name)
    assert loaded["tensors"] and loaded["tensors"].items() <= model.digests.items()
    assert store.stats["requests"] <= 2 and store.moved <= 2 * 256


@pytest.mark.parametrize("outage", [{"down": True}, {"error_rate": 1}, {"latency_ms": 30_000}, "closed"], ids=str)
def test_a_cached_model_loads_while_the_store_is_down(store, large, outage):
    load(large.url)
    if outage == "closed":
        store.set(down=True)
        store.__exit__()
    else:
        store.set(**outage)
    # A store that is merely silent gets the whole stall time.
    loaded = load(large.url, **({"MEGA_STALL_TIMEOUT": 2} if "latency_ms" in outage else {}))
    assert loaded["tensors"] == large.digests
    assert loaded["stats"]["seconds"] < 5
    assert "warning: cannot check `s3://models/llama/` for a newer version" in loaded["stderr"]


def test_another_endpoint_does_not_share_the_cache(model):
    load(model.url)
    fails(
        "unreachable", "load", model.url, AWS_ENDPOINT_URL=f"http://127.0.0.1:{unused_port()}", MEGA_RETRY_TIMEOUT=0.2
    )


def test_four_processes_share_one_copy(store, large):
    processes = [start_load(large.url) for _ in range(4)]
    assert [result(process)["tensors"] for process in processes] == [large.digests] * 4
    assert store.moved <= 1.1 * large.size


def test_a_run_killed_at_80_percent_refetches_only_the_rest(store):
    folder = store.root / "models/big"
    digests = write_model(folder, shards=4, tensors=10, size=20_000_000)
    store.set(latency_ms=30, conn_mbps=90)
    process = start_load("s3://models/big")
    wait_until(lambda: store.stats["body_bytes"] >= 0.8 * size_of(folder))
    process.kill()
    assert finish(process).returncode == -signal.SIGKILL
    store.reset()
    assert load("s3://models/big")["tensors"] == digests
    assert store.moved <= 0.4 * size_of(folder)


def test_inspect_reads_only_headers(store, large):
    tensors = mega("inspect", large.url)["tensors"]
    assert tensors == {name: {"dtype": "I16", "shape": [3_500_000]} for name in large.digests}
    assert store.moved < 3 * 70_000
    store.reset()
    assert mega("inspect", large.url)["tensors"] == tensors
    assert (store.stats["requests"], store.moved) == (1, 0)


@pytest.mark.parametrize("command", ["load", "prefetch"])
def test_include_fetches_only_the_blocks_that_it_needs(store, large, command):
    mega("inspect", large.url)
    store.reset()
    mega(command, large.url, "--include", "layers.2.w4", "--include", "*.3.w[0]")
    # Bytes 28.0 to 35.0 million of one shard, and 0 to 7.0 million of another.
    asked = {(int(r.path.split("-")[1]), at // BLOCK) for r in store.log if r.is_bulk for at in r.range[::BLOCK]}
    assert asked == {(2, 6), (2, 7), (2, 8), (3, 0), (3, 1)}
    assert 5 * BLOCK <= store.moved < 5 * BLOCK + 100
    loaded = load(large.url, "--include", "layers.2.w4", MEGA_OFFLINE=1)
    assert loaded["tensors"] == {"layers.2.w4": large.digests["layers.2.w4"]}


@pytest.mark.parametrize("most", [1, 3])
def test_concurrency_has_the_limit_that_was_set(store, model, most):
    in_flight, peaks = [], []

    def count(handler):
        in_flight.append(1)
        peaks.append(len(in_flight))
        time.sleep(0.05)
        in_flight.pop()

    store.script = count
    assert load(model.url, MEGA_CONCURRENCY=most)["tensors"] == model.digests
    assert max(peaks) == most
