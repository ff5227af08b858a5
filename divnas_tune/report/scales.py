"""The scale and the ticks of a numeric axis, which the matplotlib figures and the slice plots share."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from matplotlib.scale import SymmetricalLogTransform
from matplotlib.ticker import LogLocator, MaxNLocator, SymmetricalLogLocator

MAX_PLOTTED_MAGNITUDE = 1e100
"""Values are clipped to this magnitude, so that the axis limits cannot overflow."""
OUTLIER_RATIO = 100
"""An axis is logarithmic if a value exceeds the lower quartile of the magnitudes by this factor."""
MIN_LOG_RATIO = 10
"""A range that is logarithmic by nature gets a linear axis unless its ends differ by more than this factor."""
MARGIN_FRACTION = 0.05
FONT_SIZE = 10
CHARACTER_WIDTH = 0.64 * FONT_SIZE
"""The width in points of a digit, which is wider than the average letter."""
TICK_LABEL_GAP = 8
_SUFFIXES = ((1e9, "G"), (1e6, "M"), (1e3, "k"))


class Tick(NamedTuple):
    """A labeled `value` on an axis."""

    value: float
    label: str


class Scale(NamedTuple):
    """An axis from `low` to `high`. Its `name` is "linear", "log" or "symlog", as in matplotlib."""

    name: str
    low: float
    high: float
    linear_threshold: float = 1.0
    """For "symlog", the magnitude up to which the axis is linear."""
    is_integer: bool = False

    def to_fractions(self, values: Any) -> np.ndarray:
        """Return the position of each of `values` on the axis, from 0 at `low` to 1 at `high`."""
        low, high = self._transform([self.low, self.high])
        return (self._transform(values) - low) / (high - low)

    def list_ticks(self, length: float, is_horizontal: bool) -> list[Tick]:
        """Return ticks at round values, whose labels stay apart on an axis of `length` points."""
        values = [value for value in self._locate_ticks() if self.low <= value <= self.high]
        ticks = list(map(Tick, values, format_ticks(values), strict=True))
        positions = length * self.to_fractions(values)
        sizes = [CHARACTER_WIDTH * len(tick.label) if is_horizontal else FONT_SIZE for tick in ticks]
        return ticks[:: find_tick_stride(positions, sizes)]

    def _locate_ticks(self) -> Sequence[float]:
        if self.name == "log":
            decade_count = np.log10(self.high) - np.log10(self.low)
            mantissas = (1, 2, 5) if decade_count < 2 else (1, 3) if decade_count < 3.5 else (1,)
            return LogLocator(subs=mantissas, numticks=12).tick_values(self.low, self.high)
        if self.name == "symlog":
            locator = SymmetricalLogLocator(linthresh=self.linear_threshold, base=10)
            values = locator.tick_values(self.low, self.high)
            return sorted(value for value in values if not 0 < abs(value) < self.linear_threshold)
        linear_locator = MaxNLocator(6, steps=[1, 2, 5, 10], integer=self.is_integer, min_n_ticks=1)
        return linear_locator.tick_values(self.low, self.high)

    def _transform(self, values: Any) -> np.ndarray:
        values = clip_values(values)
        if self.name == "symlog":
            return np.asarray(
                SymmetricalLogTransform(10, self.linear_threshold, 1).transform_non_affine(values)
            )
        return np.log10(values) if self.name == "log" else values


def clip_values(values: Any) -> np.ndarray:
    """Return `values` as an array of floats up to `MAX_PLOTTED_MAGNITUDE`."""
    return np.clip(np.array(values, float), -MAX_PLOTTED_MAGNITUDE, MAX_PLOTTED_MAGNITUDE)


def fit_scale(values: Any, *, prefers_log: bool = False, is_integer: bool = False) -> Scale:
    """Return a scale that shows all `values` with a margin.

    It is logarithmic if outliers, such as diverged losses, would flatten the other values, or if `prefers_log` and
    their range is wide. With `is_integer`, a linear scale has ticks only at integers.
    """
    values = clip_values(values)
    low, high = float(values.min()), float(values.max())
    typical_magnitude = float(np.quantile(np.abs(values), 0.25))
    has_outliers = 0 < OUTLIER_RATIO * typical_magnitude < max(high, -low)
    if low > 0 and (has_outliers or (prefers_log and high > MIN_LOG_RATIO * low)):
        factor = high**MARGIN_FRACTION / low**MARGIN_FRACTION
        return Scale("log", max(low / factor, 1e-300), high * factor)
    if has_outliers:
        low, high = (
            low - max(abs(low) / 2, typical_magnitude / 5),
            high + max(abs(high) / 2, typical_magnitude / 5),
        )
        return Scale("symlog", low, high, typical_magnitude)
    margin = MARGIN_FRACTION * (high - low)
    if margin <= 1e-13 * max(high, -low) or margin < 1e-200:
        margin = MARGIN_FRACTION * (abs(high) if abs(high) > 1e-200 else 1)
    return Scale("linear", low - margin, high + margin, is_integer=is_integer)


def format_ticks(values: Sequence[float]) -> list[str]:
    """Return the shortest labels, of at least three significant digits, that tell all `values` apart."""
    for digit_count in range(3, 17):
        labels = [_format_number(value, digit_count) for value in values]
        if len(set(labels)) == len(labels):
            break
    return labels


def find_tick_stride(positions: Sequence[float] | np.ndarray, sizes: Sequence[float]) -> int:
    """Return the lowest stride at which labels of `sizes`, centered at the ascending `positions`, stay apart."""
    for stride in range(1, len(sizes)):
        half_sizes = np.array(sizes[::stride]) / 2
        if (np.diff(positions[::stride]) >= half_sizes[1:] + half_sizes[:-1] + TICK_LABEL_GAP).all():
            return stride
    return max(1, len(sizes))


def _format_number(value: float, digit_count: int) -> str:
    if 1e4 <= abs(value) < 1e12:
        unit, suffix = next(entry for entry in _SUFFIXES if abs(value) >= entry[0])
        return f"{value / unit:.{digit_count + 1}g}{suffix}"
    return f"{value + 0.0:.{digit_count + 1}g}".replace("e-0", "e-").replace("e+", "e")
