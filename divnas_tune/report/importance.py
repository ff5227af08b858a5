"""Hyperparameter importance, as total-effect Sobol indices of a Gaussian process that is fitted to the results.

The indices are taken over the whole space. Over the trials alone, a hyperparameter that is so important that the
search converged on one value of it would seem unimportant.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from divnas_tune.core.encoding.encoders import get_encoder
from divnas_tune.core.search import Search
from divnas_tune.core.surrogates.gp import GaussianProcess
from divnas_tune.core.surrogates.kernel_fitting import fit_kernel
from divnas_tune.core.surrogates.kernels import GPInputs
from divnas_tune.core.surrogates.outcome_transforms import compute_correlation, subsample_by_rank
from divnas_tune.report.hyperparameters import Hyperparameters
from divnas_tune.report.trials import find_reference
from search_spaces import ConfigSpace, Point

MIN_RESULT_COUNT = 10
# These two limits bound the computation time.
MAX_FITTED_RESULTS = 256
MONTE_CARLO_SAMPLE_COUNT = 512
REGRET_SATURATION = 10
"""Regrets saturate at this multiple of the typical one, beyond which their size is uninformative."""


class Importance(NamedTuple):
    """The importance of each hyperparameter for one objective."""

    fractions: dict[str | None, float]
    """The indices by name in descending order, normalized to sum to 1. The key None stands for the cell."""
    explained_variance: float
    """The fraction of the results' variance that the model predicts out of sample."""


def compute_importance(search: Search, objective_index: int) -> Importance | None:
    """Return the importances for the objective `objective_index` at the reference steps of `search`.

    If the results there are too few or all equal, the result is None.
    """
    hyperparameters = Hyperparameters(search.space)
    space = hyperparameters.space
    observations = list(find_reference(search).observations.values())
    values = np.array([observation.values[objective_index] for observation in observations])
    scores = search.options.signs[objective_index] * values
    if space is None or len(scores) < MIN_RESULT_COUNT or (scores == scores[0]).all():
        return None
    rng = np.random.default_rng(0)
    indices = rng.permutation(subsample_by_rank(scores, MAX_FITTED_RESULTS))
    evaluated_points = [hyperparameters.get_point(observations[index].cell) for index in indices]
    targets = _compute_saturated_regrets(scores)[indices]
    encoder = get_encoder(space)
    inputs = _build_inputs(encoder.encode(evaluated_points).features)
    kernel = fit_kernel(inputs, targets, encoder.feature_groups, encoder.median_length_scale)
    process = GaussianProcess(kernel, inputs, targets)

    effects = _estimate_total_effects(process, space, evaluated_points, rng)
    total_effect = sum(effects.values())
    if not total_effect:
        return None
    fractions = {
        name: effects[name] / total_effect for name in sorted(effects, key=lambda name: -effects[name])
    }
    second_half = slice(len(targets) // 2, None)  # The earlier targets were predicted from too few results.
    correlation = compute_correlation(process.one_step_predictions[second_half], targets[second_half])
    return Importance(fractions, max(correlation, 0.0) ** 2)


def _estimate_total_effects(
    process: GaussianProcess, space: ConfigSpace, evaluated_points: list[Point], rng: np.random.Generator
) -> dict[str | None, float]:
    """Return Jansen's estimate for each factor: the mean squared change when that factor alone is resampled.

    Cells are sampled from those of `evaluated_points`.
    """

    encoder = get_encoder(space)
    cells = [
        evaluated_points[index].cell
        for index in rng.integers(len(evaluated_points), size=MONTE_CARLO_SAMPLE_COUNT)
    ]
    points = [space.complete_point({}, cell, rng) for cell in cells]
    features = encoder.encode(points).features
    parent_names = _find_parent_dimensions(space, points)

    def shuffle_features(rows: np.ndarray, is_column_shuffled: np.ndarray) -> np.ndarray:
        """The points are independent, so a permutation resamples a factor without encoding them again."""
        shuffled = features.copy()
        shuffled[np.ix_(rows, is_column_shuffled)] = features[
            np.ix_(rng.permutation(rows), is_column_shuffled)
        ]
        return shuffled

    def iterate_resampled_features() -> Iterator[tuple[str | None, np.ndarray]]:
        for group, name in enumerate(space.dimensions):
            if name in parent_names:
                resampled = [
                    space.complete_point(point.values | {name: None}, point.cell, rng) for point in points
                ]
                yield name, encoder.encode(resampled).features
            else:
                active_rows = np.flatnonzero([point.values[name] is not None for point in points])
                yield name, shuffle_features(active_rows, encoder.feature_groups == group)
        if space.cells is not None:
            yield (
                None,
                shuffle_features(np.arange(len(points)), encoder.feature_groups >= len(space.dimensions)),
            )

    predictions = process.predict_mean(_build_inputs(features))
    return {
        factor: float(np.mean((process.predict_mean(_build_inputs(resampled_features)) - predictions) ** 2))
        for factor, resampled_features in iterate_resampled_features()
    }


def _find_parent_dimensions(space: ConfigSpace, points: list[Point]) -> set[str]:
    """Return the names of the dimensions of `space` on which it may depend whether others are active."""
    unconditional_names = [name for name, dimension in space.dimensions.items() if not dimension.when]
    if any(point.values[name] is None for point in points for name in unconditional_names):
        return set(space.dimensions)  # A subclass overrides `is_active`.
    return {dimension.when[0] for dimension in space.dimensions.values() if dimension.when}


def _build_inputs(features: np.ndarray) -> GPInputs:
    return GPInputs(features, np.ones((len(features), 1)), np.zeros(len(features)))


def _compute_saturated_regrets(scores: np.ndarray) -> np.ndarray:
    """Return the standardized regrets of `scores`, saturated so that one diverged loss cannot dominate them."""
    regrets = scores.max() / 2 - scores / 2  # Halving prevents overflow.
    # The first trials are nearly random, so they are representative of the space.
    typical_regret = np.median(regrets[regrets > 0][:MIN_RESULT_COUNT])
    with np.errstate(over="ignore"):
        saturated = np.tanh(regrets / typical_regret / REGRET_SATURATION)
    return (saturated - saturated.mean()) / saturated.std()
