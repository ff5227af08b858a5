"""Tracing a torch module into a graph."""

import copy
import random
import threading

import networkx as nx
import numpy as np
import pytest
import torch
from benchmarks.families import FAMILIES
from benchmarks.timm_family import create_timm_space
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from divnas_tune import distance
from search_spaces import model_graph
from tests.helpers import sample_cells


class FunctionModule(nn.Module):
    """A module with a linear `layer` and further `attributes`, whose forward pass is `forward(self, ...)`."""

    def __init__(self, forward, **attributes):
        super().__init__()
        self.function = forward
        self.layer = nn.Linear(4, 4)
        for name, value in attributes.items():
            setattr(self, name, value)

    def forward(self, *args, **kwargs):
        return self.function(self, *args, **kwargs)


def list_operations(graph):
    return [operation for _, operation in graph.nodes(data="op")]


def get_random_states():
    return random.getstate(), np.random.get_state()[1].tobytes(), torch.get_rng_state().tolist()


@pytest.mark.parametrize("family", FAMILIES)
def test_traced_sizes_match_a_forward_pass_with_real_values(family):
    space = FAMILIES[family].create_space()
    for cell in sample_cells(space, 6):
        module = space.build(cell)
        with sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
            module(torch.zeros(2, 8, 8))
        assert space.params(cell) == sum(parameter.numel() for parameter in module.parameters())
        assert space.multiply_adds(cell) == counter.get_total_flops() / 4
        assert distance(cell, model_graph(module, torch.zeros(1, 8, 8))) == 0


def test_replayed_calls_give_the_sizes_of_real_timm_models():
    space = create_timm_space()
    for cell in sample_cells(space, 4):
        module = space.build(cell).eval()
        with sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
            module(torch.zeros(1, 3, 32, 32))
        assert space.params(cell) == sum(parameter.numel() for parameter in module.parameters())
        assert space.multiply_adds(cell) == counter.get_total_flops() / 2


def test_the_traced_copy_keeps_hooks_and_references_between_layers():
    def forward(self, x):
        self.seen_inputs.add(x)
        return self.aliases[0](self.call_layer(x))

    module = FunctionModule(forward, seen_inputs=set())
    module.aliases = [module.layer]
    module.call_layer = module.layer.forward
    module.layer.register_forward_hook(lambda layer, inputs, output: output.tanh())

    graph = model_graph(module, torch.zeros(1, 4))

    assert list_operations(graph) == ["input", "linear", "linear", "tanh", "output"]
    assert graph.graph["params"] == 20
    assert not module.seen_inputs


def test_the_graph_follows_views_and_in_place_writes_and_omits_unused_results():
    def forward(self, x):
        x.sin()
        y = self.layer(x.view(1, 4))
        y.t()[:2].relu_()
        y += x
        return torch.cat([y, x.reshape(1, 4)], dim=1)

    graph = model_graph(FunctionModule(forward), torch.zeros(4))
    assert list_operations(graph) == ["input", "linear", "relu", "add", "concat", "output"]
    assert set(graph.edges) == {(0, 1), (1, 2), (2, 3), (0, 3), (3, 4), (0, 4), (4, 5)}


@pytest.mark.parametrize(
    "example", [(torch.zeros(1, 4), torch.ones(1, 4)), {"b": torch.ones(4), "a": torch.ones(4)}]
)
def test_an_example_may_hold_several_arguments(example):
    graph = model_graph(FunctionModule(lambda self, a, b: {"out": self.layer(a) * b}), example)
    assert list_operations(graph) == ["input", "linear", "mul", "output"]


@pytest.mark.parametrize("preprocess", [lambda x: x, lambda x: x + torch.arange(4)], ids=["meta", "cpu"])
def test_attention_and_lstm_multiply_adds_are_counted_on_both_devices(preprocess):
    def forward(self, x):
        x = self.lstm(preprocess(x))[0][None]
        return nn.functional.scaled_dot_product_attention(x, x, x)

    graph = model_graph(FunctionModule(forward, lstm=nn.LSTM(4, 8, batch_first=True)), torch.zeros(1, 5, 4))
    assert graph.graph["multiply_adds"] == 5 * 4 * 8 * (4 + 8) + 2 * 5 * 5 * 8


@pytest.mark.parametrize("should_read_values", [False, True])
def test_tracing_does_not_modify_the_module_the_example_or_the_random_state(should_read_values):
    def forward(self, x):
        self.cached = x.add_(torch.rand(1).item() + random.random() + np.random.rand())
        self.call_count += 1
        if not should_read_values or x.sum() > 0:
            x = self.layer(x)
        return self.lazy(self.norm(x))

    module = FunctionModule(forward, norm=nn.BatchNorm1d(4), lazy=nn.LazyLinear(3), call_count=torch.zeros(1))
    module.layer.eval()
    initial_norm_state = copy.deepcopy(module.norm.state_dict())
    initial_random_states = get_random_states()
    example = torch.zeros(1, 4)

    graph = model_graph(module, example)

    assert graph.graph["params"] == 20 + 8 + 15
    assert nx.is_directed_acyclic_graph(graph)
    assert get_random_states() == initial_random_states
    assert not example.any()
    assert module.call_count == 0
    assert not hasattr(module, "cached")
    assert module.training
    assert not module.layer.training
    assert module.lazy.has_uninitialized_params()
    assert module.layer.weight.requires_grad
    assert not module.layer.weight.is_meta
    torch.testing.assert_close(module.norm.state_dict(), initial_norm_state)


@pytest.mark.parametrize(
    ("module", "example", "message"),
    [
        ("resnet18", torch.zeros(1), "needs a torch.nn.Module, got str"),
        (nn.Linear(4, 2), (1, 4), "example must be a tensor"),
        (nn.Linear(4, 2), torch.zeros(1, 5), r"does not run on an example of shape \(1, 5\).*1x5 and 4x2"),
        (nn.Conv1d(4, 2, 3), torch.zeros(1, 5, 9), r"example of shape \(1, 5, 9\).*4 channels"),
        (nn.BatchNorm1d(4), torch.zeros(1, 5), r"example of shape \(1, 5\)"),
        (
            FunctionModule(lambda self, x: torch.from_numpy(x.numpy() + 1)),
            torch.zeros(4),
            "cannot be traced: .*reads",
        ),
        (
            FunctionModule(lambda self, x: x, lock=threading.Lock()),
            torch.zeros(4),
            "cannot be traced: .*lock",
        ),
    ],
)
def test_invalid_input_raises_a_one_line_error(module, example, message):
    with pytest.raises((TypeError, ValueError), match=message) as error_info:
        model_graph(module, example)
    assert "\n" not in str(error_info.value)
