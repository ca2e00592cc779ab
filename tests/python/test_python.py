"""The Python API."""

import gc
import multiprocessing
import os
import pickle
import shutil
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import mega_loader
import ml_dtypes
import numpy as np
import pytest
import safetensors.torch
import torch
from mega_loader import DType, iter_tensors, load_state_dict, load_tensor, mega_open, prefetch
from support.command import wait_for_seals, wait_until
from support.models import BLOCK, contents, hash_arrays, hashes, write_model

NUMPY = {"framework": "numpy"}


def mapped_file(tensor):
    with open("/proc/self/maps") as maps:
        for fields in map(str.split, maps):
            start, end = (int(part, 16) for part in fields[0].split("-"))
            if start <= tensor.data_ptr() < end:
                return "".join(fields[5:6])


def test_every_function_gives_the_models_bytes(model):
    expected = hashes(model.digests)
    assert hash_arrays(iter_tensors(model.url, **NUMPY)) == expected
    assert hash_arrays(load_state_dict(model.url, **NUMPY)) == expected
    assert hash_arrays({"layers.2.w1": load_tensor(model.url, "layers.2.w1", **NUMPY)}).items() <= expected.items()
    assert contents(prefetch(model.url)) == contents(model.folder)
    with mega_open(model.url, "numpy") as opened:
        assert opened.keys() == sorted(expected)
        assert hash_arrays((name, opened.get_tensor(name)) for name in reversed(opened.keys())) == expected
        assert opened.metadata() == {model.url + model.shard(number).name: {"format": "pt"} for number in (1, 2, 3)}


def test_sources_come_as_paths_lists_and_ranks(model):
    shards = [model.shard(1), str(model.shard(2)), model.url + model.shard(3).name]
    for source in (model.folder, shards, tuple(shards), {0: shards[:1], 1: shards[1:]}):
        assert hash_arrays(load_state_dict(source, **NUMPY)) == hashes(model.digests)


def test_opening_reads_headers_and_a_filter_saves_the_rest(store, large):
    with mega_open(large.url) as opened:
        assert not any(request.is_bulk for request in store.log)
        opened.get_tensor("layers.1.w0")
    state = load_state_dict(large.url, tensor_filter=lambda name: name == "layers.2.w0", key_mapping=str.upper)
    assert list(state) == ["LAYERS.2.W0"]
    assert sum(len(request.range) for request in store.log if request.is_bulk) == 4 * BLOCK


def test_a_loop_over_the_keys_reads_ahead_and_fetches_nothing_twice(store, large):
    with mega_open(large.url, "numpy") as opened:
        names = opened.keys()
        arrays = {name: opened.get_tensor(name) for name in names[:5]}
        wait_until(lambda: store.stats["body_bytes"] > 10 * 7_000_000)
        arrays |= {name: opened.get_tensor(name) for name in names[5:]}
    assert hash_arrays(arrays) == hashes(large.digests) and store.moved < 1.03 * large.size


@pytest.mark.parametrize("borrow", [False, True])
@pytest.mark.parametrize("framework", ["pt", "numpy"])
def test_tensors_are_the_callers(model, cache, framework, borrow):
    state = load_state_dict(model.url, framework=framework, borrow=borrow)
    state["layers.1.w0"][:] = 7
    assert hash_arrays(load_state_dict(model.url, borrow=borrow, **NUMPY)) == hashes(model.digests)
    changed, kept = state["layers.1.w0"], state["layers.1.w1"]
    state.close() if borrow else state.clear()
    wait_for_seals(cache)
    shutil.rmtree(cache)
    gc.collect()
    assert (changed == 7).all()
    assert hash_arrays({"layers.1.w1": np.asarray(kept)}).items() <= hashes(model.digests).items()


def test_borrowed_tensors_map_the_cache_and_others_do_not(model, cache):
    assert mapped_file(load_state_dict(model.url)["layers.1.w1"]) == ""
    with load_state_dict(model.url, borrow=True) as state:
        assert mapped_file(state["layers.1.w1"]).startswith(f"{cache}/v1/sealed/")


def test_borrowing_falls_back_to_copies_with_a_warning(model, cache):
    cache.write_text("a file is in the way")
    with pytest.warns(mega_loader.MegaWarning) as caught:
        assert hash_arrays(load_state_dict(model.url, borrow=True, **NUMPY)) == hashes(model.digests)
    assert "copying instead of borrowing" in str(caught[-1].message) and caught[-1].filename == __file__


def test_a_load_seals_its_files_behind_the_caller(model, cache):
    load_state_dict(model.url)
    wait_until(lambda: len(list(cache.glob("v1/sealed/*"))) == 4)


def test_a_stream_reads_no_further_ahead_than_its_budget(store, large, monkeypatch):
    monkeypatch.setenv("MEGA_MEMORY_BUDGET", "32MiB")
    stream = iter_tensors(large.url, **NUMPY)
    first = next(stream)
    wait_until(lambda: store.stats["body_bytes"] >= 3 * 7_000_000)
    time.sleep(0.5)
    assert store.moved <= 32 << 20
    assert hash_arrays([first, *stream]) == hashes(large.digests)


def test_casts_and_numpy_dtypes(tmp_path):
    weights = torch.randn(4, 3).bfloat16()
    safetensors.torch.save_file({"w": weights}, tmp_path / "model.safetensors")
    array = load_tensor(tmp_path, "w", **NUMPY)
    assert array.dtype == ml_dtypes.bfloat16 and array.astype(np.float32).tolist() == weights.tolist()
    for dtype in (DType.F32, torch.float32, "float32"):
        torch.testing.assert_close(load_tensor(tmp_path, "w", dtype=dtype), weights.float(), rtol=0, atol=0)
    assert load_tensor(tmp_path, "w", dtype=np.float64, **NUMPY).dtype == np.float64
    torch.nn.Linear(3, 4, bias=False).load_state_dict(
        load_state_dict(tmp_path, key_mapping=lambda _: "weight"), True, True
    )


