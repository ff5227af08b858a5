"""Tests of the statistics, the scales and the cache of the paper's experiments."""

import math
from dataclasses import fields

import numpy as np
import pytest
from experiments.hits import compute_hit_rates
from experiments.inference import compute_gain_p_value
from experiments.reporting import format_interval
from experiments.runs import RandomCells
from experiments.scales import SCALES
from experiments.store import load_or_compute, migrate_entry

from search_spaces import PNASSpace


def test_diverse_selection_reaches_the_best_cell_before_top_k_selection():
    cell_strings = ("sep3(0)+sep5(1)", "sep3(0)+sep7(1)", "max(0)+id(0)|avg(2)+id(2)")
    cells = [PNASSpace().parse(cell_string) for cell_string in cell_strings]
    repeat = RandomCells(cells, accuracies=np.array([[3, 1], [2, 2], [1, 3]]))
    top_rates, diverse_rates = compute_hit_rates(repeat, pool_size=3, selection_sizes=[1, 2, 3], delta=1.0)
    assert top_rates.tolist() == [[0, 0, 1]]
    assert diverse_rates.tolist() == [[0, 1, 1]]


@pytest.mark.parametrize(("samples", "expected"), [([1, 2, 3], "2.00 ± 2.48"), ([1], "1.00")])
def test_interval_is_a_t_interval_across_repeats(samples, expected):
    assert format_interval(samples) == expected


def test_p_value_is_one_sided():
    assert compute_gain_p_value([1, 2, 3]) == pytest.approx(0.0371, abs=1e-4)


@pytest.mark.parametrize("gains", [[1], [2e-15, 0, 1e-15]])
def test_p_value_is_nan_without_variance(gains):
    assert math.isnan(compute_gain_p_value(gains))


def test_paper_scale_has_the_published_settings():
    scale = SCALES["paper"]
    assert scale.cell_count == 100
    assert scale.short_steps == 20
    assert scale.rung_steps[-1] == 600
    assert scale.beam_width == 64
    assert scale.final_beam_width == 256


@pytest.mark.parametrize("scale", SCALES.values(), ids=SCALES)
def test_short_steps_are_one_of_the_short_rungs(scale):
    assert scale.short_steps in scale.rung_steps[:-1]


def test_serialized_scale_has_every_field():
    scale = SCALES["small"]
    assert list(scale.serialize().values()) == [getattr(scale, field.name) for field in fields(scale)]


def test_migration_moves_a_cached_value_to_its_new_key(tmp_path):
    legacy_key = {"data": "legacy fingerprint"}
    key = {"data": "fingerprint"}
    load_or_compute(tmp_path, legacy_key, lambda: [91.0])
    migrate_entry(tmp_path, legacy_key, key)
    migrate_entry(tmp_path, legacy_key, key)  # Every later lookup calls it again.
    assert load_or_compute(tmp_path, key, pytest.fail) == [91.0]
    assert len(list(tmp_path.glob("*.json"))) == 1
