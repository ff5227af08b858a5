"""Checksums of config values and of the files that they name, equal in every process."""

import dataclasses
import os
import re
import sys
import zlib
from argparse import Namespace
from collections.abc import Iterator, Mapping, Set
from enum import Enum
from functools import partial
from itertools import islice
from numbers import Real
from pathlib import Path
from types import FunctionType, SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

MAX_SAMPLED_FILES = 256
SAMPLED_BYTES = 1 << 16
"""The bytes to read from each end of a file, so that the checksum of any data set takes under a second."""
MAX_DEPTH = 8
"""A value that is nested more deeply counts by its class name alone."""
_PACKAGES_WITH_STABLE_REPR = ("datetime", "decimal", "re", "torch", "torchvision")


class _FileSample(NamedTuple):
    """The relative path and the size of a file, and a checksum of its first and last `SAMPLED_BYTES`."""

    relative_path: str
    size: int
    checksum: int


def compute_checksum(value: Any) -> str:
    """Return a checksum of `value`. A handle, such as a logger or a Ray object, counts by its class name alone."""
    return f"{zlib.crc32(_describe_value(value, MAX_DEPTH).encode(errors='backslashreplace')):08x}"


def _describe_value(value: Any, depth: int) -> str:
    """Return a canonical string for `value`, descending at most `depth` levels into it."""
    describe = partial(_describe_value, depth=depth - 1)
    if isinstance(value, os.PathLike):
        value = os.fspath(value)
    if isinstance(value, Enum):
        return f"{type(value).__qualname__}.{value.name}"
    if isinstance(value, Real | np.bool_):
        return repr(float(value))
    if value is None or isinstance(value, str | bytes | complex | range | slice):
        return repr(str(value) if isinstance(value, str) else value)
    if depth and isinstance(value, Mapping):
        return repr(sorted((describe(key), describe(item)) for key, item in value.items()))
    if depth and isinstance(value, list | tuple | Set):
        items = list(map(describe, value))
        return repr(sorted(items) if isinstance(value, Set) else items)
    if depth and isinstance(value, partial):
        return describe([value.func, value.args, value.keywords])
    if depth and isinstance(value, FunctionType) and value.__name__ == "<lambda>":
        return describe([value.__code__.co_names, value.__code__.co_consts, value.__defaults__])
    if hasattr(value, "__qualname__"):  # A function or a class.
        return str(value.__qualname__)
    if depth and dataclasses.is_dataclass(value):
        return describe({field.name: getattr(value, field.name, None) for field in dataclasses.fields(value)})
    if depth and isinstance(value, Namespace | SimpleNamespace):
        return describe(vars(value))
    if hasattr(value, "__array__"):
        array = np.asarray(value.detach().cpu().double() if hasattr(value, "detach") else value)
        content = describe(array.tolist()).encode() if array.dtype.hasobject else array.tobytes()
        return f"array{array.shape} {zlib.crc32(content)}"
    return _describe_object(value, depth)


def _describe_object(value: object, depth: int) -> str:
    """Return a canonical string for an instance of any other class, from its name and its public attributes."""
    package = type(value).__module__.partition(".")[0]
    parts: list[Any] = [type(value).__qualname__]
    if package in _PACKAGES_WITH_STABLE_REPR:
        parts.append(re.sub(r" at 0x\w+", "", repr(value)))
    is_handle = package == "ray" or (package in sys.stdlib_module_names and package != "__main__")
    if depth and not is_handle:
        attributes = getattr(value, "__dict__", {})
        parts.append({name: item for name, item in attributes.items() if not name.startswith("_")})
    return _describe_value(parts, depth - 1) if depth else parts[0]


def compute_content_checksum(value: Any) -> str | None:
    """Return a checksum of the file or directory that `value` names, or None if it is not a path.

    It covers the relative name, the size and both ends of the first `MAX_SAMPLED_FILES` files. An absolute path
    with no content on this machine, such as a new log directory, is known only by its last component.
    """
    if not _is_path(value):
        return None
    try:
        root = Path(value).expanduser()
        samples = [_sample_file(path, root) for path in islice(_list_files(root), MAX_SAMPLED_FILES)]
        file_counts = [len(names) for _, _, names in islice(root.walk(), MAX_SAMPLED_FILES)]
    except OSError, ValueError, RuntimeError:
        return None
    if any(sample.size for sample in samples):
        return compute_checksum([samples, sum(file_counts)])
    return compute_checksum([root.name]) if root.is_absolute() else None


def _is_path(value: object) -> bool:
    if isinstance(value, str):
        return "/" in value or "\\" in value or os.path.isfile(value)
    return isinstance(value, os.PathLike)


def _list_files(root: Path) -> Iterator[Path]:
    if root.is_file():
        yield root
    for directory, subdirectory_names, file_names in islice(root.walk(), MAX_SAMPLED_FILES):
        subdirectory_names.sort()
        yield from filter(Path.is_file, (directory / name for name in sorted(file_names)))


def _sample_file(path: Path, root: Path) -> _FileSample:
    size = path.stat().st_size
    with path.open("rb") as file:
        head = file.read(min(size, SAMPLED_BYTES))
        file.seek(max(size - SAMPLED_BYTES, 0))
        tail = file.read(min(size, SAMPLED_BYTES))
    return _FileSample(path.relative_to(root).as_posix(), size, zlib.crc32(head + tail))
