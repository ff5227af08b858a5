"""The rules that stop a training before the end of its job."""

import math

import numpy as np

from divnas_tune.core.curves.projection import extrapolate_scores
from divnas_tune.core.curves.table import Curve, CurveTable

MIN_CURVE_COUNT = 5
"""No short training is stopped until this many others have reached the same step."""
STOPPED_FRACTION = 0.45
"""The fraction of the short trainings that each check stops."""
RACE_STD_MULTIPLIER = 1.3
"""A full training goes on while it is within this many standard deviations of winning, a chance of a tenth."""
PRIOR_GAIN_COUNT = 2
"""The number of finished curves that the prior on the spread of their gains is equivalent to."""
MAX_RACED_FRACTION = 0.75
"""A full training past this fraction of its steps always finishes, since its result is worth the rest."""
PRIOR_GAIN_SPREAD = 0.5
"""The prior standard deviation of a curve's remaining gain, as a fraction of it, at a fidelity coefficient of 1."""
MIN_PRIOR_DIVISOR = 0.1
"""The fidelity coefficient divides that prior, and is clipped here so that the prior stays finite."""


def is_behind_peers(table: CurveTable, curve: Curve, step: float, full_steps: int) -> bool:
    """Return whether `curve` is in the worst `STOPPED_FRACTION` of the curves of `table` at `step`.

    Scores are extrapolated toward `full_steps`. With several objectives, another curve must be better in all.
    """
    is_peer = ~np.isnan(table.get_scores(step)[:, 0])
    peer_count = is_peer.sum()
    if peer_count < MIN_CURVE_COUNT:
        return False
    scores, earlier_scores = (
        np.vstack([table.get_scores(at_step)[is_peer], curve.interpolate_scores(at_step)])
        for at_step in (step, step / 2)
    )
    extrapolated = extrapolate_scores(scores, earlier_scores, math.log2(full_steps / step))
    better_count = (extrapolated[:-1] > extrapolated[-1]).all(axis=1).sum()
    return bool(better_count > (1 - STOPPED_FRACTION) * peer_count)


def predict_final_scores(table: CurveTable, curve: Curve, full_steps: int) -> np.ndarray | None:
    """Return the last scores of `curve` plus the mean gain that the finished curves of `table` made after that step.

    A finished curve has `full_steps` steps. Return None if there is none.
    """
    gains = table.get_scores(full_steps) - table.get_scores(curve.end_step)
    gains = gains[~np.isnan(gains[:, 0])]
    return curve.scores[-1] + gains.mean(axis=0) if len(gains) else None


def has_lost_race(
    table: CurveTable, curve: Curve, full_steps: int, is_feasible: np.ndarray, fidelity_coefficient: float
) -> bool:
    """Return whether a finished curve of `table` that `is_feasible` beats an upper bound on the result of `curve`.

    The rest of the training is expected to gain what the finished curves gained from the same step to `full_steps`.
    The bound adds the spread of those gains, the noise of `curve`, and the excess of its slope over theirs.
    `fidelity_coefficient` sets the prior of that spread.
    """
    step = curve.end_step
    if step > MAX_RACED_FRACTION * full_steps or len(curve.steps) < 3:
        return False
    final_scores = table.get_scores(full_steps)
    is_finished = ~np.isnan(final_scores[:, 0]) & np.array(
        [other.steps[0] <= step for other in table.curves], bool
    )
    feasible_final_scores = final_scores[is_finished & is_feasible]
    if not len(feasible_final_scores):
        return False
    scores = table.get_scores(step)[is_finished]
    gains = final_scores[is_finished] - scores
    gain_std = _estimate_gain_std(gains, fidelity_coefficient)
    earlier_step = max(step / 2, curve.steps[0])
    recent_scores = curve.scores[curve.steps >= earlier_step]
    noise = -np.diff(recent_scores, axis=0).min(axis=0, initial=0)  # The largest recent decrease.
    finished_slope = (scores - table.get_scores(earlier_step)[is_finished]).mean(axis=0)
    excess_slope = (curve.scores[-1] - curve.interpolate_scores(earlier_step) - finished_slope).clip(min=0)
    upper_bounds = (
        curve.scores[-1]
        + gains.mean(axis=0)
        + noise
        + excess_slope * math.log2(full_steps / step)
        + RACE_STD_MULTIPLIER * gain_std
    )
    return bool((feasible_final_scores > upper_bounds).all(axis=1).any())


def _estimate_gain_std(gains: np.ndarray, fidelity_coefficient: float) -> np.ndarray:
    """Return the predictive standard deviation of another row of `gains`, for each objective.

    The prior is a fraction of the gain, and larger the lower `fidelity_coefficient` is. It is combined with the
    sample's by a geometric mean, so that a few finished curves overrule a prior of any size. Races then end at the
    earliest step that has proved to predict the result.
    """
    count = len(gains)
    prior_std = PRIOR_GAIN_SPREAD * np.abs(gains).mean(axis=0) / max(fidelity_coefficient, MIN_PRIOR_DIVISOR)
    sample_std = np.hypot.reduce(gains - gains.mean(axis=0)) / math.sqrt(
        max(count - 1, 1)
    )  # This cannot overflow.
    prior_weight = PRIOR_GAIN_COUNT / (PRIOR_GAIN_COUNT + count - 1)
    return prior_std**prior_weight * sample_std ** (1 - prior_weight) * math.sqrt(1 + 1 / count)
