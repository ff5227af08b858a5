"""The jobs, results and curves of one fidelity."""

from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from divnas_tune.core.acquisition.pareto import find_pareto_front, scalarize_objectives
from divnas_tune.core.curves.projection import project_scores
from divnas_tune.core.curves.table import Curve, CurveTable
from divnas_tune.core.jobs import Job, Result
from divnas_tune.core.surrogates.outcome_transforms import compute_normal_scores

INFEASIBLE_SCORE = -20.0
"""This is far enough below every normal score that an infeasible result ranks behind all feasible ones."""


@dataclass(eq=False)
class Rung:
    """The jobs and results of one fidelity.

    `successful_results`, `cells`, `violations`, the curves of `curve_table` and the rows of `observed_scores` are
    parallel sequences.
    """

    steps: int
    nominal_cost: float
    """The default cost of a job: the steps that it trains, divided by the steps of the last rung."""
    observed_scores: np.ndarray
    """The signed objective values, with shape (len(cells), objective_count). Higher is better in either mode.

    A full training that was stopped has its predicted final values.
    """
    curve_table: CurveTable
    full_steps: int | None
    """The steps of the full training that the rung's jobs are the beginning of, or None if they have their own
    schedule. With it, the models learn from `project_scores`."""
    started_jobs: dict[str, Job] = field(default_factory=dict)
    """Every job, by cell string."""
    running_jobs: dict[int, Job] = field(default_factory=dict)
    """The jobs without a result, by job id."""
    successful_results: list[Result] = field(default_factory=list)
    cells: list[Any] = field(default_factory=list)
    cell_indices: dict[str, int] = field(default_factory=dict)
    """The index in `cells`, by cell string."""
    violations: list[float] = field(default_factory=list)
    costs: list[float] = field(default_factory=list)
    """The cost of each finished job, excluding external results. A lost race counts as if it had finished."""
    durations: list[float] = field(default_factory=list)
    """The `seconds` of the successful results that reported them."""
    total_cost: float = 0.0
    """The cost charged to the budget."""
    external_job_count: int = 0
    """The number of jobs with `given=True`."""
    promotable_indices: dict[str, int] = field(default_factory=dict)
    """The index in `cells`, by cell string, of each feasible cell that no higher rung has started."""

    _cached_scores: np.ndarray | None = None

    @property
    def objective_scores(self) -> np.ndarray:
        """The scores that the models learn from, with shape (len(cells), objective_count)."""
        if self._cached_scores is None:
            self._cached_scores = self._compute_objective_scores(len(self.cells))
        return self._cached_scores

    def get_past_scores(self, result_count: int) -> np.ndarray:
        """Return `objective_scores` as they were when the rung had `result_count` results."""
        if result_count == len(self.cells):
            return self.objective_scores
        return self._compute_objective_scores(result_count)

    def has_uneven_steps(self, result_count: int) -> bool:
        """Return whether a scheduler has stopped the first `result_count` results at different steps."""
        return (
            len({result.steps for result in self.successful_results[:result_count] if not result.is_final})
            > 1
        )

    def _compute_objective_scores(self, result_count: int) -> np.ndarray:
        if self.full_steps and result_count:
            return project_scores(self.curve_table, result_count, self.full_steps)
        return self.observed_scores[:result_count]

    @property
    def scores(self) -> np.ndarray:
        """The scalar score of each of `cells`, with shape (len(cells),). Higher is better."""
        return self.compute_scores(len(self.cells))

    def compute_scores(self, result_count: int) -> np.ndarray:
        """Return the scores of the first `result_count` results. Infeasible ones rank last, by violation."""
        scores = scalarize_objectives(self.get_past_scores(result_count))
        violations = np.array(self.violations[:result_count])
        if not violations.any():
            return scores
        infeasible_scores = INFEASIBLE_SCORE - compute_normal_scores(violations)
        return np.where(violations > 0, infeasible_scores, compute_normal_scores(scores))

    def find_front(self, failed_cell_strings: Collection[str]) -> list[Result]:
        """Return the Pareto front of the feasible results, best first by the first objective.

        A stopped short training, or a cell in `failed_cell_strings`, is on it only if there is no other result.
        """
        results = self.successful_results
        is_eligible = np.array(self.violations) == 0
        is_complete = np.array([not result.is_stopped for result in results], bool)
        if not self.full_steps:
            is_eligible &= is_complete
        has_not_failed = np.array([str(cell) not in failed_cell_strings for cell in self.cells], bool)
        for is_preferred in (has_not_failed, is_complete):
            if (is_eligible & is_preferred).any():
                is_eligible &= is_preferred
        indices = np.flatnonzero(is_eligible)
        return [results[index] for index in indices[find_pareto_front(self.observed_scores[indices])]]

    def finish_job(self, result: Result, charged_cost: float) -> None:
        """Record that the job of `result` has ended, and charge `charged_cost` for it."""
        del self.running_jobs[result.job.id]
        if not result.job.given:
            is_raced = result.is_stopped and not self.full_steps
            trained_steps = max(result.steps - result.job.resume_step, 1) if is_raced else 1
            assigned_steps = result.job.steps - result.job.resume_step if is_raced else 1
            self.costs.append(charged_cost * assigned_steps / trained_steps)
            self.total_cost += charged_cost
        if result.ok and result.seconds is not None:
            self.durations.append(result.seconds)

    def add_result(self, result: Result, scores: np.ndarray, curve: Curve) -> None:
        """Record the successful `result`, with the `scores` of its objectives and its `curve`."""
        self.curve_table.curves.append(curve)
        self._cached_scores = None
        self.cell_indices[str(result.cell)] = len(self.cells)
        self.cells.append(result.cell)
        self.successful_results.append(result)
        self.violations.append(result.violation)
        self.observed_scores = np.vstack([self.observed_scores, scores])
