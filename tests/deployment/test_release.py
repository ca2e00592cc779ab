"""The files in dist/ do the main job, outside the checkout. Only scripts/check-release collects this."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
from support import main_job
from support.command import ROOT
from support.models import size_of, write_model

DIST = ROOT / "dist"
ARCHITECTURES = ["x86_64", "aarch64"]


def output(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, timeout=600, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout.strip()


def only(pattern):
    [path] = DIST.glob(pattern)
    return path


def unpacked(name, architecture):
    archive = only(f"{name}-*-{architecture}-linux.tar.gz")
    output("tar", "--extract", "--file", archive)
    return Path(archive.name.removesuffix(".tar.gz")).absolute()


def test_every_file_has_its_checksum():
    checked = output("sha256sum", "--check", "--strict", "SHA256SUMS", cwd=DIST).splitlines()
    assert sorted(checked) == sorted(f"{path.name}: OK" for path in DIST.iterdir() if path.name != "SHA256SUMS")


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_nothing_needs_a_glibc_after_2_28(architecture):
    shown = " ".join(output("auditwheel", "show", only(f"*-abi3-manylinux_2_28_{architecture}.whl")).split())
    assert f'consistent with the following platform tag: "manylinux_2_28_{architecture}"' in shown
    for path in (unpacked("mega", architecture) / "mega", unpacked("libmega", architecture) / "lib/libmega.so"):
        versions = re.findall(r"GLIBC_2\.(\d+)", output("readelf", "--version-info", path))
        assert max(map(int, versions)) <= 28


def test_the_wheel_loads_a_model(tmp_path):
    output(sys.executable, "-m", "venv", "venv")
    output("venv/bin/pip", "install", only("*_x86_64.whl"), "numpy")
    main_job.check(tmp_path, tmp_path / "venv/bin/mega", tmp_path / "venv/bin/python")


def test_the_command_loads_a_model(tmp_path):
    main_job.check(tmp_path, unpacked("mega", "x86_64") / "mega")


def test_the_command_for_arm_loads_a_model_under_qemu(tmp_path):
    program = unpacked("mega", "aarch64") / "mega"
    Path("emulated").write_text(f'#!/bin/sh\nexec qemu-aarch64 -L /usr/aarch64-linux-gnu {program} "$@"\n')
    Path("emulated").chmod(0o755)
    main_job.check(tmp_path, tmp_path / "emulated")


def test_cmake_finds_the_library(model):
    Path("CMakeLists.txt").write_text(f"""
        cmake_minimum_required(VERSION 3.16)
        project(example CXX)
        find_package(mega REQUIRED)
        add_executable(load {ROOT}/examples/load.cpp)
        target_compile_features(load PRIVATE cxx_std_17)
        target_link_libraries(load mega::mega)
    """)
    output("cmake", "-B", "build", f"-DCMAKE_PREFIX_PATH={unpacked('libmega', 'x86_64')}")
    output("cmake", "--build", "build")
    assert [line.split()[1] for line in output("build/load", model.url, "out").splitlines()[1:]] == sorted(
        model.digests
    )


def test_the_image_prefetches_cold_and_then_warm_as_its_own_user(minio, tmp_path):
    write_model(tmp_path / "model")
    minio.upload(tmp_path / "model", "image")
    buildah = ["buildah", "--storage-driver=vfs", f"--root={tmp_path}/images", f"--runroot={tmp_path}/run"]
    container = output(*buildah, "from", f"oci-archive:{only('mega-*-x86_64-image.tar')}")
    try:
        config = json.loads(output(*buildah, "inspect", container))["OCIv1"]["config"]
        assert (config["User"], config["Entrypoint"]) == ("65532:65532", ["mega"])
        settings = [f"--env={name}={value}" for name, value in os.environ.items() if name.startswith("AWS_")]

        def mega(*arguments):
            return json.loads(output(*buildah, "run", "--isolation=chroot", *settings, container, "mega", *arguments))

        cold, warm = (mega("prefetch", "s3://models/image/", "--json") for _ in range(2))
        assert cold["stats"]["bytes_fetched"] >= size_of(tmp_path / "model") and warm["stats"]["bytes_fetched"] == 0
        folder = cold["models"][0]["path"]
        assert folder == warm["models"][0]["path"] and folder.startswith("/cache/")
        assert mega("load", folder, "--digest", "--json")["tensors"] == main_job.models.read_digests(tmp_path / "model")
        # Only root sees the container's own ids.
        owners = {path.stat().st_uid for path in (tmp_path / "images").rglob("v1/sealed/*/data")}
        assert owners == {65532} or os.geteuid() != 0
    finally:
        output(*buildah, "rm", container)
