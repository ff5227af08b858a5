"""Torch modules for the descriptions in `layers`, and the components that all built-in networks share.

Submodule names and their order are the keys of model files. Feature maps have shape (batch, channels, height, width).
"""

from itertools import pairwise

import torch
from torch import Tensor, nn

from search_spaces.networks import layers
from search_spaces.networks.cpu_kernels import (
    AveragePool,
    DepthwiseConv,
    PointwiseConv,
    pad_to_even_size,
    subsample_pixels,
)
from search_spaces.networks.layers import Layer, Layers, Size

MAX_AUXILIARY_MAP_SIDE = 6

DropRate = Tensor | float | None
"""A drop-path probability. None disables drop-path."""


class FactorizedReduction(nn.Module):
    """Halves the resolution with one 1x1 convolution on the even pixels and another on the odd pixels."""

    def __init__(self, in_channels: int, out_channels: int) -> None:
        super().__init__()
        self.even = nn.Conv2d(in_channels, out_channels // 2, 1, bias=False)
        self.odd = nn.Conv2d(in_channels, out_channels - out_channels // 2, 1, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        """Return the concatenation of both convolutions on `x`."""
        x = pad_to_even_size(x)
        return torch.cat([self.even(subsample_pixels(x)), self.odd(subsample_pixels(x, 1))], dim=1)


class GlobalAveragePool(nn.Module):
    """Global average pooling whose gradient has the channels-last memory format."""

    def forward(self, x: Tensor) -> Tensor:
        """Return the spatial mean of `x`, with shape (batch, channels)."""
        return x.permute(0, 2, 3, 1).mean(dim=(1, 2))


def build_module(layer: Layer) -> nn.Module:
    """Return a new torch module for the description `layer`."""
    match layer:
        case layers.ReLU():
            return nn.ReLU()
        case layers.BatchNorm(channels):
            return nn.BatchNorm2d(channels)
        case layers.Conv():
            return _build_conv(layer)
        case layers.Pooling("max", kernel, stride, padding, ceil_mode):
            return nn.MaxPool2d(kernel, stride, padding, ceil_mode=ceil_mode)
        case layers.Pooling(_, kernel, stride, padding):
            return AveragePool(kernel, stride, padding, count_include_pad=False)
        case layers.FactorizedReduction(in_channels, out_channels):
            return FactorizedReduction(in_channels, out_channels)
        case layers.Classifier(in_channels, class_count, dropout):
            return nn.Sequential(
                GlobalAveragePool(), nn.Dropout(dropout), nn.Linear(in_channels, class_count)
            )


def _build_conv(conv: layers.Conv) -> nn.Conv2d:
    conv_class = nn.Conv2d
    if conv.kernel == (1, 1):
        conv_class = PointwiseConv
    elif conv.groups > 1:
        conv_class = DepthwiseConv
    return conv_class(
        conv.in_channels,
        conv.out_channels,
        conv.kernel,
        conv.stride,
        conv.padding,
        conv.dilation,
        conv.groups,
        bias=False,
    )


def build_sequential(descriptions: Layers) -> nn.Sequential:
    """Return the modules of `descriptions` in sequence."""
    modules = [build_module(layer) for layer in descriptions]
    for previous_module, module in pairwise(modules):
        if isinstance(module, nn.ReLU):  # The gradient of a batch normalization does not need its output.
            module.inplace = isinstance(previous_module, nn.BatchNorm2d)
    return nn.Sequential(*modules)


class CachedActivation:
    """A feature map `tensor` whose ReLU or pooling is computed once for all operations that start with it."""

    def __init__(self, tensor: Tensor) -> None:
        self.tensor = tensor
        self.cache: dict[str, Tensor] = {}


class Operation(nn.Module):
    """The layers `descriptions`. A leading ReLU or pooling is split off as `start`, and its output is cached."""

    def __init__(self, descriptions: Layers) -> None:
        super().__init__()
        shared_layers: Layers = ()
        if descriptions and isinstance(descriptions[0], layers.ReLU | layers.Pooling):
            shared_layers = descriptions[:1]
        self.cache_key = repr(shared_layers)
        self.start = build_sequential(shared_layers)
        self.layers = build_sequential(descriptions[len(shared_layers) :])

    def forward(self, activation: CachedActivation) -> Tensor:
        """Apply the layers to `activation`."""
        if self.cache_key not in activation.cache:
            activation.cache[self.cache_key] = self.start(activation.tensor)
        return self.layers(activation.cache[self.cache_key])


def build_auxiliary_head(channels: int, size: Size, num_classes: int) -> nn.Sequential:
    """Return NASNet's auxiliary classifier for `num_classes`, on a feature map of `channels` and `size`.

    A map that is too small or too large for its 5x5 pooling with stride 3 gets an adaptive pooling instead.
    """
    height, width = (min(max((side - 5) // 3 + 1, 1), MAX_AUXILIARY_MAP_SIDE) for side in size)
    is_size_supported = all(5 <= side < 5 + 3 * MAX_AUXILIARY_MAP_SIDE for side in size)
    return nn.Sequential(
        nn.ReLU(),
        nn.AvgPool2d(5, 3) if is_size_supported else nn.AdaptiveAvgPool2d((height, width)),
        *build_sequential((layers.make_conv(channels, 128), layers.BatchNorm(128), layers.ReLU())),
        *build_sequential((layers.Conv(128, 768, (height, width)), layers.BatchNorm(768), layers.ReLU())),
        build_module(layers.Classifier(768, num_classes)),
    )


def apply_drop_path(x: Tensor, rate: DropRate) -> Tensor:
    """Zero each example of `x` with probability `rate`, and rescale the others to keep the expected value."""
    if rate is None:
        return x
    keep_mask = torch.rand(x.shape[0], 1, 1, 1, device=x.device) >= rate
    return x * (keep_mask / (1 - rate)).to(x.dtype)


class CellNetwork(nn.Module):
    """The base class of the built-in networks.

    `forward` returns logits of shape (batch, classes). In training mode with an auxiliary head, it returns the pair
    (logits, auxiliary logits).
    """

    drop_path: DropRate = None
    """The drop-path rate of the last cell in training mode. It decreases linearly toward the first cell."""
    auxiliary: nn.Module | None
    head: nn.Module

    def compute_drop_rate(self, cell_index: int, cell_count: int) -> DropRate:
        """Return the drop-path rate of the cell at `cell_index` among `cell_count` cells."""
        if not self.training or self.drop_path is None:
            return None
        return self.drop_path * ((cell_index + 1) / cell_count)

    def compute_logits(self, features: Tensor, auxiliary_features: Tensor) -> Tensor | tuple[Tensor, Tensor]:
        """Apply the head to `features` and, in training mode, any auxiliary head to `auxiliary_features`."""
        if self.training and self.auxiliary is not None:
            return self.head(features), self.auxiliary(auxiliary_features)
        return self.head(features)
