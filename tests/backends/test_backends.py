"""The choice of backend, its fallbacks and its bounds, on fake drivers."""

import errno
import json
import os
import shutil
import signal
import subprocess
import time

import pytest
from support.command import PROGRAM, fails, load, on_gpu, prefetch, run, warnings
from support.machine import evict
from support.models import BLOCK, cached_files, flip_byte, hashes, read_digests, write_model

GPU = ["--device", "cuda:0"]


def backends(loaded):
    return [route["backend"] for route in loaded["routes"]]


@pytest.mark.parametrize(("fault", "backend"), [("skip_event_waits", "nogds"), ("skip_stream_waits", "gds")])
def test_the_fake_catches_a_missing_wait(machine, model, fault, backend):
    done = run("load", model.folder, *GPU, "--backend", backend, "--digest", "--json", **machine.env(fault))
    is_wrong = done.returncode == 0 and json.loads(done.stdout)["tensors"] != model.digests
    assert is_wrong or -done.returncode in (signal.SIGABRT, signal.SIGSEGV)


def test_with_no_driver_a_gpu_is_refused_before_anything_is_fetched(store, model):
    if shutil.which("nvidia-smi"):
        pytest.skip("this machine has a driver")
    store.set(latency_ms=30_000)
    began = time.monotonic()
    assert "no NVIDIA driver" in fails("device", "load", model.url, *GPU)
    assert time.monotonic() - began < 10


def test_a_backend_asked_for_by_name_works_or_fails(machine, model):
    for kind, words, arguments, env in [
        ("device", "CUDA_VISIBLE_DEVICES", GPU, machine.env("no_device")),
        ("device", "no cuda:2", ["--device", "cuda:2"], machine.env()),
        ("device", "OUT_OF_MEMORY", GPU, machine.env(FAKE_GPU_BYTES=20_000_000)),
        ("device", "pip install nvidia-cufile", ["--backend", "gds"], machine.env(without=["cufile"], VIRTUAL_ENV="")),
        ("device", "cannot start: error 5001", [*GPU, "--backend", "gds"], machine.env("no_open")),
        ("device", "register the file", [*GPU, "--backend", "gds"], machine.env("no_file")),
        ("device", "error 5044", [*GPU, "--backend", "gds"], machine.env("fail_midway", MEGA_MEMORY_BUDGET="8MiB")),
        ("device", "compat mode is off", [*GPU, "--backend", "gds"], machine.env("compat", MEGA_GDS_COMPAT="off")),
        ("unsupported", "direct I/O", [*GPU, "--backend", "gds"], machine.env("direct_open")),
        ("device", "libhf3fs_api_shared.so", ["--backend", "3fs"], machine.env(without=["hf3fs"])),
        ("device", "not on a 3FS mount", ["--backend", "3fs"], machine.env(FAKE_3FS_MOUNT="/elsewhere")),
        ("unsupported", "needs a GPU", ["--backend", "unified"], machine.env()),
        ("unsupported", "Windows", [*GPU, "--backend", "dstorage"], machine.env()),
    ]:
        assert words in fails(kind, "load", model.folder, *arguments, **env)
    machine.counts()


def test_auto_goes_by_where_the_bytes_are_and_says_so(machine, model, cache):
    def choices(*arguments, source=model.folder, **env):
        loaded = load(source, *arguments, **machine.env(**env))
        assert loaded["tensors"] == model.digests and not warnings(loaded)
        return {(route["backend"], route["reason"], route["gds_mode"]) for route in loaded["routes"]}

    assert choices(*GPU) == {("nogds", "in the page cache", None)}
    prefetch(model.url)
    evict(cache)
    assert choices(source=model.url) == {("nogds", "it checks every block", None)}
    assert machine.counts()["cufile_opens"] == 0
    for faults in ("", "blind_mincore", "blind_mincore instant_disk"):
        evict(model.folder)
        assert choices(*GPU, FAKE_FAULTS=faults) == {("gds", "not in the page cache", "unknown")}
    evict(model.folder)
    assert choices(*GPU, MEGA_GDS_COMPAT="off") == {("gds", "not in the page cache", "direct")}
    assert choices(*GPU, MEGA_GDS_COMPAT="on") == {("nogds", "the settings rule GDS out", None)}
    assert choices(*GPU, "--nogds", MEGA_BACKEND="gds") == {("nogds", "asked for", None)}
    assert choices() == {("nogds", "the fastest way to host memory", None)}


