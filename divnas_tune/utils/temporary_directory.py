"""Temporary directories that the next run removes if their process was killed."""

import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock

PREFIX = "dn"
"""The prefix is short because the directory holds Ray's Unix sockets, whose paths have a length limit."""
LOCK_NAME = ".lock"
MARKER_NAME = ".divnas-tune-scratch"

_active_directories: set[str] = set()


@contextmanager
def create_scratch_directory(parent_directory: str | None = None) -> Iterator[Path]:
    """Yield a new directory in `parent_directory`, by default the system's temporary directory, then remove it.

    The directory starts with two hidden files, a lock and a marker. Scratch directories that dead processes have
    abandoned in `parent_directory` are removed first.
    """
    for marker_path in Path(parent_directory or tempfile.gettempdir()).glob(f"{PREFIX}*/{MARKER_NAME}"):
        _remove_if_abandoned(marker_path.parent)
    with (
        tempfile.TemporaryDirectory(
            prefix=PREFIX, dir=parent_directory, ignore_cleanup_errors=True
        ) as directory,
        FileLock(Path(directory, LOCK_NAME)),
    ):
        # Create the marker after taking the lock, so that an active directory never looks abandoned.
        Path(directory, MARKER_NAME).touch()
        _active_directories.add(directory)
        yield Path(directory)
    # Unregister the directory only after its removal, because an interrupt can arrive during the removal.
    _active_directories.remove(directory)


def remove_scratch_directories() -> None:
    """Remove this process's scratch directories, for an interrupt that skips the normal cleanup."""
    for directory in _active_directories.copy():
        shutil.rmtree(directory, ignore_errors=True)


def _remove_if_abandoned(directory: Path) -> None:
    """Remove `directory` if it belongs to this user and no process holds its lock.

    The operating system releases a lock when its process exits, for any reason.
    """
    with suppress(OSError):  # A held lock raises `filelock.Timeout`, which is an `OSError`.
        if directory.is_symlink():
            return
        if os.name == "posix" and directory.stat().st_uid != os.getuid():
            return
        with FileLock(directory / LOCK_NAME, blocking=False):
            shutil.rmtree(directory)
