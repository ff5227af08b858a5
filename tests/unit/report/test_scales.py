"""Tests of the scales and the ticks of the report's axes."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from divnas_tune.report.scales import CHARACTER_WIDTH, clip_values, fit_scale

AXIS_LENGTH = 250


@given(st.lists(st.floats(allow_nan=False, allow_infinity=False), min_size=1, max_size=8), st.booleans())
def test_all_values_lie_on_the_axis_and_its_labels_are_distinct_and_apart(values, prefers_log):
    scale = fit_scale(values, prefers_log=prefers_log)
    fractions = scale.to_fractions(clip_values(values))
    assert ((fractions >= 0) & (fractions <= 1)).all()
    ticks = scale.list_ticks(AXIS_LENGTH, is_horizontal=True)
    assert len({tick.label for tick in ticks}) == len(ticks)
    positions = AXIS_LENGTH * scale.to_fractions([tick.value for tick in ticks])
    half_widths = np.array([CHARACTER_WIDTH * len(tick.label) / 2 for tick in ticks])
    assert ((positions + half_widths)[:-1] < (positions - half_widths)[1:]).all()


@pytest.mark.parametrize(
    ("values", "options", "expected_labels"),
    [
        ([1e-5, 0.1], {"prefers_log": True}, "1e-5 0.0001 0.001 0.01 0.1"),
        ([1, 3], {"is_integer": True}, "1 2 3"),
        ([2e5, 2.3e6], {"prefers_log": True}, "200k 500k 1M 2M"),
        ([0.999991, 0.999999], {}, "0.999992 0.999996"),
        ([0.5, 0.6, 0.7, 1e4], {}, "1 10 100 1000 10k"),
    ],
)
def test_the_ticks_are_round_numbers(values, options, expected_labels):
    ticks = fit_scale(values, **options).list_ticks(AXIS_LENGTH, is_horizontal=True)
    assert [tick.label for tick in ticks] == expected_labels.split()
