"""The strategies by which the sampler scores the candidates for the first rung."""

from abc import ABC, abstractmethod

import numpy as np

from divnas_tune.core.acquisition.factory import build_log_ehvi
from divnas_tune.core.acquisition.functions import AcquisitionFunction, FixedScoreAcquisition
from divnas_tune.core.acquisition.pareto import scalarize_objectives
from divnas_tune.core.encoding.encoders import Candidate
from divnas_tune.core.history import PRIOR_FIDELITY_COEFFICIENT, History, compute_rung_correlation
from divnas_tune.core.surrogates.model_set import ModelSet
from divnas_tune.core.surrogates.multi_fidelity import round_down_to_power
from divnas_tune.core.surrogates.predictors import Predictor, predict_upper_bounds

MAX_SCORED_CELLS = 4096
"""The number of cells that are scored in one call, which bounds the memory."""
DUPLICATE_PENALTY_EXPONENT = 3
"""With this exponent, the exploitation rate halves when a fifth of the results are duplicates."""


class SamplingStrategy(ABC):
    """The decisions in which the ways of sampling a batch differ."""

    should_add_random_cells = True
    """Whether random cells replace selected ones, each with probability 1 - exploitation rate."""

    @abstractmethod
    def compute_exploitation_rate(self) -> float:
        """Return the probability of following the surrogate instead of sampling randomly."""

    def should_target_full_fidelity(self, rng: np.random.Generator) -> bool:
        """Return whether this batch optimizes the last rung's score instead of the first's. It may draw from `rng`."""
        return True

    @abstractmethod
    def build_acquisition(self, cells: list[Candidate], is_full_fidelity: bool) -> AcquisitionFunction:
        """Return the acquisition function of `cells`, for the rung that `is_full_fidelity` selects."""


class StartupStrategy(SamplingStrategy):
    """Random search, for the first trials in a space of hyperparameters alone.

    Such a space has no size or structure from which a prior could rank its points.
    """

    should_add_random_cells = False

    def compute_exploitation_rate(self) -> float:
        """Return 0."""
        return 0.0

    def build_acquisition(self, cells: list[Candidate], is_full_fidelity: bool) -> AcquisitionFunction:
        """Return equal scores, so that the random order of `cells` decides."""
        return FixedScoreAcquisition(np.zeros(len(cells)))


class FixedRankingStrategy(SamplingStrategy):
    """The paper's ranking by an upper confidence bound, mean + std, which ignores pending trials.

    It is used in a beam search, and with any predictor other than the built-in Gaussian process.
    """

    def __init__(
        self, model_set: ModelSet, history: History, predictor: Predictor | None, is_beam: bool
    ) -> None:
        """Rank by `predictor`, or by `model_set` if that is None.

        With `is_beam`, the predictor is refitted after every new result, whatever its `refit_growth`.
        """
        self._model_set = model_set
        self._history = history
        self._predictor = predictor
        self._is_beam = is_beam
        self._fitted_result_count = 0

    def compute_exploitation_rate(self) -> float:
        """Return 1."""
        return 1.0

    def build_acquisition(self, cells: list[Candidate], is_full_fidelity: bool) -> AcquisitionFunction:
        """Return the upper confidence bounds of `cells` as fixed scores."""
        chunks = [cells[start : start + MAX_SCORED_CELLS] for start in range(0, len(cells), MAX_SCORED_CELLS)]
        if self._predictor is None:
            return FixedScoreAcquisition(self._score_with_surrogates(chunks))
        self._update_predictor(self._predictor)
        if not self._fitted_result_count:
            return FixedScoreAcquisition(np.zeros(len(cells)))
        return FixedScoreAcquisition(self._score_with_predictor(self._predictor, chunks))

    def _score_with_surrogates(self, chunks: list[list[Candidate]]) -> np.ndarray:
        model_set = self._model_set
        upper_bounds = []
        for chunk in chunks:
            posteriors, _ = model_set.predict(chunk, model_set.encode(chunk), is_full_fidelity=True)
            upper_bounds.append([posterior.mean + np.sqrt(posterior.variance) for posterior in posteriors])
        scores = scalarize_objectives(np.concatenate(upper_bounds, axis=1).T)
        if not model_set.constraint_model.is_active:
            return scores
        log_weights = [
            model_set.constraint_model.compute_log_weights(model_set.encode(chunk)) for chunk in chunks
        ]
        return scores + np.concatenate(log_weights)

    def _update_predictor(self, predictor: Predictor) -> None:
        """Refit `predictor` if the first rung has gained enough results since the last fit."""
        first_rung = self._history.rungs[0]
        result_count = len(first_rung.cells)
        refit_growth = getattr(predictor, "refit_growth", 0)
        if refit_growth and not self._is_beam:
            result_count = round_down_to_power(result_count, 1 + refit_growth)
        if result_count != self._fitted_result_count:
            predictor.fit(first_rung.cells[:result_count], first_rung.compute_scores(result_count))
            self._fitted_result_count = result_count

    def _score_with_predictor(self, predictor: Predictor, chunks: list[list[Candidate]]) -> np.ndarray:
        scores = np.concatenate([predict_upper_bounds(predictor, chunk) for chunk in chunks])
        feasibility_model = self._model_set.fit().feasibility_model
        if not feasibility_model.is_active:
            return scores
        penalties = [feasibility_model.compute_penalties(self._model_set.encode(chunk)) for chunk in chunks]
        # The penalties are in standard deviations, and the predictor's unit is arbitrary.
        return scores - (scores.std() or 1) * np.concatenate(penalties)


class ModelBasedStrategy(SamplingStrategy):
    """Bayesian optimization with `LogEHVI`, mixed with random search where the surrogate predicts poorly."""

    def __init__(self, model_set: ModelSet, history: History) -> None:
        self._model_set = model_set
        self._history = history

    def compute_exploitation_rate(self) -> float:
        """Return the surrogates' skill, discounted by the rate of duplicate results."""
        models = self._model_set.fit()
        return models.skill * (1 - models.duplicate_detector.duplicate_rate) ** DUPLICATE_PENALTY_EXPONENT

    def should_target_full_fidelity(self, rng: np.random.Generator) -> bool:
        """Draw the target rung from `rng`. The lower the correlation between rungs, the rarer the first rung."""
        prior_correlation = compute_rung_correlation(PRIOR_FIDELITY_COEFFICIENT)
        low_fidelity_probability = (self._model_set.fit().rung_correlation / prior_correlation) ** 2
        return rng.random() > low_fidelity_probability

    def build_acquisition(self, cells: list[Candidate], is_full_fidelity: bool) -> AcquisitionFunction:
        """Return the `LogEHVI` of `cells`, for the rung that `is_full_fidelity` selects."""
        return build_log_ehvi(self._model_set, self._history, cells, 0, is_full_fidelity=is_full_fidelity)
