"""Schedules, which select the rung and the level of the next job.

A schedule is built from the history for each decision. It keeps no state between decisions and fits no model.
"""

import math
from abc import ABC, abstractmethod
from typing import NamedTuple

import numpy as np

from divnas_tune.core.history import History
from divnas_tune.core.options import Options
from divnas_tune.core.scheduling.budget_allocation import BudgetAllocation
from divnas_tune.core.scheduling.deadline import Deadline, DeadlinePlanner

PAPER_FIRST_LEVEL_SIZE = 136
"""The number of short trainings at the first level in the paper's schedule."""
PAPER_BEAM_SIZE = 64
"""The number of short trainings at each later level in the paper's schedule."""
LEVEL_FRACTION = 0.04
"""The fraction of the short trainings for each level below the last.

Cells of those levels are rarely the best, so they get only enough trials to select parents.
"""
MAX_SHORT_FRACTION = 0.75
"""Idle workers get short trainings beyond the allocation, until those reach this fraction of the budget."""
EARLY_PROMOTION_THRESHOLD = 5
"""With more full trainings than this, one runs early to estimate the correlation between rungs."""


class LevelQuota(NamedTuple):
    """The number of short trainings, `capacity`, that remain for `level`. A `level` of None means any level."""

    level: int | None
    capacity: int


