"""Layer descriptions, from which both a network's cost and its torch modules are derived."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

Size = tuple[int, int]
"""A height and a width."""

STAGE_COUNT = 3
"""The number of stages in a network that reads images. Each stage doubles the width and halves the resolution."""


@dataclass(frozen=True)
class Cost:
    """A network's trainable parameters, and the multiply-adds of its convolutions and linear layers per image."""

    params: int = 0
    multiply_adds: int = 0

    def __add__(self, other: Cost) -> Cost:
        return Cost(self.params + other.params, self.multiply_adds + other.multiply_adds)


@dataclass(frozen=True)
class ActivationSizes:
    """The element counts that determine a network's activation memory in training, per image."""

    value_count: int = 0
    """The activations that are saved for the backward pass."""
    index_count: int = 0
    """The max-pooling indices that are saved for the backward pass."""
    max_map_size: int = 0
    """The elements of the largest feature map."""

    def __add__(self, other: ActivationSizes) -> ActivationSizes:
        return ActivationSizes(
            self.value_count + other.value_count,
            self.index_count + other.index_count,
            max(self.max_map_size, other.max_map_size),
        )


class NetworkSpec(NamedTuple):
    """The macro-architecture: everything that determines a network besides its cell."""

    depth: int
    """The number of cells, not counting those of an ImageNet stem."""
    width: int
    """The channel count of the first stage."""
    num_classes: int = 10
    image_size: Size = (32, 32)
    in_channels: int = 3
    imagenet_stem_width: int = 0
    """The channel count of the strided stem for large images. 0 selects the CIFAR stem."""
    dropout: float = 0.0
    stride: int | None = None
    """A number selects the compact macro-architecture, whose stem downsamples the image by this factor."""
    stage_count: int = STAGE_COUNT
    """A compact network of one stage, or a linear classifier of none, reads a feature map instead of an image."""


@dataclass(frozen=True)
class ReLU:
    """A rectified linear activation."""


@dataclass(frozen=True)
class BatchNorm:
    """A batch normalization with a scale and a bias for each of its `channels`."""

    channels: int


@dataclass(frozen=True)
class Conv:
    """A 2D convolution without bias."""

    in_channels: int
    out_channels: int
    kernel: Size = (1, 1)
    stride: Size = (1, 1)
    padding: Size = (0, 0)
    dilation: int = 1
    groups: int = 1


@dataclass(frozen=True)
class Pooling:
    """A max pooling or an average pooling with a square window."""

    kind: Literal["max", "avg"]
    kernel: int = 3
    stride: int = 1
    padding: int = 1
    ceil_mode: bool = False
    """Whether an odd last row or column gets a separate window."""


@dataclass(frozen=True)
class FactorizedReduction:
    """The concatenation of two 1x1 convolutions with stride 2, offset from each other by one pixel."""

    in_channels: int
    out_channels: int


@dataclass(frozen=True)
class Classifier:
    """Global average pooling, dropout and a linear layer with `out_channels` classes."""

    in_channels: int
    out_channels: int
    dropout: float = 0.0


Layer = ReLU | BatchNorm | Conv | Pooling | FactorizedReduction | Classifier
Layers = tuple[Layer, ...]
Measure = Callable[[Layers, int, Size], Any]
"""`measure_cost` or `measure_activations`: an additive quantity of layers, their input channels and input size."""


def make_conv(
    in_channels: int, out_channels: int, kernel: int = 1, stride: int = 1, dilation: int = 1, groups: int = 1
) -> Conv:
    """Return a convolution with a square `kernel`, padded so that it keeps the resolution at `stride` 1."""
    padding = dilation * (kernel // 2)
    return Conv(
        in_channels, out_channels, (kernel, kernel), (stride, stride), (padding, padding), dilation, groups
    )


def make_relu_conv_norm(in_channels: int, out_channels: int, kernel: int = 1, stride: int = 1) -> Layers:
    """Return a ReLU, a convolution from `in_channels` to `out_channels`, and a batch normalization."""
    return ReLU(), make_conv(in_channels, out_channels, kernel, stride), BatchNorm(out_channels)


def downsample_size(size: Size, stride: int = 2) -> Size:
    """Return `size` divided by `stride`, rounded up."""
    height, width = size
    return (height + stride - 1) // stride, (width + stride - 1) // stride


def compute_cost(layers: Iterable[Layer], size: Size) -> Cost:
    """Return the cost of applying `layers` in sequence to a feature map of `size`."""
    params = 0
    multiply_adds = 0
    for layer, pixel_count in _iterate_output_pixels(layers, size):
        weight_count = 0
        match layer:
            case BatchNorm(channels):
                params += 2 * channels
            case Conv(in_channels, out_channels, kernel, groups=groups):
                weight_count = in_channels // groups * out_channels * kernel[0] * kernel[1]
            case FactorizedReduction(in_channels, out_channels):
                weight_count = in_channels * out_channels
            case Classifier(in_channels, out_channels):
                weight_count = in_channels * out_channels
                params += out_channels
        params += weight_count
        multiply_adds += weight_count * pixel_count
    return Cost(params, multiply_adds)


def list_activation_sizes(layers: Iterable[Layer], channels: int, size: Size) -> list[ActivationSizes]:
    """Return the activation sizes of each of `layers`, applied in sequence to a map of `channels` and `size`.

    A batch normalization's output is not saved: an in-place ReLU overwrites it, or it is summed and freed.
    """
    layer_sizes = []
    for layer, pixel_count in _iterate_output_pixels(layers, size):
        channels = getattr(layer, "out_channels", channels)
        map_size = channels * pixel_count
        value_count = 0 if isinstance(layer, BatchNorm) else map_size
        index_count = map_size if isinstance(layer, Pooling) and layer.kind == "max" else 0
        layer_sizes.append(ActivationSizes(value_count, index_count, map_size))
    return layer_sizes


def measure_cost(layers: Layers, channels: int, size: Size) -> Cost:
    """Return `compute_cost(layers, size)`. The unused `channels` gives it the signature of a `Measure`."""
    return compute_cost(layers, size)


def measure_activations(layers: Layers, channels: int, size: Size) -> ActivationSizes:
    """Return the total activation sizes of `layers`, applied in sequence to a map of `channels` and `size`."""
    return sum(list_activation_sizes(layers, channels, size), ActivationSizes())


def _iterate_output_pixels(layers: Iterable[Layer], size: Size) -> Iterator[tuple[Layer, int]]:
    """Yield each of `layers` with the pixel count of its output, starting from an input of `size`."""
    for layer in layers:
        match layer:
            case Conv():
                size = _compute_output_size(size, layer.kernel, layer.stride, layer.padding, layer.dilation)
            case Pooling(ceil_mode=True):
                size = downsample_size(size, layer.stride)
            case Pooling(_, kernel, stride, padding):
                size = _compute_output_size(size, (kernel, kernel), (stride, stride), (padding, padding), 1)
            case FactorizedReduction():
                size = downsample_size(size)
            case Classifier():
                size = (1, 1)
        yield layer, size[0] * size[1]


def _compute_output_size(size: Size, kernel: Size, stride: Size, padding: Size, dilation: int) -> Size:
    height, width = (
        (size[axis] + 2 * padding[axis] - dilation * (kernel[axis] - 1) - 1) // stride[axis] + 1
        for axis in (0, 1)
    )
    return height, width
