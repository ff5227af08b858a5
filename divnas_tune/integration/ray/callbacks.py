"""Tune callbacks that keep the trial registry up to date. The searcher hooks miss some trials and swallow errors."""

import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import ray
from ray.tune import Callback
from ray.tune.experiment import Trial
from ray.tune.result import SHOULD_CHECKPOINT
from ray.tune.schedulers import FIFOScheduler
from ray.tune.utils import flatten_dict

from divnas_tune.core.jobs import Job
from divnas_tune.integration.ray.checkpoints import CheckpointTracker
from divnas_tune.integration.ray.columns import ReportColumns, build_choice_columns
from divnas_tune.integration.ray.error_classification import InfrastructureError, read_failure
from divnas_tune.integration.ray.internals import TuneControllerProxy, set_checkpoint_at_end
from divnas_tune.integration.ray.ranking import TrialRanking
from divnas_tune.integration.ray.restoring import add_missing_trials, reconcile_trials
from divnas_tune.integration.ray.result_parsing import STARTUP_SECONDS_KEY, TrialOutcome, get_last_values
from divnas_tune.integration.ray.scheduler import DiversePromotionScheduler
from divnas_tune.integration.ray.timing import JobTimer
from divnas_tune.integration.ray.training.metadata import get_trainable_metadata
from divnas_tune.integration.ray.trial_director import TrialDirector
from divnas_tune.integration.ray.trial_registry import TrialRegistry

NODE_CHECK_INTERVAL_SECONDS = 3


@dataclass
class PostRestoreCallback(Callback):
    """Calls `function` once Tune has restored its trials.

    If an error were raised earlier, during the restore, Tune would start a new experiment instead of failing.
    """

    function: Callable[[], object]

    def setup(self, *spec: Any, **info: Any) -> None:
        """Call `function`."""
        self.function()


