"""The searcher with several objectives."""

import math

import pytest
from ray import tune

from divnas_tune import DiverseMBestSearcher, StateError
from tests.helpers import compute_score, run_searcher_without_ray

OBJECTIVES = {"metric": ["accuracy", "latency"], "mode": ["max", "min"]}


def report_both_objectives(config):
    return {"accuracy": compute_score(config["cell"]), "latency": len(config["cell"])}


def find_non_dominated(points):
    """Return the (accuracy, latency) pairs in the set `points` that no other pair dominates."""
    return [
        (accuracy, latency)
        for accuracy, latency in points
        if not any(
            other_accuracy >= accuracy and other_latency <= latency
            for other_accuracy, other_latency in points - {(accuracy, latency)}
        )
    ]


def test_the_pareto_front_includes_resumed_and_external_results(tmp_path):
    searcher = DiverseMBestSearcher(journal=tmp_path / "journal", max_trials=8, **OBJECTIVES)
    searcher.add_evaluated_point({"cell": "id(0)+id(1)"}, [0.1, 1])
    run_searcher_without_ray(searcher, report_both_objectives)
    searcher = DiverseMBestSearcher(journal=tmp_path / "journal", max_trials=12, **OBJECTIVES)
    assert len(run_searcher_without_ray(searcher, report_both_objectives)) == 4
    expected_front = find_non_dominated({result.values for result in searcher.results})
    assert [result.values for result in searcher.front] == sorted(expected_front, reverse=True)
    assert searcher.best == searcher.front[0]
    assert searcher.front[-1].values == (0.1, 1)


def test_a_journal_rejects_other_objectives(tmp_path):
    DiverseMBestSearcher(journal=tmp_path / "journal", **OBJECTIVES).suggest("first")
    searcher = DiverseMBestSearcher(
        journal=tmp_path / "journal", metric=["accuracy", "size"], mode=["max", "min"]
    )
    with pytest.raises(StateError, match=r"metric=\['accuracy', 'latency'\], not \['accuracy', 'size'\]"):
        searcher.suggest("second")


@pytest.mark.parametrize(
    ("report", "expected_error"),
    [
        ({"accuracy": 1}, "the trial ended without reporting 'latency'"),
        ({"accuracy": 1, "latency": math.nan}, "'latency' was nan"),
    ],
)
def test_the_error_names_a_missing_or_nan_objective(report, expected_error):
    searcher = DiverseMBestSearcher(**OBJECTIVES)
    run_searcher_without_ray(searcher, lambda config: report, max_trials=1)
    assert [result.error for result in searcher.results] == [expected_error]
    assert searcher.front == []


def test_a_known_objective_takes_the_config_and_needs_no_report():
    known = (None, lambda config: 2 * config["x"])
    searcher = DiverseMBestSearcher({"x": tune.uniform(0, 1)}, known=known, **OBJECTIVES)
    configs = run_searcher_without_ray(searcher, lambda config: {"accuracy": config["x"]}, max_trials=4)
    expected_values = [(config["x"], 2 * config["x"]) for config in configs]
    assert [result.values for result in searcher.results] == expected_values
    assert searcher.metric == "accuracy"


@pytest.mark.parametrize(
    ("metric", "mode", "message"),
    [
        (["a", "b"], ["max"], "lists of the same length"),
        (["a", "b"], None, "lists of the same length"),
        ("a", ("max", "min"), "lists of the same length"),
        (["a", "a"], ["max", "min"], "twice"),
        (["a", "b"], ["max", "up"], "mode must be 'max' or 'min'"),
    ],
)
def test_mismatched_metrics_and_modes_are_rejected(metric, mode, message):
    with pytest.raises(ValueError, match=message):
        DiverseMBestSearcher(metric=metric, mode=mode)
