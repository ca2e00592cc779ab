"""`mega_open(pg=...)` on three Gloo ranks, each with a cache of its own unless a test says otherwise."""

import functools
import itertools
import operator
import os
import random
import shutil
import signal

import numpy as np
import pytest
import safetensors.torch
import torch
import torch.distributed as dist
from checking.signers import PUBLISHER, sign_model
from gguf import GGMLQuantizationType as Kind
from mega_loader import (
    AccessDeniedError,
    ChangedError,
    InvalidArgumentError,
    NotFoundError,
    UnreachableError,
    UnsupportedError,
    mega_open,
)
from mega_loader._distributed.group import Group
from mega_loader._distributed.peer import Peer
from support import ranks as harness
from support.command import load, mega
from support.models import BLOCK, read_digests, size_of, write_model
from support.ranks import COUNT, Each
from support.training import Trainer
from support.writers import blocks, digests, layers, noise, save, write_as, write_gguf

# The most that a group may take from the store, in models.
TRAFFIC = 1.25
# Tensors of this size or more have a collective of their own.
LARGE = 8 << 20
PIECE = 4 * BLOCK


@pytest.fixture(scope="module")
def ranks():
    with harness.start() as ranks:
        yield ranks


@pytest.fixture(scope="module")
def _heavy_files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("heavy")
    yield folder, dict(sorted(write_model(folder, shards=2, tensors=2, size=LARGE).items()))
    shutil.rmtree(folder)


@pytest.fixture
def heavy(folder, _heavy_files):
    """The digests of four large tensors at s3://models/m, in two shards of two pieces."""
    shutil.copytree(_heavy_files[0], folder, copy_function=os.link)
    return _heavy_files[1]


def digest(value):
    if isinstance(value, dict):
        return {name: digest(item) for name, item in value.items()}
    if hasattr(value, "get_raw"):
        return digest(value.get_raw())
    if isinstance(value, np.ndarray):
        return "numpy", digest(torch.from_numpy(value))
    return digests(value)["tensor"] if isinstance(value, torch.Tensor) else value


