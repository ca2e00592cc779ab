"""A strict mock of Google Cloud Storage: the JSON API's reads, and the XML API's reads and writes.

PyPI's emulator has no generations in downloads, no pages and no XML API.
"""

import base64
import dataclasses
import gzip
import hashlib
import itertools
import re
import secrets
from datetime import datetime, timezone
from email.utils import format_datetime
from urllib.parse import unquote, urlsplit
from xml.etree import ElementTree
from xml.sax.saxutils import escape

from awscrt import checksums

from .clouds import SECRET, Cloud, xml
from .times import timestamp

BUCKET = "models"
SMALLEST_PART = 5 << 20
COMMON = {"alt", "prettyPrint", "projection", "userProject"}
NO_BUCKET = "The specified bucket does not exist."


class Refused(Exception):
    """A status, a code and a message."""


def need(condition, *refusal):
    if not condition:
        raise Refused(*refusal)


def now():
    return datetime.now(timezone.utc)


def crc32c(data):
    """As Google gives it: the base64 of its bytes, big-endian."""
    return base64.b64encode(checksums.crc32c(data).to_bytes(4, "big")).decode()


@dataclasses.dataclass
class Object:
    data: bytes
    generation: int
    metadata: dict
    is_gzip: bool = False
    # Neither API's ETag is the generation, and each has its own.
    json_etag: str = dataclasses.field(default_factory=lambda: secrets.token_urlsafe(12))
    xml_etag: str = dataclasses.field(default_factory=lambda: f'"{secrets.token_hex(16)}"')
    created: datetime = dataclasses.field(default_factory=now)

    def __post_init__(self):
        self.crc32c = crc32c(self.data)

    def resource(self, key):
        found = {"kind": "storage#object", "name": key, "bucket": BUCKET, "etag": self.json_etag}
        found |= {"generation": str(self.generation), "metageneration": "1", "size": str(len(self.data))}
        found |= {"crc32c": self.crc32c, "timeCreated": timestamp(self.created), "updated": timestamp(self.created)}
        found |= {"contentEncoding": "gzip"} if self.is_gzip else {}
        return found | ({"metadata": self.metadata} if self.metadata else {})

    def headers(self):
        found = {"x-goog-generation": self.generation, "x-goog-metageneration": 1, "etag": self.xml_etag}
        found["last-modified"] = format_datetime(self.created, usegmt=True)
        encoding = "gzip" if self.is_gzip else "identity"
        return found | {"x-goog-stored-content-length": len(self.data), "x-goog-stored-content-encoding": encoding}


@dataclasses.dataclass
class Upload:
    key: str
    metadata: dict
    parts: dict = dataclasses.field(default_factory=dict)
    initiated: datetime = dataclasses.field(default_factory=now)
    part_times: dict = dataclasses.field(default_factory=dict)


