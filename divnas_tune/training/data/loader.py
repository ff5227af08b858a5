"""Loads batches of a split: by indexing on the device if the split fits there, and with prefetching otherwise."""

import math
import warnings
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from divnas_tune.training.data.cache import ImageArray
from divnas_tune.training.data.splits import Split


class Batch(NamedTuple):
    """The `images` of shape (count, height, width, channels) and the `labels` of shape (count,) for one update."""

    images: Tensor
    labels: Tensor


def to_device(array: np.ndarray, device: torch.device) -> Tensor:
    """Return `array` as a tensor on `device`.

    On the CPU the tensor shares the array's memory, so all trials on a node read one copy.
    """
    with warnings.catch_warnings():
        # Arrays in Ray's object store are read-only, and nothing here writes to them.
        warnings.filterwarnings("ignore", "The given NumPy array is not writable")
        return torch.from_numpy(array).to(device)


class BatchLoader:
    """Supplies batches of `split` on `device`.

    Images that are in memory and take at most `max_device_bytes` are moved to the device once. Otherwise a background
    thread reads each batch while the previous one is in use.
    """

    def __init__(self, split: Split, device: torch.device, max_device_bytes: float = math.inf) -> None:
        self._device = device
        self.labels = to_device(split.labels, device)
        self.images: Tensor | ImageArray = split.images
        if isinstance(split.images, np.ndarray) and split.images.nbytes <= max_device_bytes:
            self.images = to_device(split.images, device)

    def load_batches(self, indices: Tensor) -> Iterator[Batch]:
        """Yield one batch for each row of `indices`, a CPU tensor of shape (batch_count, batch_size)."""
        images = self.images
        device_indices = indices.to(self._device)
        if isinstance(images, Tensor):
            for batch_indices in device_indices:
                yield Batch(images[batch_indices], self.labels[batch_indices])
            return

        def read_images(batch_number: int) -> Tensor:
            batch_images = torch.from_numpy(images[indices[batch_number].numpy()])
            return batch_images.pin_memory() if self._device.type == "cuda" else batch_images

        with ThreadPoolExecutor(1) as executor:
            prefetch = executor.submit(read_images, 0)
            for batch_number, batch_indices in enumerate(device_indices):
                batch_images = prefetch.result()
                if batch_number + 1 < len(device_indices):
                    prefetch = executor.submit(read_images, batch_number + 1)
                yield Batch(batch_images.to(self._device, non_blocking=True), self.labels[batch_indices])


def sample_balanced_indices(labels: np.ndarray, count: int, generator: torch.Generator) -> Tensor:
    """Return `count` indices into `labels`, shuffled by `generator`, in which every class is equally frequent.

    This is systematic sampling with each image weighted by the inverse of its class's size: `count` equally spaced
    points, with one random offset, are looked up in the cumulative weights. A class's draws are therefore spread
    evenly over its images.
    """
    permutation = torch.randperm(len(labels), generator=generator)
    weights = torch.from_numpy(1 / np.bincount(labels)[labels])[permutation]
    weight_order = weights.argsort(stable=True)
    sorted_indices = permutation[weight_order]
    cumulative_weights = weights[weight_order].cumsum(0)
    offset = torch.rand((), generator=generator, dtype=torch.double)
    sample_points = (torch.arange(count) + offset) / count * cumulative_weights[-1]
    positions = torch.searchsorted(cumulative_weights, sample_points).clamp(max=len(labels) - 1)
    return sorted_indices[positions][torch.randperm(count, generator=generator)]
