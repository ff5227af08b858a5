"""Tests of the trials, the observations and the learning curves that the report derives from a search."""

import pytest
from matplotlib.figure import Figure

from divnas_tune import Search
from divnas_tune.report.diversity import compare_with_top_m_best
from divnas_tune.report.learning_curves import list_curves, plot_learning_curves
from divnas_tune.report.rank_correlation import compute_rung_correlations
from divnas_tune.report.rows import build_trial_rows
from divnas_tune.report.trials import find_reference, list_trials
from search_spaces import PNASSpace
from tests.helpers import run_search, sample_cells

CELLS = sample_cells(PNASSpace(), 4)


@pytest.fixture
def paused_search():
    """A search with the rungs 4 and 8, in which cell `index` has the value `index + step / 10`."""
    search = Search(PNASSpace(), max_steps=8, min_steps=4, continuation=True)
    # Each entry is a cell's index, its first step, its assigned steps and the step at which it ends.
    for index, first_step, steps, last_step in [
        (0, 1, 4, 1),
        (1, 1, 4, 4),
        (2, 1, 4, 4),
        (3, 1, 4, 2),
        (2, 5, 8, 8),
        (3, 3, 8, 6),
    ]:
        job = search.claim_job(CELLS[index], steps=steps)
        for step in range(first_step, last_step + 1):
            search.report(job, step, index + step / 10)
        search.tell(job, index + last_step / 10, step=last_step, seconds=1)
    return search


def test_the_jobs_of_a_cell_are_one_row_with_its_latest_result(paused_search):
    def list_rows():
        rows = build_trial_rows(paused_search, list_trials(paused_search), None)
        return [(row.trial, row.steps, row.value, row.status, row.seconds) for row in rows]

    assert list_rows() == [
        (0, 1, 0.1, "stopped", 1),
        (1, 4, 1.4, "paused", 1),
        (2, 8, 2.8, "ok", 2),
        (3, 6, 3.6, "stopped", 2),
    ]
    paused_search.claim_job(CELLS[1], steps=8)
    assert list_rows()[1] == (1, 4, 1.4, "unfinished", 1)


def test_cells_are_compared_at_the_highest_step_that_most_have_reached(paused_search):
    reference = find_reference(paused_search)
    assert (reference.steps, list(reference.scores.values())) == (4, [1.4, 2.4, 3.4])


def test_cells_that_were_stopped_before_the_first_rung_lower_the_step_of_the_comparison():
    search = Search(PNASSpace(), max_steps=16, min_steps=8)
    for cell, last_step in zip(CELLS, (8, 2, 1, 2), strict=True):
        job = search.claim_job(cell)
        for step in range(1, last_step + 1):
            search.report(job, step, step)
        search.tell(job, last_step, step=last_step)
    reference = find_reference(search)
    assert (reference.steps, list(reference.scores.values())) == (2, [2, 2, 2])


def test_a_stopped_full_training_has_no_full_value(paused_search):
    [correlation] = compute_rung_correlations(paused_search)
    assert (list(correlation.short_values), list(correlation.full_values)) == ([2.4], [2.8])


def test_top_m_best_selects_only_cells_that_completed_their_short_training(paused_search):
    comparison = compare_with_top_m_best(paused_search)
    assert comparison.promoted_cells == [CELLS[2], CELLS[3]]
    assert comparison.top_m_best_cells == [CELLS[2], CELLS[1]]
    assert (comparison.best_shared_result.value, comparison.best_exclusive_result) == (2.8, None)


def test_the_curves_show_the_rungs_the_promotions_and_the_stops(paused_search):
    axes = Figure().subplots()
    plot_learning_curves(axes, paused_search, list_curves(paused_search), "accuracy")
    artists = dict(zip(*reversed(axes.get_legend_handles_labels()), strict=True))
    assert [segment[0, 0] for segment in artists["rung"].get_segments()] == [4, 8]
    assert artists["promoted"].get_offsets().tolist() == [[4, 2.4], [2, 3.2]]
    assert artists["stopped or failed"].get_offsets().tolist() == [[1, 0.1], [6, 3.6]]
    assert artists["best"].get_segments()[-1][-1].tolist() == [8, 2.8]


def test_a_resumed_curve_starts_at_the_result_from_which_it_was_promoted():
    search = Search(PNASSpace(), steps=(2, 4), continuation=True, max_trials=2)
    while job := search.ask():
        for step in range(job.resume_step + 1, job.steps + 1):
            search.report(job, step, step)
        search.tell(job, job.steps)
    assert [curve.points[:, 0].tolist() for curve in list_curves(search)] == [[1, 2], [2, 3, 4]]


def test_without_reports_a_curve_joins_the_results_of_a_cell():
    search = Search(PNASSpace(), steps=(2, 4), max_trials=2)
    run_search(search, lambda cell, steps: steps / 10)
    assert [curve.points.tolist() for curve in list_curves(search)] == [[[2, 0.2]], [[2, 0.2], [4, 0.4]]]
