"""Saves a training's state, so that an interrupted training can resume from its last saved step."""

from __future__ import annotations

import os
import time
from typing import TYPE_CHECKING

from divnas_tune.training.migrations import find_version_1_checkpoint
from divnas_tune.training.trainer import Training
from divnas_tune.utils.files import file_exists, is_remote, read_file, write_file

if TYPE_CHECKING:
    from pyarrow.fs import FileSystem

DEFAULT_INTERVAL_SECONDS = 20.0
"""The time between checkpoints, unless the environment variable `DIVNAS_CHECKPOINT_SECONDS` is set."""


class CheckpointManager:
    """Keeps one checkpoint file of `training` in `directory`.

    The file's name is a hash of the training's cell, dataset and settings, so no other training resumes from it.
    `filesystem` is a pyarrow file system, for storage that is not mounted locally.
    """

    def __init__(
        self, training: Training, directory: str | os.PathLike[str], filesystem: FileSystem | None = None
    ) -> None:
        self._training = training
        self._directory = os.fspath(directory)
        self._remote_filesystem = filesystem if is_remote(filesystem) else None
        self._last_save_time = time.monotonic()
        legacy_path = find_version_1_checkpoint(training.data, self._build_path, self._remote_filesystem)
        self._path = legacy_path or self._build_path(training.data.fingerprint)

    def resume(self) -> bool:
        """Load the checkpoint into the training if it exists, and return whether it does."""
        if not file_exists(self._remote_filesystem, self._path):
            return False
        self._training.load_state(read_file(self._remote_filesystem, self._path), self._path)
        return True

    def save_if_due(self) -> None:
        """Save a checkpoint if the checkpoint interval has elapsed since the last one."""
        interval_seconds = float(os.environ.get("DIVNAS_CHECKPOINT_SECONDS", DEFAULT_INTERVAL_SECONDS))
        if time.monotonic() - self._last_save_time >= interval_seconds:
            self.save()

    def save(self) -> None:
        """Atomically replace the checkpoint with the training's current state."""
        if self._remote_filesystem is None:
            os.makedirs(self._directory, exist_ok=True)
        else:
            self._remote_filesystem.create_dir(self._directory)
        write_file(self._remote_filesystem, self._path, self._training.serialize_state())
        self._last_save_time = time.monotonic()

    def remove(self) -> None:
        """Delete the checkpoint if it exists."""
        if not file_exists(self._remote_filesystem, self._path):
            return
        if self._remote_filesystem is None:
            os.remove(self._path)
        else:
            self._remote_filesystem.delete_file(self._path)

    def _build_path(self, fingerprint: str) -> str:
        return f"{self._directory}/{self._training.compute_checkpoint_id(fingerprint)}.safetensors"
