"""Tells a search the reports and the outcome of each job, with the steps that it trained and their cost."""

import warnings
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from divnas_tune.core.jobs import Job, Result
from divnas_tune.core.search import Search
from divnas_tune.integration.ray.error_classification import CONFIG_FAILURE, is_out_of_memory_error
from divnas_tune.integration.ray.objectives import Objectives
from divnas_tune.integration.ray.result_parsing import MIN_COMPLETED_STEPS, TrialOutcome, has_report_per_step
from divnas_tune.integration.ray.steps import STEPS_RUN_KEY, StepCounter


class _Progress(NamedTuple):
    """The arguments of `Search.tell` that depend on how far a job trained."""

    step: float | None
    cost: float
    error: str | None
    is_final: bool = False


class OutcomeRecorder:
    """Converts what trials report to the calls that `search` expects.

    `objectives` selects the values, and `step_counter` the step. `has_rungs` says whether the configs hold "steps".
    `estimate_cost` returns the cost of a whole job in full trainings, or None if its steps determine it.
    """

    def __init__(
        self,
        search: Search,
        objectives: Objectives,
        step_counter: StepCounter,
        has_rungs: bool,
        estimate_cost: Callable[[Job], float | None],
    ) -> None:
        self._search = search
        self._objectives = objectives
        self._step_counter = step_counter
        self._has_rungs = has_rungs
        self._estimate_cost = estimate_cost
        self._is_reporting_per_step = has_rungs and any(map(_has_report_per_step, search.results))
        self._has_warned_about_single_report = False
        self._highest_step = max((result.steps for result in search.results), default=0)
        self._start_steps: dict[int, float] = {}
        """The step at which a running job really began, by job id, if that is not its `resume_step`."""

    def record_start_step(self, job: Job, step: float) -> None:
        """Record that `job` continues a training in memory from `step`, whatever its `resume_step`."""
        self._start_steps[job.id] = step

    def forward_report(self, job: Job, last_values: Mapping[str, Any], outcome: TrialOutcome) -> bool:
        """Report the intermediate `outcome`, parsed from `last_values`, and return whether `job` should go on."""
        step = outcome.step
        if step is None:
            return True
        if self._has_rungs:
            has_step_count = self._step_counter.time_attr or STEPS_RUN_KEY in last_values
            if not (has_step_count or self._is_reporting_per_step):
                return True
            step = min(step, job.steps)
        step = min(step, self._search.options.max_steps or step)
        self._highest_step = max(self._highest_step, step)
        if step < self._get_start_step(job):  # Its checkpoint is older than the search assumed.
            self._start_steps[job.id] = max(step - 1, 0)
        if outcome.error or step <= job.resume_step:
            return True
        return self._search.report(job, step, self._objectives.select_values(outcome.values))

    def tell_outcome(self, job: Job, outcome: TrialOutcome, was_stopped: bool = False) -> None:
        """Tell the search the `outcome` of `job`. `was_stopped` says that it ended because the search asked."""
        if self._search.options.max_steps:
            progress = self._measure_resumable_job(job, outcome)
        elif self._has_rungs:
            progress = self._measure_rung_job(job, outcome, was_stopped)
        else:
            progress = self._measure_single_rung_job(job, outcome)
        if outcome.training_statistics:
            self._search.add_note(job, trained=dict(outcome.training_statistics))
        if is_out_of_memory_error(progress.error):
            warnings.warn(
                f"{job.cell} ran out of memory at {job.steps} steps and counts as failed, so the search avoids "
                "similar cells; give each trial more memory or a smaller batch",
                stacklevel=1,
            )
        failure_kind = outcome.failure_kind.value if outcome.failure_kind else CONFIG_FAILURE
        self._search.tell(
            job,
            self._objectives.select_values(outcome.values),
            **progress._asdict(),
            checkpoint_step=min(outcome.checkpoint_step, int(progress.step or job.steps)),
            seconds=outcome.seconds,
            reports=outcome.report_count,
            checkpoint=outcome.checkpoint.path if outcome.checkpoint else None,
            failure_kind=failure_kind if progress.error else None,
        )
        self._start_steps.pop(job.id, None)

    def recheck_earlier_results(self) -> None:
        """Fail the trials that exited too early, if the last result shows that one report means one step.

        Until a trial has reported each of its steps, fewer reports may represent a whole training.
        """
        if (
            not self._has_rungs
            or self._is_reporting_per_step
            or not _has_report_per_step(self._search.results[-1])
        ):
            return
        self._is_reporting_per_step = True
        for result in self._search.results:
            job = result.job
            completed_steps = result.reports or job.steps
            has_step_count = STEPS_RUN_KEY in self._search.notes.get(job.id, {})
            if result.ok and completed_steps < job.steps and not has_step_count:
                self._search.add_note(job, **{STEPS_RUN_KEY: completed_steps})
                if error := self._find_early_exit_error(job, completed_steps):
                    self._search.mark_failed(job, error, CONFIG_FAILURE)

    def get_completed_steps(self, result: Result) -> float:
        """Return the steps that the trial of `result` completed, which may be fewer than those of its rung."""
        return self._search.notes.get(result.job.id, {}).get(STEPS_RUN_KEY, result.steps)

    def _get_start_step(self, job: Job) -> float:
        return self._start_steps.get(job.id, job.resume_step)

    def _get_last_step(self, job: Job, outcome: TrialOutcome) -> float | None:
        """Return the step of `outcome`, or for one without any, such as an exception, that of the last report."""
        curve = self._search.get_curve(job)
        return outcome.step or (curve[-1].step if curve else None)

    def _measure_resumable_job(self, job: Job, outcome: TrialOutcome) -> _Progress:
        max_steps = self._search.options.steps[-1]
        step = self._get_last_step(job, outcome) or job.steps
        training_cost = step / max_steps if outcome.cost is None else outcome.cost
        cost = training_cost * max(step - self._get_start_step(job), 0) / step
        is_final = outcome.has_ended and not outcome.error and min(step, job.steps) < max_steps
        return _Progress(min(step, max_steps), cost, outcome.error, is_final)

    def _measure_single_rung_job(self, job: Job, outcome: TrialOutcome) -> _Progress:
        step = self._get_last_step(job, outcome)
        cost = outcome.cost
        if step is not None:
            self._highest_step = max(self._highest_step, step)
        if cost is None:
            fraction = step / (self._step_counter.max_t or self._highest_step) if step else 1
            cost = (self._estimate_cost(job) or 1) * fraction
        return _Progress(step, cost, outcome.error, is_final=outcome.has_ended and not outcome.error)

    def _measure_rung_job(self, job: Job, outcome: TrialOutcome, was_stopped: bool) -> _Progress:
        error = outcome.error
        completed_steps = outcome.step if self._step_counter.time_attr else outcome.steps_run
        counted_steps = completed_steps
        if completed_steps is None and self._is_reporting_per_step:
            completed_steps = counted_steps = outcome.report_count
        elif completed_steps is not None:
            counted_steps = min(completed_steps, outcome.report_count or completed_steps)
        elif outcome.report_count == 1 and not error:
            self._warn_about_single_report(job)
        if completed_steps is not None and counted_steps is not None and counted_steps < job.steps:
            self._search.add_note(job, **{STEPS_RUN_KEY: completed_steps})
            if not was_stopped:
                error = error or self._find_early_exit_error(job, completed_steps)
        step = min(completed_steps or job.steps, job.steps)
        cost = outcome.cost
        if cost is None:
            job_cost = self._estimate_cost(job) or job.steps / self._search.options.steps[-1]
            cost = job_cost * (max(step - self._get_start_step(job), 0) / job.steps)
        # A trial that stops early by itself has a result of its rung, and can be promoted.
        return _Progress(step if was_stopped else job.steps, cost, error)

    def _warn_about_single_report(self, job: Job) -> None:
        """Warn once if `job` may have exited after one step, which a first rung of one step cannot reveal."""
        if self._search.options.steps[0] == 1 < job.steps and not self._has_warned_about_single_report:
            self._has_warned_about_single_report = True
            warnings.warn(
                f"a trial of {job.steps} steps reported once, and counts as complete; "
                f"report {STEPS_RUN_KEY!r} so that an early exit can be told from a single final report",
                stacklevel=1,
            )

    def _find_early_exit_error(self, job: Job, completed_steps: float) -> str | None:
        """Return the error of a trial that ended too early to count, or None for ordinary early stopping.

        One step is too few, and so is a number that does not exceed what a lower rung allowed the same cell.
        """
        required_steps: float = MIN_COMPLETED_STEPS
        for result in self._search.results:
            if result.job.rung < job.rung and result.cell == job.cell:
                lower_rung_steps = self.get_completed_steps(result)
                if (
                    lower_rung_steps >= result.job.steps
                ):  # It did not stop early there, so it has to go further.
                    lower_rung_steps += 1
                required_steps = max(required_steps, lower_rung_steps)
        if completed_steps >= min(job.steps, required_steps):
            return None
        return (
            f"it ended after {completed_steps} of its {job.steps} steps; "
            f"if it ran more, report them as {STEPS_RUN_KEY!r}"
        )


def _has_report_per_step(result: Result) -> bool:
    return has_report_per_step(result.reports, result.job.steps)
