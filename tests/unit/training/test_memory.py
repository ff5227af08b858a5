"""The activation sizes on which the memory estimate is based."""

import pytest
import torch

from search_spaces import PNASNET5, build_network
from search_spaces.networks.factory import compute_activation_sizes
from search_spaces.pnas.layout import OPERATIONS

NB201_CELL = "|nor_conv_3x3~0|+|avg_pool_3x3~0|nor_conv_1x1~1|+|skip_connect~0|nor_conv_3x3~1|avg_pool_3x3~2|"
SINGLE_OPERATION_CELLS = ["|".join([f"{operation}(0)+{operation}(1)"] * 5) for operation in OPERATIONS]
BATCH_SIZE = 7
"""No weight has this as its first dimension, so it distinguishes activations from weights."""


@pytest.mark.parametrize("cell", [PNASNET5, NB201_CELL, *SINGLE_OPERATION_CELLS], ids=str)
@pytest.mark.parametrize("preset", ["cifar", "proxy"])
def test_the_estimated_activations_match_those_that_autograd_saves(cell, preset):
    with torch.device("meta"):
        network = build_network(cell, preset=preset)
        images = torch.empty(BATCH_SIZE, 3, 32, 32)
    activations_by_storage = {}

    def record_activation(tensor):
        if tensor.ndim == 4 and len(tensor) == BATCH_SIZE:
            activations_by_storage[tensor.untyped_storage()._cdata] = tensor
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(record_activation, lambda tensor: tensor):
        network(images)
    batch_bytes = sum(tensor.untyped_storage().nbytes() for tensor in activations_by_storage.values())
    actual_bytes = batch_bytes / BATCH_SIZE
    sizes = compute_activation_sizes(cell, preset=preset)
    estimated_bytes = 4 * sizes.value_count + 8 * sizes.index_count
    assert 0.97 * actual_bytes < estimated_bytes < 1.3 * actual_bytes
