"""Reads the NAS-Bench tables of short and full results, on which a search runs in seconds."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd

from search_spaces import Cell, NB101Cell, NB201Space, Pool, Space, parse_cell


class Evaluation(NamedTuple):
    """The result of one training."""

    value: float
    """The objective value. Higher is better."""
    cost: float
    """The training time, in units of the task's mean full training."""


class TableSpec(NamedTuple):
    """The files and columns that define one tabular benchmark."""

    file_stem: str
    value_columns: dict[int, str]
    """The column that holds the result after each number of steps."""
    seconds_column: str
    """The column that holds the duration of a full training."""
    short_file_stem: str | None = None
    """The file that holds the first of `value_columns`, if it is a separate file."""
    penalty_per_parameter: float = 0.0
    """The percentage points that each parameter of a cell subtracts from its results."""


def _create_nb101_spec(*steps: int) -> TableSpec:
    value_columns = {epoch: f"valid_acc_e{epoch}" for epoch in steps}
    return TableSpec("nb101_cifar10_sample", value_columns, "train_seconds_e108")


_NB201_COLUMNS = {12: "test_acc_e12", 200: "valid_acc_e200"}
TABLE_SPECS = {
    "cifar10": TableSpec("nb201_cifar10", _NB201_COLUMNS, "train_seconds_e200"),
    "cifar100": TableSpec("nb201_cifar100", _NB201_COLUMNS, "train_seconds_e200"),
    "cifar100-small": TableSpec(
        "nb201_cifar100", _NB201_COLUMNS, "train_seconds_e200", penalty_per_parameter=1e-5
    ),
    "oneshot": TableSpec(
        "nb201_cifar10",
        {**_NB201_COLUMNS, 12: "oneshot_acc"},
        "train_seconds_e200",
        short_file_stem="nb201_cifar10_oneshot",
    ),
    "nb101-e4": _create_nb101_spec(4, 108),
    "nb101-e12": _create_nb101_spec(12, 108),
    "nb101-four-rungs": _create_nb101_spec(4, 12, 36, 108),
}


@dataclass(frozen=True)
class Table:
    """A tabular benchmark: the result of every cell of `space` after each of `steps`."""

    space: Space
    steps: tuple[int, ...]
    row_indices: dict[str, int]
    """The row of each cell string."""
    values: np.ndarray
    """The results, of shape (rows, rungs)."""
    costs: np.ndarray
    """The duration of each row's full training, divided by the mean duration."""

    def evaluate(self, cell: Cell | str, steps: int) -> Evaluation:
        """Return the result of training `cell` for `steps`, at a cost proportional to `steps`."""
        row = self.row_indices[str(cell)]
        return Evaluation(self.values[row, self.steps.index(steps)], self.costs[row] * steps / self.steps[-1])


@cache
def load_table(directory: Path, name: str) -> Table:
    """Return the table that `TABLE_SPECS[name]` defines, from the files in `directory`."""
    spec = TABLE_SPECS[name]
    path = find_table(directory, spec.file_stem)
    rows = _read_spec_rows(path, spec)
    cell_strings = list(rows)
    cells = [parse_cell(cell_string) for cell_string in cell_strings]

    numbers = np.array(list(rows.values()))
    values = numbers[:, :-2]
    seconds = numbers[:, -2]
    parameter_counts = numbers[:, -1]
    if not (seconds > 0).all():
        raise ValueError(
            f"{path}: {spec.seconds_column} must be above 0, but is not for {cell_strings[seconds.argmin()]}"
        )

    row_indices = {cell_string: index for index, cell_string in enumerate(cell_strings)}
    for index, cell in enumerate(cells):  # The canonical string of a cell may differ from the file's.
        row_indices.setdefault(str(cell), index)
    is_complete_nb201 = not isinstance(cells[0], NB101Cell) and all(
        str(cell) in row_indices for cell in NB201Space().members()
    )
    return Table(
        space=NB201Space() if is_complete_nb201 else Pool(cells),
        steps=tuple(spec.value_columns),
        row_indices=row_indices,
        values=values - spec.penalty_per_parameter * parameter_counts[:, None],
        costs=seconds / seconds.mean(),
    )


def _read_spec_rows(path: Path, spec: TableSpec) -> dict[str, list[float]]:
    """Return each cell's value at every rung, followed by its training seconds and its parameter count."""
    columns = [*spec.value_columns.values(), spec.seconds_column, "params"]
    if spec.short_file_stem is None:
        return read_rows(path, columns)
    rows = read_rows(path, columns[1:])
    short_path = find_table(path.parent, spec.short_file_stem)
    short_rows = read_rows(short_path, columns[:1])
    for cell_string in rows:
        if cell_string not in short_rows:
            raise ValueError(f"{short_path} has no row for {cell_string}, which {path.name} has")
    return {cell_string: short_rows[cell_string] + numbers for cell_string, numbers in rows.items()}


def find_table(directory: Path, file_stem: str) -> Path:
    """Return the path of the CSV file `file_stem` in `directory`, preferring a gzipped one."""
    for path in (directory / f"{file_stem}.csv.gz", directory / f"{file_stem}.csv"):
        if path.is_file():
            return path
    raise ValueError(
        f"{directory} has no {file_stem}.csv or {file_stem}.csv.gz; docs/benchmarks.md describes the tables"
    )


def read_rows(path: Path, columns: Sequence[str]) -> dict[str, list[float]]:
    """Return the values in `columns` for each cell string of the CSV file at `path`.

    Raises `ValueError` for a missing column, a duplicate cell or a value that is not a finite number.
    """
    try:
        frame = pd.read_csv(path, usecols=["arch", *columns], index_col="arch")[list(columns)].astype(float)
    except ValueError as error:
        raise ValueError(f"cannot read {path}: {error}") from None
    is_invalid = frame.index.duplicated() | ~np.isfinite(frame).all(axis=1)
    if is_invalid.any():
        raise ValueError(f"{path}: {frame.index[is_invalid][0]} needs one row, of finite numbers")
    return dict(zip(frame.index, frame.to_numpy().tolist(), strict=True))


def read_frame(directory: Path, file_stem: str, group: str | None = None) -> pd.DataFrame:
    """Return the table `file_stem` in `directory`. With `group`, keep only the rows of that group."""
    frame = pd.read_csv(find_table(directory, file_stem), dtype={"arch": str})
    if group is None:
        return frame
    return frame[frame["group"] == group]
