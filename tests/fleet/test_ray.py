"""`mega_loader.ray` on a real cluster. A call starts a process on each node, so tests make few, on few nodes."""

import contextlib
import json
import os
import shutil
import signal
import threading
import time
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import mega_loader.ray as fleet
import pytest
import ray
from checking.signers import PUBLISHER, sign_model
from mega_loader import (
    AccessDeniedError,
    ChangedError,
    InvalidArgumentError,
    MegaWarning,
    NotFoundError,
    UnreachableError,
)
from mega_loader._distributed.wire import Listener, Offer
from servers import stores
from servers.cluster import Cluster
from servers.simstore import etag_of
from support.command import ROOT, fails, listed, load, mega, prefetch, wait_until
from support.models import BLOCK, cached_files, contents, flip_byte, read_digests, write_model

pytestmark = pytest.mark.alone

THREE, TWO = {"age": "old"}, {"age": "old", "role": "worker"}
PIECE = 4 * BLOCK
# The headers and small files that a node reads for itself.
LITTLE = 1 << 20
# Adding CRC-32C's own polynomial to bytes changes no CRC-32C that covers them.
POLYNOMIAL = bytes.fromhex("f176ec0501")
# Every worker runs this as it starts. It acts on the files that a test puts in its node's folder.
FAULTS = """
import os, pathlib, signal, sys, time

if any(argument.endswith("default_worker.py") for argument in sys.orig_argv):
    import numpy
    from mega_loader._distributed.peer import Peer
    from mega_loader._distributed.wire import Offer

    folder, read, write = pathlib.Path(os.environ["MEGA_CACHE_DIR"]).parent, Peer.read, Peer.write

    def faulty_read(self, piece):
        while (folder / "fault.hang").exists():
            time.sleep(0.1)
        data, crc = read(self, piece)
        if (folder / "fault.flip").exists():
            data = numpy.array(data)
            data[len(data) // 2] ^= 1
        return data, crc

    def faulty_write(self, piece, data, crc):
        if (folder / "fault.freeze").exists():
            (folder / f"fault.frozen.{os.getpid()}").touch()
            os.kill(os.getpid(), signal.SIGSTOP)
        # What comes from Ray's object store is read-only.
        (folder / ("fault.saw-direct" if data.flags.writeable else "fault.saw-stored")).touch()
        return write(self, piece, data, crc)

    def faulty_fetch(self, into, timeout, fetch=Offer.fetch):
        if (folder / "fault.firewall").exists():
            raise TimeoutError
        fetch(self, into, timeout)

    Peer.read, Peer.write, Offer.fetch = faulty_read, faulty_write, faulty_fetch
"""


