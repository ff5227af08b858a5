"""Compares `distance_matrix` with a literal implementation of the paper's algorithm, computed pair by pair."""

import math
import time
from argparse import Namespace
from collections.abc import Hashable, Sequence

import networkx as nx
import numpy as np
from scipy.spatial.distance import cdist
from threadpoolctl import threadpool_limits

from benchmarks.common import print_table
from divnas_tune import distance_matrix
from divnas_tune.core.encoding.node_similarity import ATTRIBUTE_WEIGHT, FLOW_WEIGHT, HOP_COUNT, HOP_DISCOUNT
from search_spaces import Cell, PNASSpace

REFERENCE_PAIR_COUNT = 300
CELL_COUNTS = (20, 200, 2000, 10_000)
NUMERIC_ATTRIBUTES = ("channels", "kernel", "stride", "padding")


def _compute_degree_histogram(
    graph: nx.DiGraph, reversed_graph: nx.DiGraph, node: Hashable, bin_count: int
) -> np.ndarray:
    """Return the histograms of in-degree and out-degree around `node`, discounted by the hop distance."""
    histogram = np.zeros(2 * bin_count)
    for directed_graph in (graph, reversed_graph):
        for neighbor, hops in nx.single_source_shortest_path_length(directed_graph, node, HOP_COUNT).items():
            if hops:
                histogram[graph.in_degree(neighbor)] += HOP_DISCOUNT ** (hops - 1)
                histogram[bin_count + graph.out_degree(neighbor)] += HOP_DISCOUNT ** (hops - 1)
    return histogram


def _select_landmarks(graphs: Sequence[nx.DiGraph]) -> list[int]:
    """Return the log2(n) nodes of highest degree in each graph, as indices into the nodes of all `graphs`."""
    landmarks = []
    offset = 0
    for graph in graphs:
        nodes_by_degree = sorted(graph, key=graph.degree, reverse=True)
        landmarks += [offset + node for node in nodes_by_degree[: int(math.log2(len(graph)))]]
        offset += len(graph)
    return landmarks


def _compute_landmark_similarity(graphs: Sequence[nx.DiGraph], landmarks: list[int]) -> np.ndarray:
    """Return the similarity of every node of `graphs` to each of `landmarks`, with shape (nodes, landmarks)."""
    bin_count = max(degree for graph in graphs for _, degree in graph.degree) + 1
    histogram_rows = []
    operation_names = []
    attribute_rows = []
    for graph in graphs:
        reversed_graph = graph.reverse(copy=False)
        for node, attributes in graph.nodes(data=True):
            histogram_rows.append(_compute_degree_histogram(graph, reversed_graph, node, bin_count))
            operation_names.append(attributes["op"])
            attribute_rows.append([attributes.get(name, 0) for name in NUMERIC_ATTRIBUTES])
    histograms = np.array(histogram_rows)
    operations = np.array(operation_names)
    attribute_vectors = np.array(attribute_rows, float)
    unit_vectors = attribute_vectors / np.maximum(
        np.linalg.norm(attribute_vectors, axis=1, keepdims=True), 1e-12
    )
    operation_mismatches = (operations[:, None] != operations[landmarks]).astype(float)
    attribute_terms = operation_mismatches + unit_vectors @ unit_vectors[landmarks].T
    structure_terms = cdist(histograms, histograms[landmarks], "sqeuclidean")
    return np.exp(-FLOW_WEIGHT * structure_terms - ATTRIBUTE_WEIGHT * attribute_terms)


def compute_reference_distance(first_cell: Cell, second_cell: Cell) -> float:
    """Return the paper's distance between `first_cell` and `second_cell`.

    The nodes of both graphs are embedded by the Nyström approximation of their similarity matrix. The result is
    the Chamfer distance between the two sets of embeddings.
    """
    first_graph = first_cell.graph()
    graphs = [first_graph, second_cell.graph()]
    landmarks = _select_landmarks(graphs)
    similarity = _compute_landmark_similarity(graphs, landmarks)
    singular_vectors, singular_values, _ = np.linalg.svd(np.linalg.pinv(similarity[landmarks]))
    embeddings = similarity @ singular_vectors * np.sqrt(singular_values)
    node_distances = cdist(embeddings[: len(first_graph)], embeddings[len(first_graph) :])
    return node_distances.min(axis=1).mean() + node_distances.min(axis=0).mean()


def main(arguments: Namespace) -> None:
    """Print the pairs per second of both implementations on one thread, for each of `CELL_COUNTS`."""
    rng = np.random.default_rng(10_000)
    cells = [PNASSpace().sample(rng) for _ in range(max(CELL_COUNTS))]
    rows = []
    with threadpool_limits(1):
        start_time = time.perf_counter()
        for index in range(REFERENCE_PAIR_COUNT):
            compute_reference_distance(cells[index], cells[index + 1])
        reference_rate = REFERENCE_PAIR_COUNT / (time.perf_counter() - start_time)
        for cell_count in CELL_COUNTS:
            start_time = time.perf_counter()
            distance_matrix(cells[:cell_count])
            seconds = time.perf_counter() - start_time
            pair_rate = math.comb(cell_count, 2) / seconds
            rows.append(
                [
                    f"{cell_count:,}",
                    f"{seconds:.3f}",
                    f"{pair_rate:,.0f}",
                    f"{reference_rate:,.0f}",
                    f"{pair_rate / reference_rate:,.0f}x",
                ]
            )
    print_table(["Cells", "Seconds", "Distinct pairs per second", "Literal algorithm", "Ratio"], rows)