@pytest.mark.parametrize(("faults", "env"), [(["compat"], {}), ([], {"MEGA_GDS_COMPAT": "on"})])
def test_compat_mode_is_never_called_gpudirect(machine, model, faults, env):
    env = machine.env(*faults, **env)
    assert {route["gds_mode"] for route in load(model.folder, *GPU, "--backend", "gds", **env)["routes"]} == {"compat"}
    assert machine.counts()["forced_compat"] == (not faults)
    assert "compat mode, not GPUDirect" in run("load", model.folder, *GPU, "--backend", "gds", **env).stdout


@pytest.mark.parametrize("engine", ["mt", "batch"])
@pytest.mark.parametrize(
    ("fault", "only", "words", "expected"),
    [
        ("no_file", "", "cannot register the file", ["nogds"] * 3),
        ("no_file", "00002-of", "cannot register the file", ["gds", "nogds", "gds"]),
        ("fail_midway", "00002-of", "error 5044", ["gds", "nogds", "gds"]),
        ("no_buffer", "", "cannot register a buffer", None),
        ("no_open", "", "cannot start", ["nogds"] * 3),
    ],
)
def test_auto_falls_back_per_file_with_one_warning(machine, model, tmp_path, engine, fault, only, words, expected):
    (tmp_path / "megatensors.json").write_text(json.dumps({"gds": {"engine": engine, "max_request_size": "1MiB"}}))
    evict(model.folder)
    loaded = load(model.folder, *GPU, **machine.env(fault, FAKE_ONLY=only))
    assert loaded["tensors"] == model.digests
    assert backends(loaded) == expected if expected else "nogds" in backends(loaded)
    (warning,) = warnings(loaded)
    assert words in warning and any(words in route["reason"] for route in loaded["routes"])
    assert machine.counts()["cufile_opens"] == 1


@pytest.mark.parametrize(
    ("path", "text", "words", "forced_too"),
    [
        ("proc/modules", None, "hangs without it", True),
        ("dev/nvidia-fs0", None, "/dev/nvidia-fs0 cannot be opened", True),
        ("proc/sys/kernel/osrelease", "5.15.0-microsoft-standard-WSL2", "WSL", True),
        ("proc/modules", "", "module is not loaded", False),
        ("run/udev", None, "/run/udev is missing", False),
        ("proc/self/mounts", "overlay / overlay rw 0 0\n", "no direct path for overlay", False),
        ("proc/self/mounts", "/dev/nvme0n1 / ext4 rw 0 0\n", "data=ordered", False),
        ("proc/self/mounts", "/dev/mapper/root / xfs rw 0 0\n", "no direct path for /dev/mapper/root", False),
    ],
)
def test_cufile_is_silently_left_unopened_where_that_is_harmful_or_futile(
    machine, model, path, text, words, forced_too
):
    (machine.root / path).rename(machine.root / "hidden") if text is None else machine.write(path, text)
    evict(model.folder)
    loaded = load(model.folder, *GPU, **machine.env("close_stdin", "hang_at_open"))
    assert loaded["tensors"] == model.digests and words in loaded["routes"][0]["reason"] and not warnings(loaded)
    if forced_too:
        assert words in fails("device", "load", model.folder, *GPU, "--backend", "gds", **machine.env("hang_at_open"))
    assert machine.counts()["cufile_opens"] == 0


def test_cufiles_own_configuration_is_honoured(machine, model, tmp_path):
    machine.write("proc/modules", "")
    evict(model.folder)
    env = machine.env(CUFILE_ENV_PATH_JSON=tmp_path / "cufile.json")
    assert "cufile.json" in fails("device", "load", model.folder, *GPU, "--backend", "gds", **env)
    (tmp_path / "cufile.json").write_text('{\n  // NVMe without nvidia-fs\n  "properties": {"use_pci_p2pdma": true}\n}')
    assert backends(load(model.folder, *GPU, **env)) == ["gds"] * 3


def test_standard_input_survives_a_cufile_that_closes_it(machine, model):
    command = [PROGRAM, "load", model.folder, *GPU, "--backend", "gds"]
    subprocess.run(command, stdin=subprocess.DEVNULL, env=os.environ | machine.env("close_stdin"), check=True)
    counts = machine.counts()
    assert counts["cufile_opens"] == counts["stdin_is_open"] == 1


