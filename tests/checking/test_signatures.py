"""Model signatures as the `model_signing` package writes them: whose are trusted, and what checking them costs."""

import base64
import dataclasses
import json
import shutil
from pathlib import Path

import mega_loader
import pytest
from checking.signers import PUBLISHER, SIGNATURE, STRANGER, Party, Usage, sign_model, signed_by
from mega_loader import AccessDeniedError, InvalidArgumentError
from servers.wire import MANIFEST
from support.command import checked_by, fails, listed, load, mega, prefetch
from support.models import BLOCK, FIXTURES, contents, flip_byte, hash_arrays, hashes, shard_name, write_model
from support.training import Node, Trainer

URL = "s3://models/m/"
ROOT = Party("CN=Root", is_authority=True)
MIDDLE = Party("CN=Middle", ROOT, is_authority=True, kind="rsa")
LEAF = Party("CN=Acme", ROOT)


@pytest.fixture
def digests(folder):
    """Of a small model at `URL`, which is not signed yet."""
    return write_model(folder, shards=2, tensors=2, size=20_000)


def roots(party=ROOT, flag="--trusted-roots"):
    Path("roots.pem").write_text(party.pem)
    return [flag, "roots.pem"]


def assert_loads(digests, *arguments, **env):
    loaded = load(*arguments, **env)
    assert loaded["tensors"] == digests and loaded["verified"] and checked_by(loaded) == {"signature"}
    assert "warning" not in loaded["stderr"] or loaded["stale"], loaded["stderr"]
    return loaded


# Whose signature is trusted


@pytest.mark.parametrize("kind", ["p256", "p384", "p521"])
def test_each_type_of_key_works_alone_and_in_a_certificate(folder, digests, kind):
    party = Party("CN=Acme", kind=kind)
    sign_model(folder, party)
    assert_loads(digests, URL, *signed_by(party))
    assert_loads(digests, URL, *signed_by(STRANGER, party))
    assert "another key" in fails("access_denied", "load", URL, *signed_by(STRANGER))
    assert "bare key" in fails("access_denied", "load", URL, *roots())

    sign_model(folder, dataclasses.replace(party, issuer=MIDDLE))
    for flags in (roots(), roots(flag="--signed-by"), signed_by(party), [*roots(), *signed_by(party)]):
        assert_loads(digests, URL, *flags)
    assert contents(prefetch(URL, *roots())) == contents(folder)


UNTRUSTED = {
    "another root": ({"issuer": Party("CN=Other", is_authority=True)}, "does not lead to a trusted root"),
    "another root of the same name": ({"issuer": Party(ROOT.name, is_authority=True, kind="p384")}, "is refused"),
    "an issuer that is no authority": ({"issuer": Party("CN=Customer", ROOT)}, "is refused"),
    "an issuer whose key is not for that": ({"issuer": dataclasses.replace(MIDDLE, issues=False)}, "is refused"),
    "an authority's": ({"is_authority": True}, "may only sign other certificates"),
    "expired": ({"days": (-10, -1)}, "has expired"),
    "an expired intermediate": ({"issuer": dataclasses.replace(MIDDLE, days=(-10, -1))}, "has expired"),
    "a server's": ({"usage": Usage.SERVER_AUTH}, "not for signing code"),
    "not for signing": ({"usage": None, "signs": False}, "not for digital signatures"),
}


@pytest.mark.parametrize("flaw", UNTRUSTED)
def test_an_untrusted_certificate_is_refused(folder, digests, flaw):
    changes, reason = UNTRUSTED[flaw]
    sign_model(folder, dataclasses.replace(LEAF, **changes))
    for flag in ("--trusted-roots", "--signed-by"):
        said = fails("access_denied", "load", URL, *roots(flag=flag))
        assert SIGNATURE in said and reason in said


def edit_bundle(path, change):
    bundle = json.loads(path.read_text())
    change(bundle)
    path.unlink()
    path.write_text(json.dumps(bundle))


