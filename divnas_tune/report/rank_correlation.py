"""The rank correlation between the short and the full results of the promoted cells."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike
from scipy.stats import spearmanr

from divnas_tune.core.search import Search
from divnas_tune.report.trials import collect_observations

MIN_PAIR_COUNT = 5
"""The number of pairs of results that a confidence interval needs."""
RELIABLE_CORRELATION = 0.5


def compute_rank_correlation(short_values: ArrayLike, full_values: ArrayLike) -> float | None:
    """Return Spearman's correlation of `short_values` and `full_values`, or None if either is constant."""
    short_array = np.asarray(short_values)
    full_array = np.asarray(full_values)
    if len(set(short_array)) < 2 or len(set(full_array)) < 2:
        return None
    return float(spearmanr(short_array, full_array).statistic)


@dataclass(frozen=True)
class RankCorrelation:
    """The paired results of the same cells at the lower rung of `steps` steps and at the last rung."""

    steps: int
    short_values: np.ndarray
    full_values: np.ndarray

    @property
    def pair_count(self) -> int:
        """The number of cells that have both results."""
        return len(self.short_values)

    @property
    def coefficient(self) -> float | None:
        """Spearman's correlation, or None if it is undefined."""
        return compute_rank_correlation(self.short_values, self.full_values)

    @property
    def confidence_interval(self) -> tuple[float, float] | None:
        """The lower and upper bound of the 95% confidence interval, or None if there are too few distinct results.

        It uses Fisher's z-transformation, with Fieller's variance for ranks, 1.06 / (n - 3).
        """
        coefficient = self.coefficient
        # Tied results carry no information about their order, so the largest group of them counts once.
        max_tie_count = max(
            np.unique(values, return_counts=True)[1].max(initial=1)
            for values in (self.short_values, self.full_values)
        )
        effective_count = self.pair_count - max_tie_count + 1
        if coefficient is None or effective_count < MIN_PAIR_COUNT:
            return None
        # A few pairs can agree perfectly by chance, and arctanh(1) is infinite.
        max_magnitude = 1 - 1 / effective_count**2
        center = np.arctanh(np.clip(coefficient, -max_magnitude, max_magnitude))
        half_width = 1.96 * np.sqrt(1.06 / (effective_count - 3))
        lower = min(float(np.tanh(center - half_width)), coefficient)
        upper = max(float(np.tanh(center + half_width)), coefficient)
        return lower, upper

    @property
    def interpretation(self) -> str:
        """A sentence that says what the confidence interval implies about the short training."""
        if self.pair_count < MIN_PAIR_COUNT:
            return f"At least {MIN_PAIR_COUNT} are needed to assess the short training."
        interval = self.confidence_interval
        if interval is None:
            return "Too many of the results are tied to assess the short training."
        lower, upper = interval
        if lower > RELIABLE_CORRELATION:
            return "The short training is reliable here: its ranking is close to that of the full training."
        if upper < 0:
            return (
                "The short training is misleading here: those that it ranks higher have worse full results."
            )
        if upper < RELIABLE_CORRELATION:
            return "The short training is a weak predictor here: it says little about the final ranking."
        if lower > 0:
            return "The short training is partly reliable: it beats chance, but its first choice may not be the best."
        return "That is too uncertain to assess the short training; more full trainings would narrow the interval."


def compute_rung_correlations(search: Search) -> list[RankCorrelation]:
    """Return the correlation of each lower rung of `search` with its last rung."""
    *lower_rungs, last_rung = collect_observations(search)
    correlations = []
    for steps, rung in zip(search.options.steps, lower_rungs, strict=False):
        paired_strings = [cell_string for cell_string in last_rung if cell_string in rung]
        short_values = np.array([rung[cell_string].values[0] for cell_string in paired_strings])
        full_values = np.array([last_rung[cell_string].values[0] for cell_string in paired_strings])
        correlations.append(RankCorrelation(steps, short_values, full_values))
    return correlations
