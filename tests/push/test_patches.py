"""A training step moves as a patch, and a model as a pack. Bytes are counted on the wire to MinIO."""

import json
import shutil
import zlib
from pathlib import Path

import mega_loader
import numpy as np
import pytest
import safetensors.numpy
import torch
from servers.wire import MANIFEST
from support.command import listed, load, mega, prefetch, run, wait_until, warnings
from support.models import cached_files, contents, hash_arrays, hashes, read_digests, tree
from support.training import HIDDEN, Node, Trainer, hidden, normal_bf16

SAMPLE = Path(__file__).parent.parent / "fixtures/encodings-v1"


@pytest.fixture
def trainer(tmp_path):
    return Trainer(tmp_path / "model")


@pytest.fixture
def node(site, tmp_path):
    return lambda name: Node(site, tmp_path / name)


def test_a_warm_node_takes_a_step_or_two_for_the_size_of_their_patches(site, trainer, node):
    pusher, follower, skipper = node("pusher"), node("follower"), node("skipper")
    steps = [f"{site.source}{number}/" for number in range(3)]
    pusher.push(trainer, steps[0])
    follower.load(steps[0]), skipper.load(steps[0])
    for number in (1, 2):
        pushed = pusher.push(trainer.step(), steps[number], "--base", steps[number - 1])
        assert "downloading" in pushed["stderr"] and pushed["down"] < 1.15 * trainer.size
        loaded = follower.load(steps[number])
        assert loaded["tensors"] == trainer.digests and loaded["verified"] and not warnings(loaded)
        assert loaded["down"] < 0.01 * trainer.size and loaded["stats"]["bytes_saved"] > 0.99 * trainer.size
    loaded = skipper.load(steps[2])
    assert loaded["tensors"] == trainer.digests and loaded["down"] < 0.01 * trainer.size
    assert not cached_files(pusher.env["MEGA_CACHE_DIR"], 100_000)
    # Other tools find an ordinary folder.
    assert {name: site.get(f"2/{name}") for name in tree(trainer.folder)} == tree(trainer.folder)
    assert mega("prefetch", steps[2], "--all")["models"][0]["left_out"] == []


def test_a_push_in_place_patches_only_from_what_it_has_cached(site, trainer, node):
    pusher, follower = node("pusher"), node("follower")
    pusher.push(trainer, site.source)
    assert pusher.push(trainer.step(), site.source)["down"] < 100_000 and not hidden(site)

    follower.load(site.source)
    pusher.load(site.source, "--include", "layers.0.w")
    assert pusher.push(trainer.step(), site.source)["down"] < 100_000 and len(hidden(site, ".patch")) == 1
    loaded = follower.load(site.source)
    assert loaded["tensors"] == trainer.digests and not warnings(loaded)
    assert 0.7 * trainer.size < loaded["down"] < 0.8 * trainer.size

    pusher.load(site.source)
    pusher.push(trainer.step(), site.source, "--no-patch")
    assert not hidden(site)


def test_unrelated_weights_cost_only_a_sample(site, trainer, node, tmp_path):
    pusher = node("pusher")
    pusher.push(trainer, f"{site.source}a/")
    pushed = pusher.push(Trainer(tmp_path / "other", seed=1), f"{site.source}b/", "--base", f"{site.source}a/")
    assert pushed["down"] < 0.1 * trainer.size and not hidden(site, below="b/")


@pytest.mark.parametrize(("share", "limit"), [(0.002, 0.01), (0.01, 0.015)])
def test_patch_only_sends_little_and_leaves_no_weights_under_ordinary_names(site, trainer, node, share, limit):
    pusher, follower = node("pusher"), node("follower")
    pusher.push(trainer, site.source)
    follower.load(site.source)
    for number in range(3):
        pushed = pusher.push(trainer.step(share), site.source, "--patch-only")
        assert pushed["up"] < limit * trainer.size and not warnings(pushed)
        assert pushed["down"] < (0.01 if number else 1.15) * trainer.size
        assert not [name for name in site.names() if name.endswith(".safetensors")]
        loaded = follower.load(site.source)
        assert loaded["tensors"] == trainer.digests and loaded["down"] < limit * trainer.size
        assert loaded["version"] == pushed["version"] and loaded["verified"]
    # The trainer keeps one version.
    assert len(cached_files(pusher.env["MEGA_CACHE_DIR"], 1_000_000)) == 2
    assert follower.load(site.source, MEGA_OFFLINE=1)["tensors"] == trainer.digests
    assert pusher.push(trainer, site.source, "--patch-only")["stats"]["bytes_uploaded"] == 0


