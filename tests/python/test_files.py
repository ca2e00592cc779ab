"""`open_file`, and the filesystem `mega://`."""

import array
import hashlib
import json
import mmap
import os
import pickle
import threading

import fsspec
import mega_loader
import ml_dtypes
import numpy as np
import pytest
import torch
import zarr
from mega_loader import open_file
from mega_loader.fsspec import MegaFileSystem
from servers.faults import held
from servers.stores import published
from support.command import on_gpu, wait_for_seals
from support.models import BLOCK, cached_files, flip_byte

URL, FOLDER = "s3://models/data/blob", "s3/models/data"
DATA = np.random.default_rng(0).bytes(2 * BLOCK + 1001)


@pytest.fixture(autouse=True)
def _no_shared_filesystems():
    """An instance keeps the settings of the test that made it."""
    yield
    MegaFileSystem.clear_instance_cache()


@pytest.fixture
def folder(store):
    folder = store.root / "models/data"
    (folder / "inner").mkdir(parents=True)
    for name, data in {"blob": DATA, "empty": b"", "inner/a b.txt": b"one\ntwo\n"}.items():
        (folder / name).write_bytes(data)
    return folder


@pytest.fixture
def fs(folder):
    return fsspec.filesystem("mega")


def replace(path, data):
    path.with_name(".new").write_bytes(data)
    path.with_name(".new").replace(path)


@pytest.mark.parametrize("place", ["disk", "s3", "http", "hub"])
def test_reads_are_those_of_os_pread(store, folder, place):
    spans = [(0, 10), (BLOCK - 3, 7), (1, 2 * BLOCK), (len(DATA) - 5, 100), (len(DATA), 1), (1 << 70, 1), (9, 0)]
    with published(place, store, folder) as source:
        with open_file(f"{source}/blob") as file:
            assert file.size == len(DATA)
            for offset, size in spans:
                expected, buffer = DATA[offset : offset + size], bytearray(b"\xff" * (size + 1))
                assert file.pread(buffer, offset, size) == len(expected)
                assert buffer == expected.ljust(size + 1, b"\xff") and file.read(offset, size) == expected
            assert file.read() == DATA and file.read(BLOCK, 1 << 60) == DATA[BLOCK:]
        with open_file(f"{source}/empty") as file:
            assert (file.size, file.read(), file.pread(bytearray(3))) == (0, b"", 0)


def test_any_writable_host_buffer_is_filled(folder):
    buffers = [bytearray(64), memoryview(bytearray(70))[6:], array.array("i", [0] * 16), mmap.mmap(-1, 64)]
    arrays = [np.zeros((4, 2), ">f8"), np.zeros(32, ml_dtypes.bfloat16), np.zeros(8, "M8[s]")]
    tensors = [torch.zeros(4, 8, dtype=torch.bfloat16), torch.nn.Parameter(torch.zeros(16)), torch.zeros(20)[4:]]
    with open_file(URL) as file:
        assert {file.pread(buffer, 5) for buffer in buffers + arrays + tensors} == {64}
    filled = [*map(bytes, buffers), *(one.tobytes() for one in arrays)]
    assert {*filled, *(one.detach().view(torch.uint8).numpy().tobytes() for one in tensors)} == {DATA[5:69]}
    buffers[0].clear()
    buffers[3].close()


def test_a_gpu_buffer_is_filled(machine, folder):
    expected = [(5_000_000, DATA[3:5_000_003]), (7, DATA[-7:].ljust(1000, b"\0"))]
    for source in (URL, URL, folder / "blob"):
        read = on_gpu("pread", source, **machine.env())
        assert read == [[count, hashlib.sha256(data).hexdigest()] for count, data in expected]
        machine.counts()


def test_wrong_arguments_are_refused(folder):
    frozen = np.zeros(4)
    frozen.flags.writeable = False
    with open_file(URL) as file:
        for arguments, words in [
            ([b"1234"], "read-only"),
            ([frozen], "read-only"),
            ([np.zeros((3, 3)).T], "contiguous"),
            ([torch.zeros(3, 3).T], "contiguous"),
            ([memoryview(bytearray(4))[::2]], "contiguous"),
            ([np.array([None])], "objects"),
            ([torch.zeros(4, device="meta")], "meta"),
            ([[0, 0]], "list"),
            ([bytearray(4), 0, 5], "do not fit"),
            ([bytearray(4), -1], "offset"),
            ([bytearray(4), 0, 1.5], "size"),
        ]:
            for read in (file.pread, file.pread_async):
                with pytest.raises(mega_loader.InvalidArgumentError, match=words):
                    read(*arguments)
    for read in (file.pread, file.pread_async):
        with pytest.raises(mega_loader.InvalidArgumentError, match="closed"):
            read(bytearray(4))
    for source in ("s3://models/data/absent", "s3://models/data", folder, folder / "absent"):
        with pytest.raises(mega_loader.NotFoundError):
            open_file(source)