def shard(tensor, dim, rank, count=COUNT):
    if dim == -1:
        return tensor
    step = -(-tensor.shape[dim] // count)
    return tensor[(slice(None),) * dim + (slice(rank * step, (rank + 1) * step),)]


def whole(names):
    return [("get_tensor", name) for name in names]


def read(source, calls, members=None, prepare=None, **settings):
    """A job. It yields "open", each call's digest, and the statistics. A call is a method's path and its arguments,
    or a function."""
    group = dist.new_group(members) if members else dist.group.WORLD
    if members and dist.get_rank() not in members:
        return
    if prepare:
        prepare()
    with mega_open(source, pg=group, **settings) as model:
        yield "open"
        for call in calls:
            yield call() if callable(call) else digest(operator.attrgetter(call[0])(model)(*call[1:]))
    yield model.stats()


def results(outcome):
    return outcome.values[1 : None if outcome.error else -1]


def stats(outcomes, key):
    return [outcome.values[-1][key] for outcome in outcomes]


def read_exactly(ranks, source, expected, **options):
    """Every rank reads the tensors in the order of `expected`."""
    outcomes = ranks.run(read, source, whole(expected), **options)
    assert [results(outcome) for outcome in outcomes] == [list(expected.values())] * COUNT
    return outcomes


def assert_all_raise(outcomes, kind, after, culprit=None):
    """`after` is how many steps succeed first, of which opening is one."""
    for rank, outcome in enumerate(outcomes):
        assert isinstance(outcome.error, kind), outcome.traceback
        assert len(outcome.values) == after and outcome.in_step
        assert culprit in (None, rank) or f"rank {culprit}" in str(outcome.error)
    assert len({type(outcome.error) for outcome in outcomes}) == 1


def assert_each_restarts_offline(ranks, model):
    for rank in range(COUNT):
        assert load(model.url, MEGA_CACHE_DIR=ranks.cache(rank), MEGA_OFFLINE=1)["tensors"] == model.digests


@pytest.mark.sampled
@pytest.mark.parametrize("order", ["in order", "shuffled"])
def test_three_ranks_take_one_copy_from_the_store_and_each_can_restart_offline(ranks, store, model, order):
    names = sorted(model.digests)
    if order == "shuffled":
        random.Random(0).shuffle(names)
    outcomes = read_exactly(ranks, model.url, {name: model.digests[name] for name in names})
    assert model.size <= store.moved <= TRAFFIC * model.size
    fetched, received = stats(outcomes, "bytes_fetched"), stats(outcomes, "bytes_received")
    assert all(0.99 * model.size <= sum(pair) <= TRAFFIC * model.size for pair in zip(fetched, received, strict=True))
    assert all(stats(outcomes, "bytes_sent"))
    store.reset()
    assert_each_restarts_offline(ranks, model)
    assert stats(read_exactly(ranks, model.url, model.digests, offline=True), "bytes_received") == [0] * COUNT
    assert not store.log


def test_a_published_model_is_taken_once(ranks, store, folder, smol):
    shutil.copytree(smol, folder, copy_function=os.link)
    read_exactly(ranks, "s3://models/m", dict(sorted(read_digests(smol).items())))
    assert store.moved <= TRAFFIC * size_of(smol)


def test_shards_of_every_shape_match_safetensors(ranks, store, folder):
    shapes = [(), (0,), (1,), (4,), (0, 5), (5, 0), (2, 7), (6, 9), (7, 1), (4, 5, 2), (1001, 4201)]
    dtypes = itertools.cycle([torch.bfloat16, torch.float32, torch.bool, torch.int64, torch.float8_e4m3fn])
    tensors = {f"{shape}": noise(*shape, dtype=next(dtypes), seed=seed) for seed, shape in enumerate(shapes)}
    save(folder / "model.safetensors", tensors)
    tensors = safetensors.torch.load_file(folder / "model.safetensors")
    assert max(tensor.nbytes for tensor in tensors.values()) > LARGE
    cuts = [(name, dim) for name, tensor in tensors.items() for dim in range(-1, tensor.dim())]
    methods = itertools.cycle(["get_sharded", "fb.get_sharded", "fb.get_sharded_wrapped"])
    for rank, outcome in enumerate(ranks.run(read, "s3://models/m", [(next(methods), *cut) for cut in cuts])):
        expected = {(name, dim): digest(shard(tensors[name], dim, rank)) for name, dim in cuts}
        assert dict(zip(cuts, results(outcome), strict=True)) == expected
    assert store.moved <= TRAFFIC * size_of(folder)


@pytest.mark.parametrize("framework", ["pt", "numpy"])
def test_the_calls_of_the_file_buffer(ranks, folder, framework):
    tensors = {"q": noise(7, 5), "k": noise(2, 5, seed=1), "v": noise(7, 4, seed=2), "big": noise(2100, 1000, seed=3)}
    save(folder / "model.safetensors", tensors)
    dims = {"big": 1, "q": 0, "k": -1}

    def expect(rank):
        cut = functools.partial(shard, rank=rank)
        return [
            (("get_tensor_wrapped", "k"), tensors["k"]),
            (("fb.push_tensor", "q", 2), tensors["q"] if rank == 2 else None),
            (("fb.push_tensor", "big", 1), tensors["big"] if rank == 1 else None),
            (("fb.get_multi_cols", ["q", "k"], 0), torch.cat([cut(tensors[name], 0) for name in "qk"], 0)),
            (("fb.get_multi_cols", ["v", "q"], 1), torch.cat([cut(tensors[name], 1) for name in "vq"], 1)),
            (("fb.as_dict", dims), {name: cut(tensors[name], dim) for name, dim in dims.items()}),
            (("fb.get_tensor", "big"), tensors["big"]),
            (("fb.get_shape", "big"), [2100, 1000]),
        ]

    def convert(value):
        if isinstance(value, dict):
            return {name: convert(item) for name, item in value.items()}
        return value.numpy() if framework == "numpy" and isinstance(value, torch.Tensor) else value

    outcomes = ranks.run(read, "s3://models/m", [call for call, _ in expect(0)], framework=framework)
    for rank, outcome in enumerate(outcomes):
        assert results(outcome) == [digest(convert(value)) for _, value in expect(rank)]


def read_with_a_private_slice(source, names):
    with mega_open(source, pg=dist.group.WORLD) as model:
        if dist.get_rank() == 1:
            assert model.keys() == names and model.metadata() and model.stats()
            assert digest(model.get_slice(names[-1])[5:9]) == digest(model.get_slice(names[-1])[:][5:9])
        yield {name: digest(model.get_tensor(name)) for name in names}


def test_one_rank_alone_may_make_the_local_calls(ranks, model):
    outcomes = ranks.run(read_with_a_private_slice, model.url, sorted(model.digests))
    assert [outcome.values for outcome in outcomes] == [[model.digests]] * COUNT


@pytest.mark.parametrize("members", [[1, 2], [2]], ids=str)
def test_a_subgroup_numbers_its_own_ranks(ranks, store, folder, members):
    tensors = layers(3, rows=3001)
    save(folder / "model.safetensors", tensors)
    calls = [*(("get_sharded", name, 0) for name in tensors), ("fb.push_tensor", "layers.0.w", 0)]
    outcomes = ranks.run(read, "s3://models/m", calls, members)
    for place, rank in enumerate(members):
        expected = [shard(tensor, 0, place, len(members)) for tensor in tensors.values()]
        assert results(outcomes[rank]) == [*map(digest, expected), None if place else digest(tensors["layers.0.w"])]
    assert store.moved <= TRAFFIC * size_of(folder) and not ranks.cache(0).exists()
    assert bool(outcomes[2].calls) == (len(members) > 1)


def test_anything_but_a_process_group_is_refused(store):
    for group in ("gloo", dist.GroupMember.NON_GROUP_MEMBER):
        with pytest.raises(UnsupportedError, match="pg"):
            mega_open("s3://models/m", pg=group)
    assert not store.log


@pytest.mark.parametrize("form", ["mega zstd", "mega chunks", "pytorch views"])
def test_other_formats_are_shared_too(ranks, store, folder, form):
    tensors = layers(4, rows=4000, levels=64)
    write_as(form, folder, tensors)
    cuts = list(zip(tensors, [0, 1, -1, 0], strict=True))
    for rank, outcome in enumerate(ranks.run(read, "s3://models/m", [("get_sharded", *cut) for cut in cuts])):
        assert results(outcome) == [digest(shard(tensors[name], dim, rank)) for name, dim in cuts]
    assert store.moved <= TRAFFIC * sum(path.stat().st_size for path in folder.iterdir())


def test_a_quantised_tensor_is_cut_only_between_blocks(ranks, store, folder):
    tensors = {"even": blocks(Kind.Q4_K, 10_000, 6), "odd": blocks(Kind.Q8_0, 7, 4, seed=1)}
    (path,) = write_gguf(folder / "model.gguf", tensors)
    cuts = [("even", 0), ("even", 1), ("odd", 0), ("odd", -1)]
    outcomes = ranks.attempt(read, "s3://models/m", [("get_sharded", *cut) for cut in [*cuts, ("odd", 1)]])
    assert_all_raise(outcomes, InvalidArgumentError, after=1 + len(cuts))
    for rank, outcome in enumerate(outcomes):
        assert results(outcome) == [digest(shard(torch.tensor(tensors[name][0]), dim, rank)) for name, dim in cuts]
    assert store.moved <= TRAFFIC * path.stat().st_size


def test_a_model_on_the_hub_is_taken_once(ranks, hub, store, model):
    read_exactly(ranks, model.url, model.digests)
    assert store.moved <= TRAFFIC * model.size


def test_a_manifest_lets_objects_without_an_etag_be_shared(ranks, store, model):
    mega("manifest", model.folder)
    store.set(no_etag=True)
    read_exactly(ranks, f"{store.url}/models/llama/", model.digests)
    assert store.moved <= TRAFFIC * model.size


def test_a_pack_is_taken_once(ranks, store, folder, tmp_path):
    trainer = Trainer(tmp_path / "model", elements=2_500_000)
    mega("push", trainer.folder, folder, "--pack")
    read_exactly(ranks, "s3://models/m/", trainer.digests)
    assert store.moved <= 0.67 * TRAFFIC * trainer.size


def test_each_warm_rank_takes_a_small_patch_itself(ranks, site, tmp_path):
    trainer = Trainer(tmp_path / "model")
    mega("push", trainer.folder, site.source, "--patch-only")
    read_exactly(ranks, site.source, trainer.digests)
    mega("push", trainer.step().folder, site.source, "--patch-only")
    site.reset()
    outcomes = read_exactly(ranks, site.source, trainer.digests)
    assert site.down < 0.02 * trainer.size and stats(outcomes, "bytes_received") == [0] * COUNT


def test_ranks_share_a_model_whose_manifest_is_signed(ranks, store, folder, heavy):
    mega("manifest", folder)
    sign_model(folder)
    outcomes = read_exactly(ranks, "s3://models/m", heavy, signed_by=PUBLISHER.public_pem)
    assert store.moved <= TRAFFIC * size_of(folder)
    assert {route["checked_by"] for routes in stats(outcomes, "routes") for route in routes} == {"signature"}


def test_each_rank_reads_a_local_folder_itself(ranks, model):
    outcomes = read_exactly(ranks, str(model.folder), model.digests)
    assert stats(outcomes, "bytes_received") == stats(outcomes, "bytes_sent") == [0] * COUNT


def test_a_thousand_small_tensors_cost_few_collectives(ranks, store, folder):
    expected = write_model(folder, shards=2, tensors=500, size=20_000)
    outcomes = read_exactly(ranks, "s3://models/m", dict(sorted(expected.items())))
    assert all(0 < len(outcome.calls) < 30 for outcome in outcomes)
    assert store.moved <= TRAFFIC * size_of(folder)


def test_one_tensor_of_a_large_model_fetches_little(ranks, store, large):
    read_exactly(ranks, large.url, {"layers.2.w4": large.digests["layers.2.w4"]})
    # It lies across two pieces. The rest is headers.
    assert store.moved < 2 * PIECE + (1 << 20)


def test_ranks_that_share_a_cache_broadcast_nothing(ranks, store, model, cache):
    outcomes = read_exactly(ranks, model.url, model.digests, cache_dir=cache)
    assert stats(outcomes, "bytes_received") == stats(outcomes, "bytes_sent") == [0] * COUNT
    assert not any("broadcast" in outcome.calls for outcome in outcomes)
    assert store.moved <= TRAFFIC * model.size


def test_two_ranks_with_one_cache_count_as_one_node(ranks, store, model, cache):
    outcomes = read_exactly(ranks, model.url, model.digests, cache_dir=Each(cache, ranks.cache(1), cache))
    assert store.moved <= TRAFFIC * model.size
    assert 0 < sum(stats(outcomes, "bytes_received")) <= TRAFFIC * model.size


def test_a_warm_rank_serves_the_cold_ones(ranks, store, model):
    load(model.url, MEGA_CACHE_DIR=ranks.cache(1))
    store.reset()
    outcomes = read_exactly(ranks, model.url, model.digests)
    assert not any(request.is_bulk for request in store.log)
    assert [count >= 0.99 * model.size for count in stats(outcomes, "bytes_received")] == [True, False, True]
    assert [bool(count) for count in stats(outcomes, "bytes_sent")] == [False, True, False]
    assert_each_restarts_offline(ranks, model)


def test_a_rank_that_only_receives_can_restart_offline(ranks, folder):
    expected = write_model(folder, shards=1, tensors=1, size=LARGE)
    ranks.run(read, "s3://models/m", [("fb.push_tensor", name, 0) for name in expected])
    assert load("s3://models/m", MEGA_CACHE_DIR=ranks.cache(2), MEGA_OFFLINE=1)["tensors"] == expected


def test_one_rank_alone_may_ask_to_verify(ranks, heavy):
    read_exactly(ranks, "s3://models/m", heavy, verify=Each(True, False, False))


def damage_pieces(method):
    def send(self, piece):
        data, crc = original(self, piece)
        np.asarray(data)[-1] ^= 1
        return data, crc

    def receive(self, piece, data, crc):
        data[-1] ^= 1
        return original(self, piece, data, crc)

    original = getattr(Peer, method)
    setattr(Peer, method, send if method == "read" else receive)


@pytest.mark.parametrize(("method", "refused"), [("read", [1, 0, 1]), ("write", [0, 2, 0])], ids=["sent", "received"])
def test_a_damaged_piece_is_refused_and_taken_from_the_store(ranks, model, method, refused):
    prepare = Each(None, functools.partial(damage_pieces, method), None)
    outcomes = read_exactly(ranks, model.url, model.digests, prepare=prepare, warns=True)
    assert stats(outcomes, "refused") == refused
    assert [bool(outcome.warnings) for outcome in outcomes] == list(map(bool, refused))
    assert_each_restarts_offline(ranks, model)


def test_a_rank_with_no_room_warns_and_reads_from_the_store(ranks, model):
    outcomes = read_exactly(ranks, model.url, model.digests, cache_limit=Each(0, None, None), warns=True)
    assert [bool(outcome.warnings) for outcome in outcomes] == [True, False, False]
    assert all(warning.startswith("MegaWarning") for warning in outcomes[0].warnings)
    assert sum(stats(outcomes, "bytes_fetched")[1:]) <= model.size


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        (NotFoundError, {"variant": Each(None, "absent", None)}),
        (InvalidArgumentError, {"device": Each("cpu", "abacus", "cpu")}),
    ],
    ids=["source", "argument"],
)
def test_one_ranks_failure_to_open_is_raised_on_all(ranks, model, kind, settings):
    assert_all_raise(ranks.attempt(read, model.url, [], **settings), kind, after=0, culprit=1)


