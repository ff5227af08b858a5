"""The values that the searcher adds to configs and reports, so that Tune's tables and loggers show them."""

from typing import Any

from divnas_tune.core.jobs import Job
from divnas_tune.core.search import Search
from divnas_tune.integration.ray.objectives import Objectives
from search_spaces.config import get_cell
from search_spaces.models.space import ModelCell
from search_spaces.option_names import get_display_name
from search_spaces.template import ConfigTemplate


def get_choice_prefix(template: ConfigTemplate) -> str:
    """Return the start of the config keys of the choices.

    It must not be the cell's own path: where a trial lacks such a key, Tune would index the cell's string with it.
    """
    return f"{template.cell_name}_choices/"


def build_choice_columns(template: ConfigTemplate, point: Any) -> dict[str, Any]:
    """Return the config entries, such as "cell_choices/depth", for the active choices of a model in `point`."""
    cell = get_cell(point)
    if not isinstance(cell, ModelCell):
        return {}
    choices = getattr(template.space, "cells", template.space).choices  # type: ignore[union-attr]
    dimensions = choices.space.dimensions
    prefix = get_choice_prefix(template)
    return {
        prefix + (get_display_name(dimensions, name) if name in dimensions else name): value
        for name, value in choices.serialize_values(cell.choice_values).items()
    }


class ReportColumns:
    """Computes the values that each report of a job of `search` gains, among them the known `objectives`."""

    def __init__(self, search: Search, objectives: Objectives) -> None:
        self._search = search
        self._objectives = objectives
        self._values_by_cell: dict[str, dict[str, Any]] = {}

    def get_values(self, job: Job) -> dict[str, Any]:
        """Return the known objectives of `job`, its model's parameter count, and its rung if there are several."""
        cell_string = str(job.cell)
        if cell_string not in self._values_by_cell:
            self._values_by_cell[cell_string] = self._compute_values(job.cell)
        rung = {"rung": job.rung} if len(self._search.options.steps) > 1 else {}
        return rung | self._values_by_cell[cell_string]

    def _compute_values(self, point: Any) -> dict[str, Any]:
        values = (
            {"params": self._search.space.params(point)} if isinstance(get_cell(point), ModelCell) else {}
        )
        functions = self._search.options.known or ()
        return values | {
            name: function(point)
            for name, function in zip(self._objectives.names, functions, strict=False)
            if function
        }
