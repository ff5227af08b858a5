"""Data sets whose classes come from CSV label files."""

import csv
import io
import zlib
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from divnas_tune.training import load_dataset

CLASSES = ("ant", "bee", "cat")


def write_images(root, relative_paths):
    for relative_path in relative_paths:
        (root / relative_path).parent.mkdir(parents=True, exist_ok=True)
        rng = np.random.RandomState(zlib.crc32(relative_path.encode()))
        Image.fromarray(rng.randint(0, 256, (6, 6)).astype(np.uint8)).save(root / relative_path)


def build_rows(directory, count=30, prefix="photo"):
    """Return the relative path and the label of each of `count` images in `directory`."""
    return [(f"{directory}/{prefix}{index}.png", CLASSES[index % 3]) for index in range(count)]


def write_table(path, rows, header=("image", "label"), **dialect):
    buffer = io.StringIO()
    csv.writer(buffer, **dialect).writerows([header, *rows] if header else rows)
    path.write_text(buffer.getvalue(), newline="")
    return path


def write_dataset(root, rows, name="labels.csv"):
    write_images(root, [path for path, _ in rows])
    return write_table(root / name, rows)


def get_labels_by_pixels(dataset):
    splits = dataset.train, dataset.validation, dataset.test
    return {
        image.tobytes(): dataset.classes[label]
        for split in splits
        for image, label in zip(split.images, split.labels, strict=True)
    }


def get_expected_labels(root, rows):
    return {np.asarray(Image.open(root / path)).tobytes(): label for path, label in rows}


def get_test_pixels(dataset):
    return {image.tobytes() for image in dataset.test.images}


def encode_one_hot(label):
    return [1 if label == name else 0 for name in CLASSES]


SHARD_ROWS = build_rows("images_part_1") + build_rows("images_part_2", prefix="scan")


@pytest.fixture(scope="module")
def shard_root(tmp_path_factory):
    """A directory with the images of `SHARD_ROWS`, and no label file."""
    root = tmp_path_factory.mktemp("shards")
    write_images(root, [path for path, _ in SHARD_ROWS])
    return root


@pytest.fixture(scope="module")
def shard_fingerprint(shard_root, tmp_path_factory):
    """The fingerprint of `shard_root` with a label file in the plainest format."""
    path = write_table(tmp_path_factory.mktemp("labels") / "labels.csv", SHARD_ROWS)
    return load_dataset(shard_root, labels=path, flip=False).fingerprint


def test_a_label_file_beside_shards_gives_each_image_its_class(tmp_path):
    write_dataset(tmp_path, SHARD_ROWS)
    dataset = load_dataset(tmp_path)
    assert get_labels_by_pixels(dataset) == get_expected_labels(tmp_path, SHARD_ROWS)
    assert f"The labels come from {tmp_path / 'labels.csv'}." in dataset.notes


REFERENCE_FORMATS = [
    lambda path: path,
    lambda path: path.replace("/", "\\"),
    lambda path: f"./{path}".upper(),
    lambda path: f"/mnt/elsewhere/{path}",
    lambda path: path.rpartition("/")[2],
    lambda path: path.rpartition("/")[2].removesuffix(".png"),
]


@settings(max_examples=40)
@given(
    format_reference=st.sampled_from(REFERENCE_FORMATS),
    delimiter=st.sampled_from(",;\t|"),
    header=st.sampled_from([None, ("image", "label"), (" File Name ", "CLASS"), ("Bild", "Tierart")]),
    column_step=st.sampled_from([1, -1]),
    title=st.sampled_from(["", "Labels, checked in May\n\n", "\ufeff"]),
    rng=st.randoms(use_true_random=False),
)
def test_every_format_of_a_label_file_gives_the_same_dataset(
    shard_root,
    shard_fingerprint,
    tmp_path_factory,
    format_reference,
    delimiter,
    header,
    column_step,
    title,
    rng,
):
    rows = [(format_reference(path), label)[::column_step] for path, label in SHARD_ROWS] + [("", "")]
    rng.shuffle(rows)
    if header is not None:
        header = header[::column_step]
    path = write_table(tmp_path_factory.mktemp("labels") / "labels.csv", rows, header, delimiter=delimiter)
    path.write_text(title + path.read_text())
    assert load_dataset(shard_root, labels=path, flip=False).fingerprint == shard_fingerprint


