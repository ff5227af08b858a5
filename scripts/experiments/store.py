"""A disk cache of finished work, through which experiments resume and share their trainings."""

import hashlib
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

from filelock import FileLock

from divnas_tune.utils.files import read_json, write_json

CacheKey = dict[str, Any]
"""A JSON object with every input on which the cached value depends."""


def load_or_compute(directory: Path, key: CacheKey, compute_value: Callable[[], object]) -> Any:
    """Return the JSON value that `directory` stores for `key`, calling `compute_value` if there is none.

    A file lock ensures that only one process computes the value. Tuples are returned as lists.
    """
    path = _get_entry_path(directory, key)
    if not path.exists():
        with _lock_entry(path):
            if not path.exists():
                write_json(path, {"key": key, "value": compute_value()})
    return read_json(path)["value"]


def migrate_entry(directory: Path, legacy_key: CacheKey, key: CacheKey) -> None:
    """Move the value that an earlier release stored in `directory` for `legacy_key`, if any, to `key`."""
    legacy_path = _get_entry_path(directory, legacy_key)
    if legacy_key == key or not legacy_path.exists():
        return
    path = _get_entry_path(directory, key)
    with _lock_entry(path):
        if legacy_path.exists():
            write_json(path, {"key": key, "value": read_json(legacy_path)["value"]})
            legacy_path.unlink()


def _get_entry_path(directory: Path, key: CacheKey) -> Path:
    digest = hashlib.sha256(json.dumps(key, sort_keys=True).encode()).hexdigest()
    return directory / f"{digest[:24]}.json"


def _lock_entry(path: Path) -> FileLock:
    return FileLock(path.parent / "locks" / path.stem)
