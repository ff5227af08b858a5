"""The models of one objective across rungs: a learned surrogate, and a wrapper for a known function."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from divnas_tune.core.encoding.encoders import (
    Candidate,
    EncodedCandidates,
    EncodeFunction,
    Encoder,
    UntracedCandidate,
)
from divnas_tune.core.history import PRIOR_FIDELITY_COEFFICIENT, History, compute_rung_correlation
from divnas_tune.core.jobs import Result
from divnas_tune.core.rung import Rung
from divnas_tune.core.surrogates.forest import Forest
from divnas_tune.core.surrogates.gp import GaussianProcess, Posterior
from divnas_tune.core.surrogates.kernel_fitting import fit_kernel
from divnas_tune.core.surrogates.kernels import GPInputs, Kernel
from divnas_tune.core.surrogates.outcome_transforms import (
    compute_correlation,
    compute_log_regret_scores,
    compute_normal_scores,
    subsample_by_rank,
)
from search_spaces.config import get_cell

FIDELITY_COEFFICIENT_STD = 0.8
"""The prior standard deviation. Two of them cover the coefficients of published tabular benchmarks, 0 to 3."""
PRIOR_SIZE_SLOPE = 0.85
"""The prior mean of the slope per unit of log size. In a space of similar sizes, size therefore explains little."""
SIZE_SLOPE_STD = 0.5
"""The slope's prior standard deviation, per standard deviation of size. Every prior mean is within two of 0."""
DISCREPANCY_KERNEL = Kernel(ard_weights=1.0, matern_variance=0.6, local_variance=0.3, noise_variance=0.1)
"""The variances sum to 1. They are fixed, because the higher rungs have too few results to fit them."""
MIN_REGRESSOR_VALUE = -1.0
"""Scores and sizes are clipped here, so that poor or small cells neither affect the slopes nor gain variance."""
BOUNDARY_PENALTY_WEIGHT = 0.4
"""Users choose a range to contain the optimum, so the prior mean is lower near its bounds."""
INTERCEPT_STD = 10.0
"""The prior standard deviation of a higher rung's intercept, which is almost uninformative."""
MAX_INVARIANT_CHANGE = 0.25
"""A change between rungs of up to this fraction of the interquartile range counts as measurement noise."""
FULL_SKILL_CORRELATION = 0.4
"""The rank correlation between predictions and results at which a surrogate's skill is 1."""
PRIOR_RESULT_COUNT = 8
"""The number of results that the prior is equivalent to."""
MIN_FOREST_RESULTS = 16
"""With fewer results, the predictive records of the forest and the process cannot be told apart."""

# Fitting time is cubic in the number of results, so these constants bound the sampling time.
MAX_FIRST_RUNG_RESULTS = 256
MAX_HIGHER_RUNG_RESULTS = 64
MAX_KERNEL_FIT_RESULTS = 96
KERNEL_REFIT_GROWTH = 1.3


class Prediction(NamedTuple):
    """A model's prediction of one objective at one rung."""

    posterior: Posterior
    observed_values: np.ndarray
    """The scores of the results that `get_fitted_results` returns, on the scale of `posterior`."""