def test_every_kind_of_reader_gets_a_patch_only_version(site, trainer, node, tmp_path):
    pusher = node("pusher")
    pusher.push(trainer, site.source, "--patch-only")
    pushed = pusher.push(trainer.step(), site.source, "--patch-only")
    shard = min(trainer.folder.glob("*.safetensors"))
    assert contents(prefetch(site.source, **node("a").env)) == contents(trainer.folder)
    assert node("b").load(site.source, MEGA_CACHE_LIMIT=0, MEGA_MEMORY_BUDGET="8MiB")["tensors"] == trainer.digests
    assert node("c").load(site.source + shard.name, MEGA_CONCURRENCY=1)["tensors"] == read_digests(shard)
    part = node("d").load(site.source, "--include", "layers.0.w")
    assert list(part["tensors"]) == ["layers.0.w"] and part["down"] < 0.4 * trainer.size
    assert mega("inspect", site.source)["version"] == pushed["version"]
    assert mega("verify", site.source)["verified"]
    assert hash_arrays(mega_loader.load_state_dict(site.source, framework="np")) == hashes(trainer.digests)
    site.script = site.sign
    assert node("e").load(f"{site.url}/models/{site.prefix}/")["tensors"] == trainer.digests

    # A push from there makes ordinary files again, and so does one over it.
    assert mega("push", site.source, tmp_path / "copy")["version"] == pushed["version"]
    assert read_digests(tmp_path / "copy") == trainer.digests
    assert pusher.push(trainer, site.source)["version"] == pushed["version"]
    assert site.get(shard.name) == shard.read_bytes() and json.loads(site.get(MANIFEST))["version"] == 1


def test_a_watch_follows_the_patches(site, trainer, node, watch, tmp_path):
    pusher, follower = node("pusher"), node("follower")
    first = pusher.push(trainer, site.source, "--patch-only")["version"]
    watch(site.source, "--interval", "1s", "--on-change", 'ln -s "$MEGA_MODEL_DIR" "$MEGA_VERSION"', **follower.env)
    wait_until((tmp_path / first).exists)
    site.reset()
    second = pusher.push(trainer.step(), site.source, "--patch-only")["version"]
    wait_until((tmp_path / second).exists)
    assert read_digests(tmp_path / second) == trainer.digests and site.down < 0.02 * trainer.size


def test_a_patch_only_file_is_read_in_ranges_and_to_a_gpu(site, trainer, node, machine):
    node("pusher").push(trainer, site.source, "--patch-only")
    assert node("gpu").load(site.source, "--device", "cuda:0", **machine.env())["tensors"] == trainer.digests
    node("pusher").push(trainer.step(), site.source, "--patch-only")
    assert node("gpu").load(site.source, "--device", "cuda:0", **machine.env())["tensors"] == trainer.digests
    shard = min(trainer.folder.glob("*.safetensors"))
    with mega_loader.open_file(site.source + shard.name) as file:
        assert file.read(4_000_000, 500_000) == shard.read_bytes()[4_000_000:4_500_000]


def test_a_push_of_other_files_keeps_patch_only_weights(site, trainer, node, tmp_path):
    pusher = node("pusher")
    pusher.push(trainer, site.source)
    pusher.push(trainer.step(), site.source, "--patch-only")
    (trainer.folder / "config.json").write_text('{"new": 1}')
    pusher.push(trainer, site.source, "--files", "config.json")
    assert pusher.attempt("manifest", site.source)["error"]["kind"] == "conflict"
    assert contents(prefetch(site.source)) == contents(trainer.folder)


