"""Searches of user-defined cells and spaces."""

import math

import networkx as nx
import numpy as np

from divnas_tune import Search
from search_spaces import Pool, Space
from tests.helpers import run_search


class ChainCell:
    """A path graph with one node for each character of `operations`."""

    def __init__(self, operations):
        self.operations = operations

    def __str__(self):
        return self.operations

    def graph(self):
        graph = nx.path_graph(len(self.operations) + 2, nx.DiGraph)
        nx.set_node_attributes(graph, dict(enumerate(["in", *self.operations, "out"])), "op")
        return graph


class ChainSpace(Space):
    """Chains of six operations, with only the methods that `Space` requires."""

    def sample(self, rng):
        return ChainCell("".join(rng.choice(list("abc"), 6)))

    def parse(self, cell_string):
        return ChainCell(cell_string)


class DenseCell:
    """A single dense layer of `width` units."""

    def __init__(self, width):
        self.width = width

    def __str__(self):
        return str(self.width)

    def graph(self):
        graph = nx.path_graph(3, nx.DiGraph)
        graph.add_node(1, op="dense", units=self.width)
        return graph


def test_a_space_needs_only_sample_and_parse():
    search = Search(ChainSpace(), max_trials=30)
    run_search(search, lambda cell, steps: cell.operations.count("b"))
    assert search.best.cell.operations == "bbbbbb"


def test_graphs_with_the_maximum_node_count_can_be_searched(monkeypatch):
    monkeypatch.setattr("divnas_tune.core.encoding.encoders.REFERENCE_CELL_COUNT", 8)
    rng = np.random.default_rng(0)
    space = Pool(ChainCell("".join(rng.choice(list("abc"), 1998))) for _ in range(6))
    search = Search(space, max_trials=5, delta=0.01)
    run_search(search, lambda cell, steps: cell.operations.count("b"))
    assert search.best.steps == 600


def test_a_numeric_attribute_with_many_distinct_values_is_optimized():
    search = Search(Pool(DenseCell(width) for width in range(1, 2000)), steps=1, max_trials=20)
    run_search(search, lambda cell, steps: -abs(math.log(cell.width / 30)))
    assert abs(search.best.cell.width - 30) < 6
