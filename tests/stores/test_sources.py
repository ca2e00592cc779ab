"""What holds for every kind of source."""

import collections
import dataclasses
import itertools
import json
from pathlib import Path

import pytest
from servers.clouds import ALL, REMOTE, WRONG, each
from servers.stores import Store, unused_port
from servers.wire import INDEX, MANIFEST, once
from support.command import fails, load, mega, prefetch, run
from support.models import (
    BLOCK,
    cached_files,
    contents,
    flip_byte,
    read_digests,
    shard_name,
    size_of,
    tree,
    write_model,
)

# The hub and registries are left out: a file of a commit or of an image cannot change.
MUTABLE = ("s3", "http", "gs", "az", "webhdfs")
IMPATIENT = {"MEGA_RETRY_TIMEOUT": 0.1}
LARGE = shard_name(1, 1)
ODD = "a b+c%20#ü&=[1]~模?"
PAGE = "<!DOCTYPE html><html><title>Sign in</title></html>"


@dataclasses.dataclass
class Model:
    folder: Path
    digests: dict

    @property
    def size(self):
        return size_of(self.folder)


@pytest.fixture(scope="module")
def make(tmp_path_factory):
    def make(shards, tensors, size, seed):
        folder = tmp_path_factory.mktemp("model")
        return Model(folder, write_model(folder, shards, tensors, size, seed))

    return make


@pytest.fixture(scope="module")
def small(make):
    """Two shards of one block, each too long to come with its header."""
    return make(2, 1, 200_000, 0)


@pytest.fixture(scope="module")
def other(make):
    """Another version of `small`, with the same sizes."""
    return make(2, 1, 200_000, 1)


@pytest.fixture(scope="module")
def large(make):
    """One shard of three blocks."""
    return make(1, 3, 2_900_000, 0)


@pytest.fixture(scope="module")
def successors(make):
    """Versions of a shard of two blocks."""
    return {"old": make(1, 1, 4_400_000, 0), "same size": make(1, 1, 4_400_000, 1), "smaller": make(1, 1, 200_000, 2)}


def is_bulk(call):
    return call.is_bulk


@each(*ALL)
def test_a_model_moves_once_and_is_then_warm_and_there_offline(cloud, large):
    source = cloud.upload(large.folder)
    cold = load(source)
    assert cold["tensors"] == large.digests and not cold["stderr"]
    assert cold["verified"] == (cloud.kind not in ("path", "http", "webhdfs"))
    assert large.size <= cold["stats"]["bytes_fetched"] <= 1.03 * large.size
    assert cloud.kind == "path" or large.size <= cloud.moved <= 1.03 * large.size
    assert {call.headers["accept-encoding"] for call in cloud.log if call.range} <= {"identity"}
    cloud.reset()
    warm = load(source)
    assert warm["tensors"] == large.digests and warm["stats"]["bytes_fetched"] == 0
    # Without a listing, each file is looked at.
    assert cloud.moved <= (1000 if cloud.kind == "http" else 0)
    cloud.reset()
    assert load(source, MEGA_OFFLINE=1)["tensors"] == large.digests and not cloud.log


@each(*ALL)
def test_prefetch_brings_companions_and_empty_files_and_nothing_else(cloud, small):
    source = cloud.upload(small.folder)
    cloud.put("llama/merges.txt", b"")
    for stranger in ("llama/pytorch_model.bin", "llama/original/model.safetensors", "llama-v2/config.json"):
        cloud.put(stranger, b"never read")
    assert source.rpartition("@")[2].rstrip("/") in fails("offline", "prefetch", source, MEGA_OFFLINE=1)
    folder = prefetch(source)
    assert contents(folder) == contents(small.folder) | {"merges.txt": b""}
    assert {name for name, _ in cloud.sent} <= contents(folder).keys()
    assert prefetch(source.rstrip("/")) == prefetch(source, MEGA_OFFLINE=1) == folder


@each(*ALL)
def test_an_index_or_one_file_can_be_named(cloud, small):
    source, shard = cloud.upload(small.folder), shard_name(2, 2)
    assert load(source + shard)["tensors"] == read_digests(small.folder / shard)
    assert {name for name, _ in cloud.sent} <= {shard}
    loaded = load(source + INDEX)
    assert loaded["tensors"] == small.digests and loaded["stats"]["bytes_fetched"] < 0.7 * small.size
    assert load(source)["stats"]["bytes_fetched"] == 0


