"""The compact macro-architecture, and scaling its width to a compute cost."""

import pickle

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.flop_counter import FlopCounterMode

from divnas_tune.training import RECIPES
from divnas_tune.training.data.dataset import DatasetShape
from divnas_tune.training.recipes import apply_trial_config, get_default_stride
from divnas_tune.training.width_scaling import WIDTHS, WidthScaler, estimate_compute_cost
from search_spaces import NB201Space, PNASSpace, build_network, network_cost, parse_cell
from search_spaces.networks.compact import BASELINE_CELL
from search_spaces.pnas.layout import OPERATIONS

SPACES = [*(PNASSpace(max_blocks=count, operations=OPERATIONS) for count in (1, 2, 5)), NB201Space()]
CELLS = st.just(parse_cell("Plain")) | st.builds(
    lambda space, seed: space.sample(np.random.default_rng(seed)),
    st.sampled_from(SPACES),
    st.integers(0, 999),
)
DATASET_SHAPE = DatasetShape(10, (32, 32), 3, 9000)


@settings(max_examples=30)
@given(CELLS, st.sampled_from([1, 2, 8]), st.sampled_from([3, 6]), st.integers(1, 21), st.integers(1, 21))
def test_the_cost_matches_the_network_and_every_parameter_gets_a_gradient(cell, stride, depth, height, width):
    options = {
        "preset": "compact",
        "stride": stride,
        "depth": depth,
        "width": 4,
        "image_size": (height, width),
    }
    network = build_network(cell, **options).eval()
    cost = network_cost(cell, **options)
    with FlopCounterMode(display=False) as counter:
        logits = network(torch.randn(2, 3, height, width))
    logits.sum().backward()
    assert logits.shape == (2, 10)
    assert all(parameter.grad is not None for parameter in network.parameters())
    assert cost.params == sum(parameter.numel() for parameter in network.parameters())
    assert cost.multiply_adds == counter.get_total_flops() // 4


@given(CELLS, st.floats(1e6, 1e9), st.none() | st.integers(30_000, 10**6))
def test_the_scaled_width_is_the_feasible_one_closest_to_the_target_cost(cell, target_cost, max_params):
    scaler = WidthScaler(target_cost, max_params)

    def compute_log_error(recipe):
        return abs(np.log(estimate_compute_cost(cell, DATASET_SHAPE, recipe) / target_cost))

    scaled_recipe = scaler.scale_recipe(cell, DATASET_SHAPE, RECIPES["fast"])
    index = WIDTHS.index(scaled_recipe.width)
    neighbors = [
        apply_trial_config(scaled_recipe, {"width": width}) for width in WIDTHS[max(index - 2, 0) : index + 3]
    ]
    feasible_neighbors = [recipe for recipe in neighbors if scaler.allows_recipe(cell, DATASET_SHAPE, recipe)]
    assert scaler.allows_recipe(cell, DATASET_SHAPE, scaled_recipe)
    assert compute_log_error(scaled_recipe) == min(map(compute_log_error, feasible_neighbors))


def test_the_default_stride_grows_with_the_shorter_image_side():
    assert [get_default_stride((side, 300)) for side in (8, 27, 28, 32, 64, 224)] == [1, 1, 2, 2, 4, 16]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"stride": 2}, "only the compact preset takes a stride"),
        ({"preset": "compact", "stride": 3}, "stride must be one of 1, 2, 4"),
    ],
)
def test_an_invalid_stride_is_rejected(options, message):
    with pytest.raises(ValueError, match=message):
        network_cost("id(0)+id(1)", **options)


def test_the_baseline_cell_can_be_pickled():
    assert pickle.loads(pickle.dumps(BASELINE_CELL)) == BASELINE_CELL
