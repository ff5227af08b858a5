"""A space that is defined by a function that builds a torch module."""

import functools
import json
import pickle
import random
import warnings

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from ray import tune
from torch import nn

from divnas_tune import distance
from search_spaces import ModelSpace
from tests.helpers import sample_cells

EXAMPLE = torch.zeros(1, 6)


def build_mlp(widths, act=nn.ReLU, **unused_choices):
    model = nn.Sequential()
    in_features = 6
    for width in widths:
        model.extend([nn.Linear(in_features, width), act()])
        in_features = width
    return model.append(nn.Linear(in_features, 2))


def build_uniform_mlp(depth, width, **other_choices):
    return build_mlp([width] * depth, **other_choices)


class BranchingModel(nn.Module):
    """A model whose control flow depends on its input's values, so it cannot be traced."""

    def __init__(self, depth, width):
        super().__init__()
        self.body = build_uniform_mlp(depth, width)

    def forward(self, x):
        return self.body(x if x.sum() > 0 else -x)


class PackedSequenceModel(nn.Module):
    """A recurrent model that takes one dict of padded sequences and their lengths."""

    def __init__(self, layer):
        super().__init__()
        self.recurrent = layer(4, 8, batch_first=True)

    def forward(self, batch):
        packed = nn.utils.rnn.pack_padded_sequence(batch["values"], batch["lengths"], batch_first=True)
        return nn.utils.rnn.pad_packed_sequence(self.recurrent(packed)[0])[0]


@pytest.fixture(scope="module")
def nested_space():
    """A space with every type of choice."""
    width = tune.choice([4, 8])
    choices = {
        "widths": tune.choice([[width] * depth for depth in (1, 2, 3)]),
        "act": [nn.ReLU, functools.partial(nn.LeakyReLU, 0.1), functools.partial(nn.LeakyReLU, 0.2)],
        "domains": [tune.randint(1, 4), tune.loguniform(0.1, 1), {"inner": [True, 1, None]}],
        "nested": {"shape": [[1, 2], (3, 4)], "fixed": (3, 3), "count": range(3)},
        "sampled": tune.sample_from(lambda config: np.random.randint(9, size=len(config["widths"]))),
    }
    return ModelSpace(build_mlp, choices, example=EXAMPLE)


@pytest.fixture(scope="module")
def grid_space():
    choices = {"depth": [1, 2], "width": [4, 8], "act": [nn.ReLU, nn.GELU]}
    return ModelSpace(build_uniform_mlp, choices, example=EXAMPLE)


@given(seed=st.integers(0, 2**32))
def test_nested_choices_are_valid_reproducible_and_restored_from_their_string(nested_space, seed):
    rng = np.random.default_rng(seed)
    initial_numpy_state = np.random.get_state()[1].tobytes()
    parent = nested_space.sample(rng)
    for cell in (parent, nested_space.mutate(parent, rng)):
        choices = cell.choices
        parsed_cell = nested_space.parse(str(cell))
        assert str(parsed_cell) == str(cell)
        assert parsed_cell.choices == choices
        assert len(choices["sampled"]) == len(choices["widths"])
        assert set(choices["widths"]) <= {4, 8}
        assert choices["domains"][0] in (1, 2, 3)
        assert choices["domains"][2]["inner"] in (True, None)
        assert choices["nested"]["shape"] in ([1, 2], (3, 4))
        assert choices["nested"]["fixed"] == (3, 3)
        hidden_layers = nested_space.build(str(cell))[:-1:2]
        assert [layer.out_features for layer in hidden_layers] == choices["widths"]
    assert str(sample_cells(nested_space, 1, seed)[0]) == str(parent)
    assert np.random.get_state()[1].tobytes() == initial_numpy_state


def test_a_cell_string_is_its_choices_as_json_in_declaration_order(grid_space):
    cell = grid_space.parse('{"act": "GELU", "width": 8, "depth": 2}')
    assert str(cell) == '{"depth": 2, "width": 8, "act": "GELU"}'
    assert cell.choices == {"depth": 2, "width": 8, "act": nn.GELU}


def test_the_sizes_and_the_model_are_available_from_a_string_or_a_config(grid_space):
    cell_string = '{"depth": 1, "width": 4, "act": "GELU"}'
    for form in (cell_string, {"cell": cell_string, "lr": 0.1}, {"model": cell_string, "loss": "l1"}):
        assert grid_space.params(form) == 38
        assert grid_space.multiply_adds(form) == 32
        assert grid_space.build(form)[0].out_features == 4


def test_a_conditional_option_is_written_by_name_and_read_in_its_stored_forms():
    options = [{"kind": "dense", "width": tune.choice([4, 8])}, {"kind": "linear"}]
    space = ModelSpace(lambda block: build_mlp([]), {"block": tune.choice(options)}, example=EXAMPLE)
    assert list(map(str, space.members())) == [
        '{"block": "dense", "block[0]/width": 4}',
        '{"block": "dense", "block[0]/width": 8}',
        '{"block": "linear"}',
    ]
    assert str(space.parse('{"block": "#0", "block[0]/width": 8}')) == str(space.members()[1])
    assert str(space.parse(json.dumps({"block": "{'kind': 'linear'}"}))) == str(space.members()[2])


def test_the_members_are_all_combinations_of_the_choices(grid_space):
    assert len(grid_space.members()) == 8


def test_a_cell_can_be_pickled(grid_space):
    cell = grid_space.members()[-1]
    assert pickle.loads(pickle.dumps(cell)) == cell


def test_the_repr_that_saved_searches_store_is_stable(grid_space):
    assert repr(grid_space) == "ModelSpace(depth, width, act; checksum 78aa128e)"


