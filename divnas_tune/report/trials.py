"""A search's jobs as trials, and the values that its cells have at each rung."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from divnas_tune.core.encoding.encoders import Candidate
from divnas_tune.core.jobs import Job, Report, Result
from divnas_tune.core.search import Search

MIN_REFERENCE_FRACTION = 2 / 3
"""With `max_steps`, the cells are compared at the highest step that this fraction of them has reached."""


class Trial(NamedTuple):
    """One job, or with `max_steps` all jobs of one cell, which continue one training."""

    number: int
    jobs: list[Job]
    results: list[Result]

    @property
    def is_running(self) -> bool:
        """Whether one of the jobs has no result yet."""
        return len(self.results) < len(self.jobs)

    @property
    def result(self) -> Result | None:
        """The latest result, if there is one."""
        return self.results[-1] if self.results else None


class Observation(NamedTuple):
    """The `values` of all objectives that `cell` had after one length of training."""

    cell: Candidate
    values: tuple[float, ...]


class Promotion(NamedTuple):
    """A `job` that trains a cell further than its earlier result `source` did."""

    source: Result
    job: Job


class _CellCurve(NamedTuple):
    """The finite `reports` of `cell`, in ascending order of step."""

    cell: Candidate
    reports: list[Report]


def list_trials(search: Search) -> list[Trial]:
    """Return the trials of `search` in the order in which they started."""
    trials: dict[object, Trial] = {}

    def get_trial(job: Job) -> Trial:
        key = str(job.cell) if search.options.max_steps else job.id
        return trials.setdefault(key, Trial(len(trials), [], []))

    for job in search.jobs:
        get_trial(job).jobs.append(job)
    for result in search.results:
        get_trial(result.job).results.append(result)
    return list(trials.values())


def list_promotions(search: Search) -> list[Promotion]:
    """Return the promotions of `search` to any rung, in order."""
    last_results: dict[str, Result] = {}
    promotions = []
    for event in search.events:
        source = last_results.get(str(event.cell))
        if isinstance(event, Result):
            if event.ok:
                last_results[str(event.cell)] = event
        elif source and source.job.rung < event.rung and not event.given:
            promotions.append(Promotion(source, event))
    return promotions


def get_rung_index(search: Search, result: Result) -> int | None:
    """Return the index of the rung at which `result` counts, or None if its job failed or was stopped."""
    if not result.ok or result.is_stopped:
        return None
    return len(search.options.steps) - 1 if result.is_final else result.job.rung


def is_full_result(search: Search, result: Result) -> bool:
    """Return whether `result` is that of a successful full training of `search`."""
    return get_rung_index(search, result) == len(search.options.steps) - 1


def collect_observations(search: Search) -> list[dict[str, Observation]]:
    """Return the observations at each rung of `search`, by cell string.

    With `max_steps` all trainings follow one schedule, so a report at a lower rung counts like a result there.
    """
    steps = search.options.steps
    curves = _merge_curves(search) if search.options.max_steps else []
    observations = [*(_observe_curves(curves, step) for step in steps[:-1]), {}]
    for result in search.results:
        if (rung_index := get_rung_index(search, result)) is not None:
            observations[rung_index][str(result.cell)] = Observation(result.cell, result.values)
    return observations


class Reference(NamedTuple):
    """The length of training at which the report compares all cells: its `steps` and `observations` by cell string."""

    steps: float
    observations: dict[str, Observation]
    scores: dict[str, float]
    """The first objective by cell string, signed so that higher is better."""


def find_reference(search: Search) -> Reference:
    """Return the first rung of `search`, or with `max_steps` the highest step that most cells have reached."""
    if search.options.max_steps and (curves := _merge_curves(search)):
        reached_steps = sorted((curve.reports[-1].step for curve in curves), reverse=True)
        steps = reached_steps[math.ceil(MIN_REFERENCE_FRACTION * len(curves)) - 1]
        observations = _observe_curves(curves, steps)
    else:
        steps = search.options.steps[0]
        observations = collect_observations(search)[0]
    sign = search.options.primary_sign
    return Reference(
        steps, observations, {string: sign * values[0] for string, (_, values) in observations.items()}
    )


def _merge_curves(search: Search) -> list[_CellCurve]:
    """Return the curve of each cell of `search` that has one, from the reports and results of all its jobs."""
    curves = []
    for trial in list_trials(search):
        reports = [report for job in trial.jobs for report in search.get_curve(job)]
        reports += [Report(result.steps, result.values) for result in trial.results]
        finite_reports = {report.step: report for report in reports if all(map(math.isfinite, report.values))}
        if finite_reports:
            curves.append(_CellCurve(trial.jobs[0].cell, sorted(finite_reports.values())))
    return curves


def _observe_curves(curves: list[_CellCurve], step: float) -> dict[str, Observation]:
    """Return the last values up to `step` of each of `curves` that spans it, by cell string."""
    return {
        str(cell): Observation(
            cell, next(report.values for report in reversed(reports) if report.step <= step)
        )
        for cell, reports in curves
        if reports[0].step <= step <= reports[-1].step
    }


def has_unequal_lengths(search: Search) -> bool:
    """Return whether `search` has one rung whose trials ended at different steps, as under `ASHAScheduler`."""
    if len(search.options.steps) > 1 or search.options.max_steps:
        return False
    return len({result.steps for result in search.results if result.ok and not result.job.given}) > 1


def subsample_evenly[T](items: Sequence[T], max_count: int) -> list[T]:
    """Return at most `max_count` evenly spaced `items`."""
    return [items[index] for index in np.linspace(0, len(items) - 1, min(max_count, len(items))).astype(int)]
