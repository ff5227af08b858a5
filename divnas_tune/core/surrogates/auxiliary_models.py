"""Models of what counts against a candidate besides its score: cost, probability of failure and duplication.

Each model is fitted on first use and then cached, so it is valid only until the history gains a result.
"""

from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np

from divnas_tune.core.encoding.encoders import Candidate, EncodedCandidates, EncodeFunction, Encoder
from divnas_tune.core.history import History
from divnas_tune.core.jobs import Result
from divnas_tune.core.surrogates.gp import GaussianProcess
from divnas_tune.core.surrogates.kernels import (
    LOCAL_LENGTH_SCALE,
    GPInputs,
    Kernel,
    build_squared_distance_function,
)
from divnas_tune.core.surrogates.outcome_transforms import compute_correlation

TREND_KERNEL = Kernel(ard_weights=1.0, matern_variance=1.0, local_variance=0.0, noise_variance=0.3)
"""A long length scale and high noise, because only the trends of cost and failure matter."""
LATE_FAILURE_KERNEL = Kernel(ard_weights=2.0, matern_variance=1.0, local_variance=0.0, noise_variance=1.0)
"""After one failed promotion, its near-duplicates have a failure probability of a half, and distant cells of 0."""
SIZE_SLOPE_STD = 3
"""Size is the most common cause of both cost and failure, so its slope has a wide prior."""
FAILURE_PENALTY = 6.0
"""The penalty of a certain failure, in standard deviations of the scores. It ranks below every working cell."""
MIN_FAILURE_Z_SCORE = 2.0
"""The correlation between predicted and actual failures, in standard errors, above which the model is used."""

# These windows of recent results bound the sampling time.
COST_RESULT_WINDOW = 64
RESULT_WINDOW = 256


class CostModel:
    """A Gaussian process of the log cost of a trial, for expected improvement per unit cost (Snoek et al., 2012).

    It is used only in a search with one rung and varying costs. With more rungs only the few full results count,
    and preferring cheap cells made those worse on the tabular benchmarks.
    """

    def __init__(self, history: History, encode: EncodeFunction) -> None:
        self._history = history
        self._encode = encode

    def predict_log_costs(self, encoded: EncodedCandidates) -> np.ndarray:
        """Return the log cost of each row of `encoded`, up to a constant."""
        if self._process is None:
            return np.zeros(encoded.row_count)
        return self._process.predict_mean(_build_inputs(encoded))

    @cached_property
    def _process(self) -> GaussianProcess | None:
        history = self._history
        results = [result for result in history.results[-COST_RESULT_WINDOW:] if result.ok and result.cost]
        if len(history.rungs) > 1 or not history.has_variable_costs or not results:
            return None
        return _fit_process(self._encode, results, np.log([result.cost for result in results]))


class FeasibilityModel:
    """The probability that a trial fails, by Gaussian process regression on 0/1 failure indicators.

    A failed trial gives the objective's surrogate no data, so without this model the search would keep exploring
    the regions where trials fail. Constraints whose values are reported belong to `ConstraintModel` instead.
    """

    def __init__(self, history: History, encode: EncodeFunction) -> None:
        self._history = history
        self._encode = encode

    @property
    def is_active(self) -> bool:
        """Whether the recent failures are predicted significantly better than by chance."""
        return self._process is not None

    def compute_penalties(self, encoded: EncodedCandidates) -> np.ndarray:
        """Return `FAILURE_PENALTY` times the failure probability of each row of `encoded`."""
        if self._process is None:
            return np.zeros(encoded.row_count)
        return FAILURE_PENALTY * self._process.predict_mean(_build_inputs(encoded)).clip(0, 1)

    def predict_late_failure(self, encoded: EncodedCandidates) -> np.ndarray:
        """Return the probability that each row of `encoded` fails at a higher rung, as by diverging late.

        The successes of short trainings say nothing about that, and promotions are too few to test for significance.
        """
        if self._late_process is None:
            return np.zeros(encoded.row_count)
        return self._late_process.predict_mean(_build_local_inputs(encoded)).clip(0, 1)

    def predict_failure(self, encoded: EncodedCandidates) -> np.ndarray:
        """Return whether each row of `encoded` has a failure probability above 1/3."""
        return self.compute_penalties(encoded) > FAILURE_PENALTY / 3

    @cached_property
    def _late_process(self) -> GaussianProcess | None:
        results = [result for result in self._history.results[-RESULT_WINDOW:] if result.job.rung]
        indicators = np.array([not result.ok for result in results], float)
        if not indicators.any():
            return None
        inputs = _build_local_inputs(self._encode([result.cell for result in results]))
        return GaussianProcess(LATE_FAILURE_KERNEL, inputs, indicators)

    @cached_property
    def _process(self) -> GaussianProcess | None:
        results = self._history.results[-RESULT_WINDOW:]
        indicators = np.array([not result.ok for result in results], float)
        if indicators.sum() < 2:
            return None
        process = _fit_process(self._encode, results, indicators)
        # Random crashes are predicted no better than by chance, and are ignored.
        z_score = compute_correlation(process.one_step_predictions, indicators) * np.sqrt(len(indicators))
        return process if z_score > MIN_FAILURE_Z_SCORE else None


