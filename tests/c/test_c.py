"""libmega as C and C++ programs use it: installed, found by pkg-config, and under AddressSanitizer."""

import hashlib
import itertools
import os
import re
import socket
import struct
import subprocess
from pathlib import Path

import pytest
import tomllib
from servers.clouds import each
from support.command import PROGRAM, ROOT, load
from support.models import contents, hashes, read_digests, write_model

HERE = Path(__file__).parent
PROGRAMS = {
    "calls": ["cc", "-std=c11", HERE / "calls.c"],
    "wrapper": ["c++", "-std=c++17", HERE / "wrapper.cpp"],
    "load": ["c++", "-std=c++17", "-pedantic", ROOT / "examples/load.cpp"],
}


@pytest.fixture(scope="module")
def prefix(tmp_path_factory):
    prefix = tmp_path_factory.mktemp("prefix")
    subprocess.run([ROOT / "c/install", prefix, PROGRAM.parent / "libmega.so"], check=True)
    return prefix


@pytest.fixture
def program(prefix):
    """Runs one of PROGRAMS, which is compiled at its first use."""

    def run(name, *arguments, status=0, **env):
        if not (prefix / name).exists():
            search = os.environ | {"PKG_CONFIG_PATH": str(prefix / "lib/pkgconfig")}
            found = subprocess.check_output(["pkg-config", "--cflags", "--libs", "mega"], env=search, text=True)
            flags = ["-Wall", "-Wextra", "-Werror", "-fsanitize=address", f"-Wl,-rpath,{prefix}/lib"]
            subprocess.run([*PROGRAMS[name], *flags, *found.split(), "-ldl", "-o", prefix / name], check=True)
        # The fakes are preloaded before the sanitizer.
        env = os.environ | {"ASAN_OPTIONS": "exitcode=99:verify_asan_link_order=0"} | env
        done = subprocess.run([prefix / name, *arguments], env=env, capture_output=True, text=True, timeout=240)
        assert done.returncode == status, done.stderr
        return done

    return run


def sha256(path):
    return hashlib.sha256(Path(path).read_bytes()).hexdigest()


def test_the_example_loads_a_published_model(program, smol, minio):
    first, *lines = program("load", "s3://models/smol/", "out").stdout.splitlines()
    found = {}
    for number, name, dtype, *shape in map(str.split, lines):
        found[name] = {"dtype": dtype, "shape": [int(length) for length in shape], "sha256": sha256(f"out/{number}")}
    assert found == read_digests(smol) and first.endswith(", verified")
    failed = program("load", "s3://models/absent/", "out", status=1)
    assert re.fullmatch(r"error: .*s3://models/absent/.*\nhint: .+\n", failed.stderr)


def test_tensors_views_ranges_and_folders_in_c(program, model, store, cache):
    library, version, folder = program("calls", "host", model.url, f"{model.url}config.json").stdout.splitlines()
    expected = hashes(model.digests)
    assert [sha256(f"layers.1.w{number}") for number in range(4)] == [expected[f"layers.1.w{n}"] for n in range(4)]
    assert sha256("view") == expected["layers.3.w1"]
    assert Path("range").read_bytes() == (model.folder / "config.json").read_bytes()[2:]
    assert contents(folder) == contents(model.folder) and "own-cache" in folder and not cache.exists()
    assert library == tomllib.loads((ROOT / "Cargo.toml").read_text())["workspace"]["package"]["version"]
    assert version == load(model.url)["version"]
    store.set(down=True)
    assert "using the cached one" in program("calls", "stale", model.url, MEGA_RETRY_TIMEOUT="0.1").stdout


def test_a_read_and_a_view_on_a_gpu(program, model, machine):
    program("calls", "gpu", model.url, **machine.env())
    expected = hashes(model.digests)
    assert (sha256("layers.1.w0"), sha256("view")) == (expected["layers.1.w0"], expected["layers.3.w1"])
    assert machine.counts()["peak_registered"] >= 2_500_000


def test_wrong_arguments_are_errors_and_leak_nothing(program, model):
    assert not program("calls", "wrong", model.url).stderr


def test_nothing_writes_to_the_memory_of_a_failed_read(program, model, store):
    def refuse_the_last_block(handler):
        is_last = model.shard(3).name in handler.path and handler.headers.get("range", "").startswith("bytes=8")
        return is_last and not handler.error(403, "AccessDenied")

    store.set(conn_mbps=20)
    store.script = refuse_the_last_block
    assert not program("calls", "failing", model.url).stderr


@each("http")
def test_a_dropped_tls_connection_does_not_end_the_program_with_sigpipe(program, cloud, tmp_path):
    def reset(call):
        call.handler.connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        call.cut(1000)

    digests, turns = write_model(tmp_path / "model"), itertools.count()
    cloud.secure(tmp_path / "ca.pem")
    cloud.script = lambda call: call.is_bulk and next(turns) < 6 and reset(call)
    lines = program("load", cloud.upload(tmp_path / "model"), "out", SSL_CERT_FILE="ca.pem").stdout.splitlines()
    assert {name: sha256(f"out/{number}") for number, name, *_ in map(str.split, lines[1:])} == hashes(digests)


def test_the_classes_of_the_wrapper(program, model):
    folder, config = program("wrapper", model.url, f"{model.url}config.json").stdout.splitlines()
    assert contents(folder) == contents(model.folder) and config == (model.folder / "config.json").read_text()


def test_the_header_declares_the_functions_of_the_library(prefix):
    symbols = subprocess.check_output(["nm", "--dynamic", "--defined-only", prefix / "lib/libmega.so"], text=True)
    declared = re.findall(r"^\w[^(\n]*\b(mega_\w+)\(", (prefix / "include/mega.h").read_text(), re.MULTILINE)
    assert sorted(declared) == sorted(re.findall(r" (mega_\w+)$", symbols, re.MULTILINE)) != []
