"""Credentials, region and endpoint, found as the AWS CLI finds them."""

import re
import sys

import pytest
from support.command import fails, load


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