def test_a_trusted_certificate_does_not_vouch_for_a_stranger_s_signature(folder, digests):
    material = json.loads(sign_model(folder, LEAF).read_text())["verificationMaterial"]
    edit_bundle(sign_model(folder, STRANGER), lambda bundle: bundle.update(verificationMaterial=material))
    assert "not made with its certificate's key" in fails("access_denied", "load", URL, *roots())


def test_an_edited_statement_is_refused(folder, digests):
    def edit(bundle):
        envelope = bundle["dsseEnvelope"]
        envelope["payload"] = base64.b64encode(base64.b64decode(envelope["payload"]) + b" ").decode()

    edit_bundle(sign_model(folder), edit)
    assert "has been changed since" in fails("access_denied", "load", URL, *signed_by())


def test_each_of_the_two_flags_must_be_satisfied(folder, digests):
    sign_model(folder)
    assert "not signed" in fails("access_denied", "load", URL, *signed_by(), *roots())
    sign_model(folder, LEAF)
    assert "another key" in fails("access_denied", "load", URL, *signed_by(), *roots())


def test_trusted_roots_go_by_mega_signatures_unless_the_model_s_leads_to_them(folder):
    shutil.copytree(FIXTURES / "mega/signed", folder)
    root = shutil.move(folder / "root.crt", "root.crt")
    assert "not signed" in fails("access_denied", "load", URL, "--signed-by", root)
    sign_model(folder, STRANGER)
    for source in (URL, URL, folder):
        assert checked_by(load(source, "--trusted-roots", root)) == {"file"}
    sign_model(folder, LEAF)
    assert checked_by(load(URL, *roots())) == {"signature"}


def test_an_unsigned_model_is_refused_and_an_absent_one_is_not_found(store, folder, digests):
    for command in ("load", "prefetch", "inspect", "verify", "manifest"):
        for source in (URL, folder):
            assert "is not signed" in fails("access_denied", command, source, *signed_by())
    assert not any(request.is_bulk for request in store.log) and not listed()
    fails("not_found", "load", "s3://models/absent/", *signed_by())


# Bad input


def as_keyless(bundle):
    bundle["verificationMaterial"] = {"certificate": {"rawBytes": "MIIC"}, "tlogEntries": [{"logIndex": "1"}]}


MALFORMED = {
    "empty": (lambda path: path.write_text(""), "invalid_format", "not a valid model signature"),
    "binary": (lambda path: path.write_bytes(bytes(range(256))), "invalid_format", "not a valid model signature"),
    "cut short": (lambda path: path.write_text(path.read_text()[:500]), "invalid_format", "EOF"),
    "deep": (lambda path: path.write_text('{"mediaType":' + "[" * 100_000), "invalid_format", "not a valid"),
    "another media type": (
        lambda path: edit_bundle(path, lambda it: it.update(mediaType="x")),
        "invalid_format",
        "0.3",
    ),
    "no signature": (
        lambda path: edit_bundle(path, lambda it: it["dsseEnvelope"].update(signatures=[])),
        "invalid_format",
        "exactly one",
    ),
    "keyless": (lambda path: edit_bundle(path, as_keyless), "unsupported", "keyless"),
}


@pytest.mark.parametrize("flaw", MALFORMED)
def test_a_signature_that_cannot_be_read_is_named(folder, digests, flaw):
    damage, kind, words = MALFORMED[flaw]
    damage(sign_model(folder))
    for source in (URL, folder):
        said = fails(kind, "load", source, *signed_by())
        assert SIGNATURE in said and words in said


def test_an_oversized_signature_is_refused_unread(store, folder, digests):
    with open(folder / SIGNATURE, "wb") as file:
        file.truncate((64 << 20) + 1)
    assert "limit of 64 MiB" in fails("invalid_format", "load", URL, *signed_by())
    assert f"/models/m/{SIGNATURE}" not in store.asked_for


