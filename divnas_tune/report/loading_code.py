"""The Python code in a report that loads or rebuilds the best model."""

import os
from pathlib import Path
from typing import Any, NamedTuple

from divnas_tune.core.jobs import Result
from divnas_tune.report.context import ReportContext
from divnas_tune.report.hyperparameters import Hyperparameters
from divnas_tune.utils.files import MODEL_NAME, resolve_checkpoint_path
from search_spaces import Cell, ModelCell, NB201Cell, PNASCell, Point
from search_spaces.config import get_cell


class _ShareableLocation(NamedTuple):
    """The location of the best model's weights, without an absolute path."""

    path: str | None
    comment: str
    """A trailing Python comment that says what `path` is relative to, or an empty string."""


def generate_loading_code(context: ReportContext, best_result: Result) -> str:
    """Return code that gives the model of `best_result`, with its weights if `context` has them."""
    location, comment = _get_shareable_location(context)
    if context.model_location and Path(context.model_location, MODEL_NAME).is_file():
        return f"from divnas_tune.training import load_model\n\nmodel = load_model({location!r}){comment}"
    lines = []
    cell = get_cell(best_result.cell)
    if cell is not None:
        lines += _generate_cell_lines(cell, context.search.options.network or {})
    hyperparameters = {}
    if isinstance(best_result.cell, Point):
        hyperparameters = Hyperparameters(context.search.space).describe_values(best_result.cell.values)
    if hyperparameters and context.has_searcher:
        lines.append("config = searcher.best.config")
    elif hyperparameters:
        # The report omits the config's constants, which may be secrets.
        lines.append("# Only the searched values. Nested keys are joined by /, and objects are named.")
        lines.append(f"hyperparameters = {hyperparameters!r}")
    if context.model_location:
        lines.append(f"checkpoint = {location!r}{comment}")
    return "\n".join(lines)


def _generate_cell_lines(cell: Cell, network: dict[str, Any]) -> list[str]:
    """Return the lines that rebuild `cell`. A built-in cell's network gets the keyword arguments `network`."""
    if not isinstance(cell, PNASCell | NB201Cell):
        lines = [f"cell = space.parse({str(cell)!r})  # With your own space"]
        if isinstance(cell, ModelCell):
            lines.append("model = space.build(cell)  # Untrained")
        return lines
    arguments = [
        repr(str(cell)),
        *(f"{name}={value!r}" for name, value in network.items() if value is not None),
    ]
    comment = "# Untrained"
    if not network:
        comment += ", and at the standard CIFAR-10 size: add your own width and depth"
    return [
        "from search_spaces import build_network",
        "",
        comment,
        f"network = build_network({', '.join(arguments)})",
    ]


def _get_shareable_location(context: ReportContext) -> _ShareableLocation:
    location = context.model_location
    if location is None or not os.path.isabs(location):
        return _ShareableLocation(location, "")
    if context.output_directory:
        relative_path = Path(location, MODEL_NAME).relative_to(context.output_directory)
        return _ShareableLocation(relative_path.as_posix(), "  # In the search's output directory")
    if not Path(location).name.startswith("checkpoint_"):  # Only Tune's layout is known.
        return _ShareableLocation(Path(location).name, "  # Without its directory")
    return _ShareableLocation(
        resolve_checkpoint_path(Path(), location).as_posix(), "  # In the experiment's directory"
    )
