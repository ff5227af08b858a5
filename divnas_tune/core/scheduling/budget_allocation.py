"""The division of the remaining budget and trials among the rungs."""

import math
from bisect import bisect_left
from collections.abc import Sequence

from divnas_tune.core.history import BudgetState, History
from divnas_tune.core.options import Options

PAPER_PROMOTION_COUNT = 8
"""The number of full trainings in the paper's schedule."""
MIN_FIDELITY_COEFFICIENT = 0.2
MAX_FIDELITY_COEFFICIENT = 5.0
"""With these bounds, short and full trainings each keep a sixth of a budget.

Both are needed: a promotion requires a short training, and the final result requires a full one.
"""
MIN_FIDELITY_COEFFICIENT_WITHOUT_BUDGET = 0.75
"""About half the prior. A trial limit does not bound the cost, so the full trainings may at most double."""
EPSILON = 1e-9
MAX_JOB_COUNT = 2**31


class BudgetAllocation:
    """The number of jobs that each rung has remaining.

    The best of n samples grows roughly as log n. If a rung's scores enter the next rung's with the fidelity
    coefficient w relative to the residual error, the expected final score is therefore modeled as

        w log(short_count) + log(full_count).

    For a fixed total cost, this is maximal when the short trainings get the fraction w / (1 + w) of the cost.

    `options` gives the trial limit and any fixed number of promotions, `history` the jobs so far and w, and
    `budget_state` the costs and the remaining budget. `max_short_count` bounds the total number of jobs at the first
    rung, and may be infinite.
    """

    def __init__(
        self, options: Options, history: History, budget_state: BudgetState, max_short_count: float
    ) -> None:
        self._options = options
        self._rungs = history.rungs
        self._max_short_count = max_short_count
        self._final_job_count = budget_state.final_job_count
        self._has_deadline = budget_state.final_job_count > 0
        self._has_timed_jobs = budget_state.has_timed_jobs
        self._has_budget = budget_state.remaining_budget < math.inf
        self.top_rung = len(history.rungs) - 1
        self.job_costs = budget_state.job_costs
        self.committed_costs = budget_state.committed_costs
        self.remaining_budget = budget_state.remaining_budget
        self.remaining_trials = (options.max_jobs or math.inf) - history.trial_count
        self.started_jobs = [len(rung.started_jobs) - rung.external_job_count for rung in history.rungs]
        """The number of jobs that each rung has started, excluding external results."""
        self.fidelity_coefficient = self._clip_fidelity_coefficient(history.fidelity_coefficient)
        self._ended_on_full_job = bool(history.jobs) and history.jobs[-1].rung == self.top_rung
        self._ended_on_variable_cost_full_job = history.has_variable_costs and self._ended_on_full_job
        # Where costs vary, a job may cost twice its estimate.
        self._cost_safety_factor = 2 if history.has_variable_costs else 1

        self.remaining_jobs = [0] * len(history.rungs)
        """The number of jobs that each rung has yet to start."""
        if self.remaining_budget > EPSILON and self.remaining_trials >= 1:
            if self.top_rung > 0:
                self._allocate_promotions()
            self._allocate_first_rung()
        self.is_over_budget = self.remaining_budget <= EPSILON and self._needs_first_full_training()
        """Whether the budget was spent before the first full training, which then runs regardless.

        Jobs that start before any cost is known can cause this.
        """
        if self.is_over_budget:
            self.remaining_jobs[self.top_rung] = 1
        self.total_jobs = [
            started_count + remaining_count
            for started_count, remaining_count in zip(self.started_jobs, self.remaining_jobs, strict=True)
        ]
        """The number of jobs that each rung will have started by the end."""

    def fits_budget(self, rung_index: int) -> bool:
        """Return whether a job at `rung_index` leaves the budget and trials to start its cell at the last rung."""
        if self.is_over_budget:
            return rung_index == self.top_rung
        short_cost = self._cost_safety_factor * sum(self.job_costs[rung_index : self.top_rung])
        short_count = self.top_rung - rung_index
        return self.remaining_budget - short_cost > EPSILON and self.remaining_trials > short_count

    @property
    def available_compute(self) -> float:
        """The compute that this allocation may still use, in full trainings. A limit on cells bounds it too."""
        if self._options.max_cells and not self._has_budget:
            return self._compute_cost(self.remaining_jobs)
        return self.remaining_budget

    def _clip_fidelity_coefficient(self, coefficient: float) -> float:
        minimum = MIN_FIDELITY_COEFFICIENT if self._has_budget else MIN_FIDELITY_COEFFICIENT_WITHOUT_BUDGET
        # Each objective's extreme of the Pareto front needs separate full trainings.
        return min(max(coefficient, minimum), MAX_FIDELITY_COEFFICIENT) / len(self._options.modes)

    def _needs_first_full_training(self) -> bool:
        """Return whether no full training has started, the trial limit allows one, and there is no deadline."""
        has_started = bool(self.started_jobs[self.top_rung] or self._rungs[self.top_rung].cells)
        return self.top_rung > 0 and not has_started and self.remaining_trials >= 1 and not self._has_deadline

    def _allocate_promotions(self) -> None:
        """Set `remaining_jobs` for every rung above the first, from the last rung down."""
        fixed_full_count = self._get_fixed_full_count()
        target_counts = self._compute_target_counts(fixed_full_count)
        self._allocate_last_rung(target_counts[self.top_rung], fixed_full_count)
        if not self.remaining_jobs[self.top_rung]:
            return
        for rung_index in range(self.top_rung - 1, 0, -1):
            next_rung_total = self.started_jobs[rung_index + 1] + self.remaining_jobs[rung_index + 1]
            required_count = next_rung_total - self.started_jobs[rung_index]
            job_count = max(round(target_counts[rung_index]), required_count, 0)
            unused_trials = self.remaining_trials - sum(self.remaining_jobs)
            self.remaining_jobs[rung_index] = int(min(job_count, unused_trials))

    def _get_fixed_full_count(self) -> int | None:
        """Return the number of full trainings that the user, a limit on cells or the paper's schedule sets."""
        if self._options.promotions:
            return self._options.promotions
        if (max_cells := self._options.max_cells) and not self._has_budget:
            full_count = math.ceil(
                max_cells * self.job_costs[0] / self.fidelity_coefficient / self.job_costs[-1]
            )
            # The estimates change during the search, but the last cells must still get their chance.
            is_promotion_owed = self.started_jobs[0] < self._max_short_count or not self._ended_on_full_job
            return min(max(full_count, self.started_jobs[-1] + is_promotion_owed), max_cells)
        has_limit = self._has_budget or self.remaining_trials < math.inf
        if has_limit or math.isinf(self._max_short_count):
            return None
        return PAPER_PROMOTION_COUNT

    def _compute_target_counts(self, fixed_full_count: int | None) -> list[float]:
        """Return the fractional number of remaining jobs at each rung.

        The optimal cost split fixes the ratios between the rungs' totals. Bisection finds the largest multiple of
        those ratios that the remaining budget and trials allow.
        """
        top_rung = self.top_rung
        # Under a trial limit alone, cheap jobs do not allow more jobs, so the nominal costs set the ratios.
        costs = self.job_costs if self._has_budget else [rung.nominal_cost for rung in self._rungs]
        # The ratios are jobs per first-rung job. The lower rungs share their fraction of the cost evenly.
        short_ratios = [costs[0] / cost for cost in costs[:-1]]
        full_ratio = costs[0] / costs[top_rung] * top_rung / self.fidelity_coefficient

        def compute_job_counts(scale: int) -> list[float]:
            short_count = min(scale, max(self._max_short_count, self.started_jobs[0]))
            totals = [short_count * ratio for ratio in short_ratios]
            totals.append(fixed_full_count or scale * full_ratio)
            return [max(0, total - started) for total, started in zip(totals, self.started_jobs, strict=True)]

        def exceeds_limits(scale: int) -> bool:
            job_counts = compute_job_counts(scale)
            return self._compute_unused_budget(job_counts) < 0 or sum(job_counts) > self.remaining_trials

        # The range starts at 1, so the index of the first excessive scale is the largest affordable scale.
        return compute_job_counts(bisect_left(range(1, MAX_JOB_COUNT), True, key=exceeds_limits))

    def _allocate_last_rung(self, fractional_count: float, fixed_full_count: int | None) -> None:
        top_rung = self.top_rung
        target_count = round(fractional_count) if self._has_budget else math.ceil(fractional_count - EPSILON)
        target_count = max(target_count, 0 if fixed_full_count else self._final_job_count)
        if self._options.max_jobs:  # Each full training also needs a job at every lower rung.
            max_full_count = self._options.max_jobs // (top_rung + 1)
            target_count = min(target_count, max_full_count - self.started_jobs[top_rung])
        affordable_count = self.remaining_budget / self.job_costs[top_rung]
        if not self._has_deadline or self._has_timed_jobs:
            affordable_count += 0.5  # Round to nearest: the last job may exceed remaining_budget, or be cut.
        minimum_count = 1 if self._needs_another_full_training(fixed_full_count) else 0
        job_count = max(min(target_count, affordable_count), minimum_count)
        self.remaining_jobs[top_rung] = int(min(job_count, self.remaining_trials))

    def _needs_another_full_training(self, fixed_full_count: int | None) -> bool:
        """Return whether at least one more full training must run, so that the search ends on one."""
        last_rung = self._rungs[self.top_rung]
        started_count = self.started_jobs[self.top_rung]
        # A full training that was cheaper than expected leaves a small remainder, which does not justify another.
        negligible_budget = min(self.job_costs[self.top_rung] / 2, sum(self.committed_costs) / 10)
        if (
            last_rung.cells
            and self._ended_on_variable_cost_full_job
            and self.remaining_budget < negligible_budget
        ):
            return False
        if not fixed_full_count or started_count < fixed_full_count:
            return True
        # A bounded number of extra jobs replace failed ones, until one succeeds.
        have_all_failed = not (last_rung.cells or last_rung.running_jobs)
        return have_all_failed and started_count < fixed_full_count + PAPER_PROMOTION_COUNT

    def _allocate_first_rung(self) -> None:
        """Give the first rung what the higher rungs leave, so that the last full training exhausts the budget."""
        has_promotions = self.top_rung > 0
        if has_promotions and not self.remaining_jobs[self.top_rung]:
            return
        affordable_count = self._compute_unused_budget(self.remaining_jobs) / self.job_costs[0]
        if not (self._has_deadline and has_promotions):
            affordable_count += 1 - EPSILON  # Round up: the last job may exceed remaining_budget.
        job_count = min(
            self.remaining_trials - sum(self.remaining_jobs),
            self._max_short_count - self.started_jobs[0],
            affordable_count,
            MAX_JOB_COUNT,
        )
        self.remaining_jobs[0] = int(max(job_count, 0))

    def _compute_unused_budget(self, job_counts: Sequence[float]) -> float:
        """Return the budget that would remain after `job_counts` more jobs at each rung."""
        return self.remaining_budget - self._compute_cost(job_counts)

    def _compute_cost(self, job_counts: Sequence[float]) -> float:
        return sum(
            job_count * job_cost for job_count, job_cost in zip(job_counts, self.job_costs, strict=True)
        )
