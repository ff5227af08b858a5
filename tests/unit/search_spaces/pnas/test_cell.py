"""PNAS cells: their canonical form, and spaces with a custom set of operations."""

from itertools import product

import networkx as nx
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from divnas_tune import Search
from divnas_tune.report.cell_drawing import build_diagram
from search_spaces import PNASCell, PNASSpace, parse_cell
from tests.helpers import run_search, sample_cells


def shuffle_blocks(blocks, rng):
    """Return `blocks` in a random topological order, with the branches of each block in a random order."""
    new_indices = {0: 0, 1: 1}
    shuffled_blocks = []
    while len(shuffled_blocks) < len(blocks):
        ready_indices = [
            index
            for index, block in enumerate(blocks)
            if index + 2 not in new_indices and all(source in new_indices for source, _ in block)
        ]
        index = rng.choice(ready_indices)
        branches = [(new_indices[source], operation) for source, operation in blocks[index]]
        if rng.random() < 0.5:
            branches.reverse()
        shuffled_blocks.append(branches)
        new_indices[index + 2] = len(new_indices)
    return shuffled_blocks


def test_the_space_has_136_cells_of_one_block_and_31620_of_two():
    space = PNASSpace()
    assert len(set(space.roots())) == 136
    assert len({child for root in space.roots() for child in space.expand(root)}) == 31_620


@given(seed=st.integers(0, 2**32))
def test_the_order_of_blocks_and_branches_does_not_change_the_cell(seed):
    rng = np.random.default_rng(seed)
    # With only two operations, identical blocks are frequent, and those are the hard case.
    blocks = [
        [(int(rng.integers(1, index + 2)), str(rng.choice(["id", "id", "max"]))) for _ in range(2)]
        for index in range(5)
    ]
    assert PNASCell(shuffle_blocks(blocks, rng)) == PNASCell(blocks)


def test_cells_are_equal_if_and_only_if_their_graphs_are_isomorphic():
    parent = PNASSpace().parse("id(0)+max(1)|id(0)+max(1)")
    branches = list(product((2, 3), ("id", "max")))
    cells = [PNASCell([*parent.blocks, block]) for block in product(branches, repeat=2)]
    assert len(set(cells)) == 6
    for first, second in product(cells, repeat=2):
        assert (first == second) == nx.is_isomorphic(first.graph(), second.graph(), node_match=dict.__eq__)


def test_a_space_uses_exactly_the_requested_operations():
    space = PNASSpace(max_blocks=3, operations=["conv3", "max", "id"])
    operations = {
        operation for cell in sample_cells(space, 20) for block in cell.blocks for _, operation in block
    }
    assert operations == {"conv3", "max", "id"}
    assert len(set(space.roots())) == 21


def test_the_repr_ignores_the_order_and_repetition_of_operations():
    assert repr(PNASSpace(operations=("id", "conv3", "max", "id"))) == repr(
        PNASSpace(operations=["conv3", "max", "id"])
    )


def test_the_repr_omits_the_default_operations():
    assert repr(PNASSpace()) == "PNASSpace(max_blocks=5)"


@pytest.mark.parametrize(
    ("operations", "cause"),
    [([], "must be a list"), ("sep3", "must be a list"), (["conv5"], "'conv5' is not one")],
)
def test_invalid_operations_are_rejected(operations, cause):
    with pytest.raises(ValueError, match=cause):
        PNASSpace(operations=operations)


@pytest.mark.parametrize("operation", ["id", "conv3"])
def test_a_search_exhausts_a_space_of_one_operation(operation):
    search = Search(PNASSpace(max_blocks=1, operations=[operation]), steps=1, budget=9)
    assert len(run_search(search, lambda cell, steps: str(cell).count("conv3"))) == 3


def test_a_drawing_distinguishes_the_two_dense_convolutions():
    diagram = build_diagram(parse_cell("conv3(0)+1x7-7x1(1)"))
    assert {"conv3", "1x7 7x1"} < {" ".join(lines) for _, lines in diagram.nodes(data="lines")}
