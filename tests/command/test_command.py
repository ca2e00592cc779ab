"""What the command prints, and the folders that `prefetch` makes."""

import contextlib
import fcntl
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from support.command import fails, load, mega, on_terminal, prefetch, result, run, start, wait_until
from support.models import BLOCK, cached_files, contents, flip_byte, write_model


def test_prefetch_prints_each_folder_and_nothing_else(store, model):
    write_model(store.root / "models/other", size=1000)
    done = run("prefetch", model.url, f"{store.url}/models/other", model.folder)
    folders = done.stdout.splitlines()
    assert [contents(folder) for folder in folders[:2]] == [
        contents(model.folder),
        contents(store.root / "models/other"),
    ]
    assert folders[2:] == [str(model.folder)] and done.stderr == ""
    store.reset()
    [prefetched] = mega("prefetch", model.url)["models"]
    version = prefetched.pop("version")
    assert prefetched == {"source": model.url, "path": folders[0], "stale": False, "left_out": []}
    assert store.stats["requests"] == 1 and version == mega("load", model.url)["version"]


def test_a_folder_keeps_its_version_when_the_model_is_replaced(model):
    old, before = prefetch(model.url), contents(model.folder)
    write_model(model.folder, seed=1)
    assert contents(prefetch(model.url)) == contents(model.folder)
    assert contents(old) == before


def test_an_empty_companion_is_carried(model):
    (model.folder / "__init__.py").touch()
    assert contents(prefetch(model.url)) == contents(model.folder)


def test_a_partial_prefetch_links_no_partial_file(model):
    report = mega("prefetch", model.url, "--include", "layers.1.*", "--include", "layers.2.w0")
    assert [name for name in contents(report["models"][0]["path"]) if "-of-" in name] == [model.shard(1).name]
    assert "the folder lacks" in report["stderr"]


def test_a_partial_prefetch_counts_each_byte_once(model):
    cached = [mega("prefetch", model.url, "--include", "layers.1.*")["stats"]["bytes_from_cache"] for _ in range(2)]
    assert cached[0] < 10_000 and 10_000_000 <= cached[1] < 10_010_000


def test_edits_to_a_copy_cannot_reach_the_cache(store, model, tmp_path):
    to = prefetch(model.url, "--to", "new/folder")
    assert to == tmp_path / "new/folder" and contents(to) == contents(model.folder)
    untouched = (to / model.shard(2).name).stat().st_ino
    (to / model.shard(1).name).write_bytes(b"edited")
    store.reset()
    assert load(model.url)["tensors"] == model.digests
    assert contents(prefetch(model.url, "--to", to, "--force")) == contents(model.folder)
    assert store.moved == 0 and (to / model.shard(2).name).stat().st_ino == untouched


def test_a_new_version_replaces_a_copy_and_spares_other_files(model, tmp_path):
    to = prefetch(model.url, "--to", tmp_path / "to")
    (to / "notes.md").write_text("mine")
    for path in model.folder.iterdir():
        path.unlink()
    write_model(model.folder, shards=2, seed=1)
    assert contents(prefetch(model.url, "--to", to)) == contents(model.folder) | {"notes.md": b"mine"}
    assert [path.name for path in to.glob(".*")] == [".mega-files.json"]


def test_damage_in_the_cache_is_not_copied(model, cache, tmp_path):
    prefetch(model.url)
    flip_byte(cached_files(cache, larger_than=BLOCK)[0], BLOCK)
    assert contents(prefetch(model.url, "--to", tmp_path / "to")) == contents(model.folder)


def open_paths(process):
    for descriptor in Path(f"/proc/{process.pid}/fd").iterdir():
        with contextlib.suppress(FileNotFoundError):
            yield descriptor.readlink()


