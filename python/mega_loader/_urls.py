"""Sources as text: their parts, and what lies below them."""

from __future__ import annotations

import os
import re
from urllib.parse import quote, unquote, urlsplit

from ._errors import InvalidArgumentError
from ._local import local_path

# Their URLs name a host, and may hold a password or a signature.
SCHEMES_WITH_HOSTS = ("http", "https", "webhdfs", "swebhdfs")


def scheme_of(source: str) -> str:
    """In lower case. A path has that of `file://`."""
    found = re.match(r"\s*([A-Za-z0-9+]+)://", source)
    return found[1].lower() if found else "file"


def origin_of(source: str) -> str:
    """The scheme, host and port of a URL that has a host."""
    return f"{scheme_of(source)}://{urlsplit(source.strip()).netloc.rpartition('@')[2].lower()}"


def without_secrets(source: str) -> str:
    """A name for `source` that may be saved and shared. A path is made absolute."""
    if scheme_of(source) == "file":
        return os.path.abspath(os.path.expanduser(local_path(source, "give a path")))
    if scheme_of(source) in SCHEMES_WITH_HOSTS:
        return origin_of(source) + urlsplit(source.strip()).path
    return source.strip()


def at_revision(source: str, revision: str | None) -> str:
    if revision is None:
        return source
    if not (found := re.fullmatch(r"(hf://[^/@]+/[^/@]+)(/.*)?", source)):
        raise InvalidArgumentError("`revision` is for an `hf://` source that names none itself", "leave it out")
    return f"{found[1]}@{quote(revision, safe='')}{found[2] or ''}"


def _is_encoded(source: str) -> bool:
    """Whether it is percent-encoded and may have a query, unlike a path or a bucket's key."""
    return source.startswith(("http://", "https://", "file://"))


def name_of(source: str) -> str:
    return (unquote(source.partition("?")[0]) if _is_encoded(source) else source).rpartition("/")[2]


def below(source: str, *names: str) -> str:
    path = "/".join(name.strip("/") for name in names if name)
    if not path:
        return source
    base, mark, query = source.partition("?") if _is_encoded(source) else (source, "", "")
    return f"{base.removesuffix('/')}/{quote(path) if _is_encoded(source) else path}{mark}{query}"
