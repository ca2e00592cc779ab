"""What is handed over is checked: folders for other programs, and reads by backends that skip some checks."""

import shutil
from pathlib import Path

import mega_loader
import numpy as np
import pytest
from servers.wire import Flip
from support.command import attempt, checked_by, fails, load, mega, outcome, prefetch, run
from support.machine import evict, in_memory
from support.models import BLOCK, cached_files, contents, flip_byte, hash_arrays, hashes
from support.uploads import upload_by_default

pytestmark = pytest.mark.filterwarnings("ignore::mega_loader.MegaWarning")

GPU = ["--device", "cuda:0"]
# In the second block of a shard.
SPOT = BLOCK + 5
# Room for headers and small files.
OVERHEAD = 500_000


@pytest.fixture
def rotten(store, model):
    """The prefetched folder of `model`, in which a byte of the second shard has changed since."""
    folder = prefetch(model.url)
    flip_byte(folder / model.shard(2).name, SPOT)
    store.reset()
    return folder


def by_run(source, *flags, **env):
    done = run("run", source, *flags, "--", "cp", "-rL", "{}", "seen", **env)
    assert done.returncode == 0, done.stderr
    return Path("seen")


HANDOVERS = {
    "prefetch": prefetch,
    "run": by_run,
    "prefetch --to": lambda source: prefetch(source, "--to", "copy"),
    "python": mega_loader.prefetch,
    "python, to": lambda source: mega_loader.prefetch(source, to="copy"),
}
UNCHECKED_HANDOVERS = {
    "prefetch": lambda source: prefetch(source, "--no-verify"),
    "run": lambda source: by_run(source, "--no-verify"),
    "python": lambda source: mega_loader.prefetch(source, no_verify=True),
}


def differing(folder, model):
    """The names of the model's files that `folder` lacks or has otherwise."""
    found = contents(folder)
    return [name for name, data in contents(model.folder).items() if found.get(name) != data]


@pytest.mark.parametrize("how", HANDOVERS)
def test_rot_is_repaired_before_a_folder_is_handed_over(store, model, rotten, how):
    assert differing(HANDOVERS[how](model.url), model) == []
    assert store.moved == BLOCK and differing(rotten, model) == []


@pytest.mark.parametrize("name", ["config.json", "model.safetensors.index.json"])
def test_rot_in_a_small_file_is_repaired(store, model, name):
    flip_byte(prefetch(model.url) / name, 3)
    store.reset()
    assert differing(by_run(model.url), model) == [] and store.moved < 2000


def test_a_repair_that_is_damaged_on_the_way_is_not_handed_over(site, model):
    upload_by_default(site, model.folder)
    flip_byte(prefetch(site.source, **site.env) / model.shard(2).name, SPOT)
    site.script = flip = Flip(model.shard(2).read_bytes()[SPOT + 1000 : SPOT + 1032])
    assert differing(prefetch(site.source, **site.env), model) == [] and flip.count == 1


def test_a_watch_repairs_rot_before_it_reports_the_folder(model, rotten, watch):
    assert differing(watch(model.url).folders(1)[0], model) == []


@pytest.mark.parametrize("flags", [[], ["--verify"]], ids=["default", "verify"])
@pytest.mark.parametrize("cache_too", [False, True], ids=["copy", "copy and cache"])
def test_rot_in_an_earlier_copy_is_repaired(store, model, flags, cache_too):
    copy = prefetch(model.url, "--to", "copy")
    for folder in [copy, prefetch(model.url)] if cache_too else [copy]:
        flip_byte(folder / model.shard(2).name, SPOT)
    sound = (copy / model.shard(1).name).stat()
    store.reset()
    assert differing(prefetch(model.url, "--to", "copy", *flags), model) == []
    assert store.moved == BLOCK * cache_too
    assert (copy / model.shard(1).name).stat().st_ino == sound.st_ino


@pytest.mark.parametrize("how", UNCHECKED_HANDOVERS)
def test_no_verify_hands_files_over_on_their_size_and_time(store, model, rotten, how):
    assert differing(UNCHECKED_HANDOVERS[how](model.url), model) == [model.shard(2).name]
    assert store.moved == 0


@pytest.mark.parametrize("trouble", ["offline", "read-only"])
def test_rot_that_cannot_be_repaired_is_an_error_and_the_command_does_not_start(request, model, rotten, cache, trouble):
    env = {"MEGA_OFFLINE": 1}
    if trouble == "read-only":
        mounts = request.getfixturevalue("mounts")
        mounts.make_read_only(cache)
        env = {"launch": mounts.launch}
    done = run("run", model.url, "--", "touch", "ran", **env)
    assert done.returncode == 1 and not Path("ran").exists()
    assert "error" in attempt("prefetch", model.url, **env)
    copied = attempt("prefetch", model.url, "--to", "copy", **env)
    assert "error" in copied or differing("copy", model) == []


def bytes_read(*arguments):
    return mega("prefetch", *arguments)["stats"]["disk_reads"]["bytes"]


