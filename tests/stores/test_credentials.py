"""Credentials, region and endpoint, found as the AWS CLI finds them."""

import hashlib
import itertools
import json
import re
import sys
import time

import pytest
from servers.wire import open_site
from support.command import fails, load, mega
from support.models import write_model

pytestmark = pytest.mark.alone


@pytest.fixture
def aws(store, tmp_path, monkeypatch):
    """An empty ~/.aws, and only the endpoint in the environment."""
    for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_REGION", "AWS_DEFAULT_REGION"):
        monkeypatch.delenv(name)
    (tmp_path / "home/.aws").mkdir()
    return tmp_path / "home/.aws"


def signers(store):
    """The key and region of the requests since the last call."""
    signatures = [request.headers.get("authorization", "") for request in store.log]
    store.reset()
    return {re.search(r"Credential=(\w+)/\d+/([\w-]+)/|$", signature).groups() for signature in signatures}


def test_the_environment_beats_the_profile(store, model, aws):
    (aws / "credentials").write_text(
        "[default]\naws_access_key_id = DEFAULT\naws_secret_access_key = s\n"
        "[other]\naws_access_key_id = OTHER\naws_secret_access_key = s\n"
    )
    (aws / "config").write_text("[profile other]\nregion = eu-north-1\n")
    for env, expected in [
        ({}, ("DEFAULT", "us-east-1")),
        ({"AWS_PROFILE": "other"}, ("OTHER", "eu-north-1")),
        ({"AWS_PROFILE": "other", "AWS_REGION": "ap-south-1"}, ("OTHER", "ap-south-1")),
        ({"AWS_ACCESS_KEY_ID": "ENV", "AWS_SECRET_ACCESS_KEY": "s"}, ("ENV", "us-east-1")),
    ]:
        assert load(model.url, **env)["tensors"] == model.digests
        assert signers(store) == {expected}


def test_the_endpoint_comes_from_the_flag_the_environment_or_the_profile(store, model, aws):
    wrong = "http://127.0.0.1:1"
    load(model.url, "--anonymous", "--endpoint-url", store.url, AWS_ENDPOINT_URL_S3=wrong)
    assert signers(store) == {(None, None)}
    (aws / "credentials").write_text("[default]\naws_access_key_id = KEY\naws_secret_access_key = s\n")
    (aws / "config").write_text(f"[default]\nendpoint_url = {wrong}\n")
    load(model.url, AWS_ENDPOINT_URL_S3=store.url, AWS_ENDPOINT_URL=wrong)
    assert signers(store) == {("KEY", "us-east-1")}
    (aws / "config").write_text(f"[default]\nendpoint_url = {store.url}\n")
    load(model.url, AWS_ENDPOINT_URL="")
    assert signers(store) == {("KEY", "us-east-1")}


def test_a_credential_process_is_run_once_for_each_expiry(store, model, aws):
    (aws / "issue.py").write_text(
        "import json, pathlib\n"
        f"log = pathlib.Path({str(aws / 'runs')!r})\n"
        "with log.open('a') as file: file.write('x')\n"
        "key = 'KEY' + log.read_text()\n"
        "print(json.dumps({'Version': 1, 'AccessKeyId': key, 'SecretAccessKey': 's', 'SessionToken': key}))\n"
    )
    (aws / "config").write_text(f"[default]\ncredential_process = {sys.executable} {aws / 'issue.py'}\n")

    def expire(handler):
        is_old = handler.asked.headers["x-amz-security-token"] == "KEYx"
        return is_old and handler.asked.is_bulk and handler.refuse(400, "ExpiredToken")

    store.script = expire
    assert load(model.url)["tensors"] == model.digests
    assert (aws / "runs").read_text() == "xx"


def test_short_lived_keys_are_renewed_in_mid_load_once_for_all_requests(store, aws):
    life, digests = 1.6, write_model(store.root / "models/m", shards=8, tensors=1, size=200_000)
    (aws / "issue.sh").write_text(
        f"end=$(date -d '{life} seconds' +%s.%N); echo $end >> {aws / 'runs'}\n"
        'printf \'{"Version": 1, "AccessKeyId": "K", "SecretAccessKey": "s", "SessionToken": "%s", '
        '"Expiration": "%s"}\' $end $(date -ud @$end +%FT%T.%NZ)\n'
    )
    (aws / "config").write_text(f"[default]\ncredential_process = sh {aws / 'issue.sh'}\n")

    def check_after_a_pause(handler):
        time.sleep(0.5)
        return float(handler.asked.headers["x-amz-security-token"]) < time.time() and handler.refuse(
            400, "ExpiredToken"
        )

    store.script = check_after_a_pause
    assert load("s3://models/m", MEGA_CONCURRENCY=4)["tensors"] == digests
    ends = list(map(float, (aws / "runs").read_text().split()))
    assert len(ends) > 1 and all(later - end > life / 2 for end, later in itertools.pairwise(ends))


