"""Confidence intervals and significance tests across the repeats of an experiment."""

import math

import numpy as np
from numpy.typing import ArrayLike
from scipy import stats

MIN_GAIN_RANGE = 1e-9
"""Gains that vary by less than this differ only by rounding error, so no test applies."""


def compute_margin_of_error(samples: ArrayLike) -> np.ndarray:
    """Return the half-width of the 95% t-interval for the mean of `samples` over axis 0, or NaN for one sample."""
    values = np.asarray(samples, float)
    if len(values) < 2:
        return np.full(values.shape[1:], math.nan)
    return stats.t.ppf(0.975, len(values) - 1) * values.std(axis=0, ddof=1) / math.sqrt(len(values))


def compute_gain_p_value(gains: ArrayLike) -> float:
    """Return the p-value of a one-sided t-test that the mean of the paired differences `gains` is above 0.

    The result is NaN if there is only one gain, or if all are equal.
    """
    values = np.asarray(gains, float)
    if len(values) < 2 or np.ptp(values) < MIN_GAIN_RANGE:
        return math.nan
    return float(stats.ttest_1samp(values, 0, alternative="greater").pvalue)
