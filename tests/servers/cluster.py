"""A real Ray cluster of several nodes on this machine, each with a cache of its own. It stays on loopback.

with Cluster(folder, store.s3_env()) as cluster:
    nodes = [cluster.add_node(labels={"pool": "a"}) for _ in range(3)]
    cluster.connect()
"""

import contextlib
import dataclasses
import os
import secrets
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Self
from unittest import mock

import ray
from ray import cluster_utils
from ray._private import ray_constants

ADDRESS = "127.0.0.1"
LOOPBACK_ONLY = {
    "RAY_USAGE_STATS_ENABLED": "0",
    # With statistics off, the head would still post to usage-stats.ray.io that they are off.
    "RAY_USAGE_STATS_REPORT_URL": "",
    # Despite its name it holds on Linux too. Without it Ray swaps 127.0.0.1 for the address that routes to 8.8.8.8.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "AWS_EC2_METADATA_DISABLED": "true",
    "NO_PROXY": f"{ADDRESS},localhost",
}
# Ray looks for each kind of accelerator that is not given a count, and asks Google's metadata service about a TPU.
NO_ACCELERATORS = {name: 0 for name in ray._private.accelerators.get_all_accelerator_resource_names() if name != "GPU"}
SYSTEM = {
    "enable_metrics_collection": False,
    # The nodes share this machine's memory with whatever else runs on it.
    "memory_monitor_refresh_ms": 0,
    # A raylet's first try at its own object store is too early, and by default the next comes a second later.
    "raylet_client_connect_timeout_milliseconds": 50,
    "raylet_client_num_connect_attempts": 600,
    # A killed node is noticed in about 3 s. A busy one is given 20 s for each check.
    "health_check_initial_delay_ms": 0,
    "health_check_period_ms": 500,
    "health_check_timeout_ms": 20_000,
    "health_check_failure_threshold": 5,
}


@dataclasses.dataclass
class Node:
    id: str
    folder: Path
    processes: Any

    @property
    def cache(self) -> Path:
        return self.folder / "cache"

    @property
    def config(self) -> Path:
        """Its configuration file, which sets nothing at first."""
        return self.folder / "megatensors.json"

    @property
    def raylet(self) -> int:
        """The id of the process that holds its object store and starts its workers."""
        return self.processes.all_processes[ray_constants.PROCESS_TYPE_RAYLET][0].process.pid


class Cluster:
    """Its nodes keep their files in `folder`, and have `env` on top of this process's environment.

    The first node is the head. Leaving the `with` ends the processes that were started here, and no others.
    """

    def __init__(self, folder: Path, env: Mapping[str, str], object_store: int = 150 << 20) -> None:
        self.folder, self.env, self.object_store = folder, env, object_store
        self.nodes: list[Node] = []

    def __enter__(self) -> Self:
        with contextlib.ExitStack() as stack:
            # Ray's sockets are in it, and a socket's path has at most 107 bytes.
            self.temp = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="ray", dir="/tmp")))
            # Without this file the head asks three clouds' metadata services where it is, even with statistics off.
            (self.temp / "ray_bootstrap_config.yaml").write_text("{}")
            env = {name: value for name, value in os.environ.items() if not name.startswith("RAY_")}
            own = {"HOME": str(self.temp), "RAY_TMPDIR": str(self.temp), "RAY_AUTH_TOKEN": secrets.token_hex()}
            self._own = LOOPBACK_ONLY | own
            stack.enter_context(mock.patch.dict(os.environ, env | self._own, clear=True))
            # This process read the variable when it imported Ray.
            stack.enter_context(mock.patch.object(ray_constants, "ENABLE_RAY_CLUSTER", False))
            # Without a dashboard, all that is left of its process is what makes those two kinds of request.
            stack.enter_context(mock.patch.object(ray._private.node.Node, "start_api_server"))
            self._cluster = cluster_utils.Cluster()
            stack.callback(self._cluster.shutdown)
            stack.callback(ray.shutdown)
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *error: object) -> None:
        self._stack.close()

    def add_node(self, labels: Mapping[str, str] | None = None, resources: Mapping[str, float] | None = None) -> Node:
        folder = self.folder / f"node-{len(self.nodes)}"
        folder.mkdir(parents=True)
        node = Node("", folder, None)
        node.config.write_text("{}")
        env = {**self.env, **self._own, "MEGA_CACHE_DIR": str(node.cache), "MEGATENSORS_CONFIG": str(node.config)}
        head = {} if self.nodes else {"include_dashboard": False, "no_monitor": True, "_system_config": dict(SYSTEM)}
        with mock.patch.dict(os.environ, env):
            node.processes = self._cluster.add_node(
                node_ip_address=ADDRESS,
                num_gpus=0,
                object_store_memory=self.object_store,
                labels=dict(labels or {}),
                resources={**NO_ACCELERATORS, **(resources or {})},
                **head,
            )
        node.id = node.processes.node_id
        self.nodes.append(node)
        return node

    def connect(self) -> None:
        """Makes this process a driver on the head."""
        ray.init(address=self._cluster.address, _node_ip_address=ADDRESS, logging_level="error")

    def kill(self, node: Node) -> None:
        """Ends a node other than the head without notice."""
        self._cluster.remove_node(node.processes, allow_graceful=False)
