"""Tracks the checkpoint from which each training can continue."""

import warnings
from collections.abc import Mapping
from typing import Any

from ray.tune.experiment import Trial
from ray.tune.result import SHOULD_CHECKPOINT, TIME_TOTAL_S
from ray.tune.utils import flatten_dict

from divnas_tune.core.jobs import Job
from divnas_tune.integration.ray import internals
from divnas_tune.integration.ray.internals import TuneControllerProxy
from divnas_tune.integration.ray.result_parsing import CheckpointRecord
from divnas_tune.integration.ray.steps import ITERATION_KEY, STEPS_RUN_KEY, read_time
from divnas_tune.integration.ray.trial_registry import TrialRegistry

_IGNORES_CHECKPOINTS_NOTE = "ignores_checkpoints"


class CheckpointTracker:
    """Connects the checkpoints of the trials of `controller` to the jobs in `registry`.

    A function may report checkpoints that it never loads. Tune would restart it while counting its iterations on
    from the checkpoint, so such a function is detected, and treated as having none.
    """

    def __init__(self, controller: TuneControllerProxy, registry: TrialRegistry) -> None:
        self._controller = controller
        self._registry = registry
        self._saving_jobs: dict[str, Job] = {}
        """The jobs that have ended before Tune saved their last checkpoint, by trial id."""
        self._loads_checkpoints: bool | None = None
        """None until the trainable has been observed."""
        if any(_IGNORES_CHECKPOINTS_NOTE in notes for notes in registry.search.notes.values()):
            self._loads_checkpoints = False

    def prepare_start(self, trial: Trial) -> None:
        """Select the checkpoint that Tune is about to restore in `trial`."""
        options = self._registry.search.options
        self._saving_jobs.pop(trial.trial_id, None)
        if not (options.max_steps or options.continuation):
            return
        if not self._controller.has_function_trainable(trial):
            self._loads_checkpoints = True
            if not options.max_steps and self._controller.can_save_trial(trial):
                internals.set_checkpoint_at_end(trial, True)
        elif self._loads_checkpoints is None:
            internals.observe_checkpoint_reads(trial)
        if self._loads_checkpoints is False or not options.continuation:
            internals.set_restore_checkpoint(trial, None)
        elif record := self._registry.find_resume_checkpoint(trial.trial_id):
            # The trial is new, or was restored from a snapshot that is older than the journal.
            own_record = self.describe_checkpoint(trial)
            is_newer = own_record is None or own_record.iteration < record.iteration
            if is_newer and (checkpoint := self._controller.find_checkpoint(record.path)):
                internals.set_restore_checkpoint(trial, checkpoint, record.metrics)

    def describe_checkpoint(self, trial: Trial) -> CheckpointRecord | None:
        """Return the last checkpoint that `trial` has saved, if any."""
        saved_checkpoint = internals.get_saved_checkpoint(trial)
        if saved_checkpoint is None:
            return None
        metrics = flatten_dict(saved_checkpoint.metrics)
        keys = [ITERATION_KEY, TIME_TOTAL_S, STEPS_RUN_KEY, self._registry.step_counter.time_attr]
        keys += self._registry.objectives.reported_names
        numbers = {key: read_time(metrics, key) for key in keys if key}
        return CheckpointRecord(
            saved_checkpoint.checkpoint.path,
            {
                key: int(number) if number.is_integer() else number
                for key, number in numbers.items()
                if number is not None
            },
        )

    def find_checkpoint_step(self, trial: Trial, job: Job) -> int:
        """Return the step from which `trial`, which has run `job`, can continue, or 0."""
        record = self.describe_checkpoint(trial)
        if record is None:
            return job.resume_step
        return self._read_usable_step(trial, job, record.metrics)

    def prepare_pause(self, trial: Trial, job: Job, report: Mapping[str, Any]) -> int:
        """Return the step from which `trial` can continue if it pauses at `report`, the last of `job`, or 0."""
        is_saving_class = self._controller.can_save_trial(
            trial
        ) and not self._controller.has_function_trainable(trial)
        if not (is_saving_class or report.get(SHOULD_CHECKPOINT)):
            return self.find_checkpoint_step(trial, job)
        self._saving_jobs[trial.trial_id] = job
        return self._read_usable_step(trial, job, self._registry.last_results[trial.trial_id])

    def record_save(self, trial: Trial) -> None:
        """Store the checkpoint that `trial` has just saved with the job that ended there, if any."""
        job = self._saving_jobs.pop(trial.trial_id, None)
        if job and (record := self.describe_checkpoint(trial)):
            self._registry.record_checkpoint(job, record)

    def _read_usable_step(self, trial: Trial, job: Job, metrics: Mapping[str, Any]) -> int:
        if not self._registry.search.options.continuation:
            return 0
        if self._loads_checkpoints is None:
            self._loads_checkpoints = internals.has_read_checkpoint(trial)
            if self._loads_checkpoints is False:
                self._registry.search.add_note(job, **{_IGNORES_CHECKPOINTS_NOTE: True})
                warnings.warn(
                    "the trainable reports checkpoints but does not call tune.get_checkpoint(), so a promoted trial "
                    "starts again; load the checkpoint to save that training",
                    stacklevel=1,
                )
        if self._loads_checkpoints is False:
            return 0
        return int(self._registry.step_counter.read_step(metrics) or 0)
