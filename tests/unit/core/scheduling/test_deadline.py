"""`DeadlinePlanner`, with injected durations and remaining times in place of a clock."""

import pytest

from divnas_tune import Search
from divnas_tune.core.history import History
from divnas_tune.core.jobs import Job
from divnas_tune.core.result_validation import build_result
from divnas_tune.core.scheduling.deadline import DURATION_SAFETY_FACTOR, Deadline, DeadlinePlanner
from search_spaces import NB201Space

SHORT_RUNG = 0
FULL_RUNG = 1


@pytest.fixture
def history():
    """An empty history whose full training has ten times the steps of a short one."""
    return History(steps=(1, 10), signs=(1,))


def start_job(history, cell, rung_index):
    job = Job(len(history.jobs), cell, history.rungs[rung_index].steps, rung_index, level=1)
    history.start_job(job)
    return job


def finish_job(history, job, seconds, value=1.0):
    history.finish_job(
        build_result(job, value, 1, cost=history.rungs[job.rung].nominal_cost, seconds=seconds)
    )


def add_result(history, cell, rung_index, seconds, value=1.0):
    finish_job(history, start_job(history, cell, rung_index), seconds, value)


def create_planner(history, remaining_seconds, worker_count=1, fixed_durations=None):
    return DeadlinePlanner(Deadline(remaining_seconds, worker_count, fixed_durations), history)


def test_any_job_fits_until_a_duration_is_known(history):
    add_result(history, "a", SHORT_RUNG, seconds=None)
    planner = create_planner(history, remaining_seconds=0.01)
    assert planner.compute_budget_state() is None
    assert planner.fits_deadline(SHORT_RUNG)
    assert planner.has_time_for_full_training()
    assert planner.get_eligible_mask() == slice(None)


def test_no_job_fits_after_the_deadline(history):
    planner = create_planner(history, remaining_seconds=0)
    assert not planner.fits_deadline(SHORT_RUNG)
    assert not planner.has_time_for_full_training()


@pytest.mark.parametrize("worker_count", [1, 3])
def test_the_remaining_time_of_all_workers_becomes_a_budget(history, worker_count):
    add_result(history, "a", SHORT_RUNG, seconds=2)
    budget_state = create_planner(history, 100, worker_count).compute_budget_state()
    safety_margin = DURATION_SAFETY_FACTOR - 1
    assert budget_state.job_costs == pytest.approx([0.1, 1])
    assert budget_state.committed_costs == pytest.approx([0.1, 0])
    assert budget_state.remaining_budget == pytest.approx(worker_count * (100 / 20 - safety_margin))
    assert budget_state.final_job_count == worker_count


@pytest.mark.parametrize(("elapsed_seconds", "pending_seconds"), [(0, 20), (15, 5), (30, 0)])
def test_a_running_job_reserves_only_its_remaining_duration(history, elapsed_seconds, pending_seconds):
    add_result(history, "a", SHORT_RUNG, seconds=2)
    deadline = Deadline(remaining_seconds=100 + elapsed_seconds)
    start_job(history, "a", FULL_RUNG)
    deadline.record_job_starts(history)
    deadline.remaining_seconds = 100
    budget_state = DeadlinePlanner(deadline, history).compute_budget_state()
    assert budget_state.remaining_budget == pytest.approx((100 - pending_seconds) / 20)


@pytest.mark.parametrize(
    ("remaining_seconds", "expected"), [(23.2, [True, True]), (23, [False, True]), (20.9, [False, False])]
)
def test_a_job_fits_if_its_promotion_finishes_with_a_safety_margin(history, remaining_seconds, expected):
    add_result(history, "a", SHORT_RUNG, seconds=2)
    planner = create_planner(history, remaining_seconds)
    assert [planner.fits_deadline(SHORT_RUNG), planner.fits_deadline(FULL_RUNG)] == expected


def test_the_first_full_training_is_attempted_even_if_predicted_to_be_late(history):
    add_result(history, "a", SHORT_RUNG, seconds=2)
    assert create_planner(history, remaining_seconds=1).has_time_for_full_training()


@pytest.mark.parametrize(("remaining_seconds", "expected"), [(4.9, False), (5.1, True)])
def test_a_later_full_training_uses_the_measured_duration_ratio(history, remaining_seconds, expected):
    add_result(history, "promoted", SHORT_RUNG, seconds=2)
    add_result(history, "fast", SHORT_RUNG, seconds=1)
    add_result(history, "slow", SHORT_RUNG, seconds=3)
    add_result(history, "promoted", FULL_RUNG, seconds=10)
    assert create_planner(history, remaining_seconds).has_time_for_full_training() == expected


