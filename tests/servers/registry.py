"""Distribution, the reference OCI registry, on loopback: open, with a password, or with tokens."""

import base64
import contextlib
import hashlib
import itertools
import json
import os
import socket
import subprocess
import sys
import threading
import time
import urllib.error
import urllib.request
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, urlsplit

USER, PASSWORD, REFRESH_TOKEN = "ann", "madeUpSecret0123", "madeUpRefreshToken"
# The bcrypt hash of PASSWORD.
PASSWORD_HASH = "$2b$04$Q/mcT4gAD1BUlPf0m/2LKOrIphF9dqwGkEyhHXZzxaV.uu92inp6K"
IMAGE = "application/vnd.oci.image.manifest.v1+json"
TITLE = "org.opencontainers.image.title"


def digest_of(data):
    return "sha256:" + hashlib.sha256(data).hexdigest()


def basic(user, password):
    return base64.b64encode(f"{user}:{password}".encode()).decode()


def save_login(host, login=None, **config):
    """Writes Docker's configuration in the test's home, as `docker login` does."""
    folder = os.path.expanduser("~/.docker")
    os.makedirs(folder, exist_ok=True)
    with open(f"{folder}/config.json", "w") as file:
        json.dump(config or {"auths": {host: login or {"auth": basic(USER, PASSWORD)}}}, file)


class Registry:
    """Its methods go straight to the server, and work only if that needs no login."""

    def __init__(self, port, root):
        self.host, self.url, self.root = f"127.0.0.1:{port}", f"http://127.0.0.1:{port}", root
        self.numbers = itertools.count()

    def new_repository(self):
        return f"team/model-{next(self.numbers)}"

    def call(self, method, path, body=None, **headers):
        url = path if "://" in path else f"{self.url}/v2/{path}"
        headers = {name.replace("_", "-"): value for name, value in headers.items()}
        with urllib.request.urlopen(urllib.request.Request(url, body, headers, method=method), timeout=60) as reply:
            return reply.headers, reply.read()

    def put_blob(self, repository, data, kind="application/vnd.oci.image.layer.v1.tar", annotations=None):
        """Returns its descriptor."""
        upload = self.call("POST", f"{repository}/blobs/uploads/", b"")[0]["location"]
        self.call("PUT", f"{upload}&digest={digest_of(data)}", data, content_type="application/octet-stream")
        descriptor = {"mediaType": kind, "digest": digest_of(data), "size": len(data)}
        return descriptor | ({"annotations": annotations} if annotations else {})

    def put_image(self, repository, layers, config="application/vnd.oci.empty.v1+json", tag="v1"):
        """Returns its digest."""
        config = self.put_blob(repository, b"{}", config)
        manifest = json.dumps({"schemaVersion": 2, "mediaType": IMAGE, "config": config, "layers": layers}).encode()
        self.call("PUT", f"{repository}/manifests/{tag}", manifest, content_type=IMAGE)
        return digest_of(manifest)

    def manifest(self, repository, tag="v1"):
        return json.loads(self.call("GET", f"{repository}/manifests/{tag}", accept=IMAGE)[1])

    def blob_path(self, digest):
        """Where the server keeps a blob, for all repositories."""
        return self.root / f"docker/registry/v2/blobs/sha256/{digest[7:9]}/{digest[7:]}/data"

    def is_ready(self):
        try:
            self.call("GET", "")
        except urllib.error.HTTPError:
            return True
        except OSError:
            return False
        return True


