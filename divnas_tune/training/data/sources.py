"""Resolution of a data set's name or path to its labeled images."""

import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from divnas_tune.training.data.cache import ImageCache
from divnas_tune.training.data.digits import load_cluttered_digits, load_plain_digits
from divnas_tune.training.data.directories import list_subdirectories
from divnas_tune.training.data.downloads import TORCHVISION_CLASS_NAMES, download_split
from divnas_tune.training.data.image_folder import compute_typical_size, read_labeled_images, scan_images
from divnas_tune.training.data.image_io import FilePath
from divnas_tune.training.data.label_files import LabelFileReader, ListedImages, find_label_files
from divnas_tune.training.data.labels import LabeledImages
from divnas_tune.training.data.messages import LoadMessages
from divnas_tune.training.data.npz import has_channels_first, read_npz
from divnas_tune.training.data.pixel_range import EIGHT_BIT, FLOATING_POINT, PixelRange, infer_white_level
from divnas_tune.training.data.split_discovery import ClassDirectories, SplitDiscovery, describe_origin
from divnas_tune.training.data.split_names import TEST, TRAIN, VALIDATION, parse_split_name
from divnas_tune.training.data.splits import Split
from divnas_tune.utils.validation import LAYOUTS, check_count

BUILT_IN_DATASET_NAMES = ("digits", "cluttered-digits", *TORCHVISION_CLASS_NAMES)

_SplitSource = LabeledImages | ListedImages | ClassDirectories | Path
"""A split that is decoded already, or the files, class directories or path to decode it from."""


class RawDataset(NamedTuple):
    """The splits that a source provides, before their labels are encoded and missing splits are created."""

    train: LabeledImages
    validation: LabeledImages | None
    test: LabeledImages | None
    is_flip_safe: bool | None
    """Whether a horizontal flip keeps an image's class, or None if that has to be decided from the images."""


