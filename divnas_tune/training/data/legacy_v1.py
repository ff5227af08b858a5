"""Loading of the images and splits that a settings.json or training.json of format 1 refers to.

Those files store only paths and a fingerprint, so an interrupted run can resume only if its data is read under the
rules that it started with. New runs never use these rules.
"""

import hashlib
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from PIL import ExifTags, Image, ImageOps

from divnas_tune.training.data.dataset import Dataset, build_dataset, encode_split
from divnas_tune.training.data.directories import HIDDEN_PREFIXES, is_image_name, list_subdirectories
from divnas_tune.training.data.image_folder import ImageDecoder, read_labeled_images
from divnas_tune.training.data.image_io import (
    TRANSPOSED_ORIENTATIONS,
    FilePath,
    fit_image,
    request_reduced_decoding,
)
from divnas_tune.training.data.labels import LabeledImages
from divnas_tune.training.data.legacy_v3 import Version3Reader
from divnas_tune.training.data.npz import MAX_COLOR_CHANNELS, read_npz
from divnas_tune.training.data.pixel_range import EIGHT_BIT, HIGH_BIT_DEPTH_INTEGER, PixelRange
from divnas_tune.training.data.split_discovery import ClassDirectories, describe_origin
from divnas_tune.training.data.split_names import TEST, TRAIN
from divnas_tune.training.data.splits import (
    TEST_STRIDE,
    VALIDATION_STRIDE,
    partition_by_mask,
    select_held_out,
)

PIXEL_RANGE = PixelRange(EIGHT_BIT, {EIGHT_BIT: 255, HIGH_BIT_DEPTH_INTEGER: 65535})
"""The range to which format 1 converted every image file, which also applies to models of that format."""


def compute_fingerprint(dataset: Dataset) -> str:
    """Return the fingerprint that format 1 stored for `dataset`."""
    header = (
        dataset.classes,
        dataset.mean,
        dataset.std,
        dataset.image_size,
        dataset.flip,
        len(dataset.validation),
    )
    return hashlib.sha256(repr(header).encode() + dataset.train.labels.tobytes()).hexdigest()[:16]


def load_dataset(source: str, test: str | None = None, flip: bool | None = None, **options: Any) -> Dataset:
    """Load `source` by the rules of format 1. The parameters are the stored keywords of the public `load_dataset`."""
    raw_dataset = _Version1Reader(**options).read_source(source, test, None)
    remaining = encode_split(raw_dataset.train, raw_dataset.train)
    if raw_dataset.test is None:
        remaining, test_split = partition_by_mask(remaining, select_held_out(remaining.labels, TEST_STRIDE))
    else:
        test_split = encode_split(raw_dataset.test, raw_dataset.train)
    train, validation = partition_by_mask(remaining, select_held_out(remaining.labels, VALIDATION_STRIDE))
    notes = [
        "This run started with divnas-tune 0.2.0 or earlier, and keeps the images and splits that it had."
    ]
    leaked_count = test_split.find_duplicates(train).sum() + validation.find_duplicates(train).sum()
    if leaked_count:
        notes.append(
            f"{leaked_count:,} of its validation and test images are also trained on. A new run avoids that."
        )
    return build_dataset(
        source, raw_dataset, train=train, validation=validation, test=test_split, flip=flip, notes=notes
    )


class _Version1Reader(Version3Reader):
    """Reads data sets by the rules of format 1."""

    def find_splits(self, directory: Path) -> dict[str, ClassDirectories]:
        """Return the training split of `directory`, and as the test split the first held-out one with its classes."""
        splits = {child.name.lower(): _find_classes(child) for child in list_subdirectories(directory)}
        if not splits.get("train"):
            return {TRAIN: _find_classes(directory)}
        for name in ("test", "val", "valid", "validation"):
            if splits.get(name, {}).keys() & splits["train"]:
                return {TRAIN: splits["train"], TEST: splits[name]}
        return {TRAIN: splits["train"]}

    def read_class_directories(
        self, directory: Path, classes: ClassDirectories, train: LabeledImages | None
    ) -> LabeledImages:
        """Read `classes` at 8 bits, without following links to directories inside them."""
        files_by_class = {name: _list_images(class_directory) for name, (class_directory,) in classes.items()}
        files = [file for class_files in files_by_class.values() for file in class_files]
        if not files:
            raise ValueError(f"{directory} no longer contains images; restore them")
        if train is None:
            shapes = np.array(list(map(_read_image_shape, files)))
            height, width = self.image_size or self.choose_image_size(shapes[:, :2])
            image_shape: tuple[int, ...] = (height, width, int(shapes[:, 2].max()))
        else:
            image_shape = train.images.shape[1:]
        decoder = ImageDecoder(_read_8_bit_image, cache_name="_eight_bits")
        return read_labeled_images(
            describe_origin(classes), files_by_class, self.cache, image_shape, PIXEL_RANGE, decoder
        )

    def read_npz(self, path: Path) -> LabeledImages:
        """Read the .npz file at `path`, and guess its axis order even where that is ambiguous."""
        return read_npz(path, self.cache, _has_channels_first)


def _has_channels_first(image_shape: tuple[int, ...]) -> bool:
    first, middle, last = image_shape
    return first < last and first != middle and (last > MAX_COLOR_CHANNELS or middle == last)


def _find_classes(directory: Path) -> ClassDirectories:
    return {child.name: [child] for child in list_subdirectories(directory)}


def _list_images(directory: Path) -> list[str]:
    files = []
    for parent, directory_names, file_names in os.walk(directory):
        directory_names[:] = sorted(name for name in directory_names if not name.startswith(HIDDEN_PREFIXES))
        files += [os.path.join(parent, name) for name in sorted(file_names) if is_image_name(name)]
    return files


def _read_image_shape(path: str) -> tuple[int, int, int]:
    """Return the upright height and width and the channel count of the image at `path`."""
    with Image.open(path) as image:
        width, height = image.size
        if width != height and image.getexif().get(ExifTags.Base.Orientation) in TRANSPOSED_ORIENTATIONS:
            width, height = height, width
        channel_count = 1 if Image.getmodebase(image.mode) == "L" else 3
    return height, width, channel_count


def _read_8_bit_image(
    path: FilePath, image_size: Sequence[int], channel_count: int, pixel_range: PixelRange
) -> np.ndarray:
    """Return the image at `path` as uint8, treating every wider integer as 16-bit. `pixel_range` is ignored."""
    with Image.open(path) as image:
        request_reduced_decoding(image, image_size)
        ImageOps.exif_transpose(image, in_place=True)
        if image.mode.startswith("I"):
            pixels = (np.asarray(image) // 257).clip(0, 255).astype(np.uint8)
            return fit_image(Image.fromarray(pixels), image_size, channel_count)
        return fit_image(image, image_size, channel_count)
