"""Encryption, versions, Object Lock and least permissions, on a MinIO that has TLS and a KMS key."""

import base64
import json
import shutil

import boto3
import mega_loader
import pytest
from servers import minio_server
from servers.wire import MANIFEST, PART
from support.command import fails, load, mega, prefetch, run
from support.models import read_digests, shard_name, write_model

KEY, OTHER_KEY = (base64.b64encode(bytes(range(first, first + 32))).decode() for first in (0, 1))
WITH_KEY = {"MEGA_S3_SSE_C_KEY": KEY}
SHARD = shard_name(1, 1)


@pytest.fixture(scope="module")
def _server(tmp_path_factory):
    home = tmp_path_factory.mktemp("minio-tls")
    with minio_server.start(home, tls=True, MINIO_KMS_SECRET_KEY=f"weights:{OTHER_KEY}") as server:
        yield server
    shutil.rmtree(home)


def client(server, service):
    keys = {"aws_access_key_id": minio_server.KEY, "aws_secret_access_key": minio_server.SECRET}
    return boto3.client(service, "us-east-1", endpoint_url=server.url, verify=str(server.authority), **keys)


@pytest.fixture
def s3(_server, monkeypatch):
    for name, value in _server.s3_env().items():
        monkeypatch.setenv(name, value)
    return client(_server, "s3")


@pytest.fixture
def digests(tmp_path):
    return write_model(tmp_path / "model", 1, 1, 200_000)


def keys_below(s3, prefix):
    return [item["Key"] for item in s3.list_objects_v2(Bucket="models", Prefix=f"{prefix}/")["Contents"]]


@pytest.mark.parametrize(
    ("settings", "kind"), [({"sse": "AES256"}, "AES256"), ({"sse_kms_key_id": "weights"}, "aws:kms")], ids=["s3", "kms"]
)
def test_every_object_of_a_push_is_encrypted_as_asked(s3, digests, tmp_path, settings, kind):
    prefix = "-".join(settings)
    (tmp_path / "config.json").write_text(json.dumps({"s3": settings}))
    mega("push", "model", f"s3://models/{prefix}/", MEGATENSORS_CONFIG="config.json")
    heads = [s3.head_object(Bucket="models", Key=key) for key in keys_below(s3, prefix)]
    assert [head["ServerSideEncryption"] for head in heads] == [kind] * 4
    assert all(head.get("SSEKMSKeyId", "").endswith(settings.get("sse_kms_key_id", "")) for head in heads)
    assert load(f"s3://models/{prefix}/")["tensors"] == digests


def test_a_customers_key_writes_copies_and_reads_and_is_never_shown_or_kept(s3, tmp_path, cache):
    digests = write_model(tmp_path / "model", 1, 1, PART + 1_000_000)
    mega("push", "model", "s3://models/plain/")
    shown = []
    for prefix, base in [("own-1", "plain"), ("own-2", "own-1")]:
        pushed = mega("push", "model", f"s3://models/{prefix}/", "--base", f"s3://models/{base}/", "-v", **WITH_KEY)
        assert [file["bytes_uploaded"] for file in pushed["files"]] == [0] * 3
        shown.append(pushed)
    theirs = {"Bucket": "models", "SSECustomerAlgorithm": "AES256", "SSECustomerKey": base64.b64decode(KEY)}
    assert [s3.head_object(Key=key, **theirs)["SSECustomerAlgorithm"] for key in keys_below(s3, "own-2")] == [
        "AES256"
    ] * 4
    assert s3.get_object(Key=f"own-2/{SHARD}", **theirs)["Body"].read() == (tmp_path / "model" / SHARD).read_bytes()

    source = "s3://models/own-2/"
    assert "set MEGA_S3_SSE_C_KEY" in fails("access_denied", "load", source)
    wrong = fails("access_denied", "load", source, MEGA_S3_SSE_C_KEY=OTHER_KEY)
    assert "MEGA_S3_SSE_C_KEY" in wrong and OTHER_KEY not in wrong
    for readable in (source, "s3://models/plain/"):
        shown.append(load(readable, "-v", "--trace", cache / "trace", **WITH_KEY))
        assert shown[-1]["tensors"] == digests and shown[-1]["verified"]
    shown.append(run("doctor", **WITH_KEY))
    kept = b"".join(path.read_bytes() for path in cache.rglob("*") if path.is_file())
    assert KEY not in str(shown) and KEY.encode() not in kept and base64.b64decode(KEY) not in kept


def test_a_push_with_a_customers_key_replaces_a_plain_model(s3, digests, tmp_path):
    mega("push", "model", "s3://models/mixed/")
    new = write_model(tmp_path / "model", 1, 1, 200_000, seed=1)
    mega("push", "model", "s3://models/mixed/", **WITH_KEY)
    assert load("s3://models/mixed/", **WITH_KEY)["tensors"] == new != digests


