"""One exception for each kind of failure. Where Python has a class for the same thing, it is a base too."""

from typing import ClassVar


class MegaWarning(UserWarning):
    """The call went on by a fallback, such as without the cache or without the store."""


class MegaError(Exception):
    """A failure. `message` names the cause and `hint` says what to do; neither holds a secret."""

    kind: ClassVar[str]

    def __init__(self, message: str, hint: str = "") -> None:
        super().__init__(message)
        self.message = message
        self.hint = hint

    def __str__(self) -> str:
        return f"{self.message}\nhint: {self.hint}" if self.hint else self.message

    def __reduce__(self) -> tuple[type["MegaError"], tuple[str, str]]:
        return type(self), (self.message, self.hint)


class NotFoundError(MegaError, FileNotFoundError):
    """No such source, file or tensor."""

    kind = "not_found"


class UnknownTensorError(NotFoundError, ValueError):
    """No such tensor, for which megatensors raises `ValueError`."""


class NoTokenizerError(NotFoundError, ValueError):
    """No tokenizer, for which megatensors raises `ValueError`."""


class AccessDeniedError(MegaError, PermissionError):
    """Credentials or file permissions are missing or were refused."""

    kind = "access_denied"


class UntrustedError(AccessDeniedError, ValueError):
    """A signature is not trusted, for which megatensors raises `ValueError`."""


class UnreachableError(MegaError, ConnectionError):
    """The store gave no usable answer in time."""

    kind = "unreachable"


class ThrottledError(MegaError):
    """The store kept asking to slow down."""

    kind = "throttled"


class ChangedError(MegaError):
    """The model was replaced while it was being read."""

    kind = "changed"


class CorruptError(MegaError):
    """A file is cut short or fails its checksum."""

    kind = "corrupt"


class HashMismatchError(CorruptError, ValueError):
    """A payload fails its hash, for which megatensors raises `ValueError`."""


class InvalidFormatError(MegaError, ValueError):
    """A file is not what its name says, or breaks its format's rules."""

    kind = "invalid_format"


class UnsupportedError(MegaError):
    """Valid, but beyond this build or the chosen framework."""

    kind = "unsupported"


class NoSpaceError(MegaError, OSError):
    """The disk or the memory is full."""

    kind = "no_space"


class OfflineError(MegaError):
    """Offline, and the cache lacks something."""

    kind = "offline"


class ConflictError(MegaError):
    """Another process is writing to the same place."""

    kind = "conflict"


class DeviceError(MegaError, RuntimeError):
    """A GPU or its driver failed."""

    kind = "device"


class IoError(MegaError, OSError):
    """Any other failure of the local system."""

    kind = "io"


class InvalidArgumentError(MegaError, ValueError):
    """An argument or setting is wrong."""

    kind = "invalid_argument"


class BadIndexError(InvalidArgumentError, IndexError):
    """An index does not fit its tensor, for which frameworks raise `IndexError`."""


class StateMismatchError(InvalidArgumentError, RuntimeError):
    """The weights do not fit the module, for which PyTorch raises `RuntimeError`."""


_BY_KIND = {error.kind: error for error in MegaError.__subclasses__()}


def of_kind(kind: str, message: str, hint: str) -> MegaError:
    """The exception for a failure of the native module, which calls this."""
    return _BY_KIND[kind](message, hint)
