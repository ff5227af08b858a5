"""The names and format versions of stored files, and atomic writes to local and remote storage.

A crash or a full disk during an atomic write leaves the file's previous contents intact.
"""

from __future__ import annotations

import json
import os
import shlex
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any, BinaryIO

if TYPE_CHECKING:
    from pyarrow.fs import FileSystem

BASELINE_NAME = "baseline.safetensors"
CACHE_NAME = ".divnas-cache"  # A search deletes it, so no directory of the user's may have this name.
EXPERIMENT_NAME = "trials"
FRONT_NAME = "front"
JOURNAL_NAME = "search.jsonl"
MODEL_NAME = "model.safetensors"
REPORT_NAME = "report.html"
RESULT_NAME = "result.json"
SETTINGS_NAME = "settings.json"
TRAINING_NAME = "training.json"
TRIALS_NAME = "trials.csv"

_FORMAT_VERSIONS = {SETTINGS_NAME: 5, TRAINING_NAME: 5}


def get_format_version(file_name: str) -> int:
    """Return the current format version of the JSON file called `file_name`."""
    return _FORMAT_VERSIONS.get(file_name, 1)


def resolve_checkpoint_path(experiment_directory: Path, recorded_path: str) -> Path:
    """Return the path of a trial's checkpoint inside `experiment_directory`.

    The experiment may have moved since `recorded_path` was stored, so only the last two components of that path
    are used: the trial's directory and the checkpoint's.
    """
    path = Path(recorded_path)
    components = path.parts[1:] if path.is_absolute() else path.parts
    return experiment_directory.joinpath(*components[-2:])


def format_resume_command(output_directory: Path) -> str:
    """Return the shell command that resumes the search in `output_directory`."""
    return f"divnas resume {shlex.quote(str(output_directory))}"


@contextmanager
def open_atomically(path: str | os.PathLike[str]) -> Iterator[BinaryIO]:
    """Yield a temporary binary file that replaces `path` when the `with` block succeeds.

    An `OSError` about the temporary file is raised with `path` as its file name.
    """
    target_path = Path(path)
    temporary_path = target_path.with_name(f".{target_path.name}.{os.getpid()}.partial")
    try:
        with temporary_path.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        temporary_path.replace(target_path)
    except OSError as error:
        if error.errno is None or error.filename not in (None, str(temporary_path)):
            raise  # The error comes from the source of the content, and not from the write.
        raise OSError(error.errno, error.strerror, str(target_path)) from None
    finally:
        temporary_path.unlink(missing_ok=True)


def write_atomically(path: str | os.PathLike[str], content: bytes) -> None:
    """Replace the local file at `path` with `content`, or leave it unchanged if the write fails."""
    with open_atomically(path) as file:
        file.write(content)


def resolve_location(location: str | os.PathLike[str]) -> tuple[FileSystem | None, str]:
    """Return the pyarrow file system of `location` and the path within it.

    The file system is None if `location` is a local path and not a URI.
    """
    if "://" not in str(location):
        return None, str(Path(location).expanduser())
    from pyarrow.fs import FileSystem

    filesystem, path = FileSystem.from_uri(str(location))
    return filesystem, path.rstrip("/")


def is_remote(filesystem: FileSystem | None) -> bool:
    """Return whether the pyarrow `filesystem` is remote storage. None means the local disk."""
    return filesystem is not None and filesystem.type_name != "local"


def file_exists(filesystem: FileSystem | None, path: str) -> bool:
    """Return whether `filesystem` has a file at `path`."""
    if filesystem is None or not is_remote(filesystem):
        return os.path.exists(path)
    return filesystem.get_file_info(path).is_file


def read_file(filesystem: FileSystem | None, path: str) -> bytes:
    """Return the content of the file at `path` in `filesystem`."""
    if filesystem is None or not is_remote(filesystem):
        return Path(path).read_bytes()
    with filesystem.open_input_stream(path, compression=None) as file:
        return file.readall()


def write_file(filesystem: FileSystem | None, path: str, content: bytes) -> None:
    """Atomically replace the file at `path` in `filesystem` with `content`."""
    if filesystem is None or not is_remote(filesystem):
        write_atomically(path, content)
        return
    temporary_path = f"{path}.partial"
    with filesystem.open_output_stream(temporary_path) as file:
        file.write(content)
    filesystem.move(temporary_path, path)


def write_json(path: Path, content: dict[str, Any]) -> None:
    """Atomically write `content` to `path`, with the current `format_version` unless `content` has that key."""
    document = {"format_version": get_format_version(path.name), **content}
    write_atomically(path, json.dumps(document, indent=2).encode() + b"\n")


def read_json(path: Path) -> dict[str, Any]:
    """Return the JSON object at `path`. Raise `ValueError` if it is damaged or its format version is too new."""
    try:
        content = json.loads(path.read_bytes())
        is_newer = content["format_version"] > get_format_version(path.name)
    except (ValueError, KeyError, TypeError) as error:
        raise ValueError(f"{path} is damaged ({error}); restore it from a copy") from None
    if is_newer:
        raise ValueError(
            f"{path} has format version {content['format_version']}; upgrade divnas-tune to read it"
        )
    return content


def get_best_searched_entry(result: dict[str, Any]) -> dict[str, Any]:
    """Return the best entry other than the baseline in `result`, the content of a `result.json`."""
    return result.get("searched", result["best"])
