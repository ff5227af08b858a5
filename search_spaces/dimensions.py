"""The types of hyperparameter dimension.

A numeric dimension maps its values to the unit interval, in which the search measures distances. The class and
field names are stored in saved searches and in pickles.
"""

import math
import sys
from collections.abc import Sequence
from dataclasses import dataclass, field
from statistics import NormalDist
from typing import Any

import numpy as np

MAX_STANDARD_DEVIATIONS = 6
"""The maximum distance from its mean at which a `Normal` dimension is searched, in standard deviations."""
MIN_GRID_PERTURBATION = 0.7
"""The minimum standard deviation of a perturbation on a grid, in grid steps, so that it often changes the value."""

Condition = tuple[str, int]
"""The name of an earlier `Choice` dimension, and the index of the option that it must have."""


@dataclass(frozen=True)
class _BaseDimension:
    """The field that all dimensions share."""

    when: Condition | None = field(default=None, kw_only=True)
    """If set, the dimension is active only while this condition holds."""


@dataclass(frozen=True)
class Choice(_BaseDimension):
    """A categorical dimension. Its value is the index of an option, and `labels` only name the options."""

    labels: tuple[Any, ...]

    def __post_init__(self) -> None:
        if not self.labels:
            raise ValueError("a choice needs at least one option")

    def sample(self, rng: np.random.Generator) -> int:
        """Return an option index, sampled uniformly with `rng`."""
        return int(rng.random() * len(self.labels))

    def perturb(self, value: int, scale: float, rng: np.random.Generator) -> int:
        """Return an option index other than `value`, if there is one, sampled with `rng`. `scale` is unused."""
        return (value + 1 + int(rng.random() * (len(self.labels) - 1))) % len(self.labels)

    def list_values(self, max_count: int) -> Sequence[int]:
        """Return every option index, even if there are more than `max_count`."""
        return range(len(self.labels))


@dataclass(frozen=True)
class Number(_BaseDimension):
    """A numeric dimension from `low` to `high` inclusive, uniform or, with `log`, log-uniform.

    With `step`, the values are the grid of `low` plus multiples of `step`. With `integer`, `step` defaults to 1.
    """

    low: float
    high: float
    log: bool = False
    step: float | None = None
    integer: bool = False

    def __post_init__(self) -> None:
        if not -math.inf < self.low <= self.high < math.inf or (self.log and self.low <= 0):
            ordering = "0 < low <= high" if self.log else "low <= high"
            raise ValueError(f"a range must be finite with {ordering}, got {self.low} to {self.high}")
        if self.integer and self.step is None:
            object.__setattr__(self, "step", 1)
        if self.step and not (self.step > 0 and math.isfinite((self.high - self.low) / self.step)):
            raise ValueError(
                f"step must be above 0 and give a finite count of values, "
                f"got {self.step} for {self.low} to {self.high}"
            )

    def to_unit(self, value: float) -> float:
        """Map `value` to the unit interval."""
        low, high = self._compute_transformed_bounds()
        transformed_value = math.log(value) if self.log else value
        # Halving keeps the width of any finite range finite, and changes no other result.
        half_width = high / 2 - low / 2
        return (transformed_value / 2 - low / 2) / half_width if half_width > 0 else 0.5

    def from_unit(self, unit_value: float) -> float:
        """Map `unit_value` from the unit interval to the nearest value of the dimension."""
        low, high = self._compute_transformed_bounds()
        value = 2 * (low / 2 + unit_value * (high / 2 - low / 2))
        if self.log:
            value = math.exp(min(value, high))
        value = min(max(value, self.low), self.high)
        if not self.step:
            return float(value)
        nearest_index = round((value - self.low) / self.step)
        return self._compute_grid_value(min(nearest_index, self._count_grid_values() - 1))

    def contains(self, value: float) -> bool:
        """Return whether `value` is in the range, and integral if `integer` is set. It may be off the grid."""
        return self.low <= value <= self.high and (not self.integer or value == round(value))

    def canonicalize(self, value: float) -> float:
        """Return `value` as `sample` would represent it, so that equal values have equal strings."""
        grid_value = self.from_unit(self.to_unit(value)) if self.step else value
        if math.isclose(grid_value, value, abs_tol=1e-9 * (self.step or 0)):
            return grid_value
        return round(value) if self.integer else value

    def sample(self, rng: np.random.Generator) -> float:
        """Return a value that is sampled with `rng`, uniformly on the unit interval."""
        return self.from_unit(rng.random())

    def perturb(self, value: float, scale: float, rng: np.random.Generator) -> float:
        """Add Gaussian noise from `rng` to `value`, with standard deviation `scale` on the unit interval."""
        if self.step:
            scale = max(scale, MIN_GRID_PERTURBATION / self._count_grid_values())
        unit_value = self.to_unit(value) + scale * rng.standard_normal()
        return self.from_unit(min(max(unit_value, 0.0), 1.0))

    def list_values(self, max_count: int) -> Sequence[float] | None:
        """Return every value, or None if the dimension is continuous or has more than `max_count` values."""
        if self.low == self.high:
            return [self.from_unit(0)]
        if not self.step or self._count_grid_values() > max_count:
            return None
        return [self._compute_grid_value(index) for index in range(self._count_grid_values())]

    def _count_grid_values(self) -> int:
        return int((self.high - self.low) / (self.step or math.inf) + 1e-9) + 1

    def _compute_grid_value(self, index: int) -> float:
        value = self.low + index * (self.step or 0)
        if self.integer:
            return round(value)
        # Rounding turns 0.30000000000000004 into the 0.3 that the user would write.
        digit_count = 12 - math.floor(math.log10(self.step or 1))
        return min(round(value, digit_count), float(self.high))

    def _compute_transformed_bounds(self) -> tuple[float, float]:
        """Return the bounds that map to 0 and 1, as logarithms if `log` is set.

        They are widened by half a step, so that the first and last grid values are as likely as the others.
        """
        margin = (self.step or 0) / 2
        high = min(self.high + margin, sys.float_info.max)
        if self.log:
            return math.log(max(self.low - margin, self.low / 2)), math.log(high)
        return max(self.low - margin, -sys.float_info.max), high


