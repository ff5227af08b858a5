"""The choice of core for a latency measurement, and the width reduction that meets a latency limit."""

import os
from dataclasses import replace

import pytest

from divnas_tune.training import Model
from divnas_tune.training.export import latency
from divnas_tune.training.recipes import resolve_recipe

CELL = "conv3(1)+id(1)"


@pytest.mark.skipif(not hasattr(os, "sched_getaffinity"), reason="this system cannot set CPU affinity")
def test_latency_is_that_of_the_fastest_core_and_the_affinity_is_restored(digits, monkeypatch):
    allowed_cores = os.sched_getaffinity(0)
    monkeypatch.setattr(latency, "MAX_MEASURED_CORES", len(allowed_cores))
    # The core with the highest index is the fastest, and only a thread that is pinned to it gets its latency.
    monkeypatch.setattr(latency, "_measure_fastest_run_ms", lambda *_: -min(os.sched_getaffinity(0)))
    model = Model.create_untrained(CELL, digits, resolve_recipe(digits, "fast", width=4))
    assert latency.latency_ms(model) == -max(allowed_cores)
    assert os.sched_getaffinity(0) == allowed_cores


@pytest.fixture
def quadratic_latency(monkeypatch):
    monkeypatch.setattr(latency, "latency_ms", lambda model: 1 + model.architecture["width"] ** 2 / 100)


@pytest.mark.usefixtures("quadratic_latency")
def test_the_width_is_reduced_to_the_largest_that_meets_the_limit(digits):
    recipe = resolve_recipe(digits, "fast", width=96)
    result = latency.enforce_latency_limit(CELL, digits, recipe, 8, can_reduce_width=True)
    assert result.recipe == replace(recipe, width=24)
    assert result.latency_ms == 6.76


@pytest.mark.usefixtures("quadratic_latency")
@pytest.mark.parametrize(("max_latency_ms", "can_reduce_width"), [(1, True), (8, False)])
def test_an_unreachable_limit_raises(digits, max_latency_ms, can_reduce_width):
    recipe = resolve_recipe(digits, "fast", width=96)
    with pytest.raises(latency.LatencyLimitError, match=f"the limit is {max_latency_ms}"):
        latency.enforce_latency_limit(CELL, digits, recipe, max_latency_ms, can_reduce_width)
