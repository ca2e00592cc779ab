"""Checks on the numbers, text and metadata that callers give to MEGA's writers.

They return plain Python values, which the native module encodes.
"""

from __future__ import annotations

import numbers
from collections.abc import Mapping
from typing import Any

from .._core.errors import InvalidArgumentError


def whole_number(value: object, what: str, bits: int, least: int = 0) -> int:
    """`value`, if it is an integer of at least `least` that fits in `bits`. The error calls it `what`."""
    if not isinstance(value, numbers.Integral) or not least <= int(value) < 1 << bits:
        raise InvalidArgumentError(f"{what} cannot be {value!r}", f"give a whole number from {least} to 2**{bits} - 1")
    return int(value)


def valid_text(value: object) -> str:
    """`value`, if it is a string that UTF-8 can encode."""
    try:
        return str.encode(value).decode()  # type: ignore[arg-type]
    except (TypeError, UnicodeError):
        raise InvalidArgumentError(f"{value!r} is not valid text", "give a str that UTF-8 can encode") from None


def plain_metadata(metadata: Mapping[str, Any]) -> dict[str, Any]:
    """`metadata` with each value as a `str`, `bool`, `int`, `float`, or a list of one of these."""
    return {valid_text(key): _plain_values(key, [value])[0] for key, value in metadata.items()}


def _plain_values(key: str, values: list[Any]) -> list[Any]:
    """`values` as one plain type, since the items of a MEGA array have one type."""
    if all(isinstance(value, str) for value in values):
        return [valid_text(value) for value in values]
    if all(isinstance(value, bool) for value in values):
        return values
    if all(isinstance(value, (list, tuple)) for value in values):
        return [_plain_values(key, list(value)) for value in values]
    if all(isinstance(value, numbers.Integral) for value in values):
        integers = [int(value) for value in values]
        are_unsigned = all(0 <= integer < 1 << 64 for integer in integers)
        are_signed = all(-1 << 63 <= integer < 1 << 63 for integer in integers)
        if are_unsigned or are_signed:
            return integers
    elif all(isinstance(value, numbers.Real) for value in values):
        return [float(value) for value in values]
    hint = "use text, a bool, a number of up to 64 bits, or a list of one of these"
    raise InvalidArgumentError(f"MEGA has no type for the value of {key!r}", hint)
