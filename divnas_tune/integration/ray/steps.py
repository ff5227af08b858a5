"""Reads the progress of a training from its reports."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from numbers import Real
from typing import Any

ITERATION_KEY = "training_iteration"
"""Under this key Tune counts the reports of a trial."""
STEPS_RUN_KEY = "steps_run"
"""Under this key a trainable may report the number of steps that it has completed."""


def read_time(values: Mapping[str, Any], time_attr: str | None) -> float | None:
    """Return the value of `time_attr` among a trial's last `values`, or None unless it is a finite number.

    Without `time_attr`, it is `STEPS_RUN_KEY` if the trial reports that, and `ITERATION_KEY` otherwise.
    """
    default_key = STEPS_RUN_KEY if STEPS_RUN_KEY in values else ITERATION_KEY
    value = values.get(time_attr or default_key)
    return float(value) if isinstance(value, Real) and math.isfinite(value) else None


@dataclass
class StepCounter:
    """Converts a scheduler's `time_attr` to the number of steps trained. `max_t` is that scheduler's limit."""

    time_attr: str | None = None
    max_t: float | None = None
    offset: int | None = None
    """1 if `time_attr` is a zero-based index, and 0 if it is a count. None until a report shows which."""

    def detect_offset(self, values: Mapping[str, Any]) -> bool:
        """Set `offset` from the first `values` of a search that hold a time, and return whether these did."""
        time = read_time(values, self.time_attr)
        if self.offset is not None or time is None:
            return False
        self.offset = int(time == 0 and self.time_attr not in (None, STEPS_RUN_KEY))
        return True

    def read_step(self, values: Mapping[str, Any]) -> float | None:
        """Return the steps that a trial with these last `values` has trained, or None before its first step."""
        time = read_time(values, self.time_attr)
        if time is None:
            return None
        step = min(time + (self.offset or 0), self.max_t or math.inf)
        if step <= 0:
            return None
        return int(step) if step.is_integer() else step