class Gcs(Cloud):
    """`accepts(token)` judges the bearer. With `payer`, requests must name that project."""

    kind = "gs"

    def __init__(self, _, monkeypatch):
        super().__init__(monkeypatch)
        self.objects, self.replaced, self.uploads = {}, {}, {}
        self.generations = itertools.count(1_790_000_000_000_001)
        self.accepts, self.payer, self.keeps_versions = SECRET.__eq__, None, False
        self.open_door()

    def settings(self):
        return {"STORAGE_EMULATOR_HOST": self.endpoint, "GOOGLE_BEARER_TOKEN": self.secret}

    def url(self, key):
        return f"gs://{BUCKET}/{key}"

    def put(self, key, data, metadata=None):
        with self.lock:
            if self.keeps_versions and (old := self.objects.get(key)):
                self.replaced[key, str(old.generation)] = old
            self.objects[key] = Object(data, next(self.generations), metadata or {})
            return self.objects[key]

    def get(self, key):
        return self.objects[key].data

    def delete(self, key):
        del self.objects[key]

    def names(self):
        return set(self.objects)

    def action_of(self, call):
        return re.fullmatch("/storage/v1/b/[^/]+/o", call.path) and "list"

    def refuse(self, call, status, code, message="Refused by the test"):
        if call.query.get("alt") == "media":
            call.answer(status, message, "text/html; charset=UTF-8")  # So labelled, though it is plain text.
        elif call.path.startswith("/storage/v1/"):
            errors = [{"message": message, "domain": "global", "reason": code}]
            call.answer(status, {"error": {"code": status, "message": message, "errors": errors}})
        else:
            self.answer_xml(call, xml("Error", Code=code, Message=escape(message)), status)

    def answer_xml(self, call, text, status=200, headers=None):
        text = text.replace(">", ' xmlns="http://s3.amazonaws.com/doc/2006-03-01/">', status == 200)
        call.answer(status, "<?xml version='1.0' encoding='UTF-8'?>" + text, "application/xml; charset=UTF-8", headers)

    def serve(self, call):
        path = urlsplit(call.target).path
        try:
            token = call.headers.get("authorization", "").removeprefix("Bearer ")
            need(self.accepts(token), 401, "authError", "Invalid Credentials")
            if self.payer:
                payer = call.headers.get("x-goog-user-project") or call.query.get("userProject")
                unnamed = "Bucket is a requester pays bucket but no user project provided."
                need(payer, 400, "required" if "/storage/v1/" in path else "UserProjectMissing", unnamed)
                need(payer == self.payer, 400, "invalid", "User project specified in the request is invalid.")
            need(not any(name.startswith("x-amz-") for name in call.headers), 400, "InvalidArgument")
            with self.lock:
                if re.match("(/download)?/storage/v1/", path):
                    self.serve_json(call, path)
                else:
                    self.serve_xml(call, *unquote(path)[1:].partition("/")[::2])
        except Refused as refusal:
            self.refuse(call, *refusal.args)
        call.reply_headers["date"] = format_datetime(now(), usegmt=True)

    def find(self, key, generation, code):
        live = self.objects.get(key)
        found = live if live and generation in (None, str(live.generation)) else self.replaced.get((key, generation))
        need(found, 404, code, f"No such object: {BUCKET}/{key}")
        return found

    def serve_json(self, call, path):
        # A slash in an object's name must be encoded.
        found = re.fullmatch("(?:/download)?/storage/v1/b/([^/]+)/o(?:/([^/]+))?", path)
        need(found and call.method == "GET", 404, "notFound", "Not Found")
        need(found[1] == BUCKET, 404, "notFound", NO_BUCKET)
        if not found[2]:
            return self.listing(call)
        need(call.query.keys() <= COMMON | {"generation"}, 400, "invalidParameter")
        key = unquote(found[2])
        item = self.find(key, call.query.get("generation"), "notFound")
        need(call.headers.get("if-match", item.json_etag).strip('"') == item.json_etag, 412, "conditionNotMet")
        if call.query.get("alt") == "media":
            return self.media(call, item, {"etag": item.json_etag})
        return call.answer(200, item.resource(key))

    def listing(self, call):
        query = call.query
        need(query.keys() <= COMMON | {"prefix", "delimiter", "pageToken", "maxResults"}, 400, "invalidParameter")
        prefix, delimiter = query.get("prefix", ""), query.get("delimiter", "")
        entries = {}
        for key in filter(lambda key: key.startswith(prefix), self.objects):
            head, found, _ = key[len(prefix) :].partition(delimiter or "\n")
            entries[prefix + head + found] = None if found else self.objects[key]
        token = query.get("pageToken", "+/")
        need(token.startswith("+/"), 400, "invalid", "Invalid pageToken")
        names = sorted(name for name in entries if name > base64.b64decode(token[2:]).decode())
        page = names[: min(self.page_size, int(query.get("maxResults", 1000)))]
        # A page may be empty though more follow.
        page = [] if self.page_size < 1000 and "pageToken" not in query else page
        reply = {
            "kind": "storage#objects",
            "items": [entries[name].resource(name) for name in page if entries[name]],
            "prefixes": [name for name in page if not entries[name]],
            "nextPageToken": page != names and "+/" + base64.b64encode("".join(page[-1:]).encode()).decode(),
        }
        call.answer(200, {name: value for name, value in reply.items() if value})

    def media(self, call, item, headers):
        size, headers, wanted = len(item.data), item.headers() | headers, call.range
        if item.is_gzip and "gzip" in call.headers.get("accept-encoding", ""):
            headers["content-encoding"] = "gzip"
        elif item.is_gzip:
            call.is_chunked = True
            return call.answer(200, gzip.decompress(item.data), "application/octet-stream", headers)
        if not wanted:
            whole = {"content-length": size, "x-goog-hash": f"crc32c={item.crc32c}"}
            return call.answer(200, item.data, "application/octet-stream", headers | whole)
        if wanted.start >= size:
            self.refuse(call, 416, "InvalidRange", "Request range not satisfiable")
            return call.reply_headers.update({"content-range": f"bytes */{size}"})
        headers["content-range"] = f"bytes {wanted.start}-{min(wanted.stop, size) - 1}/{size}"
        return call.answer(206, item.data[wanted.start : wanted.stop], "application/octet-stream", headers)

    def serve_xml(self, call, bucket, key):
        headers = call.headers
        need(bucket == BUCKET, 404, "NoSuchBucket", NO_BUCKET)
        need(call.method not in ("PUT", "POST") or "content-length" in headers, 411, "MissingContentLength")
        claim = headers.get("content-md5")
        need(not claim or base64.b64decode(claim) == hashlib.md5(call.body).digest(), 400, "BadDigest")
        need("x-goog-copy-source" not in headers, 400, "NotImplemented")
        # These two are for reads alone.
        need(not (call.is_write and {"if-match", "if-none-match"} & headers.keys()), 400, "NotImplemented")
        metadata = {name[12:]: value for name, value in headers.items() if name.startswith("x-goog-meta-")}
        if {"uploads", "uploadId"} & call.query.keys():
            is_conditional = any(name.startswith("x-goog-if-") for name in headers)
            need(not is_conditional, 400, "NotImplemented", "Multipart uploads take no preconditions.")
            return self.multipart(call, key, metadata)
        need(key and call.method != "POST" and call.query.keys() <= {"generation"}, 400, "InvalidArgument")
        item = (
            self.objects.get(key) if call.method == "PUT" else self.find(key, call.query.get("generation"), "NoSuchKey")
        )
        generation = str(item.generation if item else 0)
        need(headers.get("x-goog-if-generation-match", generation) == generation, 412, "PreconditionFailed")
        if call.method == "PUT":
            return call.answer(200, b"", "text/html; charset=UTF-8", self.put(key, call.body, metadata).headers())
        if call.method == "DELETE":
            self.delete(key)
            return call.answer(204)
        need(headers.get("if-match", item.xml_etag) == item.xml_etag, 412, "PreconditionFailed")
        return self.media(call, item, {f"x-goog-meta-{name}": value for name, value in item.metadata.items()})

    def multipart(self, call, key, metadata):
        if call.action == "create":
            name = f"ABPnzm{secrets.token_urlsafe(30)}"
            self.uploads[name] = Upload(key, metadata)
            reply = xml("InitiateMultipartUploadResult", Bucket=BUCKET, Key=escape(key), UploadId=name)
            return self.answer_xml(call, reply)
        if call.action == "list uploads":
            need(not key, 400, "InvalidArgument")
            found = [
                (it.key, name) for name, it in self.uploads.items() if it.key.startswith(call.query.get("prefix", ""))
            ]
            uploads = (
                xml("Upload", Key=escape(key), UploadId=name, Initiated=timestamp(self.uploads[name].initiated))
                for key, name in sorted(found)
            )
            return self.answer_xml(
                call, xml("ListMultipartUploadsResult", *uploads, Bucket=BUCKET, IsTruncated="false")
            )
        upload = self.uploads.get(call.query["uploadId"])
        need(upload and upload.key == key, 404, "NoSuchUpload")
        if call.action == "part":
            number, etag = int(call.query["partNumber"]), f'"{hashlib.md5(call.body).hexdigest()}"'
            need(1 <= number <= 10_000, 400, "InvalidArgument")
            upload.parts[number] = etag, call.body
            upload.part_times[number] = timestamp(now())
            return call.answer(200, b"", "text/html; charset=UTF-8", {"etag": etag})
        if call.action == "list parts":
            parts = sorted(upload.parts.items())
            parts = (
                xml("Part", PartNumber=number, LastModified=upload.part_times[number], ETag=etag, Size=len(data))
                for number, (etag, data) in parts
            )
            return self.answer_xml(call, xml("ListPartsResult", *parts, Key=escape(key), IsTruncated="false"))
        if call.action == "complete":
            self.complete(call, upload)
        else:
            call.answer(204)
        del self.uploads[call.query["uploadId"]]
        return None

    def complete(self, call, upload):
        parts = ElementTree.fromstring(call.body)
        listed = [(int(part.findtext("{*}PartNumber")), part.findtext("{*}ETag")) for part in parts]
        need(listed, 400, "MalformedXML")
        need(all(a[0] < b[0] for a, b in itertools.pairwise(listed)), 400, "InvalidPartOrder")
        for number, etag in listed:
            need(upload.parts.get(number, [""])[0].strip('"') == etag.strip('"'), 400, "InvalidPart")
        pieces = [upload.parts[number][1] for number, _ in listed]
        need(all(len(piece) >= SMALLEST_PART for piece in pieces[:-1]), 400, "EntityTooSmall")
        item = self.put(upload.key, b"".join(pieces), upload.metadata)
        reply = xml("CompleteMultipartUploadResult", Bucket=BUCKET, Key=escape(upload.key), ETag=item.xml_etag)
        # No header with the generation is promised, so every other reply has one.
        self.answer_xml(call, reply, headers={"x-goog-generation": item.generation} if item.generation % 2 else {})
