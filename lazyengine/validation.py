"""Turns values as sliders, JSON and numpy deliver them into plain Python ones, or says what is wrong."""

from __future__ import annotations

import math
import numbers
import reprlib
from typing import Any

from lazyengine.errors import InvalidRequest


def brief(value: object) -> str:
    """A `repr` short enough for an error message, however large the value."""
    if isinstance(value, int) and value.bit_length() > 128:
        return "a huge integer"
    return reprlib.repr(value)


def as_int(name: str, value: object, low: int | None = None, high: int | None = None) -> int:
    """`value` as an int from `low` to `high` inclusive. 50.0 passes; 50.5, NaN and True do not."""
    number = _number(value)
    if number is None or number != int(number) or not _within(number, low, high):
        raise InvalidRequest(f"{name} is {brief(value)}. Pass a whole number{_span(low, high)}.")
    return int(number)


def as_float(name: str, value: object, low: float | None = None, high: float | None = None) -> float:
    """`value` as a finite float from `low` to `high` inclusive."""
    number = _number(value)
    if number is None or abs(number) > 1e308 or not _within(number, low, high):
        raise InvalidRequest(f"{name} is {brief(value)}. Pass a finite number{_span(low, high)}.")
    return float(number)


def as_bool(name: str, value: object) -> bool:
    """`value` as a bool. 0 and 1 pass; a string does not, since "false" would read as true."""
    plain = _scalar(value)
    if not isinstance(plain, int) or plain not in (0, 1):
        raise InvalidRequest(f"{name} is {brief(value)}. Pass True or False.")
    return bool(plain)


def _scalar(value: Any) -> object:
    """The Python value of a numpy or torch scalar; anything else as it is."""
    return value.item() if getattr(value, "ndim", None) == 0 else value


def _number(value: object) -> int | float | None:
    plain = _scalar(value)
    if isinstance(plain, bool):
        return None
    if isinstance(plain, numbers.Integral):
        return int(plain)
    if isinstance(plain, numbers.Real) and math.isfinite(plain):
        return float(plain)
    return None


def _within(number: float, low: float | None, high: float | None) -> bool:
    return (low is None or number >= low) and (high is None or number <= high)


def _span(low: float | None, high: float | None) -> str:
    if low is None:
        return "" if high is None else f" of at most {high}"
    return f" of at least {low}" if high is None else f" from {low} to {high}"