class MultiFidelitySurrogate:
    """An autoregressive multi-fidelity Gaussian process of one objective (Kennedy and O'Hagan, 2000).

    A Gaussian process with a fitted kernel models the scores f_0 at the first rung. Its mean is mixed with
    that of a `Forest`, as far as the forest has predicted the results better. Each higher rung t is

        f_t(x) = fidelity_coefficient_t * f_(t-1)(x) + slope_t * size(x) + intercept_t + discrepancy_t(x)

    where the discrepancy is an independent Gaussian process, whose standard deviation is the unit of f_t. The
    coefficient and the slope have weak Gaussian priors. The rungs are fitted in ascending order, each on the
    posterior mean of the rung below.

    The model is a function of the history alone, so a loaded search rebuilds it exactly.
    """

    def __init__(
        self,
        encoder: Encoder,
        history: History,
        encode: EncodeFunction,
        objective_index: int,
        previous_model: MultiFidelitySurrogate | None,
    ) -> None:
        """Fit the objective `objective_index` to the results in `history`.

        `encode` gives the inputs, and `encoder` their priors. `previous_model` only saves time: its kernel is
        reused if it was fitted to the same results.
        """
        self._encode = encode
        self._objective_index = objective_index
        self._prior_coefficient = history.estimate_prior_coefficient()
        self._rungs = history.rungs
        self._first_rung, *higher_rungs = history.rungs
        first_rung_scores = self._first_rung.objective_scores
        self._is_single_objective = first_rung_scores.shape[1] == 1
        # Size improves quality and raises cost. With several objectives, the sign for each has to be learned.
        self._prior_size_slope = 0.0
        if self._is_single_objective:
            self._prior_size_slope = PRIOR_SIZE_SLOPE * min(encoder.log_size_std, 1)

        self._kernel_result_count: int = round_down_to_power(len(first_rung_scores), KERNEL_REFIT_GROWTH)
        self._is_summary_feature = encoder.is_summary_feature
        self.forest_weight: float
        kernel, self.forest_weight = self._fit_hyperparameters(encoder, previous_model)
        inputs, targets = self._build_first_rung_data(first_rung_scores, MAX_FIRST_RUNG_RESULTS)
        self._processes: list[GaussianProcess] = [GaussianProcess(kernel, inputs, targets)]
        self._forest = (
            Forest(inputs.features[:, self._is_summary_feature], targets) if self.forest_weight else None
        )
        self._first_rung_targets = self._transform_first_rung_scores(first_rung_scores)
        if self._is_single_objective or not self._is_fidelity_invariant():
            for rung in higher_rungs:
                self._processes.append(self._fit_higher_rung(rung))

    @property
    def rung_correlation(self) -> float:
        """The lowest estimated correlation between consecutive rungs, or 1 if only the first rung is modeled."""
        coefficients = map(self._get_fidelity_coefficient, self._processes[1:])
        return min(map(compute_rung_correlation, coefficients), default=1.0)

    @property
    def skill(self) -> float:
        """How well the first rung's results were predicted before they were observed, from 0 to 1.

        It is the rank correlation of the one-step-ahead predictions divided by `FULL_SKILL_CORRELATION`, and
        shrunk toward 1 with the weight of `PRIOR_RESULT_COUNT` results.
        """
        process = self._processes[0]
        # A repeated value may come from a near-duplicate, which is trivial to predict.
        _, indices = np.unique(process.targets, return_index=True)
        correlation = compute_correlation(
            compute_normal_scores(process.one_step_predictions[indices]),
            compute_normal_scores(process.targets[indices]),
        )
        weighted_sum = len(indices) * correlation / FULL_SKILL_CORRELATION + PRIOR_RESULT_COUNT
        return float(np.clip(weighted_sum / (len(indices) + PRIOR_RESULT_COUNT), 0, 1))

    def predict(
        self, cells: Sequence[Candidate], encoded: EncodedCandidates, *, is_full_fidelity: bool
    ) -> Prediction:
        """Predict the scores of `cells`, whose encoding is `encoded`.

        The prediction is for the last rung if `is_full_fidelity`, and for the first rung otherwise.
        """
        if not is_full_fidelity:
            return Prediction(self._compute_first_rung_posterior(cells, encoded), self._processes[0].targets)
        posterior = self._compute_posterior(cells, encoded)
        if len(self._processes) == len(self._rungs):
            return Prediction(posterior, self._processes[-1].targets)
        # The objective is fidelity-invariant, so the last rung's results are put on the first rung's scale.
        observed_cells = [result.cell for result in get_fitted_results(self._rungs, is_full_fidelity)]
        return Prediction(
            posterior, self._compute_posterior(observed_cells, self._encode(observed_cells)).mean
        )

    def _get_fidelity_coefficient(self, process: GaussianProcess) -> float:
        """Return the posterior mean of the fidelity coefficient in the `process` of a higher rung."""
        return self._prior_coefficient + FIDELITY_COEFFICIENT_STD * process.linear_coefficients[0]

    def _fit_hyperparameters(
        self, encoder: Encoder, previous_model: MultiFidelitySurrogate | None
    ) -> tuple[Kernel, float]:
        """Return the kernel of the first rung's process, and the weight of the forest beside that process."""
        if previous_model and previous_model._kernel_result_count == self._kernel_result_count:
            return previous_model._processes[0].kernel, previous_model.forest_weight
        objective_scores = self._first_rung.get_past_scores(self._kernel_result_count)
        inputs, targets = self._build_first_rung_data(objective_scores, MAX_KERNEL_FIT_RESULTS)
        kernel = fit_kernel(inputs, targets, encoder.feature_groups, encoder.median_length_scale)
        if len(targets) < MIN_FOREST_RESULTS:
            return kernel, 0.0
        forest = Forest(inputs.features[:, self._is_summary_feature], targets)
        return kernel, forest.estimate_stacking_weight(
            GaussianProcess(kernel, inputs, targets).leave_one_out_predictions
        )

    def _fit_higher_rung(self, rung: Rung) -> GaussianProcess:
        """Return the process of `rung`, given that `_processes` holds those of all lower rungs."""
        indices = subsample_by_rank(rung.scores, MAX_HIGHER_RUNG_RESULTS)
        cells = [rung.cells[index] for index in indices]
        encoded = self._encode(cells)
        inputs = self._build_higher_rung_inputs(encoded, self._compute_posterior(cells, encoded).mean)
        transform_scores = compute_log_regret_scores if self._is_single_objective else compute_normal_scores
        targets = transform_scores(rung.objective_scores[:, self._objective_index])[indices]
        return GaussianProcess(DISCREPANCY_KERNEL, inputs, targets, should_fit_scale=True)

    def _is_fidelity_invariant(self) -> bool:
        """Return whether a short trial already measures this objective, as it does latency."""
        first_rung_indices = self._first_rung.cell_indices
        # Halving prevents overflow in the differences.
        first_rung_values = self._first_rung.observed_scores[:, self._objective_index] / 2
        changes = [
            rung.observed_scores[index, self._objective_index] / 2
            - first_rung_values[first_rung_indices[cell_string]]
            for rung in self._rungs[1:]
            for index, cell_string in enumerate(rung.cell_indices)
            if cell_string in first_rung_indices
        ]
        if not changes:
            return False
        interquartile_range = np.ptp(np.quantile(first_rung_values, [0.25, 0.75]))
        return np.abs(changes).max() <= MAX_INVARIANT_CHANGE * interquartile_range

    def _compute_first_rung_posterior(
        self, cells: Sequence[Candidate], encoded: EncodedCandidates
    ) -> Posterior:
        """Return the posterior at the first rung, in which a cell with a result has that score and no variance."""
        result_indices = np.array([self._first_rung.cell_indices.get(str(cell), -1) for cell in cells], int)
        is_observed = result_indices >= 0
        posterior = self._processes[0].compute_posterior(self._build_first_rung_inputs(encoded))
        if self._forest:
            forest_mean = self._forest.predict(encoded.features[:, self._is_summary_feature])
            posterior.mean[:] += self.forest_weight * (forest_mean - posterior.mean)
        posterior.mean[is_observed] = self._first_rung_targets[result_indices[is_observed]]
        return posterior.scale_uncertainty(np.where(is_observed, 0.0, 1.0))

    def _compute_posterior(self, cells: Sequence[Candidate], encoded: EncodedCandidates) -> Posterior:
        """Return the posterior at the highest rung that has a process."""
        posterior = self._compute_first_rung_posterior(cells, encoded)
        for process in self._processes[1:]:
            inputs = self._build_higher_rung_inputs(encoded, posterior.mean)
            posterior = _propagate_posterior(
                process, inputs, posterior, self._get_fidelity_coefficient(process)
            )
        return posterior

    def _build_first_rung_inputs(self, encoded: EncodedCandidates) -> GPInputs:
        linear_features = np.column_stack(
            [np.ones(encoded.row_count), SIZE_SLOPE_STD * encoded.sizes, encoded.main_effect_features]
        )
        prior_mean = (
            self._prior_size_slope * encoded.sizes - BOUNDARY_PENALTY_WEIGHT * encoded.boundary_penalties
        )
        return GPInputs(encoded.features, linear_features, prior_mean)

    def _build_first_rung_data(
        self, objective_scores: np.ndarray, max_count: int
    ) -> tuple[GPInputs, np.ndarray]:
        """Return inputs and targets for at most `max_count` rows of `objective_scores`, a prefix of the rung's."""
        indices = subsample_by_rank(self._first_rung.compute_scores(len(objective_scores)), max_count)
        encoded = self._encode([self._first_rung.cells[index] for index in indices])
        targets = self._transform_first_rung_scores(objective_scores)[indices]
        return self._build_first_rung_inputs(encoded), targets

    def _transform_first_rung_scores(self, objective_scores: np.ndarray) -> np.ndarray:
        """Return the targets for `objective_scores`, which are those of the first rung's earliest results.

        Promotions and Pareto fronts depend on order, which a few outstanding results would otherwise obscure. So
        would the gaps between values that were measured at different steps.
        """
        is_ordinal = (
            len(self._rungs) > 1
            or not self._is_single_objective
            or self._first_rung.has_uneven_steps(len(objective_scores))
        )
        transform_scores = compute_normal_scores if is_ordinal else compute_log_regret_scores
        return transform_scores(objective_scores[:, self._objective_index])

    def _build_higher_rung_inputs(self, encoded: EncodedCandidates, lower_rung_mean: np.ndarray) -> GPInputs:
        regressors = np.maximum([lower_rung_mean, encoded.sizes], MIN_REGRESSOR_VALUE).T
        linear_features = np.column_stack(
            [
                regressors * [FIDELITY_COEFFICIENT_STD, SIZE_SLOPE_STD],
                np.full(encoded.row_count, INTERCEPT_STD),
            ]
        )
        prior_mean = self._prior_coefficient * lower_rung_mean + self._prior_size_slope * encoded.sizes
        # Where short results say less than usual, the prior on the bounds that they would carry applies directly.
        prior_mean -= (
            max(PRIOR_FIDELITY_COEFFICIENT - self._prior_coefficient, 0)
            * BOUNDARY_PENALTY_WEIGHT
            * encoded.boundary_penalties
        )
        return GPInputs(encoded.features, linear_features, prior_mean)


