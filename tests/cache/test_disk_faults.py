"""Each filesystem call on the cache fails in turn: by a full disk, an I/O error, a kill, or a power cut."""

import ctypes
import dataclasses
import errno
import itertools
import json
import os
import random
import re
import shutil
import signal
import stat
import subprocess
import sys
import tempfile
import warnings
import zlib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import mega_loader
import numpy as np
import pytest
from safetensors.numpy import save_file
from support.command import PROGRAM, ROOT, mega, run
from support.models import BLOCK, contents, disk_use, hash_arrays, hashes, read_digests

SOURCE = ROOT / "tests/fakes/disk.c"
ERRORS = {"no space": errno.ENOSPC, "I/O error": errno.EIO}
KINDS = {error.kind for error in mega_loader.MegaError.__subclasses__()}
LOAD, SCRATCH = ("load", "--digest"), re.compile("/tmp/[^/]*")
SIZE, PAGE, TOP = 100_000, 4096, 0


@pytest.fixture(scope="session")
def shim(tmp_path_factory):
    library = tmp_path_factory.mktemp("disk") / "disk.so"
    flags = ["-shared", "-fPIC", "-O1", "-Wall", "-Werror", "-fno-delete-null-pointer-checks"]
    subprocess.run(["cc", *flags, SOURCE, "-o", library, "-ldl"], check=True)
    return library


@pytest.fixture
def memory():
    """On tmpfs, which is fast, and does not give an inode's number out twice."""
    with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
        yield Path(folder).resolve()


@pytest.fixture
def disk(shim, memory):
    return Disk(shim, memory / "disk")


@dataclasses.dataclass
class Model:
    url: str
    digests: dict
    files: dict


def publish(store, name, size=SIZE, manifest=False, config=False):
    folder = store.root / name / "model"
    folder.mkdir(parents=True)
    save_file({name: np.frombuffer(random.Random(name).randbytes(size), np.uint8)}, folder / "model.safetensors")
    if config:
        (folder / "config.json").write_text('{"model_type": "llama"}')
    model = Model(f"s3://{name}/model/", read_digests(folder), contents(folder))
    if manifest:
        mega("manifest", folder)
    return model


@dataclasses.dataclass
class Inode:
    """`content` is a file's bytes, a link's target, or a folder's inodes by name. An image is inodes by number."""

    mode: int
    time: int
    content: bytes | str | dict
    is_sparse: bool = False


def read_image(top):
    image = {}

    def read(path, number=None):
        status = os.lstat(path)
        if stat.S_ISDIR(status.st_mode):
            content = {name: read(f"{path}/{name}") for name in os.listdir(path)}
        elif stat.S_ISLNK(status.st_mode):
            content = os.readlink(path)
        else:
            with open(path, "rb", buffering=0) as file:
                content = file.read()
        number = status.st_ino if number is None else number
        image[number] = Inode(status.st_mode, status.st_mtime_ns, content, status.st_blocks * 512 < status.st_size)
        return number

    read(top, TOP)
    return image


def walk(image, number=TOP, path=""):
    """Each path with its inode's number, folders before what they hold."""
    yield path, number
    if isinstance(image[number].content, dict):
        for name, child in sorted(image[number].content.items()):
            yield from walk(image, child, f"{path}/{name}")


def write_image(image, top):
    """Returns it under the numbers that its inodes have there."""
    paths, written = {}, {}

    def write(path, number):
        inode = image[number]
        if number in paths:
            os.link(paths[number], path)
        elif isinstance(inode.content, dict):
            os.mkdir(path, inode.mode)
            names = {name: write(f"{path}/{name}", child) for name, child in inode.content.items()}
            inode = Inode(inode.mode, inode.time, names)
        elif isinstance(inode.content, str):
            os.symlink(inode.content, path)
        else:
            with open(os.open(path, os.O_WRONLY | os.O_CREAT, inode.mode), "wb", buffering=0) as file:
                file.write(inode.content.rstrip(b"\0") if inode.is_sparse else inode.content)
                file.truncate(len(inode.content))
            os.utime(path, ns=(inode.time, inode.time))
        paths[number], there = path, os.lstat(path).st_ino
        written[there] = inode
        return there

    write(top, TOP)
    return written


