"""The configuration file, and `mega doctor`."""

import json

import mega_loader
import numpy as np
import pytest
from support.command import fails, load, mega, prefetch, run, warnings
from support.models import hash_arrays, hashes

MEGATENSORS_DEFAULTS = {
    "loader": "base",
    "framework": "pytorch",
    "debug": {"debug_log": False, "set_numa": True, "disable_cache": True},
    "parallel": {"use_pipeline": False, "queue_size": 0, "max_concurrent_producers": 1, "use_tqdm_on_load": True},
    "base": {"copier_type": "gds", "bbuf_size_kb": 16384, "max_threads": 16},
    "3fs": {"mount_point": None, "entries": 64, "io_depth": 0, "buffer_size": 67108864},
}


@pytest.fixture
def config(tmp_path):
    return tmp_path / "megatensors.json"


@pytest.fixture
def named_config(config, monkeypatch):
    monkeypatch.setenv("MEGATENSORS_CONFIG", config.name)
    return config


def test_every_key_of_megatensors_is_known(model, config):
    config.write_text(json.dumps(MEGATENSORS_DEFAULTS))
    loaded = load(model.url)
    assert loaded["tensors"] == model.digests and loaded["stderr"] == ""
    assert len(list(mega_loader.iter_tensors(model.url))) == 12


def test_a_flag_beats_a_variable_which_beats_the_one_file_that_is_read(model, named_config, tmp_path):
    named_config.write_text('{"backend": "mmap"}')
    assert load(model.url)["backend"] == "mmap"
    assert load(model.url, MEGA_BACKEND="nogds")["backend"] == "nogds"
    assert load(model.url, "--backend", "mmap", MEGA_BACKEND="nogds")["backend"] == "mmap"
    (tmp_path / "etc").mkdir()
    (tmp_path / "etc/named.json").write_text('{"cache_dir": "here", "base": {"copier_type": "nogds"}}')
    named = {"MEGATENSORS_CONFIG": "etc/named.json", "MEGA_CACHE_DIR": ""}
    assert load(model.url, **named)["routes"][0] | {"file": ""} == {
        "file": "",
        "backend": "nogds",
        "reason": "asked for",
        "gds_mode": None,
        "checked_by": "none",
    }
    assert prefetch(model.url, **named).is_relative_to(tmp_path / "etc/here")


def test_every_entry_point_reads_it(model, named_config, tmp_path):
    config = named_config
    config.write_text('{"offline": true}')
    for command in ("load", "inspect", "prefetch"):
        fails("offline", command, model.url)
    for function in ("mega_open", "load_state_dict", "iter_tensors", "prefetch"):
        with pytest.raises(mega_loader.OfflineError):
            getattr(mega_loader, function)(model.url)
    with pytest.raises(mega_loader.OfflineError):
        mega_loader.load_into(model.url, {})
    config.write_text('{"backend": "dstorage", "framework": "numpy"}')
    assert isinstance(mega_loader.load_tensor(model.url, "layers.1.w0", nogds=True), np.ndarray)
    config.write_text("{")
    with pytest.raises(ValueError, match=r"megatensors\.json"):
        mega_loader.save_file({}, tmp_path / "out")


def test_a_file_in_the_working_folder_cannot_choose_where_bytes_come_from(publish, config, tmp_path, monkeypatch):
    monkeypatch.delenv("MEGA_CACHE_DIR")
    planted = publish("m")
    load(planted.url, MEGA_CACHE_DIR=tmp_path / "x")
    model = publish("m")
    config.write_text('{"cache_dir": "x", "offline": true, "framework": "numpy"}')
    loaded = load(model.url)
    (warning,) = warnings(loaded)
    assert loaded["tensors"] == model.digests != planted.digests
    assert f"`cache_dir`, `offline` in `{config}`" in warning and "MEGATENSORS_CONFIG" in warning
    with pytest.warns(mega_loader.MegaWarning, match="`cache_dir`, `offline`"):
        assert hash_arrays(mega_loader.load_state_dict(model.url)) == hashes(model.digests)
    named = load(model.url, MEGATENSORS_CONFIG=config.name)
    assert named["tensors"] == planted.digests and not warnings(named)


@pytest.mark.parametrize(
    "settings",
    [
        {"cache_public": True},
        {"no_stale": True},
        {"settle_time": 0},
        {"stall_timeout": "1ms"},
        {"retry_timeout": "1ms"},
        {"requester_pays": True},
        {"anonymous": True},
    ],
    ids=str,
)
def test_a_file_in_the_working_folder_can_only_tune_a_load(store, publish, config, settings):
    model = publish("m")
    config.write_text(json.dumps(settings | {"concurrency": 4}))
    store.set(latency_ms=10)
    loaded, (key,) = load(model.url), settings
    (warning,) = warnings(loaded)
    assert f"ignoring `{key}` in" in warning
    assert (loaded["tensors"], loaded["backend"], loaded["stats"]["retries"]) == (model.digests, "nogds", 0)
    assert not any("x-amz-request-payer" in request.headers for request in store.log)
    assert load(model.url)["stats"]["bytes_fetched"] == 0 and prefetch(model.folder) == model.folder


