"""Tests of the log expected hypervolume improvement."""

import math

import numpy as np
import pytest

from divnas_tune.core.acquisition.functions import (
    REFERENCE_POINT_MARGIN,
    LogEHVI,
    compute_log_expected_improvement,
)
from divnas_tune.core.surrogates.gp import Posterior


def test_the_acquisition_value_matches_a_monte_carlo_estimate():
    observed_values = np.array([[1.0, -1.0], [-0.5, 0.5]])
    means = np.array([0.3, 0.1])
    variances = np.array([0.5, 1.5])
    posteriors = [Posterior(means[[index]], variances[[index]], None) for index in range(2)]
    reference_point = observed_values.min(axis=0) - REFERENCE_POINT_MARGIN
    rng = np.random.default_rng(0)
    points = rng.uniform(reference_point, 6, (10**6, 2))
    outcomes = rng.normal(means, np.sqrt(variances), (10**6, 2))
    is_already_dominated = (points[:, None] < observed_values).all(axis=2).any(axis=1)
    is_newly_dominated = (points < outcomes).all(axis=1) & ~is_already_dominated
    expected_improvement = is_newly_dominated.mean() * np.prod(6 - reference_point)

    [log_improvement] = LogEHVI(posteriors, observed_values, np.zeros(1), None).evaluate_acquisition()

    assert math.exp(log_improvement) == pytest.approx(expected_improvement, rel=0.03)


def test_pending_trials_are_fantasized_at_their_posterior_mean():
    rng = np.random.default_rng(0)
    factor = rng.normal(size=(5, 5))
    covariance = factor @ factor.T
    mean = np.array([0.1, 0.4, -0.3, 0.8, 0.2])
    posterior = Posterior(mean, covariance.diagonal(), covariance.__getitem__)
    log_costs = np.array([0.0, 1.0, 2.0])
    explained_covariance = covariance[:3, 3:] @ np.linalg.solve(covariance[3:, 3:], covariance[3:, :3])
    conditional_variance = (covariance[:3, :3] - explained_covariance).diagonal()
    expected = compute_log_expected_improvement(mean[:3], conditional_variance, best_value=0.8) - log_costs

    acquisition = LogEHVI([posterior], np.array([[0.5]]), log_costs, None)

    np.testing.assert_allclose(acquisition.evaluate_acquisition(), expected, atol=1e-5)
