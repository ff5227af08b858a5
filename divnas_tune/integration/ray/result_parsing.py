"""Extracts a trial's outcome from its reports."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from numbers import Real
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np
from ray.tune.experiment import Trial
from ray.tune.utils import flatten_dict

from divnas_tune.integration.ray.error_classification import FailureKind
from divnas_tune.integration.ray.steps import ITERATION_KEY, STEPS_RUN_KEY

COST_KEY = "training_cost"
"""Under this key a trainable may report its cost, in full trainings."""
STARTUP_SECONDS_KEY = "divnas_start_up_s"
"""The seconds that a worker's first built-in trial spent importing torch. Every built-in trial reports it."""
SCORE_KEY = "score"
"""The built-in trainable's value for ranking trials, which is less noisy than the metric after a short training."""
TRAINING_STATISTIC_KEYS = (
    "accuracy",
    "balanced_accuracy",
    "loss",
    "epochs",
    "width",
    "depth",
    "stride",
    "resolution",
    "cut",
    "params",
    "multiply_adds",
    "full_params",
    "latency_ms",
)
"""The keys of a built-in trial's last report that the journal stores."""
MIN_COMPLETED_STEPS = 2
"""A trial that ends early after fewer steps has failed."""


class CheckpointRecord(NamedTuple):
    """The `path` of a checkpoint, and the `metrics` of its report that a trial needs to continue from it."""

    path: str
    metrics: dict[str, float]

    @property
    def iteration(self) -> float:
        """The number of reports up to the checkpoint."""
        return self.metrics.get(ITERATION_KEY, 0)


@dataclass(frozen=True)
class TrialOutcome:
    """The objective `values` or the `error` of a finished trial, and what else its reports say."""

    values: Mapping[str, float] = field(default_factory=dict)
    error: str | None = None
    failure_kind: FailureKind | None = None
    """None unless something other than the config may have caused `error`."""
    report_count: int | None = None
    steps_run: int | None = None
    cost: float | None = None
    seconds: float | None = None
    step: float | None = None
    """The step of the last report, by the scheduler's `time_attr`."""
    has_ended: bool = False
    """Whether the training is over, rather than paused or stopped early by a scheduler."""
    checkpoint: CheckpointRecord | None = None
    checkpoint_step: int = 0
    training_statistics: Mapping[str, float] = field(default_factory=dict)


class FinishedTrial(NamedTuple):
    """The `config` of a trial in an earlier run, and the last value of each key that it reported."""

    config: dict[str, Any]
    last_values: dict[str, Any]

    @property
    def assigned_steps(self) -> int:
        """The steps of the trial's rung, or 1 in a run without rungs."""
        return self.config["steps"] if {"steps", "full"} <= self.config.keys() else 1

    @property
    def completed_steps(self) -> int:
        """The number of steps that the trial reported, or else its number of reports."""
        return self.last_values.get(STEPS_RUN_KEY, self.last_values.get(ITERATION_KEY, 1))


def drop_null_values(report: Mapping[str, Any] | None) -> dict[str, Any]:
    """Return `report` without the keys whose value is None."""
    return {key: value for key, value in (report or {}).items() if value is not None}


def get_last_metric(trial: Trial, name: str) -> float:
    """Return the last number that `trial` reported as `name`. `TrialRanking` may overwrite it in the summary."""
    recent_values = next(iter(trial.metric_n_steps[name].values()))
    return recent_values[-1]


def get_last_values(trial: Trial) -> dict[str, Any]:
    """Return the last value of each key that `trial` reported, even if its last report lacks the key."""
    numeric_values = {name: get_last_metric(trial, name) for name in trial.metric_analysis}
    return {**numeric_values, **drop_null_values(flatten_dict(trial.last_result))}


