"""Identifies the problem that a Tune search solves, so that its results are never resumed on another problem."""

import os
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from divnas_tune.core.search import Search
from divnas_tune.core.storage.serialization import StateError
from divnas_tune.integration.ray.checksums import compute_checksum, compute_content_checksum

TRAINABLE_PREFIX = "trainable:"
"""Marks the entries that describe `trainable(...)`, beside the config's constants."""


@dataclass(frozen=True)
class Problem:
    """The fixed values that a search's results depend on.

    `constants` holds them by name. Outside a Tune run some may be missing, and `is_complete` is False.
    """

    constants: Mapping[str, Any]
    is_complete: bool

    @cached_property
    def checksums(self) -> dict[str, list[str]]:
        """For each constant, the checksum of its value and, for a path, that of its content. Either may match."""
        return {
            name: list(filter(None, [compute_checksum(value), compute_content_checksum(value)]))
            for name, value in self.constants.items()
        }

    def check_matches(self, search: Search) -> None:
        """Raise `StateError` if the notes of `search` describe another problem."""
        for notes in search.notes.values():
            saved_checksums = notes.get("problem", {})
            names = saved_checksums.keys() & self.checksums.keys()
            if self.is_complete and notes.get("problem_is_complete"):
                names = saved_checksums.keys() | self.checksums.keys()
            for name in sorted(names):
                if not self._is_unchanged(name, saved_checksums.get(name, []), notes.get("input_files", ())):
                    raise StateError(_describe_change(name))

    def build_notes(self, search: Search) -> dict[str, Any]:
        """Return the notes that record this problem, or none if `search` has a record that is as complete."""
        for notes in search.notes.values():
            if "problem" in notes and (notes.get("problem_is_complete") or not self.is_complete):
                return {}
        input_files = [name for name, value in self.constants.items() if _is_input_file(value)]
        return {
            "problem": self.checksums,
            "problem_is_complete": self.is_complete,
            "input_files": input_files,
        }

    def _is_unchanged(self, name: str, saved_checksums: list[str], input_files: Collection[str]) -> bool:
        if name not in self.checksums:  # A path may move to `tune.with_parameters`, as the error advises.
            return len(saved_checksums) > 1
        if name in input_files and _is_input_file(self.constants[name]):
            return saved_checksums[-1] == self.checksums[name][-1]
        return not set(saved_checksums).isdisjoint(self.checksums[name])


def _is_input_file(value: Any) -> bool:
    """Return whether `value` names a file whose content must not change. Directories and logs often do."""
    if not isinstance(value, str | os.PathLike) or not os.path.isfile(value):
        return False
    return os.path.getsize(value) > 0 and not os.fspath(value).endswith(".log")


def _describe_change(name: str) -> str:
    if name.startswith(TRAINABLE_PREFIX):
        return (
            f"its results are for a trainable(...) with other {name.removeprefix(TRAINABLE_PREFIX)}; "
            "restore them, or start an experiment with another name"
        )
    return (
        f"its results are for another value of {name!r} in the config; put that value back, "
        "and pass what may change between runs with tune.with_parameters"
    )
