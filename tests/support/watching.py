"""Follows a command while it runs."""

import json
import re
import threading
import urllib.error
import urllib.request
from pathlib import Path

from .command import wait_until


class Watch:
    """A running command, and the lines that it has printed."""

    def __init__(self, process):
        self.process, self.out, self.err = process, [], []
        streams = [(self.out, process.stdout), (self.err, process.stderr)]
        self.readers = [threading.Thread(target=lines.extend, args=[stream]) for lines, stream in streams]
        for reader in self.readers:
            reader.start()

    def wait(self, condition):
        wait_until(lambda: self.process.poll() is not None or condition())
        assert self.process.poll() is None, self.err

    def stop(self):
        self.process.kill()
        for reader in self.readers:
            reader.join()

    def report(self):
        """The JSON that it has printed by the time that it ends."""
        self.process.wait(240)
        self.stop()
        return json.loads("".join(self.out))

    def said(self, text):
        return sum(text in line for line in self.err)

    def folders(self, count):
        self.wait(lambda: len(self.out) >= count)
        return [Path(line.rstrip("\n")) for line in self.out]

    @property
    def port(self):
        self.wait(lambda: self.err)
        return int(re.fullmatch(r"mega: listening on 127\.0\.0\.1:(\d+)\n", self.err[0])[1])

    def get(self, path, method="GET"):
        request = urllib.request.Request(f"http://127.0.0.1:{self.port}{path}", method=method)
        try:
            reply = urllib.request.urlopen(request, timeout=60)
        except urllib.error.HTTPError as refusal:
            reply = refusal
        with reply:
            return reply.status, reply.read().decode()

    def is_ready(self):
        return self.get("/ready")[0] == 200

    def metrics(self):
        status, text = self.get("/metrics")
        assert status == 200, text
        samples = (line.rpartition(" ") for line in text.splitlines() if not line.startswith("#"))
        return {series: int(value) for series, _, value in samples}

    def of(self, source, name, variant=""):
        return self.metrics()[f'mega_watch_model_{name}{{source="{source}",variant="{variant}"}}']
