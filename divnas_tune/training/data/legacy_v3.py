"""Loading of the images and splits that a settings.json or training.json of format 2 or 3 refers to.

Those formats read no label file, made images of mixed sizes square, flipped all color images, and could omit a
rare class from a split. An interrupted run can resume only under the rules that it started with.
"""

import os
from pathlib import Path
from typing import Any

import numpy as np

from divnas_tune.training.data.dataset import Dataset, read_dataset
from divnas_tune.training.data.downloads import TORCHVISION_CLASS_NAMES
from divnas_tune.training.data.image_folder import limit_image_size
from divnas_tune.training.data.image_io import FilePath
from divnas_tune.training.data.label_files import ListedImages
from divnas_tune.training.data.sources import DatasetReader, RawDataset


def load_dataset(
    source: str,
    test: str | None = None,
    validation: str | None = None,
    flip: bool | None = None,
    **options: Any,
) -> Dataset:
    """Load `source` by the rules of format 3. The parameters are the stored keywords of the public `load_dataset`."""
    return read_dataset(
        Version3Reader(**options), source, test, validation, flip, should_cover_rare_classes=False
    )


class Version3Reader(DatasetReader):
    """Reads data sets by the rules of format 3."""

    def read_source(self, source: FilePath, test: FilePath | None, validation: FilePath | None) -> RawDataset:
        """Read `source`, and mark downloaded data sets and all color images as safe to flip."""
        raw_dataset = super().read_source(source, test, validation)
        is_downloaded = os.fspath(source).lower() in TORCHVISION_CLASS_NAMES
        is_color = raw_dataset.train.images.shape[3] >= 3
        return raw_dataset._replace(is_flip_safe=is_downloaded or is_color)

    def read_label_files(self, directory: Path, held_out_paths: dict[str, Path]) -> dict[str, ListedImages]:
        """Return no splits, because format 3 ignores label files."""
        return {}

    def choose_image_size(self, sizes: np.ndarray) -> tuple[int, int]:
        """Return the size that all of `sizes` share, or else a square of their median shorter side."""
        if (sizes == sizes[0]).all():
            return limit_image_size(sizes[0], is_native=True)
        return limit_image_size(np.full(2, np.median(sizes.min(axis=1))), is_native=False)
