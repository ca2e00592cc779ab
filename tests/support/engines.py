"""Inference servers on the CPU, as processes. scripts/engines.sh installs them, and gives them only loopback."""

import contextlib
import dataclasses
import json
import os
import signal
import subprocess
import sys
import time
import urllib.error
import urllib.request
from pathlib import Path

from servers.stores import is_ready, unused_port

ENV = {
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "HF_HUB_OFFLINE": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "SGLANG_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "VLLM_CPU_KVCACHE_SPACE": "1",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "OMP_NUM_THREADS": "1",
    # For /collective_rpc and /v1/load_lora_adapter.
    "VLLM_SERVER_DEV_MODE": "1",
    "VLLM_ALLOW_RUNTIME_LORA_UPDATING": "1",
}
VLLM_FLAGS = ["--dtype", "bfloat16", "--enforce-eager", "--max-model-len", "256", "--max-num-seqs", "4"]
SGLANG_FLAGS = ["--device", "cpu", "--dtype", "bfloat16", "--max-total-tokens", "1024", "--grammar-backend", "none"]
SGLANG_FLAGS += ["--disable-overlap-schedule", "--skip-server-warmup", "--admin-api-key", "made-up"]
# Longer than a block of the KV cache, so that the prefix cache keeps some of it.
PROMPT = [3 + (7 * position) % 61 for position in range(150)]
START_TIMEOUT = 900


class Refused(Exception):
    """The server has answered with an error."""


@dataclasses.dataclass
class Server:
    url: str
    log: Path

    def ask(self, path, body=None, **headers):
        data = None if body is None else json.dumps(body).encode()
        request = urllib.request.Request(self.url + path, data, {"Content-Type": "application/json", **headers})
        try:
            with urllib.request.urlopen(request, timeout=300) as reply:
                return reply.read()
        except urllib.error.HTTPError as error:
            raise Refused(f"{error.code}: {error.read().decode()}") from None

    def names(self):
        return [model["id"] for model in json.loads(self.ask("/v1/models"))["data"]]


class VllmServer(Server):
    def answer(self, tokens=4, **more):
        """The log-probabilities of the likeliest words, at each step of a greedy continuation."""
        body = {"prompt": PROMPT, "max_tokens": tokens, "temperature": 0, "logprobs": 5, "ignore_eos": True, **more}
        return json.loads(self.ask("/v1/completions", body))["choices"][0]["logprobs"]["top_logprobs"]

    def reload(self, **kwargs):
        self.ask("/collective_rpc", {"method": "reload_weights", "kwargs": kwargs})


class SglangServer(Server):
    def answer(self):
        sampling = {"max_new_tokens": 4, "temperature": 0, "ignore_eos": True}
        body = {"input_ids": PROMPT, "sampling_params": sampling, "return_logprob": True, "top_logprobs_num": 5}
        return json.loads(self.ask("/generate", body))["meta_info"]["output_top_logprobs"]

    def reload(self, path):
        self.ask("/update_weights_from_disk", {"model_path": str(path)}, Authorization="Bearer made-up")


@contextlib.contextmanager
def running(command, log, env=()):
    """A process and its children, which all end with the block."""
    with open(log, "wb") as output:
        environment = os.environ | ENV | dict(env)
        process = subprocess.Popen(command, env=environment, stdout=output, stderr=output, start_new_session=True)
    try:
        yield process
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


@contextlib.contextmanager
def _started(kind, command, log, env):
    port = unused_port()
    server = kind(f"http://127.0.0.1:{port}", Path(log))
    with running([*map(str, command), "--host", "127.0.0.1", "--port", str(port)], log, env) as process:
        deadline = time.monotonic() + START_TIMEOUT
        while not is_ready(f"{server.url}/v1/models"):
            assert process.poll() is None and time.monotonic() < deadline, server.log.read_text()[-8000:]
            time.sleep(0.1)
        yield server


def vllm_serving(model, *flags, log, through=(), env=()):
    """A server that is ready. `through` is a command that starts it, such as `mega run SOURCE --`."""
    return _started(VllmServer, [*through, "vllm", "serve", model, *VLLM_FLAGS, *flags], log, env)


def sglang_serving(model, *flags, log):
    command = [sys.executable, "-m", "sglang.launch_server", "--model-path", model, *SGLANG_FLAGS, *flags]
    return _started(SglangServer, command, log, ())
