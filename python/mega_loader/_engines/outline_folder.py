"""The folders that outlines are made in: `ROOT/KEY/NAME/`, beside the lock file `ROOT/KEY/lock`.

A folder's path depends only on what it holds, since engines name their compiled code after the model's path. It appears
by one rename, and is never changed. Its users share the lock, and a day after the last one has come, any process that
gets the lock alone removes it.
"""

from __future__ import annotations

import contextlib
import fcntl
import hashlib
import os
import shutil
import tempfile
import time
import weakref
from pathlib import Path

from .._core.local import os_errors

_KEEP_SECONDS = 24 * 60 * 60


class OutlineFolder:
    """A folder of small files and of links, which is not removed while this lives. Names are paths below it."""

    def __init__(self, path: Path, written: dict[str, bytes], linked: dict[str, Path]) -> None:
        self.path = path
        with os_errors("make the folder", path):
            weakref.finalize(self, os.close, _share_lock(path.parent / "lock"))
            if not path.is_dir():
                _make(path, written, linked)

    @classmethod
    def below(
        cls, root: Path, identity: str, name: str, written: dict[str, bytes], linked: dict[str, Path]
    ) -> OutlineFolder:
        """The folder for this content in `root`. `identity` tells apart models that have the same headers."""
        key = hashlib.sha256(repr((identity, sorted(written.items()), sorted(linked.items()))).encode()).hexdigest()
        folder = cls(root.absolute() / key[:32] / name, written, linked)
        _remove_unused(root)
        return folder


def _share_lock(path: Path) -> int:
    while True:
        path.parent.mkdir(parents=True, exist_ok=True)
        # The file may be removed, with its folder, until the lock is held.
        with contextlib.suppress(FileNotFoundError), contextlib.ExitStack() as cleanup:
            lock = os.open(path, os.O_RDWR | os.O_CREAT, 0o666)
            cleanup.callback(os.close, lock)
            fcntl.flock(lock, fcntl.LOCK_SH)
            if os.path.samestat(os.fstat(lock), path.stat()):
                os.utime(lock)
                cleanup.pop_all()
                return lock


def _make(path: Path, written: dict[str, bytes], linked: dict[str, Path]) -> None:
    with tempfile.TemporaryDirectory(dir=path.parent) as scratch:
        draft = Path(scratch, "draft")
        draft.mkdir()
        for name, data in written.items():
            (draft / name).parent.mkdir(exist_ok=True)
            with open(draft / name, "wb") as file:
                file.write(data)
                file.flush()
                # Or a power cut could leave empty files at a path that every restart uses.
                os.fsync(file.fileno())
        for name, target in linked.items():
            _link(draft / name, target)
        try:
            draft.rename(path)
        except OSError:
            # Another process may have made the same folder meanwhile.
            if not path.is_dir():
                raise


def _link(link: Path, target: Path) -> None:
    """A file that has been written stays, and a folder with such files gets a link for each of the others."""
    if not link.exists():
        link.symlink_to(target)
    elif link.is_dir() and target.is_dir():
        for child in target.iterdir():
            _link(link / child.name, child)


def _remove_unused(root: Path) -> None:
    for path in root.glob("*/lock"):
        with contextlib.suppress(OSError), open(path, "r+b") as lock:
            if time.time() - os.fstat(lock.fileno()).st_mtime < _KEEP_SECONDS:
                continue
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            # It goes by one rename too, so that a kill leaves no half of it at its path.
            doomed = path.parent.with_name(f"{path.parent.name}.{os.getpid()}.removed")
            path.parent.rename(doomed)
            shutil.rmtree(doomed)