class DatasetReader:
    """Reads a data set, with the held-out splits that it contains or that the user passes separately.

    The parameters are those of `load_dataset`. The readers of earlier formats override the public methods.
    """

    def __init__(
        self,
        root: FilePath | None = None,
        image_size: int | Sequence[int] | None = None,
        layout: str | None = None,
        max_memory: float | None = None,
        labels: FilePath | None = None,
        label_column: str | None = None,
    ) -> None:
        self._label_file = None if labels is None else Path(labels).expanduser()
        if self._label_file and not self._label_file.is_file():
            raise ValueError(
                f"the label file {str(self._label_file)!r} is not a file; pass a CSV file of images and labels"
            )
        self._label_column = label_column
        self.cache = ImageCache(Path(root).expanduser() if root else ImageCache().root, max_memory)
        self.image_size = _parse_image_size(image_size)
        if layout not in (None, *LAYOUTS):
            raise ValueError(f"unknown layout {layout!r}; use {' or '.join(LAYOUTS)}")
        self._layout = layout
        self.messages = LoadMessages()

    def read_source(self, source: FilePath, test: FilePath | None, validation: FilePath | None) -> RawDataset:
        """Read the name or path `source`. The paths `test` and `validation` replace its splits of those names."""
        name = os.fspath(source).lower()
        path = Path(source).expanduser()
        is_built_in = name in BUILT_IN_DATASET_NAMES
        if not is_built_in:
            _check_source_exists(source, path)
        is_directory = not is_built_in and path.is_dir()
        if not is_directory:
            self._reject_directory_options()
        held_out_paths = _resolve_held_out_paths(test, validation)
        self._discovery = SplitDiscovery(held_out_paths, self.messages)
        if is_directory:
            splits, overrides = self._locate_directory_splits(path, held_out_paths)
        else:
            splits = (
                _load_built_in_splits(name, self.cache.root) if is_built_in else {TRAIN: self.read_npz(path)}
            )
            overrides = dict(held_out_paths)
        train = self._read_split(splits.pop(TRAIN), path, None)
        if VALIDATION in splits and TEST not in splits and TEST not in overrides:
            # As with ImageNet, the only labeled held-out split serves as the test split.
            splits[TEST] = splits.pop(VALIDATION)
        held_out = {
            split_name: self._read_split(split_source, path, train)
            for split_name, split_source in (splits | overrides).items()
        }
        # The downloaded data sets are always flipped, and the digits never.
        is_flip_safe = name in TORCHVISION_CLASS_NAMES if is_built_in else None
        return RawDataset(train, held_out.get(VALIDATION), held_out.get(TEST), is_flip_safe)

    def read_label_files(self, directory: Path, held_out_paths: dict[str, Path]) -> dict[str, ListedImages]:
        """Return the splits that label files list, among the images in `directory` and `held_out_paths`."""
        held_out_directories = {name: path for name, path in held_out_paths.items() if path.is_dir()}
        discovered_files = []
        if self._layout != "classes":
            discovered_files = find_label_files([directory, *held_out_directories.values()])
        if not (self._label_file or discovered_files):
            if self._label_column:
                raise ValueError(
                    f"{directory} has no CSV file with the column {self._label_column!r}; pass --labels"
                )
            return {}
        reader = LabelFileReader(
            directory, held_out_directories, self._label_column, self._discovery, self.messages
        )
        if self._label_file:
            reader.read_explicit_file(self._label_file)
        for path in discovered_files:
            if not (self._label_file and path.samefile(self._label_file)):
                reader.read_discovered_file(path)
        return reader.build_splits()

    def choose_image_size(self, sizes: np.ndarray) -> tuple[int, int]:
        """Return the default height and width for training images of `sizes`, with shape (image_count, 2)."""
        return compute_typical_size(sizes)

    def find_splits(self, directory: Path) -> dict[str, ClassDirectories]:
        """Return the class directories of each split in `directory`."""
        if self._layout == "classes":
            class_names = [child.name for child in list_subdirectories(directory)]
            return {TRAIN: self._discovery.find_classes(directory, class_names)}
        return self._discovery.find_splits(directory)

    def read_class_directories(
        self, directory: Path, classes: ClassDirectories, train: LabeledImages | None
    ) -> LabeledImages:
        """Read the split in `directory` that has `classes`.

        A held-out split gets the shape and pixel range of `train`, which is None for the training split itself.
        """
        files_by_class = self._discovery.list_images_by_class(classes)
        if not any(files_by_class.values()) and (train is not None or not classes):
            raise ValueError(
                f"{directory} has no class directories with images; put each class in a separate directory, "
                "or list the images' classes in a CSV file and pass it as --labels"
            )
        if train is None:
            for name, files in files_by_class.items():
                if not files:
                    raise ValueError(
                        f"the class directory {classes[name][0]} contains no image; add some, or remove it"
                    )
        return self._read_listed_images(ListedImages(describe_origin(classes), files_by_class), train)

    def read_npz(self, path: Path) -> LabeledImages:
        """Read the .npz file at `path`, with the axis order that `layout` states or else its shape implies."""
        if self._layout in ("channels-first", "channels-last"):
            return read_npz(path, self.cache, lambda _: self._layout == "channels-first")
        return read_npz(path, self.cache, has_channels_first)

    def _reject_directory_options(self) -> None:
        """Raise ValueError if an option is set that applies only to a directory of images."""
        if self.image_size:
            raise ValueError("only a directory of images can be resized; omit the image size")
        if self._label_file or self._label_column:
            raise ValueError("only a directory of images takes its labels from a file; omit the labels")

    def _locate_directory_splits(
        self, directory: Path, held_out_paths: dict[str, Path]
    ) -> tuple[dict[str, _SplitSource], dict[str, _SplitSource]]:
        """Return the sources of the splits in `directory`, and of those at `held_out_paths`, each by split name."""
        listed_splits = self.read_label_files(directory, held_out_paths)
        splits: dict[str, _SplitSource] = dict(self._find_unlisted_splits(directory, listed_splits))
        overrides: dict[str, _SplitSource] = dict(held_out_paths)
        for split_name, listed in listed_splits.items():
            if split_name not in held_out_paths:
                splits[split_name] = listed
            elif any(Path(file).is_relative_to(held_out_paths[split_name]) for file in listed.list_files()):
                overrides[split_name] = listed
        return splits, overrides

    def _find_unlisted_splits(
        self, directory: Path, listed_splits: dict[str, ListedImages]
    ) -> dict[str, ClassDirectories]:
        """Return the splits in `directory` that have class directories and are not among `listed_splits`."""
        if TRAIN not in listed_splits:
            if listed_splits:
                self._discovery.exclude_listed_splits(_find_listed_directories(listed_splits) - {directory})
            return self.find_splits(directory)
        splits = {}
        for child in list_subdirectories(directory):
            split_name = parse_split_name(child.name)
            if split_name is None or split_name in listed_splits:
                continue
            classes = self._discovery.find_classes(child)
            if classes.keys() & listed_splits[TRAIN].files_by_class.keys():
                splits[split_name] = classes
        return splits

    def _read_split(
        self, source: _SplitSource, dataset_path: Path, train: LabeledImages | None
    ) -> LabeledImages:
        """Read the split `source` of the data set at `dataset_path`. `train` is None for the training split itself."""
        if isinstance(source, LabeledImages):
            return source
        if isinstance(source, ListedImages):
            return self._read_listed_images(source, train)
        if isinstance(source, dict):
            directory = dataset_path if train is None else Path(describe_origin(source))
            return self.read_class_directories(directory, source, train)
        if source.is_dir() and train is not None:
            classes = self._discovery.find_classes(source, train.list_classes())
            return self.read_class_directories(source, classes, train)
        return self.read_npz(source)

    def _read_listed_images(self, listed: ListedImages, train: LabeledImages | None) -> LabeledImages:
        """Decode `listed` to the shape and pixel range of `train`, or to those of its own files if `train` is None."""
        if train is None:
            statistics = scan_images(listed.list_files(), self.messages)
            height, width = self.image_size or self.choose_image_size(statistics.sizes)
            image_shape: tuple[int, ...] = (height, width, statistics.channel_count)
            pixel_range = statistics.pixel_range
        else:
            image_shape = train.images.shape[1:]
            pixel_range = train.pixel_range or infer_pixel_range(Split(train.images, train.labels), None)
        return read_labeled_images(listed.origin, listed.files_by_class, self.cache, image_shape, pixel_range)


