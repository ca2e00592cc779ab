"""Sources as text: their parts, and what lies below them."""

from __future__ import annotations

import os
import re
from urllib.parse import quote, unquote, urlsplit

from .local import local_path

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
    """`source` with `revision` written into it, if it is an `hf://` source that names none itself."""
    found = re.fullmatch(r"(hf://(?:(?:models|datasets|spaces|kernels)/)?[^/@]+/[^/@]+)(/.*)?", source)
    if revision is None or not found:
        return source
    return f"{found[1]}@{quote(revision, safe='')}{found[2] or ''}"


def _is_encoded(source: str) -> bool:
    """Whether it is percent-encoded and may have a query, unlike a path or a bucket's key."""
    return source.lstrip().lower().startswith(("http://", "https://", "file://"))


def name_of(source: str) -> str:
    """The last part of its path."""
    if _is_encoded(source):
        source = unquote(source.partition("?")[0])
    return source.rpartition("/")[2]


def below(source: str, *names: str) -> str:
    """The source for the path `names` inside the folder `source`. A query stays at the end."""
    path = "/".join(name.strip("/") for name in names if name)
    if not path:
        return source
    if re.fullmatch(r"\s*oci://[^/]+/[^:@]+", source, re.IGNORECASE):
        # In a registry, a path can only follow a tag.
        return f"{source.strip().rstrip('/')}:latest/{path}"
    if not _is_encoded(source):
        return f"{source.removesuffix('/')}/{path}"
    base, mark, query = source.partition("?")
    return f"{base.removesuffix('/')}/{quote(path)}{mark}{query}"
