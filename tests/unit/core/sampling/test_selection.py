"""Tests of Diverse M-Best selection."""

import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from divnas_tune import delta_structures, diverse_m_best


def compute_line_distances(*coordinates):
    return np.abs(np.subtract.outer(coordinates, coordinates))


SCORES = [9, 8, 7, 6, 5]
DISTANCES = compute_line_distances(0, 0, 1, 3, 5)


def test_near_duplicates_are_excluded():
    assert diverse_m_best(SCORES, DISTANCES, 3, delta=1.0) == [0, 3, 4]


@pytest.mark.parametrize("options", [{"delta": 0}, {"delta": 1.0, "p": 0}])
def test_the_top_scores_are_selected_without_exclusions(options):
    assert diverse_m_best(SCORES, DISTANCES, 3, **options) == [0, 1, 2]


def test_delta_structures_are_the_local_maxima():
    assert delta_structures(SCORES, DISTANCES, delta=1.0) == [0, 3, 4]
    assert delta_structures([1, 2, 3], compute_line_distances(0, 1, 2), delta=1.0) == [2]


def test_delta_shrinks_until_a_candidate_is_eligible():
    assert diverse_m_best([9, 8, 7, 1], compute_line_distances(0, 0.1, 0.96, 0.97), 2, delta=1.0) == [0, 2]
    assert diverse_m_best([1, 3, 2], np.zeros((3, 3)), 9, delta=1.0) == [1, 2, 0]


def test_ties_go_to_the_lower_index_and_non_finite_scores_come_last():
    distances = compute_line_distances(9, 0, 5, 0)
    assert diverse_m_best([math.nan, 1, math.inf, 1], distances, 4, delta=1.0) == [1, 3, 0, 2]


def test_an_exclusion_is_drawn_once_for_each_pair_of_candidates():
    # Candidate 1 is within delta of candidate 0 only, so it is selected either second or last.
    distances = compute_line_distances(0, 0.5, 5, 9)
    selections = [
        diverse_m_best([9, 8, 7, 6], distances, 4, delta=1.0, p=0.3, seed=seed) for seed in range(600)
    ]
    assert set(map(tuple, selections)) == {(0, 1, 2, 3), (0, 2, 3, 1)}
    assert np.mean([selection[1] != 1 for selection in selections]) == pytest.approx(0.3, abs=0.06)


@given(seed=st.integers(0, 2**32), m=st.integers(0, 25), delta=st.floats(0, 12))
def test_each_selection_is_the_best_candidate_beyond_delta_if_one_exists(seed, m, delta):
    rng = np.random.default_rng(seed)
    scores = rng.random(20)
    distances = compute_line_distances(*rng.uniform(0, 10, 20))
    selected_indices = diverse_m_best(scores, distances, m, delta=delta)
    assert len(selected_indices) == min(m, 20)
    assert len(set(selected_indices)) == len(selected_indices)
    for count, selected_index in enumerate(selected_indices):
        eligible_indices = np.flatnonzero((distances[:, selected_indices[:count]] > delta).all(axis=1))
        if len(eligible_indices):
            assert selected_index == max(eligible_indices, key=scores.__getitem__)


@pytest.mark.parametrize(("name", "value"), [("delta", -1), ("delta", math.nan), ("p", 1.5), ("m", -1)])
def test_an_invalid_option_is_named_in_the_error(name, value):
    with pytest.raises(ValueError, match=f"{name} must be"):
        diverse_m_best([1, 2], compute_line_distances(0, 1), **{"m": 1, name: value})
