"""Logins to Google Cloud Storage, Azure and WebHDFS, buckets whose reader pays, and what is peculiar to one store."""

import base64
import gzip
import itertools
import json
import re
import time
from urllib.parse import parse_qsl

import mega_loader
import pytest
from azure.storage.blob import generate_blob_sas
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import padding, rsa
from servers.azurite import ACCOUNT
from servers.clouds import SECRET, WRONG, Cloud, each
from servers.tunnel import take_all_https
from servers.wire import JOURNAL, once
from support.command import fails, load, mega, wait_until
from support.models import read_digests, shard_name, write_model

SHARD = shard_name(1, 2)


@pytest.fixture
def digests(tmp_path):
    return write_model(tmp_path / "model", 2, 1, 200_000)


@pytest.fixture
def source(cloud, digests, tmp_path):
    return cloud.upload(tmp_path / "model")


def logins(cloud):
    """The schemes of the requests since the last call."""
    found = {call.headers.get("authorization", "none").split()[0] for call in cloud.log}
    cloud.reset()
    return found


def decoded(text):
    return base64.urlsafe_b64decode(text + "==")


@pytest.fixture(scope="module")
def private_key():
    return rsa.generate_private_key(65537, 2048)


@pytest.fixture
def service_account(cloud, private_key, tmp_path, monkeypatch):
    """The file of an account whose tokens alone the store takes."""

    def accepts(token):
        signed, _, signature = token.rpartition(".")
        private_key.public_key().verify(decoded(signature), signed.encode(), padding.PKCS1v15(), hashes.SHA256())
        header, claims = (json.loads(decoded(part)) for part in signed.split("."))
        assert (header["alg"], header["kid"], claims["iss"], claims["sub"]) == ("RS256", "1", email, email)
        assert re.search("devstorage|cloud-platform", claims["scope"])
        return claims["iat"] <= time.time() < claims["exp"] <= claims["iat"] + 3600

    email, form = "me@example.invalid", (serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8)
    pem = private_key.private_bytes(*form, serialization.NoEncryption()).decode()
    account = {"type": "service_account", "client_email": email, "private_key_id": "1", "private_key": pem}
    (tmp_path / "account.json").write_text(json.dumps(account))
    monkeypatch.delenv("GOOGLE_BEARER_TOKEN")
    cloud.accepts = accepts
    return tmp_path / "account.json"


@each("gs")
def test_a_service_account_signs_its_own_token(cloud, source, digests, service_account):
    assert load(source, GOOGLE_APPLICATION_CREDENTIALS=service_account)["tensors"] == digests
    mega("inspect", source, GOOGLE_SERVICE_ACCOUNT=service_account)
    mega("inspect", source, GOOGLE_SERVICE_ACCOUNT_KEY=service_account.read_text())
    cloud.accepts = SECRET.__eq__
    mega("inspect", source, GOOGLE_APPLICATION_CREDENTIALS=service_account, GOOGLE_BEARER_TOKEN=SECRET + "\n")


@each("gs")
def test_a_service_account_signs_again_when_its_token_is_refused(cloud, source, digests, service_account):
    def revoke_the_first(call):
        if call.is_bulk and call.headers["authorization"] == cloud.log[0].headers["authorization"]:
            # Tokens that are signed within one second are the same.
            signed_at = json.loads(decoded(call.headers["authorization"].split(".")[1]))["iat"]
            wait_until(lambda: time.time() > signed_at + 1)
            call.refuse(401, "authError")

    cloud.script = revoke_the_first
    assert load(source, GOOGLE_APPLICATION_CREDENTIALS=service_account)["tensors"] == digests


@each("gs")
def test_a_bearer_token_works_beside_a_gcloud_login_of_an_unknown_kind(source, tmp_path):
    (tmp_path / "home/.config/gcloud").mkdir(parents=True)
    (tmp_path / "home/.config/gcloud/application_default_credentials.json").write_text('{"type": "external_account"}')
    mega("inspect", source)


@each("gs")
def test_an_object_that_google_decompresses_is_not_cut_to_its_stored_size(cloud, source):
    config = json.dumps({"labels": list(range(1000))}).encode()
    cloud.put("llama/config.json", gzip.compress(config)).is_gzip = True
    assert "config.json" in fails("unsupported", "prefetch", source)


