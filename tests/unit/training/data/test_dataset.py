"""The splits and the fingerprint of a data set."""

import shutil

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from divnas_tune.training import load_dataset
from tests.helpers import concatenate_images, get_split_sizes, write_noise_images

ignore_missing_class_warning = pytest.mark.filterwarnings("ignore:The .* split has no image of")


def write_npz(path, images, labels):
    np.savez(path, images=images, labels=labels)
    return path


def write_three_splits(root):
    for split_name in ("train", "val", "test"):
        for class_name in ("cat", "dog"):
            write_noise_images(root / split_name / class_name)
    return root


def count_distinct_images(images):
    return len({image.tobytes() for image in images})


def test_digits_splits_are_stratified(digits):
    assert get_split_sizes(digits) == (1294, 144, 359)
    assert np.ptp(np.bincount(digits.test.labels)) <= 3
    assert np.ptp(np.bincount(digits.validation.labels)) <= 2


def test_digits_splits_are_disjoint(digits):
    assert count_distinct_images(concatenate_images(digits)) == 1797


def test_digits_splits_are_deterministic(digits):
    assert np.array_equal(load_dataset("Digits").validation.images, digits.validation.images)


def test_drop_test_split_leaves_no_test_images(digits):
    assert len(digits.drop_test_split().test) == 0


def test_an_unknown_name_is_rejected():
    with pytest.raises(ValueError, match="unknown data set 'mnist'"):
        load_dataset("mnist")


def test_a_missing_path_is_rejected(tmp_path):
    with pytest.raises(ValueError, match="missing does not exist"):
        load_dataset(tmp_path / "missing")


@ignore_missing_class_warning
@given(st.lists(st.integers(1, 40), min_size=2, max_size=6).filter(lambda sizes: max(sizes) > 20))
def test_splitting_loses_no_image_and_keeps_every_class_in_training(tmp_path_factory, class_sizes):
    labels = np.repeat(np.arange(len(class_sizes)), class_sizes)
    images = np.arange(4 * len(labels)).reshape(-1, 2, 2)
    dataset = load_dataset(
        write_npz(tmp_path_factory.mktemp("data") / "data.npz", images, labels), flip=False
    )
    all_labels = np.concatenate([dataset.train.labels, dataset.validation.labels, dataset.test.labels])
    assert set(dataset.train.labels) == set(labels)
    assert np.bincount(all_labels).tolist() == class_sizes


@ignore_missing_class_warning
@given(st.lists(st.integers(1, 14), min_size=1, max_size=6))
def test_classes_of_three_images_are_in_every_split_and_smaller_ones_are_reported(
    tmp_path_factory, rare_sizes
):
    class_sizes = [20, *rare_sizes]
    labels = np.repeat([f"class{index}" for index in range(len(class_sizes))], class_sizes)
    images = np.random.default_rng(0).integers(0, 256, (len(labels), 4, 4), np.uint8)
    dataset = load_dataset(
        write_npz(tmp_path_factory.mktemp("rare") / "data.npz", images, labels), flip=False
    )
    covered_labels = set(dataset.train.labels) & set(dataset.validation.labels) & set(dataset.test.labels)
    is_reported = [repr(name) in dataset.describe() for name in dataset.classes]
    assert covered_labels == {label for label, size in enumerate(class_sizes) if size >= 3}
    assert is_reported == [size < 3 for size in class_sizes]


@ignore_missing_class_warning
@pytest.mark.filterwarnings("ignore:.* duplicates of images in another class")
@given(st.lists(st.tuples(st.integers(0, 59), st.integers(0, 3)), max_size=80))
def test_duplicates_stay_in_one_split_regardless_of_their_labels(tmp_path_factory, duplicates):
    pixel_values, labels = np.array([(index, index % 2) for index in range(60)] + duplicates).T
    path = write_npz(tmp_path_factory.mktemp("data") / "data.npz", pixel_values[:, None, None], labels)
    dataset = load_dataset(path, flip=False)
    splits = (dataset.train, dataset.validation, dataset.test)
    assert sum(count_distinct_images(split.images) for split in splits) == 60
    assert sum(get_split_sizes(dataset)) == len(labels)
    assert len(set(dataset.train.labels)) == len(dataset.classes)


@pytest.mark.filterwarnings("ignore:Left out")
@pytest.mark.parametrize("max_memory", [None, 0])
def test_leaked_held_out_images_are_removed(tmp_path, max_memory):
    root = write_three_splits(tmp_path / "data")
    shutil.copy(root / "test/cat/0.png", root / "train/dog/a.png")
    shutil.copy(root / "val/cat/0.png", root / "train/cat/b.png")
    shutil.copy(root / "test/dog/0.png", root / "val/dog/c.png")
    with pytest.warns(UserWarning, match="Left out 1 training images that are also test images"):
        dataset = load_dataset(root, root=tmp_path, max_memory=max_memory)
    assert get_split_sizes(dataset) == (40, 40, 40)
    assert count_distinct_images(concatenate_images(dataset)) == 120


def test_a_test_split_that_repeats_another_split_is_rejected(tmp_path):
    root = write_three_splits(tmp_path)
    with pytest.raises(ValueError, match=r"40 of the 40 test images in .* are also training images"):
        load_dataset(root / "test", test=root / "test")
    with pytest.raises(ValueError, match="are also validation images"):
        load_dataset(root / "train", test=root / "test", validation=root / "test")


@ignore_missing_class_warning
def test_any_changed_pixel_or_label_changes_the_fingerprint(tmp_path):
    images = np.random.default_rng(0).integers(1, 256, (40, 4, 4))
    labels = np.arange(40) % 2

    def compute_fingerprint(images, test_labels=(0, 1)):
        train_path = write_npz(tmp_path / "train.npz", images[2:], labels[2:])
        test_path = write_npz(tmp_path / "test.npz", images[:2], test_labels)
        return load_dataset(train_path, test=test_path, flip=False).fingerprint

    fingerprints = [compute_fingerprint(images), compute_fingerprint(images, test_labels=(1, 1))]
    for index in range(40):
        changed_images = images.copy()
        changed_images[index, 3, 3] = 0
        fingerprints.append(compute_fingerprint(changed_images))
    assert compute_fingerprint(images.copy()) == fingerprints[0]
    assert len(set(fingerprints)) == 42