class DeterministicModel:
    """The model of an objective that a function in the `known` option computes without a trial."""

    rung_correlation = 1.0
    skill = 1.0

    def __init__(
        self,
        history: History,
        evaluate_objective: Callable[[Candidate], float],
        sign: int,
        untraced_surrogate: MultiFidelitySurrogate | None,
    ) -> None:
        """Wrap `evaluate_objective`, whose values times `sign` are maximized.

        `untraced_surrogate` predicts for untraced candidates, which the function could not evaluate without a
        trace.
        """
        self._rungs = history.rungs
        self._evaluate_objective = evaluate_objective
        self._sign = sign
        self.untraced_surrogate = untraced_surrogate

    def predict(
        self, cells: Sequence[Candidate], encoded: EncodedCandidates, *, is_full_fidelity: bool
    ) -> Prediction:
        """Return the normal scores of the function's values at `cells`, with zero variance.

        `encoded` and `is_full_fidelity` are as in `MultiFidelitySurrogate.predict`.
        """
        if self.untraced_surrogate and isinstance(get_cell(cells[0]), UntracedCandidate):
            return self.untraced_surrogate.predict(cells, encoded, is_full_fidelity=is_full_fidelity)
        all_cells = [*cells, *(result.cell for result in get_fitted_results(self._rungs, is_full_fidelity))]
        values = np.array(list(map(self._evaluate_objective, all_cells)), float)
        is_finite = np.isfinite(values)
        if not is_finite.all():
            raise ValueError(f"a known= function gave no finite number for {all_cells[is_finite.argmin()]}")
        mean, observed_values = np.split(compute_normal_scores(self._sign * values), [len(cells)])
        posterior = Posterior(mean, np.zeros(len(mean)), lambda indices: np.zeros((len(indices), len(mean))))
        return Prediction(posterior, observed_values)


