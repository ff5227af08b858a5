"""What the curves of short trainings say about full ones."""

import math

import numpy as np

from divnas_tune.core.curves.table import CurveTable
from divnas_tune.core.surrogates.outcome_transforms import compute_correlation, compute_normal_scores

EXTRAPOLATION_FRACTION = 0.3
"""A curve's slope is followed for this fraction of the remaining doublings of the step, because curves flatten."""
MAX_SLOPE_QUANTILE = 0.75
"""Slopes are capped at this quantile of the better half's slopes. A poor start is steep without being promising."""
MIN_STEP_RATIO = 1.5
"""Curves are compared at steps that are at least this factor apart."""
PRIOR_PERSISTENCE = 0.945
"""The correlation between the scores at a step and at twice that step. Over 3.6 doublings it compounds to 0.8."""
PRIOR_CURVE_COUNT = 4
"""The number of curves that the prior is equivalent to."""
MAX_CORRELATION = 0.98
"""A sample correlation is clipped here, because that of a few curves is often exactly 1."""


def extrapolate_scores(
    scores: np.ndarray, earlier_scores: np.ndarray, remaining_doublings: float
) -> np.ndarray:
    """Return `scores` continued along their slopes, for trainings with `remaining_doublings` of the step to go.

    `earlier_scores` are those at half the step. Both arrays have shape (curve_count, objective_count).
    """
    slopes = scores - earlier_scores
    for objective_index, column in enumerate(scores.T):
        leading_slopes = np.sort(slopes[np.argsort(column)[len(column) // 2 :], objective_index])
        max_slope = leading_slopes[int(MAX_SLOPE_QUANTILE * len(leading_slopes))]
        slopes[:, objective_index] = np.minimum(slopes[:, objective_index], max(max_slope, 0))
    return scores + EXTRAPOLATION_FRACTION * max(remaining_doublings, 0) * slopes


def project_scores(table: CurveTable, curve_count: int, full_steps: int) -> np.ndarray:
    """Return comparable scores for the first `curve_count` curves of `table`, which end at different steps.

    At the lowest end, all curves get the normal scores of their extrapolations toward `full_steps`. At each later
    end, the survivors are ranked again. Their new scores have the mean and variance that their old ones imply under

        z' = ρ z + sqrt(1 - ρ²) ε,  where ρ = PRIOR_PERSISTENCE and ε ~ N(0, 1)

    so a survivor that disappoints can fall behind a curve that was stopped.
    """
    curves = table.curves[:curve_count]
    end_steps = np.minimum([curve.end_step for curve in curves], max(curve.steps[-1] for curve in curves))
    projected = np.zeros((curve_count, curves[0].scores.shape[1]))
    for level_index, step in enumerate(_list_comparison_steps(end_steps)):
        is_survivor = end_steps >= step
        extrapolated = extrapolate_scores(
            table.get_scores(step)[:curve_count][is_survivor],
            table.get_scores(step / 2)[:curve_count][is_survivor],
            math.log2(full_steps / step),
        )
        normal_scores = np.column_stack([compute_normal_scores(column) for column in extrapolated.T])
        if level_index:
            previous = projected[is_survivor]
            std = np.sqrt(PRIOR_PERSISTENCE**2 * previous.var(axis=0) + 1 - PRIOR_PERSISTENCE**2)
            normal_scores = PRIOR_PERSISTENCE * previous.mean(axis=0) + std * normal_scores
        projected[is_survivor] = normal_scores
    return projected


def estimate_persistence(table: CurveTable, step: float) -> float:
    """Return the correlation between the scores at consecutive doublings of the step, for the least stable objective.

    It is estimated from the two doublings that end at `step`, and shrunk toward `PRIOR_PERSISTENCE`. Curves that
    were stopped in between narrow the range of the others, which Thorndike's formula corrects. The result never
    exceeds the prior: an order that is unstable early stays so, but smooth curves can still cross later.
    """
    objective_count = table.get_scores(step).shape[1]
    weighted_sums = np.full(objective_count, PRIOR_CURVE_COUNT * math.atanh(PRIOR_PERSISTENCE))
    total_weights = np.full(objective_count, float(PRIOR_CURVE_COUNT))
    first_steps = np.array([curve.steps[0] for curve in table.curves])
    for later_step in (step / 2, step):
        earlier_scores = table.get_scores(later_step / 2)
        is_observed = (first_steps <= later_step / 2) & ~np.isnan(earlier_scores[:, 0])
        later_scores = table.get_scores(later_step)[is_observed]
        is_survivor = ~np.isnan(later_scores[:, 0])
        weight = is_survivor.sum() - 3
        for index in range(objective_count if weight > 0 else 0):
            earlier = compute_normal_scores(earlier_scores[is_observed, index])[is_survivor]
            later = compute_normal_scores(later_scores[is_survivor, index])
            if not (np.ptp(earlier) and np.ptp(later)):
                continue
            correlation = min(max(compute_correlation(earlier, later), 0), MAX_CORRELATION)
            coefficient = correlation / math.sqrt(1 - correlation**2) / earlier.std()
            weighted_sums[index] += weight * math.asinh(coefficient)  # This is Fisher's z of the correlation.
            total_weights[index] += weight
    return min(math.tanh((weighted_sums / total_weights).min()), PRIOR_PERSISTENCE)


def _list_comparison_steps(end_steps: np.ndarray) -> list[float]:
    """Return the lowest and the highest of `end_steps`, and enough of those between them, in ascending order."""
    lowest_step, *higher_steps = np.unique(end_steps).tolist()
    steps: list[float] = []
    for step in reversed(higher_steps):
        if not steps or MIN_STEP_RATIO * lowest_step <= step <= steps[-1] / MIN_STEP_RATIO:
            steps.append(step)
    return [lowest_step, *reversed(steps)]
