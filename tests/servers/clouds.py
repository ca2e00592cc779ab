"""Every kind of source behind one interface, with a wire in front that counts and breaks."""

import base64
import contextlib
import json
import os
import ssl
import sys
import threading
from urllib.parse import quote

import pytest
import trustme

from . import registry, stores
from .wire import MANIFEST, Exchange, Site, Wire

REMOTE = ("s3", "http", "hub", "gs", "az", "webhdfs", "oci")
ALL = ("path", *REMOTE)
# Both are base64, as an Azure key must be.
SECRET, WRONG = "madeUpSecret0123", "wrongSecret45678"


def each(*kinds):
    """Runs a test with the fixture `cloud` as each of `kinds`."""
    return pytest.mark.parametrize("cloud", kinds, indirect=True)


def basic(login):
    return "Basic " + base64.b64encode(login.encode()).decode()


def xml(root, *parts, **fields):
    inner = "".join(f"<{name}>{value}</{name}>" for name, value in fields.items()) + "".join(parts)
    return f"<{root}>{inner}</{root}>"


class Call(Exchange):
    """A request to a cloud. `range` is what it asks of an object's bytes, if it is the one that gets them."""

    def __init__(self, handler):
        super().__init__(handler)
        self.door, self.cloud = handler.server, handler.server.cloud
        self.range, self.cut_at, self.stalls = self.cloud.range_of(self), None, False

    @property
    def action(self):
        return self.cloud.action_of(self) or super().action

    @property
    def is_bulk(self):
        """Whether it asks for blocks, rather than a header."""
        return self.method == "GET" and stores.asks_for_blocks(self.path, self.headers, self.range)

    def forward(self):
        if not (self.status or self.is_dropped):
            self.cloud.serve(self)

    def pass_on(self):
        """Sends it to the server behind the door."""
        super().forward()

    def answer(self, status, body=b"", kind="application/json", headers=None):
        body = json.dumps(body) if isinstance(body, dict) else body
        self.status, self.reply = status, body.encode() if isinstance(body, str) else body
        self.reply_headers = {"content-type": kind} | (headers or {})

    def redirect(self, location):
        self.answer(307, headers={"location": location})

    def refuse(self, status, code):
        self.cloud.refuse(self, status, code)

    def cut(self, after, stalls=False):
        """Sends so many bytes of the body, and then hangs up or falls silent."""
        self.cut_at, self.stalls = after, stalls

    def send(self, reply):
        part = memoryview(reply)[: self.cut_at]
        super().send(part)
        if self.range and self.status in (200, 206):
            self.cloud.sent.append((self.name, len(part)))
        if len(part) < len(reply):
            self.handler.close_connection = True
            if self.stalls:
                self.handler.rfile.read(1)  # Ends when the client hangs up.


class Door(Wire):
    """One of a cloud's addresses. It speaks TLS once it has a `context`."""

    exchange_type = Call

    def __init__(self, cloud, upstream):
        super().__init__(upstream)
        self.cloud, self.context, self.script = cloud, None, cloud.admit

    def serve_forever(self, poll_interval):
        super().serve_forever(0.005)

    def get_request(self):
        connection, address = super().get_request()
        if self.context:
            connection = self.context.wrap_socket(connection, server_side=True, do_handshake_on_connect=False)
        return connection, address

    def handle_error(self, request, address):
        """A client that refuses the certificate is not the server's failure."""
        if not isinstance(sys.exception(), ssl.SSLError):
            self.cloud.errors.append(sys.exception())


class Cloud(contextlib.ExitStack):
    """`script(call)` sees each request first. `put`, `get`, `delete` and `names` go round the wire.

    A kind supplies those, `url(key)`, `settings()` for its `endpoint` and `secret`, and `serve(call)`.
    """

    right_secret = SECRET

    def __init__(self, monkeypatch):
        super().__init__()
        self.monkeypatch, self.doors, self.errors, self.lock = monkeypatch, [], [], threading.RLock()
        self.script, self.page_size, self.log, self.sent = None, 1000, [], []

    def __exit__(self, *failure):
        super().__exit__(*failure)
        assert not self.errors

    def open_door(self, upstream=""):
        self.doors.append(self.enter_context(Door(self, upstream)))
        return self.doors[-1]

    def configure(self, endpoint=None, secret=None):
        self.endpoint, self.secret = endpoint or self.doors[0].url, secret or self.right_secret
        for name, value in self.settings().items():
            self.monkeypatch.setenv(name, value)

    def secure(self, pem):
        """Moves to TLS, with a certificate from a new authority, whose own is written to `pem`."""
        authority, context = trustme.CA(), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        authority.issue_cert("127.0.0.1").configure_cert(context)
        authority.cert_pem.write_to_path(pem)
        for door in self.doors:
            door.context, door.url = context, door.url.replace("http:", "https:")
        self.configure()

    def upload(self, folder, key="llama"):
        """Returns the source that names the copy."""
        for name, path in stores.files_below(folder):
            self.put(f"{key}/{name}", path.read_bytes())
        return self.url(f"{key}/")

    def files(self, key="llama"):
        """Everything below `key` but the manifest, as another tool reads it."""
        names = {name.removeprefix(f"{key}/") for name in self.names() if name.startswith(f"{key}/")}
        return {name: self.get(f"{key}/{name}") for name in names - {MANIFEST}}

    def admit(self, call):
        self.log.append(call)
        if self.script:
            self.script(call)

    def range_of(self, call):
        return stores.range_in(call.headers)

    def action_of(self, call):
        """Its name for the request, unless that is as in S3."""

    def refuse(self, call, status, code):
        Exchange.refuse(call, status, code)

    def seen(self, action):
        return [call for call in self.log if call.action == action]

    def settle(self):
        for door in self.doors:
            door.settle()

    def reset(self):
        self.settle()
        self.script, self.log, self.sent = None, [], []

    @property
    def moved(self):
        """The bytes of objects that commands, which must have ended, were sent."""
        self.settle()
        return sum(count for _, count in self.sent)


