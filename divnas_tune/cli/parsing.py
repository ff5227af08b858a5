"""Converts the string values of command-line options."""

import argparse
import re
from pathlib import Path

MIN_TIME_LIMIT = 20
"""In seconds. Starting Ray and torch, and writing the results, take most of that."""
SECONDS_PER_UNIT = {"s": 1, "m": 60, "h": 3600, "d": 86400}
MAX_TIME_LIMIT = 365 * SECONDS_PER_UNIT["d"]
_DURATION_PATTERN = (
    r"(\d+\.?\d*|\.\d+)\s*(s(?:ec(?:ond)?s?)?|m(?:in(?:ute)?s?)?|h(?:(?:ou)?rs?)?|d(?:ays?)?)(?![a-z])"
)


class FlattenAction(argparse.Action):
    """Concatenates the lists that `parse_integers` returns, so that `20 600` and `20,600` are equivalent."""

    def __call__(
        self, parser: object, namespace: object, values: object, option_string: str | None = None
    ) -> None:
        assert isinstance(values, list)
        setattr(namespace, self.dest, [number for numbers in values for number in numbers])


def parse_integers(value: str) -> list[int]:
    """Return the integers in `value`, which commas or spaces separate."""
    try:
        return [int(part) for part in value.replace(",", " ").split()]
    except ValueError:
        raise argparse.ArgumentTypeError(f"expected integers such as 20,600, got {value!r}") from None


def parse_delta(value: str) -> float | str:
    """Return `value` as the distance δ, or "auto"."""
    try:
        return "auto" if value.lower() == "auto" else float(value)
    except ValueError:
        raise argparse.ArgumentTypeError(f"expected auto or a distance such as 1.1, got {value!r}") from None


def parse_duration(value: str) -> float:
    """Return the seconds of a `value` such as "90s", "10m", "1.5 hours" or "1h30m"."""
    terms = re.findall(_DURATION_PATTERN, value.lower())
    unparsed_remainder = re.sub(_DURATION_PATTERN, "", value.lower()).strip()
    if not terms or unparsed_remainder:
        raise argparse.ArgumentTypeError(
            f"expected a time with its unit, such as 90s, 10m or 2h, got {value!r}"
        )
    seconds = sum(float(number) * SECONDS_PER_UNIT[unit[0]] for number, unit in terms)
    if not MIN_TIME_LIMIT <= seconds <= MAX_TIME_LIMIT:
        raise argparse.ArgumentTypeError(f"the time must be from {MIN_TIME_LIMIT}s to a year, got {value!r}")
    return seconds


def normalize_choice(value: str) -> str:
    """Return `value` in lower case, with hyphens for underscores."""
    return value.lower().replace("_", "-")


def parse_optional_path(value: str | None) -> Path | None:
    """Return `value` as a path with `~` expanded, or None if it is None or empty."""
    return Path(value).expanduser() if value else None
