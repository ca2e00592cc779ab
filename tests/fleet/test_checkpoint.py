"""`MegaStorageReader`, on checkpoints that PyTorch's own writers have saved."""

import collections
import os
import pickle
import shutil
import warnings
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp
from gguf import GGMLQuantizationType as Kind
from mega_loader import ChangedError, CorruptError, InvalidFormatError, NotFoundError, UnsupportedError
from mega_loader.checkpoint import MegaStorageReader
from servers.stores import published
from support import ranks as harness
from support.command import mega
from support.models import BLOCK, flip_byte
from support.ranks import COUNT, Each
from support.writers import blocks, digests, layers, noise, save, write_as, write_gguf
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Replicate, Shard, distribute_tensor

URL = "s3://models/m"
# A row is a quarter of a block, so each rank's share of the rows is four blocks.
LARGE = (48, BLOCK // 16)

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is (disabled|unavailable)")


@pytest.fixture(scope="module")
def ranks():
    with harness.start(__name__, "torch._dynamo") as ranks:
        yield ranks


def tensors(seed=0, with_large=False):
    """Three ranks get unequal shares of these, or none."""
    state = {
        "rows": noise(10, 7, seed=seed),
        "columns": noise(5, 8, dtype=torch.bfloat16, seed=seed),
        "short": noise(2, dtype=torch.int64, seed=seed),
        "cube": noise(4, 5, 6, dtype=torch.int16, seed=seed),
        "scalar": torch.tensor(seed + 0.5),
    }
    return state | ({"large": noise(*LARGE, seed=seed)} if with_large else {})


def spread(state, dims):
    """`state` as DTensors, each sharded along its entry in `dims`, or else replicated."""
    mesh = init_device_mesh("cpu", (COUNT,))
    placements = {name: Shard(dims[name]) if name in dims else Replicate() for name in state}
    return {name: distribute_tensor(state[name], mesh, [placements[name]], src_data_rank=None) for name in state}


def zeros_like(state):
    return {name: torch.zeros(tensor.shape, dtype=tensor.dtype) for name, tensor in state.items()}


def save_on_ranks(folder, form, dims, **choice):
    # Each tensor has a file of its own, so some ranks lack some of the numbered files.
    state = spread(tensors(**choice), dims)
    numbers = {name: number for number, name in enumerate(state, 1)}
    as_safetensors = form == "sharded safetensors"
    writer = dcp.HuggingFaceStorageWriter(folder, numbers, save_distributed=True) if as_safetensors else None
    dcp.save(state, storage_writer=writer or dcp.FileSystemWriter(folder))
    yield


def load_on_ranks(source, dims, **choice):
    """A job. It yields the digests of this rank's shares, those that they should have, and the statistics."""
    expected, stats = tensors(**choice), {}
    state = spread(zeros_like(expected), dims)
    try:
        dcp.load(state, storage_reader=MegaStorageReader(source, stats=stats))
    except dcp.CheckpointException as error:
        assert not any(tensor.to_local().any() for tensor in state.values())
        raise next(iter(error.failures.values()))[0] from None
    for values in (state, spread(expected, dims)):
        yield digests({name: tensor.to_local() for name, tensor in values.items()})
    yield stats


def load(source, state, **settings):
    """Loads `state` in this process. Raises the reader's own error."""
    reader = MegaStorageReader(source, **settings)
    # PyTorch would turn this call's error into text.
    reader.read_metadata()
    try:
        dcp.load(state, storage_reader=reader)
    except dcp.CheckpointException as error:
        raise error.failures[0][0] from None
    return state


def assert_loads(source, expected, **settings):
    assert digests(load(source, zeros_like(expected), **settings)) == digests(expected)


SAVED_DIMS = {"rows": 1, "columns": 0, "short": 0, "cube": 1, "large": 0}
LOADED_DIMS = {"rows": 0, "columns": 1, "short": 0, "cube": 2, "large": 0}


@pytest.mark.sampled
@pytest.mark.parametrize("form", ["safetensors", "sharded safetensors", "distcp", "distcp of one process"])
def test_three_ranks_reshard_exactly_and_each_fetches_its_share(ranks, store, folder, form):
    if form == "safetensors":
        save(folder / "model.safetensors", tensors(with_large=True))
    elif form == "distcp of one process":
        dcp.save(tensors(with_large=True), checkpoint_id=folder)
    else:
        ranks.run(save_on_ranks, folder, form, SAVED_DIMS, with_large=True)
    size = sum(path.stat().st_size for path in folder.iterdir())
    share = LARGE[0] * LARGE[1] * 4 // COUNT

    outcomes = ranks.run(load_on_ranks, URL, LOADED_DIMS, with_large=True)
    for loaded, expected, stats in (outcome.values for outcome in outcomes):
        assert loaded == expected
        # Beside its own blocks, a rank needs those with the small tensors, and one that its share ends in.
        assert share <= stats["bytes_fetched"] <= share + 3.1 * BLOCK
    assert size <= store.moved <= size + COUNT * 3.1 * BLOCK


def test_ranks_with_different_versions_all_fail_before_a_tensor_is_written(ranks, store, folder):
    dcp.save(tensors(), checkpoint_id=folder)
    ranks.run(load_on_ranks, URL, LOADED_DIMS)
    shutil.rmtree(folder)
    dcp.save(tensors(seed=1), checkpoint_id=folder)
    for outcome in ranks.attempt(load_on_ranks, URL, LOADED_DIMS, env={"MEGA_OFFLINE": Each(0, 0, 1)}):
        assert isinstance(outcome.error, ChangedError) and "rank 2" in str(outcome.error) and outcome.in_step


def test_one_ranks_failure_to_open_is_raised_on_all(ranks, folder):
    dcp.save(tensors(), checkpoint_id=folder)
    for outcome in ranks.attempt(load_on_ranks, Each(URL, f"{URL}isspelt", URL), LOADED_DIMS):
        assert "there is nothing at `s3://models/misspelt" in str(outcome.error) and outcome.in_step


def test_sharded_safetensors_that_lack_a_ranks_file_are_refused(ranks, folder):
    ranks.run(save_on_ranks, folder, "sharded safetensors", SAVED_DIMS)
    assert_loads(URL, tensors())
    (folder / "shard-00002-model-00001-of-00005.safetensors").unlink()
    with pytest.raises(InvalidFormatError, match="parts of 'rows' do not make up"):
        load(folder, zeros_like(tensors()))


@pytest.mark.parametrize("place", ["disk", "http", "hub"])
def test_a_checkpoint_is_read_from_any_source_whatever_lies_beside_it(store, folder, place):
    dcp.save(tensors(), checkpoint_id=folder)
    torch.save(tensors(seed=1), folder / "common.pt")
    dcp.save(tensors(seed=2), checkpoint_id=folder / "earlier")
    if place == "http":
        mega("manifest", folder)
    with published(place, store, folder) as source:
        assert_loads(source, tensors())
        assert_loads(source, tensors(), offline=True)


@pytest.mark.parametrize("form", ["mega zstd", "pytorch sharded", "pytorch views"])
def test_a_model_in_another_format_is_a_checkpoint_too(folder, form):
    name = write_as(form, folder, layers())
    assert_loads(URL, layers())
    assert_loads(f"{URL}/{name}", layers())


def test_a_quantised_tensor_is_its_blocks(folder):
    quantised = blocks(Kind.Q8_0, 7, 4)
    write_gguf(folder / "model.gguf", {"weight": quantised})
    assert_loads(URL, {"weight": torch.tensor(quantised[0])})


def test_odd_tensors_and_other_values_come_back_as_from_pytorchs_reader(folder):
    odd = {
        "transposed": noise(3, 5).T,
        "channels last": noise(2, 3, 4, 5).contiguous(memory_format=torch.channels_last),
        "conjugated": torch.tensor([1 + 2j, 3 - 4j]).conj(),
        "float8": noise(4, 4, dtype=torch.float8_e4m3fn),
        "mask": noise(9, dtype=torch.bool),
        "empty": noise(0, 3),
    }
    values = {"step": 7, "betas": (0.9, 0.99), "name": "adamw"}
    dcp.save({"model": odd, "optimizer": values}, checkpoint_id=folder)
    ours, theirs = ({"model": zeros_like(odd), "optimizer": dict.fromkeys(values)} for _ in range(2))
    load(URL, ours)
    dcp.load(theirs, checkpoint_id=folder)
    assert digests(ours["model"]) == digests(theirs["model"]) and ours["optimizer"] == values
    assert MegaStorageReader(URL).read_metadata().planner_data["optimizer.step"] == ("optimizer", "step")


class MakesFolder:
    """Unpickling it makes the folder `ran`."""

    def __reduce__(self):
        return os.mkdir, ("ran",)


def test_no_code_in_a_checkpoint_is_run(folder):
    dcp.save(tensors() | {"extra": MakesFolder(), "counts": collections.deque([1])}, checkpoint_id=folder)
    metadata = pickle.loads((folder / ".metadata").read_bytes())
    metadata.planner_data = MakesFolder()
    (folder / ".metadata").write_bytes(pickle.dumps(metadata))

    assert_loads(URL, tensors())
    with pytest.raises(UnsupportedError, match=r"'extra' .* without running code"):
        load(URL, {"extra": None})
    with pytest.raises(UnsupportedError, match="add_safe_globals"):
        load(URL, {"counts": None})
    assert not Path("ran").exists()

    with warnings.catch_warnings(action="ignore"):
        dcp.FileSystemReader(folder).read_metadata()
    assert Path("ran").exists()


DAMAGE = {
    "no metadata": (lambda folder: (folder / ".metadata").unlink(), NotFoundError, "save has not finished"),
    "cut metadata": (lambda folder: os.truncate(folder / ".metadata", 100), InvalidFormatError, "`.metadata` of"),
    "no data": (lambda folder: (folder / "__0_0.distcp").unlink(), NotFoundError, "lacks '__0_0.distcp'"),
    "cut data": (lambda folder: os.truncate(folder / "__0_0.distcp", 100), InvalidFormatError, "is shorter"),
    "other data": (lambda folder: (folder / "__0_0.distcp").write_bytes(bytes(99_000)), InvalidFormatError, "save`"),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_checkpoint_is_an_error_that_names_the_cause(folder, damage):
    dcp.save(tensors(), checkpoint_id=folder)
    spoil, kind, words = DAMAGE[damage]
    spoil(folder)
    with pytest.raises(kind, match=words):
        load(URL, zeros_like(tensors()))


def test_a_pushed_checkpoint_is_checked_and_can_be_named_by_its_version(tmp_path):
    dcp.save(tensors(), checkpoint_id="saved")
    version, stats = mega("push", "saved", "pushed")["version"], {}
    assert_loads("pushed", tensors(), revision=version, stats=stats)
    assert stats["verified"] and stats["version"] == version
    with pytest.raises(NotFoundError, match=f"is at version {version}"):
        load("pushed", {}, revision="0123abcd")
    flip_byte(tmp_path / "pushed/__0_0.distcp", 900)
    with pytest.raises(CorruptError):
        load("pushed", zeros_like(tensors()))
