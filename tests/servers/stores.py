"""Loopback servers: a store that tests can script, a hub in front of it, and MinIO."""

import contextlib
import dataclasses
import hashlib
import json
import os
import re
import shutil
import socket
import subprocess
import sys
import time
import traceback
import urllib.request
from urllib.parse import parse_qsl, quote, unquote, urlencode, urlsplit

import pytest

from .simstore import Handler, SimStore


def range_in(headers, name="range"):
    """Empty unless that header gives both ends."""
    found = re.fullmatch(r"bytes=(\d+)-(\d+)", headers.get(name, ""))
    return range(int(found[1]), int(found[2]) + 1) if found else range(0)


def asks_for_blocks(path, headers, asked):
    """S3 is asked for a shard of one block with no range, so that the reply has its checksum."""
    return len(asked) > 1 << 17 or ("x-amz-checksum-mode" in headers and path.endswith(".safetensors"))


def files_below(folder):
    """Each file's name within `folder`, with its path."""
    return [(path.relative_to(folder).as_posix(), path) for path in sorted(folder.rglob("*")) if path.is_file()]


@dataclasses.dataclass
class Request:
    path: str
    headers: dict

    @property
    def is_listing(self):
        """Of objects, or of multipart uploads."""
        return "list-type" in self.path or "uploads=" in self.path

    @property
    def range(self):
        return range_in(self.headers)

    @property
    def is_bulk(self):
        """Whether it asks for blocks, rather than a header."""
        return asks_for_blocks(self.path, self.headers, self.range)


class ScriptedHandler(Handler):
    def do_GET(self):
        self.asked = Request(self.path, {name.lower(): value for name, value in self.headers.items()})
        self.server.log.append(self.asked)
        if not (self.server.script and self.server.script(self)):
            super().do_GET()

    def redirect(self, location, status=302):
        self.reply(status, b"", headers={"Location": location})
        return True

    def refuse(self, status, code, headers=None):
        self.error(status, code, headers)
        return True

    def answer(self, body, content_type="application/json", headers=None):
        self.reply(200, body if isinstance(body, bytes) else json.dumps(body).encode(), content_type, headers)
        return True


class Store(SimStore):
    """`script(handler)` sees each request first, and returns true if it has answered."""

    def __init__(self, root, **settings):
        super().__init__(root, **settings)
        self.RequestHandlerClass, self.script, self.log = ScriptedHandler, None, []

    def serve_forever(self, poll_interval):
        """Every test waits for one poll when its store shuts down."""
        super().serve_forever(0.005)

    def set(self, **settings):
        self.config = dataclasses.replace(self.config, **settings)

    def reset(self):
        self.stats.clear()
        self.log.clear()

    @property
    def moved(self):
        """Bytes of objects sent. The server counts a slice just after the client may have had it."""
        while True:
            before = self.stats["body_bytes"]
            time.sleep(0.03)
            if self.stats["body_bytes"] == before:
                return before

    @property
    def asked_for(self):
        """The paths of the objects that were asked for."""
        return {unquote(urlsplit(request.path).path) for request in self.log if not request.is_listing}

    def handle_error(self, request, address):
        """A client that is killed, or refuses the certificate, is not the server's failure."""
        if not isinstance(sys.exception(), OSError):
            traceback.print_exc()


class HubHandler(ScriptedHandler):
    """The hub answers a HEAD as it does a GET."""

    do_HEAD = ScriptedHandler.do_GET