def test_only_the_blocks_that_are_read_are_fetched_and_only_once(store, folder):
    for fetched in (BLOCK, 0):
        with open_file(URL, stats=(stats := {})) as file:
            assert file.read(BLOCK + 5, 10) == DATA[BLOCK + 5 : BLOCK + 15]
            assert file.stats()["bytes_fetched"] == fetched
        assert stats["bytes_fetched"] == fetched
    store.reset()
    with open_file(URL, offline=True) as file:
        assert file.read(BLOCK, 10) == DATA[BLOCK : BLOCK + 10] and not store.log


def test_a_damaged_block_is_fetched_again(folder, cache):
    with open_file(URL) as file:
        file.read()
    wait_for_seals(cache)
    flip_byte(cached_files(cache, larger_than=BLOCK)[0], BLOCK + 7)
    with pytest.warns(mega_loader.MegaWarning), open_file(URL) as file:
        assert file.read(BLOCK, 10) == DATA[BLOCK : BLOCK + 10]


def test_an_open_file_keeps_its_version_and_its_room(folder):
    with open_file(URL) as file:
        file.read(BLOCK, 1)
        replace(folder / "blob", b"new")
        assert not mega_loader.cache.prune(to=0)["removed"]
        assert file.read(BLOCK, 10) == DATA[BLOCK : BLOCK + 10]
        assert isinstance(file.pread_async(bytearray(10), 2 * BLOCK).exception(), mega_loader.ChangedError)
    assert mega_loader.cache.prune(to=0)["removed"]
    with open_file(URL) as file:
        assert file.read() == b"new"


def test_futures_run_in_the_background_and_close_waits_for_them(store, folder, tmp_path):
    buffers = [bytearray(300_000) for _ in range(20)]
    file = open_file(URL, trace=tmp_path / "trace.json")
    with held(store, lambda path: 0):
        futures = [file.pread_async(buffer, BLOCK + 200_000 * at) for at, buffer in enumerate(buffers)]
        (closing := threading.Thread(target=file.close)).start()
        with pytest.raises(BufferError):
            buffers[0].clear()
        assert closing.is_alive() and not any(future.done() for future in futures)
    closing.join()
    assert [future.result(0) for future in futures] == [300_000] * 20
    assert buffers == [DATA[BLOCK + 200_000 * at :][:300_000] for at in range(20)]
    assert json.loads((tmp_path / "trace.json").read_text())


def test_every_spelling_of_a_url_names_the_file(store, folder):
    host = store.url.removeprefix("http://")
    places = [FOLDER, "s3://models/data", f"http/{host}/models/data", f"{store.url}/models/data"]
    for place in [*places, folder, f"file://{folder}"]:
        with fsspec.open(f"mega://{place}/inner/a b.txt", "rt") as file:
            assert list(file) == ["one\n", "two\n"]
    with pytest.raises(mega_loader.InvalidArgumentError, match="mega://s3/bucket/key"):
        fsspec.open("mega://blob").open()


@pytest.mark.parametrize("place", ["disk", "s3", "hub"])
def test_folders_are_listed(fs, store, folder, place):
    with published(place, store, folder) as source:
        root = fs._strip_protocol(f"mega://{source}/")
        assert fs.ls(root) == [
            {"name": f"{root}/blob", "size": len(DATA), "type": "file"},
            {"name": f"{root}/empty", "size": 0, "type": "file"},
            {"name": f"{root}/inner", "size": 0, "type": "directory"},
        ]
        assert [fs.info(entry["name"]) for entry in fs.ls(root)] == fs.ls(root)
        assert fs.find(root) == [f"{root}/{name}" for name in ("blob", "empty", "inner/a b.txt")]
        assert fs.glob(f"{root}/**/*.txt") == [f"{root}/inner/a b.txt"]
        assert fs.ls(f"{root}/blob", detail=False) == [f"{root}/blob"]
        assert fs.isdir(root) and not fs.isfile(root) and not fs.exists(f"{root}/blo") and not fs.find(f"{root}/no")
        for call in (fs.info, fs.ls, fs.cat_file, fs.open):
            with pytest.raises(FileNotFoundError):
                call(f"{root}/absent")


def test_http_has_files_but_no_listings(fs, store):
    root = f"mega://{store.url}/models/data"
    assert fs.size(f"{root}/blob") == len(DATA) == fs.ls(f"{root}/blob")[0]["size"] and not fs.exists(f"{root}/no")
    with pytest.raises(mega_loader.UnsupportedError):
        fs.ls(root)


def test_a_signed_url_is_no_pattern(fs, store):
    assert fs.cat(f"{store.url}/models/data/blob?X-Amz-Signature=s") == DATA


def test_a_replacement_of_the_same_size_has_another_key(fs, folder):
    before = fs.ukey(URL), fs.checksum(URL)
    assert (fs.ukey(URL), fs.checksum(URL)) == before
    (folder / "blob").write_bytes(DATA[::-1])
    assert fs.ukey(URL) != before[0] and fs.checksum(URL) != before[1]


