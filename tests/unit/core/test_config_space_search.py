"""Searches over a `ConfigSpace` with extreme ranges, and in several threads."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from divnas_tune import Search
from divnas_tune.core.encoding.encoders import get_encoder
from search_spaces import ConfigSpace, Number
from tests.helpers import run_search


@pytest.mark.parametrize("dimension", [Number(-1e308, 1e308), Number(5e-324, 1.7e308, log=True)])
def test_the_widest_ranges_give_finite_suggestions(dimension):
    search = Search(ConfigSpace({"x": dimension}), steps=1, max_trials=14)
    jobs = run_search(search, lambda point, steps: dimension.to_unit(point.values["x"]))
    values = [job.cell.values["x"] for job in jobs]
    assert len(set(filter(dimension.contains, values))) == 14


def test_each_thread_gets_the_encoder_of_its_space():
    spaces = [ConfigSpace({f"x{index}": Number(0, 1)}) for index in range(8)] * 8
    with ThreadPoolExecutor(8) as executor:
        assert [encoder.space for encoder in executor.map(get_encoder, spaces)] == spaces
