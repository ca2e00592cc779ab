"""Every entry point and backend, on every state of the cache, with every kind of checksum, while bits flip.

Two things must hold throughout. No wrong byte is returned where a checksum covers what was read, unless the caller
chose a way that checks nothing. And whatever is called verified is right.
"""

import dataclasses
import hashlib
import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
from servers.wire import Flip
from support import reader
from support.command import attempt, load, mega, prefetch, run
from support.machine import evict
from support.models import BLOCK, cached_files, contents, flip_inside, hashes, read_digests, write_model
from support.uploads import upload_by_default, upload_in_parts, upload_whole

# For each kind of checksum: the source that has it, and how a load names it.
CHECKSUMS = {
    "manifest": ("s3", "manifest"),
    "hub": ("hub", "hub"),
    "store CRC": ("s3", "store"),
    "store MD5": ("s3", "store"),
    "file": ("s3", "file"),
    "none": ("s3", "none"),
}
# A read-only cache is rotten too, since a sound one behaves as a warm one does.
STATES = ["cold", "warm", "partial", "rotten", "read-only", "full"]
ROTTEN = ["rotten", "read-only"]
# The backends that are tried with each entry point. `auto` is `nogds` for the host, so few need both.
READS = {
    "load": ["auto", "nogds", "mmap"],
    "load to a GPU": ["auto", "gds"],
    "load_state_dict": ["auto", "nogds", "mmap", "borrow"],
    "iter_tensors": ["auto", "mmap"],
    "load_into": ["auto", "mmap"],
    "read": ["auto", "mmap"],
    "pread": ["auto", "mmap"],
}
FILE_READS = ["read", "pread"]
HANDOVERS = ["prefetch", "run", "prefetch --to"]
# These have handed bytes over, or stand on an open file, so they cannot start over.
OPEN = ["iter_tensors", *FILE_READS]
# The tensor that is damaged. It lies in the second of the file's two blocks.
VICTIM = "layers.1.w7"


@dataclasses.dataclass
class Way:
    entry: str
    backend: str = "auto"
    verify: bool = False

    @property
    def needs_whole_files(self):
        return self.entry in HANDOVERS or self.backend in ("mmap", "gds")

    @property
    def checks(self):
        """Only views of a file go unchecked. `mmap` gives those, unless it has the caller's memory to fill."""
        return self.verify or self.backend not in ("mmap", "borrow") or self.entry in ["load_into", *FILE_READS]


WAYS = [Way(entry, backend, verify) for entry in READS for backend in READS[entry] for verify in (False, True)]
WAYS = [way for way in WAYS if not (way.backend == "nogds" and way.verify)]
WAYS += [Way(entry) for entry in [*HANDOVERS, "convert"]]


def sha256(data):
    return hashlib.sha256(data).hexdigest()


def file_hashes(folder):
    return {name: sha256(data) for name, data in contents(folder).items()}


class Sample:
    """A model with one weight file. `spot` is the bytes in `VICTIM` that get damaged, at `offset`."""

    def __init__(self, folder, digests, spot):
        self.folder, self.digests, self.spot = folder, digests, spot
        weights = max(folder.iterdir(), key=lambda path: path.stat().st_size)
        data = weights.read_bytes()
        self.name, self.offset = weights.name, data.index(spot)
        assert self.offset > BLOCK
        self.expected = dict.fromkeys(HANDOVERS, file_hashes(folder))
        self.expected |= {"read": {"bytes": sha256(data)}, "pread": {"bytes": sha256(spot)}}

    def is_right(self, way, found):
        expected = self.expected.get(way.entry, hashes(self.digests))
        return expected.items() <= found.items()


@pytest.fixture(scope="module")
def samples(tmp_path_factory):
    """The same tensors as safetensors, and as MEGA with a CRC for each."""
    root = tmp_path_factory.mktemp("samples")
    digests = write_model(root / "safetensors", shards=1, tensors=8, size=600_000)
    spot = next(root.glob("safetensors/*.safetensors")).read_bytes()[4_500_000:4_500_032]
    mega("convert", root / "safetensors", root / "mega", MEGA_CACHE_DIR=root / "cache")
    (root / "mega/.mega-files.json").unlink()
    yield {form: Sample(root / form, digests, spot) for form in ("safetensors", "mega")}
    shutil.rmtree(root)


@pytest.fixture
def memory(tmp_path):
    """A folder in memory, if there is plenty. On a disk, syncing and deleting the caches takes half of the time."""
    has_room = os.path.isdir("/dev/shm") and shutil.disk_usage("/dev/shm").free > 1 << 30
    with tempfile.TemporaryDirectory(dir="/dev/shm" if has_room else tmp_path, ignore_cleanup_errors=True) as folder:
        yield Path(folder)


def publish_with(checksum, cloud, folder):
    if checksum == "hub":
        return cloud.upload(folder)
    upload = {"store CRC": upload_by_default, "store MD5": upload_whole}.get(checksum, upload_in_parts)
    upload(cloud.site, folder)
    if checksum == "manifest":
        mega("manifest", cloud.site.source, MEGA_CACHE_DIR="publishers-cache")
    return cloud.site.source


def fill(cache, state, cloud, source, sample):
    """Puts the cache in `state`. Unless it is to rot, a bit flips on the way in."""
    cache.mkdir(mode=0o700)
    if state in ("cold", "full"):
        return
    cloud.script = flip = Flip(sample.spot, times=0 if state in ROTTEN else 1)
    if state == "partial":
        load(source, "--include", VICTIM)
    else:
        prefetch(source)
    assert flip.count == flip.times
    if state in ROTTEN:
        flip_inside(cached_files(cache, larger_than=BLOCK)[0], sample.spot)


