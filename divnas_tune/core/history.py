"""The jobs that a search has started and their results, indexed by rung.

A rung is one fidelity: a number of training steps. A job at the last rung is a full training, and a job at a lower
rung is a short training. Costs are measured in full trainings. A job's `cell` is whatever its space samples: a
`Cell`, or a `Point` in a space with hyperparameters. `str(cell)` identifies it.
"""

import math
import sys
from bisect import bisect_left
from collections import Counter
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from divnas_tune.core.curves.projection import estimate_persistence
from divnas_tune.core.curves.stopping import predict_final_scores
from divnas_tune.core.curves.table import SCORE_DIVISOR, Curve, CurveTable
from divnas_tune.core.jobs import Batch, Job, Report, Result
from divnas_tune.core.rung import Rung

COST_WINDOW_SIZE = 8
"""The number of recent jobs that predict the next job's cost. Older ones mislead, as the sampled cell sizes drift."""
MIN_REPORT_SPACING = 1.1
"""A curve keeps a report whose step is at least this multiple of the previous one, so its length is logarithmic."""
MIN_COST_RATIO = 1e-3
"""A cost below this fraction of the rung's nominal cost counts as zero."""
PRIOR_FIDELITY_COEFFICIENT = 1.4
"""This implies a correlation of 0.8 between short and full results, which is typical of tabular benchmarks."""


def compute_rung_correlation(fidelity_coefficient: float) -> float:
    """Return the correlation between the scores of two consecutive rungs, clipped below at 0.

    The model is upper = w * lower + error, where w is `fidelity_coefficient` and `lower` and `error` are independent
    with equal variance. The correlation is then w / sqrt(1 + w²).
    """
    return max(float(fidelity_coefficient), 0) / math.hypot(1, fidelity_coefficient)


def _compute_fidelity_coefficient(rung_correlation: float) -> float:
    """Return the coefficient that implies `rung_correlation`; the inverse of `compute_rung_correlation`."""
    return rung_correlation / math.sqrt(1 - min(rung_correlation**2, 1 - 1e-9))


class BudgetState(NamedTuple):
    """The use of a compute budget so far. All amounts are in full trainings."""

    job_costs: list[float]
    """The expected cost of the next job at each rung."""
    committed_costs: list[float]
    """For each rung, the cost of its finished jobs plus the expected cost of its running jobs."""
    remaining_budget: float
    final_job_count: int = 0
    """The number of full trainings that should end at the deadline.

    It is 0 for a budget without a deadline, whose last job may exceed `remaining_budget`.
    """
    has_timed_jobs: bool = False
    """Whether the last jobs fit their durations to the deadline."""


