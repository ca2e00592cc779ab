"""Carries one piece between two nodes over a TCP connection of its own.

Ray's object store copies a piece several times on its way. So the sender listens on a port for as long as it offers
the piece, and gives it to whoever shows the ticket. The offer and the piece's CRC travel through Ray.
"""

from __future__ import annotations

import contextlib
import dataclasses
import secrets
import socket
from collections.abc import Callable

# Seconds. A firewall may swallow a connection, and one lost packet costs a second.
_CONNECT_TIMEOUT = 2.5
_POLL_INTERVAL = 0.1


@dataclasses.dataclass(frozen=True)
class Offer:
    """Where a piece can be fetched."""

    address: tuple[str, int]
    ticket: bytes = dataclasses.field(repr=False)

    def fetch(self, into: memoryview, timeout: float) -> None:
        """Fills `into` with the piece, or raises `OSError`, at the latest after `timeout` seconds of silence."""
        with socket.create_connection(self.address, min(timeout, _CONNECT_TIMEOUT)) as connection:
            connection.settimeout(timeout)
            connection.sendall(self.ticket)
            _receive(connection, into)


class Listener:
    """Listens on a free port of `host` until it is closed. Raises `OSError` if it cannot."""

    def __init__(self, host: str) -> None:
        self._server = socket.create_server((host, 0), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
        self._server.settimeout(_POLL_INTERVAL)
        self.offer = Offer((host, self._server.getsockname()[1]), secrets.token_bytes(32))

    def serve(self, piece: memoryview, is_over: Callable[[], bool], timeout: float) -> None:
        """Sends `piece` to the first who shows the ticket, unless `is_over` comes true before that."""
        while not is_over():
            with contextlib.suppress(OSError), self._server.accept()[0] as connection:
                connection.settimeout(_CONNECT_TIMEOUT)
                shown = bytearray(len(self.offer.ticket))
                _receive(connection, memoryview(shown))
                if secrets.compare_digest(shown, self.offer.ticket):
                    connection.settimeout(timeout)
                    connection.sendall(piece)
                    # Whoever closes first keeps its port for a minute, and a sender would run out of them.
                    connection.recv(1)
                    return

    def close(self) -> None:
        self._server.close()


def _receive(connection: socket.socket, into: memoryview) -> None:
    while into:
        count = connection.recv_into(into)
        if count == 0:
            raise ConnectionError("the other node has closed the connection")
        into = into[count:]
