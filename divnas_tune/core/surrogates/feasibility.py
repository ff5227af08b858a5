"""The probability that a candidate meets the constraints whose values results report."""

from typing import Any, NamedTuple

import numpy as np
from scipy.special import log_ndtr

from divnas_tune.core.encoding.encoders import Candidate, EncodedCandidates, EncodeFunction, Encoder
from divnas_tune.core.history import History
from divnas_tune.core.surrogates.gp import GaussianProcess
from divnas_tune.core.surrogates.kernel_fitting import fit_kernel
from divnas_tune.core.surrogates.kernels import GPInputs, Kernel
from divnas_tune.core.surrogates.multi_fidelity import (
    KERNEL_REFIT_GROWTH,
    MAX_FIRST_RUNG_RESULTS,
    MAX_KERNEL_FIT_RESULTS,
    round_down_to_power,
)
from divnas_tune.core.surrogates.outcome_transforms import subsample_by_rank

MIN_EXPLORATION_PROBABILITY = 0.05
"""A random candidate with a lower probability of feasibility is discarded."""
FEASIBILITY_EXPONENT = 4
"""An optimum usually lies on a constraint's boundary. With an exponent of 1, most trials fall just outside it."""
MAX_MAGNITUDE_RATIO = 1e3
"""A constraint value beyond this multiple of the typical one is a penalty marker, whose size is uninformative."""


class _Measurement(NamedTuple):
    """The value of one constraint in one result."""

    cell: Candidate
    value: float


class _Observations(NamedTuple):
    """The training data of one constraint. A target below `threshold` is feasible."""

    inputs: GPInputs
    targets: np.ndarray
    threshold: float


class _FittedConstraint(NamedTuple):
    """The model of one constraint. A value of `process` below `threshold` is feasible."""

    process: GaussianProcess
    threshold: float


class _CachedKernel(NamedTuple):
    """A kernel that was fitted to the first `measurement_count` measurements of a constraint."""

    measurement_count: int
    kernel: Kernel


class ConstraintModel:
    """One Gaussian process for each violated constraint, as in Gardner et al. (2014).

    With independent posteriors N(mean_c, variance_c), the probability of feasibility is the product over the
    constraints c of Φ((threshold_c - mean_c) / sqrt(variance_c)). It is a function of `history` alone.
    """

    def __init__(self, encoder: Encoder, history: History, encode: EncodeFunction) -> None:
        self._encoder = encoder
        self._history = history
        self._encode = encode
        self._result_count = 0
        self._models: list[_FittedConstraint] = []
        self._kernels: dict[str, _CachedKernel] = {}

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_result_count": 0, "_models": []}

    @property
    def is_active(self) -> bool:
        """Whether any result has violated a constraint."""
        return any(any(rung.violations) for rung in self._history.rungs)

    def compute_log_weights(self, encoded: EncodedCandidates) -> np.ndarray:
        """Return the log of the factor by which feasibility scales the acquisition value of each row of `encoded`."""
        return FEASIBILITY_EXPONENT * self.predict_log_feasibility(encoded)

    def predict_log_feasibility(self, encoded: EncodedCandidates) -> np.ndarray:
        """Return the log probability that each row of `encoded` meets every constraint, with shape (row_count,)."""
        log_probabilities = np.zeros(encoded.row_count)
        if not self.is_active:
            return log_probabilities
        for process, threshold in self._fit_models():
            posterior = process.compute_posterior(_build_inputs(encoded))
            log_probabilities += log_ndtr((threshold - posterior.mean) / np.sqrt(posterior.variance + 1e-12))
        return log_probabilities

    def predict_violation(self, encoded: EncodedCandidates) -> np.ndarray:
        """Return whether each row of `encoded` is almost certainly infeasible."""
        return self.predict_log_feasibility(encoded) < np.log(MIN_EXPLORATION_PROBABILITY)

    def _fit_models(self) -> list[_FittedConstraint]:
        if self._result_count != len(self._history.results):
            measurements_by_name: dict[str, list[_Measurement]] = {}
            for result in self._history.results:
                for name, value in result.constraints:
                    measurements_by_name.setdefault(name, []).append(_Measurement(result.cell, value))
            self._models = [
                self._fit_model(name, measurements)
                for name, measurements in sorted(measurements_by_name.items())
                if any(measurement.value > 0 for measurement in measurements)
            ]
            self._result_count = len(self._history.results)
        return self._models

    def _fit_model(self, name: str, measurements: list[_Measurement]) -> _FittedConstraint:
        measurement_count = round_down_to_power(len(measurements), KERNEL_REFIT_GROWTH)
        if name not in self._kernels or self._kernels[name].measurement_count != measurement_count:
            inputs, targets, _ = self._prepare_observations(
                measurements[:measurement_count], MAX_KERNEL_FIT_RESULTS
            )
            kernel = fit_kernel(
                inputs, targets, self._encoder.feature_groups, self._encoder.median_length_scale
            )
            self._kernels[name] = _CachedKernel(measurement_count, kernel)
        inputs, targets, threshold = self._prepare_observations(measurements, MAX_FIRST_RUNG_RESULTS)
        return _FittedConstraint(GaussianProcess(self._kernels[name].kernel, inputs, targets), threshold)

    def _prepare_observations(self, measurements: list[_Measurement], max_count: int) -> _Observations:
        values = np.array([measurement.value for measurement in measurements])
        warped = _warp_values(values)
        threshold = 0.0
        if (values == 0).any() and (values > 0).any():
            # A constraint that is clipped at 0 hides its boundary between 0 and the smallest violation.
            threshold = warped[values > 0].min() / 2
        std = warped.std() if np.ptp(warped) else 1.0
        indices = subsample_by_rank(-np.abs(values), max_count)
        inputs = _build_inputs(self._encode([measurements[index].cell for index in indices]))
        return _Observations(
            inputs, (warped[indices] - warped.mean()) / std, (threshold - warped.mean()) / std
        )


def _warp_values(values: np.ndarray) -> np.ndarray:
    """Apply the bilog transform of Eriksson and Poloczek (2021), which keeps the sign and damps large values.

    The unit is the lower quartile of the magnitudes, so the constraint's own unit does not matter.
    """
    magnitudes = np.abs(values)
    if not magnitudes.any():
        return values
    unit = np.quantile(magnitudes[magnitudes > 0], 0.25, method="lower")
    return np.sign(values) * np.log1p(
        np.minimum(magnitudes / MAX_MAGNITUDE_RATIO, unit) / unit * MAX_MAGNITUDE_RATIO
    )


def _build_inputs(encoded: EncodedCandidates) -> GPInputs:
    """Return inputs whose linear terms are an intercept, the size and the main effect of each numeric dimension."""
    linear_features = np.column_stack(
        [np.ones(encoded.row_count), encoded.sizes, encoded.main_effect_features]
    )
    return GPInputs(encoded.features, linear_features, np.zeros(encoded.row_count))
