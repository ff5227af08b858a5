"""Classification of directories into splits and classes."""

import os

import numpy as np
import pytest

from divnas_tune.training import load_dataset
from tests.helpers import get_split_sizes, write_noise_images

pytestmark = pytest.mark.filterwarnings("ignore:Left out")


def write_layout(root, layout):
    """Write a directory of 20 images for each path in the space-separated `layout`. * expands to cat and dog."""
    for pattern in layout.split():
        for path in {pattern.replace("*", "cat"), pattern.replace("*", "dog")}:
            write_noise_images(root / path)
    return root


@pytest.mark.filterwarnings("ignore:The test split has no image of")
@pytest.mark.parametrize(
    ("layout", "expected_sizes"),
    [
        ("Training/* Testing/*", (36, 4, 40)),
        ("train/* val/* test/*", (40, 40, 40)),
        ("TRAIN/* Validation/*", (36, 4, 40)),
        ("train2017/* dev/* TestSet/*", (40, 40, 40)),
        ("seg_train/seg_train/* seg_test/seg_test/* seg_pred/seg_pred", (36, 4, 40)),
        ("archive/PetImages/*", (29, 3, 8)),
        ("train/* valid/* test", (36, 4, 40)),
        ("train/* test/CAT test/Dog", (36, 4, 40)),
        ("train/* test/dog", (36, 4, 20)),
        ("*/train */val */test", (40, 40, 40)),
        ("* test/*", (36, 4, 40)),
        ("*/images", (29, 3, 8)),
        ("*/images */masks", (29, 3, 8)),
        ("trainval/* test/*", (36, 4, 40)),
        ("cat/indoor cat/outdoor dog", (43, 5, 12)),
    ],
)
def test_a_common_layout_gives_the_intended_classes_and_splits(tmp_path, layout, expected_sizes):
    dataset = load_dataset(write_layout(tmp_path, layout), flip=False)
    assert dataset.classes == ("cat", "dog")
    assert get_split_sizes(dataset) == expected_sizes


@pytest.mark.parametrize("layout", ["bus train", "invalid valid", "bullet_train test_tube"])
def test_a_class_name_may_resemble_a_split_name(tmp_path, layout):
    assert load_dataset(write_layout(tmp_path, layout), flip=False).classes == tuple(layout.split())


@pytest.mark.parametrize(
    ("layout", "message"),
    [
        ("train test", "may be splits or classes.*--layout classes"),
        ("* test", "may be splits or classes"),
        ("entrenamiento/* prueba/*", "--dataset .*entrenamiento --test .*prueba.*--layout classes"),
        ("bus train/steam train/diesel", "--dataset .*train for the first, or --layout classes"),
        ("train/steam train/diesel car/suv car/van", "may be the training split"),
        ("* copy/*", "copy has a directory for each class"),
        ("val/* test/*", "no directory of training images"),
        ("train/* train_aug/* test/*", "--dataset .*train --test .*test"),
        ("train/* test", "leave it out with --dataset"),
        ("train/* test/* test_hard/*", "choose one, as in --test"),
        ("cat/train cat/test dog", "divide every class"),
    ],
)
def test_an_ambiguous_layout_is_rejected_with_the_options_that_resolve_it(tmp_path, layout, message):
    with pytest.raises(ValueError, match=message):
        load_dataset(write_layout(tmp_path, layout))
    dataset = load_dataset(tmp_path, layout="classes", flip=False)
    assert dataset.classes == tuple(sorted(os.listdir(tmp_path)))


def test_explicit_held_out_paths_replace_the_discovered_splits(tmp_path):
    root = write_layout(tmp_path, "data/train/* data/val/* data/test/* other/*") / "data"
    dataset = load_dataset(root, validation=tmp_path / "other", test=root / "val")
    assert get_split_sizes(dataset) == (40, 40, 40)
    assert f"Left out {root / 'test'}" in dataset.describe()
    assert np.array_equal(dataset.test.images, load_dataset(root).validation.images)


def test_an_explicit_held_out_directory_is_not_a_class(tmp_path):
    dataset = load_dataset(write_layout(tmp_path, "* custom/*"), test=tmp_path / "custom")
    assert dataset.classes == ("cat", "dog")
    assert get_split_sizes(dataset) == (36, 4, 40)


def test_links_are_followed_once_and_skipped_files_are_reported(tmp_path):
    root = write_layout(tmp_path, "data/* more") / "data"
    write_noise_images(root, 2)
    (root / "dog" / "scan.dcm").touch()
    for name, target in [("more", "more"), ("same", "more"), ("up", "data")]:
        (root / "dog" / name).symlink_to(tmp_path / target)
    with pytest.warns(UserWarning, match="Left out 2 images that are directly in"):
        dataset = load_dataset(root)
    assert sum(get_split_sizes(dataset)) == 60
    assert "43 training, 5 validation and 12 test images" in dataset.describe()
    assert "(.dcm)" in dataset.describe()
    assert "same: a symbolic link" in dataset.describe()


@pytest.mark.parametrize("link", ["test", "train/bird", "train/cat/more", "train/cat/a.png"])
def test_a_broken_link_is_rejected(tmp_path, link):
    (write_layout(tmp_path, "train/*") / link).symlink_to(tmp_path / "unmounted")
    with pytest.raises(ValueError, match=f"{link} is a broken symbolic link"):
        load_dataset(tmp_path)