@pytest.mark.parametrize(
    ("header", "build_row"),
    [
        (("lesion_id", "image_id", "dx", "age"), lambda path, label: ("HAM_1", path, label, len(path))),
        (("image", *CLASSES), lambda path, label: (path, *map(float, encode_one_hot(label)))),
        (("image", "class_id", "class_name"), lambda path, label: (path, CLASSES.index(label), label)),
        (("", "image", "kind"), lambda path, label: (len(path), path, label)),
        (("image", "label"), lambda path, label: (path, label.upper() if "7" in path else f" {label}")),
    ],
)
def test_the_label_column_is_detected(shard_root, tmp_path, header, build_row):
    path = write_table(tmp_path / "labels.csv", [build_row(*row) for row in SHARD_ROWS], header)
    dataset = load_dataset(shard_root, labels=path)
    assert get_labels_by_pixels(dataset) == get_expected_labels(shard_root, SHARD_ROWS)


def test_numeric_image_names_are_distinguished_from_numeric_labels_and_row_numbers(tmp_path):
    rows = [(f"images/{number:04}.png", str(number % 3)) for number in range(1, 31)]
    write_images(tmp_path, [path for path, _ in rows])
    table = [
        (index, f"{int(label):.18e}" if index % 2 else f"{label}.0", index + 1)
        for index, (_, label) in enumerate(rows)
    ]
    write_table(tmp_path / "train.csv", table, ("", "label", "id"))
    assert get_labels_by_pixels(load_dataset(tmp_path)) == get_expected_labels(tmp_path, rows)


def write_numbered_images(root, header, build_row):
    """Write 0.png to 59.png, and a label file that lists them in reverse. Return their paths and labels."""
    numbers = range(59, -1, -1)
    rows = [(f"{number}.png", CLASSES[number % 3]) for number in numbers]
    write_images(root, [path for path, _ in rows])
    table = [(*build_row(index, number), CLASSES[number % 3]) for index, number in enumerate(numbers)]
    write_table(root / "labels.csv", table, header)
    return rows


@pytest.mark.parametrize(
    ("header", "column_names"),
    [
        (("id", "number", "label"), "'id' and 'number'"),
        (("", "number", "label"), "'' and 'number'"),
        (("name", "image_id", "label"), "'name' and 'image_id'"),
        (None, "1 and 2"),
    ],
)
@pytest.mark.parametrize("is_explicit", [False, True])
def test_two_columns_that_match_different_images_are_rejected(tmp_path, header, column_names, is_explicit):
    write_numbered_images(tmp_path, header, lambda index, number: (index, number))
    labels = tmp_path / "labels.csv" if is_explicit else None
    with pytest.raises(ValueError, match=f"the columns {column_names} of .* name the correct column 'image'"):
        load_dataset(tmp_path, labels=labels, label_column="label" if header else "3")


def test_conflicting_image_columns_are_rejected_without_any_option(tmp_path):
    write_numbered_images(tmp_path, ("id", "number", "label"), lambda index, number: (index, number))
    with pytest.raises(ValueError, match="the columns 'id' and 'number' of"):
        load_dataset(tmp_path)


@pytest.mark.parametrize(
    ("header", "build_row"),
    [
        (("id", "image", "label"), lambda index, number: (index, number)),
        (("#", "image", "label"), lambda index, number: (index, number)),
        (("id", "number", "label"), lambda index, number: (index, f"{number}.png")),
        (("id", "number", "label"), lambda index, number: (number, f"{number:03}")),
    ],
    ids=["image header", "image header after #", "extensions", "columns agree"],
)
def test_two_matching_columns_are_accepted_if_the_image_is_unambiguous(tmp_path, header, build_row):
    rows = write_numbered_images(tmp_path, header, build_row)
    assert get_labels_by_pixels(load_dataset(tmp_path)) == get_expected_labels(tmp_path, rows)


