"""The keywords that choose a folder's files and guard a destination, and what Python says was left out."""

import logging
from pathlib import Path

import mega_loader
import pytest
from mega_loader import ConflictError, convert_model, prefetch, push
from mega_loader._core.urls import below
from support.models import tree, write_model

URL = "s3://models/m/"


@pytest.fixture(autouse=True)
def _model(folder):
    write_model(folder, size=100)
    (folder / "README.md").write_text("about")
    (folder / "optimizer.pt").write_text("state")


CALLS = {
    "prefetch": lambda folder, **options: prefetch(URL, to="out", **options),
    "convert": lambda folder, **options: convert_model(URL, "out", **options),
    "push": lambda folder, **options: push(folder, "out", **options),
}


@pytest.mark.parametrize("call", CALLS)
def test_what_is_left_out_is_in_the_statistics_and_in_one_line_of_the_log(folder, caplog, call):
    with caplog.at_level(logging.WARNING, "mega_loader"):
        CALLS[call](folder, stats=(stats := {}))
    assert stats["left_out"] == ["optimizer.pt"] and "optimizer.pt" not in tree("out")
    assert [(record.name, "optimizer.pt" in record.message) for record in caplog.records] == [("mega_loader", True)]


@pytest.mark.parametrize("call", ["prefetch", "push"])
def test_the_keywords_choose_the_files(folder, caplog, call):
    CALLS[call](folder, files=["*.json", "*.safetensors", "opt*"], exclude_files="config.*", stats=(stats := {}))
    assert stats["left_out"] == ["README.md", "config.json"]
    assert tree("out").keys() - {"mega.manifest.json"} == tree(folder).keys() - {"README.md", "config.json"}
    caplog.clear()
    CALLS[call](folder, all=True, stats=stats)
    assert tree(folder).items() <= tree("out").items() and stats["left_out"] == [] and not caplog.records
    with pytest.raises(mega_loader.InvalidArgumentError):
        CALLS[call](folder, files="[")


@pytest.mark.parametrize("call", CALLS)
def test_force_replaces_a_file_of_the_users(folder, call):
    Path("out").mkdir()
    Path("out/README.md").write_text("mine")
    with pytest.raises(ConflictError, match=r"README\.md"):
        CALLS[call](folder)
    CALLS[call](folder, force=True)
    assert Path("out/README.md").read_text() == "about"


def test_a_push_deletes_and_follows_links_only_when_asked(folder, tmp_path):
    push(folder, "out")
    (folder / "README.md").rename(tmp_path / "notes.md")
    push(folder, "out")
    assert "README.md" in tree("out")
    (folder / "notes.md").symlink_to(tmp_path / "notes.md")
    with pytest.raises(mega_loader.MegaError, match="link"):
        push(folder, "out")
    push(folder, "out", delete=True, follow_links=True)
    assert "README.md" not in tree("out") and tree("out")["notes.md"] == b"about"


@pytest.mark.parametrize("to", ["s3://models/copy/", Path("s3://models/copy/")], ids=["text", "path"])
def test_a_url_is_no_folder_to_copy_to(store, to):
    with pytest.raises(mega_loader.InvalidArgumentError) as failure:
        prefetch(URL, to=to)
    assert "mega push" in failure.value.hint and not store.log


@pytest.mark.parametrize("scheme", ["https", "HTTPS", " Http"])
def test_a_subfolder_comes_before_the_query_however_the_scheme_is_typed(scheme):
    assert below(f"{scheme}://host/m?sig=x", "a b") == f"{scheme}://host/m/a%20b?sig=x"
