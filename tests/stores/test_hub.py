"""hf:// sources, on a mock of the public hub's redirects."""

import itertools
import time

import pytest
from mega_loader import CorruptError, iter_tensors, mega_open
from servers.stores import HubHandler, Store
from support.command import fails, listed, load, mega, prefetch
from support.models import BLOCK, cached_files, contents, flip_byte, read_digests, tree, write_model


def test_files_come_from_the_cdn_and_the_token_stays_with_the_hub(hub, store, model):
    loaded = load(model.url, HF_TOKEN="hf_madeup\n")
    assert loaded["tensors"] == model.digests and loaded["verified"]
    assert {request.headers["authorization"] for request in hub.front.log} == {"Bearer hf_madeup"}
    assert len(hub.resolves) == 4 and not hub.refused
    assert store.moved < 1.03 * model.size
    store.reset()
    assert load(model.url)["verified"] and not store.log


@pytest.mark.sampled
@pytest.mark.parametrize(("is_link", "megabytes"), [(False, 250), (True, 50)])
def test_a_large_file_is_resolved_once_for_all_its_ranges(hub, store, model, is_link, megabytes):
    name = "large/model.safetensors"
    digests = write_model(model.folder / "large", 1, 10, megabytes * 100_000)
    next((model.folder / "large").glob("*.safetensors")).rename(model.folder / name)
    hub.publish()
    source = f"{hub.front.url}/org/name/resolve/main/{name}" if is_link else f"hf://org/name/{name}"
    assert load(source)["tensors"] == digests
    # A link is asked once more afterwards, in case its branch has moved.
    assert sum(request.path.endswith(name) for request in hub.resolves) == (2 if is_link else 1)
    assert not any("range" in request.headers for request in hub.resolves)
    assert len(store.log) > 7 and not any("Signature" in path for path in hub.refused)


def test_a_link_notices_that_its_branch_has_moved(hub, store, model):
    link, check = f"{hub.front.url}/org/name/resolve/main/{model.shard(1).name}", store.script
    moved_to = model.folder / "next"
    write_model(moved_to, seed=1)

    def move_the_branch(handler):
        if handler.asked.is_bulk:
            hub.folder = moved_to
        return check(handler)

    store.script = move_the_branch
    assert load(link)["tensors"] == read_digests(moved_to / model.shard(1).name)


def test_small_files_come_from_the_hub_itself_and_each_folder_is_listed_once(hub, model):
    (model.folder / "extra").mkdir()
    (model.folder / "extra/notes.json").write_text("[]")
    (model.folder / "tokenizer.json").write_bytes(b" " * (BLOCK + 1))
    hub.serves_git_files = True
    hub.publish()
    assert tree(prefetch(model.url, HF_TOKEN="hf_madeup")) == tree(model.folder)
    assert all("authorization" in request.headers for request in hub.front.log) and not hub.refused
    assert len([path for path in hub.api_calls if "/resolve-cache/" not in path]) == 3
    assert len(hub.resolves) == len({request.path for request in hub.resolves})


def test_a_watcher_lists_a_commit_only_once(hub, model, watch):
    watching = watch(model.url, "--interval", "50ms")
    watching.wait(lambda: sum("/revision/" in path for path in hub.api_calls) >= 4)
    assert sum("/tree/" in path for path in hub.api_calls) == 1
    (model.folder / "config.json").write_text("[1]")
    hub.publish()
    assert contents(watching.folders(2)[1]) == contents(model.folder)


@pytest.mark.parametrize("kind", ["serves the files", "redirects to the hub", "refuses HEAD"])
def test_a_mirror_is_asked_no_more_than_the_hub(hub, store, model, kind):
    answer = hub.answer

    def mirror(handler):
        if "/resolve/" not in handler.path:
            return answer(handler)
        if kind == "serves the files":
            with open(model.folder / handler.path.rpartition("/")[2], "rb") as file:
                handler.object(file)
            return True
        if kind == "redirects to the hub":
            return handler.redirect(hub.front.url + handler.path, 308)
        return handler.refuse(405, "MethodNotAllowed") if handler.command == "HEAD" else answer(handler)

    with Store(store.root / "nothing") as front:
        front.RequestHandlerClass, front.script = HubHandler, mirror
        assert load(model.url, HF_ENDPOINT=front.url, HF_TOKEN="hf_madeup")["tensors"] == model.digests
        assert front.moved + store.moved < 1.03 * model.size and not hub.refused
        assert not any("authorization" in request.headers for request in hub.front.log)
        assert kind == "serves the files" or sum(".safetensors" in it.path for it in front.log + hub.front.log) <= 8