@pytest.mark.sampled
@pytest.mark.parametrize("change", ["longer header", "other shards", "a tensor grows", "a new tensor"])
def test_a_patch_follows_the_tensors(site, trainer, node, change):
    pusher, follower = node("pusher"), node("follower")
    pusher.push(trainer, site.source, "--patch-only")
    follower.load(site.source)
    if change == "longer header":
        trainer.note = "x" * 999
    elif change == "other shards":
        trainer.shards = 3
    else:
        name = "layers.1.w" if change == "a tensor grows" else "layers.1.x"
        trainer.arrays[name] = np.append(trainer.arrays.get(name, np.uint16([])), normal_bf16(trainer.rng, 10_001))
    assert pusher.push(trainer.step(), site.source, "--patch-only")["up"] < 0.01 * trainer.size
    loaded = follower.load(site.source)
    assert loaded["tensors"] == trainer.digests and loaded["down"] < 0.01 * trainer.size
    assert node("new").load(site.source)["tensors"] == trainer.digests


def test_a_dense_change_costs_less_than_its_compressed_xor(site, trainer, node):
    pusher, follower = node("pusher"), node("follower")
    pusher.push(trainer, site.source, "--patch-only")
    follower.load(site.source)
    old = trainer.arrays["layers.2.w"]
    values = (old.astype(np.uint32) << 16).view(np.float32) + trainer.rng.standard_normal(len(old), np.float32) * 2e-4
    trainer.arrays["layers.2.w"] = (values.view(np.uint32) >> 16).astype(np.uint16)
    xor = len(zlib.compress((old ^ trainer.arrays["layers.2.w"]).tobytes(), 1))
    assert pusher.push(trainer.save(), site.source, "--patch-only")["up"] < xor
    loaded = follower.load(site.source)
    assert loaded["tensors"] == trainer.digests and loaded["down"] < xor


def test_after_fifty_steps_every_node_has_the_last_one(site, tmp_path):
    trainer = Trainer(tmp_path / "model", tensors=2, elements=200_000, shards=1)
    nodes = {name: {"cache_dir": tmp_path / name} for name in ("pusher", "follower", "skipper", "new")}

    def check(name):
        stats = {}
        loaded = mega_loader.load_state_dict(site.source, framework="np", stats=stats, **nodes[name])
        assert hash_arrays(loaded) == hashes(trainer.digests)
        return stats["bytes_fetched"]

    packed_at = []
    for number in range(52):
        pushed = mega_loader.push(trainer.step().folder, site.source, patch_only=True, **nodes["pusher"])
        packed_at += [number] * any(file["pack_bytes"] for file in pushed["files"])
        assert check("follower") < (0.06 if number else 0.7) * trainer.size
        if number in (5, 47):
            check("skipper")
    assert packed_at == [0, 49]
    assert check("skipper") < 0.07 * trainer.size and check("new") < 0.75 * trainer.size
    assert len(hidden(site, ".pack")) == 1 and len(hidden(site, ".patch")) == 48
    assert mega("verify", site.source)["verified"]


def test_going_back_to_an_earlier_step_makes_no_circle(site, trainer, node, tmp_path):
    pusher = node("pusher")
    pusher.push(trainer, site.source)
    first = Trainer(tmp_path / "first")
    for number, version in enumerate([trainer.step(), first, trainer, first]):
        pusher.push(version, site.source, "--patch-only")
        assert node(f"new-{number}").load(site.source)["tensors"] == version.digests


def test_a_pack_spares_a_cold_node_a_third(site, trainer, node):
    pusher = node("pusher")
    pusher.push(trainer, site.source)
    estimate = pusher.push(trainer, site.source, "--pack", "--dry-run")["stats"]["bytes_uploaded"]
    assert not hidden(site)
    assert pusher.push(trainer, site.source, "--pack")["stats"]["bytes_uploaded"] == pytest.approx(estimate, rel=0.02)
    loaded = node("cold").load(site.source)
    assert loaded["tensors"] == trainer.digests and loaded["verified"] and loaded["down"] < 0.68 * trainer.size
    assert "saved by patches and packs" in run("prefetch", site.source).stderr

    packs = hidden(site)
    assert pusher.push(trainer, site.source)["stats"]["bytes_uploaded"] == 0
    mega("manifest", site.source)
    assert node("later").load(site.source)["down"] < 0.68 * trainer.size and hidden(site) == packs
    pusher.push(trainer.step(), site.source)
    assert not hidden(site)


