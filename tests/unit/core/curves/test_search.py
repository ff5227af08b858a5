"""Searches that get a report after every step."""

import math
import zlib

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.spatial.distance import pdist

from divnas_tune import Search
from search_spaces import ConfigSpace, Number

SPACE = ConfigSpace({"x": Number(0, 1), "y": Number(0, 1)})
MAX_STEPS = 50


def compute_value(cell, step):
    return 1 - (cell.values["x"] - 0.3) ** 2 - (cell.values["y"] - 0.6) ** 2 - 0.1 / step


def compute_noise(cell, step):
    return zlib.crc32(f"{cell}{step}".encode()) / 2**32


def train_job(search, job, objective=compute_value):
    for step in range(job.resume_step + 1, job.steps + 1):
        if not search.report(job, step, objective(job.cell, step)):
            break
    return step


def run_job(search, job, objective=compute_value):
    search.tell(job, objective(job.cell, train_job(search, job, objective)))


def run_search(search, objective=compute_value, job_count=math.inf):
    while len(search.jobs) < job_count and (job := search.ask()):
        run_job(search, job, objective)
    return search


def list_full_results(search):
    return [result for result in search.results if result.job.steps == MAX_STEPS]


def start_full_job(search):
    while (job := search.ask()).steps < MAX_STEPS:
        run_job(search, job)
    return job


@pytest.mark.parametrize("continuation", [True, False])
def test_promotions_resume_only_with_continuation_and_cost_their_steps(continuation):
    search = run_search(Search(SPACE, max_steps=MAX_STEPS, continuation=continuation, budget=6))
    last_steps = {}
    for result in search.results:
        assert result.job.resume_step == (last_steps.get(result.cell, 0) if continuation else 0)
        assert result.cost == (result.steps - result.job.resume_step) / MAX_STEPS
        last_steps[result.cell] = result.steps
    assert {1, 4, MAX_STEPS} <= {result.steps for result in search.results}
    assert search.spent == pytest.approx(6, abs=0.6)
    assert (search.best.steps, search.best.value) == (MAX_STEPS, pytest.approx(0.998, abs=0.01))


@settings(max_examples=25)
@given(st.integers(1, 40), st.integers(1, 40), st.integers(1, 14), st.integers(1, 4), st.booleans())
def test_max_trials_counts_cells_and_a_training_always_finishes(
    max_steps, min_steps, max_trials, workers, reports
):
    min_steps = min(min_steps, max_steps)
    search = Search(SPACE, max_steps=max_steps, min_steps=min_steps, max_trials=max_trials, continuation=True)
    while not search.finished:
        jobs = list(filter(None, (search.ask() for _ in range(workers))))
        assert jobs
        for job in jobs:
            run_job(search, job) if reports else search.tell(job, compute_value(job.cell, job.steps))
    assert len({job.cell for job in search.jobs}) == search.trial_count == max_trials
    assert min(result.steps for result in search.results) >= min_steps
    assert search.best.steps == max_steps


@pytest.mark.parametrize("objective", [compute_value, compute_noise])
def test_every_cell_starts_although_the_planned_number_of_full_trainings_changes(objective):
    for max_trials in (7, 9, 30):
        search = run_search(Search(SPACE, max_steps=8, continuation=True, max_trials=max_trials), objective)
        assert search.trial_count == max_trials
        assert search.jobs[-1].steps == 8


@pytest.mark.parametrize(("max_trials", "deadline_seconds"), [(None, 300), (1000, 300), (20, 10_000)])
def test_a_deadline_is_met_and_does_not_add_to_the_work_of_a_trial_limit(max_trials, deadline_seconds):
    search = Search(SPACE, max_steps=MAX_STEPS, continuation=True, max_trials=max_trials)
    elapsed_seconds = 0
    while search.plan_time(deadline_seconds - elapsed_seconds) or (job := search.ask()):
        step = train_job(search, job)
        search.tell(job, compute_value(job.cell, step), seconds=step - job.resume_step)
        elapsed_seconds += step - job.resume_step
    assert search.best.steps == MAX_STEPS
    assert elapsed_seconds <= 300
    assert elapsed_seconds > 250 or search.trial_count == max_trials


