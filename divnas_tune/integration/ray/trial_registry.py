"""Maps Tune's trials to the jobs of a search, and records each trial's outcome in that search."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from divnas_tune.core.jobs import Job, Result
from divnas_tune.core.search import Search
from divnas_tune.integration.ray.checksums import compute_checksum
from divnas_tune.integration.ray.columns import build_choice_columns, get_choice_prefix
from divnas_tune.integration.ray.draws import DrawStore
from divnas_tune.integration.ray.error_classification import Failure
from divnas_tune.integration.ray.journal import Journal
from divnas_tune.integration.ray.objectives import Objectives
from divnas_tune.integration.ray.outcome_recorder import OutcomeRecorder
from divnas_tune.integration.ray.problem import Problem
from divnas_tune.integration.ray.result_parsing import (
    CheckpointRecord,
    TrialOutcome,
    average_outcomes,
    drop_null_values,
    parse_outcome,
)
from divnas_tune.integration.ray.retry_policy import RetryPolicy, build_outage_error
from divnas_tune.integration.ray.steps import ITERATION_KEY, StepCounter, read_time
from search_spaces.config import get_cell
from search_spaces.template import ConfigTemplate


@dataclass(frozen=True)
class TrialResult:
    """The result of a finished trial."""

    cell: Any
    """The cell, of the space's cell type. None in a search of ordinary hyperparameters."""
    value: float
    """The value of the first objective."""
    values: tuple[float, ...]
    """The values of all objectives."""
    steps: float | None
    """The number of steps that the trial completed. None in a search without rungs."""
    config: dict[str, Any]
    trial_id: str | None
    checkpoint: str | None
    """The path of the trial's last checkpoint."""
    error: str | None


