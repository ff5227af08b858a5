"""Reduces the count and the resolution of real images, so that a CPU trains on them in seconds."""

from dataclasses import replace

import numpy as np
import torch
from torch.nn.functional import interpolate

from divnas_tune.training import Dataset, Split


def subsample_split(split: Split, image_count: int) -> Split:
    """Return a fixed random subset of at most `image_count` images of `split`."""
    return split.take(np.random.default_rng(0).permutation(len(split))[:image_count])


def resize_dataset(dataset: Dataset, image_size: int | None, training_image_count: int | None) -> Dataset:
    """Return `dataset` with square images of `image_size` and at most `training_image_count` training images.

    None leaves the size or the count unchanged.
    """

    def resize_split(split: Split) -> Split:
        if image_size is None or dataset.image_size == (image_size, image_size):
            return split
        images = torch.tensor(split.images[:]).permute(0, 3, 1, 2).float()
        mode = "area" if image_size < min(dataset.image_size) else "bilinear"
        resized_images = interpolate(images, (image_size, image_size), mode=mode).permute(0, 2, 3, 1)
        return Split(resized_images.contiguous().numpy().astype(split.images.dtype), split.labels)

    train_split = dataset.train
    if training_image_count is not None:
        train_split = subsample_split(train_split, training_image_count)
    return replace(
        dataset,
        train=resize_split(train_split),
        validation=resize_split(dataset.validation),
        test=resize_split(dataset.test),
    )
