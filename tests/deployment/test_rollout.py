"""The rollout guide, followed as it is written, by a publisher and two nodes."""

import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest
from servers.stores import unused_port
from support.command import PROGRAM, ROOT, wait_until
from support.models import contents, flip_byte, shard_name, write_model
from support.watching import Watch

GUIDE = (ROOT / "docs/rollout.md").read_text()
# A command, and what the guide says that it prints, if that follows at once.
STEP = re.compile(r"^```sh\n(?P<code>.*?)^```\n(?:\n```text\n(?P<shown>.*?)^```)?", re.MULTILINE | re.DOTALL)
VERSION = re.compile(r"\b[0-9a-f]{12}\b")


class Machine:
    """A working folder with a cache and a port of its own."""

    def __init__(self, name, spellings):
        self.folder, self.port, self.spellings = Path(name).absolute(), unused_port(), spellings
        self.folder.mkdir(exist_ok=True)
        self.watch = None

    def spell(self, text):
        """`text` with this test's prefix, port and ids in place of the guide's."""
        for theirs, ours in (self.spellings | {":9464": f":{self.port}"}).items():
            text = text.replace(theirs, ours)
        return text

    def start(self, code):
        return subprocess.Popen(
            ["bash", "-euo", "pipefail", "-c", self.spell(code)],
            cwd=self.folder,
            env=os.environ | {"MEGA_CACHE_DIR": str(self.folder / "cache")},
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
        )

    def run(self, code):
        process = self.start(code)
        out, err = process.communicate(timeout=120)
        assert process.returncode == 0, f"{code}\n{err}"
        return out

    def follow(self, code, shown):
        if "--watch" in code:
            self.watch = Watch(self.start(f"exec {code}"))
            self.watch.wait((self.folder / "current").exists)
        elif "/metrics" in code:
            wait_until(lambda: self.run(code) == self.spell(shown))
        elif not shown:
            self.run(code)
        else:
            out = self.run(code)
            assert sorted(VERSION.findall(out)) == sorted(VERSION.findall(self.spell(shown))), out
            if "\n0 B fetched" in shown:
                assert "\n0 B fetched" in out

    def serves(self, files):
        self.watch.wait(lambda: contents(self.folder / "current") == files)


@pytest.fixture
def machines(site, tmp_path, monkeypatch):
    (tmp_path / "bin").mkdir()
    (tmp_path / "bin/mega").symlink_to(PROGRAM)
    monkeypatch.setenv("PATH", str(tmp_path / "bin"), prepend=os.pathsep)
    spellings = {"s3://models/chat/": site.source, "--interval 60s": "--interval 200ms"}
    machines = [Machine(name, spellings) for name in ("publisher", "a", "b")]
    yield machines
    for machine in machines:
        if machine.watch:
            with machine.watch.process:
                machine.watch.stop()


def test_two_versions_are_published_and_one_is_rolled_back_with_the_store_down(site, machines):
    publisher, *nodes = machines
    v1, v2 = publisher.folder / "llama", publisher.folder / "llama-v2"
    write_model(v1, shards=2, size=100_000)
    flip_byte(shutil.copytree(v1, v2) / shard_name(2, 2), 200_000)
    served_after = {"Follow it on each node": v1, "See which version each node has": v2, "Roll back": v1}

    for section in GUIDE.split("\n## ")[1:]:
        heading = section.partition("\n")[0]
        if heading == "Roll back":
            site.script = lambda exchange: exchange.drop()
        for step in STEP.finditer(section):
            code, shown = step["code"], step["shown"] or ""
            if heading.startswith("Publish"):
                printed = VERSION.findall(publisher.run(code))
                publisher.spellings.update(zip(VERSION.findall(shown), printed, strict=True))
            else:
                for node in nodes:
                    node.follow(code, shown)
        if folder := served_after.pop(heading, None):
            for node in nodes:
                node.serves(contents(folder))
    assert not served_after and len(set(publisher.spellings.values())) == 4
