"""Planning for a wall-clock deadline, by converting the remaining time to a budget of full trainings."""

import heapq
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import islice
from statistics import fmean, median

import numpy as np

from divnas_tune.core.history import COST_WINDOW_SIZE, BudgetState, History
from divnas_tune.core.jobs import Job, Result
from divnas_tune.core.rung import Rung
from divnas_tune.utils.timed_jobs import MIN_FULL_DURATION_FRACTION, fit_duration_to_deadline
from divnas_tune.utils.validation import check_seconds

EXTRA_PROMOTION_CANDIDATES = 3
"""The likely promotions are the best promotable cells: one per worker, plus this many."""
DURATION_SAFETY_FACTOR = 1.05
"""The duration of the same training varies by about this factor between runs."""


@dataclass
class Deadline:
    """The arguments of the last call to `Search.plan_time`. They apply to one run, so they are not saved."""

    remaining_seconds: float = math.inf
    worker_count: int = 1
    fixed_durations: tuple[float, ...] | None = None
    """The planned seconds of a job at each rung if jobs are timed, or None if they run for their steps."""
    remaining_seconds_at_start: dict[int, float] = field(default_factory=dict)
    """The value of `remaining_seconds` when each job of this run got a worker, by job id, in starting order."""

    @property
    def is_set(self) -> bool:
        """Whether there is a deadline."""
        return self.remaining_seconds < math.inf

    def record_job_starts(self, history: History) -> None:
        """Record the current time for each job of `history` that holds a worker and has no start time yet.

        The `worker_count` oldest running jobs hold the workers, and any others wait in the caller's queue.
        """
        if self.is_set:
            for job in _list_running_jobs(history)[: self.worker_count]:
                self.remaining_seconds_at_start.setdefault(job.id, self.remaining_seconds)


def check_durations(durations: Mapping[int, float] | None, steps: Sequence[int]) -> tuple[float, ...] | None:
    """Return the seconds that `durations` gives each rung of `steps`. Raise `ValueError` if one is missing."""
    if durations is None:
        return None
    if not isinstance(durations, Mapping) or not set(steps) <= durations.keys():
        raise ValueError(f"durations must map the steps of each rung, {steps}, to seconds, got {durations!r}")
    return tuple(check_seconds(durations[step_count], f"durations[{step_count}]") for step_count in steps)


