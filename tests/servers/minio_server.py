"""A MinIO server on loopback. The tests' own starter imports boto3, which would count in every peak of memory."""

import contextlib
import dataclasses
import os
import socket
import ssl
import subprocess
import sys
import time
import urllib.request
from collections.abc import Iterator
from pathlib import Path

KEY, SECRET = "made-up-key", "made-up-secret"


@dataclasses.dataclass
class Minio:
    port: int
    # The certificate of its authority, if it speaks TLS.
    authority: Path | None

    @property
    def url(self) -> str:
        return f"{'https' if self.authority else 'http'}://127.0.0.1:{self.port}"

    def s3_env(self) -> dict[str, str]:
        env = {"AWS_ACCESS_KEY_ID": KEY, "AWS_SECRET_ACCESS_KEY": SECRET, "AWS_REGION": "us-east-1"}
        env |= {"AWS_ENDPOINT_URL": self.url, "AWS_EC2_METADATA_DISABLED": "true"}
        return env | dict.fromkeys(["AWS_CA_BUNDLE", "SSL_CERT_FILE"] if self.authority else [], str(self.authority))

    def is_ready(self) -> bool:
        trust = ssl.create_default_context(cafile=self.authority) if self.authority else None
        try:
            urllib.request.urlopen(f"{self.url}/minio/health/cluster", timeout=2, context=trust).close()
        except OSError:
            return False
        return True


def certify(folder: Path) -> Path:
    import trustme

    folder.mkdir(parents=True, exist_ok=True)
    authority = trustme.CA()
    issued = authority.issue_cert("127.0.0.1")
    issued.private_key_pem.write_to_path(folder / "private.key")
    issued.cert_chain_pems[0].write_to_path(folder / "public.crt")
    authority.cert_pem.write_to_path(folder / "authority.pem")
    return folder / "authority.pem"


@contextlib.contextmanager
def start(home: Path, tls: bool = False, **settings: str) -> Iterator[Minio]:
    """Its data is in `home`, and it has the bucket `models`. `settings` are further variables for it."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        minio = Minio(listener.getsockname()[1], certify(home / "certs") if tls else None)
    (home / "data/models").mkdir(parents=True, exist_ok=True)
    env = {"HOME": str(home), "PATH": os.environ["PATH"], "MINIO_UPDATE": "off", "MINIO_BROWSER": "off"}
    env |= {"MINIO_ROOT_USER": KEY, "MINIO_ROOT_PASSWORD": SECRET} | settings
    command = ["minio", "server", "--quiet", "--address", f"127.0.0.1:{minio.port}", str(home / "data")]
    command += ["--certs-dir", str(home / "certs")] if tls else []
    server = subprocess.Popen(command, env=env, stdout=subprocess.DEVNULL)
    try:
        deadline = time.monotonic() + 60
        while not minio.is_ready():
            if server.poll() is not None or time.monotonic() > deadline:
                sys.exit("MinIO did not start")
            time.sleep(0.1)
        yield minio
    finally:
        server.kill()
        server.wait()
