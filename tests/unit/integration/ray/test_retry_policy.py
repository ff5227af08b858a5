"""An ambiguous error is attributed to its config if other configs succeed meanwhile, and to an outage otherwise."""

import itertools

import pytest

from divnas_tune import Search
from divnas_tune.integration.ray.error_classification import FailureKind, InfrastructureError
from divnas_tune.integration.ray.objectives import Objectives
from divnas_tune.integration.ray.problem import Problem
from divnas_tune.integration.ray.result_parsing import TrialOutcome
from divnas_tune.integration.ray.trial_registry import TrialRegistry
from search_spaces.template import ConfigTemplate

BROKEN_PIPE = TrialOutcome(
    error="BrokenPipeError: [Errno 32] Broken pipe", failure_kind=FailureKind.AMBIGUOUS
)


def create_registry(config_count, **options):
    template = ConfigTemplate({"x": {"grid_search": list(range(config_count))}}, None)
    search = Search(template.space, **{"steps": 1, "max_trials": config_count, **options})
    return TrialRegistry(
        search, template, Objectives(["score"], None), "steps" in options, Problem({}, False)
    )


def run_trials(registry, should_fail, worker_count=1):
    """Run all jobs of `registry`, finishing the oldest trial first. `should_fail` takes the config and the attempt."""
    running_trials = []
    trial_ids = map(str, itertools.count())
    for attempt in range(300):
        while len(running_trials) < worker_count and (
            config := registry.assign_job(trial_id := next(trial_ids))
        ):
            running_trials.append((trial_id, config))
        if not running_trials:
            return
        trial_id, config = running_trials.pop(0)
        success = TrialOutcome(values={"score": config["x"]})
        registry.complete_trial(trial_id, [BROKEN_PIPE if should_fail(config, attempt) else success])
    raise AssertionError("the search did not end")


@pytest.mark.parametrize("worker_count", [1, 4])
@pytest.mark.parametrize("failing_values", [{0}, {11}, {0, 1, 2}, set(range(6)), set(range(1, 12, 2))])
def test_errors_that_depend_on_the_config_fail_only_those_configs(worker_count, failing_values):
    registry = create_registry(12)
    run_trials(registry, lambda config, attempt: config["x"] in failing_values, worker_count)
    failure_kinds = {result.cell.values["x"]: result.failure_kind for result in registry.search.results}
    assert failure_kinds == {value: "ambiguous" if value in failing_values else None for value in range(12)}


@pytest.mark.parametrize("worker_count", [1, 4])
@pytest.mark.parametrize("config_count", [7, 200])
@pytest.mark.parametrize("outage_start", [0, 4])
def test_an_outage_stops_the_run_and_fails_no_config(worker_count, config_count, outage_start):
    registry = create_registry(config_count)
    with pytest.raises(InfrastructureError, match="Broken pipe"):
        run_trials(registry, lambda config, attempt: attempt >= outage_start, worker_count)
    assert [result.ok for result in registry.search.results] == [True] * outage_start
    assert registry.search.trial_count <= outage_start + 12


def test_a_transient_outage_loses_no_result():
    registry = create_registry(12)
    run_trials(registry, lambda config, attempt: 3 <= attempt < 10)
    assert [result.ok for result in registry.search.results] == [True] * 12


def test_successful_short_trials_do_not_rule_out_an_outage_of_full_trials():
    registry = create_registry(12, steps=(1, 4))
    with pytest.raises(InfrastructureError):
        run_trials(registry, lambda config, attempt: config["full"])
    assert all(result.ok for result in registry.search.results)
