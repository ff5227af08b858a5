"""Tests of Pareto fronts, scalarization and the box decomposition."""

from itertools import product

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from divnas_tune.core.acquisition.pareto import (
    find_pareto_front,
    get_non_dominated_box_bounds,
    scalarize_objectives,
)

OBJECTIVE_SCORES = arrays(float, st.tuples(st.integers(1, 9), st.integers(1, 4)), elements=st.integers(0, 4))


def is_dominated(row, scores):
    return ((scores >= row).all(axis=1) & (scores > row).any(axis=1)).any()


@given(OBJECTIVE_SCORES)
def test_the_pareto_front_holds_the_distinct_non_dominated_rows_best_first(scores):
    front = scores[find_pareto_front(scores)]
    assert sorted(map(tuple, front)) == sorted(
        {tuple(row) for row in scores if not is_dominated(row, scores)}
    )
    assert front[0, 0] == scores[:, 0].max()


@given(OBJECTIVE_SCORES)
def test_every_row_of_the_pareto_front_has_the_maximum_scalarized_score(scores):
    scalarized_scores = scalarize_objectives(scores)
    assert scalarized_scores[find_pareto_front(scores)].min() == scalarized_scores.max()


@given(OBJECTIVE_SCORES)
def test_the_boxes_partition_the_non_dominated_region(scores):
    objective_count = scores.shape[1]
    lower, upper = get_non_dominated_box_bounds(scores, np.zeros(objective_count))
    grid_points = np.array(list(product(np.arange(5) + 0.5, repeat=objective_count)))[:, None]
    box_counts = ((lower < grid_points) & (grid_points < upper)).all(axis=2).sum(axis=1)
    is_dominated_point = (grid_points < scores).all(axis=2).any(axis=1)
    np.testing.assert_array_equal(box_counts, np.where(is_dominated_point, 0, 1))


@settings(max_examples=25)
@given(st.integers(0, 10**6), st.integers(1, 4), st.sampled_from([3, 30, 10**6]), st.booleans())
def test_a_large_front_equals_the_pairwise_definition(seed, objective_count, value_count, is_anticorrelated):
    scores = np.random.default_rng(seed).integers(value_count, size=(600, objective_count)).astype(float)
    if is_anticorrelated:
        scores[:, -1] = scores[:, -1] % 2 - scores[:, :-1].sum(axis=1)
    # Entry [i, j] says whether row j is at least as good as row i in every objective.
    is_weakly_dominated_by = np.logical_and.reduce([column[:, None] <= column for column in scores.T])
    is_earlier = np.tri(600, k=-1, dtype=bool)
    is_excluded = (is_weakly_dominated_by & (~is_weakly_dominated_by.T | is_earlier)).any(axis=1)
    assert sorted(find_pareto_front(scores)) == np.flatnonzero(~is_excluded).tolist()