@each(*ALL)
def test_odd_names_are_taken_as_they_are(cloud, small):
    shard = small.folder / shard_name(1, 2)
    cloud.put(f"{ODD}/{ODD}.safetensors", shard.read_bytes())
    cloud.put(f"{ODD}/{INDEX}", json.dumps({"weight_map": {"layers.1.w0": f"{ODD}.safetensors"}}).encode())
    assert load(cloud.url(f"{ODD}/{ODD}.safetensors"))["tensors"] == read_digests(shard)
    assert (prefetch(cloud.url(ODD)) / f"{ODD}.safetensors").read_bytes() == shard.read_bytes()


@each("s3", "hub", "gs", "az")
def test_a_listing_is_read_to_its_last_page_and_no_further_than_its_folder(cloud, small):
    for stranger in ("llam", "llama-v2", "llama.old", "llama0", "llama/a", "llama/model"):
        cloud.put(f"{stranger}/model.safetensors", b"never read")
    cloud.page_size, source = 2, cloud.upload(small.folder)
    assert load(source.rstrip("/"))["tensors"] == small.digests
    below = {f"{name}/model.safetensors": b"never read" for name in ("a", "model")}
    assert tree(prefetch(source)) == tree(small.folder) | below
    assert len({str(call.query) for call in cloud.seen("list")}) >= 2


@each("gs", "az")
def test_the_placeholders_of_folders_are_not_files(cloud, small):
    """Consoles write `llama/`, and an account with a hierarchical namespace shows `llama`."""
    source = cloud.upload(small.folder)
    for placeholder in ("llama/", "llama", "llama/original/"):
        cloud.put(placeholder, b"")
    assert load(source.rstrip("/"))["tensors"] == small.digests
    assert contents(prefetch(source)) == contents(small.folder)


@each("gs", "az")
def test_a_model_may_lie_at_the_top_of_its_bucket(cloud, small):
    for name, data in contents(small.folder).items():
        cloud.put(name, data)
    assert load(cloud.url(""))["tensors"] == load(cloud.url("").rstrip("/"))["tensors"] == small.digests


@each(*ALL)
def test_a_replaced_shard_is_noticed_and_alone_is_fetched(cloud, small, other):
    source, shard = cloud.upload(small.folder), other.folder / shard_name(2, 2)
    load(source)
    cloud.put(f"llama/{shard.name}", shard.read_bytes())
    loaded = load(source, MEGA_SETTLE_TIME=0)
    assert loaded["tensors"] == small.digests | read_digests(shard) != small.digests
    assert loaded["stats"]["bytes_fetched"] < 0.7 * small.size


@each("path", "oci", *MUTABLE)
def test_a_manifest_is_used_and_finds_a_changed_byte(cloud, tmp_path):
    folder, digests = tmp_path / "model", write_model(tmp_path / "model", 2, 1, 200_000)
    mega("manifest", folder)
    source, shard = cloud.upload(folder), folder / shard_name(2, 2)
    assert load(source)["tensors"] == digests and mega("verify", source)["verified"]
    flip_byte(shard, 150_000)
    cloud.put(f"llama/{shard.name}", shard.read_bytes())
    assert shard.name in fails("corrupt", "load", source, MEGA_CACHE_DIR="cold", **IMPATIENT)
    damaged = json.loads(run("verify", source, "--json").stdout)["damaged"]
    assert [(Path(it["file"]).name, it["tensors"]) for it in damaged] == [(shard.name, ["layers.2.w0"])]


@each(*REMOTE)
def test_a_cached_model_outlasts_an_outage_but_not_a_refusal(cloud, small):
    source = cloud.upload(small.folder)
    load(source)
    for outage in (lambda call: call.drop(), lambda call: call.refuse(503, "ServerBusy")):
        cloud.script = outage
        loaded = load(source, **IMPATIENT)
        assert loaded["tensors"] == small.digests and "for a newer version" in loaded["stderr"]
    cloud.script = lambda call: call.refuse(403, "AccessDenied")
    assert "403" in fails("access_denied", "load", source)
    cloud.script = lambda call: call.refuse(404, "NoSuchBucket")
    fails("not_found", "load", source)


@each(*REMOTE)
def test_each_way_to_miss_a_model_has_its_own_error(cloud, small, cache):
    def failure(kind, source, *words):
        message = fails(kind, "load", source, **IMPATIENT)
        assert all(word in message for word in (cloud.endpoint.removeprefix("http://"), *words)), message
        assert cloud.secret not in message
        return message

    source = cloud.upload(small.folder)
    failure("not_found", source + "absent.safetensors", "absent.safetensors")
    failure("not_found", cloud.url("lama/"), "lama")
    if cloud.kind in ("s3", "gs", "az"):
        message = failure("not_found", f"{cloud.kind}://absent/llama/", "404", "absent")
        assert "bucket" in message or "container" in message
    cloud.configure(secret=WRONG)
    # The status, and where the credentials came from.
    words = {
        "s3": ("403", "environment"),
        "http": ("401", "URL"),
        "hub": ("401", "HF_TOKEN"),
        "gs": ("401", "GOOGLE_BEARER_TOKEN"),
        "az": ("403", "account's key"),
        "webhdfs": ("403", "WEBHDFS_TOKEN"),
        "oci": ("401", ".docker/config.json"),
    }
    failure("access_denied", cloud.url("llama/"), *words[cloud.kind])
    cloud.configure(endpoint=f"http://127.0.0.1:{unused_port()}")
    failure("unreachable", cloud.url("llama/"), "cannot connect", "refused")
    assert not cached_files(cache)


