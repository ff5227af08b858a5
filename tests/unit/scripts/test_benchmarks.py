"""Tests of the benchmarks' table parsing and evaluation protocol, which need no benchmark data."""

import gzip
import math
from argparse import Namespace

import numpy as np
import pytest
from benchmarks import curves, signals
from benchmarks.curve_tasks import load_curve_task
from benchmarks.protocol import CurvePoint, compute_speed_up, interpolate_cost, run_search
from benchmarks.tables import read_rows
from benchmarks.tasks import load_task

from search_spaces import NB201Space
from tests.helpers import sample_cells

FIRST_CELL, SECOND_CELL = sample_cells(NB201Space(), 2)
BASELINE_CURVE = [CurvePoint(cost=10, regret=2.0), CurvePoint(cost=40, regret=1.0)]


@pytest.mark.parametrize(
    ("content", "expected_message"),
    [
        pytest.param(f"arch,params\n{FIRST_CELL},1", "not found: .*acc", id="missing column"),
        pytest.param(
            f"arch,acc,params\n{FIRST_CELL},1,1\n\n{FIRST_CELL},2,2", "needs one row", id="duplicate"
        ),
        pytest.param(f"arch,acc,params\n{FIRST_CELL},1,1\n{SECOND_CELL},,1", "of finite numbers", id="empty"),
        pytest.param(
            f"arch,acc,params\n{FIRST_CELL},1,1\n{SECOND_CELL},high,1", "cannot read .*high", id="string"
        ),
    ],
)
def test_invalid_table_raises_an_error_that_names_the_cause(tmp_path, content, expected_message):
    path = tmp_path / "table.csv"
    path.write_text(content, newline="")
    with pytest.raises(ValueError, match=expected_message):
        read_rows(path, ["acc", "params"])


def test_incomplete_nb201_table_is_searched_as_a_pool(tmp_path):
    distinct_cells = dict.fromkeys(sample_cells(NB201Space(), 30))
    lines = ["arch,test_acc_e12,valid_acc_e200,train_seconds_e200,params"]
    lines += [f"{cell},{index},{index},60,1000" for index, cell in enumerate(distinct_cells)]
    (tmp_path / "nb201_cifar10.csv.gz").write_bytes(gzip.compress("\n".join(lines).encode()))
    assert run_search(load_task(tmp_path, "cifar10"), budget=6, seed=0).regret == 0


@pytest.mark.parametrize(
    ("target_regret", "expected_cost"), [(3, 10), (1.5, pytest.approx(20)), (0.5, math.inf)]
)
def test_cost_is_interpolated_on_a_log_scale(target_regret, expected_cost):
    assert interpolate_cost(BASELINE_CURVE, target_regret) == expected_cost


def test_speed_up_charges_the_whole_budget_and_caps_the_baseline_cost():
    curve = [CurvePoint(4, 1.5), CurvePoint(20, 1.5), CurvePoint(20, 0)]
    speed_up = compute_speed_up(curve, (5, 10, 20), [BASELINE_CURVE, [CurvePoint(50, 1.0)]])
    assert speed_up == pytest.approx((4 * 1 * 4) ** (1 / 3))


def test_search_score_is_the_best_short_signal_in_the_pnas_table(capsys):
    signals.main(Namespace())
    promotion_regrets = {}
    for line in capsys.readouterr().out.strip().splitlines()[4:]:
        name, *_, regret = line.strip("| ").split(" | ")
        promotion_regrets[name] = float(regret)
    ranking = sorted(promotion_regrets, key=promotion_regrets.get)
    assert ranking[:2] == ["A full training", "The search's score"]


@pytest.mark.parametrize("method", curves.METHODS)
def test_curve_benchmark_finds_a_top_row_within_its_budget(tmp_path, method):
    settings = np.linspace(0, 1, 200)[:, None]
    values = -np.abs(settings - 0.4) - 1 / np.arange(1, 21)
    np.savez(tmp_path / "task.npz", curves=values, names=["x"], settings=settings)
    outcome = curves.simulate_search(load_curve_task(tmp_path / "task.npz"), method, budget=8, seed=0)
    assert outcome.cost == pytest.approx(8, abs=1)
    assert outcome.regret == pytest.approx(1 / 20, abs=0.05)
