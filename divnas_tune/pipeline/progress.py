"""Tracks the progress of a search, for `trials.csv` and for the reporter."""

import math
from pathlib import Path
from typing import Any

from ray.tune import Callback
from ray.tune.experiment import Trial

from divnas_tune.core.jobs import Result
from divnas_tune.core.search import Search
from divnas_tune.integration.ray.searcher import DiverseMBestSearcher
from divnas_tune.pipeline.reporting import Reporter, SearchStatus, TrialStep, TrialSummary
from divnas_tune.pipeline.trial_table import TrialTable
from divnas_tune.report.rows import get_training_metrics
from divnas_tune.training.trial_spec import TrialSpec
from divnas_tune.utils.files import TRIALS_NAME
from search_spaces.config import get_cell

FULL_STEP_DURATION_RATIO = 1.7
"""The assumed duration of a step relative to one of the previous rung's smaller network, until one is measured."""
STEP_WINDOW_SIZE = 20
"""How many of a rung's latest steps estimate the duration of its next ones."""


class ProgressCallback(Callback):
    """Appends the results of `searcher` to `trials.csv` in `output_directory`, and sends them to `reporter`."""

    def __init__(
        self,
        searcher: DiverseMBestSearcher,
        trial_spec: TrialSpec,
        output_directory: Path,
        worker_count: int,
        reporter: Reporter,
    ) -> None:
        self._searcher = searcher
        self._trial_spec = trial_spec
        self._worker_count = worker_count
        self._reporter = reporter
        self._table = TrialTable(output_directory / TRIALS_NAME, trial_spec)
        self._step_durations: dict[int, list[float]] = {}  # By the steps of the rung.
        self._running_trials: dict[str, TrialStep] = {}

    def on_trial_result(
        self, iteration: int, trials: list[Trial], trial: Trial, result: dict, **info: Any
    ) -> None:
        """Record the step of `trial` that `result` reports, and notify the reporter."""
        total_steps = trial.config["steps"]
        self._step_durations.setdefault(total_steps, []).append(result["time_this_iter_s"])
        step = TrialStep(
            cell_string=str(trial.config["cell"]),
            is_full=trial.config["full"],
            step=result.get("step", total_steps),
            step_count=total_steps,
            metric_value=result[self._trial_spec.metric],
        )
        self._running_trials[trial.trial_id] = step
        search = self._searcher.search
        if search is not None:
            self._reporter.on_trial_step(step, lambda: self._get_status(search))

    def on_trial_complete(self, iteration: int, trials: list[Trial], trial: Trial, **info: Any) -> None:
        """Record that `trial` has finished or failed."""
        self._running_trials.pop(trial.trial_id, None)
        self.flush_results()

    on_trial_error = on_trial_complete

    def flush_results(self) -> None:
        """Write and report every result that the search has received since the last call."""
        search = self._searcher.search
        if search is None:
            return
        for result in self._table.append_new_results(search):
            self._reporter.on_trial_end(
                self._summarize_trial(search, result), lambda: self._get_status(search)
            )

    def _summarize_trial(self, search: Search, result: Result) -> TrialSummary:
        training_metrics = get_training_metrics(search, result.job)
        return TrialSummary(
            cell_string=str(get_cell(result.cell)),
            level=result.job.level,
            level_count=search.space.levels,
            is_full=result.job.steps == search.options.steps[-1],
            metric_value=training_metrics.get(self._trial_spec.metric, result.value) if result.ok else None,
            error=result.error,
            training_metrics=training_metrics,
            is_stopped=result.is_stopped,
        )

    def _get_status(self, search: Search) -> SearchStatus:
        remaining_seconds = max(0, self._trial_spec.countdown.get_remaining_seconds())
        if remaining_seconds == math.inf:
            remaining_seconds = self._estimate_remaining_seconds(search)
        best_result = search.best
        return SearchStatus(
            finished_count=len(search.results),
            planned_count=sum(search.planned.values()),
            best_trial=None if best_result is None else self._summarize_trial(search, best_result),
            remaining_seconds=remaining_seconds,
        )

    def _estimate_remaining_seconds(self, search: Search) -> float:
        """Return a lower bound on the makespan: the remaining time per worker, or that of the longest trial."""
        total_seconds = 0.0
        longest_seconds = 0.0
        seconds_per_step = 0.0
        for steps, planned_count in search.planned.items():
            if recent_durations := self._step_durations.get(steps, [])[-STEP_WINDOW_SIZE:]:
                seconds_per_step = sum(recent_durations) / len(recent_durations)
            else:
                seconds_per_step *= FULL_STEP_DURATION_RATIO
            unfinished_count = planned_count - sum(result.job.steps == steps for result in search.results)
            completed_steps = [
                progress.step for progress in self._running_trials.values() if progress.step_count == steps
            ]
            total_seconds += max(0, unfinished_count * steps - sum(completed_steps)) * seconds_per_step
            if unfinished_count > 0:
                min_completed_steps = min(completed_steps) if len(completed_steps) >= unfinished_count else 0
                longest_seconds = max(longest_seconds, (steps - min_completed_steps) * seconds_per_step)
        return max(total_seconds / self._worker_count, longest_seconds)
