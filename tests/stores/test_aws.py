"""What AWS asks of a client and MinIO does not: its host names, regions, S3 Express, policies and Object Lock."""

import base64
import itertools
import json
import time

import mega_loader
import pytest
from servers.aws import SESSION_TOKEN, Aws
from servers.clouds import SECRET, Cloud, xml
from servers.wire import once
from support.command import checked_by, fails, load, mega
from support.models import read_digests, shard_name, write_model

SHARD = shard_name(1, 2)
EXPRESS = "models--usw2-az1--x-s3"
ACCESS_POINT = "arn:aws:s3:eu-west-1:123456789012:accesspoint/weights"
SWITCHES = {"UseFIPS": "AWS_USE_FIPS_ENDPOINT", "UseDualStack": "AWS_USE_DUALSTACK_ENDPOINT"}


@pytest.fixture
def aws(_minio, monkeypatch, tmp_path):
    with Aws(_minio, monkeypatch, tmp_path) as aws:
        yield aws


@pytest.fixture
def digests(aws, tmp_path):
    """Those of the folder `model`, which the bucket has as `llama/`."""
    digests = write_model(tmp_path / "model", 2, 1, 200_000)
    aws.upload(tmp_path / "model")
    return digests


def actions(aws):
    return {call.action for call in aws.log}


def refusals(aws):
    return [call for call in aws.log if call.status not in (200, 204, 206, 404, 412)]


def test_hosts_and_signatures_are_those_of_botocores_rules(aws, digests):
    def variants(bucket, region):
        return [(bucket, region, switches) for size in range(3) for switches in itertools.combinations(SWITCHES, size)]

    partitions = ["cn-north-1", "eusc-de-east-1", "us-gov-west-1", "us-iso-east-1", "us-isob-east-1", "eu-isoe-west-1"]
    for bucket, region, switches in [
        *variants("models", "us-east-2"),
        *variants(EXPRESS, "us-west-2"),
        *variants(ACCESS_POINT, "us-east-1"),
        *[("models", region, ()) for region in [*partitions, "us-isof-south-1", "xx-new-9"]],
        ("models", "cn-north-1", ["UseDualStack"]),
        ("dotted.models", "us-gov-west-1", ["UseFIPS"]),
        ("Old_Style", "us-east-2", ()),
        ("weights-hrzrlukc5m36ft7okagglf3gmwluquse1b-s3alias", "us-east-2", ()),
        ("arn:aws-cn:s3:cn-north-1:123456789012:accesspoint:weights", "cn-north-1", ()),
        ("models--usw2-lax1-az1--x-s3", "us-west-2", ()),
        ("weights--usw2-az1--xa-s3", "us-west-2", ()),
    ]:
        aws.holds(bucket, region, **dict.fromkeys(switches, True))
        mega("inspect", aws.url(f"llama/{SHARD}"), **{SWITCHES[name]: "true" for name in switches})
        assert aws.log and not refusals(aws), (bucket, region, switches)
        aws.reset()


def test_the_profile_can_ask_for_fips_and_ipv6_and_a_variable_overrides_it(aws, digests, tmp_path):
    (tmp_path / "home/.aws").mkdir()
    profile = "[default]\nuse_fips_endpoint = true\ns3 =\n  use_dualstack_endpoint = true\n"
    (tmp_path / "home/.aws/config").write_text(profile)
    aws.holds("models", "us-east-2", UseFIPS=True, UseDualStack=True)
    mega("inspect", aws.url("llama/"))
    aws.holds("models", "us-east-2", UseDualStack=True)
    mega("inspect", aws.url("llama/"), AWS_USE_FIPS_ENDPOINT="false")


def test_fips_covers_the_login_too(aws, tmp_path):
    (tmp_path / "token").write_text("madeup")
    role = {"AWS_WEB_IDENTITY_TOKEN_FILE": tmp_path / "token", "AWS_ROLE_ARN": "arn:aws:iam::123456789012:role/r"}
    aws.script = lambda call: call.refuse(403, "AccessDenied")
    aws.monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    fails("access_denied", "load", aws.url("llama/"), AWS_USE_FIPS_ENDPOINT="true", **role)
    assert set(aws.door.hosts) == {"sts-fips.us-east-1.amazonaws.com"}


