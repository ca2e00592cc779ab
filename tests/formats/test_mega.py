"""MEGA files: the fixtures, each encoding, checksums and signatures."""

import dataclasses
import random
import shutil
import time

import megatensors
import pytest
import torch
from checking import signers
from cryptography.x509.oid import ExtendedKeyUsageOID as Usage
from mega_loader import CorruptError, MegaWarning, mega_open
from support.command import ROUTES, fails, load, mega, prefetch, wait_for_seals
from support.crafted import Stored, write_mega
from support.models import FIXTURES, MEGA_FIXTURES, cached_files, flip_byte, flip_inside
from support.writers import convert_with_megatensors, digests, layers, mega_digests, mega_header, noise, raw, stored

DAY = 86_400


@pytest.mark.parametrize("artifact", MEGA_FIXTURES)
def test_a_fixture_gives_its_digests(machine, store, artifact):
    expected, folder = MEGA_FIXTURES[artifact], artifact.split("/")[0]
    shutil.copytree(FIXTURES / "mega" / folder, store.root / "models" / folder)
    assert [load(FIXTURES / "mega" / artifact, *route)["tensors"] for route in ROUTES] == [expected] * 3
    assert load(f"s3://models/{folder}")["tensors"] == load(f"{store.url}/models/{artifact}")["tensors"] == expected
    local = prefetch(f"s3://models/{folder}")
    for backend in ("nogds", "gds"):
        assert load(local, "--device", "cuda:0", "--backend", backend, **machine.env())["tensors"] == expected
        machine.counts()


def test_the_last_footer_counts():
    (metadata,) = mega("inspect", FIXTURES / "mega/overlay")["metadata"].values()
    assert metadata["general.name"] == "second" and "acme.dropped" not in metadata


def test_a_damaged_footer_is_refused(tmp_path):
    path = shutil.copyfile(FIXTURES / "mega/overlay/model.mega", tmp_path / "model.mega")
    flip_inside(path, b"second")
    assert " footer" in fails("corrupt", "inspect", path)


def test_a_moved_model_is_read_where_it_is_now(tmp_path):
    convert_with_megatensors(tmp_path / "old", layers(), max_shard_size=20_000)
    moved = shutil.move(tmp_path / "old", tmp_path / "new")
    convert_with_megatensors(tmp_path / "old", layers(seed=1), max_shard_size=20_000)
    assert load(moved)["tensors"] == digests(layers())


