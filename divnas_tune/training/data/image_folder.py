"""Reading of image files of any size, format and bit depth into one array."""

import os
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import NamedTuple

import numpy as np

from divnas_tune.training.data.cache import ImageCache, build_file_key
from divnas_tune.training.data.image_io import FilePath, ImageMetadata, read_image, read_metadata
from divnas_tune.training.data.labels import LabeledImages
from divnas_tune.training.data.messages import LoadMessages
from divnas_tune.training.data.pixel_range import EIGHT_BIT, PixelRange, infer_white_level

MAX_DEFAULT_SIDE = 224
"""Larger images are scaled down by default until their longer side has this length."""
MAX_NATIVE_SIDE = 256
"""Images that share a size keep it up to this length, instead of `MAX_DEFAULT_SIDE`."""
CHUNK_SIZE = 128
MAX_SERIAL_SIDE = 96
MAX_SERIAL_FILE_BYTES = 16_000
"""Images within this and `MAX_SERIAL_SIDE` spend their time in Python, where threads only contend for the GIL."""


class ImageDecoder(NamedTuple):
    """A function with the signature of `read_image`, and the name by which cache keys identify it."""

    decode: Callable[[FilePath, Sequence[int], int, PixelRange], np.ndarray]
    cache_name: str
    """Existing cache files depend on this string. Change it only if `decode` returns other pixels."""


DEFAULT_DECODER = ImageDecoder(read_image, cache_name="read_picture")


class ImageStatistics(NamedTuple):
    """The sizes of a set of image files, and the format that can represent all of them."""

    sizes: np.ndarray
    """The height and width of each image, with shape (image_count, 2)."""
    channel_count: int
    pixel_range: PixelRange


def scan_images(paths: Sequence[str], messages: LoadMessages) -> ImageStatistics:
    """Return the statistics of the files at `paths`, and add to `messages` what is left out or rescaled."""
    metadata = [entry for chunk in _map_in_chunks(read_metadata, paths) for entry in chunk]
    multipage_paths = [path for path, entry in zip(paths, metadata, strict=True) if entry.is_multipage]
    if multipage_paths:
        messages.add_warning(
            f"Left out all pages but the first of {len(multipage_paths):,} files, such as {multipage_paths[0]}."
        )
    return ImageStatistics(
        sizes=np.array([(entry.height, entry.width) for entry in metadata]),
        channel_count=max(entry.channel_count for entry in metadata),
        pixel_range=_choose_pixel_range(metadata, messages),
    )


def read_labeled_images(
    origin: str,
    files_by_class: Mapping[str, Sequence[str]],
    cache: ImageCache,
    image_shape: tuple[int, ...],
    pixel_range: PixelRange,
    decoder: ImageDecoder = DEFAULT_DECODER,
) -> LabeledImages:
    """Decode `files_by_class` with `decoder` to `image_shape` and `pixel_range`, and store them in `cache`.

    `image_shape` is (height, width, channels), and `origin` names the source in messages.
    """
    paths = [path for class_paths in files_by_class.values() for path in class_paths]
    height, width, channel_count = image_shape

    def build_source_key() -> str:
        file_keys = ", ".join(map(build_file_key, paths))
        return f"([{file_keys}], {pixel_range.build_cache_key()}, {decoder.cache_name!r})"

    images = cache.store_images(
        partial(read_image_chunks, paths, (height, width), channel_count, pixel_range, decoder),
        (len(paths), *image_shape),
        np.dtype(np.uint8 if pixel_range.kind == EIGHT_BIT else np.float32),
        build_source_key,
    )
    labels = np.repeat(list(files_by_class), list(map(len, files_by_class.values())))
    return LabeledImages(origin, images, labels, pixel_range=pixel_range)


def read_image_chunks(
    paths: Sequence[FilePath],
    image_size: Sequence[int],
    channel_count: int,
    pixel_range: PixelRange | None = None,
    decoder: ImageDecoder = DEFAULT_DECODER,
) -> Iterator[np.ndarray]:
    """Decode `paths` with `decoder` into arrays of shape (at most `CHUNK_SIZE`, *image_size, channel_count).

    The values are converted to `pixel_range`, which is 8-bit by default.
    """
    if channel_count not in (1, 3):
        raise ValueError(
            f"image files have 1 or 3 channels, but {channel_count} are needed; use an .npz file"
        )
    target_range = pixel_range or PixelRange()

    def decode_file(path: FilePath) -> np.ndarray:
        return decoder.decode(path, image_size, channel_count, target_range)

    chunks = _map_in_chunks(decode_file, paths, should_force_threads=max(image_size) > MAX_SERIAL_SIDE)
    return map(np.stack, chunks)


def compute_typical_size(sizes: np.ndarray) -> tuple[int, int]:
    """Return the default height and width for images of `sizes`, with shape (image_count, 2).

    The logarithm of the aspect ratio is the mean of its tertiles. A minority of outliers does not move it, and an
    even mixture of portraits and landscapes gives a square, which crops both equally. Large sizes are scaled down.
    """
    heights, widths = sizes.T
    aspect_ratio = np.exp(np.quantile(np.log(widths / heights), [1 / 3, 2 / 3]).mean())
    height = np.median(np.minimum(heights, widths / aspect_ratio))
    size = np.array([height, height * aspect_ratio]).round(6)
    return limit_image_size(size, is_native=(sizes == size).all(axis=1).mean() > 0.5)


def limit_image_size(size: np.ndarray, *, is_native: bool) -> tuple[int, int]:
    """Round the height and width `size`, after scaling it down if it is large. `is_native` raises the limit."""
    max_side = MAX_NATIVE_SIDE if is_native else MAX_DEFAULT_SIDE
    if size.max() > max_side:
        size = size * MAX_DEFAULT_SIDE / size.max()
    return max(1, round(size[0])), max(1, round(size[1]))


def _map_in_chunks[T](
    function: Callable[[FilePath], T], paths: Sequence[FilePath], *, should_force_threads: bool = False
) -> Iterator[list[T]]:
    """Yield the results of `function` for each chunk of `paths`, using threads if its first file is large."""
    with ThreadPoolExecutor(os.cpu_count()) as executor:
        for start in range(0, len(paths), CHUNK_SIZE):
            chunk = paths[start : start + CHUNK_SIZE]
            if should_force_threads or os.path.getsize(chunk[0]) > MAX_SERIAL_FILE_BYTES:
                yield list(executor.map(function, chunk))
            else:
                yield list(map(function, chunk))


def _choose_pixel_range(metadata: Sequence[ImageMetadata], messages: LoadMessages) -> PixelRange:
    """Return the range of the most common kind of file in `metadata`. A tie goes to the higher bit depth."""
    file_counts = Counter(entry.kind for entry in metadata)
    white_levels = {
        kind: infer_white_level(kind, max(entry.max_value for entry in metadata if entry.kind == kind))
        for kind in file_counts
    }
    majority_kind = max(file_counts, key=lambda kind: (file_counts[kind], kind != EIGHT_BIT))
    for kind, file_count in file_counts.items():
        if white_levels[kind] != white_levels[majority_kind]:
            messages.add_note(
                f"Scaled {file_count:,} {kind} files, whose white level is taken to be {white_levels[kind]:g}, "
                f"to match the {majority_kind} files, whose white level is {white_levels[majority_kind]:g}."
            )
    return PixelRange(majority_kind, white_levels)
