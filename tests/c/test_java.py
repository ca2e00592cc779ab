"""Runs the Maven test of the Java class against MinIO. Only scripts/test-java collects this."""

import os
import shutil
import subprocess
from pathlib import Path

from support.command import PROGRAM, ROOT
from support.models import read_digests


def test_java_loads_a_published_model(smol, minio):
    lines = [f"{name} {it['dtype']} {it['shape']} {it['sha256']}\n" for name, it in read_digests(smol).items()]
    Path("expected").write_text("".join(lines))
    shutil.copytree(ROOT / "java", "java", ignore=shutil.ignore_patterns("target"))
    env = {"TEST_SOURCE": "s3://models/smol/", "TEST_EXPECTED": os.path.abspath("expected")}
    env["LD_LIBRARY_PATH"] = os.environ.get("TEST_LIBRARY_FOLDER", str(PROGRAM.parent))
    command = ["mvn", "--batch-mode", *os.environ.get("TEST_MAVEN_FLAGS", "").split(), "test"]
    done = subprocess.run(command, cwd="java", env=os.environ | env, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0 and "Tests run: 1, Failures: 0, Errors: 0, Skipped: 0" in done.stdout, done.stdout