@contextlib.contextmanager
def start(home, auth=None):
    """Its data is in `home`. `auth` is that section of its configuration."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        registry = Registry(listener.getsockname()[1], home / "data")
    config = {
        "version": "0.1",
        "log": {"level": "error", "accesslog": {"disabled": True}},
        "storage": {"filesystem": {"rootdirectory": str(registry.root)}},
        "http": {"addr": registry.host, "secret": "made-up"},
    }
    home.mkdir(parents=True, exist_ok=True)
    (home / "config.yml").write_text(json.dumps(config | ({"auth": auth} if auth else {})))
    command, env = ["docker-registry", "serve", home / "config.yml"], {"PATH": os.environ["PATH"]}
    server = subprocess.Popen(command, env=env, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    try:
        deadline = time.monotonic() + 60
        while not registry.is_ready():
            if server.poll() is not None or time.monotonic() > deadline:
                sys.exit("the registry did not start")
            time.sleep(0.02)
        yield registry
    finally:
        server.kill()
        server.wait()


def with_password(home):
    """The `auth` of a registry that wants USER and PASSWORD with each request."""
    home.mkdir(parents=True, exist_ok=True)
    (home / "htpasswd").write_text(f"{USER}:{PASSWORD_HASH}\n")
    return {"htpasswd": {"realm": "tests", "path": str(home / "htpasswd")}}


class TokenHandler(BaseHTTPRequestHandler):
    def do_GET(self):
        login = self.headers.get("authorization")
        if login not in (None, f"Basic {basic(USER, PASSWORD)}"):
            return self.answer(401, {"errors": [{"code": "UNAUTHORIZED", "message": "wrong password"}]})
        query = parse_qs(urlsplit(self.path).query)
        self.answer(200, {"token": self.server.grant(query, query.get("scope", []), bool(login))})

    def do_POST(self):
        form = parse_qs(self.rfile.read(int(self.headers["content-length"])).decode())
        if (form["grant_type"], form["refresh_token"]) != (["refresh_token"], [REFRESH_TOKEN]):
            return self.answer(400, {"error": "invalid_grant"})
        self.answer(200, {"access_token": self.server.grant(form, form["scope"][0].split(), True)})

    def answer(self, status, body):
        body = json.dumps(body | {"expires_in": self.server.expires_in}).encode()
        self.send_response(status)
        self.send_header("content-length", len(body))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *args):
        pass


class TokenService(ThreadingHTTPServer):
    """Signs tokens that the registry checks. USER may do anything, and others may pull from `public/`."""

    def __init__(self, home):
        import trustme

        super().__init__(("127.0.0.1", 0), TokenHandler)
        self.authority, self.granted, self.expires_in = trustme.CA(), [], 300
        home.mkdir(parents=True, exist_ok=True)
        self.authority.cert_pem.write_to_path(home / "tokens.pem")
        realm, bundle = f"http://127.0.0.1:{self.server_port}/token", str(home / "tokens.pem")
        self.auth = {"token": {"realm": realm, "service": "registry", "issuer": "tests", "rootcertbundle": bundle}}

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()
        return self

    def __exit__(self, *exc):
        self.shutdown()
        self.server_close()

    def grant(self, parameters, scopes, is_logged_in):
        access = []
        for kind, name, actions in (scope.split(":") for scope in scopes):
            allowed = actions.split(",") if is_logged_in else ["pull"] if name.startswith("public/") else []
            access.append({"type": kind, "name": name, "actions": allowed})
        now = int(time.time())
        claims = {"iss": "tests", "aud": parameters["service"][0], "exp": now + 300, "nbf": now - 10, "access": access}
        self.granted.append(self.sign(claims | {"jti": str(len(self.granted))}))
        return self.granted[-1]

    def sign(self, claims):
        from cryptography.hazmat.primitives import hashes, serialization
        from cryptography.hazmat.primitives.asymmetric import ec, utils

        def encode(data):
            return base64.urlsafe_b64encode(data).decode().rstrip("=")

        certificate = "".join(self.authority.cert_pem.bytes().decode().splitlines()[1:-1])
        header = {"typ": "JWT", "alg": "ES256", "x5c": [certificate]}
        signed = ".".join(encode(json.dumps(part).encode()) for part in (header, claims))
        key = serialization.load_pem_private_key(self.authority.private_key_pem.bytes(), None)
        numbers = utils.decode_dss_signature(key.sign(signed.encode(), ec.ECDSA(hashes.SHA256())))
        return f"{signed}.{encode(b''.join(number.to_bytes(32, 'big') for number in numbers))}"
