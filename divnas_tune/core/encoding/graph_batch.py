"""Batches of graphs as disjoint unions, so that one array operation covers them all in time linear in their edges."""

from collections.abc import Callable, Iterator, Sequence
from itertools import chain
from typing import NamedTuple

import numpy as np
from scipy import sparse

from search_spaces.graph import Graph, Node

MAX_BATCH_NODES = 1 << 14
"""The approximate node count of a batch, which keeps its arrays in the CPU cache."""


class GraphBatch(NamedTuple):
    """The disjoint union of several graphs, whose nodes are numbered consecutively."""

    labels: np.ndarray
    """The integer label of each node."""
    graph_indices: np.ndarray
    """The index of each node's graph in the batch, in ascending order."""
    sources: np.ndarray
    """The source node of each edge."""
    targets: np.ndarray
    """The target node of each edge."""

    @property
    def node_count(self) -> int:
        """The number of nodes in all graphs."""
        return len(self.labels)

    @property
    def graph_count(self) -> int:
        """The number of graphs."""
        return self.graph_indices[-1] + 1

    def build_adjacency_matrix(self) -> sparse.csr_array:
        """Return the (node_count, node_count) matrix that has a 1 at [source, target] for each edge."""
        weights = np.ones(len(self.sources), np.float32)
        return sparse.csr_array((weights, (self.sources, self.targets)), (self.node_count, self.node_count))

    def compute_degrees(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the in-degree and the out-degree of each node."""
        in_degrees = np.bincount(self.targets, minlength=self.node_count)
        out_degrees = np.bincount(self.sources, minlength=self.node_count)
        return in_degrees, out_degrees


def iterate_graph_batches(graphs: Sequence[Graph], get_label: Callable[[Node], int]) -> Iterator[GraphBatch]:
    """Yield `graphs` in order, in batches of bounded memory. `get_label` maps a node to its integer label."""
    all_node_counts = np.array([len(graph.nodes) for graph in graphs])
    batch_starts = np.flatnonzero(np.diff(all_node_counts.cumsum() // MAX_BATCH_NODES)) + 1
    for indices in np.split(np.arange(len(graphs)), batch_starts):
        batch_graphs = graphs[int(indices[0]) : int(indices[-1]) + 1]
        node_counts = all_node_counts[indices]
        nodes = chain.from_iterable(graph.nodes for graph in batch_graphs)
        edges = chain.from_iterable(graph.edges for graph in batch_graphs)
        endpoints = np.fromiter(chain.from_iterable(edges), int)
        node_offsets = np.repeat(
            node_counts.cumsum() - node_counts, [len(graph.edges) for graph in batch_graphs]
        )
        yield GraphBatch(
            labels=np.fromiter(map(get_label, nodes), int),
            graph_indices=np.repeat(np.arange(len(batch_graphs)), node_counts),
            sources=endpoints[::2] + node_offsets,
            targets=endpoints[1::2] + node_offsets,
        )