class History:
    """The mutable state of a search with one rung for each of `steps` and one objective for each of `signs`.

    With `continuation`, a promoted cell is expected to resume at the steps of the rung below. With
    `has_one_schedule`, a short training is the beginning of a full one.

    Replaying a search's events through `start_job`, `add_report` and `finish_job` reproduces the state, so only
    those events and the requests are stored.
    """

    def __init__(
        self,
        steps: tuple[int, ...],
        signs: tuple[int, ...],
        continuation: bool = False,
        has_one_schedule: bool = False,
    ) -> None:
        resume_steps = (0, *steps[:-1]) if continuation else (0,) * len(steps)
        self.rungs = [
            Rung(
                step_count,
                nominal_cost=(step_count - resume_step) / steps[-1],
                observed_scores=np.zeros((0, len(signs))),
                curve_table=CurveTable(len(signs)),
                full_steps=steps[-1] if has_one_schedule and step_count < steps[-1] else None,
            )
            for step_count, resume_step in zip(steps, resume_steps, strict=True)
        ]
        self.curves: dict[int, list[Report]] = {}
        """The reports of each job that has any, by job id, in ascending order of step."""
        self.highest_step = 0.0
        """The highest step that any job has reported."""
        self.stopped_job_ids: set[int] = set()
        """The running jobs that `Search.report` has told to stop."""
        self.last_results: dict[str, Result] = {}
        """The most recent result of each cell, by cell string."""
        self.reserved_cell_strings: list[str] = []
        """The strings of the cells that were requested with `promote=True`."""
        self.jobs: list[Job] = []
        self.results: list[Result] = []
        self.events: list[Job | Result] = []
        self.tried_cell_strings: set[str] = set()
        """The strings of the cells that were started at any rung."""
        self.trained_cell_strings: set[str] = set()
        """Those of them that have a job other than an external result."""
        self.last_batch: Batch | None = None
        self.last_batch_job_id = -1
        """The id of the first job of `last_batch`."""
        self.requested_cells: list[Any] = []
        """The cells from `Search.request` that have not started. They precede `queued_cells`."""
        self.queued_cells: list[Any] = []
        """The cells of `last_batch` that have not started."""
        self.runner_up_cells: list[Any] = []
        """The cells that seed the next batch's candidates."""
        self.current_level = 1
        """The highest level sampled so far. Lower levels stay closed, even if their quotas increase."""
        self.level_counts: Counter[int] = Counter()
        """The number of first-rung jobs, by level."""
        self.rung_correlation = compute_rung_correlation(PRIOR_FIDELITY_COEFFICIENT)
        """The estimated correlation between rungs, as of the last batch or promotion."""
        self.has_variable_costs = False
        """Whether any job's charged cost has differed from its rung's nominal cost."""
        self.signs = signs
        self._steps = steps
        self._continuation = continuation
        self._has_one_schedule = has_one_schedule
        self._consecutive_zero_costs = COST_WINDOW_SIZE

    def start_job(self, job: Job, batch: Batch | None = None) -> None:
        """Record that `job` has started. `batch` is the batch that was sampled for it, if any."""
        cell_string = str(job.cell)
        rung = self.rungs[job.rung]
        rung.started_jobs[cell_string] = job
        rung.running_jobs[job.id] = job
        if job.given:
            rung.external_job_count += 1
        else:
            self.trained_cell_strings.add(cell_string)
        for lower_rung in self.rungs[: job.rung]:
            lower_rung.promotable_indices.pop(cell_string, None)
        if batch:
            self._start_batch(batch, job.id)
        self.tried_cell_strings.add(cell_string)
        if job.rung == 0:
            self.level_counts[job.level] += 1
        self.queued_cells = [cell for cell in self.queued_cells if str(cell) != cell_string]
        self.requested_cells = [cell for cell in self.requested_cells if str(cell) != cell_string]
        if job.trust is not None:
            self.rung_correlation = job.trust
        self.jobs.append(job)
        self.events.append(job)

    def is_report_kept(self, job_id: int, step: float) -> bool:
        """Return whether the curve of the job `job_id` would keep a report at `step` after later ones arrive."""
        earlier_steps = [report.step for report in self.curves.get(job_id, ()) if report.step < step]
        if len(earlier_steps) > 1 and not self._is_spaced(*earlier_steps[-2:]):
            earlier_steps.pop()
        return not earlier_steps or self._is_spaced(earlier_steps[-1], step)

    def add_report(self, job_id: int, report: Report) -> None:
        """Make `report` the last of the curve of the job `job_id`, which drops its reports at later steps."""
        curve = self.curves.setdefault(job_id, [])
        del curve[bisect_left(curve, report.step, key=lambda earlier_report: earlier_report.step) :]
        if len(curve) > 1 and not self._is_spaced(curve[-2].step, curve[-1].step):
            curve.pop()
        curve.append(report)
        self.highest_step = max(self.highest_step, report.step)

    def _is_spaced(self, previous_step: float, step: float) -> bool:
        return step >= MIN_REPORT_SPACING * previous_step or step in self._steps

    def finish_job(self, result: Result) -> None:
        """Record `result` for its running job."""
        cell_string = str(result.cell)
        rung = self.rungs[result.job.rung]
        higher_rungs = [] if result.is_final else self.rungs[result.job.rung + 1 :]
        charged_cost = self._charge_cost(result)
        rung.finish_job(result, charged_cost)
        self.stopped_job_ids.discard(result.job.id)
        self.last_results[cell_string] = result
        if result.ok and result.job.id in self.curves:
            self.add_report(result.job.id, Report(result.steps, result.values))
        if result.ok:
            self._add_result(result)
        is_feasible = result.ok and not result.violation
        is_promoted = any(cell_string in higher_rung.started_jobs for higher_rung in higher_rungs)
        if is_feasible and higher_rungs and not is_promoted:
            rung.promotable_indices[cell_string] = len(rung.cells) - 1
        if result.job.rung > 0:
            # The result may change the model that links the rungs, so the queued cells are ranked again.
            self.runner_up_cells = self.queued_cells + self.runner_up_cells
            self.queued_cells = []
        if not result.job.given and not math.isclose(charged_cost, rung.nominal_cost):
            self.has_variable_costs = True
        self.results.append(result)
        self.events.append(result)

    def _add_result(self, result: Result) -> None:
        """Add the successful `result` to its rung, and also to the last rung if it is final."""
        rung = self.rungs[result.job.rung]
        last_rung = self.rungs[-1]
        reports = self.curves.get(result.job.id, [Report(result.steps, result.values)])
        curve = Curve.from_reports(reports, self.signs, result.is_final)
        scores = np.multiply(self.signs, result.values)
        if result.is_stopped and rung is last_rung:
            predicted_scores = predict_final_scores(rung.curve_table, curve, rung.steps)
            if predicted_scores is None:
                return
            with np.errstate(over="ignore"):
                scores = np.nan_to_num(SCORE_DIVISOR * predicted_scores)
        rung.add_result(result, scores, curve)
        if result.is_final and rung is not last_rung:
            last_rung.add_result(result, scores, curve)

    def estimate_prior_coefficient(self) -> float:
        """Return the fidelity coefficient to expect before any full training has finished.

        If short trainings are the beginning of full ones, the correlation between early steps is compounded over
        the remaining doublings of the step, as in a Markov chain.
        """
        rung = self.rungs[0]
        if not rung.full_steps:
            return PRIOR_FIDELITY_COEFFICIENT
        correlation = estimate_persistence(rung.curve_table, rung.steps) ** math.log2(
            rung.full_steps / rung.steps
        )
        return _compute_fidelity_coefficient(correlation)

    def revise_results(self, revised_results: Mapping[int, Result | None]) -> History:
        """Return a copy in which each job id in `revised_results` has that result, or is running if it is None."""
        history = History(self._steps, self.signs, self._continuation, self._has_one_schedule)
        history.curves = self.curves
        history.highest_step = self.highest_step
        history.stopped_job_ids = self.stopped_job_ids
        for event in self.events:
            if isinstance(event, Job):
                history.start_job(event, self.last_batch if event.id == self.last_batch_job_id else None)
            elif result := revised_results.get(event.job.id, event):
                history.finish_job(result)
        history.requested_cells = self.requested_cells
        history.reserved_cell_strings = self.reserved_cell_strings
        return history

    @property
    def fidelity_coefficient(self) -> float:
        """The coefficient that implies `rung_correlation`."""
        return _compute_fidelity_coefficient(self.rung_correlation)

    @property
    def running_count(self) -> int:
        """The number of jobs without a result."""
        return len(self.jobs) - len(self.results)

    @property
    def trial_count(self) -> int:
        """The number of jobs, excluding external results."""
        return len(self.jobs) - sum(rung.external_job_count for rung in self.rungs)

    def get_checkpoint_step(self, cell: Any) -> int:
        """Return the step from which the training of `cell` can continue, or 0 if it has no checkpoint."""
        result = self.last_results.get(str(cell))
        return result.checkpoint_step if result and result.ok else 0

    def get_source_rung(self, rung_index: int) -> Rung:
        """Return the highest rung below `rung_index` that has promotable cells, or else the first rung."""
        for lower_rung in reversed(self.rungs[:rung_index]):
            if lower_rung.promotable_indices:
                return lower_rung
        return self.rungs[0]

    def compute_budget_state(self, budget: float | None) -> BudgetState:
        """Return how much of `budget` is committed and how much remains. None means an unlimited budget."""
        job_costs = self.estimate_costs()
        committed_costs = [
            rung.total_cost + len(rung.running_jobs) * job_cost
            for rung, job_cost in zip(self.rungs, job_costs, strict=True)
        ]
        return BudgetState(job_costs, committed_costs, (budget or math.inf) - sum(committed_costs))

    def estimate_costs(self) -> list[float]:
        """Return the expected cost of the next job at each rung.

        The estimate is the mean of the rung's recent costs. A rung without results takes the ratio of measured to
        nominal cost from the rung below, but never less than 1: a full training may use a larger network than a
        short one.
        """
        expected_costs = []
        cost_ratio = 1.0
        for rung in self.rungs:
            if recent_costs := rung.costs[-COST_WINDOW_SIZE:]:
                cost_ratio = max(sum(recent_costs) / len(recent_costs) / rung.nominal_cost, MIN_COST_RATIO)
            else:
                cost_ratio = max(cost_ratio, 1)
            expected_costs.append(cost_ratio * rung.nominal_cost)
        return expected_costs

    def _start_batch(self, batch: Batch, job_id: int) -> None:
        self.last_batch = batch
        self.last_batch_job_id = job_id
        self.queued_cells = batch.cells
        self.runner_up_cells = batch.runner_up_cells
        self.rung_correlation = batch.rung_correlation
        # A batch from any level ends the progressive growth, so it closes every level.
        self.current_level = batch.level or sys.maxsize

    def _charge_cost(self, result: Result) -> float:
        """Return the cost that `result` takes from the budget.

        An occasional job may be free, as after a cache hit. While every recent cost is zero, costs are evidently
        not measured and would never exhaust a budget, so the nominal cost is charged.
        """
        if result.job.given:
            return 0.0
        nominal_cost = self.rungs[result.job.rung].nominal_cost
        if result.cost < MIN_COST_RATIO * nominal_cost:
            self._consecutive_zero_costs += 1
        else:
            self._consecutive_zero_costs = 0
        return nominal_cost if self._consecutive_zero_costs >= COST_WINDOW_SIZE else result.cost
