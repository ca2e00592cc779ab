"""A proxy that is itself every host that it is asked for, so that a client can use a cloud's real names on loopback."""

import ssl

import trustme

from .wire import Relay


class Tunnel(Relay):
    def do_CONNECT(self):
        host = self.path.rpartition(":")[0]
        self.server.hosts.append(host)
        self.send_response_only(200)
        self.end_headers()
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        self.server.authority.issue_cert(host).configure_cert(context)
        with context.wrap_socket(self.connection, server_side=True) as connection:
            Relay(connection, self.client_address, self.server)
        self.close_connection = True


def take_all_https(door, monkeypatch, folder):
    """Makes `door` the proxy for TLS. Its `hosts` are those that clients have asked for."""
    door.RequestHandlerClass, door.hosts, door.authority = Tunnel, [], trustme.CA()
    door.authority.cert_pem.write_to_path(folder / "tunnel.pem")
    monkeypatch.setenv("SSL_CERT_FILE", str(folder / "tunnel.pem"))
    monkeypatch.delenv("SSL_CERT_DIR", raising=False)
    for name, value in {"HTTPS_PROXY": door.url, "NO_PROXY": "127.0.0.1"}.items():
        monkeypatch.setenv(name, value)
        monkeypatch.setenv(name.lower(), value)
