"""Runs each example, and the command on a cluster that is already running."""

import json
import math
import os
import re
import runpy
import sys
from contextlib import nullcontext
from pathlib import Path

import numpy as np
import pytest
import ray
from ray.tune import ExperimentAnalysis
from ray.util.placement_group import placement_group, remove_placement_group
from sklearn.datasets import load_digits

from tests.helpers import ROOT_DIRECTORY, run_command, run_python

pytestmark = pytest.mark.slow

EXAMPLE_DIRECTORY = ROOT_DIRECTORY / "examples"
MIN_ACCURACY = 0.7


@pytest.fixture
def run_example(monkeypatch, capsys, tmp_path):
    """A function that runs an example as a script in `tmp_path`, and returns its standard output.

    It runs in this process and on the shared Ray instance, which saves importing torch and starting Ray for each.
    """
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(EXAMPLE_DIRECTORY)  # trade_off.py imports own_model.py.
    monkeypatch.setattr("divnas_tune.local_ray", nullcontext)
    monkeypatch.setattr("ray.train.constants.DEFAULT_STORAGE_PATH", str(tmp_path / "ray_results"))

    def run_example(name, *arguments):
        path = str(EXAMPLE_DIRECTORY / f"{name}.py")
        monkeypatch.setattr(sys, "argv", [path, *map(str, arguments)])
        runpy.run_path(path, run_name="__main__")
        return capsys.readouterr().out

    return run_example


@pytest.fixture
def single_worker(shared_ray):
    """Reserve all CPUs of the shared Ray instance but one, since each worker takes seconds to import a library."""
    reservation = placement_group([{"CPU": ray.cluster_resources()["CPU"] - 1}])
    ray.get(reservation.ready(), timeout=120)
    yield
    remove_placement_group(reservation)


def read_report(output):
    """Return the page whose path the "Report:" line of `output` gives."""
    return Path(re.search(r"Report: (.*)", output)[1]).read_text("utf-8")


def get_best_result_field(output):
    """Return the last field of the "Best:" line of `output`, which is an accuracy or a checkpoint path."""
    best_line = output.partition("Best:")[2].splitlines()[0]
    return best_line.split()[-1]


@pytest.fixture
def small_dataset(tmp_path):
    """The path of a file of 100 digits of two classes, on which the default networks train quickly."""
    digits = load_digits(n_class=2)
    path = tmp_path / "digits.npz"
    np.savez(path, images=(15 * digits.images[:100]).astype(np.uint8), labels=digits.target[:100])
    return path


@pytest.fixture
def cluster_address(ray_instance):
    return ray.get_runtime_context().gcs_address


@pytest.mark.parametrize("name", ["own_model", "trade_off", "own_space"])
def test_example_without_ray_reaches_the_minimum_accuracy(run_example, name):
    assert float(get_best_result_field(run_example(name))) > MIN_ACCURACY


@pytest.mark.usefixtures("single_worker")
@pytest.mark.parametrize("name", ["own_trainable", "ordinary_pipeline"])
def test_example_on_ray_reaches_the_minimum_accuracy(run_example, name):
    assert float(get_best_result_field(run_example(name))) > MIN_ACCURACY


@pytest.mark.usefixtures("single_worker")
@pytest.mark.parametrize(
    ("name", "max_t", "expected_output", "plotted_name"),
    [
        ("lightning_classifier", 3, r"Best: \{'width': \d+", "dropout"),
        ("xgboost_classifier", 8, r"Best: .* 8 rounds 0\.", "eta"),
        ("transformers_trainer", 3, r"Best: \{'learning_rate': .* 0\.", "learning_rate"),
        ("timm_blocks", 2, r'accuracy 0\.\d+ at [\d.]+ ms: \{"stage1/block": "(basic|convnext)"', "lr"),
    ],
)
def test_a_pipeline_under_max_t_trains_each_step_once_and_writes_a_report(
    run_example, tmp_path, name, max_t, expected_output, plotted_name
):
    output = run_example(name, 4, max_t)

    assert re.search(expected_output, output)
    [journal_path] = tmp_path.glob("runs/*/search.jsonl")
    frames = ExperimentAnalysis(str(journal_path.parent)).trial_dataframes.values()
    # XGBoost's callback may repeat the last step's report, with the final checkpoint.
    steps_by_trial = [list(frame["training_iteration"][:max_t]) for frame in frames]
    assert all(steps == list(range(1, len(steps) + 1)) for steps in steps_by_trial)
    assert min(map(len, steps_by_trial)) < max(map(len, steps_by_trial)) == max_t
    page = read_report(output)
    assert "4 trials ended, of which 0 failed" in " ".join(page.split())
    assert '<section id="curves">' in page
    assert f'alt="{plotted_name}"' in page


@pytest.mark.filterwarnings("ignore:num_samples=1")
@pytest.mark.usefixtures("shared_ray")
def test_ray_train_reports_its_epochs_and_its_checkpoint(run_example):
    output = run_example("torch_trainer", 1, 3)  # Each trial starts several processes that import torch.
    assert Path(re.search(r"Checkpoint: (.*)", output)[1], "model.pt").exists()
    assert float(get_best_result_field(output)) < math.log(10)
    assert '<section id="curves">' in read_report(output)


def test_cluster_job_saves_the_best_model(cluster_address, small_dataset, tmp_path):
    gpus_per_trial = 0
    trial_count = 2
    steps = (1, 2)
    code = (EXAMPLE_DIRECTORY / "cluster_job.py").read_text("utf-8")
    environment = {**os.environ, "RAY_ADDRESS": cluster_address}
    output = run_python(
        code, tmp_path, small_dataset, gpus_per_trial, trial_count, *steps, env=environment, timeout=600
    )
    assert Path(get_best_result_field(output), "model.safetensors").exists()


def test_search_command_uses_the_cpus_of_an_existing_cluster(cluster_address, small_dataset, tmp_path):
    output_directory = tmp_path / "out"
    options = ["--dataset", small_dataset, "--out", output_directory, "--trials", 2, "--steps", "1,2"]
    output = run_command("search", "--address", cluster_address, *options)
    assert "4 at a time" in output
    assert json.loads((output_directory / "result.json").read_text())["trials"] == 2
