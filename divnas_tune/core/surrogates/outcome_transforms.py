"""Transforms that put objective values on a scale that a model can fit, whatever their unit and outliers."""

import numpy as np
from scipy.special import ndtri

MAX_REGRET_RATIO = 30
"""A regret beyond this multiple of the typical one indicates a diverged trial, and its size is uninformative."""


def compute_normal_scores(values: np.ndarray) -> np.ndarray:
    """Return the rank-based inverse normal transform Φ⁻¹((rank - 1/2) / n) of the `n` `values`.

    Tied values share their mean rank.
    """
    sorted_values = np.sort(values)
    lower_ranks = np.searchsorted(sorted_values, values, "left")
    upper_ranks = np.searchsorted(sorted_values, values, "right")
    return ndtri((lower_ranks + upper_ranks) / (2 * len(values)))


def compute_log_regret_scores(values: np.ndarray) -> np.ndarray:
    """Return the standardized negative log regret of `values`, where regret = max(values) - value.

    Before standardization, a score is -log(min(regret / typical_regret, MAX_REGRET_RATIO) + 1/2). Unlike a rank
    transform, this keeps a smooth optimum smooth.
    """
    regrets = values.max(initial=-np.inf) / 2 - values / 2  # Halving prevents overflow.
    if not regrets.any():
        return regrets
    log_regrets = np.log(np.sort(regrets[regrets > 0]))
    log_max_ratio = np.log(MAX_REGRET_RATIO)
    # The typical regret is the median. If most trials diverged, it is derived from the lower quartile instead.
    log_typical_regret = min(
        log_regrets[len(log_regrets) // 2], log_regrets[len(log_regrets) // 4] + log_max_ratio
    )
    with np.errstate(divide="ignore"):
        scores = -np.log(np.exp(np.minimum(np.log(regrets) - log_typical_regret, log_max_ratio)) + 0.5)
    return (scores - scores.mean()) / scores.std()


def subsample_by_rank(scores: np.ndarray, max_count: int) -> np.ndarray:
    """Return at most `max_count` ascending indices into `scores`.

    Half of them are those of the highest scores, and the rest are evenly spaced over the remaining ranks.
    """
    if len(scores) <= max_count:
        return np.arange(len(scores))
    order = np.argsort(-scores, kind="stable")
    top_count = max_count // 2
    spaced_ranks = np.linspace(top_count, len(scores) - 1, max_count - top_count).astype(int)
    return np.sort(np.concatenate([order[:top_count], order[spaced_ranks]]))


def compute_correlation(x: np.ndarray, y: np.ndarray) -> float:
    """Return the Pearson correlation of `x` and `y`, or 0 if either is constant or has fewer than 3 values."""
    if len(x) > 2 and np.ptp(x) and np.ptp(y):
        return float(np.corrcoef(x, y)[0, 1])
    return 0.0
