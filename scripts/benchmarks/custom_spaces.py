"""Search spaces that implement the public `Space` protocol as a user's code would."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import networkx as nx
import numpy as np

from search_spaces import Pool, Space

Genotype = tuple[Any, ...]
"""A cell as the baseline optimizers see it: an option index for each choice, or a float in [0, 1]."""


@dataclass(frozen=True)
class CustomCell:
    """A user-defined cell, identified by `string`. Every call of `graph` builds the graph again."""

    string: str
    graph: Callable[[], nx.DiGraph] = field(compare=False)
    parameter_count: int = field(compare=False)

    def __str__(self) -> str:
        return self.string

    @property
    def genotype(self) -> Genotype:
        """The option indices of a cell of a `CategoricalSpace`."""
        return tuple(map(int, self.string))


class CustomPool(Pool):
    """A fixed collection of `CustomCell` objects."""

    def params(self, cell: CustomCell) -> int:
        """Return the parameter count of `cell`."""
        return cell.parameter_count


class CategoricalSpace(Space):
    """Cells whose string has one digit for each categorical choice.

    `option_counts` gives the number of options of each choice. `build_graph` and `count_parameters` take a genotype.
    """

    def __init__(
        self,
        option_counts: Sequence[int],
        build_graph: Callable[[Genotype], nx.DiGraph],
        count_parameters: Callable[[Genotype], int],
    ) -> None:
        self.option_counts = option_counts
        self._build_graph = build_graph
        self._count_parameters = count_parameters

    def decode_genotype(self, genotype: Genotype) -> CustomCell:
        """Return the cell that `genotype` encodes."""
        cell_string = "".join(map(str, genotype))
        return CustomCell(cell_string, partial(self._build_graph, genotype), self._count_parameters(genotype))

    def sample(self, rng: np.random.Generator) -> CustomCell:
        """Return a cell drawn uniformly with `rng`."""
        return self.decode_genotype(tuple(rng.integers(self.option_counts).tolist()))

    def parse(self, text: str) -> CustomCell:
        """Return the cell whose string is `text`."""
        return self.decode_genotype(tuple(map(int, text)))

    def mutate(self, cell: CustomCell, rng: np.random.Generator) -> CustomCell:
        """Return a cell that differs from `cell` in one choice, drawn with `rng`."""
        return self.decode_genotype(mutate_genotype(cell.genotype, self.option_counts, rng))

    def params(self, cell: CustomCell) -> int:
        """Return the parameter count of `cell`."""
        return cell.parameter_count


def mutate_genotype(genotype: Genotype, option_counts: Sequence[int], rng: np.random.Generator) -> Genotype:
    """Return `genotype` with a new value at one random index. A 0 in `option_counts` marks a float."""
    index = int(rng.integers(len(genotype)))
    option_count = option_counts[index]
    mutated = list(genotype)
    if option_count:
        mutated[index] = (genotype[index] + int(rng.integers(1, option_count))) % option_count
    else:
        mutated[index] = rng.random()
    return tuple(mutated)
