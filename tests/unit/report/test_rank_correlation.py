"""Tests of the rank correlation between rungs and of its confidence interval."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from divnas_tune.report.rank_correlation import RankCorrelation


@pytest.mark.parametrize(
    ("pair_count", "correlation", "expected_phrase"),
    [
        (4, 1, "At least 5"),
        (30, 0.95, "is reliable"),
        (30, -0.9, "is misleading"),
        (200, 0, "weak predictor"),
        (200, 0.5, "partly reliable"),
        (5, 0.5, "too uncertain"),
    ],
)
def test_the_interpretation_follows_the_confidence_interval(pair_count, correlation, expected_phrase):
    short_values, noise = np.random.default_rng(3).normal(size=(2, pair_count))
    full_values = correlation * short_values + np.sqrt(1 - correlation**2) * noise
    assert expected_phrase in RankCorrelation(1, short_values, full_values).interpretation


def test_tied_results_count_as_one_pair():
    values = np.array([0, 3, 3, 3, 3, 3])
    assert "Too many" in RankCorrelation(1, values, values).interpretation


def test_the_confidence_interval_has_95_percent_coverage():
    true_correlation = 6 / np.pi * np.arcsin(0.6 / 2)
    samples = np.random.default_rng(0).normal(size=(400, 2, 12))
    intervals = [
        RankCorrelation(1, values, 0.6 * values + 0.8 * noise).confidence_interval
        for values, noise in samples
    ]
    assert 0.92 < np.mean([lower < true_correlation < upper for lower, upper in intervals]) < 0.99


@given(st.lists(st.tuples(st.integers(0, 3), st.integers(0, 3)), max_size=12))
def test_ties_and_small_samples_give_an_interpretation_and_a_valid_interval(pairs):
    correlation = RankCorrelation(1, *np.reshape(pairs, (-1, 2)).T)
    assert correlation.interpretation.endswith(".")
    if correlation.confidence_interval:
        lower, upper = correlation.confidence_interval
        assert -1 <= lower <= correlation.coefficient <= upper <= 1
