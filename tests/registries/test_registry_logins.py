"""Logins to a real registry: passwords, tokens, and Docker's configuration and credential helpers."""

import itertools
import json
import os
import time
from pathlib import Path

import pytest
from registries.clients import Repository, oras_pull, oras_push, tool
from servers import registry
from servers.registry import PASSWORD, REFRESH_TOKEN, USER, basic, save_login
from servers.wire import once
from support.command import fails, load, mega, run
from support.models import tree, write_model

FOLDER = Path("model")


@pytest.fixture
def digests():
    return write_model(FOLDER, 2, 2, 2_300_000)


@pytest.fixture(scope="module")
def _tokens(tmp_path_factory):
    with registry.TokenService(tmp_path_factory.mktemp("tokens")) as service:
        yield service


@pytest.fixture
def tokens(_tokens):
    _tokens.granted, _tokens.expires_in = [], 300
    return _tokens


@pytest.fixture(scope="module")
def _guarded(tmp_path_factory, _tokens):
    home = tmp_path_factory.mktemp("guarded")
    with (
        registry.start(home / "password", registry.with_password(home)) as by_password,
        registry.start(home / "token", _tokens.auth) as by_token,
    ):
        yield {"password": by_password, "token": by_token}


@pytest.fixture
def guarded(request, _guarded):
    """An empty repository of a registry that wants a password, or by default a token."""
    with Repository(_guarded[getattr(request, "param", "token")]) as repository:
        yield repository


either = pytest.mark.parametrize("guarded", ["password", "token"], indirect=True)


@either
def test_the_login_of_oras_opens_pushes_and_loads(guarded, digests, cache):
    assert "config.json" in fails("access_denied", "push", FOLDER, guarded.source)
    tool("oras", "login", "--plain-http", guarded.host, "--username", USER, "--password", PASSWORD)
    runs = [run("push", FOLDER, guarded.source, "--verbose"), run("prefetch", guarded.source, "--verbose")]
    assert [done.returncode for done in runs] == [0, 0]
    assert oras_pull(guarded.source.removeprefix("oci://"), "pulled").items() > tree(FOLDER).items()
    oras_push(guarded.at(":v2").removeprefix("oci://"), FOLDER)
    loaded = load(guarded.at(":v2"), MEGA_CACHE_DIR="cold")
    assert loaded["tensors"] == digests and loaded["stats"]["retries"] == 0

    assert "anonymous" in fails("access_denied", "load", guarded.source, "--anonymous")
    assert "anonymous" in fails("access_denied", "load", guarded.source, MEGA_ANONYMOUS=1)
    save_login(guarded.host, {"auth": basic(USER, "wrongSecret45678")})
    refusal = fails("access_denied", "load", guarded.source)
    assert "401" in refusal and f"docker login {guarded.host}" in refusal
    kept = b"".join(path.read_bytes() for path in cache.rglob("*") if path.is_file())
    shown = "".join(done.stdout + done.stderr for done in runs) + refusal
    sent = {it.headers["authorization"].split()[1] for it in guarded.log if "authorization" in it.headers}
    assert not any(secret in shown or secret.encode() in kept for secret in {PASSWORD, "wrongSecret"} | sent)


def install_helper(monkeypatch, script):
    Path("bin").mkdir(exist_ok=True)
    Path("bin/docker-credential-test").write_text(f"#!/bin/sh\n{script}\n")
    Path("bin/docker-credential-test").chmod(0o755)
    monkeypatch.setenv("PATH", os.path.abspath("bin"), prepend=os.pathsep)


@pytest.mark.parametrize("login", [(USER, PASSWORD), ("<token>", REFRESH_TOKEN)])
def test_a_credential_helper_gives_a_password_or_an_identity_token(guarded, digests, monkeypatch, login):
    answer = json.dumps({"Username": login[0], "Secret": login[1]})
    install_helper(monkeypatch, f"[ \"$1 $(cat)\" = 'get {guarded.host}' ] && echo '{answer}'")
    save_login(guarded.host, credHelpers={guarded.host: "test"})
    mega("push", FOLDER, guarded.source)
    save_login(guarded.host, auths={guarded.host: {}}, credsStore="test")
    assert load(guarded.source)["tensors"] == digests


def test_a_public_model_needs_no_login_even_if_the_helper_is_broken(_guarded, digests, monkeypatch):
    with Repository(_guarded["token"], "public/model") as public:
        save_login(public.host)
        mega("push", FOLDER, public.source)
        install_helper(monkeypatch, f"cat >/dev/null; echo {PASSWORD}; exit 1")
        for helper, words in ("test", "docker-credential-test"), ("absent", "cannot be run"):
            save_login(public.host, credsStore=helper)
            assert load(public.source)["tensors"] == digests
            refusal = fails("access_denied", "push", FOLDER, public.at(":v2"))
            assert words in refusal and PASSWORD not in refusal


def test_one_token_serves_a_load_and_is_renewed_when_it_is_refused_or_old(guarded, digests, tokens):
    save_login(guarded.host)
    mega("push", FOLDER, guarded.source)
    tokens.granted.clear()
    assert load(guarded.source)["tensors"] == digests and len(tokens.granted) == 1

    turns, revoked = itertools.count(), set()

    def revoke_the_first(exchange):
        if "/blobs/" in exchange.path and next(turns) == 2:
            revoked.add(exchange.headers["authorization"])
        if exchange.headers.get("authorization") in revoked:
            exchange.headers["authorization"] = "Bearer revoked"

    guarded.script = revoke_the_first
    assert load(guarded.source, MEGA_CACHE_DIR="revoked")["tensors"] == digests and len(tokens.granted) == 3

    guarded.traffic()
    tokens.expires_in, guarded.script = 1, once(lambda it: "/blobs/" in it.path, lambda _: time.sleep(1))
    assert load(guarded.source, MEGA_CACHE_DIR="old")["tensors"] == digests and len(tokens.granted) >= 5
    assert [it.status for it in guarded.log].count(401) == 1


def test_a_login_is_not_sent_to_a_token_service_without_tls(repository):
    def challenge(exchange):
        exchange.status = 401
        exchange.reply_headers = {"www-authenticate": 'Bearer realm="http://tokens.invalid/",service="registry"'}

    save_login(repository.host)
    repository.script = challenge
    assert "insecure address" in fails("unsupported", "load", repository.source)


@pytest.mark.parametrize("address", [f"{USER}:{PASSWORD}@127.0.0.1:1/m", "127.0.0.1:1", "127.0.0.1:1/Upper:v1"])
def test_a_wrong_address_is_refused_and_not_repeated(address):
    message = fails("invalid_argument", "load", f"oci://{address}")
    assert "oci://registry.example.com/team/llama:v1" in message and PASSWORD not in message


def test_layers_are_mounted_with_a_token_for_both_repositories(guarded, digests):
    save_login(guarded.host)
    mega("push", FOLDER, guarded.source)
    guarded.traffic()
    mega("push", guarded.source, copy := guarded.at("-copy:v1"))
    assert sum(guarded.traffic()) < 200_000
    assert load(copy, MEGA_CACHE_DIR="cold")["tensors"] == digests
