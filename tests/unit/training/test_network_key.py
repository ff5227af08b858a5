"""Configs that build the same network, and a search that trains only one of them."""

from collections import defaultdict
from dataclasses import replace
from functools import cache
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from ray import tune

from divnas_tune import Search
from divnas_tune.core.encoding.encoders import get_encoder
from divnas_tune.integration.ray.training.cost_estimation import TrialEstimator
from divnas_tune.integration.ray.training.metadata import TrainableMetadata
from divnas_tune.training import RECIPES
from divnas_tune.training.data.dataset import DatasetShape
from divnas_tune.training.network_key import NetworkKey
from divnas_tune.training.trial_spec import TrialSpec
from divnas_tune.training.width_scaling import WidthScaler
from search_spaces import NB201Space, PNASSpace, build_network
from search_spaces.networks.compact import list_output_indices, make_operation_layers
from search_spaces.networks.modules import Operation
from search_spaces.template import ConfigTemplate
from tests.helpers import describe_jobs, run_search

SPEC = TrialSpec(DatasetShape(10, (8, 8), 1, 1000), RECIPES["fast"], RECIPES["fast"])
SCALED_SPEC = replace(SPEC, width_scaler=WidthScaler(1e6))
OPERATIONS = ["conv3", "max", "id"]
IMAGES = torch.randn(2, 3, 10, 10, dtype=torch.double, generator=torch.Generator().manual_seed(1))


def initialize_module(module, seed):
    """Give `module` weights that depend only on `seed`, and a batch normalization that cancels factors exactly."""
    generator = torch.Generator().manual_seed(seed)
    for parameter in module.double().requires_grad_(False).parameters():
        parameter.normal_(0.1, 0.5, generator=generator)
    for layer in module.modules():
        if isinstance(layer, torch.nn.BatchNorm2d):
            layer.eps = 1e-30
    return module


@cache
def build_branch(operation, width, seed):
    return initialize_module(Operation(make_operation_layers(operation, width)), seed)


@cache
def build_shared_network(preset, depth):
    stride = 1 if preset == "compact" else None
    return initialize_module(
        build_network("plain", preset=preset, width=4, depth=depth, stride=stride), seed=0
    )


