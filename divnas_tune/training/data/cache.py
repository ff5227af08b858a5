"""Storage of decoded images: in memory if they fit, and otherwise in a cache file that is written once."""

from __future__ import annotations

import hashlib
import math
import os
import shutil
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np
import psutil
import xxhash
from filelock import FileLock

from divnas_tune.utils.files import open_atomically

MAX_MEMORY_FRACTION = 1 / 8
"""The fraction of the machine's memory that one split's images may occupy by default."""
MAX_MEMORY_BYTES = 2 << 30
SUMMARY_DTYPE = np.dtype([("digest", "<u8"), ("low", "<f4"), ("high", "<f4")])
"""One image's hash, minimum value and maximum value, as cache files store them."""


def summarize_images(images: np.ndarray) -> np.ndarray:
    """Return one record of `SUMMARY_DTYPE` for each of `images`."""
    rows = np.ascontiguousarray(images).reshape(len(images), math.prod(images.shape[1:]))
    summary = np.empty(len(rows), SUMMARY_DTYPE)
    summary["digest"] = [xxhash.xxh3_64_intdigest(row.data) for row in rows]
    summary["low"] = rows.min(axis=1)
    summary["high"] = rows.max(axis=1)
    return summary


@dataclass(frozen=True)
class DiskImages:
    """An array-like view of the images in a cache file.

    It reads the file instead of memory-mapping it, so the resident size of the process stays constant.
    """

    path: Path
    image_shape: tuple[int, ...]
    dtype: np.dtype
    rows: np.ndarray
    """The index in the file of each image of this view."""
    summary: np.ndarray
    """One record of `SUMMARY_DTYPE` for each image of this view."""
    record_size: int | None = None
    """The bytes that the file holds for each image, if this view reads only those from `offset` on that it needs."""
    offset: int = 0

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape (image_count, height, width, channels)."""
        return len(self.rows), *self.image_shape

    @property
    def ndim(self) -> int:
        """The number of axes."""
        return 4

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, selection: slice | np.ndarray) -> np.ndarray:
        rows = self.rows[selection].tolist()
        images = np.empty((len(rows), *self.image_shape), self.dtype)
        with self.path.open("rb", buffering=0) as file:
            for row, image in zip(rows, images, strict=True):
                file.seek(row * (self.record_size or image.nbytes) + self.offset)
                if file.readinto(image) != image.nbytes:
                    raise OSError(f"{self.path} is truncated; remove it, and the next run rebuilds it")
        return images

    def take(self, indices: np.ndarray) -> DiskImages:
        """Return a view of the images at `indices`, without reading them."""
        return replace(self, rows=self.rows[indices], summary=self.summary[indices])


ImageArray = np.ndarray | DiskImages


@dataclass(frozen=True)
class ImageCache:
    """Stores decoded images in memory, or under `root` if they exceed `max_memory` bytes."""

    root: Path = field(default_factory=lambda: Path.home() / ".cache" / "divnas-tune")
    max_memory: float | None = None
    """None selects the smaller of `MAX_MEMORY_BYTES` and `MAX_MEMORY_FRACTION` of the machine's memory."""

    def store_images(
        self,
        read_chunks: Callable[[], Iterator[np.ndarray]],
        shape: tuple[int, ...],
        dtype: np.dtype,
        build_source_key: Callable[[], str],
    ) -> ImageArray:
        """Return the images that `read_chunks` yields, as an array of `shape` and `dtype`.

        The result of `build_source_key` must change whenever the source does, because an existing cache file with
        the same key is reused. The key's format determines the file's name, so a change to the format makes every
        user decode their data again.
        """
        byte_count = math.prod(shape) * dtype.itemsize
        if self._fits_in_memory(byte_count):
            return _concatenate_chunks(read_chunks(), shape, dtype)
        cache_key = f"({build_source_key()}, {shape!r}, dtype({dtype.name!r}))"
        stem = hashlib.sha256(cache_key.encode()).hexdigest()[:24]
        path = self.root.absolute() / "decoded" / f"{stem}.raw"
        path.parent.mkdir(parents=True, exist_ok=True)
        expected_file_size = byte_count + shape[0] * SUMMARY_DTYPE.itemsize
        with FileLock(path.with_suffix(".lock")):
            if not path.exists() or path.stat().st_size != expected_file_size:
                _write_cache_file(path, read_chunks(), byte_count)
        summary = np.fromfile(path, SUMMARY_DTYPE, offset=byte_count)
        return DiskImages(path, shape[1:], dtype, np.arange(shape[0]), summary)

    def _fits_in_memory(self, byte_count: int) -> bool:
        if self.max_memory is not None:
            return byte_count <= self.max_memory
        return byte_count <= min(MAX_MEMORY_BYTES, MAX_MEMORY_FRACTION * psutil.virtual_memory().total)


def build_file_key(path: str | os.PathLike[str]) -> str:
    """Return the part of a cache key that identifies the file at `path`: its path, size and modification time."""
    status = os.stat(path)
    return f"({os.path.abspath(path)!r}, {status.st_size}, {status.st_mtime_ns})"


def _concatenate_chunks(chunks: Iterator[np.ndarray], shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    """Copy `chunks` into one preallocated array, which needs half the memory of `np.concatenate`."""
    images = np.empty(shape, dtype)
    start = 0
    for chunk in chunks:
        images[start : start + len(chunk)] = chunk
        start += len(chunk)
    return images


def _write_cache_file(path: Path, chunks: Iterator[np.ndarray], byte_count: int) -> None:
    """Write the `byte_count` bytes of the images in `chunks` to `path`, followed by their summaries."""
    # A killed process leaves its temporary file behind, which can be as large as the images.
    for stale_file in path.parent.glob(f".{path.name}.*"):
        stale_file.unlink()
    free_bytes = shutil.disk_usage(path.parent).free
    if free_bytes < byte_count:
        raise OSError(
            f"the decoded images need {byte_count / 1e9:.1f} GB in {path.parent}, which has "
            f"{free_bytes / 1e9:.1f} GB free; choose another data root or a smaller image size"
        )
    with open_atomically(path) as file:
        summaries = []
        for chunk in chunks:
            file.write(chunk.tobytes())
            summaries.append(summarize_images(chunk).tobytes())
        file.writelines(summaries)
