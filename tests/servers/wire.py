"""A loopback proxy that counts the bytes between a client and a store, and lets a test interfere with each request."""

import contextlib
import http.client
import itertools
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, quote, unquote, urlsplit

from botocore.auth import S3SigV4Auth
from botocore.awsrequest import AWSRequest
from botocore.credentials import Credentials
from support.command import wait_until

from .stores import files_below

MANIFEST, JOURNAL, INDEX = "mega.manifest.json", "mega.journal.json", "model.safetensors.index.json"
PART = 16 << 20


def flipped(data, at):
    return data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :]


class Signer(S3SigV4Auth):
    def payload(self, request):
        """The client's claim about the body stands, so that the store still checks it."""
        return request.context["claim"]


class Exchange:
    """A request, and its reply once it has a `status`. A script may edit either."""

    def __init__(self, handler):
        self.handler, self.method, self.target = handler, handler.command, handler.path
        self.headers = {name.lower(): value for name, value in handler.headers.items()}
        self.size = int(self.headers.get("content-length", 0))
        self.body = handler.rfile.read(self.size)
        url = urlsplit(self.target)
        self.path, self.query = unquote(url.path), dict(parse_qsl(url.query, keep_blank_values=True))
        self.name = self.path.rpartition("/")[2]
        self.status, self.reply_headers, self.reply = None, {}, b""
        self.is_dropped, self.is_chunked = len(self.body) < self.size, False

    def __repr__(self):
        return f"<{self.action} {self.name}: {self.status}>"

    @property
    def action(self):
        if "uploadId" in self.query:
            part = "copy" if "x-amz-copy-source" in self.headers else "part"
            return {"PUT": part, "POST": "complete", "DELETE": "abort", "GET": "list parts"}[self.method]
        if "uploads" in self.query:
            return "create" if self.method == "POST" else "list uploads"
        return "list" if "list-type" in self.query else "delete" if "delete" in self.query else self.method.lower()

    @property
    def is_write(self):
        return self.method not in ("GET", "HEAD")

    @property
    def is_conditional_put(self):
        return self.action == "put" and bool({"if-match", "if-none-match"} & self.headers.keys())

    def forward(self):
        """Lets the store act, unless the request is already answered or dropped."""
        if self.status or self.is_dropped:
            return
        upstream = self.handler.upstream
        upstream.request(self.method, self.target, self.body or None, self.headers)
        reply = upstream.getresponse()
        self.status, self.reply = reply.status, reply.read()
        self.reply_headers = {name.lower(): value for name, value in reply.getheaders()}
        if self.body and self.status >= 400:
            upstream.close()  # MinIO hangs up without notice when it has not read a body.

    def send(self, reply):
        self.handler.wfile.write(reply)

    def refuse(self, status, code):
        self.status, self.reply_headers = status, {"content-type": "application/xml"}
        self.reply = f"<Error><Code>{code}</Code><Message>Refused by the test</Message></Error>".encode()

    def drop(self):
        """Closes the connection with no reply. After `forward`, the store has acted all the same."""
        self.is_dropped = True


class Counted:
    def __init__(self, stream, count):
        self.stream, self.count = stream, count

    def __getattr__(self, name):
        return getattr(self.stream, name)

    def read(self, size):
        return self.count(self.stream.read(size))

    def readline(self, size):
        return self.count(self.stream.readline(size))

    def write(self, data):
        return self.stream.write(self.count(data))


