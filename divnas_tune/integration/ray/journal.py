"""The journal file of a search, on a local disk or in cloud storage."""

import os
import time
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from pyarrow.fs import FileSystem, LocalFileSystem

from divnas_tune.core.search import Search
from divnas_tune.core.storage import serialization
from divnas_tune.utils.files import is_remote, read_file, resolve_location, write_file


@dataclass(frozen=True)
class Journal:
    """The journal at `path` on the pyarrow `filesystem`."""

    filesystem: FileSystem
    path: str

    @classmethod
    def from_location(cls, location: str | os.PathLike[str]) -> Journal:
        """Return the journal at `location`, which is a local path or a URI."""
        filesystem, path = resolve_location(location)
        if filesystem is None:
            return cls(LocalFileSystem(), Path(path).absolute().as_posix())
        return cls(filesystem, path)

    def exists(self) -> bool:
        """Return whether the file exists."""
        return self.filesystem.get_file_info(self.path).is_file

    def read_records(self) -> list[serialization.Record]:
        """Return the records in the file."""
        return serialization.parse_records(read_file(self.filesystem, self.path), self.path)

    def move_to_backup(self) -> None:
        """Rename the file by adding a timestamp, so that a new search does not overwrite it."""
        backup_path = PurePosixPath(self.path).with_suffix(f".{time.time_ns()}.jsonl")
        self.filesystem.move(self.path, str(backup_path))

    def start_recording(self, search: Search) -> None:
        """Write `search` to the file. On a local disk, `search` then appends its later records."""
        self.filesystem.create_dir(str(PurePosixPath(self.path).parent))
        if is_remote(self.filesystem):
            self.upload_if_remote(search)
        else:
            search.keep_journal(self.path)

    def upload_if_remote(self, search: Search) -> None:
        """Write all records of `search` if the file is in cloud storage, which cannot append."""
        if is_remote(self.filesystem):
            write_file(self.filesystem, self.path, serialization.encode_records(search.to_records()))
