"""Scripts for a store, which put a load in a known state."""

import contextlib
import os
import threading

# The places for `published` whose bytes come from the store.
PLACES = ["s3", "http", "hub"]


def with_body(body):
    """A script that leaves replies with blocks to `body(handler, data, start)`, and hangs up after each."""

    def script(handler):
        def send(file, start, end):
            handler.close_connection = True
            body(handler, os.pread(file.fileno(), end - start, start), start)

        if handler.asked.is_bulk:
            handler.body = send

    return script


@contextlib.contextmanager
def held(store, stop):
    """Replies with blocks fall silent at the offset `stop(path)` of their file, until this ends."""
    release, earlier = threading.Event(), store.script

    def body(handler, data, start):
        count = max(0, stop(handler.path) - start)
        handler.wfile.write(data[:count])
        if data[count:]:
            release.wait()
            handler.wfile.write(data[count:])

    store.script = with_body(body)
    try:
        yield
    finally:
        store.script = earlier
        release.set()
