"""`BudgetAllocation`, on histories that are built directly, without sampling."""

import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from divnas_tune.core.history import BudgetState, History, compute_rung_correlation
from divnas_tune.core.jobs import Job
from divnas_tune.core.options import Options
from divnas_tune.core.result_validation import build_result
from divnas_tune.core.scheduling.budget_allocation import PAPER_PROMOTION_COUNT, BudgetAllocation

STEPS = (1, 10)


def create_history(steps=STEPS, fidelity_coefficient=1.0):
    history = History(steps, signs=(1,))
    history.rung_correlation = compute_rung_correlation(fidelity_coefficient)
    return history


def add_jobs(history, rung_index, count, *, value=1.0, cost=None, given=False, is_running=False):
    """Start `count` jobs at `rung_index`, and finish them with `value` and `cost` unless `is_running`."""
    rung = history.rungs[rung_index]
    for _ in range(count):
        job_id = len(history.jobs)
        job = Job(job_id, f"cell {job_id}", rung.steps, rung_index, level=1, given=given)
        history.start_job(job)
        if not is_running:
            history.finish_job(build_result(job, value, 1, cost=rung.nominal_cost if cost is None else cost))


def allocate_jobs(history, max_short_count=math.inf, **keywords):
    options = Options(steps=tuple(rung.steps for rung in history.rungs), **keywords)
    return BudgetAllocation(options, history, history.compute_budget_state(options.budget), max_short_count)


@pytest.mark.parametrize(
    ("fidelity_coefficient", "expected_counts"), [(0.25, [200, 80]), (1, [500, 50]), (3, [750, 25])]
)
def test_short_trainings_get_the_optimal_fraction_of_the_budget(fidelity_coefficient, expected_counts):
    history = create_history(fidelity_coefficient=fidelity_coefficient)
    assert allocate_jobs(history, budget=100).remaining_jobs == expected_counts


@pytest.mark.parametrize(("fidelity_coefficient", "expected_counts"), [(0, [100, 50]), (100, [500, 10])])
def test_each_fidelity_keeps_a_sixth_of_the_budget(fidelity_coefficient, expected_counts):
    history = create_history(fidelity_coefficient=fidelity_coefficient)
    assert allocate_jobs(history, budget=60).remaining_jobs == expected_counts


def test_lower_rungs_share_their_fraction_of_the_budget_evenly():
    assert allocate_jobs(create_history(steps=(1, 5, 25)), budget=100).remaining_jobs == [625, 125, 50]


def test_a_second_objective_halves_the_fidelity_coefficient():
    history = create_history(fidelity_coefficient=2)
    assert allocate_jobs(history, budget=100, mode=("max", "min")).remaining_jobs == [500, 50]


def test_a_single_rung_rounds_the_budget_up():
    assert allocate_jobs(create_history(steps=(10,)), budget=4.2).remaining_jobs == [5]


def test_started_jobs_count_toward_the_totals():
    history = create_history()
    add_jobs(history, 0, 20)
    add_jobs(history, 1, 2, is_running=True)
    allocation = allocate_jobs(history, budget=10)
    assert allocation.remaining_jobs == [30, 3]
    assert allocation.total_jobs == [50, 5]


def test_external_results_use_neither_budget_nor_trials():
    history = create_history()
    add_jobs(history, 0, 20, given=True)
    assert allocate_jobs(history, budget=10, max_trials=55).remaining_jobs == [50, 5]


def test_measured_costs_replace_the_nominal_costs():
    history = create_history()
    add_jobs(history, 0, 5, cost=0.2)
    assert allocate_jobs(history, budget=20).total_jobs == [50, 5]


def test_under_a_trial_limit_the_split_ignores_measured_costs():
    history = create_history()
    add_jobs(history, 0, 5, cost=0.001)
    assert allocate_jobs(history, max_trials=55).total_jobs == [50, 5]