@each("gs")
def test_a_service_account_that_cannot_be_read_is_named_but_not_shown(cloud, source, service_account):
    account = json.loads(service_account.read_text())
    for text in (json.dumps(account | {"private_key": WRONG}), json.dumps(WRONG), None):
        service_account.write_text(text) if text else service_account.unlink()
        message = fails("access_denied", "load", source, GOOGLE_APPLICATION_CREDENTIALS=service_account)
        assert "GOOGLE_APPLICATION_CREDENTIALS" in message and WRONG not in message
    assert not cloud.log


@each("gs")
def test_an_emulator_gets_no_credentials_but_those_that_are_named(cloud, source, service_account, tmp_path):
    (tmp_path / "home/.config/gcloud").mkdir(parents=True)
    service_account.rename(tmp_path / "home/.config/gcloud/application_default_credentials.json")
    cloud.accepts = lambda token: True
    mega("inspect", source)
    mega("inspect", source, STORAGE_EMULATOR_HOST=cloud.endpoint.removeprefix("http://"))
    mega("inspect", source, STORAGE_EMULATOR_HOST=f"{cloud.endpoint}/")
    mega("inspect", source, "--anonymous", GOOGLE_BEARER_TOKEN=SECRET)
    assert logins(cloud) == {"none"}


@each("gs")
def test_a_bucket_that_keeps_versions_still_gives_the_newest(cloud, source, tmp_path):
    cloud.keeps_versions, new = True, write_model(tmp_path / "new", 2, 1, 200_000, seed=1)
    cloud.script = once(lambda call: call.is_bulk, lambda _: cloud.upload(tmp_path / "new"))
    assert load(source)["tensors"] == new
    assert all("generation" in call.query for call in cloud.log if call.is_bulk)


@pytest.fixture
def account(cloud, monkeypatch):
    """Only the account's name and endpoint are set."""
    monkeypatch.delenv("AZURE_STORAGE_CONNECTION_STRING")
    monkeypatch.setenv("AZURE_STORAGE_ACCOUNT", ACCOUNT)


@each("az")
def test_azure_takes_a_key_a_signature_or_a_token(cloud, source, account):
    cloud.accepts, sas = SECRET.__eq__, cloud.sas("rl")
    connection = f"BlobEndpoint={cloud.endpoint}/{ACCOUNT}/;SharedAccessSignature={sas}"
    for env, scheme in [
        ({"AZURE_STORAGE_KEY": SECRET}, "SharedKey"),
        (
            {"AZURE_STORAGE_ACCOUNT_KEY": SECRET, "AZURE_STORAGE_ACCOUNT_NAME": ACCOUNT, "AZURE_STORAGE_ACCOUNT": ""},
            "SharedKey",
        ),
        ({"AZURE_STORAGE_SAS_TOKEN": sas}, "none"),
        ({"AZURE_STORAGE_SAS_TOKEN": f"?{sas}"}, "none"),
        ({"AZURE_STORAGE_CONNECTION_STRING": connection}, "none"),
        ({"AZURE_STORAGE_TOKEN": SECRET}, "Bearer"),
    ]:
        mega("inspect", source + SHARD, **env)
        assert logins(cloud) == {scheme}, env


@each("az")
def test_a_new_signature_keeps_the_cache_and_no_signature_is_shown(cloud, source, digests, account, cache):
    tokens = [cloud.sas(permission) for permission in ("rl", "rcl", "l")]
    loads = [load(source, "--verbose", AZURE_STORAGE_SAS_TOKEN=token) for token in tokens[:2]]
    assert loads[1]["tensors"] == digests and loads[1]["stats"]["bytes_fetched"] == 0
    message = fails("access_denied", "push", "model", source, AZURE_STORAGE_SAS_TOKEN=tokens[0])
    assert "SAS token" in message
    kept = b"".join(path.read_bytes() for path in cache.rglob("*") if path.is_file())
    assert "sig=" not in message + str(loads) and b"sig=" not in kept