def test_what_has_no_endpoint_is_refused_before_any_request(aws):
    for kind, source, env, words in [
        ("invalid_argument", "models", {"AWS_USE_FIPS_ENDPOINT": "ture"}, "AWS_USE_FIPS_ENDPOINT"),
        ("invalid_argument", "models", {"AWS_USE_FIPS_ENDPOINT": "true", "AWS_REGION": "cn-north-1"}, "no FIPS"),
        ("invalid_argument", "models--x-s3", {}, "directory bucket"),
        ("invalid_argument", "arn:aws:s3:::models", {}, "accesspoint/name"),
        ("unsupported", "arn:aws:s3::123456789012:accesspoint/mfzwi23gnjvgw.mrap", {}, "Multi-Region"),
        ("unsupported", "arn:aws:s3-outposts:us-east-1:123456789012:outpost/op-1/accesspoint/a", {}, "Outposts"),
    ]:
        assert words in fails(kind, "load", f"s3://{source}/llama/", **env)
    assert not aws.door.hosts


@pytest.mark.parametrize("bucket", [ACCESS_POINT, EXPRESS])
def test_a_model_is_pushed_copied_replaced_and_loaded_through(aws, digests, tmp_path, bucket):
    aws.holds(bucket, "us-west-2")
    assert load(aws.url("llama/"))["tensors"] == digests
    mega("push", "model", aws.url("v1"))
    mega("push", "model", aws.url("v2"), "--base", aws.url("v1"))
    assert aws.files("v2") == aws.files("llama") and "copy" in actions(aws)
    # With fewer shards, so that it looks up and deletes the old ones. A retry makes it look for stray uploads.
    new = write_model(tmp_path / "new", 1, 1, 1000, seed=1)
    aws.script = once(lambda call: call.action == "create", lambda call: (call.forward(), call.drop()))
    aws.page_size = 2
    mega("push", "new", aws.url("v2"))
    assert SHARD not in aws.files("v2") and "abort" in actions(aws)
    loaded = load(aws.url("v2"))
    assert loaded["tensors"] == new and checked_by(loaded) == {"manifest"} and not loaded["stderr"].count("warning")
    assert not refusals(aws)
    assert mega_loader.load_state_dict(aws.url("v2"), framework="numpy", offline=True).keys() == new.keys()


def test_a_directory_buckets_etags_are_not_taken_for_md5s_and_one_session_serves_a_load(aws, digests):
    def hide_checksums(call):
        call.forward()
        call.reply_headers = {name: value for name, value in call.reply_headers.items() if "checksum" not in name}

    aws.holds(EXPRESS, "us-west-2")
    aws.script = hide_checksums
    loaded = load(aws.url("llama/"), AWS_SESSION_TOKEN="of-the-user")
    assert loaded["tensors"] == digests and checked_by(loaded) == {"none"} and loaded["stats"]["retries"] == 0
    assert "warning" not in loaded["stderr"] and len(aws.seen("session")) == 1


def test_a_session_that_is_refused_is_replaced_once_for_all_requests(aws, digests):
    def end_sessions(_):
        aws.sessions |= {token: (secret, 0) for token, (secret, _) in aws.sessions.items()}

    aws.holds(EXPRESS, "us-west-2")
    aws.script = once(lambda call: call.is_bulk, end_sessions)
    assert load(aws.url("llama/"))["tensors"] == digests
    assert len(aws.sessions) == 2


def test_a_session_is_renewed_before_its_end(aws, digests):
    """The store would take the first for longer, so only its stated end can have made the client ask again."""

    def state_a_short_life(call):
        if call.action == "session" and not aws.sessions:
            aws.session_life = 0.4
            call.forward()
            aws.session_life = 300
            aws.sessions |= {token: (secret, end + 300) for token, (secret, end) in aws.sessions.items()}
        elif call.action == "list":
            time.sleep(0.4)

    aws.holds(EXPRESS, "us-west-2")
    aws.script = state_a_short_life
    assert load(aws.url("llama/"))["tensors"] == digests
    assert len(aws.sessions) == 2 and aws.log[-1].headers[SESSION_TOKEN].endswith("-1") and not refusals(aws)


def test_a_denied_session_names_its_permission(aws):
    aws.holds(EXPRESS, "us-west-2")
    aws.script = lambda call: call.refuse(403, "AccessDenied")
    assert "s3express:CreateSession" in fails("access_denied", "load", aws.url("llama/"))


class Instance(Cloud):
    """EC2's metadata service, which takes only IMDSv2."""

    def serve(self, call):
        if (call.method, call.path) == ("PUT", "/latest/api/token"):
            life = "x-aws-ec2-metadata-token-ttl-seconds"
            call.answer(200, "made-up-token", "text/plain", {life: call.headers[life]})
        elif call.headers.get("x-aws-ec2-metadata-token") != "made-up-token":
            call.answer(401)
        elif call.path == "/latest/meta-data/placement/region":
            call.answer(200, "us-gov-west-1", "text/plain")
        else:
            call.answer(404)


