"""Validation of the arguments of `Search.tell` and `Search.report`, and their conversion to records."""

import math
import os
from collections.abc import Mapping, Sequence
from typing import Any, cast

import numpy as np

from divnas_tune.core.jobs import Job, Report, Result
from divnas_tune.utils.validation import check_count

MAX_CONSTRAINT_MAGNITUDE = 1e300
"""Constraint values are clipped to this, since JSON cannot represent an infinity."""


def build_result(
    job: Job,
    value: Any,
    objective_count: int,
    *,
    cost: float,
    steps: float | None = None,
    checkpoint_step: int = 0,
    is_stopped: bool = False,
    is_final: bool = False,
    error: object = None,
    seconds: float | None = None,
    reports: int | None = None,
    checkpoint: str | os.PathLike[str] | None = None,
    failure_kind: str | None = None,
    constraints: Mapping[str, float] | None = None,
) -> Result:
    """Return the validated result of `job`. `value` and the keyword arguments are those of `Search.tell`.

    The result is a failure unless `value` holds `objective_count` finite numbers and `error` is None.
    """
    cost = _convert_to_float("cost", cost)
    if not 0 <= cost < math.inf:
        raise ValueError(f"cost counts full trainings, so it must be finite and 0 or more, got {cost}")
    if seconds is not None:
        seconds = _convert_to_float("seconds", seconds)
        if not 0 <= seconds < math.inf:
            raise ValueError(f"seconds must be finite and 0 or more, got {seconds}")
    steps = job.steps if steps is None else check_step(steps)
    checkpoint_step = check_count("checkpoint_step", checkpoint_step, 0)
    if checkpoint_step > steps:
        raise ValueError(
            f"checkpoint_step={checkpoint_step} is beyond the step that the job reached, {steps}"
        )
    if reports is not None:
        reports = check_count("reports", reports, 0)
    checkpoint_path = None if checkpoint is None else _check_checkpoint(checkpoint)
    constraint_values = _check_constraints(constraints or {})
    values = [
        None if objective_value is None else _convert_to_float("value", objective_value)
        for objective_value in unpack_values(value, objective_count)
    ]
    if error is None:
        error = _describe_invalid_value(values)
    error_message = None
    if error is not None:
        error_message = str(error) or "no result"
        values = [math.nan] * objective_count
    return Result(
        job,
        tuple(cast(list[float], values)),
        cost,
        steps,
        error=error_message,
        seconds=seconds,
        reports=reports,
        checkpoint=checkpoint_path,
        failure_kind=failure_kind,
        constraints=constraint_values,
        checkpoint_step=checkpoint_step,
        is_stopped=is_stopped and error is None,
        is_final=bool(is_final) and error is None,
    )


def build_report(step: Any, value: Any, objective_count: int) -> Report:
    """Return the validated report for the arguments `step` and `value` of `Search.report`."""
    values = (
        math.nan if objective_value is None else _convert_to_float("value", objective_value)
        for objective_value in unpack_values(value, objective_count)
    )
    return Report(check_step(step), tuple(value if math.isfinite(value) else math.nan for value in values))


def check_step(step: Any) -> float:
    """Return `step` as an `int` if it is whole, or else as a `float`. It must be a finite number above 0."""
    number = _convert_to_float("step", step)
    if not 0 < number < math.inf:
        raise ValueError(
            f"step counts the steps trained so far, so it must be finite and above 0, got {step!r}"
        )
    return int(number) if number.is_integer() else number


def unpack_values(value: Any, objective_count: int) -> list[Any]:
    """Return `value` as a list of `objective_count` entries. A single None or NaN applies to every objective."""
    if isinstance(value, tuple | list) or getattr(value, "ndim", 0) == 1:
        values = list(value)
    elif value is None or value != value:  # The comparison detects NaN of any numeric type.
        values = [value] * objective_count
    else:
        values = [value]
    if len(values) != objective_count:
        raise ValueError(
            f"mode has {objective_count} objective(s), so a result needs as many values, got {value!r}"
        )
    return values


def _describe_invalid_value(values: Sequence[float | None]) -> str | None:
    """Return the error message for the first missing or non-finite entry of `values`, or None if there is none."""
    for objective_number, value in enumerate(values, 1):
        if value is None or not math.isfinite(value):
            message = "no result" if value is None else f"the result was {value}"
            if len(values) > 1:
                message += f" for objective {objective_number} of {len(values)}"
            return message
    return None


def _check_checkpoint(checkpoint: object) -> str:
    if not isinstance(checkpoint, str | os.PathLike):
        raise TypeError(f"checkpoint must be a path or a string, got {checkpoint!r}")
    return os.fsdecode(checkpoint)


def _check_constraints(constraints: Mapping[str, float]) -> tuple[tuple[str, float], ...]:
    """Return sorted (name, value) pairs with finite values. NaN counts as the largest violation."""
    values = [_convert_to_float(f"constraint {name!r}", value) for name, value in constraints.items()]
    finite_values = np.nan_to_num(values, nan=math.inf).clip(
        -MAX_CONSTRAINT_MAGNITUDE, MAX_CONSTRAINT_MAGNITUDE
    )
    return tuple(sorted(zip(map(str, constraints), finite_values.tolist(), strict=True)))


def _convert_to_float(name: str, value: Any) -> float:
    """Return `value` as a float, or raise a `TypeError` that mentions `name`. Numeric strings are rejected."""
    try:
        if not isinstance(value, str | bytes):
            return float(value)
    except OverflowError:
        return math.inf
    except TypeError, ValueError, RuntimeError:
        pass
    raise TypeError(f"{name} must be a number, got {value!r}")