def test_a_cufile_that_never_answers_is_given_up(machine, model):
    evict(model.folder)
    loaded = load(model.folder, *GPU, **machine.env("hang_at_open"))
    assert loaded["tensors"] == model.digests and "no answer" in warnings(loaded)[0]


@pytest.mark.parametrize("number", [errno.EINVAL, errno.EFAULT, errno.EPERM, errno.EOPNOTSUPP], ids=errno.errorcode.get)
@pytest.mark.parametrize("only", ["safetensors", "00002-of"])
@pytest.mark.parametrize("fault", ["direct_open", "direct_read"])
def test_failed_direct_io_falls_back_unless_it_was_demanded(machine, model, fault, only, number):
    env = machine.env(fault, FAKE_ONLY=only, FAKE_ERRNO=number)
    for device in ("cpu", "cuda:0"):
        evict(model.folder)
        loaded = load(model.folder, "--nogds", "--device", device, **env)
        (warning,) = warnings(loaded)
        assert loaded["tensors"] == model.digests and only in warning and os.strerror(number) in warning
    assert only in fails("unsupported", "load", model.folder, "--direct-io", "on", **env)


@pytest.mark.parametrize("backend", ["nogds", "gds", "3fs"])
def test_a_file_that_ends_early_is_an_error(machine, model, backend):
    env = machine.env("early_end", FAKE_ONLY="00002-of", MEGA_MEMORY_BUDGET="8MiB")
    kind = "changed" if backend == "nogds" else "device"
    assert model.shard(2).name in fails(kind, "load", model.folder, *GPU, "--backend", backend, **env)


@pytest.mark.parametrize("device", ["cpu", "cuda:0"])
def test_a_source_truncated_under_a_default_load_is_an_error_and_no_signal(machine, model, device):
    env = machine.env("truncate", FAKE_ONLY=model.shard(2))
    assert model.shard(2).name in fails("corrupt", "load", model.folder, "--device", device, **env)


@pytest.mark.sampled
@pytest.mark.parametrize("budget", [8 << 20, 64 << 20])
@pytest.mark.parametrize("backend", ["nogds", "mmap", "gds", "3fs"])
def test_a_load_takes_the_model_and_a_bounded_staging_area(machine, large, backend, budget):
    for _ in ("cold", "warm"):
        loaded = load(large.url, *GPU, "--backend", backend, **machine.env(MEGA_MEMORY_BUDGET=budget))
        counts = machine.counts()
        # The one exception is the test of the CRC kernel.
        assert loaded["tensors"] == large.digests and counts["pageable_uploads"] == (backend == "gds")
        assert 210_000_000 <= counts["peak_device"] <= 210_000_000 + budget / 2 * 1.01
        assert counts["peak_rounded"] <= 210_000_000 * 65 / 64 + 1.25 * budget + (2 << 20)
        assert counts["peak_pinned"] + counts["peak_registered"] <= budget


def test_a_cold_load_reaches_the_gpu_through_cuts_and_fills_the_cache(machine, store, model):
    store.set(cut_rate=0.5)
    assert load(model.url, *GPU, **machine.env())["tensors"] == model.digests
    counts = machine.counts()
    assert counts["event_waits"] > 0 and counts["pageable_uploads"] == 0
    assert load(model.url, MEGA_OFFLINE=1)["tensors"] == model.digests


def test_damage_in_the_cache_does_not_stay_on_the_gpu(machine, store, model, cache):
    load(model.url)
    flip_byte(cached_files(cache, larger_than=BLOCK)[0], BLOCK + 5)
    store.reset()
    assert load(model.url, *GPU, **machine.env())["tensors"] == model.digests and store.moved == BLOCK


@pytest.mark.parametrize("backend", ["nogds", "gds"])
def test_the_hubs_hash_guards_a_load_to_the_gpu(machine, hub, model, backend):
    flip_byte(model.shard(2), BLOCK + 1)
    assert "hash" in fails("corrupt", "load", model.url, *GPU, "--backend", backend, **machine.env())
    flip_byte(model.shard(2), BLOCK + 1)
    assert load(model.url, *GPU, "--backend", backend, **machine.env())["tensors"] == model.digests