@pytest.mark.parametrize("seed", range(3))
def test_any_mix_of_encodings_reads_as_in_megatensors(machine, store, seed):
    rng, tensors, records = random.Random(seed), {}, []
    for number in range(12):
        dtype = rng.choice([torch.uint8, torch.bfloat16, torch.float32, torch.int64])
        shape = [rng.choice([1, 3, 400]), rng.choice([1, 7, 1501])]
        tensor = tensors[f"t{number}"] = noise(*shape, dtype=dtype, seed=[seed, number], levels=rng.choice([1, 9, 256]))
        encoding = {
            "zstd": rng.random() < 0.6,
            "shuffle": rng.choice([0, dtype.itemsize]),
            "checksum": rng.choice([None, "crc32", "sha256"]),
            "chunk": rng.choice([0, (tensor.numel() // rng.randint(1, 9) + 1) * dtype.itemsize]),
        }
        records.append(stored(f"t{number}", tensor, **encoding))
    path = write_mega(store.root / "models/model.mega", records, payload_hash=[None, "sha256", "crc32"][seed % 3])
    expected = mega_digests(path)
    assert expected == digests(tensors)
    for route in [*ROUTES, ["--device", "cuda:0"], ["--device", "cuda:0", "--backend", "gds"]]:
        names = rng.sample(sorted(expected), rng.choice([1, 5, 12]))
        env = machine.env(MEGA_MEMORY_BUDGET=rng.choice(["8MiB", "512MiB"]))
        for source in (path, "s3://models/"):
            loaded = load(source, *route, *(f"--include={name}" for name in names), **env)
            assert loaded["tensors"] == {name: expected[name] for name in names}


@pytest.mark.parametrize("chunk", [0, 1 << 20])
def test_an_encoded_tensor_larger_than_the_memory_budget_loads(store, chunk):
    tensor = noise(5_000_000)
    write_mega(store.root / "models/model.mega", [stored("w", tensor, zstd=True, shuffle=4, chunk=chunk)])
    assert load("s3://models/", MEGA_MEMORY_BUDGET="8MiB")["tensors"] == digests({"w": tensor})


@pytest.mark.parametrize(
    ("checksum", "encoding"),
    [("crc32", {}), ("sha256", {}), ("sha256", {"zstd": True}), ("crc32", {"shuffle": 4}), ("sha256", {"chunk": 4096})],
    ids=str,
)
def test_a_tensor_that_fails_its_checksum_is_named(machine, store, checksum, encoding):
    tensors = layers(3)
    records = [stored(*item, checksum=checksum, **encoding) for item in tensors.items()]
    path = write_mega(store.root / "models/model.mega", records)
    assert load(path)["verified"]
    flip_inside(path, records[1].encode(records[1].data[: records[1].chunk or None]))
    gpu = ("load", path, "--device", "cuda:0", "--nogds")
    for command in [("load", path), gpu, ("load", "s3://models/"), ("prefetch", "s3://models/")]:
        message = fails("corrupt", *command, **machine.env())
        assert "`layers.1.w`" in message and "model.mega" in message
    del tensors["layers.1.w"]
    loaded = load(path, "--include", "*.[02].w")
    assert loaded["tensors"] == digests(tensors) and loaded["verified"]


def test_a_damaged_transfer_does_not_stay_in_the_cache(store):
    tensors = layers(2, rows=500)
    path = write_mega(store.root / "models/model.mega", [stored(*item, checksum="sha256") for item in tensors.items()])
    for command in ("load", "prefetch"):
        flip_byte(path, 300_000)
        fails("corrupt", command, "s3://models/", MEGA_CACHE_DIR=store.root.parent / command)
        flip_byte(path, 300_000)
        assert load("s3://models/", MEGA_CACHE_DIR=store.root.parent / command)["tensors"] == digests(tensors)


@pytest.mark.parametrize("kind", ["sha256", "crc32"])
def test_a_payload_hash_covers_only_a_whole_load(store, kind):
    tensors = layers(3)
    path = write_mega(store.root / "models/model.mega", [stored(*item) for item in tensors.items()], payload_hash=kind)
    assert load(path)["verified"] and not load(path, "--include", "*.0.w")["verified"]
    flip_inside(path, raw(tensors["layers.2.w"]))
    for command in [("load", path), ("load", "s3://models/"), ("prefetch", "s3://models/")]:
        assert "model.mega" in fails("corrupt", *command)


def test_a_local_load_is_verified_only_if_checksums_cover_all_of_it(tmp_path):
    path = write_mega(tmp_path / "model.mega", [Stored("a", b"1234", checksum="crc32"), Stored("b", b"5678")])
    assert [load(path, "--include", names)["verified"] for names in ("a", "b", "*")] == [True, False, False]


@pytest.mark.parametrize(("device", "backend"), [("cpu", "mmap"), ("cuda:0", "mmap"), ("cuda:0", "gds")])
def test_backends_that_do_not_see_the_bytes_check_them_on_request(machine, tmp_path, device, backend):
    tensors = layers()
    path = write_mega(tmp_path / "model.mega", [stored(*item, checksum="sha256") for item in tensors.items()])
    route, env = ["--device", device, "--backend", backend], machine.env()
    assert not load(path, *route, **env)["verified"]
    checked = load(path, *route, "--verify", **env)
    assert checked["verified"] and checked["tensors"] == digests(tensors)
    flip_inside(path, raw(tensors["layers.2.w"]))
    assert "`layers.2.w`" in fails("corrupt", "load", path, *route, "--verify", **env)


@pytest.mark.parametrize(("field", "value"), [("storage", "sparse_csr"), ("dtype", "F7_E9")])
def test_an_unknown_storage_format_or_dtype_is_named(tmp_path, field, value):
    path = write_mega(tmp_path / "model.mega", [Stored("odd.weight", b"1234", **{field: value})])
    message = fails("unsupported", "load", path)
    assert value in message and "odd.weight" in message


class Party(signers.Party):
    """One that signs MEGA files."""

    def sign(self, path, **settings):
        key = self.private_pem.encode()
        settings = {"publisher": self.name, "algorithm": "sha256-ecdsa", "created_at": int(time.time()) - 60} | settings
        chain = self.issuer.pem if self.issuer.issuer else ""
        megatensors.sign_artifact(
            path, megatensors.SigningConfig(key, self.pem, model_id="m", chain_pem=chain, **settings)
        )


ROOT = Party("CN=Root", is_authority=True)
MIDDLE = Party("CN=Middle", ROOT, is_authority=True, kind="rsa")
LEAF = Party("CN=Acme", ROOT)


@pytest.fixture
def unsigned(store):
    """The index of two shards in `store`. The file `roots.pem` holds another root, and then `ROOT`."""
    (store.root.parent / "roots.pem").write_text(Party("CN=Other", is_authority=True).pem + ROOT.pem)
    return convert_with_megatensors(store.root / "models/m", layers(), max_shard_size=20_000)


def test_the_signed_fixture_is_trusted_under_its_root_alone(tmp_path):
    folder = FIXTURES / "mega/signed"
    loaded = load(folder, "--trusted-roots", folder / "root.crt")
    assert loaded["tensors"] == MEGA_FIXTURES["signed/model.mega"] and loaded["verified"]
    (tmp_path / "roots.pem").write_text(ROOT.pem)
    fails("access_denied", "load", folder, "--trusted-roots", "roots.pem")


@pytest.mark.sampled
@pytest.mark.parametrize(
    ("leaf", "algorithm"),
    [
        *((Party("CN=Acme", ROOT, kind="rsa"), f"sha256-rsa{padding}") for padding in ("-pss", "-pkcs1", "")),
        (LEAF, "sha256-ecdsa"),
        (Party("CN=Acme", ROOT, kind="p384"), "sha256-ecdsa"),
        (Party("CN=Acme", MIDDLE), "sha256-ecdsa"),
        (Party(r"CN=Models,OU=R\+D,O=Acme\, Inc.,L=Oslo,ST=Oslo,C=NO", ROOT), "sha256-ecdsa"),
        (Party("CN=Müller,DC=example,DC=org", ROOT), "sha256-ecdsa"),
    ],
    ids=["pss", "pkcs1", "rsa", "p256", "p384", "intermediate", "punctuation", "non-ASCII"],
)
def test_a_valid_signature_is_accepted(unsigned, leaf, algorithm):
    leaf.sign(unsigned, algorithm=algorithm)
    for source in (unsigned, "s3://models/m"):
        loaded = load(source, "--trusted-roots", "roots.pem")
        assert loaded["tensors"] == digests(layers()) and loaded["verified"]
    prefetch("s3://models/m", "--trusted-roots", "roots.pem")
    mega("convert", "s3://models/m", "out", "--trusted-roots", "roots.pem")


def test_a_publisher_may_be_escaped_as_openssl_does_it(unsigned):
    Party("CN=Müller", ROOT).sign(unsigned, publisher=r"CN=M\C3\BCller")
    assert load(unsigned, "--trusted-roots", "roots.pem")["verified"]


def restate(path, change):
    """Writes the signature's footer again, changed."""
    (metadata,) = mega("inspect", path)["metadata"].values()
    footer = {key: value for key, value in metadata.items() if key.startswith(("mega.trust.", "mega.hash."))}
    megatensors.append_footer_overlay(str(path), {key: change(value) for key, value in footer.items()}, generation=2)


def signed_as(**changes):
    return dataclasses.replace(LEAF, **changes).sign


UNTRUSTED = {
    "unsigned": lambda path: None,
    "expired": lambda path: LEAF.sign(path, created_at=1000, expires_at=2000),
    "not yet valid": lambda path: LEAF.sign(path, created_at=int(time.time()) + DAY),
    "another publisher": lambda path: LEAF.sign(path, publisher="CN=Famous"),
    "another root": signed_as(issuer=Party("CN=Stranger", is_authority=True)),
    "another root of the same name": signed_as(issuer=Party(ROOT.name, is_authority=True, kind="p384")),
    "an issuer that is no authority": signed_as(issuer=Party("CN=Customer", ROOT)),
    "an expired certificate": signed_as(days=(-10, -1)),
    "an expired intermediate": signed_as(issuer=dataclasses.replace(MIDDLE, days=(-10, -1))),
    "a server's certificate": signed_as(usage=Usage.SERVER_AUTH),
    "no extended usage": signed_as(usage=None),
    "no digitalSignature": signed_as(signs=False),
    "an edited statement": lambda path: (LEAF.sign(path), restate(path, lambda text: text.replace("id=m", "id=x"))),
    "a later footer": lambda path: (LEAF.sign(path), megatensors.append_footer_overlay(str(path), {"a": "b"})),
}


@pytest.mark.sampled
@pytest.mark.parametrize("flaw", UNTRUSTED)
def test_one_untrusted_shard_is_refused(unsigned, monkeypatch, tmp_path, flaw):
    monkeypatch.setattr(megatensors.signing, "_validate_signing_certificate", lambda *_: None)
    first, second = sorted(unsigned.parent.glob("*.mega"))
    LEAF.sign(first)
    UNTRUSTED[flaw](second)
    assert [mega_header(shard).verify_trust(ROOT.pem, warn=False)["trusted"] for shard in (first, second)] == [
        True,
        False,
    ]
    assert load("s3://models/m")["tensors"] == digests(layers())
    for command in [
        ("load", unsigned),
        ("load", "s3://models/m"),
        ("prefetch", "s3://models/m"),
        ("convert", unsigned, "out"),
    ]:
        assert second.name in fails("access_denied", *command, "--trusted-roots", "roots.pem")
    assert not list(tmp_path.glob("out/*"))


@pytest.mark.parametrize("route", [[], ["--backend", "mmap"], ["--include", "*.2.w"]], ids=str)
def test_a_signed_payload_that_was_changed_is_corrupt(unsigned, route):
    LEAF.sign(unsigned)
    flip_inside(max(unsigned.parent.glob("*.mega")), raw(layers()["layers.2.w"]))
    for source in (unsigned, "s3://models/m"):
        fails("corrupt", "load", source, "--trusted-roots", "roots.pem", *route)
        fails("corrupt", "prefetch", source, "--trusted-roots", "roots.pem")


def test_a_payload_hash_that_was_changed_with_the_payload_does_not_help(unsigned):
    LEAF.sign(unsigned)
    shard = max(unsigned.parent.glob("*.mega"))
    before = mega_header(shard).compute_payload_sha256()
    flip_inside(shard, raw(layers()["layers.2.w"]))
    after = mega_header(shard).compute_payload_sha256()
    restate(shard, lambda text: after if text == before else text)
    fails("access_denied", "load", unsigned, "--trusted-roots", "roots.pem")


def test_roots_are_never_ignored(model, tmp_path):
    (tmp_path / "roots.pem").write_text(ROOT.pem)
    fails("access_denied", "load", model.url, "--trusted-roots", "roots.pem")
    (tmp_path / "roots.pem").write_text("not a certificate")
    fails("invalid_argument", "load", FIXTURES / "mega/signed", "--trusted-roots", "roots.pem")


def test_a_block_that_is_fetched_again_is_not_taken_for_the_signed_one(store, cache, tmp_path):
    path = store.root / "models/model.mega"
    write_mega(path, [stored("w", noise(1 << 18))])
    LEAF.sign(path)
    (tmp_path / "roots.pem").write_text(ROOT.pem)
    prefetch("s3://models", "--trusted-roots", "roots.pem")
    flip_byte(cached_files(cache, 1 << 19)[0], 500_000)
    # The store keeps its ETag, and the block its CRC-32C.
    for at, byte in enumerate(bytes.fromhex("f176ec0501")):
        flip_byte(path, 600_000 + at, byte)
    for _ in range(2):
        fails("corrupt", "load", "s3://models", "--trusted-roots", "roots.pem")


def test_an_open_signed_model_recovers_from_damage_in_the_cache(store, cache):
    path, tensor = store.root / "models/model.mega", noise(1 << 18)
    write_mega(path, [stored("w", tensor)])
    LEAF.sign(path)
    with mega_open("s3://models", trusted_roots=ROOT.pem) as model:
        assert raw(model.get_tensor("w")) == raw(tensor)
        wait_for_seals(cache)
        flip_byte(cached_files(cache, 1 << 19)[0], 500_000)
        with pytest.warns(MegaWarning, match="damaged in the cache"), pytest.raises(CorruptError):
            model.get_tensor("w")
        assert raw(model.get_tensor("w")) == raw(tensor)


def test_a_part_is_held_to_its_crc_and_the_whole_to_the_hash_of_the_payload(tmp_path):
    tensors = [stored(name, noise(4), checksum="crc32") for name in "ab"]
    write_mega(tmp_path / "m.mega", tensors, {"mega.hash.payload.sha256": "0" * 64})
    assert load(tmp_path / "m.mega", "--include", "a")["routes"][0]["checked_by"] == "file"
    assert "payload" in fails("corrupt", "load", tmp_path / "m.mega")