class Schedule(ABC):
    """The rules that all schedules share: they enforce the budget, the trial limit and the deadline.

    `options`, `history` and `deadline` are those of the search. `level_count` is the number of levels that cells
    grow through, and `root_count` is the number of cells at the first level, or 0 if that is unknown.
    `is_exhausted` means that the space has no untried cell.
    """

    def __init__(
        self,
        options: Options,
        history: History,
        deadline: Deadline,
        level_count: int,
        root_count: int,
        is_exhausted: bool,
    ) -> None:
        self._options = options
        self._history = history
        self._level_count = level_count
        self._is_exhausted = is_exhausted
        beam_size = options.beam or PAPER_BEAM_SIZE
        first_level_size = min(root_count or PAPER_FIRST_LEVEL_SIZE, max(PAPER_FIRST_LEVEL_SIZE, beam_size))
        self._paper_level_sizes = [first_level_size] + [beam_size] * (level_count - 1)
        self._planner = DeadlinePlanner(deadline, history) if deadline.is_set else None
        self._is_unlimited = not (options.budget or options.max_trials or deadline.is_set)

        max_short_count = self._get_max_short_count()
        budget_state = history.compute_budget_state(options.budget)
        self._allocation_without_deadline = BudgetAllocation(options, history, budget_state, max_short_count)
        self.allocation = self._allocation_without_deadline
        """The allocation under the budget or the deadline, whichever leaves less compute."""
        deadline_state = self._planner.compute_budget_state() if self._planner else None
        if deadline_state and deadline_state.remaining_budget < self.allocation.available_compute:
            self.allocation = BudgetAllocation(options, history, deadline_state, max_short_count)

    def select_rung(self) -> int | None:
        """Return the index of the next job's rung, or None if no job should start now."""
        ready_rungs = [
            rung_index
            for rung_index in range(self.allocation.top_rung, 0, -1)
            if self._history.rungs[rung_index - 1].promotable_indices
        ]
        rung_index = self._select_rung_within_budget(ready_rungs)
        if self._planner is None:
            return rung_index
        return self._apply_deadline(self._planner, rung_index, ready_rungs)

    def get_eligible_mask(self, rung_index: int) -> np.ndarray | slice:
        """Return a boolean mask or a slice that selects the promotable cells that may start at `rung_index`."""
        if self._planner and rung_index == self.allocation.top_rung:
            return self._planner.get_eligible_mask()
        return slice(None)

    @abstractmethod
    def get_level_quotas(self) -> list[LevelQuota]:
        """Return the quotas of the levels that have short trainings remaining, lowest level first."""

    @abstractmethod
    def _uses_paper_short_count(self) -> bool:
        """Return whether the paper's number of short trainings is an upper bound."""

    @abstractmethod
    def _propose_rung(self) -> int | None:
        """Return the rung that this schedule prefers, or None to wait. `select_rung` may override it."""

    def _get_max_short_count(self) -> float:
        if self._is_exhausted:
            return 0
        if self._uses_paper_short_count():
            return sum(self._paper_level_sizes)
        return self._options.max_cells or math.inf

    def _select_rung_within_budget(self, ready_rungs: list[int]) -> int | None:
        """Return the next rung under `allocation`.

        `ready_rungs` are the rungs with a promotable cell directly below them, highest first.
        """
        history = self._history
        allocation = self.allocation
        if not any(allocation.remaining_jobs):
            return None
        rung_index = 0 if history.requested_cells and not self._is_exhausted else self._propose_rung()
        if rung_index is None and not history.running_count:
            # Failures have left a rung with nothing to promote, and there is no running job to wait for.
            if ready_rungs:
                rung_index = ready_rungs[0]
            elif not self._is_exhausted:
                rung_index = 0
        if rung_index is None or allocation.fits_budget(rung_index):
            return rung_index
        if ready_rungs and allocation.fits_budget(ready_rungs[0]):
            return ready_rungs[0]
        if history.rungs[-1].cells:
            return rung_index
        if history.running_count:
            return None
        # No cell can pass through all remaining rungs, so the most advanced cell skips as few as necessary.
        lowest_rung = ready_rungs[0] if ready_rungs else 0
        return next(filter(allocation.fits_budget, range(lowest_rung, allocation.top_rung + 1)))

    def _apply_deadline(
        self, planner: DeadlinePlanner, rung_index: int | None, ready_rungs: list[int]
    ) -> int | None:
        """Return `rung_index` if the deadline allows it, or else the last rung or None."""
        top_rung = self.allocation.top_rung
        remaining_jobs = self._allocation_without_deadline.remaining_jobs
        if rung_index == top_rung and not planner.has_time_for_full_training():
            rung_index = 0 if remaining_jobs[0] else None  # A new cell may be fast enough.
        if rung_index is not None and planner.fits_deadline(rung_index):
            return rung_index
        if rung_index is None and planner.fits_deadline(0) and any(self.allocation.remaining_jobs):
            return None  # There is still time to wait for a running job.
        # This is the last opportunity: time that is not used for a full training now is lost.
        should_await_short_result = any(rung.running_jobs for rung in self._history.rungs[:top_rung])
        has_candidate = bool(ready_rungs) or not (should_await_short_result or self._is_exhausted)
        if remaining_jobs[top_rung] and has_candidate and planner.has_time_for_full_training():
            return top_rung
        return None

    def _get_open_quotas(self, lower_level_sizes: list[int], last_level_size: int) -> list[LevelQuota]:
        """Return what remains of each level's total number of short trainings, omitting closed and full levels.

        `lower_level_sizes` has the totals of the levels below the last, and `last_level_size` that of the last.
        With fewer short trainings than levels, evenly spaced levels get one each.
        """
        if self._level_count == 1:
            return []
        short_count = self.allocation.total_jobs[0]
        if short_count < self._level_count:
            last_index = self._level_count - 1
            visited_indices = {
                last_index - job_index * self._level_count // short_count for job_index in range(short_count)
            }
            lower_level_sizes = [1 if index in visited_indices else 0 for index in range(last_index)]
        quotas = []
        for level, level_size in enumerate([*lower_level_sizes, last_level_size], 1):
            capacity = level_size - self._history.level_counts[level]
            if capacity > 0 and level >= self._history.current_level:
                quotas.append(LevelQuota(level, capacity))
        return quotas

    def _scale_paper_level_sizes(self) -> list[int]:
        """Return the paper's sizes of the levels below the last, scaled down to fit the allocation."""
        # Each level gets one short training, and the others are divided proportionally.
        extra_count = self.allocation.total_jobs[0] - self._level_count
        paper_extra_count = sum(self._paper_level_sizes) - self._level_count
        scale = min(1.0, extra_count / max(paper_extra_count, 1))
        return [1 + int((level_size - 1) * scale) for level_size in self._paper_level_sizes[:-1]]


class BeamSchedule(Schedule):
    """The paper's synchronous beam search: each level, and then each rung, waits for all results of the previous."""

    def get_level_quotas(self) -> list[LevelQuota]:
        """Return the paper's quotas, scaled to the allocation, followed by one beam from any level."""
        remaining_count = max(1, self.allocation.remaining_jobs[0])
        last_level_size = self._history.level_counts[self._level_count] + remaining_count
        quotas = self._get_open_quotas(self._scale_paper_level_sizes(), last_level_size)
        return [*quotas, LevelQuota(None, min(remaining_count, self._options.beam or 0))]

    def _uses_paper_short_count(self) -> bool:
        return self._is_unlimited or len(self._history.rungs) > 1

    def _propose_rung(self) -> int | None:
        rungs = self._history.rungs
        remaining_jobs = self.allocation.remaining_jobs
        if remaining_jobs[0]:
            return 0 if self._history.queued_cells or not rungs[0].running_jobs else None
        for rung_index, lower_rung in enumerate(rungs[:-1], 1):
            if lower_rung.running_jobs:
                return None
            if remaining_jobs[rung_index] and lower_rung.promotable_indices:
                return rung_index
        return None


