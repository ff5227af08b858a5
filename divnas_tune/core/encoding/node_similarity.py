"""The similarity of two graph nodes, from the data flow around them and from their attributes.

    s(u, v) = exp(-FLOW_WEIGHT * |flow(u) - flow(v)|² - ATTRIBUTE_WEIGHT * attribute_distance(u, v))

The flow vector of a node holds the in-degree and out-degree histograms of its predecessors and successors within
`HOP_COUNT` hops. Each further hop multiplies a neighbor's weight by `HOP_DISCOUNT`.
"""

import math
from collections import defaultdict
from collections.abc import Sequence
from itertools import count

import numpy as np
from scipy import sparse
from scipy.spatial.distance import cdist

from divnas_tune.core.encoding.graph_batch import GraphBatch, iterate_graph_batches
from search_spaces.graph import Graph, Node

HOP_COUNT = 2
HOP_DISCOUNT = 0.5
FLOW_WEIGHT = 0.1
ATTRIBUTE_WEIGHT = 1.0
NUMERIC_ATTRIBUTE_WEIGHT = 0.5
"""With this weight, the built-in spaces have about the distances that the paper's cosine distance gives them."""


class NodeTable:
    """The distinct node types in some graphs. Nodes have the same type if their attributes, degree and flow match.

    Realistic cells share most of their node types, so similarities are computed between types instead of nodes.

    Attributes:
        node_types: The type of every node. Graph i has `node_types[graph_offsets[i] : graph_offsets[i + 1]]`.
        graph_offsets: The index of each graph's first node, followed by the total node count.
        labels: For each type, its index into `attributes`.
        attributes: The distinct attribute tuples.
        degrees: For each type, the sum of its in-degree and out-degree.
        flow_vectors: For each type, its flow vector.
    """

    def __init__(self, graphs: Sequence[Graph], *, should_use_cosine: bool = False) -> None:
        """Index the nodes of `graphs`. With `should_use_cosine`, numeric attributes are compared as in the paper."""
        labels: dict[Node, int] = defaultdict(count().__next__)
        blocks = [
            _compute_node_descriptors(batch) for batch in iterate_graph_batches(graphs, labels.__getitem__)
        ]
        width = max(block.shape[1] for block in blocks)
        descriptors = np.concatenate(
            [np.pad(block, ((0, 0), (0, width - block.shape[1]))) for block in blocks]
        )
        descriptor_bytes = descriptors.view(np.dtype((np.void, descriptors.itemsize * width))).ravel()
        _, first_indices, self.node_types = np.unique(
            descriptor_bytes, return_index=True, return_inverse=True
        )
        self.graph_offsets = np.cumsum([0, *(len(graph.nodes) for graph in graphs)])
        type_descriptors = descriptors[first_indices].astype(float)
        self.labels = type_descriptors[:, 0].astype(int)
        self.degrees = type_descriptors[:, 1]
        flow_vectors = type_descriptors[:, 2:]
        is_kept_column = flow_vectors.any(axis=0)
        is_kept_column[0] = True  # Graphs without edges still need one column.
        self.flow_vectors = flow_vectors[:, is_kept_column]
        self.attributes = list(labels)
        self._category_codes, self._numeric_values = _encode_attributes(self.attributes, should_use_cosine)
        self._should_use_cosine = should_use_cosine

    def compute_similarities(self, row_types: np.ndarray, column_types: np.ndarray) -> np.ndarray:
        """Return the matrix of s(u, v) for each type u in `row_types` and each type v in `column_types`."""
        exponent = cdist(self.flow_vectors[row_types], self.flow_vectors[column_types], "sqeuclidean")
        exponent *= -FLOW_WEIGHT
        row_labels, row_indices = np.unique(self.labels[row_types], return_inverse=True)
        column_labels, column_indices = np.unique(self.labels[column_types], return_inverse=True)
        attribute_distances = self._compute_attribute_distances(row_labels, column_labels)
        exponent -= (ATTRIBUTE_WEIGHT * attribute_distances)[row_indices][:, column_indices]
        return np.exp(exponent, out=exponent)

    def _compute_attribute_distances(self, row_labels: np.ndarray, column_labels: np.ndarray) -> np.ndarray:
        """Return the fraction of categorical attributes that differ, plus the distance between the numeric ones."""
        row_codes = self._category_codes[row_labels][:, None]
        column_codes = self._category_codes[column_labels][None]
        category_counts = ((row_codes > 0) | (column_codes > 0)).sum(axis=2)
        categorical_distances = (row_codes != column_codes).sum(axis=2) / np.maximum(category_counts, 1)
        row_values = self._numeric_values[row_labels]
        column_values = self._numeric_values[column_labels]
        if self._should_use_cosine:
            # For unit vectors this is 1 - cosine, and it is exactly 0 for equal ones.
            return categorical_distances + cdist(row_values, column_values, "sqeuclidean") / 2
        return categorical_distances + _compute_relative_distances(row_values, column_values)