def test_the_engines_keep_to_their_settings(machine, model, tmp_path):
    def counts(**gds):
        (tmp_path / "megatensors.json").write_text(json.dumps({"gds": gds}))
        assert load(model.folder, *GPU, "--backend", "gds", **machine.env())["tensors"] == model.digests
        return machine.counts()

    threaded = counts(thread_count=1, max_request_size="1MiB")
    assert (threaded["batch_requests"], threaded["cufile_calls"], threaded["largest_request"]) == (0, 30, 1 << 20)
    assert threaded["peak_device"] == 30_000_000 + (1 << 20) + 4096
    batched = counts(engine="batch", batch_pool_size=1, batch_limit=7, max_request_size="1MiB")
    assert (batched["batch_requests"], batched["cufile_calls"]) == (30, 0)
    assert (batched["largest_batch"], batched["peak_batches"]) == (7, 1)
    assert counts(engine="batch", batch_limit=500, max_request_size="32KiB")["largest_batch"] == 128


@pytest.mark.parametrize("found_by", ["mount table", "configuration"])
def test_auto_reads_3fs_by_usrbio_and_falls_back_to_ordinary_reads(machine, model, tmp_path, found_by):
    settings = {"entries": 8, "buffer_size": 1 << 20, "io_depth": 5}
    if found_by == "configuration":
        settings["mount_point"] = str(machine.mount)
    else:
        machine.write("proc/self/mounts", f"hf3fs.stage {machine.mount} fuse.hf3fs rw 0 0\n")
    (tmp_path / "megatensors.json").write_text(json.dumps({"3fs": settings}))
    assert backends(load(model.folder, **machine.env())) == ["3fs"] * 3
    counts = machine.counts()
    assert (counts["largest_ring"], counts["largest_3fs_buffer"]) == (8, 1 << 20)
    for env, expected in [
        (machine.env(without=["hf3fs"]), ["nogds"] * 3),
        (machine.env("no_shared_memory"), ["nogds"] * 3),
        (machine.env("no_file", FAKE_ONLY="00001-of"), ["nogds", "3fs", "3fs"]),
        (machine.env("fail_midway", FAKE_ONLY="00003-of"), ["3fs", "3fs", "nogds"]),
    ]:
        loaded = load(model.folder, **env)
        assert (loaded["tensors"], backends(loaded), len(warnings(loaded))) == (model.digests, expected, 1)
    machine.counts()


def test_unified_is_managed_memory_or_the_mapping_itself(machine, tmp_path):
    import mega_loader
    import numpy as np

    mega_loader.save_file({"w": np.arange(4096.0)}, tmp_path / "model.safetensors")
    for faults, managed, prefetched in [([], 32768, 32768), (["no_prefetch"], 32768, 0), (["shared_memory"], 0, 0)]:
        loaded = load(tmp_path, *GPU, "--backend", "unified", **machine.env(*faults))
        counts = machine.counts()
        assert loaded["tensors"] == read_digests(tmp_path)
        assert (counts["peak_managed"], counts["prefetched"], counts["peak_device"]) == (managed, prefetched, 0)


@pytest.mark.parametrize("backend", ["nogds", "mmap"])
def test_threads_run_on_the_gpus_node_unless_told_not_to(machine, model, tmp_path, backend):
    assert len(os.sched_getaffinity(0)) > 1
    machine.write("sys/bus/pci/devices/0000:fa:00.0/local_cpulist", f"{min(os.sched_getaffinity(0))}\n")
    load(model.folder, *GPU, "--backend", backend, **machine.env())
    counts = machine.counts()
    assert counts["confined_uploads"] == counts["uploads"] > 0
    (tmp_path / "megatensors.json").write_text('{"set_numa": false}')
    load(model.folder, *GPU, "--backend", backend, **machine.env())
    assert machine.counts()["confined_uploads"] == 0


def test_each_gpu_tensor_is_freed_on_its_own_and_the_callers_context_stays(machine, model):
    assert on_gpu("free_one_by_one", model.url, **machine.env(CUDA_VISIBLE_DEVICES="0,1")) == list(
        range(30_000_000, 0, -2_500_000)
    )


def test_a_forked_child_is_told_to_spawn(machine, model):
    assert on_gpu("fork", model.url, **machine.env()) == 0


