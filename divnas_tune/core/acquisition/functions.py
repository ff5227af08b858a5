"""Acquisition functions, which score candidates given the trials that are pending or already selected."""

from collections.abc import Sequence

import numpy as np
from scipy.special import erfcx, ndtr

from divnas_tune.core.acquisition.pareto import find_pareto_front, get_non_dominated_box_bounds
from divnas_tune.core.surrogates.gp import Posterior

REFERENCE_POINT_MARGIN = 3.0
"""How far the reference point lies below the front, in standard deviations. Less neglects the front's extremes."""
SMOOTHING_STD = 0.3
"""The standard deviation that replaces every nonzero one when candidates are ranked by a point estimate.

Being the same for all, it keeps their order, and it ranks dominated candidates by their distance to the front.
"""


def compute_log_expected_improvement(
    mean: np.ndarray, variance: np.ndarray | float, best_value: np.ndarray | float
) -> np.ndarray:
    """Return log E[max(0, y - best_value)] for y ~ N(`mean`, `variance`), with broadcasting.

    With z = (mean - best_value) / std, it equals log(std) + log(z Φ(z) + φ(z)). For z < 0 the second term is
    computed through erfcx, which stays accurate far below `best_value` (Ament et al., 2023, eq. 9).
    """
    std = np.sqrt(np.maximum(variance, 1e-12))
    z = np.maximum((mean - best_value) / std, -1e4)
    negative_z = np.minimum(z, 0)
    negative_branch = (
        np.log1p(negative_z * np.sqrt(np.pi / 2) * erfcx(-negative_z / np.sqrt(2)))
        - negative_z**2 / 2
        - np.log(2 * np.pi) / 2
    )
    positive_z = np.maximum(z, 0)
    positive_branch = np.log(
        positive_z * ndtr(positive_z) + np.exp(-(positive_z**2) / 2) / np.sqrt(2 * np.pi)
    )
    return np.log(std) + np.where(z < 0, negative_branch, positive_branch)


