"""The `Predictor` protocol for custom surrogates, and the lookup of the built-in ones by name."""

from collections.abc import Sequence
from typing import Any, Protocol, runtime_checkable

import numpy as np

PREDICTOR_NAMES = ("gp", "lstm", "mlp")


@runtime_checkable
class Predictor(Protocol):
    """A model of the scores of short trials, by which the search ranks untried cells."""

    def fit(self, cells: Sequence[Any], scores: np.ndarray) -> object:
        """Fit the model to all `cells` evaluated so far. `scores` are finite, and higher is better in either mode."""

    def predict(self, cells: Sequence[Any]) -> np.ndarray | tuple[np.ndarray, np.ndarray]:
        """Return a score for each of `cells`, or a tuple of means and standard deviations.

        Only the resulting order matters.
        """


def check_predictor(predictor: object) -> None:
    """Raise ValueError unless `predictor` is one of `PREDICTOR_NAMES` or an instance of `Predictor`."""
    if isinstance(predictor, type) or not (isinstance(predictor, Predictor) or predictor in PREDICTOR_NAMES):
        names = ", ".join(map(repr, PREDICTOR_NAMES))
        raise ValueError(f"predictor must be {names} or an object with fit and predict, got {predictor!r}")


def create_predictor(predictor: str | Predictor, seed: int) -> Predictor | None:
    """Return the predictor that the option `predictor` selects, or None for the search's Gaussian process.

    `seed` seeds a neural ensemble.
    """
    if not isinstance(predictor, str):
        return predictor
    if predictor == "gp":
        return None
    from divnas_tune.core.surrogates.neural import NeuralEnsemble

    return NeuralEnsemble(predictor, seed=seed)


def predict_upper_bounds(predictor: Predictor, cells: Sequence[Any]) -> np.ndarray:
    """Return the mean that `predictor` gives each of `cells`, plus one standard deviation if it gives that too."""
    prediction = predictor.predict(cells)
    if isinstance(prediction, tuple):
        mean, std = prediction
        scores = np.asarray(mean, float) + np.asarray(std, float)
    else:
        scores = np.asarray(prediction, float)
    if scores.shape != (len(cells),) or not np.isfinite(scores).all():
        raise ValueError(f"the predictor must return {len(cells)} finite scores, one for each cell")
    return scores
