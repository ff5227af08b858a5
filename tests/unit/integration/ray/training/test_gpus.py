"""Choosing GPU shares and batch sizes from the memory estimate, which needs no GPU."""

from dataclasses import replace

import numpy as np
import pytest

from divnas_tune.integration.ray.training.gpus import GPUInfo
from divnas_tune.pipeline.defaults import build_settings
from divnas_tune.pipeline.requests import SearchRequest
from divnas_tune.pipeline.resources import compute_gpu_fraction, fit_batch_size_to_gpu
from divnas_tune.training import Split
from divnas_tune.training.memory import GIB, compute_usable_memory, estimate_training_memory
from search_spaces import PNASSpace
from tests.helpers import sample_cells

LARGEST_CELL = "|".join(["sep7(0)+sep7(1)"] * 5)


def create_cifar_like_dataset(digits, image_size=32):
    images = np.zeros((200, image_size, image_size, 3), np.uint8)
    return replace(digits, name="cifar10", train=Split(images, digits.train.labels[:200]))


def build_gpu_settings(dataset, **options):
    return build_settings(SearchRequest(**options), dataset, has_gpu=True)


def estimate_cell_memory(cell, dataset, settings):
    return estimate_training_memory(cell, dataset.shape, settings.full_recipe, on_gpu=True)


def test_the_default_cifar10_search_fits_common_gpus(digits, subtests):
    dataset = create_cifar_like_dataset(digits)
    settings = build_gpu_settings(dataset)
    peak_memory = settings.estimate_peak_memory(dataset, gpu=True)
    cells = [LARGEST_CELL, *sample_cells(PNASSpace(), 300)]
    max_cell_memory = max(estimate_cell_memory(cell, dataset, settings) for cell in cells)
    for gigabytes, expected_share in [(8, 1), (16, 1 / 2), (24, 1 / 3), (80, 1 / 4)]:
        with subtests.test(gigabytes=gigabytes):
            gpu = GPUInfo(gigabytes * 10**9, "test GPU")
            assert fit_batch_size_to_gpu(settings, dataset, gpu) == settings
            assert compute_gpu_fraction(None, gpu, peak_memory) == expected_share
            assert max_cell_memory < compute_usable_memory(gpu.memory, expected_share)


def test_size_limits_lower_the_peak_memory(digits):
    dataset = create_cifar_like_dataset(digits, 80)
    memory_with_max_params, memory_with_max_blocks, default_memory = (
        build_gpu_settings(dataset, **options).estimate_peak_memory(dataset, gpu=True)
        for options in ({"max_params": 3e5}, {"max_blocks": 4}, {})
    )
    assert memory_with_max_params < memory_with_max_blocks < default_memory
    assert default_memory >= 0.98 * estimate_cell_memory(LARGEST_CELL, dataset, build_gpu_settings(dataset))


def test_large_images_lower_the_batch_size(digits):
    dataset = create_cifar_like_dataset(digits, 80)
    gpu = GPUInfo(8 * GIB, "test GPU")
    settings = build_gpu_settings(dataset)
    with pytest.raises(ValueError, match="GiB; lower the batch size"):
        compute_gpu_fraction(None, gpu, settings.estimate_peak_memory(dataset, gpu=True))
    reduced_settings = fit_batch_size_to_gpu(settings, dataset, gpu)
    assert reduced_settings.full_recipe.batch_size == 12
    assert compute_gpu_fraction(None, gpu, reduced_settings.estimate_peak_memory(dataset, gpu=True)) == 1
