"""A cell's graph as tuples, which is much faster to build in bulk than a networkx graph."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from functools import lru_cache
from numbers import Real
from typing import TYPE_CHECKING, Any, NamedTuple

if TYPE_CHECKING:
    import networkx as nx

Node = tuple[tuple[str, str | float], ...]
"""A node's (name, value) attributes, sorted by name. A string value is categorical and a number is numeric."""
Edge = tuple[int, int]
"""The indices of an edge's source node and target node."""

MAX_NODES = 2000


def make_node(**attributes: str | float) -> Node:
    """Return the node with `attributes`."""
    return tuple(sorted(attributes.items()))


def make_operation_node(operation: str, kernel: int = 0, padding: int | None = None) -> Node:
    """Return the node of an `operation` with stride 1 that keeps the cell's width, the unit of `channels`.

    `padding` defaults to half of `kernel`, rounded down.
    """
    if padding is None:
        padding = kernel // 2
    return make_node(op=operation, channels=1, kernel=kernel, stride=1, padding=padding)


INPUT_NODE = make_node(op="input")
OUTPUT_NODE = make_node(op="output")
ADD_NODE = make_node(op="add")


class Graph(NamedTuple):
    """A directed graph whose `edges` refer to `nodes` by index."""

    nodes: tuple[Node, ...]
    edges: tuple[Edge, ...]

    def to_networkx(self) -> nx.DiGraph:
        """Return the equivalent `networkx.DiGraph`, whose nodes are the indices."""
        import networkx as nx

        graph = nx.DiGraph()
        graph.add_nodes_from(enumerate(map(dict, self.nodes)))
        graph.add_edges_from(self.edges)
        return graph


def find_live_edges(edges: Sequence[Edge], output_index: int) -> list[Edge]:
    """Return the `edges` that lie on a path from node 0 to node `output_index`.

    `edges` must be in topological order: each edge comes after all edges into its source.
    """
    input_descendants = {0}
    for source, target in edges:
        if source in input_descendants:
            input_descendants.add(target)
    output_ancestors = {output_index}
    for source, target in reversed(edges):
        if target in output_ancestors:
            output_ancestors.add(source)
    return [
        (source, target)
        for source, target in edges
        if source in input_descendants and target in output_ancestors
    ]


def get_graph(cell_or_graph: Any) -> Graph:
    """Return the `Graph` of `cell_or_graph`: a built-in cell, a user-defined cell or a `networkx.DiGraph`."""
    if hasattr(cell_or_graph, "build_tuple_graph"):
        return cell_or_graph.build_tuple_graph()
    import networkx as nx

    graph = cell_or_graph.graph() if callable(getattr(cell_or_graph, "graph", None)) else cell_or_graph
    if not isinstance(graph, nx.DiGraph):
        hint = "; convert a string to a cell with space.parse" if isinstance(cell_or_graph, str) else ""
        raise TypeError(f"expected a cell or a networkx.DiGraph, got {type(graph).__name__}{hint}")
    if not 0 < len(graph) <= MAX_NODES:
        raise ValueError(f"a graph must have 1 to {MAX_NODES} nodes, got {len(graph)}")
    return _convert_networkx_graph(graph)


def _convert_networkx_graph(graph: nx.DiGraph) -> Graph:
    indices = {name: index for index, name in enumerate(graph)}
    try:
        nodes = [_convert_node_cached(tuple(attributes.items())) for _, attributes in graph.nodes(data=True)]
    except TypeError:  # An unhashable value, such as a list, cannot be a cache key.
        nodes = [_convert_node(attributes.items()) for _, attributes in graph.nodes(data=True)]
    edges = [
        (indices[source], indices[target]) for source, targets in graph.adjacency() for target in targets
    ]
    return Graph(tuple(nodes), tuple(edges))


def _convert_node(attributes: Iterable[tuple[Any, Any]]) -> Node:
    """Return the node with `attributes`, with numbers as floats and all other values as strings."""
    converted: dict[str, str | float] = {}
    for name, value in attributes:
        if isinstance(value, Real) and not math.isfinite(value):
            raise ValueError(f"a node has {name}={value}; numeric attributes must be finite")
        converted[str(name)] = float(value) if isinstance(value, Real) else str(value)
    return make_node(**converted)


_convert_node_cached = lru_cache(maxsize=4096)(_convert_node)
