"""The ways in which a model is kept in a registry, and the images that are refused."""

import gzip
import json
import tarfile
from pathlib import Path

import pytest
import zstandard
from registries.clients import CONTAINER, GZIP_LAYER, MODEL_PACK, below, entry, oras_push, tar, tool
from servers.registry import IMAGE, TITLE, digest_of
from servers.wire import INDEX, Flip, once
from support.command import checked_by, fails, listed, load, mega, prefetch
from support.llamas import write_gguf_llama
from support.models import BLOCK, cached_files, flip_byte, flip_inside, shard_name, size_of, tree, write_model

FOLDER, SHARD = Path("model"), shard_name(1, 2)
FILE_PATH = "org.cncf.model.filepath"
WEIGHTS_TAR = "application/vnd.cncf.model.weight.v1.tar"
IMPATIENT = {"MEGA_RETRY_TIMEOUT": 0.1}


@pytest.fixture
def digests():
    """Of a model in FOLDER, with two shards of two blocks."""
    return write_model(FOLDER, 2, 2, 2_300_000)


def check_cold_and_warm(repository, source, digests, files):
    """A prefetch moves each byte once, and later runs ask only for the manifest and the ends of archives."""
    assert tree(prefetch(source)) == files
    assert repository.traffic()[1] < 1.03 * sum(map(len, files.values()))
    warm = load(source)
    assert warm["tensors"] == digests and warm["verified"] and not warm["stderr"]
    assert repository.traffic()[1] < 60_000
    assert load(source, MEGA_OFFLINE=1)["tensors"] == digests and not repository.log
    cold = load(source, MEGA_CACHE_DIR="cold")
    assert cold["tensors"] == digests and checked_by(cold) == {"store"} and not cold["stderr"]
    assert repository.traffic()[1] < 1.03 * sum(map(len, files.values()))
    assert mega("verify", source)["verified"]


def test_files_from_oras_are_read_by_ranges(repository, digests):
    (FOLDER / "sub folder").mkdir()
    (FOLDER / "sub folder/ünï.json").write_text("{}")
    (FOLDER / "merges.txt").write_text("")
    oras_push(repository.direct, FOLDER)
    load(repository.source, "--include", "layers.2.w1", MEGA_CACHE_DIR="part")
    assert repository.traffic()[1] < 0.51 * size_of(FOLDER)
    check_cold_and_warm(repository, repository.source, digests, tree(FOLDER))
    digest = tool("oras", "resolve", "--plain-http", repository.direct)
    assert load(repository.at(f"@{digest}"))["version"] == listed()[0]["version"] == digest[7:19]


def test_a_folder_from_oras_is_unpacked(repository, digests):
    oras_push(repository.direct, ".", "model")
    check_cold_and_warm(repository, f"{repository.source}/model", digests, tree(FOLDER))


def test_a_modelcar_is_read_in_one_pass(repository, digests):
    system = {"bin/sh": b"#!", entry("bin/ash", tarfile.SYMTYPE, linkname="/bin/sh"): None, "models/old.json": b"{}"}
    update = below("models/", tree(FOLDER)) | {"models/.wh.old.json": b""}
    Path("system.tar").write_bytes(tar(system | {"models/config.json": b"replaced"}))
    Path("model.tar").write_bytes(tar(update))
    tool("crane", "append", "--insecure", "-f", "system.tar", "-f", "model.tar", "-t", repository.direct)
    check_cold_and_warm(repository, repository.source, digests, tree(FOLDER))


def test_a_modelcar_may_have_titles_and_ramalama_s_link(repository, digests):
    def layer_of(name, data):
        files = {f"models/{name}": data, entry("models/model.file", tarfile.SYMTYPE, linkname=SHARD): None}
        notes = {TITLE: name, "olot.layer.content.inlayerpath": f"/models/{name}"}
        return repository.blob(tar(files), "application/vnd.oci.image.layer.v1.tar", notes)

    repository.publish([layer_of(*file) for file in tree(FOLDER).items()], CONTAINER)
    assert tree(prefetch(repository.source)) == tree(FOLDER)


def test_an_index_leads_to_the_same_image_on_every_processor(repository, digests):
    def image(files, tag, **platform):
        layers = [repository.blob(tar(below("models/", files), "gz"), GZIP_LAYER)]
        return {"mediaType": IMAGE, "digest": repository.publish(layers, CONTAINER, tag=tag), "size": 1} | platform

    def index(*images):
        kind = "application/vnd.oci.image.index.v1+json"
        body = json.dumps({"schemaVersion": 2, "mediaType": kind, "manifests": images}).encode()
        repository.server.call("PUT", f"{repository.name}/manifests/v1", body, content_type=kind)

    right = image(tree(FOLDER), "amd64", platform={"os": "linux", "architecture": "amd64"})
    other = image({"config.json": b"{}"}, "other")
    index(other | {"platform": {"os": "linux", "architecture": "arm64"}}, right)
    assert load(repository.source)["tensors"] == digests
    index(other, other)
    assert other["digest"] in fails("invalid_format", "load", repository.source)


