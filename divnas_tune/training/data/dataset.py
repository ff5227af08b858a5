"""Loading of a data set, with splits that are the same for every trial."""

from __future__ import annotations

import hashlib
import math
import os
import warnings
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from divnas_tune.training.backbones.backbone import Backbone, FeatureShapes
from divnas_tune.training.data.cache import ImageCache
from divnas_tune.training.data.flip import decide_flip
from divnas_tune.training.data.image_io import FilePath
from divnas_tune.training.data.labels import LabeledImages
from divnas_tune.training.data.messages import LoadMessages
from divnas_tune.training.data.pixel_range import EIGHT_BIT, PixelRange
from divnas_tune.training.data.sources import DatasetReader, RawDataset, infer_pixel_range
from divnas_tune.training.data.split_names import TEST, VALIDATION
from divnas_tune.training.data.splits import TEST_STRIDE, VALIDATION_STRIDE, Split, partition_stratified

STATISTICS_SAMPLE_SIZE = 2**22
"""The approximate number of values from which the mean and the standard deviation are computed."""
MAX_CLASSES_PER_WARNING = 20
MAX_TINY_SIDE = 16


class DatasetShape(NamedTuple):
    """The dimensions of a data set, which are all that a network and its batches depend on."""

    num_classes: int
    image_size: tuple[int, int]
    in_channels: int
    training_image_count: int
    feature_shapes: FeatureShapes | None = None
    """Those of the data set's backbone, if it has one."""


@dataclass(frozen=True)
class Dataset:
    """An image classification data set with its three splits, as `load_dataset` returns it."""

    name: str
    train: Split
    validation: Split
    test: Split
    classes: tuple[str, ...]
    mean: tuple[float, ...]
    """The mean of each channel of the training images."""
    std: tuple[float, ...]
    """The standard deviation of each channel of the training images, or 1 for a constant channel."""
    flip: bool
    """Whether a horizontally flipped image keeps its class."""
    scale: PixelRange = field(default_factory=PixelRange)
    """The range of the pixel values."""
    notes: tuple[str, ...] = ()
    """Messages that say where the held-out images came from, and what was left out and why."""
    cache: ImageCache = field(default_factory=ImageCache)
    """It stores the reduced images and the feature maps that trainings compute."""
    backbone: Backbone | None = None
    """The pretrained network that `attach_backbone` has captured for these images."""

    @property
    def image_size(self) -> tuple[int, int]:
        """The height and width of every image."""
        return self.train.images.shape[1], self.train.images.shape[2]

    @property
    def channels(self) -> int:
        """The number of channels of every image."""
        return self.train.images.shape[3]

    @property
    def shape(self) -> DatasetShape:
        """The dimensions of the data set, without its images."""
        feature_shapes = self.backbone.feature_shapes if self.backbone else None
        return DatasetShape(
            len(self.classes), self.image_size, self.channels, len(self.train), feature_shapes
        )

    @property
    def has_tiny_images(self) -> bool:
        """Whether the images are small enough to get small networks and few steps by default."""
        return max(self.image_size) <= MAX_TINY_SIDE

    @property
    def may_be_photos(self) -> bool:
        """Whether the images have three 8-bit channels and are not tiny, as color photos do."""
        return self.channels == 3 and self.scale.kind == EIGHT_BIT and not self.has_tiny_images

    @property
    def fingerprint(self) -> str:
        """A hash that changes with any pixel or label of any split. Files store it, so its format is fixed."""
        splits = (self.train, self.validation, self.test)
        header = (self.classes, self.image_size, self.flip, *map(len, splits))
        digest = hashlib.sha256(repr(header).encode())
        for split in splits:
            digest.update(split.summary["digest"].tobytes() + split.labels.tobytes())
        return digest.hexdigest()[:16]

    def drop_test_split(self) -> Dataset:
        """Return a copy with an empty test split. Trials receive this, so that test images cannot influence them."""
        return replace(self, test=self.test.take(np.arange(0)))

    def describe(self) -> str:
        """Return a line with the sizes of the splits and images, followed by `notes`."""
        height, width = self.image_size
        summary = (
            f"{self.name}: {len(self.train):,} training, {len(self.validation):,} validation and "
            f"{len(self.test):,} test images of {height}x{width}x{self.channels}, in {len(self.classes)} classes."
        )
        return "\n".join([summary, *self.notes])


