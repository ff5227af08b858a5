"""The built-in trainable in Tune runs."""

import os
import shutil
import time
from dataclasses import replace

import numpy as np
import psutil
import pytest
import ray
import torch
from ray import tune
from ray.tune.search import Repeater

from divnas_tune import DiverseMBestSearcher, DiversePromotionScheduler, Search, StateError, cells, trainable
from divnas_tune.integration.ray.training import cost_estimation
from divnas_tune.integration.ray.training.gpus import GPUInfo
from divnas_tune.pipeline import baseline
from divnas_tune.training import Split, load_model
from divnas_tune.training.memory import GIB
from tests.helpers import wait_until

OBJECTIVE = {"metric": "accuracy", "mode": "max"}


def test_the_readme_example_trains_promotes_and_saves_a_model(ray_instance, tmp_path, digits):
    searcher = DiverseMBestSearcher(delta=1.1)
    analysis = tune.run(
        trainable("digits"),
        search_alg=searcher,
        scheduler=DiversePromotionScheduler(steps=(1, 2)),
        metric="accuracy",
        mode="max",
        num_samples=8,
        resources_per_trial={"cpu": 1, "gpu": 0.25 if torch.cuda.is_available() else 0},
        storage_path=str(tmp_path),
        max_concurrent_trials=1,
    )
    first_report = analysis.trials[0].last_result
    first_result = searcher.search.results[0]
    assert first_report["divnas_start_up_s"] > 0
    assert first_result.seconds < first_report["time_total_s"]
    assert len({trial.last_result["pid"] for trial in analysis.trials}) == 1

    model = load_model(searcher.best.checkpoint)
    assert model.cell == str(searcher.best.cell)
    assert model.compute_accuracy(digits.validation) == pytest.approx(searcher.best.value)
    assert searcher.best.value > 0.8
    assert all((trial.checkpoint is not None) == trial.config["full"] for trial in analysis.trials)

    cost_by_steps = {
        result.steps: result.cost for result in searcher.search.results if result.cell == searcher.best.cell
    }
    # A short trial has half the steps and half the width, which halves activations and quarters multiply-adds.
    assert cost_by_steps[2] / 8 < cost_by_steps[1] <= cost_by_steps[2] / 4
    assert 0 < first_result.cost < 1 / 4  # The first cell has one block of five.


def test_timed_trainings_fill_the_time_limit_and_end_on_a_full_one(run_tune, digits):
    searcher = DiverseMBestSearcher(**OBJECTIVE)
    start_time = time.time()
    run_tune(
        trainable(digits, seconds=(0.3, 2), time_limit=8),
        search_alg=searcher,
        scheduler=DiversePromotionScheduler(steps=(1, 2)),
        num_samples=-1,
        max_concurrent_trials=1,
    )
    assert 7.5 < time.time() - start_time < 30  # On a busy machine, starting the worker can exceed the limit.
    assert searcher.results[-1].config["full"]
    assert searcher.search.finished
    assert searcher.search.options.max_trials is None


def test_a_time_limit_needs_timed_trainings(digits):
    with pytest.raises(ValueError, match="time_limit needs timed trainings"):
        trainable(digits, time_limit=60)
    with pytest.raises(ValueError, match="time_limit must be a finite number above 0"):
        trainable(digits, seconds=(1, 5), time_limit=0)


def test_each_repeat_has_a_different_seed(run_tune, digits):
    options = {
        "num_samples": 2,
        "max_concurrent_trials": 1,
        "config": {"steps": 1},
        "resources_per_trial": {"cpu": 1},
    }
    repeater = Repeater(DiverseMBestSearcher(**OBJECTIVE), repeat=2)
    analysis = run_tune(trainable(digits), search_alg=repeater, **options)
    assert len({trial.last_result["loss"] for trial in analysis.trials}) == 2
    unindexed_repeater = Repeater(DiverseMBestSearcher(**OBJECTIVE), repeat=2, set_index=False)
    with pytest.raises(ValueError, match="same seed"):
        run_tune(trainable(digits), search_alg=unindexed_repeater, **options)


def test_size_limits_follow_the_config_and_a_resume_rejects_another_trainable(run_tune, digits, tmp_path):
    def run_or_resume(dataset, width, **changes):
        return run_tune(
            trainable(dataset, **changes),
            config={"cell": cells(), "width": width, "depth": tune.choice([3, 6])},
            search_alg=DiverseMBestSearcher(max_params=9000, **OBJECTIVE),
            scheduler=DiversePromotionScheduler(steps=(1, 2)),
            num_samples=3,
            max_concurrent_trials=1,
            resources_per_trial={"cpu": 1},
            resume="AUTO",
        )

    with pytest.raises(ValueError, match="max_params cannot be checked, because sample_from draws 'width'"):
        run_or_resume(digits, tune.sample_from(lambda config: 8))
    shutil.rmtree(tmp_path / "run")

    widths = tune.choice([4, 8, 48, 64])  # No network of the default width is within the limit.
    analysis = run_or_resume(digits, widths)
    assert max(trial.last_result["params"] for trial in analysis.trials) <= 9000
    assert Search.load(tmp_path / "run").best.steps == 2
    with pytest.raises(StateError, match="loaded for reading only"):
        Search.load(tmp_path / "run").ask()
    with pytest.raises(StateError, match="other images or labels"):
        run_or_resume(replace(digits, train=digits.train.take(np.arange(1, 1294))), widths)
    with pytest.raises(StateError, match="other recipes"):
        run_or_resume(digits, widths, learning_rate=0.5)


@pytest.mark.parametrize(
    "resources", [{"gpu": 0.25}, lambda config: {"gpu": 0.25 if config["full"] else 0, "cpu": 1}]
)
def test_an_insufficient_gpu_share_stops_the_run_before_its_first_trial(
    run_tune, digits, monkeypatch, tmp_path, resources
):
    monkeypatch.setattr(cost_estimation, "find_smallest_gpu", lambda: GPUInfo(12 * GIB, "test GPU"))
    images = np.zeros((200, 32, 32, 3), np.uint8)
    dataset = replace(digits, name="cifar10", train=Split(images, digits.train.labels[:200]))
    with pytest.raises(ValueError, match=r"0.25 of a test GPU leaves 2.2 GiB; give each trial 0.5 of a GPU"):
        run_tune(
            tune.with_resources(trainable(dataset), resources),
            search_alg=DiverseMBestSearcher(),
            scheduler=DiversePromotionScheduler(),
            num_samples=4,
            resources_per_trial=None,
            **OBJECTIVE,
        )
    assert not list(tmp_path.glob("run/divnas_*"))


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without a GPU")
def test_a_gpu_that_torch_cannot_use_is_an_error_with_any_searcher(run_tune, digits):
    message = "Ray counts a GPU, but torch cannot train on cuda"
    options = {"resources_per_trial": {"gpu": 0.25}, **OBJECTIVE}
    with pytest.raises(ValueError, match=message):
        run_tune(trainable(digits), search_alg=DiverseMBestSearcher(), num_samples=2, **options)
    analysis = run_tune(
        trainable(digits), config={"cell": "id(0)+id(1)"}, raise_on_failed_trial=False, **options
    )
    assert message in str(analysis.trials[0].get_pickled_error())


def test_the_gpu_worker_of_the_baseline_exits_after_its_task(ray_instance):
    worker_pid = ray.get(baseline.submit_task(lambda resources: os.getpid(), {"cpu": 1, "gpu": 0.25}))
    assert worker_pid != os.getpid()
    wait_until(lambda: not psutil.pid_exists(worker_pid), timeout=30)