class BudgetedSchedule(Schedule):
    """The default, asynchronous schedule.

    Promotions are interleaved with the short trainings, and no worker is idle while the limits allow another job.
    """

    def get_level_quotas(self) -> list[LevelQuota]:
        """Return the quotas of the levels that cells grow through, followed by the remainder from any level."""
        if self._is_unlimited:
            level_sizes = self._scale_paper_level_sizes()
        else:
            target_size = round(LEVEL_FRACTION * self.allocation.total_jobs[0])
            level_sizes = [
                max(1, min(paper_size // 2, target_size)) for paper_size in self._paper_level_sizes[:-1]
            ]
        # One cell at the last level is enough for mutation to explore that level.
        quotas = self._get_open_quotas(level_sizes, last_level_size=1)
        return [*quotas, LevelQuota(None, max(1, self.allocation.remaining_jobs[0]))]

    def _uses_paper_short_count(self) -> bool:
        return self._is_unlimited

    def _propose_rung(self) -> int | None:
        allocation = self.allocation
        for rung_index in range(allocation.top_rung, 0, -1):
            has_candidate = bool(self._history.rungs[rung_index - 1].promotable_indices)
            if allocation.remaining_jobs[rung_index] and has_candidate and self._is_promotion_due(rung_index):
                return rung_index
        if allocation.remaining_jobs[0] or self._allows_extra_short_training():
            return 0
        return None

    def _allows_extra_short_training(self) -> bool:
        """Return whether a worker that would be idle may run a short training beyond the allocation."""
        allocation = self.allocation
        if self._is_exhausted or not self._history.running_count:
            return False
        if allocation.remaining_trials <= sum(allocation.remaining_jobs):
            return False
        short_cost = allocation.job_costs[0]
        reserved_cost = allocation.remaining_jobs[-1] * allocation.job_costs[-1]
        if self._options.promotions and allocation.remaining_budget - short_cost < reserved_cost:
            return False  # The promotions that the user specified take priority.
        total_budget = allocation.remaining_budget + sum(allocation.committed_costs)
        return allocation.committed_costs[0] + short_cost <= MAX_SHORT_FRACTION * total_budget < math.inf

    def _is_promotion_due(self, rung_index: int) -> bool:
        """Return whether the rung below `rung_index` has enough results for the next promotion.

        When the fraction f of the lower rung's jobs has finished, the fraction f^(1 + 2w) of the promotions is due.
        The larger the fidelity coefficient w, the more it pays to wait for short results.
        """
        allocation = self.allocation
        if (
            allocation.is_over_budget
        ):  # The only promotion chooses among all results that the budget paid for.
            return not self._history.running_count
        lower_index = rung_index - 1
        lower_total = allocation.total_jobs[lower_index]
        finished_count = allocation.started_jobs[lower_index] - len(
            self._history.rungs[lower_index].running_jobs
        )
        if not any(allocation.remaining_jobs[:rung_index]):
            # All lower jobs have started. The first to finish are not the best, so half of them must finish.
            return 2 * finished_count >= lower_total
        if not allocation.started_jobs[rung_index] and self._is_early_promotion_due():
            return True
        finished_fraction = finished_count / max(lower_total, 1)
        due_fraction = finished_fraction ** (1 + 2 * allocation.fidelity_coefficient)
        return allocation.started_jobs[rung_index] + 1 <= allocation.total_jobs[rung_index] * due_fraction

    def _is_early_promotion_due(self) -> bool:
        """Return whether the first full training must start now to end within the first tenth of the total cost.

        It waits at least until the short trainings have cost as much as one full training.
        """
        allocation = self.allocation
        if allocation.total_jobs[-1] <= EARLY_PROMOTION_THRESHOLD:
            return False
        job_costs = allocation.job_costs
        total_cost = sum(count * cost for count, cost in zip(allocation.total_jobs, job_costs, strict=True))
        cost_threshold = max(1.0, total_cost / 10 - 1.5 * job_costs[-1])
        return sum(allocation.committed_costs) + sum(job_costs[:-1]) >= cost_threshold
