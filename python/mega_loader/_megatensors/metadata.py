"""What a model's headers say about its files, and whether to believe it."""

from __future__ import annotations

import dataclasses
import hashlib
import warnings
import zlib
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from .._core.arguments import Settings, Source, Sources, flatten, one_source, read_roots
from .._core.dtypes import DType
from .._core.errors import CorruptError, HashMismatchError, InvalidArgumentError, MegaWarning, UntrustedError
from .._core.session import Session
from .footer import open_mega

if TYPE_CHECKING:
    from typing_extensions import Self, Unpack

    from .. import _native

SHA256_KEY = "mega.hash.payload.sha256"
_CRC32_KEY = "mega.hash.payload.crc32"


def resolve_artifacts(path: Sources, **settings: Unpack[Settings]) -> list[str]:
    """The paths or URLs of a model's weight files."""
    with Session(settings) as loader:
        return list(loader.open(flatten(path)).metadata())


def merged_metadata(model: _native.Model) -> dict[str, Any]:
    """One view of a model's keys. An index is ahead of the weight files, and an earlier file ahead of a later one."""
    tables = [*model.index_metadata().values(), *model.metadata().values()]
    return {key: value for table in reversed(tables) for key, value in table.items()}


@dataclasses.dataclass(frozen=True)
class TensorHeader:
    """`dtype` is the name itself where `DType` has no member for it."""

    dtype: DType | str
    shape: list[int]
    logical_nbytes: int


class Header:
    """One weight file: its path or URL in `src`, and its `metadata` and `tensors`."""

    def __init__(self, session: Session, source: Source) -> None:
        self._session = session
        with session as loader:
            self._model = loader.open([one_source(source)])
        files = self._model.metadata()
        if len(files) != 1:
            message = f"the source has {len(files)} weight files, and this call takes one"
            raise InvalidArgumentError(message, "`resolve_artifacts` lists them")
        [(self.src, self.metadata)] = files.items()
        self.tensors = {
            info.name: TensorHeader(DType.__members__.get(info.dtype, info.dtype), info.shape, info.size)
            for info in self._model.tensors()
        }


class MegaTensorsMetadata(Header):
    """The header of one weight file. The `verify_*` methods read the whole file."""

    @classmethod
    def from_file(cls, filename: Source, framework: object = None, **settings: Unpack[Settings]) -> Self:
        """`framework` has no effect: a header needs none."""
        return cls(Session(settings), filename)

    def verify_payload_sha256(self, expected: str | None = None) -> bool:
        """Returns true if the payload has the hash on record, and `expected` if that is given. Raises otherwise."""
        if self._verify_record(SHA256_KEY, expected):
            actual = self.metadata[SHA256_KEY].strip().lower()
        else:
            with open_mega(self.src, writing=False) as file:
                actual = sha256_of(file.payload())
        return expected is None or self._compare("SHA-256", actual, str(expected).strip().lower())

    def verify_payload_crc32(self, expected: int | str | None = None) -> bool:
        """As `verify_payload_sha256`, for the CRC-32."""
        wanted = None if expected is None else _crc32(expected)
        if self._verify_record(_CRC32_KEY, expected):
            actual = _crc32(self.metadata[_CRC32_KEY])
        else:
            actual = 0
            with open_mega(self.src, writing=False) as file:
                for block in file.payload():
                    actual = zlib.crc32(block, actual)
        return wanted is None or self._compare("CRC-32", f"{actual:#010x}", f"{wanted:#010x}")

    def verify_trust(
        self,
        trusted_roots_pem: Source | bytes,
        *,
        strict: bool = False,
        warn: bool = True,
        allowed_model_ids: Iterable[str] | None = None,
    ) -> dict[str, Any]:
        """Judges the file's signature. If it is not trusted, `strict` raises, and otherwise `warn` warns."""
        with self._session:
            [result] = self._model.signatures(read_roots(trusted_roots_pem))
        allowed = [allowed_model_ids] if isinstance(allowed_model_ids, str) else allowed_model_ids
        if result["trusted"] and allowed is not None and result["model_id"] not in allowed:
            reason = f"it is signed as the model {result['model_id']!r}"
            result |= {"trusted": False, "risk": "model_not_allowed", "reason": reason}
        if not result["trusted"]:
            message = f"`{self.src}` is not trusted: {result['reason']} ({result['risk']})"
            if strict:
                raise UntrustedError(message, "check the roots, and where the file came from")
            if warn:
                warnings.warn(message, MegaWarning, stacklevel=2)
        return result | {"source_risk": not result["trusted"]}

    def _verify_record(self, key: str, expected: object) -> bool:
        """If the metadata has the hash `key`, checks the file against all its checksums and returns true."""
        if key not in self.metadata:
            if expected is None:
                raise InvalidArgumentError(f"`{self.src}` has no `{key}`", "pass the value as `expected`")
            return False
        try:
            with self._session:
                self._model.verify()
        except CorruptError as error:
            raise HashMismatchError(error.message, error.hint) from None
        return True

    def _compare(self, kind: str, actual: str, expected: str) -> bool:
        if actual != expected:
            message = f"the payload of `{self.src}` has the {kind} {actual}, not {expected}"
            raise HashMismatchError(message, "fetch the file again from its publisher")
        return True


def sha256_of(blocks: Iterable[bytes]) -> str:
    digest = hashlib.sha256()
    for block in blocks:
        digest.update(block)
    return digest.hexdigest()


def _crc32(value: int | str) -> int:
    text = str(value).strip().lower()
    try:
        return int(text, 16 if text.startswith("0x") else 10) & 0xFFFFFFFF
    except ValueError:
        raise InvalidArgumentError(f"{value!r} is not a CRC-32", "give an integer, in decimal or after `0x`") from None