def test_settings_that_cannot_protect_anything_are_refused_before_any_request(store, digests):
    for settings, words in [
        (WITH_KEY, "without TLS"),
        ({"MEGA_S3_SSE_C_KEY": KEY[4:]}, "32 bytes"),
        (WITH_KEY | {"MEGA_S3_SSE": "aws:kms"}, "cannot be combined"),
        ({"MEGA_S3_SSE": KEY}, "aws:kms:dsse"),
        ({"MEGA_S3_SSE": "AES256", "MEGA_S3_SSE_KMS_KEY_ID": "k"}, "no KMS key"),
        ({"MEGA_S3_SSE_KMS_KEY_ID": "a\nb"}, "KMS_KEY_ID"),
        ({"MEGA_S3_ACL": "owner"}, "bucket-owner-full-control"),
    ]:
        message = fails("invalid_argument", "push", "model", "s3://models/m/", **settings)
        assert words in message and KEY[4:] not in message
    assert not store.log


def test_a_locked_bucket_takes_pushes_and_gives_any_version_of_a_file(s3, digests, tmp_path):
    s3.create_bucket(Bucket="locked", ObjectLockEnabledForBucket=True)
    rule = {"ObjectLockEnabled": "Enabled", "Rule": {"DefaultRetention": {"Mode": "COMPLIANCE", "Days": 1}}}
    s3.put_object_lock_configuration(Bucket="locked", ObjectLockConfiguration=rule)
    mega("push", "model", "s3://locked/m/")
    first = {name: s3.head_object(Bucket="locked", Key=f"m/{name}") for name in (SHARD, "model.safetensors.index.json")}
    assert first[SHARD]["ObjectLockMode"] == "COMPLIANCE"
    old, old_index = (f"s3://locked/m/{name}?versionId={head['VersionId']}" for name, head in first.items())
    new = write_model(tmp_path / "new", 1, 1, 200_000, seed=1)
    mega("push", "new", "s3://locked/m/")

    # The manifest beside it is of the new version.
    for source, expected in [(f"s3://locked/m/{SHARD}", new), (old, digests), ("s3://locked/m/", new)]:
        assert load(source)["tensors"] == expected
    assert load(old, MEGA_OFFLINE=1)["tensors"] == digests
    s3.delete_object(Bucket="locked", Key=f"m/{SHARD}")
    assert read_digests(prefetch(old, MEGA_CACHE_DIR="cold")) == digests
    assert mega_loader.load_state_dict(old, framework="numpy").keys() == digests.keys()

    assert "one file" in fails("access_denied", "load", old_index)
    fails("not_found", "load", old[:-12] + "0" * 12)
    assert "folder" in fails("invalid_argument", "load", "s3://locked/m/?versionId=1")
    assert "versionId" in fails("access_denied", "push", "new", "s3://locked/other?versionId=1")


def test_the_permissions_in_the_manual_are_enough(_server, s3, digests, tmp_path):
    def allowed(**actions_by_prefix):
        statements = []
        for prefix, actions in actions_by_prefix.items():
            resources = ["arn:aws:s3:::models", f"arn:aws:s3:::models/{prefix}/*"]
            statements.append({"Effect": "Allow", "Action": [f"s3:{name}" for name in actions], "Resource": resources})
        policy = json.dumps({"Version": "2012-10-17", "Statement": statements})
        keys = sts.assume_role(RoleArn="arn:x:y:z:0:role/any", RoleSessionName="test", Policy=policy)["Credentials"]
        names = {"AWS_ACCESS_KEY_ID": "AccessKeyId", "AWS_SECRET_ACCESS_KEY": "SecretAccessKey"}
        return {variable: keys[name] for variable, name in (names | {"AWS_SESSION_TOKEN": "SessionToken"}).items()}

    sts, read = client(_server, "sts"), ["GetObject", "ListBucket"]
    write = [*read, "PutObject", "DeleteObject", "AbortMultipartUpload", "ListMultipartUploadParts"]
    write.append("ListBucketMultipartUploads")
    fails("access_denied", "push", "model", "s3://models/a/", **allowed(a=read))
    mega("push", "model", "s3://models/a/", **allowed(a=write))
    copied = mega("push", "model", "s3://models/b/", "--base", "s3://models/a/", **allowed(a=read, b=write))
    assert [file["bytes_uploaded"] for file in copied["files"]] == [0] * 3
    assert load("s3://models/b/", **allowed(b=["GetObject"]))["tensors"] == digests
    assert read_digests(prefetch("s3://models/a/", **allowed(a=read))) == digests
    assert f"b/{MANIFEST}" in keys_below(s3, "b")