@pytest.mark.parametrize(
    ("remaining_seconds", "expected_mask"),
    [(100, [True, True, True]), (30.5, [True, True, False]), (1, [False, True, False])],
)
def test_eligible_cells_finish_in_time_or_are_the_fastest(history, remaining_seconds, expected_mask):
    for cell, seconds in {"medium": 2, "fast": 1, "slow": 3}.items():
        add_result(history, cell, SHORT_RUNG, seconds)
    assert create_planner(history, remaining_seconds).get_eligible_mask().tolist() == expected_mask


def test_the_start_up_time_of_a_worker_is_not_attributed_to_its_first_cell(history):
    deadline = Deadline(remaining_seconds=60)
    for job_id, seconds in enumerate([11, 2, 2]):
        job = start_job(history, f"cell {job_id}", SHORT_RUNG)
        deadline.record_job_starts(history)
        finish_job(history, job, seconds)
    assert DeadlinePlanner(deadline, history).get_eligible_mask().tolist() == [True, True, True]
    assert create_planner(history, remaining_seconds=60).get_eligible_mask().tolist() == [False, True, True]


def test_the_best_promotable_cells_set_the_duration_of_a_full_training(history):
    for index in range(4):
        add_result(history, f"fast {index}", SHORT_RUNG, seconds=1, value=0.0)
        add_result(history, f"slow {index}", SHORT_RUNG, seconds=3, value=1.0)
    budget_state = create_planner(history, remaining_seconds=300).compute_budget_state()
    assert budget_state.job_costs == pytest.approx([2 / 30, 1])


@pytest.mark.parametrize(("remaining_seconds", "expected"), [(19, False), (21, True)])
def test_a_failed_full_training_bounds_the_duration_of_the_next(history, remaining_seconds, expected):
    add_result(history, "a", SHORT_RUNG, seconds=3)
    add_result(history, "b", SHORT_RUNG, seconds=3)
    add_result(history, "a", FULL_RUNG, seconds=20, value=None)
    assert create_planner(history, remaining_seconds).has_time_for_full_training() == expected


def test_a_rung_without_durations_scales_those_of_a_higher_rung(history):
    add_result(history, "a", SHORT_RUNG, seconds=None)
    add_result(history, "a", FULL_RUNG, seconds=20)
    assert create_planner(history, 100).compute_budget_state().job_costs == pytest.approx([0.1, 1])


def test_a_queued_job_starts_when_it_gets_a_worker(history):
    deadline = Deadline(remaining_seconds=100, fixed_durations=(2, 20))
    short_job = start_job(history, "a", SHORT_RUNG)
    start_job(history, "b", FULL_RUNG)
    deadline.record_job_starts(history)
    assert DeadlinePlanner(deadline, history).compute_budget_state().remaining_budget == (100 - 22) / 20
    finish_job(history, short_job, seconds=2)
    deadline.remaining_seconds = 90
    deadline.record_job_starts(history)
    assert DeadlinePlanner(deadline, history).compute_budget_state().remaining_budget == (90 - 20) / 20


def test_fixed_durations_gain_the_median_overhead_of_the_short_trainings(history):
    for index, seconds in enumerate([9, 3, 3]):
        add_result(history, f"cell {index}", SHORT_RUNG, seconds)
    planner = create_planner(history, 100, fixed_durations=(2, 29))
    assert planner.compute_budget_state().job_costs == pytest.approx([0.1, 1])
    assert planner.get_eligible_mask() == slice(None)


@pytest.mark.parametrize(("remaining_seconds", "expected_budget"), [(29, 0), (31, 11 / 20)])
def test_a_timed_full_training_occupies_a_remainder_that_is_too_short_for_another(
    history, remaining_seconds, expected_budget
):
    start_job(history, "a", FULL_RUNG)
    planner = create_planner(history, remaining_seconds, fixed_durations=(2, 20))
    assert planner.compute_budget_state().remaining_budget == expected_budget
    assert planner.has_time_for_full_training() == (expected_budget > 0)


def test_a_timed_search_gets_one_full_training_even_after_its_deadline():
    search = Search(NB201Space(), steps=(1, 10))
    search.plan_time(-1, workers=2, durations={1: 2, 10: 20})
    job = search.ask()
    assert job.steps == 10
    assert search.ask() is None
    search.tell(job, 1.0, seconds=0.2)
    assert search.finished


def test_invalid_times_are_rejected():
    search = Search(NB201Space())
    with pytest.raises(ValueError, match="seconds must be a number"):
        search.plan_time("2m")
    with pytest.raises(ValueError, match="durations must map the steps of each rung"):
        search.plan_time(60, durations={1: 5})
    with pytest.raises(ValueError, match=r"durations\[\d+\] must be a finite number above 0"):
        search.plan_time(60, durations=dict.fromkeys(search.options.steps, 0))
    with pytest.raises(ValueError, match="seconds must be finite"):
        search.tell(search.ask(), 1.0, seconds=-1)
