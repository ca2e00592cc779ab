"""A short run of the soak command."""

import subprocess
import sys

from support.command import ROOT


def test_processes_share_a_small_cache_through_kills_faults_and_replacements(tmp_path):
    command = [sys.executable, ROOT / "benches/soak.py", "--seconds", "30", "--work", tmp_path]
    done = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, timeout=600)
    assert done.returncode == 0 and "panicked" not in done.stdout, done.stdout