def test_short_trainings_are_not_spent_on_near_duplicates():
    space = ConfigSpace(dict.fromkeys("xyzuvw", Number(0, 1)))
    search = run_search(Search(space, max_steps=MAX_STEPS, max_trials=23))
    assert pdist([list(job.cell.values.values()) for job in search.jobs if job.rung == 0]).min() > 0.2


def test_unstable_early_ranks_move_the_budget_to_full_trainings():
    short_costs = []
    for objective in (compute_value, compute_noise):
        search = run_search(Search(SPACE, max_steps=MAX_STEPS, continuation=True, budget=8), objective)
        short_costs.append(search.spent - sum(result.cost for result in list_full_results(search)))
    assert short_costs[1] < short_costs[0] / 1.5


@pytest.mark.parametrize(
    ("options", "expected_stop"),
    [
        ({"max_steps": MAX_STEPS, "max_trials": 60}, True),
        ({"steps": (4, MAX_STEPS), "budget": 6}, True),
        ({"steps": (4, MAX_STEPS), "max_trials": 40}, False),
        ({"steps": (4, MAX_STEPS), "budget": 6, "promotions": 3}, False),
    ],
)
def test_a_hopeless_full_training_stops_only_after_another_has_finished(options, expected_stop):
    search = Search(SPACE, **options)
    run_job(search, start_full_job(search), lambda cell, step: -1 - 0.1 / step)
    run_job(search, start_full_job(search), lambda cell, step: -0.9 - 0.01 / step - 0.3 * (step > 6))
    first_result, second_result = list_full_results(search)
    assert first_result.steps == MAX_STEPS
    assert second_result.is_stopped == expected_stop
    assert (second_result.steps < MAX_STEPS / 2) == expected_stop
    assert search.best == first_result


def test_races_end_after_a_warm_up_whose_values_are_noise():
    def objective(cell, step):
        return compute_noise(cell, step) if step <= 8 else compute_value(cell, step)

    search = run_search(Search(SPACE, max_steps=MAX_STEPS, continuation=True, budget=12), objective)
    stop_steps = [result.steps for result in list_full_results(search) if result.is_stopped]
    assert len(stop_steps) >= 8
    assert 8 < np.median(stop_steps) < MAX_STEPS / 2


def test_a_trailing_curve_that_catches_up_is_not_stopped():
    search = Search(SPACE, steps=(4, MAX_STEPS), budget=6)
    run_job(search, start_full_job(search), lambda cell, step: 1 - 0.1 / step)
    run_job(search, start_full_job(search), lambda cell, step: 0.3 * math.log(step) - 0.1)
    assert search.best == search.results[-1]


@pytest.mark.parametrize("seed", range(3))
def test_promotions_leave_a_region_that_diverges_late(seed):
    def objective(cell, step):
        return math.nan if cell.values["x"] > 0.8 and step > 30 else cell.values["x"] - 1 / step

    search = run_search(
        Search(SPACE, max_steps=MAX_STEPS, continuation=True, budget=10, seed=seed), objective
    )
    assert search.best.steps == MAX_STEPS
    assert sum(not result.ok for result in search.results) <= 4


def test_a_cell_whose_full_training_failed_is_not_the_best_short_result():
    search = Search(SPACE, max_steps=MAX_STEPS, max_trials=6)
    job = start_full_job(search)
    assert search.best.cell == job.cell
    search.tell(job, math.nan)
    assert search.best.cell != job.cell


def test_steps_outside_the_training_are_rejected():
    search = Search(SPACE, max_steps=MAX_STEPS, continuation=True, max_trials=1)
    job = start_full_job(search)
    with pytest.raises(ValueError, match=r"must exceed job\.resume_step=4, got 1"):
        search.report(job, 1, 0.5)
    with pytest.raises(ValueError, match="step=500 is beyond a full training of 50 steps"):
        search.tell(job, 0.5, step=500)
    assert search.running == (job,)


def test_a_stopped_training_is_never_the_best_result():
    search = Search(SPACE, steps=(4, MAX_STEPS), budget=6)
    run_job(search, start_full_job(search))
    search.tell(start_full_job(search), 100, step=10)
    assert search.best.steps == MAX_STEPS


