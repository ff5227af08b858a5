"""Whole searches under budgets, trial limits and deadlines. Time is simulated."""

import heapq
import math
from collections import Counter
from typing import NamedTuple

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from divnas_tune import Search
from search_spaces import PNASNET5, NB201Space, PNASSpace, Pool
from tests.helpers import compute_score, describe_jobs, run_search, sample_cells

pytestmark = pytest.mark.slow

PNAS_SPACE = PNASSpace()
NB201_SPACE = NB201Space()
SMALL_SPACES = [PNASSpace(max_blocks=1), Pool(sample_cells(PNAS_SPACE, 7)), Pool([PNASNET5])]


def has_reached_a_limit(search):
    options = search.options
    return search.trial_count == options.max_trials or search.spent >= (options.budget or math.inf) - 1e-6


@settings(max_examples=70)
@given(
    space=st.sampled_from([PNAS_SPACE, NB201_SPACE, *SMALL_SPACES]),
    steps=st.sampled_from([(5,), (1, 2), (2, 20), (1, 3, 9), (1, 3, 9, 27)]),
    limits=st.sampled_from(
        [
            {"budget": 1},
            {"budget": 2},
            {"budget": 4.5},
            {"max_trials": 4},
            {"max_trials": 1},
            {"max_trials": 5},
            {"max_trials": 30},
            {"budget": 6, "max_trials": 20},
        ]
    ),
    options=st.sampled_from([{}, {"delta": 0}, {"delta": 1.1}, {"beam": 2, "delta": 0.5}, {"promotions": 2}]),
    worker_count=st.sampled_from([1, 3, 8, 50]),
    failure_rate=st.sampled_from([0, 0.3]),
)
def test_every_search_ends_within_its_limits_without_duplicates(
    space, steps, limits, options, worker_count, failure_rate
):
    rng = np.random.default_rng(0)

    def evaluate_cell(cell, step_count):
        return math.nan if rng.random() < failure_rate else compute_score(cell, step_count)

    search = Search(space, steps=steps, **limits, **options)
    jobs = run_search(search, evaluate_cell, worker_count)
    full_jobs = [job for job in jobs if job.steps == steps[-1]]
    assert len(set(describe_jobs(jobs))) == len(jobs)
    assert len(jobs) <= limits.get("max_trials", math.inf)
    assert sum(job.steps for job in jobs[:-1]) / steps[-1] < limits.get("budget", math.inf)
    if not full_jobs:  # That is only allowed if every cell of the space has failed.
        assert sum(not result.ok for result in search.results) == len(space.members())
    has_full_result = any(result.ok and result.steps == steps[-1] for result in search.results)
    if space is PNAS_SPACE and not has_full_result:  # Failed full trainings are replaced while possible.
        assert has_reached_a_limit(search)
    if failure_rate:
        return
    successes = {(str(result.cell), result.job.rung) for result in search.results if result.ok}
    assert all((str(job.cell), job.rung - 1) in successes for job in jobs if job.rung)
    assert search.best.steps == steps[-1]
    assert search.best.value == max(compute_score(job.cell, job.steps) for job in full_jobs)
    if space is PNAS_SPACE and "promotions" not in options:
        assert has_reached_a_limit(search)


def test_a_search_without_limits_runs_the_papers_job_counts():
    jobs = run_search(Search(PNAS_SPACE, delta=0), worker_count=200)
    assert Counter(job.rung for job in jobs) == {0: 392, 1: 8}


class Completion(NamedTuple):
    """An event of the simulation. Events are ordered by `end_time`."""

    end_time: float
    job_id: int
    start_time: float


def simulate_search(search, deadline, worker_count, compute_duration):
    """Run `search` on a simulated clock, with `compute_duration(job)` seconds per job. Return the end time."""
    current_time = 0.0
    completions = []
    while True:
        search.plan_time(deadline - current_time, worker_count)
        if len(completions) < worker_count and (job := search.ask()):
            heapq.heappush(
                completions, Completion(current_time + compute_duration(job), job.id, current_time)
            )
        elif completions:
            completion = heapq.heappop(completions)
            current_time = completion.end_time
            job = search.jobs[completion.job_id]
            search.tell(job, compute_score(job.cell), seconds=current_time - completion.start_time)
        else:
            assert search.finished
            return current_time


@settings(max_examples=12)
@given(
    steps=st.sampled_from([(10,), (2, 10), (1, 3, 10)]),
    deadline=st.floats(25, 50),
    worker_count=st.sampled_from([1, 2, 4]),
    start_up_seconds=st.sampled_from([0, 0.5, 2]),
    options=st.sampled_from([{}, {"budget": 1000}, {"max_trials": 10_000}, {"delta": 0.5}]),
)
def test_a_search_ends_on_a_full_training_just_before_the_deadline(
    steps, deadline, worker_count, start_up_seconds, options
):
    search = Search(NB201_SPACE, steps=steps, **options)
    end_time = simulate_search(search, deadline, worker_count, lambda job: start_up_seconds + job.steps)
    assert search.best.steps == 10
    assert search.jobs[-1].steps == 10
    assert deadline - 1.05 * (10 + start_up_seconds) <= end_time <= deadline + 1e-6


def test_a_budget_applies_before_a_distant_deadline():
    search = Search(NB201_SPACE, steps=(2, 10), budget=4)
    simulate_search(search, deadline=1e4, worker_count=2, compute_duration=lambda job: job.steps)
    assert search.best.steps == 10
    assert 4 <= search.spent + 1e-9 < 5


def test_a_trial_limit_applies_before_a_distant_deadline():
    search = Search(NB201_SPACE, steps=(2, 10), max_trials=12)
    simulate_search(search, deadline=1e4, worker_count=2, compute_duration=lambda job: job.steps)
    assert search.best.steps == 10
    assert search.trial_count == 12


@pytest.mark.parametrize(("worker_count", "seed_count", "max_overrun_count"), [(1, 8, 1), (3, 4, 0)])
def test_cells_with_very_different_durations_rarely_overrun(worker_count, seed_count, max_overrun_count):
    rng = np.random.default_rng(0)

    def compute_duration(job):
        return job.steps * job.cell.params() / 6e5 * rng.uniform(0.97, 1.03)

    end_times = []
    for seed in range(seed_count):
        search = Search(NB201_SPACE, steps=(2, 10), seed=seed)
        end_times.append(simulate_search(search, 50, worker_count, compute_duration))
        assert search.best.steps == 10
    assert sum(end_time > 50 for end_time in end_times) <= max_overrun_count
    assert np.mean(end_times) > 45


def test_reported_costs_predict_a_full_training_that_is_slower_than_its_steps_imply():
    search = Search(NB201_SPACE, steps=(2, 10))
    durations_by_steps = {2: 1, 10: 25}
    current_time = 0
    search.plan_time(45)
    while job := search.ask():
        duration = durations_by_steps[job.steps]
        current_time += duration
        search.tell(job, compute_score(job.cell), cost=duration / 25, seconds=duration)
        search.plan_time(45 - current_time)
    assert search.best.steps == 10
    assert 40 <= current_time <= 45


@pytest.mark.parametrize("seed", range(2))
def test_slow_initial_trials_do_not_end_the_search_early(seed):
    def compute_duration(job):
        start_up_seconds = 12 if job.id < 2 else 0
        return job.steps + start_up_seconds

    search = Search(NB201_SPACE, steps=(3, 20), seed=seed)
    assert 68 < simulate_search(search, deadline=90, worker_count=2, compute_duration=compute_duration) <= 90
