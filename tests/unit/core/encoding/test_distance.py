"""Tests of the distance between architectures."""

import math
from typing import NamedTuple

import networkx as nx
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from divnas_tune import distance, distance_matrix, distance_percentiles
from divnas_tune.core.encoding.distance import build_distance_row_function
from search_spaces import PNASNET5, NB101Space, NB201Space, PNASSpace
from tests.helpers import sample_cells

SEEDS = st.integers(0, 2**32)
SPACES = st.sampled_from([PNASSpace(), PNASSpace(max_blocks=2), NB201Space(), NB101Space()])


class NodeDescriptor(NamedTuple):
    """What the reference implementation compares between two nodes."""

    degree_histograms: np.ndarray
    operation: str
    numeric_values: list[float]


def describe_node(graph, node):
    histograms = np.zeros((2, 20))
    for directed_graph in (graph, graph.reverse(copy=False)):
        for neighbor, hop_count in nx.single_source_shortest_path_length(directed_graph, node, 2).items():
            if hop_count > 0:
                histograms[0, graph.in_degree(neighbor)] += 0.5 ** (hop_count - 1)
                histograms[1, graph.out_degree(neighbor)] += 0.5 ** (hop_count - 1)
    attributes = graph.nodes[node]
    numeric_values = [attributes.get(name, 0) for name in ("channels", "kernel", "stride", "padding")]
    return NodeDescriptor(histograms, attributes["op"], numeric_values)


def compute_node_distance(u, v):
    if any(u.numeric_values) != any(v.numeric_values):
        attribute_distance = 1
    else:
        value_pairs = zip(u.numeric_values, v.numeric_values, strict=True)
        differences = [abs(x - y) / (x + y) for x, y in value_pairs if x or y]
        attribute_distance = sum(differences) / max(len(differences), 1) / 2
    if u.operation != v.operation:
        attribute_distance += 1
    flow_distance = ((u.degree_histograms - v.degree_histograms) ** 2).sum()
    return math.sqrt(max(0, 2 - 2 * math.exp(-0.1 * flow_distance - attribute_distance)))


def compute_reference_distance(first_graph, second_graph):
    """Return the exact distance, computed node by node without batching."""
    first_nodes = [describe_node(first_graph, node) for node in first_graph]
    second_nodes = [describe_node(second_graph, node) for node in second_graph]
    node_distances = np.array([[compute_node_distance(u, v) for v in second_nodes] for u in first_nodes])
    return node_distances.min(axis=1).mean() + node_distances.min(axis=0).mean()


def build_single_block_cell(operation):
    return PNASSpace().parse(f"{operation}(0)+{operation}(1)")


def build_chain_graph(attribute_name, *values):
    """Return a chain of dense layers, each with one of `values` as its attribute `attribute_name`."""
    graph = nx.path_graph(len(values) + 2, nx.DiGraph)
    hidden_layers = [{"op": "dense", attribute_name: value} for value in values]
    graph.add_nodes_from(enumerate([{"op": "input"}, *hidden_layers, {"op": "output"}]))
    return graph


def shuffle_graph(graph, seed):
    shuffled_graph = nx.DiGraph()
    node_order = np.random.default_rng(seed).permutation(len(graph))
    shuffled_graph.add_nodes_from((f"n{node}", graph.nodes[node]) for node in node_order)
    shuffled_graph.add_edges_from((f"n{source}", f"n{target}") for source, target in list(graph.edges)[::-1])
    return shuffled_graph


def compute_pairwise_distances(cells):
    return distance_matrix(cells)[np.triu_indices(len(cells), 1)]


@given(first_space=SPACES, second_space=SPACES, seed=SEEDS)
def test_the_exact_distance_matches_the_reference_implementation(first_space, second_space, seed):
    [first_cell] = sample_cells(first_space, 1, seed)
    [second_cell] = sample_cells(second_space, 1, seed + 1)
    expected = compute_reference_distance(first_cell.graph(), second_cell.graph())
    assert distance(first_cell, second_cell) == pytest.approx(expected, abs=1e-6)