def test_a_training_that_ends_by_itself_is_a_full_result_and_is_not_resumed():
    search = Search(SPACE, max_steps=MAX_STEPS, continuation=True, max_trials=12)
    job = search.ask()
    search.tell(job, 100, step=2, is_final=True)
    run_search(search)
    assert search.best.job == job
    assert [other for other in search.jobs if other.cell == job.cell] == [job]


def test_a_promotion_resumes_from_an_older_checkpoint():
    search = Search(SPACE, max_steps=MAX_STEPS, continuation=True, max_trials=1)
    search.tell(search.ask(), 1, checkpoint_step=3)
    assert search.ask().resume_step == 3


@pytest.mark.parametrize("method", ["save", "keep_journal"])
def test_a_loaded_search_continues_exactly(tmp_path, method):
    def objective(cell, step):
        return compute_value(cell, step) + 0.02 * compute_noise(cell, step)

    search = Search(SPACE, max_steps=MAX_STEPS, continuation=True, budget=5)
    search.keep_journal(tmp_path / "keep_journal")
    run_search(search, objective, job_count=25)
    job = search.ask()
    assert search.report(job, job.resume_step + 0.5, objective(job.cell, 1))
    search.save(tmp_path / "save")
    loaded = Search.load(tmp_path / method)
    for resumed in (search, loaded):
        run_job(resumed, job, objective)
        run_search(resumed, objective)
    assert loaded.results == search.results
    assert list(map(loaded.get_curve, loaded.jobs)) == list(map(search.get_curve, search.jobs))


def test_a_long_curve_is_thinned_in_memory_and_in_the_journal(tmp_path):
    search = Search(SPACE, steps=(10_000,), max_trials=1)
    search.keep_journal(tmp_path / "search.jsonl")
    run_search(search)
    steps = [report.step for report in search.get_curve(search.jobs[0])]
    assert steps[:3] == [1, 2, 3]
    assert steps[-1] == 10_000
    assert len(steps) < len((tmp_path / "search.jsonl").read_text().splitlines()) < 100
    assert Search.load(tmp_path).get_curve(search.jobs[0]) == search.get_curve(search.jobs[0])


def test_a_retried_job_replaces_its_later_reports():
    search = Search(SPACE, steps=(9,))
    job = search.ask()
    for step, value in [(1, 1), (2, 2), (3, 3), (2, math.inf)]:
        search.report(job, step, value)
    np.testing.assert_equal(
        [tuple(report) for report in search.get_curve(job)], [(1, (1,)), (2, (math.nan,))]
    )


def test_one_rung_records_the_step_and_cost_at_which_another_scheduler_stopped():
    search = Search(SPACE, steps=(1,), max_trials=2)
    for last_step in (20, 2):
        job = search.ask()
        assert all(search.report(job, step, step) for step in range(1, last_step + 1))
        search.tell(job, last_step)
    assert [(result.steps, result.cost) for result in search.results] == [(20, 1), (2, 0.1)]


@pytest.mark.parametrize("seed", range(3))
def test_several_objectives_finish_a_leader_of_the_first(seed):
    search = Search(SPACE, mode=("max", "min"), steps=(1, MAX_STEPS), budget=2.5, seed=seed)
    run_search(search, lambda cell, step: (cell.values["x"] * cell.values["y"], cell.values["x"]))
    short_values = [result.value for result in search.results if result.job.steps == 1]
    assert search.best.value >= np.quantile(short_values, 0.9)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"max_steps": 10, "steps": (1, 10)}, "either steps"),
        ({"max_steps": 0}, "max_steps must be a whole number"),
        ({"max_steps": 10, "min_steps": 11}, "must not exceed max_steps"),
        ({"min_steps": 2}, "min_steps needs max_steps"),
        ({"max_steps": 10, "beam": 4}, "beam needs fixed rungs"),
        ({"continuation": "yes"}, "continuation must be True or False"),
    ],
)
def test_invalid_options_are_named(options, message):
    with pytest.raises(ValueError, match=message):
        Search(SPACE, **options)


@pytest.mark.parametrize("step", [0, -1, math.nan, math.inf])
def test_an_invalid_step_is_rejected_and_not_recorded(step):
    search = Search(SPACE, max_steps=10)
    job = search.ask()
    with pytest.raises(ValueError, match="step counts the steps trained"):
        search.report(job, step, 1)
    assert search.get_curve(job) == ()