def test_a_cdn_that_is_slow_to_begin_is_waited_for(hub, store, model):
    count, check = itertools.count(), store.script

    def dawdle(handler):
        if handler.asked.is_bulk and next(count) == 4:
            time.sleep(1.5)
        return check(handler)

    store.script = dawdle
    loaded = load(model.url)
    assert loaded["tensors"] == model.digests and loaded["stats"]["retries"] == 0


def test_a_failure_of_the_cdn_costs_no_resolve_and_a_refusal_names_the_cdn(hub, store, model, tmp_path):
    count, check = itertools.count(), store.script

    def fail_now_and_then(handler):
        return (
            handler.refuse(500, "InternalError") if handler.asked.is_bulk and next(count) % 3 == 0 else check(handler)
        )

    store.script = fail_now_and_then
    assert load(model.url)["tensors"] == model.digests and len(hub.resolves) == 4
    store.script = lambda handler: handler.asked.is_bulk and handler.refuse(403, "AccessDenied")
    message = fails("access_denied", "load", model.url, MEGA_CACHE_DIR=tmp_path / "another")
    assert store.url in message and "firewall" in message and "ticket" not in message


@pytest.mark.sampled
@pytest.mark.parametrize("variable", ["HF_HUB_OFFLINE", "TRANSFORMERS_OFFLINE"])
def test_the_hubs_offline_mode_holds_for_the_hub_alone(hub, store, model, monkeypatch, variable):
    link = f"{hub.front.url}/org/name/resolve/main/{model.shard(1).name}"
    monkeypatch.setenv(variable, "yes")
    for command in (["load", model.url], ["prefetch", model.url], ["load", link], ["verify", model.url]):
        message = fails("offline", *command)
        assert variable in message and "MEGA_OFFLINE" not in message
    assert not hub.front.log
    load(model.url, "--include", "layers.1.*", HF_HUB_OFFLINE=0)
    hub.front.reset()
    assert load(model.url, "--include", "layers.1.*")["stale"]
    assert variable in fails("offline", "load", model.url) and not hub.front.log
    prefetch(model.url, HF_HUB_OFFLINE=0)
    hub.front.reset()
    store.script = None
    loaded = load(model.url)
    assert loaded["tensors"] == model.digests and "warning" not in loaded["stderr"]
    mega("prefetch", model.url, "--pin")
    assert not hub.front.log and listed()[0]["pinned"]
    assert not load("s3://models/llama/")["stale"] and not load(f"{store.url}/models/llama/")["stale"]


@pytest.mark.parametrize("variable", ["HF_HOME", "HF_TOKEN_PATH", "XDG_CACHE_HOME"])
@pytest.mark.parametrize("start", ["~", "${HOME}"])
def test_the_path_of_the_saved_login_is_expanded(hub, tmp_path, variable, start):
    (tmp_path / "home/a/huggingface").mkdir(parents=True)
    (tmp_path / "home/a/huggingface/token").write_text("hf_saved")
    rest = {"HF_HOME": "/huggingface", "HF_TOKEN_PATH": "/huggingface/token", "XDG_CACHE_HOME": ""}[variable]
    fails("not_found", "load", "hf://org/other", PART="a", **{variable: f"{start}/$PART{rest}"})
    assert hub.front.log[-1].headers["authorization"] == "Bearer hf_saved"


def test_no_token_is_sent_if_the_hubs_variable_forbids_it(hub):
    message = fails("not_found", "load", "hf://org/other", HF_TOKEN="hf_madeup", HF_HUB_DISABLE_IMPLICIT_TOKEN="ON")
    assert "HF_HUB_DISABLE_IMPLICIT_TOKEN" in message and "authorization" not in hub.front.log[-1].headers


def test_an_expired_login_does_not_keep_a_public_model_from_loading(hub, model, tmp_path):
    (tmp_path / "home/.cache/huggingface").mkdir(parents=True)
    (tmp_path / "home/.cache/huggingface/token").write_text("hf_old")
    hub.expired.add("hf_old")
    loaded = load(model.url)
    assert loaded["tensors"] == model.digests and len(hub.refused) == 1
    assert loaded["stderr"].count("hf auth login") == 1 and "hf_old" not in loaded["stderr"]
    assert "renew HF_TOKEN" in fails("access_denied", "load", model.url, HF_TOKEN="hf_old")
    hub.front.script = lambda handler: handler.refuse(401, "RepoNotFound")
    assert "hf auth login" in fails("access_denied", "load", "hf://org/private")