def _compute_relative_distances(row_values: np.ndarray, column_values: np.ndarray) -> np.ndarray:
    """Return the weighted mean Canberra distance |x - y| / (|x| + |y|) over the attributes that either node has.

    It is independent of the unit: 8 and 16 are as far apart as 0.1 and 0.2. The distance is 1 if only one of the
    nodes has numeric attributes.
    """
    x = row_values[:, None] / 2  # Halving prevents overflow.
    y = column_values[None] / 2
    magnitudes = np.abs(x) + np.abs(y)
    is_present = magnitudes > 0
    relative_differences = np.abs(x - y) / np.where(is_present, magnitudes, 1)
    mean_differences = relative_differences.sum(axis=2) / np.maximum(is_present.sum(axis=2), 1)
    return np.where(x.any(axis=2) == y.any(axis=2), NUMERIC_ATTRIBUTE_WEIGHT * mean_differences, 1)


def _compute_node_descriptors(batch: GraphBatch) -> np.ndarray:
    """Return a row for each node: its label, its degree, and its interleaved in- and out-degree histograms."""
    adjacency = batch.build_adjacency_matrix()
    in_degrees, out_degrees = batch.compute_degrees()
    visited = sparse.eye_array(batch.node_count, dtype=bool, format="csr")
    frontier = visited
    width = 2 * max(in_degrees.max(), out_degrees.max()) + 2
    histograms = np.zeros(batch.node_count * width)
    for hop in range(HOP_COUNT):
        frontier = ((frontier @ adjacency) > 0) > visited
        visited = visited + frontier
        nodes, neighbors = (frontier + frontier.T).nonzero()
        bins = np.concatenate([2 * in_degrees[neighbors], 2 * out_degrees[neighbors] + 1])
        flat_indices = np.tile(nodes * np.int64(width), 2) + bins
        histograms += HOP_DISCOUNT**hop * np.bincount(flat_indices, minlength=len(histograms))
    columns = [batch.labels, in_degrees + out_degrees, histograms.reshape(batch.node_count, width)]
    return np.column_stack(columns).astype(np.float32)


def _encode_attributes(nodes: Sequence[Node], should_use_cosine: bool) -> tuple[np.ndarray, np.ndarray]:
    """Return the categorical attributes of `nodes` as codes, with 0 for absent ones, and the numeric attributes.

    With `should_use_cosine`, each node's numeric attributes are scaled and normalized to a unit vector.
    """
    names = sorted({name for node in nodes for name, _ in node})
    columns = {name: index for index, name in enumerate(names)}
    codes: dict[str, int] = defaultdict(count(1).__next__)
    category_codes = np.zeros((len(nodes), len(names)), int)
    numeric_values = np.zeros((len(nodes), len(names) + 1))
    for row, node in enumerate(nodes):
        for name, value in node:
            if isinstance(value, str):
                category_codes[row, columns[name]] = codes[value]
            elif should_use_cosine:
                numeric_values[row, columns[name]] = _scale_attribute(name, value)
            else:
                numeric_values[row, columns[name]] = value
    if not should_use_cosine:
        return category_codes, numeric_values
    # Zero vectors get a separate axis, so their distance is 0 to each other and 1 to every other vector.
    numeric_values[~numeric_values.any(axis=1), -1] = 1
    return category_codes, numeric_values / np.linalg.norm(numeric_values, axis=1, keepdims=True)


def _scale_attribute(name: str, value: float) -> float:
    """Scale `value` for the cosine distance, so that a node's vector rotates by about 20° per kernel size."""
    if name == "kernel":
        return value**2 / 20
    if name == "padding":
        return value / 4
    return math.copysign(math.log2(1 + abs(value)), value)