PACKERS = {
    "raw": lambda name, data: data,
    "tar": lambda name, data: tar({name: data}),
    "tar+gzip": lambda name, data: tar({name: data}, "gz"),
    "tar+zstd": lambda name, data: zstandard.compress(tar({name: data})),
}


def publish_model_pack(repository, form):
    kind = f"application/vnd.cncf.model.weight.v1.{form}"
    files = tree(FOLDER).items()
    layers = {name: repository.blob(PACKERS[form](name, data), kind, {FILE_PATH: name}) for name, data in files}
    repository.publish(list(layers.values()), MODEL_PACK)
    return layers


@pytest.mark.parametrize("form", PACKERS)
def test_a_model_pack_is_read_in_each_form(repository, digests, form):
    mega("manifest", FOLDER) if form == "tar+gzip" else None
    publish_model_pack(repository, form)
    files = {name: data for name, data in tree(FOLDER).items() if not name.startswith("mega.")}
    check_cold_and_warm(repository, repository.source, digests, files)


def test_a_part_of_an_uncompressed_tar_is_fetched_by_itself(repository, digests):
    publish_model_pack(repository, "tar")
    loaded = load(repository.source, "--include", "layers.2.w0")
    assert loaded["tensors"] == {"layers.2.w0": digests["layers.2.w0"]}
    assert repository.traffic()[1] < BLOCK + 200_000


@pytest.mark.parametrize("form", PACKERS)
def test_a_layer_that_does_not_match_its_digest_is_refused_until_it_is_mended(repository, form):
    # The registry shares blobs among repositories, so these bytes are this test's own.
    digests = write_model(FOLDER, 2, 2, 2_300_000, seed=100 + list(PACKERS).index(form))
    blob = repository.server.blob_path(publish_model_pack(repository, form)[SHARD]["digest"])
    flip_byte(blob, 3_000_000)
    for command in ("load", "prefetch"):
        message = fails("corrupt", command, repository.source, **IMPATIENT)
        assert SHARD in message or blob.parent.name[:12] in message
    flip_byte(blob, 3_000_000)
    assert load(repository.source)["tensors"] == digests


def test_a_layer_that_is_damaged_on_the_way_is_unpacked_again(repository, digests):
    repository.publish([repository.blob(tar(tree(FOLDER)), WEIGHTS_TAR)], MODEL_PACK)
    repository.script = flip = Flip((FOLDER / shard_name(2, 2)).read_bytes()[10_000:10_100])
    assert load(repository.source)["tensors"] == digests and flip.count == 1


@pytest.mark.sampled
@pytest.mark.parametrize("form", ["tar", "tar+gzip", "tar+zstd"])
def test_a_file_of_an_archive_is_fetched_again_if_the_cache_loses_it_or_has_no_room(repository, digests, form, cache):
    whole = tar(tree(FOLDER))
    layer = {"tar": whole, "tar+gzip": gzip.compress(whole, 1), "tar+zstd": zstandard.compress(whole)}[form]
    repository.publish([repository.blob(layer, f"application/vnd.cncf.model.weight.v1.{form}")], MODEL_PACK)
    folder = prefetch(repository.source)
    flip_inside(folder / shard_name(2, 2), (FOLDER / shard_name(2, 2)).read_bytes()[-1000:])
    assert load(repository.source)["tensors"] == digests
    assert load(repository.source, MEGA_CACHE_DIR="none", MEGA_CACHE_LIMIT=0)["tensors"] == digests
    # The list of its files goes with the model, so that the next load is one pass again.
    mega("cache", "rm", repository.source)
    assert not cached_files(cache)
    repository.traffic()
    assert load(repository.source)["tensors"] == digests and repository.traffic()[1] < 1.03 * len(layer)


def test_an_archive_is_read_once_from_a_server_that_ignores_ranges(repository, digests):
    layer = tar(tree(FOLDER), "gz")
    repository.publish([repository.blob(layer, f"{WEIGHTS_TAR}+gzip")], MODEL_PACK)
    repository.script = lambda exchange: exchange.headers.pop("range", None)
    assert load(repository.source)["tensors"] == digests and len(repository.requests("GET", "/blobs/")) == 2


