"""A space that consists of an explicit list of cells."""

import zlib
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from search_spaces.migrations import migrate_state
from search_spaces.space import Cell, Space


class Pool(Space):
    """A space that contains only `cells`. Cells with the same string count once."""

    def __init__(self, cells: Iterable[Cell]) -> None:
        self._cells_by_string = {str(cell): cell for cell in cells}
        self._cells = tuple(self._cells_by_string.values())
        if not self._cells:
            raise ValueError("a Pool needs at least one cell, got none")
        for cell in self._cells:
            if not callable(getattr(cell, "graph", None)):
                raise TypeError(
                    f"a Pool holds cells, which have a graph() method, got {type(cell).__name__}; "
                    "convert strings to cells with space.parse"
                )
        self._checksum = zlib.crc32("\n".join(sorted(self._cells_by_string)).encode())

    def sample(self, rng: np.random.Generator) -> Any:
        """Return a member, sampled uniformly with `rng`."""
        return self._cells[rng.integers(len(self._cells))]

    def parse(self, text: str) -> Any:
        """Return the member whose string is exactly `text`."""
        if text not in self._cells_by_string:
            raise ValueError(f"the cell {text!r} is not in this Pool of {len(self)} cells")
        return self._cells_by_string[text]

    def members(self) -> Sequence[Any]:
        """Return the distinct cells in their original order."""
        return self._cells

    def __len__(self) -> int:
        return len(self._cells)

    def __repr__(self) -> str:
        return f"Pool({len(self)} cells, checksum {self._checksum:08x})"

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(migrate_state("Pool", state))
