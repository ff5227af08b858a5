"""Tests of the Gaussian process against the textbook formulas, which are computed here with dense inverses."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.spatial.distance import cdist
from scipy.stats import multivariate_normal

from divnas_tune.core.surrogates.gp import GaussianProcess
from divnas_tune.core.surrogates.kernel_fitting import NegativeLogPosterior, build_kernel, fit_kernel
from divnas_tune.core.surrogates.kernels import LOCAL_LENGTH_SCALE, GPInputs, Kernel

KERNEL = Kernel(np.array([0.5, 2.0, 1.0]), matern_variance=1.5, local_variance=0.4, noise_variance=0.1)
FEATURE_GROUPS = np.array([0, 1, 1])
MEDIAN_LENGTH_SCALE = 2.0


def sample_inputs(row_count, seed):
    rng = np.random.default_rng(seed)
    return GPInputs(rng.random((row_count, 3)), rng.normal(size=(row_count, 2)), rng.normal(size=row_count))


TRAINING_INPUTS = sample_inputs(12, seed=0)
TEST_INPUTS = sample_inputs(5, seed=1)
TARGETS = np.random.default_rng(2).normal(size=12)
RESIDUALS = TARGETS - TRAINING_INPUTS.prior_mean


def compute_covariance(kernel, row_inputs, column_inputs):
    scales = np.sqrt(kernel.ard_weights)
    distances = np.sqrt(3) * cdist(row_inputs.features * scales, column_inputs.features * scales)
    squared_distances = cdist(row_inputs.features, column_inputs.features, "sqeuclidean")
    return (
        row_inputs.linear_features @ column_inputs.linear_features.T
        + kernel.matern_variance * (1 + distances) * np.exp(-distances)
        + kernel.local_variance * np.exp(-squared_distances / (2 * LOCAL_LENGTH_SCALE**2))
    )


def compute_training_covariance(kernel):
    return compute_covariance(kernel, TRAINING_INPUTS, TRAINING_INPUTS) + kernel.noise_variance * np.eye(12)


def select_rows(inputs, indices):
    return GPInputs(*(array[indices] for array in inputs))


def predict_target(index, conditioning_indices):
    process = GaussianProcess(
        KERNEL, select_rows(TRAINING_INPUTS, conditioning_indices), TARGETS[conditioning_indices]
    )
    return process.compute_posterior(select_rows(TRAINING_INPUTS, [index]))


@pytest.mark.parametrize("kernel", [KERNEL, KERNEL._replace(local_variance=0.0)])
def test_the_posterior_matches_the_textbook_formulas(kernel):
    cross_covariance = compute_covariance(kernel, TEST_INPUTS, TRAINING_INPUTS)
    gain = cross_covariance @ np.linalg.inv(compute_training_covariance(kernel))
    expected_mean = TEST_INPUTS.prior_mean + gain @ RESIDUALS
    expected_covariance = compute_covariance(kernel, TEST_INPUTS, TEST_INPUTS) - gain @ cross_covariance.T

    process = GaussianProcess(kernel, TRAINING_INPUTS, TARGETS)
    posterior = process.compute_posterior(TEST_INPUTS)

    assert_allclose(posterior.mean, expected_mean)
    assert_allclose(process.predict_mean(TEST_INPUTS), expected_mean)
    assert_allclose(posterior.variance, expected_covariance.diagonal() + kernel.noise_variance)
    assert_allclose(posterior.compute_covariance(np.array([3, 0])), expected_covariance[[3, 0]], atol=1e-10)


def test_the_posterior_without_observations_is_the_prior():
    process = GaussianProcess(KERNEL, sample_inputs(0, seed=0), np.zeros(0))
    posterior = process.compute_posterior(TEST_INPUTS)
    prior_variance = compute_covariance(KERNEL, TEST_INPUTS, TEST_INPUTS).diagonal()
    assert_allclose(posterior.mean, TEST_INPUTS.prior_mean)
    assert_allclose(posterior.variance, prior_variance + KERNEL.noise_variance)


def test_linear_coefficients_match_bayesian_linear_regression():
    linear_features = TRAINING_INPUTS.linear_features
    residual_precision = np.linalg.inv(
        compute_training_covariance(KERNEL) - linear_features @ linear_features.T
    )
    posterior_precision = np.eye(2) + linear_features.T @ residual_precision @ linear_features
    expected = np.linalg.solve(posterior_precision, linear_features.T @ residual_precision @ RESIDUALS)
    assert_allclose(GaussianProcess(KERNEL, TRAINING_INPUTS, TARGETS).linear_coefficients, expected)


def test_one_step_predictions_match_refitting_on_each_prefix():
    expected = [predict_target(index, np.arange(index)).mean[0] for index in range(12)]
    assert_allclose(GaussianProcess(KERNEL, TRAINING_INPUTS, TARGETS).one_step_predictions, expected)


def test_leave_one_out_z_scores_match_refitting_without_each_target():
    posteriors = [predict_target(index, np.delete(np.arange(12), index)) for index in range(12)]
    means = np.concatenate([posterior.mean for posterior in posteriors])
    stds = np.sqrt(np.concatenate([posterior.variance for posterior in posteriors]))
    process = GaussianProcess(KERNEL, TRAINING_INPUTS, TARGETS)
    assert_allclose(process.leave_one_out_z_scores, (TARGETS - means) / stds)


def test_other_outputs_match_the_posterior_mean_under_a_zero_prior_mean():
    other_targets = np.random.default_rng(3).normal(size=(12, 4))
    cross_covariance = compute_covariance(KERNEL, TEST_INPUTS, TRAINING_INPUTS)
    expected = cross_covariance @ np.linalg.solve(compute_training_covariance(KERNEL), other_targets)
    process = GaussianProcess(KERNEL, TRAINING_INPUTS, TARGETS)
    assert_allclose(process.predict_other_outputs(TEST_INPUTS, other_targets), expected)


def test_a_fitted_scale_makes_the_process_invariant_to_the_target_unit():
    process = GaussianProcess(KERNEL, TRAINING_INPUTS, TARGETS, should_fit_scale=True)
    rescaled_process = GaussianProcess(KERNEL, TRAINING_INPUTS, 1000 * TARGETS, should_fit_scale=True)
    assert_allclose(rescaled_process.predict_mean(TEST_INPUTS), process.predict_mean(TEST_INPUTS))


@pytest.fixture
def objective():
    return NegativeLogPosterior(TRAINING_INPUTS, TARGETS, FEATURE_GROUPS, MEDIAN_LENGTH_SCALE)


@pytest.mark.parametrize("seed", range(3))
def test_the_loss_is_the_negative_log_marginal_likelihood_plus_the_negative_log_prior(objective, seed):
    parameters = np.random.default_rng(seed).normal(size=objective.parameter_count)
    covariance = compute_training_covariance(build_kernel(parameters, FEATURE_GROUPS, MEDIAN_LENGTH_SCALE))
    log_likelihood = multivariate_normal(TRAINING_INPUTS.prior_mean, covariance).logpdf(TARGETS)
    omitted_constant = len(TARGETS) * np.log(2 * np.pi) / 2
    loss, _ = objective.compute_loss_and_gradient(parameters)
    assert loss + omitted_constant == pytest.approx(parameters @ parameters / 2 - log_likelihood)


@pytest.mark.parametrize("seed", range(5))
def test_the_gradient_matches_central_finite_differences(objective, seed):
    def compute_loss(parameters):
        loss, _ = objective.compute_loss_and_gradient(parameters)
        return loss

    parameters = np.random.default_rng(seed).normal(size=objective.parameter_count)
    step_size = 1e-5
    expected_gradient = [
        (compute_loss(parameters + offset) - compute_loss(parameters - offset)) / (2 * step_size)
        for offset in step_size * np.eye(objective.parameter_count)
    ]
    _, gradient = objective.compute_loss_and_gradient(parameters)
    assert_allclose(gradient, expected_gradient, rtol=1e-5, atol=1e-6)


def test_the_fitted_kernel_weights_the_relevant_feature_highest():
    features = np.random.default_rng(0).uniform(-2, 2, (60, 2))
    inputs = GPInputs(features, np.ones((60, 1)), np.zeros(60))
    kernel = fit_kernel(inputs, np.sin(3 * features[:, 0]), np.array([0, 1]), MEDIAN_LENGTH_SCALE)
    assert kernel.ard_weights[0] > 5 * kernel.ard_weights[1]