def test_a_signature_that_is_damaged_on_the_way_is_fetched_again(store, folder, digests):
    signature = sign_model(folder)
    flip_byte(signature, 700)

    def mend_after_one_reply(handler):
        if handler.path.endswith(SIGNATURE) and sum(request.path.endswith(SIGNATURE) for request in store.log) == 2:
            flip_byte(signature, 700)

    store.script = mend_after_one_reply
    assert_loads(digests, URL, *signed_by())


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (PUBLISHER.private_pem, "is a private key"),
        (Party("CN=Acme", kind="rsa").public_pem, "P-256"),
        (PUBLISHER.public_pem[:80], "not a public key"),
        ("", "not a public key"),
    ],
    ids=["private", "rsa", "cut short", "empty"],
)
def test_a_wrong_key_is_refused_before_any_request_and_is_not_repeated(store, digests, text, words):
    Path("key.pem").write_text(text)
    said = fails("invalid_argument", "load", URL, "--signed-by", "key.pem")
    with pytest.raises(InvalidArgumentError, match=words) as raised:
        mega_loader.prefetch(URL, signed_by=text)
    assert words in said and not store.log
    assert not any(line in said + str(raised.value) for line in text.splitlines()[1:-1])


def test_a_key_in_place_of_its_path_is_not_repeated(digests):
    said = fails("invalid_argument", "load", URL, MEGA_SIGNED_BY=PUBLISHER.private_pem)
    assert "MEGA_SIGNED_BY" in said and PUBLISHER.private_pem.splitlines()[1] not in said
    assert "absent.pem" in fails("not_found", "load", URL, MEGA_SIGNED_BY="absent.pem")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_files_that_windows_has_saved_are_read(folder, digests, encoding):
    signature = sign_model(folder)
    signature.write_text(json.dumps(json.loads(signature.read_text()), indent=2), encoding, newline="\r\n")
    Path("key.pem").write_text(f"# The publisher's key\n{PUBLISHER.public_pem}", encoding, newline="\r\n")
    assert_loads(digests, URL, "--signed-by", "key.pem")


def test_the_key_can_be_a_setting_which_python_can_turn_off(folder, digests, monkeypatch, tmp_path):
    (tmp_path / "settings").mkdir()
    (tmp_path / "settings/key.pem").write_text(PUBLISHER.public_pem)
    (tmp_path / "settings/mega.json").write_text('{"signed_by": "key.pem"}')
    fails("access_denied", "load", URL, MEGATENSORS_CONFIG="settings/mega.json")
    monkeypatch.setenv("MEGA_SIGNED_BY", "settings/key.pem")
    with pytest.raises(AccessDeniedError, match="is not signed"):
        mega_loader.prefetch(URL)
    assert contents(mega_loader.prefetch(URL, signed_by=False)) == contents(folder)

    sign_model(folder)
    assert_loads(digests, URL)
    fails("access_denied", "load", URL, *signed_by(STRANGER))
    for key in (Path("settings/key.pem"), "settings/key.pem", PUBLISHER.public_pem, PUBLISHER.public_pem.encode()):
        assert hash_arrays(mega_loader.load_state_dict(URL, framework="numpy", signed_by=key)) == hashes(digests)


# What a signature may look like


@pytest.mark.parametrize("algorithm", ["sha256", "blake2", "blake3"])
@pytest.mark.parametrize("parts", [{}, {"shard_size": 1_000_000}], ids=["files", "shards"])
def test_each_hash_and_serialization_is_checked(folder, algorithm, parts):
    digests = write_model(folder, shards=1, tensors=2, size=2_500_000)
    sign_model(folder, hashing_algorithm=algorithm, **parts)
    assert_loads(digests, URL, *signed_by())
    mega("manifest", folder)
    assert_loads(digests, URL, *signed_by())
    flip_byte(folder / shard_name(1, 1), BLOCK + 5)
    mega("manifest", folder)
    assert shard_name(1, 1) in fails("corrupt", "load", folder, *signed_by())