def test_one_ranks_failure_to_fetch_is_raised_on_all(ranks, store, model):
    def refuse(handler):
        is_barred = "Credential=barred/" in handler.asked.headers["authorization"]
        return is_barred and handler.asked.is_bulk and handler.refuse(403, "AccessDenied")

    store.script, keys = refuse, {"AWS_ACCESS_KEY_ID": Each("test", "barred", "test")}
    outcomes = ranks.attempt(read, model.url, whole(model.digests), env=keys)
    assert_all_raise(outcomes, AccessDeniedError, after=len(outcomes[1].values), culprit=1)


def test_an_unknown_name_on_one_rank_is_raised_on_all(ranks, heavy):
    first, second, *_ = heavy
    calls = Each(whole([first, second]), whole([first, second]), whole([first, "absent"]))
    assert_all_raise(ranks.attempt(read, "s3://models/m", calls), NotFoundError, after=2, culprit=2)


def test_ranks_that_ask_for_different_tensors_all_fail(ranks, heavy):
    first, second, third, _ = heavy
    calls = Each(whole([first, second]), whole([first, third]), whole([first, second]))
    assert_all_raise(ranks.attempt(read, "s3://models/m", calls), InvalidArgumentError, after=2)


def test_different_small_tensors_are_noticed_by_the_close_at_the_latest(ranks, publish):
    model = publish("m", shards=1, size=1000)
    first, second = model.digests
    outcomes = ranks.attempt(read, model.url, Each(whole([first, second]), whole([first]), whole([first, second])))
    assert all(isinstance(outcome.error, InvalidArgumentError) and outcome.in_step for outcome in outcomes)


