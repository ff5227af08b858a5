"""Runs the benchmarks on the tabular data, with small budgets."""

import json
from itertools import starmap

import numpy as np
import pandas as pd
import pytest
from benchmarks import make_table, regret
from benchmarks.__main__ import build_parser
from benchmarks.baselines import run_baseline
from benchmarks.deadline import Scenario, simulate_deadline
from benchmarks.fronts import LatencyTable, run_pareto_search
from benchmarks.protocol import CurvePoint, run_search
from benchmarks.tasks import OTHER_TASKS, PNAS_TABLE_PATH, load_task
from benchmarks.workers import simulate_workers

pytestmark = pytest.mark.slow

TASK_NAMES = [*OTHER_TASKS, "yang-darts"]


@pytest.fixture(autouse=True)
def serial_execution(monkeypatch):
    """Replace the process pools, which take seconds to start. test_experiments.py runs a real one."""

    def run_serially(function, argument_tuples, worker_count=None):
        return list(starmap(function, argument_tuples))

    monkeypatch.setattr(regret, "run_in_parallel", run_serially)
    monkeypatch.setattr(make_table, "run_in_parallel", run_serially)


def parse_arguments(*arguments):
    return build_parser().parse_args(map(str, arguments))


def test_default_search_has_lower_regret_than_random_search(benchmark_data_directory, tmp_path):
    options = (
        "--tables cifar100 --seeds 6 --first-seed 20000 --methods default random evolution largest-first"
    )
    regret.main(parse_arguments("regret", benchmark_data_directory, "--out", tmp_path, *options.split()))
    curves = json.loads((tmp_path / "regret.json").read_text())["cifar100"]
    default_at_budget_5 = CurvePoint(*curves["default"][0])
    random_at_budget_20 = CurvePoint(*curves["random, 70% short"][3])
    assert default_at_budget_5.regret < random_at_budget_20.regret
    assert (tmp_path / "regret.png").exists()


@pytest.mark.parametrize("task_name", TASK_NAMES)
def test_search_spends_its_budget_on_every_task(benchmark_data_directory, task_name):
    task = load_task(benchmark_data_directory, task_name)
    outcome = run_search(task, budget=3, seed=0)
    assert 2.9 < outcome.cost < 6
    if task.best_value:  # It is 0 if the best value is unknown.
        assert outcome.regret >= 0


# A baseline run on the surrogate makes thousands of predictions, which take seconds.
@pytest.mark.parametrize("task_name", [name for name in TASK_NAMES if name != "darts-surrogate"])
def test_baseline_regret_decreases_with_the_budget(benchmark_data_directory, task_name):
    task = load_task(benchmark_data_directory, task_name)
    baseline_name = "evolution" if task.option_counts else "random"
    outcomes = run_baseline(task, baseline_name, seed=0)[f"{baseline_name}, full only"]
    regrets = [outcome.regret for outcome in outcomes]
    assert regrets == sorted(regrets, reverse=True)
    assert regrets[-1] < regrets[0]


def test_four_rungs_reach_a_low_regret_on_nb101(benchmark_data_directory):
    task = load_task(benchmark_data_directory, "nb101-four-rungs")
    assert np.mean([run_search(task, budget=20, seed=seed).regret for seed in range(6)]) < 0.8


def test_256_workers_have_a_high_utilization(benchmark_data_directory, monkeypatch):
    # With trainings this long, the measured time of `ask` and `tell` is negligible.
    monkeypatch.setattr("benchmarks.workers.SECONDS_PER_FULL_TRAINING", 1e12)
    result = simulate_workers(benchmark_data_directory, "cifar10", worker_count=256, budget=400, seed=0)
    assert result.utilization > 0.95


def test_two_rungs_reach_a_larger_hypervolume_than_one(benchmark_data_directory):
    table = LatencyTable(benchmark_data_directory, "raspi4")
    assert table.compute_regret(table.task.space.members()) < 0.03
    two_rung_outcome = run_pareto_search(table, budget=10, seed=0, steps=(12, 200))
    single_rung_outcome = run_pareto_search(table, budget=10, seed=0, steps=200)
    assert two_rung_outcome.regret < single_rung_outcome.regret


def test_search_with_only_a_deadline_reaches_a_low_regret(benchmark_data_directory):
    scenario = Scenario("cifar10", worker_count=4, deadline=3.5)
    assert simulate_deadline(benchmark_data_directory, scenario, budget_fraction=None, seed=0) < 0.7


def test_pnas_table_holds_the_sampled_cells_and_can_be_searched(tmp_path):
    task = load_task(tmp_path, "pnas")
    assert set(map(str, task.space.members())) == set(make_table.sample_cell_strings(400))
    assert 0 <= run_search(task, budget=10, seed=0).regret < 0.06


def test_make_table_resumes_and_writes_the_columns_of_the_pnas_table(tmp_path):
    path = tmp_path / "table.csv"
    options = ["--steps", 1, 2, "--images", 256, "--workers", 1, "--out", path]
    for cell_count in (1, 2):
        make_table.main(parse_arguments("make_table", "digits", "--cells", cell_count, *options))
    frame = pd.read_csv(path)
    assert list(frame.columns) == list(pd.read_csv(PNAS_TABLE_PATH).columns)
    assert list(frame["arch"]) == make_table.sample_cell_strings(2)
