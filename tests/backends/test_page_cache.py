"""What `mega prefetch` leaves in the page cache."""

import errno
import shutil

import mega_loader
import pytest
from safetensors.numpy import load_file, save_file
from servers.stores import published
from support.command import fails, mega, prefetch, run
from support.machine import evict, in_memory
from support.models import BLOCK, cached_files, contents

TRAIL = 32 * BLOCK


def resident(cache):
    """The bytes of the cached shards that are in memory."""
    return sum(map(in_memory, {path.stat().st_ino: path for path in cached_files(cache, larger_than=BLOCK)}.values()))


@pytest.mark.sampled
@pytest.mark.parametrize("how", ["s3", "hub", "http without ranges", "manifest", "include"])
def test_a_prefetch_keeps_only_its_last_blocks_in_memory(store, large, cache, how):
    if how == "manifest":
        mega("manifest", large.folder)
    with published("s3" if how in ("manifest", "include") else how, store, large.folder) as source:
        folder = prefetch(source, *["--include", "*"] * (how == "include"))
    assert TRAIL - 5 * BLOCK < resident(cache) <= TRAIL + BLOCK
    assert contents(folder).items() <= contents(large.folder).items()
    # Without ranges, mega hangs up once it has a header. By then the server may have filled the socket's buffers.
    unread = large.shards * 2 * BLOCK if how == "http without ranges" else 0
    assert len(list(folder.glob("*.safetensors"))) == large.shards and store.moved < 1.05 * large.size + unread


def test_a_delta_does_not_bring_the_old_version_into_memory(store, large, cache):
    mega("manifest", large.folder)
    old = prefetch(large.url)
    new = shutil.copytree(large.folder, large.folder.with_name("new"))
    for shard in new.glob("*.safetensors"):
        save_file(load_file(shard), shard, metadata={"everything": "moves by this much"})
    mega("manifest", new)
    evict(cache)
    store.reset()
    folder = prefetch("s3://models/new/")
    assert sum(map(in_memory, old.glob("*.safetensors"))) < BLOCK and resident(cache) <= TRAIL + 2 * BLOCK
    assert contents(folder).items() <= contents(new).items()
    assert len(list(folder.glob("*.safetensors"))) == large.shards and store.moved < 4 * BLOCK


KEEPERS = {
    "run": lambda url: run("run", url, "--", "true").check_returncode(),
    "direct I/O off": lambda url: prefetch(url, "--direct-io", "off"),
    "python": mega_loader.prefetch,
}


@pytest.mark.parametrize("keeper", KEEPERS)
def test_what_is_about_to_be_read_stays_in_memory_and_a_later_prefetch_leaves_it_there(large, cache, keeper):
    KEEPERS[keeper](large.url)
    assert resident(cache) > 0.99 * large.size
    prefetch(large.url)
    prefetch(large.url, "--verify")
    assert resident(cache) > 0.99 * large.size


def test_a_write_error_that_is_reported_once_and_early_still_fails_the_prefetch(machine, store, large, cache):
    assert "Input/output error" in fails("io", "prefetch", large.url, **machine.env("writeback", FAKE_ERRNO=errno.EIO))
    # The next run must see what the disk has of that shard.
    assert min(map(in_memory, cached_files(cache, larger_than=BLOCK))) == 0
    store.reset()
    assert contents(prefetch(large.url)) == contents(large.folder) and store.moved == 0


def test_a_prefetch_does_without_a_call_that_its_sandbox_lacks(machine, large):
    folder = prefetch(large.url, **machine.env("writeback", FAKE_ERRNO=errno.ENOSYS))
    assert contents(folder) == contents(large.folder) and machine.counts()["failed_writebacks"] == 1
