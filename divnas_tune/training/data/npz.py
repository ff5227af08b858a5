"""Reading of a user's .npz file in chunks, so that it may be larger than memory."""

import math
import zipfile
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, NamedTuple

import numpy as np
from numpy.lib import format as npy_format

from divnas_tune.training.data.cache import ImageArray, ImageCache, build_file_key
from divnas_tune.training.data.labels import LabeledImages
from divnas_tune.training.data.pixel_range import MAX_PIXEL_MAGNITUDE

MAX_COLOR_CHANNELS = 4
VALUES_PER_CHUNK = 1 << 22

LayoutPredicate = Callable[[tuple[int, ...]], bool]
"""A function that returns whether an image of the given shape has its channel axis first."""


class _ArrayHeader(NamedTuple):
    """The header of an .npy file."""

    shape: tuple[int, ...]
    is_column_major: bool
    dtype: np.dtype


def has_channels_first(image_shape: tuple[int, ...]) -> bool:
    """Return whether the first of the three axes of `image_shape` is the channel axis.

    The channel axis is short, or else it is the one that differs from two equal sides. Raise ValueError if neither
    rule applies.
    """
    first, middle, last = image_shape
    if last <= MAX_COLOR_CHANNELS:
        return first < last == middle
    if first <= MAX_COLOR_CHANNELS or (first == middle) != (middle == last):
        return first != middle
    raise ValueError(
        f"its images of shape {image_shape} may have {first} channels or {last}; "
        "pass --layout channels-first or --layout channels-last"
    )


def read_npz(path: Path, cache: ImageCache, is_channels_first: LayoutPredicate) -> LabeledImages:
    """Read the arrays images, labels and optionally classes from `path`, and store the images in `cache`.

    `is_channels_first` determines the axis order of images that have three axes.
    """
    if not zipfile.is_zipfile(path):
        raise ValueError(
            f"{path} is not a complete .npz file; write it with numpy.savez(path, images=..., labels=...)"
        )
    try:
        with zipfile.ZipFile(path) as archive:
            members = {name.removesuffix(".npy").lower(): name for name in archive.namelist()}
            if not {"images", "labels"} <= members.keys():
                raise ValueError(
                    f"it must contain arrays named images and labels, but has {', '.join(members) or 'none'}"
                )
            labels, one_hot_width = _parse_labels(_read_array(archive, members["labels"]))
            class_names: tuple[str, ...] = ()
            if "classes" in members:
                class_names = tuple(_read_array(archive, members["classes"]).astype(str).ravel().tolist())
            images = _read_images(
                archive, members["images"], len(labels), cache, build_file_key(path), is_channels_first
            )
        if len(set(class_names)) < len(class_names):
            raise ValueError("it gives two classes the same name; make each of `classes` distinct")
        return LabeledImages(str(path), images, labels, class_names, one_hot_width=one_hot_width)
    except (ValueError, zipfile.BadZipFile, zlib.error, EOFError, MemoryError) as error:
        hint = "; save names as a string array, with .astype(str)" if "pickle" in str(error) else ""
        raise ValueError(f"cannot read {path}: {error}{hint}") from error


def _read_images(
    archive: zipfile.ZipFile,
    member: str,
    label_count: int,
    cache: ImageCache,
    file_key: str,
    is_channels_first: LayoutPredicate,
) -> ImageArray:
    """Return the array `member` with its channels last, as uint8 if that is lossless and otherwise as float32."""
    header = _read_validated_header(archive, member)
    _check_image_header(header, label_count)
    axes = (0, 1, 2, 3)
    if len(header.shape) == 3:
        header = header._replace(shape=(*header.shape, 1))
    elif is_channels_first(header.shape[1:]):
        axes = (0, 2, 3, 1)
    dtype = np.dtype(np.uint8 if _fits_uint8(archive, member, header) else np.float32)

    def read_converted_chunks() -> Iterator[np.ndarray]:
        start = 0
        for chunk in _read_raw_chunks(archive, member, header):
            chunk = chunk.transpose(axes).astype(dtype, copy=False)
            if dtype == np.float32:
                _check_pixels_finite(chunk, start)
            start += len(chunk)
            yield chunk

    shape = tuple(header.shape[axis] for axis in axes)
    return cache.store_images(read_converted_chunks, shape, dtype, lambda: f"({file_key}, {axes!r})")


