"""Reading of .npz files, and the encoding of their labels."""

import zipfile

import numpy as np
import pytest

from divnas_tune.training import load_dataset

IMAGES = np.random.default_rng(0).integers(0, 256, (60, 6, 9, 3), dtype=np.uint8)
LABELS = np.arange(60) % 3
CLASS_NAMES = np.array(["ant", "bee", "cat"])

ignore_missing_class_warning = pytest.mark.filterwarnings("ignore:The .* split has no image of")


def write_npz(directory, name="data.npz", **arrays):
    """Write `IMAGES` and `LABELS`, overridden by `arrays`. An array that is None is omitted."""
    arrays = {"images": IMAGES, "labels": LABELS, **arrays}
    np.savez(directory / name, **{key: array for key, array in arrays.items() if array is not None})
    return directory / name


def standardize_training_images(dataset):
    return (dataset.train.images - np.array(dataset.mean)) / dataset.std


@pytest.mark.parametrize(
    "arrays",
    [
        {"images": IMAGES.transpose(0, 3, 1, 2)},
        {"images": IMAGES.astype(np.int64)},
        {"images": IMAGES / 255},
        {"images": (IMAGES - 100.0).astype(np.float16)},
        {"labels": LABELS * 10 - 5},
        {"labels": LABELS.astype(float)[:, None]},
        {"labels": np.eye(3)[LABELS]},
        {"labels": CLASS_NAMES[LABELS]},
        {"labels": CLASS_NAMES.astype(bytes)[LABELS]},
        {"labels": LABELS + 1, "classes": CLASS_NAMES},
    ],
)
def test_equivalent_arrays_give_the_same_dataset(tmp_path, arrays):
    expected = load_dataset(write_npz(tmp_path), flip=False)
    actual = load_dataset(write_npz(tmp_path, "variant.npz", **arrays))
    assert np.array_equal(actual.train.labels, expected.train.labels)
    np.testing.assert_allclose(
        standardize_training_images(actual), standardize_training_images(expected), atol=1e-4
    )


@pytest.mark.parametrize(
    ("stored_shape", "layout", "expected_shape"),
    [
        ((9, 6, 6), None, (6, 6, 9)),
        ((6, 6, 9), None, (6, 6, 9)),
        ((6, 7, 9), "channels-last", (6, 7, 9)),
        ((6, 7, 9), "channels-first", (7, 9, 6)),
    ],
)
def test_a_long_channel_axis_is_inferred_from_equal_sides_or_layout(
    tmp_path, stored_shape, layout, expected_shape
):
    images = np.random.default_rng(0).random((60, *stored_shape))
    dataset = load_dataset(write_npz(tmp_path, images=images), layout=layout)
    assert dataset.train.images.shape[1:] == expected_shape


@ignore_missing_class_warning
@pytest.mark.parametrize(
    ("train_names", "test_names"), [(CLASS_NAMES, None), (None, CLASS_NAMES), (CLASS_NAMES, CLASS_NAMES)]
)
def test_a_test_file_with_fewer_classes_keeps_their_indices(tmp_path, train_names, test_names):
    test_path = write_npz(
        tmp_path, "test.npz", images=255 - IMAGES, labels=np.full(60, 2), classes=test_names
    )
    dataset = load_dataset(write_npz(tmp_path, classes=train_names), test=test_path, flip=False)
    assert set(dataset.test.labels) == {2}


@ignore_missing_class_warning
@pytest.mark.parametrize("first_label", [0, 1, 10])
@pytest.mark.parametrize("held_out_classes", [[0, 1], [1], [1, 2], [0, 1, 2]])
@pytest.mark.parametrize("has_class_names", [False, True])
def test_held_out_labels_follow_the_numbering_of_the_training_file(
    tmp_path, first_label, held_out_classes, has_class_names
):
    names = np.array(["fox", "ant", "bee"])
    labels = np.resize(held_out_classes, 60)
    train_path = write_npz(tmp_path, labels=LABELS + first_label, classes=names)
    held_out_path = write_npz(
        tmp_path,
        "held_out.npz",
        images=255 - IMAGES,
        labels=labels + first_label,
        classes=names if has_class_names else None,
    )
    for split_name in ("test", "validation"):
        dataset = load_dataset(train_path, flip=False, **{split_name: held_out_path})
        split = getattr(dataset, split_name)
        assert [dataset.classes[label] for label in split.labels] == names[labels].tolist()


