"""Models written and read by the safetensors library, and their digests."""

import contextlib
import hashlib
import json
import os
from pathlib import Path

import numpy as np

try:
    from safetensors import deserialize
    from safetensors.numpy import save_file
except ModuleNotFoundError:
    from .plain_safetensors import deserialize, save_file

FIXTURES = Path(__file__).parent.parent / "fixtures"
BLOCK = 4 << 20
# The bytes of tensors in a model from the fixture `publish`.
SMALL = 2_000_000
LFS_POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:" + b"4d" * 32 + b"\nsize 10000312\n"
MEGA_FIXTURES = json.loads((FIXTURES / "mega/expected.json").read_text())


def shard_name(number, count=3):
    return f"model-{number:05}-of-{count:05}.safetensors"


def write_model(folder, shards=3, tensors=4, size=2_500_000, seed=0):
    """Writes a sharded model, each file by rename as a store would, and returns its digests."""
    folder.mkdir(parents=True, exist_ok=True)
    rng, weight_map = np.random.default_rng(seed), {}
    for shard in range(1, shards + 1):
        arrays = {f"layers.{shard}.w{n}": np.frombuffer(rng.bytes(size), np.int16) for n in range(tensors)}
        save_file(arrays, folder / ".upload", metadata={"format": "pt"})
        os.replace(folder / ".upload", folder / shard_name(shard, shards))
        weight_map |= dict.fromkeys(arrays, shard_name(shard, shards))
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": weight_map}))
    (folder / "config.json").write_text(json.dumps({"seed": seed}))
    return read_digests(folder)


def write_raw(path, tensors, header_end):
    """A file whose data starts at any offset. `tensors` maps names to dtype, shape and bytes."""
    header, at = {}, 0
    for name, (dtype, shape, data) in tensors.items():
        header[name] = {"dtype": dtype, "shape": shape, "data_offsets": [at, at := at + len(data)]}
    text = json.dumps(header, separators=(",", ":")).encode().ljust(header_end - 8)
    assert len(text) == header_end - 8
    Path(path).write_bytes(len(text).to_bytes(8, "little") + text + b"".join(data for *_, data in tensors.values()))
    return path


def read_digests(path):
    files = sorted(path.glob("*.safetensors")) if path.is_dir() else [path]
    return {
        name: {"dtype": view["dtype"], "shape": view["shape"], "sha256": hashlib.sha256(view["data"]).hexdigest()}
        for file in files
        for name, view in deserialize(file.read_bytes())
    }


def hashes(digests):
    return {name: digest["sha256"] for name, digest in digests.items()}


def hash_arrays(arrays):
    return {name: hashlib.sha256(array.tobytes()).hexdigest() for name, array in dict(arrays).items()}


def size_of(folder):
    return sum(path.stat().st_size for path in folder.glob("*.safetensors"))


def contents(folder):
    return {path.name: path.read_bytes() for path in Path(folder).iterdir() if not path.name.startswith(".")}


def tree(folder):
    """As `contents`, with subfolders."""
    files = (path for path in Path(folder).rglob("*") if path.is_file() and not path.name.startswith("."))
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in files}


def flip_byte(path, offset, bits=1):
    """Keeps the file's size, time and mode, as a failing disk would."""
    before = path.stat()
    path.chmod(0o600)
    with open(path, "r+b") as file:
        os.pwrite(file.fileno(), bytes([os.pread(file.fileno(), 1, offset)[0] ^ bits]), offset)
    path.chmod(before.st_mode)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def flip_inside(path, data):
    """Damages the middle of the one place where the file holds `data`."""
    whole = path.read_bytes()
    assert whole.count(data) == 1
    flip_byte(path, whole.index(data) + len(data) // 2)


def cached_files(cache, larger_than=0):
    """The data files that hold any bytes."""
    files = sorted(cache.glob("v1/*/*/data"))
    return [path for path in files if path.stat().st_blocks and path.stat().st_size > larger_than]


def snapshot(folder):
    """Differs after any write below `folder`."""
    return {path: (path.lstat().st_mtime_ns, path.lstat().st_ctime_ns) for path in [folder, *folder.rglob("*")]}


def forbid_writes(folder):
    for path in [folder, *folder.rglob("*")]:
        path.chmod(path.stat().st_mode & ~0o222)


def disk_use(folder):
    """The bytes of the blocks that `folder` takes, hard links counted once. Files may vanish meanwhile."""
    blocks = {}
    for parent, _, names in os.walk(folder):
        for path in (parent, *(os.path.join(parent, name) for name in names)):
            with contextlib.suppress(FileNotFoundError):
                status = os.lstat(path)
                blocks[status.st_ino] = status.st_blocks
    return 512 * sum(blocks.values())
