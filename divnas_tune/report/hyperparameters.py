"""The hyperparameters of a search together with the choices of its `ModelSpace`, under readable names."""

import os
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from divnas_tune.core.encoding.encoders import Candidate
from search_spaces import Choice, ConfigSpace, ModelCell, ModelSpace, Point, Space
from search_spaces.config import get_cell
from search_spaces.option_names import get_display_name, list_option_names


class Hyperparameters:
    """The dimensions of `searched_space`, followed by the choices of its `ModelSpace` if it has one.

    Attributes:
        space: The space of all these dimensions, or None without any. Its cells are those that are no models.
        display_names: The name to show for each dimension.
        option_names: For each `Choice`, the name to show for each option.
    """

    def __init__(self, searched_space: Space) -> None:
        config_space = searched_space if isinstance(searched_space, ConfigSpace) else None
        cell_space = config_space.cells if config_space else searched_space
        dimensions = dict(config_space.dimensions) if config_space else {}
        self.space = config_space
        self._choice_prefix = ""
        if isinstance(cell_space, ModelSpace):
            choices = cell_space.choices.space.dimensions
            while any(self._choice_prefix + name in dimensions for name in choices):
                self._choice_prefix += "cell/"
            for name, dimension in choices.items():
                when = dimension.when and (self._choice_prefix + dimension.when[0], dimension.when[1])
                dimensions[self._choice_prefix + name] = replace(dimension, when=when)
            self.space = ConfigSpace(dimensions)
        self.display_names = {name: get_display_name(dimensions, name) for name in dimensions}
        self.option_names = {
            name: _shorten_paths(list_option_names(dimensions, name))
            for name, dimension in dimensions.items()
            if isinstance(dimension, Choice)
        }

    def get_point(self, candidate: Candidate) -> Point:
        """Return the point in `space` of `candidate`, which belongs to the searched space."""
        cell = get_cell(candidate)
        if not isinstance(cell, ModelCell):
            return candidate
        values = dict(candidate.values) if isinstance(candidate, Point) else {}
        choice_values = cell.choice_values.point.values
        return Point(values | {self._choice_prefix + name: value for name, value in choice_values.items()})

    def describe_candidate(self, candidate: Candidate) -> dict[str, Any]:
        """Return the active hyperparameters and choices of `candidate` by their display names."""
        if self.space is None:
            return {}
        cell = get_cell(candidate)
        draws = cell.choice_values.draws if isinstance(cell, ModelCell) else {}
        values = self.describe_values(self.get_point(candidate).values)
        return values | {self._choice_prefix + name: value for name, value in draws.items()}

    def describe_values(self, values: dict[str, Any]) -> dict[str, Any]:
        """Return the active `values` of a point by their display names, with each option's name for its index."""
        return {
            self.display_names[name]: self.option_names[name][value] if name in self.option_names else value
            for name, value in values.items()
            if value is not None
        }


def _shorten_paths(labels: Sequence[Any]) -> list[Any]:
    """Return `labels` with absolute paths cut to the part in which they differ."""
    paths = [label for label in labels if isinstance(label, str) and os.path.isabs(label)]
    prefix = os.path.commonpath(list(map(os.path.dirname, paths))) if paths else ""
    return [
        f".../{os.path.relpath(label, prefix)}" if isinstance(label, str) and label in paths else label
        for label in labels
    ]
