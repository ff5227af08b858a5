"""The command's division of a time limit, run by the core's deadline planner on a simulated clock."""

import heapq
from collections import deque
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pytest

from divnas_tune import Search
from divnas_tune.pipeline.defaults import build_settings
from divnas_tune.pipeline.requests import SearchRequest
from divnas_tune.pipeline.time_allocation import (
    MAX_EPOCHS,
    allocate_time,
    compute_final_cost,
    estimate_finalization_seconds,
    plan_final_training,
)
from divnas_tune.utils.timed_jobs import fit_duration_to_deadline
from search_spaces import NB201Space


class Completion(NamedTuple):
    end_time: float
    duration: float
    job_id: int


@pytest.fixture(scope="module")
def settings(digits):
    return replace(build_settings(SearchRequest(), digits, has_gpu=False), training_speed=1e10)


def simulate_timed_search(search, durations, deadline, worker_count, overhead):
    """Run `search` as Tune does, with one queued job, and return the end time. Each job takes `overhead` extra."""
    rng = np.random.default_rng(0)
    durations_by_steps = dict(zip(search.options.steps, durations, strict=True))
    now = 0.0
    completions = []
    queue = deque()
    while True:
        search.plan_time(deadline - now, worker_count, durations=durations_by_steps)
        if not queue and (job := search.ask()):
            queue.append(job)
        if queue and len(completions) < worker_count:
            job = queue.popleft()
            remaining_seconds = deadline - now - overhead
            duration = overhead + fit_duration_to_deadline(
                durations[job.rung], remaining_seconds, is_full=job.rung == 1
            )
            heapq.heappush(completions, Completion(now + duration, duration, job.id))
        elif completions:
            now, duration, job_id = heapq.heappop(completions)
            search.tell(search.jobs[job_id], rng.random(), seconds=duration)
        else:
            return now


@pytest.mark.parametrize(
    ("worker_count", "seconds", "trade_off", "overhead", "promotions", "max_trials"),
    [
        (1, 120, None, 0.0, None, None),
        (1, 900, "params", 2.0, None, None),
        (2, 120, "params", 0.5, None, None),
        (2, 900, None, 1.0, None, None),
        (8, 120, None, 2.0, None, None),
        (8, 120, "params", 1.5, None, None),
        (4, 60, None, 0.5, 1, None),
        (2, 120, None, 0.3, None, 12),
    ],
)
def test_a_timed_search_runs_its_planned_full_trainings_and_ends_at_its_deadline(
    settings, digits, worker_count, seconds, trade_off, overhead, promotions, max_trials
):
    search_options = {**settings.search_options, "promotions": promotions}
    settings = replace(settings, trade_off=trade_off, search_options=search_options)
    settings, full_count = allocate_time(settings, digits, seconds, worker_count, max_trials)
    durations = settings.trial_durations
    deadline = seconds - estimate_finalization_seconds(settings, digits)
    search = Search(NB201Space(), steps=(1, 20), promotions=full_count, max_trials=max_trials)
    end_time = simulate_timed_search(search, durations, deadline, worker_count, overhead)
    full_durations = [result.seconds - overhead for result in search.results if result.job.rung]
    short_seconds = sum(result.seconds for result in search.results if not result.job.rung)
    assert search.finished
    assert end_time == pytest.approx(deadline)
    assert len(full_durations) == full_count
    assert min(full_durations) > 0.5 * durations.full
    assert np.mean(full_durations) > 0.95 * durations.full
    assert short_seconds > 0.2 * worker_count * deadline
    assert search.options.max_trials == max_trials
    assert search.trial_count <= (max_trials or np.inf)


@pytest.mark.parametrize(("worker_count", "seconds"), [(1, 120), (2, 600), (8, 300)])
def test_trials_end_with_two_or_more_full_trainings_when_the_final_training_starts(
    settings, digits, worker_count, seconds
):
    settings = plan_final_training(settings, digits, seconds, worker_count * settings.training_speed)
    settings, full_count = allocate_time(settings, digits, seconds, worker_count, None)
    deadline = seconds - estimate_finalization_seconds(settings, digits) - settings.final_plan.seconds
    search = Search(NB201Space(), steps=(1, 20), promotions=full_count)
    assert simulate_timed_search(
        search, settings.trial_durations, deadline, worker_count, 0.3
    ) == pytest.approx(deadline)
    assert sum(job.rung for job in search.jobs) == max(worker_count, 2)
    trial_spec = settings.build_trial_spec(digits)
    config = {"cell": "conv3(1)+id(1)"}
    assert trial_spec.build_recipe(config) == trial_spec.build_full_recipe(config)
    assert settings.final_plan.seconds > 0.7 * seconds


def test_a_short_search_has_no_final_training_even_when_it_is_extended(settings, digits):
    settings = plan_final_training(settings, digits, 30, 2e10)
    started_settings = allocate_time(settings, digits, 30, 2, None).settings
    assert plan_final_training(started_settings, digits, 600, 2e10).final_plan is None


@pytest.mark.parametrize("seconds", [600, 7200, 360_000])
def test_the_final_training_never_exceeds_the_epoch_limit(settings, digits, seconds):
    plan = plan_final_training(settings, digits, seconds, 5e10).final_plan
    image_count = plan.speed * plan.seconds / compute_final_cost(plan, digits)
    assert image_count / len(digits.train) == pytest.approx(0.8 * MAX_EPOCHS, abs=0.201 * MAX_EPOCHS)
