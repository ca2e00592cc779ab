"""A repository of a real registry behind a wire, the registry tools, and archives to put there."""

import io
import subprocess
import tarfile

from servers.registry import TITLE
from servers.wire import Wire
from support.models import tree

MODEL_PACK = "application/vnd.cncf.model.config.v1+json"
CONTAINER = "application/vnd.oci.image.config.v1+json"
GZIP_LAYER = "application/vnd.oci.image.layer.v1.tar+gzip"


class Repository(Wire):
    """`source` is the tag `v1` through the wire. `direct` and the methods go round it."""

    def __init__(self, server, name=None):
        super().__init__(server.url)
        self.server, self.name, self.host = server, name or server.new_repository(), self.url.removeprefix("http://")
        self.source, self.direct = self.at(":v1"), f"{server.host}/{self.name}:v1"

    def at(self, version):
        return f"oci://{self.host}/{self.name}{version}"

    def blob(self, data, kind="application/octet-stream", annotations=None):
        return self.server.put_blob(self.name, data, kind, annotations)

    def publish(self, layers, *config, **tag):
        return self.server.put_image(self.name, layers, *config, **tag)

    def publish_files(self, folder):
        return self.publish([self.blob(data, annotations={TITLE: name}) for name, data in tree(folder).items()])

    def manifest(self, tag="v1"):
        return self.server.manifest(self.name, tag)

    def requests(self, method, part):
        return [it for it in self.log if it.method == method and part in it.path]

    def traffic(self):
        """The bytes up and down since the last call. The commands must have ended."""
        self.settle()
        moved = self.up, self.down
        self.reset()
        return moved


def tool(*command, cwd=None):
    done = subprocess.run(command, cwd=cwd, capture_output=True, text=True, timeout=120)
    assert done.returncode == 0, done.stderr
    return done.stdout.strip()


def oras_push(target, folder, *names):
    tool("oras", "push", "--plain-http", target, *(names or tree(folder)), cwd=folder)


def oras_pull(target, folder):
    tool("oras", "pull", "--plain-http", target, "--output", folder)
    return tree(folder)


def entry(name, kind=tarfile.REGTYPE, **fields):
    info = tarfile.TarInfo(name)
    info.type = kind
    for field, value in fields.items():
        setattr(info, field, value)
    return info


def tar(files, compression="", **options):
    """An archive of `files`, whose keys are names or entries. A value of None has no bytes."""
    output = io.BytesIO()
    options |= {"compresslevel": 1} if compression == "gz" else {}
    with tarfile.open(fileobj=output, mode=f"w:{compression}", **options) as archive:
        for name, data in files.items():
            info = entry(name, size=len(data)) if isinstance(name, str) else name
            archive.addfile(info, None if data is None else io.BytesIO(data))
    return output.getvalue()


def below(prefix, files):
    return {prefix + name: data for name, data in files.items()}
