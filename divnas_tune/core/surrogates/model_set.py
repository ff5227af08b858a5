"""All models of one search, refitted when its history gains a result."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from divnas_tune.core.encoding.encoders import Candidate, EncodedCandidates, Encoder
from divnas_tune.core.history import History
from divnas_tune.core.options import Options
from divnas_tune.core.surrogates.auxiliary_models import (
    FAILURE_PENALTY,
    CostModel,
    DuplicateDetector,
    FeasibilityModel,
)
from divnas_tune.core.surrogates.feasibility import ConstraintModel
from divnas_tune.core.surrogates.gp import Posterior
from divnas_tune.core.surrogates.multi_fidelity import DeterministicModel, MultiFidelitySurrogate

ObjectiveModel = MultiFidelitySurrogate | DeterministicModel


class FittedModels(NamedTuple):
    """The models that were fitted to the first `result_count` results of a history."""

    result_count: int
    objective_models: list[ObjectiveModel]
    cost_model: CostModel
    feasibility_model: FeasibilityModel
    duplicate_detector: DuplicateDetector

    @property
    def rung_correlation(self) -> float:
        """The lowest estimated correlation between consecutive rungs, over all objectives."""
        return min(model.rung_correlation for model in self.objective_models)

    @property
    def skill(self) -> float:
        """The lowest predictive skill of the objectives' models, from 0 to 1."""
        return min(model.skill for model in self.objective_models)


class JointPrediction(NamedTuple):
    """The predictions of all objectives at one rung."""

    posteriors: list[Posterior]
    """One posterior for each objective."""
    observed_values: np.ndarray
    """The rung's results on the scale of `posteriors`, with shape (result_count, objective_count)."""


class ModelSet:
    """The objective, cost, failure, duplicate and constraint models of the search with `history` and `options`."""

    def __init__(self, encoder: Encoder, history: History, options: Options) -> None:
        self._encoder = encoder
        self._history = history
        self._options = options
        self._fitted_models: FittedModels | None = None
        self.constraint_model = ConstraintModel(encoder, history, self.encode)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_fitted_models": None}

    def encode(self, cells: Sequence[Candidate]) -> EncodedCandidates:
        """Return the models' inputs for `cells`."""
        return self._encoder.encode(cells, self._options.use_size)

    def fit(self) -> FittedModels:
        """Return the models of the current history. They are cached until it gains a result."""
        history = self._history
        if self._fitted_models is None or self._fitted_models.result_count != len(history.results):
            self._fitted_models = FittedModels(
                result_count=len(history.results),
                objective_models=[self._fit_objective(index) for index in range(len(self._options.modes))],
                cost_model=CostModel(history, self.encode),
                feasibility_model=FeasibilityModel(history, self.encode),
                duplicate_detector=DuplicateDetector(history, self.encode, self._encoder),
            )
        return self._fitted_models

    def predict(
        self, cells: Sequence[Candidate], encoded: EncodedCandidates, *, is_full_fidelity: bool
    ) -> JointPrediction:
        """Predict every objective of `cells`, whose encoding is `encoded`, less the penalty for probable failure.

        The prediction is for the last rung if `is_full_fidelity`, and for the first rung otherwise.
        """
        models = self.fit()
        predictions = [
            model.predict(cells, encoded, is_full_fidelity=is_full_fidelity)
            for model in models.objective_models
        ]
        penalties = models.feasibility_model.compute_penalties(encoded)
        late_failure = models.feasibility_model.predict_late_failure(encoded) if is_full_fidelity else 0.0
        posteriors = [
            posterior._replace(
                mean=posterior.mean
                - penalties
                - late_failure * (posterior.mean + FAILURE_PENALTY).clip(min=0)
            )
            for posterior, _ in predictions
        ]
        return JointPrediction(
            posteriors, np.column_stack([prediction.observed_values for prediction in predictions])
        )

    def _fit_objective(self, objective_index: int) -> ObjectiveModel:
        options = self._options
        known_function = options.known[objective_index] if options.known else None
        if not known_function:
            return self._fit_surrogate(objective_index)
        untraced_surrogate = self._fit_surrogate(objective_index) if self._encoder.model_encoder else None
        return DeterministicModel(
            self._history, known_function, options.signs[objective_index], untraced_surrogate
        )

    def _fit_surrogate(self, objective_index: int) -> MultiFidelitySurrogate:
        previous_model = (
            self._fitted_models.objective_models[objective_index] if self._fitted_models else None
        )
        if isinstance(previous_model, DeterministicModel):
            previous_model = previous_model.untraced_surrogate
        return MultiFidelitySurrogate(
            self._encoder, self._history, self.encode, objective_index, previous_model
        )
