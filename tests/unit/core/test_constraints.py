"""Constraints that are checked before training, and constraints whose values come with each result."""

import math

import numpy as np
import pytest

from divnas_tune import Search, to_study
from search_spaces import ConfigSpace, NB101Space, NB201Space, Number, PNASSpace, network_cost
from tests.helpers import run_search, sample_cells

UNIT_SQUARE = ConfigSpace({"x": Number(0, 1), "y": Number(0, 1)})


def run_constrained_search(search, job_count):
    """Maximize x + y within the radius 0.5 for up to `job_count` jobs. Return `search`."""
    for _ in range(job_count):
        if job := search.ask():
            x, y = job.cell.values.values()
            search.tell(job, x + y, constraints={"radius": math.hypot(x, y) - 0.5})
    return search


@pytest.mark.parametrize(
    ("space", "trial_count"), [(PNASSpace(), 20), (NB201Space(), 12), (NB101Space(), 8)], ids=repr
)
def test_no_infeasible_cell_is_trained(space, trial_count):
    costs = [network_cost(cell) for cell in sample_cells(space, 100)]
    max_params = np.percentile([cost.params for cost in costs], 20)
    max_multiply_adds = np.percentile([cost.multiply_adds for cost in costs], 20)
    search = Search(
        space,
        max_trials=trial_count,
        max_params=max_params,
        max_multiply_adds=max_multiply_adds,
        constraint=lambda cell: "avg" not in str(cell),
    )
    jobs = run_search(search, lambda cell, steps: cell.params())
    assert len(jobs) == trial_count
    for job in jobs:
        assert job.cell.params() <= max_params
        assert network_cost(job.cell).multiply_adds <= max_multiply_adds
        assert "avg" not in str(job.cell)


def test_an_infeasible_result_is_never_promoted_or_best():
    search = run_constrained_search(Search(UNIT_SQUARE, steps=(1, 4), max_trials=30), 30)
    assert {result.violation for result in search.results if result.job.rung} == {0}
    assert search.best.value == pytest.approx(math.sqrt(0.5), abs=0.05)


def test_constraint_values_are_saved_and_exported_to_a_study(tmp_path):
    search = run_constrained_search(Search(UNIT_SQUARE, steps=1, max_trials=24), 14)
    search.save(tmp_path / "search.jsonl")
    loaded_search = Search.load(tmp_path / "search.jsonl")
    assert run_constrained_search(loaded_search, 10).results == run_constrained_search(search, 10).results
    assert to_study(search).best_value == search.best.value


@pytest.mark.parametrize("value", [math.nan, math.inf])
def test_a_non_finite_constraint_value_is_a_violation(value):
    search = Search(UNIT_SQUARE, steps=1, max_trials=14)
    search.tell(search.ask(), 9.0, constraints={"radius": value})
    assert run_constrained_search(search, 13).best.value < 1
