"""The data sets that torchvision downloads, read from local files."""

import hashlib
import pickle
import socket
from pathlib import Path

import numpy as np
import pytest

from divnas_tune.training import load_dataset

FASHION_MNIST_DIRECTORY = Path("/usr/share/datasets/fashion-mnist")

pytestmark = pytest.mark.slow  # Importing torchvision takes seconds.


def write_pickle(path, content):
    """Write `content` to `path`, and return the MD5 checksum that torchvision verifies."""
    path.write_bytes(pickle.dumps(content))
    return hashlib.md5(path.read_bytes()).hexdigest()


def test_a_failed_download_names_the_directory_for_the_files(tmp_path, monkeypatch):
    with socket.socket() as non_listening_socket:
        non_listening_socket.bind(("127.0.0.1", 0))
        _, port = non_listening_socket.getsockname()
        monkeypatch.setenv("no_proxy", "*")
        monkeypatch.setattr("torchvision.datasets.CIFAR10.url", f"http://127.0.0.1:{port}/cifar.tar.gz")
        with pytest.raises(ConnectionError, match=f"could not download cifar10.*{tmp_path}"):
            load_dataset("cifar10", root=tmp_path)


@pytest.mark.parametrize("is_root_the_extracted_directory", [False, True])
@pytest.mark.parametrize(("name", "labels_key"), [("cifar10", "labels"), ("cifar100", "fine_labels")])
def test_cifar_is_read_from_existing_files(
    tmp_path, monkeypatch, name, labels_key, is_root_the_extracted_directory
):
    """The files are small but in the official layout, and torchvision's checksums are patched to match."""
    from torchvision import datasets

    dataset_class = getattr(datasets, name.upper())
    directory = tmp_path / dataset_class.base_folder
    directory.mkdir()
    images = np.random.default_rng(0).integers(0, 256, (60, 32, 32, 3), dtype=np.uint8)
    labels = np.arange(60) % 3
    for attribute, pixels in [("train_list", 255 - images), ("test_list", images)]:
        batch = {"data": pixels.transpose(0, 3, 1, 2).reshape(60, -1), labels_key: labels.tolist()}
        monkeypatch.setattr(
            dataset_class, attribute, [[attribute, write_pickle(directory / attribute, batch)]]
        )
    metadata = dataset_class.meta
    checksum = write_pickle(directory / metadata["filename"], {metadata["key"]: ["ant", "bee", "cat"]})
    monkeypatch.setattr(dataset_class, "meta", {**metadata, "md5": checksum})
    monkeypatch.setattr(dataset_class, "url", "unreachable:")

    dataset = load_dataset(name, root=directory if is_root_the_extracted_directory else tmp_path)

    assert np.array_equal(dataset.test.images, images)
    assert np.array_equal(dataset.test.labels, labels)
    assert len(dataset.train) == 54
    assert dataset.classes == ("ant", "bee", "cat")
    assert dataset.flip is True


@pytest.mark.skipif(not FASHION_MNIST_DIRECTORY.exists(), reason="needs Debian's dataset-fashion-mnist")
def test_fashion_mnist_is_read_from_debians_files():
    dataset = load_dataset("fashion-mnist", root=FASHION_MNIST_DIRECTORY)
    assert len(dataset.train) == 54_000
    assert len(dataset.test) == 10_000
    assert dataset.image_size == (28, 28)
    assert dataset.classes[9] == "Ankle boot"
    assert dataset.mean[0] / 255 == pytest.approx(0.286, abs=0.005)
