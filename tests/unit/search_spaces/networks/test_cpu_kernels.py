"""The fast CPU layers against torch's implementations."""

import copy

import pytest
import torch

from search_spaces.networks.cpu_kernels import AveragePool, DepthwiseConv
from search_spaces.networks.modules import build_sequential
from search_spaces.pnas.layout import OPERATIONS, make_operation_layers


def compute_gradients(module, images, output):
    """Return the gradients of a nonlinear function of `output` for `images` and each parameter of `module`."""
    return torch.autograd.grad(output.sin().sum(), [images, *module.parameters()])


@pytest.mark.parametrize("size", [(1, 2), (2, 2), (3, 4), (8, 8), (7, 11), (32, 32)])
@pytest.mark.parametrize("stride", [1, 2])
@pytest.mark.parametrize(("kernel", "dilation"), [(5, 1), (7, 1), (3, 2), ("pool", 1)])
def test_the_fast_path_matches_torch_in_output_and_gradients(kernel, dilation, stride, size):
    if kernel == "pool":
        layer = AveragePool(3, stride, 1, count_include_pad=False)
    else:
        layer = DepthwiseConv(21, 21, kernel, stride, dilation * (kernel // 2), dilation, 21, bias=False)
    reference_layer = copy.deepcopy(layer).eval()  # Evaluation mode uses torch's kernels.
    images = torch.randn(15, 21, *size).contiguous(memory_format=torch.channels_last).requires_grad_()
    output = layer(images)
    expected_output = reference_layer(images)
    torch.testing.assert_close(output, expected_output, rtol=1e-3, atol=2e-3)
    gradients = compute_gradients(layer, images, output)
    expected_gradients = compute_gradients(reference_layer, images, expected_output)
    torch.testing.assert_close(gradients, expected_gradients, rtol=1e-3, atol=2e-3)


@pytest.mark.parametrize("width", [4, 6, 13])
@pytest.mark.parametrize("operation", OPERATIONS)
def test_narrow_strided_layers_have_the_same_gradients_in_both_memory_formats(operation, width):
    """oneDNN corrupts memory in some of these cases if it receives a strided 1x1 convolution."""
    torch.manual_seed(0)
    module = build_sequential(make_operation_layers(operation, width, width, stride=2))
    images = torch.randn(16, width, 57, 57, requires_grad=True)
    expected_gradients = compute_gradients(module, images, module(images))
    module.to(memory_format=torch.channels_last)
    gradients = compute_gradients(
        module, images, module(images.contiguous(memory_format=torch.channels_last))
    )
    for gradient, expected_gradient in zip(gradients, expected_gradients, strict=True):
        assert (gradient - expected_gradient).norm() < 0.02 * expected_gradient.norm()
