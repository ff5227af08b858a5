"""The scheduler's arguments, the steps that it reads from reports, and the printed plan."""

import math

import pytest

from divnas_tune import DiversePromotionScheduler, Search
from divnas_tune.integration.ray.plan import describe_plan
from divnas_tune.integration.ray.steps import StepCounter
from search_spaces import PNASSpace


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"max_t": 9, "steps": (1, 9)}, "either max_t"),
        ({"max_t": 0}, "max_t"),
        ({"max_t": 2.5}, "max_t"),
        ({"max_t": 9, "grace_period": 10}, "grace_period=10 must not exceed max_t=9"),
        ({"grace_period": 2}, "grace_period needs max_t"),
        ({"time_attr": "epoch"}, "give max_t"),
        ({"max_t": 9, "mode": "minimize"}, "mode must be 'min' or 'max'"),
    ],
)
def test_invalid_arguments_are_rejected(arguments, message):
    with pytest.raises(ValueError, match=message):
        DiversePromotionScheduler(**arguments)


@pytest.mark.parametrize("name", ["reduction_factor", "brackets"])
def test_an_asha_argument_without_effect_gives_a_warning(name):
    with pytest.warns(UserWarning, match=f"{name}=3 has no effect"):
        scheduler = DiversePromotionScheduler(max_t=1e3, grace_period=10, **{name: 3})
    assert scheduler.build_search_options() == {"max_steps": 1000, "min_steps": 10}


@pytest.mark.parametrize(
    ("key", "times", "expected_steps"),
    [
        ("epoch", [0, 1, 9, 10], [1, 2, 10, 10]),
        ("epoch", [1, 2, math.nan], [1, 2, None]),
        ("steps_run", [0, 0, 1], [None, None, 1]),
        ("time_total_s", [0.4, 7.5, 12.1], [0.4, 7.5, 10]),
    ],
)
def test_a_time_attr_is_converted_to_the_steps_trained(key, times, expected_steps):
    counter = StepCounter(key, max_t=10)
    assert counter.detect_offset({key: times[0]})
    assert [counter.read_step({key: time}) for time in times] == expected_steps


def test_the_plan_names_the_trials_of_each_rung_or_the_time_limit():
    search = Search(PNASSpace(), steps=(1, 30), max_trials=20, promotions=1)
    assert (
        describe_plan(search, None) == "DiverseMBestSearcher plans 19 trials of 1 step, 1 trial of 30 steps."
    )
    search.tell(search.ask(), 0.5)
    assert describe_plan(search, 60) == (
        "DiverseMBestSearcher plans up to 20 trials in 60 s, with rungs at 1, 30 steps (resuming after 1 result)."
    )
    single_rung_search = Search(PNASSpace(), steps=(1,), max_trials=7)
    assert describe_plan(single_rung_search, None) == "DiverseMBestSearcher plans 7 trials."