@pytest.fixture
def sso(store, aws, monkeypatch):
    """A login that the store, as the SSO portal, exchanges for keys. Returns the login's file."""
    monkeypatch.setenv("AWS_ENDPOINT_URL_SSO", store.url)
    login = aws / f"sso/cache/{hashlib.sha1(b'work').hexdigest()}.json"
    login.parent.mkdir(parents=True)
    login.write_text(json.dumps({"accessToken": "hunter2", "expiresAt": "2100-01-01T00:00:00Z"}))
    keys = {"accessKeyId": "SSO", "secretAccessKey": "s", "sessionToken": "t", "expiration": 4_000_000_000_000}

    def portal(handler):
        is_logged_in = handler.asked.headers.get("x-amz-sso_bearer_token") == "hunter2"
        return is_logged_in and handler.answer({"roleCredentials": keys})

    store.script = portal
    return login


SSO = (
    "sso_session = work\nsso_account_id = 1\nsso_role_name = reader\n"
    "[sso-session work]\nsso_region = moon-1\nsso_start_url = http://127.0.0.1:1/start\n"
)
METHODS = {
    "SSO": ("config", SSO),
    "SHARED": ("credentials", "aws_access_key_id = SHARED\naws_secret_access_key = s\n"),
    "PROCESS": (
        "config",
        """credential_process = echo '{"Version": 1, "AccessKeyId": "PROCESS", "SecretAccessKey": "s"}'\n""",
    ),
    "CONFIG": ("config", "aws_access_key_id = CONFIG\naws_secret_access_key = s\n"),
}


@pytest.mark.parametrize("first", METHODS)
def test_the_methods_of_a_profile_rank_as_in_the_aws_cli(store, model, aws, sso, first):
    for name in ("config", "credentials"):
        ranked = list(METHODS.values())[list(METHODS).index(first) :]
        (aws / name).write_text("[default]\n" + "".join(text for file, text in reversed(ranked) if file == name))
    mega("inspect", model.url)
    assert signers(store) - {(None, None)} == {(first, "us-east-1")}


def test_web_identity_in_the_environment_beats_the_profiles_keys(store, model, aws):
    keys = "<AccessKeyId>WEB</AccessKeyId><SecretAccessKey>s</SecretAccessKey><SessionToken>t</SessionToken>"
    reply = (
        "<AssumeRoleWithWebIdentityResponse><AssumeRoleWithWebIdentityResult>"
        f"<Credentials>{keys}<Expiration>2100-01-01T00:00:00Z</Expiration></Credentials>"
        "</AssumeRoleWithWebIdentityResult></AssumeRoleWithWebIdentityResponse>"
    )

    def sts(handler):
        handler.rfile.read(int(handler.headers["Content-Length"]))
        handler.answer(reply.encode(), "text/xml")

    store.RequestHandlerClass = type("WithSts", (store.RequestHandlerClass,), {"do_POST": sts})
    (aws / "token").write_text("madeup")
    env = {"AWS_WEB_IDENTITY_TOKEN_FILE": aws / "token", "AWS_ROLE_ARN": "arn:aws:iam::123456789012:role/reader"}
    for profile in ("", METHODS["SHARED"][1]):
        (aws / "credentials").write_text(f"[default]\n{profile}")
        mega("inspect", model.url, AWS_ENDPOINT_URL_STS=store.url, **env)
        assert signers(store) == {("WEB", "us-east-1")}


def test_an_sso_login_that_has_ended_is_named(store, model, aws, sso):
    (aws / "config").write_text(f"[default]\n{SSO}")
    sso.write_text(sso.read_text().replace("2100", "2000"))
    expired = fails("access_denied", "load", model.url)
    sso.unlink()
    for message in (expired, fails("access_denied", "load", model.url)):
        assert "sso" in message.lower() and "log in again" in message and "hunter2" not in message
    assert not store.log


