"""Faster CPU implementations of the layers that dominate training. They compute the same functions as torch's.

oneDNN has an optimized kernel for a depthwise convolution's weight gradient only up to 3 columns and without
dilation. Any other case is about ten times slower, so it is expressed here in terms of optimized kernels.

Feature maps have shape (batch, channels, height, width), and depthwise weights (channels, 1, kernel, kernel).
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

MAX_CHUNK_ELEMENTS = 1 << 18
"""A weight gradient is computed on chunks of the batch with this many elements, which fit in the CPU's cache."""
MIN_FAST_PATH_PIXELS = 36
"""A feature map with fewer pixels uses torch's kernels."""
MAX_OPTIMIZED_COLUMNS = 3
_HAS_CUDA_POOLING_BUG = torch.__version__ < "2.14"
_INPUT_GRADIENT = 0
_WEIGHT_GRADIENT = 1


def _supports_fast_path(x: Tensor) -> bool:
    """Return whether `x` is a channels-last CPU tensor in eager mode."""
    if torch.compiler.is_compiling():
        return False
    return x.device.type == "cpu" and x.is_contiguous(memory_format=torch.channels_last)


def _compute_depthwise_gradient(
    output_gradient: Tensor, x: Tensor, weight: Tensor, stride: int, padding: list[int], gradient_index: int
) -> Tensor:
    """Return the `_INPUT_GRADIENT` or `_WEIGHT_GRADIENT` of a depthwise convolution, using torch's kernel."""
    output_mask = [gradient_index == _INPUT_GRADIENT, gradient_index == _WEIGHT_GRADIENT, False]
    gradients = torch.ops.aten.convolution_backward(
        output_gradient,
        x,
        weight,
        None,
        [stride, stride],
        padding,
        [1, 1],
        False,
        [0, 0],
        len(weight),
        output_mask,
    )
    return gradients[gradient_index]