class TrialRegistry:
    """Assigns the jobs of `search` to trials, retries them, and tells `search` their results.

    `template` converts between configs and points, and `objectives` selects the values from a trial's reports.
    With `has_rungs`, each config gets the keys "steps" and "full". `problem` is recorded in the search's notes.
    `step_counter` reads the step of a report.

    In a search with `max_steps`, one trial runs all the jobs of a cell, and pauses between them.
    """

    def __init__(
        self,
        search: Search,
        template: ConfigTemplate,
        objectives: Objectives,
        has_rungs: bool,
        problem: Problem,
        step_counter: StepCounter | None = None,
    ) -> None:
        self.search = search
        self.template = template
        self.objectives = objectives
        self.has_rungs = has_rungs
        self.step_counter = step_counter or StepCounter()
        self.should_forward_reports = True
        """False if a job has several trials, whose reports do not form one curve."""
        self.estimate_cost: Callable[[dict[str, Any]], float | None] = lambda config: None
        """Returns the cost of a config in full trainings, or None if the config does not determine it."""
        notes = search.notes
        self.active_jobs = {
            notes[job.id]["trial"]: job for job in search.running if "trial" in notes.get(job.id, {})
        }
        """The assigned jobs, by trial id."""
        self.last_results: defaultdict[str, dict[str, Any]] = defaultdict(dict)
        """The last value of each key that a running trial has reported since it started, by trial id."""
        self.promoted_trial_ids: set[str] = set()
        """The paused trials that have been assigned a job, and have yet to become pending."""
        self.stopped_trial_ids: set[str] = set()
        """The trials of a fixed rung that are stopping because the search asked for it."""
        self.result_count = len(search.results)
        self._paused_trial_ids: dict[str, str] = {}
        """The paused trials that have no job, by cell string."""
        self._last_results_by_cell = {str(result.cell): result for result in search.results}
        if any(job_notes.get("is_zero_based") for job_notes in notes.values()):
            self.step_counter.offset = 1
        unassigned_jobs = [job for job in search.running if "trial" not in notes.get(job.id, {})]
        self._retry_policy = RetryPolicy(unassigned_jobs)
        self._control_trial_id: str | None = None
        self._draws = DrawStore(template, search)
        self._problem = problem
        self._recorder = OutcomeRecorder(
            search,
            objectives,
            self.step_counter,
            has_rungs,
            lambda job: self.estimate_cost(self._build_config(job)),
        )
        self._journal: Journal | None = None
        self._has_unsaved_changes = False

    @property
    def unfinished_count(self) -> int:
        """The number of jobs that are assigned to a trial or wait for a retry."""
        return len(self.active_jobs) + self._retry_policy.waiting_count

    def attach_journal(self, journal: Journal) -> None:
        """Write the search to `journal`, now and after every later change."""
        journal.start_recording(self.search)
        self._journal = journal

    def flush_journal(self) -> None:
        """Bring the journal up to date, if the search has changed."""
        if self._journal and self._has_unsaved_changes:
            self._journal.upload_if_remote(self.search)
        self._has_unsaved_changes = False

    def request_config(self, config: Any, rng: np.random.Generator, *, promote: bool = False) -> None:
        """Ask the search to try `config`, or that cell. Missing values are drawn with `rng`; see `Search.request`."""
        if not isinstance(config, Mapping):
            config = {self.template.cell_name or "cell": config}
        choice_prefix = get_choice_prefix(self.template)  # A trial's config repeats its cell's choices.
        config = {key: value for key, value in config.items() if not str(key).startswith(choice_prefix)}
        point = self.template.extract_point(config, rng)
        requested_draws = self.template.extract_draws(config, strict=False)
        self.search.request(point, promote=promote)
        stored_draws = self._draws.get_values(point)
        for name, value in requested_draws.items():
            if compute_checksum(stored_draws.get(name, value)) != compute_checksum(value):
                raise ValueError(
                    f"two points differ only in {name!r}, which is not searched; make it a domain"
                )
        stored_draws.update(requested_draws)

    def add_external_result(
        self, config: Mapping[str, Any], value: Any, last_values: Mapping[str, Any] | None = None
    ) -> None:
        """Add the result `value` of `config`, which was evaluated outside this search.

        With `max_steps`, it counts as a full training, unless its trial's `last_values` show a lower step.
        """
        point = self.template.extract_point(config)
        options = self.search.options
        steps = config.get("steps") if self.has_rungs else None
        if options.max_steps:
            last_values = last_values or {}
            time = read_time(last_values, self.step_counter.time_attr)
            is_zero_based = time is not None and time + 1 == last_values.get(ITERATION_KEY)
            reached_step = options.max_steps if time is None else time + is_zero_based
            steps = max((step for step in options.steps if step <= reached_step), default=options.steps[0])
        if self.search.add_result(point, value, steps=steps):
            self.result_count += 1
            stored_draws = self._draws.get_values(point)
            stored_draws.update(self.template.extract_draws(config, strict=True) | stored_draws)
            self._annotate_job(self.search.jobs[-1])

    def assign_job(self, trial_id: str) -> dict[str, Any] | None:
        """Assign the next job to `trial_id` and return its config.

        Return None if no job can start, or if the job went to the paused trial of its cell.
        """
        job = self._take_next_job()
        if job is None and not self.active_jobs:
            if control_job := self._retry_policy.resolve_suspensions(self.search.results):
                self._control_trial_id = trial_id
                self.active_jobs[trial_id] = control_job
                return self.build_suggestion(control_job)
            job = self._take_next_job()
        if job is None or self._resume_paused_trial(job):
            return None
        suggestion = self.build_suggestion(job)
        self._activate_job(job, trial_id)
        return suggestion

    def build_suggestion(self, job: Job) -> dict[str, Any]:
        """Return the entries of the config of `job` that Tune does not have as constants."""
        config = self._draws.build_config(job.cell)
        return {**self.template.extract_suggestion(config), **self._build_added_config(job)}

    def is_control_trial(self, trial_id: str) -> bool:
        """Return whether `trial_id` repeats a finished job to test for an outage."""
        return trial_id == self._control_trial_id

    def has_objective(self, report: Mapping[str, Any]) -> bool:
        """Return whether `report` has a value for any objective that trials report."""
        return any(report.get(name) is not None for name in self.objectives.reported_names)

    def parse_outcome(self, last_values: Mapping[str, Any]) -> TrialOutcome:
        """Return the outcome, with its step, of a trial whose reports have left `last_values`."""
        outcome = parse_outcome(last_values, self.objectives.reported_names)
        return replace(outcome, step=self.step_counter.read_step(last_values))

    def record_report(self, trial_id: str, report: Mapping[str, Any]) -> bool:
        """Pass the flattened `report` of `trial_id` to the search, and return whether the trial should go on."""
        last_values = self.last_results[trial_id]
        last_values.update(drop_null_values(report))
        job = self.active_jobs.get(trial_id)
        if job is None or self.is_control_trial(trial_id):
            return True
        if self.step_counter.detect_offset(last_values) and self.step_counter.offset:
            self.search.add_note(job, is_zero_based=True)
        if not (self.should_forward_reports and self.has_objective(report)):
            return True
        return self._recorder.forward_report(job, last_values, self.parse_outcome(last_values))

    def pause_job(self, trial_id: str, outcome: TrialOutcome) -> None:
        """Tell the search the `outcome` of the job of `trial_id`, whose training can be continued."""
        job = self.active_jobs[trial_id]
        self._finish_job(trial_id, outcome)
        self._paused_trial_ids[str(job.cell)] = trial_id

    def start_next_job(self, trial_id: str) -> bool:
        """Ask for a job after `pause_job`, and return whether it continues the training of `trial_id`.

        Any other job goes to the paused trial of its cell, or waits for a new trial.
        """
        job = self._ask_job()
        if job is None:
            return False
        if not self._resume_paused_trial(job):
            self._retry_policy.queued_jobs.append(job)
        if trial_id not in self.promoted_trial_ids:
            return False
        self.promoted_trial_ids.remove(trial_id)
        self._recorder.record_start_step(job, self._last_results_by_cell[str(job.cell)].steps)
        return True

    def restore_paused_trial(self, trial_id: str, result: Result) -> bool:
        """Return whether `trial_id` had paused after `result`. If so, it gets the next job of its cell."""
        max_steps = self.search.options.max_steps
        if not max_steps or result.is_final or result.steps >= max_steps:
            return False
        if self._last_results_by_cell[str(result.cell)] is not result:
            return False
        self._paused_trial_ids[str(result.cell)] = trial_id
        return True

    def take_paused_trial_ids(self) -> list[str]:
        """Return the paused trials that have no job, and never assign them another."""
        trial_ids = list(self._paused_trial_ids.values())
        self._paused_trial_ids.clear()
        return trial_ids

    def record_checkpoint(self, job: Job, record: CheckpointRecord) -> None:
        """Store the checkpoint `record` from which the training of `job` can continue."""
        self.search.add_note(job, checkpoint=record.path, checkpoint_metrics=record.metrics)
        self._has_unsaved_changes = True

    def get_checkpoint(self, job: Job) -> CheckpointRecord | None:
        """Return the checkpoint that `record_checkpoint` stored for `job`, if any."""
        notes = self.search.notes.get(job.id, {})
        return (
            CheckpointRecord(notes["checkpoint"], notes["checkpoint_metrics"])
            if "checkpoint" in notes
            else None
        )

    def find_resume_checkpoint(self, trial_id: str) -> CheckpointRecord | None:
        """Return the checkpoint of an earlier job from which the job of `trial_id` should continue, if any."""
        job = self.active_jobs.get(trial_id)
        if job is None or not job.resume_step or self.is_control_trial(trial_id):
            return None
        cell_string = str(job.cell)
        earlier_jobs = (
            other for other in reversed(self.search.jobs[: job.id]) if str(other.cell) == cell_string
        )
        return next(filter(None, map(self.get_checkpoint, earlier_jobs)), None)

    def release_job(self, trial_id: str) -> None:
        """Queue the job of `trial_id` for another trial."""
        job = self.active_jobs.pop(trial_id)
        self.promoted_trial_ids.discard(trial_id)
        if trial_id != self._control_trial_id:
            self._retry_policy.queued_jobs.append(job)

    def complete_trial(self, trial_id: str, outcomes: Sequence[TrialOutcome]) -> None:
        """Tell the search the result of `trial_id`, or retry its job. `outcomes` has one entry for each repeat.

        If this method raises an error, it can be called again.
        """
        job = self.active_jobs[trial_id]
        self.promoted_trial_ids.discard(trial_id)
        failures = [
            Failure(str(outcome.error), outcome.failure_kind) for outcome in outcomes if outcome.failure_kind
        ]
        if trial_id == self._control_trial_id:
            if failures:
                raise build_outage_error(failures[0].message)
            self._retry_policy.handle_success(self.active_jobs.pop(trial_id))
            return
        for failure in failures:
            if self._retry_policy.handle_failure(job, failure, self.active_jobs.values()):
                del self.active_jobs[trial_id]
                return
        self._finish_job(trial_id, average_outcomes(outcomes))

    def get_trial_id(self, job: Job) -> str | None:
        """Return the id of the trial that ran `job` last, or None if it has had no trial."""
        return self.search.notes.get(job.id, {}).get("trial")

    def get_results_by_trial_id(self) -> dict[str, Result]:
        """Return the last result of each trial."""
        return {
            trial_id: result for result in self.search.results if (trial_id := self.get_trial_id(result.job))
        }

    def list_trial_results(self) -> list[TrialResult]:
        """Return the last result of each trial, and the external results, in order of completion."""
        results = self.search.results
        last_results = self.get_results_by_trial_id()
        return [
            self.build_trial_result(result)
            for result in results
            if last_results.get(self.get_trial_id(result.job) or "", result) is result
        ]

    def build_trial_result(self, result: Result) -> TrialResult:
        """Return the search's `result` with the config and the id of its trial."""
        has_steps = self.has_rungs or self.search.options.max_steps
        checkpoint = self.get_checkpoint(result.job)
        return TrialResult(
            cell=get_cell(result.cell),
            value=result.value,
            values=result.values,
            steps=self._recorder.get_completed_steps(result) if has_steps else None,
            config=self._build_config(result.job),
            trial_id=self.get_trial_id(result.job),
            checkpoint=checkpoint.path if checkpoint else result.checkpoint,
            error=result.error,
        )

    def build_final_metrics(self, result: Result) -> dict[str, Any]:
        """Return the entries of the last report of the successful `result` that the journal holds."""
        metrics: dict[str, Any] = dict(zip(self.objectives.names, result.values, strict=True))
        if result.reports:
            metrics[ITERATION_KEY] = result.reports
        if self.search.options.max_steps and self.step_counter.time_attr:
            metrics.setdefault(self.step_counter.time_attr, result.steps - (self.step_counter.offset or 0))
        return metrics

    def _take_next_job(self) -> Job | None:
        if self._retry_policy.queued_jobs:
            return self._retry_policy.queued_jobs.pop(0)
        return self._ask_job()

    def _ask_job(self) -> Job | None:
        """Return a new job of the search that needs training, if there is any."""
        while not self._retry_policy.blocks_new_jobs and (job := self.search.ask()):
            trial_id = self._paused_trial_ids.get(str(job.cell))
            if trial_id is None or (result := self._last_results_by_cell[str(job.cell)]).steps < job.steps:
                return job
            # The trial's reports are further apart than the rungs, and it has already passed this one.
            self._activate_job(job, trial_id)
            self._recorder.record_start_step(job, result.steps)
            outcome = TrialOutcome(
                values=dict(zip(self.objectives.names, result.values, strict=True)),
                report_count=result.reports,
                step=result.steps,
                checkpoint=self.get_checkpoint(result.job),
                checkpoint_step=result.checkpoint_step,
            )
            self._finish_job(trial_id, outcome)
        return None

    def _resume_paused_trial(self, job: Job) -> bool:
        """Assign `job` to the paused trial of its cell, and return whether there is one."""
        trial_id = self._paused_trial_ids.pop(str(job.cell), None)
        if trial_id is None:
            return False
        self._activate_job(job, trial_id)
        self.promoted_trial_ids.add(trial_id)
        return True

    def _activate_job(self, job: Job, trial_id: str) -> None:
        self._annotate_job(job, trial=trial_id)
        self.active_jobs[trial_id] = job
        self.flush_journal()

    def _finish_job(self, trial_id: str, outcome: TrialOutcome) -> None:
        job = self.active_jobs[trial_id]
        if outcome.checkpoint:
            self.record_checkpoint(job, outcome.checkpoint)
        self._recorder.tell_outcome(job, outcome, was_stopped=trial_id in self.stopped_trial_ids)
        del self.active_jobs[trial_id]
        self.stopped_trial_ids.discard(trial_id)
        self.result_count += 1
        self._last_results_by_cell[str(job.cell)] = self.search.results[-1]
        if outcome.error is None:
            self._retry_policy.handle_success(job)
        self._has_unsaved_changes = True
        self._recorder.recheck_earlier_results()
        self.flush_journal()

    def _build_config(self, job: Job) -> dict[str, Any]:
        config = self.template.build_partial_config(job.cell, self._draws.get_values(job.cell))
        return {**config, **self._build_added_config(job)}

    def _build_added_config(self, job: Job) -> dict[str, Any]:
        """Return the config entries of `job` that are not in the user's config."""
        config = build_choice_columns(self.template, job.cell)
        if self.has_rungs:
            config |= {"steps": job.steps, "full": job.steps == self.search.options.steps[-1]}
        return config

    def _annotate_job(self, job: Job, **metadata: Any) -> None:
        """Store `metadata` and the draws of `job` in its notes, with the problem and the metric if none has them."""
        metadata |= self._draws.build_notes(job.cell) | self._problem.build_notes(self.search)
        if not any("metric" in job_notes for job_notes in self.search.notes.values()):
            metadata["metric"] = self.objectives.label
        if metadata:
            self.search.add_note(job, **metadata)
        self._has_unsaved_changes = True
