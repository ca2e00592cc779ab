"""AWS's S3 under its own host names, with MinIO holding the objects.

The address, the signing name and the region that a bucket takes come from botocore's endpoint rules, and botocore
checks each signature. The rules for directory buckets and Object Lock are those of its description of the API.
"""

import base64
import functools
import hashlib
import re
import time
from datetime import datetime, timezone
from urllib.parse import quote, unquote, urlsplit
from xml.sax.saxutils import escape

from botocore.awsrequest import AWSRequest
from botocore.credentials import Credentials
from botocore.endpoint_provider import EndpointProvider
from botocore.loaders import Loader

from .clouds import S3, SECRET, xml
from .gcs import Refused, need
from .times import timestamp
from .tunnel import take_all_https
from .wire import Signer

KEY = "MADEUPKEY"
SESSION_TOKEN = "x-amz-s3session-token"
# MinIO would act on these, or refuse them.
NOT_FOR_MINIO = ("x-amz-server-side", "x-amz-copy-source-server-side", "x-amz-acl", SESSION_TOKEN)


@functools.cache
def _rules():
    loader = Loader()
    return EndpointProvider(loader.load_service_model("s3", "endpoint-rule-set-1"), loader.load_data("partitions"))


def scramble(text):
    """Turns the ETags in `text` from MD5s into something else, and back."""
    return re.sub(r"\b[0-9a-f]{32}\b", lambda found: found[0][::-1], text)