def outline(image):
    """Equal for two images that differ only in the clock and in the names of scratch files."""
    times = {b"%d.%09d" % divmod(inode.time, 10**9) for inode in image.values()}
    lines, first = [], {}
    for path, number in walk(image):
        path, content = SCRATCH.sub("/tmp/*", path), image[number].content
        if path.endswith("/ledger"):
            # The space in use, without the time of its survey and the counters.
            content = content[:8]
        elif path.endswith("/stamp"):
            content = re.sub(rb"\d{10}\.\d{9}", lambda time: b"%d" % (time[0] in times), content)
        content = zlib.crc32(content) if isinstance(content, bytes) else isinstance(content, dict)
        lines.append((path, first.setdefault(number, path), image[number].mode, image[number].is_sparse, content))
    return tuple(sorted(lines))


def zeroed(old, new):
    """The new length, over the old bytes."""
    return old[: len(new)].ljust(len(new), b"\0")


class Cut:
    """What a power cut keeps of that which was not synced. This one keeps nothing."""

    def child(self, old, new):
        """Which inode a name leads to, if any."""
        return old

    def content(self, name, old, new):
        return old


class EmptyFiles(Cut):
    def child(self, old, new):
        return new


class LostData(EmptyFiles):
    """The tables list blocks that never reached the disk."""

    def content(self, name, old, new):
        return zeroed(old, new) if name == "data" else new


class Undeleted(Cut):
    """All is kept but the removals."""

    def child(self, old, new):
        return new or old

    def content(self, name, old, new):
        return new


class RandomCut(Cut):
    def __init__(self, seed):
        self.random = random.Random(seed)

    def child(self, old, new):
        return new if self.random.random() < 0.85 else old

    def content(self, name, old, new):
        sides = zeroed(old, new), new
        pages = (self.random.choice(sides)[at : at + PAGE] for at in range(0, len(new), PAGE))
        return self.random.choice([old, *sides, b"".join(pages)])


class Disk:
    """A cache whose commands run under the shim. All of the image that it starts from counts as synced."""

    def __init__(self, shim, folder, image=None, seconds_later=0):
        self.shim, self.folder, self.top, self.synced = shim, folder, folder / "top", folder / "synced"
        self.cache, self.seconds_later = self.top / "cache", seconds_later
        self.synced.mkdir(parents=True)
        self.before = write_image(image or {TOP: Inode(0o700, 0, {})}, self.top)

    def __enter__(self):
        return self

    def __exit__(self, *exc):
        shutil.rmtree(self.folder)

    def image(self):
        return read_image(self.top)

    def restart(self, image):
        """A machine takes a while to come up again."""
        return Disk(self.shim, self.folder / "restarted", image, seconds_later=45)

    def outcome(self):
        return outline(self.image()), tuple(sorted(path.stat().st_size for path in self.synced.iterdir()))

    def run(self, *arguments, **env):
        env |= {"LD_PRELOAD": self.shim, "FAKE_DISK": self.cache, "FAKE_SYNCED": self.synced}
        return run(*arguments, "--json", MEGA_CACHE_DIR=self.cache, FAKE_LATER=self.seconds_later, **env)

    def must(self, *arguments, **env):
        done = self.run(*arguments, **env)
        assert done.returncode == 0, (arguments, done.stderr)
        return json.loads(done.stdout)

    def loads(self, model, **env):
        assert self.must("load", model.url, "--digest", **env)["tensors"] == model.digests

    def prefetches(self, model, *flags, **env):
        check_result(self.must("prefetch", model.url, *flags, **env), model)

    def is_exact_or_refuses(self, command, model, **env):
        check_outcome(self.run(*command, model.url, **env), model)

    def keeps_pinned(self, model):
        """Whether it is pinned shows when all else is removed."""
        self.must("cache", "prune", "--to", "0")
        self.loads(model, MEGA_OFFLINE=1)

    def after(self, cut):
        """The image that a power cut leaves. An fsync saves one file's bytes or one folder's names, and no more."""
        now = self.before | self.image()
        durable = dict(self.before)
        for path in self.synced.iterdir():
            if inode := now.get(int(path.name)):
                content = path.read_bytes()
                if isinstance(inode.content, dict):
                    items = (line.split(" ", 1) for line in content.decode().splitlines())
                    content = {name: int(number) for number, name in items if name not in (".", "..")}
                durable[int(path.name)] = Inode(inode.mode, path.stat().st_mtime_ns, content)
        image = {TOP: now[TOP]}

        def recover(name, number):
            new = now[number]
            old = durable.get(number, Inode(new.mode, new.time, type(new.content)()))
            if isinstance(new.content, str):
                return image.setdefault(number, new)
            if isinstance(new.content, bytes):
                content = cut.content(name, old.content, new.content)
                time = (old if content is old.content else new).time
                return image.setdefault(number, dataclasses.replace(new, time=time, content=content))
            image[number] = Inode(new.mode, new.time, {})
            # A folder that moved can be in one place only. `sealed` comes before `partial`, and `tmp` before both.
            for name in sorted(old.content | new.content, reverse=True):
                child = cut.child(old.content.get(name), new.content.get(name))
                if child in now and not (child in image and isinstance(now[child].content, dict)):
                    image[number].content[name] = child
                    recover(name, child)

        for item in now[TOP].content.items():
            recover(*item)
        return image