def fail():
    raise ZeroDivisionError


@pytest.mark.parametrize("others", ["read on", "close"])
def test_a_ranks_own_exception_makes_the_others_raise(ranks, heavy, others):
    calls = whole(heavy)[: 1 if others == "close" else None]
    outcomes = ranks.attempt(read, "s3://models/m", Each([calls[0], fail], calls, calls))
    assert type(outcomes[0].error) is ZeroDivisionError and outcomes[0].in_step
    assert_all_raise(outcomes[1:], UnreachableError, after=2)
    assert all("rank 0" in str(o.error) and "ZeroDivisionError" in str(o.error) for o in outcomes[1:])


def as_if_only_nccl():
    """Gloo stands in for NCCL, and the CPU for the GPU."""
    dist.get_backend_config = lambda _: "cuda:nccl"
    Group._gpu = lambda _: torch.device("cpu")


def read_twice(source, first_calls, calls):
    """A job that opens a second model on one group, however the first has ended."""
    try:
        yield from read(source, first_calls, prepare=as_if_only_nccl)
    except (ZeroDivisionError, UnreachableError) as error:
        yield type(error), str(error)
    yield from read(source, calls)


def test_without_gloo_a_rank_that_leaves_starts_no_collective_and_the_group_stays_usable(ranks, heavy):
    calls = whole(heavy)
    outcomes = ranks.run(read_twice, "s3://models/m", Each(calls, [calls[0], fail], calls), calls)
    kinds, messages = zip(*(outcome.values[2] for outcome in outcomes), strict=True)
    assert kinds == (UnreachableError, ZeroDivisionError, UnreachableError)
    assert "rank 1" in messages[0] and "ZeroDivisionError" in messages[2]
    for outcome in outcomes:
        assert outcome.values[4:-1] == list(heavy.values())
        # Each open gathers what the ranks have cached.
        assert outcome.calls.count("all_gather") == 2


