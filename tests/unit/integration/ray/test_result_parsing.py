"""How the searcher derives a result from a trial's reports."""

import math

import pytest

from divnas_tune import DiverseMBestSearcher, Search
from tests.helpers import compute_score, run_searcher_without_ray

OBJECTIVE = {"metric": "accuracy", "mode": "max"}


def build_reports(config, report_count=None):
    return [{"accuracy": compute_score(config["cell"])}] * (report_count or config["steps"])


def run_trial(searcher, reports):
    run_searcher_without_ray(searcher, lambda config: reports, max_trials=1)


def test_the_result_is_the_last_reported_value():
    searcher = DiverseMBestSearcher(**OBJECTIVE)
    run_trial(searcher, [{"accuracy": 9}, {"accuracy": 2}, {"accuracy": None}, {"other": 1}])
    run_trial(searcher, [{"accuracy": 9}, {"accuracy": math.nan}, {"other": 1}])
    assert [result.error for result in searcher.results] == [None, "the result was nan"]
    assert searcher.best.value == 2


@pytest.mark.parametrize(("steps", "completed_steps"), [((3, 30), 1), ((3, 30), 2), ((1, 30), 1)])
def test_a_full_trial_that_exits_at_its_start_fails(tmp_path, steps, completed_steps):
    """With a lowest rung of one step, only a later trial shows that the trainable reports every step."""
    full_configs = []

    def exit_first_full_trial_early(config):
        if config["full"]:
            full_configs.append(config)
        if full_configs == [config]:
            return [{"accuracy": 9}] * completed_steps
        return build_reports(config)

    journal = tmp_path / "journal"
    searcher = DiverseMBestSearcher(steps=steps, promotions=3, max_trials=9, journal=journal, **OBJECTIVE)
    run_searcher_without_ray(searcher, exit_first_full_trial_early)
    [failed_result] = [result for result in searcher.results if result.error]
    assert failed_result.steps == completed_steps
    assert f"after {completed_steps} of its 30 steps" in failed_result.error
    assert searcher.best.steps == 30
    assert searcher.best.value < 9
    assert Search.load(journal).best.value == searcher.best.value


def test_an_early_stopped_trial_records_its_actual_steps_and_cost():
    searcher = DiverseMBestSearcher(steps=(3, 30), max_trials=6, **OBJECTIVE)
    run_searcher_without_ray(searcher, lambda config: build_reports(config, min(config["steps"], 12)))
    assert searcher.best.steps == 12
    assert searcher.best.config["steps"] == 30
    assert searcher.search.best.cost == pytest.approx(0.4)


@pytest.mark.parametrize("count_reports", [lambda steps: 1, lambda steps: steps // 5])
def test_infrequent_reports_count_as_a_complete_training(count_reports):
    searcher = DiverseMBestSearcher(steps=(10, 30), max_trials=6, **OBJECTIVE)
    run_searcher_without_ray(searcher, lambda config: build_reports(config, count_reports(config["steps"])))
    assert searcher.best.steps == 30
    assert searcher.search.best.cost == 1
    assert not any(result.error for result in searcher.results)


def test_a_single_report_gives_a_warning_if_it_may_be_an_early_exit():
    searcher = DiverseMBestSearcher(steps=(1, 50), max_trials=6, **OBJECTIVE)
    with pytest.warns(UserWarning, match="50 steps reported once.*report 'steps_run'") as caught_warnings:
        run_searcher_without_ray(searcher, lambda config: build_reports(config, 1))
    assert len(caught_warnings) == 1
    assert searcher.best.steps == 50


def test_with_one_rung_a_trial_costs_its_fraction_of_the_longest_one():
    searcher = DiverseMBestSearcher(**OBJECTIVE)
    for report_count in (20, 2, 5):
        run_trial(searcher, [{"accuracy": 1}] * report_count)
    assert [(result.steps, result.cost) for result in searcher.search.results] == [
        (20, 1),
        (2, 0.1),
        (5, 0.25),
    ]


def test_a_reported_steps_run_overrides_the_report_count():
    def train(config):
        return [{"accuracy": 1, "steps_run": 30}] if config["full"] else build_reports(config)

    searcher = DiverseMBestSearcher(steps=(3, 30), max_trials=6, **OBJECTIVE)
    run_searcher_without_ray(searcher, train)
    assert searcher.best.steps == 30
    assert searcher.search.best.cost == 1


def test_a_reported_cost_is_charged_to_the_budget():
    searcher = DiverseMBestSearcher(budget=3, **OBJECTIVE)
    assert len(run_searcher_without_ray(searcher, lambda config: {"accuracy": 1, "training_cost": 0.5})) == 6


def test_a_negative_cost_fails_the_trial():
    searcher = DiverseMBestSearcher(**OBJECTIVE)
    run_trial(searcher, [{"accuracy": 1, "training_cost": -1}])
    assert searcher.results[0].error == "'training_cost' must be a finite number of 0 or more, got '-1'"


def test_durations_do_not_affect_a_search_without_a_deadline():
    def collect_configs(compute_seconds):
        def train(config):
            return {
                "accuracy": compute_score(config["cell"]),
                "time_total_s": compute_seconds(config["steps"]),
            }

        return run_searcher_without_ray(DiverseMBestSearcher(steps=(1, 4), budget=4, **OBJECTIVE), train)

    assert collect_configs(lambda steps: 1) == collect_configs(lambda steps: steps**3)


def test_an_out_of_memory_report_gives_a_warning():
    with pytest.warns(UserWarning, match="ran out of memory at 1 steps"):
        run_trial(
            DiverseMBestSearcher(**OBJECTIVE), [{"accuracy": math.nan, "failure": "out of memory: CUDA"}]
        )
