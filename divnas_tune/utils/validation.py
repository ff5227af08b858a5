"""Argument checks that several layers share."""

import math
from numbers import Integral, Real

LAYOUTS = ("classes", "channels-first", "channels-last")
"""The valid values of a dataset's `layout`. They are defined here so that `divnas --help` need not import NumPy."""


def check_count(name: str, value: object, minimum: int = 1) -> int:
    """Return `value` as an `int`, or raise a `ValueError` about the argument `name`.

    `value` must be an integer of at least `minimum`, and not a boolean.
    """
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < minimum:
        raise ValueError(f"{name} must be a whole number of {minimum} or more, got {value!r}")
    return int(value)


def check_seconds(seconds: object, name: str = "seconds") -> float:
    """Return `seconds` as a `float`. Raise a `ValueError` about `name` unless it is a finite positive number."""
    if not isinstance(seconds, Real) or not 0 < float(seconds) < math.inf:
        raise ValueError(f"{name} must be a finite number above 0, got {seconds!r}")
    return float(seconds)