class Node:
    """Reads `source` in any way. Each result has `error`, or else `hashes` and whatever was reported."""

    def __init__(self, source, sample, machine, launch, python):
        self.source, self.sample, self.machine, self.launch, self.python = source, sample, machine, launch, python

    def take(self, way, cache, limit, out):
        if way.entry in vars(reader):
            return self.call(way, {"cache_dir": str(cache), "cache_limit": limit})
        env = {"launch": self.launch, "MEGA_CACHE_DIR": cache, "MEGA_CACHE_LIMIT": limit or ""}
        if way.entry == "run":
            done = run("run", self.source, "--", "cp", "-rL", "{}", out, **env)
            return {"error": {"message": done.stderr}} if done.returncode else {"hashes": file_hashes(out)}
        flags = ["--digest", "--backend", way.backend, *["--verify"] * way.verify]
        if way.entry == "load to a GPU":
            # What is in the page cache would never go by GDS.
            evict(cache)
            env |= self.machine.env()
        arguments = {
            "load": ["load", self.source, *flags],
            "load to a GPU": ["load", self.source, *flags, "--device", "cuda:0"],
            "prefetch": ["prefetch", self.source],
            "prefetch --to": ["prefetch", self.source, "--to", out],
            "convert": ["convert", self.source, out, "--format", "safetensors"],
        }
        done = attempt(*arguments[way.entry], **env)
        if "error" in done:
            return done
        if way.entry in HANDOVERS:
            return done | {"hashes": file_hashes(done["models"][0]["path"])}
        return done | {"hashes": hashes(read_digests(out) if way.entry == "convert" else done["tensors"])}

    def call(self, way, settings):
        sample = self.sample
        keywords = settings | {"source": self.source, "verify": way.verify}
        keywords |= {"borrow": True} if way.backend == "borrow" else {"backend": way.backend}
        keywords |= {
            "load_into": {"shapes": {name: digest["shape"] for name, digest in sample.digests.items()}},
            "read": {"source": self.source + sample.name},
            "pread": {"source": self.source + sample.name, "offset": sample.offset, "size": len(sample.spot)},
        }.get(way.entry, {})
        print(json.dumps([way.entry, keywords]), file=self.python.stdin, flush=True)
        return json.loads(self.python.stdout.readline())


def is_covered(way, state, checksum):
    """Whether a checksum covers what `way` reads."""
    if way.entry in FILE_READS and checksum == "file":
        checksum = "none"  # `open_file` parses nothing.
    if checksum == "none":
        return state in ROTTEN  # By the cache's own CRC.
    if way.entry == "pread":
        return checksum == "manifest" or way.verify or state in ["warm", *ROTTEN]
    return True


def may_fail(way, state):
    if way.entry == "convert":
        return state == "full"  # Companions go through the cache.
    if state in ("full", "read-only") and (way.needs_whole_files or way.verify):
        return True  # There is nowhere to keep a sound copy.
    return way.entry in OPEN and state in ("cold", "partial", "full")


def fault_in(done, way, state, checksum, sample):
    """What is wrong with the result `done`, if anything."""
    if "error" in done:
        return None if may_fail(way, state) else f"failed: {done['error']['message']}"
    verified = done.get("verified")
    if not sample.is_right(way, done["hashes"]):
        if verified:
            return "wrong bytes are called verified"
        if way.checks and is_covered(way, state, checksum):
            return "wrong bytes"
    if checksum == "none" and verified:
        return "called verified, with nothing to compare"
    if way.checks and way.entry in READS and way.entry not in FILE_READS:
        reported = verified, {route.get("checked_by") for route in done.get("routes", [])}
        if reported != (checksum != "none", {CHECKSUMS[checksum][1]}):
            return f"reports {reported}"
    return None


@pytest.mark.sampled
@pytest.mark.parametrize("state", STATES)
@pytest.mark.parametrize(
    ("cloud", "checksum"), [(kind, name) for name, (kind, _) in CHECKSUMS.items()], ids=CHECKSUMS, indirect=["cloud"]
)
def test_covered_bytes_are_right_and_so_is_all_that_is_called_verified(
    request, cloud, checksum, state, samples, machine, cache, tmp_path, memory
):
    sample = samples["mega" if checksum == "file" else "safetensors"]
    source = publish_with(checksum, cloud, sample.folder)
    fill(cache, state, cloud, source, sample)
    launch, is_read_only = subprocess.Popen, state == "read-only"
    if is_read_only:
        mounts = request.getfixturevalue("mounts")
        mounts.make_read_only(cache)
        launch = mounts.launch

    faults, pipes = [], {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with launch([sys.executable, reader.__file__], **pipes) as python:
        node = Node(source, sample, machine, launch, python)
        for number, way in enumerate(WAYS):
            place = (tmp_path if way.entry == "load to a GPU" else memory) / f"way-{number}"
            place.mkdir()
            if not is_read_only:
                # Unlike `copytree`, this keeps the hard links.
                subprocess.run(["cp", "-a", cache, place / "cache"], check=True)
            cloud.script = Flip(sample.spot, times=1 if state in ("cold", "full") else 0)
            limit = "100kB" if state == "full" else None
            done = node.take(way, cache if is_read_only else place / "cache", limit, place / "out")
            if fault := fault_in(done, way, state, checksum, sample):
                faults.append(f"{way}: {fault}")
            shutil.rmtree(place, ignore_errors=True)
    assert not faults, "\n".join(faults)