def test_the_region_is_the_instances_unless_something_names_one(aws, digests, monkeypatch):
    source = aws.url("llama/")
    with Instance(monkeypatch) as instance:
        monkeypatch.setenv("AWS_EC2_METADATA_SERVICE_ENDPOINT", instance.open_door().url)
        monkeypatch.delenv("AWS_EC2_METADATA_DISABLED")
        aws.holds("models", "us-gov-west-1")
        assert load(source, AWS_REGION="")["tensors"] == digests
        assert set(aws.door.hosts) == {"models.s3.us-gov-west-1.amazonaws.com"} and len(instance.log) == 2
        instance.reset()

        assert load(source, AWS_REGION="", MEGA_OFFLINE=1)["tensors"] == digests
        mega("inspect", source)
        aws.holds("models", "us-east-1")
        mega("inspect", source, AWS_REGION="", AWS_EC2_METADATA_DISABLED="true")
        aws.holds("models", "us-east-1", Endpoint="https://s3.example", ForcePathStyle=True)
        mega("inspect", source, AWS_REGION="", AWS_ENDPOINT_URL="https://s3.example")
        assert not instance.log

        aws.holds("models", "us-east-1")
        instance.script = lambda call: call.drop()
        assert not load(source, AWS_REGION="")["stderr"].count("warning") and instance.log


def test_an_opt_in_region_that_does_not_name_itself_is_asked_for(aws, digests):
    def refuse_elsewhere(call):
        if "ap-east-1" in call.headers["host"]:
            return
        if (call.method, call.path) == ("HEAD", "/"):
            call.answer(400, headers={"x-amz-bucket-region": "ap-east-1"})
        else:
            call.refuse(400, "IllegalLocationConstraintException")

    aws.holds("models", "ap-east-1")
    aws.script = refuse_elsewhere
    assert load(aws.url("llama/"), AWS_REGION="us-east-1")["tensors"] == digests
    assert [call.action for call in refusals(aws)] == ["list", "head"]
    aws.script = lambda call: call.refuse(400, "IllegalLocationConstraintException")
    assert "AWS_REGION" in fails("invalid_argument", "load", aws.url("other/"))


def test_a_store_that_refuses_paths_gets_the_bucket_in_the_host_name(aws, digests, tmp_path):
    endpoint = {"AWS_ENDPOINT_URL": "https://objects.example"}
    aws.holds("models", "us-east-1", Endpoint="https://objects.example")
    aws.script = lambda call: call.path.startswith("/models") and call.refuse(400, "PathStyleRequestNotAllowed")
    assert load(aws.url("llama/"), **endpoint)["tensors"] == digests and len(refusals(aws)) == 1
    mega("push", "model", aws.url("v1"), **endpoint)
    assert aws.files("v1") == aws.files("llama")
    (tmp_path / "home/.aws").mkdir()
    (tmp_path / "home/.aws/config").write_text("[default]\ns3 =\n  addressing_style = path\n")
    assert "addressing_style = virtual" in fails("access_denied", "load", aws.url("v1"), **endpoint)


def test_only_a_bucket_with_object_lock_is_sent_md5s(aws, digests):
    mega("push", "model", aws.url("v1"))
    assert not any("content-md5" in call.headers for call in aws.log)
    aws.has_object_lock = True
    pushed = mega("push", "model", aws.url("v2"))
    assert aws.files("v2") == aws.files("llama") and len(refusals(aws)) == 1 and "warning" not in pushed["stderr"]


KMS_KEY = "arn:aws:kms:us-east-1:123456789012:key/1234abcd-12ab-34cd-56ef-1234567890ab"


def test_a_policy_that_demands_a_key_and_an_acl_is_met_by_exactly_the_requests_that_make_objects(aws, digests):
    demanded = {
        "x-amz-server-side-encryption": "aws:kms",
        "x-amz-server-side-encryption-aws-kms-key-id": KMS_KEY,
        "x-amz-acl": "bucket-owner-full-control",
    }
    denial = "User: arn:aws:sts::1:assumed-role/ci/ann@example.com is not authorized to perform: s3:PutObject"

    def enforce(call):
        sent = {name: call.headers[name] for name in demanded if name in call.headers}
        if call.action in ("put", "create"):
            if sent != demanded:
                aws.refuse(call, 403, "AccessDenied", denial)
        elif sent:
            call.refuse(400, "InvalidArgument")

    aws.script = enforce
    message = fails("access_denied", "push", "model", aws.url("v1"))
    assert denial in message and "MEGA_S3_SSE" in message
    aws.log.clear()
    settings = {"MEGA_S3_SSE_KMS_KEY_ID": KMS_KEY, "MEGA_S3_ACL": "bucket-owner-full-control"}
    mega("push", "model", aws.url("v1"), **settings)
    mega("push", "model", aws.url("v2"), "--base", aws.url("v1"), **settings)
    assert load(aws.url("v2"), **settings)["tensors"] == digests
    assert {"part", "copy", "complete"} <= actions(aws) and not refusals(aws)


