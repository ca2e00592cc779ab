"""Signed models in a registry."""

from pathlib import Path

import pytest
from checking.signers import sign_model, signed_by
from registries.clients import CONTAINER, GZIP_LAYER, below, oras_push, tar
from support.command import checked_by, fails, load, mega, prefetch
from support.models import flip_byte, shard_name, size_of, tree, write_model

FOLDER, SHARD = Path("model"), shard_name(1, 2)


def as_modelcar(repository):
    repository.publish([repository.blob(tar(below("models/", tree(FOLDER)), "gz"), GZIP_LAYER)], CONTAINER)


PUBLISHERS = {
    "mega": lambda repository: mega("push", FOLDER, repository.source, "--force"),
    "oras": lambda repository: oras_push(repository.direct, FOLDER),
    "modelcar": as_modelcar,
}


@pytest.mark.sampled
@pytest.mark.parametrize("has_manifest", [False, True])
@pytest.mark.parametrize("publisher", PUBLISHERS)
def test_a_signed_image_loads_and_a_changed_one_is_refused(repository, publisher, has_manifest):
    digests = write_model(FOLDER, 2, 2, 2_300_000)
    if has_manifest:
        mega("manifest", FOLDER)
    sign_model(FOLDER)
    PUBLISHERS[publisher](repository)
    repository.traffic()
    loaded = load(repository.source, *signed_by())
    assert loaded["tensors"] == digests and checked_by(loaded) == {"signature"}
    assert (prefetch(repository.source, *signed_by()) / "config.json").exists()
    assert repository.traffic()[1] < 1.03 * size_of(FOLDER)
    assert load(repository.source, *signed_by(), MEGA_OFFLINE=1)["tensors"] == digests

    flip_byte(FOLDER / SHARD, 3_000_000)
    mega("manifest", FOLDER)
    PUBLISHERS[publisher](repository)
    assert SHARD in fails("corrupt", "load", repository.source, *signed_by())
