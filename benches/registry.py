"""Seconds to fetch a model from a real registry that is far away, beside `oras pull`.

The registry is behind a proxy with the latency and the limit on each connection of race.py's `far`.
"""

import argparse
import asyncio
import shutil
import statistics
import subprocess
import tempfile
import threading
import time
from pathlib import Path

from harness import MEGA, isolate, measure
from make_model import make_model
from race import SCENARIOS
from servers import registry

FAR = SCENARIOS["far"][1]
PIECE = 256 << 10


class FarProxy:
    """Delays what a client sends by the latency, and paces what each connection receives."""

    def __init__(self, upstream: str) -> None:
        self.upstream, self.received = upstream.split(":"), 0
        loop = asyncio.new_event_loop()
        server = loop.run_until_complete(asyncio.start_server(self.relay, "127.0.0.1", 0, backlog=1024))
        self.host = f"127.0.0.1:{server.sockets[0].getsockname()[1]}"
        threading.Thread(target=loop.run_forever, daemon=True).start()

    async def relay(self, from_client: asyncio.StreamReader, to_client: asyncio.StreamWriter) -> None:
        from_server, to_server = await asyncio.open_connection(*self.upstream, limit=PIECE)

        async def send() -> None:
            while request := await from_client.read(PIECE):
                await asyncio.sleep(FAR["latency_ms"] / 1000)
                to_server.write(request)
            to_server.close()

        async def receive() -> None:
            free_at = 0.0
            while piece := await from_server.read(PIECE):
                self.received += len(piece)
                # A sleep that has lasted too long is made up for, but idle time is not saved up.
                free_at = max(free_at, time.monotonic() - 0.01) + len(piece) / (FAR["conn_mbps"] * 1e6)
                await asyncio.sleep(free_at - time.monotonic())
                to_client.write(piece)
                await to_client.drain()
            to_client.close()

        await asyncio.gather(send(), receive(), return_exceptions=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--work", type=Path, default=Path(tempfile.gettempdir()) / "mega-bench")
    args = parser.parse_args()
    work = args.work.absolute() / "registry"
    shutil.rmtree(work, ignore_errors=True)
    isolate(work / "home")
    make_model(work / "model")
    names = sorted(path.name for path in (work / "model").iterdir())
    with registry.start(work / "server") as server:
        subprocess.run(
            ["oras", "push", "--plain-http", f"{server.host}/m:oras", *names], cwd=work / "model", check=True
        )
        subprocess.run([MEGA, "push", work / "model", f"oci://{server.host}/m:mega"], check=True)
        proxy, out = FarProxy(server.host), str(work / "out")
        pull = ["oras", "pull", "--plain-http", f"{proxy.host}/m:oras", "--output", out]
        commands = {
            "oras pull": pull,
            "oras pull --concurrency 64": [*pull, "--concurrency", "64"],
            "mega prefetch, pushed by oras": [MEGA, "prefetch", "--quiet", f"oci://{proxy.host}/m:oras"],
            "mega prefetch, pushed by mega": [MEGA, "prefetch", "--quiet", f"oci://{proxy.host}/m:mega"],
        }
        times: dict[str, list[float]] = {name: [] for name in commands}
        for _ in range(args.runs):
            for name, command in commands.items():
                shutil.rmtree(out, ignore_errors=True)
                times[name].append(measure(command, {"MEGA_CACHE_DIR": out})[0])
        for name, seconds in times.items():
            print(f"{name:32} {statistics.median(seconds):6.2f} s ({min(seconds):.2f} to {max(seconds):.2f})")
        before = proxy.received
        seconds, _ = measure(commands["mega prefetch, pushed by mega"], {"MEGA_CACHE_DIR": out})
        print(f"a restart takes {seconds:.2f} s, and fetches {proxy.received - before} bytes")
    shutil.rmtree(work)


if __name__ == "__main__":
    main()