def get_fitted_results(rungs: Sequence[Rung], is_full_fidelity: bool) -> list[Result]:
    """Return the results behind `Prediction.observed_values`, in the same order.

    They are from the last of `rungs` if `is_full_fidelity`, and from the first otherwise.
    """
    rung = rungs[-1] if is_full_fidelity else rungs[0]
    max_count = MAX_FIRST_RUNG_RESULTS if rung is rungs[0] else MAX_HIGHER_RUNG_RESULTS
    return [rung.successful_results[index] for index in subsample_by_rank(rung.scores, max_count)]


def round_down_to_power(count: int, base: float) -> int:
    """Return `count` rounded down to the integer part of a power of `base`, or 0 if `count` is 0."""
    if not count:
        return 0
    return int(base ** int(np.log(count + 0.5) / np.log(base)))


def _propagate_posterior(
    process: GaussianProcess, inputs: GPInputs, lower_posterior: Posterior, fidelity_coefficient: float
) -> Posterior:
    """Return the posterior of `process` at `inputs`, plus the uncertainty inherited from `lower_posterior`."""
    conditional = process.compute_posterior(inputs)
    factors = np.full(len(lower_posterior.variance), fidelity_coefficient)
    inherited = lower_posterior.scale_uncertainty(factors)
    return Posterior(
        conditional.mean,
        conditional.variance + inherited.variance,
        lambda indices: conditional.compute_covariance(indices) + inherited.compute_covariance(indices),
    )