def compute_logits(cell, preset, depth):
    """Run `cell` in training mode, with weights that depend on the operation but not on the order of the branches.

    The cells of one network are rewired, which is much faster than building a network for each cell.
    """
    network = build_shared_network(preset, depth)
    wiring = cell.get_wiring()
    for index, module in enumerate(network.cells):
        width = 4 * 2 ** (index // network.cells_per_stage)
        branches = [build_branch(operation, width, index) for terms in wiring for _, operation in terms]
        vars(module).update(wiring=wiring, output_indices=list_output_indices(wiring), branches=branches)
    return network(IMAGES)


def build_searched_space(config, spec=SPEC, cells=None):
    """Return the template of `config` with the space that the searcher uses for the built-in trainable."""
    template = ConfigTemplate(config, cells or PNASSpace(max_blocks=2, operations=OPERATIONS))
    experiment = SimpleNamespace(has_repeat_indices=True, gpu_share=0, compute_gpu_share=lambda config: 0)
    template.space = TrialEstimator(TrainableMetadata(spec, spec), experiment, template, (1, 2)).build_space()
    return template


@pytest.mark.parametrize(
    ("preset", "depth", "operations"),
    [("compact", 3, OPERATIONS), ("compact", 6, ["conv3", "avg", "id"]), ("head", 1, [*OPERATIONS, "avg"])],
)
def test_keys_are_equal_exactly_if_equal_weights_give_equal_outputs(preset, depth, operations):
    space = PNASSpace(max_blocks=2, operations=operations)
    cells = dict.fromkeys([*space.roots(), *(cell for root in space.roots() for cell in space.expand(root))])
    cells_by_key = defaultdict(list)
    cells_by_output = defaultdict(list)
    for cell in cells:
        parameter_count = str(cell).count("conv3")
        if depth == 6 and not parameter_count:
            continue  # The composition of two cells without weights is beyond the canonical form.
        logits = compute_logits(cell, preset, depth)
        cells_by_output[parameter_count, *logits.round(decimals=7).flatten().tolist()].append(str(cell))
        cells_by_key[NetworkKey(SPEC, cell, {"preset": preset, "depth": depth})].append(str(cell))
    assert len(cells_by_key) < len(cells)
    assert sorted(cells_by_key.values()) == sorted(cells_by_output.values())


@settings(max_examples=15)
@given(
    st.sampled_from([PNASSpace(operations=[*OPERATIONS, "avg", "sep3"]), NB201Space()]),
    st.sampled_from([3, 6, 9]),
    st.integers(0, 2**32),
)
def test_a_canonical_cell_has_the_outputs_of_its_cell(space, depth, seed):
    cell = space.sample(np.random.default_rng(seed))
    canonical_cell = NetworkKey(SPEC, cell, {"depth": depth}).canonical_cell
    torch.testing.assert_close(
        compute_logits(cell, "compact", depth), compute_logits(canonical_cell, "compact", depth)
    )
    assert NetworkKey(SPEC, canonical_cell, {"depth": depth}).canonical_cell == canonical_cell


def test_points_with_equal_keys_have_distance_0_and_equal_features():
    config = {"size": tune.choice([1.0, 0.5, 0.55, 2.0]), "depth": tune.choice([3, 6])}
    space = build_searched_space(config, SCALED_SPEC, PNASSpace(max_blocks=1, operations=OPERATIONS)).space
    rng = np.random.default_rng(0)
    points = [space.sample(rng) for _ in range(60)]
    keys = list(map(space.network_key, points))
    is_equal = np.array([[first_key == second_key for second_key in keys] for first_key in keys])
    encoder = get_encoder(space)
    features = encoder.encode(points).features
    distances = encoder.compute_distances(points, points)
    assert len(set(keys)) < len(set(points))
    assert not distances[is_equal].any()
    assert (features[:, None] == features)[is_equal].all()
    assert np.mean(distances[~is_equal] > 0) > 0.99


@pytest.mark.parametrize(("config", "is_equal"), [({}, True), ({"depth": 6}, False)])
def test_the_distance_distinguishes_the_inputs_only_if_they_are_two_tensors(config, is_equal):
    plain_space = PNASSpace(operations=OPERATIONS)
    space = build_searched_space(config, cells=plain_space.sized_by(lambda cell: len(cell.blocks))).space
    cells = [space.parse(cell) for cell in ("conv3(0)+id(0)", "conv3(0)+id(1)", "conv3(1)+id(1)")]
    assert get_encoder(space).build_distance_row_function(cells)(0).any() != is_equal
    assert get_encoder(plain_space).compute_distances(cells, cells)[0, 1:].all()


def test_a_search_that_was_saved_with_the_plain_space_resumes():
    space = build_searched_space({}).space
    search = Search(PNASSpace(max_blocks=2, operations=OPERATIONS), steps=(1,), max_trials=6)
    run_search(search, max_jobs=4)
    resumed_search = Search.from_records(search.to_records(), space)
    run_search(resumed_search)
    assert describe_jobs(resumed_search.jobs[:4]) == describe_jobs(search.jobs)
    assert len(resumed_search.jobs) == 6


@pytest.mark.parametrize(
    ("first_cell", "second_cell", "config", "is_equal"),
    [
        ("conv3(1)+id(1)", "conv3(0)+id(1)", {"depth": 3}, True),
        ("conv3(1)+id(1)", "conv3(0)+id(1)", {"depth": 6}, False),
        ("conv3(1)+id(1)", "conv3(0)+id(1)", {"preset": "cifar", "depth": 3}, False),
        ("conv3(1)+max(1)|avg(1)+id(1)", "conv3(1)+avg(1)|max(1)+id(1)", {"depth": 6}, True),
        ("conv3(1)+max(1)|id(2)+avg(1)", "conv3(1)+avg(1)|id(2)+max(1)", {"depth": 6}, True),
        ("conv3(1)+max(1)|avg(2)+id(1)", "conv3(1)+max(1)|avg(2)+id(0)", {"preset": "head"}, True),
        ("conv3(1)+max(1)", "sep3(0)+avg(1)", {"preset": "linear"}, True),
        (
            "sep3(1)+id(1)|sep3(1)+id(1)|conv3(2)+dil3(2)|conv3(3)+dil3(3)|max(4)+avg(5)",
            "sep3(1)+id(1)|sep3(1)+id(1)|conv3(2)+dil3(3)|conv3(3)+dil3(2)|max(4)+avg(5)",
            {"depth": 3},
            False,
        ),
        ("conv3(1)+max(1)|id(2)+id(2)", "conv3(1)+max(1)|conv3(1)+max(1)", {"depth": 3}, False),
    ],
)
def test_keys_of_two_cells(first_cell, second_cell, config, is_equal):
    assert (NetworkKey(SPEC, first_cell, config) == NetworkKey(SPEC, second_cell, config)) == is_equal


def test_sizes_are_equal_if_they_round_to_one_width():
    sizes = (0.001, 0.01, 1, 1.01, 4)
    assert len({NetworkKey(SCALED_SPEC, "conv3(1)+id(1)", {"size": size}) for size in sizes}) == 3


@pytest.mark.parametrize(
    ("is_full", "continues", "expected_count"), [(False, False, 1), (True, False, 2), (False, True, 2)]
)
def test_full_widths_that_share_a_short_network_are_one_candidate(is_full, continues, expected_count):
    spec = replace(SCALED_SPEC, continues_short_trainings=continues)
    configs = [{"cell": "conv3(1)+id(1)", "size": size, "full": is_full} for size in (0.001, 0.4)]
    assert [spec.build_full_recipe(config).width for config in configs] == [4, 8]
    assert len({spec.build_recipe(config) for config in configs}) == expected_count
    assert len({NetworkKey(spec, config["cell"], config) for config in configs}) == expected_count


def test_other_hyperparameters_distinguish_keys():
    assert len({NetworkKey(SPEC, "conv3(1)+id(1)", {"lr": rate}) for rate in (0.1, 0.2)}) == 2


def test_a_search_trains_each_network_once_and_then_ends():
    space = PNASSpace(max_blocks=1, operations=OPERATIONS).deduplicated_by(
        lambda cell: NetworkKey(SPEC, cell, {})
    )
    search = Search(space, steps=(1,), max_trials=21)
    search.request("conv3(0)+id(0)")
    run_search(search)
    operation_pairs = {tuple(sorted(name for _, name in job.cell.blocks[0])) for job in search.jobs}
    assert len(search.jobs) == len(operation_pairs) == 6