def test_under_a_trial_limit_zero_correlation_at_most_doubles_the_full_trainings():
    prior_allocation = allocate_jobs(create_history(fidelity_coefficient=1.4), max_trials=100)
    uncorrelated_allocation = allocate_jobs(create_history(fidelity_coefficient=0), max_trials=100)
    assert prior_allocation.total_jobs == [93, 7]
    assert uncorrelated_allocation.total_jobs == [88, 12]


def test_fixed_promotions_leave_the_remaining_budget_to_short_trainings():
    assert allocate_jobs(create_history(), budget=10, promotions=2).remaining_jobs == [80, 2]


def test_a_trial_limit_reserves_a_short_training_for_each_fixed_promotion():
    assert allocate_jobs(create_history(), max_trials=7, promotions=5).remaining_jobs == [4, 3]


def test_without_limits_the_counts_are_those_of_the_paper():
    assert allocate_jobs(create_history(), max_short_count=392).remaining_jobs == [392, 8]


@pytest.mark.parametrize(
    ("failure_count", "expected_count"), [(1, 1), (PAPER_PROMOTION_COUNT, 1), (PAPER_PROMOTION_COUNT + 1, 0)]
)
def test_a_failed_fixed_promotion_is_replaced_a_bounded_number_of_times(failure_count, expected_count):
    history = create_history()
    add_jobs(history, 0, 20)
    add_jobs(history, 1, failure_count, value=None)
    assert allocate_jobs(history, max_short_count=20, promotions=1).remaining_jobs == [0, expected_count]


def test_an_exceeded_budget_still_allows_the_first_full_training():
    history = create_history()
    add_jobs(history, 0, 4, cost=1)
    allocation = allocate_jobs(history, budget=3)
    assert allocation.is_over_budget
    assert allocation.remaining_jobs == [0, 1]
    assert not allocation.fits_budget(0)
    assert allocation.fits_budget(1)


@pytest.mark.parametrize(("full_cost", "expected_count"), [(0.9, 0), (1.1, 0), (0.5, 1)])
def test_a_negligible_remainder_of_the_budget_starts_no_full_training(full_cost, expected_count):
    history = create_history()
    add_jobs(history, 0, 20)
    add_jobs(history, 1, 1, cost=full_cost)
    assert allocate_jobs(history, budget=3).remaining_jobs[1] == expected_count


@pytest.mark.parametrize(("max_trials", "expected"), [(2, [False, True, True]), (3, [True, True, True])])
def test_a_job_fits_only_if_trials_remain_for_its_promotions(max_trials, expected):
    allocation = allocate_jobs(create_history(steps=(1, 3, 9)), max_trials=max_trials)
    assert [allocation.fits_budget(rung_index) for rung_index in range(3)] == expected


@pytest.mark.parametrize(("final_job_count", "expected_counts"), [(1, [25, 2]), (4, [5, 4]), (8, [5, 4])])
def test_under_a_deadline_each_worker_ends_on_a_full_training_if_affordable(final_job_count, expected_counts):
    budget_state = BudgetState([0.1, 1.0], [0.0, 0.0], remaining_budget=4.55, final_job_count=final_job_count)
    allocation = BudgetAllocation(Options(steps=STEPS), create_history(), budget_state, math.inf)
    assert allocation.remaining_jobs == expected_counts


@given(
    steps=st.sampled_from([(1, 2), (1, 30), (1, 3, 9), (1, 3, 9, 27)]),
    fidelity_coefficient=st.floats(0, 10),
    budget=st.floats(2, 200),
    max_trials=st.integers(4, 500),
)
def test_any_allocation_has_a_full_training_and_meets_the_trial_limit(
    steps, fidelity_coefficient, budget, max_trials
):
    allocation = allocate_jobs(
        create_history(steps, fidelity_coefficient), budget=budget, max_trials=max_trials
    )
    assert allocation.total_jobs[-1] >= 1
    assert sum(allocation.total_jobs) <= max_trials
