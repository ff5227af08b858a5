"""Directories of image files, and their default image size."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from divnas_tune.training import load_dataset
from divnas_tune.training.data.image_folder import compute_typical_size

STRAY_FILES = (
    ".DS_Store",
    "labels.csv",
    "cats/Thumbs.db",
    "cats/._0.png",
    "__MACOSX/a.png",
    "dogs/.ipynb_checkpoints/a.png",
)


def write_solid_images(root, classes=("cats", "dogs"), count=12, get_size=lambda index: (11, 7), blue=0):
    """Write `count` single-color images for each of `classes`, with the width and height from `get_size`."""
    for label, name in enumerate(classes):
        (root / name).mkdir(parents=True)
        for index in range(count):
            Image.new("RGB", get_size(index), (200 * label, index, blue)).save(root / name / f"{index}.png")
    return root


def truncate_file(path):
    path.write_bytes(path.read_bytes()[:50])


def test_stray_files_do_not_change_the_dataset(tmp_path):
    expected = load_dataset(write_solid_images(tmp_path))
    for relative_path in STRAY_FILES:
        (tmp_path / relative_path).parent.mkdir(exist_ok=True)
        (tmp_path / relative_path).write_text("not an image")
    dataset = load_dataset(tmp_path)
    assert dataset.classes == ("cats", "dogs")
    assert dataset.image_size == (7, 11)
    assert dataset.fingerprint == expected.fingerprint


@pytest.mark.filterwarnings("ignore:Left out")
def test_the_imagenet_layout_with_mixed_sizes_is_read(tmp_path):
    write_solid_images(tmp_path / "Train", get_size=lambda index: (300 + index, 500 - 20 * index))
    write_solid_images(tmp_path / "val", count=3, blue=9)
    write_solid_images(tmp_path / "test", classes=["unlabeled"])
    dataset = load_dataset(tmp_path)
    assert len(dataset.train) + len(dataset.validation) == 24
    assert dataset.test.images.shape == (6, 224, 176, 3)
    assert load_dataset(tmp_path, image_size=(9, 13)).test.images.shape == (6, 9, 13, 3)


@pytest.mark.parametrize(
    ("corrupt_directory", "message"),
    [
        (lambda root: (root / "cats" / "3.png").write_text("text"), "cannot read the image .*3.png"),
        (lambda root: truncate_file(root / "cats" / "4.png"), "cannot read the image .*4.png"),
        (lambda root: (root / "owls").mkdir(), "owls contains no image"),
    ],
)
def test_an_invalid_directory_is_rejected_with_the_offending_path(tmp_path, corrupt_directory, message):
    corrupt_directory(write_solid_images(tmp_path))
    with pytest.raises(ValueError, match=message):
        load_dataset(tmp_path)


@pytest.mark.parametrize(
    ("size_counts", "expected_size"),
    [
        ({(32, 128): 99, (32, 129): 1}, (32, 128)),
        ({(128, 32): 70, (32, 32): 30}, (128, 32)),
        ({(30, 120): 1, (32, 128): 1, (40, 160): 1}, (32, 128)),
        ({(256, 256): 99, (250, 256): 1}, (256, 256)),
        ({(3000, 4000): 9, (4000, 3000): 1}, (168, 224)),
        ({(48, 64): 6, (64, 48): 4}, (48, 48)),
    ],
)
def test_the_default_size_keeps_the_typical_aspect_ratio(size_counts, expected_size):
    sizes = np.repeat(list(size_counts), list(size_counts.values()), axis=0)
    assert compute_typical_size(sizes) == expected_size


@given(st.integers(1, 256), st.integers(1, 256))
def test_a_uniform_size_is_kept(height, width):
    assert compute_typical_size(np.array([(height, width)] * 3)) == (height, width)
