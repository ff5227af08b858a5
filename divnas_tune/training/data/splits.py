"""Stratified splitting into training, validation and test images, with no image in two splits."""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from divnas_tune.training.data.cache import DiskImages, ImageArray, summarize_images

TEST_STRIDE = 5
"""One image in this many is held out for testing, unless the data set has a test split."""
VALIDATION_STRIDE = 10
"""One in this many of the remaining images is held out for validation, unless the data set has such a split."""


@dataclass(frozen=True)
class Split:
    """The images and labels of the training, validation or test part of a data set."""

    images: ImageArray
    """The images, as uint8 or float32, with shape (image_count, height, width, channels)."""
    labels: np.ndarray
    """Each image's index into the data set's `classes`."""

    def __len__(self) -> int:
        return len(self.labels)

    @cached_property
    def summary(self) -> np.ndarray:
        """A record array with each image's hash `digest`, minimum value `low` and maximum value `high`."""
        if isinstance(self.images, DiskImages):
            return self.images.summary
        return summarize_images(self.images)

    def take(self, indices: np.ndarray) -> Split:
        """Return the split of the images at `indices`."""
        images = self.images.take(indices) if isinstance(self.images, DiskImages) else self.images[indices]
        subset = Split(images, self.labels[indices])
        if "summary" in vars(self):  # Copy the cached property, to avoid hashing the images again.
            vars(subset)["summary"] = self.summary[indices]
        return subset

    def find_duplicates(self, other: Split) -> np.ndarray:
        """Return a mask of the images whose pixels equal those of an image in `other`."""
        return np.isin(self.summary["digest"], other.summary["digest"])


class Partition(NamedTuple):
    """The two parts into which a split was divided."""

    remaining: Split
    held_out: Split


def select_held_out(labels: np.ndarray, stride: int, min_covered_size: float = math.inf) -> np.ndarray:
    """Return a mask of the images to hold out, by systematic sampling that is stratified by `labels`.

    The images are shuffled with a fixed seed and sorted by class, and one in every `stride` is selected. A class
    with at least `min_covered_size` images gets at least one selection. A class's only image is never selected.
    """
    # The legacy generator's stream is frozen, so the split stays the same in every NumPy release.
    shuffled = np.random.RandomState(0).permutation(len(labels))
    order = shuffled[np.argsort(labels[shuffled], kind="stable")]
    is_held_out = np.zeros(len(labels), bool)
    is_held_out[order[stride // 2 :: stride]] = True
    class_sizes = np.bincount(labels)
    first_members = order[np.unique(labels[order], return_index=True)[1]]
    is_uncovered = (np.bincount(labels, is_held_out) == 0) & (class_sizes >= min_covered_size)
    is_held_out[first_members] |= is_uncovered[labels[first_members]]
    return is_held_out & (class_sizes[labels] > 1)


def partition_by_mask(split: Split, is_held_out: np.ndarray) -> Partition:
    """Divide `split` by the boolean mask `is_held_out`."""
    return Partition(split.take(np.flatnonzero(~is_held_out)), split.take(np.flatnonzero(is_held_out)))


def partition_stratified(split: Split, stride: int, min_covered_size: float) -> Partition:
    """Hold out one in every `stride` distinct images of each class in `split`.

    Duplicates follow their first occurrence, and every class keeps an image in the remaining part.
    `min_covered_size` is as in `select_held_out`.
    """
    _, first_indices, group_ids = np.unique(split.summary["digest"], return_index=True, return_inverse=True)
    originals = np.sort(first_indices)
    is_selected = np.zeros(len(split), bool)
    is_selected[originals] = select_held_out(split.labels[originals], stride, min_covered_size)
    is_held_out = is_selected[first_indices][group_ids]
    # Duplicates with another label can move every image of that class into the held-out part.
    is_in_emptied_class = ~np.isin(split.labels, split.labels[~is_held_out])
    return partition_by_mask(split, is_held_out & ~np.isin(group_ids, group_ids[is_in_emptied_class]))