@pytest.mark.parametrize(
    ("cell_string", "cause"),
    [
        ('{"depth": 3, "width": 8, "act": "GELU"}', "depth cannot be 3"),
        ('{"depth": 2, "width": 8}', "no value for act"),
        ('{"depth": 2, "width": 8, "act": "GELU", "lr": 1}', "lr is not one of its choices"),
        ("[2, 8]", "not a JSON object"),
        ("depth=2", "Expecting value"),
    ],
)
def test_a_parse_error_gives_the_cause_and_an_example(grid_space, cell_string, cause):
    with pytest.raises(ValueError, match=f"{cause}.*A cell looks like"):
        grid_space.parse(cell_string)


@pytest.mark.filterwarnings("ignore:a model cannot be traced")
@pytest.mark.parametrize("build", [build_uniform_mlp, BranchingModel])
def test_a_model_that_exceeds_the_memory_has_a_parameter_count(build):
    space = ModelSpace(build, {"depth": [3], "width": [10**6]}, example=EXAMPLE)
    assert space.params(space.members()[0]) == 2 * 10**12 + 11 * 10**6 + 2


def test_tracing_does_not_modify_shared_layers_or_the_random_state():
    backbone = nn.Sequential(nn.Linear(6, 6), nn.BatchNorm1d(6))

    def build_model(width, act):
        torch.manual_seed(random.randrange(9))
        return nn.Sequential(backbone, act, build_mlp([width]))

    choices = {"width": [4, 8], "act": [nn.PReLU()]}
    initial_torch_state = torch.get_rng_state()
    initial_python_state = random.getstate()
    space = ModelSpace(build_model, choices, example=EXAMPLE)
    assert [space.params(cell) for cell in space.members()] == [93, 129]
    assert torch.equal(torch.get_rng_state(), initial_torch_state)
    assert random.getstate() == initial_python_state
    assert backbone.training
    assert not backbone[0].weight.is_meta
    first_model, second_model = map(space.build, space.members())
    assert first_model[1].weight is not second_model[1].weight


def test_build_rejects_layers_that_were_cached_during_a_trace():
    space = ModelSpace(functools.cache(build_uniform_mlp), {"depth": [1], "width": [4]}, example=EXAMPLE)
    with pytest.raises(RuntimeError, match="outside it"):
        space.build(space.members()[0])


def test_an_untraceable_model_uses_the_distance_between_choices_and_warns_once():
    with warnings.catch_warnings(record=True, action="always") as caught_warnings:
        space = ModelSpace(BranchingModel, {"depth": [1, 2], "width": [4, 5, 64]}, example=EXAMPLE)
        cell, near_cell, far_cell = (
            space.parse(json.dumps({"depth": 1, "width": width})) for width in (4, 5, 64)
        )
        assert 0 < distance(cell, near_cell) < distance(cell, far_cell)
        assert space.params(cell) == 38
        assert space.multiply_adds(cell) == 32
    assert len(caught_warnings) == 1
    assert "cannot be traced" in str(caught_warnings[0].message)


@pytest.mark.parametrize(
    ("build", "choices", "example", "message"),
    [
        (
            lambda width: None,
            {"width": [4, 8]},
            EXAMPLE,
            "must return a torch.nn.Module, but it returned NoneType",
        ),
        (
            build_uniform_mlp,
            {"depth": [1], "width": [4, 8]},
            torch.zeros(1, 7),
            r"example of shape \(1, 7\).*1x7 and 6x",
        ),
        (
            build_uniform_mlp,
            {"depth": [1], "wide": [4]},
            EXAMPLE,
            "missing 1 required positional argument: 'width'",
        ),
        (build_uniform_mlp, {"depth": [1], "width": [4]}, np.zeros((1, 6)), "example must be a tensor"),
        (build_mlp([4]), {"depth": [1]}, EXAMPLE, "build must be a function"),
        (build_uniform_mlp, {"depth": 1, "width": 4}, EXAMPLE, "at least one list of options"),
        (build_uniform_mlp, {"depth": [], "width": [4]}, EXAMPLE, "depth is a choice with no options"),
        (build_uniform_mlp, [1, 2], EXAMPLE, "choices must be a dict"),
    ],
)
def test_invalid_input_raises_a_one_line_error(build, choices, example, message):
    with pytest.raises((TypeError, ValueError), match=message) as error_info:
        ModelSpace(build, choices, example=example)
    assert "\n" not in str(error_info.value)


def test_an_example_of_the_wrong_dtype_is_rejected():
    with pytest.raises(ValueError, match=r"does not run on an example.*dtype"):
        ModelSpace(lambda width: nn.Linear(8, width), {"width": [2, 4]}, example=torch.zeros(1, 8).long())


@pytest.fixture
def sequence_batch():
    return {"values": torch.zeros(1, 5, 4), "lengths": torch.tensor([5])}


def test_the_error_for_a_dict_argument_advises_wrapping_it_in_a_tuple(sequence_batch):
    with pytest.raises(ValueError, match=r"wrap it in a tuple: example=\(batch,\)"):
        ModelSpace(PackedSequenceModel, {"layer": [nn.GRU, nn.LSTM, nn.RNN]}, example=sequence_batch)


def test_a_model_of_packed_sequences_is_traced(sequence_batch):
    space = ModelSpace(PackedSequenceModel, {"layer": [nn.GRU, nn.LSTM, nn.RNN]}, example=(sequence_batch,))
    for cell, operation in zip(space.members(), ["gru", "lstm", "rnn_tanh"], strict=True):
        assert operation in dict(cell.graph().nodes(data="op")).values()
    assert space.params('{"layer": "RNN"}') == 8 * (4 + 8 + 2)
