"""The NAS-Bench-101 space (Ying et al., ICML 2019).

A cell is a directed acyclic graph of up to seven nodes and nine edges, with an operation on each inner node.
"""

import re
from collections.abc import Iterable, Sequence
from functools import lru_cache
from itertools import combinations, permutations
from typing import NamedTuple

import numpy as np

from search_spaces.graph import INPUT_NODE, OUTPUT_NODE, Edge, Graph, find_live_edges, make_operation_node
from search_spaces.networks.layers import (
    STAGE_COUNT,
    BatchNorm,
    Classifier,
    Cost,
    Layer,
    NetworkSpec,
    compute_cost,
    downsample_size,
    make_conv,
)
from search_spaces.space import (
    BuiltinCell,
    Space,
    describe_unknown_operation,
    make_parse_error,
    normalize_cell_string,
)

Edges = tuple[Edge, ...]

MAX_NODES = 7
MAX_EDGES = 9
OPERATIONS = ("conv3x3-bn-relu", "conv1x1-bn-relu", "maxpool3x3")
PRESETS = {"proxy": NetworkSpec(depth=9, width=128), "cifar": NetworkSpec(depth=9, width=128)}

_OPERATION_NODES = {
    "conv3x3-bn-relu": make_operation_node("conv", 3),
    "conv1x1-bn-relu": make_operation_node("conv", 1),
    "maxpool3x3": make_operation_node("max", 3),
}
_CONV_KERNELS = {"conv3x3-bn-relu": 3, "conv1x1-bn-relu": 1}
_EXAMPLE = "010/001/000:input,conv3x3-bn-relu,output"
_ALL_EDGES = tuple(combinations(range(MAX_NODES), 2))
_CHANGE_OPERATION = 0
_INSERT_NODE = 3
"""Of the four mutation types, types 1 and 2 toggle that many edges."""


class _CanonicalEdges(NamedTuple):
    """A cell's renumbered `edges`, and each order of the original inner nodes that gives them."""

    edges: Edges
    node_orders: list[tuple[int, ...]]


class _CostTable(NamedTuple):
    """The cost of all layers but the inner nodes, and the cost of each operation at each inner node."""

    fixed_cost: Cost
    node_costs: list[dict[str, Cost]]


class NB101Cell(BuiltinCell):
    """A cell without dead nodes, in the node order that comes first in the benchmark's enumeration.

    `ops` are the operations of the inner nodes. In `edges`, node 0 is the input and node `len(ops) + 1` the output.
    """

    __slots__ = ("edges", "ops")

    def __init__(self, edges: Iterable[Edge], ops: Sequence[str]) -> None:
        self.edges, node_orders = _canonicalize_edges(tuple(sorted(edges)), len(ops) + 2)
        labels = min([OPERATIONS.index(ops[node - 1]) for node in order] for order in node_orders)
        self.ops = tuple(OPERATIONS[label] for label in labels)
        self._string = f"{_format_adjacency_matrix(self.edges)}:{','.join(('input', *self.ops, 'output'))}"

    def build_tuple_graph(self) -> Graph:
        """Return the graph of the input, the operations and the output."""
        inner_nodes = (_OPERATION_NODES[operation] for operation in self.ops)
        return Graph((INPUT_NODE, *inner_nodes, OUTPUT_NODE), self.edges)

    def compute_cost(self, spec: NetworkSpec) -> Cost:
        """Return the cost of the benchmark's network for this cell and `spec`."""
        table = _build_cost_table(self.edges, spec)
        costs = (costs[operation] for costs, operation in zip(table.node_costs, self.ops, strict=True))
        return sum(costs, table.fixed_cost)

    def params(self) -> int:
        """Return the parameter count of the benchmark's CIFAR-10 network."""
        return self.compute_cost(PRESETS["cifar"]).params


