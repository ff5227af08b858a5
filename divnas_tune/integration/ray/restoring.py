"""Reconciles the trials that Tune restores from its snapshot with the journal, which may be newer."""

from ray.tune.experiment import Trial
from ray.tune.result import AUTO_RESULT_KEYS, TRAINING_ITERATION

from divnas_tune.core.jobs import Result
from divnas_tune.integration.ray import internals
from divnas_tune.integration.ray.internals import TuneControllerProxy
from divnas_tune.integration.ray.trial_registry import TrialRegistry


def add_missing_trials(controller: TuneControllerProxy, registry: TrialRegistry) -> None:
    """Create the trials that have a successful result in the journal, but started after Tune's last snapshot."""
    for trial_id, result in registry.get_results_by_trial_id().items():
        if result.ok and controller.get_trial_group(trial_id) is None:
            controller.add_trial(trial_id, registry.build_suggestion(result.job))


def reconcile_trials(controller: TuneControllerProxy, registry: TrialRegistry) -> None:
    """Pause or end the trials that are pending in Tune, but have no job in the journal.

    Tune restores a paused trial as pending too.
    """
    active_trials = {
        trial for trial_id in registry.active_jobs for trial in controller.get_trial_group(trial_id) or ()
    }
    results_by_trial_id = registry.get_results_by_trial_id()
    for trial in controller.trials:
        if trial.is_finished() or trial in active_trials:
            continue
        result = results_by_trial_id.get(trial.trial_id)
        if result is None or not result.ok:
            controller.set_trial_status(trial, Trial.ERROR if result else Trial.TERMINATED)
            continue
        _restore_result(controller, registry, trial, result)
        if registry.restore_paused_trial(trial.trial_id, result):
            controller.set_trial_status(trial, Trial.PAUSED)
        else:
            trial.last_result["done"] = True
            controller.set_trial_status(trial, Trial.TERMINATED)


def _restore_result(
    controller: TuneControllerProxy, registry: TrialRegistry, trial: Trial, result: Result
) -> None:
    """Give `trial` the values and the checkpoint of `result`, unless the snapshot has them."""
    metrics = registry.build_final_metrics(result)
    if any(trial.last_result.get(key) != value for key, value in metrics.items()):
        earlier_metrics = trial.last_result
        if earlier_metrics.get(TRAINING_ITERATION) != metrics.get(TRAINING_ITERATION):
            # The trainable's other values are those of an earlier report.
            earlier_metrics = {
                key: value for key, value in earlier_metrics.items() if key in AUTO_RESULT_KEYS
            }
        internals.append_result(trial, {**earlier_metrics, **metrics, "config": trial.config})
    record = registry.get_checkpoint(result.job)
    is_missing = record and (trial.checkpoint is None or trial.checkpoint.path != record.path)
    if record and is_missing and (checkpoint := controller.find_checkpoint(record.path)):
        internals.register_checkpoint(trial, checkpoint, {**metrics, **record.metrics})