class DeadlinePlanner:
    """Predicts which jobs finish before `deadline`, from its fixed durations or those of the results in `history`.

    Until a duration is known, any job fits while time remains. The planner reads no clock: the caller updates
    `deadline.remaining_seconds`.
    """

    def __init__(self, deadline: Deadline, history: History) -> None:
        self._deadline = deadline
        self._history = history
        self._slowdown_factor = 1.0
        """The duration of a slow job relative to the typical duration."""
        self._promotion_durations = np.zeros(0)
        """The predicted seconds of the full training of each promotable cell, or empty where that is unknown."""
        self._typical_durations: list[float]
        """The expected seconds of a job at each rung, or zeros while those are unknown."""
        if deadline.fixed_durations:
            self._typical_durations = self._add_measured_overhead(deadline.fixed_durations)
        else:
            self._typical_durations = self._estimate_typical_durations()
            source_rung = history.get_source_rung(len(history.rungs) - 1)
            source_duration = self._typical_durations[history.rungs.index(source_rung)]
            if len(history.rungs) > 1 and source_rung.promotable_indices and source_duration:
                self._estimate_promotion_durations(source_rung, source_duration)
        self._busy_seconds = self._predict_busy_seconds()
        """For each worker, the seconds until it has finished the running and queued jobs."""
        self._available_seconds = deadline.remaining_seconds
        """The seconds from the start of the next job to the deadline."""
        if deadline.fixed_durations:  # Measured durations are too uncertain to predict the wait for a worker.
            self._available_seconds -= min(self._busy_seconds)

    def compute_budget_state(self) -> BudgetState | None:
        """Return the workers' remaining time as a budget, or None if no duration is known yet."""
        full_duration = self._typical_durations[-1]
        if not full_duration:
            return None
        deadline = self._deadline
        usable_seconds = deadline.remaining_seconds - (self._slowdown_factor - 1) * full_duration
        return BudgetState(
            job_costs=[duration / full_duration for duration in self._typical_durations],
            committed_costs=[
                (sum(rung.durations) + len(rung.running_jobs) * duration) / full_duration
                for rung, duration in zip(self._history.rungs, self._typical_durations, strict=True)
            ],
            remaining_budget=(deadline.worker_count * usable_seconds - sum(self._busy_seconds))
            / full_duration,
            # A short training beside the last full ones could not be promoted, so every worker ends on a full one.
            final_job_count=deadline.worker_count,
            has_timed_jobs=bool(deadline.fixed_durations),
        )

    def fits_deadline(self, rung_index: int) -> bool:
        """Return whether there is time for a job at `rung_index` and for its promotions up to the last rung."""
        return self._available_seconds > self._slowdown_factor * sum(self._typical_durations[rung_index:])

    def has_time_for_full_training(self) -> bool:
        """Return whether the fastest available full training would finish before the deadline.

        Until one has succeeded or is running, the search has no final result, so the test is more lenient.
        """
        last_rung = self._history.rungs[-1]
        if self._deadline.fixed_durations:
            if not last_rung.started_jobs:  # Even after the deadline, a timed training ends at once.
                return True
            if not (last_rung.cells or last_rung.running_jobs):
                return self._available_seconds > 0
            return self._available_seconds > MIN_FULL_DURATION_FRACTION * self._typical_durations[-1]
        if not (last_rung.durations or last_rung.running_jobs):
            # The start-up time of short trainings makes the extrapolation too high, so only failures bound it.
            failure_seconds = [
                result.seconds or 0 for result in self._history.results if result.job.steps == last_rung.steps
            ]
            return self._available_seconds > max(failure_seconds, default=0)
        if len(self._promotion_durations):
            return self._available_seconds > float(self._promotion_durations.min())
        return self._available_seconds > self._typical_durations[-1]

    def get_eligible_mask(self) -> np.ndarray | slice:
        """Return a mask of the promotable cells whose full training would finish in time, or else of the fastest.

        Without duration estimates, return a slice that selects all of them.
        """
        if not len(self._promotion_durations):
            return slice(None)
        available_seconds = self._deadline.remaining_seconds / DURATION_SAFETY_FACTOR
        return self._promotion_durations <= max(available_seconds, self._promotion_durations.min())

    def _predict_busy_seconds(self) -> list[float]:
        """Return the seconds until each worker is free, if each queued job takes the first worker that is."""
        deadline = self._deadline
        busy_seconds = [0.0] * deadline.worker_count
        for job in _list_running_jobs(self._history):
            wait_seconds = busy_seconds[0]
            remaining_at_start = deadline.remaining_seconds_at_start.get(
                job.id, deadline.remaining_seconds - wait_seconds
            )
            duration = self._typical_durations[job.rung]
            if deadline.fixed_durations:
                is_full = job.rung == len(self._history.rungs) - 1
                duration = fit_duration_to_deadline(duration, remaining_at_start, is_full=is_full)
            seconds_until_end = deadline.remaining_seconds - remaining_at_start + duration
            heapq.heapreplace(busy_seconds, max(wait_seconds, seconds_until_end))
        return busy_seconds

    def _add_measured_overhead(self, fixed_durations: Sequence[float]) -> list[float]:
        """Return `fixed_durations` plus the time by which the first rung's recent jobs exceeded theirs."""
        recent_durations = self._history.rungs[0].durations[-COST_WINDOW_SIZE:]
        overhead = max(0, median(recent_durations) - fixed_durations[0]) if recent_durations else 0
        return [duration + overhead for duration in fixed_durations]

    def _estimate_typical_durations(self) -> list[float]:
        """Return each rung's mean recent duration.

        A rung without any scales that of the rung below by cost, or else that of the lowest rung that has one.
        """
        job_costs = self._history.estimate_costs()
        measured_rates = [
            fmean(_list_recent_durations(rung) or [0]) / job_cost
            for rung, job_cost in zip(self._history.rungs, job_costs, strict=True)
        ]
        seconds_per_cost = next(filter(None, measured_rates), 0.0)
        durations = []
        for measured_rate, job_cost in zip(measured_rates, job_costs, strict=True):
            seconds_per_cost = measured_rate or seconds_per_cost
            durations.append(seconds_per_cost * job_cost)
        return durations

    def _estimate_promotion_durations(self, source_rung: Rung, source_duration: float) -> None:
        """Predict each promotable cell's full training from its own duration at `source_rung`.

        Durations differ several-fold between cells, so the likely promotions also replace the last rung's typical
        duration. `source_duration` is the typical duration at `source_rung`.
        """
        short_durations = self._get_short_durations(source_rung, source_duration)
        duration_ratios = [
            _extrapolate_duration(result) / float(short_durations[source_rung.cell_indices[str(result.cell)]])
            for result in self._history.rungs[-1].successful_results[-COST_WINDOW_SIZE:]
            if result.seconds and str(result.cell) in source_rung.cell_indices
        ]
        if not duration_ratios:
            duration_ratios = [self._typical_durations[-1] / source_duration]
        mean_ratio = np.mean(duration_ratios)
        promotable_indices = np.array(list(source_rung.promotable_indices.values()))
        self._promotion_durations = mean_ratio * short_durations[promotable_indices]

        ranking = np.argsort(-source_rung.scores[promotable_indices], kind="stable")
        ranked_durations = self._promotion_durations[ranking]
        candidate_count = self._deadline.worker_count + EXTRA_PROMOTION_CANDIDATES
        likely_durations = ranked_durations[ranked_durations < self._deadline.remaining_seconds][
            :candidate_count
        ]
        if len(likely_durations):
            self._typical_durations[-1] = likely_durations.mean()
            cell_variation = likely_durations.max() / likely_durations.mean()
            ratio_variation = max(duration_ratios) / mean_ratio
            self._slowdown_factor = max(cell_variation, ratio_variation) * DURATION_SAFETY_FACTOR

    def _get_short_durations(self, rung: Rung, default_duration: float) -> np.ndarray:
        """Return the seconds of each successful result of `rung`, or `default_duration` where it reported none."""
        durations = np.array(
            [_extrapolate_duration(result) or default_duration for result in rung.successful_results]
        )
        # A worker's first job includes the worker's start-up time, so it is capped at the other jobs' median.
        first_job_ids = set(islice(self._deadline.remaining_seconds_at_start, self._deadline.worker_count))
        is_first_job = np.array([result.job.id in first_job_ids for result in rung.successful_results])
        if not is_first_job.all():
            durations[is_first_job] = durations[is_first_job].clip(max=np.median(durations[~is_first_job]))
        return durations


def _list_running_jobs(history: History) -> list[Job]:
    """Return the jobs of `history` that have no result, oldest first."""
    return sorted(
        (job for rung in history.rungs for job in rung.running_jobs.values()), key=lambda job: job.id
    )


def _list_recent_durations(rung: Rung) -> list[float]:
    """Return the durations of the latest successful results of `rung` that reported one."""
    timed_results = (result for result in reversed(rung.successful_results) if result.seconds is not None)
    return list(map(_extrapolate_duration, islice(timed_results, COST_WINDOW_SIZE)))


def _extrapolate_duration(result: Result) -> float:
    """Return the seconds that all steps of the job of `result` would have taken, also if it was stopped early."""
    job = result.job
    if not result.is_stopped:
        return result.seconds or 0
    return (result.seconds or 0) * (job.steps - job.resume_step) / max(result.steps - job.resume_step, 1)
