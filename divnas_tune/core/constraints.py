"""The constraints that are checked before training: the size limits and the user's `constraint` function.

Constraints whose values come with a result are modeled in `surrogates.feasibility`.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from divnas_tune.core.options import Options
from search_spaces import Cell, ModelCell, Point, Space, network_cost
from search_spaces.config import get_cell
from search_spaces.space import BuiltinCell

RANDOM_SAMPLE_COUNT = 4000
"""The number of random cells that `find_feasible_cell` tests before it starts a local search."""
DESCENT_STEP_COUNT = 2000
"""The number of mutations in that local search."""
MODEL_RANDOM_SAMPLE_COUNT = 32
MODEL_DESCENT_STEP_COUNT = 600
"""A `ModelSpace` gets fewer attempts, since measuring each cell requires tracing its model."""
ASCENT_STEP_COUNT = 600
"""The number of mutations that `maximize_over_feasible` tests at each level."""


def get_cell_size(
    space: Space, point: Cell | Point, network: dict[str, Any] | None, size_name: str = "params"
) -> int | None:
    """Return the size of `point`, or None if `space` does not know it.

    `size_name` is "params" or "multiply_adds". A built-in cell is measured in the network that the keyword
    arguments in `network` describe.
    """
    cell = get_cell(point)
    if isinstance(cell, BuiltinCell):
        return getattr(network_cost(cell, **(network or {})), size_name)
    if isinstance(cell, ModelCell):
        return None if cell.trace is None else getattr(cell.trace, size_name)
    return space.params(point) if size_name == "params" else None


def _is_buildable(point: Cell | Point) -> bool:
    """Return False if `point` is a user's model that could not be built and traced."""
    cell = get_cell(point)
    return not isinstance(cell, ModelCell) or cell.trace is not None


class Constraints:
    """Tests cells of `space` against `max_params`, `max_multiply_adds` and `constraint` in `options`."""

    def __init__(self, space: Space, options: Options) -> None:
        self._space = space
        self._options = options
        size_limits = {"params": options.max_params, "multiply_adds": options.max_multiply_adds}
        self._size_limits = {name: limit for name, limit in size_limits.items() if limit is not None}
        self.is_active = bool(self._size_limits) or options.constraint is not None
        """Whether `options` sets any constraint."""

    def is_feasible(self, cell: Cell | Point) -> bool:
        """Return whether `cell` can be built and meets the size limits and the `constraint` function."""
        if self._size_limits and not self.meets_size_limits(cell):
            return False
        return self.meets_constraint(cell) and _is_buildable(cell)

    def meets_size_limits(self, cell: Cell | Point) -> bool:
        """Return whether `cell` can be built and exceeds no size limit."""
        return self.compute_size_ratio(cell) <= 1

    def meets_constraint(self, cell: Cell | Point) -> bool:
        """Return whether the `constraint` function, if there is one, accepts `cell`."""
        try:
            return self._options.constraint is None or bool(self._options.constraint(cell))
        except Exception:
            if _is_buildable(cell):
                raise
            return False  # The function may have read the size of a model that cannot be built.

    def compute_size_ratio(self, cell: Cell | Point) -> float:
        """Return the largest ratio of a size of `cell` to its limit.

        The ratio is 1 without size limits, and infinite for a model that cannot be built.
        """
        if not _is_buildable(cell):
            return math.inf
        return max(
            (self._measure_size(cell, name) / limit for name, limit in self._size_limits.items()), default=1
        )

    def find_feasible_cell(self, roots: Sequence[Any]) -> Any:
        """Return a feasible cell, or raise `ValueError` if none is found.

        A space that lists its members is scanned. Otherwise the cells in `roots` are tested, then random cells,
        and then, under a size limit, mutations of the smallest cell so far (stochastic hill climbing).
        """
        space = self._space
        rng = np.random.default_rng(0)
        members = space.members()
        sample_count = RANDOM_SAMPLE_COUNT
        descent_step_count = DESCENT_STEP_COUNT if self._size_limits else 0
        if self._size_limits and isinstance(get_cell(space.sample(np.random.default_rng(0))), ModelCell):
            sample_count = MODEL_RANDOM_SAMPLE_COUNT
            descent_step_count = MODEL_DESCENT_STEP_COUNT
            if members and len(members) > descent_step_count:
                members = None
        listed_cells = members or roots
        attempt_count = len(members) if members else len(roots) + sample_count + descent_step_count
        smallest_cell = None
        for attempt in range(attempt_count):
            if attempt < len(listed_cells):
                cell = listed_cells[attempt]
            elif attempt < len(listed_cells) + sample_count:
                cell = space.sample(rng)
            else:
                cell = space.mutate(smallest_cell, rng)
            if self.is_feasible(cell):
                return cell
            if self._size_limits and (
                smallest_cell is None
                or self.compute_size_ratio(cell) <= self.compute_size_ratio(smallest_cell)
            ):
                smallest_cell = cell
        raise ValueError(self._describe_infeasibility(smallest_cell))

    def maximize_over_feasible(self, objective: Callable[[Any], float]) -> float:
        """Return the maximum of `objective`, a non-negative function, over the feasible cells.

        The result is exact for a space that lists its members. Otherwise it is a lower bound, from stochastic hill
        climbing at each level.
        """
        space = self._space
        rng = np.random.default_rng(0)
        if members := space.members():
            return max(map(objective, filter(self.is_feasible, members)))

        def compute_penalized_objective(cell: Cell | Point) -> float:
            return objective(cell) if self.is_feasible(cell) else -self.compute_size_ratio(cell)

        cell = self.find_feasible_cell(space.roots())
        best_value = objective(cell)
        for _ in range(space.levels):
            current_value = compute_penalized_objective(cell)
            for _ in range(ASCENT_STEP_COUNT):
                neighbor = space.mutate(cell, rng)
                neighbor_value = compute_penalized_objective(neighbor)
                if neighbor_value >= current_value:
                    cell = neighbor
                    current_value = neighbor_value
            cell = space.grow(cell, rng)
            best_value = max(best_value, current_value)
        return best_value

    def _describe_infeasibility(self, smallest_cell: Cell | Point | None) -> str:
        if smallest_cell is None or self.meets_size_limits(smallest_cell):
            return "no cell that was tested meets the constraint and the size limits; relax them"
        limits = " and ".join(f"max_{name}={limit:,}" for name, limit in self._size_limits.items())
        sizes = " and ".join(
            f"{self._measure_size(smallest_cell, name):,} {name.replace('_', '-')}"
            for name in self._size_limits
        )
        return f"no cell meets {limits}: the smallest found has {sizes}; raise the limit"

    def _measure_size(self, cell: Cell | Point, size_name: str) -> int:
        """Return the size `size_name` of the largest network that `cell` is trained in."""
        if self._options.network_costs:
            return max((getattr(cost, size_name) for cost in self._options.network_costs(cell)), default=0)
        size = get_cell_size(self._space, cell, self._options.network, size_name)
        if size is None:
            raise ValueError(
                f"max_{size_name} needs a space that knows its cells' {size_name}; use constraint= instead"
            )
        return size
