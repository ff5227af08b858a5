"""Decides for `DiversePromotionScheduler` whether each trial continues, pauses or stops after a report."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from ray.tune.experiment import Trial
from ray.tune.schedulers import TrialScheduler

from divnas_tune.core.jobs import Job
from divnas_tune.integration.ray.checkpoints import CheckpointTracker
from divnas_tune.integration.ray.internals import CallSite, TuneControllerProxy, read_call_site
from divnas_tune.integration.ray.result_parsing import drop_null_values, get_last_values
from divnas_tune.integration.ray.steps import read_time
from divnas_tune.integration.ray.timing import JobTimer
from divnas_tune.integration.ray.trial_registry import TrialRegistry


@dataclass
class ReportRecord:
    """Describes a report that the director has handled. It belongs to `job`, which may have ended with it."""

    job: Job | None
    is_overrun: bool = False
    """Whether it comes from a step past the trial's last one, and has to be discarded."""


@dataclass
class _Ending:
    """The state of a function that has reported its last step from `call_site`, and runs on to its end."""

    call_site: CallSite | None
    has_final_report: bool = False
    """Whether it has since made a report from other code, as with a return value or a final checkpoint."""


class TrialDirector:
    """Applies the decisions of the search in `registry` to the trials of `controller`.

    `plan_time` gives the search its remaining time, and is called before the search is asked for a job.
    """

    def __init__(
        self,
        controller: TuneControllerProxy,
        registry: TrialRegistry,
        checkpoints: CheckpointTracker,
        timer: JobTimer,
        plan_time: Callable[[], None],
    ) -> None:
        self._controller = controller
        self._registry = registry
        self._checkpoints = checkpoints
        self._timer = timer
        self._plan_time = plan_time
        self._endings: dict[str, _Ending] = {}
        self._overrun_rung_steps: set[int] = set()
        """The short rungs at which the function has trained on, so that waiting for its end would waste a step."""
        self._report_record: ReportRecord | None = None

    def take_report_record(self) -> ReportRecord | None:
        """Return the record of Tune's current report, once. None if Tune did not pass that to the scheduler."""
        record, self._report_record = self._report_record, None
        return record

    def list_promoted_trials(self) -> list[Trial]:
        """Return the trials that have a new job and are still paused, or still saving a checkpoint to pause."""
        return list(map(self._controller.get_trial, self._registry.promoted_trial_ids))

    def has_reached_last_step(self, trial: Trial) -> bool:
        """Return whether `trial` has reported its last step, and has only the code after that left to run."""
        return trial.trial_id in self._endings

    def reset_trial(self, trial: Trial) -> None:
        """Forget the reports of `trial`, which is starting in a worker."""
        self._endings.pop(trial.trial_id, None)

    def decide_action(self, trial: Trial, report: Mapping[str, Any]) -> str:
        """Record the flattened `report` of `trial`, and return the scheduler's decision."""
        registry = self._registry
        trial_id = trial.trial_id
        self._report_record = ReportRecord(registry.active_jobs.get(trial_id))
        max_t = registry.search.options.max_steps
        if max_t and trial_id not in registry.active_jobs:  # Tune has retried a trial that failed to pause.
            return self._pause_trial(trial)
        last_time = max_t or trial.config["steps"]
        values = {**registry.last_results[trial_id], **drop_null_values(report)}
        time = read_time(values, registry.step_counter.time_attr) or 0
        has_overrun = time > last_time and trial_id in self._endings
        if has_overrun and not self._accept_final_report(trial):
            self._report_record.is_overrun = True
            if not max_t and not trial.config["full"]:
                self._overrun_rung_steps.add(last_time)
            return TrialScheduler.STOP
        should_continue = registry.record_report(trial_id, report)
        self._check_time_attr(values)
        if has_overrun:
            return TrialScheduler.CONTINUE
        if time >= last_time:
            is_ending_expected = time == last_time and last_time not in self._overrun_rung_steps
            if not (is_ending_expected and self._controller.has_function_trainable(trial)):
                return TrialScheduler.STOP
            self._endings[trial_id] = _Ending(read_call_site(trial))
            return TrialScheduler.CONTINUE
        if max_t:
            return self._decide_between_rungs(trial, report, should_continue)
        if not should_continue:
            registry.stopped_trial_ids.add(trial_id)
        return TrialScheduler.CONTINUE if should_continue else TrialScheduler.STOP

    def _accept_final_report(self, trial: Trial) -> bool:
        """Return whether the current report of `trial` is the first that follows its training loop."""
        ending = self._endings[trial.trial_id]
        if ending.has_final_report:
            return False
        ending.has_final_report = read_call_site(trial) != ending.call_site
        return ending.has_final_report

    def _check_time_attr(self, values: Mapping[str, Any]) -> None:
        """Raise ValueError if `values` hold a result, but no report of the search has had the `time_attr`."""
        step_counter = self._registry.step_counter
        if step_counter.offset is None and not self._registry.parse_outcome(values).error:
            user_keys = sorted(key for key in values if not key.startswith("config/"))
            raise ValueError(
                f"DiversePromotionScheduler has time_attr={step_counter.time_attr!r}, but the trainable reports no "
                f"such number; its keys are {', '.join(user_keys)}"
            )

    def _decide_between_rungs(self, trial: Trial, report: Mapping[str, Any], should_continue: bool) -> str:
        """End the job of `trial` if it is due. The trial then continues if it gets the next job, or else pauses."""
        registry = self._registry
        trial_id = trial.trial_id
        job = registry.active_jobs[trial_id]
        step = registry.step_counter.read_step(registry.last_results[trial_id]) or 0
        is_due = step >= job.steps or not should_continue
        is_last_step = (
            step == registry.search.options.max_steps
        )  # As a zero-based index, it is below `max_t`.
        if not is_due or is_last_step or not registry.has_objective(report):
            return TrialScheduler.CONTINUE
        outcome = registry.parse_outcome({**get_last_values(trial), **drop_null_values(report)})
        if outcome.error or registry.is_control_trial(trial_id):
            return TrialScheduler.STOP
        outcome = replace(
            outcome,
            seconds=self._timer.measure_duration(trial_id),
            checkpoint=self._checkpoints.describe_checkpoint(trial),
            checkpoint_step=self._checkpoints.prepare_pause(trial, job, report),
        )
        registry.pause_job(trial_id, outcome)
        self._plan_time()
        if registry.start_next_job(trial_id):
            self._timer.record_continuation(trial_id)
            return TrialScheduler.CONTINUE
        return self._pause_trial(trial)

    def _pause_trial(self, trial: Trial) -> str:
        self._timer.record_release(trial.trial_id)
        if self._controller.can_save_trial(trial):
            return TrialScheduler.PAUSE
        self._controller.pause_without_checkpoint(trial)
        return TrialScheduler.NOOP
