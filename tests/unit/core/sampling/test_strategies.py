"""Tests of the choice between the sampling strategies."""

import numpy as np

from divnas_tune import Search
from search_spaces import ConfigSpace, Number
from tests.helpers import run_search


class SizedPredictor:
    """A predictor that is falsy before its first fit, because its length is its sample count."""

    def __init__(self):
        self.sample_count = 0

    def __len__(self):
        return self.sample_count

    def fit(self, cells, scores):
        self.sample_count = len(cells)

    def predict(self, cells):
        return np.array([point.values["x"] for point in cells])


def test_a_predictor_of_length_zero_ranks_the_candidates_after_the_startup_phase():
    predictor = SizedPredictor()
    search = Search(ConfigSpace({"x": Number(0, 1)}), predictor=predictor, steps=1, max_trials=9)
    run_search(search)
    assert predictor.sample_count == 8
    assert search.jobs[-1].cell.values["x"] > 0.9