@ignore_missing_class_warning
def test_one_hot_test_labels_are_indices_into_the_training_classes(tmp_path):
    test_path = write_npz(tmp_path, "test.npz", images=255 - IMAGES[:2], labels=np.eye(3)[[1, 2]])
    dataset = load_dataset(write_npz(tmp_path, labels=LABELS + 1), test=test_path)
    assert [dataset.classes[label] for label in dataset.test.labels] == ["2", "3"]


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"labels": LABELS[1:]}, "60 images but 59 labels"),
        ({"labels": LABELS * 0}, "only the class '0'"),
        ({"labels": LABELS / 2}, "integers or names"),
        ({"labels": LABELS.astype(object)}, "string array"),
        ({"images": IMAGES.reshape(60, -1)}, "images of shape"),
        ({"images": np.where(np.arange(60)[:, None, None, None] == 7, np.nan, IMAGES)}, "image 7 of"),
        ({"images": np.full_like(IMAGES, 7)}, "every pixel of .* is 7"),
        ({"images": np.zeros((60, 28, 32, 100), bool)}, "may have 28 channels or 100; pass --layout"),
        (
            {"labels": LABELS + 5, "classes": ["ant", "bee"]},
            "names 2 classes, but its labels run from 5 to 7",
        ),
        ({"images": IMAGES[:3], "labels": LABELS[:3]}, "too few"),
        ({"images": None, "labels": None, "x": IMAGES, "y": LABELS}, "but has x, y"),
    ],
)
def test_invalid_arrays_are_rejected_with_the_file_name_and_cause(tmp_path, arrays, message):
    with pytest.raises(ValueError, match=message) as error:
        load_dataset(write_npz(tmp_path, **arrays))
    assert "data.npz" in str(error.value)


def test_a_truncated_file_is_rejected(tmp_path):
    path = write_npz(tmp_path)
    path.write_bytes(path.read_bytes()[:500])
    with pytest.raises(ValueError, match=r"not a complete \.npz"):
        load_dataset(path)


@pytest.mark.parametrize("corrupt_name", ["images", "labels"])
def test_a_header_that_declares_more_data_than_is_stored_is_rejected(tmp_path, corrupt_name):
    with zipfile.ZipFile(tmp_path / "data.npz", "w") as archive:
        for name, array in [("images", IMAGES), ("labels", LABELS)]:
            header = np.lib.format.header_data_from_array_1_0(array)
            if name == corrupt_name:
                header["shape"] = (10**12, *array.shape[1:])
            with archive.open(f"{name}.npy", "w") as file:
                np.lib.format.write_array_header_1_0(file, header)
                file.write(array.tobytes())
    with pytest.raises(ValueError, match=f"data.npz: {corrupt_name}.npy declares the shape"):
        load_dataset(tmp_path / "data.npz")


@pytest.mark.parametrize(
    ("train_arrays", "test_arrays", "message"),
    [
        ({}, {"labels": LABELS + 1}, "class '3', which the training images lack"),
        ({}, {"images": IMAGES / 255}, "save both the same way"),
        ({"images": IMAGES / 255}, {"images": IMAGES.astype(float)}, "scale both the same way"),
    ],
)
def test_a_test_file_that_is_incompatible_with_training_is_rejected(
    tmp_path, train_arrays, test_arrays, message
):
    with pytest.raises(ValueError, match=message):
        load_dataset(write_npz(tmp_path, **train_arrays), test=write_npz(tmp_path, "test.npz", **test_arrays))
