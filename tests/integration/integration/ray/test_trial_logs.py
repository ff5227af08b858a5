"""Tune's own log of a trial that the scheduler pauses and resumes."""

import tempfile
from pathlib import Path

from ray import tune

from divnas_tune import DiverseMBestSearcher, DiversePromotionScheduler

MAX_T = 4


def train_with_checkpoints(config):
    checkpoint = tune.get_checkpoint()
    finished_epochs = int(Path(checkpoint.path, "epoch").read_text()) if checkpoint else 0
    for epoch in range(finished_epochs + 1, MAX_T + 1):
        with tempfile.TemporaryDirectory() as directory:
            Path(directory, "epoch").write_text(str(epoch))
            metrics = {"loss": config["x"], "is_resumed": finished_epochs > 0}
            tune.report(metrics, checkpoint=tune.Checkpoint.from_directory(directory))


class StaleStorageCallback(tune.Callback):
    """Leaves the log in the storage as an upload before the trial's first report would."""

    def on_trial_save(self, iteration, trials, trial, **info):
        Path(trial.path, "result.json").write_text("")


def test_the_log_of_a_resumed_trial_keeps_the_reports_that_were_not_uploaded_yet(run_tune):
    analysis = run_tune(
        train_with_checkpoints,
        config={"x": tune.uniform(0, 1)},
        search_alg=DiverseMBestSearcher(metric="loss", mode="min"),
        scheduler=DiversePromotionScheduler(max_t=MAX_T),
        num_samples=8,
        resources_per_trial={"cpu": 4},
        callbacks=[StaleStorageCallback()],
    )
    assert any(trial.last_result["is_resumed"] for trial in analysis.trials)
    for frame in analysis.trial_dataframes.values():
        assert list(frame["training_iteration"]) == list(range(1, len(frame) + 1))