@dataclass(frozen=True)
class Normal(_BaseDimension):
    """An unbounded dimension, normally distributed with `mean` and standard deviation `sd`.

    With `step`, the values are the multiples of `step`.
    """

    mean: float
    sd: float
    step: float | None = None

    def __post_init__(self) -> None:
        if not (self.sd > 0 and math.isfinite(abs(self.mean) + 2 * MAX_STANDARD_DEVIATIONS * self.sd)):
            raise ValueError(
                f"a normal distribution needs sd above 0 and finite draws, got mean={self.mean}, sd={self.sd}"
            )

    def to_unit(self, value: float) -> float:
        """Map `value` linearly, so that `mean` plus or minus two standard deviations is the unit interval."""
        return 0.5 + (value - self.mean) / (4 * self.sd)

    def contains(self, value: float) -> bool:
        """Return whether `value` is finite."""
        return math.isfinite(value)

    def canonicalize(self, value: float) -> float:
        """Return `value` unchanged."""
        return value

    def sample(self, rng: np.random.Generator) -> float:
        """Return a value that is sampled with `rng` by inverse transform sampling."""
        return self._quantize(NormalDist(self.mean, self.sd).inv_cdf(rng.uniform(1e-9, 1 - 1e-9)))

    def perturb(self, value: float, scale: float, rng: np.random.Generator) -> float:
        """Add Gaussian noise from `rng` to `value`, with standard deviation `scale` on the unit interval."""
        perturbed_value = value + max(4 * self.sd * scale, self.step or 0) * rng.standard_normal()
        max_deviation = MAX_STANDARD_DEVIATIONS * self.sd
        return self._quantize(min(max(perturbed_value, self.mean - max_deviation), self.mean + max_deviation))

    def list_values(self, max_count: int) -> None:
        """Return None for any `max_count`, since an unbounded dimension cannot be enumerated."""
        return None

    def _quantize(self, value: float) -> float:
        return float(round(value / self.step) * self.step if self.step else value)


Dimension = Choice | Number | Normal


def get_label(option: Any) -> Any:
    """Return a JSON-serializable label for `option` that is the same in every process."""
    if isinstance(option, np.generic):
        option = option.item()
    if option is None or type(option) in (str, int, bool):
        return option
    if type(option) is float and math.isfinite(option):
        return option
    if isinstance(option, dict):
        return str({key: get_label(value) for key, value in option.items()})
    if isinstance(option, list | tuple):
        return str([get_label(value) for value in option])
    if isinstance(option, float):
        return str(option)
    return getattr(option, "__name__", type(option).__name__)