def _read_raw_chunks(archive: zipfile.ZipFile, member: str, header: _ArrayHeader) -> Iterator[np.ndarray]:
    """Yield the array `member` in chunks along its first axis, with the shape and dtype in `header`."""
    if header.is_column_major:  # Each image is spread over the whole array.
        yield _read_array(archive, member).reshape(header.shape)
        return
    image_count, *image_shape = header.shape
    values_per_image = math.prod(image_shape)
    images_per_chunk = max(1, VALUES_PER_CHUNK // values_per_image)
    with archive.open(member) as file:
        _read_header(file)
        for start in range(0, image_count, images_per_chunk):
            chunk_size = min(images_per_chunk, image_count - start)
            content = file.read(chunk_size * values_per_image * header.dtype.itemsize)
            yield np.frombuffer(content, header.dtype).reshape(chunk_size, *image_shape)


def _fits_uint8(archive: zipfile.ZipFile, member: str, header: _ArrayHeader) -> bool:
    """Return whether the array `member` holds only booleans or integers from 0 to 255."""
    if header.dtype in (np.uint8, bool):
        return True
    if header.dtype.kind == "f":
        return False
    return all(chunk.min() >= 0 and chunk.max() <= 255 for chunk in _read_raw_chunks(archive, member, header))


def _check_image_header(header: _ArrayHeader, label_count: int) -> None:
    if len(header.shape) not in (3, 4) or not math.prod(header.shape) or header.dtype.kind not in "buif":
        raise ValueError(
            f"it has images of shape {header.shape} and type {header.dtype}; they must be numbers "
            "of shape (count, height, width), with an axis for channels if they have color"
        )
    if header.shape[0] != label_count:
        raise ValueError(f"it has {header.shape[0]} images but {label_count} labels; each image needs one")


def _check_pixels_finite(chunk: np.ndarray, start: int) -> None:
    """Raise ValueError if `chunk`, whose first image has the index `start`, has an invalid pixel."""
    invalid_indices = np.flatnonzero(~(np.abs(chunk) < MAX_PIXEL_MAGNITUDE).all(axis=(1, 2, 3)))
    if len(invalid_indices):
        raise ValueError(
            f"image {start + invalid_indices[0]} of it contains NaN, an infinity or a no-data marker; "
            "remove or repair that image"
        )


def _read_array(archive: zipfile.ZipFile, member: str) -> np.ndarray:
    """Read the whole array `member` into memory."""
    _read_validated_header(archive, member)
    with archive.open(member) as file:
        return npy_format.read_array(file, allow_pickle=False)


def _read_validated_header(archive: zipfile.ZipFile, member: str) -> _ArrayHeader:
    """Return the header of `member`. Raise ValueError if its shape needs more bytes than the member has."""
    with archive.open(member) as file:
        header = _read_header(file)
    stored_bytes = archive.getinfo(member).file_size
    if not header.dtype.hasobject and math.prod(header.shape) * max(1, header.dtype.itemsize) > stored_bytes:
        raise ValueError(
            f"{member} declares the shape {header.shape} but has only {stored_bytes:,} bytes; save the file again"
        )
    return header


def _read_header(file: IO[bytes]) -> _ArrayHeader:
    """Read the header of the .npy `file`, which leaves its position at the start of the data."""
    if npy_format.read_magic(file) == (1, 0):
        return _ArrayHeader(*npy_format.read_array_header_1_0(file))
    return _ArrayHeader(*npy_format.read_array_header_2_0(file))


def _parse_labels(labels: np.ndarray) -> tuple[np.ndarray, int]:
    """Return an integer or a name for each image, and the column count of one-hot `labels` or else 0."""
    one_hot_width = 0
    if labels.ndim == 2 and labels.shape[1] == 1:
        labels = labels[:, 0]
    if labels.ndim == 2 and np.isin(labels, (0, 1)).all() and (labels.sum(axis=1) == 1).all():
        one_hot_width = labels.shape[1]
        labels = labels.argmax(axis=1)
    if labels.ndim != 1:
        raise ValueError(f"it has labels of shape {labels.shape}; give each image one class")
    if labels.dtype.kind in "SU":
        return np.char.strip(labels.astype(str)), 0
    if labels.dtype.kind not in "buif" or not (np.isfinite(labels) & (labels == labels.round())).all():
        raise ValueError("its labels must be integers or names")
    return labels.astype(np.int64), one_hot_width