def test_what_was_cached_is_read_once_and_what_was_just_fetched_is_not_read(model):
    assert bytes_read(model.url, "--include", "layers.1.*") < OVERHEAD
    assert bytes_read(model.url) == pytest.approx(model.size / 3, abs=OVERHEAD)
    assert bytes_read(model.url) == pytest.approx(model.size, abs=OVERHEAD)
    assert bytes_read(model.url, "--no-verify") < OVERHEAD


def test_the_check_of_a_prefetch_leaves_the_page_cache_empty(model, cache):
    prefetch(model.url)
    evict(cache)
    read = bytes_read(model.url)
    assert sum(map(in_memory, cached_files(cache, larger_than=BLOCK))) < BLOCK
    assert read >= model.size


@pytest.mark.parametrize("flags", [["--backend", "mmap"], [*GPU, "--backend", "gds"]], ids=["mmap", "gds"])
@pytest.mark.parametrize("offline", [0, 1], ids=["online", "offline"])
def test_verify_on_a_read_only_rotten_cache_gives_the_right_bytes_or_an_error(
    machine, model, rotten, cache, mounts, flags, offline
):
    mounts.make_read_only(cache)
    found = outcome(model.url, *flags, "--verify", launch=mounts.launch, MEGA_OFFLINE=offline, **machine.env())
    assert found in (model.digests, "corrupt", "io", "access_denied", "offline")


def test_load_into_honours_verify(store, model, rotten):
    arrays, stats = {name: np.zeros(digest["shape"], np.int16) for name, digest in model.digests.items()}, {}
    mega_loader.load_into(model.url, arrays, backend="mmap", verify=True, stats=stats)
    assert hash_arrays(arrays) == hashes(model.digests) and store.moved == BLOCK


@pytest.mark.parametrize("method", ["read", "pread", "pread_async"])
def test_open_file_honours_verify(model, rotten, method):
    buffer = bytearray(100)
    with mega_loader.open_file(model.url + model.shard(2).name, backend="mmap", verify=True) as file:
        if method == "read":
            buffer[:] = file.read(BLOCK, 100)
        elif method == "pread":
            file.pread(buffer, BLOCK)
        else:
            file.pread_async(buffer, BLOCK).result()
    assert buffer == model.shard(2).read_bytes()[BLOCK : BLOCK + 100]


def test_a_slice_honours_verify(model, rotten):
    with mega_loader.mega_open(model.url, "numpy", backend="mmap", verify=True) as opened:
        arrays = {name: opened.get_slice(name)[:] for name in model.digests}
    assert hash_arrays(arrays) == hashes(model.digests)


def backends(loaded):
    return {route["backend"] for route in loaded["routes"]}


@pytest.fixture(params=["gds", "3fs"])
def fast(request, machine):
    """A backend that checks only the cache's CRCs, and the flags of a load for which it would be the fastest."""
    if request.param == "3fs":
        machine.write("proc/self/mounts", f"hf3fs.stage {machine.mount} fuse.hf3fs rw 0 0\n")
    return request.param, GPU if request.param == "gds" else []


@pytest.mark.fakes_only
def test_auto_checks_a_cached_file(machine, store, model, rotten, cache, fast):
    evict(cache)
    loaded = load(model.url, *fast[1], **machine.env())
    assert loaded["tensors"] == model.digests and store.moved == BLOCK
    assert backends(loaded) == {fast[0], "nogds"}


@pytest.mark.fakes_only
@pytest.mark.parametrize("checksums", ["manifest", "file"])
def test_auto_checks_a_local_file_that_has_checksums(machine, model, tmp_path, fast, checksums):
    folder = tmp_path / "local"
    if checksums == "manifest":
        mega("manifest", shutil.copytree(model.folder, folder))
    else:
        mega("convert", model.folder, folder)
    evict(folder)
    loaded = load(folder, *fast[1], **machine.env())
    victim = max(folder.iterdir(), key=lambda path: path.stat().st_size)
    flip_byte(victim, SPOT)
    evict(folder)
    assert victim.name in fails("corrupt", "load", folder, *fast[1], **machine.env())
    assert loaded["tensors"] == model.digests and backends(loaded) == {"nogds"}
    assert loaded["verified"] and checked_by(loaded) == {checksums}


@pytest.mark.fakes_only
def test_auto_takes_the_fastest_backend_for_a_local_file_with_nothing_to_check(machine, model, fast):
    evict(model.folder)
    loaded = load(model.folder, *fast[1], **machine.env())
    assert loaded["tensors"] == model.digests and backends(loaded) == {fast[0]}
    assert not loaded["verified"] and checked_by(loaded) == {"none"}


@pytest.mark.fakes_only
@pytest.mark.parametrize("backend", ["mmap", "gds", "3fs"])
def test_a_backend_asked_for_by_name_may_skip_the_check_and_says_so(machine, model, backend):
    mega("manifest", model.folder)
    flip_byte(model.shard(2), SPOT)
    loaded = attempt("load", model.folder, *GPU, "--backend", backend, **machine.env())
    assert loaded["error"]["kind"] == "corrupt" if "error" in loaded else not loaded["verified"]
    fails("corrupt", "load", model.folder, *GPU, "--backend", backend, "--verify", **machine.env())
