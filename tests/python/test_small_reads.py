"""Small reads of a cached model: they take little from the disk, and are checked all the same."""

import os
import random
from pathlib import Path

import pytest
from mega_loader import MegaWarning, OfflineError, load_state_dict, mega_open, prefetch
from safetensors.numpy import load_file
from support.models import BLOCK, cached_files, flip_inside, write_model

URL = "s3://models/many/"
# Tensors of this size lie across checkpoints and across blocks.
SIZE = 3000
BLOCKS = 4


@pytest.fixture
def expected(store):
    """The tensors of a model that is in the cache."""
    folder = store.root / "models/many"
    write_model(folder, shards=1, tensors=(BLOCKS * BLOCK - 1_000_000) // SIZE, size=SIZE)
    prefetch(URL)
    store.reset()
    return load_file(next(folder.glob("*.safetensors")))


def bytes_read():
    return int(Path("/proc/self/io").read_text().split()[1])


def drop_checkpoints(cache):
    """Leaves the table as 0.1.0 wrote it."""
    table = cached_files(cache, larger_than=BLOCK)[0].with_name("table")
    table.chmod(0o600)
    os.truncate(table, 8 * BLOCKS)


@pytest.mark.parametrize("has_checkpoints", [True, False])
def test_random_reads_take_little_more_than_their_tensors(store, expected, cache, has_checkpoints):
    if not has_checkpoints:
        drop_checkpoints(cache)
    names = random.Random(0).sample(sorted(expected), 300)
    with mega_open(URL, framework="numpy") as model:
        before = bytes_read()
        assert all(model.get_tensor(name).tobytes() == expected[name].tobytes() for name in names)
        whole_blocks = 1 if has_checkpoints else 1 + BLOCKS
        assert bytes_read() - before < len(names) * 24_000 + whole_blocks * BLOCK
        assert model.stats()["bytes_from_cache"] == len(names) * SIZE
    assert store.moved == 0


def test_a_load_of_few_tensors_reads_few_bytes(expected):
    with mega_open(URL) as model:
        names = model.keys()[2000::500]
    before = bytes_read()
    loaded = load_state_dict(URL, framework="numpy", tensor_filter=names.__contains__)
    assert bytes_read() - before < BLOCK
    assert list(loaded) == names and all(loaded[name].tobytes() == expected[name].tobytes() for name in names)


@pytest.mark.parametrize("has_checkpoints", [True, False])
def test_a_byte_that_rots_between_two_reads_is_fetched_again(store, expected, cache, has_checkpoints):
    if not has_checkpoints:
        drop_checkpoints(cache)
    with mega_open(URL, framework="numpy") as model:
        name = model.keys()[3000]
        for _ in range(2):
            assert model.get_tensor(name).tobytes() == expected[name].tobytes()
        flip_inside(cached_files(cache, larger_than=BLOCK)[0], expected[name].tobytes())
        with pytest.warns(MegaWarning, match="damaged in the cache"):
            assert model.get_tensor(name).tobytes() == expected[name].tobytes()
    assert store.moved == BLOCK


def test_offline_a_rotten_tensor_is_an_error(expected, cache):
    with mega_open(URL, framework="numpy", offline=True) as model:
        sound, rotten = model.keys()[2000], model.keys()[3000]
        flip_inside(cached_files(cache, larger_than=BLOCK)[0], expected[rotten].tobytes())
        assert model.get_tensor(sound).tobytes() == expected[sound].tobytes()
        with pytest.warns(MegaWarning, match="damaged"), pytest.raises(OfflineError, match="of-00001"):
            model.get_tensor(rotten)
