"""The `Space` protocol, on every built-in space."""

import pickle

import networkx as nx
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from search_spaces import PNASNET5, ConfigSpace, NB101Space, NB201Space, Number, PNASSpace, Point
from search_spaces.networks.factory import find_builtin_space
from tests.helpers import sample_cells

RESTRICTED_SPACE = PNASSpace(max_blocks=3, operations=["conv3", "max", "id"])
SPACES = [PNASSpace(), PNASSpace(max_blocks=1), RESTRICTED_SPACE, NB201Space(), NB101Space()]
SEEDS = st.integers(0, 2**32)


@pytest.mark.parametrize("space", SPACES, ids=repr)
def test_a_builtin_space_is_restored_from_its_repr(space):
    assert repr(find_builtin_space(repr(space))) == repr(space)


@pytest.mark.parametrize("space", SPACES, ids=repr)
@given(seed=SEEDS)
def test_samples_and_mutations_are_valid_cells(space, seed):
    rng = np.random.default_rng(seed)
    parent = space.sample(rng)
    child = space.mutate(parent, rng)
    assert space.level(parent) == space.levels
    assert child != parent
    for cell in (parent, child):
        assert space.parse(str(cell)) == cell
        assert space.parse(" " + str(cell).upper().replace("|", " | ") + "\n") == cell
        assert pickle.loads(pickle.dumps(cell)) == cell
        graph = cell.graph()
        assert nx.is_directed_acyclic_graph(graph)
        assert all("op" in attributes for _, attributes in graph.nodes(data=True))


@pytest.mark.parametrize("space", [PNASSpace(max_blocks=3), RESTRICTED_SPACE, NB201Space()], ids=repr)
def test_expansion_adds_one_level_up_to_the_highest(space):
    rng = np.random.default_rng(0)
    cell = space.roots()[1]
    for level in range(2, space.levels + 1):
        children = space.expand(cell)
        assert {space.level(child) for child in children} == {level}
        cell = space.grow(cell, rng)
        assert cell in children
    assert not space.expand(cell)


class UserSpace(PNASSpace):
    def params(self, cell):
        return len(cell.blocks)


@pytest.mark.parametrize("space", [*SPACES, UserSpace(max_blocks=2)], ids=repr)
def test_every_method_accepts_a_cell_in_any_form(space):
    [cell] = sample_cells(space, 1)

    def call_methods(argument):
        return [
            space.resolve_cell(argument),
            space.params(cell=argument),
            space.sized_by(lambda cell: len(cell.graph())).get_prior_size(argument),
            space.level(argument),
            space.expand(argument),
            space.mutate(argument, np.random.default_rng(0)),
            space.grow(argument, np.random.default_rng(0)),
        ]

    for form in (
        str(cell),
        Point({"lr": 0.1}, cell),
        {"cell": str(cell), "lr": 0.1},
        {"optimizer": "adam", "model": {"body": str(cell)}},
    ):
        assert call_methods(form) == call_methods(cell)


def test_a_config_space_accepts_the_string_of_a_point():
    space = ConfigSpace({"lr": Number(0, 1)}, cells=PNASSpace())
    [point] = sample_cells(space, 1)
    assert space.params(str(point)) == point.cell.params()


@pytest.mark.parametrize(
    ("argument", "message"),
    [
        (3, "expected a cell of PNASSpace.*got 3"),
        ({"optimizer": "adam"}, r"keys \['optimizer'\] holds 0 cells"),
        ({"student": "max(0)+id(1)", "teacher": str(PNASNET5)}, "holds 2 cells"),
        ({"cell": "sep9(0)+id(1)"}, "'sep9' is not one of the operations"),
    ],
)
def test_an_argument_that_denotes_no_single_cell_is_rejected(argument, message):
    with pytest.raises((TypeError, ValueError), match=message):
        PNASSpace().params(argument)


def test_sized_by_changes_only_the_prior_size_of_a_copy():
    space = PNASSpace()
    sized_space = space.sized_by(lambda cell: 7)
    assert sized_space.get_prior_size(PNASNET5) == 7
    assert sized_space.params(PNASNET5) == PNASNET5.params()
    assert space.get_prior_size(PNASNET5) == PNASNET5.params()


@pytest.mark.parametrize(
    ("space", "cell_string", "cause"),
    [
        (PNASSpace(), "", "not a block"),
        (PNASSpace(), "sep9(0)+id(1)", "'sep9' is not one of the operations"),
        (PNASSpace(), "conv3(0)+id(1)", "'conv3' is not one of the operations"),
        (RESTRICTED_SPACE, "sep3(0)+id(1)", "'sep3' is not one of the operations max, id, conv3"),
        (PNASSpace(), "sep3(2)+id(1)", "block 1 reads input 2"),
        (PNASSpace(max_blocks=2), str(PNASNET5), "5 blocks and the limit is 2"),
        (NB201Space(), "|none~0|", "not six edges"),
        (NB201Space(), "|conv~0|+|none~0|none~1|+|none~0|none~1|none~2|", "'conv' is not one"),
        (NB101Space(), "000/001/000:input,maxpool3x3,output", "no path"),
        (NB101Space(), "010/101/000:input,maxpool3x3,output", "later node"),
        (NB101Space(), "01/00:input,maxpool3x3,output", "3 rows"),
    ],
)
def test_a_parse_error_gives_the_cause_and_an_example(space, cell_string, cause):
    with pytest.raises(ValueError, match=f"{cause}.*A cell looks like"):
        space.parse(cell_string)


@pytest.mark.parametrize("space", SPACES[1:], ids=repr)
@given(seed=SEEDS, index=st.integers(0, 150), replacement=st.text(max_size=3))
def test_a_corrupted_string_is_parsed_or_raises_a_one_line_error(space, seed, index, replacement):
    cell_string = str(sample_cells(space, 1, seed)[0])
    try:
        cell = space.parse(cell_string[:index] + replacement + cell_string[index + 1 :])
    except ValueError as error:
        assert str(error).startswith("cannot parse")
        assert "\n" not in str(error)
    else:
        assert space.parse(str(cell)) == cell
