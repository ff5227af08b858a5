"""The regression forest, and its weight beside the Gaussian process."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from divnas_tune.core.surrogates.forest import Forest


def sample_step_function(row_count, seed):
    features = np.random.default_rng(seed).normal(size=(row_count, 6))
    return features, (features[:, 0] > 0) * (1.0 + (features[:, 1] > 0))


@given(st.integers(1, 30), st.integers(1, 4), st.integers(1, 5), st.integers(0, 99))
def test_predictions_lie_within_the_range_of_the_targets(row_count, column_count, value_count, seed):
    rng = np.random.default_rng(seed)
    targets = rng.normal(size=row_count)
    forest = Forest(rng.integers(value_count, size=(row_count, column_count)).astype(float), targets)
    predictions = forest.predict(3 * rng.normal(size=(20, column_count)))
    assert targets.min() - 1e-9 <= predictions.min() <= predictions.max() <= targets.max() + 1e-9


def test_the_forest_learns_an_interaction_of_thresholds():
    features, targets = sample_step_function(300, seed=1)
    predictions = Forest(*sample_step_function(80, seed=0)).predict(features)
    assert np.corrcoef(predictions, targets)[0, 1] > 0.9


def test_the_stacking_weight_follows_the_predictive_record():
    features, targets = sample_step_function(80, seed=0)
    forest = Forest(features, targets)
    noise = np.random.default_rng(2).normal(size=80)
    assert forest.estimate_stacking_weight(targets + 0.02 * noise) == 0
    assert forest.estimate_stacking_weight(targets + 2 * noise) > 0.9