def _compute_weight_gradient_by_columns(x: Tensor, output_gradient: Tensor, kernel: int) -> Tensor:
    """Return the weight gradient at stride 1, computed in slices of at most `MAX_OPTIMIZED_COLUMNS` columns."""
    padded = functional.pad(x, (kernel // 2, kernel // 2))
    gradient_slices = []
    for start in range(0, kernel, MAX_OPTIMIZED_COLUMNS):
        column_count = min(MAX_OPTIMIZED_COLUMNS, kernel - start)
        window = padded[..., start : start + x.shape[3] + column_count - 1]
        window = window.contiguous(memory_format=torch.channels_last)
        dummy_weight = x.new_empty(x.shape[1], 1, kernel, column_count)
        gradient_slices.append(
            _compute_depthwise_gradient(
                output_gradient, window, dummy_weight, 1, [kernel // 2, 0], _WEIGHT_GRADIENT
            )
        )
    return torch.cat(gradient_slices, dim=3)


def _compute_weight_gradient_by_correlation(
    x: Tensor, output_gradient: Tensor, kernel: int, stride: int
) -> Tensor:
    """Return the weight gradient as a forward convolution of each map of `x` with its `output_gradient`."""
    batch_size, channels, height, width = x.shape
    maps = x.permute(2, 3, 0, 1).reshape(1, height, width, -1).permute(0, 3, 1, 2)
    filters = output_gradient.reshape(-1, 1, *output_gradient.shape[2:])
    correlations = functional.conv2d(maps, filters, padding=kernel // 2, dilation=stride, groups=len(filters))
    example_gradients = correlations[0, :, :kernel, :kernel].reshape(batch_size, channels, 1, kernel, kernel)
    return example_gradients.sum(dim=0)


class _LargeKernelDepthwise(torch.autograd.Function):
    """A depthwise convolution of more than `MAX_OPTIMIZED_COLUMNS` columns, with a faster backward pass."""

    @staticmethod
    def forward(context: Any, x: Tensor, weight: Tensor, stride: int) -> Tensor:
        """Convolve `x` with `weight` at `stride`."""
        context.save_for_backward(x, weight)
        context.stride = stride
        return functional.conv2d(x, weight, stride=stride, padding=weight.shape[2] // 2, groups=len(weight))

    @staticmethod
    def backward(context: Any, output_gradient: Tensor) -> tuple[Tensor, Tensor, None]:
        """Return the gradients of the input and the weight for `output_gradient`."""
        x, weight = context.saved_tensors
        stride = context.stride
        kernel = weight.shape[2]
        padding = kernel // 2
        output_gradient = output_gradient.contiguous(memory_format=torch.channels_last)
        chunk_size = max(1, MAX_CHUNK_ELEMENTS // x[0].numel())
        chunks = zip(x.split(chunk_size), output_gradient.split(chunk_size), strict=True)
        if stride == 1:
            input_gradient = functional.conv2d(
                output_gradient, weight.flip(2, 3), padding=padding, groups=len(weight)
            )
            weight_gradients = [_compute_weight_gradient_by_columns(*chunk, kernel) for chunk in chunks]
        else:
            input_gradient = _compute_depthwise_gradient(
                output_gradient, x, weight, stride, [padding, padding], _INPUT_GRADIENT
            )
            weight_gradients = [
                _compute_weight_gradient_by_correlation(*chunk, kernel, stride) for chunk in chunks
            ]
        return input_gradient, torch.stack(weight_gradients).sum(dim=0), None


class _Subsample(torch.autograd.Function):
    """A slice with step 2 whose gradient is channels-last.

    The gradient of torch's slicing has the default memory format, which every earlier layer would have to convert.
    """

    @staticmethod
    def forward(context: Any, x: Tensor, offset: int) -> Tensor:
        """Return every second row and column of `x`, starting at `offset`."""
        context.input_shape = x.shape
        context.offset = offset
        return x[..., offset::2, offset::2].clone(memory_format=torch.channels_last)

    @staticmethod
    def backward(context: Any, output_gradient: Tensor) -> tuple[Tensor, None]:
        """Return the input's gradient, which is `output_gradient` at the selected pixels and zero elsewhere."""
        input_gradient = torch.empty(
            context.input_shape, dtype=output_gradient.dtype, memory_format=torch.channels_last
        ).zero_()
        input_gradient[..., context.offset :: 2, context.offset :: 2] = output_gradient
        return input_gradient, None


def subsample_pixels(x: Tensor, offset: int = 0) -> Tensor:
    """Return every second row and column of `x`, starting at `offset`."""
    if x.requires_grad and _supports_fast_path(x):
        return _Subsample.apply(x, offset)
    return x[..., offset::2, offset::2]


def pad_to_even_size(x: Tensor) -> Tensor:
    """Append a row or column of zeros to each odd side of `x`. If both sides are even, return `x` itself."""
    height, width = x.shape[2:]
    return functional.pad(x, (0, width % 2, 0, height % 2)) if height % 2 or width % 2 else x


def _convolve_dilated(x: Tensor, weight: Tensor, stride: int) -> Tensor:
    """Apply a 3x3 depthwise filter with dilation 2, as an undilated one on the four grids of every second pixel."""
    batch_size, channels, height, width = x.shape
    if stride == 2:
        return functional.conv2d(subsample_pixels(x), weight, padding=1, groups=channels)
    padded = pad_to_even_size(x)
    rows = padded.shape[2] // 2
    columns = padded.shape[3] // 2
    # Neighboring columns are already adjacent in memory, so only the rows have to be moved.
    grids = padded.permute(0, 2, 3, 1).reshape(batch_size, rows, 2, columns, 2 * channels).transpose(1, 2)
    grids = grids.reshape(2 * batch_size, rows, columns, 2 * channels).permute(0, 3, 1, 2)
    filtered = functional.conv2d(grids, weight.repeat(2, 1, 1, 1), padding=1, groups=2 * channels)
    merged = filtered.permute(0, 2, 3, 1).reshape(batch_size, 2, rows, 2 * columns, channels).transpose(1, 2)
    output = merged.reshape(batch_size, 2 * rows, 2 * columns, channels).permute(0, 3, 1, 2)
    return output if padded is x else output[..., :height, :width]


class DepthwiseConv(nn.Conv2d):
    """A square, centered depthwise convolution without bias."""

    def forward(self, input: Tensor) -> Tensor:
        """Convolve `input`, with a faster kernel in training mode on a CPU."""
        if self.training and _supports_fast_path(input):
            kernel = self.kernel_size[0]
            dilation = self.dilation[0]
            if kernel == 3 and dilation == 2:
                return _convolve_dilated(input, self.weight, self.stride[0])
            if kernel > MAX_OPTIMIZED_COLUMNS and dilation == 1:
                if input[0, 0].numel() >= MIN_FAST_PATH_PIXELS:
                    return _LargeKernelDepthwise.apply(input, self.weight.to(input.dtype), self.stride[0])
                if max(input.shape[2:]) <= 2:  # Only the central 3x3 weights ever overlap the map.
                    margin = kernel // 2 - 1
                    center = self.weight[..., margin:-margin, margin:-margin]
                    return functional.conv2d(input, center, stride=self.stride, padding=1, groups=self.groups)
        return super().forward(input)


class PointwiseConv(nn.Conv2d):
    """A 1x1 convolution with stride 1 or 2, without bias.

    With a stride and few channels, oneDNN's channels-last gradient writes outside its buffer (torch 2.14), so the
    pixels are subsampled first.
    """

    def forward(self, input: Tensor) -> Tensor:
        """Convolve `input`, avoiding the strided kernel on a CPU."""
        if self.stride == (1, 1) or input.device.type != "cpu":
            return super().forward(input)
        return functional.conv2d(subsample_pixels(input), self.weight)


class AveragePool(nn.AvgPool2d):
    """An average pooling whose divisor excludes the padding.

    As a depthwise convolution it is about twice as fast on a CPU. That form is also used on CUDA before torch 2.14,
    where the pooling's gradient is wrong with padding in channels-last (pytorch issue 188344).
    """

    def forward(self, input: Tensor) -> Tensor:
        """Pool `input`, as a convolution where that is faster or avoids the CUDA bug."""
        is_convolution_faster = (
            self.training and _supports_fast_path(input) and input[0, 0].numel() >= MIN_FAST_PATH_PIXELS
        )
        has_wrong_gradient = (
            _HAS_CUDA_POOLING_BUG and input.is_cuda and input.requires_grad and self.padding != 0
        )
        if not (is_convolution_faster or has_wrong_gradient):
            return super().forward(input)
        channels = input.shape[1]
        kernel = self.kernel_size
        assert isinstance(kernel, int)
        window = input.new_ones(channels, 1, kernel, kernel)
        mask = input.new_ones(1, 1, *input.shape[2:])
        counts = functional.conv2d(mask, window[:1], stride=self.stride, padding=self.padding)
        sums = functional.conv2d(input, window, stride=self.stride, padding=self.padding, groups=channels)
        return sums.mul_(1 / counts.to(torch.promote_types(counts.dtype, torch.float32)))