class Hub:
    """The hub's API for one `repository`, whose files `cdn` serves by signed, expiring redirects.

    As on the hub, a URL that was signed for a request with a Range is good for that range alone, the CDN sends weights
    only in ranges, and a token in `expired` is refused even though the repository is public. With `serves_git_files`,
    the files that are not in LFS come from the hub itself.
    """

    WEIGHTS = (".safetensors", ".mega", ".gguf", ".bin", ".pt", ".pth")

    def __init__(self, front, cdn, folder):
        self.front, self.cdn, self.folder, self.ticket = front, cdn, folder, 0
        self.repository, self.serves_git_files, self.expired = "models/org/name", False, set()
        # The quota that is used up, "api" or "resolvers", and until when. The paths that either server has refused.
        self.used_up, self.reset_at, self.refused = None, 0, []
        front.RequestHandlerClass, front.script, cdn.script = HubHandler, self.answer, self.check_ticket
        self.publish()

    def use_up(self, quota, seconds):
        self.used_up, self.reset_at = quota, time.monotonic() + seconds

    @property
    def resolves(self):
        return [request for request in self.front.log if "/resolve/" in request.path]

    @property
    def api_calls(self):
        """Without the further pages of a listing, which the hub starts only after 1,000 names."""
        paths = [request.path for request in self.front.log]
        return [path for path in paths if path.startswith("/api/") and "cursor=" not in path]

    def publish(self):
        self.tree = [self.describe(path) for path in sorted(self.folder.rglob("*"))]
        self.commit = hashlib.sha1(json.dumps(self.tree).encode()).hexdigest()

    def describe(self, path):
        data = path.read_bytes() if path.is_file() else b""
        kind, name = "file" if path.is_file() else "directory", path.relative_to(self.folder).as_posix()
        item = {"type": kind, "path": name, "size": len(data)}
        if path.suffix in self.WEIGHTS:
            item["lfs"] = {"oid": hashlib.sha256(data).hexdigest(), "size": len(data)}
        return {**item, "oid": hashlib.sha1(b"blob %d\0%s" % (len(data), data)).hexdigest()}

    def answer(self, handler):
        url = urlsplit(handler.path)
        quota, seconds_left = "resolvers" if "/resolve" in url.path else "api", self.reset_at - time.monotonic()
        if quota == self.used_up and seconds_left > 0:
            return self.refuse(handler, 429, "", {"RateLimit": f'"{quota}";r=0;t={int(seconds_left)}'})
        if handler.asked.headers.get("authorization", "").removeprefix("Bearer ") in self.expired:
            return self.refuse(handler, 401, "", {"X-Error-Message": "Invalid credentials in Authorization header"})
        api, site = f"/api/{self.repository}", "/" + self.repository.removeprefix("models/")
        if found := re.fullmatch(f"{api}/revision/([^/]+)", url.path):
            if self.is_current(found[1]):
                return handler.answer({"sha": self.commit})
            return self.refuse(handler, 404, "RevisionNotFound")
        if found := re.fullmatch(f"{api}/tree/{self.commit}/?(.*)", url.path):
            return self.listing(handler, url, unquote(found[1]).strip("/"))
        if (found := re.fullmatch(f"{site}/resolve/([^/]+)/(.*)", url.path)) and self.is_current(found[1]):
            return self.resolve(handler, unquote(found[2]))
        if found := re.fullmatch(f"/api/resolve-cache/{self.repository}/{self.commit}/(.*)", url.path):
            with open(self.folder / unquote(found[1]), "rb") as file:
                handler.object(file)
            return True
        return self.refuse(handler, 404, "RepoNotFound")

    def is_current(self, revision):
        return revision == "main" or (len(revision) >= 7 and self.commit.startswith(revision))

    def refuse(self, handler, status, code, headers=None):
        self.refused.append(handler.path)
        return handler.refuse(status, code, ({"X-Error-Code": code} if code else {}) | (headers or {}))

    def resolve(self, handler, name):
        path = self.folder / name
        if not path.is_file():
            return self.refuse(handler, 404, "EntryNotFound")
        if self.serves_git_files and path.suffix not in self.WEIGHTS:
            return handler.redirect(f"/api/resolve-cache/{self.repository}/{self.commit}/{quote(name)}", 307)
        policy = {"ByteRange": handler.asked.headers["range"]} if "range" in handler.asked.headers else {}
        query = urlencode(policy | {"Signature": f"ticket{self.ticket}"})
        return handler.redirect(f"{self.cdn.url}/{quote(str(path.relative_to(self.cdn.root)))}?{query}")

    def listing(self, handler, url, folder):
        query = dict(parse_qsl(url.query))
        below = [item for item in self.tree if not folder or item["path"].startswith(f"{folder}/")]
        if not below:
            return handler.refuse(404, "EntryNotFound", {"X-Error-Code": "EntryNotFound"})
        is_recursive = query.get("recursive", "").lower() in ("true", "1")
        items = [item for item in below if is_recursive or item["path"].rpartition("/")[0] == folder]
        start = int(query.get("cursor", 0))
        link = f'<{url.path}?{urlencode(query | {"cursor": start + 3})}>; rel="next"'
        return handler.answer(items[start : start + 3], headers={"Link": link} if start + 3 < len(items) else None)

    def check_ticket(self, handler):
        if "authorization" in handler.asked.headers:
            return handler.refuse(400, "OnlyOneAuthMechanismAllowed")
        url, asked_range = urlsplit(handler.path), handler.asked.headers.get("range")
        query = dict(parse_qsl(url.query))
        if query.get("Signature") != f"ticket{self.ticket}" or query.get("ByteRange", asked_range) != asked_range:
            self.refused.append(handler.path)
            return handler.refuse(403, "AccessDenied")
        return not asked_range and url.path.endswith(self.WEIGHTS) and handler.refuse(400, "RangeRequired")