def test_container_credentials_are_used(store, model, aws):
    keys = {"AccessKeyId": "POD", "SecretAccessKey": "s", "Token": "t", "Expiration": "2100-01-01T00:00:00Z"}
    store.script = lambda handler: handler.path == "/keys" and handler.answer(keys)
    assert load(model.url, AWS_CONTAINER_CREDENTIALS_FULL_URI=f"{store.url}/keys")["tensors"] == model.digests
    assert signers(store) == {(None, None), ("POD", "us-east-1")}


def test_missing_credentials_are_explained(model, aws):
    assert "--anonymous" in fails("access_denied", "load", model.url)


def test_a_bucket_in_another_region_is_signed_for_again(store, model):
    def insist(handler):
        is_right = "/eu-west-3/" in handler.asked.headers["authorization"]
        return not is_right and handler.refuse(301, "PermanentRedirect", {"x-amz-bucket-region": "eu-west-3"})

    store.script = insist
    loaded = load(model.url)
    assert loaded["tensors"] == model.digests and loaded["stats"]["retries"] == 1
    assert not any("accept-encoding" in request.headers["authorization"] for request in store.log)


def test_a_region_that_does_not_help_is_named(store, model):
    moved = {"x-amz-bucket-region": "eu-west-3"}
    store.script = lambda handler: handler.asked.is_bulk and handler.refuse(301, "PermanentRedirect", moved)
    assert "the bucket is in eu-west-3" in fails("invalid_argument", "load", model.url)
    store.script = None
    assert load(model.url)["tensors"] == model.digests


def test_each_way_to_miss_a_bucket_has_its_own_error(store, model, aws):
    def failure(kind, source, *words, endpoint=store.url, key="GOOD", **env):
        keys = {"AWS_ACCESS_KEY_ID": key, "AWS_SECRET_ACCESS_KEY": "hunter2", "AWS_SESSION_TOKEN": "hunter2"}
        message = fails(kind, "load", source, AWS_ENDPOINT_URL=endpoint, **keys, **env)
        assert all(word in message for word in (source, endpoint.split("//")[1], *words)), message
        assert "hunter2" not in message
        return message

    def check(handler):
        if "=BAD/" in handler.asked.headers["authorization"]:
            return handler.refuse(403, "InvalidAccessKeyId")
        return handler.path.startswith("/hosted") and handler.refuse(403, "SecondLevelDomainForbidden")

    store.script, who = check, "credentials from the environment"
    failure("access_denied", model.url, "403", "access key", who, key="BAD")
    failure("not_found", "s3://absent/x/", "404", "bucket of", who)
    failure("not_found", model.url + "absent.safetensors", "404 NoSuchKey", who)
    # Through a proxy, so that no name has to be resolved.
    (aws / "config").write_text("[default]\ns3 =\n  addressing_style = virtual\n")
    proxy = {"endpoint": "http://localhost:1", "http_proxy": store.url, "HTTP_PROXY": store.url}
    failure("not_found", model.url, "models.localhost", "404", "addressing", who, **proxy, NO_PROXY="", no_proxy="")
    (aws / "config").unlink()
    failure("access_denied", "s3://hosted/x/", "403", "addressing", who)


def test_a_profile_applies_to_every_request_and_a_proxy_may_change_the_encoding(minio, aws, tmp_path, monkeypatch):
    digests = write_model(tmp_path / "model", size=50_000)
    for name in minio.env:
        monkeypatch.delenv(name, raising=False)
    with open_site(minio) as site:
        (aws / "config").write_text(
            f"[default]\nregion = moon-1\nendpoint_url = {site.url.replace('127.0.0.1', 'localhost')}\n"
            f"aws_access_key_id = {minio.env['AWS_ACCESS_KEY_ID']}\n"
            f"aws_secret_access_key = {minio.env['AWS_SECRET_ACCESS_KEY']}\n"
            "s3 =\n  addressing_style = path\n"
        )
        site.script = lambda exchange: exchange.headers.update({"accept-encoding": "br"})
        mega("push", "model", site.source)
        assert load(site.source)["tensors"] == digests
    assert {"list", "get", "put", "part"} <= {exchange.action for exchange in site.log}
    for exchange in site.log:
        assert re.match("AWS4-HMAC-SHA256 .*/moon-1/", exchange.headers["authorization"])
        assert exchange.path.startswith("/models") and exchange.status not in (400, 403)