@each("az")
def test_a_public_container_is_read_anonymously(cloud, source, digests):
    fails("access_denied", "load", source, "--anonymous")
    cloud.script = lambda call: call.refuse(409, "PublicAccessNotPermitted")
    fails("access_denied", "load", source, "--anonymous")
    cloud.script = None
    for access in ("blob", "container"):
        cloud.client.set_container_access_policy({}, access)
        assert load(source, "--anonymous")["tensors"] == digests
    assert logins(cloud) == {"none"}


@each("az")
def test_azure_without_credentials_or_an_account_says_what_to_set(cloud, source, account):
    assert "--anonymous" in fails("unreachable", "load", source, MEGA_RETRY_TIMEOUT=0.1)
    nameless = {"AZURE_STORAGE_ACCOUNT": "", "AZURE_STORAGE_ENDPOINT": "", "AZURE_STORAGE_KEY": SECRET}
    assert "AZURE_STORAGE_ACCOUNT" in fails("invalid_argument", "load", source, **nameless)
    broken = fails("access_denied", "load", source, AZURE_STORAGE_KEY="not base64 hunter2!")
    assert "AZURE_STORAGE_KEY" in broken and "hunter2" not in broken and not cloud.log


class Issuer(Cloud):
    """Gives out `token-1`, `token-2` and so on."""

    lifetime = 3600

    def serve(self, call):
        call.form = dict(parse_qsl(call.body.decode()))
        lifetime = {"expires_in": self.lifetime, "expires_on": str(int(time.time()) + self.lifetime)}
        call.answer(200, {"access_token": f"token-{len(self.log)}", "token_type": "Bearer"} | lifetime)


@pytest.mark.parametrize("identity", ["service principal", "workload", "managed"])
@each("az")
def test_an_azure_identity_gets_one_new_token_when_its_token_ends(
    cloud, source, digests, account, tmp_path, monkeypatch, identity
):
    (tmp_path / "assertion").write_text(SECRET)
    cloud.accepts = lambda token: token.startswith("token-")
    cloud.script = lambda call: (
        call.is_bulk and call.headers["authorization"][-2:] == "-1" and call.refuse(401, "InvalidAuthenticationInfo")
    )
    with Issuer(monkeypatch) as issuer:
        url = issuer.open_door().url
        client = {"AZURE_CLIENT_ID": "client", "AZURE_TENANT_ID": "tenant", "AZURE_AUTHORITY_HOST": url}
        env = {
            "service principal": client | {"AZURE_CLIENT_SECRET": SECRET},
            "workload": client | {"AZURE_FEDERATED_TOKEN_FILE": tmp_path / "assertion"},
            "managed": {"IDENTITY_ENDPOINT": f"{url}/msi/token", "IDENTITY_HEADER": SECRET},
        }
        assert load(source, **env[identity])["tensors"] == digests
    assert len(issuer.log) == 2
    for call in issuer.log:
        assert call.path == ("/msi/token" if identity == "managed" else "/tenant/oauth2/v2.0/token")
        assert SECRET in (*call.form.values(), call.headers.get("x-identity-header"))


@pytest.mark.parametrize(("cloud", "faults"), [("gs", [None] * 6), ("az", [None, 404, 410])], indirect=["cloud"])
def test_a_metadata_server_that_starts_late_is_waited_for(cloud, source, digests, monkeypatch, tmp_path, faults):
    def start_late(call):
        if len(issuer.log) <= len(faults):
            status = faults[len(issuer.log) - 1]
            call.answer(status) if status else call.drop()

    cloud.accepts = lambda token: token.startswith("token-")
    # An emulator would get no token from the metadata server, so Google goes by its own name.
    take_all_https(cloud.doors[0], monkeypatch, tmp_path)
    for name in ("STORAGE_EMULATOR_HOST", "GOOGLE_BEARER_TOKEN", "AZURE_STORAGE_CONNECTION_STRING"):
        monkeypatch.delenv(name, raising=False)
    with Issuer(monkeypatch) as issuer:
        url, issuer.script = issuer.open_door().url, start_late
        env = dict.fromkeys(["GCE_METADATA_HOST", "GCE_METADATA_IP"], url.removeprefix("http://"))
        env["IDENTITY_ENDPOINT"] = url
        assert load(source, **env)["tensors"] == digests and len(issuer.log) == len(faults) + 1
        # A machine that has no identity is told so at once.
        issuer.script = lambda call: call.answer(404 if cloud.kind == "gs" else 400)
        assert "--anonymous" in fails("access_denied", "load", source, **env)
        assert len(issuer.log) <= len(faults) + 3