def parse_outcome(last_values: Mapping[str, Any], metrics: Sequence[str]) -> TrialOutcome:
    """Return the outcome of a trial that ended with `last_values`. It fails unless all `metrics` are finite."""
    error = _find_report_error(last_values, metrics)
    outcome = TrialOutcome(
        error=error,
        report_count=last_values.get(ITERATION_KEY),
        seconds=last_values.get("time_total_s"),
    )
    if error:
        return outcome
    training_statistics = {}
    if STARTUP_SECONDS_KEY in last_values:
        training_statistics = {key: last_values[key] for key in TRAINING_STATISTIC_KEYS if key in last_values}
    return replace(
        outcome,
        values={metric: float(last_values[metric]) for metric in metrics},
        steps_run=int(last_values[STEPS_RUN_KEY]) if STEPS_RUN_KEY in last_values else None,
        cost=float(last_values[COST_KEY]) if COST_KEY in last_values else None,
        training_statistics=training_statistics,
    )


def average_outcomes(outcomes: Sequence[TrialOutcome]) -> TrialOutcome:
    """Return the mean of the `outcomes` of a config's repeats. As in Tune's `Repeater`, failures are skipped."""
    counted_outcomes = [outcome for outcome in outcomes if outcome.error is None] or outcomes[:1]
    costs = [outcome.cost for outcome in counted_outcomes if outcome.cost is not None]
    mean_values = {
        metric: fmean(outcome.values[metric] for outcome in counted_outcomes)
        for metric in counted_outcomes[0].values
    }
    return replace(
        max(counted_outcomes, key=lambda outcome: outcome.report_count or 0),
        values=mean_values,
        cost=fmean(costs) if costs else None,
        seconds=sum(outcome.seconds or 0 for outcome in outcomes) or None,
    )


def list_finished_trials(trials_or_analysis: Any, metrics: Sequence[str]) -> list[FinishedTrial]:
    """Return the trials that succeeded and reported all `metrics`.

    `trials_or_analysis` is a trial, a list of trials, an `ExperimentAnalysis` or a `ResultGrid`.
    """
    trials: Any = getattr(trials_or_analysis, "trials", trials_or_analysis)
    if not isinstance(trials, Iterable) and not hasattr(trials, "__len__"):
        trials = [trials]
    finished_trials = []
    for trial in trials:
        if isinstance(trial, Trial):
            last_values = get_last_values(trial)
            has_failed = trial.status == Trial.ERROR
        else:
            last_values = _get_last_result_values(trial)
            has_failed = trial.error is not None
        if all(metric in last_values for metric in metrics) and last_values.get("done") and not has_failed:
            finished_trials.append(FinishedTrial(trial.config, last_values))
    if not any(has_report_per_step(trial.completed_steps, trial.assigned_steps) for trial in finished_trials):
        return finished_trials
    return [
        trial
        for trial in finished_trials
        if trial.completed_steps >= min(trial.assigned_steps, MIN_COMPLETED_STEPS)
    ]


def has_report_per_step(report_count: int | None, steps: int) -> bool:
    """Return whether `report_count` reports in a trial of `steps` show that the trainable reports every step."""
    return (report_count or 0) >= steps > 1


def _get_last_result_values(result: Any) -> dict[str, Any]:
    """Return the last value of each key in `result`, which is an entry of a `ResultGrid`."""
    history = result.metrics_dataframe
    earlier_values = {}
    if history is not None and not history.empty:
        earlier_values = history.ffill().iloc[-1].dropna().to_dict()
    return {**earlier_values, **drop_null_values(flatten_dict(result.metrics or {}))}


def _find_report_error(last_values: Mapping[str, Any], metrics: Sequence[str]) -> str | None:
    for metric in metrics:
        value = last_values.get(metric)
        if value is None:
            return f"the trial ended without reporting {metric!r}"
        if not isinstance(value, Real) and (np.ndim(value) > 0 or isinstance(value, str | bytes | dict)):
            return f"{metric!r} must be a number, got {str(value)[:80]!r}"
        if not math.isfinite(value):
            subject = repr(metric) if len(metrics) > 1 else "the result"
            return str(last_values.get("failure") or f"{subject} was {value}")
    for key in (COST_KEY, STEPS_RUN_KEY):
        value = last_values.get(key, 0)
        if not (isinstance(value, Real) and 0 <= float(value) < math.inf):
            return f"{key!r} must be a finite number of 0 or more, got {str(value)[:80]!r}"
    return None