def check_result(result, model):
    if "tensors" in result:
        assert result["tensors"] == model.digests
    elif "stats" in result:
        files = contents(result["models"][0]["path"])
        files.pop("mega.manifest.json", None)
        is_exact = files == model.files
        assert is_exact, {name: data == model.files.get(name) for name, data in files.items()}


def check_outcome(done, model):
    """Exact, or an error with a name."""
    assert done.returncode in (0, 1) and "panicked" not in done.stderr, done.stderr
    result = json.loads(done.stdout)
    if done.returncode:
        assert result["error"]["kind"] in KINDS and result["error"]["message"] and result["error"]["hint"]
    else:
        check_result(result, model)


class Filling:
    """`command` on an empty cache."""

    def __init__(self, store, disk, command, **shape):
        self.model, self.env = publish(store, "new", **shape), {}
        self.command = (*command, self.model.url)

    def check(self, disk, after_cut):
        if after_cut:
            disk.is_exact_or_refuses(self.command[:-1], self.model, MEGA_OFFLINE=1)
        check_result(disk.must(*self.command), self.model)
        if "--pin" in self.command:
            # It must also have synced what the run before it left unsynced.
            with disk.restart(disk.after(Cut())) as restarted:
                restarted.keeps_pinned(self.model)
        else:
            disk.prefetches(self.model, MEGA_OFFLINE=1)


class Evicting:
    """`command` on a full cache, which holds a pinned model and one that has to go."""

    def __init__(self, store, disk, command):
        self.model, self.victim = publish(store, "new"), publish(store, "victim")
        self.pinned = publish(store, "pinned", size=1000)
        self.command = (*command, self.model.url) if command[0] != "cache" else command
        disk.prefetches(self.pinned, "--pin")
        disk.prefetches(self.victim)
        self.limit = disk_use(disk.cache) + SIZE * 2 // 3
        self.env = {"MEGA_CACHE_LIMIT": self.limit}

    def check(self, disk, after_cut):
        disk.is_exact_or_refuses(["prefetch"], self.victim, MEGA_OFFLINE=1, **self.env)
        disk.prefetches(self.model, **self.env)
        assert disk_use(disk.cache) <= self.limit * 1.01
        disk.loads(self.pinned, MEGA_OFFLINE=1, **self.env)