def test_a_file_that_the_signer_ignored_is_refused_unless_it_is_left_out(folder, digests):
    (folder / "README.md").write_text("Hello")
    (folder / ".gitattributes").write_text("*.bin lfs")
    sign_model(folder, ignore=["README.md"])
    assert "`README.md`" in fails("access_denied", "prefetch", URL, *signed_by())
    assert "README.md" not in contents(prefetch(URL, *signed_by(), "--exclude-files", "README.md"))
    flags = ["--all", "--exclude-files", "README.md"]
    assert "`.gitattributes`" in fails("access_denied", "prefetch", URL, *signed_by(), *flags)


def test_signed_files_that_mega_would_leave_out_may_be_missing(folder, digests, tmp_path):
    for name in ("optimizer.pt", "checkpoint-5/config.json", "pytorch_model.bin", "onnx/model.onnx"):
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text("left out")
    mega("manifest", folder)
    sign_model(folder)
    copy = prefetch(URL, "--to", "copy", *signed_by())
    assert not (copy / "pytorch_model.bin").exists()
    assert_loads(digests, copy, *signed_by())
    assert prefetch(copy, *signed_by()) == copy
    assert "optimizer.pt" in fails("not_found", "prefetch", copy, "--all", *signed_by())


def test_a_choice_of_files_needs_only_those(folder, digests):
    (folder / "tokenizer.json").write_text("{}")
    sign_model(folder)
    (folder / "tokenizer.json").unlink()
    (folder / "evil.py").write_text("import os")
    for flags, names in [
        (["--files", "config.json"], {"config.json"}),
        (["--files", shard_name(1, 2)], {shard_name(1, 2)}),
        (["--exclude-files", "{tok,evil}*"], contents(folder).keys() - {"evil.py"}),
    ]:
        assert contents(prefetch(URL, *flags, *signed_by())).keys() == names


def test_a_single_file_can_be_signed(folder, digests):
    sign_model(folder / shard_name(1, 2))
    assert checked_by(load(URL + shard_name(1, 2), *signed_by())) == {"signature"}
    assert shard_name(2, 2) in fails("access_denied", "load", URL + shard_name(2, 2), *signed_by())


def test_a_component_is_checked_by_the_signature_above_it(folder):
    digests = write_model(folder / "unet", shards=2, tensors=1, size=100)
    write_model(folder / "vae", shards=2, tensors=1, size=100, seed=1)
    (folder / "model_index.json").write_text(json.dumps({"unet": ["a", "b"], "vae": ["a", "b"]}))
    sign_model(folder)
    assert len(load(URL, *signed_by())["tensors"]) == 4
    for source, env in [(f"{URL}unet", {}), (f"{URL}unet", {"MEGA_OFFLINE": 1}), (folder / "unet", {})]:
        assert_loads(digests, source, *signed_by(), **env)
    shutil.rmtree(folder / "unet")
    shutil.copytree(folder / "vae", folder / "unet")
    assert "unet/" in fails("corrupt", "load", f"{URL}unet", *signed_by())


def test_a_folder_that_mega_cannot_load_is_checked_too(folder):
    folder.mkdir()
    for name in ("config.json", "model.onnx", "extra.onnx"):
        (folder / name).write_text(name)
    sign_model(folder, LEAF)
    assert contents(prefetch(URL, *roots())) == contents(folder)
    (folder / "extra.onnx").unlink()
    assert "extra.onnx" in fails("not_found", "prefetch", URL, *roots())


@pytest.mark.parametrize("has_etags", [True, False])
def test_a_server_without_listings_is_listed_by_the_signature(store, folder, digests, has_etags):
    (folder / "modeling.py").write_text("pass")
    sign_model(folder)
    store.set(no_etag=not has_etags)
    assert_loads(digests, f"{store.url}/models/m/", *signed_by())
    assert contents(prefetch(f"{store.url}/models/m/", *signed_by())) == contents(folder)


