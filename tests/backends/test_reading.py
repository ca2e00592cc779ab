"""Reads from the disk, ahead of their turn by io_uring and without it."""

import errno

import pytest
from support.command import fails, load, mega, prefetch
from support.machine import evict, on_two_cores
from support.models import BLOCK, cached_files, flip_byte


def counting(machine, *faults, **env):
    """With sixteen cores, each thread would wait for its own read."""
    return machine.env("count_reads", *faults, **env) | {"preexec_fn": on_two_cores}


def reads(machine):
    counts = machine.counts()
    if counts["refused_rings"]:
        pytest.skip("this system forbids io_uring")
    return counts


def load_on(machine, source, *faults, **env):
    return load(source, **counting(machine, *faults, **env)), reads(machine)


@pytest.mark.parametrize("is_cached", [False, True])
def test_each_block_is_read_once_and_ahead_of_its_turn(machine, large, cache, is_cached):
    source = large.url if is_cached else large.folder
    prefetch(source)
    evict(cache, large.folder)
    loaded, counts = load_on(machine, source)
    assert loaded["tensors"] == large.digests and not loaded["stderr"]
    # 51 blocks. Headers, indexes and lone blocks are read in the usual way.
    assert counts["ring_reads"] >= 48 and counts["ring_reads"] + counts["direct_reads"] <= 51 + 8
    assert 210_000_000 <= loaded["stats"]["disk_reads"]["bytes"] < 212_000_000


@pytest.mark.parametrize("fault", ["no_ring", "ring_breaks"])
@pytest.mark.parametrize("number", [errno.EPERM, errno.ENOSYS], ids=errno.errorcode.get)
def test_threads_take_over_from_a_ring_that_does_not_work(machine, large, fault, number):
    evict(large.folder)
    loaded, counts = load_on(machine, large.folder, fault, FAKE_ERRNO=number)
    assert loaded["tensors"] == large.digests and not loaded["stderr"]
    assert counts["direct_reads"] >= 45


def test_damage_among_the_reads_under_way_costs_only_its_blocks(machine, store, large, cache):
    prefetch(large.url)
    for path in cached_files(cache, larger_than=1_000_000):
        for block in (1, 2, 9):
            flip_byte(path, block * BLOCK + 5)
    evict(cache)
    loaded, counts = load_on(machine, large.url)
    assert loaded["tensors"] == large.digests and counts["ring_reads"] > 0
    assert 9 * BLOCK <= loaded["stats"]["bytes_fetched"] < 10 * BLOCK


def test_a_local_block_that_was_read_ahead_is_held_to_its_manifest(machine, large, tmp_path):
    mega("push", large.folder, tmp_path / "copy")
    flip_byte(tmp_path / "copy" / large.shard(2).name, 7 * BLOCK + 5)
    evict(tmp_path / "copy")
    assert large.shard(2).name in fails("corrupt", "load", tmp_path / "copy", **counting(machine))
    assert reads(machine)["ring_reads"] > 0


def test_a_read_ahead_that_falls_short_is_not_used(machine, model):
    evict(model.folder)
    env = counting(machine, "truncate_for_ring", "truncate", FAKE_ONLY=model.shard(3))
    assert model.shard(3).name in fails("corrupt", "load", model.folder, **env)
    assert reads(machine)["ring_reads"] > 0
