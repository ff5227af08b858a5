"""`to_study`, which exports the results of a search as an Optuna study."""

import pytest
from optuna.trial import TrialState
from optuna.visualization.matplotlib import plot_optimization_history, plot_slice

from divnas_tune import Search, to_study
from search_spaces import Choice, ConfigSpace, Normal, Number, PNASSpace
from tests.helpers import compute_score, run_search

pytestmark = pytest.mark.filterwarnings("ignore::optuna.exceptions.ExperimentalWarning")

FAILED_JOB_ID = 3


def test_a_multi_objective_study_has_the_same_pareto_front():
    def evaluate_cell(cell, steps):
        return None if len(search.results) == FAILED_JOB_ID else (compute_score(cell), cell.params())

    search = Search(PNASSpace(), mode=("max", "min"), steps=1, max_trials=20)
    run_search(search, evaluate_cell)
    study_front = {tuple(trial.values) for trial in to_study(search).best_trials}
    assert study_front == {result.values for result in search.front}


def test_each_rung_becomes_a_study_that_optuna_can_plot():
    def evaluate_point(point, steps):
        return None if len(search.results) == FAILED_JOB_ID else compute_score(point, steps)

    dimensions = {
        "kind": Choice(("a", "b")),
        "rate": Number(0.1, 1.0, log=True, when=("kind", 0)),
        "shift": Normal(0, 1),
    }
    search = Search(ConfigSpace(dimensions, cells=PNASSpace()), max_trials=16)
    run_search(search, evaluate_point)
    short_study = to_study(search)
    full_study = to_study(search, steps=600)
    assert len(short_study.trials) + len(full_study.trials) == 16
    assert short_study.trials[FAILED_JOB_ID].state == TrialState.FAIL
    assert full_study.best_value == search.best.value
    assert full_study.best_trial.user_attrs["cell"] == str(search.best.cell.cell)
    assert plot_optimization_history(short_study).has_data()
    assert len(plot_slice(short_study)) == 5
