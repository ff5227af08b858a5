"""The summary of a model and the progress lines of a search."""

import pytest

from divnas_tune.cli.formatting import format_model_summary
from divnas_tune.cli.progress import SearchReporter
from divnas_tune.pipeline.reporting import SearchStatus, TrialStep, TrialSummary
from divnas_tune.report.class_metrics import MAX_DISPLAYED_CLASSES, build_class_table

BEST_ENTRY = {"cell": "plain", "accuracy": 0.5, "test_accuracy": 0.5, "params": 1, "multiply_adds": 1}
CONFUSION = {"cat": {"cat": 90, "dog": 10}, "lynx": {"cat": 20, "dog": 4, "lynx": 1}}


@pytest.mark.parametrize(("lynx_count", "is_recommended"), [(100, False), (20, True)])
def test_balancing_is_recommended_only_for_a_minority_class(lynx_count, is_recommended):
    result = {
        "best": BEST_ENTRY,
        "confusion": {"cat": {"cat": 10}, "lynx": {"cat": 10}},
        "training_images": {"cat": 101, "lynx": lynx_count},
    }
    assert ("--balanced" in format_model_summary(result, "--balanced")) is is_recommended


def test_summary_lists_only_classes_with_low_recall():
    summary = format_model_summary({"best": BEST_ENTRY, "confusion": CONFUSION}, "--balanced")
    assert "'lynx': 4% of 25 test images, most often misclassified as 'cat'" in summary
    assert summary.count("Low recall") == 1


def test_class_table_has_a_column_for_a_class_that_is_only_predicted():
    assert build_class_table(CONFUSION).columns == ["cat", "lynx", "dog"]


def test_class_table_of_many_classes_lists_the_lowest_recalls():
    table = build_class_table(
        {str(label): {str(label): 1000 - label, "0": label} for label in range(1, 1000)}
    )
    assert not table.columns
    assert len(table.rows) == MAX_DISPLAYED_CLASSES
    assert table.rows[0].name == "999"


def test_log_line_has_the_status_and_the_trial(capsys):
    successful_trial = TrialSummary("id(0)+id(1)", 1, 5, True, 0.9, None, {"width": 8})
    failed_trial = TrialSummary("id(0)+max(1)", 2, 5, False, None, "diverged", {})
    stopped_trial = TrialSummary("id(0)+avg(1)", 1, 5, True, 0.5, None, {}, is_stopped=True)
    status = SearchStatus(2, 10, successful_trial, 61)
    reporter = SearchReporter()
    reporter.on_trial_end(successful_trial, lambda: status)
    reporter.on_trial_end(failed_trial, lambda: status)
    reporter.on_trial_end(stopped_trial, lambda: status)
    prefix = "2/10 trials, best 0.9000 (full), about 0:01:01 left"
    assert capsys.readouterr().out.splitlines() == [
        f"{prefix} | level 1/5  full   0.9000  id(0)+id(1)  width 8",
        f"{prefix} | level 2/5  short  failed (diverged)  id(0)+max(1)",
        f"{prefix} | level 1/5  full   0.5000  id(0)+avg(1)  stopped early",
    ]


def test_log_shows_the_steps_of_a_running_training_at_a_growing_interval(capsys):
    times = [0]
    reporter = SearchReporter(clock=lambda: times[-1])
    status = SearchStatus(2, 10, None, 61)
    for step, now in enumerate([5, 11, 15, 3600, 3660, 3680], 1):
        times.append(now)
        reporter.on_trial_step(TrialStep("id(0)+id(1)", True, step, 20, 0.75), lambda: status)
    assert capsys.readouterr().out.splitlines() == [
        f"2/10 trials, best none yet, about 0:01:01 left | step {step}/20  full   0.7500  id(0)+id(1)"
        for step in (2, 4, 6)
    ]