def test_an_outage_is_waited_for_once_and_a_folders_files_are_removed_together(fs, store):
    paths = [f"{FOLDER}/inner/a b.txt", f"{FOLDER}/blob"]
    expected = [fs.cat_file(path) for path in paths]
    store.set(down=True)
    with pytest.warns(mega_loader.MegaWarning, match="cannot check"):
        assert fs.cat_file(paths[0]) == expected[0]
    requests = fs.stats()["requests"]
    assert fs.cat_file(paths[1]) == DATA and fs.stats()["requests"] == requests
    assert len(mega_loader.cache.rm("s3://models/data/*")["removed"]) == 2


def test_ranges_are_those_of_slices(fs, tmp_path):
    path, bounds = f"{FOLDER}/blob", [(5, 9), (-10, None), (None, 3), (-9, -2), (9, 5), (len(DATA) - 1, 1 << 40)]
    expected = [DATA[start:end] for start, end in bounds]
    assert [fs.cat_file(path, start, end) for start, end in bounds] == expected
    assert fs.cat_ranges([path] * len(bounds), *map(list, zip(*bounds, strict=True))) == expected
    found, absent = fs.cat_ranges([path, f"{FOLDER}/absent"], 0, 2)
    assert found == DATA[:2] and isinstance(absent, FileNotFoundError)
    with pytest.raises(FileNotFoundError):
        fs.cat_ranges([path, f"{FOLDER}/absent"], 0, 2, on_error="raise")
    with fs.open(path) as file:
        buffer = bytearray(BLOCK)
        assert (file.seek(-3, 2), file.read(), file.seek(7)) == (len(DATA) - 3, DATA[-3:], 7)
        assert file.readinto(buffer) == BLOCK and buffer + file.read(2) == DATA[7 : BLOCK + 9]
    fs.get(FOLDER, str(tmp_path / "copy"), recursive=True)
    assert (tmp_path / "copy/blob").read_bytes() == DATA


def test_a_refusal_does_not_look_like_a_missing_file(fs, store):
    store.script = lambda handler: "inner" in handler.path and handler.refuse(403, "AccessDenied")
    for call in (fs.exists, fs.isfile, fs.isdir, fs.cat_file):
        with pytest.raises(mega_loader.AccessDeniedError):
            call(f"{FOLDER}/inner/a b.txt")
    with pytest.raises(mega_loader.MegaError, match="inner"):
        fs.find(FOLDER)


def test_writes_are_refused(fs, folder):
    path, other = str(folder / "blob"), str(folder / "other")
    calls = [(fs.open, path, mode) for mode in ("wb", "a", "r+b")]
    calls += [(call, path) for call in (fs.rm, fs.touch, fs.mkdir, fs.makedirs, fs.rmdir)]
    calls += [(call, path, other) for call in (fs.put, fs.cp, fs.mv, fs.pipe)]
    for call, *arguments in calls:
        with pytest.raises(PermissionError, match="read-only"):
            call(*arguments)
    assert (folder / "blob").read_bytes() == DATA and not os.path.exists(other)


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_filesystem_keeps_its_settings_through_a_pickle_and_a_fork(folder, tmp_path):
    fs = fsspec.filesystem("mega", cache_dir=tmp_path / "other")
    MegaFileSystem.clear_instance_cache()
    with fs.open(f"{FOLDER}/blob") as file:
        file.seek(5)
        with pickle.loads(pickle.dumps(file)) as twin:
            assert twin.fs is not fs and twin.read(4) == DATA[5:9]
        if (child := os.fork()) == 0:
            try:
                with pytest.raises(mega_loader.InvalidArgumentError, match="fork"):
                    file.read(1)
                os._exit(fs.cat_file(f"{FOLDER}/blob", -4) != DATA[-4:])
            finally:
                os._exit(2)
        assert os.waitpid(child, 0)[1] == 0 and file.read(4) == DATA[5:9]
    assert cached_files(tmp_path / "other") and not cached_files(tmp_path / "cache")
    with pytest.raises(TypeError, match="cache_dri"):
        fsspec.filesystem("mega", cache_dri="x")


@pytest.mark.parametrize("layout", [{}, {"shards": (200, 100)}, {"zarr_format": 2}], ids=["chunks", "shards", "v2"])
def test_zarr_reads_an_array_from_a_bucket_and_then_from_the_cache(minio, tmp_path, layout):
    values = np.random.default_rng(0).random((300, 200))
    # Zarr writes no chunk that holds only the fill value.
    values[:100, :100] = 0
    group = zarr.create_group(tmp_path / "written", zarr_format=layout.get("zarr_format", 3))
    group.create_array("a", data=values, chunks=(100, 100), shards=layout.get("shards"))
    prefix = f"{tmp_path.name}.zarr"
    minio.upload(tmp_path / "written", prefix)
    fetched = []
    for _ in ("cold", "warm"):
        MegaFileSystem.clear_instance_cache()
        group = zarr.open_group(f"mega://s3/models/{prefix}", mode="r")
        assert list(group) == ["a"]
        assert np.array_equal(group["a"][150:160, 5], values[150:160, 5]) and np.array_equal(group["a"][:], values)
        fetched.append(MegaFileSystem.current().stats()["bytes_fetched"])
    assert fetched[0] > values.nbytes / 2 and fetched[1] == 0
