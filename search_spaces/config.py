"""A space of hyperparameters, optionally combined with a space of cells."""

from __future__ import annotations

import json
from collections.abc import Callable, Mapping, Sequence
from copy import copy
from functools import cached_property
from typing import Any, Self

import numpy as np

from search_spaces.dimensions import Choice, Dimension
from search_spaces.space import Space, StringIdentityMixin

MAX_ENUMERATED_POINTS = 20_000
CELL_MUTATION_PROBABILITY = 0.6
"""The probability that a mutation changes the cell instead of the hyperparameters."""
MAX_MUTATION_SCALE = 0.3
MIN_MUTATION_SCALE_RATIO = 0.02
"""A mutation's scale is log-uniform between this fraction of `MAX_MUTATION_SCALE` and all of it."""


class Point(StringIdentityMixin):
    """An element of a `ConfigSpace`: `values` by dimension name, and a `cell` if the space has cells.

    The value of a `Choice` is the index of its option, and the value of an inactive dimension is None.
    """

    __slots__ = ("cell", "values")

    def __init__(self, values: dict[str, Any], cell: Any = None) -> None:
        self.values = values
        self.cell = cell
        self._string = json.dumps(values if cell is None else [str(cell), values])


def get_cell(point: Any) -> Any:
    """Return the cell of `point`, which is None in a space without cells. If `point` is a cell, return it."""
    return point.cell if isinstance(point, Point) else point