def load_dataset(
    source: str | os.PathLike[str],
    *,
    test: str | os.PathLike[str] | None = None,
    validation: str | os.PathLike[str] | None = None,
    layout: str | None = None,
    root: str | os.PathLike[str] | None = None,
    flip: bool | None = None,
    image_size: int | tuple[int, int] | None = None,
    max_memory: float | None = None,
    labels: str | os.PathLike[str] | None = None,
    label_column: str | None = None,
) -> Dataset:
    """Load and split `source`: a name such as "digits" or "cifar10", an .npz file, or a directory of images.

    The test split is the path `test`, or else the data set's test split, or else a stratified fifth. The validation
    split is the path `validation`, or else the data set's validation split, or else a stratified tenth of the rest.
    No image of either is trained on.

    `layout` resolves an ambiguous source: "classes" for a directory, and "channels-first" or "channels-last" for
    an array. `labels` is a CSV file that lists a directory's images, with their classes in the column
    `label_column`. `flip` enables or disables random horizontal flips; by default a test on the images decides.
    A directory's images are resized to `image_size`.

    Downloads are stored under `root`. Images that total more than `max_memory` bytes are decoded into a file under
    `root` and streamed from there.
    """
    reader = DatasetReader(root, image_size, layout, max_memory, labels, label_column)
    dataset = read_dataset(reader, source, test, validation, flip)
    for message in dict.fromkeys(reader.messages.warnings):
        warnings.warn(message, stacklevel=2)
    return dataset


def load_dataset_without_warnings(
    source: str,
    test: str | None = None,
    validation: str | None = None,
    flip: bool | None = None,
    **options: Any,
) -> Dataset:
    """Load `source` as `load_dataset` does with the same keywords, for callers that print `Dataset.describe()`."""
    return read_dataset(DatasetReader(**options), source, test, validation, flip)


def read_dataset(
    reader: DatasetReader,
    source: FilePath,
    test: FilePath | None,
    validation: FilePath | None,
    flip: bool | None,
    should_cover_rare_classes: bool = True,
) -> Dataset:
    """Read `source` with `reader`, and split it. `test`, `validation` and `flip` are as in `load_dataset`.

    With `should_cover_rare_classes`, every class that has enough images occurs in every split.
    """
    raw_dataset = reader.read_source(source, test, validation)
    messages = reader.messages
    train, held_out = _encode_provided_splits(raw_dataset, messages)
    classes = raw_dataset.train.list_classes()
    _check_training_classes(train, classes)
    _report_duplicates(train, len(classes), messages)
    _check_pixels_vary(train, raw_dataset.train.origin)
    for split_name, stride in [(TEST, TEST_STRIDE), (VALIDATION, VALIDATION_STRIDE)]:
        if split_name not in held_out:
            # A class needs one image for training, and one for each split that has yet to be created.
            min_covered_size = 3 - len(held_out) if should_cover_rare_classes else math.inf
            train, held_out[split_name] = partition_stratified(train, stride, min_covered_size)
            messages.add_note(
                f"The {split_name} images are 1 in {stride} of each class, held out from training."
            )
    for split_name, split in held_out.items():
        _report_missing_classes(split, split_name, classes, messages)
    dataset = build_dataset(
        os.fspath(source),
        raw_dataset,
        train=train,
        validation=held_out[VALIDATION],
        test=held_out[TEST],
        flip=flip,
        notes=messages.lines,
    )
    return replace(dataset, cache=reader.cache)


def encode_split(labeled: LabeledImages, train: LabeledImages) -> Split:
    """Return `labeled` as a split whose labels are indices into the classes of the training images `train`."""
    if labeled is train and len(classes := train.list_classes()) < 2:
        raise ValueError(f"{train.origin} has only the class {classes[0]!r}; a classifier needs two or more")
    images = labeled.images
    if images.shape[1:] != train.images.shape[1:] or images.dtype != train.images.dtype:
        raise ValueError(
            f"{labeled.origin} has {images.dtype} images of shape {images.shape[1:]}, but the training "
            f"images are {train.images.dtype} of shape {train.images.shape[1:]}; save both the same way"
        )
    return Split(images, labeled.encode_labels(train))