def test_a_conversion_leaves_the_signature_out(folder, digests):
    sign_model(folder)
    assert SIGNATURE in mega("convert", URL, "out", *signed_by())["left_out"]
    assert load("out")["tensors"] == digests and not Path("out", SIGNATURE).exists()


def test_from_pretrained_checks_the_tokenizer_and_the_weights(folder, no_hub_client, monkeypatch):
    import transformers
    from support.llamas import write_llama

    expected = write_llama(folder).state_dict()
    sign_model(folder)
    monkeypatch.setenv("MEGA_SIGNED_BY", str(signed_by()[1]))
    loaded = mega_loader.from_pretrained(transformers.LlamaForCausalLM, URL, device="cpu").state_dict()
    assert all(tensor.equal(loaded[name]) for name, tensor in expected.items())
    assert mega_loader.from_pretrained(transformers.AutoTokenizer, URL).encode("w0") == [3]
    (folder / "tokenizer.json").write_text((folder / "tokenizer.json").read_text().replace("w0", "x0"))
    for source in (URL, folder):
        with pytest.raises(mega_loader.CorruptError, match=r"tokenizer\.json"):
            mega_loader.from_pretrained(transformers.AutoTokenizer, source)


# The cache


@pytest.mark.parametrize("has_manifest", [False, True])
def test_a_cached_version_is_verified_without_the_store(store, folder, digests, has_manifest):
    if has_manifest:
        mega("manifest", folder)
    sign_model(folder)
    version = load(URL, *signed_by())["version"]
    assert_loads(digests, URL, *signed_by(), MEGA_OFFLINE=1)
    fails("access_denied", "load", URL, *signed_by(STRANGER), MEGA_OFFLINE=1)

    write_model(folder, shards=2, tensors=2, size=20_000, seed=1)
    assert_loads(digests, URL, *signed_by(), "--revision", version)
    fails("access_denied", "load", URL, *signed_by(STRANGER), "--revision", version)
    # A version that is refused does not take the place of the signed one.
    fails("corrupt", "load", URL, *signed_by())
    store.set(down=True)
    assert assert_loads(digests, URL, *signed_by())["stale"]


def test_what_was_cached_without_the_key_is_checked_and_not_fetched_again(store, folder, digests, cache):
    sign_model(folder)
    version = load(URL)["version"]
    assert f"without its `{SIGNATURE}`" in fails("offline", "load", URL, *signed_by(), MEGA_OFFLINE=1)
    store.reset()
    assert_loads(digests, URL, *signed_by(), "--revision", version)
    assert store.asked_for == {f"/models/m/{SIGNATURE}", "/models/m/config.json"}

    shutil.rmtree(cache)
    prefetch(URL)
    assert_loads(digests, URL, *signed_by(), MEGA_OFFLINE=1)
    assert contents(prefetch(URL, *signed_by(), MEGA_OFFLINE=1)) == contents(folder)


def test_removing_a_model_leaves_nothing_of_its_signature(folder, digests, cache):
    sign_model(folder)
    load(URL, *signed_by())
    assert len(list(cache.glob("v1/models/*/*"))) == 2
    mega("cache", "rm", URL)
    assert not list(cache.glob("v1/models/*/*")) and not list(cache.glob("v1/*/*/data"))


# What it costs


def hashed(loaded):
    return loaded["stats"]["hashing"]["bytes"]


def test_a_signed_manifest_costs_no_second_pass(store, model, tmp_path):
    mega("manifest", model.folder)
    sign_model(model.folder)
    unsigned = {"MEGA_CACHE_DIR": tmp_path / "unsigned"}
    for more_requests in ({f"/models/llama/{SIGNATURE}", "/models/llama/config.json"}, set()):
        store.reset()
        plain, asked = load(model.url, **unsigned), store.asked_for
        store.reset()
        signed = assert_loads(model.digests, model.url, *signed_by())
        assert store.asked_for == asked | more_requests
        assert model.size <= hashed(signed) < hashed(plain) + 10_000


