"""Exact Gaussian process regression, on which every built-in surrogate except the neural ensembles is based."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy.linalg import lapack

from divnas_tune.core.surrogates.kernels import GPInputs, Kernel


class Posterior(NamedTuple):
    """A multivariate normal distribution over the scores of `m` points, whose covariance is computed on demand."""

    mean: np.ndarray
    """The mean, with shape (m,)."""
    variance: np.ndarray
    """The marginal variance, with shape (m,)."""
    compute_covariance: Callable[[np.ndarray], np.ndarray]
    """A function from `k` indices to those rows of the covariance matrix, with shape (k, m)."""

    def scale_uncertainty(self, factors: np.ndarray) -> Posterior:
        """Return a posterior with the same mean, whose standard deviations are multiplied by the (m,) `factors`."""
        return Posterior(
            self.mean,
            factors**2 * self.variance,
            lambda indices: factors[indices, None] * self.compute_covariance(indices) * factors,
        )


class GaussianProcess:
    """A Gaussian process conditioned on `n` noisy observations.

    With the prior mean μ, the kernel k, the training inputs X, the targets y and K = k(X, X) + noise_variance * I,
    the posterior is

        mean(x) = μ(x) + k(x, X) K⁻¹ (y - μ(X))
        cov(x, x') = k(x, x') - k(x, X) K⁻¹ k(X, x')

    See Rasmussen and Williams (2006), Gaussian Processes for Machine Learning, section 2.2. Conditioning takes
    O(n³) time for the Cholesky factorization K = L Lᵀ.
    """

    def __init__(
        self, kernel: Kernel, inputs: GPInputs, targets: np.ndarray, *, should_fit_scale: bool = False
    ) -> None:
        """Condition the prior that `kernel` and `inputs` define on `targets`, which has shape (n,).

        With `should_fit_scale`, the unit of `targets` is unknown, and they are multiplied by the most probable
        scale. The attribute `targets` holds the scaled values.
        """
        self.kernel = kernel
        self._inputs = inputs
        self._compute_cross_covariance = kernel.build_covariance_function(inputs)
        covariance = self._compute_cross_covariance(inputs) + kernel.noise_variance * np.eye(len(targets))
        self._inverse_cholesky = compute_inverse_cholesky(covariance)
        whitened_targets = self._inverse_cholesky @ targets
        whitened_prior_mean = self._inverse_cholesky @ inputs.prior_mean
        scale = 1.0
        if should_fit_scale and targets.any():
            scale = _estimate_target_scale(whitened_targets, whitened_prior_mean)
        self.targets = scale * targets
        self._whitened_residuals = scale * whitened_targets - whitened_prior_mean
        self._dual_coefficients = self._inverse_cholesky.T @ self._whitened_residuals

    @property
    def linear_coefficients(self) -> np.ndarray:
        """The posterior mean of each linear feature's coefficient, whose prior is N(0, 1)."""
        return self._inputs.linear_features.T @ self._dual_coefficients

    @property
    def one_step_predictions(self) -> np.ndarray:
        """The posterior mean of each target given only the targets before it, with shape (n,)."""
        return self.targets - self._whitened_residuals / self._inverse_cholesky.diagonal()

    @property
    def leave_one_out_predictions(self) -> np.ndarray:
        """The posterior mean of each target given all the others, with shape (n,)."""
        return self.targets - self._dual_coefficients / (self._inverse_cholesky**2).sum(axis=0)

    @property
    def leave_one_out_z_scores(self) -> np.ndarray:
        """The error of predicting each target from all the others, in predictive standard deviations.

        It equals [K⁻¹ (y - μ)]_i / sqrt([K⁻¹]_ii); see Rasmussen and Williams (2006), section 5.4.2.
        """
        return self._dual_coefficients / np.linalg.norm(self._inverse_cholesky, axis=0)

    def predict_mean(self, inputs: GPInputs) -> np.ndarray:
        """Return the posterior mean at the `m` points of `inputs`, with shape (m,)."""
        return inputs.prior_mean + self._compute_cross_covariance(inputs) @ self._dual_coefficients

    def predict_other_outputs(self, inputs: GPInputs, other_targets: np.ndarray) -> np.ndarray:
        """Return the (m, k) posterior means at `inputs` of `k` further outputs, without another factorization.

        `other_targets` has shape (n, k). The outputs share the kernel and the training inputs, and have zero
        prior mean.
        """
        dual_coefficients = self._inverse_cholesky.T @ (self._inverse_cholesky @ other_targets)
        return self._compute_cross_covariance(inputs) @ dual_coefficients

    def compute_posterior(self, inputs: GPInputs) -> Posterior:
        """Return the joint posterior at `inputs`. Its variance includes the noise, but its covariance does not."""
        compute_prior_covariance = self.kernel.build_covariance_function(inputs)
        whitened_covariance = self._compute_cross_covariance(inputs) @ self._inverse_cholesky.T

        def compute_covariance(indices: np.ndarray) -> np.ndarray:
            selected_inputs = GPInputs(*(array[indices] for array in inputs))
            explained_covariance = whitened_covariance[indices] @ whitened_covariance.T
            return compute_prior_covariance(selected_inputs) - explained_covariance

        mean = inputs.prior_mean + whitened_covariance @ self._whitened_residuals
        explained_variance = np.einsum("ij,ij->i", whitened_covariance, whitened_covariance)
        variance = np.maximum(self.kernel.compute_prior_variance(inputs) - explained_variance, 0)
        return Posterior(mean, variance, compute_covariance)


def compute_inverse_cholesky(covariance: np.ndarray) -> np.ndarray:
    """Return L⁻¹, where L is the lower-triangular Cholesky factor of the possibly empty matrix `covariance`."""
    if not len(covariance):
        return covariance
    return lapack.dtrtri(np.linalg.cholesky(covariance), lower=1)[0]


def _estimate_target_scale(whitened_targets: np.ndarray, whitened_prior_mean: np.ndarray) -> float:
    """Return the s > 0 that maximizes (n - 1) log s - |s * whitened_targets - whitened_prior_mean|² / 2."""
    inner_product = whitened_targets @ whitened_prior_mean
    squared_norm = whitened_targets @ whitened_targets
    discriminant = inner_product**2 + 4 * (len(whitened_targets) - 1) * squared_norm
    return (inner_product + np.sqrt(discriminant)) / (2 * squared_norm)