class TrialMonitorCallback(Callback):
    """Follows the trials of the Tune run behind `controller`, and records their reports and outcomes in `registry`.

    `plan_time` gives the search its remaining time.
    """

    def __init__(
        self, controller: TuneControllerProxy, registry: TrialRegistry, plan_time: Callable[[], None]
    ) -> None:
        self.controller = controller
        self.worker_count = 1
        """The largest number of trials that have run concurrently."""
        self.timer = JobTimer()
        self._registry = registry
        self._checkpoints = CheckpointTracker(controller, registry)
        self.director = TrialDirector(controller, registry, self._checkpoints, self.timer, plan_time)
        self._ranking = TrialRanking(controller, registry)
        self._open_trials: set[Trial] = set()
        """The trials whose start the callbacks have seen, and whose end they have not."""
        self._completed_trials: set[Trial] = set()
        self._self_ended_trials: set[Trial] = set()
        """The trials that no scheduler has stopped or paused at their last report."""
        self._closing_trials: list[Trial] = []
        self._columns = ReportColumns(registry.search, registry.objectives)
        self._last_node_check_time = time.monotonic()

    def count_busy_jobs(self) -> int:
        """Return the number of jobs that hold a worker or wait for one."""
        trial_groups = map(self.controller.get_trial_group, self._registry.active_jobs)
        return sum(1 for trials in trial_groups if not trials or trials[0].status != Trial.PAUSED)

    def attach_to_experiment(self, should_add_missing_trials: bool) -> None:
        """Register this callback, let the searcher control the run, and reconcile Tune's restored trials.

        With `should_add_missing_trials`, every finished trial in the journal belongs to this experiment.
        """
        self.controller.add_callback(self)
        self.controller.filter_reports(self._process_report)
        self.controller.disable_config_resolution(self._registry.template.searched_paths)
        self.controller.remove_sample_limit()
        self.controller.keep_local_logs()
        if get_trainable_metadata(self.controller.experiment.trainable):
            self.controller.enable_actor_reuse()  # Starting a process takes seconds.
        self._synchronize_registry()
        if should_add_missing_trials:
            add_missing_trials(self.controller, self._registry)
        reconcile_trials(self.controller, self._registry)
        self._ranking.update_trials()

    def record_completion(self, trial_id: str, has_failed: bool) -> None:
        """Write the result of `trial_id`, or its error if `has_failed`, before other callbacks are notified."""
        if trial_id in self._registry.active_jobs and not self.controller.experiment.repeater:
            # Tune would attribute an error here to the trial. `on_step_end` raises it again.
            with suppress(Exception):
                trial = self.controller.get_trial(trial_id)
                self._registry.complete_trial(trial_id, [self._build_outcome(trial, trial_id, has_failed)])

    def on_trial_start(self, iteration: int, trials: list[Trial], trial: Trial, **info: Any) -> None:
        """Prepare `trial`, which has got a worker, and record how many of `trials` run concurrently."""
        self.timer.record_start(trial.trial_id, self.controller.is_reusing_actors)
        running_count = sum(1 for other_trial in trials if other_trial.status == Trial.RUNNING)
        self.worker_count = max(self.worker_count, running_count + 1)
        self._open_trials.add(trial)
        self._registry.last_results.pop(trial.trial_id, None)
        self._registry.promoted_trial_ids.discard(trial.trial_id)
        self.director.reset_trial(trial)
        self._checkpoints.prepare_start(trial)
        has_own_scheduler = isinstance(self.controller.experiment.scheduler, DiversePromotionScheduler)
        if has_own_scheduler and not self.controller.can_save_trial(trial):
            set_checkpoint_at_end(trial, False)
        if job := self._registry.active_jobs.get(trial.trial_id):
            template = self._registry.template
            if template.cell_name and (columns := build_choice_columns(template, job.cell)):
                self.controller.replace_console_column(template.cell_name, columns)

    def on_trial_save(self, iteration: int, trials: list[Trial], trial: Trial, **info: Any) -> None:
        """Record the checkpoint that `trial` has saved."""
        self._checkpoints.record_save(trial)

    def on_trial_complete(self, iteration: int, trials: list[Trial], trial: Trial, **info: Any) -> None:
        """Record that `trial` has ended."""
        if trial.status != Trial.PAUSED and trial not in self._closing_trials:
            self.timer.record_release(trial.trial_id)
        self._open_trials.discard(trial)
        self._completed_trials.add(trial)
        self._registry.last_results.pop(trial.trial_id, None)

    on_trial_error = on_trial_complete

    def on_trial_recover(self, iteration: int, trials: list[Trial], trial: Trial, **info: Any) -> None:
        """Record that `trial` has lost its worker, and will be retried."""
        self.timer.record_release(trial.trial_id)

    def on_step_end(self, iteration: int, trials: list[Trial], **info: Any) -> None:
        """Record the trials that have ended, and periodically check that the driver's node is alive."""
        if time.monotonic() - self._last_node_check_time > NODE_CHECK_INTERVAL_SECONDS:
            self._last_node_check_time = time.monotonic()
            _check_driver_node()
        self._synchronize_registry()
        if self.controller.is_search_finished:
            self._end_paused_trials()
        self._ranking.update_trials()

    def _process_report(self, trial: Trial, report: dict[str, Any]) -> bool:
        """Record `report` of `trial` and add the searcher's columns. Return False if it must not be logged."""
        trial_id = trial.trial_id
        record = self.director.take_report_record()
        job = (record and record.job) or self._find_job(trial)
        self._ranking.mark_changed(trial)
        if record and record.is_overrun:
            # Tune makes this dict the trial's last result, so it gets the previous values.
            report.clear()
            report.update(trial.last_result, done=True, **{SHOULD_CHECKPOINT: False})
            return False
        flat_report = flatten_dict(report)
        if record is None:
            self._registry.record_report(trial_id, flat_report)
        if report.get("done") and not trial.should_stop({**flat_report, "done": False}):
            self._self_ended_trials.discard(trial)
        else:
            self._self_ended_trials.add(trial)
        for name, value in self._columns.get_values(job).items() if job else ():
            report.setdefault(name, value)
        return True

    def _find_job(self, trial: Trial) -> Job | None:
        """Return the job of `trial`, which may be one of its repeats."""
        if not self.controller.experiment.repeater:
            return self._registry.active_jobs.get(trial.trial_id)
        for trial_id, job in self._registry.active_jobs.items():
            if trial in (self.controller.get_trial_group(trial_id) or ()):
                return job
        return None

    def _end_paused_trials(self) -> None:
        """End the trials that will not be promoted. While one is paused, Tune keeps running."""
        self._closing_trials += map(self.controller.get_trial, self._registry.take_paused_trial_ids())
        for trial in self._closing_trials:
            if trial.status in (Trial.PAUSED, Trial.TERMINATED):
                trial.last_result["done"] = True
                self.controller.set_trial_status(trial, Trial.TERMINATED)
                if trial in self._open_trials:
                    self.controller.notify_trial_complete(trial)
        self._closing_trials = [trial for trial in self._closing_trials if not trial.is_finished()]

    def _synchronize_registry(self) -> None:
        """Complete the jobs whose trials have all ended, and release those whose trials are lost or interrupted."""
        registry = self._registry
        repeat_count = self.controller.experiment.repeat_count
        for trial_id in list(registry.active_jobs):
            trials = self.controller.get_trial_group(trial_id)
            if trials is None or any(map(self._was_interrupted, trials)):
                registry.release_job(trial_id)
            elif len(trials) == repeat_count and all(trial.is_finished() for trial in trials):
                outcomes = [
                    self._build_outcome(trial, trial_id, trial.status == Trial.ERROR) for trial in trials
                ]
                registry.complete_trial(trial_id, outcomes)
            elif trial_id in registry.promoted_trial_ids and trials[0].status == Trial.PENDING:
                registry.promoted_trial_ids.remove(trial_id)
                self.timer.record_suggestion(trial_id, time.monotonic())
        registry.flush_journal()

    def _was_interrupted(self, trial: Trial) -> bool:
        """Return whether `trial` was terminated together with the whole run, for example by its time budget."""
        if trial.status != Trial.TERMINATED or trial in self._completed_trials:
            return False
        return not (trial.last_result.get("done") or self.director.has_reached_last_step(trial))

    def _build_outcome(self, trial: Trial, trial_id: str, has_failed: bool) -> TrialOutcome:
        """Return the outcome of `trial`, which ran the job that was suggested as `trial_id`."""
        seconds = self.timer.measure_duration(trial.trial_id)
        if has_failed:
            failure = read_failure(trial)
            return TrialOutcome(error=failure.message, failure_kind=failure.kind, seconds=seconds)
        job = self._registry.active_jobs[trial_id]
        options = self._registry.search.options
        last_values = get_last_values(trial)
        outcome = self._registry.parse_outcome(last_values)
        if not (
            options.max_steps or job.resume_step
        ):  # Tune's measurement includes the time before a restore.
            seconds = max(seconds or 0, outcome.seconds or 0)
        scheduler = self.controller.experiment.scheduler
        has_ended = bool(options.max_steps) or type(scheduler) is FIFOScheduler
        has_ended |= trial in self._self_ended_trials and bool(trial.last_result.get("done"))
        is_promotable = job.steps < options.steps[-1] and not options.max_steps
        return replace(
            outcome,
            seconds=max(0, (seconds or 0) - last_values.get(STARTUP_SECONDS_KEY, 0)),
            has_ended=has_ended,
            checkpoint=self._checkpoints.describe_checkpoint(trial),
            checkpoint_step=self._checkpoints.find_checkpoint_step(trial, job) if is_promotable else 0,
        )


def _check_driver_node() -> None:
    """Raise `InfrastructureError` if the driver's node is dead. Tune could start no trial, and would hang."""
    node_id = ray.get_runtime_context().get_node_id()
    if not any(node["Alive"] and node["NodeID"] == node_id for node in ray.nodes()):
        raise InfrastructureError(
            "Ray has died on this machine (its raylet is gone); start it again and resume"
        )
