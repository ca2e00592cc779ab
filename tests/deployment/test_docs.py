"""The commands in the docs work, and their links lead somewhere."""

import os
import re
import shutil
import subprocess

import numpy as np
import pytest
import yaml
import zarr
from support.command import PROGRAM, ROOT, mega, run
from support.llamas import write_gguf_llama, write_llama

JOBS = ["install", "checking", "serving", "files", "diagnosing", "migrating", "patches", "registries", "signatures"]
BLOCK = re.compile(r"^(?P<skip><!-- not run -->\n)?```(?P<language>\w*)\n(?P<code>.*?)^```$", re.MULTILINE | re.DOTALL)


def run_blocks(text, name):
    """In order. Python blocks share their names; a shell block stops at its first failure. Returns how many ran."""
    blocks = [block for block in BLOCK.finditer(text) if block["language"] in ("sh", "python") and not block["skip"]]
    names = {}
    for block in blocks:
        if block["language"] == "python":
            # The blank lines give a traceback the page's line numbers.
            exec(compile("\n" * text.count("\n", 0, block.start("code")) + block["code"], name, "exec"), names)
            continue
        command = ["bash", "-euxo", "pipefail", "-c", block["code"]]
        done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, timeout=240)
        assert done.returncode == 0, f"{name}:\n{done.stderr.decode(errors='replace')}"
    return len(blocks)


@pytest.fixture(scope="session")
def _samples(_minio, tmp_path_factory):
    folder = tmp_path_factory.mktemp("docs")
    write_llama(folder / "llama")
    mega("push", folder / "llama", "s3://models/llama/", MEGA_CACHE_DIR=folder / "cache", **_minio.env)
    write_gguf_llama(folder / "gguf/tiny.gguf")
    zarr.create_array(folder / "array.zarr", data=np.arange(100), chunks=(50,))
    for name in ("gguf", "array.zarr"):
        _minio.upload(folder / name, name)
    return folder


@pytest.fixture
def reader(_samples, _registry, minio, tmp_path, monkeypatch):
    """What the docs assume: `mega` on PATH, ./llama, the bucket `models`, and a registry."""
    monkeypatch.setenv("REGISTRY", _registry.host)
    shutil.copytree(_samples / "llama", "llama")
    (tmp_path / "bin").mkdir()
    (tmp_path / "bin/mega").symlink_to(PROGRAM)
    monkeypatch.setenv("PATH", str(tmp_path / "bin"), prepend=os.pathsep)
    # `model_signing` sends traces if OpenTelemetry is installed.
    monkeypatch.setenv("OTEL_SDK_DISABLED", "true")


@pytest.mark.parametrize("job", JOBS)
def test_a_job_s_commands_work(reader, job):
    page = ROOT / f"docs/{job}.md"
    assert run_blocks(page.read_text(), str(page))


def test_the_readme_s_commands_work(reader):
    section = (ROOT / "README.md").read_text().partition("\n## Use\n")[2].partition("\n## ")[0]
    assert run_blocks(section, "README.md, Use")


@pytest.mark.parametrize("block", ["sh\nfalse\ntrue", "sh\nfalse | cat", "python\nassert False"])
def test_a_block_that_fails_is_noticed_unless_it_is_marked(block):
    with pytest.raises(AssertionError):
        run_blocks(f"```{block}\n```\n", "page")
    assert run_blocks(f"<!-- not run -->\n```{block}\n```\n", "page") == 0


def test_the_compose_file_s_commands_start_cold_and_then_warm(minio):
    services = yaml.safe_load((ROOT / "docker/compose.yaml").read_text())["services"]
    sample = re.fullmatch(r"\$\{MODEL:-(.*)}:/model:ro", services["publish"]["volumes"][0])[1]
    model = shutil.copytree(ROOT / "docker" / sample, "model")
    said = {}
    for name in ("publish", "cold", "warm"):
        done = run(*(model if word == "/model" else word for word in services[name]["command"]))
        assert done.returncode == 0, done.stderr
        said[name] = done.stdout
    # scripts/check-packages looks for the same.
    assert ", 0 B from the cache\n" in said["cold"] and "\n0 B fetched" in said["warm"]


def prose(page):
    return BLOCK.sub("", page.read_text())


def anchors(page):
    """As GitHub makes them."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_links_lead_somewhere_and_the_readme_lists_every_page():
    readme, pages, broken = ROOT / "README.md", sorted(ROOT.glob("docs/*.md")), []
    for page in [readme, ROOT / "CHANGELOG.md", *pages]:
        for link in re.findall(r"]\((?!https?://)([^)]+)\)", re.sub(r"`[^`\n]*`", "", prose(page))):
            path, _, anchor = link.partition("#")
            target = page.parent / path if path else page
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append(f"{page.name}: {link}")
    assert not broken
    assert not [page.name for page in pages if f"](docs/{page.name}) |" not in readme.read_text()]


def test_every_statistic_is_explained():
    stats = mega("inspect", ROOT / "tests/fixtures/samples/model.safetensors")["stats"]
    page = (ROOT / "docs/diagnosing.md").read_text()
    assert not [key for key in [*stats, *stats["calls"]] if f"`{key}`" not in page]