@pytest.mark.parametrize("method", ["exact", "nystrom"])
@given(space=SPACES, seed=SEEDS)
def test_the_distance_is_symmetric_bounded_and_invariant_to_node_order(method, space, seed):
    first_cell, second_cell = sample_cells(space, 2, seed)
    shuffled_graph = shuffle_graph(first_cell.graph(), seed)
    value = distance(first_cell, second_cell, method=method)
    assert 0 <= value <= 2 * math.sqrt(2)
    assert value == pytest.approx(distance(second_cell, shuffled_graph, method=method), abs=1e-7)
    assert distance(first_cell, shuffled_graph, method=method) == pytest.approx(0, abs=1e-7)


def test_the_matrix_equals_the_pairwise_distances():
    cells = [
        *sample_cells(PNASSpace(), 30),
        *sample_cells(PNASSpace(max_blocks=1), 3),
        *sample_cells(NB201Space(), 3),
    ]
    matrix = distance_matrix(cells)
    assert (matrix == matrix.T).all()
    assert not matrix.diagonal().any()
    expected_block = [
        [distance(row_cell, column_cell) for column_cell in cells[:4]] for row_cell in cells[-8:]
    ]
    np.testing.assert_allclose(matrix[-8:, :4], expected_block, atol=1e-12)
    np.testing.assert_allclose(distance_matrix(cells[:5], cells[3:]), matrix[:5, 3:], atol=1e-12)
    assert distance_matrix([], cells).shape == (0, len(cells))


@given(seed=st.integers(0, 1000))
def test_the_row_function_gives_the_rows_of_the_matrix(seed):
    cells = sample_cells(PNASSpace(), 4, seed) + sample_cells(PNASSpace(max_blocks=1), 2, seed)
    rows = list(map(build_distance_row_function(cells), range(6)))
    np.testing.assert_allclose(rows, distance_matrix(cells), atol=1e-12)


def test_the_distance_grows_from_kernel_size_to_operation_to_both():
    distances = {
        operation: distance(build_single_block_cell("sep3"), build_single_block_cell(operation))
        for operation in ("sep5", "sep7", "max", "1x7-7x1")
    }
    assert 0.2 * distances["max"] < distances["sep5"]
    assert distances["sep5"] < distances["sep7"] < distances["max"] < distances["1x7-7x1"]


@pytest.mark.parametrize("name", ["channels", "kernel", "dropout"])
@pytest.mark.parametrize("unit", [1, 1e-6])
def test_every_numeric_attribute_affects_the_distance_in_any_unit(name, unit):
    base_graph = build_chain_graph(name, 8 * unit)
    distances = [distance(base_graph, build_chain_graph(name, value * unit)) for value in (8, 16, 64, 4096)]
    assert distances[0] == 0
    assert distances[1] > 0.3
    assert distances == sorted(set(distances))
    assert distance(build_chain_graph(name, 8, 64), build_chain_graph(name, 64, 8)) > 0.3


def test_the_pnas_percentiles_match_the_documented_values():
    percentiles = np.percentile(compute_pairwise_distances(sample_cells(PNASSpace(), 400)), [1, 10, 50, 90])
    np.testing.assert_allclose(percentiles, [0.89, 1.16, 1.43, 1.66], atol=0.03)


def test_the_percentiles_generalize_to_an_independent_sample():
    distances = compute_pairwise_distances(sample_cells(PNASSpace(), 300, seed=5))
    for percentile, value in distance_percentiles(PNASSpace()).items():
        assert 100 * (distances < value).mean() == pytest.approx(percentile, abs=4)


@pytest.mark.parametrize(
    ("argument", "error_type", "message"),
    [
        (str(PNASNET5), TypeError, "space.parse"),
        (nx.DiGraph(), ValueError, "1 to 2000 nodes"),
        (nx.path_graph(2001, nx.DiGraph), ValueError, "1 to 2000 nodes"),
        (nx.path_graph(3), TypeError, "DiGraph"),
    ],
)
def test_an_invalid_architecture_is_rejected(argument, error_type, message):
    with pytest.raises(error_type, match=message):
        distance(PNASNET5, argument)