def test_a_failed_gds_save_falls_back_or_leaves_the_old_file(machine, tmp_path):
    path, env = tmp_path / "out/model.safetensors", machine.env("fail_midway", MEGA_MEMORY_BUDGET="8MiB")
    path.parent.mkdir()
    path.write_text("old")
    assert on_gpu("save", path, MEGA_BACKEND="gds", **env) == "device"
    assert path.read_text() == "old" and os.listdir(path.parent) == [path.name]
    assert on_gpu("save", path, **env) == hashes(read_digests(path))
    assert machine.counts()["cufile_written"] > 0


def test_the_mapping_api_gives_host_and_device_views(machine, model):
    example = [PROGRAM.parent / "examples/views", model.url, "layers.2.w1"]
    done = subprocess.run(example, env=os.environ | machine.env(), capture_output=True, text=True)
    digest = model.digests["layers.2.w1"]["sha256"]
    assert done.stdout.splitlines()[:3] == [f"host {digest}", f"device {digest}", f"own list {digest}"], done.stderr
    now, peak, nanos = map(int, done.stdout.splitlines()[3].split()[1::2])
    assert now == 0 and 2_500_000 <= peak == machine.counts()["peak_registered"] < 2_600_000 and nanos > 0


@pytest.mark.parametrize(
    ("device", "level", "faults", "backend"),
    [
        ("/dev/md0", "raid0", [], "gds"),
        ("/dev/md0", "raid5", [], "nogds"),
        ("/dev/sda1", "", [], "nogds"),
        ("/dev/nvme0n1", "", ["compat"], "nogds"),
    ],
)
def test_auto_silently_avoids_a_disk_that_cufile_would_read_in_compat_mode(
    machine, publish, device, level, faults, backend
):
    model = publish("m")
    machine.write("proc/self/mounts", f"{device} / xfs rw 0 0\n")
    machine.write("sys/class/block/md0/md/level", f"{level}\n")
    evict(model.folder)
    loaded = load(model.folder, *GPU, **machine.env(*faults))
    assert (loaded["tensors"], backends(loaded), warnings(loaded)) == (model.digests, [backend] * 2, [])


def test_auto_makes_no_context_on_another_gpu(machine, publish, tmp_path):
    model, env = publish("m"), machine.env(CUDA_VISIBLE_DEVICES="0,1")
    evict(model.folder)
    loaded = load(model.folder, "--device", "cuda:1", **env)
    assert "every visible GPU" in loaded["routes"][0]["reason"] and not warnings(loaded)
    assert machine.counts()["contexts"] == 1
    on_gpu("save", tmp_path / "saved.safetensors", PYTHONWARNINGS="error", **env)
    assert machine.counts()["contexts"] == 1
    load(model.folder, *GPU, "--backend", "gds", **env)
    assert machine.counts()["contexts"] == 2


def test_the_toolkits_stub_does_not_hide_the_driver(machine, publish, tmp_path):
    stub = "int cuInit(unsigned flags) { return 34; }"
    subprocess.run(["cc", "-shared", "-xc", "-", "-o", tmp_path / "libcuda.so"], input=stub, text=True, check=True)
    model, env = publish("m"), machine.env()
    env["LD_LIBRARY_PATH"] = f"{tmp_path}:{env['LD_LIBRARY_PATH']}"
    assert load(model.folder, *GPU, **env)["tensors"] == model.digests


def test_staging_buffers_are_not_rounded_up_by_the_driver(machine, publish):
    model = publish("m", shards=1, size=2 << 20)
    assert load(model.folder, *GPU, "--backend", "gds", **machine.env("whole_pages"))["tensors"] == model.digests
    assert machine.counts()["peak_rounded"] == (4 + 16) << 20


def test_small_tensors_share_allocations(machine, tmp_path):
    digests = write_model(tmp_path / "model", shards=1, tensors=1000, size=4000)
    assert load(tmp_path / "model", *GPU, **machine.env())["tensors"] == digests
    assert machine.counts()["allocations"] == 2


def test_refused_batches_cost_one_staging_area_at_most(machine, model):
    evict(model.folder)
    loaded = load(model.folder, *GPU, **machine.env("no_submit", MEGA_GDS_ENGINE="batch", MEGA_MEMORY_BUDGET="8MiB"))
    assert loaded["tensors"] == model.digests and "error 5035" in warnings(loaded)[0]
    assert "live_cufile_buffers 1\n" in machine.log.read_text()


def test_an_interrupted_load_into_writes_nothing_after_it_has_raised(machine, model):
    assert on_gpu("interrupt", model.folder, **machine.env("one_slow_read", FAKE_ONLY="safetensors")) is False