def test_without_gloo_a_rank_can_leave_while_the_others_are_in_a_collective_of_their_own(ranks, heavy):
    outcomes = ranks.attempt(leave_and_reduce)
    assert [outcome.values for outcome in outcomes] == [[COUNT]] * COUNT
    assert [type(outcome.error) for outcome in outcomes] == [UnreachableError, ZeroDivisionError, UnreachableError]


def leave_and_reduce():
    """A job in which the others come to their close only after rank 1 has left, and has joined their all-reduce."""
    as_if_only_nccl()
    total = torch.ones(1)
    try:
        with mega_open("s3://models/m", pg=dist.group.WORLD):
            if dist.get_rank() == 1:
                fail()
            dist.all_reduce(total)
            yield total.item()
    except ZeroDivisionError:
        dist.all_reduce(total)
        yield total.item()
        raise


def test_ranks_that_see_different_versions_all_fail(ranks, publish):
    model = publish("m")
    load(model.url, MEGA_CACHE_DIR=ranks.cache(1))
    publish("m")
    assert_all_raise(ranks.attempt(read, model.url, [], offline=Each(False, True, False)), ChangedError, after=0)


def test_two_models_whose_etags_are_equal_are_not_taken_for_one(ranks, store, model):
    shutil.copytree(model.folder, store.root / "models/twin", copy_function=os.link)
    sources = Each(model.url, "s3://models/twin/", model.url)
    assert_all_raise(ranks.attempt(read, sources, []), ChangedError, after=0)


