"""The range of a data set's pixel values, and the conversion of files of other bit depths to it."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

# The kinds of image file. Model files and cache keys contain these strings, so they must not change.
EIGHT_BIT = "8-bit"
HIGH_BIT_DEPTH_INTEGER = "deep integer"
FLOATING_POINT = "floating-point"

STANDARD_WHITE_LEVELS = (255, 1023, 4095, 16383, 65535)
MAX_PIXEL_MAGNITUDE = 1e30
"""Geospatial tools mark missing pixels with the largest float, which would dominate every statistic."""
MAX_WHITE_LEVEL_RATIO = 4
"""A file whose values exceed this multiple of the white level has another bit depth."""


def infer_white_level(kind: str, max_value: float) -> float:
    """Return the value of white in files of `kind` whose largest value is `max_value`.

    Cameras and scanners store 8 to 16 significant bits in a 16-bit file, and the file does not record how many.
    """
    if kind == EIGHT_BIT:
        return 255
    if kind == FLOATING_POINT and max_value < 2:  # Resampling overshoots 1.
        return 1
    return next((level for level in STANDARD_WHITE_LEVELS if max_value <= level), max_value)


@dataclass(frozen=True)
class PixelRange:
    """The meaning of a data set's pixel values.

    Images keep the values of the data set's most common `kind` of file, and other kinds are scaled to match.
    """

    kind: str = EIGHT_BIT
    whites: dict[str, float] = field(default_factory=lambda: {EIGHT_BIT: 255})
    """The white level of each kind of file in the data set."""
    range: tuple[float, float] | None = (0, 255)
    """The minimum and maximum of the training images, or None for a model that did not record them."""

    @classmethod
    def from_dict(cls, stored: Mapping[str, Any]) -> PixelRange:
        """Return the pixel range that `to_dict` serialized as `stored`."""
        value_range = None if stored["range"] is None else tuple(stored["range"])
        return cls(stored["kind"], dict(stored["whites"]), value_range)

    def to_dict(self) -> dict[str, Any]:
        """Return the keys and values that a model file stores."""
        return {"kind": self.kind, "whites": dict(self.whites), "range": self.range}

    def build_cache_key(self) -> str:
        """Return the part of a cache key that identifies this range. Existing cache files depend on its format."""
        return f"Scale(kind={self.kind!r}, whites={self.whites!r}, range={self.range!r})"

    @property
    def white_level(self) -> float:
        """The value of white in the data set's images."""
        return self.whites[self.kind]

    @property
    def black_level(self) -> float:
        """The value that pads an image: 0, clipped to the range of the training images."""
        if self.range is None:
            return 0
        minimum, maximum = self.range
        return min(max(0, minimum), maximum)

    def compute_scale_factor(self, kind: str, max_value: float) -> float | None:
        """Return the factor that converts a file of `kind`, with values up to `max_value`, to this range.

        Return None if the factor cannot be determined.
        """
        if kind in self.whites:
            if max_value > MAX_WHITE_LEVEL_RATIO * self.whites[kind]:
                return None
            return self.white_level / self.whites[kind]
        if kind == EIGHT_BIT:
            # Signed data has been standardized or has physical units, so it has no 8-bit equivalent.
            is_signed = self.range is not None and self.range[0] < -self.white_level / 10
            return None if is_signed else self.white_level / 255
        file_white_level = infer_white_level(kind, max_value)
        if self.kind == EIGHT_BIT:
            return 255 / file_white_level if file_white_level in (1, 65535) else None
        has_same_units = (file_white_level == 1) == (self.white_level == 1)
        if has_same_units and max_value <= MAX_WHITE_LEVEL_RATIO * self.white_level:
            return 1
        return None