WORK = {
    "load with a manifest": lambda *on: Filling(*on, LOAD, size=5000, manifest=True),
    "prefetch": lambda *on: Filling(*on, ["prefetch", "--pin"], size=5000),
    "eviction": lambda *on: Evicting(*on, LOAD),
    "rm": lambda *on: Evicting(*on, ["cache", "rm", "s3://victim/model/"]),
    "prune": lambda *on: Evicting(*on, ["cache", "prune", "--to", "0"]),
    "load of two blocks": lambda *on: Filling(*on, LOAD, size=BLOCK + 1000),
}


@pytest.fixture(params=WORK)
def work(request, store, disk):
    return WORK[request.param](store, disk)


def test_the_shim_sees_each_call_that_the_kernel_does(work, disk):
    if not shutil.which("strace") or subprocess.run(["strace", "-o", os.devnull, "true"]).returncode:
        pytest.skip("needs strace")
    env = work.env | {"LD_PRELOAD": disk.shim, "FAKE_DISK": disk.cache, "FAKE_TRACE": 1, "MEGA_CACHE_DIR": disk.cache}
    command = ["strace", "-f", "-y", "-s0", "-o", "trace", *(f"-E{name}={value}" for name, value in env.items())]
    done = subprocess.run([*command, PROGRAM, *work.command], capture_output=True, text=True, check=True)
    counted = re.findall(r"disk call: (?!readdir)", done.stderr)
    # libc adds calls of its own to the opening of a folder. Those of `realpath` are beyond a shim's reach.
    inside_libc = r"close|getdents|\w*fstat\w*\(\d|fcntl\(.*F_(GETFL|SETFD)|readlink"
    traced = re.findall(rf"(?m)^\d+ +(?!{inside_libc})(\w+)\(.*{disk.cache}", Path("trace").read_text())
    assert len(counted) == len(traced) > 30, (done.stderr, traced)


def sweep(start, work, error, check):
    """Calls `check(disk, done)` after a run with each call spoiled. `error` 0 is a kill."""
    image = start.image()

    def spoil(nth):
        with Disk(start.shim, start.folder.with_name(str(nth)), image) as disk:
            done = disk.run(*work.command, FAKE_NTH=nth, FAKE_ERRNO=error, **work.env)
            fault = re.search(r"disk fault: (\w+).*", done.stderr)
            try:
                assert fault or done.returncode == 0, done.stderr
                check(disk, done)
            except AssertionError as failure:
                failures.append(f"call {nth}, {fault and fault[0]}: {failure}")
            return fault and fault[1]

    # Threads race, so the count of calls varies a little: the end is where several runs meet no fault.
    calls, failures = [], []
    with ThreadPoolExecutor(2) as pool:
        while not calls or any(calls[-4:]):
            calls += pool.map(spoil, range(len(calls) + 1, len(calls) + 9))
    assert not failures, f"{len(failures)} of {len(calls)} failed:\n" + "\n".join(failures[:20])
    assert all(calls[:30]) and {"open64", "statx", "rename"} <= set(calls)
    assert work.command[0] == "cache" or {"pwrite64", "fallocate", "fcntl"} <= set(calls)
    assert isinstance(work, Filling) or "unlinkat" in calls


class Seen(set):
    """Most calls change nothing, so many faults leave the same files. The next run is tried on each outcome once."""

    def is_new(self, outcome):
        count = len(self)
        self.add(outcome)
        return len(self) > count


# The rest add little but time here.
@pytest.mark.sampled
@pytest.mark.parametrize("work", list(WORK)[:4], indirect=True)
def test_an_error_at_any_call_spares_the_next_run(work, disk):
    seen = Seen()

    def check(disk, done):
        check_outcome(done, work.model)
        assert done.returncode == 0 or work.command[0] != "load", done.stderr
        if seen.is_new(disk.outcome()):
            work.check(disk, after_cut=False)

    for error in ERRORS.values():
        sweep(disk, work, error, check)


