"""Estimates the memory that a training needs, without importing torch."""

from divnas_tune.training.data.dataset import DatasetShape
from divnas_tune.training.recipes import Recipe
from search_spaces.networks.factory import compute_activation_sizes
from search_spaces.space import Cell

GIB = 2**30
CUDA_CONTEXT_BYTES = 0.75 * GIB
"""The GPU memory of each process's CUDA context, which torch's per-process limit does not count."""
PROCESS_OVERHEAD_BYTES = 0.75 * GIB
"""The memory of Python, torch and Ray in a worker process."""
GPU_WORKSPACE_BYTES = 0.25 * GIB
"""The cuDNN and cuBLAS workspaces, and the auxiliary head."""
BYTES_PER_PARAMETER = 16
"""Four float32 values: the weight, its gradient, its momentum and one temporary copy."""
BYTES_PER_INDEX = 8
"""The size of an int64 index that max pooling saves for the backward pass."""
TEMPORARY_MAP_COUNT = 6
"""The copies of the largest feature map that the backward pass, or a validation batch, holds at the same time."""
BACKBONE_VALUES_PER_ACTIVATION = 3
"""A backbone may save the output of a convolution, of its normalization and of its activation function."""
FRAGMENTATION_FACTOR = 1.2
"""The allowance for blocks that an allocator keeps but cannot reuse."""


def estimate_training_memory(
    cell: Cell | str, dataset_shape: DatasetShape, recipe: Recipe, *, on_gpu: bool
) -> float:
    """Return the bytes needed to train `cell` with `recipe` on a dataset of `dataset_shape`.

    With `on_gpu` the estimate is of GPU memory, and otherwise of the whole process's memory. It excludes the
    dataset's images, because they can be streamed.
    """
    if on_gpu:
        bytes_per_value = 2  # Activations are in half precision.
        # A captured CUDA graph keeps its memory, so validation cannot reuse that of the backward pass.
        temporary_map_count = 2 * TEMPORARY_MAP_COUNT
        overhead_bytes = GPU_WORKSPACE_BYTES
    else:
        bytes_per_value = 4
        temporary_map_count = TEMPORARY_MAP_COUNT
        overhead_bytes = PROCESS_OVERHEAD_BYTES

    network_options = recipe.get_network_options(dataset_shape)
    activations = compute_activation_sizes(cell, **network_options)
    value_count = activations.value_count + temporary_map_count * activations.max_map_size
    if recipe.backbone_learning_rate and (feature_shape := recipe.get_feature_shape(dataset_shape)):
        value_count += BACKBONE_VALUES_PER_ACTIVATION * feature_shape.activation_count
    bytes_per_image = bytes_per_value * value_count + BYTES_PER_INDEX * activations.index_count
    batch_bytes = min(recipe.batch_size, dataset_shape.training_image_count) * bytes_per_image
    parameter_bytes = BYTES_PER_PARAMETER * recipe.compute_model_cost(cell, dataset_shape).params
    return FRAGMENTATION_FACTOR * (batch_bytes + parameter_bytes) + overhead_bytes


def compute_usable_memory(gpu_memory: float, gpu_fraction: float) -> float:
    """Return the bytes that torch may allocate in a process with `gpu_fraction` of a GPU of `gpu_memory` bytes."""
    return max(0.0, min(gpu_fraction, 1) * gpu_memory - CUDA_CONTEXT_BYTES)


def count_trials_per_gpu(required_memory: float, gpu_memory: float) -> int:
    """Return how many trials of `required_memory` bytes each fit on a GPU of `gpu_memory` bytes."""
    return int(gpu_memory / (required_memory + CUDA_CONTEXT_BYTES))