class Aws(S3):
    """`holds` names its one bucket. `sessions` has the secret and the end of each session of S3 Express, by token."""

    def __init__(self, minio, monkeypatch, folder):
        super().__init__(minio, monkeypatch)
        self.door, self.sessions, self.session_life, self.has_object_lock = self.doors[0], {}, 300, False
        take_all_https(self.door, monkeypatch, folder)
        monkeypatch.delenv("AWS_ENDPOINT_URL")
        monkeypatch.setenv("AWS_EC2_METADATA_SERVICE_ENDPOINT", self.door.url)
        monkeypatch.setenv("AWS_ACCESS_KEY_ID", KEY)
        monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", SECRET)
        self.holds("models", "us-east-1")

    def holds(self, bucket, region, **rule_parameters):
        endpoint = _rules().resolve_endpoint(Bucket=bucket, Region=region, **rule_parameters)
        self.bucket, self.base, self.scheme = bucket, endpoint.url, endpoint.properties["authSchemes"][0]
        self.is_directory = self.scheme["signingName"] == "s3express"
        self.monkeypatch.setenv("AWS_REGION", region)

    def url(self, key):
        return f"s3://{self.bucket}/{self.site.prefix}/{key}"

    def action_of(self, call):
        return "session" in call.query and "session"

    def refuse(self, call, status, code, message="Refused by the test"):
        call.answer(status, xml("Error", Code=code, Message=escape(message)), "application/xml")

    def serve(self, call):
        headers, query = call.headers, call.query
        try:
            address = f"https://{headers['host']}{urlsplit(call.target).path}"
            need(f"{address}/".startswith(f"{self.base}/"), 400, "WrongAddress", f"It is not below {self.base}")
            self.check_signature(call)
            if call.action == "session":
                return self.create_session(call)
            self.check_rules(call)
            self.pass_to_minio(call, unquote(address.removeprefix(self.base)))
        except Refused as refusal:
            self.refuse(call, *refusal.args)
        call.headers, call.query = headers, query
        return None

    def check_signature(self, call):
        headers, secret = call.headers, SECRET
        form = r"Credential=\w+/\d+/([\w-]+)/(\w+)/aws4_request, ?SignedHeaders=(\S+), ?Signature=(\w+)"
        region, service, signed, signature = re.search(form, headers["authorization"]).groups()
        scope = self.scheme["signingRegion"], self.scheme["signingName"]
        need((region, service) == scope, 400, "AuthorizationHeaderMalformed", f"Expecting {scope}")
        need(all(name in signed.split(";") for name in headers if name.startswith("x-amz-")), 403, "AccessDenied")
        takes_session = self.is_directory and call.action not in ("session", "copy")
        need(takes_session == (SESSION_TOKEN in headers), 403, "AccessDenied", "The wrong kind of keys")
        if takes_session:
            secret, end = self.sessions[headers[SESSION_TOKEN]]
            need("x-amz-security-token" not in headers, 400, "InvalidRequest")
            need(time.time() < end, 400, "ExpiredToken")
        url = f"https://{headers['host']}{call.target}"
        request = AWSRequest(call.method, url, {name: headers[name] for name in signed.split(";")})
        request.context |= {"claim": headers["x-amz-content-sha256"], "timestamp": headers["x-amz-date"]}
        signer = Signer(Credentials(KEY, secret), service, region)
        expected = signer.signature(signer.string_to_sign(request, signer.canonical_request(request)), request)
        need(signature == expected, 403, "SignatureDoesNotMatch")

    def create_session(self, call):
        with self.lock:
            token, end = f"made-up-session-{len(self.sessions)}", time.time() + self.session_life
            self.sessions[token] = (f"secret-of-{token}", end)
        keys = {"SessionToken": token, "SecretAccessKey": self.sessions[token][0], "AccessKeyId": "SESSIONKEY"}
        expiration = timestamp(datetime.fromtimestamp(end, timezone.utc))
        call.answer(200, xml("CreateSessionResult", xml("Credentials", **keys, Expiration=expiration)), "text/xml")

    def check_rules(self, call):
        if self.is_directory:
            prefix = call.query.get("prefix", "")
            need(prefix[-1:] in ("", "/"), 400, "InvalidRequest", "Only prefixes that end in a delimiter")
            need(not {"upload-id-marker", "start-after"} & call.query.keys(), 501, "NotImplemented")
            need("content-md5" not in call.headers, 501, "NotImplemented")
        if self.has_object_lock and call.action in ("put", "part"):
            kind = "Put Object" if call.action == "put" else "Put Part"
            lack = f"Content-MD5 OR x-amz-checksum- HTTP header is required for {kind} requests with Object Lock"
            need("content-md5" in call.headers, 400, "InvalidRequest", f"{lack} parameters")
            md5 = base64.b64encode(hashlib.md5(call.body).digest()).decode()
            need(call.headers["content-md5"] == md5, 400, "InvalidDigest")

    def pass_to_minio(self, call, path):
        call.path, call.query = f"/models{path}".removesuffix("/"), dict(call.query)
        call.headers = {name: value for name, value in call.headers.items() if not name.startswith(NOT_FOR_MINIO)}
        if source := call.headers.get("x-amz-copy-source"):
            start = f"{self.bucket}/object/" if self.bucket.startswith("arn:") else f"{self.bucket}/"
            source = unquote(source).removeprefix("/")
            need(source.startswith(start), 400, "InvalidArgument", "Invalid copy source")
            call.headers["x-amz-copy-source"] = quote(f"/models/{source.removeprefix(start)}")
        if call.action == "list" and self.page_size < 1000:
            call.query["max-keys"] = str(self.page_size)
        if self.is_directory:
            call.body = scramble(call.body.decode()).encode() if call.action == "complete" else call.body
            call.headers |= {name: scramble(value) for name, value in call.headers.items() if name.endswith("if-match")}
            if call.action == "complete":
                call.headers["x-amz-content-sha256"] = hashlib.sha256(call.body).hexdigest()
            if call.action == "list uploads":
                call.query["prefix"] = ""  # MinIO takes no folder.
        self.site.sign(call)
        call.pass_on()
        call.reply_headers["server"] = "AmazonS3"
        if self.is_directory:
            self.answer_as_directory(call)

    def answer_as_directory(self, call):
        if "etag" in call.reply_headers:
            call.reply_headers["etag"] = scramble(call.reply_headers["etag"])
            call.reply_headers["x-amz-storage-class"] = "EXPRESS_ONEZONE"
        if call.action != "get":
            text = re.sub("<ETag>.*?</ETag>", lambda found: scramble(found[0]), call.reply.decode())
            entry = "<Contents>.*?</Contents>"
            entries = re.findall(entry, text)
            call.reply = re.sub(entry, lambda _: entries.pop(), text).encode()
