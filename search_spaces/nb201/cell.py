"""NAS-Bench-201 cells: four nodes, with one operation on each of the six edges between them."""

import re
from collections.abc import Sequence
from functools import cache
from itertools import product

import numpy as np

from search_spaces.graph import (
    ADD_NODE,
    INPUT_NODE,
    OUTPUT_NODE,
    Edge,
    Graph,
    find_live_edges,
    make_operation_node,
)
from search_spaces.nb201 import layout
from search_spaces.nb201.layout import EDGES, OPERATIONS, OUTPUT_INDEX
from search_spaces.networks.layers import Cost, NetworkSpec
from search_spaces.space import (
    BuiltinCell,
    Space,
    Wiring,
    describe_unknown_operation,
    make_parse_error,
    normalize_cell_string,
)

Encoding = tuple[str, ...]
"""The operation on each of `EDGES`."""

NOTATION = "|{}~0|+|{}~0|{}~1|+|{}~0|{}~1|{}~2|"
"""The benchmark's string format, with a field for each operation of an encoding."""
_NOTATION_PATTERN = re.compile(re.escape(NOTATION).replace(r"\{\}", r"(\w+)"))
_EXAMPLE = NOTATION.format("nor_conv_3x3", "none", "nor_conv_1x1", "skip_connect", "none", "nor_conv_3x3")
_OPERATION_NODES = {
    "skip_connect": make_operation_node("id"),
    "nor_conv_1x1": make_operation_node("conv", 1),
    "nor_conv_3x3": make_operation_node("conv", 3),
    "avg_pool_3x3": make_operation_node("avg", 3),
}
_WIRING_NAMES = {
    "skip_connect": "id",
    "nor_conv_1x1": "conv1",
    "nor_conv_3x3": "conv3",
    "avg_pool_3x3": "avg",
}
_EDGE_LEVELS = (3, 2, 3, 1, 3, 2)
"""The level that adds each of `EDGES`: first the edge from input to output, then node 2's edges, then node 1's."""


class NB201Cell(BuiltinCell):
    """The representative of one of the benchmark's 6,466 equivalence classes, with the encoding `ops`.

    Get cells from `NB201Space`, since the constructor does not canonicalize.
    """

    __slots__ = ("level", "ops")

    def __init__(self, ops: Encoding) -> None:
        self.ops = ops
        self.level = _compute_level(ops)
        self._string = NOTATION.format(*ops)

    def build_tuple_graph(self) -> Graph:
        """Return the graph with a node for each live operation and for each sum."""
        live_operations = _find_live_operations(self.ops)
        nodes = [INPUT_NODE]
        edges: list[Edge] = []
        graph_indices = {0: 0}
        for value in range(1, OUTPUT_INDEX + 1):
            terms = [
                (source, operation) for (source, target), operation in live_operations if target == value
            ]
            if not terms and value < OUTPUT_INDEX:
                continue
            graph_indices[value] = len(nodes) + len(terms)
            for source, operation in terms:
                edges += ((graph_indices[source], len(nodes)), (len(nodes), graph_indices[value]))
                nodes.append(_OPERATION_NODES[operation])
            nodes.append(OUTPUT_NODE if value == OUTPUT_INDEX else ADD_NODE)
        return Graph(tuple(nodes), tuple(edges))

    def get_wiring(self) -> Wiring:
        """Return the live operations as a `Wiring` that reads only input 1, the previous cell's output."""
        live_operations = _find_live_operations(self.ops)
        values = sorted({target for (_, target), _ in live_operations})
        wiring_indices = {value: index for index, value in enumerate([0, *values], start=1)}
        return tuple(
            tuple(
                (wiring_indices[source], _WIRING_NAMES[operation])
                for (source, target), operation in live_operations
                if target == value
            )
            for value in values
        )

    def compute_cost(self, spec: NetworkSpec) -> Cost:
        """Return the cost of the benchmark's network for this cell and `spec`."""
        return layout.compute_network_cost(self.ops, spec)

    def params(self) -> int:
        """Return the parameter count of the benchmark's CIFAR-10 network."""
        return self.compute_cost(layout.PRESETS["cifar"]).params


def _compute_level(encoding: Encoding) -> int:
    levels = [level for level, operation in zip(_EDGE_LEVELS, encoding, strict=True) if operation != "none"]
    return max(levels, default=1)


