"""Diverse M-Best selection: the best candidates that are not near-duplicates of each other."""

from collections.abc import Callable, Iterable
from numbers import Integral, Real
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from divnas_tune.core.acquisition.functions import AcquisitionFunction, FixedScoreAcquisition

DELTA_DECAY = 0.9
"""The factor by which δ shrinks while it excludes every remaining candidate."""


class Selection(NamedTuple):
    """The outcome of `select_candidates`."""

    indices: list[int]
    """The selected candidates, in the order of selection."""
    delta: float
    """The δ that was in effect at the end, which is below the requested one if it had to shrink."""


def check_delta(delta: object, alternatives: str = "") -> float:
    """Return `delta` as a float, or raise ValueError. `alternatives` names other valid values in the message."""
    if isinstance(delta, bool) or not isinstance(delta, Real) or not 0 <= float(delta) < np.inf:
        raise ValueError(
            f"delta must be {alternatives}a finite distance of 0 or more, such as 1.1, got {delta!r}"
        )
    return float(delta)


def check_probability(p: object) -> float:
    """Return `p` as a float, or raise ValueError if it is not a probability."""
    if not isinstance(p, Real) or not 0 <= float(p) <= 1:
        raise ValueError(f"p must be a probability from 0 to 1, got {p!r}")
    return float(p)


def diverse_m_best(
    scores: ArrayLike,
    distances: ArrayLike,
    m: int,
    *,
    delta: float = 1.1,
    p: float = 1.0,
    seed: int | np.random.Generator = 0,
) -> list[int]:
    """Return the indices of `m` high scores that lie more than `delta` apart, in the order of selection.

    This is greedy Diverse M-Best selection (Batra et al., 2012). The k-th selected index is

        argmax_i scores[i]  subject to  distances[j, i] > delta for every j selected before

    If no candidate satisfies the constraint, `delta` shrinks until one does. Ties go to the lower index, and
    non-finite scores come last.

    Args:
        scores: The scores to maximize, with shape (n,).
        distances: The non-negative pairwise distances, with shape (n, n).
        m: The number of indices to select. If it exceeds n, all are selected.
        delta: The exclusion radius δ. With 0, the result is the `m` highest scores.
        p: The probability that a selected candidate excludes a given candidate within `delta` of it.
        seed: The seed or generator for those exclusions.
    """
    score_array, distance_array = _check_scores_and_distances(scores, distances)
    if not isinstance(m, Integral) or m < 0:
        raise ValueError(f"m must be an integer of 0 or more, got {m!r}")
    rng = np.random.default_rng(seed)
    selection = select_candidates(
        FixedScoreAcquisition(score_array),
        m,
        delta=check_delta(delta),
        compute_distance_row=distance_array.__getitem__,
        exclusion_probability=check_probability(p),
        rng=rng,
    )
    return selection.indices


def delta_structures(scores: ArrayLike, distances: ArrayLike, *, delta: float = 1.1) -> list[int]:
    """Return the indices of the strict local maxima of `scores` within the radius `delta`, best first.

    `scores` has shape (n,), and `distances` has shape (n, n). A non-finite score is never a maximum.
    """
    score_array, distance_array = _check_scores_and_distances(scores, distances)
    delta = check_delta(delta)
    is_local_maximum = np.isfinite(score_array)
    if delta > 0:
        is_suppressed_by = (distance_array <= delta) & (score_array[None] >= score_array[:, None])
        np.fill_diagonal(is_suppressed_by, False)
        is_local_maximum &= ~is_suppressed_by.any(axis=1)
    return [int(index) for index in np.argsort(-score_array, kind="stable") if is_local_maximum[index]]


def select_candidates(
    acquisition: AcquisitionFunction,
    count: int,
    *,
    delta: float = 0.0,
    compute_distance_row: Callable[[int], np.ndarray] | None = None,
    avoided_distances: Iterable[np.ndarray] = (),
    exclusion_probability: float = 1.0,
    rng: np.random.Generator | None = None,
) -> Selection:
    """Select up to `count` candidates by Diverse M-Best, and fantasize each one before selecting the next.

    Args:
        acquisition: The acquisition function of the `n` candidates, which the fantasies modify.
        count: The number of candidates to select.
        delta: The exclusion radius δ.
        compute_distance_row: A function from a candidate's index to its (n,) distances to all candidates.
        avoided_distances: The (n,) distances to all candidates from each cell that was selected earlier.
        exclusion_probability: The `p` of `diverse_m_best`. It needs `rng`, and is 1 without it.
        rng: The generator for random exclusions.
    """
    values = acquisition.evaluate_acquisition()
    selected_indices: list[int] = []
    is_remaining = np.ones(len(values), bool)
    nearest_distances = np.full(len(values), np.inf)
    new_distance_rows = avoided_distances
    for _ in range(min(count, len(values))):
        if selected_indices:
            acquisition.fantasize(selected_indices[-1:])
            values = acquisition.evaluate_acquisition()
            new_distance_rows = ()
            if delta and compute_distance_row:
                new_distance_rows = [compute_distance_row(selected_indices[-1])]
        for distances in new_distance_rows:
            if rng and exclusion_probability < 1:
                # There is one Bernoulli draw for each pair of a candidate and a selected cell.
                distances = np.where(rng.random(len(distances)) < exclusion_probability, distances, np.inf)
            nearest_distances = np.minimum(nearest_distances, distances)
        is_eligible = is_remaining & (values > -np.inf)
        if not is_eligible.any():
            is_eligible = is_remaining
        delta = _shrink_delta(delta, nearest_distances[is_eligible].max())
        if delta:
            is_eligible = is_eligible & (nearest_distances > delta)
        eligible_indices = np.flatnonzero(is_eligible)
        best_index = int(eligible_indices[np.argmax(values[eligible_indices])])
        selected_indices.append(best_index)
        is_remaining[best_index] = False
    return Selection(selected_indices, delta)


def _shrink_delta(delta: float, max_distance: float) -> float:
    """Return `delta` decayed until it is below `max_distance`, or 0 if that distance is practically 0."""
    while delta > 0 and max_distance <= delta:
        delta = delta * DELTA_DECAY if max_distance > 1e-12 else 0.0
    return delta


def _check_scores_and_distances(scores: ArrayLike, distances: ArrayLike) -> tuple[np.ndarray, np.ndarray]:
    """Return both arguments as validated float arrays, with non-finite scores replaced by -inf."""
    score_array = np.asarray(scores, float)
    distance_array = np.asarray(distances, float)
    expected_shape = (score_array.size, score_array.size)
    is_empty = not score_array.size and not distance_array.size
    if score_array.ndim != 1 or (distance_array.shape != expected_shape and not is_empty):
        raise ValueError(
            f"n scores need n x n distances, got shapes {score_array.shape} and {distance_array.shape}"
        )
    if not (distance_array >= 0).all():
        raise ValueError("distances must be 0 or more, but some are negative or NaN")
    return np.where(np.isfinite(score_array), score_array, -np.inf), distance_array.reshape(expected_shape)