@each(*REMOTE)
def test_secrets_reach_neither_output_nor_cache(cloud, small, cache):
    source = cloud.upload(small.folder)
    cloud.script = once(is_bulk, lambda call: call.cut(1000))
    runs = [run("prefetch", source, "--json", "--verbose"), run("cache", "ls", "--json"), run("doctor", "--json")]
    cloud.script = lambda call: call.refuse(403, f"Bad {call.target} {call.headers} {cloud.secret}")
    runs.append(run("load", source, "--json", "--verbose"))
    assert [done.returncode for done in runs] == [0, 0, 0, 1] and "retrying" in runs[0].stderr
    assert cloud.secret not in "".join(done.stdout + done.stderr for done in runs)
    kept = [bytes(path) + path.read_bytes() for path in cache.rglob("*") if path.is_file()]
    assert not any(cloud.secret.encode() in data for data in kept)


@each(*REMOTE)
def test_a_private_certificate_authority_can_be_named(cloud, small, tmp_path):
    cloud.secure(tmp_path / "ca.pem")
    source = cloud.upload(small.folder)
    message = fails("unreachable", "load", source)
    assert "gave up" not in message
    for setting in ("SSL_CERT_FILE", "AWS_CA_BUNDLE"):
        assert setting in message
        assert load(source, **{setting: "ca.pem"}, MEGA_CACHE_DIR=setting)["tensors"] == small.digests


@pytest.mark.alone
@each(*REMOTE)
def test_a_body_that_is_cut_or_falls_silent_resumes_where_it_stopped(cloud, small):
    source, turns = cloud.upload(small.folder), itertools.count()
    cloud.script = lambda call: call.is_bulk and call.range.start == 0 and call.cut(100_001, stalls=next(turns) == 0)
    loaded = load(source, MEGA_STALL_TIMEOUT=0.3)
    assert loaded["tensors"] == small.digests and loaded["stats"]["retries"] >= 2
    assert {call.name for call in cloud.log if call.range.start == 100_001} == {shard_name(1, 2), shard_name(2, 2)}


@pytest.mark.alone
@each(*REMOTE)
def test_endless_silence_ends_in_an_error_that_names_the_object(cloud, small):
    source, shard = cloud.upload(small.folder), shard_name(2, 2)
    mega("inspect", source)
    cloud.script = lambda call: call.name == shard and call.is_bulk and call.cut(0, stalls=True)
    message = fails("unreachable", "load", source, "--include", "layers.2.*", MEGA_STALL_TIMEOUT=0.3, **IMPATIENT)
    assert shard in message and "without progress" in message
    cloud.script = None
    assert load(source)["tensors"] == small.digests


@each(*REMOTE)
def test_throttling_is_waited_out_and_never_taken_for_absence(cloud, small):
    source, tries = cloud.upload(small.folder), collections.Counter()
    for name in (INDEX, shard_name(2, 2)):
        cloud.script = lambda call, name=name: call.name == name and call.refuse(503, "SlowDown")
        assert name in fails("throttled", "load", source, **IMPATIENT)

    def refuse_each_at_first(call):
        tries[key := (call.target, call.range)] += 1
        if tries[key] == 1:
            call.refuse(429 if len(tries) % 2 else 503, "SlowDown")

    cloud.script = refuse_each_at_first
    loaded = load(source, MEGA_CACHE_DIR="cold")
    assert loaded["tensors"] == small.digests and loaded["stats"]["retries"] > 2


@each(*REMOTE)
def test_a_login_page_is_never_taken_for_data(cloud, small, cache):
    source = cloud.upload(small.folder)
    for when in (lambda call: True, is_bulk):
        cloud.script = lambda call, when=when: when(call) and call.answer(200, PAGE, "text/html")
        assert "sent an HTML page" in fails("invalid_format", "load", source, **IMPATIENT)
    # Room is reserved before a fetch, so a file may take blocks and hold nothing.
    assert not any(path.read_bytes().strip(b"\0") for path in cached_files(cache, larger_than=10_000))
    cloud.script = None
    assert load(source)["tensors"] == small.digests