def infer_pixel_range(train: Split, file_range: PixelRange | None) -> PixelRange:
    """Return `file_range` with the minimum and maximum of `train`. 8-bit files always run from 0 to 255.

    `file_range` is None for images from an array, whose white level is then inferred from their values.
    """
    if file_range is not None and file_range.kind == EIGHT_BIT:
        return file_range
    minimum = float(train.summary["low"].min())
    maximum = float(train.summary["high"].max())
    if train.images.dtype == np.uint8:
        return PixelRange(range=(0, maximum))
    if file_range is None:
        file_range = PixelRange(FLOATING_POINT, {FLOATING_POINT: infer_white_level(FLOATING_POINT, maximum)})
    return replace(file_range, range=(minimum, maximum))


def _parse_image_size(image_size: int | Sequence[int] | None) -> tuple[int, int] | None:
    """Return `image_size` as a height and a width, or None if it is not set."""
    if image_size is None:
        return None
    sides = [check_count("image_size", side) for side in np.ravel(image_size).tolist()]
    if len(sides) > 2:
        raise ValueError(f"image_size must be one side length, or a height and a width, got {image_size}")
    return (sides[0], sides[-1]) if sides else None


def _check_source_exists(source: FilePath, path: Path) -> None:
    """Raise ValueError if `path`, the expanded form of `source`, does not exist."""
    if path.exists():
        return
    is_path_like = bool(path.suffix) or path.name != str(source)
    cause = f"{path} does not exist" if is_path_like else f"unknown data set {str(source)!r}"
    raise ValueError(
        f"{cause}: pass {', '.join(BUILT_IN_DATASET_NAMES)}, an .npz file or a directory of images"
    )


def _resolve_held_out_paths(test: FilePath | None, validation: FilePath | None) -> dict[str, Path]:
    """Return those of `test` and `validation` that are set, by split name. Raise ValueError if one does not exist."""
    paths = {}
    for split_name, argument in [(TEST, test), (VALIDATION, validation)]:
        if argument is None:
            continue
        path = Path(argument).expanduser()
        if not path.exists():
            raise ValueError(
                f"the {split_name} images {str(path)!r} do not exist; "
                "pass an .npz file or a directory of class directories"
            )
        paths[split_name] = path
    return paths


def _load_built_in_splits(name: str, download_directory: Path) -> dict[str, _SplitSource]:
    """Return the splits of the built-in data set `name`, by split name."""
    if name == "digits":
        return {TRAIN: load_plain_digits()}
    if name == "cluttered-digits":
        train, validation, test = load_cluttered_digits()
        return {TRAIN: train, VALIDATION: validation, TEST: test}
    return {
        TRAIN: download_split(name, download_directory, is_train=True),
        TEST: download_split(name, download_directory, is_train=False),
    }


def _find_listed_directories(listed_splits: dict[str, ListedImages]) -> set[Path]:
    """Return the directories of the images in `listed_splits`, and their parents that are named after those splits."""
    directories = {Path(file).parent for listed in listed_splits.values() for file in listed.list_files()}
    parents = {directory.parent for directory in directories}
    return directories | {parent for parent in parents if parse_split_name(parent.name) in listed_splits}