def test_docker_s_layers_are_named_by_their_types_and_their_order(repository, digests):
    files = tree(FOLDER) | {"LICENSE": b"Made up."}
    layers = [repository.blob(files[shard_name(n, 2)], "application/vnd.docker.ai.safetensors") for n in (1, 2)]
    configs = tar({name: files[name] for name in ("config.json", INDEX)})
    layers.append(repository.blob(configs, "application/vnd.docker.ai.vllm.config.tar"))
    layers.append(repository.blob(files["LICENSE"], "application/vnd.docker.ai.license"))
    repository.publish(layers, "application/vnd.docker.ai.model.config.v0.1+json")
    check_cold_and_warm(repository, repository.source, digests, files)


@pytest.mark.parametrize("maker", ["ollama", "docker"])
def test_a_gguf_file_without_a_name_is_the_model(repository, maker):
    write_gguf_llama(FOLDER / "model.gguf")
    kinds = {
        "ollama": {"model.gguf": "ollama.image.model", "template.txt": "ollama.image.template"},
        "docker": {"model.gguf": "docker.ai.gguf.v3", "chat_template.jinja": "docker.ai.chat.template.jinja"},
    }[maker]
    files = dict.fromkeys(kinds, b"{{ prompt }}") | tree(FOLDER)
    layers = [repository.blob(files[name], f"application/vnd.{kind}") for name, kind in kinds.items()]
    layers.append(repository.blob(b"Of another kind.", "application/vnd.example.other"))
    # Ollama labels its config as a container's.
    repository.publish(layers, "application/vnd.docker.container.image.v1+json")
    loaded = load(repository.source)
    assert loaded["tensors"] == load(FOLDER)["tensors"] and "vnd.example.other" in loaded["stderr"]
    assert tree(prefetch(repository.source)) == files


def test_a_tag_that_moves_in_mid_load_gives_one_version(repository, digests):
    old = repository.publish_files(FOLDER)
    newer = write_model(Path("newer"), 2, 2, 2_300_000, seed=1)
    repository.script = once(lambda it: "/blobs/" in it.path, lambda _: repository.publish_files(Path("newer")))
    first = load(repository.source, MEGA_CONCURRENCY=1)
    assert (first["tensors"], first["version"]) == (digests, old[7:19])
    assert load(repository.source)["tensors"] == newer
    repository.traffic()
    assert load(repository.source, "--revision", first["version"])["tensors"] == digests and not repository.log
    assert load(repository.at(f":v1@{old}"), MEGA_CACHE_DIR="cold")["tensors"] == digests


def test_a_watch_follows_a_tag_and_gets_its_manifest_only_when_it_moves(repository, digests, watch):
    repository.publish_files(FOLDER)
    watching = watch(repository.source, "--interval", "0.05")
    assert tree(watching.folders(1)[0]) == tree(FOLDER)
    watching.wait(lambda: len(repository.requests("HEAD", "/manifests/")) >= 3)
    write_model(FOLDER, 2, 2, 2_300_000, seed=1)
    repository.publish_files(FOLDER)
    assert tree(watching.folders(2)[1]) == tree(FOLDER)
    assert len(repository.requests("GET", "/manifests/")) == 2


def test_python_reads_a_repository_without_a_tag(repository, digests):
    import mega_loader
    from mega_loader.fsspec import MegaFileSystem

    oras_push(repository.direct.replace(":v1", ":latest"), FOLDER)
    assert mega_loader.load_state_dict(repository.at(""), framework="numpy").keys() == digests.keys()
    with mega_loader.open_file(repository.at(":latest/config.json")) as file:
        assert file.read() == (FOLDER / "config.json").read_bytes()
    MegaFileSystem().get(repository.at(""), "copy", recursive=True)
    assert tree("copy") == tree(FOLDER)


def layer(name, data=b"{}"):
    return {"mediaType": "application/json", "digest": digest_of(data), "size": len(data), "annotations": {TITLE: name}}


def image(*layers):
    return json.dumps({"schemaVersion": 2, "layers": layers}).encode()


BAD_MANIFESTS = {
    "cannot be read": b'{"schemaVersion": 2, "layers": [',
    "recursion": b'{"schemaVersion": 2, "layers": [{"platform": ' + b"[" * 100_000,
    "schema version 1": b'{"schemaVersion": 1, "fsLayers": []}',
    "either layers or manifests": b'{"schemaVersion": 2}',
    "limit of 4 MiB": image() + b" " * (5 << 20),
    "more than 20000 files": image(*({**layer(str(number)), "mediaType": ""} for number in range(20_001))),
    "`-1`": image(layer("a") | {"size": -1}),
    "no SHA-256": image(layer("a") | {"digest": "sha256:../../../other/blobs/x"}),
    "`../a`": image(layer("../a")),
    "`/etc/a`": image(layer("/etc/a")),
    "`a\\u{1b}[2J`": image(layer("a\x1b[2J")),
    "two files": image(layer("a"), layer("./a", b"[]")),
    "as a file and as a folder": image(layer("a"), layer("a/b")),
    "only those in GGUF": image(layer("a") | {"mediaType": "application/vnd.ollama.image.tensor"}),
    "no image": b'{"schemaVersion": 2, "manifests": []}',
}


