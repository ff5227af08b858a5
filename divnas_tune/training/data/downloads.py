"""The data sets that torchvision downloads."""

import gzip
import zlib
from http.client import HTTPException
from pathlib import Path

import numpy as np

from divnas_tune.training.data.labels import LabeledImages

TORCHVISION_CLASS_NAMES = {"cifar10": "CIFAR10", "cifar100": "CIFAR100", "fashion-mnist": "FashionMNIST"}
"""The class in `torchvision.datasets` of each data set that can be downloaded."""
_IDX_TRAIN_FILES = ("train-images-idx3-ubyte.gz", "train-labels-idx1-ubyte.gz")
_IDX_TEST_FILES = ("t10k-images-idx3-ubyte.gz", "t10k-labels-idx1-ubyte.gz")


def download_split(name: str, directory: Path, *, is_train: bool) -> LabeledImages:
    """Return the training split of the data set `name` if `is_train`, and otherwise its test split.

    The files are downloaded into `directory`, unless it already contains them.
    """
    from torchvision import datasets

    dataset_class = getattr(datasets, TORCHVISION_CLASS_NAMES[name])
    if name == "fashion-mnist" and all(
        (directory / file_name).is_file() for file_name in (*_IDX_TRAIN_FILES, *_IDX_TEST_FILES)
    ):
        images_name, labels_name = _IDX_TRAIN_FILES if is_train else _IDX_TEST_FILES
        images = _read_idx_file(directory / images_name)
        labels = _read_idx_file(directory / labels_name)
        return LabeledImages(name, images[..., None], labels.astype(np.int64), tuple(dataset_class.classes))
    if directory.name == getattr(dataset_class, "base_folder", dataset_class.__name__):
        directory = directory.parent  # torchvision expects the parent of the directory that it creates.
    try:
        dataset = dataset_class(directory, train=is_train, download=True)
    except (OSError, RuntimeError, HTTPException) as error:
        cause = " ".join(str(error).split())[:200]
        raise ConnectionError(
            f"could not download {name} ({cause}); check the network, or put its files in {directory}"
        ) from error
    images = np.asarray(dataset.data)
    return LabeledImages(
        name, images.reshape(*images.shape[:3], -1), np.asarray(dataset.targets), tuple(dataset.classes)
    )


def _read_idx_file(path: Path) -> np.ndarray:
    """Read a gzipped IDX file, as Fashion-MNIST's authors and Debian distribute them.

    torchvision reads these only from a writable directory.
    """
    try:
        content = gzip.decompress(path.read_bytes())
        axis_count = content[3]
        shape = np.frombuffer(content, ">u4", count=axis_count, offset=4)
        return np.frombuffer(content, np.uint8, offset=4 + shape.nbytes).reshape(shape.tolist())
    except (OSError, EOFError, ValueError, IndexError, zlib.error) as error:
        raise ValueError(f"{path} is corrupt ({error}); download it again") from error