class Relay(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def handle(self):
        wire = self.server
        self.rfile, self.wfile = Counted(self.rfile, wire.counter("up")), Counted(self.wfile, wire.counter("down"))
        self.upstream = http.client.HTTPConnection(wire.upstream, timeout=60)
        wire.connections.add(self)
        try:
            with contextlib.suppress(ConnectionError):
                super().handle()
        finally:
            self.upstream.close()
            wire.connections.remove(self)

    def do_GET(self):
        assert "transfer-encoding" not in self.headers, "S3 needs a Content-Length"
        exchange = self.server.exchange_type(self)
        self.server.log.append(exchange)
        if self.server.script and not exchange.is_dropped:
            self.server.script(exchange)
        exchange.forward()
        reply, headers = exchange.reply, exchange.reply_headers
        if len(reply) + exchange.size > 1 << 16:
            exchange.body = exchange.reply = b""  # The log would hold the whole model.
        if exchange.is_dropped:
            self.close_connection = True
            return
        if self.command != "HEAD" or "content-length" not in headers:
            headers["content-length"] = len(reply)
        self.send_response_only(exchange.status)
        if exchange.is_chunked:
            del headers["content-length"]
            self.send_header("transfer-encoding", "chunked")
            reply = b"%x\r\n%s\r\n0\r\n\r\n" % (len(reply), reply)
        for name, value in headers.items():
            if name not in ("transfer-encoding", "connection"):
                self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            exchange.send(reply)

    do_HEAD = do_PUT = do_PATCH = do_POST = do_DELETE = do_GET

    def log_message(self, *args):
        pass


class Wire(ThreadingHTTPServer):
    """`script(exchange)` sees each request first, and holds it by blocking. What it leaves alone is forwarded.

    `up` and `down` are the bytes from and to clients, headers included.
    """

    request_queue_size = 1024
    exchange_type = Exchange

    def __init__(self, upstream):
        super().__init__(("127.0.0.1", 0), Relay)
        self.upstream, self.url = urlsplit(upstream).netloc, f"http://127.0.0.1:{self.server_port}"
        self.script, self.connections, self._lock = None, set(), threading.Lock()
        self.reset()

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()
        return self

    def __exit__(self, *exc):
        self.shutdown()
        self.server_close()

    def reset(self):
        self.log, self.up, self.down = [], 0, 0

    def counter(self, direction):
        def count(data):
            with self._lock:
                setattr(self, direction, getattr(self, direction) + len(data))
            return data

        return count

    def settle(self):
        """Waits until the store has dealt with the last requests of a client that is gone."""
        wait_until(lambda: not self.connections)

    def seen(self, action):
        return [exchange for exchange in self.log if exchange.action == action]


def once(wanted, act):
    """A script that does `act` to the first request that is `wanted`."""
    turns = itertools.count()
    return lambda exchange: wanted(exchange) and next(turns) == 0 and act(exchange)


def in_turn(*scripts):
    """A script that does what each of `scripts` does."""

    def script(exchange):
        for each in scripts:
            each(exchange)

    return script


class Flip:
    """A script that flips a bit in the first byte of `data`, in the first `times` replies that hold it.

    `sizes` narrows it to replies of those lengths. `count` is how many it has damaged.
    """

    def __init__(self, data, times=1, sizes=range(1 << 40)):
        self.data, self.times, self.sizes = data, times, sizes
        self.count, self.lock = 0, threading.Lock()

    def __call__(self, exchange):
        if exchange.action != "get":
            return
        exchange.forward()
        at = exchange.reply.find(self.data) if len(exchange.reply) in self.sizes else -1
        with self.lock:
            if at >= 0 and self.count < self.times:
                exchange.reply = flipped(exchange.reply, at)
                self.count += 1


class Site(Wire):
    """A prefix of MinIO's bucket that nothing else uses, behind a wire. Its own methods go round the wire."""

    numbers = itertools.count()

    def __init__(self, minio):
        super().__init__(minio.env["AWS_ENDPOINT_URL"])
        self.minio, self.prefix = minio, f"site-{next(self.numbers):04}"
        self.source, self.env = f"s3://models/{self.prefix}/", minio.env | {"AWS_ENDPOINT_URL": self.url}

    def sign(self, exchange):
        """Makes a request that is anonymous, or that a script has edited, acceptable to MinIO."""
        env, headers = self.minio.env, exchange.headers
        query = [f"{name}={quote(value, safe='')}" for name, value in exchange.query.items() if name[:6] != "X-Amz-"]
        exchange.target = quote(exchange.path) + f"?{'&'.join(query)}" * bool(query)
        claim = headers.pop("x-amz-content-sha256", "UNSIGNED-PAYLOAD")
        request = AWSRequest(exchange.method, self.url + exchange.target, headers | {"host": self.url[7:]})
        request.context["claim"] = claim
        keys = Credentials(env["AWS_ACCESS_KEY_ID"], env["AWS_SECRET_ACCESS_KEY"])
        Signer(keys, "s3", env["AWS_REGION"]).add_auth(request)
        exchange.headers = {name.lower(): value for name, value in request.headers.items()}

    def upload(self, folder):
        for name, path in files_below(folder):
            self.put(name, path.read_bytes())

    def put(self, name, data):
        self.minio.client.put_object(Bucket="models", Key=f"{self.prefix}/{name}", Body=data)

    def get(self, name):
        return self.minio.client.get_object(Bucket="models", Key=f"{self.prefix}/{name}")["Body"].read()

    def delete(self, name):
        self.minio.client.delete_object(Bucket="models", Key=f"{self.prefix}/{name}")

    def names(self):
        listing = self.minio.client.list_objects_v2(Bucket="models", Prefix=f"{self.prefix}/")
        return {item["Key"].partition("/")[2] for item in listing.get("Contents", [])}

    def files(self):
        """Everything but the manifest, as another tool reads it."""
        return {name: self.get(name) for name in self.names() - {MANIFEST}}

    def uploads(self):
        """The keys of unfinished uploads among those begun since `reset`. MinIO lists them by exact key alone."""
        keys = {exchange.path.removeprefix("/models/") for exchange in self.seen("create")}
        found = (self.minio.client.list_multipart_uploads(Bucket="models", Prefix=key) for key in keys)
        return sorted(upload["Key"] for listing in found for upload in listing.get("Uploads", []))


@contextlib.contextmanager
def open_site(minio):
    """A site that is emptied afterwards."""
    with Site(minio) as site:
        yield site
    for name in site.names():
        site.delete(name)