class ConfigSpace(Space):
    """The product of named `dimensions`. With `cells`, each point also has a cell, which determines its level."""

    def __init__(self, dimensions: Mapping[str, Dimension], *, cells: Space | None = None) -> None:
        if not dimensions:
            raise ValueError("a ConfigSpace needs at least one dimension")
        self.dimensions = dict(dimensions)
        self.cells = cells
        self.levels = 1 if cells is None else cells.levels

    def is_active(self, name: str, earlier_values: Mapping[str, Any]) -> bool:
        """Return whether the dimension `name` has a value when the preceding dimensions have `earlier_values`."""
        condition = self.dimensions[name].when
        if condition is None:
            return True
        parent_name, option_index = condition
        return earlier_values[parent_name] == option_index

    def complete_point(self, values: Mapping[str, Any], cell: Any, rng: np.random.Generator) -> Point:
        """Return the point with `values` and `cell`.

        Missing values and a missing cell are sampled with `rng`. Values of inactive dimensions become None.
        """
        complete_values: dict[str, Any] = {}
        for name, dimension in self.dimensions.items():
            if not self.is_active(name, complete_values):
                complete_values[name] = None
            elif values.get(name) is None:
                complete_values[name] = dimension.sample(rng)
            else:
                complete_values[name] = values[name]
        if cell is None and self.cells is not None:
            cell = self.cells.sample(rng)
        return Point(complete_values, cell)

    def sample(self, rng: np.random.Generator) -> Point:
        """Return a point whose values and cell are sampled with `rng`."""
        return self.complete_point({}, None, rng)

    def parse(self, text: str) -> Point:
        """Return the point whose JSON string is `text`."""
        cell_string = None
        try:
            if self.cells is None:
                values = json.loads(text)
            else:
                cell_string, values = json.loads(text)
            is_valid = list(values) == list(self.dimensions)
        except (ValueError, TypeError):
            is_valid = False
        if not is_valid:
            raise ValueError(f"{text!r} is not a point with the dimensions {', '.join(self.dimensions)}")
        return Point(values, None if self.cells is None else self.cells.parse(str(cell_string)))

    def resolve_cell(self, cell: Any) -> Point:
        """Return `cell` if it is a point, and otherwise the point that it denotes."""
        return cell if isinstance(cell, Point) else super().resolve_cell(cell)

    def mutate(self, cell: Point, rng: np.random.Generator) -> Point:
        """Return a neighbor of the point `cell`, sampled with `rng`.

        It has either a mutated cell, or at least one dimension perturbed at a random scale.
        """
        if self.cells is not None and rng.random() < CELL_MUTATION_PROBABILITY:
            return Point(cell.values, self.cells.mutate(cell.cell, rng))
        active_names = [name for name, value in cell.values.items() if value is not None]
        scale_draw, mutation_rate, index_draw, *draws = rng.random(3 + len(active_names)).tolist()
        scale = MAX_MUTATION_SCALE * MIN_MUTATION_SCALE_RATIO**scale_draw
        forced_index = int(index_draw * len(active_names))
        values = dict(cell.values)
        for index, (name, draw) in enumerate(zip(active_names, draws, strict=True)):
            dimension = self.dimensions[name]
            probability = mutation_rate * scale if isinstance(dimension, Choice) else mutation_rate
            if index == forced_index or draw < probability:
                values[name] = dimension.perturb(values[name], scale, rng)
        return self.complete_point(values, cell.cell, rng)

    def params(self, cell: Point) -> int | None:
        """Return the parameter count of the cell in the point `cell`, or None in a space without cells."""
        return None if self.cells is None else self.cells.params(cell.cell)

    def sized_by(self, params: Callable[[Any], float | None]) -> Self:
        """Return a copy whose space of cells is sized by `params`, which receives a cell and not a point."""
        if self.cells is None:
            raise ValueError("sized_by needs a space with cells; hyperparameters alone have no size")
        sized_space = copy(self)
        sized_space.cells = self.cells.sized_by(params)
        return sized_space

    def get_size_function(self) -> Callable[[Any], float | None] | None:
        """Return the size function of the space of cells, or None."""
        return None if self.cells is None else self.cells.get_size_function()

    def members(self) -> Sequence[Point] | None:
        """Return every point, or None if there may be more than `MAX_ENUMERATED_POINTS`."""
        return self._members

    def level(self, cell: Point) -> int:
        """Return the level of the cell in the point `cell`, or 1 in a space without cells."""
        return 1 if self.cells is None else self.cells.level(cell.cell)

    def roots(self) -> Sequence[Point]:
        """Return a point for each cell of level 1, with values sampled from a fixed seed."""
        if self.cells is None:
            return []
        rng = np.random.default_rng(0)
        return [self.complete_point({}, root, rng) for root in self.cells.roots()]

    def expand(self, cell: Point) -> Sequence[Point]:
        """Return the points that keep the values of the point `cell` and extend its cell by one level."""
        if self.cells is None:
            return []
        return [Point(cell.values, child) for child in self.cells.expand(cell.cell)]

    def grow(self, cell: Point, rng: np.random.Generator) -> Point:
        """Extend the cell in the point `cell` by one level and possibly mutate its values, using `rng`."""
        if self.cells is None:
            return cell
        return Point(self.mutate(cell, rng).values, self.cells.grow(cell.cell, rng))

    @cached_property
    def _members(self) -> list[Point] | None:
        cells = [None] if self.cells is None else self.cells.members()
        if cells is None:
            return None
        max_point_count = len(cells)
        values_by_name: dict[str, Sequence[Any]] = {}
        for name, dimension in self.dimensions.items():
            values = dimension.list_values(MAX_ENUMERATED_POINTS)
            if not values:
                return None
            values_by_name[name] = values
            max_point_count *= len(values)
        if max_point_count > MAX_ENUMERATED_POINTS:
            return None
        assignments = self._enumerate_assignments(values_by_name)
        return [Point(assignment, cell) for cell in cells for assignment in assignments]

    def _enumerate_assignments(self, values_by_name: Mapping[str, Sequence[Any]]) -> list[dict[str, Any]]:
        """Return the Cartesian product of `values_by_name`, with None for each inactive dimension."""
        assignments: list[dict[str, Any]] = [{}]
        for name, values in values_by_name.items():
            assignments = [
                {**assignment, name: value}
                for assignment in assignments
                for value in (values if self.is_active(name, assignment) else [None])
            ]
        return assignments

    def __repr__(self) -> str:
        return f"ConfigSpace({self.dimensions!r}, cells={self.cells!r})"