@pytest.fixture(scope="module")
def _site(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ray")
    (folder / "store/models").mkdir(parents=True)
    (folder / "hooks").mkdir()
    (folder / "hooks/sitecustomize.py").write_text(FAULTS)
    with stores.Store(folder / "store") as store, stores.Store(folder / "nothing") as front:
        env = store.s3_env() | {"HF_ENDPOINT": front.url, "PYTHONPATH": str(folder / "hooks")}
        with Cluster(folder, env) as cluster:
            cluster.add_node(THREE)
            cluster.add_node(TWO, {"disks": 1})
            cluster.add_node(TWO, {"disks": 2})
            cluster.connect()
            yield cluster, store, front
    shutil.rmtree(folder)


@pytest.fixture
def store(_site, monkeypatch):
    """The one that the nodes' settings point at, with an empty bucket."""
    _, store, front = _site
    for name, value in (store.s3_env() | {"HF_ENDPOINT": front.url}).items():
        monkeypatch.setenv(name, value)
    store.reset()
    yield store
    store.script = None
    store.set(down=False)
    shutil.rmtree(store.root / "models")
    (store.root / "models").mkdir()


@pytest.fixture
def cluster(_site, store):
    """Its caches are empty. However the test's calls end, they must leave no actor."""
    cluster = _site[0]
    yield cluster
    try:
        wait_until(lambda: all(actor["State"] == "DEAD" for actor in ray._private.state.actors().values()))
    finally:
        for node in cluster.nodes:
            shutil.rmtree(node.cache, ignore_errors=True)
            node.config.write_text("{}")
            for path in node.folder.glob("fault.*"):
                path.unlink()


@pytest.fixture
def nodes(cluster):
    """The head and the two workers."""
    return cluster.nodes[:3]


@pytest.fixture
def larger(model):
    """Makes `model` 60 MB, so that each shard has two pieces."""
    model.digests = write_model(model.folder, size=5_000_000)


def of(nodes, rows):
    """The rows in the order of `nodes`, which must be the nodes that they are about."""
    assert sorted(row["node"] for row in rows) == sorted(node.id for node in nodes)
    return [next(row for row in rows if row["node"] == node.id) for node in nodes]


def total(reports, key):
    return sum(report[key] for report in reports)


def assert_ready(nodes, reports, model):
    """The nodes have the same version, which they load with no store, and folders with its files."""
    files = {name: data for name, data in contents(model.folder).items() if name != "mega.manifest.json"}
    for node, report in zip(nodes, reports, strict=True):
        offline = {"MEGA_CACHE_DIR": node.cache, "MEGA_OFFLINE": 1}
        assert report["error"] is None
        assert load(model.url, **offline)["tensors"] == model.digests
        assert prefetch(model.url, **offline) == Path(report["path"])
        assert Path(report["path"]).is_relative_to(node.cache)
        has_the_files = files.items() <= contents(report["path"]).items()
        assert has_the_files
    assert len({report["version"] for report in reports}) == 1


def frozen(node):
    """The id of the node's actor, once it has stopped itself."""
    wait_until(lambda: any(node.folder.glob("fault.frozen.*")))
    return int(next(node.folder.glob("fault.frozen.*")).suffix[1:])


def replace_midway(store, model, spares):
    """Each time that the last shard's blocks are asked for, after some of the others', a spare becomes the model."""
    lock, sent = threading.Lock(), 0

    def is_due(handler):
        is_last = handler.asked.is_bulk and handler.path.endswith(model.shard(3).name)
        return spares and is_last and handler.asked.headers["if-match"] == etag_of(model.shard(3).stat())

    def script(handler):
        nonlocal sent
        wait_until(lambda: not is_due(handler) or store.stats["body_bytes"] >= sent + BLOCK)
        # No request is answered between two of the renames.
        with lock:
            if is_due(handler):
                for path in spares.pop(0).iterdir():
                    os.replace(path, model.folder / path.name)
                sent = store.stats["body_bytes"]

    store.script = script


@pytest.mark.parametrize("call", [fleet.prefetch, fleet.status])
def test_it_starts_no_cluster(call, monkeypatch):
    monkeypatch.setattr(ray, "is_initialized", lambda: False)
    monkeypatch.setattr(ray, "init", lambda *args, **kwargs: pytest.fail("it started Ray"))
    with pytest.raises(InvalidArgumentError, match=r"ray\.init"):
        call("s3://models/llama/")


@pytest.mark.parametrize("call", [fleet.prefetch, fleet.status])
@pytest.mark.parametrize(
    "choice",
    [{"labels": {"role": "cook"}}, {"resources": {"disks": 3}}, {"labels": TWO, "resources": {"GPU": 1}}],
    ids=["label", "resource", "both"],
)
def test_a_choice_of_no_node_is_an_error(cluster, store, call, choice):
    with pytest.raises(InvalidArgumentError):
        call("s3://models/llama/", **choice)
    assert not store.log


def test_three_nodes_take_one_copy_and_a_fourth_takes_none(cluster, nodes, store, model, larger):
    reports = of(nodes, fleet.prefetch(model.url))
    assert model.size <= store.moved <= 1.15 * model.size
    assert_ready(nodes, reports, model)
    assert model.size - LITTLE <= total(reports, "bytes_fetched") <= store.moved
    assert total(reports, "bytes_sent") == total(reports, "bytes_received") >= 2 * (model.size - LITTLE)
    for node, report in zip(nodes, reports, strict=True):
        (row,) = listed(MEGA_CACHE_DIR=node.cache)
        assert (report["version"], report["refused"], report["address"]) == (row["version"], 0, "127.0.0.1")
        assert report["bytes_sent"] and report["hostname"] and report["seconds"] > 0 and not row["pinned"]

    nodes = [*nodes, cluster.add_node({"age": "new"})]
    store.reset()
    reports = of(nodes, fleet.prefetch(model.url))
    assert store.moved < LITTLE and not any(request.is_bulk for request in store.log)
    assert [report["bytes_received"] for report in reports[:3]] == [0, 0, 0]
    assert reports[3]["bytes_received"] >= model.size - LITTLE
    assert_ready(nodes[2:], reports[2:], model)


def test_status_follows_a_pinned_prefetch_on_the_chosen_node(nodes, store, model):
    (before,) = of(nodes[2:], fleet.status(model.url, resources={"disks": 2}))
    assert (before["ready"], before["versions"], before["error"]) == (False, [], None)
    assert not store.log

    reports = of(nodes[2:], fleet.prefetch(model.url, labels=TWO, resources={"disks": 1.5}, pin=True))
    assert_ready(nodes[2:], reports, model)
    assert not cached_files(nodes[0].cache) and not cached_files(nodes[1].cache)

    store.reset()
    store.set(down=True)
    cold, warm = of(nodes[1:], fleet.status(model.url, labels=TWO))
    assert (cold["ready"], cold["versions"], cold["error"]) == (False, [], None)
    assert (warm["ready"], warm["versions"], warm["error"]) == (True, listed(MEGA_CACHE_DIR=nodes[2].cache), None)
    assert [(row["version"], row["pinned"]) for row in warm["versions"]] == [(reports[0]["version"], True)]
    assert not store.log


def test_a_missing_model_is_not_found(cluster):
    with pytest.raises(NotFoundError, match="s3://models/absent"):
        fleet.prefetch("s3://models/absent/", labels=TWO)


def test_the_hub_sends_one_copy(_site, nodes, store, model):
    stores.Hub(_site[2], store, model.folder)
    model.url = "hf://org/name"
    reports = of(nodes[1:], fleet.prefetch(model.url, labels=TWO))
    assert store.moved <= 1.15 * model.size
    assert_ready(nodes[1:], reports, model)


def test_with_a_manifest_a_new_version_moves_only_what_changed(nodes, store, model, tmp_path):
    local = shutil.move(model.folder, tmp_path / "local")
    mega("push", local, model.folder)
    prefetch(model.url)
    for node in nodes[1:]:
        prefetch(model.url, MEGA_CACHE_DIR=node.cache)
    flip_byte(local / model.shard(2).name, BLOCK + BLOCK // 2)
    mega("push", local, model.folder)
    model.digests = read_digests(local)
    store.reset()
    prefetch(model.url)
    by_one_machine = store.moved

    store.reset()
    reports = of(nodes[1:], fleet.prefetch(model.url, labels=TWO))
    assert store.moved <= by_one_machine + LITTLE <= 2 * (BLOCK + LITTLE)
    assert total(reports, "bytes_received") <= PIECE
    assert_ready(nodes[1:], reports, model)


def test_nodes_share_a_signed_model_and_each_checks_it(nodes, store, model, tmp_path):
    sign_model(model.folder)
    (tmp_path / "key.pub").write_text(PUBLISHER.public_pem)
    reports = of(nodes[1:], fleet.prefetch(model.url, labels=TWO, signed_by="key.pub"))
    assert store.moved <= 1.15 * model.size
    for node, report in zip(nodes[1:], reports, strict=True):
        offline = {"MEGA_CACHE_DIR": node.cache, "MEGA_OFFLINE": 1}
        assert prefetch(model.url, "--signed-by", "key.pub", **offline) == Path(report["path"])
        assert contents(report["path"]) == contents(model.folder)


def test_a_signature_that_the_driver_demands_is_demanded_on_the_nodes(nodes, model, tmp_path, monkeypatch):
    (tmp_path / "key.pub").write_text(PUBLISHER.public_pem)
    monkeypatch.setenv("MEGA_SIGNED_BY", "key.pub")
    with pytest.raises(AccessDeniedError, match="is not signed"):
        fleet.prefetch(model.url, labels=TWO)


def test_warm_nodes_each_take_a_small_patch(nodes, store):
    shutil.copytree(ROOT / "tests/fixtures/encodings-v1", store.root / "models", dirs_exist_ok=True)
    for node in nodes[1:]:
        prefetch("s3://models/step-0/", MEGA_CACHE_DIR=node.cache)
    store.reset()
    reports = of(nodes[1:], fleet.prefetch("s3://models/step-2/", labels=TWO))
    assert store.moved < 20_000 and total(reports, "bytes_received") < 100
    expected = json.loads((store.root / "models/digests.json").read_text())["step-2"]
    assert [read_digests(Path(report["path"])) for report in reports] == [expected] * 2


@pytest.mark.parametrize("way", ["direct", "stored"])
def test_pieces_go_through_the_object_store_only_behind_a_firewall(nodes, model, way):
    if way == "stored":
        for node in nodes:
            (node.folder / "fault.firewall").touch()
    reports = of(nodes[1:], fleet.prefetch(model.url, labels=TWO))
    assert sum(report["bytes_fetched"] for report in reports) < model.size + LITTLE
    assert {path.name for node in nodes for path in node.folder.glob("fault.saw-*")} == {f"fault.saw-{way}"}
    assert_ready(nodes[1:], reports, model)


def test_an_offered_piece_goes_only_to_its_ticket():
    piece, into = os.urandom(1 << 20), memoryview(bytearray(1 << 20))
    with contextlib.closing(Listener("127.0.0.1")) as listener, ThreadPoolExecutor() as pool:
        deadline = time.monotonic() + 20
        serving = pool.submit(listener.serve, memoryview(piece), lambda: time.monotonic() > deadline, 20)
        with pytest.raises(ConnectionError):
            Offer(listener.offer.address, bytes(32)).fetch(into, 20)
        assert not any(into)
        listener.offer.fetch(into, 20)
        serving.result(5)
    assert into == piece


def test_a_piece_that_is_damaged_on_the_way_is_refused(nodes, model):
    (nodes[1].folder / "fault.flip").touch()
    with warnings.catch_warnings(action="ignore", category=MegaWarning):
        liar, other = reports = of(nodes[1:], fleet.prefetch(model.url, labels=TWO))
    assert other["refused"] and not liar["refused"]
    assert other["bytes_fetched"] >= model.size - LITTLE
    assert_ready(nodes[1:], reports, model)


def test_with_a_manifest_a_wrong_piece_with_the_right_crc_is_refused(nodes, store, model, tmp_path):
    mega("push", shutil.move(model.folder, tmp_path / "local"), model.folder)
    prefetch(model.url, MEGA_CACHE_DIR=nodes[1].cache)
    path = cached_files(nodes[1].cache, larger_than=BLOCK)[0]
    for offset, bits in enumerate(POLYNOMIAL, BLOCK + 1000):
        flip_byte(path, offset, bits)

    store.reset()
    with warnings.catch_warnings(action="ignore", category=MegaWarning):
        reports = of(nodes[1:], fleet.prefetch(model.url, labels=TWO))
    assert reports[1]["refused"] == 1
    assert BLOCK <= store.moved <= PIECE + LITTLE
    assert_ready(nodes[2:], reports[1:], model)


def test_a_node_with_no_room_fails_alone(nodes, store, model):
    nodes[1].config.write_text(json.dumps({"cache_limit": "5MB"}))
    with pytest.warns(MegaWarning):
        first, full, last = of(nodes, fleet.prefetch(model.url, labels=THREE))
    assert (full["path"], full["error"]["kind"]) == (None, "no_space")
    assert full["error"]["message"] and full["error"]["hint"]
    assert store.moved <= 1.15 * model.size
    assert_ready(nodes[::2], [first, last], model)


def test_nodes_start_over_on_a_model_that_is_replaced_midway(nodes, store, model, tmp_path):
    spares = [tmp_path / "second"]
    model.digests = write_model(spares[0], seed=1)
    replace_midway(store, model, spares)
    reports = of(nodes[1:], fleet.prefetch(model.url, labels=TWO))
    assert not spares
    assert_ready(nodes[1:], reports, model)


def test_a_model_that_is_replaced_twice_leaves_no_mixture(nodes, store, model, tmp_path):
    spares = [tmp_path / "second", tmp_path / "third"]
    for seed, spare in enumerate(spares, 1):
        write_model(spare, seed=seed)
    replace_midway(store, model, spares)
    with pytest.raises(ChangedError):
        fleet.prefetch(model.url, labels=TWO)
    assert not spares
    for node in nodes[1:]:
        fails("offline", "load", model.url, MEGA_CACHE_DIR=node.cache, MEGA_OFFLINE=1)
        assert load(model.url, MEGA_CACHE_DIR=node.cache)["tensors"] == read_digests(model.folder)


def test_a_frozen_node_is_left_out(nodes, model):
    (nodes[1].folder / "fault.freeze").touch()
    with pytest.warns(MegaWarning):
        stopped, other = of(nodes[1:], fleet.prefetch(model.url, labels=TWO, timeout=5))
    assert (stopped["path"], stopped["error"]["kind"]) == (None, "unreachable")
    assert_ready(nodes[2:], [other], model)


def test_nodes_whose_reads_hang_do_not_wait_for_each_other_for_ever(nodes, model):
    for node in nodes[1:]:
        (node.folder / "fault.hang").touch()
    with pytest.raises(UnreachableError, match="no progress"):
        fleet.prefetch(model.url, labels=TWO, timeout=3)


def test_a_store_that_refuses_the_weights_is_not_asked_again_for_each_node(nodes, store, publish):
    model, asked = publish("many", shards=60, size=200_000), []
    store.script = lambda handler: handler.asked.is_bulk and not asked.append(1) and handler.refuse(403, "AccessDenied")
    with pytest.raises(AccessDeniedError):
        fleet.prefetch(model.url, labels=TWO)
    # A node has at most 24 threads that fetch, and each gives up after its first refusal.
    assert 0 < len(asked) <= 2 * 24


def test_a_setting_of_the_wrong_type_is_refused_before_any_node_is_asked(nodes, model):
    with pytest.raises(TypeError):
        fleet.prefetch(model.url, endpoint_url=5)


def test_a_folder_that_mega_cannot_load_is_prefetched_with_the_files_that_are_chosen(cluster, store, folder):
    folder.mkdir()
    for name in ("model.onnx", "config.json", "optimizer.pt", "README.md"):
        (folder / name).write_text(name)
    reports = fleet.prefetch("s3://models/m/", labels=TWO, all=True, exclude_files="*.md")
    assert [report["left_out"] for report in reports] == [["README.md"]] * 2
    assert all(contents(report["path"]).keys() == {"model.onnx", "config.json", "optimizer.pt"} for report in reports)


# The cluster has a node fewer after this one, so it comes last.
def test_a_node_that_is_killed_midway_does_not_stop_the_others(cluster, nodes, store, model, larger):
    def kill():
        actor = frozen(nodes[1])
        cluster.kill(nodes[1])
        with contextlib.suppress(ProcessLookupError):
            os.kill(actor, signal.SIGKILL)

    (nodes[1].folder / "fault.freeze").touch()
    with ThreadPoolExecutor() as pool, pytest.warns(MegaWarning):
        killing = pool.submit(kill)
        # No time limit comes to the rescue: the death itself must be noticed.
        first, killed, last = of(nodes, fleet.prefetch(model.url, labels=THREE, timeout=600))
    killing.result()
    assert (killed["path"], killed["error"]["kind"]) == (None, "unreachable")
    assert store.moved < 2 * model.size
    assert_ready(nodes[::2], [first, last], model)