class LogEHVI:
    """Log expected hypervolume improvement per unit cost, with kriging-believer fantasies.

    The non-dominated region is partitioned into boxes [lower_b, upper_b]. With independent objectives j,

        EHVI(x) = Σ_b Π_j (EI_j(x, lower_bj) - EI_j(x, upper_bj)),  where EI_j(x, t) = E[max(0, f_j(x) - t)]

    and the acquisition value is log EHVI(x) - log cost(x). It is computed in log space throughout, as in Ament et
    al. (2023). With one objective, it is the log expected improvement per unit cost.

    A pending or selected candidate is fantasized to have its posterior mean as its result (the kriging believer of
    Ginsbourger et al., 2010). That extends the front and lowers the variance of correlated candidates, so its
    near-duplicates lose their value.
    """

    def __init__(
        self,
        posteriors: Sequence[Posterior],
        observed_values: np.ndarray,
        log_costs: np.ndarray,
        ucb_std_multiplier: float | None,
    ) -> None:
        """Create the acquisition function, and fantasize the pending trials.

        Args:
            posteriors: For each objective, the joint posterior of the candidates followed by the pending trials.
            observed_values: The results so far, with shape (result_count, objective_count).
            log_costs: The log cost of each candidate, with shape (candidate_count,).
            ucb_std_multiplier: If it is not None, each score is replaced by its upper confidence bound, this many
                standard deviations above the mean.
        """
        self._posteriors = posteriors
        self._observed_values = observed_values
        self._log_costs = log_costs
        self._ucb_std_multiplier = ucb_std_multiplier
        self._means = np.array([posterior.mean for posterior in posteriors])
        self._variances = np.array([posterior.variance for posterior in posteriors])
        point_count = self._means.shape[1]
        # For each objective, the partial Cholesky factor of the posterior covariance, with a row for each fantasy.
        self._cholesky_rows = [np.zeros((0, point_count)) for _ in posteriors]
        self.fantasize(range(len(log_costs), point_count))

    def evaluate_acquisition(self) -> np.ndarray:
        """Return the acquisition value of each candidate, with shape (candidate_count,)."""
        candidate_count = len(self._log_costs)
        means = self._means[:, :candidate_count]
        variances = self._variances[:, :candidate_count]
        has_observations = len(self._observed_values) > 0
        if self._ucb_std_multiplier is None and has_observations:
            reference_point = self._compute_reference_point(self._observed_values)
        else:
            # Promotions are few, so the extremes of their front are uninformative. Predicted ones count too.
            reference_point = self._compute_reference_point(np.vstack([self._observed_values, means.T]))
            # Without a result to improve on, uncertainty has no value.
            if self._ucb_std_multiplier and has_observations:
                exploration_bonus = self._ucb_std_multiplier * np.sqrt(variances.clip(0))
                means = means + exploration_bonus
            variances = np.where(variances != 0, SMOOTHING_STD**2, 0.0)
        boxes = get_non_dominated_box_bounds(self._observed_values, reference_point)
        log_box_volumes = sum(
            _compute_log_expected_lengths(mean, variance, lower, upper)
            for mean, variance, lower, upper in zip(
                means, variances, boxes.lower.T, boxes.upper.T, strict=True
            )
        )
        # Rounding keeps the last bits of a linear algebra library from deciding ties.
        return (np.logaddexp.reduce(log_box_volumes, axis=0) - self._log_costs).round(6)

    def fantasize(self, indices: Sequence[int]) -> None:
        """Condition on a result at the posterior mean for each point in `indices`. The means do not change."""
        index_array = np.array(indices, int)
        if not len(index_array):
            return
        self._observed_values = np.vstack([self._observed_values, self._means[:, index_array].T])
        for objective_index, posterior in enumerate(self._posteriors):
            variance = self._variances[objective_index]
            for index, covariance in zip(index_array, posterior.compute_covariance(index_array), strict=True):
                previous_rows = self._cholesky_rows[objective_index]
                conditional_covariance = covariance - previous_rows[:, index] @ previous_rows
                new_row = conditional_covariance / np.sqrt(max(variance[index], 1e-9))
                self._cholesky_rows[objective_index] = np.vstack([previous_rows, new_row])
                variance -= new_row**2

    def _compute_reference_point(self, values: np.ndarray) -> np.ndarray:
        """Return a point below both the Pareto front of `values` and that of the observed values."""
        observed_front = self._observed_values[find_pareto_front(self._observed_values)]
        return (
            np.vstack([values[find_pareto_front(values)], observed_front]).min(axis=0)
            - REFERENCE_POINT_MARGIN
        )


def _compute_log_expected_lengths(
    mean: np.ndarray, variance: np.ndarray, lower: np.ndarray, upper: np.ndarray
) -> np.ndarray:
    """Return log(EI(lower) - EI(upper)) along one objective, with shape (box_count, candidate_count).

    That is the log of the expected length of each box's side that a candidate dominates.
    """
    thresholds, threshold_indices = np.unique(np.concatenate([lower, upper]), return_inverse=True)
    log_improvements = np.full((len(thresholds), len(mean)), -np.inf)
    # The last threshold is infinite, so its expected improvement is 0.
    log_improvements[:-1] = compute_log_expected_improvement(mean, variance, thresholds[:-1, None])
    at_lower, at_upper = np.split(log_improvements[threshold_indices], 2)
    return at_lower + np.log(-np.expm1(np.minimum(at_upper - at_lower, -1e-12)))


class FixedScoreAcquisition:
    """An acquisition function whose values are the constant `scores`, whichever candidates are selected."""

    def __init__(self, scores: np.ndarray) -> None:
        self._scores = scores

    def evaluate_acquisition(self) -> np.ndarray:
        """Return the scores."""
        return self._scores

    def fantasize(self, indices: Sequence[int]) -> None:
        """Ignore `indices`, because the scores are fixed."""


AcquisitionFunction = LogEHVI | FixedScoreAcquisition
