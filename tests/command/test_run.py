"""`mega run`."""

import re
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from support.command import PROGRAM, finish, listed, mega, prefetch, run, start
from support.llamas import write_gguf_llama
from support.models import cached_files, contents, flip_byte


def serve(source, script):
    """A shell that has run `script`, and waits for a line."""

    def launch(command, **options):
        return subprocess.Popen(command, stdin=subprocess.PIPE, **options)

    process = start("run", source, "--", "sh", "-c", f"{script}; echo $$; read line", launch=launch)
    assert int(process.stdout.readline()) == process.pid
    return process


def test_the_command_is_given_the_folder_and_the_first_weight_file(publish):
    model = publish("llama")
    script = 'printf "%s\n" "$MEGA_MODEL_DIR" "$@"'
    done = run("run", model.url, "--", "sh", "-c", script, "sh", "{}", "--in={}/a:{}", "{file}", '{"a": 1}', "--json")
    folder = prefetch(model.url)
    expected = [folder, folder, f"--in={folder}/a:{folder}", folder / model.shard(1).name, '{"a": 1}', "--json"]
    assert done.stdout.splitlines() == list(map(str, expected)), done.stderr
    assert contents(folder) == contents(model.folder)


def test_braces_that_are_escaped_or_json_stay(publish):
    model = publish("llama")
    done = run("run", model.folder, "--", "echo", "{{}}", '{"a": {}, "b":{}, "at": "{}"}')
    assert done.stdout == f'{{}} {{"a": {{}}, "b":{{}}, "at": "{model.folder}"}}\n'


def test_a_local_model_is_given_as_it_is(publish):
    model = publish("llama")
    assert run("run", model.folder, "--", "echo", "{}").stdout == f"{model.folder}\n"
    assert run("run", model.shard(2), "--", "echo", "{file}").stdout == f"{model.shard(2)}\n"


def test_the_status_is_the_commands_own_or_a_shells(publish, tmp_path):
    url = publish("llama").url
    (tmp_path / "plain").touch()
    assert run("run", url, "--", "sh", "-c", "exit 42").returncode == 42
    for command, status in [("no-such-program", 127), (tmp_path / "plain", 126)]:
        done = run("run", url, "--", command)
        assert done.returncode == status and str(command) in done.stderr
    assert run("run", url).returncode == 2


def test_the_command_does_not_start_without_the_model(store, tmp_path):
    done = run("run", "s3://models/nothing/", "--", "touch", "ran")
    assert done.returncode == 1 and "s3://models/nothing/" in done.stderr and not (tmp_path / "ran").exists()


def test_signals_reach_the_command(publish):
    url = publish("llama").url
    trapping, plain = serve(url, "trap 'exit 7' TERM"), serve(url, "true")
    for process, status in [(trapping, 7), (plain, -signal.SIGTERM)]:
        process.terminate()
        assert process.wait(60) == status
        finish(process)


@pytest.mark.parametrize("program", [[PROGRAM], [sys.executable, "-m", "mega_loader"]], ids=["rust", "python"])
def test_the_command_has_no_signal_blocked_or_ignored_by_mega(publish, program):
    command = ["grep", "-E", "^Sig(Blk|Ign)", "/proc/self/status"]
    through_mega = [*program, "run", publish("llama").url, "--", *command]
    assert subprocess.check_output(through_mega) == subprocess.check_output(command)


@pytest.mark.parametrize("end", ["exit", "kill"])
def test_the_model_is_held_for_as_long_as_the_command_lives(publish, end):
    model = publish("llama")
    process = serve(model.url, 'ln -s "$MEGA_MODEL_DIR" given')
    try:
        assert listed()[0]["in_use"] and not mega("cache", "prune", "--to", "0")["removed"]
        assert contents(Path("given")) == contents(model.folder)
    finally:
        if end == "kill":
            process.kill()
        finish(process)
    assert mega("cache", "prune", "--to", "0")["removed"] and not Path("given").exists()


def test_it_takes_the_flags_of_prefetch(publish, cache):
    model = publish("llama", shards=1)
    assert run("run", model.url, "--pin", "--max-bandwidth", "1GB/s", "--", "true").returncode == 0
    assert listed()[0]["pinned"]
    flip_byte(cached_files(cache, larger_than=10_000)[0], 5000)
    assert run("run", model.url, "--verify", "--", "cmp", "{file}", model.shard(1)).returncode == 0


def test_llama_cpp_generates_from_a_gguf_in_a_bucket(minio, tmp_path):
    assert shutil.which("llama-simple"), "llama.cpp is not on PATH; scripts/test installs it"
    write_gguf_llama(tmp_path / "gguf/tiny.gguf")
    minio.upload(tmp_path / "gguf", "run-gguf")
    # The larger programs print from a thread, which a busy machine lets them exit ahead of.
    done = run("run", "s3://models/run-gguf/", "--", "llama-simple", "-m", "{file}", "-n", 8, "hello")
    local = subprocess.run(["llama-simple", "-m", "gguf/tiny.gguf", "-n", "8", "hello"], capture_output=True, text=True)
    assert done.returncode == 0 and done.stdout == local.stdout, done.stderr
    assert re.fullmatch(r"<s>hello( w\d+){8}", done.stdout.strip())
