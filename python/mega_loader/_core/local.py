"""Local files that Python reads or writes itself."""

from __future__ import annotations

import contextlib
import errno
import os
from collections.abc import Iterator
from pathlib import Path
from urllib.parse import unquote

from .errors import AccessDeniedError, InvalidArgumentError, IoError, MegaError, NoSpaceError, NotFoundError

_FAILURES = {
    errno.ENOENT: (NotFoundError, "check the path"),
    **dict.fromkeys([errno.EACCES, errno.EPERM, errno.EROFS], (AccessDeniedError, "check its permissions")),
    **dict.fromkeys([errno.ENOSPC, errno.EDQUOT, errno.EFBIG], (NoSpaceError, "free some space")),
}


def local_path(source: str | os.PathLike[str], hint: str) -> Path:
    """The path that a path or a `file://` URL names. Any other URL is refused, with `hint`."""
    text = os.fsdecode(source)
    if text.startswith("file://"):
        return Path(unquote(text.removeprefix("file://").removeprefix("localhost")))
    if "://" in text:
        # Only the scheme, since the rest may hold a secret.
        raise InvalidArgumentError(f"a local path is needed, not a `{text.partition('://')[0]}://` URL", hint)
    return Path(text)


@contextlib.contextmanager
def os_errors(action: str, path: str | os.PathLike[str]) -> Iterator[None]:
    """Turns an `OSError` in the block into the `MegaError` "cannot `action` `path`"."""
    try:
        yield
    except MegaError:
        raise
    except OSError as error:
        kind, hint = _FAILURES.get(error.errno or 0, (IoError, "check the path and its disk"))
        raise kind(f"cannot {action} `{os.fsdecode(path)}`: {error.strerror or error}", hint) from error