@pytest.mark.parametrize("how", ["written again", "written wrongly", "repaired", "removed"])
def test_a_copy_is_right_though_its_entry_is_disturbed_after_it_was_checked(store, model, cache, tmp_path, how):
    (to := tmp_path / "to").mkdir()
    fcntl.flock(lock := os.open(to, os.O_RDONLY), fcntl.LOCK_EX)
    process = start("prefetch", model.url, "--to", to, "--json")
    wait_until(lambda: to in open_paths(process))
    data = cached_files(cache, larger_than=BLOCK)[0]
    store.reset()
    if how == "removed":
        mega("cache", "rm", "--force", model.url)
    else:
        flip_byte(data, BLOCK, bits=0 if how == "written again" else 1)
        load(model.url) if how == "repaired" else os.utime(data)
    os.close(lock)
    assert result(process) and contents(to) == contents(model.folder)
    lost = {"written again": 0, "removed": model.size}.get(how, BLOCK)
    assert lost <= store.moved <= 1.5 * lost


def test_many_prefetches_to_one_folder_agree(store, model, tmp_path):
    processes = [start("prefetch", model.url, "--to", tmp_path / "to", "--json") for _ in range(4)]
    assert {result(process)["models"][0]["path"] for process in processes} == {str(tmp_path / "to")}
    assert contents(tmp_path / "to") == contents(model.folder) and store.moved < 1.1 * model.size


def test_a_local_model_can_be_copied_even_onto_itself(model, tmp_path):
    before = contents(model.folder)
    to = prefetch(model.folder, "--to", tmp_path / "to")
    assert contents(prefetch(to, "--to", to)) == contents(model.folder) == before
    (tmp_path / "file").touch()
    assert "file" in fails("io", "prefetch", model.folder, "--to", tmp_path / "file")


def test_load_and_inspect_speak_to_people(model):
    lines = run("load", model.url, "--digest").stdout.splitlines()
    assert lines[0] == model.digests["layers.1.w0"]["sha256"] + "  layers.1.w0"
    assert lines[12].startswith("loaded 12 tensors, 30.0 MB, from 3 shards to cpu in ")
    assert lines[13] == "version " + mega("load", model.url)["version"]
    lines = run("inspect", model.url).stdout.splitlines()
    assert lines[0].split() == ["layers.1.w0", "I16", "[1250000]", "2.5", "MB"]
    assert '  format = "pt"' in lines


def test_a_terminal_gets_a_bar_and_a_log_gets_lines(store, model, tmp_path):
    store.set(conn_mbps=0.7)
    logged = start("load", model.url, MEGA_CACHE_DIR=tmp_path / "other")
    assert b"of 30.00 MB" in on_terminal("load", model.url)
    assert " of 30.0 MB" in logged.communicate()[1]


def test_the_python_package_installs_the_command(model):
    done = subprocess.run([Path(sys.executable).parent / "mega", "load", model.url], capture_output=True, text=True)
    assert done.returncode == 0 and done.stdout.startswith("loaded 12 tensors")
    assert subprocess.run([sys.executable, "-m", "mega_loader", "load", "absent"], capture_output=True).returncode == 1


def test_a_copy_never_costs_files_that_it_does_not_supersede(model, tmp_path, cache):
    to = prefetch(model.url, "--to", tmp_path / "to")
    (model.folder / "extra.safetensors").write_bytes(model.shard(1).read_bytes())
    prefetch(model.url + "extra.safetensors", "--to", to)
    prefetch(to / model.shard(2).name, "--to", to)
    assert contents(to) == contents(model.folder)
    (to / "extra.safetensors").write_text("edited since")
    prefetch(model.url, "--to", to, "--include", "layers.1.w0", MEGA_CACHE_DIR=cache / "empty")
    assert contents(to) == contents(model.folder) | {"extra.safetensors": b"edited since"}


def test_a_copy_accepts_equal_files_and_refuses_others(model, tmp_path):
    to = shutil.copytree(model.folder, tmp_path / "to")
    flip_byte(to / model.shard(3).name, 2 * BLOCK)
    before = contents(to)
    assert f"{model.shard(3).name}` exists, and differs" in fails("conflict", "prefetch", model.url, "--to", to)
    write_model(tmp_path / "single", shards=1)
    (tmp_path / "single/model.safetensors.index.json").unlink()
    assert "other weights" in fails("conflict", "prefetch", tmp_path / "single", "--to", to)
    assert contents(to) == before
    flip_byte(to / model.shard(3).name, 2 * BLOCK)
    assert contents(prefetch(model.url, "--to", to)) == contents(model.folder)