@each("az")
def test_a_signature_for_one_blob_opens_that_blob(cloud, source, account, tmp_path):
    name = f"llama/{SHARD}"
    sas = generate_blob_sas(ACCOUNT, cloud.container, name, account_key=SECRET, permission="r", expiry="2100-01-01")
    # Azurite has another code for this than Azure.
    cloud.script = lambda call: call.path.endswith(name) or call.refuse(403, "AuthenticationFailed")
    assert load(source + SHARD, AZURE_STORAGE_SAS_TOKEN=sas)["tensors"] == read_digests(tmp_path / "model" / SHARD)
    message = fails("access_denied", "load", source + shard_name(2, 2), AZURE_STORAGE_SAS_TOKEN=sas)
    assert "only the blob" in message and "the store says: Refused by the test" in message


@each("az")
def test_a_push_replaces_blobs_whose_blocks_another_tool_has_named(cloud, digests, tmp_path):
    names = sorted(path.name for path in (tmp_path / "model").iterdir())
    for name, length, is_committed in zip(names, [5, 36, 64, 48], [True, True, True, False], strict=True):
        blob = cloud.client.get_blob_client(f"llama/{name}")
        blob.stage_block("x" * length, b"{}")
        if is_committed:
            blob.commit_block_list(["x" * length])
    mega("push", "model", cloud.url("llama/"), "--force")
    assert cloud.files() == {name: (tmp_path / "model" / name).read_bytes() for name in names}


@each("gs")
def test_googles_own_words_name_the_permission_and_never_the_token(cloud, source):
    denial = "ci@example.iam.gserviceaccount.com does not have storage.objects.create access to the object."
    cloud.script = lambda call: call.is_write and cloud.refuse(call, 403, "AccessDenied", f"{denial} {SECRET}")
    message = fails("access_denied", "push", "model", cloud.url("copy"))
    assert denial in message and SECRET not in message


@each("gs")
def test_a_store_that_takes_one_write_a_second_to_an_object_refuses_only_one(cloud, digests):
    def limit(call):
        if call.action in ("put", "delete"):
            if time.monotonic() < free_at.get(call.path, 0):
                return call.refuse(429, "SlowDown")
            call.forward()
            if call.status < 300:
                free_at[call.path] = time.monotonic() + 1
        return None

    free_at, cloud.script = {}, limit
    mega("push", "model", cloud.url("llama/"))
    assert [call.name for call in cloud.log if call.status == 429] in ([JOURNAL], [])
    assert load(cloud.url("llama/"))["tensors"] == digests


@each("gs")
def test_a_long_push_renews_its_journal_less_often(cloud, digests):
    def hold_the_completions(call):
        if call.action == "put" and call.name == JOURNAL:
            periods.append(json.loads(call.body)["lease_ms"])
        elif call.action == "complete":
            wait_until(lambda: periods[-1] > 400)

    periods, cloud.script = [], hold_the_completions
    mega("push", "model", cloud.url("llama/"), MEGA_STALL_TIMEOUT=0.3)
    assert periods[0] == 300 and periods == sorted(periods) and 400 < periods[-1] <= 1200


@each("az")
def test_a_token_near_its_end_is_renewed_in_mid_load(cloud, source, digests, account, monkeypatch):
    cloud.accepts = lambda token: token.startswith("token-")
    cloud.script = once(lambda call: True, lambda _: time.sleep(0.3))
    with Issuer(monkeypatch) as issuer:
        issuer.lifetime = 30
        assert load(source, IDENTITY_ENDPOINT=issuer.open_door().url)["tensors"] == digests
    assert cloud.log[0].headers["authorization"] != cloud.log[-1].headers["authorization"]