def test_a_local_path_that_names_different_files_on_one_host_is_refused(ranks, publish):
    places = (publish(name).folder for name in ("one", "other"))
    one, other = (functools.partial(os.chdir, place) for place in places)
    assert_all_raise(ranks.attempt(read, ".", [], prepare=Each(one, one, other)), ChangedError, after=0)


def replace(folder, staged):
    dist.barrier()
    if dist.get_rank() == 0:
        for path in staged.iterdir():
            path.replace(folder / path.name)
    dist.barrier()


def test_a_model_replaced_midway_is_never_a_mixture(ranks, folder, heavy, tmp_path):
    write_model(tmp_path / "new", shards=2, tensors=2, size=LARGE, seed=1)
    first, *rest = whole(heavy)
    outcomes = ranks.attempt(
        read, "s3://models/m", [first, functools.partial(replace, folder, tmp_path / "new"), *rest]
    )
    assert_all_raise(outcomes, ChangedError, after=len(outcomes[0].values))
    for outcome in outcomes:
        found = list(filter(None, results(outcome)))
        assert found and found == list(heavy.values())[: len(found)]


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def test_a_killed_rank_makes_the_others_raise_and_the_next_run_works(ranks, heavy):
    calls = whole(heavy)
    first, killed, last = ranks.attempt(read, "s3://models/m", Each(calls, [calls[0], die], calls))
    assert killed is None
    for outcome in (first, last):
        assert isinstance(outcome.error, UnreachableError), outcome.traceback
        assert results(outcome) == list(heavy.values())[: len(results(outcome))]
    read_exactly(ranks, "s3://models/m", heavy)