@contextlib.contextmanager
def published(place, store, folder):
    """The source that names `folder`, which is inside `store`, at `place`."""
    key = folder.relative_to(store.root).as_posix()
    if place != "hub":
        store.set(ignore_range=place == "http without ranges")
        yield {"disk": str(folder), "s3": f"s3://{key}"}.get(place, f"{store.url}/{quote(key)}")
        return
    with Store(store.root / "nothing") as front, pytest.MonkeyPatch.context() as patch:
        patch.setenv("HF_ENDPOINT", front.url)
        Hub(front, store, folder)
        yield "hf://org/name"


def unused_port():
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        return listener.getsockname()[1]


@dataclasses.dataclass
class Minio:
    env: dict
    client: object

    def upload(self, folder, prefix):
        for name, path in files_below(folder):
            self.client.upload_file(str(path), "models", f"{prefix}/{name}")


@contextlib.contextmanager
def start_minio(home):
    import boto3  # Imported here, since `scripts/test --quick` lacks it.

    program = shutil.which("minio")
    assert program, "MinIO is not on PATH; scripts/test installs it"
    address, key, secret, region = f"127.0.0.1:{unused_port()}", "made-up-key", "made-up-secret", "moon-1"
    settings = {"MINIO_ROOT_USER": key, "MINIO_ROOT_PASSWORD": secret, "MINIO_SITE_REGION": region}
    quiet = {"HOME": str(home), "PATH": os.defpath, "MINIO_UPDATE": "off", "MINIO_BROWSER": "off"}
    command = [program, "server", "--quiet", "--address", address, str(home / "data")]
    with open(home / "log", "wb") as log:
        server = subprocess.Popen(command, env=settings | quiet, stdout=log, stderr=log)
    try:
        deadline = time.monotonic() + 60
        while not is_ready(f"http://{address}/minio/health/cluster"):
            assert server.poll() is None and time.monotonic() < deadline, (home / "log").read_text()
            time.sleep(0.1)
        client = boto3.client(
            "s3", region, endpoint_url=f"http://{address}", aws_access_key_id=key, aws_secret_access_key=secret
        )
        client.create_bucket(Bucket="models")
        keys = {"AWS_ACCESS_KEY_ID": key, "AWS_SECRET_ACCESS_KEY": secret}
        yield Minio({"AWS_ENDPOINT_URL": f"http://{address}", "AWS_REGION": region, **keys}, client)
    finally:
        server.kill()
        server.wait()


def is_ready(url):
    try:
        urllib.request.urlopen(url, timeout=2).close()
    except OSError:
        return False
    return True