@pytest.mark.filterwarnings("ignore:Left out")
def test_conflicting_columns_in_an_unrelated_file_do_not_affect_class_directories(tmp_path):
    write_images(tmp_path, [f"{name}/{index}.png" for name in CLASSES for index in range(20)])
    write_table(
        tmp_path / "log.csv", [(index, index + 1, 1 / (index + 2)) for index in range(19)], ("a", "b", "loss")
    )
    assert load_dataset(tmp_path).classes == CLASSES


def test_an_ambiguous_label_column_has_to_be_named(shard_root, tmp_path):
    table = [(path, label, len(path)) for path, label in SHARD_ROWS]
    path = write_table(tmp_path / "labels.csv", table, ("image", "kind", "grade"))
    with pytest.raises(ValueError, match=r"--label-column. Its columns are 'image', 'kind', 'grade'"):
        load_dataset(shard_root, labels=path)
    assert load_dataset(shard_root, labels=path, label_column="Kind").classes == CLASSES


@pytest.mark.parametrize("arrangement", ["column", "directories", "files", "option"])
def test_user_defined_splits_are_kept(tmp_path, arrangement):
    is_flat = arrangement in ("column", "files")
    train_rows = build_rows("images" if is_flat else "train")
    test_rows = build_rows("images", 9, "scan") if is_flat else build_rows("test", 9)
    write_images(tmp_path, [path for path, _ in train_rows + test_rows])
    if arrangement == "column":
        table = [(*row, "Train") for row in train_rows] + [(*row, "test") for row in test_rows]
        write_table(tmp_path / "labels.csv", table, ("image", "label", "set"))
    else:
        for name, rows in [("train", train_rows), ("test", test_rows)]:
            directory = tmp_path / name if arrangement == "option" else tmp_path
            write_table(directory / f"{name}.csv", [(path.partition("/")[2], label) for path, label in rows])
    if arrangement == "option":
        dataset = load_dataset(tmp_path / "train", test=tmp_path / "test")
    else:
        dataset = load_dataset(tmp_path)
    assert get_test_pixels(dataset) == get_expected_labels(tmp_path, test_rows).keys()
    assert get_labels_by_pixels(dataset) == get_expected_labels(tmp_path, train_rows + test_rows)


@pytest.mark.filterwarnings("ignore:Left out")
def test_a_competitions_unlabeled_test_images_are_left_out(tmp_path):
    rows = build_rows("train")
    test_rows = build_rows("test", prefix="scan")
    write_dataset(tmp_path, rows, "train.csv")
    write_dataset(tmp_path, test_rows, "sample_submission.csv")
    write_table(tmp_path / "test.csv", [(path,) for path, _ in test_rows], ("image",))
    assert get_labels_by_pixels(load_dataset(tmp_path)) == get_expected_labels(tmp_path, rows)


def test_a_flat_validation_directory_is_read_beside_class_directories(tmp_path):
    rows = build_rows("val", 12)
    write_dataset(tmp_path, rows)
    write_images(tmp_path, [f"train/{name}/{index}.png" for name in CLASSES for index in range(10)])
    dataset = load_dataset(tmp_path)
    assert dataset.classes == CLASSES
    assert get_test_pixels(dataset) == get_expected_labels(tmp_path, rows).keys()


def test_the_tiny_imagenet_layout_leaves_out_its_unlabeled_test_directory(tmp_path):
    validation_rows = build_rows("val/images", 12, prefix="val_")
    write_images(
        tmp_path, [f"train/{name}/images/{name}_{index}.png" for name in CLASSES for index in range(10)]
    )
    write_images(
        tmp_path, [path for path, _ in validation_rows + build_rows("test/images", 9, prefix="test_")]
    )
    table = [(path.rpartition("/")[2], label, 0, 32, 44, 62) for path, label in validation_rows]
    labels = write_table(tmp_path / "val" / "val_annotations.txt", table, header=None, delimiter="\t")
    with pytest.warns(
        UserWarning, match=f"Left out {tmp_path / 'test'}: its images have no class directories"
    ):
        dataset = load_dataset(tmp_path, labels=labels, label_column="2")
    assert dataset.classes == CLASSES
    assert len(dataset.train) + len(dataset.validation) == 30
    assert get_test_pixels(dataset) == get_expected_labels(tmp_path, validation_rows).keys()