def test_an_upload_is_resumed_only_with_the_encryption_that_it_was_begun_with(aws, digests):
    def interrupted_push(**settings):
        """The number of uploads that it begins."""
        aws.reset()
        aws.script = lambda call: call.action == "part" and call.refuse(500, "InternalError")
        fails("unreachable", "push", "model", aws.url("v1"), MEGA_RETRY_TIMEOUT=0.1, **settings)
        return len(aws.seen("create"))

    counts = [interrupted_push(), interrupted_push(MEGA_S3_SSE="aws:kms"), interrupted_push(MEGA_S3_SSE="aws:kms")]
    assert counts == [4, 4, 0]


def test_the_stores_message_is_shown_without_the_secrets_that_it_echoes(aws):
    def echo(call):
        secrets = " ".join(call.headers[name] for name in ("authorization", "x-amz-security-token", key_header))
        echoed.append(call.headers["authorization"].rpartition("=")[2])
        aws.refuse(call, 400, "KMS.DisabledException", f"{KMS_KEY} is disabled. {SECRET} {secrets}")

    key_header, echoed = "x-amz-server-side-encryption-customer-key", []
    secrets = {"AWS_SESSION_TOKEN": "made/up+token=", "MEGA_S3_SSE_C_KEY": base64.b64encode(bytes(range(32))).decode()}
    aws.script = lambda call: echo(call) if key_header in call.headers else call.refuse(403, "AccessDenied")
    message = fails("access_denied", "load", aws.url(SHARD), **secrets)
    assert f"{KMS_KEY} is disabled." in message and "[hidden]" in message
    assert not any(secret in message for secret in [SECRET, *secrets.values(), *echoed])


class LateService(Cloud):
    """A source of keys that answers its first `faults` requests with `fault(call)`."""

    def serve(self, call):
        keys = {"AccessKeyId": "LATE", "SecretAccessKey": SECRET, "Expiration": "2100-01-01T00:00:00Z"}
        if call.path == "/latest/api/token":
            call.answer(200, "token", "text/plain", {"x-aws-ec2-metadata-token-ttl-seconds": "21600"})
        elif len(self.log) <= self.faults:
            self.fault(call)
        elif call.method == "POST":
            result = xml("AssumeRoleWithWebIdentityResult", xml("Credentials", **keys, SessionToken="t"))
            call.answer(200, xml("AssumeRoleWithWebIdentityResponse", result), "text/xml")
        elif call.path.endswith("security-credentials/"):
            call.answer(200, "role", "text/plain")
        else:
            call.answer(200, json.dumps(keys | {"Token": "t", "Code": "Success"}))


@pytest.mark.parametrize(
    ("source", "status"), [("container", None), ("container", 503), ("sts", 429), ("instance", 429), ("sts", 403)]
)
def test_a_service_of_keys_that_is_late_or_busy_is_waited_for(store, publish, monkeypatch, tmp_path, source, status):
    model = publish("m", size=1000)
    (tmp_path / "token").write_text("madeup")
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    with LateService(monkeypatch) as service:
        url = service.open_door().url
        # Words like those of a busy service's error must not make a refusal pass for one.
        service.fault = lambda call: call.answer(status, "StatusCode(503)") if status else call.drop()
        service.faults = 4 if status is None else 3
        env = {"AWS_EC2_METADATA_SERVICE_ENDPOINT": url} | {
            "container": {"AWS_CONTAINER_CREDENTIALS_FULL_URI": f"{url}/keys"},
            "sts": {"AWS_WEB_IDENTITY_TOKEN_FILE": "token", "AWS_ROLE_ARN": "arn:aws:iam::1:role/r"},
            "instance": {"AWS_EC2_METADATA_DISABLED": "false"},
        }[source]
        if status == 403:
            fails("access_denied", "load", model.url, AWS_ENDPOINT_URL_STS=url, **env)
            assert len(service.log) == 1
        else:
            loaded = load(model.url, AWS_ENDPOINT_URL_STS=url, **env)
            assert loaded["tensors"] == read_digests(model.folder) and loaded["stats"]["retries"] > 0
