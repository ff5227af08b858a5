"""Runs the paper's experiments, on a tabular benchmark and with real training at the smallest scale."""

import json
from functools import partial
from itertools import starmap

import numpy as np
import pytest
from experiments.__main__ import EXPERIMENTS, RANDOM_CELL_EXPERIMENTS, main
from PIL import Image

from search_spaces import PNASSpace

pytestmark = pytest.mark.slow


def run_experiment(output_directory, name, *arguments):
    """Run the experiment `name`, check that it writes a figure and strict JSON, and return the JSON content."""
    main([name, "--out", str(output_directory), *map(str, arguments)])
    with Image.open(output_directory / f"{name}.png") as figure:
        assert figure.width > 400
    return json.loads((output_directory / f"{name}.json").read_text(), parse_constant=pytest.fail)


def run_tiny_experiment(output_directory, name):
    options = ["--dataset", "digits", "--scale", "tiny", "--workers", 1]
    if name not in RANDOM_CELL_EXPERIMENTS:
        options += ["--predictor", "mlp", "--repeats", 1]
    if name == "sweep":
        options += ["--deltas", 0.9]
    return run_experiment(output_directory, name, *options)


def disable_process_pools(monkeypatch):
    """Run the work in this process, because each process pool takes seconds to start."""

    def run_serially(function, argument_tuples, worker_count):
        return list(starmap(function, argument_tuples))

    for module in ("runs", "blocks", "mobile"):
        monkeypatch.setattr(f"experiments.{module}.run_in_parallel", run_serially)


@pytest.fixture
def table_options(benchmark_data_directory):
    return ["--table", "cifar10", "--tables", benchmark_data_directory, "--workers", 1]


def test_correlation_on_a_table_runs_in_a_process_pool(table_options, tmp_path):
    correlations = run_experiment(tmp_path, "correlation", *table_options)["numbers"]["correlations"]
    assert np.shape(correlations) == (5, 1)
    assert 0.85 < np.mean(correlations) < 0.95


def test_sweep_and_search_report_the_same_gain(table_options, tmp_path, monkeypatch):
    disable_process_pools(monkeypatch)
    options = [*table_options, "--predictor", "gp", "--beam", 8]
    accuracies = run_experiment(tmp_path, "search", *options)["numbers"]["level 3"]
    assert np.shape(accuracies["PNAS"]) == (3, 8)
    search_gains = np.mean(accuracies["Divs-PNAS"], axis=1) - np.mean(accuracies["PNAS"], axis=1)
    assert search_gains.any()
    _, sweep_gains = run_experiment(tmp_path, "sweep", *options, "--deltas", 0.7)["numbers"]["gains"]["mean"]
    assert sweep_gains == pytest.approx(search_gains)


def test_search_rejects_a_table_that_is_a_sample_of_its_space(benchmark_data_directory, tmp_path):
    with pytest.raises(ValueError, match="cannot be expanded"):
        run_experiment(tmp_path, "search", "--table", "nb101-e4", "--tables", benchmark_data_directory)


def test_every_experiment_runs_with_real_training_and_resumes(tmp_path, monkeypatch):
    disable_process_pools(monkeypatch)
    # A search first trains every one-block cell, and all eight operations would give 136 of them.
    monkeypatch.setattr("experiments.evaluators.PNASSpace", partial(PNASSpace, operations=["sep3", "max"]))
    monkeypatch.setattr("torch.cuda.device_count", lambda: 0)
    results = {name: run_tiny_experiment(tmp_path, name) for name in EXPERIMENTS}
    assert np.shape(results["blocks"]["numbers"]["errors"]) == (2, 1, 2)
    top1_accuracies, top5_accuracies = np.array(results["mobile"]["numbers"]["top1_top5"]).T
    assert (top1_accuracies > 0).all()
    assert (top1_accuracies < top5_accuracies).all()

    # After one cached full training is deleted, only that training runs again.
    deleted_path, *cached_paths = [
        path for path in tmp_path.glob("trainings/*.json") if '"preset": "cifar"' in path.read_text()
    ]
    expected_content = deleted_path.read_text()
    modification_times = [path.stat().st_mtime_ns for path in cached_paths]
    deleted_path.unlink()
    assert run_tiny_experiment(tmp_path, "correlation") == results["correlation"]
    assert run_tiny_experiment(tmp_path, "blocks") == results["blocks"]
    assert deleted_path.read_text() == expected_content
    assert [path.stat().st_mtime_ns for path in cached_paths] == modification_times
