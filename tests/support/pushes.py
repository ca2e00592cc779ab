"""What the tests of pushes share."""

import json

from servers.wire import MANIFEST

from .command import finish, start_load
from .models import shard_name

# The journal of a dead push lapses soon.
LEASE = {"MEGA_STALL_TIMEOUT": 0.5}
SHARD = shard_name(1, 1)


class Folder:
    """A local destination, with the methods of a `Site`."""

    def __init__(self, path):
        self.path, self.source = path, str(path)

    def put(self, name, data):
        (self.path / name).parent.mkdir(parents=True, exist_ok=True)
        (self.path / name).write_bytes(data)

    def get(self, name):
        return (self.path / name).read_bytes()

    def delete(self, name):
        (self.path / name).unlink()

    def names(self):
        return {path.relative_to(self.path).as_posix() for path in self.path.rglob("*") if path.is_file()}

    def files(self):
        return {name: (self.path / name).read_bytes() for name in self.names() - {MANIFEST}}


def moved(pushed):
    return {file["name"]: file["action"] for file in pushed["files"] if file["action"] != "unchanged"}


def changes(pushed):
    return {file["name"]: file["change"] for file in pushed["files"] if file["change"] != "unchanged"}


def is_at(action, name=None):
    return lambda exchange: exchange.action == action and name in (None, exchange.name)


def load_beside_a_push(source, **env):
    """The digests, or else the kind of error, of a load that gives a push little time to end.

    It is as short with the store, which a busy machine can hold up. Such a load is made again, with twice the time.
    It has no settle time, so only the journal and the manifest keep it from a mixture.
    """
    for factor in (1, 2, 4, 8, 16):
        patience = {"MEGA_STALL_TIMEOUT": LEASE["MEGA_STALL_TIMEOUT"] * factor, "MEGA_RETRY_TIMEOUT": 0.2 * factor}
        loading = start_load(source, **env | patience, MEGA_SETTLE_TIME=0)
        loaded = json.loads(finish(loading).stdout)
        if (outcome := loaded.get("tensors") or loaded["error"]["kind"]) != "unreachable":
            break
    return outcome
