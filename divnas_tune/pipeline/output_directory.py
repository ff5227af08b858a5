"""Locks, validates and reads an output directory. `docs/formats.md` describes its files."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from divnas_tune.training.data.sources import BUILT_IN_DATASET_NAMES
from divnas_tune.utils.files import (
    BASELINE_NAME,
    JOURNAL_NAME,
    MODEL_NAME,
    REPORT_NAME,
    RESULT_NAME,
    SETTINGS_NAME,
    TRAINING_NAME,
    TRIALS_NAME,
    format_resume_command,
    read_json,
)

OUTPUT_FILE_NAMES = (
    REPORT_NAME,
    SETTINGS_NAME,
    RESULT_NAME,
    TRIALS_NAME,
    JOURNAL_NAME,
    TRAINING_NAME,
    MODEL_NAME,
    BASELINE_NAME,
)


def build_default_directory(dataset_source: str) -> Path:
    """Return a path under `runs/` that is named after `dataset_source` and the current time."""
    return Path("runs", f"{Path(dataset_source).stem}-{time.strftime('%Y%m%d-%H%M%S')}")


@contextmanager
def lock_directory(directory: Path) -> Iterator[None]:
    """Create and lock `directory`. The operating system releases the lock if the process is killed."""
    directory.mkdir(parents=True, exist_ok=True)
    try:
        lock = FileLock(directory / ".lock", blocking=False).acquire()
    except Timeout:
        raise ValueError(
            f"{directory} is in use by a running divnas; wait for it, or use another directory"
        ) from None
    with lock:
        yield


def check_directory_unused(directory: Path) -> None:
    """Raise `ValueError` if `directory` is a file or contains an output file of another run."""
    if directory.exists() and not directory.is_dir():
        raise ValueError(f"{directory} is a file; --out must be a directory")
    existing_names = [name for name in OUTPUT_FILE_NAMES if (directory / name).exists()]
    if not existing_names:
        return
    with lock_directory(directory):  # If that run is still active, the lock's error is the accurate one.
        message = f"{directory} already contains an earlier run's {existing_names[-1]}; choose another --out"
        if SETTINGS_NAME in existing_names and RESULT_NAME not in existing_names:
            message += f", or resume that run: {format_resume_command(directory)}"
        raise ValueError(message)


def check_outside_datasets(directory: Path, *dataset_sources: str | None) -> None:
    """Raise `ValueError` if `directory` is inside an image directory that is among `dataset_sources`."""
    for source in filter(None, dataset_sources):
        if source.lower() in BUILT_IN_DATASET_NAMES:
            continue
        image_directory = Path(source).expanduser().resolve()
        if image_directory.is_dir() and directory.resolve().is_relative_to(image_directory):
            raise ValueError(
                f"{directory} is inside the data set, where it would be read as a class; choose another --out"
            )


def read_output_file(directory: Path, file_name: str) -> dict[str, Any]:
    """Return the content of the JSON file `file_name` in `directory`. Raise `ValueError` if it is missing."""
    if (directory / file_name).is_file():
        return read_json(directory / file_name)
    if file_name == RESULT_NAME and (directory / SETTINGS_NAME).is_file():
        raise ValueError(
            f"{directory} has no best model yet; wait for its search, or run: {format_resume_command(directory)}"
        )
    raise ValueError(f"{directory} has no {file_name}; pass the output directory of divnas search")
