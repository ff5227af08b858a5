"""The order of levels and rungs under the beam schedule and the budgeted schedule."""

from collections import Counter
from itertools import pairwise

import pytest

from divnas_tune import Search
from search_spaces import PNASSpace
from tests.helpers import compute_score, run_search

SPACE = PNASSpace()


def test_cells_grow_level_by_level_from_trained_parents():
    short_jobs = [job for job in run_search(Search(SPACE, max_trials=100), max_jobs=30) if job.rung == 0]
    growth_jobs = short_jobs[: [job.level for job in short_jobs].index(5) + 1]
    assert {job.level for job in growth_jobs} == {1, 2, 3, 4, 5}
    assert all(earlier.level <= later.level for earlier, later in pairwise(growth_jobs))
    for job in growth_jobs:
        if job.level > 1:
            parents = [parent.cell for parent in growth_jobs if parent.level == job.level - 1]
            assert any(job.cell in SPACE.expand(parent) for parent in parents)


def test_a_beam_without_limits_runs_the_papers_schedule():
    jobs = run_search(Search(SPACE, beam=4, delta=0), worker_count=500)
    short_jobs = [job for job in jobs if job.rung == 0]
    ranked_cells = sorted((job.cell for job in short_jobs), key=lambda cell: -compute_score(cell, 20))
    assert Counter(job.level for job in short_jobs) == {1: 136, 2: 4, 3: 4, 4: 4, 5: 4}
    assert [job.cell for job in jobs if job.rung == 1] == ranked_cells[:8]


def test_a_beam_waits_for_the_results_of_a_level():
    search = Search(SPACE, beam=4)
    assert sum(search.ask() is not None for _ in range(140)) == 136
    assert not search.finished


def test_the_budgeted_schedule_never_waits_for_results():
    search = Search(SPACE, budget=100)
    assert len({str(search.ask().cell) for _ in range(300)}) == 300


def test_idle_workers_do_not_spend_the_budget_of_fixed_promotions():
    jobs = run_search(Search(SPACE, steps=(1, 9), budget=5, promotions=3), worker_count=50)
    assert sum(job.steps == 9 for job in jobs) == 3


@pytest.mark.parametrize("budget", [20, 60])
def test_a_full_result_arrives_within_the_first_tenth_of_the_budget(budget):
    search = Search(SPACE, budget=budget)
    while not (search.best and search.best.steps == 600):
        job = search.ask()
        search.tell(job, compute_score(job.cell))
    assert search.spent <= budget / 10 + 1e-6
