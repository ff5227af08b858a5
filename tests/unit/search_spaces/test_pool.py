"""A space that consists of an explicit list of cells."""

import pytest

from search_spaces import PNASNET5, PNASSpace, Pool
from tests.helpers import sample_cells

CELLS = sample_cells(PNASSpace(), 5)


def test_a_pool_samples_exactly_its_distinct_members():
    pool = Pool(CELLS + CELLS)
    assert len(pool) == 5
    assert set(sample_cells(pool, 50)) == set(CELLS)


def test_a_pool_parses_only_its_members():
    with pytest.raises(ValueError, match="not in this Pool"):
        Pool(CELLS).parse(str(PNASNET5))


def test_an_empty_pool_is_rejected():
    with pytest.raises(ValueError, match="at least one"):
        Pool([])


def test_a_pool_of_strings_is_rejected():
    with pytest.raises(TypeError, match=r"space\.parse"):
        Pool([str(PNASNET5)])