def test_the_saved_login_is_used_unless_anonymous(hub, model, tmp_path):
    (tmp_path / "home/.cache/huggingface").mkdir(parents=True)
    (tmp_path / "home/.cache/huggingface/token").write_text("hf_saved\r\n")
    load(model.url)
    assert hub.front.log[-1].headers["authorization"] == "Bearer hf_saved"
    load(model.url, "--anonymous")
    assert "authorization" not in hub.front.log[-1].headers


def test_an_expired_redirect_is_resolved_again_at_the_same_commit(hub, store, model):
    count, check = itertools.count(), store.script

    def expire(handler):
        hub.ticket += handler.asked.is_bulk and next(count) == 4
        return check(handler)

    store.script = expire
    assert load(model.url, MEGA_CONCURRENCY=2)["tensors"] == model.digests
    assert len(hub.resolves) <= 4 + 3
    assert hub.ticket == 1 and sum("/revision/" in request.path for request in hub.front.log) == 1


def test_a_new_commit_moves_only_its_new_files(hub, store, model):
    pinned = f"{model.url}@{hub.commit}"
    prefetch(pinned)
    (model.folder / "config.json").write_text("[1]")
    hub.publish()
    store.reset()
    assert contents(prefetch(model.url)) == contents(model.folder)
    assert store.moved == 3
    replaced = write_model(model.folder, seed=1)
    hub.publish()
    assert load(model.url)["tensors"] == replaced
    assert load(pinned, MEGA_OFFLINE=1)["tensors"] == model.digests


@pytest.mark.parametrize("writable", [True, False])
def test_one_damaged_transfer_is_repeated(hub, store, model, cache, writable):
    if not writable:
        cache.write_text("a file is in the way")
    flip_byte(model.shard(2), BLOCK + 1)
    check = store.script

    def mend_for_the_second_try(handler):
        if sum("/revision/" in request.path for request in hub.front.log) == 2 and next(once, False):
            flip_byte(model.shard(2), BLOCK + 1)
        return check(handler)

    once, store.script = iter([True]), mend_for_the_second_try
    loaded = load(model.url)
    assert loaded["tensors"] == model.digests and loaded["verified"]


@pytest.mark.parametrize("command", ["load", "prefetch"])
def test_a_file_that_fails_the_hubs_hash_is_refused_and_not_kept(hub, store, model, cache, command):
    flip_byte(model.shard(2), BLOCK + 1)
    message = fails("corrupt", command, model.url)
    assert model.shard(2).name in message and "hash" in message
    assert store.moved < 2.03 * model.size
    assert model.shard(2).read_bytes() not in [path.read_bytes() for path in cached_files(cache)]


def test_small_files_are_checked_too(hub, model):
    flip_byte(model.folder / "config.json", 3)
    assert "config.json" in fails("corrupt", "prefetch", model.url)


def test_a_stream_yields_nothing_of_a_damaged_shard(hub, model, monkeypatch):
    monkeypatch.setenv("MEGA_MEMORY_BUDGET", "8MiB")
    flip_byte(model.shard(2), 1000)
    names = []
    with pytest.raises(CorruptError):
        names.extend(name for name, _ in iter_tensors(model.url, framework="numpy"))
    assert names == [f"layers.1.w{n}" for n in range(4)]


def test_part_of_a_file_is_verified_only_once_the_whole_has_been(hub, model):
    assert not load(model.url, "--include", "layers.1.w0")["verified"]
    assert load(model.url, "--include", "layers.1.w[23]")["verified"]
    assert load(model.url, "--include", "layers.1.w0")["verified"]


def test_a_refused_repository_says_what_to_do(hub):
    assert "repository" in fails("not_found", "load", "hf://org/other")
    hub.front.script = lambda handler: handler.refuse(401, "GatedRepo")
    assert "HF_TOKEN" in fails("access_denied", "load", "hf://org/name")


@pytest.mark.parametrize("budget", ["8MiB", "512MiB"])
def test_a_loop_over_the_keys_does_not_end_quietly_after_wrong_bytes(hub, model, monkeypatch, budget):
    monkeypatch.setenv("MEGA_MEMORY_BUDGET", budget)
    flip_byte(model.shard(3), 1000)
    with mega_open(model.url, "numpy") as opened:
        with pytest.raises(CorruptError):
            list(map(opened.get_tensor, opened.keys()))
        with pytest.raises(CorruptError):
            opened.get_tensor("layers.3.w0")