class _NearestNeighbors(NamedTuple):
    """The relation of each recent first-rung result to its nearest neighbor in feature space."""

    squared_distances: np.ndarray
    is_tied: np.ndarray
    """Whether the two have exactly the same value of the first objective."""


class DuplicateDetector:
    """Detects distinct cells that train identically, from exact ties between nearest neighbors.

    Where trials are judged by the beginning of their curves, refining that judgment does not improve the final
    results. New cells within the `near_duplicate_radius` of `encoder` from a tried one then count as duplicates too.
    """

    def __init__(self, history: History, encode: EncodeFunction, encoder: Encoder) -> None:
        self._history = history
        self._encode = encode
        self._encoder = encoder

    @property
    def duplicate_rate(self) -> float:
        """The fraction of the recent first-rung results that equal their nearest neighbor's."""
        return float(self._nearest_neighbors.is_tied.mean())

    def predict_duplication(
        self, cells: Sequence[Candidate], encoded: EncodedCandidates, rung_index: int
    ) -> np.ndarray:
        """Return whether each of `cells`, encoded as `encoded`, probably duplicates a trial at `rung_index`."""
        return self._mark_near_duplicates(encoded, rung_index) | self._mark_tied_cells(cells, rung_index)

    def _mark_near_duplicates(self, encoded: EncodedCandidates, rung_index: int) -> np.ndarray:
        """Return whether each row lies within the duplicate radius of a cell that was started at the rung."""
        rung = self._history.rungs[rung_index]
        started_jobs = rung.started_jobs
        squared_radius = self._squared_radius
        if rung.full_steps or (len(self._history.rungs) == 1 and rung.has_uneven_steps(len(rung.cells))):
            squared_radius = max(
                squared_radius, min(self._encoder.near_duplicate_radius, LOCAL_LENGTH_SCALE) ** 2
            )
        if not squared_radius or not started_jobs:
            return np.zeros(encoded.row_count, bool)
        started_cells = [job.cell for job in started_jobs.values()][-RESULT_WINDOW:]
        compute_squared_distances = build_squared_distance_function(self._encode(started_cells).features)
        return compute_squared_distances(encoded.features).min(axis=1) <= squared_radius

    def _mark_tied_cells(self, cells: Sequence[Candidate], rung_index: int) -> np.ndarray:
        """Return whether each of `cells` has the same first-rung result as a cell that was promoted to the rung."""
        if rung_index == 0 or not self.duplicate_rate:
            return np.zeros(len(cells), bool)
        first_rung = self._history.rungs[0]
        scores = dict(zip(first_rung.cell_indices, first_rung.objective_scores[:, 0], strict=True))
        promoted_strings = self._history.rungs[rung_index].started_jobs
        promoted_scores = {scores[cell_string] for cell_string in promoted_strings if cell_string in scores}
        return np.array([scores.get(str(cell)) in promoted_scores for cell in cells])

    @cached_property
    def _squared_radius(self) -> float:
        """The squared distance within which tied neighbors most outnumber the others, or 0 if ties are rare."""
        squared_distances, is_tied = self._nearest_neighbors
        order = np.argsort(squared_distances, kind="stable")
        tie_surplus = np.cumsum(np.where(is_tied, 1, -1)[order])
        if tie_surplus.max() <= 2:  # A single tied pair gives a surplus of 2.
            return 0.0
        return float(squared_distances[order][tie_surplus.argmax()])

    @cached_property
    def _nearest_neighbors(self) -> _NearestNeighbors:
        first_rung = self._history.rungs[0]
        scores = first_rung.objective_scores[-RESULT_WINDOW:, 0]
        # A metric with few distinct values, such as a count, also ties for cells that are not duplicates.
        if not len(scores) / 2 < len(np.unique(scores)) < len(scores):
            return _NearestNeighbors(np.zeros(1), np.zeros(1, bool))
        features = self._encode(first_rung.cells[-RESULT_WINDOW:]).features
        squared_distances = build_squared_distance_function(features)(features).round(9)
        np.fill_diagonal(squared_distances, np.inf)
        is_tied = scores == scores[squared_distances.argmin(axis=1)]
        return _NearestNeighbors(squared_distances.min(axis=1), is_tied)


def _fit_process(encode: EncodeFunction, results: Sequence[Result], targets: np.ndarray) -> GaussianProcess:
    return GaussianProcess(TREND_KERNEL, _build_inputs(encode([result.cell for result in results])), targets)


def _build_inputs(encoded: EncodedCandidates) -> GPInputs:
    linear_features = np.column_stack(
        [np.ones(encoded.row_count), SIZE_SLOPE_STD * encoded.sizes, encoded.features]
    )
    return GPInputs(encoded.features, linear_features, np.zeros(encoded.row_count))


def _build_local_inputs(encoded: EncodedCandidates) -> GPInputs:
    return GPInputs(encoded.features, np.zeros((encoded.row_count, 0)), np.zeros(encoded.row_count))