def test_tuning_keys_in_the_working_folder_draw_no_warning(model, config):
    gds = {"engine": "mt", "compat": "on", "max_request_size": "1MiB"}
    gds |= {"thread_count": 2, "batch_pool_size": 2, "batch_limit": 2}
    own = {"backend": "auto", "direct_io": "off", "concurrency": 2, "memory_budget": "64MiB", "offline": None}
    config.write_text(json.dumps(own | {"gds": gds, "set_numa": False}))
    assert not warnings(load(model.url))
    config.write_text('{"memory_budget": "1kB"}')
    assert "memory budget" in fails("invalid_argument", "load", model.url)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("", "EOF"),
        ('{"loader": "base",}', "line 1"),
        ("[]", "expected a map"),
        ('{"loader": "s3"}', "`loader`"),
        ('{"backend": "fast"}', "`backend`"),
        ('{"base": 3}', "`base`"),
        ('{"base": {"max_threads": 0}}', "`base.max_threads`"),
        ('{"max_concurrent_producers": 2}', "max_concurrent_producers"),
        ('{"gds": {"engine": ["mt"]}}', "`gds.engine`"),
        (" " * (2 << 20), "larger than"),
    ],
    ids=lambda value: value[:30],
)
def test_a_broken_file_is_named(config, text, words):
    config.write_text(text)
    message = fails("invalid_argument", "load", "x")
    assert str(config) in message and words in message


def test_a_missing_file_is_named(tmp_path, monkeypatch):
    monkeypatch.setenv("MEGATENSORS_CONFIG", "absent.json")
    assert str(tmp_path / "absent.json") in fails("not_found", "load", "x")
    with pytest.raises(FileNotFoundError, match=r"absent\.json"):
        mega_loader.mega_open("x")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_an_unknown_key_is_only_a_warning(model, config, encoding):
    config.write_text(
        '{\n"backend": " NOGDS ",\n"base": {"max_thread": 4, "bbuf_size_kb": 64.0}\n}', encoding, newline="\r\n"
    )
    loaded = load(model.url)
    assert loaded["routes"][0]["reason"] == "asked for" and "unknown key `base.max_thread`" in loaded["stderr"]
    assert "unknown key" in mega("cache", "dir")["stderr"]
    with pytest.warns(mega_loader.MegaWarning, match="unknown key"):
        mega_loader.mega_open(model.url)


def checks(report):
    assert all(check["hint"] for check in report["checks"] if check["status"] != "ok")
    return {check["name"]: (check["status"], check["detail"]) for check in report["checks"]}


def test_doctor_passes_a_good_machine_with_no_request_and_no_trace(machine, store, tmp_path):
    before = set(tmp_path.iterdir())
    found = checks(mega("doctor", **machine.env(MEGA_GDS_COMPAT="off", HF_TOKEN="hf_madeup")))
    assert [name for name, (status, _) in found.items() if status != "ok"] in (
        ["backend dstorage"],
        ["free space", "backend dstorage"],
    )
    assert found["backend gds"][1] == "to cuda:0, direct" and "Fake GPU 0" in found["NVIDIA driver"][1]
    assert found["S3 credentials"][1] == f"from the environment, for {store.url} in us-east-1"
    assert "HF_TOKEN" in found["hub credentials"][1] and "madeup" not in str(found) and "testtest" not in str(found)
    assert machine.counts()["cufile_calls"] == 1
    assert not store.log and set(tmp_path.iterdir()) == before


def test_doctor_says_what_a_container_hides(machine):
    (machine.root / "dev/nvidia-fs0").unlink()
    done = run("doctor", **machine.env("direct_open"))
    assert done.returncode == 0 and "give the container the devices /dev/nvidia-fs*" in done.stdout
    found = checks(mega("doctor", **machine.env("direct_open")))
    unavailable = {name for name, (status, _) in found.items() if status == "unavailable"}
    assert {"GDS kernel side", "backend gds", "direct I/O", "S3 credentials"} <= unavailable
    assert found["backend nogds"] == ("ok", "to cuda:0")


def test_doctor_fails_for_what_every_load_needs(cache, config):
    cache.write_text("a file is in the way")
    config.write_text("{")
    done = run("doctor", "--json")
    found = checks(json.loads(done.stdout))
    assert done.returncode == 1 and found["settings"][0] == found["cache"][0] == "failed"