def build_dataset(
    name: str,
    raw_dataset: RawDataset,
    *,
    train: Split,
    validation: Split,
    test: Split,
    flip: bool | None,
    notes: list[str],
) -> Dataset:
    """Return the data set `name` with the final splits of `raw_dataset`, and compute its channel statistics.

    `flip` is the user's choice, if any. `notes` are the messages about how the splits were read.
    """
    if not len(validation) or not len(test) or len(train) < 2:
        digests = np.concatenate([split.summary["digest"] for split in (train, validation, test)])
        raise ValueError(
            f"{name} has only {len(np.unique(digests))} distinct images, too few to split; add more of each class"
        )
    shape = train.images.shape
    stride = max(1, math.prod(shape) // STATISTICS_SAMPLE_SIZE)
    pixels = train.images[::stride].reshape(-1, shape[3])
    mean = pixels.mean(axis=0, dtype=float)
    std = pixels.std(axis=0, dtype=float)
    should_flip, flip_note = _choose_flip(raw_dataset, train, validation, flip)
    return Dataset(
        name=name,
        train=train,
        validation=validation,
        test=test,
        classes=tuple(raw_dataset.train.list_classes()),
        mean=tuple(mean.tolist()),
        std=tuple(np.where(std > 0, std, 1.0).tolist()),
        flip=should_flip,
        scale=infer_pixel_range(train, raw_dataset.train.pixel_range),
        notes=(*notes, flip_note),
    )


def _encode_provided_splits(
    raw_dataset: RawDataset, messages: LoadMessages
) -> tuple[Split, dict[str, Split]]:
    """Return the training split of `raw_dataset` and its held-out splits by name, with no image in two of them."""
    train = encode_split(raw_dataset.train, raw_dataset.train)
    held_out = {}
    for split_name, labeled in [(TEST, raw_dataset.test), (VALIDATION, raw_dataset.validation)]:
        if labeled is None:
            continue
        split = encode_split(labeled, raw_dataset.train)
        _check_same_pixel_range(train, split, labeled.origin)
        messages.add_note(f"The {split_name} images come from {labeled.origin}.")
        train = _remove_leaked_images(train, "training", split, split_name, labeled.origin, messages)
        held_out[split_name] = split
    if raw_dataset.test is not None and raw_dataset.validation is not None:
        held_out[VALIDATION] = _remove_leaked_images(
            held_out[VALIDATION], VALIDATION, held_out[TEST], TEST, raw_dataset.test.origin, messages
        )
    return train, held_out


def _remove_leaked_images(
    split: Split, split_name: str, held_out: Split, held_out_name: str, origin: str, messages: LoadMessages
) -> Split:
    """Return `split` without the images that also occur in `held_out`, which was read from `origin`."""
    is_leaked = split.find_duplicates(held_out)
    if not is_leaked.any():
        return split
    shared_count = int(held_out.find_duplicates(split).sum())
    if 2 * shared_count > len(held_out):
        raise ValueError(
            f"{shared_count:,} of the {len(held_out):,} {held_out_name} images in {origin} are also {split_name} "
            f"images; pass separate {held_out_name} images, or pass none to split them off the training images"
        )
    messages.add_warning(
        f"Left out {is_leaked.sum():,} {split_name} images that are also {held_out_name} images in {origin}."
    )
    return split.take(np.flatnonzero(~is_leaked))


def _check_same_pixel_range(train: Split, held_out: Split, origin: str) -> None:
    """Raise ValueError if one split runs from 0 to 1 and the other to 255, which equal dtypes would not reveal."""
    train_max = float(train.summary["high"].max())
    held_out_max = float(held_out.summary["high"].max())
    smaller_max = min(train_max, held_out_max)
    if 0 < smaller_max < 2 and max(train_max, held_out_max) > 100 * smaller_max:
        raise ValueError(
            f"{origin} has values up to {held_out_max:g}, but the training images up to {train_max:g}; "
            "scale both the same way"
        )


def _check_training_classes(train: Split, classes: list[str]) -> None:
    """Raise ValueError if one of `classes` has no image in `train`."""
    missing_labels = set(range(len(classes))) - set(train.labels.tolist())
    if missing_labels:
        name = classes[min(missing_labels)]
        raise ValueError(f"every training image of the class {name!r} is also held out; add others")


def _check_pixels_vary(train: Split, origin: str) -> None:
    """Raise ValueError if all pixels of `train`, which was read from `origin`, are equal."""
    max_value = train.summary["high"].max()
    if train.summary["low"].min() == max_value:
        raise ValueError(f"every pixel of {origin} is {max_value:g}; check how the images were saved")


def _report_duplicates(train: Split, class_count: int, messages: LoadMessages) -> None:
    """Add a note about duplicates in `train`, and a warning about those whose labels conflict."""
    digests, group_ids = np.unique(train.summary["digest"], return_inverse=True)
    duplicate_count = len(train) - len(digests)
    if not duplicate_count:
        return
    messages.add_note(f"{duplicate_count:,} images are duplicates. Each stays in the split of its original.")
    conflict_count = len(np.unique(group_ids * class_count + train.labels)) - len(digests)
    if conflict_count:
        messages.add_warning(
            f"{conflict_count:,} images are duplicates of images in another class; check their labels."
        )


def _report_missing_classes(
    split: Split, split_name: str, classes: list[str], messages: LoadMessages
) -> None:
    """Add a warning that names the `classes` of which `split` has no image."""
    missing_names = [repr(classes[label]) for label in np.setdiff1d(range(len(classes)), split.labels)]
    if not missing_names or not len(split):
        return
    listing = ", ".join(missing_names[:MAX_CLASSES_PER_WARNING])
    if len(missing_names) > MAX_CLASSES_PER_WARNING:
        listing += f" and {len(missing_names) - MAX_CLASSES_PER_WARNING:,} more classes"
    messages.add_warning(
        f"The {split_name} split has no image of {listing}, so its accuracy leaves that out; add images."
    )


def _choose_flip(
    raw_dataset: RawDataset, train: Split, validation: Split, flip: bool | None
) -> tuple[bool, str]:
    """Return whether to flip training images, and a note that says so. The user's `flip` takes precedence."""
    reason = ""
    if flip is not None:
        should_flip = bool(flip)
    elif raw_dataset.is_flip_safe is not None:
        should_flip = raw_dataset.is_flip_safe
    else:
        decision = decide_flip([train, validation], raw_dataset.train.list_classes())
        should_flip = decision.is_safe
        reason = f": {decision.explanation}"
    action = "flipped left to right at random" if should_flip else "not flipped"
    return should_flip, f"Training images are {action}{reason}."
