"""Lookup of the image files that a label file refers to: by path, by file name, or by name without extension."""

import re
from collections import defaultdict
from collections.abc import Mapping

from divnas_tune.training.data.directories import is_image_name
from divnas_tune.training.data.labels import normalize_name
from divnas_tune.training.data.split_names import parse_split_name

PathKey = tuple[str, ...]


class ImageIndex:
    """An index of image files by every suffix of their paths.

    `relative_paths` maps each image file to its path below the directory named `root_name`.
    """

    def __init__(self, relative_paths: Mapping[str, str], root_name: str) -> None:
        self._root_split = parse_split_name(root_name)
        self._files_by_suffix: defaultdict[PathKey, list[str]] = defaultdict(list)
        self._files_by_path: defaultdict[PathKey, list[str]] = defaultdict(list)
        for file, relative_path in relative_paths.items():
            key = _build_key(relative_path)
            self._files_by_path[key].append(file)
            for start in range(len(key)):
                self._files_by_suffix[key[start:]].append(file)

    def find_files(self, reference: str) -> list[str]:
        """Return the files whose relative path ends with `reference`, or else is a suffix of `reference`."""
        key = _build_key(reference)
        if key in self._files_by_suffix:
            return self._files_by_suffix[key]
        for start in range(1, len(key)):
            # The reference test/0.png is not the file 0.png of a root named train.
            if self._root_split and parse_split_name(key[start - 1]) not in (None, self._root_split):
                continue
            if key[start:] in self._files_by_path:
                return self._files_by_path[key[start:]]
        return []


def normalize_integer(string: str) -> str:
    """Return "7" for "007", "7.0" and "7,00", and any other `string` unchanged."""
    match = re.fullmatch(r"0*(\d+?)([.,]0{1,2})?", string)
    return match[1] if match else string


def _build_key(path: str) -> PathKey:
    """Return the case-folded components of `path`, without the extension or the zeros that spreadsheets drop."""
    *directories, name = re.split(r"[/\\]+", normalize_name(path))
    if is_image_name(name):
        name = name.rpartition(".")[0]
    return *(directory for directory in directories if directory not in ("", ".", "..")), normalize_integer(
        name
    )