@lru_cache(maxsize=16384)
def _canonicalize_edges(edges: Edges, node_count: int) -> _CanonicalEdges:
    """Remove the dead `edges`, and choose the topological order of the nodes with the smallest bit mask."""
    output = node_count - 1
    live_edges = find_live_edges(edges, output)
    if not live_edges:
        raise ValueError("no path leads from input to output")
    if len(live_edges) > MAX_EDGES:
        raise ValueError(f"it has {len(live_edges)} edges and the limit is {MAX_EDGES}")
    inner_nodes = sorted({source for source, _ in live_edges} - {0})
    inner_edges = [(source, target) for source, target in live_edges if source > 0 and target < output]
    orders_by_edges: dict[Edges, list[tuple[int, ...]]] = {}
    for order in permutations(inner_nodes):
        if all(order.index(source) < order.index(target) for source, target in inner_edges):
            new_indices = {node: index for index, node in enumerate((0, *order, output))}
            renumbered = sorted((new_indices[source], new_indices[target]) for source, target in live_edges)
            orders_by_edges.setdefault(tuple(renumbered), []).append(order)
    canonical_edges = min(orders_by_edges, key=_compute_bit_mask)
    return _CanonicalEdges(canonical_edges, orders_by_edges[canonical_edges])


def _compute_bit_mask(edges: Edges) -> int:
    """Return the upper triangle of the adjacency matrix as an integer, column by column from the lowest bit."""
    return sum(1 << (source + target * (target - 1) // 2) for source, target in edges)


@lru_cache(maxsize=16384)
def _format_adjacency_matrix(edges: Edges) -> str:
    nodes = range(max(target for _, target in edges) + 1)
    return "/".join(
        "".join("1" if (source, target) in edges else "0" for target in nodes) for source in nodes
    )


@lru_cache(maxsize=16384)
def _build_cost_table(edges: Edges, spec: NetworkSpec) -> _CostTable:
    output = max(target for _, target in edges)
    widths = _compute_node_widths(edges, output, spec)
    fixed_cost = compute_cost(_make_conv_norm(spec.in_channels, spec.width, 3), spec.image_size)
    fixed_cost += compute_cost([Classifier(4 * spec.width, spec.num_classes)], (1, 1))
    for source, target in edges:
        if source == 0:
            fixed_cost += _compute_projection_cost(widths[target], spec)
    return _CostTable(fixed_cost, [_compute_operation_costs(widths[node], spec) for node in range(1, output)])


def _compute_node_widths(edges: Edges, output: int, spec: NetworkSpec) -> dict[int, tuple[int, ...]]:
    """Return the channel count of each node but the input in each of the three stages.

    The nodes that are concatenated into `output` divide its channels. Any other node is as wide as its widest target.
    """
    widths: dict[int, tuple[int, ...]] = {output: (spec.width, 2 * spec.width, 4 * spec.width)}
    concatenated_nodes = [source for source, target in edges if target == output and source > 0]
    for index, node in enumerate(concatenated_nodes):
        divisions = (divmod(width, len(concatenated_nodes)) for width in widths[output])
        widths[node] = tuple(
            quotient + 1 if index < remainder else quotient for quotient, remainder in divisions
        )
    for node in range(output - 1, 0, -1):
        if node not in widths:
            widths[node] = max(widths[target] for source, target in edges if source == node)
    return widths


def _make_conv_norm(in_channels: int, out_channels: int, kernel: int) -> list[Layer]:
    return [make_conv(in_channels, out_channels, kernel), BatchNorm(out_channels)]


@lru_cache(maxsize=256)
def _compute_projection_cost(widths: tuple[int, ...], spec: NetworkSpec) -> Cost:
    """Return the cost, over all cells, of the 1x1 convolution from the input to a node with `widths` by stage."""
    total_cost = Cost()
    in_channels = spec.width
    for cell_index in range(spec.depth):
        stage = cell_index // (spec.depth // STAGE_COUNT)
        size = downsample_size(spec.image_size, 2**stage)
        total_cost += compute_cost(_make_conv_norm(in_channels, widths[stage], 1), size)
        in_channels = spec.width * 2**stage
    return total_cost


@lru_cache(maxsize=256)
def _compute_operation_costs(widths: tuple[int, ...], spec: NetworkSpec) -> dict[str, Cost]:
    """Return the cost, over all cells, of each operation at a node with `widths` by stage."""
    costs = dict.fromkeys(OPERATIONS, Cost())
    for stage, width in enumerate(widths):
        for operation, kernel in _CONV_KERNELS.items():
            layers = _make_conv_norm(width, width, kernel) * (spec.depth // STAGE_COUNT)
            costs[operation] += compute_cost(layers, downsample_size(spec.image_size, 2**stage))
    return costs


class NB101Space(Space):
    """All 423,624 cells, as one level. To search only the rows of a tabular benchmark, put them in a `Pool`."""

    def sample(self, rng: np.random.Generator) -> NB101Cell:
        """Return a cell of seven nodes and eight or nine edges, by rejection sampling with `rng`."""
        while True:
            edge_order = rng.permutation(len(_ALL_EDGES))
            edge_count = rng.integers(MAX_EDGES - 1, MAX_EDGES + 1)
            edges = [_ALL_EDGES[index] for index in edge_order[:edge_count]]
            if len({source for source, _ in edges}) == len({target for _, target in edges}) == MAX_NODES - 1:
                labels = rng.integers(len(OPERATIONS), size=MAX_NODES - 2)
                return NB101Cell(edges, [OPERATIONS[label] for label in labels])

    def parse(self, text: str) -> NB101Cell:
        """Return the cell of `text`: the rows of an adjacency matrix, a colon, and the nodes' names."""
        matrix, _, names = normalize_cell_string(text).partition(":")
        try:
            return _parse_cell(matrix.split("/"), names.split(","))
        except ValueError as error:
            raise make_parse_error(text, str(error), _EXAMPLE) from None

    def mutate(self, cell: NB101Cell, rng: np.random.Generator) -> NB101Cell:
        """Change one operation of `cell`, toggle one or two edges, or insert a node on an edge, using `rng`."""
        while True:
            edges = set(cell.edges)
            operations = list(cell.ops)
            new_operation = OPERATIONS[rng.integers(len(OPERATIONS))]
            mutation_type = rng.integers(4)
            if mutation_type == _CHANGE_OPERATION and operations:
                operations[rng.integers(len(operations))] = new_operation
            elif mutation_type == _INSERT_NODE and len(operations) < MAX_NODES - 2:
                source, target = cell.edges[rng.integers(len(cell.edges))]
                edges = _subdivide_edge(edges, source, target)
                operations.insert(target - 1, new_operation)
            else:
                possible_edges = list(combinations(range(len(operations) + 2), 2))
                toggled_indices = rng.integers(len(possible_edges), size=mutation_type)
                edges ^= {possible_edges[index] for index in toggled_indices}
            try:
                child = NB101Cell(edges, operations)
            except ValueError:
                continue
            if child != cell:
                return child


def _parse_cell(rows: list[str], node_names: list[str]) -> NB101Cell:
    node_count = len(node_names)
    if not 2 <= node_count <= MAX_NODES or node_names[0] != "input" or node_names[-1] != "output":
        raise ValueError(f"it needs 2 to {MAX_NODES} nodes, from input to output")
    if len(rows) != node_count or not all(re.fullmatch(f"[01]{{{node_count}}}", row) for row in rows):
        raise ValueError(f"its {node_count} nodes need {node_count} rows of {node_count} zeros and ones")
    operations = node_names[1:-1]
    for operation in operations:
        if operation not in OPERATIONS:
            raise ValueError(describe_unknown_operation(operation, OPERATIONS))
    edges = [
        (source, target) for source, row in enumerate(rows) for target, bit in enumerate(row) if bit == "1"
    ]
    if any(source >= target for source, target in edges):
        raise ValueError("every edge must lead to a later node")
    return NB101Cell(edges, operations)


def _subdivide_edge(edges: set[Edge], source: int, target: int) -> set[Edge]:
    """Return `edges` with a new node between `source` and `target`. It takes the index `target`."""

    def shift_index(node: int) -> int:
        return node + 1 if node >= target else node

    shifted_edges = {(shift_index(start), shift_index(end)) for start, end in edges - {(source, target)}}
    return shifted_edges | {(source, target), (target, target + 1)}