def send_whole(call, data):
    call.forward()
    call.status, call.reply = 200, data
    call.reply_headers.pop("content-range", None)


@each("s3", "http", "hub", "gs", "az", "oci")
def test_a_server_that_ignores_ranges_sends_a_file_in_one_stream(cloud, successors):
    model = successors["old"]
    data = (model.folder / LARGE).read_bytes()
    cloud.put(LARGE, data)
    cloud.script = lambda call: call.name == LARGE and call.range and send_whole(call, data)
    assert load(cloud.url(LARGE))["tensors"] == model.digests
    assert sum(call.is_bulk for call in cloud.log) == 1


@each(*REMOTE)
def test_a_whole_body_in_answer_to_a_retry_is_not_taken_for_the_range(cloud, small):
    shard = small.folder / shard_name(1, 2)
    cloud.put(shard.name, shard.read_bytes())
    whole = once(lambda call: call.range.start == 1001, lambda call: send_whole(call, shard.read_bytes()))
    cloud.script = lambda call: call.cut(1001) if call.is_bulk and call.range.start == 0 else whole(call)
    assert load(cloud.url(shard.name))["tensors"] == read_digests(shard)


@pytest.mark.parametrize("successor", ["same size", "smaller"])
@each(*MUTABLE)
def test_a_model_replaced_in_mid_load_comes_out_all_new(cloud, successors, successor):
    old, new = successors["old"], successors[successor]
    source = cloud.upload(old.folder)
    cloud.script = once(lambda call: call.range.start == BLOCK, lambda _: cloud.upload(new.folder))
    assert load(source, MEGA_CONCURRENCY=1)["tensors"] == new.digests
    assert load(source, MEGA_OFFLINE=1)["tensors"] == new.digests


@each(*MUTABLE)
def test_bytes_of_a_version_that_came_and_went_are_not_kept(cloud, small, other):
    """The second look finds nothing amiss in sizes, so only the pin of each read can tell."""
    name = shard_name(1, 2)
    cloud.put(name, (small.folder / name).read_bytes())

    def swap(call):
        cloud.put(name, (other.folder / name).read_bytes())
        call.forward()
        cloud.put(name, (small.folder / name).read_bytes())

    cloud.script = once(is_bulk, swap)
    assert load(cloud.url(name))["tensors"] == read_digests(small.folder / name)


@each(*MUTABLE)
def test_a_shard_deleted_in_mid_load_is_named(cloud, small):
    source, shard = cloud.upload(small.folder), shard_name(2, 2)
    cloud.script = once(lambda call: call.is_bulk and call.name == shard, lambda _: cloud.delete(f"llama/{shard}"))
    assert shard in fails("not_found", "load", source)


@each(*REMOTE)
def test_a_redirect_takes_no_credentials_along_and_a_loop_ends(cloud, small, tmp_path):
    source, replies, tickets = cloud.upload(small.folder), {}, itertools.count()

    def redirect(call):
        """To an address that has the reply, and that expires with one use."""
        call.forward()
        replies[path := f"/signed?ticket={next(tickets)}"] = call.status, call.reply, call.reply_headers
        call.redirect(elsewhere.url + path)

    def serve(handler):
        status, body, headers = replies.pop(handler.path, (403, b"", {}))
        kept = {name: value for name, value in headers.items() if name not in ("content-length", "content-type")}
        return not handler.reply(status, body, "application/octet-stream", kept)

    with Store(tmp_path / "nothing") as elsewhere:
        cloud.script, elsewhere.script = lambda call: call.range and redirect(call), serve
        assert load(source)["tensors"] == small.digests
    assert elsewhere.log and cloud.secret not in str(elsewhere.log)
    assert not any({"authorization", "referer"} & request.headers.keys() for request in elsewhere.log)
    cloud.script = lambda call: call.redirect(call.target)
    assert "redirects" in fails("unreachable", "load", source, MEGA_CACHE_DIR="cold", **IMPATIENT)


@each("s3", "gs", "az")
def test_a_folder_that_may_not_be_listed_is_read_by_the_usual_names(cloud, small):
    source = cloud.upload(small.folder)
    code = {"s3": "AccessDenied", "gs": "forbidden", "az": "AuthorizationPermissionMismatch"}[cloud.kind]
    cloud.script = lambda call: call.action == "list" and call.refuse(403, code)
    assert load(source)["tensors"] == small.digests
    assert MANIFEST in {call.name for call in cloud.log}
    cloud.reset()
    assert load(source)["stats"]["bytes_fetched"] == 0


@each("http", "hub", "webhdfs")
def test_a_source_that_is_read_only_is_no_destination(cloud, small):
    fails("unsupported", "push", small.folder, cloud.url("llama/"))
    assert not cloud.log