@pytest.mark.parametrize("words", BAD_MANIFESTS)
def test_a_bad_manifest_is_refused_at_once(repository, words):
    def answer(exchange):
        exchange.status, exchange.reply = 200, BAD_MANIFESTS[words]

    repository.script = answer
    message = fails("invalid_format", "prefetch", repository.source)
    assert repository.source in message and len(repository.log) == 1
    assert words in message or (words == "recursion" and "cannot be read" in message)


def test_a_manifest_or_a_size_that_is_not_the_one_asked_for_is_refused(repository, digests):
    digest = repository.publish_files(FOLDER)
    repository.script = Flip(b"config.json", times=100)
    for source in (repository.source, repository.at(f"@{digest}")):
        assert "does not match its digest" in fails("corrupt", "load", source)
    repository.script, layers = None, repository.manifest()["layers"]
    repository.publish([it | {"size": it["size"] + 8 * (it["annotations"][TITLE] == SHARD)} for it in layers])
    assert SHARD in fails("corrupt", "load", repository.source)


def claiming(info, size):
    """An archive that ends after the header of a file of `size` bytes."""
    info.size = size
    return info.tobuf(tarfile.GNU_FORMAT)


TAR_TRICKS = {
    "`../escaped`, which is no path": lambda: tar({"../escaped": b"x"}),
    "`a/../../escaped`, which is no path": lambda: tar({"a/../../escaped": b"x"}, format=tarfile.GNU_FORMAT),
    "`/tmp/escaped`, which is no path": lambda: tar({"/tmp/escaped": b"x"}),
    "`../pax`, which is no path": lambda: tar({entry("fine", pax_headers={"path": "../pax"}): None}),
    "`a`, which is a link": lambda: tar({entry("a", tarfile.SYMTYPE, linkname="/etc"): None, "a/passwd": b"x"}),
    "`b`, which is a link": lambda: tar({entry("b", tarfile.LNKTYPE, linkname="../../etc/passwd"): None}),
    "no ordinary file": lambda: tar({entry("null", tarfile.CHRTYPE): None}),
    "sparse": lambda: tar({entry("holes", pax_headers={"GNU.sparse.major": "1"}): None}),
    "two files": lambda: tar({"a": b"first", "./a": b"second"}),
    "100 times its size": lambda: claiming(entry("bomb"), 1 << 40),
    "limit of 1 MiB": lambda: claiming(entry("././@LongLink", tarfile.GNUTYPE_LONGNAME), 1 << 40) + bytes(2 << 20),
    "more than 20000 files": lambda: b"".join(claiming(entry(str(number)), 0) for number in range(20_001)),
    "unpacking fails": lambda: claiming(entry("cut"), 1000) + b"short",
}


@pytest.mark.parametrize("words", TAR_TRICKS)
def test_a_tar_trick_is_refused_and_nothing_is_written_by_its_names(repository, words, tmp_path):
    repository.publish([repository.blob(gzip.compress(TAR_TRICKS[words](), 1), f"{WEIGHTS_TAR}+gzip")], MODEL_PACK)
    kind = "corrupt" if words in ("limit of 1 MiB", "unpacking fails") else "invalid_format"
    message = fails(kind, "prefetch", repository.source, "--to", "out/model", **IMPATIENT)
    assert words in message and repository.source in message
    assert all(path.relative_to(tmp_path).parts[0] in ("cache", "home") for path in tmp_path.rglob("*"))


def test_the_ends_of_a_large_tar_are_checked_like_the_rest(repository, digests):
    weights = (FOLDER / SHARD).read_bytes()
    repository.publish([repository.blob(tar({f"../{SHARD}": weights}), WEIGHTS_TAR)], MODEL_PACK)
    assert "no path inside" in fails("invalid_format", "load", repository.source)
    assert repository.traffic()[1] < 20_000
    # A small file after the first is not taken for padding.
    files = {"model.safetensors": weights, "config.json": b"{}"}
    repository.publish([repository.blob(tar(files), WEIGHTS_TAR)], MODEL_PACK)
    assert tree(prefetch(repository.source)) == files


def test_a_container_without_a_model_is_named_as_one(repository):
    repository.publish([repository.blob(tar({"app/model.safetensors": b"x"}, "gz"), GZIP_LAYER)], CONTAINER)
    assert "no files in `/models`" in fails("invalid_format", "load", repository.source)
