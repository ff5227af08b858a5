"""A budget counts the reported costs, always allows one full training, and always ends a search."""

import math
import warnings

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from divnas_tune import Search
from divnas_tune.core.search import ShortResultWarning
from search_spaces import NB201Space, PNASSpace
from tests.helpers import compute_score

SPACE = NB201Space()


def run_search_with_costs(search, compute_cost, worker_count=1, objective=compute_score):
    """Run `search` to its end, reporting `compute_cost(job)` as each job's cost. Return `search`."""
    while not search.finished:
        assert search.trial_count < 500
        while len(search.running) < worker_count and search.ask():
            pass
        job = search.running[0]
        search.tell(job, objective(job.cell, job.steps), cost=compute_cost(job))
    return search


def count_full_jobs(search):
    return sum(job.steps == search.options.steps[-1] for job in search.jobs)


@settings(max_examples=20)
@given(
    steps=st.sampled_from([(1, 30), (1, 5, 25)]),
    worker_count=st.sampled_from([1, 4, 16]),
    short_cost=st.sampled_from([0.2, 0.9, 5.0]),
    beam=st.sampled_from([None, 4]),
)
def test_the_best_result_is_full_whatever_the_initial_jobs_cost(steps, worker_count, short_cost, beam):
    search = Search(SPACE, steps=steps, budget=3, beam=beam)
    run_search_with_costs(search, lambda job: short_cost if job.steps < steps[-1] else 1, worker_count)
    assert search.best.steps == steps[-1]


def test_an_exceeded_budget_promotes_only_the_best_short_result():
    search = Search(SPACE, steps=(1, 30), budget=3, delta=0)
    run_search_with_costs(search, lambda job: 1, worker_count=8)
    *short_results, full_result = search.results
    assert {result.steps for result in short_results} == {1}
    assert full_result.cell == max(short_results, key=lambda result: result.value).cell


def test_the_budget_counts_the_reported_costs():
    search = run_search_with_costs(Search(PNASSpace(), budget=10), lambda job: 3 * job.steps / 600)
    assert 9.999 <= search.spent < 13
    assert count_full_jobs(search) <= 3


def test_cheap_short_trainings_do_not_reduce_the_promotions_under_a_trial_limit():
    search = Search(PNASSpace(), steps=(3, 30), max_trials=36)
    run_search_with_costs(search, lambda job: 0.02 if job.steps == 3 else 1)
    assert count_full_jobs(search) >= 3


@pytest.mark.parametrize("steps", [(10,), (1, 5)])
@pytest.mark.parametrize("cost", [0, 1e-12])
def test_zero_costs_are_charged_as_nominal_costs(steps, cost):
    zero_cost_search = run_search_with_costs(Search(SPACE, steps=steps, budget=3), lambda job: cost)
    default_cost_search = run_search_with_costs(Search(SPACE, steps=steps, budget=3), lambda job: None)
    assert zero_cost_search.jobs == default_cost_search.jobs
    assert zero_cost_search.spent == pytest.approx(0, abs=1e-9)


def test_a_search_ends_when_its_costs_fall_to_zero():
    search = run_search_with_costs(Search(SPACE, steps=1, budget=4), lambda job: 1 if job.id == 0 else 0)
    assert search.trial_count == 11


def test_an_occasional_zero_cost_is_not_charged():
    search = run_search_with_costs(Search(SPACE, steps=1, budget=4), lambda job: 0 if job.id % 2 else 1)
    assert search.spent == 4


def test_a_short_best_result_warns_the_caller_once_the_search_has_finished():
    def fail_full_trainings(cell, steps):
        return math.nan if steps == 10 else compute_score(cell)

    search = Search(SPACE, steps=(1, 10), budget=2)
    search.tell(search.ask(), 1.0)
    with warnings.catch_warnings(action="error"):
        assert search.best.steps == 1
    run_search_with_costs(search, lambda job: None, objective=fail_full_trainings)
    with pytest.warns(ShortResultWarning, match="no training of 10 steps succeeded") as caught_warnings:
        assert search.best.steps == 1
    assert caught_warnings[0].filename.endswith("test_budget.py")