class Folder(Cloud):
    def put(self, key, data):
        (self.folder / key).parent.mkdir(parents=True, exist_ok=True)
        (self.folder / ".upload").write_bytes(data)
        os.replace(self.folder / ".upload", self.folder / key)

    def delete(self, key):
        (self.folder / key).unlink()


class Local(Folder):
    kind = "path"

    def __init__(self, root, monkeypatch):
        super().__init__(monkeypatch)
        self.folder = root

    def configure(self):
        self.monkeypatch.setenv("MEGA_CACHE_LOCAL", "1")

    def url(self, key):
        return f"{self.folder}/{key}"


class Web(Folder):
    kind = "http"

    def __init__(self, root, monkeypatch):
        super().__init__(monkeypatch)
        self.folder = root / "models"
        self.open_door(self.enter_context(stores.Store(root)).url)

    def settings(self):
        return {}

    def url(self, key):
        return f"{self.endpoint.replace('://', f'://me:{self.secret}@')}/models/{quote(key)}"

    def serve(self, call):
        if call.headers.get("authorization") != basic(f"me:{SECRET}"):
            call.refuse(401, "Unauthorized")
        call.pass_on()


class Hub(Folder):
    kind = "hub"

    def __init__(self, root, monkeypatch):
        super().__init__(monkeypatch)
        self.folder, self.is_published = root / "models", False
        front, cdn = (self.enter_context(stores.Store(path)) for path in (root / "nothing", root))
        self.api, self.cdn = self.open_door(front.url), self.open_door(cdn.url)
        self.hub = stores.Hub(front, cdn, self.folder)

    def settings(self):
        self.hub.cdn.url = self.cdn.url
        return {"HF_ENDPOINT": self.endpoint, "HF_TOKEN": self.secret}

    def url(self, key):
        return f"hf://org/name/{key}"

    def put(self, key, data):
        super().put(key, data)
        self.is_published = False

    def range_of(self, call):
        return super().range_of(call) if call.door is self.cdn else range(0)

    def action_of(self, call):
        return "/tree/" in call.path and "list"

    def serve(self, call):
        with self.lock:
            if not self.is_published:
                self.hub.publish()
                self.is_published = True
        if call.door is self.api and call.headers.get("authorization") != f"Bearer {SECRET}":
            call.refuse(401, "Unauthorized")
        call.pass_on()


class S3(Cloud):
    kind = "s3"

    def __init__(self, minio, monkeypatch):
        super().__init__(monkeypatch)
        self.site, self.right_secret = Site(minio), minio.env["AWS_SECRET_ACCESS_KEY"]
        self.put, self.get, self.delete, self.names = self.site.put, self.site.get, self.site.delete, self.site.names
        self.callback(self.site.server_close)
        self.open_door(minio.env["AWS_ENDPOINT_URL"])

    def settings(self):
        return self.site.minio.env | {"AWS_ENDPOINT_URL": self.endpoint, "AWS_SECRET_ACCESS_KEY": self.secret}

    def url(self, key):
        return self.site.source + key

    def serve(self, call):
        if call.action == "list" and self.page_size < 1000:
            call.query["max-keys"] = str(self.page_size)
            self.site.sign(call)
        call.pass_on()


class Oci(Cloud):
    """One tag of a real registry, whose layers are files as oras writes them. The door asks for a password."""

    kind = "oci"

    def __init__(self, server, monkeypatch):
        super().__init__(monkeypatch)
        self.server, self.repository = server, server.new_repository()
        self.layers, self.file_names, self.is_published = {}, {}, False
        self.open_door(server.url)

    @property
    def host(self):
        return self.endpoint.partition("://")[2]

    def settings(self):
        registry.save_login(self.host, {"auth": registry.basic("me", self.secret)})
        return {}

    def url(self, key):
        return f"oci://{self.host}/{self.repository}:v1/{key}"

    def put(self, key, data):
        self.layers[key] = self.server.put_blob(self.repository, data, annotations={registry.TITLE: key})
        self.file_names[self.layers[key]["digest"]] = key.rpartition("/")[2]
        self.is_published = False

    def admit(self, call):
        call.name = self.file_names.get(call.name, call.name)
        super().admit(call)

    def refuse(self, call, status, code):
        call.answer(status, {"errors": [{"code": code, "message": "Refused by the test"}]})

    def serve(self, call):
        with self.lock:
            if not self.is_published:
                self.server.put_image(self.repository, list(self.layers.values()))
                self.is_published = True
        if call.headers.get("authorization") != basic(f"me:{SECRET}"):
            call.refuse(401, "UNAUTHORIZED")
            call.reply_headers["www-authenticate"] = 'Basic realm="tests"'
        call.pass_on()
