"""Equality of model cells, which holds only if their choices build identical networks."""

import copy
import random
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn
from torchvision.ops import StochasticDepth

from search_spaces import ModelSpace

EXAMPLE = torch.zeros(1, 6)


def build_mlp(*widths):
    model = nn.Sequential()
    in_features = 6
    for width in widths:
        model.extend([nn.Linear(in_features, width), nn.ReLU()])
        in_features = width
    return model.append(nn.Linear(in_features, 2))


def build_with_initializer(initialize):
    model = build_mlp(4)
    initialize(model[0].weight.data)
    return model


def build_with_extra_layer(has_extra_layer):
    return build_mlp(4, 4) if has_extra_layer else build_mlp(4)


class ScaleLayer(nn.Module):
    """Multiplies its input by a parameter that starts at `scale`."""

    def __init__(self, scale):
        super().__init__()
        self.scale = nn.Parameter(scale * torch.ones(6))

    def forward(self, x):
        return self.scale * x


def build_with_frozen_parameters(frozen_count):
    model = build_mlp(4, 4)
    for parameter in list(model.parameters())[:frozen_count]:
        parameter.requires_grad = False
    return model


def build_noise_layer(attribute_factor, config_factor, closure_factor):
    class NoiseLayer(nn.Module):
        def forward(self, x):
            if not self.training:
                return x
            return x + self._factor * self.config.factor * closure_factor * torch.randn_like(x)

    module = NoiseLayer()
    module._factor = attribute_factor
    module.config = SimpleNamespace(factor=config_factor)
    return module


class NoisyLinear(nn.Linear):
    """A linear layer whose training noise is a class attribute."""

    noise = 0.0

    def forward(self, x):
        return super().forward(x + self.noise * torch.randn_like(x) if self.training else x)


def build_with_class_attribute(noise):
    NoisyLinear.noise = noise
    return NoisyLinear(6, 4)


def build_with_gradient_hook(factor):
    model = build_mlp(4)
    model[0].weight.register_hook(lambda gradient: factor * gradient)
    return model


def build_with_parameter_attribute(factor):
    model = build_mlp(4)
    model[0].weight.learning_rate_factor = factor
    return model


def build_with_tied_layers(layer_indices):
    layers = [nn.Linear(6, 6), nn.Linear(6, 6)]
    return nn.Sequential(*(layers[index] for index in layer_indices))


@pytest.mark.parametrize(
    ("build", "options", "expected_network_count"),
    [
        (lambda unused_width: build_mlp(), [4, 8], 1),
        (lambda factors: build_mlp(factors[0] * factors[1]), [(2, 4), (4, 2), (4, 4)], 2),
        (lambda width: build_mlp(4, width)[:2], [4, 8], 1),
        (lambda count: nn.Sequential(*[nn.Identity()] * count, build_mlp(4)), [0, 2], 1),
        (nn.Dropout, [0.1, 0.5], 2),
        (nn.Softmax, [-1, -2], 2),
        (lambda rate: StochasticDepth(rate, "row"), [0.1, 0.5], 2),
        (
            build_with_initializer,
            [nn.init.xavier_uniform_, nn.init.normal_, lambda weight: weight.mul_(2)],
            3,
        ),
        (lambda std: build_with_initializer(partial(nn.init.trunc_normal_, std=std)), [0.02, 0.2], 2),
        (lambda gain: build_with_initializer(partial(nn.init.orthogonal_, gain=gain)), [1.0, 2.0], 2),
        (lambda rate: build_with_extra_layer(random.random() < rate), [0.1, 0.2], 2),
        (lambda rate: build_with_extra_layer(torch.rand(()) < rate), [0.1, 0.2], 2),
        (build_with_class_attribute, [0.1, 0.2], 2),
        (build_with_gradient_hook, [0.5, 2.0], 2),
        (build_with_parameter_attribute, [0.5, 2.0], 2),
        (lambda option: nn.utils.spectral_norm(nn.Linear(6, 6)), [1, 2], 1),
        (lambda option: nn.TransformerEncoderLayer(6, 2, 8), [1, 2], 1),
        (ScaleLayer, [0.1, 1.0], 2),
        (lambda scale: ScaleLayer(torch.from_numpy(np.full(6, scale, np.float32))), [0.1, 1.0], 2),
        (build_with_frozen_parameters, [0, 2], 2),
        (lambda factors: build_noise_layer(*factors), [(1, 1, 1), (2, 1, 1), (1, 2, 1), (1, 1, 2)], 4),
        (build_with_tied_layers, [(0, 1, 0, 1), (0, 0, 1, 1)], 2),
    ],
)
def test_cells_are_equal_if_and_only_if_their_networks_are_identical(build, options, expected_network_count):
    space = ModelSpace(lambda option: build(option), {"option": options}, example=EXAMPLE)
    assert len(space.members()) == len(options)
    assert len(set(space.members())) == expected_network_count


def test_a_model_with_a_copied_layer_is_traced_and_distinguished_by_its_closure():
    class ClosureDropout(nn.Module):
        def __init__(self, rate):
            super().__init__()
            self.norm = copy.deepcopy(nn.BatchNorm1d(8))
            self.dropout = lambda x: nn.functional.dropout(x, rate)

        def forward(self, x):
            return self.norm(self.dropout(x) if self.training else x)

    space = ModelSpace(ClosureDropout, {"rate": [0.1, 0.5]}, example=torch.zeros(1, 8))
    low_rate_cell = space.parse('{"rate": 0.1}')
    high_rate_cell = space.parse('{"rate": 0.5}')
    assert low_rate_cell != high_rate_cell
    assert space.multiply_adds(low_rate_cell) is not None
