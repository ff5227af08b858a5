"""Pareto fronts, scalarization and box decomposition.

`objective_scores` always has shape (row_count, objective_count), and every objective is maximized.
"""

from typing import NamedTuple

import numpy as np

from divnas_tune.core.surrogates.outcome_transforms import compute_normal_scores

MAX_FRONT_POINTS = 32
"""A larger front is subsampled to this size. With four objectives, that gives several hundred boxes."""
MAX_PAIRWISE_ROWS = 64
"""Up to this row count, comparing every pair of rows is faster than dividing them further."""


class BoxBounds(NamedTuple):
    """The corners of axis-aligned boxes. Both arrays have shape (box_count, objective_count)."""

    lower: np.ndarray
    upper: np.ndarray


def find_pareto_front(objective_scores: np.ndarray) -> np.ndarray:
    """Return the indices of the non-dominated rows of `objective_scores`, best first by the first objective.

    Of equal rows, only the earliest is included.
    """
    order = np.lexsort(-objective_scores.T[::-1])
    if objective_scores.shape[1] == 1:
        return order[:1]
    return order[_find_non_dominated_rows(objective_scores[order, 1:])]


def _find_non_dominated_rows(rows: np.ndarray) -> np.ndarray:
    """Return the indices of the `rows` that no earlier row equals or exceeds in every column.

    This is the divide-and-conquer maxima algorithm of Kung, Luccio and Preparata (1975).
    """
    if len(rows) <= MAX_PAIRWISE_ROWS:
        is_dominated_by = (rows[:, None] <= rows).all(axis=2)
        return np.flatnonzero(~np.tril(is_dominated_by, -1).any(axis=1))
    middle = len(rows) // 2
    earlier = _find_non_dominated_rows(rows[:middle])
    later = middle + _find_non_dominated_rows(rows[middle:])
    return np.concatenate([earlier, later[~_mark_dominated_rows(rows[later], rows[earlier])]])


def _mark_dominated_rows(rows: np.ndarray, other_rows: np.ndarray) -> np.ndarray:
    """Return, for each of `rows`, whether one of `other_rows` equals or exceeds it in every column."""
    if min(len(rows), len(other_rows)) <= MAX_PAIRWISE_ROWS:
        return (rows[:, None] <= other_rows).all(axis=2).any(axis=1)
    if rows.shape[1] == 1:
        return rows[:, 0] <= other_rows.max()
    # Split at the median of the first column. In a tie, `other_rows` sort after `rows`.
    order = np.argsort(np.concatenate([rows[:, 0], other_rows[:, 0]]), kind="stable")
    is_upper = np.zeros(len(order), bool)
    is_upper[order[len(order) // 2 :]] = True
    is_upper_row, is_upper_other = np.split(is_upper, [len(rows)])
    lower_rows = rows[~is_upper_row]
    upper_others = other_rows[is_upper_other]
    is_dominated = np.empty(len(rows), bool)
    is_dominated[is_upper_row] = _mark_dominated_rows(rows[is_upper_row], upper_others)
    is_dominated[~is_upper_row] = _mark_dominated_rows(lower_rows, other_rows[~is_upper_other])
    is_dominated[~is_upper_row] |= _mark_dominated_rows(lower_rows[:, 1:], upper_others[:, 1:])
    return is_dominated


def scalarize_objectives(objective_scores: np.ndarray) -> np.ndarray:
    """Return one score for each row of `objective_scores`, where higher is better.

    With one objective, the score is its value. With several, each column is replaced by its normal scores z, and
    row i scores -max_f min_j (z[f, j] - z[i, j]) over the rows f of the Pareto front. That is the negated additive
    shift that the row needs to become non-dominated, so rows on the front score 0.
    """
    if objective_scores.shape[1] == 1 or not len(objective_scores):
        return objective_scores[:, 0]
    normal_scores = np.column_stack([compute_normal_scores(column) for column in objective_scores.T])
    return -(_subsample_pareto_front(normal_scores)[:, None] - normal_scores).min(axis=2).max(axis=0)


def get_non_dominated_box_bounds(objective_scores: np.ndarray, reference_point: np.ndarray) -> BoxBounds:
    """Partition the region above `reference_point` that no row of `objective_scores` dominates into boxes.

    The boxes are disjoint, and their upper bounds may be infinite. Each point of the front in turn splits the
    boxes that it intersects along every axis, and the part that it dominates is dropped.
    """
    lower = reference_point[None].astype(float)
    upper = np.full((1, len(reference_point)), np.inf)
    for point in _subsample_pareto_front(objective_scores):
        is_intersected = (lower < point).all(axis=1)
        lower_parts = [lower[~is_intersected]]
        upper_parts = [upper[~is_intersected]]
        remaining_lower = lower[is_intersected]
        remaining_upper = upper[is_intersected]
        for axis, value in enumerate(point):
            is_split = remaining_upper[:, axis] > value
            split_lower = remaining_lower[is_split]
            split_lower[:, axis] = value
            lower_parts.append(split_lower)
            upper_parts.append(remaining_upper[is_split])
            remaining_upper[is_split, axis] = value
        lower = np.concatenate(lower_parts)
        upper = np.concatenate(upper_parts)
    return BoxBounds(lower, upper)


def _subsample_pareto_front(objective_scores: np.ndarray) -> np.ndarray:
    """Return at most `MAX_FRONT_POINTS` non-dominated rows, evenly spaced in rank of the first objective."""
    front = find_pareto_front(objective_scores)
    ranks = np.linspace(0, len(front) - 1, min(len(front), MAX_FRONT_POINTS)).astype(int)
    return objective_scores[front[ranks]]