@pytest.mark.parametrize(
    ("dtype", "limit"), [("bfloat16", 0.68), ("float16", 0.88), ("float32", 0.85), ("float8_e4m3fn", 0.86)]
)
def test_each_type_of_float_is_packed_and_noise_is_not(site, node, dtype, limit):
    torch.manual_seed(0)
    weights = (torch.randn(5_000_000) * 0.05).to(getattr(torch, dtype))
    state = {"noise": torch.randint(0, 256, (9 << 20,), dtype=torch.uint8), "weights": weights}
    [file] = mega_loader.push(state, site.source, pack=True)["files"]
    assert 0.5 * weights.nbytes < file["pack_bytes"] < limit * weights.nbytes + (4 << 20)
    stats = {}
    loaded = mega_loader.load_state_dict(site.source, stats=stats)
    assert all(torch.equal(loaded[name].view(torch.uint8), state[name].view(torch.uint8)) for name in state)
    assert stats["bytes_saved"] > (1 - limit) * (weights.nbytes - (1 << 20))
    assert not mega_loader.push({"noise": state["noise"]}, site.source, pack=True)["files"][0]["pack_bytes"]


def test_a_large_pack_goes_in_parts_and_a_promotion_copies_it(site, node, tmp_path):
    trainer = Trainer(tmp_path / "model", tensors=4, elements=3_500_000, shards=1)
    pusher, follower = node("pusher"), node("follower")
    staging, live = f"{site.source}staging/", f"{site.source}live/"
    pusher.push(trainer, staging, "--pack")
    assert pusher.attempt("push", staging, live)["up"] < 100_000
    assert follower.load(live)["down"] < 0.68 * trainer.size
    pusher.push(trainer.step(), staging, "--base", staging)
    assert pusher.attempt("push", staging, live)["up"] < 100_000
    loaded = follower.load(live)
    assert loaded["tensors"] == trainer.digests and loaded["down"] < 0.01 * trainer.size and not site.uploads()


def test_a_local_folder_gets_a_pack_for_those_who_fetch_it(store, folder, trainer):
    mega("push", trainer.folder, folder, "--pack")
    assert load(folder)["tensors"] == load("s3://models/m/")["tensors"] == trainer.digests
    assert store.moved < 0.68 * trainer.size
    mega("push", trainer.step().folder, folder)
    assert not list((folder / HIDDEN).iterdir())
    assert run("push", trainer.folder, folder, "--patch-only").returncode == 2


def test_a_state_dict_is_pushed_from_memory(site, trainer, node, tmp_path):
    follower = node("follower")
    mega("push", trainer.folder, f"{site.source}0/")
    follower.load(f"{site.source}0/")
    state = {name: torch.from_numpy(array) for name, array in trainer.step().arrays.items()}
    state["strided"] = torch.arange(12.0).reshape(3, 4).T
    site.reset()
    mega_loader.push(state, f"{site.source}1/", base=f"{site.source}0/", patch_only=True)
    assert site.up < 0.01 * trainer.size
    folder = Path(follower.attempt("prefetch", f"{site.source}1/")["models"][0]["path"])
    assert sorted(contents(folder)) == ["config.json", "model.safetensors"]
    expected = hash_arrays({name: tensor.numpy() for name, tensor in state.items()})
    assert hash_arrays(safetensors.numpy.load_file(folder / "model.safetensors")) == expected
    assert not listed()[1:]

    mega_loader.push(trainer.arrays, tmp_path / "local")
    assert read_digests(tmp_path / "local") == trainer.digests
    for state in ({}, {1: np.ones(1)}, {"a": "text"}):
        with pytest.raises(mega_loader.InvalidArgumentError):
            mega_loader.push(state, site.source)


def test_the_stored_sample_opens(store):
    """See its README."""
    shutil.copytree(SAMPLE, store.root / "models", dirs_exist_ok=True)
    expected = json.loads((SAMPLE / "digests.json").read_text())
    for name, digests in expected.items():
        loaded = load(f"s3://models/{name}/", MEGA_CACHE_DIR=name)
        assert loaded["tensors"] == digests and not warnings(loaded)
        assert mega("verify", f"s3://models/{name}/")["verified"]
    assert load("s3://models/step-2/", MEGA_CACHE_DIR="step-0")["stats"]["bytes_fetched"] < 20_000
