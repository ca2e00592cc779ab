"""Stores behind a forward proxy."""

import contextlib
import http.client
import select
import socket
from urllib.parse import quote, urlsplit

import pytest
from servers.clouds import REMOTE, basic, each
from servers.stores import unused_port
from servers.wire import Exchange, Relay, Wire
from support.command import fails, load, mega, run
from support.models import tree, write_model

PASSWORD = "hunter2@:/"


class Tunnel(Relay):
    def do_CONNECT(self):
        exchange = Exchange(self)
        self.server.log.append(exchange)
        self.close_connection = True
        if not self.server.admits(exchange):
            return self.send_error(407)
        with socket.create_connection(("127.0.0.1", urlsplit(f"//{self.path}").port)) as upstream:
            self.send_response_only(200)
            self.end_headers()
            peers = {upstream: self.connection, self.connection: upstream}
            with contextlib.suppress(ConnectionError):
                while data := (ready := select.select(peers, [], [])[0][0]).recv(1 << 16):
                    peers[ready].sendall(data)
        return None


class Proxy(Wire):
    """It wants a password, and reaches loopback alone."""

    def __init__(self):
        super().__init__("")
        self.RequestHandlerClass, self.script = Tunnel, self.relay

    def address(self, password=PASSWORD):
        return self.url.replace("://", f"://me:{quote(password, safe='')}@")

    def admits(self, exchange):
        return exchange.headers.pop("proxy-authorization", None) == basic(f"me:{PASSWORD}")

    def relay(self, exchange):
        if not self.admits(exchange):
            return exchange.refuse(407, "ProxyAuthenticationRequired")
        url = urlsplit(exchange.target)
        exchange.target = exchange.target.removeprefix(f"http://{url.netloc}")
        exchange.handler.upstream.close()
        exchange.handler.upstream = http.client.HTTPConnection("127.0.0.1", url.port)
        return None


@pytest.fixture
def proxy(cloud, monkeypatch):
    """No setting names it yet."""
    for name in ("HTTP_PROXY", "HTTPS_PROXY", "ALL_PROXY", "NO_PROXY"):
        monkeypatch.delenv(name, raising=False)
        monkeypatch.delenv(name.lower(), raising=False)
    with Proxy() as proxy:
        yield proxy


@pytest.fixture
def digests(tmp_path):
    return write_model(tmp_path / "model", 1, 1, 1000)


@pytest.fixture
def source(cloud, digests, tmp_path, request, monkeypatch):
    """A model, behind TLS if the test's `scheme` says so."""
    if request.node.callspec.params.get("scheme") == "https":
        cloud.secure(tmp_path / "ca.pem")
        monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "ca.pem"))
        monkeypatch.delenv("SSL_CERT_DIR", raising=False)
    return cloud.upload(tmp_path / "model")


@pytest.mark.parametrize("scheme", ["http", "https"])
@each(*REMOTE)
def test_every_request_goes_through_the_proxy_and_its_password_no_further(cloud, source, digests, proxy, scheme):
    assert load(source, **{f"{scheme.upper()}_PROXY": proxy.address()})["tensors"] == digests
    assert not any("proxy-authorization" in call.headers for call in cloud.log)
    if scheme == "http":
        assert len(proxy.log) == len(cloud.log)
    else:
        assert {(it.method, f"https://{it.target}") for it in proxy.log} == {("CONNECT", it.url) for it in cloud.doors}


@each("s3", "gs", "az")
def test_a_push_goes_through_the_proxy(cloud, digests, proxy, tmp_path):
    mega("push", "model", cloud.url("llama"), HTTP_PROXY=proxy.address())
    assert cloud.files() == tree(tmp_path / "model") and len(proxy.log) == len(cloud.log)


@each("http")
def test_the_settings_rank_as_in_curl(source, proxy):
    ours, closed = proxy.address(), f"http://127.0.0.1:{unused_port()}"
    for env, is_proxied in [
        ({"http_proxy": ours}, True),
        ({"HTTP_PROXY": ours.removeprefix("http://")}, True),
        ({"ALL_PROXY": ours}, True),
        ({"ALL_PROXY": closed, "HTTP_PROXY": ours}, True),
        ({"ALL_PROXY": ours, "HTTP_PROXY": ""}, True),
        ({"HTTPS_PROXY": ours}, False),
        ({"ALL_PROXY": ours, "NO_PROXY": "example.invalid, 127.0.0.1"}, False),
        ({"ALL_PROXY": ours, "no_proxy": "127.0.0.0/8"}, False),
        ({"ALL_PROXY": "socks5://127.0.0.1:1", "NO_PROXY": "127.0.0.0/8"}, False),
        ({"ALL_PROXY": ours, "NO_PROXY": "*"}, False),
        ({"ALL_PROXY": ours, "NO_PROXY": "example.invalid"}, True),
    ]:
        proxy.reset()
        mega("inspect", source, **env)
        assert bool(proxy.log) == is_proxied, env


@pytest.mark.parametrize("scheme", ["http", "https"])
@each("s3", "hub")
def test_a_proxy_that_refuses_or_is_not_there_is_named_without_its_password(source, proxy, scheme):
    closed = f"127.0.0.1:{unused_port()}"
    for setting in (f"{scheme.upper()}_PROXY", "ALL_PROXY"):
        refused = fails("access_denied", "load", source, **{setting: proxy.address("hunter2")})
        absent = fails(
            "unreachable", "load", source, **{setting: f"http://me:hunter2@{closed}"}, MEGA_RETRY_TIMEOUT=0.1
        )
        assert setting in refused and "407" in refused and "gave up" not in refused
        assert setting in absent and closed in absent and "hunter2" not in refused + absent


@each("http")
def test_the_password_of_a_proxy_is_never_shown(source, proxy):
    settings = [proxy.address("hunter2"), f"http://me:hunter2@127.0.0.1:{unused_port()}"]
    for setting in [*settings, settings[1].replace("http", "socks5"), "http://me:hunter2@127.0.0.1:port"]:
        runs = [
            run(*words, "-v", HTTP_PROXY=setting, MEGA_RETRY_TIMEOUT=0.1) for words in (["load", source], ["doctor"])
        ]
        assert runs[0].returncode and "HTTP_PROXY" in runs[0].stderr, setting
        assert "hunter2" not in "".join(done.stdout + done.stderr for done in runs)
