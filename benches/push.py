#!/usr/bin/env python3
"""Time and peak resident memory of a first `mega push` beside `s5cmd cp`, to MinIO behind a limited link.

Needs minio and s5cmd on PATH. Contenders take turns; figures are medians.
"""

import argparse
import contextlib
import fcntl
import os
import shutil
import socket
import socketserver
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

from harness import HERE, MEGA, measure
from servers import minio_server

SLICE = 256 * 1024
# What an idle link may catch up on, so that a late wake-up from sleep does not lower the rate.
BURST_SECONDS = 0.01


class Link(socketserver.ThreadingTCPServer):
    """A TCP relay whose connections share one rate towards the store. It splices, so it takes little CPU."""

    daemon_threads = True
    request_queue_size = 1024

    def __init__(self, port: int, mbps: float) -> None:
        super().__init__(("127.0.0.1", 0), socketserver.BaseRequestHandler)
        self.port, self.rate, self.free_at, self.lock = port, mbps * 1e6, 0.0, threading.Lock()
        self.url = f"http://127.0.0.1:{self.server_address[1]}"

    def finish_request(self, client: socket.socket, address: object) -> None:  # type: ignore[override]
        with socket.create_connection(("127.0.0.1", self.port)) as store:
            for end in (client, store):
                end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            replies = threading.Thread(target=self.pump, args=(store, client, False), daemon=True)
            replies.start()
            self.pump(client, store, True)
            replies.join()

    def pump(self, source: socket.socket, sink: socket.socket, is_limited: bool) -> None:
        out, into = os.pipe()
        with contextlib.suppress(OSError):
            fcntl.fcntl(into, fcntl.F_SETPIPE_SZ, SLICE)
        with contextlib.suppress(OSError):
            while count := os.splice(source.fileno(), into, SLICE):
                if is_limited:
                    self.wait_for_turn(count)
                while count:
                    count -= os.splice(out, sink.fileno(), count)
        with contextlib.suppress(OSError):
            sink.shutdown(socket.SHUT_WR)
        os.close(out)
        os.close(into)

    def wait_for_turn(self, count: int) -> None:
        with self.lock:
            due = self.free_at = max(self.free_at, time.monotonic() - BURST_SECONDS) + count / self.rate
        time.sleep(max(0, due - time.monotonic()))


def compare(work: Path, layers: int, mbps: float, runs: int) -> None:
    model, url = work / "model", "s3://models/llama/"
    subprocess.run([sys.executable, HERE / "make_model.py", model, f"--layers={layers}"], check=True)
    size = sum(path.stat().st_size for path in model.iterdir())
    with minio_server.start(work) as minio, Link(minio.port, mbps) as link:
        threading.Thread(target=link.serve_forever, daemon=True).start()
        env = minio.s3_env() | {"AWS_ENDPOINT_URL": link.url, "AWS_ENDPOINT_URL_S3": link.url}
        env |= {"HOME": str(work), "MEGA_CACHE_DIR": str(work / "cache")}
        s5cmd = ["s5cmd", "--endpoint-url", link.url]
        commands = {
            "mega": [MEGA, "push", "--quiet", str(model), url],
            "s5cmd": [*s5cmd, "cp", f"{model}/", url],
        }
        results: dict[str, list[tuple[float, float]]] = {name: [] for name in commands}
        for _ in range(runs):
            for name, command in commands.items():
                os.sync()
                results[name].append(measure(command, env))
                measure([*s5cmd, "rm", f"{url}*"], env)
                shutil.rmtree(work / "cache", ignore_errors=True)
        link.shutdown()
    medians = {
        name: [statistics.median(column) for column in zip(*rows, strict=True)] for name, rows in results.items()
    }
    for name, (seconds, peak) in medians.items():
        print(f"{name:8} {peak:6.0f} MiB  {seconds:6.2f} s  {size / seconds / 1e6:5.0f} MB/s")
    seconds, peak = (ours / theirs for ours, theirs in zip(medians["mega"], medians["s5cmd"], strict=True))
    print(f"mega / s5cmd: {seconds:.2f} times the time, {peak:.2f} times the memory")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--work", type=Path, help="where to put the model and the store")
    parser.add_argument("--layers", type=int, default=20, help="of 88 MB each; the default gives 2 GB")
    parser.add_argument("--mbps", type=float, default=100, help="MB/s for all connections together")
    parser.add_argument("--runs", type=int, default=3)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=arguments.work) as folder:
        compare(Path(folder).absolute(), arguments.layers, arguments.mbps, arguments.runs)