def test_a_part_needs_only_its_blocks_if_the_manifest_is_signed(store, model, tmp_path):
    wanted = {"layers.2.w0": model.digests["layers.2.w0"]}
    for is_signed in (False, True):
        sign_model(model.folder)
        mega("manifest", model.folder)
        if is_signed:
            sign_model(model.folder)
        store.reset()
        cache = tmp_path / f"cache-{is_signed}"
        assert_loads(wanted, model.url, "--include", "layers.2.w0", *signed_by(), MEGA_CACHE_DIR=cache)
        assert store.moved == pytest.approx(BLOCK if is_signed else model.size, abs=100_000)


@pytest.mark.parametrize("has_manifest", [False, True])
def test_a_file_is_hashed_whole_only_once(store, model, has_manifest):
    sign_model(model.folder)
    if has_manifest:
        mega("manifest", model.folder)
    assert hashed(assert_loads(model.digests, model.url, *signed_by())) >= 2 * model.size
    assert store.moved < model.size + 300_000
    store.reset()
    # What is left is the CRC of each block, and without a manifest once more of the block that has the header.
    assert hashed(assert_loads(model.digests, model.url, *signed_by())) < 1.5 * model.size
    assert not store.asked_for


# Pushing


def push_then_sign(site, node, trainer, *flags):
    """As the guide does it. Returns the version."""
    version = node.push(trainer, site.source, *flags)["version"]
    (trainer.folder / MANIFEST).write_bytes(site.get(MANIFEST))
    site.put(SIGNATURE, sign_model(trainer.folder).read_bytes())
    return version


@pytest.mark.parametrize("is_patch_only", [False, True])
def test_each_pushed_version_is_signed_and_comes_as_a_patch(site, tmp_path, is_patch_only):
    flags = ["--patch-only"] if is_patch_only else ["--base", site.source]
    trainer = Trainer(tmp_path / "model", tensors=2)
    writer, reader = Node(site, tmp_path / "writer"), Node(site, tmp_path / "reader")
    push_then_sign(site, writer, trainer)
    assert reader.load(site.source, *signed_by())["tensors"] == trainer.digests
    for _ in range(2):
        version = push_then_sign(site, writer, trainer.step(), *flags)
        loaded = reader.load(site.source, *signed_by())
        assert loaded["tensors"] == trainer.digests and checked_by(loaded) == {"signature"}
        assert loaded["version"] == version and loaded["down"] < trainer.size / 20
        # The manifest lists the signature before this one, which is no damage.
        assert contents(prefetch(site.source, **reader.env))[SIGNATURE] == site.get(SIGNATURE)
        mega("verify", site.source, *signed_by(), **reader.env)


def test_a_promotion_takes_the_signature_along_and_keeps_the_version(site, tmp_path):
    trainer, node = Trainer(tmp_path / "model", tensors=2), Node(site, tmp_path / "cache")
    version = push_then_sign(site, node, trainer)
    promoted = mega("push", site.source, f"{site.source}prod/", *signed_by(), **node.env)
    assert promoted["version"] == version and "warning" not in promoted["stderr"]
    assert site.get(f"prod/{MANIFEST}") != site.get(MANIFEST) and site.get(f"prod/{SIGNATURE}") == site.get(SIGNATURE)
    loaded = assert_loads(trainer.digests, f"{site.source}prod/", *signed_by(), **node.env)
    assert hashed(loaded) >= 2 * trainer.size


def test_a_push_checks_the_files_that_only_it_takes(folder, digests):
    (folder / "pytorch_model.bin").write_text("another copy")
    sign_model(folder)
    mega("push", folder, "first", *signed_by())
    shutil.copy(Path("first", MANIFEST), folder)
    mega("push", URL, "second", *signed_by())
    assert "pytorch_model.bin" in contents("second")
    (folder / "pytorch_model.bin").write_text("another cops")
    mega("manifest", folder)
    for source in (URL, folder):
        assert "pytorch_model.bin" in fails("corrupt", "push", source, "third", *signed_by())
    assert not Path("third").exists()