@pytest.mark.sampled
def test_a_kill_or_a_power_cut_at_any_call_spares_the_next_run(work, disk):
    seen = Seen()

    def check(disk, done):
        assert done.returncode == (-signal.SIGKILL if "disk fault" in done.stderr else 0), done.stderr
        if not seen.is_new(killed := disk.outcome()):
            return
        cuts = [Cut(), EmptyFiles(), LostData(), Undeleted(), RandomCut(str(killed))]
        images = {type(cut).__name__: disk.after(cut) for cut in cuts}
        work.check(disk, after_cut=False)
        for name, image in images.items():
            if seen.is_new(outline(image)):
                with disk.restart(image) as restarted:
                    try:
                        work.check(restarted, after_cut=True)
                    except AssertionError as failure:
                        raise AssertionError(f"after {name}: {failure}") from failure

    sweep(disk, work, 0, check)


@pytest.mark.parametrize("cut", [Cut(), EmptyFiles(), LostData()], ids=lambda cut: type(cut).__name__)
def test_a_power_cut_loses_what_a_load_did_not_sync(store, disk, cut):
    model = publish(store, "new")
    disk.loads(model)
    image = disk.after(cut)
    assert disk.must("load", model.url)["stats"]["bytes_fetched"] == 0
    with disk.restart(image) as restarted:
        assert restarted.run("load", model.url, MEGA_OFFLINE=1).returncode == 1
        loaded = restarted.must(*LOAD, model.url)
        assert loaded["tensors"] == model.digests and loaded["stats"]["bytes_fetched"] >= SIZE


@pytest.mark.parametrize("manifest", [False, True], ids=["plain", "manifest"])
@pytest.mark.parametrize("steps", ["prefetch --pin", "load, prefetch --pin", "prefetch, cache pin"])
def test_a_pinned_prefetch_that_has_returned_survives_a_power_cut(store, disk, steps, manifest):
    model = publish(store, "new", manifest=manifest, config=True)
    for step in steps.split(", "):
        disk.must(*step.split(), model.url)
    for cut in [Cut(), EmptyFiles(), LostData(), *map(RandomCut, range(5))]:
        with disk.restart(disk.after(cut)) as restarted:
            restarted.keeps_pinned(model)
            restarted.prefetches(model, MEGA_OFFLINE=1)


def fill_and_free(call, url, folder):
    """Runs in a process that has the shim."""
    leave_room, folder = ctypes.CDLL(None).leave_room, Path(folder)
    leave_room.argtypes = [ctypes.c_long]

    def load(**settings):
        state = mega_loader.load_state_dict(url, framework="numpy", **settings)
        assert hash_arrays(state) == hashes(read_digests(folder))

    def prefetch(**settings):
        assert contents(mega_loader.prefetch(url, **settings)) == contents(folder)

    fetch = {"load": load, "prefetch": prefetch}[call]
    for writes in itertools.count():
        cache = f"{os.environ['FAKE_DISK']}/{writes}"
        warnings.simplefilter("ignore", mega_loader.MegaWarning)
        leave_room(writes)
        try:
            fetch(cache_dir=cache)
        except mega_loader.NoSpaceError as error:
            assert call == "prefetch" and error.hint, (writes, error)
        refused = leave_room(-1)
        warnings.simplefilter("error", mega_loader.MegaWarning)
        fetch(cache_dir=cache)
        load(cache_dir=cache, offline=True)
        if not refused:
            return print(writes)


@pytest.mark.sampled
@pytest.mark.parametrize("call", ["load", "prefetch"])
def test_a_process_goes_on_when_a_full_disk_has_room_again(store, shim, memory, call):
    model = publish(store, "new", config=True)
    env = {"LD_PRELOAD": str(shim), "FAKE_DISK": str(memory), "FAKE_ERRNO": str(errno.ENOSPC)}
    env["PYTHONPATH"] = os.pathsep.join(sys.path)
    command = [sys.executable, __file__, call, model.url, store.root / "new/model"]
    done = subprocess.run(command, env=os.environ | env, capture_output=True, text=True, timeout=240)
    assert done.returncode == 0, done.stderr
    assert int(done.stdout) > 10


if __name__ == "__main__":
    fill_and_free(*sys.argv[1:])
