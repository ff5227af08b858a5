"""The arrays that a training reads: its images at a reduced resolution, or a frozen backbone's feature maps.

They are stored in the data set's cache, so trials that share a cache directory compute them only once.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace

import numpy as np
import torch
import xxhash
from torch import Tensor

from divnas_tune.training.backbones.extractor import FeatureExtractor
from divnas_tune.training.data.cache import DiskImages, ImageArray
from divnas_tune.training.data.dataset import Dataset
from divnas_tune.training.data.loader import to_device
from divnas_tune.training.data.resolution import compute_input_size, scale_image_size
from divnas_tune.training.data.splits import Split
from divnas_tune.training.devices import has_bfloat16
from divnas_tune.training.recipes import Recipe
from divnas_tune.training.resizing import resize_images
from divnas_tune.training.threads import limit_threads_to_free_cores
from search_spaces.networks.layers import Size

PIXELS_PER_BATCH = 16 * 128 * 128
FEATURE_DTYPE = np.dtype(np.float16)


def prepare_inputs(data: Dataset, recipe: Recipe, device: torch.device) -> tuple[Split, Split]:
    """Return the training and the validation split of `data` as `recipe` reads them, computed on `device`."""
    splits = (data.train, data.validation)
    if recipe.reads_features:
        assert recipe.resolution and recipe.cut is not None
        arrays = [_load_features(data, split, recipe.resolution, recipe.cut, device) for split in splits]
        if recipe.preset == "linear":  # It reads only each channel's mean.
            arrays = [_average_pixels(array, device) for array in arrays]
    elif (size := compute_input_size(data.image_size, recipe.resolution)) != data.image_size:
        arrays = [_load_reduced_images(data, split, size, device) for split in splits]
    else:
        return splits
    return Split(arrays[0], data.train.labels), Split(arrays[1], data.validation.labels)


def _load_reduced_images(data: Dataset, split: Split, size: Size, device: torch.device) -> ImageArray:
    """Return the images of `split` at `size`, with their own dtype."""
    dtype = split.images.dtype

    def reduce_batch(images: Tensor) -> np.ndarray:
        reduced = resize_images(images.permute(0, 3, 1, 2), size).permute(0, 2, 3, 1)
        if dtype == np.uint8:
            reduced = reduced.round().clamp(0, 255)
        return reduced.cpu().numpy().astype(dtype)

    return data.cache.store_images(
        lambda: _map_batches(reduce_batch, split.images, data.image_size, device),
        (len(split), *size, data.channels),
        dtype,
        lambda: f"reduced {_hash_images(split)}",
    )


def _load_features(
    data: Dataset, split: Split, resolution: int, cut: int, device: torch.device
) -> ImageArray:
    """Return the feature maps of `split` at `resolution` and `cut`, of shape (count, height, width, channels).

    One pass yields the maps of all cuts, so an image's record in the cache holds their bytes one after another.
    """
    backbone = data.backbone
    assert backbone
    shapes = {
        index: (*shape.size, shape.channels)
        for index, shape in sorted(backbone.feature_shapes[resolution].items())
    }
    byte_counts = {index: math.prod(shape) * FEATURE_DTYPE.itemsize for index, shape in shapes.items()}
    size = scale_image_size(data.image_size, resolution)

    def compute_records() -> Iterator[np.ndarray]:
        extractor = FeatureExtractor.from_dataset(data, resolution, list(shapes)).to(device)
        mean = torch.tensor(data.mean, device=device)
        std = torch.tensor(data.std, device=device)
        max_value = torch.finfo(torch.float16).max

        @torch.no_grad()
        def compute_batch(images: Tensor) -> np.ndarray:
            standardized = resize_images(((images - mean) / std).permute(0, 3, 1, 2), size)
            with torch.autocast(device.type, torch.bfloat16, enabled=has_bfloat16(device)):
                feature_maps = extractor(standardized)
            rows = torch.cat([maps.permute(0, 2, 3, 1).flatten(1).half() for maps in feature_maps], dim=1)
            return rows.clamp(-max_value, max_value).cpu().numpy().view(np.uint8)[:, None, None]

        return _map_batches(compute_batch, split.images, max(size, data.image_size), device)

    records = data.cache.store_images(
        compute_records,
        (len(split), 1, 1, sum(byte_counts.values())),
        np.dtype(np.uint8),
        lambda: f"{backbone.checksum} {resolution} {list(shapes)} {data.scale.range} {_hash_images(split)}",
    )
    offset = sum(count for index, count in byte_counts.items() if index < cut)
    if isinstance(records, DiskImages):
        return replace(
            records, image_shape=shapes[cut], dtype=FEATURE_DTYPE, offset=offset, record_size=records.shape[3]
        )
    return records[:, 0, 0, offset : offset + byte_counts[cut]].view(FEATURE_DTYPE).reshape(-1, *shapes[cut])


def _average_pixels(features: ImageArray, device: torch.device) -> np.ndarray:
    """Return the spatial means of `features`, of shape (count, 1, 1, channels)."""
    _, height, width, channel_count = features.shape
    batches = _map_batches(
        lambda batch: batch.mean((1, 2), keepdim=True).cpu().numpy(),
        features,
        (height, width * channel_count),
        device,
    )
    return np.concatenate(list(batches))


def _map_batches(
    function: Callable[[Tensor], np.ndarray], images: ImageArray, size: Size, device: torch.device
) -> Iterator[np.ndarray]:
    """Yield the result of `function` for each float32 batch of `images` on `device`. `size` sets the batch size."""
    batch_size = math.ceil(PIXELS_PER_BATCH / math.prod(size))
    for start in limit_threads_to_free_cores(range(0, len(images), batch_size)):
        yield function(to_device(images[start : start + batch_size], device).float())


def _hash_images(split: Split) -> str:
    """Return a hash of the pixels and the shape of the images in `split`."""
    return f"{split.images.shape} {xxhash.xxh3_128_hexdigest(split.summary['digest'].tobytes())}"
