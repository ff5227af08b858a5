"""The projection of curves that end at different steps, and the estimate of their stability."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from divnas_tune.core.curves.projection import PRIOR_PERSISTENCE, estimate_persistence, project_scores
from divnas_tune.core.curves.table import Curve, CurveTable
from divnas_tune.core.jobs import Report

STEPS = (1, 2, 4)
CURVES = st.lists(st.lists(st.integers(-50, 50), min_size=1, max_size=3), min_size=1, max_size=12)


def build_table(curves):
    table = CurveTable(1)
    for values in curves:
        reports = [Report(step, (value,)) for step, value in zip(STEPS, values, strict=False)]
        table.curves.append(Curve.from_reports(reports, (1,)))
    return table


@given(CURVES, st.sampled_from([2.0**-40, 8, 2.0**1016]))
def test_projection_is_finite_and_independent_of_the_unit(curves, factor):
    scaled_curves = [[factor * value for value in values] for values in curves]
    scores = project_scores(build_table(curves), len(curves), 50)
    assert np.isfinite(scores).all()
    assert project_scores(build_table(scaled_curves), len(curves), 50) == pytest.approx(scores)


@given(CURVES, CURVES)
def test_projection_of_a_prefix_ignores_later_curves(curves, later_curves):
    table = build_table(curves + later_curves)
    project_scores(table, len(table.curves), 50)
    assert np.array_equal(
        project_scores(table, len(curves), 50), project_scores(build_table(curves), len(curves), 50)
    )


def test_a_rising_curve_overtakes_a_slightly_better_flat_one():
    flat_score, rising_score = project_scores(
        build_table([[5, 5, 5], [1, 3, 4.8], [2, 4, 6], [0, 0, 0]]), 4, 50
    )[:2, 0]
    assert rising_score > flat_score


@pytest.mark.parametrize("persistence", [0.3, 0.6, 0.85])
def test_persistence_is_recovered_although_poor_curves_were_stopped(persistence):
    rng = np.random.default_rng(0)
    curves = []
    for _ in range(1500):
        values = [rng.normal()]
        while len(values) < 3 and values[-1] > -0.3:
            values.append(persistence * values[-1] + np.sqrt(1 - persistence**2) * rng.normal())
        curves.append(values)
    assert estimate_persistence(build_table(curves), 4) == pytest.approx(persistence, abs=0.07)


def test_persistence_is_the_prior_without_curves_or_with_tied_ones():
    for curves in ([], [[1, 1, 1]] * 9):
        assert estimate_persistence(build_table(curves), 4) == pytest.approx(PRIOR_PERSISTENCE)