def test_a_variant_is_chosen_by_keyword(tmp_path):
    safetensors.torch.save_file({"w": torch.ones(2)}, tmp_path / "model.safetensors")
    safetensors.torch.save_file({"w": torch.ones(2).half()}, tmp_path / "model.fp16.safetensors")
    assert load_tensor(tmp_path, "w", variant="fp16").dtype == torch.float16


def test_colliding_keys_are_refused_before_any_weights_move(store, model):
    with pytest.raises(ValueError, match="both mapped to 'same'"):
        load_state_dict(model.url, key_mapping=lambda _: "same")
    with pytest.raises(ZeroDivisionError):
        load_state_dict(model.url, tensor_filter=lambda _: 1 / 0)
    assert not any(request.is_bulk for request in store.log)
    state = load_state_dict(model.url, key_mapping=lambda _: "same", strict_unique=False, **NUMPY)
    assert hash_arrays(state) == {"same": model.digests["layers.3.w3"]["sha256"]}


def test_errors_have_a_class_a_kind_and_a_hint(model):
    with pytest.raises(FileNotFoundError, match="hint: ") as caught:
        mega_open("s3://models/absent/")
    error = pickle.loads(pickle.dumps(caught.value))
    assert (type(error), error.kind, str(error)) == (mega_loader.NotFoundError, "not_found", str(caught.value))
    with mega_open(model.url) as opened, pytest.raises(ValueError, match="no tensor 'absent'"):
        opened.get_tensor("absent")
    for call, expected in [
        (lambda: opened.get_tensor("layers.1.w0"), mega_loader.InvalidArgumentError),
        (lambda: load_tensor(model.url, "absent"), mega_loader.NotFoundError),
        (lambda: mega_open([]), mega_loader.InvalidArgumentError),
        (lambda: mega_open(None), mega_loader.InvalidArgumentError),
        (lambda: mega_open(model.url, "keras"), mega_loader.InvalidArgumentError),
        (lambda: mega_open(model.url, cache="x"), TypeError),
        (lambda: prefetch(model.url, offline=True), mega_loader.OfflineError),
    ]:
        with pytest.raises(expected):
            call()


def test_an_argument_beats_the_environment(store, model, tmp_path, monkeypatch):
    monkeypatch.setenv("MEGA_OFFLINE", "1")
    monkeypatch.setenv("AWS_ENDPOINT_URL", "http://127.0.0.1:1")
    folder = prefetch(model.url, offline=False, cache_dir=tmp_path / "mine", endpoint_url=store.url, anonymous=True)
    assert folder.is_relative_to(tmp_path / "mine") and "authorization" not in store.log[0].headers


def test_an_open_model_never_gives_another_versions_bytes(model):
    with mega_open(model.url) as remote, mega_open(model.folder) as local:
        remote.get_tensor("layers.1.w0")
        os.truncate(model.shard(2), BLOCK)
        write_model(model.folder, seed=1)
        for opened in (remote, local):
            with pytest.raises(mega_loader.ChangedError):
                opened.get_tensor("layers.2.w3")


def test_threads_share_a_model_and_one_copy(store, model):
    # The store's threads are in this interpreter too, so no load could end if it held the GIL.
    with mega_open(model.url, "numpy") as opened, ThreadPoolExecutor(6) as pool:
        arrays = zip(opened.keys(), pool.map(opened.get_tensor, opened.keys()), strict=True)
        assert hash_arrays(arrays) == hashes(model.digests)
    assert store.moved < 1.03 * model.size


@pytest.mark.alone
@pytest.mark.parametrize("trouble", [{"conn_mbps": 0.6}, {"error_rate": 1}], ids=["transfer", "backoff"])
def test_ctrl_c_stops_the_work_and_the_next_call_works(store, model, trouble):
    store.set(**trouble)
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    timer, began = threading.Timer(1.2, os.kill, (os.getpid(), signal.SIGINT)), time.monotonic()
    timer.start()
    try:
        with pytest.raises(KeyboardInterrupt):
            load_state_dict(model.url)
    finally:
        timer.cancel()
        signal.signal(signal.SIGINT, previous)
    assert time.monotonic() - began < 3.2
    store.set(conn_mbps=0, error_rate=0)
    assert hash_arrays(load_state_dict(model.url, **NUMPY)) == hashes(model.digests)


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_can_load_but_not_use_its_parents_model(model):
    def child():
        with pytest.raises(ValueError, match="fork"):
            opened.get_tensor("layers.2.w0")
        opened.close()
        assert hash_arrays(load_state_dict(model.url, **NUMPY)) == hashes(model.digests)

    with mega_open(model.url, "numpy") as opened:
        opened.get_tensor("layers.1.w0")
        process = multiprocessing.get_context("fork").Process(target=child, daemon=True)
        process.start()
        process.join(60)
        assert process.exitcode == 0
        assert opened.get_tensor("layers.3.w0").shape == (1_250_000,)


def test_no_framework_is_needed_until_it_is_asked_for(model):
    code = f"""
import sys
sys.modules.update(torch=None, numpy=None)
import mega_loader
print(mega_loader.prefetch({model.url!r}).is_dir())
mega_loader.load_state_dict({model.url!r})
"""
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert done.stdout == "True\n" and "hint: run `pip install torch`" in done.stderr
