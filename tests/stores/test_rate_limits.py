"""Stores that say how long to wait: the hub by `RateLimit`, and any other by `Retry-After`."""

import itertools
import time

import pytest
from servers.clouds import REMOTE, each
from support.command import fails, load, mega, warnings
from support.models import write_model


def waits(done):
    return [line for line in done["stderr"].splitlines() if "waiting for" in line]


@pytest.mark.sampled
@pytest.mark.parametrize(("quota", "seconds"), [("resolvers", 8), ("api", 3)])
def test_the_hubs_limit_is_waited_out_whatever_the_retry_timeout(hub, model, quota, seconds):
    hub.use_up(quota, seconds)
    loaded = load(model.url, MEGA_RETRY_TIMEOUT=seconds * 3 / 8)
    assert loaded["tensors"] == model.digests and 1 <= len(hub.refused) <= 3
    assert len(waits(loaded)) == 1 and "HF_TOKEN" in waits(loaded)[0]


@pytest.mark.parametrize("seconds", [200, 5000])
def test_a_warm_node_does_not_wait_for_the_hub(hub, model, seconds):
    load(model.url)
    hub.use_up("api", seconds)
    loaded = load(model.url)
    assert loaded["tensors"] == model.digests and loaded["stale"] and len(hub.refused) == 1
    assert "HF_TOKEN" in warnings(loaded)[0] and not waits(loaded)


def test_a_wait_that_is_too_long_fails_at_once_and_says_what_helps(hub, model):
    hub.use_up("resolvers", 5000)
    message = fails("throttled", "load", model.url)
    assert "1h 23m" in message and "set HF_TOKEN" in message and len(hub.refused) <= 4
    assert "set HF_TOKEN" not in fails("throttled", "load", model.url, HF_TOKEN="hf_madeup")
    link = f"{hub.front.url}/org/name/resolve/main/{model.shard(1).name}"
    assert "hf:// URL and set HF_TOKEN" in fails("throttled", "load", link)


def refuse_for(seconds, applies, refused):
    """A cloud's script that starts to refuse all requests at the first to which `applies`, and notes them."""
    deadline = None

    def script(call):
        nonlocal deadline
        if deadline is None and applies(call):
            deadline = time.monotonic() + seconds
        if deadline and time.monotonic() < deadline:
            refused.append(call)
            call.answer(429, headers={"retry-after": str(seconds)})

    return script


@pytest.mark.sampled
@each(*REMOTE)
def test_every_store_is_left_alone_for_as_long_as_it_asks(cloud, tmp_path):
    digests, refused = write_model(tmp_path / "one", 1, 3, 4_000_000), []
    source = cloud.upload(tmp_path / "one")
    cloud.script = refuse_for(1, lambda call: call.is_bulk, refused)
    assert load(source, MEGA_RETRY_TIMEOUT=0.3, MEGA_CONCURRENCY=2)["tensors"] == digests
    # Only the two ranges that were under way are refused. For each, WebHDFS is also asked whether the file has changed.
    assert 1 <= len(refused) <= (4 if cloud.kind == "webhdfs" else 2)


@each("s3")
def test_a_push_waits_too(cloud, tmp_path):
    digests, refused = write_model(tmp_path / "one", 1, 1, 1000), []
    cloud.script = refuse_for(1, lambda call: call.method == "PUT" and call.path.endswith(".safetensors"), refused)
    mega("push", tmp_path / "one", cloud.url("pushed/"), MEGA_RETRY_TIMEOUT=0.3)
    assert 1 <= len(refused) <= 3 and load(cloud.url("pushed/"))["tensors"] == digests


def test_a_moments_overload_does_not_cost_the_minute_that_minio_asks_for(store, model):
    count, began = itertools.count(), time.monotonic()
    busy = {"Retry-After": 60}
    store.script = lambda handler: handler.asked.is_bulk and next(count) == 1 and handler.refuse(503, "SlowDown", busy)
    loaded = load(model.url, MEGA_CONCURRENCY=2)
    assert loaded["tensors"] == model.digests and loaded["stats"]["retries"] == 1
    assert time.monotonic() - began < 60


@pytest.mark.parametrize("code", ["ThrottlingException", "RequestLimitExceeded", "KMS.ThrottlingException"])
def test_throttling_with_status_400_is_retried(store, model, code):
    count = itertools.count()
    store.script = lambda handler: next(count) in (0, 5) and handler.refuse(400, code)
    assert load(model.url)["tensors"] == model.digests
    store.script = lambda handler: handler.refuse(400, code)
    assert code in fails("throttled", "load", model.url, "--no-stale", MEGA_RETRY_TIMEOUT=0.1)