@pytest.mark.filterwarnings("ignore:Left out")
@pytest.mark.parametrize(
    ("header", "build_value", "row_count"),
    [
        (("image", "exposure"), lambda path: len(path) / 8, 36),
        (("image", "label"), lambda path: CLASSES.index(path[:3]), 36),
        (("image", "label"), lambda path: "wasp", 4),
    ],
)
def test_class_directories_take_precedence_over_metadata_and_redundant_or_partial_labels(
    tmp_path, header, build_value, row_count
):
    paths = [f"{name}/{index}.png" for name in CLASSES for index in range(12)]
    write_images(tmp_path, paths)
    expected = load_dataset(tmp_path).fingerprint
    write_table(tmp_path / "notes.csv", [(path, build_value(path)) for path in paths[:row_count]], header)
    assert load_dataset(tmp_path).fingerprint == expected


def test_missing_images_and_missing_labels_get_one_warning_each(tmp_path):
    write_dataset(tmp_path, build_rows("images"))
    (tmp_path / "images" / "photo0.png").unlink()
    write_images(tmp_path, ["images/extra.png"])
    with pytest.warns(UserWarning) as warning_records:
        load_dataset(tmp_path)
    messages = [str(record.message) for record in warning_records]
    assert ["photo0" in message for message in messages] == [True, False]
    assert ["extra" in message for message in messages] == [False, True]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"image,label\nimages_part_1/photo0.png,ant\nphoto0.png,bee", "has the labels 'ant' and 'bee'"),
        (b"image,label\nother.png,ant", "no column of .* names the data set's images"),
        (b"", "no column of"),
        (b"image,label,age\nphoto0.png,,3\nphoto1.png,NaN,4", "label column of .* is empty"),
        (b"image\nphoto0.png", "no single label column"),
        ("image,label\nphoto0.png,bee".encode("utf-16"), "save it as CSV in UTF-8"),
        (b"\n".join(b"photo%d.png,%d.5" % (index, index) for index in range(30)), "labels must be classes"),
    ],
)
def test_an_invalid_label_file_is_rejected_with_the_cause(shard_root, tmp_path, content, message):
    (tmp_path / "labels.csv").write_bytes(content)
    with pytest.raises(ValueError, match=message):
        load_dataset(shard_root, labels=tmp_path / "labels.csv")


def test_a_reference_that_matches_two_images_is_rejected(tmp_path):
    write_images(tmp_path, [path for path, _ in build_rows("part_1") + build_rows("part_2")])
    write_table(
        tmp_path / "labels.csv", [(path.partition("/")[2], label) for path, label in build_rows("part_1")]
    )
    with pytest.raises(ValueError, match="list each image with its directory"):
        load_dataset(tmp_path)


@pytest.mark.filterwarnings("ignore:Left out")
@pytest.mark.parametrize("header", [("", "image_id", "label"), ("id", "image", "label")])
def test_row_numbers_and_images_of_another_split_do_not_receive_labels(tmp_path, header):
    rows = build_rows("train", prefix="")[::-1]
    write_images(tmp_path, [path for path, _ in rows[1:] + build_rows("test", prefix="")])
    table = [(number, Path(path).stem, label) for number, (path, label) in enumerate(rows)]
    write_table(tmp_path / "train.csv", table, header)
    assert get_labels_by_pixels(load_dataset(tmp_path)) == get_expected_labels(tmp_path, rows[1:])


def test_only_an_unambiguous_label_column_overrides_directories(tmp_path):
    rows = build_rows("north") + build_rows("south")
    write_dataset(tmp_path, rows)
    assert load_dataset(tmp_path).classes == CLASSES
    write_table(tmp_path / "labels.csv", rows, ("image", "grade"))
    with pytest.raises(ValueError, match=r"pass it as --labels.*--layout classes"):
        load_dataset(tmp_path)


def test_an_explicit_training_file_is_combined_with_a_discovered_one_hot_test_file(tmp_path):
    labels = write_dataset(tmp_path, build_rows("train"), "train.csv")
    write_images(tmp_path, [path for path, _ in build_rows("test", 9)])
    table = [(path, *encode_one_hot(label)) for path, label in build_rows("test", 9)]
    write_table(tmp_path / "test.csv", table, ("image", *CLASSES))
    assert len(load_dataset(tmp_path, labels=labels).test) == 9
