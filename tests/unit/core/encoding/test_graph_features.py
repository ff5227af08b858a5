"""The vectorized graph features against networkx."""

import networkx as nx
import pytest

from divnas_tune.core.encoding.features import GraphFeatures
from search_spaces import NB101Space
from search_spaces.graph import get_graph
from tests.helpers import sample_cells


def test_counts_and_path_lengths_match_networkx():
    cells = sample_cells(NB101Space(), 200)
    graphs = [cell.graph() for cell in cells]
    features = GraphFeatures([get_graph(cell) for cell in cells])
    feature_groups = features._compute_feature_groups([get_graph(graph) for graph in graphs])
    label_counts, pair_counts, _, _, inverse_shortest_paths, longest_paths, _ = feature_groups
    for row, graph in enumerate(graphs):
        source, *_, sink = nx.topological_sort(graph)
        inner_edge_count = sum(tail != source and head != sink for tail, head in graph.edges)
        assert label_counts[row].sum() == len(graph)
        assert pair_counts[row].sum() == inner_edge_count
        assert longest_paths[row, -1] == nx.dag_longest_path_length(graph)
        assert 1 / inverse_shortest_paths[row, -1] == pytest.approx(
            nx.shortest_path_length(graph, source, sink)
        )