def _find_live_operations(encoding: Encoding) -> list[tuple[Edge, str]]:
    """Return each edge that lies on a path from input to output, with its operation."""
    operations = {
        edge: operation for edge, operation in zip(EDGES, encoding, strict=True) if operation != "none"
    }
    return [(edge, operations[edge]) for edge in find_live_edges(list(operations), OUTPUT_INDEX)]


def _format_expression(encoding: Encoding) -> str:
    """Return the expression that `encoding` computes, which identifies its equivalence class.

    The symbols are the benchmark's, with "#" for zero, because their sort order determines its classes.
    """
    terms: list[list[str]] = [["0"], [], [], []]
    for (source, target), operation in zip(EDGES, encoding, strict=True):
        operand = "+".join(sorted(terms[source]))
        if operation == "none" or operand == "#":
            terms[target].append("#")
        elif operation == "skip_connect":
            terms[target].append(operand)
        else:
            terms[target].append(f"({operand})@{operation}")
    return "+".join(sorted(terms[OUTPUT_INDEX]))


def _count_dead_edges(encoding: Encoding) -> int:
    return len(EDGES) - encoding.count("none") - len(_find_live_operations(encoding))


@cache
def _get_canonical_cells() -> dict[Encoding, NB201Cell]:
    """Return the canonical cell of each of the 15,625 encodings."""
    equivalence_classes: dict[str, list[Encoding]] = {}
    for encoding in product(OPERATIONS, repeat=len(EDGES)):
        equivalence_classes.setdefault(_format_expression(encoding), []).append(encoding)
    cells = {}
    for encodings in equivalence_classes.values():
        representative = min(
            encodings, key=lambda member: (_count_dead_edges(member), _compute_level(member))
        )
        cells.update(dict.fromkeys(encodings, NB201Cell(representative)))
    return cells


@cache
def _list_connected_cells(level: int | None = None) -> tuple[NB201Cell, ...]:
    """Return the cells of `level`, or of all levels, that have a path from input to output."""
    cells = dict.fromkeys(_get_canonical_cells().values())
    return tuple(cell for cell in cells if level in (None, cell.level) and _find_live_operations(cell.ops))


@cache
def _list_children(cell: NB201Cell) -> tuple[NB201Cell, ...]:
    edge_options = [
        OPERATIONS if level == cell.level + 1 else (operation,)
        for level, operation in zip(_EDGE_LEVELS, cell.ops, strict=True)
    ]
    children = dict.fromkeys(_get_canonical_cells()[encoding] for encoding in product(*edge_options))
    return tuple(child for child in children if child.level == cell.level + 1)


class NB201Space(Space):
    """The cells that have a path from input to output, in three levels. It parses all 15,625 cell strings."""

    levels = 3

    def sample(self, rng: np.random.Generator) -> NB201Cell:
        """Return a cell of level 3, sampled uniformly with `rng`."""
        cells = _list_connected_cells(self.levels)
        return cells[int(rng.random() * len(cells))]

    def parse(self, text: str) -> NB201Cell:
        """Return the canonical cell of `text`, which is in the benchmark's notation."""
        match = _NOTATION_PATTERN.fullmatch(normalize_cell_string(text))
        if not match:
            raise make_parse_error(text, "it is not six edges in NAS-Bench-201 notation", _EXAMPLE)
        for operation in match.groups():
            if operation not in OPERATIONS:
                raise make_parse_error(text, describe_unknown_operation(operation, OPERATIONS), _EXAMPLE)
        return _get_canonical_cells()[match.groups()]

    def mutate(self, cell: NB201Cell, rng: np.random.Generator) -> NB201Cell:
        """Change the operation on one edge of `cell` with `rng`, until a different connected cell results."""
        encoding = cell.ops
        while True:
            draw = int(rng.random() * len(EDGES) * len(OPERATIONS))
            edge_index, operation_index = divmod(draw, len(OPERATIONS))
            encoding = (*encoding[:edge_index], OPERATIONS[operation_index], *encoding[edge_index + 1 :])
            child = _get_canonical_cells()[encoding]
            if child != cell and _find_live_operations(encoding):
                return child

    def members(self) -> Sequence[NB201Cell]:
        """Return every cell that has a path from input to output."""
        return _list_connected_cells()

    def level(self, cell: NB201Cell) -> int:
        """Return the highest level among the edges of `cell`."""
        return cell.level

    def roots(self) -> Sequence[NB201Cell]:
        """Return the cells whose only edge leads from input to output."""
        return _list_connected_cells(1)

    def expand(self, cell: NB201Cell) -> Sequence[NB201Cell]:
        """Return the cells that add the next level's edges to `cell`."""
        return _list_children(cell)
