"""The covariance function that all Gaussian processes of the search share, and its inputs."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

LOCAL_LENGTH_SCALE = 0.3
"""The feature distance within which cells are near-duplicates. Random pairs lie about 1.4 apart."""


class GPInputs(NamedTuple):
    """The inputs of a Gaussian process at `n` points."""

    features: np.ndarray
    """The inputs of the stationary kernels, with shape (n, feature_count)."""
    linear_features: np.ndarray
    """The inputs of the linear kernel, with shape (n, k), scaled so that each coefficient has a N(0, 1) prior."""
    prior_mean: np.ndarray
    """The prior mean at each point, with shape (n,)."""


class Kernel(NamedTuple):
    """The sum of a linear kernel, a Matérn 3/2 kernel and a short-range RBF kernel, with Gaussian noise.

    For features x and linear features z, the covariance of the latent function is

        k(x, x') = z · z'
                 + matern_variance * (1 + √3 r) * exp(-√3 r)
                 + local_variance * exp(-|x - x'|² / (2 * LOCAL_LENGTH_SCALE²))

    where r² = Σ_j ard_weights[j] * (x_j - x'_j)². The RBF term is the variation that only near-duplicates share.
    See Rasmussen and Williams (2006), Gaussian Processes for Machine Learning, section 4.2.
    """

    ard_weights: np.ndarray | float
    """Each feature's inverse squared length scale in the Matérn term (automatic relevance determination)."""
    matern_variance: float
    local_variance: float
    noise_variance: float

    def build_covariance_function(self, inputs: GPInputs) -> Callable[[GPInputs], np.ndarray]:
        """Return a function from `m` other points to their noise-free covariance with the `n` points of `inputs`.

        The function's result has shape (m, n).
        """
        scales = np.sqrt(self.ard_weights)
        compute_scaled_distances = build_squared_distance_function(inputs.features * scales)
        compute_distances = build_squared_distance_function(inputs.features)

        def compute_covariance(others: GPInputs) -> np.ndarray:
            linear = others.linear_features @ inputs.linear_features.T
            matern = _evaluate_matern_kernel(compute_scaled_distances(others.features * scales))
            covariance = linear + self.matern_variance * matern
            if not self.local_variance:
                return covariance
            return covariance + self.local_variance * evaluate_local_kernel(
                compute_distances(others.features)
            )

        return compute_covariance

    def compute_prior_variance(self, inputs: GPInputs) -> np.ndarray:
        """Return the prior variance of a noisy observation at each point of `inputs`, with shape (n,)."""
        linear_variance = np.einsum("ij,ij->i", inputs.linear_features, inputs.linear_features)
        return self.matern_variance + self.local_variance + self.noise_variance + linear_variance


def build_squared_distance_function(rows: np.ndarray) -> Callable[[np.ndarray], np.ndarray]:
    """Return a function from an (m, d) array to its (m, n) squared Euclidean distances to the (n, d) `rows`."""
    squared_norms = np.einsum("ij,ij->i", rows, rows)

    def compute_squared_distances(other_rows: np.ndarray) -> np.ndarray:
        squared_distances = other_rows @ rows.T
        squared_distances *= -2
        squared_distances += squared_norms
        squared_distances += np.einsum("ij,ij->i", other_rows, other_rows)[:, None]
        return np.maximum(squared_distances, 0, out=squared_distances)

    return compute_squared_distances


def evaluate_local_kernel(squared_distances: np.ndarray) -> np.ndarray:
    """Return the unit-variance RBF kernel with length scale `LOCAL_LENGTH_SCALE` at `squared_distances`."""
    return np.exp(squared_distances / (-2 * LOCAL_LENGTH_SCALE**2))


def _evaluate_matern_kernel(squared_distances: np.ndarray) -> np.ndarray:
    """Return the unit-variance Matérn 3/2 kernel at `squared_distances`, which are in units of the length scale."""
    scaled_distances = np.sqrt(3 * squared_distances)
    return (1 + scaled_distances) * np.exp(-scaled_distances)