@each("webhdfs")
def test_the_hdfs_user_comes_from_the_url_or_the_environment(cloud, source, monkeypatch):
    def users(source, *arguments, **env):
        cloud.reset()
        mega("inspect", source, *arguments, **env)
        return {(call.query.get("user.name"), call.query.get("delegation")) for call in cloud.log}

    cloud.accepts = lambda query: True
    assert users(source, HADOOP_USER_NAME="env") == {(None, SECRET)}
    monkeypatch.delenv("WEBHDFS_TOKEN")
    assert users(source, HADOOP_USER_NAME="a b&c") == {("a b&c", None)}
    assert users(source.replace("://", "://url@"), HADOOP_USER_NAME="env") == {("url", None)}
    assert users(source, "--anonymous", WEBHDFS_TOKEN=SECRET) == {(None, None)}
    cloud.accepts = lambda query: False
    message = fails("access_denied", "load", source, HADOOP_USER_NAME="stranger")
    assert "AccessControlException" in message and "stranger" in message


@each("webhdfs")
def test_a_file_that_is_rewritten_under_its_hdfs_id_is_noticed(cloud, source, tmp_path):
    write_model(tmp_path / "new", 2, 1, 200_000, seed=1)
    load(source + SHARD)
    file = cloud.objects[f"llama/{SHARD}"]
    file.data, file.time = (tmp_path / "new" / SHARD).read_bytes(), file.time + 1
    assert load(source + SHARD)["tensors"] == read_digests(tmp_path / "new" / SHARD)


@each("webhdfs")
def test_a_namenode_that_is_starting_is_waited_for_and_a_standby_is_named(cloud, source, digests):
    turns = itertools.count()
    cloud.script = lambda call: next(turns) < 2 and call.refuse(403, "RetriableException")
    assert load(source)["tensors"] == digests
    cloud.script = lambda call: call.refuse(403, "StandbyException")
    assert "Standby" in fails("unreachable", "load", source, MEGA_CACHE_DIR="cold", MEGA_RETRY_TIMEOUT=0.1)


@each("webhdfs")
def test_a_datanode_that_fails_is_replaced_by_asking_the_namenode_again(cloud, source, digests):
    broken = cloud.datanode

    def fail(call):
        with cloud.lock:
            cloud.datanode = cloud.open_door() if cloud.datanode is broken else cloud.datanode
        call.drop()

    cloud.script = lambda call: call.door is broken and (call.is_bulk or cloud.datanode is not broken) and fail(call)
    assert load(source)["tensors"] == digests


@each("s3")
def test_every_s3_request_can_say_that_the_requester_pays(cloud, source, digests):
    def insist(call):
        is_signed = "x-amz-request-payer" in call.headers["authorization"]
        if not (is_signed and call.headers["x-amz-request-payer"] == "requester"):
            call.refuse(403, "AccessDenied")

    cloud.script = insist
    assert "--requester-pays" in fails("access_denied", "load", source)
    cloud.log.clear()
    assert load(source, "--requester-pays")["tensors"] == digests
    mega("inspect", source, AWS_REQUEST_PAYER="requester")
    mega("push", "model", cloud.url("v1"), MEGA_REQUESTER_PAYS=1)
    mega("push", "model", cloud.url("v2"), "--base", cloud.url("v1"), "--requester-pays")
    assert {"list", "get", "put", "part", "copy", "complete", "delete"} <= {call.action for call in cloud.log}
    assert 403 not in {call.status for call in cloud.log}


@each("s3")
def test_python_pays_only_when_asked(cloud, source, digests):
    assert mega_loader.load_state_dict(source, framework="numpy", requester_pays=True).keys() == digests.keys()
    assert all("x-amz-request-payer" in call.headers for call in cloud.log)
    cloud.reset()
    mega_loader.prefetch(source)
    assert not any("x-amz-request-payer" in call.headers for call in cloud.log)


@each("gs")
def test_a_google_project_pays_only_when_asked(cloud, source, digests):
    cloud.payer = "payer"
    assert (
        "GOOGLE_CLOUD_QUOTA_PROJECT" in fails("invalid_argument", "load", source, "--requester-pays") and not cloud.log
    )
    for named in (source, source + SHARD):
        assert "--requester-pays" in fails("access_denied", "load", named, GOOGLE_CLOUD_PROJECT="payer")
    assert load(source, "--requester-pays", GOOGLE_CLOUD_PROJECT="payer")["tensors"] == digests
    projects = {"GOOGLE_CLOUD_QUOTA_PROJECT": "payer", "GOOGLE_CLOUD_PROJECT": "other"}
    mega("push", "model", cloud.url("copy"), MEGA_REQUESTER_PAYS=1, **projects)
