"""Reading and writing a search as JSON Lines: a header record, then one record per event.

`header_record` and `event_records` define the records, and `docs/formats.md` documents them.
"""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from divnas_tune.utils.files import JOURNAL_NAME, is_remote, read_file, resolve_location, write_file

Record = dict[str, Any]

FORMAT_NAME = "divnas-tune search"
FORMAT_VERSION = 5


class StateError(ValueError):
    """A saved search cannot be loaded or resumed. The file is not modified."""


def count_job_events(records: list[Record]) -> int:
    """Return the number of jobs and results in `records`. Of two snapshots of a search, the later has more."""
    return sum(record.get("event") in ("job", "result") for record in records)


def encode_records(records: list[Record]) -> bytes:
    """Return `records` as JSON Lines. The header gets the line count, so that truncation can be detected."""
    header, *events = records
    return b"".join(map(_encode_line, [{**header, "lines": len(records)}, *events]))


def write_records(path: str | os.PathLike[str], records: list[Record]) -> None:
    """Write `records` atomically to `path`, which may be a URI."""
    filesystem, location = resolve_location(path)
    write_file(filesystem, location, encode_records(records))


def append_record(path: Path, record: Record) -> None:
    """Append `record` to the local file `path`. If the write fails, the partial line is removed."""
    unwritten_bytes = _encode_line(record)
    with path.open("ab", buffering=0) as file:
        original_size = file.tell()
        try:
            while unwritten_bytes:
                written_count = file.write(unwritten_bytes)
                unwritten_bytes = unwritten_bytes[written_count:]
        except OSError:
            file.truncate(original_size)
            raise


def read_records(path: str | os.PathLike[str]) -> list[Record]:
    """Return the records at `path`: a saved search, a journal, or a directory with a journal. It may be a URI."""
    filesystem, location = resolve_location(path)
    journal_location = f"{location}/{JOURNAL_NAME}"
    if filesystem is not None and is_remote(filesystem):
        is_directory = filesystem.get_file_info(journal_location).is_file
    else:
        is_directory = os.path.isdir(location)
    if is_directory:
        location = journal_location
    return parse_records(read_file(filesystem, location), location)


def parse_records(content: bytes, origin: object) -> list[Record]:
    """Return the records in `content`, or raise a `StateError` that names `origin` as their source."""
    # Any bytes after the last newline are an append that was interrupted.
    lines = content.split(b"\n")[:-1]
    with wrap_load_errors(origin):
        header = json.loads(lines[0])
        if header["format"] != FORMAT_NAME:
            raise StateError("it is not a saved search")
        if header["format_version"] > FORMAT_VERSION:
            raise StateError(
                f"its format is version {header['format_version']}; upgrade divnas-tune to read it"
            )
        if len(lines) < header["lines"]:
            raise StateError(f"it is damaged: it has only {len(lines)} of its {header['lines']} lines")
        return [header, *map(json.loads, lines[1:])]


@contextmanager
def wrap_load_errors(path: object) -> Iterator[None]:
    """Convert any exception that a corrupt file can cause to a `StateError` that names `path`."""
    try:
        yield
    except StateError as error:
        raise StateError(f"cannot load {path}: {error}") from None
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        cause = f"{type(error).__name__}: {error}"
        raise StateError(f"cannot load {path}: it is damaged or not a saved search ({cause})") from error


def _encode_line(record: Record) -> bytes:
    return json.dumps(record, allow_nan=False).encode() + b"\n"
