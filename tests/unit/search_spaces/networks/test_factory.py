"""Built networks against their computed costs."""

import pytest
import torch
from torch import nn

from search_spaces import PNASNET5, NB101Space, NB201Space, PNASSpace, build_network, network_cost
from tests.helpers import sample_cells

EDGE_CASE_CELLS = [
    "id(0)+max(0)",
    "avg(1)+dil3(1)",
    "1x7-7x1(0)+id(0)|avg(2)+sep7(0)",
    "id(1)+id(1)",
    "conv3(0)+conv3(1)|conv3(2)+max(0)",
]
PNAS_CELLS = [*EDGE_CASE_CELLS, *sample_cells(PNASSpace(), 4), *sample_cells(PNASSpace(max_blocks=2), 2)]


def count_parameters(network):
    return sum(parameter.numel() for parameter in network.parameters())


def measure_multiply_adds(network, images):
    """Return the multiply-adds per image of the convolutions and linear layers that `network` runs."""
    layer_counts = []

    def record_layer(module, inputs, output):
        layer_counts.append(module.weight.numel() * output[0, 0].numel())

    for module in network.modules():
        if isinstance(module, nn.Conv2d | nn.Linear):
            module.register_forward_hook(record_layer)
    with torch.no_grad():
        network.eval()(images)
    return sum(layer_counts)


@pytest.mark.parametrize(
    ("preset", "params", "multiply_adds"),
    [
        ("proxy", 559_090, 112_046_784),
        ("cifar", 3_189_082, 574_891_392),
        ("mobile", 5_064_487, 587_293_200),
        ("large", 86_057_668, 24_937_395_792),
    ],
)
def test_pnasnet5_has_the_published_size(preset, params, multiply_adds):
    cost = network_cost(PNASNET5, preset=preset)
    assert cost.params == params
    assert cost.multiply_adds == multiply_adds
    with torch.device("meta"):
        assert count_parameters(build_network(PNASNET5, preset=preset)) == params


@pytest.mark.parametrize(("preset", "size"), [("proxy", (9, 14)), ("cifar", (8, 8)), ("mobile", (67, 40))])
@pytest.mark.parametrize("cell", PNAS_CELLS, ids=str)
def test_the_pnas_cost_matches_the_network_and_every_parameter_gets_a_gradient(cell, preset, size):
    options = {"preset": preset, "image_size": size, "width": 13, "num_classes": 7, "in_channels": 2}
    images = torch.randn(3, 2, *size)
    network = build_network(cell, **options)
    cost = network_cost(cell, **options)
    assert count_parameters(network) == cost.params
    assert measure_multiply_adds(network, images) == cost.multiply_adds

    network = build_network(cell, auxiliary=True, **options).to(memory_format=torch.channels_last)
    network.drop_path = 0.2
    logits, auxiliary_logits = network(images)
    (logits + auxiliary_logits).sum().backward()
    assert logits.shape == (3, 7)
    assert auxiliary_logits.shape == (3, 7)
    assert [name for name, parameter in network.named_parameters() if parameter.grad is None] == []


@pytest.mark.parametrize("size", [(32, 32), (7, 9)])
@pytest.mark.parametrize("cell", sample_cells(NB201Space(), 4), ids=str)
def test_the_nb201_cost_matches_the_network(cell, size):
    network = build_network(cell, image_size=size)
    cost = network_cost(cell, image_size=size)
    assert count_parameters(network) == cost.params
    assert measure_multiply_adds(network, torch.randn(2, 3, *size)) == cost.multiply_adds


@pytest.mark.parametrize(
    ("cell", "options", "message"),
    [
        (PNASNET5, {"preset": "huge"}, "unknown preset 'huge'"),
        (PNASNET5, {"depth": 4}, "multiple of 3"),
        (PNASNET5, {"width": 0}, "width must be at least 4"),
        (sample_cells(NB101Space(), 1)[0], {}, "no network"),
    ],
)
def test_an_invalid_network_is_rejected(cell, options, message):
    with pytest.raises(ValueError, match=message):
        build_network(cell, **options)
