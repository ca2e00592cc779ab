"""What the tests of pushes share."""

import json

from .command import finish, start_load
from .models import shard_name

# The journal of a dead push lapses soon.
LEASE = {"MEGA_STALL_TIMEOUT": 0.5}
SHARD = shard_name(1, 1)


def moved(pushed):
    return {file["name"]: file["action"] for file in pushed["files"] if file["action"] != "unchanged"}


def is_at(action, name=None):
    return lambda exchange: exchange.action == action and name in (None, exchange.name)


def load_beside_a_push(source, **env):
    """The digests, or else the kind of error, of a load that gives a push little time to end.

    It is as short with the store, which a busy machine can hold up. Such a load is made again.
    """
    for _ in range(5):
        loaded = json.loads(finish(start_load(source, **env | LEASE, MEGA_RETRY_TIMEOUT=0.2)).stdout)
        if (outcome := loaded.get("tensors") or loaded["error"]["kind"]) != "unreachable":
            break
    return outcome
