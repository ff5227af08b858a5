"""Maximum a posteriori estimation of a kernel's hyperparameters.

Every hyperparameter has a log-normal prior. The optimizer works on `parameters`, the logarithms of the
hyperparameters in prior standard deviations from the prior median. The first four entries are the shared ARD
weight, the Matérn variance, the local variance and the noise variance. One entry for each feature group follows,
which is the deviation of that group's ARD weight from the shared one.
"""

import numpy as np
from scipy.optimize import minimize

from divnas_tune.core.surrogates.gp import compute_inverse_cholesky
from divnas_tune.core.surrogates.kernels import (
    GPInputs,
    Kernel,
    build_squared_distance_function,
    evaluate_local_kernel,
)

# The prior medians assume standardized targets that are mostly smooth.
MEDIAN_MATERN_VARIANCE = 3.0
MEDIAN_LOCAL_VARIANCE = 0.1
MEDIAN_NOISE_VARIANCE = 0.03
SHARED_LOG_STDS = np.array([1.0, 0.8, 1.5, 1.5])
"""The prior standard deviations of the logarithms of the four shared hyperparameters."""
SHARED_PARAMETER_COUNT = len(SHARED_LOG_STDS)
GROUP_LOG_STD = 0.8
"""The prior standard deviation of the logarithm of a group's ARD weight around the shared one."""
PARAMETER_BOUNDS = (-4, 4)
MAX_ITERATIONS = 10


def build_kernel(parameters: np.ndarray, feature_groups: np.ndarray, median_length_scale: float) -> Kernel:
    """Return the kernel at `parameters`. `feature_groups` holds the group index of each feature."""
    medians = [median_length_scale**-2, MEDIAN_MATERN_VARIANCE, MEDIAN_LOCAL_VARIANCE, MEDIAN_NOISE_VARIANCE]
    shared_weight, *variances = np.exp(SHARED_LOG_STDS * parameters[:SHARED_PARAMETER_COUNT]) * medians
    group_factors = np.exp(GROUP_LOG_STD * parameters[SHARED_PARAMETER_COUNT:])
    return Kernel(shared_weight * group_factors[feature_groups], *variances)


class NegativeLogPosterior:
    """The negative log marginal likelihood of a Gaussian process plus the negative log prior of its kernel.

    With the residuals r = y - μ(X), their covariance K and the `parameters` θ, the loss is, up to a constant,

        L(θ) = rᵀ K⁻¹ r / 2 + log det(K) / 2 + |θ|² / 2
        ∂L/∂θ_j = tr((K⁻¹ - a aᵀ) ∂K/∂θ_j) / 2 + θ_j,  where a = K⁻¹ r

    See Rasmussen and Williams (2006), Gaussian Processes for Machine Learning, section 5.4.1.
    """

    def __init__(
        self, inputs: GPInputs, targets: np.ndarray, feature_groups: np.ndarray, median_length_scale: float
    ) -> None:
        """Precompute the terms of K that do not depend on θ. The arguments are those of `fit_kernel`."""
        self._group_indices = np.arange(feature_groups.max() + 1)
        self.parameter_count = SHARED_PARAMETER_COUNT + len(self._group_indices)
        self._median_length_scale = median_length_scale
        self._residuals = targets - inputs.prior_mean
        blocks = [inputs.features[:, feature_groups == group] for group in self._group_indices]
        # The shape is (group_count, n * n).
        self._squared_distances = np.array(
            [build_squared_distance_function(block)(block).ravel() for block in blocks]
        )
        self._linear_covariance = inputs.linear_features @ inputs.linear_features.T
        local_correlation = evaluate_local_kernel(self._squared_distances.sum(axis=0))
        self._local_correlation = local_correlation.reshape(len(targets), len(targets))

    def compute_loss_and_gradient(self, parameters: np.ndarray) -> tuple[float, np.ndarray]:
        """Return L and its gradient at `parameters`, which has shape (parameter_count,)."""
        target_count = len(self._residuals)
        kernel = build_kernel(parameters, self._group_indices, self._median_length_scale)
        scaled_distances = np.sqrt(3 * np.asarray(kernel.ard_weights) @ self._squared_distances)
        scaled_distances = scaled_distances.reshape(target_count, target_count)
        exponential_term = kernel.matern_variance * np.exp(-scaled_distances)
        matern_covariance = (1 + scaled_distances) * exponential_term
        inverse_cholesky = compute_inverse_cholesky(
            self._linear_covariance
            + matern_covariance
            + kernel.local_variance * self._local_correlation
            + kernel.noise_variance * np.eye(target_count)
        )
        precision = inverse_cholesky.T @ inverse_cholesky
        dual_coefficients = precision @ self._residuals
        quadratic_terms = (dual_coefficients @ self._residuals + parameters @ parameters) / 2
        loss = quadratic_terms - np.log(inverse_cholesky.diagonal()).sum()

        # Apply the chain rule from ∂L/∂K to the logarithm of each hyperparameter. For the Matérn term,
        # ∂K/∂log(weight) = -1.5 * weight * squared_distance * exponential_term.
        covariance_gradient = (precision - np.outer(dual_coefficients, dual_coefficients)) / 2
        weighted_distances = self._squared_distances @ (covariance_gradient * exponential_term).ravel()
        group_gradient = -1.5 * kernel.ard_weights * weighted_distances
        shared_gradient = [
            group_gradient.sum(),
            np.vdot(covariance_gradient, matern_covariance),
            kernel.local_variance * np.vdot(covariance_gradient, self._local_correlation),
            kernel.noise_variance * covariance_gradient.trace(),
        ]
        likelihood_gradient = np.concatenate(
            [SHARED_LOG_STDS * shared_gradient, GROUP_LOG_STD * group_gradient]
        )
        return loss, likelihood_gradient + parameters


def fit_kernel(
    inputs: GPInputs, targets: np.ndarray, feature_groups: np.ndarray, median_length_scale: float
) -> Kernel:
    """Return the most probable kernel for `targets` at `inputs`, by L-BFGS-B from the prior median.

    Features with the same entry in `feature_groups` share a length scale, whose prior median is
    `median_length_scale`. With four targets or fewer, the result is the prior median.
    """
    objective = NegativeLogPosterior(inputs, targets, feature_groups, median_length_scale)
    parameters = np.zeros(objective.parameter_count)
    if len(targets) > SHARED_PARAMETER_COUNT:
        parameters = minimize(
            objective.compute_loss_and_gradient,
            parameters,
            jac=True,
            method="L-BFGS-B",
            bounds=[PARAMETER_BOUNDS] * len(parameters),
            options={"maxiter": MAX_ITERATIONS},
        ).x
    # Rounding gives the same kernel on machines whose floating-point results differ in the last bits.
    return build_kernel(parameters.round(2), feature_groups, median_length_scale)
