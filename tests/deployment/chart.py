"""The Helm chart, and values for it."""

import json
import subprocess

import yaml
from support.command import ROOT

LEAST = {
    "image": "registry.example.com/mega:0.1.0",
    "cache": {"hostPath": "/mnt/nvme/mega"},
    "prefetch": {"models": ["s3://models/llama/"]},
    "server": {"model": "s3://models/llama/"},
    "kserve": {"prefixes": ["s3://"]},
}
EVERYTHING = LEAST | {
    "cache": {"hostPath": "/mnt/nvme/mega", "limit": "1TB", "public": True},
    "imagePullSecrets": [{"name": "registry"}],
    "serviceAccountName": "models",
    "registrySecret": "registry",
    "env": {"AWS_REGION": "eu-west-1", "MEGA_CONCURRENCY": "64"},
    "prefetch": {"models": ["s3://a/b/", "oci://c/d:e --variant fp16"], "listenHost": "[::]", "args": ["--no-stale"]},
    "server": {"model": "oci://c/d:e", "revision": "0123456789ab", "args": ["--variant=fp16"], "replicas": 3},
}


def helm(values, command, *flags):
    """Runs a `command` that takes a release's name and a chart."""
    line = ["helm", command, "mega", ROOT / "docker/chart", "--values", "-", *flags]
    return subprocess.run(line, input=json.dumps(values), capture_output=True, text=True, timeout=120)


def resources(values=LEAST):
    """By their kinds."""
    rendered = helm(values, "template")
    assert rendered.returncode == 0, rendered.stderr
    return {item["kind"]: item for item in yaml.safe_load_all(rendered.stdout) if item}
