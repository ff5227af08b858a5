"""Writes `trials.csv`, which has one row for each finished trial."""

import csv
import io
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from divnas_tune.core.jobs import Result
from divnas_tune.core.search import Search
from divnas_tune.report.rows import create_row_builder, get_training_metrics
from divnas_tune.training.trial_spec import TrialSpec
from divnas_tune.utils.files import write_atomically
from search_spaces.config import get_cell

COLUMNS = (
    "trial",
    "cell",
    "steps",
    "accuracy",
    "status",
    "level",
    "params",
    "seconds",
    "delta",
    "trust",
    "error",
    "score",
    "balanced_accuracy",
    "loss",
    "epochs",
    "width",
    "depth",
    "stride",
    "multiply_adds",
    "full_params",
    "latency_ms",
    "resolution",
    "cut",
)
FORMULA_PREFIXES = ("=", "+", "-", "@")


class TrialTable:
    """The CSV file at `path`, for a search whose trials follow `trial_spec`."""

    def __init__(self, path: Path, trial_spec: TrialSpec) -> None:
        self._path = path
        self._network_options = (
            trial_spec.short_recipe.get_network_options(trial_spec.dataset_shape),
            trial_spec.full_recipe.get_network_options(trial_spec.dataset_shape),
        )
        self._row_count: int | None = None

    def append_new_results(self, search: Search) -> Iterator[Result]:
        """Append a row for each result of `search` that has none, and yield each result once its row is written.

        The first call rebuilds the file from all earlier results, which a resumed search has in its journal, and
        treats only the latest result as new.
        """
        results = search.results
        build_row = create_row_builder(search, self._network_options)

        def build_values(result: Result) -> list[Any]:
            row = build_row(result)
            values = {
                **row._asdict(),
                "cell": str(get_cell(result.cell)),
                "accuracy": row.value,
                "score": row.value,
                **get_training_metrics(search, result.job),
            }
            return [values.get(column) for column in COLUMNS]

        if self._row_count is None:
            self._row_count = max(0, len(results) - 1)
            write_atomically(
                self._path, encode_csv([COLUMNS, *map(build_values, results[: self._row_count])])
            )
        for result in results[self._row_count :]:
            with self._path.open("ab") as file:
                file.write(encode_csv([build_values(result)]))
            self._row_count += 1
            yield result


def encode_csv(rows: Iterable[Iterable[Any]]) -> bytes:
    """Return `rows` as UTF-8 CSV lines, with strings escaped that a spreadsheet would evaluate as formulas."""
    buffer = io.StringIO()
    csv.writer(buffer).writerows([_escape_formula(value) for value in row] for row in rows)
    return buffer.getvalue().encode(errors="backslashreplace")


def _escape_formula(value: Any) -> Any:
    if isinstance(value, str) and value.lstrip().startswith(FORMULA_PREFIXES):
        return f"'{value}"
    return value
